"""Which kernels a backward pass takes, and where it keeps the shares of its gradients."""

from __future__ import annotations

from dataclasses import replace

from xnorm import _tuning
from xnorm._plan.form import Array
from xnorm._plan.planner import Planner
from xnorm._plan.records import Shares, Slot
from xnorm._program.step import Measuring
from xnorm._tuning import Tiling


def plan_backward(p: Planner) -> None:
    gradients_of = [p.arrays[name] for name in p.outputs]
    summed = [array for array in gradients_of if not (array.in_every_row and array.by_column)]
    persistent = p.work.norms or any(not array.in_every_row for array in summed)
    tiling = (_tuning.backward if persistent else _tuning.elementwise)(p.work, p.device)

    reads = list(p.inputs)
    for index, step in reversed(list(enumerate(p.steps))):
        if tiling.pieces > 1 and isinstance(step, Measuring) and step.normalises:
            pieces = p.scratch(step.pieces, tiling.row_groups * tiling.pieces)
            p.launch("backward", _tuning.measure_backward(tiling), reads, pieces, measures=(index,))
            reads += pieces

    # The gradient of an operand with a value of its own for each row is no sum, unless columns share it.
    def is_a_sum(array: Array) -> bool:
        own_rows = array.in_every_row or (p.form.varies(array) == p.form.long_axes and p.form.by_row(array))
        return not own_rows or (array.length != p.form.width if array.by_column else tiling.across > 1)

    summed = list(filter(is_a_sum, summed))
    p.shares = _shares(p, summed, tiling)
    shares, gradients = [one.slot.name for one in p.shares], [array.name for array in summed]

    # With a single strip, its share is the whole gradient, if each batch has its own. The kernel tells this
    # case at run time, so that it compiles once for any number of rows.
    batches = tuple(axis for axis in p.form.long_axes if axis < p.form.split)
    p.direct = all(
        one.slot.access == "columns" and one.gradient.length == one.slot.length and one.kept == batches
        for one in p.shares
    )
    p.launch("backward", tiling, reads, [n for n in p.outputs if p.direct or n not in gradients] + shares)
    if shares:
        p.slots.update({one.slot.name: one.slot._replace(strides=()) for one in p.shares})
        tilings = tuple(one.tiling for one in p.shares)
        p.launch("sum_shares", tilings[0], shares, gradients, shares=tilings)


def _shares(p: Planner, gradients: list[Array], tiling: Tiling) -> list[Shares]:
    """Where the backward kernel leaves the terms of each gradient, and how they are added up."""
    form, operand = p.form, p.job.program.operand
    vectors = [array.name for array in gradients if operand(array.name).kind == "vector"]
    longest = max((p.arrays[name].length for name in vectors), default=form.width)
    for_vectors = _tuning.sum_shares(max(form.width, longest), longest, tiling, p.device)

    found = []
    for array in gradients:
        access = ("elements" if form.by_row(array) else "columns") if array.by_column else "groups"
        kept, rank = tuple(form.varies(array)), len(p.arrays[form.lead].axes)
        counts: tuple[int, ...] = ()
        # Whether the terms do not lie in the order of the rows.
        if not array.in_every_row and list(kept) != form.long_axes[: len(kept)]:
            row_axes = 1 if access == "columns" else rank - form.split
            counts = (max(2 * form.split - 1, 0), max(2 * row_axes - 1, 0), int(access == "groups"))
        length = (form.width if array.by_column else tiling.across) * operand(array.name).parts
        slot = Slot(array.name.replace("d_", "shares_", 1), "float32", access, length, strides=counts)
        p.slots[slot.name] = slot
        if array.name in vectors or (access == "columns" and not kept):
            summing = replace(for_vectors, width=array.length, group=array.length)
        elif array.in_every_row:
            summing = _tuning.sum_across(array.length, tiling)
        else:
            many = access == "columns" and form.few_batches
            summing = _tuning.sum_broadcast(array.length, many, for_vectors.warps)
        found.append(Shares(slot, array, kept, summing))
    return found
