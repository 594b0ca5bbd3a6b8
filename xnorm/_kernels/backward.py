"""The backward pass of every norm.

With `n` the normalised row and `dn` its gradient, `dh = rstd * (dn - n * mean(dn * n) - mean(dn))`; the
last term belongs to layer norm alone. Programs are persistent: each walks down a strip of rows and keeps
its share of the vectors' gradients in registers. `sum_partials` then adds the shares in a fixed order,
unless there is only one.

A group too wide for one program is split into pieces, and takes two launches: the first (`measure`)
leaves each piece's part of the two means, and the second (`write`) does the rest.
"""

from typing import NamedTuple

import triton
import triton.language as tl

from xnorm._kernels import steps, tile
from xnorm._kernels.arithmetic import sum_both, widen
from xnorm._kernels.tile import Lanes, Place


class Terms(NamedTuple):
    """The forward pass of one chunk, done again, and the gradients on their way back to the norm."""

    normal: tl.tensor
    y: tl.tensor
    gate: tl.tensor
    gate_slope: tl.tensor  # the activation's slope, times what the gate multiplies
    dy: tl.tensor
    d_scaled: tl.tensor  # the gradient of `normal * weight + bias`
    d_normal: tl.tensor


@triton.jit
def backward(
    dy, d_residual_out, x, z, x_bias, weight, bias, mean, rstd, piece_dot, piece_sum,
    d_x, d_residual, d_z, y, partial_x_bias, partial_weight, partial_bias, d_x_bias, d_weight, d_bias,
    sizes, op: tl.constexpr, tiling: tl.constexpr,
) -> None:  # fmt: skip
    at = tile.place(sizes, tiling)
    zeros = tl.zeros((tiling.rows, tiling.groups, tiling.chunk), tl.float32)
    nothing = (zeros,) * tiling.chunks
    x_bias_sums, weight_sums, bias_sums = nothing, nothing, nothing
    x_biases = tile.read_vector_chunks(x_bias, at, tiling.width, tiling)
    weights = tile.read_vector_chunks(weight, at, tiling.weight_length, tiling)
    biases = tile.read_vector_chunks(bias, at, tiling.bias_length, tiling)

    for strip in tl.range(at.strip, tl.cdiv(at.rows, tiling.rows), at.strips, num_stages=tiling.stages):
        group = tile.groups(at, strip, tiling)
        centre = tile.load_statistic(mean, group, tiling.row_groups)
        inverse = tile.load_statistic(rstd, group, tiling.row_groups)
        chunks, d_sums = (), ()
        for i in tl.static_range(tiling.chunks):
            lanes = tile.chunk(at, strip, i, tiling)
            dy_i, d_sum = tile.read(dy, lanes, tiling), tile.read(d_residual_out, lanes, tiling)
            x_i, z_i = tile.read(x, lanes, tiling), tile.read(z, lanes, tiling)
            chunks += ((dy_i, x_i, z_i, x_biases[i], weights[i], biases[i]),)
            d_sums += (d_sum,)
        if tiling.prefetch:
            prefetch(dy, d_residual_out, x, z, mean, rstd, at, strip + at.strips, tiling)

        # Back through the last gate and the scale, and the two sums over the group.
        dot, total, new_weight, new_bias = zeros, zeros, (), ()
        for i in tl.static_range(tiling.chunks):
            lanes = tile.chunk(at, strip, i, tiling)
            t = terms(chunks[i], x_bias, weight, bias, centre, inverse, op, tiling, False)
            dot = t.d_normal * t.normal if i == 0 else tl.fma(t.d_normal, t.normal, dot)
            total = t.d_normal if i == 0 else total + t.d_normal
            new_weight += (tl.fma(t.d_scaled, t.normal, weight_sums[i]),)
            new_bias += (bias_sums[i] + t.d_scaled,)
            tile.store(y, t.y, lanes, tiling)
            if op.gate_last:
                tile.store(d_z, t.dy * t.gate_slope, lanes, tiling)
        weight_sums, bias_sums = new_weight, new_bias
        mean_dot, mean_total = group_means(dot, total, piece_dot, piece_sum, group, op, tiling)

        # Back through the norm, the first gate and the add. Unless `tiling.lean`, the compiler has kept
        # the terms from above.
        new_x_bias = ()
        for i in tl.static_range(tiling.chunks):
            lanes = tile.chunk(at, strip, i, tiling)
            t = terms(chunks[i], x_bias, weight, bias, centre, inverse, op, tiling, tiling.lean)
            dh = tl.fma(t.normal, -mean_dot, t.d_normal)
            if op.centred:
                dh -= mean_total
            dh *= inverse
            if op.gate_first:
                tile.store(d_z, dh * t.gate_slope, lanes, tiling)
                dh *= t.gate
            if d_residual_out is not None:
                dh += widen(d_sums[i], tiling)
            tile.store(d_x, dh, lanes, tiling)
            tile.store(d_residual, dh, lanes, tiling)
            new_x_bias += (x_bias_sums[i] + dh,)
        x_bias_sums = new_x_bias

    store_share(x_bias_sums, partial_x_bias, d_x_bias, at, tiling)
    store_share(weight_sums, partial_weight, d_weight, at, tiling)
    store_share(bias_sums, partial_bias, d_bias, at, tiling)


