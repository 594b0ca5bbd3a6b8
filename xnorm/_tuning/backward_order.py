"""The order of the backward pass's sums. These rules set the bits of a row's gradient.

Its few persistent programs are short of registers, so the order is that of the first tile that fits them. It
therefore depends on all that takes registers, such as which gradients are wanted. A tile is tried with its
rows, and lean or not, so those two are settled here as well.
"""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import replace

from xnorm._tuning import registers
from xnorm._tuning.device import Device
from xnorm._tuning.registers import LONG_GROUP
from xnorm._tuning.tiles import LEAST_CHUNK, SMALL_PROGRAM, chunk_for, fitting_chunk, tile_for, with_more_rows
from xnorm._tuning.tiling import FULL_VECTOR, HALF_VECTOR, Tiling, ceil_div, power_of_two, vector_of
from xnorm._tuning.work import Work

Choices = Iterator[tuple[Tiling, float]]  # tiles, best first, each with the share of registers it may need

# A few registers spilt cost less than a worse tile, and many still less than a second pass over the inputs.
# The values are fitted.
NO_SPILL = 1.0
ODD_SPILL = 1.02
LONG_SPILL = 1.07
FP32_WEIGHT_SPILL = 1.15
LAST_SPILL = 1.2  # for the last tile before a second pass

# More chunks take too long to compile. The values are fitted.
MOST_CHUNKS = 10
MOST_LONG_CHUNKS = 12

THREADS = 256  # of a program on a long group, unless it needs more; fitted
CHUNK = THREADS * FULL_VECTOR


