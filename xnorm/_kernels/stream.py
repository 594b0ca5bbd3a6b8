"""The forward pass for rows too wide for registers.

A program sweeps its columns up to three times, a chunk at a time: to measure the moments, to survey the
range of the output, and to write. If it owns whole groups, one launch does it all, and later sweeps hit
the L2 cache. If groups are split into pieces, or the scales have other groups than the norm, each sweep
is a launch of its own, and the merge kernels join the pieces between them.
"""

import triton
import triton.language as tl

from xnorm._kernels import quantise, steps, tile
from xnorm._kernels.arithmetic import invert, larger, largest
from xnorm._kernels.tile import Lanes, Place


@triton.jit
def stream(
    x, residual, z, x_bias, weight, bias, smooth, scale, low, high,
    mean, rstd, scale_out,  # written by one sweep, and read by later launches
    y, residual_out, static_scale, sum_out,
    piece_mean, piece_squares, piece_amax, piece_sum,
    sizes, op: tl.constexpr, tiling: tl.constexpr,
) -> None:  # fmt: skip
    at = tile.place(sizes, tiling)
    group = tile.groups(at, at.strip, tiling)
    piece = tile.pieces(group, at.piece, tiling)
    per_row: tl.constexpr = tiling.row_groups * tiling.pieces
    if op.packed:
        gates, values = tile.halves(z, at, tiling)
    else:
        gates, values = z, x
    inputs = (values, x_bias, residual, gates, weight, bias, smooth, low, high)

    moments = (mean, rstd)  # as arrays, unless this launch measures them
    if tiling.measure:
        centre, squares = measure(values, x_bias, residual, gates, at, op, tiling)
        if tiling.pieces > 1:
            tile.store_statistic(piece_mean, centre, piece, per_row)
            tile.store_statistic(piece_squares, squares, piece, per_row)
        else:
            moments = (centre, steps.inverse_deviation(squares, tiling.group, op))
            tile.store_statistic(mean, moments[0], group, tiling.row_groups)
            tile.store_statistic(rstd, moments[1], group, tiling.row_groups)

    if tiling.survey:
        amax = tl.zeros((tiling.rows, tiling.groups, tiling.chunk), tl.float32)
        for i in tl.range(tiling.chunks, num_stages=tiling.stages):
            amax = larger(amax, tl.abs(produce(inputs, moments, at, i, op, tiling, "evict_last")[2]))
        amax = largest(amax, 2)
        if tiling.pieces > 1:
            tile.store_statistic(piece_amax, amax, piece, per_row)
        else:
            step = quantise.dynamic_scale(amax, op)
            tile.store_statistic(scale_out, step, group, tiling.row_groups)

    if tiling.write:
        if op.static_scale:
            step = quantise.static_scale(scale, static_scale, at)
        elif op.dynamic_scale and not tiling.survey:
            step = tile.load_statistic(scale_out, group, tiling.row_groups)
        tl.debug_barrier()  # an output may be an input, which other warps may still be sweeping
        total = tl.zeros((tiling.rows, tiling.groups, tiling.chunk), tl.float32)
        # Backwards, to start with what the last sweep left in the cache.
        for back in tl.range(tiling.chunks, num_stages=tiling.stages):
            lanes = tile.chunk(at, at.strip, tiling.chunks - 1 - back, tiling)
            h, out, v = produce(inputs, moments, at, tiling.chunks - 1 - back, op, tiling, "evict_first")
            tile.store(residual_out, h, lanes, tiling)
            if op.quant_dtype is None:
                tile.store(y, out, lanes, tiling)
            else:
                tile.store(y, quantise.encode(v, step, op, tiling), lanes, tiling)
            total += v
        where = quantise.one_per_row(at, at.block * tiling.pieces + at.piece, tiling)
        tile.store_statistic(sum_out, quantise.row_total(total), where, 1)
        tile.store_statistic(piece_sum, quantise.row_total(total), where, tiling.blocks * tiling.pieces)


@triton.jit
def measure(x, x_bias, residual, z, at: Place, op: tl.constexpr, tiling: tl.constexpr):
    """The mean and the summed squares about it, by Welford's method in each lane."""
    count = tl.zeros((1, tiling.groups, tiling.chunk), tl.float32)
    mean = tl.zeros((tiling.rows, tiling.groups, tiling.chunk), tl.float32)
    squares = tl.zeros((tiling.rows, tiling.groups, tiling.chunk), tl.float32)
    for i in tl.range(tiling.chunks, num_stages=tiling.stages):
        lanes = tile.chunk(at, at.strip, i, tiling)
        h = steps.add(x, x_bias, residual, lanes, op, tiling, "evict_last")
        h = steps.gate_first(h, tile.read(z, lanes, tiling, "evict_last"), op, tiling)
        if op.centred:
            before = tile.blank(h - mean, lanes, tiling)
            mean = tl.fma(before, invert(tl.cast(i + 1, tl.float32), tiling), mean)
            squares = tl.fma(before, h - mean, squares)
            count += lanes.in_row.to(tl.float32)
        else:
            squares = tl.fma(h, h, squares)
    return merge(count, mean, squares, op)


