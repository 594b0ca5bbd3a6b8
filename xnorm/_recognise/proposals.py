"""The steps that are worth trying for an expression, with their options guessed from it.

A guess may be wrong: the search checks each against the step's formula. To have another step recognised, give
it a place in one of the `chains`.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence

from xnorm._program import Step
from xnorm._recognise.algebra import Expr
from xnorm._steps.activate import Activate
from xnorm._steps.activations import ACTIVATIONS
from xnorm._steps.affine import Affine
from xnorm._steps.gate import Gate
from xnorm._steps.glu import Glu
from xnorm._steps.normalise import Normalise
from xnorm._steps.read import Read
from xnorm._steps.store import Store

Place = Sequence[Step | None]  # the steps that may stand at one place in a program; None leaves it empty
Chains = Callable[[Expr, int], Iterator[Sequence[Place]]]

_DTYPE = "float32"  # an expression has no dtypes, so the reader puts in its own


def chains(target: Expr, width: int) -> Iterator[Sequence[Place]]:
    """The forms that a program may take, each as its places in order."""
    store = [Store(_DTYPE)]
    gates = [None, Gate("silu"), Gate("sigmoid")]
    for size in sorted(target.mean_sizes()):
        if size > 1 and width % size == 0:
            group_size = None if size == width else size
            yield [Read()], gates, _norms(target, group_size), _affines(target, group_size), gates, store
    if not target.mean_sizes():
        yield [Read()], [Activate(name) for name in ACTIVATIONS], store
        yield _glus(target), store


def bare_norms(target: Expr, width: int) -> Iterator[Sequence[Place]]:
    """For a graph, where the steps around a norm are found one by one. Some spellings mix in a weight."""
    averaged = _norms(target, None)
    summed = [Normalise(False, _without_noise(eps * width), summed=True) for eps in _epsilons(target)]
    yield [Read()], [*averaged, *summed], [None, Affine(), Affine(bias=True)], [Store(_DTYPE)]


def _without_noise(value: float) -> float:
    """Undoes the rounding of a division by the width, and of the product that follows it."""
    return float(f"{value:.14g}")


def _epsilons(target: Expr) -> list[float]:
    """`eps` is a constant under an inverse root."""
    return sorted(eps for eps in {base.constant for base in target.brackets(-0.5)} or {0.0} if eps >= 0)


def _norms(target: Expr, group_size: int | None) -> Place:
    return [Normalise(centred, eps, group_size) for eps in _epsilons(target) for centred in (False, True)]


def _affines(target: Expr, group_size: int | None) -> Place:
    """A weight's offset is the coefficient of the terms that lack the weight."""
    offsets = sorted({0.0, *target.terms.values()}, key=abs)
    weighted = [Affine(True, bias, offset, group_size) for offset in offsets for bias in (False, True)]
    return [None, *weighted, Affine(False, True, 0.0, group_size)]


def _glus(target: Expr) -> Place:
    """A limit is a constant in a comparison, and `alpha` a coefficient in a sigmoid."""
    bounds = sorted({abs(argument.constant) for argument in target.arguments("is_positive")})
    limits: list[tuple[float | None, bool]] = [(None, False)]
    if bounds:
        limits = [(bounds[0], after) for after in (False, True)]
    alphas = {c for argument in target.arguments("sigmoid") for c in argument.terms.values()}
    activations = [("silu", alpha) for alpha in (1.0, *sorted(alphas - {1.0}, key=abs))]
    activations += [(name, 1.0) for name in ACTIVATIONS if name not in ("silu", "quick_gelu")]
    return [
        Glu(name, _DTYPE, *packing, (False, False), alpha, *limit, offset)
        for offset in _up_offsets(target)
        for name, alpha in activations
        for limit in limits
        for packing in ((False, False), (True, False), (True, True))
    ]


def _up_offsets(target: Expr) -> list[float]:
    """In `first * (up + offset)`, it is the ratio of two terms that differ only by `up`."""
    ratios = {
        _without_noise(target.terms[rest] / coefficient)
        for product, coefficient in target.terms.items()
        for atom, power in product
        if power == 1 and atom.name not in ("is_positive", "is_at_most_zero", "sigmoid", "erfc")
        if (rest := product - {(atom, power)}) in target.terms
    }
    return sorted({0.0, *ratios}, key=abs)
