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
def address(array, operand: tl.constexpr, at: Lanes, tiling: tl.constexpr):
    height, length = extent(operand.blocks, at.place, tiling)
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
def store_own(array, values, operand: tl.constexpr, at: Place, tiling: tl.constexpr) -> None:
    """The values of a tile of one chunk."""
    down, across = extent(operand.blocks, at, tiling)
    row = at.strip * values.shape[0] + tl.arange(0, values.shape[0])[:, None, None]
    column = at.piece * values.shape[2] + tl.arange(0, values.shape[2])[None, None, :]
    where = Lanes(at, row, column, column < across, (column < across) & (row < down), at.piece * 0)
    # Other tiles write the rest of each sector, so ask the L2 to keep it: 89% against 86% on an H100.
    evict: tl.constexpr = None if operand.rows_innermost else "evict_last"
    pointers = address(array, operand, where, tiling)
    tl.store(pointers, values.to(array.dtype.element_ty), where.mask, eviction_policy=evict)


@triton.jit
def store_transposed(array, words, operand: tl.constexpr, at: Place, tiling: tl.constexpr) -> None:
    """The same for bytes in `words_of` four rows, in which form they change threads four times as fast.

    Whether the array's rows are aligned is found at run time, so that one kernel serves any number of them.
    """
    down, across = extent(operand.blocks, at, tiling)
    word = at.strip * words.shape[0] + tl.arange(0, words.shape[0])[:, None, None]
    column = at.piece * words.shape[2] + tl.arange(0, words.shape[2])[None, None, :]
    row, exists = at.batch * across + column, column < across
    if down % WIDE_STORE == 0:
        length = down // WIDE_STORE * (WIDE_STORE // 4)  # this tells the compiler its alignment
        pointers = array.to(tl.pointer_type(tl.uint32), bitcast=True) + row * length + word
        tl.store(pointers, words, exists & (word < length))
    else:
        for turn in tl.range(4):
            # The compiler must not know which turn takes the lowest byte: see `arithmetic.TO_WORD`.
            byte = (turn + down.to(tl.int32)) & 3
            one = (words >> 8 * byte).to(tl.uint8).to(array.dtype.element_ty, bitcast=True)
            tl.store(array + row * down + 4 * word + byte, one, exists & (4 * word + byte < down))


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
