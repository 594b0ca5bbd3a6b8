"""How a job spreads over vmap's axes, and over devices with no exchange of activations."""

from __future__ import annotations

import math
from collections.abc import Mapping

from xnorm._program.formula import Array, Namespace
from xnorm._program.job import Job, row_shape
from xnorm._program.operands import Arrays, Shape, follows
from xnorm._program.program import Program


def under_vmap(job: Job, mapped: Mapping[str, bool]) -> tuple[Job, list[str]]:
    """The job for a new leading axis, and the inputs that must have that axis. `mapped` says which do."""
    operand = job.program.operand
    in_rows = [name for name in mapped if operand(name).in_every_row]
    own_parameters = any(mapped[name] for name in mapped if name not in in_rows)
    own_results = any(not operand(name).in_every_row or operand(name).rows_innermost for name in job.names)
    if job.batch_axes or own_parameters or own_results or job.program.ties_rows:
        return job._replace(batch_axes=job.batch_axes + 1), list(mapped)
    return job, in_rows  # just more rows


def numbered(xp: Namespace, job: Job, like: Array, rows: Shape, *, split: bool) -> tuple[Job, Arrays]:
    """A job that can run on a part of these rows, or on several sets of them, and the inputs that it gains.

    A step that depends on an element's place is told the number of each row, which then travels as the rows
    do. If the width may be `split` between devices, it is told those of the columns too.
    """
    program, width = job.program, rows[-1]
    whole_width = width if split and column_unit(program, width) < width else None
    steps = [step.numbered(whole_width) for step in program.steps]
    if all(new is old for new, old in zip(steps, program.steps, strict=True)):
        return job, {}
    program = Program(*steps)
    shapes = {"row_numbers": (*rows[:-1], 1), "column_numbers": (width,)}
    numbers = {name: xp.count(like, shape) for name, shape in shapes.items() if name in program.inputs}
    return job._replace(program=program), numbers


def axes_of(job: Job, shapes: Mapping[str, Shape]) -> dict[str, tuple[int | None, ...]]:
    """For each axis of each array, the axis of the rows that it is split with. None if it stays whole."""
    rows = row_shape(job, shapes)
    if job.program.ties_rows:
        return {
            name: (*range(job.batch_axes), *[None] * (len(shape) - job.batch_axes))
            for name, shape in shapes.items()
        }
    return {
        name: follows(job.program.operand(name), shape, rows, job.batch_axes)
        for name, shape in shapes.items()
    }


def column_unit(program: Program, width: int) -> int:
    """The run of columns that must stay on one device."""
    units = [width if program.ties_rows else 1]
    for operand in (*program.inputs.values(), *program.outputs.values()):
        if operand.kind == "statistic":
            units.append(operand.span or width)
        units.append(width if operand.parts > 1 and not operand.interleaved else operand.repeats or 1)
    return math.lcm(*units)


def splits_width(program: Program, width: int, shards: int) -> bool:
    return width % (shards * column_unit(program, width)) == 0
