"""The order of the forward pass's sums. These rules set a row's bits.

They never ask how many bytes a row loads, since a residual adds to those, and the add forms must give the
bits of the plain ones. The aim is many programs per core, each with a few loads.
"""

from __future__ import annotations

from dataclasses import replace
from typing import NamedTuple

from xnorm._tuning import registers
from xnorm._tuning.device import Device
from xnorm._tuning.tiles import MAX_THREADS, SMALL_PROGRAM, chunk_for, tile_for
from xnorm._tuning.tiling import FULL_VECTOR, HALF_VECTOR, Tiling, ceil_div, power_of_two, vector_of
from xnorm._tuning.work import Work

SMALL_CHUNK = SMALL_PROGRAM * FULL_VECTOR  # columns that a small program loads at once


def is_elementwise(work: Work) -> bool:
    """Whether a small chunk needs nothing from the rest of its row. Such a job has no order."""
    return not work.norms and not work.measures_rows and SMALL_CHUNK % (work.scale_group or 1) == 0


def choose(work: Work, device: Device) -> Tiling | None:
    """The smallest tile that holds whole groups, or None if a core cannot hold that for even one row."""
    width, run, whole = work.width, work.scale_group, work.measures_rows
    group = work.group if work.norms else run or width
    chunk, scales, regrouped = _chunk(work, group), "groups", None
    if run is not None and run != group:
        if run == power_of_two(run) and group % run == 0:
            chunk, scales = max(chunk, run), "runs"
        else:
            chunk, scales, whole = power_of_two(group), "regroup", True
            regrouped = Tiling(width, run, power_of_two(run), groups=power_of_two(width // run))

    threads = _threads(work, group, chunk, power_of_two(width // group) if whole else 1)
    tiling = tile_for(width, group, chunk, threads, device, whole=whole)
    one_row = replace(tiling, rows=1)
    if not registers.forward_holds(work, one_row, device):
        return None
    if regrouped and registers.REGISTER_BYTES * max(one_row.size, regrouped.size) > device.shared_memory:
        return None  # the row is regrouped through shared memory
    return replace(tiling, scales=scales, regrouped=regrouped)


# The chunk.


class Chunks(NamedTuple):
    """A group takes `few` chunks. Where they would be wider than `wide`, it takes up to `many`."""

    few: int
    wide: int
    many: int


# The counts are fitted. Each step at which the threads wait for one another calls for fewer threads, and so
# for more chunks: layer norm to int8 at width 8192 has 67% with 512 threads, and 87% with 128.
CHUNKS = {  # by (centred, dynamic_scale, gated)
    (False, False, False): Chunks(few=3, wide=2048, many=5),
    (False, False, True): Chunks(few=3, wide=2048, many=4),
    (False, True, False): Chunks(few=5, wide=1024, many=5),
    (False, True, True): Chunks(few=5, wide=1024, many=5),
    (True, False, False): Chunks(few=4, wide=1024, many=7),
    (True, False, True): Chunks(few=4, wide=1024, many=4),
    (True, True, False): Chunks(few=4, wide=1024, many=8),
    (True, True, True): Chunks(few=4, wide=1024, many=5),
}
NARROW_LOAD_CHUNKS = 8  # where a load is less than half a vector; fitted

# A long group of odd width takes more: 74% against 67% for layer norm at width 9001. The values are fitted.
LONG_ODD_GROUP = 8192
LONG_ODD_CHUNKS_GATED = 12
LONG_ODD_CHUNKS_CENTRED = 10

ALL_BUT_FULL = 7 / 8  # a single chunk this full is best: 99% against 96% for layer norm at width 1024

# Here the idle lanes of a wider chunk than the small one hold too many registers: 97% against 90% at 4160.
AWKWARD_GROUPS = range(4097, 6144)

# Four chunks of a larger group take so many threads that a core holds one program. With a gate, at width
# 18432, those have 73%, and five have 95%.
LARGE_GROUP = 16384
LARGE_GROUP_CHUNKS = 5


def _chunk(work: Work, group: int) -> int:
    if vector_of(group) == 1 and group > LONG_ODD_GROUP and (work.gated or work.centred):
        return chunk_for(group, LONG_ODD_CHUNKS_GATED if work.gated else LONG_ODD_CHUNKS_CENTRED)
    if vector_of(group) < HALF_VECTOR:
        return chunk_for(group, NARROW_LOAD_CHUNKS)

    single = power_of_two(group)
    one_will_do = single == SMALL_CHUNK if work.centred else single <= SMALL_CHUNK
    if one_will_do and group >= ALL_BUT_FULL * single and not work.dynamic_scale:
        return single
    if group in AWKWARD_GROUPS and not (work.centred or work.dynamic_scale or work.gated):
        return SMALL_CHUNK
    few, wide, many = CHUNKS[work.centred, work.dynamic_scale, work.gated]
    if group > LARGE_GROUP:
        many = max(many, LARGE_GROUP_CHUNKS)
    return min(chunk_for(group, few), max(wide, chunk_for(group, many)))


# The threads.

# Odd rows of these widths take one warp, which needs no barrier: 82% against 61% for layer norm at width 333.
ONE_WARP_COLUMNS = range(129, 1025)
ONE_WARP = 32

# The fewest threads, where each row loads vectors of its own and fills a warp: 97% against 95% for a
# modulated layer norm at width 1152, on an H100.
BROADCASTING_PROGRAM = 64

# With narrow loads, a thread takes fewer columns of each chunk. The values are fitted.
NARROW_LOAD_COLUMNS = 4
CROWDED_COLUMNS = 2  # at an odd width each load takes a register, and many chunks crowd a thread
CROWDED_ABOVE = 6  # chunks


def _threads(work: Work, group: int, chunk: int, groups: int) -> int:
    """For a tile that must hold this many groups."""
    odd = vector_of(group) == 1
    if odd and groups * group in ONE_WARP_COLUMNS:
        return ONE_WARP
    if vector_of(group) >= HALF_VECTOR:
        columns = FULL_VECTOR
    elif odd and group > CROWDED_ABOVE * chunk and (work.gated or not work.centred):
        columns = CROWDED_COLUMNS  # a plain layer norm still does better with fewer threads
    else:
        columns = NARROW_LOAD_COLUMNS
    needed = groups * chunk // columns
    return max(BROADCASTING_PROGRAM if work.broadcasts_late and needed >= ONE_WARP else SMALL_PROGRAM, needed)


# Rows that a core cannot hold.

# One program makes all the sweeps over a group up to this wide. Beyond it, the rows that are under way
# outgrow the L2 cache, and a few rows would leave most cores idle.
MAX_UNSPLIT = 2**17

# The values are fitted.
SWEEP_THREADS = 256  # at least
SWEEP_CHUNK = SWEEP_THREADS * FULL_VECTOR
SWEEP_CHUNKS = 4  # in a piece of a split group, and in a whole one as far as the limits below allow

# Large chunks take so many threads that few rows are under way at once, and those stay in the L2. More to
# keep for each lane allows less. At width 131072, RMSNorm has 89% with the first, and 79% with the second.
LARGEST_LIGHT_CHUNK = 16384
LARGEST_CHUNK = 8192

MERGE_WARPS = 4  # Triton's default


def stream(work: Work, group: int, device: Device) -> Tiling:
    """For the sweeps over such rows, tiled by groups of `group` columns."""
    if group > MAX_UNSPLIT:
        return Tiling(work.width, group, SWEEP_CHUNK, SWEEP_CHUNKS, warps=SWEEP_THREADS // device.warp)
    if group <= SWEEP_CHUNK:
        chunk = power_of_two(group)
        return tile_for(work.width, group, chunk, max(SWEEP_THREADS, chunk // vector_of(group)), device)

    plain = work.norms and not (work.centred or work.gated or work.quantised)
    light = plain and work.dtype != "float32" and vector_of(group) == FULL_VECTOR
    chunk = max(power_of_two(group) // SWEEP_CHUNKS, SWEEP_CHUNK)
    chunk = min(chunk, LARGEST_LIGHT_CHUNK if light else LARGEST_CHUNK)
    threads = min(chunk // FULL_VECTOR, MAX_THREADS)
    return Tiling(work.width, group, chunk, ceil_div(group, chunk), warps=threads // device.warp)


def merge(tiling: Tiling) -> Tiling:
    """For the launch that joins the pieces which a sweep of this tiling has left."""
    return replace(tiling, warps=MERGE_WARPS, reverse=False)
