"""The backward pass of every program.

For each chunk, a sweep runs the steps forward again, and then walks back through them. It must stop at a
norm, which needs two sums over the whole group; the next sweep gets past it. So a sweep repeats the one
before it. The compiler sees that, and keeps the earlier values in registers, unless `tiling.lean` hides it.

Where gradients are summed over rows, programs are persistent: each walks down the rows, keeps its share of
those gradients in registers, and stores it at the end. `sums` then adds the shares in a fixed order.

If a core can keep a group's sums but not its inputs, the second sweep reads those again, from the caches. A
group too wide even for that is split into pieces. Each norm then takes a launch of its own before the last
one, to leave the pieces of its sums in memory.
"""

import triton
import triton.language as tl

from xnorm._kernels import alternate, routed, tile, walk
from xnorm._kernels.arithmetic import add_chunks, row_total, widen
from xnorm._kernels.tile import Lanes, Place


@triton.jit
def backward(arrays, sizes, op: tl.constexpr, tiling: tl.constexpr) -> None:
    at = tile.place(sizes, tiling)
    unread, held = (walk.nothing(),) * len(op.values), ()
    for i in tl.static_range(tiling.chunks):
        held += (walk.read(unread, op.held, arrays, tile.chunk(at, i, tiling), op, tiling),)

    sums = ((tile.zeros(tiling),) * len(op.summed),) * tiling.chunks
    if tiling.persistent:
        for strip in tl.range(at.strip, tl.cdiv(at.rows, tiling.rows), at.strips, num_stages=tiling.stages):
            sums = one_tile(sums, held, arrays, tile.moved(at, strip), op, tiling)
    else:
        sums = one_tile(sums, held, arrays, at, op, tiling)

    for g in tl.static_range(len(op.summed)):
        if op.summed[g].slot.access == "columns":
            store_share([mine[g] for mine in sums], op.summed[g], arrays, at, op, tiling)


@triton.jit
def one_tile(sums, held, arrays, at: Place, op: tl.constexpr, tiling: tl.constexpr):
    values = ()
    for i in tl.static_range(tiling.chunks):
        values += (walk.read(held[i], op.streamed, arrays, tile.chunk(at, i, tiling), op, tiling),)
    walk.prefetch(arrays, at, op, tiling)

    means = ()  # of each norm that the sweeps have reached
    for w in tl.static_range(len(op.sweeps)):
        sums, totals = sweep_tile(sums, values, means, arrays, at, op.sweeps[w], op, tiling)
        if op.sweeps[w].norm is not None:
            means += (group_means(totals, arrays, at, op.sweeps[w].norm, op, tiling),)

    for g in tl.static_range(len(op.summed)):
        if op.summed[g].slot.access == "groups":
            total = row_total(add_chunks([mine[g] for mine in sums]))
            store_total(total, op.summed[g], arrays, at, op, tiling)
    return sums


@triton.jit
def sweep_tile(
    sums, values, means, arrays, at: Place, sweep: tl.constexpr, op: tl.constexpr, tiling: tl.constexpr
):
    # A second read has hints of its own, or the compiler would keep the first one's values.
    evict_rows: tl.constexpr = "evict_first" if sweep.rereads else None
    evict_vectors: tl.constexpr = "evict_last" if sweep.rereads else None
    # It goes backwards, to start with what the first has left in the cache.
    first: tl.constexpr = tiling.chunks - 1 if sweep.rereads else 0
    step: tl.constexpr = -1 if sweep.rereads else 1
    totals = ()
    for i in tl.static_range(first, first + step * tiling.chunks, step):
        lanes = tile.chunk(at, i, tiling)
        given = walk.read(values[i], op.per_sweep, arrays, lanes, op, tiling, evict_rows, evict_vectors)
        mine, totals = sweep_chunk(sums[i], totals, given, means, arrays, lanes, sweep, op, tiling)
        sums = op.with_one(sums, i, mine)
    return sums, totals


@triton.jit
def sweep_chunk(
    sums,
    totals,
    values,
    means,
    arrays,
    at: Lanes,
    sweep: tl.constexpr,
    op: tl.constexpr,
    tiling: tl.constexpr,
):
    """Adds a chunk to its `sums` of gradients and to the `totals` of the sweep's norm. Returns both."""
    wide = [widen(value, tiling, tiling.lean and not sweep.first) for value in values]
    h, rows = walk.nothing(), ()  # the row before each step
    for s in tl.static_range(len(op.steps)):
        rows += (h,)
        if op.saved[s]:
            h = op.row_after(wide, s)
        elif op.redone[s]:
            h = op.steps[s].forward(h, *op.given(wide, s), at, tiling)
    last: tl.constexpr = len(op.steps) - 1
    if sweep.first:
        tile.store(op.result(arrays, last), h, at, tiling)

    dh, further = op.incoming(wide, last), op.further(wide)
    for g in tl.static_range(len(further)):
        dh += further[g]
    for s in tl.static_range(last, sweep.stop - 1, -1):
        if s < last and op.incoming(values, s) is not None:
            dh += widen(op.incoming(values, s), tiling)
        if op.steps[s].normalises:
            dh, gradients = op.steps[s].backward(
                dh, rows[s], *op.given(wide, s), op.means(means, s), at, tiling
            )
        else:
            dh, gradients = op.steps[s].backward(dh, rows[s], *op.given(wide, s), at, tiling)
        if s < sweep.start:
            sums = hand_over(sums, gradients, op.gradients[s], arrays, at, op, tiling)

    if sweep.norm is not None:
        if not sweep.first:  # a norm's gradient is not zero in idle lanes
            dh = tile.blank(dh, at, tiling)
        terms = sweep.norm.terms(dh, rows[sweep.stop - 1], *op.given(wide, sweep.stop - 1), at, tiling)
        more = ()
        for t in tl.static_range(len(terms)):
            a, b = terms[t]
            more += (a * b if len(totals) == 0 else tl.fma(a, b, totals[t]),)
        totals = more
    return sums, totals


