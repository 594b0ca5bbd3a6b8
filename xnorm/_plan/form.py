"""The form of a job's arrays: all that a plan depends on. It has no leading size, and no stride.

The kernels see the leading axes as two: batches, and rows within a batch. The first `split` axes make up the
batches. They are `vmap`'s, and those along which a gradient that is summed over rows must stay apart.
"""

from __future__ import annotations

import math
from collections.abc import Iterable, Mapping, Sequence
from typing import NamedTuple

from xnorm._program import Job, Shape, output_shapes, row_shape
from xnorm._program.operands import Blocks, Routed, follows

Strides = tuple[tuple[int, ...], ...]  # the integers that locate a batch, a row and a column; see `tile.py`

FEW_ROWS = 2**31
FEW_BATCHES = 16  # up to here, each has many of the persistent programs
MOST_ALIKE = 64  # rows; few tiles have more
BEST_UNIT = 16  # elements; strides that are multiples of it allow the widest loads in any dtype


class Layout(NamedTuple):
    """An array, as far as planning is concerned. `strides` are in elements; None means dense."""

    shape: Shape
    dtype: str
    strides: tuple[int, ...] | None = None
    alignment: int = 16  # of its first element, in bytes, up to 16


class Array(NamedTuple):
    """One array's form."""

    name: str
    dtype: str
    alignment: int
    axes: tuple[int | None, ...]  # for each axis before its columns, the leading axis that it follows
    tail: Shape  # its columns' axis; a scalar has none
    in_every_row: bool
    by_column: bool  # whether it has a value for each column, and not for each group of them
    fresh: bool = True  # whether the call allocates it
    rows_innermost: bool = False
    rows_alike: int = 0  # in a table: a power of two of neighbouring rows that have the same values
    dense: bool = True
    staged: bool = False  # the kernels cannot address it, and get a dense copy
    counts: tuple[int, ...] = ()  # the lengths of its `Strides`; none for a bare pointer
    routed: Routed | None = None
    blocks: Blocks | None = None  # then its `axes` are those of `vmap`, and its `tail` is the rows' width

    @property
    def length(self) -> int:
        return math.prod(self.tail)

    def leading(self, rows: Shape) -> Shape:
        return rows if self.routed is None else self.routed.leading(rows)

    def shape(self, leading: Shape) -> Shape:
        if self.blocks is not None:
            return (*leading[: len(self.axes)], *self.blocks.shape(leading[len(self.axes) :], self.length))
        if self.in_every_row or not self.axes:
            return self.leading(leading) + self.tail if self.in_every_row else self.tail
        return (*[1 if axis is None else leading[axis] for axis in self.axes], *self.tail)


class Form(NamedTuple):
    width: int
    arrays: tuple[Array, ...]
    lead: str
    split: int
    unit: int  # every stride between columns' arrays is a multiple of this many elements
    least_unit: int  # that, if no array had strides
    ones: tuple[bool, ...] | None  # which leading axes have size 1, if that matters
    empty: bool
    few_rows: bool  # whether their number fits 32 bits
    few_batches: bool = True

    def varies(self, array: Array) -> list[int]:
        """The leading axes, of more than one element, that an array runs along."""
        return [axis for axis in array.axes if axis is not None and not (self.ones and self.ones[axis])]

    @property
    def long_axes(self) -> list[int]:
        return [axis for axis, one in enumerate(self.ones or ()) if not one]

    def by_row(self, array: Array) -> bool:
        return array.in_every_row or any(axis >= self.split for axis in self.varies(array))


def dense_strides(shape: Sequence[int]) -> tuple[int, ...]:
    if len(shape) == 2:
        return shape[1], 1
    strides, step = [], 1
    for size in shape[::-1]:
        strides.append(step)
        step *= size
    return tuple(strides[::-1])


def innermost_rows(shape: Shape, batch_axes: int) -> tuple[int, ...]:
    """Strides with the rows innermost, within each of vmap's batches."""
    strides = dense_strides((*shape[:batch_axes], shape[-1], *shape[batch_axes:-1]))
    return (*strides[:batch_axes], *strides[batch_axes + 1 :], strides[batch_axes])


def fresh_outputs(job: Job, shapes: Mapping[str, Shape]) -> dict[str, Layout]:
    """The outputs as they are allocated. Sizes may be symbolic."""
    dtypes, outputs = dict(job.outputs), {}
    for name, shape in output_shapes(job, shapes).items():
        rows_innermost = job.program.operand(name).rows_innermost
        outputs[name] = Layout(
            shape, dtypes[name], innermost_rows(shape, job.batch_axes) if rows_innermost else None
        )
    return outputs