def choose(work: Work, device: Device) -> Tiling:
    """The first tile that fits the registers. Failing all, one that reads its inputs twice."""
    if not work.norms:  # nothing ties a row together, so small pieces cost nothing
        chunk = fitting_chunk(work.free_group, CHUNK // 2, LEAST_CHUNK)
        tiling = tile_for(work.width, work.free_group, chunk, SMALL_PROGRAM, device)
        return with_more_rows(replace(tiling, chunks=1), device)
    for tiling, share in _choices(work, device):
        if registers.backward_needs(work, tiling, device) <= share * registers.limit(tiling, 1, device):
            return tiling
    return _revisiting(work, device) or _in_pieces(work, device)


# The values are fitted.
REVISITING_THREADS = 512
REVISITING_CHUNKS = 8  # at most
SUMS_SHARE = 0.5  # of a core's registers, that the gradients' sums may fill


def _revisiting(work: Work, device: Device) -> Tiling | None:
    """A program keeps only its sums, and reads the row again: 86% against 61% for gated fp32 rows."""
    if work.norms > 1 or work.pairs or work.group <= LONG_GROUP or vector_of(work.group) < FULL_VECTOR:
        return None
    if work.group * work.input_bytes > device.shared_memory:  # which serves as the L1 cache when it is unused
        return None
    one_load = REVISITING_THREADS * FULL_VECTOR * registers.HALF_BYTES // max(work.row_itemsizes)
    chunk = max(one_load, chunk_for(work.group, REVISITING_CHUNKS))
    chunks, warps = ceil_div(work.group, chunk), REVISITING_THREADS // device.warp
    tiling = Tiling(work.width, work.group, chunk, chunks, warps=warps, revisits=True)
    return tiling if max(work.summed_vectors, 1) * tiling.size <= SUMS_SHARE * device.registers else None


def _in_pieces(work: Work, device: Device) -> Tiling:
    """The pieces of a group take a launch more for each norm."""
    chunk = min(CHUNK, power_of_two(work.group))
    return Tiling(work.width, work.group, chunk, warps=max(1, chunk // FULL_VECTOR // device.warp))


def _choices(work: Work, device: Device) -> Choices:
    if vector_of(work.group) == 1:
        yield from _odd_choices(work, device)
    else:
        yield from _even_choices(work, device)
        if work.group > LONG_GROUP:
            yield from _long_choices(work, device)


# At an odd width each load takes a register, and few threads lose the fewest to addresses.
ODD_THREADS = {1024: 32, 7168: 128, 16384: 256}  # by the widest group that they take; fitted


def _odd_choices(work: Work, device: Device) -> Choices:
    threads = next((threads for widest, threads in ODD_THREADS.items() if work.group <= widest), None)
    if threads is not None:
        chunk = max(chunk_for(work.group, MOST_CHUNKS), LEAST_CHUNK)
        tiling = tile_for(work.width, work.group, chunk, threads, device)
        yield with_more_rows(tiling, device), ODD_SPILL
        yield replace(tiling, lean=True), LAST_SPILL


COLUMNS_PER_THREAD = 32  # over all of a group's chunks; fitted


def _even_choices(work: Work, device: Device) -> Choices:
    """No more warps than a row needs, down to one, since they all wait for the slowest at each row.

    That gives 94% against 83% for layer norm at width 768. But more warps are better than a lean tile: 97%
    against 84%.
    """
    width, group = work.width, work.group
    columns = max(vector_of(group), HALF_VECTOR)  # of one chunk, per thread
    chunk = min(chunk_for(group, COLUMNS_PER_THREAD // columns), THREADS * columns)

    # A core then holds two programs and not one: 90% against 77% at width 4100.
    if vector_of(group) == HALF_VECTOR and LONG_GROUP < group <= MOST_CHUNKS * SMALL_PROGRAM * HALF_VECTOR:
        yield tile_for(width, group, SMALL_PROGRAM * HALF_VECTOR, SMALL_PROGRAM, device), NO_SPILL

    if group == power_of_two(group) and group <= LONG_GROUP:
        # One program of 256 threads does worse than two of 128, or one of 512: 93% against 96%.
        exact = group // 2 if group == CHUNK else group
        tiling = tile_for(width, group, exact, max(SMALL_PROGRAM, exact // FULL_VECTOR), device)
        yield with_more_rows(tiling, device), NO_SPILL
    elif ceil_div(group, chunk) <= MOST_CHUNKS:
        yield with_more_rows(tile_for(width, group, chunk, chunk // columns, device), device), NO_SPILL

    if group <= LONG_GROUP:
        wider = min(2 * chunk, power_of_two(group))
        tiling = tile_for(width, group, wider, wider // columns, device)
        yield tiling, NO_SPILL
        yield replace(tiling, lean=True), NO_SPILL


# What a lane of a lean tile costs, by its (chunk, threads). The values are fitted. Such a tile has twice the
# arithmetic, in idle lanes too, and 512 threads hide it best.
LEAN_COSTS = {(4096, 512): 1.0, (2048, 256): 1.15}
# A gate adds so much more that 512 threads are worth narrow loads. But those cannot be copied ahead, so a
# longer row of full vectors takes 256: near 13312, that gains 8 points on an H100, and loses 1 on an H200.
GATED_LEAN_COSTS = {**LEAN_COSTS, (2048, 512): 1.1}
LONG_GATED_LEAN_COSTS = {**LEAN_COSTS, (2048, 256): 1.1}
LONG_GATED_GROUP = 10240


def _lean_costs(work: Work) -> dict[tuple[int, int], float]:
    if not work.gated:
        return LEAN_COSTS
    long = work.group > LONG_GATED_GROUP and vector_of(work.group) == FULL_VECTOR
    return LONG_GATED_LEAN_COSTS if long else GATED_LEAN_COSTS


def _long_choices(work: Work, device: Device) -> Choices:
    def lean(chunk: int, threads: int) -> Tiling:
        chunks = ceil_div(work.group, chunk)
        return Tiling(work.width, work.group, chunk, chunks, warps=threads // device.warp, lean=True)

    last = lean(CHUNK, THREADS)
    if not registers.gate_is_brief(work):
        costs = {lean(*key): cost for key, cost in _lean_costs(work).items()}
        for tiling in sorted(costs, key=lambda tiling: costs[tiling] * tiling.size):
            if tiling.chunks <= MOST_LONG_CHUNKS:
                yield tiling, LONG_SPILL
    elif work.multiplier_dtypes == ["float32"]:  # a lean tile would spill more: 94% against 86% at 14336
        yield replace(last, lean=False), FP32_WEIGHT_SPILL
    if last.chunks <= MOST_LONG_CHUNKS:
        yield last, LAST_SPILL
