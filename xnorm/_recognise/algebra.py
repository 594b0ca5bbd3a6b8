"""Expressions in a normal form, so that two spellings of one formula compare equal.

An expression is a sum of products of powers of atoms. `x / sqrt(v)` and `x * v ** -0.5` are the
same product; `x.pow(2).sum(-1) / n` and `(x * x).mean(-1)` are the same atom. Shapes and roundings
are not represented: the reader that builds an expression answers for both.
"""

from __future__ import annotations

import math
from collections.abc import Iterable, Iterator
from dataclasses import dataclass


@dataclass(frozen=True)
class Atom:
    """What the normal form cannot expand: a named input, or a function of an expression."""

    name: str
    argument: Expr | None = None
    sizes: tuple[int, ...] = ()


Product = frozenset[tuple[Atom, float]]


class Expr:
    """A sum of products, each with its coefficient."""

    def __init__(self, terms: Iterable[tuple[Product, float]]) -> None:
        totals: dict[Product, float] = {}
        for product, coefficient in terms:
            before = totals.get(product, 0.0)
            totals[product] = 0.0 if math.isclose(before, -coefficient) else before + coefficient
        self.terms = {product: total for product, total in totals.items() if total}

    def __hash__(self) -> int:
        return hash(frozenset(self.terms))

    def __eq__(self, other: object) -> bool:
        """Coefficients need only agree in fp32: sqrt(2 / pi) is often written out to ten digits."""
        return (
            isinstance(other, Expr)
            and self.terms.keys() == other.terms.keys()
            and all(math.isclose(c, other.terms[p], rel_tol=1e-7) for p, c in self.terms.items())
        )

    def __add__(self, other: Expr | float) -> Expr:
        return Expr([*self.terms.items(), *lift(other).terms.items()])

    def __neg__(self) -> Expr:
        return self * -1

    def __sub__(self, other: Expr | float) -> Expr:
        return self + -lift(other)

    def __mul__(self, other: Expr | float) -> Expr:
        theirs = lift(other).terms.items()
        return Expr((_multiply(p, q), c * d) for p, c in self.terms.items() for q, d in theirs)

    def __truediv__(self, other: Expr | float) -> Expr:
        divisor = lift(other)
        if divisor.terms.keys() == {frozenset()}:  # n / n is exactly 1, and n * n ** -1 is not
            return Expr((product, c / divisor.constant) for product, c in self.terms.items())
        return self * divisor**-1

    def __pow__(self, exponent: float) -> Expr:
        if exponent in (1, 2, 3):
            return self if exponent == 1 else self * self ** (exponent - 1)
        if len(self.terms) == 1:
            ((product, coefficient),) = self.terms.items()
            loses_sign = coefficient < 0 or any(power % 2 == 0 for _, power in product)  # (x²) ** 0.5
            if exponent % 1 == 0 or not loses_sign:
                return Expr([(frozenset((a, p * exponent) for a, p in product), coefficient**exponent)])
        scale = max((abs(c) for product, c in self.terms.items() if product), default=1.0)
        return apply("bracket", self / scale) ** exponent * scale**exponent

    @property
    def constant(self) -> float:
        return self.terms.get(frozenset(), 0.0)

    def factors(self) -> Iterator[tuple[Atom, float]]:
        """Every atom with its power, nested ones included."""
        for product in self.terms:
            for atom, power in product:
                yield atom, power
                if atom.argument is not None:
                    yield from atom.argument.factors()

    def symbols(self) -> set[str]:
        return {atom.name for atom, _ in self.factors() if atom.argument is None}

    def mean_sizes(self) -> set[int]:
        return {atom.sizes[0] for atom, _ in self.factors() if atom.name == "mean" and atom.sizes}

    def arguments(self, name: str) -> list[Expr]:
        """What a function is applied to."""
        return [a.argument for a, _ in self.factors() if a.name == name and a.argument is not None]

    def brackets(self, power: float) -> list[Expr]:
        """The sums that are raised to this power, each scaled so that its largest variable term has 1."""
        return [a.argument for a, p in self.factors() if a.name == "bracket" and a.argument and p == power]


def _multiply(left: Product, right: Product) -> Product:
    powers = dict(left)
    for atom, power in right:
        powers[atom] = powers.get(atom, 0) + power
    return frozenset((atom, power) for atom, power in powers.items() if power)


def lift(value: Expr | float) -> Expr:
    return value if isinstance(value, Expr) else Expr([(frozenset(), float(value))])


def apply(name: str, argument: Expr | None, *sizes: int) -> Expr:
    return Expr([(frozenset({(Atom(name, argument, sizes), 1)}), 1.0)])


def symbol(name: str) -> Expr:
    return apply(name, None)


def columns(x: Expr, start: int, stop: int, step: int = 1) -> Expr:
    return apply("columns", x, start, start + step * len(range(start, stop, step)), step)


def is_positive(x: Expr) -> Expr:
    """At zero it is 0. So the side that a `where` takes there, with its gradient, is part of the form."""
    return apply("is_positive", x)


def mean(x: Expr, size: int) -> Expr:
    """The mean of each run of `size` elements. It is linear, and what is the same along a run factors out."""
    total = lift(0)
    for product, coefficient in x.terms.items():
        outside = frozenset((a, p) for a, p in product if _is_statistic(a, size))
        inside = product - outside
        averaged = apply("mean", Expr([(inside, 1.0)]), size) if inside else 1.0
        total += Expr([(outside, coefficient)]) * averaged
    return total


def maximum(x: Expr, size: int) -> Expr:
    """The largest of each run of `size` elements."""
    return apply("maximum", x, size)


def _is_statistic(atom: Atom, size: int) -> bool:
    """Whether it has one value for each run: it reduces the run, or is a function of atoms that do."""
    if atom.sizes or atom.argument is None:
        return atom.name in ("mean", "maximum") and atom.sizes == (size,)
    return all(_is_statistic(a, size) for product in atom.argument.terms for a, _ in product)


# Of two functions that can stand for each other, only one is an atom.


def sigmoid(x: Expr) -> Expr:
    return apply("sigmoid", x)


def tanh(x: Expr) -> Expr:
    return sigmoid(x * 2) * 2 - 1


def erfc(x: Expr) -> Expr:
    return apply("erfc", x)


def erf(x: Expr) -> Expr:
    return erfc(-x) - 1
