"""The backward pass of GeGLU and SwiGLU. Their forward pass is the row pipeline without its norm."""

import triton
import triton.language as tl

from xnorm._kernels import steps, tile


@triton.jit
def glu_backward(dy, x, z, d_x, d_z, y, sizes, op: tl.constexpr, tiling: tl.constexpr) -> None:
    at = tile.place(sizes, tiling)
    if op.packed:
        gates, ups = tile.halves(z, at, tiling)
        d_gates, d_ups = tile.halves(d_z, at, tiling)
    else:
        gates, ups, d_gates, d_ups = z, x, d_z, d_x

    lanes = tile.chunk(at, at.strip, 0, tiling)
    incoming, up = tile.load(dy, lanes, tiling), tile.load(ups, lanes, tiling)
    gate, slope = steps.activate(tile.read(gates, lanes, tiling), op, tiling)
    tile.store(y, gate * up, lanes, tiling)
    tile.store(d_ups, incoming * gate, lanes, tiling)
    tile.store(d_gates, incoming * up * slope, lanes, tiling)
