"""Runs a module's forward on the CPU, under the tracer, on tensors and in conditions of our choosing."""

from __future__ import annotations

import contextlib
import inspect
import itertools
import random
import sys
import warnings
from collections.abc import Callable, Iterator, Mapping
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field, replace
from typing import Any, TypeVar

import numpy as np
import torch
from torch import Tensor, nn

from .standin import Scene, stand_in
from .swaps import Path
from .tracer import Tracer, Unexplained
from .unpatched import unpatched_class

T = TypeVar("T")

_LEADING_SHAPES = ((2, 3), (3,), (2, 3, 2), (), (2, 2, 3, 2))
_DTYPE_PAIRS = (
    (torch.float32, torch.float32),
    (torch.bfloat16, torch.bfloat16),
    (torch.float16, torch.float16),
    (torch.bfloat16, torch.float32),
    (torch.float32, torch.bfloat16),
)
# (inputs, weights): from well below the root of any usual eps to well above any usual clamp.
_PROBE_SCALES = ((1e-4, 1.0), (1.0, 1e-2), (30.0, 30.0), (1e4, 1.0))
_PROBE_TOLERANCE = 1e-4  # of an array's largest value; fp32 rounding is a hundredth of that


class Rejected(Exception):
    """The module itself raised on the arguments that it was given."""


def in_isolation(function: Callable[..., T], *args: Any) -> T:
    with _uncompiled(), warnings.catch_warnings(action="ignore"):
        return in_a_new_thread(function, *args)


def in_a_new_thread(function: Callable[..., T], *args: Any) -> T:
    """Autocast, modes, profilers, a default device and the like are per thread: a new one has none."""
    with ThreadPoolExecutor(1) as thread:
        return thread.submit(function, *args).result()


def _uncompiled() -> Any:
    """Has forwards under `@torch.compile` run as written. Asking would import the compiler, which is slow."""
    in_use = "torch._dynamo" in sys.modules
    return torch.compiler.set_stance("force_eager") if in_use else contextlib.nullcontext()


@dataclass(frozen=True)
class Conditions:
    """Everything other than its settings that a forward can branch on."""

    leading: tuple[int, ...]
    dtype: torch.dtype = torch.float32
    weight_dtype: torch.dtype = torch.float32
    training: bool = True
    grad: bool = True
    autocast: bool = False
    claim_gpu: bool = False
    transposed: bool = False
    scales: tuple[float, float] | None = None  # of random inputs and weights; a mere trace runs on ones

    def variations(self) -> Iterator[Conditions]:
        for (dtype, weights), training, grad in itertools.product(_DTYPE_PAIRS, (True, False), (True, False)):
            yield replace(self, dtype=dtype, weight_dtype=weights, training=training, grad=grad)
        for dtype in (torch.float32, torch.bfloat16):
            yield replace(self, dtype=dtype, weight_dtype=dtype, autocast=True)
            yield replace(self, dtype=dtype, weight_dtype=dtype, claim_gpu=True)
        yield replace(self, transposed=True)


def probes(accepted: list[Conditions]) -> Iterator[Conditions]:
    """Ordinary values at every rank, then small and large ones."""
    yield from (replace(conditions, scales=(1.0, 1.0)) for conditions in accepted)
    yield from (replace(accepted[0], scales=scales) for scales in _PROBE_SCALES)


@dataclass
class Subject:
    """A module under examination, and what its trials have shown so far."""

    module: nn.Module
    settings: dict[Path, Any] = field(default_factory=dict)
    methods: set[Path] = field(default_factory=set)
    ops: set[str] = field(default_factory=set)
    gate: str | None = None  # the argument that was tried as a norm's gate

    def arguments(self, *, at_most: int, variadic: bool = False) -> list[inspect.Parameter]:
        """With `variadic`, the forward may also have `*args` and `**kwargs`, which a swap leaves empty."""
        try:
            _, *arguments = inspect.signature(unpatched_class(self.module).forward).parameters.values()
        except (TypeError, ValueError, AttributeError):
            raise Unexplained("has no forward in Python") from None
        named = [a for a in arguments if a.kind not in (a.VAR_POSITIONAL, a.VAR_KEYWORD)]
        if (named != arguments and not variadic) or not 1 <= len(named) <= at_most:
            names = ", ".join(str(a.replace(annotation=a.empty, default=a.empty)) for a in arguments)
            raise Unexplained(f"takes other arguments than xnorm's ops ({names})")
        return named


