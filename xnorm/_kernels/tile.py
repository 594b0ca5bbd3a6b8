"""Addressing: which elements a program owns, and how to load and store them.

An array arrives as a bare pointer if it is dense. Otherwise it is a tuple of the pointer and its strides:

    wide arrays   (pointer, rows)           in units of `tiling.unit` elements
    vectors       (pointer, batch)          likewise; bare if all batches share it
    statistics    (pointer, rows, column)   in elements
    scalars       (pointer, batch)          in elements; or a bare pointer, or a float

`rows` is the strides (batch, row), or (batch, inner, outer, rows per outer step) for two leading strides.
Strides are run-time values, so a new sequence length compiles nothing. The compile-time unit tells the
compiler how they are aligned, which keeps 128-bit loads. Offsets are 64-bit.
"""

from typing import NamedTuple

import triton
import triton.language as tl

from xnorm._kernels.arithmetic import widen

PREFETCH = tl.constexpr("{ .reg .pred p; setp.ne.b32 p, $2, 0; @p prefetch.global.L2 [$1]; mov.b32 $0, 0; }")


class Place(NamedTuple):
    """A program's part of the grid."""

    batch: tl.tensor
    strip: tl.tensor  # which tile of rows; a persistent program also takes every `strips`-th after it
    block: tl.tensor  # which tile of groups
    piece: tl.tensor  # which piece of a group that is split between programs
    rows: tl.tensor
    strips: tl.tensor


class Lanes(NamedTuple):
    """Coordinates that broadcast to `[rows, groups, columns]`, and which of them exist."""

    place: Place
    row: tl.tensor
    column: tl.tensor
    in_row: tl.tensor  # whether the column exists
    mask: tl.tensor  # whether the row does too
    shift: tl.tensor  # how far these columns lie from those of the tile's first chunk


