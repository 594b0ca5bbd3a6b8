"""Which kernels a job takes, in which order, on which arrays."""

from __future__ import annotations

import functools
from collections.abc import Iterable, Mapping
from dataclasses import replace
from typing import Any

from xnorm import _tuning
from xnorm._dtypes import AS_BYTES, ITEMSIZE, QUANT_MAX
from xnorm._plan.form import Array, Form, Layout, form_of
from xnorm._plan.records import Kernel, Launch, Plan, Shares, Slot
from xnorm._program import Job, Program
from xnorm._program.operands import Blocks
from xnorm._program.step import Measuring
from xnorm._tuning import Device, Tiling


def plan(job: Job, given: Mapping[str, Layout], device: Device) -> Plan:
    """Plan a job. `given` has its inputs, and any outputs that the caller owns."""
    return _plan(job, form_of(job, given), device)


@functools.lru_cache(1024)
def _plan(job: Job, form: Form, device: Device) -> Plan:
    planner = _Planner(job, form, device)
    for _, dtype in job.outputs:
        if dtype in QUANT_MAX and dtype not in device.quant_dtypes:
            name = f"sm_{device.arch}" if device.vendor == "cuda" else device.arch
            raise ValueError(
                f"quant.dtype must be one of {', '.join(device.quant_dtypes)} on {name}, got {dtype}"
            )

    if not form.empty:
        (_backward if job.backward else _forward)(planner)
    given = tuple(array for array in planner.arrays.values() if not array.fresh)
    fresh = tuple(array for array in planner.arrays.values() if array.fresh)
    return Plan(
        job,
        form,
        tuple(planner.launches),
        given=given,
        lead=given.index(planner.arrays[form.lead]),
        fresh=fresh,
        strided=tuple(
            (a, place) for some in (given, fresh) for place, a in enumerate(some) if a.counts or not a.dense
        ),
        shares=tuple(planner.shares),
        direct=planner.direct,
    )


class _Planner:
    """A plan in the making."""

    def __init__(self, job: Job, form: Form, device: Device) -> None:
        self.job, self.form, self.device, self.steps = job, form, device, job.program.steps
        self.arrays = {array.name: array for array in form.arrays}
        self.slots = {array.name: self._slot(array) for array in form.arrays}
        self.outputs = job.names
        self.inputs = sorted(self.arrays.keys() - self.outputs)
        self.work = self.work_of(job, self.inputs)
        self.launches: list[Launch] = []
        self.shares: list[Shares] = []
        self.direct = False

    def work_of(self, job: Job, inputs: Iterable[str]) -> _tuning.Work:
        arrays = [self.arrays[name] for name in inputs]
        broadcast = [a.name for a in arrays if a.by_column and self.form.by_row(a) and not a.in_every_row]
        dtypes, lengths = {a.name: a.dtype for a in arrays}, {a.name: a.length for a in arrays}
        return _tuning.Work(job, self.form.width, dtypes, lengths, broadcast)

    def _slot(self, array: Array) -> Slot:
        by_row = self.form.by_row(array)
        access = (
            ("elements" if by_row else "columns") if array.by_column else "groups" if by_row else "scalar"
        )
        alignment = 16 if array.staged else array.alignment
        dtype = AS_BYTES.get(array.dtype, array.dtype)
        slot = Slot(array.name, dtype, access, array.length, alignment, array.counts, array.rows_alike)
        if array.by_column and self.job.program.operand(array.name).interleaved:
            even_strides = not array.counts or self.form.unit % 2 == 0
            return slot._replace(in_words=even_strides and alignment >= 2 * ITEMSIZE[array.dtype])
        return slot

    def scratch(self, names: Iterable[str | None], length: int) -> list[str]:
        """Arrays with `length` fp32 values for each row. One that is an output already is used as it is."""
        present = [name for name in names if name is not None]
        for name in present:
            if name not in self.arrays:
                axes = self.arrays[self.form.lead].axes
                self.add(Array(name, "float32", 16, axes, (length,), True, by_column=False))
        return present

    def batch_scratch(self, name: str, dtype: str, length: int, blocks: Blocks | None = None) -> str:
        """An array for each of `vmap`'s batches."""
        axes = tuple(range(self.job.batch_axes))
        self.add(Array(name, dtype, 16, axes, (length,), False, by_column=False, blocks=blocks))
        return name

    def add(self, array: Array) -> None:
        self.arrays[array.name], self.slots[array.name] = array, self._slot(array)

    def launch(
        self,
        body: str,
        tiling: Tiling,
        reads: Iterable[str],
        writes: Iterable[str],
        *,
        across: int = 0,
        more_strips: int = 0,
        program: Program | None = None,
        **more: Any,
    ) -> None:
        """Add a launch on the named arrays. `across` is for a body with other programs than `tiling`'s."""
        facts: dict[str, Any] = {
            "sm": self.device.arch if self.device.vendor == "cuda" else 0,
            "casts_to_fp8": self.device.casts_to_fp8,
            "unit": self.form.unit,
            "few_rows": self.form.few_rows,
            "pairs": self.work.pairs,
        }
        batched = any(axis < self.form.split for axis in self.form.long_axes)
        regrouped = tiling.regrouped and replace(tiling.regrouped, **facts)
        tiling = replace(tiling, warp=self.device.warp, batched=batched, regrouped=regrouped, **facts)
        sources, targets = (tuple(self.slots[name] for name in names) for names in (reads, writes))
        kernel = Kernel(body, program or self.job.program, tiling, sources, targets, **more)
        strided = tuple(slot.name for slot in kernel.slots if slot.strides)
        capacity = self.device.cores * tiling.per_core
        self.launches.append(Launch(kernel, across or tiling.across, capacity, strided, more_strips))


