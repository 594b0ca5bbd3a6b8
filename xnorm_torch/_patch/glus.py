"""Recognises an activation, gated or not, with the projections around it.

Projections are black boxes, both here and in the swap, which calls them as the original did. So
they may be quantised, sharded, hooked or given adapters, before patching or after.
"""

from __future__ import annotations

from dataclasses import dataclass, replace
from typing import Any

from torch import Tensor, nn

from xnorm._recognise import Value, recognise
from xnorm._recognise.algebra import Expr, columns, symbol
from xnorm._steps.activate import Activate
from xnorm._steps.glu import Glu

from .dtypes import DECIDED_BY
from .fused import Fused
from .internals import full_shape
from .swaps import GluSwap, gate_parts, has_the_same_gradient
from .tracer import Unexplained
from .trial import Conditions, Subject, Trial, probes, survey

_X = "<x>"  # no attribute has this name
_INPUT_WIDTH = 24


def projection_width(module: nn.Module) -> int | None:
    """The output width of a linear layer, or of a wrapper around one."""
    for layer in (module, *module.children()):
        for name in ("out_features", "nf"):  # `nf` in the Conv1D of transformers
            if isinstance(width := getattr(layer, name, None), int):
                return width
    weight = dict(module.named_parameters(recurse=False)).get("weight")
    shape = () if weight is None or nn.parameter.is_lazy(weight) else full_shape(weight)
    return shape[0] if len(shape) == 2 else None


def recognise_glu(subject: Subject, widths: dict[str, int], backend: str) -> GluSwap:
    (argument,) = subject.arguments(at_most=1, variadic=len(widths) == 1)

    def trace(conditions: Conditions) -> tuple[tuple[str, ...], str | None, Expr]:
        run = _Run(subject, widths, conditions)
        return tuple(run.sources), run.down, run.formula

    (sources, down, formula), accepted = survey(trace)
    glu = _match(formula, {name: widths[name] for name in sources} or {_X: _INPUT_WIDTH})
    for conditions in probes(accepted):
        run = _Run(subject, widths, conditions)
        run.trial.confirm(
            run.hidden, gate_parts(glu, [run.trial.leaves[n] for n in sources or [_X]], "native")
        )
    ranks = tuple(len(conditions.leading) + 1 for conditions in accepted)
    return GluSwap(
        arguments=(argument.name,),
        ranks=ranks,
        backend=backend,
        kernels=run.trial.tracer.kernels,
        glu=glu,
        sources=sources,
        down=down,
        widens=down is None and not DECIDED_BY.keys().isdisjoint(run.trial.tracer.ops),
        trains=has_the_same_gradient(glu),
    )


class _Run:
    """A trial in which each projection returns a fresh symbol.

    `sources` are the projections that were given the input, in order, and `down` is the one that was
    given something else: `hidden`, whose expression is `formula`.
    """

    def __init__(self, subject: Subject, widths: dict[str, int], conditions: Conditions) -> None:
        if not widths:
            conditions = replace(conditions, weight_dtype=conditions.dtype)
        self.trial = trial = Trial(subject, conditions, fixed_axes=1 if widths else 0, clamps=True)
        self.sources: list[str] = []
        self.down: str | None = None
        self._x = trial.input(_X, (_INPUT_WIDTH,))
        self._outputs = {name: trial.input(name, (n,), conditions.weight_dtype) for name, n in widths.items()}
        y = trial.run({name: _Projection(self, name) for name in widths}, self._x)
        if self.down is None:
            self.hidden, self.formula = y, trial.tracer.value(y)
        elif y is not self._outputs[self.down] or trial.tracer.value(y) != symbol(self.down):
            raise Unexplained("does more after its last projection")
        if self.hidden.dtype != conditions.weight_dtype:
            raise Unexplained("changes the dtype between its projections")

    def project(self, name: str, x: Tensor) -> Tensor:
        self.trial.subject.ops.add("projection")
        if name in self.sources or self.down is not None:
            raise Unexplained("does more than project, gate and project")
        if x is self._x:
            self.sources.append(name)
        else:
            self.down, self.hidden, self.formula = name, x, self.trial.tracer.value(x)
        return self._outputs[name]


@dataclass
class _Projection:
    _run: _Run
    _name: str

    def __call__(self, *args: Tensor, **kwargs: object) -> Tensor:
        if len(args) != 1 or kwargs:
            raise Unexplained(f"passes extra arguments to {self._name}")
        return self._run.project(self._name, args[0])

    def __getattr__(self, name: str) -> Any:
        raise Unexplained(f"reads {self._name}.{name}")


def _match(formula: Expr, sources: dict[str, int]) -> Fused:
    """The operands are the projections as they are, or else the two halves of the only one."""
    whole = {name: Value(symbol(name), length) for name, length in sources.items()}
    name, length = next(iter(sources.items()))
    tries = [(length, whole)]
    if len(sources) == 1:
        half = length // 2
        runs = {"first half": (0, half), "second half": (half, length)}
        halves = {key: Value(columns(symbol(name), a, b), b - a) for key, (a, b) in runs.items()}
        tries = [(half, whole), (half, halves), (length, whole)]
    for width, values in tries:
        match = recognise(formula, width, values)
        if match and any(isinstance(step, Glu | Activate) for step in match.program.steps):
            operand_of = {value: operand for operand, value in match.binding.items()}
            return Fused(match.program, tuple(operand_of[value] for value in values))
    if formula.arguments("is_positive"):
        raise Unexplained("runs clamp, but not as a GLU with a limit does")
    raise Unexplained("is not SwiGLU, GeGLU, or another of xnorm's GLUs or activations")
