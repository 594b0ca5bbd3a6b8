"""What the bodies share: reading a chunk of the operands, and running steps on it."""

import triton
import triton.language as tl

from xnorm._kernels import alternate, routed, tile
from xnorm._kernels.arithmetic import widen
from xnorm._kernels.tile import Lanes, Place


@triton.jit
def nothing():
    """Stands for a value that has not been read or made."""
    return tl.zeros((1, 1, 1), tl.float32)


@triton.jit
def place(arrays, sizes, op: tl.constexpr, tiling: tl.constexpr) -> Place:
    at = tile.place(sizes, tiling)
    if op.slots_as_rows:
        at = routed.in_order(op.routing(arrays), op.slots_as_rows, at, tiling)
    return at


@triton.jit
def read(
    values, which, arrays, at: Lanes, op: tl.constexpr, tiling: tl.constexpr,
    evict_rows: tl.constexpr = None, evict_vectors: tl.constexpr = None,
):  # fmt: skip
    """`values`, with a chunk of those in `which`, each in its own dtype."""
    new = [
        read_one(op.source(arrays, v.name), v, at, tiling, evict_rows, evict_vectors)
        if v.operand.routed is None
        else routed.read(op.source(arrays, v.name), op.routing(arrays), v.operand, at, tiling)
        for v in which
    ]
    return op.put(values, which, new)


@triton.jit
def read_one(
    array,
    value: tl.constexpr,
    at: Lanes,
    tiling: tl.constexpr,
    evict_rows: tl.constexpr,
    evict_vectors: tl.constexpr,
):
    slot: tl.constexpr = value.slot
    length: tl.constexpr = slot.length // value.operand.parts
    if value.operand.table is not None:
        chunk = value.reader.read(array, slot, at, tiling)
    elif value.operand.interleaved and slot.access == "elements":
        start = tile.row_start(array, at, slot.length, tiling)
        chunk = alternate.read(start, value.operand.part, slot.in_words, at, at.mask)
    elif value.operand.interleaved:
        start = tile.vector_start(array, at.place, tiling)
        chunk = alternate.read(start, value.operand.part, slot.in_words, at, at.in_row)
    elif slot.access == "elements":
        chunk = tile.read(tile.part(array, value.operand, at.place, tiling), at, tiling, evict_rows)
    elif slot.access == "columns":
        start = tile.vector_start(array, at.place, tiling) + value.operand.part * tiling.width
        chunk = tile.read_vector(start, at, length, tiling, evict_vectors)
    elif slot.access == "groups" and value.operand.parts > 1:
        where = tile.one_per_row(at.place, value.operand.part, tiling)
        chunk = tile.load_statistic(array, where, slot.length, tiling)
    elif slot.access == "groups":
        chunk = tile.load_statistic(array, tile.owners(at, length, tiling), length, tiling)
    else:
        chunk = tile.load_scalar(array, at.place, tiling)
    return chunk


@triton.jit
def run(
    h, values, arrays, at: Lanes, start: tl.constexpr, stop: tl.constexpr, writes: tl.constexpr,
    op: tl.constexpr, tiling: tl.constexpr,
):  # fmt: skip
    """Take a chunk of the row through some of the steps. With `writes`, their results are stored."""
    wide = [widen(value, tiling) for value in values]
    for s in tl.static_range(start, stop):
        h = op.steps[s].forward(h, *op.given(wide, s), at, tiling)
        if writes and op.steps[s].result is not None:
            tile.store(op.result(arrays, s), h, at, tiling)
    return h


@triton.jit
def hand_back(arrays, at: Place, op: tl.constexpr, tiling: tl.constexpr) -> None:
    """Write the outputs that are copies of a scalar. One program of each batch does it."""
    for i in tl.static_range(len(op.copies)):
        value = tile.load_scalar(op.source(arrays, op.copies[i].copies), at, tiling)
        first = (at.strip == 0) & (at.block == 0) & (at.piece == 0)
        tl.store(op.target(arrays, op.copies[i].name) + at.batch, value, first)


@triton.jit
def prefetch(arrays, at: Place, op: tl.constexpr, tiling: tl.constexpr) -> None:
    """Start moving a later tile's inputs into the L2 cache, if the tiling asks for that."""
    if tiling.prefetch:
        later = tile.moved(at, at.strip + (at.strips if tiling.persistent else tiling.ahead))
        for i in tl.static_range(len(op.prefetched)):
            array = op.source(arrays, op.prefetched[i].name)
            if op.prefetched[i].access == "elements":
                tile.prefetch(array, later, tiling)
            else:
                tile.prefetch_statistic(array, later, op.prefetched[i].length, tiling)