def form_of(job: Job, given: Mapping[str, Layout]) -> Form:
    """`given` has the job's inputs, and any outputs that the caller owns."""
    shapes = {name: layout.shape for name, layout in given.items()}
    rows = row_shape(job, shapes)
    leading, width = rows[:-1], rows[-1]
    layouts = {**given, **fresh_outputs(job, shapes), **given}  # the caller's first
    operands = {name: job.program.operand(name) for name in layouts}

    arrays = []
    for name, (shape, dtype, _, alignment) in layouts.items():
        operand = operands[name]
        axes, tail = (
            follows(operand, shape, rows, job.batch_axes),
            () if operand.kind == "scalar" else shape[-1:],
        )
        one_per_row = operand.repeats == 1 and operand.kind == "broadcast" and shape[-1] == 1
        by_column = operand.kind in ("elements", "vector", "broadcast") and not one_per_row
        fresh = name not in given
        axes = axes[: len(shape) - len(tail)]
        innermost = fresh and operand.rows_innermost
        if operand.blocks is not None:
            axes, tail = axes[: job.batch_axes], (width,)
        array = Array(name, dtype, alignment, axes, tail, operand.in_every_row, by_column, fresh, innermost)
        arrays.append(array._replace(routed=operand.routed, blocks=operand.blocks))

    broadcasts = any(operand.kind == "broadcast" for operand in operands.values())
    ones = tuple(size == 1 for size in leading) if broadcasts or job.batch_axes else None
    # Packed parts, and the shares of a broadcast operand's gradient, lie a multiple of the width apart.
    by_width = any(o.parts > 1 and o.kind != "statistic" for o in operands.values()) or (
        broadcasts and job.backward
    )
    least_unit = math.gcd(BEST_UNIT, width if by_width else 0)
    form = Form(
        width,
        (),
        job.lead(given),
        job.batch_axes,
        0,
        least_unit,
        ones,
        0 in leading,
        math.prod(leading) < FEW_ROWS,
    )

    for array in arrays:
        last = max(form.varies(array), default=-1)
        if job.backward and array.fresh and array.by_column and any(axis > last for axis in form.long_axes):
            form = form._replace(split=max(form.split, last + 1))

    form = form._replace(few_batches=math.prod(leading[: form.split]) <= FEW_BATCHES)

    found = {}
    for index, array in enumerate(arrays):
        # The kernels write a gradient that is summed, or a copy of a scalar, as the dense array that it is.
        if array.in_every_row or array.name not in job.names:
            strides = layouts[array.name].strides
            staged, found[array] = locate(form, array, leading, strides)
            counts = tuple(map(len, found[array]))
            alike = rows_alike(form, array, leading) if operands[array.name].table else 0
            arrays[index] = array._replace(
                rows_alike=alike, dense=strides is None, staged=staged, counts=counts
            )
    return form._replace(arrays=tuple(arrays), unit=unit_of(form, found.items()))


def locate(form: Form, array: Array, leading: Shape, strides: Sequence[int] | None) -> tuple[bool, Strides]:
    """Whether an array must be staged, and the strides that the kernels then take of it, in elements."""
    if strides is None:
        if array.in_every_row or not array.axes:
            return False, ()
        strides = dense_strides(array.shape(leading))

    given, leading = leading, array.leading(leading)
    column = strides[-1] if array.tail > (1,) else 1
    steps = strides[:-1]
    if not array.in_every_row:
        along = dict(zip(array.axes, strides, strict=False))
        steps = [along.get(axis, 0) for axis in range(len(leading))]
    split = form.split
    batch, rows = (
        spell(leading[:split], steps[:split]) if split else (),
        spell(leading[split:], steps[split:]),
    )

    # A copy is aligned, and that is worth more than reading rows of many axes in place with narrow loads.
    many_axes = array.in_every_row and (len(batch) > 1 or len(rows) > 3)
    if (array.by_column and column != 1) or (many_axes and not _aligned(array, batch[::2] + rows[::2])):
        return True, locate(form, array, given, None)[1]
    if not (array.in_every_row or form.by_row(array)):
        return False, (batch, (), ()) if any(batch[::2]) else ()
    if array.in_every_row and column == 1 and (spell(leading, steps) if split else rows) in ((), array.tail):
        return False, ()
    return False, (batch, rows or (0,), () if array.by_column else (column,))


def _aligned(array: Array, strides: tuple[int, ...]) -> bool:
    unit = math.gcd(BEST_UNIT, array.length)
    return array.alignment == 16 and math.gcd(unit, *strides) == unit


def rows_alike(form: Form, array: Array, leading: Shape) -> int:
    return (
        math.gcd(math.prod(leading[max(form.varies(array), default=-1) + 1 :]), MOST_ALIKE)
        if form.by_row(array)
        else 1
    )


def spell(sizes: Sequence[int], strides: Sequence[int]) -> tuple[int, ...]:
    """The fewest axes that address the same elements in the same order: stride, size, stride, and so on."""
    axes: list[int] = []
    for size, stride in zip(sizes[::-1], strides[::-1], strict=True):
        if size == 1:
            continue
        if axes and stride == axes[-2] * axes[-1]:
            axes[-1] *= size
        else:
            axes += stride, size
    return tuple(axes[:-1])


def unit_of(form: Form, found: Iterable[tuple[Array, Strides]]) -> int:
    unit = form.least_unit
    for array, strides in found:
        if strides and array.by_column:
            unit = math.gcd(unit, *strides[0][::2], *strides[1][::2])
    return unit