@triton.jit
def prefetch(dy, d_residual_out, x, z, mean, rstd, at: Place, strip, tiling: tl.constexpr) -> None:
    tile.prefetch(dy, at, strip, tiling)
    tile.prefetch(d_residual_out, at, strip, tiling)
    tile.prefetch(x, at, strip, tiling)
    tile.prefetch(z, at, strip, tiling)
    tile.prefetch_statistic(mean, at, strip, tiling)
    tile.prefetch_statistic(rstd, at, strip, tiling)


@triton.jit
def terms(
    chunk, x_bias, weight, bias, mean, rstd, op: tl.constexpr, tiling: tl.constexpr, again: tl.constexpr
) -> Terms:
    """`chunk` has the inputs as they were read. Of the three arrays, it only matters which are there."""
    dy, x, z, x_b, w, b = chunk
    dy, h = widen(dy, tiling, again), widen(x, tiling, again)
    if x_bias is not None:
        h += widen(x_b, tiling, again)
    gate, slope = h, h
    if op.activation is not None:
        gate, slope = steps.activate(z, op, tiling, again)
    if op.gate_first:
        h, slope = h * gate, h * slope

    normal = steps.normalise(h, mean, rstd, op)
    scale = 1.0 if weight is None else steps.offset(widen(w, tiling, again), op)
    y, d_scaled = normal * scale, dy
    if bias is not None:
        y = tl.fma(normal, scale, widen(b, tiling))
    if op.gate_last:
        y, slope, d_scaled = y * gate, y * slope, dy * gate
    return Terms(normal, y, gate, slope, dy, d_scaled, d_scaled * scale)


@triton.jit
def group_means(dot, total, piece_dot, piece_sum, group: Lanes, op: tl.constexpr, tiling: tl.constexpr):
    """The means of both over each group. If the group is split, its pieces' sums meet in memory."""
    per_row: tl.constexpr = tiling.row_groups * tiling.pieces
    if tiling.pieces > 1 and tiling.write:
        pieces = tile.pieces(group, tl.arange(0, tiling.piece_lanes)[None, None, :], tiling)
        dot = tile.load_statistic(piece_dot, pieces, per_row)
        total = tile.load_statistic(piece_sum, pieces, per_row)
        dot, total = tl.sum(dot), tl.sum(total)  # such a tile has one group, and a scalar needs no layout
    elif op.centred:
        dot, total = sum_both(dot, total)
    else:
        dot = tl.sum(dot, 2, keep_dims=True)
    if not tiling.write:
        piece = tile.pieces(group, group.place.piece, tiling)
        tile.store_statistic(piece_dot, dot, piece, per_row)
        tile.store_statistic(piece_sum, total, piece, per_row)
    return dot * (1.0 / tiling.group), total * (1.0 / tiling.group)


@triton.jit
def store_share(sums, partial, gradient, at: Place, tiling: tl.constexpr) -> None:
    """Leave this program's share of a vector's gradient in `partial`, which is `[batch, strips, width]`.

    If there is no other share, and `gradient` is given, that is where it goes.
    """
    if gradient is None or at.strips > 1:
        store_sums(sums, partial, at, tiling)
    else:
        store_sums(sums, gradient, at, tiling)


@triton.jit
def store_sums(sums, array, at: Place, tiling: tl.constexpr) -> None:
    if array is not None:
        start = array + (at.batch * at.strips + at.strip) * tiling.width
        for i in tl.static_range(tiling.chunks):
            lanes = tile.chunk(at, at.strip, i, tiling)
            share = tl.sum(sums[i], 0, keep_dims=True).to(array.dtype.element_ty)
            tl.store(tile.along(start, lanes), share, lanes.in_row)


@triton.jit
def sum_partials(
    partial_x_bias, partial_weight, partial_bias, d_x_bias, d_weight, d_bias,
    sizes, op: tl.constexpr, tiling: tl.constexpr,
) -> None:  # fmt: skip
    """Add up the programs' shares, which are this launch's rows, for one chunk of columns."""
    at = tile.place(sizes, tiling)
    sum_vector(partial_x_bias, d_x_bias, at, tiling.width, tiling)
    sum_vector(partial_weight, d_weight, at, tiling.weight_length, tiling)
    sum_vector(partial_bias, d_bias, at, tiling.bias_length, tiling)


@triton.jit
def sum_vector(partial, gradient, at: Place, length: tl.constexpr, tiling: tl.constexpr) -> None:
    if gradient is not None:
        rows = at.rows * (tiling.width // length)  # a vector that the groups share also sums over them
        column = at.piece * tiling.chunk + tl.arange(0, tiling.chunk)[None, :]
        total = tl.zeros((tiling.rows, tiling.chunk), tl.float32)
        for first in range(0, tl.where(at.piece * tiling.chunk < length, rows, 0), tiling.rows):
            row = first + tl.arange(0, tiling.rows)[:, None]
            total += tl.load(
                partial + (at.batch * rows + row) * length + column, (row < rows) & (column < length), 0.0
            )
        result = tl.sum(total, 0, keep_dims=True).to(gradient.dtype.element_ty)
        tl.store(gradient + at.batch * length + column, result, column < length)
