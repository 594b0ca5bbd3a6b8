"""Addressing, for arrays with a value for each block of the rows' matrix. See `Blocks`.

They are always dense. Their lanes count blocks, down and across, whichever way the array lies in memory.
"""

import triton
import triton.language as tl

from xnorm._kernels.tile import Lanes, Place

WIDE_STORE = tl.constexpr(16)  # bytes


@triton.jit
def extent(blocks: tl.constexpr, at: Place, tiling: tl.constexpr):
    """How many blocks there are, down and across."""
    down = at.rows * 0 + 1 if blocks.rows is None else tl.cdiv(at.rows, blocks.rows)
    return down, (tiling.width + blocks.columns - 1) // blocks.columns


@triton.jit
def own_blocks(
    values, blocks: tl.constexpr, at: Place, tiling: tl.constexpr, unit: tl.constexpr = 1
) -> Lanes:
    """Those of a tile of one chunk, which has these `values`. They come in multiples of `unit` down."""
    down, across = extent(blocks, at, tiling)
    row = at.strip * values.shape[0] + tl.arange(0, values.shape[0])[:, None, None]
    column = at.piece * values.shape[2] + tl.arange(0, values.shape[2])[None, None, :]
    return Lanes(
        at, row, column, column < across, (column < across) & (row < down // unit * unit), at.piece * 0
    )


@triton.jit
def address(array, operand: tl.constexpr, at: Lanes, tiling: tl.constexpr, unit: tl.constexpr = 1):
    height, length = extent(operand.blocks, at.place, tiling)
    height = height // unit * unit
    if operand.blocks.transposed != operand.rows_innermost:
        offset = in_memory(at.place.batch, at.column.to(tl.int64), at.row, length, height, operand.blocks)
    else:
        offset = in_memory(at.place.batch, at.row, at.column, height, length, operand.blocks)
    return array + offset


@triton.jit
def in_memory(batch, row, column, height, length, blocks: tl.constexpr):
    """Swizzled, it is in tiles of 128 × 4, and within one, row r is at (r % 32, r // 32)."""
    if blocks.swizzled:
        tiles = (batch * tl.cdiv(height, 128) + (row >> 7)) * tl.cdiv(length, 4) + (column >> 2)
        offset = 512 * tiles + 16 * (row & 31) + 4 * (row >> 5 & 3) + (column & 3)
    else:
        offset = (batch * height + row) * length + column
    return offset


@triton.jit
def store(
    array, values, operand: tl.constexpr, at: Lanes, tiling: tl.constexpr, unit: tl.constexpr = 1
) -> None:
    tl.store(address(array, operand, at, tiling, unit), values.to(array.dtype.element_ty), at.mask)


@triton.jit
def store_own(array, values, operand: tl.constexpr, at: Place, tiling: tl.constexpr) -> None:
    """A tile's values. Transposed, they take wide stores only if the compiler knows the rows' alignment.

    That is found at run time, so that one kernel serves any number of rows.
    """
    blocks: tl.constexpr = operand.blocks
    if blocks.transposed and not blocks.swizzled and values.shape[0] >= WIDE_STORE:
        values = values.to(array.dtype.element_ty)
        if extent(blocks, at, tiling)[0] % WIDE_STORE == 0:
            store(
                array, values, operand, own_blocks(values, blocks, at, tiling, WIDE_STORE), tiling, WIDE_STORE
            )
        else:
            store(array, values, operand, own_blocks(values, blocks, at, tiling), tiling)
    else:
        store(array, values, operand, own_blocks(values, blocks, at, tiling), tiling)


@triton.jit
def clear_padding(array, operand: tl.constexpr, at: Place, tiling: tl.constexpr) -> None:
    """The first program of each batch zeroes what the last tiles of a swizzled array have to spare."""
    down, across = extent(operand.blocks, at, tiling)
    across = at.rows * 0 + across
    height, length = (across, down) if operand.blocks.transposed else (down, across)
    if (at.strip == 0) & (at.block == 0) & (at.piece == 0):
        if height % 128 != 0:
            for first in tl.range(0, length, 4):
                clear_tile(array, height // 128 * 128, first, height, length, at, operand.blocks)
        if length % 4 != 0:
            for first in tl.range(0, height, 128):
                clear_tile(array, first, length // 4 * 4, height, length, at, operand.blocks)


@triton.jit
def clear_tile(array, top, left, height, length, at: Place, blocks: tl.constexpr) -> None:
    row, column = top + tl.arange(0, 128)[:, None], left + tl.arange(0, 4)[None, :]
    pointers = array.to(tl.pointer_type(tl.uint8), bitcast=True)
    pointers += in_memory(at.batch, row, column, height, length, blocks)
    tl.store(pointers, 0, (row >= height) | (column >= length))
