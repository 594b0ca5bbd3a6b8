"""Cut a program in two or three, in the rare case that no one tile suits all its steps."""

from __future__ import annotations

from xnorm._program import Measuring, Program
from xnorm._steps.read import Read
from xnorm._steps.round import Round
from xnorm._steps.store import Store


def passes(program: Program, width: int) -> list[Program]:
    """Programs that give the same results, if each one's `y` is the next one's `x`."""
    steps = program.steps
    if _needs_plain_rows(program):
        cut, rounding = [(index, step) for index, step in enumerate(steps) if isinstance(step, Round)][-1]
        return [*passes(Program(*steps[:cut], Store(rounding.dtype)), width), Program(Read(), *steps[cut:])]
    for place, step in enumerate(steps):
        pairs = step.pairs
        if pairs is None:
            continue
        misfits = [
            index
            for index, other in enumerate(steps)
            if isinstance(other, Measuring) and not pairs.fit(other.span or width)
        ]
        if misfits and misfits[0] < place:
            return [
                Program(*steps[:place], Store("float32")),
                *passes(Program(Read(), *steps[place:]), width),
            ]
        if misfits:  # a quantised result is rounded first, so nothing is lost in storing it there
            roundings = [(i, s.dtype) for i, s in enumerate(steps[: misfits[0]]) if isinstance(s, Round)]
            cut, dtype = next((found for found in roundings if found[0] > place), (misfits[0], "float32"))
            return [Program(*steps[:cut], Store(dtype)), Program(Read(), *steps[cut:])]
    return [program]


def _needs_plain_rows(program: Program) -> bool:
    """Whether the last step needs neighbouring rows or columns, which an earlier one holds apart."""
    pairs = any(step.pairs is not None for step in program.steps)
    if program.steps[-1].block is not None:
        return pairs or program.routed
    return pairs and program.outputs["y"].span is not None
