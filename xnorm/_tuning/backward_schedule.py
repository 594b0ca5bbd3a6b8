"""The schedule of the backward pass: the programs on a core, how far they load ahead, and their shares' sums.

It changes only the bits of gradients that are summed over rows.
"""

from __future__ import annotations

import math
from dataclasses import replace

from xnorm._tuning import registers, ropes
from xnorm._tuning.device import Device
from xnorm._tuning.tiles import PREFETCH_COLUMNS, SMALL_PROGRAM, threads_of
from xnorm._tuning.tiling import FULL_VECTOR, HALF_VECTOR, Tiling, power_of_two
from xnorm._tuning.work import Work

PROGRAM_COUNTS = (1, 2, 3, 4, 6, 8, 12, 16)  # that may share a core; fitted
# With no sum to keep, a program for each tile is faster, if a core holds so many programs or threads:
# 101% against 94% for the L2 norm, on an H100.
PASSING_PROGRAMS = 4
PASSING_THREADS = 512


def choose(work: Work, order: Tiling, device: Device) -> Tiling:
    """Persistent programs load ahead into shared memory, or fill the core and prefetch to the L2."""
    nvidia = device.vendor == "cuda"
    if order.revisits:  # a second program, or a prefetch, would push the row out of the caches
        limit = registers.limit(order, 1, device) if nvidia else 0
        return replace(order, persistent=True, per_core=1, registers=limit)
    if ropes.is_narrow(work, order):
        order = ropes.backward(work, order, device)
    counts = _program_counts(work, order, device)
    crowded = counts[-1] >= max(2, min(PASSING_PROGRAMS, PASSING_THREADS // threads_of(order, device)))
    if crowded and not work.summed_vectors:
        return order
    options = _ways_to_copy(work, order, counts, device) if _copies_pay(work, order, device) else []
    programs, stages = min(options, key=lambda way: _cost(work, order, device, *way), default=(counts[-1], 1))
    prefetches = nvidia and _prefetch_pays(work, order, stages, device)
    return replace(
        order,
        persistent=True,
        per_core=programs,
        stages=stages,
        prefetch=_prefetch_columns(work, order) if prefetches else 0,
        registers=registers.limit(order, programs, device) if nvidia else 0,
    )


CROWDED_CHUNK = 1024  # fitted


def _prefetch_columns(work: Work, tiling: Tiling) -> int:
    """A request takes registers, which a long odd row with a gate lacks: 79% against 74% at width 14001."""
    crowded = work.gated and tiling.lean and tiling.vector == 1 and tiling.chunk >= CROWDED_CHUNK
    return 2 * PREFETCH_COLUMNS if crowded else PREFETCH_COLUMNS


BOTH_THREADS = 512  # fitted


def _prefetch_pays(work: Work, tiling: Tiling, stages: int, device: Device) -> bool:
    if stages == 1:
        return not ropes.loads_enough(tiling)
    # Beside copies too: 94% against 87% for the backward pass with a gate at width 11008, on an H100.
    return work.gated and tiling.lean and tiling.spare_columns and threads_of(tiling, device) == BOTH_THREADS


def _program_counts(work: Work, tiling: Tiling, device: Device) -> list[int]:
    """Those for which a core has the registers and the threads. What a lone program cannot have is spilt."""
    needed = min(registers.backward_needs(work, tiling, device), registers.limit(tiling, 1, device))
    most = device.threads // threads_of(tiling, device)
    return [n for n in PROGRAM_COUNTS if n <= most and needed <= registers.limit(tiling, n, device)]


# A wider group needs copies of a full vector, and so does a long one in a small program. It is fitted.
HALF_COPIES_UP_TO = 5120


def _copies_pay(work: Work, tiling: Tiling, device: Device) -> bool:
    """Asynchronous copies are slow unless each is wide: 71% against 91% for the add form at width 10002.

    They also bypass the L1 cache, where the heads of a rope share its tables: 35% against 94% on an H100.
    """
    columns = min(tiling.vector, tiling.size // (tiling.chunks * threads_of(tiling, device)))  # in one copy
    widest = HALF_COPIES_UP_TO if threads_of(tiling, device) > SMALL_PROGRAM else registers.LONG_GROUP
    least = HALF_VECTOR if tiling.group <= widest else FULL_VECTOR
    return device.copies_asynchronously and columns >= least and not work.pairs


MOST_COPYING_PROGRAMS = 12  # these are enough, and each one more is a share more to add up
STAGE_COSTS = {3: 0, 4: 0, 2: 1}  # two stages are the last resort; fitted
SPARE_SHARED_BYTES = 4096  # left to each program for all but its copies; fitted


def _ways_to_copy(work: Work, tiling: Tiling, counts: list[int], device: Device) -> list[tuple[int, int]]:
    """The programs and stages that shared memory has room for. Each stage but one holds a tile's inputs."""
    tile_bytes = tiling.size * (work.input_bytes + work.broadcast_bytes)
    return [
        (programs, stages)
        for programs in counts
        for stages in STAGE_COSTS
        if programs <= MOST_COPYING_PROGRAMS
        and programs * ((stages - 1) * tile_bytes + SPARE_SHARED_BYTES) <= device.shared_memory
    ]


# Loads in flight per core that suit the backward pass. With half as many it waits, and with twice as many
# it is slower too: 97% at this figure against 88% at twice it, for RMSNorm at width 128.
BYTES_IN_FLIGHT = 52 * 1024

# A core with fewer threads cannot hide the arithmetic, and each halving has a cost. The values are fitted.
BUSY_THREADS = 256
HALVING_COST = 0.15


def _cost(work: Work, tiling: Tiling, device: Device, programs: int, stages: int) -> float:
    """Mostly, by what factor the loads in flight miss `BYTES_IN_FLIGHT`."""
    loaded = tiling.rows * tiling.groups * min(tiling.group, tiling.chunks * tiling.chunk) * work.input_bytes
    miss = abs(math.log(programs * (stages - 1) * loaded / BYTES_IN_FLIGHT))
    halvings = max(0.0, math.log2(BUSY_THREADS / (programs * threads_of(tiling, device))))
    return miss + HALVING_COST * halvings + STAGE_COSTS[stages]


def measure_backward(tiling: Tiling) -> Tiling:
    """The first of a split group's two launches. It keeps no sums, so it has a program per tile."""
    return replace(tiling, persistent=False, per_core=0, registers=0, stages=1, prefetch=0, reverse=True)


# The sums of shares. The values are fitted.
SUM_PROGRAMS_PER_CORE = 2
LEAST_SUM_CHUNK = 8  # columns
LARGEST_SUM_CHUNK = 4096
SMALL_SUM_TILE = 2048  # lanes; a larger tile takes twice the threads of a small program
LARGEST_SUM_TILE = 8192

# For a gradient with several rows, by whether each of those has many shares.
BROADCAST_SUM_TILES = {True: (128, 32), False: (4, 512)}  # shares and columns


def sum_shares(width: int, length: int, producer: Tiling, device: Device) -> Tiling:
    """For a vector of `length`: narrow chunks, so that every core has one, and most of their rows at once."""
    strips = max(1, device.cores * producer.per_core // producer.across)
    shares = power_of_two(strips * (width // length) + 1) // 2  # rounded down
    spread = power_of_two(length) // (SUM_PROGRAMS_PER_CORE * power_of_two(device.cores))
    chunk = max(LEAST_SUM_CHUNK, spread, SMALL_SUM_TILE // shares)
    chunk = min(chunk, LARGEST_SUM_CHUNK, power_of_two(length))
    rows = min(shares, LARGEST_SUM_TILE // chunk)
    threads = SMALL_PROGRAM if rows * chunk <= SMALL_SUM_TILE else 2 * SMALL_PROGRAM
    return Tiling(width, width, chunk, rows=rows, warps=threads // device.warp)


def sum_broadcast(length: int, many_shares: bool, warps: int) -> Tiling:
    """For a gradient with several rows, such as a modulation's."""
    rows, columns = BROADCAST_SUM_TILES[many_shares]
    chunk = min(columns, power_of_two(length))
    return Tiling(length, length, chunk, rows=rows * columns // chunk, warps=warps)


def sum_across(length: int, backward: Tiling) -> Tiling:
    """For a gradient with a few values in each row, of which each program across the row has left a share."""
    return Tiling(length, length, power_of_two(length), rows=power_of_two(backward.across), warps=1)