class Trial:
    """One call of a module's forward."""

    def __init__(
        self, subject: Subject, conditions: Conditions, *, fixed_axes: int, clamps: bool = False
    ) -> None:
        self.subject = subject
        self.conditions = conditions
        self.leaves: dict[str, Tensor] = {}
        self._generator = torch.Generator().manual_seed(0)
        # Under autocast a forward may do autocast's rounding itself, as Nemotron's norm does.
        rounded = {torch.get_autocast_dtype(device) for device in ("cpu", "cuda") if conditions.autocast}
        self.tracer = Tracer(
            fixed_axes=fixed_axes,
            dtypes={conditions.dtype, conditions.weight_dtype, *rounded},
            grad=conditions.grad,
            claim_gpu=conditions.claim_gpu,
            clamps=clamps,
        )

    def input(self, name: str, trailing: tuple[int, ...], dtype: torch.dtype | None = None) -> Tensor:
        c = self.conditions
        values = self._draw((*c.leading, *trailing), c.scales and c.scales[0])
        if c.transposed and len(c.leading) > 1:
            values = values.transpose(0, 1).contiguous().transpose(0, 1)
        return self._declare(name, values.to(dtype or c.dtype))

    def weight(self, name: str, shape: tuple[int, ...]) -> Tensor:
        c = self.conditions
        return self._declare(name, self._draw(shape, c.scales and c.scales[1]).to(c.weight_dtype))

    def _draw(self, shape: tuple[int, ...], scale: float | None) -> Tensor:
        values = torch.ones(shape, dtype=torch.float32)
        return values if scale is None else values.normal_(scale / 2, scale, generator=self._generator)

    def _declare(self, name: str, values: Tensor) -> Tensor:
        """The module gets a copy, on which an in-place op is seen by the tracer and not by autograd."""
        self.leaves[name] = values.requires_grad_(self.conditions.grad)
        tensor = values.clone()
        self.tracer.declare(tensor, name)
        return tensor

    def run(self, substitutes: Mapping[str, Any], *args: Tensor, **kwargs: Tensor) -> Tensor:
        c = self.conditions
        scene = Scene(substitutes, c.training, self.subject.settings, self.subject.methods)
        self.tracer.protect(*args, *kwargs.values(), *filter(torch.is_tensor, substitutes.values()))
        torch.set_autocast_enabled("cuda", c.autocast)  # only the flag, which needs no GPU
        python_state, numpy_state = random.getstate(), np.random.get_state()
        try:
            with torch.set_grad_enabled(c.grad), torch.autocast("cpu", enabled=c.autocast), self.tracer:
                result = stand_in(self.subject.module, scene)(*args, **kwargs)
        except Exception as error:
            raise Rejected(f"{type(error).__name__}: {error}".splitlines()[0]) from error
        finally:
            self.subject.ops.update(self.tracer.ops)
            torch.set_autocast_enabled("cuda", False)
            if random.getstate() != python_state or not _same_state(np.random.get_state(), numpy_state):
                random.setstate(python_state)
                np.random.set_state(numpy_state)
                raise Unexplained("draws random numbers")
        scene.check_unchanged()
        if not isinstance(result, Tensor):
            raise Unexplained(f"returns a {type(result).__name__}")
        return result

    def confirm(self, theirs: Tensor, ours: Tensor) -> None:
        """Checks two results computed from this trial's leaves, and their gradients."""
        confirm(theirs, ours, list(self.leaves.values()), self._draw(theirs.shape, 1.0))


def confirm(theirs: Tensor, ours: Tensor, leaves: list[Tensor], dy: Tensor) -> None:
    if not _agree(theirs, ours):
        raise Unexplained("gives other outputs than xnorm on probe inputs")
    expected, actual = (
        torch.autograd.grad((y * dy).sum(), leaves, retain_graph=True, materialize_grads=True)
        for y in (theirs, ours)
    )
    if not all(map(_agree, expected, actual)):
        raise Unexplained("gives other gradients than xnorm on probe inputs")


def _same_state(left: Any, right: Any) -> bool:
    return all(map(np.array_equal, left, right))


def _agree(theirs: Tensor, ours: Tensor) -> bool:
    if theirs.shape != ours.shape:
        return False
    return bool((theirs - ours).abs().max() <= _PROBE_TOLERANCE * theirs.abs().max())


def survey(trace: Callable[[Conditions], T]) -> tuple[T, list[Conditions]]:
    """Traces under all conditions. Returns the one result, and plain conditions for each accepted rank.

    A module may reject a rank, a dtype or a layout, as it would in use, but not compute something else.
    """
    results: dict[Conditions, T] = {}
    rejections = []
    for conditions in map(Conditions, _LEADING_SHAPES):
        try:
            results[conditions] = trace(conditions)
        except Rejected as rejection:
            rejections.append(rejection)
    if not any(conditions.leading for conditions in results):
        raise rejections[0]
    accepted = list(results)
    for conditions in accepted[0].variations():
        try:
            results[conditions] = trace(conditions)
        except Rejected as rejection:
            if conditions.dtype == conditions.weight_dtype == torch.float32 and not conditions.transposed:
                raise Unexplained(f"fails in some modes or on some devices ({rejection})") from None
    first = results[accepted[0]]
    if any(result != first for result in results.values()):
        raise Unexplained("computes different things by rank, dtype, device or mode")
    return first, accepted
