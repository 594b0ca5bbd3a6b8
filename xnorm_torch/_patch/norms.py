"""Recognises a module with no projection: a norm, plain, offset, grouped or gated, or an activation."""

from __future__ import annotations

import contextlib
import itertools
import math
from dataclasses import dataclass, replace

import torch
from torch import Tensor, nn

from xnorm._program import Program
from xnorm._recognise import Match, Value, recognise
from xnorm._recognise.algebra import Expr, symbol
from xnorm._recognise.near_misses import why_no_norm
from xnorm._steps.gate import Gate
from xnorm._steps.normalise import Normalise

from .dtypes import add_out_dtypes
from .fused import Fused, with_options
from .internals import full_shape
from .standin import own_tensors
from .swaps import NORM_OPERANDS, ActivationSwap, NormSwap, over_axes
from .tracer import Unexplained, UnknownOp
from .trial import Conditions, Rejected, Subject, Trial, probes, survey

_LARGEST_WEIGHT = 2**18  # probes are as wide as the weight, and run on the CPU
_ANY_WIDTH = 24
_X, _Z = "<x>", "<z>"  # no attribute has these names


def recognise_norm(subject: Subject, backend: str) -> NormSwap:
    tensors = own_tensors(subject.module)
    if any(torch.nn.parameter.is_lazy(t) for t in tensors.values()):
        raise Unexplained("has weights that are not initialised yet; run the model once, then patch it")
    if any(math.prod(full_shape(t)) > _LARGEST_WEIGHT for t in tensors.values()):
        raise Unexplained("has weights that are not those of a norm")
    shapes = {name: full_shape(t) for name, t in tensors.items() if t.is_floating_point()}
    swap = _recognise_by_shape(subject, shapes, backend)
    add_out_dtypes(swap, subject.module)
    return swap


def _recognise_by_shape(subject: Subject, shapes: dict[str, tuple[int, ...]], backend: str) -> NormSwap:
    failures: list[Unexplained | Rejected] = []
    for trailing in _trailing_shapes(subject.module, shapes):
        if len(trailing) == 1:
            with contextlib.suppress(Unexplained, Rejected):
                return _recognise_any_width(subject, shapes, trailing[0], backend)
        try:
            return _Examination(subject, shapes, trailing, len(trailing)).swap(backend)
        except (Unexplained, Rejected) as failure:
            failures.append(failure)
    raise min(failures, key=lambda failure: isinstance(failure, Rejected))


def _trailing_shapes(module: nn.Module, shapes: dict[str, tuple[int, ...]]) -> list[tuple[int, ...]]:
    """Guesses at the last axes of the input: the largest weight's, or else sizes among the settings."""
    largest = max(shapes.values(), key=math.prod, default=())
    if math.prod(largest) > 1:
        return [tuple(itertools.dropwhile(lambda n: n == 1, largest))]
    settings = [tuple(v) if isinstance(v, tuple | list) else (v,) for v in vars(module).values()]
    sizes = [s for s in settings if all(type(n) is int for n in s) and 1 < math.prod(s) <= _LARGEST_WEIGHT]
    return [*sorted(sizes, key=math.prod, reverse=True), (_ANY_WIDTH,)]


def _recognise_any_width(
    subject: Subject, shapes: dict[str, tuple[int, ...]], unit: int, backend: str
) -> NormSwap:
    """A norm with no weights, or with one weight for all its groups, does not fix the input's width."""
    widths = (3 * unit, 2 * unit, unit)
    swaps = [_Examination(subject, shapes, (width,), 0).swap(backend) for width in widths]
    widest = swaps[0]
    norm = widest.gated or widest.plain
    assert norm is not None
    for swap, width in zip(swaps, widths, strict=True):
        program = with_options(norm.program, group_size=None) if widest.group_size == width else norm.program
        same = (swap.gated or swap.plain) == Fused(program, NORM_OPERANDS)
        if not same or (swap.weights, swap.ranks) != (widest.weights, widest.ranks):
            raise Unexplained("computes different things by width")
    return replace(widest, trailing=None)


