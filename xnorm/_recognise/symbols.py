"""Runs a step's formula on expressions, in place of arrays.

Only the exact value counts here. Roundings, and all that a formula does for its derivatives, change nothing.
"""

from __future__ import annotations

import dataclasses
import math
import operator
from collections.abc import Callable
from typing import Any, NoReturn

import numpy as np

from xnorm._program import Shape, Step
from xnorm._program.formula import Namespace
from xnorm._recognise import algebra
from xnorm._recognise.algebra import Expr, lift
from xnorm._steps.activations import Activating


def after(step: Step, width: int, h: Expr | None, *operands: Expr | None) -> Expr:
    """The row after a step, from the row `h` before it. What the step lacks is None."""
    result = step.formula(_NAMESPACE, *[None if e is None else _Array(e, (width,)) for e in (h, *operands)])
    return (result[0] if step.statistics else result).expr


def by_column(step: Step, *arrays: Any) -> Any:
    """The same for a step that only multiplies, adds and moves: on arrays of an expression per column."""
    return step.formula(
        dataclasses.replace(_NAMESPACE, join=lambda parts: np.concatenate(parts, -1)), *arrays
    )


def activated(activation: str, z: Expr) -> Expr:
    """One of the steps' activations, on its own."""
    return Activating(activation).activated(_NAMESPACE, _Array(z, ())).expr


def clamped(x: Expr, low: float | None, high: float | None) -> Expr:
    """Exactly at a limit, the gradient passes."""
    array = result = _Array(x, ())
    if high is not None:
        result = _NAMESPACE.where(array > high, high, result)
    if low is not None:
        result = _NAMESPACE.where(array < low, low, result)
    return result.expr


def _elementwise(function: Callable[..., Expr]) -> Callable[..., _Array]:
    def on_arrays(*arguments: _Array | float) -> _Array:
        shape = max((a.shape for a in arguments if isinstance(a, _Array)), key=math.prod)
        return _Array(function(*[a.expr if isinstance(a, _Array) else lift(a) for a in arguments]), shape)

    return on_arrays


def _over_last_axis(function: Callable[[Expr, int], Expr]) -> Callable[[_Array], _Array]:
    return lambda a: _Array(function(a.expr, a.shape[-1]), (*a.shape[:-1], 1))


@dataclasses.dataclass
class _Array:
    """One row. Its shape tells a reduction how many elements it runs over."""

    expr: Expr
    shape: Shape

    def reshape(self, shape: Shape) -> _Array:
        return _Array(self.expr, shape)

    __add__ = __radd__ = _elementwise(operator.add)
    __sub__ = _elementwise(operator.sub)
    __mul__ = __rmul__ = _elementwise(operator.mul)
    __truediv__ = _elementwise(operator.truediv)
    __abs__ = _elementwise(lambda x: algebra.apply("abs", x))
    __gt__ = _elementwise(lambda a, b: algebra.is_positive(a - b))
    __lt__ = _elementwise(lambda a, b: algebra.is_positive(b - a))
    __le__ = _elementwise(lambda a, b: algebra.apply("is_at_most_zero", a - b))


def _unknown(*_: Any) -> NoReturn:
    raise NotImplementedError("this operation of the formulas has no meaning on expressions yet")


_NAMESPACE = dataclasses.replace(
    Namespace(*[_unknown for _ in dataclasses.fields(Namespace)]),
    rounded=lambda a, dtype: a,
    stop_gradient=lambda a: a,
    differentiated_as=lambda plain, careful, a: plain(a),
    sum=_over_last_axis(lambda x, size: algebra.mean(x, size) * size),
    amax=_over_last_axis(algebra.maximum),
    rsqrt=_elementwise(lambda x: x**-0.5),
    sigmoid=_elementwise(algebra.sigmoid),
    erfc=_elementwise(algebra.erfc),
    where=_elementwise(lambda condition, a, b: condition * (a - b) + b),
)
