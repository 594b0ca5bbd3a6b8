"""The tilings of the kernels that work across rows. They take maxima and count, so they have no order."""

from __future__ import annotations

from dataclasses import replace

from xnorm._tuning import registers
from xnorm._tuning.device import MEASURED_ARCH, Device
from xnorm._tuning.tiles import with_prefetch
from xnorm._tuning.tiling import Tiling, power_of_two
from xnorm._tuning.work import Work

SIDE = 128  # of a square tile: transposed, each of its rows fills a line of the cache
SMALL_SIDE = 64  # where no scale needs more: 60% against 53% with a scale for each row, at 8192 × 2048
# Fewer threads repeat less of the work on each scale, but four-bit values need the registers of more.
THREADS = {1: 128, 2: 256}  # by the values in a byte
ROW_RUN = 4  # the rows in a word of the transpose
# A narrower tile cannot give each thread a whole run of rows, and Triton 3.6 may then reduce it wrongly.
LEAST_COLUMNS = 64
PROGRAMS_PER_CORE = 3  # of full tiles; left alone, the assembler takes the registers of two


def blocks(work: Work, first: bool, device: Device) -> Tiling:
    """`first` is whether no launch comes before it. One that does leaves its last rows in the L2.

    A core holds too few tiles to keep memory busy, so they prefetch: 93% against 87% for SwiGLU, on an H100.
    """
    side = SMALL_SIDE if work.dynamic_scale and work.scale_group is None else SIDE
    chunk = max(min(side, power_of_two(work.width)), work.scale_group or 1, LEAST_COLUMNS)
    warps = THREADS[work.packing] * side // SIDE // device.warp
    tiling = Tiling(work.width, work.width, chunk, rows=side, warps=warps, row_run=ROW_RUN, scales="runs")
    if device.arch == MEASURED_ARCH and side == SIDE and work.packing == 1:
        tiling = replace(tiling, registers=registers.limit(tiling, PROGRAMS_PER_CORE, device))
    return with_prefetch(work, tiling, device) if first else tiling


def join_maxima(width: int) -> Tiling:
    """`rows` is how many scales a program makes, and `chunk` how many tiles' maxima it loads at once."""
    return Tiling(width, width, chunk=64, rows=32)


SORTED_AT_ONCE = 128  # slots; a program compares each with each
COUNTS_AT_ONCE = 8192


def sort(slots: int, bins: int, device: Device) -> Tiling:
    """One program on each core, at most: every one of them reads the counts of all."""
    rows = power_of_two(max(1, SORTED_AT_ONCE // slots))
    warps = max(4, bins // (32 * device.warp))  # a thread has registers for 32 counts
    return Tiling(slots, slots, SORTED_AT_ONCE, rows=rows, warps=warps, persistent=True, per_core=1)


def sort_bins(experts: int) -> tuple[int, int]:
    """How many counts a program keeps, and of how many programs it loads those at once."""
    bins = max(power_of_two(experts + 1), SORTED_AT_ONCE)
    return bins, max(1, COUNTS_AT_ONCE // bins)
