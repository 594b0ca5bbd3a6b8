"""Addressing, for arrays that are reached through a routing.

A routing has a *place* for each slot of each token: its row among the experts' inputs. If the slot has no
expert here, the place's bits are inverted.
"""

import triton
import triton.language as tl

from xnorm._kernels import tile
from xnorm._kernels.tile import Lanes, Place


@triton.jit
def row_of(place, rows):
    """It stays within the `rows` whatever it is given, so a routing from elsewhere damages nothing."""
    return tl.minimum(tl.where(place < 0, ~place, place).to(tl.int64), rows - 1)


@triton.jit
def among(at: Lanes, rows, row, column, mask) -> Lanes:
    """Lanes in an array that has another number of `rows` than the job."""
    here = at.place
    there = Place(here.batch, here.strip, here.block, here.piece, rows, here.strips, ())
    return Lanes(there, row, column, at.in_row, mask, at.shift)


# Where the job has a row for each slot. A program takes neighbouring slots, so they share their token's row.


@triton.jit
def own_slots(at: Place, tiling: tl.constexpr):
    return at.strip * tiling.rows + tl.arange(0, tiling.rows)[:, None, None]


@triton.jit
def own_places(routing, slots: tl.constexpr, at: Place, tiling: tl.constexpr):
    slot, lanes = own_slots(at, tiling), tile.one_per_row(at, 0, tiling)
    where = among(lanes, at.rows // slots, slot // slots, slot % slots, lanes.mask)
    return tile.load_statistic(routing, where, slots, tiling)


@triton.jit
def in_order(routing, slots: tl.constexpr, at: Place, tiling: tl.constexpr) -> Place:
    """The same place, with all that it writes going to its slots' rows."""
    rows = row_of(own_places(routing, slots, at, tiling), at.rows)
    return Place(at.batch, at.strip, at.block, at.piece, at.rows, at.strips, (rows,))


# Where the job has a row for each token.


@triton.jit
def in_slot(routing, operand: tl.constexpr, at: Lanes, reading: tl.constexpr, tiling: tl.constexpr) -> Lanes:
    """Lanes in the row of the operand's slot. An unused row is written, but never read."""
    slots: tl.constexpr = operand.routed.slots
    place = tile.load_statistic(routing, tile.one_per_row(at.place, operand.part, tiling), slots, tiling)
    rows = at.place.rows * slots
    return among(at, rows, row_of(place, rows), at.column, at.mask & (place >= 0) if reading else at.mask)


@triton.jit
def read(array, routing, operand: tl.constexpr, at: Lanes, tiling: tl.constexpr):
    slots: tl.constexpr = operand.routed.slots
    if operand.routed.per_slot:
        chunk = tile.read(array, in_slot(routing, operand, at, True, tiling), tiling)
    elif operand.kind == "elements":
        tokens = own_slots(at.place, tiling) // slots
        chunk = tile.read(array, among(at, at.place.rows // slots, tokens, at.column, at.mask), tiling)
    else:
        chunk = own_places(routing, slots, at.place, tiling)
    return chunk
