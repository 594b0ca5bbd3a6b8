"""The forward pass for rows too wide for registers.

A program sweeps its columns a chunk at a time: once for each step that measures, and once more to write. If
it owns whole groups, one launch does it all, and later sweeps hit the L2 cache. If groups are split into
pieces, or the steps' groups differ, each sweep is a launch of its own, and `merge` joins the pieces.
"""

import triton
import triton.language as tl

from xnorm._kernels import tile, walk


@triton.jit
def stream(arrays, sizes, op: tl.constexpr, tiling: tl.constexpr) -> None:
    at = walk.place(arrays, sizes, op, tiling)
    known = (walk.nothing(),) * len(op.values)
    for i in tl.static_range(len(op.sweeps)):
        known = sweep_columns(known, arrays, at, op.sweeps[i], op, tiling)
    walk.hand_back(arrays, at, op, tiling)


@triton.jit
def sweep_columns(known, arrays, at: tile.Place, sweep: tl.constexpr, op: tl.constexpr, tiling: tl.constexpr):
    """Returns the `known` values, with what this sweep has measured."""
    evict: tl.constexpr = ("evict_first" if sweep.writes else "evict_last") if tiling.revisits else None
    if sweep.writes:
        tl.debug_barrier()  # an output may be an input, which other warps may still be sweeping
    running = () if sweep.step is None else sweep.step.start(tiling)
    for i in tl.range(tiling.chunks, num_stages=tiling.stages):
        # The writing goes backwards, to start with what the last sweep left in the cache.
        lanes = tile.chunk(at, tiling.chunks - 1 - i if sweep.writes else i, tiling)
        values = walk.read(known, sweep.reads, arrays, lanes, op, tiling, evict)
        h = walk.run(walk.nothing(), values, arrays, lanes, 0, sweep.stop, sweep.writes, op, tiling)
        if sweep.step is not None:
            seen = tile.blank(h, lanes, tiling) if sweep.blanks else h
            running = sweep.step.accumulate(running, seen, i, lanes, tiling)
            if sweep.writes:
                walk.run(h, values, arrays, lanes, sweep.stop, len(op.steps), True, op, tiling)
    if sweep.step is not None:
        outputs, pieces = op.statistics(arrays, sweep.stop), op.pieces(arrays, sweep.stop)
        known = op.put(known, sweep.statistics, sweep.step.finish(running, *outputs, *pieces, at, tiling))
    return known


@triton.jit
def merge(arrays, sizes, op: tl.constexpr, tiling: tl.constexpr) -> None:
    """Join the pieces that a sweep has left. `tiling` is that sweep's."""
    s: tl.constexpr = op.sweeps[0].stop
    op.steps[s].merge(*op.statistics(arrays, s), *op.pieces(arrays, s), sizes, tiling)
