"""Addressing: which elements a program owns, and how to load and store them.

An array arrives as a bare pointer if it is dense, or is the same for all rows. Otherwise it is a tuple of the
pointer and three tuples of integers, which locate a batch, a row and a column. Each is a stride, and then for
each further axis a divisor and a jump: the offset jumps whenever the quotient grows by one. With few rows, a
divisor comes as its reciprocal. Columns have a stride only in an array of statistics.

Strides are run-time values, so a new sequence length compiles nothing. Those of arrays with columns are in
units of `tiling.unit` elements. That compile-time unit tells the compiler how they are aligned, which keeps
128-bit loads. Offsets are 64-bit.
"""

from typing import NamedTuple

import triton
import triton.language as tl

PREFETCH = tl.constexpr("{ .reg .pred p; setp.ne.b32 p, $2, 0; @p prefetch.global.L2 [$1]; mov.b32 $0, 0; }")


class Place(NamedTuple):
    """A program's part of the grid."""

    batch: tl.tensor
    strip: tl.tensor  # which tile of rows; a persistent program goes on to every `strips`-th after it
    block: tl.tensor  # which tile of groups
    piece: tl.tensor  # which piece of a group that is split between programs
    rows: tl.tensor
    strips: tl.tensor
    order: tl.tuple  # empty, or the numbers of the tile's rows if they are not the strip's own; see `routed`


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
    return Place(batch, strip, block, piece, rows, strips, ())


@triton.jit
def moved(at: Place, strip) -> Place:
    return Place(at.batch, strip, at.block, at.piece, at.rows, at.strips, at.order)


@triton.jit
def zeros(tiling: tl.constexpr):
    return tl.zeros((tiling.rows, tiling.groups, tiling.chunk), tl.float32)


@triton.jit
def lanes(at: Place, column, in_row, tiling: tl.constexpr, shift=0) -> Lanes:
    """The compiler gives a thread lanes that lie far apart, so those take the rows of a `row_run`."""
    row = tl.arange(0, tiling.rows)[:, None, None]
    if tiling.row_run > 1:
        count: tl.constexpr = tiling.rows // tiling.row_run
        row = row % count * tiling.row_run + row // count
    row = at.strip * tiling.rows + row
    mask = in_row if tiling.rows == 1 else in_row & (row < at.rows)
    return Lanes(
        at, row if len(at.order) == 0 else at.order[0], column, in_row, mask, tl.cast(shift, tl.int32)
    )


@triton.jit
def one_per_row(at: Place, column, tiling: tl.constexpr) -> Lanes:
    first = tl.zeros((1, 1, 1), tl.int32)
    return lanes(at, first + column, first == 0, tiling)


@triton.jit
def groups(at: Place, tiling: tl.constexpr) -> Lanes:
    """One lane per group of the tile, for statistics."""
    group = at.block * tiling.groups + tl.arange(0, tiling.groups)[None, :, None]
    exists = tl.full(group.shape, True, tl.int1)
    if tiling.spare_groups:
        exists = group < tiling.row_groups
    return lanes(at, group, exists, tiling)


@triton.jit
def chunk(at: Place, index, tiling: tl.constexpr) -> Lanes:
    """The lanes of the tile's `index`-th chunk of columns."""
    group = groups(at, tiling)
    columns = tl.arange(0, tiling.chunk)
    if tiling.vector < 8:  # hide that the weight is better aligned than the rows, or it sets the layout
        columns = tl.multiple_of(columns, tiling.vector)
    within = (at.piece * tiling.chunks + index) * tiling.chunk + columns[None, None, :]
    in_row = group.in_row
    if tiling.spare_columns:
        in_row = in_row & (within < tiling.group)
    if tiling.deals_pairs:
        within = paired((at.piece * tiling.chunks + index) * tiling.chunk, tiling)[None, None, :]
    return lanes(at, group.column * tiling.group + within, in_row, tiling, index * tiling.chunk)


@triton.jit
def runs(at: Place, index, span: tl.constexpr, tiling: tl.constexpr, copies: tl.constexpr = 1) -> Lanes:
    """One lane, or so many `copies` of it, for each `span` columns of the tile's `index`-th chunk."""
    group = groups(at, tiling)
    count: tl.constexpr = tiling.chunk // span
    in_group: tl.constexpr = tiling.group // span
    run = (at.piece * tiling.chunks + index) * count + tl.arange(0, count * copies)[None, None, :] // copies
    return lanes(at, group.column * in_group + run, group.in_row & (run < in_group), tiling)