@dataclass
class _Examination:
    """Examines a module on inputs that end in the axes `trailing`."""

    subject: Subject
    shapes: dict[str, tuple[int, ...]]
    trailing: tuple[int, ...]
    fixed_axes: int

    def swap(self, backend: str) -> NormSwap:
        arguments = self.subject.arguments(at_most=2)
        gated = len(arguments) == 2
        self.subject.gate = arguments[1].name if gated else None
        match, accepted = self._recognise(gated)
        norm = Fused(match.program, NORM_OPERANDS)
        plain = None if gated else norm
        if gated and arguments[1].default is None:  # which does not say that it runs without one
            with contextlib.suppress(Unexplained, Rejected):
                ungated = _without_gate(match)
                if self._recognise(gated=False) == (ungated, accepted):
                    plain = Fused(ungated.program, NORM_OPERANDS)
        weights = match.binding.get("weight"), match.binding.get("bias")
        keeps_strides = False
        with contextlib.suppress(Rejected):
            _, y = self._run(Conditions((2, 3), transposed=True), gated)
            keeps_strides = not y.is_contiguous()
        trial, _ = self._run(accepted[0], gated)
        normalise = norm.step(Normalise)
        return (NormSwap if normalise else ActivationSwap)(
            arguments=tuple(argument.name for argument in arguments),
            ranks=tuple(len(conditions.leading) + len(self.trailing) for conditions in accepted),
            backend=backend,
            plain=plain,
            gated=norm if gated else None,
            group_size=normalise.group_size if normalise else None,
            weights=weights,
            trailing=self.trailing,
            weight_shapes=tuple(self.shapes[name] if name else None for name in weights),
            keeps_strides=keeps_strides,
            kernels=trial.tracer.kernels,
        )

    def _recognise(self, gated: bool) -> tuple[Match, list[Conditions]]:
        dtypes: dict[Conditions, torch.dtype] = {}

        def trace(conditions: Conditions) -> Expr:
            trial, y = self._run(conditions, gated)
            alike = replace(conditions, leading=(), training=True, grad=True, transposed=False)
            if dtypes.setdefault(alike, y.dtype) != y.dtype:
                raise Unexplained("returns different dtypes by rank, layout or mode")
            return trial.tracer.value(y)

        formula, accepted = survey(trace)
        match = self._match(formula, gated)
        norm = Fused(match.program, NORM_OPERANDS)
        for conditions in probes(accepted):
            trial, theirs = self._run(conditions, gated)
            x, z, weight, bias = (trial.leaves.get(match.binding.get(name, "")) for name in NORM_OPERANDS)
            assert x is not None
            trial.confirm(theirs, over_axes(norm, len(self.trailing), x, z, weight, bias, x.dtype, "native"))
        return match, accepted

    def _run(self, conditions: Conditions, gated: bool) -> tuple[Trial, Tensor]:
        trial = Trial(self.subject, conditions, fixed_axes=self.fixed_axes)
        weights = {name: trial.weight(name, shape) for name, shape in self.shapes.items()}
        x = trial.input(_X, self.trailing)
        if not gated:
            y = trial.run(weights, x)
        elif (gate := self.subject.arguments(at_most=2)[1]).kind is gate.KEYWORD_ONLY:
            y = trial.run(weights, x, **{gate.name: trial.input(_Z, self.trailing)})
        else:
            y = trial.run(weights, x, trial.input(_Z, self.trailing))
        if y.shape != x.shape:
            raise Rejected("its output has another shape than its input")
        return trial, y

    def _match(self, formula: Expr, gated: bool) -> Match:
        width = math.prod(self.trailing)
        values = {name: Value(symbol(name), width) for name in ((_X, _Z) if gated else (_X,))}
        for name in sorted(formula.symbols() & self.shapes.keys()):
            values[name] = Value(symbol(name), math.prod(self.shapes[name]), in_every_row=False)
        match = recognise(formula, width, values)
        if match is None or match.binding.get("x") != _X or not match.binding.keys() <= {*NORM_OPERANDS}:
            has_relu = formula.arguments("is_at_most_zero")
            raise UnknownOp("relu") if has_relu else Unexplained(why_no_norm(formula))
        return match


def _without_gate(match: Match) -> Match:
    steps = [step for step in match.program.steps if not isinstance(step, Gate)]
    return Match(Program(*steps), {operand: name for operand, name in match.binding.items() if name != _Z})
