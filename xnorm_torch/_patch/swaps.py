"""What a patched forward runs. This is the hot path, and the only part that `torch.compile` sees.

A swap holds no reference to a module, so equal modules share one, and it is copied and pickled with
them. It takes only the calls that were examined, and returns None to leave any other to the original.
"""

from __future__ import annotations

import functools
from dataclasses import dataclass, field, replace
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.compiler import is_dynamo_compiling

from xnorm._program.checks import MAX_WIDTH
from xnorm._steps.activations import Activating
from xnorm._steps.affine import Affine
from xnorm._steps.gate import Gate
from xnorm._steps.glu import Glu as GluStep
from xnorm._steps.normalise import Normalise
from xnorm_torch._arrays import NAMESPACE
from xnorm_torch._order import inverse, memory_order

from .first_swaps import Glu, Norm  # pickles look for the two here
from .fused import DTYPES, Fused
from .internals import TRACING_TENSORS, is_observed, is_tracing

Path = tuple[str, ...]

NORM_OPERANDS = ("x", "z", "weight", "bias")
# PyTorch's own op for each activation, for the projections' outputs that the kernels cannot take.
_ACTIVATIONS: dict[str, Any] = {
    "silu": F.silu,
    "gelu": F.gelu,
    "gelu_tanh": functools.partial(F.gelu, approximate="tanh"),
}
_UNROUNDED = replace(NAMESPACE, rounded=lambda a, dtype: a)
# PyTorch launches from C++, so one or two of its kernels cost the host less than one of ours: about 10 µs
# less going forward, and 70 with the backward pass. From about this many elements the GPU wins that back.
_WORTH_A_LAUNCH = 2**23
MANY = 3  # kernels, which cost the host at least as much as ours


def is_ordinary(t: Any) -> bool:
    """False for float64, which has no kernels, and for subclasses with rules of their own, as DTensor."""
    kind = type(t)
    # ONNX has no op of ours, and has its own for the original's.
    plain = (
        kind is Tensor
        or kind is nn.Parameter
        or (kind in TRACING_TENSORS and not torch.onnx.is_in_onnx_export())
    )
    return plain and t.dtype in DTYPES and not t.is_nested


def _resolve(root: Any, path: Path) -> Any:
    for name in path:
        root = getattr(root, name, None)
    return root


@dataclass(frozen=True)
class Guard:
    """The settings that a forward read when it was traced, and the children and methods that it called."""

    settings: tuple[tuple[Path, Any], ...] = ()
    children: tuple[Path, ...] = ()
    methods: tuple[Path, ...] = ()  # of a class, which an instance may override

    def is_current(self, module: nn.Module) -> bool:
        for path, expected in self.settings:
            value = _resolve(module, path)
            if value is not expected and (isinstance(value, Tensor) or value != expected):
                return False
        for path in self.methods:  # noqa: SIM110  (a generator costs more than the check)
            if path[-1] in _resolve(module, path[:-1]).__dict__:
                return False
        return True

    def called(self, module: nn.Module) -> list[nn.Module]:
        return [_resolve(module, path) for path in self.children]

    def admits(self, module: nn.Module) -> bool:
        if not self.is_current(module):
            return False
        for path in self.children:  # noqa: SIM110  (a generator costs more than the check)
            if is_observed(_resolve(module, path)):
                return False
        return True


