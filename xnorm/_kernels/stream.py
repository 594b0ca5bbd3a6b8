"""The forward pass for rows too wide for registers.

A program sweeps its columns a chunk at a time: once for each step that measures, and once more to write. If
it owns whole groups, one launch does it all, and later sweeps hit the L2 cache. If groups are split into
pieces, or the steps' groups differ, each sweep is a launch of its own, and `merge` joins the pieces.

A launch with several sweeps may keep the last chunks of its inputs in registers, and so read those only once.
"""

import triton
import triton.language as tl

from xnorm._kernels import tile, walk
from xnorm._kernels.arithmetic import widen
from xnorm._kernels.tile import Lanes, Place


@triton.jit
def stream(arrays, sizes, op: tl.constexpr, tiling: tl.constexpr) -> None:
    at = walk.place(arrays, sizes, op, tiling)
    known = (walk.nothing(),) * len(op.values)  # the statistics so far
    kept = ()  # from the first sweep on: the same for each of the last chunks, with its inputs
    for i in tl.static_range(len(op.sweeps)):
        known, kept = sweep_columns(known, kept, arrays, at, op.sweeps[i], op, tiling)
    walk.hand_back(arrays, at, op, tiling)


@triton.jit
def sweep_columns(
    known, kept, arrays, at: Place, sweep: tl.constexpr, op: tl.constexpr, tiling: tl.constexpr
):
    """Returns `known` and `kept`, with what this sweep has measured."""
    evict: tl.constexpr = ("evict_first" if sweep.writes else "evict_last") if tiling.revisits else None
    unkept: tl.constexpr = tiling.chunks - tiling.kept
    running = () if sweep.step is None else sweep.step.start(tiling)

    # The writing goes backwards, to start with what the last sweep left in the registers and the cache.
    if sweep.writes:
        tl.debug_barrier()  # an output may be an input, which other warps may still be sweeping
        for k in tl.static_range(tiling.kept - 1, -1, -1):
            running = sweep_kept(running, kept[k], unkept + k, arrays, at, sweep, op, tiling)
    for i in tl.range(unkept, num_stages=tiling.stages):
        lanes = tile.chunk(at, unkept - 1 - i if sweep.writes else i, tiling)
        values = walk.read(known, sweep.reads, arrays, lanes, op, tiling, evict)
        running = sweep_chunk(running, values, i, arrays, lanes, sweep, op, tiling)
    for i in tl.static_range(unkept + len(kept), tiling.chunks):  # only the first sweep finds none kept
        kept += (walk.read(known, op.kept, arrays, tile.chunk(at, i, tiling), op, tiling, "evict_first"),)
    for k in tl.static_range(0 if sweep.writes else tiling.kept):
        running = sweep_kept(running, kept[k], unkept + k, arrays, at, sweep, op, tiling)

    if sweep.step is not None:
        outputs, pieces = op.statistics(arrays, sweep.stop), op.pieces(arrays, sweep.stop)
        measured = sweep.step.finish(running, *outputs, *pieces, at, tiling)
        known = op.put(known, sweep.statistics, measured)
        kept = [op.put(mine, sweep.statistics, measured) for mine in kept]
    return known, kept


@triton.jit
def sweep_kept(
    running, values, index, arrays, at: Place, sweep: tl.constexpr, op: tl.constexpr, tiling: tl.constexpr
):
    """The writing widens a kept chunk afresh. Otherwise the compiler would keep it in fp32."""
    lanes = tile.chunk(at, index, tiling)
    values = walk.read(values, op.not_kept(sweep), arrays, lanes, op, tiling)
    wide = [widen(value, tiling, sweep.writes) for value in values]
    return sweep_chunk(running, wide, index, arrays, lanes, sweep, op, tiling)


@triton.jit
def sweep_chunk(
    running, values, index, arrays, at: Lanes, sweep: tl.constexpr, op: tl.constexpr, tiling: tl.constexpr
):
    """Returns the `running` sums of the sweep's step, with this chunk's added."""
    h = walk.run(walk.nothing(), values, arrays, at, 0, sweep.stop, sweep.writes, op, tiling)
    if sweep.step is not None:
        seen = tile.blank(h, at, tiling) if sweep.blanks else h
        running = sweep.step.accumulate(running, seen, index, at, tiling)
        if sweep.writes:
            walk.run(h, values, arrays, at, sweep.stop, len(op.steps), True, op, tiling)
    return running


@triton.jit
def merge(arrays, sizes, op: tl.constexpr, tiling: tl.constexpr) -> None:
    """Join the pieces that a sweep has left. `tiling` is that sweep's."""
    s: tl.constexpr = op.sweeps[0].stop
    op.steps[s].merge(*op.statistics(arrays, s), *op.pieces(arrays, s), sizes, tiling)
