"""Which kernels a forward pass takes, in which order, on which arrays."""

from __future__ import annotations

from dataclasses import replace

from xnorm import _tuning
from xnorm._plan.planner import Planner
from xnorm._program import Program
from xnorm._program.operands import Blocks
from xnorm._program.step import Measuring
from xnorm._tuning import Tiling


def plan_forward(p: Planner) -> None:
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


def _sort(p: Planner) -> None:
    bins, _ = _tuning.sort_bins(p.arrays["sizes"].length)
    tiling = _tuning.sort(p.form.width, bins, p.device)
    counts = p.batch_scratch("counts", "int32", p.device.cores * tiling.per_core * bins)
    p.launch("count", tiling, p.inputs, [counts], across=1)
    p.launch("assign", tiling, [*p.inputs, counts], p.outputs, across=1)


def _blocks(p: Planner) -> None:
    """First whatever takes in whole groups, rows or columns, and then the tiles that write."""
    width, block = p.form.width, p.steps[-1].block
    made = _measure_all(p)
    reads, whole = p.inputs + made, block == (None, None)
    tiling = _tuning.blocks(p.work, not made and not whole, p.device)
    if whole:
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


def _measure_all(p: Planner) -> list[str]:
    """The launches for the statistics of all steps but the last. Returns the arrays that they write."""
    measuring = {index: step for index, step in enumerate(p.steps[:-1]) if isinstance(step, Measuring)}
    if not measuring:
        return []
    plain = Program(*p.steps[:-1])  # so the norms are tiled as in the same op with no quantising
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


def _statistics(p: Planner, step: Measuring) -> list[str]:
    names = [operand and operand.name for operand in step.statistics]
    return p.scratch(names, p.form.width // (step.span or p.form.width))


def _sweep(p: Planner, index: int, tiling: Tiling, reads: list[str]) -> list[str]:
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


def _stream(p: Planner) -> None:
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
    writing = _tuning.revisiting(p.work, last, p.device) if together else last
    p.launch("stream", replace(writing, reverse=reverse), reads, writes, measures=together)
    if split:
        p.launch("merge", _tuning.merge(last), pieces, totals, across=1, measures=tuple(split))