@dataclass(frozen=True, kw_only=True)
class Swap:
    arguments: tuple[str, ...]
    ranks: tuple[int, ...]
    backend: str
    guard: Guard = Guard()
    kernels: int = MANY  # that the original launches for what the swap does in one

    growth = 1  # from the input's elements to those of the op

    @property
    def activation(self) -> str | None:
        """Its name, if an activation is all that the op does."""
        return None

    def call(self, module: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        """The forward's result, or `NotImplemented`."""
        inputs = _by_position(self.arguments, args, kwargs) if kwargs else args
        if inputs and not args and self.gives_way(inputs[0]):
            return NotImplemented
        y = self.run(module, *inputs) if 0 < len(inputs) <= len(self.arguments) else None
        return NotImplemented if y is None else y

    def run(self, module: nn.Module, *inputs: Any) -> Tensor | None:
        raise NotImplementedError

    def gives_way(self, x: Any) -> bool:
        """Whether a call takes the time of its launches, and the original's are the quicker.

        Such a call is slower than before by what this takes. Other tracers pass no plain tensor.
        """
        return (
            self.kernels < MANY
            and type(x) is Tensor
            and x.is_cuda
            and self.backend == "auto"
            and not (is_dynamo_compiling() or is_tracing())
            and x.numel() * self.growth < _WORTH_A_LAUNCH
        )


def _by_position(names: tuple[str, ...], args: tuple[Any, ...], kwargs: dict[str, Any]) -> tuple[Any, ...]:
    """All the arguments in order, or none unless the keywords name just the next ones."""
    rest = [kwargs[name] for name in names[len(args) : len(args) + len(kwargs)] if name in kwargs]
    return (*args, *rest) if len(rest) == len(kwargs) else ()


def over_axes(
    norm: Fused,
    axes: int,
    x: Tensor,
    z: Tensor | None,
    weight: Tensor | None,
    bias: Tensor | None,
    dtype: torch.dtype,
    backend: str,
) -> Tensor:
    """Runs a norm with the last `axes` axes of `x` as its row."""
    if weight is not None and weight.ndim > 1:
        weight = weight.flatten()
    if bias is not None and bias.ndim > 1:
        bias = bias.flatten()
    if axes == 1:
        return norm.run((x, z, weight, bias), dtype, backend)
    z = None if z is None else z.flatten(-axes)
    return norm.run((x.flatten(-axes), z, weight, bias), dtype, backend).view(x.shape)


def in_memory_order(norm: Fused, axes: int, x: Tensor, z: Tensor | None, *rest: Any) -> Tensor:
    """`over_axes` for heads that are transposed. They are read in place, and come out in the same layout."""
    leading = x.ndim - axes
    order = memory_order(x.stride()[:leading]) + list(range(leading, x.ndim))
    z = None if z is None else z.permute(order)
    return over_axes(norm, axes, x.permute(order), z, *rest).permute(inverse(order))


@dataclass(frozen=True, kw_only=True)
class NormSwap(Swap):
    plain: Fused | None  # for a call without a gate, if the module takes one
    gated: Fused | None  # for a call with a gate, likewise
    group_size: int | None
    weights: tuple[str | None, str | None]  # the module's attributes that are the weight and the bias
    trailing: tuple[int, ...] | None  # the input's last axes; None for any whole number of groups
    weight_shapes: tuple[tuple[int, ...] | None, ...]
    keeps_strides: bool
    # By device, autocast's dtype, and the dtypes of x, z, weight and bias; as of this version of PyTorch.
    out_dtypes: dict[tuple[Any, ...], torch.dtype] = field(default_factory=dict, hash=False)
    torch_version: str = ""

    def run(  # type: ignore[override]
        self, module: nn.Module, x: Tensor, z: Tensor | None = None
    ) -> Tensor | None:
        found = self.admit(module, x, z)
        if found is None:
            return None
        weight, bias, dtype = found
        norm, axes = self.plain if z is None else self.gated, len(self.trailing) if self.trailing else 1
        assert norm is not None
        if x.is_contiguous():
            return over_axes(norm, axes, x, z, weight, bias, dtype, self.backend)
        if not self.keeps_strides:
            return over_axes(norm, axes, x, z, weight, bias, dtype, self.backend).contiguous()
        return in_memory_order(norm, axes, x, z, weight, bias, dtype, self.backend)

    def admit(self, module: nn.Module, x: Any, z: Any) -> tuple[Any, Any, torch.dtype] | None:
        """The weight, the bias and the result's dtype, if such a call was examined."""
        if not is_ordinary(x) or not self._takes(x, z) or (self.plain if z is None else self.gated) is None:
            return None
        weight_name, bias_name = self.weights
        weight = getattr(module, weight_name) if weight_name else None
        bias = getattr(module, bias_name) if bias_name else None
        weight_shape, bias_shape = self.weight_shapes
        if not (_fits(weight, weight_shape) and _fits(bias, bias_shape) and self.guard.admits(module)):
            return None
        dtype = self._out_dtype(x, z, weight, bias)
        return None if dtype is None else (weight, bias, dtype)

    def _takes(self, x: Tensor, z: Tensor | None) -> bool:
        shape = x.shape
        if len(shape) not in self.ranks or x.is_meta:
            return False
        if z is not None and not _fits(z, shape):
            return False
        if self.trailing is None:
            return shape[-1] > 0 and shape[-1] % (self.group_size or 1) == 0
        return shape[-len(self.trailing) :] == self.trailing

    def _out_dtype(
        self, x: Tensor, z: Tensor | None, weight: Tensor | None, bias: Tensor | None
    ) -> torch.dtype | None:
        device = "cuda" if x.is_cuda else x.device.type
        key = (
            device,
            torch.is_autocast_enabled(device) and torch.get_autocast_dtype(device),
            x.dtype,
            None if z is None else z.dtype,
            None if weight is None else weight.dtype,
            None if bias is None else bias.dtype,
        )
        return self.out_dtypes.get(key)

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state)
        if vars(self).pop("was_one_kernel", False):
            vars(self).update(kernels=1)
        if isinstance(first := vars(self).pop("norm", None), Norm):
            vars(self).update(first.fields(NORM_OPERANDS, vars(self).pop("needs_gate")))

    def __str__(self) -> str:
        fused = self.gated or self.plain
        assert fused is not None
        norm, gate, affine = fused.step(Normalise), fused.step(Gate), fused.step(Affine)
        assert norm is not None
        words = [f"{norm.word}_gated" if gate else norm.word]
        if gate:
            place = fused.program.steps.index
            words.append(
                f"{gate.activation} gate {'after' if place(gate) > place(norm) else 'before'} the norm"
            )
        if norm.group_size:
            words.append(f"groups of {norm.group_size}")
        if affine and affine.offset:
            words.append(f"weight + {affine.offset:g}")
        return ", ".join(words)


