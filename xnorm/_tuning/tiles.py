"""How chunks and threads make a tile, in either pass."""

from __future__ import annotations

from dataclasses import replace

from xnorm._tuning.device import MEASURED_ARCH, Device
from xnorm._tuning.tiling import FULL_VECTOR, Tiling, ceil_div, power_of_two, vector_of
from xnorm._tuning.work import Work

MAX_THREADS = 1024  # in one program, on any device
SMALL_PROGRAM = 128  # threads, the fewest that most tiles take; fitted

# The order.

WARP_LOAD = 256  # columns that 32 threads load at once, in full vectors
NARROW_WARP_LOAD = 128  # the same in half vectors, which also stands for narrower ones
LEAST_CHUNK = 32  # a column for each of 32 threads
SCATTER_ABOVE = 1.25  # lanes per column: a chunk below a warp's load scatters it, so it must save this much
MOST_LANES = 1.15  # per column, where idle lanes are easily avoided; fitted


def chunk_for(group: int, most_chunks: int) -> int:
    """The narrowest chunk that covers a group in `most_chunks` or fewer, unless that leaves many lanes idle.

    Several chunks fit an awkward width with few idle lanes, but the time to compile grows with their square.
    """
    load = WARP_LOAD if vector_of(group) == FULL_VECTOR else NARROW_WARP_LOAD
    chunk = min(max(power_of_two(ceil_div(group, most_chunks)), load), power_of_two(group))
    while LEAST_CHUNK < chunk <= load and lanes_for(group, chunk) > SCATTER_ABOVE * group:
        chunk //= 2
    return chunk


def fitting_chunk(width: int, most: int, least: int) -> int:
    """Where chunks need nothing from each other: the widest that leaves few lanes idle."""
    chunk = min(most, power_of_two(width))
    while chunk > least and lanes_for(width, chunk) > MOST_LANES * width:
        chunk //= 2
    return chunk


def lanes_for(count: int, at_once: int) -> int:
    """The lanes that it takes to cover `count` things, idle ones included."""
    return ceil_div(count, at_once) * at_once


def tile_for(
    width: int, group: int, chunk: int, threads: int, device: Device, *, whole: bool = False
) -> Tiling:
    """The smallest tile that gives each thread a vector of each chunk. With `whole`, it spans the row.

    Threads that a chunk leaves over take more groups, and then more rows: neighbouring groups are neighbours
    in memory (97% against 92% for groups of 96).
    """
    threads = min(max(threads, device.warp), MAX_THREADS)
    at_once, count = threads * vector_of(group), width // group
    groups = power_of_two(count) if whole else 1
    while groups * chunk < at_once and lanes_for(count, 2 * groups) <= MOST_LANES * count:
        groups *= 2
    rows = max(1, at_once // (groups * chunk))
    return Tiling(width, group, chunk, ceil_div(group, chunk), rows, groups, threads // device.warp)


# The schedule.

LANES_PER_THREAD = 2 * FULL_VECTOR  # so that a thread has two loads in flight; fitted
FULL_TILE = 7168  # lanes, for any threads: a second row of 7001 takes gated RMSNorm from 84% to 55%
PREFETCH_COLUMNS = 32  # for each request to the L2; fitted
PREFETCH_BYTES = 4 * 2**20  # how far ahead: about what memory delivers while a program waits for its tile


def with_more_rows(tiling: Tiling, device: Device, per_thread: int = LANES_PER_THREAD) -> Tiling:
    """Double the rows until each thread has `per_thread` lanes, or the tile is full."""
    while tiling.size < min(threads_of(tiling, device) * per_thread, FULL_TILE):
        tiling = replace(tiling, rows=2 * tiling.rows)
    return tiling


def with_prefetch(work: Work, tiling: Tiling, device: Device) -> Tiling:
    """Have each program ask the L2 for a tile of a later strip, unless even the next lies too far ahead.

    The distance suits Hopper. Some other GPUs have an L2 that is no larger than it.
    """
    ahead = round(PREFETCH_BYTES / (tiling.rows * work.width * work.input_bytes))
    if device.arch != MEASURED_ARCH or tiling.vector < FULL_VECTOR or not ahead:
        return tiling
    return replace(tiling, prefetch=PREFETCH_COLUMNS, ahead=ahead)


def threads_of(tiling: Tiling, device: Device) -> int:
    return tiling.warps * device.warp
