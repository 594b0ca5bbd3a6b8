"""The backward pass of every norm.

With `n` the normalised row and `dn` its gradient, `dh = rstd * (dn - n * mean(dn * n) - mean(dn))`; the
last term belongs to layer norm alone. Programs are persistent: each walks down a strip of rows and keeps
its share of the vectors' gradients in registers. `sum_partials` then adds the shares in a fixed order.

A group too wide for one program is split into pieces, and takes two launches: the first (`measure`)
leaves each piece's part of the two means, and the second (`write`) does the rest.
"""

from typing import NamedTuple

import triton
import triton.language as tl

from xnorm._kernels import steps, tile
from xnorm._kernels.tile import Lanes, Place


class Terms(NamedTuple):
    """The forward pass of one chunk, done again, and the gradients on its way back to the norm."""

    normal: tl.tensor
    d_normal: tl.tensor
    d_scaled: tl.tensor  # the gradient of `normal * weight + bias`
    gate: tl.tensor
    gate_slope: tl.tensor  # the gate's slope, times what the gate multiplies
    dy: tl.tensor
    y: tl.tensor


@triton.jit
def backward(
    dy, d_residual_out, x, z, x_bias, weight, bias, mean, rstd, piece_dot, piece_sum,
    d_x, d_residual, d_z, y, partial_x_bias, partial_weight, partial_bias,
    sizes, op: tl.constexpr, tiling: tl.constexpr,
) -> None:  # fmt: skip
    at = tile.place(sizes, tiling)
    zeros = tl.zeros((tiling.rows, tiling.groups, tiling.chunk), tl.float32)
    d_x_bias, d_weight, d_bias = (zeros,) * tiling.chunks, (zeros,) * tiling.chunks, (zeros,) * tiling.chunks
    weights = ()
    for i in tl.static_range(tiling.chunks):
        weights += (steps.load_weight(weight, tile.chunk(at, at.strip, i, tiling), op, tiling),)

    for strip in tl.range(at.strip, tl.cdiv(at.rows, tiling.rows), at.strips, num_stages=tiling.stages):
        group = tile.groups(at, strip, tiling)
        centre = tile.load_statistic(mean, group, tiling.row_groups)
        inverse = tile.load_statistic(rstd, group, tiling.row_groups)
        if tiling.prefetch:
            prefetch_next((dy, d_residual_out, x, z), at, strip + at.strips, tiling)

        # Back through the gate and the scale, and the two sums over the group.
        held, new_weight, new_bias = (), (), ()
        dot, total = zeros, zeros
        for i in tl.static_range(tiling.chunks):
            lanes = tile.chunk(at, strip, i, tiling)
            w = weights[i] if tiling.hold_weight else steps.load_weight(weight, lanes, op, tiling)
            t = terms(
                dy,
                x,
                z,
                x_bias,
                w,
                bias,
                centre,
                inverse,
                lanes,
                op,
                tiling,
                None if tiling.hold else "evict_last",
            )
            if tiling.hold:
                held += (
                    (t.normal, t.d_normal, t.gate, t.gate_slope, tile.read(d_residual_out, lanes, tiling)),
                )
            dot, total = tl.fma(t.d_normal, t.normal, dot), total + t.d_normal
            new_weight += (tl.fma(t.d_scaled, t.normal, d_weight[i]),)
            new_bias += (d_bias[i] + t.d_scaled,)
            tile.store(y, t.y, lanes, tiling)
            if op.gate_last:
                tile.store(d_z, t.dy * t.gate_slope, lanes, tiling)
        d_weight, d_bias = new_weight, new_bias
        dot = group_mean(dot, piece_dot, group, tiling)
        if op.centred:
            total = group_mean(total, piece_sum, group, tiling)

        # Back through the norm, the gate and the add.
        new_x_bias = ()
        for i in tl.static_range(tiling.chunks):
            lanes = tile.chunk(at, strip, i, tiling)
            if tiling.hold:
                normal, d_normal, gate, gate_slope, carried = held[i]
            else:
                w = weights[i] if tiling.hold_weight else steps.load_weight(weight, lanes, op, tiling)
                t = terms(dy, x, z, x_bias, w, bias, centre, inverse, lanes, op, tiling, "evict_first")
                normal, d_normal, gate, gate_slope = t.normal, t.d_normal, t.gate, t.gate_slope
                carried = tile.read(d_residual_out, lanes, tiling, "evict_first")
            dh = tl.fma(normal, -dot, d_normal)
            if op.centred:
                dh -= total
            dh *= inverse
            if op.gate_first:
                tile.store(d_z, dh * gate_slope, lanes, tiling)
                dh *= gate
            if d_residual_out is not None:
                dh += carried.to(tl.float32)
            tile.store(d_x, dh, lanes, tiling)
            tile.store(d_residual, dh, lanes, tiling)
            new_x_bias += (d_x_bias[i] + dh,)
        d_x_bias = new_x_bias

    store_partial(partial_x_bias, d_x_bias, at, tiling)
    store_partial(partial_weight, d_weight, at, tiling)
    store_partial(partial_bias, d_bias, at, tiling)