@dataclass(frozen=True, kw_only=True)
class ActivationSwap(NormSwap):
    """It has no weights. Its result's dtype is looked up as a norm's is, since autocast widens a power."""

    def _takes(self, x: Tensor, z: Tensor | None) -> bool:
        return super()._takes(x, z) and x.is_contiguous() and x.shape[-1] <= MAX_WIDTH

    @property
    def activation(self) -> str:
        assert self.plain is not None
        return self.plain.program.steps[1].word

    def __str__(self) -> str:
        return self.activation


def _fits(t: Any, shape: tuple[int, ...] | None) -> bool:
    return shape is None or (is_ordinary(t) and t.shape == shape)


def gate_parts(fused: Fused, parts: list[Tensor], backend: str) -> Tensor:
    """Runs a GLU on two projections, or on one. That is cut in two unless the program reads it packed."""
    arrays = parts if len(parts) == len(fused.operands) else parts[0].chunk(2, -1)
    return fused.run(arrays, parts[0].dtype, backend)


@dataclass(frozen=True, kw_only=True)
class GluSwap(Swap):
    """An MLP. Its program is a GLU, or an activation alone."""

    glu: Fused
    sources: tuple[str, ...]  # in the original's order, which matters to adapters with dropout
    down: str | None
    trains: bool = True  # False if the original's gradient differs exactly at a limit
    widens: bool = False  # whether autocast may make the original return fp32

    @property
    def growth(self) -> int:  # type: ignore[override]
        return 4 if self.sources else 1  # as is usual for a hidden layer

    @property
    def activation(self) -> str | None:
        return None if isinstance(self._step, GluStep) else self._step.activation

    def run(  # type: ignore[override]
        self, module: nn.Module, x: Tensor
    ) -> Tensor | None:
        if not is_ordinary(x) or x.ndim not in self.ranks or not self.guard.admits(module):
            return None
        if (not self.trains and torch.is_grad_enabled()) or (self.widens and torch.is_autocast_enabled()):
            return None
        hidden = self._gate([getattr(module, name)(x) for name in self.sources] or [x])
        return getattr(module, self.down)(hidden) if self.down else hidden

    def _gate(self, parts: list[Tensor]) -> Tensor:
        first, gated = parts[0], self.glu.operands != ("x",)
        if len(parts) == 1:
            fusable = is_ordinary(first) and not (gated and first.shape[-1] % 2)
        else:
            fusable = is_ordinary(first) and _fits(parts[1], first.shape) and parts[1].dtype == first.dtype
        if fusable:
            return gate_parts(self.glu, parts, self.backend)
        step = self._step
        if not isinstance(step, GluStep):
            return _natively(step, first)
        if len(parts) == 1:
            parts = [first[..., 0::2], first[..., 1::2]] if step.interleaved else [*first.chunk(2, -1)]
        gate, up = parts if self.glu.operands[0] == "gate" else parts[::-1]
        if step.limit is None and not step.up_offset:
            return _natively(step, gate) * up
        return step.formula(_UNROUNDED, None, gate, up, None, None)

    @property
    def _step(self) -> Activating:
        return next(step for step in self.glu.program.steps if isinstance(step, Activating))

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update({"kernels": 2} | state)
        if isinstance(first := state["glu"], Glu):
            vars(self).update(glu=first.fused(len(self.sources)))
        vars(self).update(trains=has_the_same_gradient(self.glu))  # as of this version of PyTorch

    def __str__(self) -> str:
        step = self._step
        if not isinstance(step, GluStep):
            return step.word
        words = {
            step.word: True,
            "tanh": step.activation == "gelu_tanh",
            step.activation: step.word == "glu",
            f"alpha {step.alpha:g}": step.alpha != 1,
            f"limit {step.limit or 0:g}" + " after the activation" * step.limit_after: step.limit is not None,
            f"up + {step.up_offset:g}": step.up_offset,
            "interleaved" if step.interleaved else "packed": len(self.sources) < 2,
            "only without gradients": not self.trains,
        }
        return ", ".join(word for word, holds in words.items() if holds)


def _natively(step: Activating, z: Tensor) -> Tensor:
    own = _ACTIVATIONS.get(step.activation) if step.alpha == 1 else None
    return own(z) if own else step.activated(NAMESPACE, z)


def has_the_same_gradient(fused: Fused) -> bool:
    """As PyTorch's ops. In bf16, values do land exactly on a limit."""
    step = fused.step(GluStep)
    if step is None or step.limit is None:
        return True
    from xnorm_torch._compiler.internals import clamp_passes_at_limit  # which imports Dynamo

    return clamp_passes_at_limit()
