"""A plan's integers, for arrays of some sizes. This runs for each new number of rows, so it is kept quick."""

from __future__ import annotations

from collections.abc import Sequence
from math import prod
from typing import Any, NamedTuple

from xnorm._plan.form import (
    FEW_BATCHES,
    FEW_ROWS,
    Strides,
    dense_strides,
    innermost_rows,
    locate,
    rows_alike,
    unit_of,
)
from xnorm._plan.records import Plan, Shares
from xnorm._program import Shape

Numbers = tuple[int, ...]

RECIPROCAL_ONE = FEW_ROWS**2  # with this many digits, a product gives the exact quotient of any row's number


class Sizes(NamedTuple):
    allocations: list[tuple[str, Shape, Numbers]]  # each one's name, shape and strides
    launches: list[tuple[int, int, Numbers]]  # each one's place in the plan, programs and integers


def size(plan: Plan, shapes: list[Any], strides: Sequence[Any]) -> Sizes | None:
    """The plan's integers for its `given` arrays, or None if they now have another form than it was made for.

    Only shapes and strides are compared. The caller vouches for the dtypes, the alignments, and that the
    arrays which were dense still are. The strides of those are None.
    """
    form, split = plan.form, plan.form.split
    leading, routed = (*shapes[plan.lead],)[:-1], plan.given[plan.lead].routed
    if routed:
        leading = routed.rows(leading)
    batches, rows = (prod(leading[:split]), prod(leading[split:])) if split else (1, prod(leading))
    if (
        (not batches * rows) != form.empty
        or (batches * rows < FEW_ROWS) != form.few_rows
        or (batches <= FEW_BATCHES) != form.few_batches
        or (form.ones and form.ones != tuple([n == 1 for n in leading]))
    ):
        return None
    if shapes != [
        leading + a.tail if a.in_every_row and not routed else a.shape(leading) for a in plan.given
    ]:
        return None

    allocations = []
    for array in plan.fresh:
        shape = array.shape(leading)
        steps = innermost_rows(shape, plan.job.batch_axes) if array.rows_innermost else dense_strides(shape)
        allocations.append((array.name, shape, steps))

    numbers: dict[str, Numbers] = {}
    if plan.strided:
        found = []
        for array, place in plan.strided:
            staged, spelt = locate(
                form, array, leading, allocations[place][2] if array.fresh else strides[place]
            )
            if staged != array.staged or (*map(len, spelt),) != array.counts:
                return None
            if array.rows_alike and array.rows_alike != rows_alike(form, array, leading):
                return None
            found.append((array, spelt))
            numbers[array.name] = _flat(spelt, form.unit if array.by_column else 1, form.few_rows)
        if unit_of(form, found) != form.unit:
            return None

    launches, strips = [], 0
    for index, (kernel, across, capacity, strided, more_strips) in enumerate(plan.launches):
        if kernel.shares:
            programs, integers = _sum_launch(plan, leading, strips, allocations)
        else:
            strips = -(-rows // kernel.tiling.rows) + more_strips
            if capacity:  # no more programs than it takes to finish in as many rounds
                rounds = -(-strips // max(1, capacity // (batches * across)))
                strips = -(-strips // rounds)
            programs, integers = batches * strips * across, (rows, strips)
            for name in strided:
                integers += numbers[name] if name in numbers else _share_strides(plan, name, leading, strips)
        if programs:
            launches.append((index, programs, integers))
    return Sizes(allocations, launches)


def _flat(strides: Strides, unit: int, few_rows: bool) -> Numbers:
    """In one tuple and in units, as `tile.offset` takes them."""
    numbers: list[int] = []
    for axes in strides:
        numbers += [axes[0] // unit] if axes else []
        for place in range(1, len(axes), 2):
            inner, size, outer = axes[place - 1 : place + 2]
            divisor = -(-RECIPROCAL_ONE // max(size, 1)) if few_rows else size
            numbers += divisor, (outer - size * inner) // unit
    return tuple(numbers)


def _axes(plan: Plan, shares: Shares, leading: Shape, strips: int) -> Shape:
    """Those of a scratch array before its last: it has a row for each strip, or for each of the rows."""
    return (*leading[: plan.form.split], strips) if shares.slot.access == "columns" else leading


def _sum_launch(plan: Plan, leading: Shape, strips: int, allocations: list[Any]) -> tuple[int, Numbers]:
    """It also adds the shares to the `allocations`."""
    programs = 0
    sizes: Numbers = ()
    for shares in plan.shares:
        total = prod(_axes(plan, shares, leading, strips)) * shares.slot.length
        rows = prod([leading[axis] for axis in shares.kept])
        allocations.append((shares.slot.name, (total,), (1,)))
        sizes += rows, total // (rows * shares.tiling.width)
        programs += rows * shares.tiling.pieces
    return 0 if plan.direct and strips == 1 else programs, sizes


def _share_strides(plan: Plan, name: str, leading: Shape, strips: int) -> Numbers:
    """For shares whose kept axes are not the first: those are put outermost in memory."""
    shares = next(shares for shares in plan.shares if shares.slot.name == name)
    axes, split = _axes(plan, shares, leading, strips), plan.form.split
    order = [*shares.kept, *(axis for axis in range(len(axes)) if axis not in shares.kept)]
    strides = dict(
        zip(order, dense_strides([*(axes[axis] for axis in order), shares.slot.length]), strict=False)
    )

    def spelt(some: range) -> Numbers:
        return tuple(n for axis in reversed(some) for n in (strides[axis], axes[axis]))[:-1]

    in_groups = shares.slot.access == "groups"
    located = spelt(range(split)), spelt(range(split, len(axes))), (1,) * in_groups
    return _flat(located, 1 if in_groups else plan.form.unit, plan.form.few_rows)
