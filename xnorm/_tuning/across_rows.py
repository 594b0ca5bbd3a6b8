"""The tilings of the kernels that work across rows. They take maxima and count, so they have no order."""

from __future__ import annotations

from xnorm._tuning.device import Device
from xnorm._tuning.tiling import Tiling, power_of_two
from xnorm._tuning.work import Work

SIDE = 128  # of a square tile: transposed, each of its rows fills a line of the cache
# Fewer threads repeat less of the work on each scale, but four-bit values need the registers of more.
THREADS = {1: 128, 2: 256}  # by the values in a byte
THREADS_ACROSS = 8  # a tile's row, each with the 16 values of one store


def blocks(work: Work, packing: int, device: Device) -> Tiling:
    chunk = max(min(SIDE, power_of_two(work.width)), work.scale_group or 1)
    warps, run = THREADS[packing] // device.warp, SIDE * THREADS_ACROSS // THREADS[packing]
    return Tiling(work.width, work.width, chunk, rows=SIDE, warps=warps, row_run=run, scales="runs")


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
