"""Tries the proposed steps in order, with each way to bind their operands, until they give the expression."""

from __future__ import annotations

import itertools
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from xnorm._program import Operand, Program, Step
from xnorm._recognise import algebra, proposals, symbols
from xnorm._recognise.algebra import Expr

Binding = dict[str, str]  # from an operand's name to that of its value


class Value(NamedTuple):
    """An array that an operand may be bound to."""

    expr: Expr
    length: int  # of its last axis
    in_every_row: bool = True  # or else it is one vector for all rows


class Match(NamedTuple):
    """A program that is algebraically the expression. Dtypes and leading axes are for the reader to check."""

    program: Program
    binding: Binding


def recognise(
    target: Expr, width: int, values: Mapping[str, Value], chains: proposals.Chains = proposals.chains
) -> Match | None:
    """The program that computes `target`, on rows of this width, with each of the values as one operand."""
    search = _Search(target, width, values)
    for places in chains(target, width):
        for match in search.matches(places, (), {}, None):
            return match
    return None


@dataclass
class _Search:
    target: Expr
    width: int
    values: Mapping[str, Value]

    def matches(
        self, places: Sequence[proposals.Place], steps: tuple[Step, ...], binding: Binding, h: Expr | None
    ) -> Iterator[Match]:
        """The ways to fill the remaining places, after `steps` have made the row `h`."""
        if not places:
            if len(binding) == len(self.values) and h == self.target:
                yield Match(Program(*steps), binding)
            return
        for step in places[0]:
            if step is None:
                yield from self.matches(places[1:], steps, binding, h)
                continue
            for wider in self._bindings(step, binding):
                operands = [None if o is None else self._read(o, wider) for o in step.operands]
                row = symbols.after(step, self.width, h, *operands)
                yield from self.matches(places[1:], (*steps, step), wider, row)

    def _bindings(self, step: Step, binding: Binding) -> Iterator[Binding]:
        """Each way to give a step's operands values that are still free. No two steps share an operand."""
        operands = {o.name: o for o in step.operands if o is not None}
        if operands.keys().isdisjoint(binding):
            free = [name for name in self.values if name not in binding.values()]
            for names in itertools.permutations(free, len(operands)):
                if all(map(self._fits, operands.values(), names)):
                    yield binding | dict(zip(operands, names, strict=True))

    def _fits(self, operand: Operand, name: str) -> bool:
        value, lengths = self.values[name], (operand.length(self.width), operand.repeats)
        return value.in_every_row == operand.in_every_row and value.length in lengths

    def _read(self, operand: Operand, binding: Binding) -> Expr:
        whole, start = self.values[binding[operand.name]].expr, operand.part * self.width
        if operand.interleaved:
            return algebra.columns(whole, operand.part, operand.parts * self.width, operand.parts)
        return whole if operand.parts == 1 else algebra.columns(whole, start, start + self.width)
