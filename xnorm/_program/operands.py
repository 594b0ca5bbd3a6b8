"""An operand is an array that a step reads or writes.

The rows have the shape `[*batch, *leading, width]`, where `batch` stands for the axes that `vmap` adds. Every
array has the batch axes. Its kind says what else it has:

    kind        shape after the batch axes                        such as
    elements    [*leading, width]                                 the residual
    statistic   [*leading, width / span]                          the mean
    vector      [width]                                           the weight
    scalar      any axes of size 1; or it is a Python number       a static scale
    broadcast   a vector's, or the rows' with 1 on any axes       a modulation
    blocks      see `Blocks`                                      a transposed result
"""

from __future__ import annotations

import math
from typing import Any, NamedTuple

from xnorm._dtypes import FLOATS

Shape = tuple[int, ...]
Arrays = dict[str, Any]  # by their operands' names

ROUTING = "routing"  # the operand that gives each of a token's slots its row among the experts' inputs


class Routed(NamedTuple):
    """An array that is reached through a routing, and so has more or fewer rows than the job."""

    slots: int  # of each token
    per_slot: bool  # it has a row for each slot, and the job one for each token; otherwise the reverse

    def leading(self, rows: Shape) -> Shape:
        """Its leading axes, given the job's."""
        return (*rows[:-1], rows[-1] * self.slots if self.per_slot else rows[-1] // self.slots)

    def rows(self, leading: Shape) -> Shape:
        """The inverse."""
        return Routed(self.slots, not self.per_slot).leading(leading)


class Blocks(NamedTuple):
    """An array with a value for each block of the matrix that all the rows make. The last may be short."""

    rows: int | None  # in a block; None for all
    columns: int
    transposed: bool = False
    swizzled: bool = False  # it is padded and flat; see `_kernels/matrix.py`

    def shape(self, leading: Shape, width: int) -> Shape:
        count = 1 if self.rows is None else (math.prod(leading) + self.rows - 1) // self.rows
        height, length = count, (width + self.columns - 1) // self.columns
        if self.transposed:
            height, length = length, height
        if self.swizzled:
            return (round_up(height, SWIZZLE_ROWS) * round_up(length, SWIZZLE_COLUMNS),)
        return height, length


SWIZZLE_ROWS, SWIZZLE_COLUMNS = 128, 4


def round_up(count: int, multiple: int) -> int:
    return (count + multiple - 1) // multiple * multiple


class Operand(NamedTuple):
    name: str  # the argument that brings it, as an error names it
    kind: str = "elements"
    dtypes: tuple[str, ...] = FLOATS  # those that an input may have; an output has the first
    gradient: bool = True  # whether one flows through it
    added: bool = False  # it is only added to the row, so no gradient of its step depends on its values
    repeats: int | None = None  # its last axis may have this length instead, and then repeats along the row
    span: int | None = None  # the columns that share one value of a statistic; None for the whole row
    part: int = 0  # which of `parts` equal pieces of the array's last axis the step takes
    parts: int = 1
    interleaved: bool = False  # the pieces alternate by column
    table: int | None = None  # its last axis has this length, and its step lays it over the row; see `Step`
    rows_innermost: bool = False  # how an output lies in memory
    copies: str | None = None  # the input that an output hands back
    routed: Routed | None = None  # with a row for each slot, `part` says which slot the step takes
    blocks: Blocks | None = None

    @property
    def in_every_row(self) -> bool:
        """Whether it has all the leading axes, whatever the call."""
        return self.kind in ("elements", "statistic")

    def length(self, width: int) -> int:
        """Of its last axis, unless it repeats."""
        if self.kind == "statistic":
            return (width // self.span if self.span else 1) * self.parts
        return self.table or width * self.parts

    def leading(self, rows: Shape) -> Shape:
        """Its leading axes, if it is in every row of these."""
        return rows if self.routed is None else self.routed.leading(rows)

    def rows(self, shape: Shape) -> Shape:
        """The shape of the job's rows, if it has a value for each of their elements, in this shape."""
        leading = shape[:-1] if self.routed is None else self.routed.rows(shape[:-1])
        return (*leading, shape[-1] if self.parts == 1 else shape[-1] // self.parts)


def aligned(operand: Operand, shape: Shape, rank: int, batch_axes: int) -> Shape:
    """An array's shape with axes of size 1 put in, so that it broadcasts against rows of this rank."""
    own = () if operand.kind == "scalar" else shape[batch_axes:]
    return (*shape[:batch_axes], *[1] * (rank - batch_axes - len(own)), *own)


def follows(operand: Operand, shape: Shape, rows: Shape, batch_axes: int) -> tuple[int | None, ...]:
    """For each axis of an array, the axis of the rows that it runs along. None where it is broadcast."""
    if operand.in_every_row:
        return tuple(range(len(rows)))
    if operand.blocks is not None:
        return (*range(batch_axes), *[None] * (len(shape) - batch_axes))
    sizes = (*rows[:-1], rows[-1] * operand.parts)
    own = [
        axis if operand.kind != "scalar" and size == sizes[axis] else None
        for axis, size in enumerate(shape[batch_axes:], len(rows) - len(shape) + batch_axes)
    ]
    return (*range(batch_axes), *own)