@triton.jit
def paired(first, tiling: tl.constexpr):
    """The columns of a group that a chunk's lanes hold, from its `first` lane on, where a step pairs them.

    Within each head, the lanes take a run of columns, then the run of their partners, and so on. A run is one
    thread's load, so a value's partner is in the next thread, and every load is still a wide one.
    """
    run: tl.constexpr = tiling.pair_run
    alike: tl.constexpr = tiling.chunk % tiling.pairs.head == 0  # so all chunks can share the arithmetic
    lane = tl.arange(0, tiling.chunk) if alike else first + tl.arange(0, tiling.chunk)
    place = lane % tiling.pairs.head
    column = place // (2 * run) * run + place % run + place // run % 2 * tiling.pairs.distance
    if tiling.pairs.paired < tiling.pairs.head:
        column = tl.where(place < tiling.pairs.paired, column, place)
    columns = tl.max_contiguous(tl.multiple_of(lane - place + column, run), run)
    return first + columns if alike else columns


@triton.jit
def partners(values, tiling: tl.constexpr):
    """Each lane's partner's value. The compiler makes it a shuffle, or nothing if the thread has both."""
    run: tl.constexpr = tiling.pair_run
    bits = values.to(tl.int32, bitcast=True)
    pairs = tl.reshape(bits, (tiling.rows, tiling.groups, tiling.chunk // (2 * run), 2, run))
    return tl.reshape(pairs ^ tl.xor_sum(pairs, 3, keep_dims=True), values.shape).to(tl.float32, bitcast=True)


@triton.jit
def side(tiling: tl.constexpr):
    """-1 in the lanes that hold the first column of a pair, and 1 in those that hold the second."""
    return tl.where(tl.arange(0, tiling.chunk)[None, None, :] // tiling.pair_run % 2 == 0, -1.0, 1.0)


@triton.jit
def in_table(at: Lanes, length: tl.constexpr, every: tl.constexpr, tiling: tl.constexpr):
    """Each lane's column in a table that repeats along each head. With `every=2`, each two lanes'."""
    head: tl.constexpr = tiling.pairs.head
    first = at.place.piece * tiling.chunks * tiling.chunk + at.shift
    if tiling.chunk % head == 0:  # so all chunks have the same, and the compiler loads a table once
        first = 0
    if tiling.deals_pairs:
        columns = paired(first, tiling)[None, None, :]
    else:
        columns = first // every + tl.arange(0, tiling.chunk // every)[None, None, :]
    if tiling.group % head != 0:
        columns += groups(at.place, tiling).column * (tiling.group // every)
    columns = columns.to(tl.uint32) % ((head + every - 1) // every) % length
    return in_runs(columns, tiling.table_run(length, every))


@triton.jit
def in_runs(columns, run: tl.constexpr):
    """Tell the compiler that they come in aligned runs. It loses sight of that in a remainder."""
    return tl.max_contiguous(tl.multiple_of(columns.to(tl.int64), (1, 1, run)), (1, 1, run))


@triton.jit
def blank(values, at: Lanes, tiling: tl.constexpr):
    """Zero the lanes beyond the row, to keep them out of a reduction."""
    if tiling.spare_columns or tiling.spare_groups:
        values = tl.where(at.in_row, values, 0.0)
    return values


@triton.jit
def regroup(values, at: Place, tiling: tl.constexpr, target: tl.constexpr):
    """Move whole rows, held in one chunk, from this tiling's groups into those of `target`."""
    to = chunk(at, 0, target.unpaired)  # both deal the columns of each head alike
    source = tl.where(to.in_row, to.column // tiling.group * tiling.chunk + to.column % tiling.group, 0)
    source += tl.arange(0, tiling.rows)[:, None, None] * (tiling.groups * tiling.chunk)
    # Along one of several axes, Triton would gather by shuffles, which take it minutes to compile.
    gathered = tl.gather(tl.ravel(values), tl.ravel(source), 0)
    return blank(tl.reshape(gathered, source.shape), to, target)


@triton.jit
def offset(index, axes, tiling: tl.constexpr):
    """How far the `index`-th element of some axes lies from their first."""
    total = index * (0 if len(axes) == 0 else axes[0])
    for axis in tl.static_range(1, len(axes), 2):
        index = divide(index, axes[axis]) if tiling.few_rows else index // axes[axis]
        total += index * axes[axis + 1]
    return total


@triton.jit
def divide(index, reciprocal):
    """`index * reciprocal >> 62`, for an index below 2^31. A true division takes far more instructions."""
    index = index.to(tl.uint32).to(tl.uint64)
    high, low = (reciprocal.to(tl.int64) >> 32).to(tl.uint32), reciprocal.to(tl.uint32)
    return ((index * high + (index * low >> 32)) >> 30).to(tl.uint32).to(tl.int64)


@triton.jit
def row_offset(array, at: Lanes, tiling: tl.constexpr):
    return offset(at.place.batch, array[1], tiling) + offset(at.row, array[2], tiling)


@triton.jit
def along(start, at: Lanes):
    """`start + at.column`. In two steps, all chunks share one address; in one, each takes two registers."""
    return start + (at.column - at.shift) + at.shift


@triton.jit
def row_start(array, at: Lanes, length: tl.constexpr, tiling: tl.constexpr):
    """In an array with columns, of which each row has `length`."""
    if isinstance(array, tl.tuple):
        start = array[0] + row_offset(array, at, tiling) * tiling.unit
    else:
        start = array + (at.place.batch * at.place.rows + at.row) * length
    return start


@triton.jit
def vector_start(vector, at: Place, tiling: tl.constexpr):
    """In an array that all the rows of a batch share."""
    if isinstance(vector, tl.tuple):
        start = vector[0] + offset(at.batch, vector[1], tiling) * tiling.unit
    else:
        start = vector
    return start


@triton.jit
def address(array, at: Lanes, tiling: tl.constexpr):
    """In an array with a value for each element."""
    return along(row_start(array, at, tiling.width, tiling), at)


@triton.jit
def read(array, at: Lanes, tiling: tl.constexpr, evict: tl.constexpr = None):
    """A chunk in the array's own dtype."""
    return tl.load(address(array, at, tiling), at.mask, 0.0, eviction_policy=evict)


@triton.jit
def store(array, values, at: Lanes, tiling: tl.constexpr) -> None:
    if array is not None:
        pointers = address(array, at, tiling)
        cache: tl.constexpr = ".cs" if tiling.revisits else ""  # leave the cache to what is read again
        tl.store(pointers, values.to(pointers.dtype.element_ty), at.mask, cache_modifier=cache)


@triton.jit
def part(array, operand: tl.constexpr, at: Place, tiling: tl.constexpr):
    """An operand's part of an array whose parts are packed side by side, as a strided array."""
    if operand.parts == 1:
        one = array
    elif isinstance(array, tl.tuple):
        one = (array[0] + operand.part * tiling.width, array[1], array[2], array[3])
    else:
        pitch = tl.full((), operand.parts * tiling.width // tiling.unit, tl.int64)
        one = (array + operand.part * tiling.width, (at.rows * pitch,), (pitch,), ())
    return one


@triton.jit
def read_vector(start, at: Lanes, length: tl.constexpr, tiling: tl.constexpr, evict: tl.constexpr = None):
    """A chunk of a vector in its own dtype, repeated along the row if it is shorter."""
    if length == tiling.width:
        pointers = along(start, at)
    elif tiling.deals_pairs:
        pointers = start + in_runs(at.column % length, tiling.table_run(length, 1))
    else:
        pointers = start + at.column % length
    # Where a vector would get a layout of its own, give it the tile's shape, or the two would meet
    # through shared memory. Elsewhere that only repeats masked loads.
    if tiling.threads_span_rows or pointers.dtype.element_ty.primitive_bitwidth >= 32:
        pointers = tl.broadcast_to(pointers, (tiling.rows, tiling.groups, tiling.chunk))
    return tl.load(pointers, at.in_row, 0.0, eviction_policy=evict)


@triton.jit
def read_table(table, slot: tl.constexpr, every: tl.constexpr, at: Lanes, tiling: tl.constexpr):
    """A table's value for each lane, or for each `every` lanes, in its own dtype."""
    if slot.access == "columns":
        start, exists = vector_start(table, at.place, tiling), True
    else:
        row, exists = table_row(slot.rows_alike, at, tiling)
        start = row_start(
            table, Lanes(at.place, row, at.column, at.in_row, at.mask, at.shift), slot.length, tiling
        )
    # With the tile's shape, it gets the tile's layout, as in `read_vector`.
    shape: tl.constexpr = (tiling.rows, tiling.groups, tiling.chunk // every)
    pointers = tl.broadcast_to(start + in_table(at, slot.length, every, tiling), shape)
    return tl.load(pointers, exists, 0.0, eviction_policy="evict_last")  # the next batch reads it again


@triton.jit
def table_row(alike: tl.constexpr, at: Lanes, tiling: tl.constexpr):
    """The row at which to read a table, where so many are `alike`, and whether it exists.

    A thread's run of rows all read at the first. The assembler makes those one load if they have no mask.
    """
    row = at.place.strip * tiling.rows
    if tiling.row_run > 1 and alike >= tiling.row_run:
        run = tl.arange(0, tiling.rows)[:, None, None] & (tiling.rows // tiling.row_run - 1)
        row, exists = tl.minimum(row + run * tiling.row_run, at.place.rows - 1), True
    else:
        row = row if alike >= tiling.rows else at.row
        exists = row < at.place.rows
    return row, exists


@triton.jit
def load_scalar(scalar, at: Place, tiling: tl.constexpr):
    if isinstance(scalar, tl.tuple):
        value = tl.load(scalar[0] + offset(at.batch, scalar[1], tiling))
    elif scalar.dtype.is_ptr():
        value = tl.load(scalar)
    else:
        value = scalar
    return value if value.dtype.is_int() else value.to(tl.float32)


@triton.jit
def statistic_address(array, at: Lanes, length: tl.constexpr, tiling: tl.constexpr):
    if isinstance(array, tl.tuple):
        pointers = array[0] + row_offset(array, at, tiling) + at.column.to(tl.int64) * array[3][0]
    else:
        pointers = array + (at.place.batch * at.place.rows + at.row) * length + at.column
    return pointers


@triton.jit
def load_statistic(array, at: Lanes, length: tl.constexpr, tiling: tl.constexpr):
    """Values from an array with `length` of them per row; zeros if it is absent."""
    if array is None:
        values = tl.zeros((1, 1, 1), tl.float32)
    else:
        values = tl.load(statistic_address(array, at, length, tiling), at.mask, 0.0)
    return values if values.dtype.is_int() else values.to(tl.float32)


@triton.jit
def store_statistic(array, values, at: Lanes, length: tl.constexpr, tiling: tl.constexpr) -> None:
    if array is not None:
        tl.store(statistic_address(array, at, length, tiling), values, at.mask)


@triton.jit
def owners(at: Lanes, length: tl.constexpr, tiling: tl.constexpr) -> Lanes:
    """For each of a chunk's lanes, which of a row's `length` statistics is its own."""
    if length == tiling.row_groups:
        where = groups(at.place, tiling)
    elif length == 1:
        where = one_per_row(at.place, 0, tiling)
    else:
        where = Lanes(at.place, at.row, at.column // (tiling.width // length), at.in_row, at.mask, at.shift)
    return where


@triton.jit
def store_per_group(array, values, at: Place, tiling: tl.constexpr) -> None:
    store_statistic(array, values, groups(at, tiling), tiling.row_groups, tiling)


@triton.jit
def store_share_of_row(
    array, values, at: Place, tiling: tl.constexpr, part: tl.constexpr = 0, parts: tl.constexpr = 1
) -> None:
    """Into an array with `parts` values for each of the programs across a row."""
    where = one_per_row(at, (at.block * tiling.pieces + at.piece) * parts + part, tiling)
    store_statistic(array, values, where, tiling.across * parts, tiling)


@triton.jit
def pieces(at: Place, index, tiling: tl.constexpr) -> Lanes:
    """Where the `index`-th pieces of the tile's groups leave their partial results."""
    group, exists = groups(at, tiling), index < tiling.pieces
    column = group.column * tiling.pieces + index
    return Lanes(at, group.row, column, group.in_row & exists, group.mask & exists, group.shift)


@triton.jit
def store_piece(array, values, at: Place, tiling: tl.constexpr) -> None:
    store_statistic(array, values, pieces(at, at.piece, tiling), tiling.row_groups * tiling.pieces, tiling)


@triton.jit
def load_pieces(array, at: Place, tiling: tl.constexpr):
    """All the pieces of the tile's groups, along the last axis."""
    every = pieces(at, tl.arange(0, tiling.piece_lanes)[None, None, :], tiling)
    return load_statistic(array, every, tiling.row_groups * tiling.pieces, tiling)


@triton.jit
def prefetch(array, at: Place, tiling: tl.constexpr) -> None:
    """Start moving a tile into the L2 cache. It takes no register, and nothing waits for it."""
    span: tl.constexpr = tiling.chunks * tiling.chunk
    group = groups(at, tiling)
    step = tl.arange(0, tiling.prefetch_lanes)[None, None, :] * tiling.prefetch
    within = at.piece * span + step
    exists = group.in_row & (step < span) & (within < tiling.group) & (group.row < at.rows)
    where = lanes(at, group.column * tiling.group + within, exists, tiling)
    request(address(array, where, tiling), exists)


@triton.jit
def prefetch_statistic(array, at: Place, length: tl.constexpr, tiling: tl.constexpr) -> None:
    where = owners(chunk(at, 0, tiling), length, tiling)
    request(statistic_address(array, where, length, tiling), where.in_row & (where.row < at.rows))


@triton.jit
def request(pointers, mask) -> None:
    tl.inline_asm_elementwise(PREFETCH, "=r,l,r", [pointers, mask.to(tl.int32)], tl.int32, False, 1)
