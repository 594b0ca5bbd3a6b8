"""The forward pass in square tiles, for a last step that quantises across rows as well as along them.

A tile has only a part of each of its rows, so earlier launches have measured the norms. Where a scale takes
in a whole row or column, two more come first: `maxima` leaves those of each tile, and `scales` joins them.
"""

import triton
import triton.language as tl

from xnorm._kernels import matrix, tile, walk
from xnorm._kernels.arithmetic import larger, largest, pack, widen, words_of
from xnorm._kernels.tile import Lanes, Place


@triton.jit
def before_last(arrays, at: Lanes, writes: tl.constexpr, op: tl.constexpr, tiling: tl.constexpr):
    """The tile as the last step gets it, and the values of the operands."""
    values = walk.read((walk.nothing(),) * len(op.values), op.reads, arrays, at, op, tiling)
    walk.prefetch(arrays, at.place, op, tiling)
    h = widen(op.row_after(values, op.start - 1), tiling) if op.start else walk.nothing()
    h = walk.run(h, values, arrays, at, op.start, op.stop, writes, op, tiling)
    return tl.where(at.mask, h, 0.0) if op.blanks else h, values


@triton.jit
def blocks(arrays, sizes, op: tl.constexpr, tiling: tl.constexpr) -> None:
    at = walk.place(arrays, sizes, op, tiling)
    lanes = tile.chunk(at, 0, tiling)
    h, values = before_last(arrays, lanes, True, op, tiling)
    step: tl.constexpr = op.steps[op.last]
    operands, y = op.operands(values, op.last), op.target(arrays, "y")
    scale_out, scale_transposed = op.target(arrays, "scale_out"), op.target(arrays, "scale_transposed")

    # Each case ends with `q` for the transpose, with its rows in order.
    if op.scaled_by == "nothing":
        q = in_order(step.forward(h, *operands, lanes, tiling), tiling)
        walk.hand_back(arrays, at, op, tiling)
    elif op.scaled_by == "tiles":
        q, scale = in_blocks(in_order(h, tiling), operands, step.span, lanes, step, tiling)
        matrix.store_own(scale_out, scale, step.statistics[0], at, tiling)
    elif op.scaled_by == "groups":
        step.write((h,), operands, y, scale_out, at, tiling)
        if step.transposed:
            q, scale = in_blocks(in_order(h, tiling), operands, 1, lanes, step, tiling)
    else:
        tile.store(y, step.forward(h, *op.given(values, op.last), lanes, tiling), lanes, tiling)
        every_row = Lanes(at, at.rows * 0, lanes.column, lanes.in_row, lanes.in_row, lanes.shift)
        pointers = matrix.address(op.source(arrays, "scale_transposed"), step.extras[1], every_row, tiling)
        by_column = tl.load(tl.broadcast_to(pointers, h.shape), lanes.in_row, 1.0)
        q = in_order(step.forward(h, by_column, lanes, tiling), tiling)

    y_transposed = op.target(arrays, "y_transposed")
    if step.transposed:
        words = words_of(pack(q, 0) if step.packing == 2 else q, y_transposed.dtype.element_ty, tiling)
    if op.scaled_by == "nothing" or op.scaled_by == "tiles":
        tile.store(y, as_loaded(q, tiling), lanes, tiling)
    if step.transposed:
        matrix.store_transposed(y_transposed, words, step.extras[0], at, tiling)
    if scale_transposed is not None:
        matrix.store_own(scale_transposed, scale, step.extras[1], at, tiling)
        if step.extras[1].blocks.swizzled:
            matrix.clear_padding(scale_transposed, step.extras[1], at, tiling)


@triton.jit
def in_order(values, tiling: tl.constexpr):
    """A tile's rows as they lie in memory, and not as `tile.lanes` deals them. No value leaves its thread."""
    return swap_rows(values, tiling.row_run)


@triton.jit
def as_loaded(values, tiling: tl.constexpr):
    return swap_rows(values, tiling.rows // tiling.row_run)


@triton.jit
def swap_rows(values, count: tl.constexpr):
    """Split the rows into `count` equal parts, and take one from each in turn."""
    parts = tl.reshape(values, (count, values.shape[0] // count, values.shape[2]))
    return tl.reshape(tl.permute(parts, (1, 0, 2)), values.shape)


@triton.jit
def in_blocks(h, operands, columns: tl.constexpr, at: Lanes, step: tl.constexpr, tiling: tl.constexpr):
    """The values and the scales, with one scale for each `step.span` rows of so many columns."""
    down: tl.constexpr = tiling.rows // step.span
    across: tl.constexpr = tiling.chunk // columns
    parts = tl.reshape(h, (down, step.span, across, columns))
    scale = step.scale_for(largest(largest(tl.abs(parts), 1), 3), *operands)
    q = step.forward(parts, *operands, scale, at, tiling)
    return tl.reshape(q, h.shape), tl.reshape(scale, (down, 1, across))


@triton.jit
def maxima(arrays, sizes, op: tl.constexpr, tiling: tl.constexpr) -> None:
    """The largest value in each row and each column of a tile. Both arrays have a row for each tile."""
    at = tile.place(sizes, tiling)
    lanes = tile.chunk(at, 0, tiling)
    size = tl.abs(before_last(arrays, lanes, False, op, tiling)[0])
    of_rows = op.target(arrays, "row_maxima") + (at.batch * tiling.pieces + at.piece) * at.rows
    tl.store(of_rows + lanes.row, largest(size, 2), lanes.row < at.rows)
    of_columns = op.target(arrays, "column_maxima") + (at.batch * at.strips + at.strip) * tiling.width
    tl.store(of_columns + lanes.column, largest(size, 0), lanes.in_row)


@triton.jit
def scales(arrays, sizes, op: tl.constexpr, tiling: tl.constexpr) -> None:
    """A batch's first programs each take some of the columns, and the rest each take some of the rows."""
    at = tile.place(sizes, tiling.unsplit)
    for_columns: tl.constexpr = (tiling.width + tiling.rows - 1) // tiling.rows
    tile_rows, tile_columns = op.tile
    if at.strip < for_columns:
        terms, found = tl.cdiv(at.rows, tile_rows), op.source(arrays, "column_maxima")
        column, scale = joined(found, terms, tiling.width, at.strip, at, op, tiling)
        pointers = op.target(arrays, "scale_transposed") + at.batch * tiling.width + column
        tl.store(pointers, scale, column < tiling.width)
    else:
        terms, found = at.rows * 0 + tl.cdiv(tiling.width, tile_columns), op.source(arrays, "row_maxima")
        row, scale = joined(found, terms, at.rows, at.strip - for_columns, at, op, tiling)
        lanes = Lanes(at, row, at.piece * 0, row < at.rows, row < at.rows, at.piece * 0)
        tile.store_statistic(op.target(arrays, "scale_out"), scale, lanes, 1, tiling)


@triton.jit
def joined(maxima, terms, length, strip, at: Place, op: tl.constexpr, tiling: tl.constexpr):
    """From `[terms, length]`: which `tiling.rows` of the columns this program takes, and their scales."""
    index = strip * tiling.rows + tl.arange(0, tiling.rows)[None, :]
    amax = tl.zeros((tiling.chunk, tiling.rows), tl.float32)
    for first in tl.range(0, terms, tiling.chunk):
        term = first + tl.arange(0, tiling.chunk)[:, None]
        pointers = maxima + (at.batch * terms + term) * length + index
        amax = larger(amax, tl.load(pointers, (term < terms) & (index < length), 0.0))
    return index, op.steps[op.last].scale_for(largest(amax, 0))