@triton.jit
def prefetch_next(arrays, at: Place, strip, tiling: tl.constexpr) -> None:
    group = tile.groups(at, strip, tiling)
    within = tl.arange(0, tiling.prefetch_lanes)[None, None, :] * tiling.prefetch
    inside = (within < tiling.chunks * tiling.chunk) & (
        at.piece * tiling.chunks * tiling.chunk + within < tiling.group
    )
    column = group.column * tiling.group + at.piece * tiling.chunks * tiling.chunk + within
    lanes = tile.lanes(at, strip, column, group.in_row & inside, tiling)
    for i in tl.static_range(len(arrays)):
        tile.prefetch(arrays[i], lanes, tiling)


@triton.jit
def terms(
    dy, x, z, x_bias, weight, bias, mean, rstd,
    at: Lanes, op: tl.constexpr, tiling: tl.constexpr, evict: tl.constexpr,
) -> Terms:  # fmt: skip
    h = tile.load(x, at, tiling, evict)
    if x_bias is not None:
        h += tile.load_vector(x_bias, at, tiling.width, tiling)
    incoming = tile.load(dy, at, tiling, evict)
    d_scaled, gate, slope = incoming, h, h
    if op.activation is not None:
        gate, slope = steps.activate(tile.read(z, at, tiling, evict), op)
    if op.gate_first:
        h, slope = h * gate, h * slope
    normal = steps.normalise(h, mean, rstd, op)
    y = steps.scale_and_shift(normal, weight, bias, at, tiling)
    if op.gate_last:
        y, slope, d_scaled = y * gate, y * slope, incoming * gate
    return Terms(normal, d_scaled * weight, d_scaled, gate, slope, incoming, y)


@triton.jit
def group_mean(values, by_piece, group: Lanes, tiling: tl.constexpr):
    """The mean over each group. If the group is split, its pieces meet in `by_piece`."""
    per_row: tl.constexpr = tiling.row_groups * tiling.pieces
    if tiling.pieces > 1 and tiling.write:
        pieces = tile.pieces(group, tl.arange(0, tiling.piece_lanes)[None, None, :], tiling)
        total = tl.sum(tile.load_statistic(by_piece, pieces, per_row), 2, keep_dims=True)
    else:
        total = tl.sum(values, 2, keep_dims=True)
        tile.store_statistic(by_piece, total, tile.pieces(group, group.place.piece, tiling), per_row)
    return total * (1.0 / tiling.group)


@triton.jit
def store_partial(partial, chunks, at: Place, tiling: tl.constexpr) -> None:
    """Leave this program's share of a vector's gradient in `partial`, which is `[batch, strips, width]`."""
    if partial is not None:
        start = partial + (at.batch * at.strips + at.strip) * tiling.width
        for i in tl.static_range(tiling.chunks):
            lanes = tile.chunk(at, at.strip, i, tiling)
            tl.store(start + lanes.column, tl.sum(chunks[i], 0, keep_dims=True), lanes.in_row)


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