@triton.jit
def place(sizes, tiling: tl.constexpr) -> Place:
    """Decode the program's number. `sizes` is (rows, strips), both per batch."""
    number = tl.program_id(0)
    if tiling.reverse:
        number = tl.num_programs(0) - 1 - number
    piece = number % tiling.pieces
    block = number // tiling.pieces % tiling.blocks
    strip = (number // (tiling.pieces * tiling.blocks)).to(tl.int64)
    rows, strips = sizes[0].to(tl.int64), sizes[1].to(tl.int64)
    batch = strip * 0
    if tiling.batched:
        batch, strip = strip // strips, strip % strips
    return Place(batch, strip, block, piece, rows, strips)


@triton.jit
def lanes(at: Place, strip, column, in_row, tiling: tl.constexpr, shift=0) -> Lanes:
    row = strip * tiling.rows + tl.arange(0, tiling.rows)[:, None, None]
    mask = in_row if tiling.rows == 1 else in_row & (row < at.rows)
    return Lanes(at, row, column, in_row, mask, tl.cast(shift, tl.int32))


@triton.jit
def groups(at: Place, strip, tiling: tl.constexpr) -> Lanes:
    """One lane per group of the tile, for statistics."""
    group = at.block * tiling.groups + tl.arange(0, tiling.groups)[None, :, None]
    exists = tl.full(group.shape, True, tl.int1)
    if tiling.spare_groups:
        exists = group < tiling.row_groups
    return lanes(at, strip, group, exists, tiling)


@triton.jit
def chunk(at: Place, strip, index, tiling: tl.constexpr) -> Lanes:
    """The lanes of the tile's `index`-th chunk of columns."""
    group = groups(at, strip, tiling)
    columns = tl.arange(0, tiling.chunk)
    if tiling.vector < 8:  # hide that the weight is better aligned than the rows, or it sets the layout
        columns = tl.multiple_of(columns, tiling.vector)
    within = (at.piece * tiling.chunks + index) * tiling.chunk + columns[None, None, :]
    in_row = group.in_row
    if tiling.spare_columns:
        in_row = in_row & (within < tiling.group)
    return lanes(at, strip, group.column * tiling.group + within, in_row, tiling, index * tiling.chunk)


@triton.jit
def pieces(group: Lanes, index, tiling: tl.constexpr) -> Lanes:
    """Where the groups' `index`-th pieces leave their partial results."""
    exists = index < tiling.pieces
    column = group.column * tiling.pieces + index
    return Lanes(group.place, group.row, column, group.in_row & exists, group.mask & exists, group.shift)


@triton.jit
def blank(values, at: Lanes, tiling: tl.constexpr):
    """Zero the lanes beyond the row, to keep them out of a reduction."""
    if tiling.spare_columns or tiling.spare_groups:
        values = tl.where(at.in_row, values, 0.0)
    return values


@triton.jit
def row_offset(strides, at: Lanes):
    if len(strides) == 2:
        offset = at.row * strides[1]
    else:
        offset = at.row % strides[3] * strides[1] + at.row // strides[3] * strides[2]
    return at.place.batch * strides[0] + offset


@triton.jit
def along(start, at: Lanes):
    """`start + at.column`. In two steps, all chunks share one address; in one, each takes two registers."""
    return start + (at.column - at.shift) + at.shift


@triton.jit
def address(array, at: Lanes, tiling: tl.constexpr):
    if isinstance(array, tl.tuple):
        start = array[0] + row_offset(array[1], at) * tiling.unit
    else:
        start = array + (at.place.batch * at.place.rows + at.row) * tiling.width
    return along(start, at)


@triton.jit
def read(array, at: Lanes, tiling: tl.constexpr, evict: tl.constexpr = None):
    """A chunk of a wide array in its own dtype; zeros if the array is absent."""
    if array is None:
        values = tl.zeros((1, 1, 1), tl.float32)
    else:
        values = tl.load(
            address(array, at, tiling), at.mask, 0.0, eviction_policy=evict if tiling.revisits else None
        )
    return values


@triton.jit
def load(array, at: Lanes, tiling: tl.constexpr, evict: tl.constexpr = None):
    return widen(read(array, at, tiling, evict), tiling)


@triton.jit
def store(array, values, at: Lanes, tiling: tl.constexpr) -> None:
    if array is not None:
        pointers = address(array, at, tiling)
        cache: tl.constexpr = ".cs" if tiling.revisits else ""  # leave the cache to what is read again
        tl.store(pointers, values.to(pointers.dtype.element_ty), at.mask, cache_modifier=cache)


@triton.jit
def halves(packed, at: Place, tiling: tl.constexpr):
    """The two halves of a packed projection, as strided arrays."""
    if isinstance(packed, tl.tuple):
        first = packed
    else:
        pitch = tl.full((), 2 * tiling.width // tiling.unit, tl.int64)
        first = (packed, (at.rows * pitch, pitch))
    return first, (first[0] + tiling.width, first[1])


@triton.jit
def read_vector(vector, at: Lanes, length: tl.constexpr, tiling: tl.constexpr, evict: tl.constexpr = None):
    """A chunk of a vector in its own dtype, repeated along the row if shorter; zeros if it is absent."""
    if vector is None:
        values = tl.zeros((1, 1, 1), tl.float32)
    else:
        if isinstance(vector, tl.tuple):
            pointers = vector[0] + at.place.batch * vector[1] * tiling.unit
        else:
            pointers = vector
        pointers = along(pointers, at) if length == tiling.width else pointers + at.column % length
        # Where a vector would get a layout of its own, give it the tile's shape, or the two would meet
        # through shared memory. Elsewhere that only repeats masked loads.
        if tiling.threads_span_rows or pointers.dtype.element_ty == tl.float32:
            pointers = tl.broadcast_to(pointers, (tiling.rows, tiling.groups, tiling.chunk))
        values = tl.load(pointers, at.in_row, 0.0, eviction_policy=evict)
    return values


@triton.jit
def read_vector_chunks(vector, at: Place, length: tl.constexpr, tiling: tl.constexpr):
    chunks = ()
    for i in tl.static_range(tiling.chunks):
        chunks += (read_vector(vector, chunk(at, at.strip, i, tiling), length, tiling),)
    return chunks


@triton.jit
def load_vector(vector, at: Lanes, length: tl.constexpr, tiling: tl.constexpr):
    return widen(read_vector(vector, at, length, tiling), tiling)


@triton.jit
def load_scalar(scalar, at: Place):
    if isinstance(scalar, tl.tuple):
        value = tl.load(scalar[0] + at.batch * scalar[1])
    elif scalar.dtype.is_ptr():
        value = tl.load(scalar)
    else:
        value = scalar
    return value.to(tl.float32)


@triton.jit
def statistic_address(array, at: Lanes, length: tl.constexpr):
    if isinstance(array, tl.tuple):
        pointers = array[0] + row_offset(array[1], at) + at.column.to(tl.int64) * array[2]
    else:
        pointers = array + (at.place.batch * at.place.rows + at.row) * length + at.column
    return pointers


@triton.jit
def load_statistic(array, at: Lanes, length: tl.constexpr):
    """Values from an array with `length` of them per row; zeros if it is absent."""
    if array is None:
        values = tl.zeros((1, 1, 1), tl.float32)
    else:
        values = tl.load(statistic_address(array, at, length), at.mask, 0.0)
    return values


@triton.jit
def store_statistic(array, values, at: Lanes, length: tl.constexpr) -> None:
    if array is not None:
        tl.store(statistic_address(array, at, length), values, at.mask)


@triton.jit
def prefetch(array, at: Place, strip, tiling: tl.constexpr) -> None:
    """Start moving a later tile into the L2 cache. It takes no register, and nothing waits for it."""
    if array is not None:
        span: tl.constexpr = tiling.chunks * tiling.chunk
        group = groups(at, strip, tiling)
        step = tl.arange(0, tiling.prefetch_lanes)[None, None, :] * tiling.prefetch
        within = at.piece * span + step
        exists = group.in_row & (step < span) & (within < tiling.group) & (group.row < at.rows)
        where = lanes(at, strip, group.column * tiling.group + within, exists, tiling)
        request(address(array, where, tiling), exists)


@triton.jit
def prefetch_statistic(array, at: Place, strip, tiling: tl.constexpr) -> None:
    if array is not None:
        group = groups(at, strip, tiling)
        request(statistic_address(array, group, tiling.row_groups), group.in_row & (group.row < at.rows))


@triton.jit
def request(pointers, mask) -> None:
    tl.inline_asm_elementwise(PREFETCH, "=r,l,r", [pointers, mask.to(tl.int32)], tl.int32, False, 1)