def _forward(p: _Planner) -> None:
    last = p.steps[-1]
    tiling = None if last.sorts or last.block else _tuning.forward(p.work, p.device)
    sweeps = not isinstance(last, Measuring) or last.sweeps
    if last.sorts:
        _sort(p)
    elif tiling is not None and (sweeps or not tiling.regrouped):
        p.launch("forward", tiling, p.inputs, p.outputs)
    elif sweeps and not last.block:
        _stream(p)
    else:
        _blocks(p)


def _sort(p: _Planner) -> None:
    bins, _ = _tuning.sort_bins(p.arrays["sizes"].length)
    tiling = _tuning.sort(p.form.width, bins, p.device)
    counts = p.batch_scratch("counts", "int32", p.device.cores * tiling.per_core * bins)
    p.launch("count", tiling, p.inputs, [counts], across=1)
    p.launch("assign", tiling, [*p.inputs, counts], p.outputs, across=1)


def _blocks(p: _Planner) -> None:
    """First whatever takes in whole groups, rows or columns, and then the tiles that write."""
    width, block = p.form.width, p.steps[-1].block
    made = _measure_all(p)
    reads, tiling = p.inputs + made, _tuning.blocks(p.work, block, p.device)
    if block == (None, None):
        maxima = [
            p.batch_scratch("row_maxima", "float32", width, Blocks(1, tiling.chunk, transposed=True)),
            p.batch_scratch("column_maxima", "float32", width, Blocks(tiling.rows, 1)),
        ]
        p.launch("maxima", tiling, reads, maxima)
        joining, scales = _tuning.join_maxima(width), ["scale_out", "scale_transposed"]
        for_columns, tile = -(-width // joining.rows), (tiling.rows, tiling.chunk)
        p.launch("scales", joining, maxima, scales, across=1, more_strips=for_columns, joins=tile)
        reads += scales
    tiling = replace(tiling, reverse=bool(p.launches))
    p.launch("blocks", tiling, reads, [name for name in p.outputs if name not in reads])


def _measure_all(p: _Planner) -> list[str]:
    """The launches for the statistics of all steps but the last. Returns the arrays that they write."""
    measuring = {index: step for index, step in enumerate(p.steps[:-1]) if isinstance(step, Measuring)}
    if not measuring:
        return []
    plain = Program(*p.steps[:-1])  # its tiling gives the bits of the same op with no quantising
    tiling = _tuning.forward(p.work_of(p.job._replace(program=plain), plain.inputs), p.device)
    made: list[str] = []
    if tiling is None:
        for index, step in measuring.items():
            made += _sweep(
                p, index, _tuning.stream(p.work, step.span or p.form.width, p.device), p.inputs + made
            )
        return made
    early = Program(*p.steps[: max(measuring) + 1])
    for step in measuring.values():
        made += _statistics(p, step)
    made += early.results
    p.launch("forward", tiling, early.inputs, made, program=early, measures=(max(measuring),))
    return made


def _statistics(p: _Planner, step: Measuring) -> list[str]:
    names = [operand and operand.name for operand in step.statistics]
    return p.scratch(names, p.form.width // (step.span or p.form.width))


def _sweep(p: _Planner, index: int, tiling: Tiling, reads: list[str]) -> list[str]:
    """One step's statistics over wide rows, in launches of their own. Returns their names."""
    step = p.steps[index]
    assert isinstance(step, Measuring)
    statistics = _statistics(p, step)
    if tiling.pieces == 1:
        p.launch("stream", tiling, reads, statistics, measures=(index,))
    else:
        pieces = p.scratch(step.pieces, tiling.row_groups * tiling.pieces)
        p.launch("stream", tiling, reads, pieces, measures=(index,))
        p.launch("merge", _tuning.merge(tiling), pieces, statistics, across=tiling.blocks, measures=(index,))
    return statistics


def _stream(p: _Planner) -> None:
    """Each step that measures takes a sweep, tiled by its own groups. The last one's tiling also writes."""
    measuring = {index: step for index, step in enumerate(p.steps) if isinstance(step, Measuring)}
    tilings = {
        index: _tuning.stream(p.work, step.span or p.form.width, p.device)
        for index, step in measuring.items()
        if not step.watches
    }
    last = [*tilings.values()][-1] if tilings else _tuning.stream(p.work, p.form.width, p.device)
    reads, writes, reverse = list(p.inputs), list(p.outputs), False

    # A sweep shares the launch that writes if its programs are the same, and each has whole groups.
    together = tuple(index for index, tiling in tilings.items() if tiling == last and tiling.pieces == 1)
    for index in (index for index in tilings if index not in together):
        statistics = _sweep(p, index, replace(tilings[index], reverse=reverse), reads)
        reads += statistics
        writes, reverse = [name for name in writes if name not in statistics], not reverse

    # What a step only watches is measured while the row is written.
    split = [index for index, step in measuring.items() if step.watches and last.across > 1]
    totals = [operand.name for index in split for operand in p.steps[index].statistics if operand]
    pieces = [name for index in split for name in p.scratch(measuring[index].pieces, last.across)]
    writes = [name for name in writes if name not in totals] + pieces
    p.launch(
        "stream", replace(last, reverse=reverse, revisits=bool(together)), reads, writes, measures=together
    )
    if split:
        p.launch("merge", _tuning.merge(last), pieces, totals, across=1, measures=tuple(split))


def _backward(p: _Planner) -> None:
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


def _shares(p: _Planner, gradients: list[Array], tiling: Tiling) -> list[Shares]:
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
