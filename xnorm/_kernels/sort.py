"""The two bodies of `route`: a counting sort of the slots by expert, which keeps their order within each.

Each program owns a run of neighbouring slots. `count` leaves how many of them each expert has. `assign` adds
up all those counts to find the first row of its run for each expert, and then numbers its slots. Slots with
no expert here count as one more expert, the last.
"""

import triton
import triton.language as tl

from xnorm._kernels import tile
from xnorm._kernels.tile import Lanes, Place


@triton.jit
def own_run(at: Place, tiling: tl.constexpr):
    """Its first slot, and the one after its last."""
    slots = at.rows * tiling.width
    length = tl.cdiv(slots, at.strips * tiling.chunk) * tiling.chunk
    return at.strip * length, tl.minimum(slots, (at.strip + 1) * length)


@triton.jit
def read_experts(arrays, first, stop, at: Place, op: tl.constexpr, tiling: tl.constexpr):
    """A chunk of slots, and the expert of each."""
    slot = first + tl.arange(0, tiling.chunk)
    lanes = Lanes(at, slot // tiling.width, slot % tiling.width, slot < stop, slot < stop, at.piece * 0)
    ids = tile.read(op.source(arrays, "expert_ids"), lanes, tiling)
    return lanes, tl.where((ids >= 0) & (ids < op.experts), ids, op.experts).to(tl.int32)


@triton.jit
def counts_of(counts, strip, at: Place, op: tl.constexpr):
    return counts + at.batch * op.counts + strip * op.bins


@triton.jit
def count(arrays, sizes, op: tl.constexpr, tiling: tl.constexpr) -> None:
    at = tile.place(sizes, tiling.unsplit)
    start, stop = own_run(at, tiling)
    total = tl.zeros((op.bins,), tl.int32)
    for first in tl.range(start, stop, tiling.chunk):
        lanes, expert = read_experts(arrays, first, stop, at, op, tiling)
        total += tl.histogram(expert, op.bins, lanes.mask)
    tl.store(counts_of(op.target(arrays, "counts"), at.strip, at, op) + tl.arange(0, op.bins), total)


@triton.jit
def assign(arrays, sizes, op: tl.constexpr, tiling: tl.constexpr) -> None:
    at = tile.place(sizes, tiling.unsplit)
    bins = tl.arange(0, op.bins)
    every, earlier = tl.zeros((op.at_once, op.bins), tl.int32), tl.zeros((op.at_once, op.bins), tl.int32)
    for some in tl.range(0, at.strips, op.at_once):
        strip = some + tl.arange(0, op.at_once)[:, None]
        counts = tl.load(counts_of(op.source(arrays, "counts"), strip, at, op) + bins, strip < at.strips, 0)
        every += counts
        earlier += tl.where(strip < at.strip, counts, 0)
    totals = tl.sum(every, 0)
    ends = tl.cumsum(totals, 0)
    mine = (bins < op.experts) & (at.strip == 0)
    tl.store(op.target(arrays, "sizes") + at.batch * op.experts + bins, totals, mine)
    tl.store(op.target(arrays, "offsets") + at.batch * op.experts + bins, ends, mine)

    next_rows = ends - totals + tl.sum(earlier, 0)
    lane = tl.arange(0, tiling.chunk)
    start, stop = own_run(at, tiling)
    for first in tl.range(start, stop, tiling.chunk):
        lanes, expert = read_experts(arrays, first, stop, at, op, tiling)
        ahead = (expert[:, None] == expert[None, :]) & (lane[:, None] < lane[None, :])
        row = tl.gather(next_rows, expert, 0) + tl.sum(ahead.to(tl.int32), 0)
        tile.store(op.target(arrays, "y"), tl.where(expert < op.experts, row, ~row), lanes, tiling)
        next_rows += tl.histogram(expert, op.bins, lanes.mask)