@triton.jit
def merge(count, mean, squares, op: tl.constexpr):
    """Join the moments of disjoint parts, which lie along the last axis."""
    centre = tl.zeros((1, 1, 1), tl.float32)
    if op.centred:
        size = tl.maximum(tl.sum(count, 2, keep_dims=True), 1.0)
        centre = tl.div_rn(tl.sum(count * mean, 2, keep_dims=True), size)
        centre += tl.div_rn(tl.sum(count * (mean - centre), 2, keep_dims=True), size)  # undoes its rounding
        squares += count * (mean - centre) * (mean - centre)
    return centre, tl.sum(squares, 2, keep_dims=True)


@triton.jit
def produce(inputs, moments, at: Place, index, op: tl.constexpr, tiling: tl.constexpr, evict: tl.constexpr):
    """One chunk's `residual_out`, its `y`, and the values to quantise."""
    x, x_bias, residual, z, weight, bias, smooth, low, high = inputs
    lanes = tile.chunk(at, at.strip, index, tiling)
    h = steps.add(x, x_bias, residual, lanes, op, tiling, evict)
    gate = tile.read(z, lanes, tiling, evict)
    y = steps.gate_first(h, gate, op, tiling)
    if op.norm is not None:
        if tiling.measure:
            mean, rstd = moments
        else:
            mean, rstd = look_up(moments[0], lanes, op, tiling), look_up(moments[1], lanes, op, tiling)
        y = steps.normalise(y, mean, rstd, op)
        y = steps.scale_and_shift(y, steps.read_affine(weight, bias, lanes, tiling), weight, bias, op, tiling)
    y = steps.gate_last(y, gate, op, tiling)
    return h, y, quantise.condition(y, smooth, low, high, lanes, op, tiling)


@triton.jit
def look_up(statistic, at: Lanes, op: tl.constexpr, tiling: tl.constexpr):
    """Each lane's statistic, from an earlier launch whose groups need not be this tile's."""
    size: tl.constexpr = tiling.width if op.group_size is None else op.group_size
    if size == tiling.width:
        where = quantise.one_per_row(at.place, 0, tiling)
    else:
        where = Lanes(at.place, at.row, at.column // size, at.in_row, at.mask, at.shift)
    return tile.load_statistic(statistic, where, tiling.width // size)


@triton.jit
def merge_moments(
    piece_mean, piece_squares, mean, rstd, sizes, op: tl.constexpr, tiling: tl.constexpr
) -> None:
    """Join a group's pieces into its statistics. `tiling` is the sweep's, with one program per group."""
    at = tile.place(sizes, tiling.unsplit)
    group = tile.groups(at, at.strip, tiling)
    index = tl.arange(0, tiling.piece_lanes)[None, None, :]
    pieces = tile.pieces(group, index, tiling)
    span: tl.constexpr = tiling.chunks * tiling.chunk
    centre, squares = merge(
        tl.minimum(tl.maximum(tiling.group - index * span, 0), span).to(tl.float32),
        tile.load_statistic(piece_mean, pieces, tiling.row_groups * tiling.pieces),
        tile.load_statistic(piece_squares, pieces, tiling.row_groups * tiling.pieces),
        op,
    )
    tile.store_statistic(mean, centre, group, tiling.row_groups)
    tile.store_statistic(rstd, steps.inverse_deviation(squares, tiling.group, op), group, tiling.row_groups)


@triton.jit
def merge_ranges(
    piece_amax, piece_sum, scale_out, sum_out, sizes, op: tl.constexpr, tiling: tl.constexpr
) -> None:
    """Join a group's pieces into its scale, or a row's into its sum."""
    if scale_out is not None:
        at = tile.place(sizes, tiling.unsplit)
        group = tile.groups(at, at.strip, tiling)
        pieces = tile.pieces(group, tl.arange(0, tiling.piece_lanes)[None, None, :], tiling)
        amax = tile.load_statistic(piece_amax, pieces, tiling.row_groups * tiling.pieces)
        scale = quantise.dynamic_scale(largest(amax, 2), op)
        tile.store_statistic(scale_out, scale, group, tiling.row_groups)
    else:
        at = tile.place(sizes, tiling.whole_rows)
        parts: tl.constexpr = tiling.blocks * tiling.pieces
        total = tl.zeros((tiling.rows, 1, 256), tl.float32)
        for first in range(0, parts, 256):
            part = first + tl.arange(0, 256)[None, None, :]
            total += tile.load_statistic(
                piece_sum, tile.lanes(at, at.strip, part, part < parts, tiling), parts
            )
        tile.store_statistic(sum_out, quantise.row_total(total), quantise.one_per_row(at, 0, tiling), 1)