@triton.jit
def hand_over(sums, factors, wanted, arrays, at: Lanes, op: tl.constexpr, tiling: tl.constexpr):
    """Store each of a step's `wanted` gradients, or add it to the chunk's `sums`."""
    for g in tl.static_range(len(wanted)):
        a, b = factors[wanted[g].position]
        array = op.target(arrays, wanted[g].slot.name)
        if wanted[g].of.operand.routed is not None:
            there = routed.in_slot(op.routing(arrays), wanted[g].of.operand, at, False, tiling)
            tile.store(array, a * b, there, tiling)
        elif wanted[g].slot.access == "elements" and not wanted[g].of.operand.interleaved:
            tile.store(tile.part(array, wanted[g].of.operand, at.place, tiling), a * b, at, tiling)
        elif wanted[g].slot.access == "elements":
            if wanted[g].of.operand.part == 1:  # the two parts are stored together
                c, d = factors[wanted[g - 1].position]
                start = tile.row_start(array, at, wanted[g].slot.length, tiling)
                alternate.store(start, c * d, a * b, wanted[g].slot.in_words, at)
        elif wanted[g].slot.access == "columns":
            sums = op.with_one(sums, wanted[g].place, tl.fma(a, b, sums[wanted[g].place]))
        else:  # it is summed along the row, at the end of this tile
            sums = op.with_one(sums, wanted[g].place, tile.blank(a * b, at, tiling))
    return sums


@triton.jit
def group_means(totals, arrays, at: Place, norm: tl.constexpr, op: tl.constexpr, tiling: tl.constexpr):
    """The mean of each total over each group. If the group is split, its pieces meet in memory."""
    if op.source(arrays, norm.pieces[1]) is not None:
        # Such a tile has one group, and a scalar needs no layout.
        totals = [tl.sum(tile.load_pieces(op.source(arrays, name), at, tiling)) for name in norm.pieces]
    else:
        totals = norm.add_up(*totals)
        for t in tl.static_range(len(totals)):
            tile.store_piece(op.target(arrays, norm.pieces[t]), totals[t], at, tiling)
    return [total * (1.0 / norm.count(tiling.group)) for total in totals]


@triton.jit
def store_total(
    total, gradient: tl.constexpr, arrays, at: Place, op: tl.constexpr, tiling: tl.constexpr
) -> None:
    """Leave this program's share of a gradient that is summed along the row."""
    operand: tl.constexpr = gradient.of.operand
    tile.store_share_of_row(
        op.target(arrays, gradient.slot.name), total, at, tiling, operand.part, operand.parts
    )


@triton.jit
def store_share(
    chunks, gradient: tl.constexpr, arrays, at: Place, op: tl.constexpr, tiling: tl.constexpr
) -> None:
    """Leave this program's share of a gradient in an array that has a row for each strip.

    If there is no other share, and the kernel has the gradient's own array, that is where it goes.
    """
    whole = op.whole(arrays, gradient)
    if whole is None or at.strips > 1:
        store_row(chunks, op.target(arrays, gradient.slot.name), gradient.of.operand, at, tiling)
    else:
        store_row(chunks, whole, gradient.of.operand, at, tiling)


@triton.jit
def store_row(chunks, array, operand: tl.constexpr, at: Place, tiling: tl.constexpr) -> None:
    among_strips = Place(at.batch, at.strip, at.block, at.piece, at.strips, at.strips, ())
    for i in tl.static_range(tiling.chunks):
        lanes = tile.chunk(at, i, tiling)
        where = Lanes(among_strips, at.strip, lanes.column, lanes.in_row, lanes.in_row, lanes.shift)
        start = tile.row_start(array, where, operand.parts * tiling.width, tiling)
        if operand.interleaved:
            pointers = start + (2 * lanes.column + operand.part)
        else:
            pointers = tile.along(start + operand.part * tiling.width, lanes)
        tl.store(pointers, tl.sum(chunks[i], 0, keep_dims=True).to(pointers.dtype.element_ty), lanes.in_row)
