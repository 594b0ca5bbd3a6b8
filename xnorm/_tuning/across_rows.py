"""The tilings of the kernels that work across rows. They take maxima and count, so they have no order."""

from __future__ import annotations

from xnorm._tuning.device import Device
from xnorm._tuning.tiling import Tiling, power_of_two
from xnorm._tuning.work import Work

SIDE = 128  # of a square tile: transposed, each of its rows fills a line of the cache
THREADS = 128
ROW_RUN = 8  # all that a thread has of a full tile


def blocks(work: Work, block: tuple[int | None, int | None] | None, device: Device) -> Tiling:
    """For a last step that takes this block together, or that only needs its groups to be whole."""
    chunk = max(min(SIDE, power_of_two(work.width)), work.scale_group or 1)
    warps = THREADS // device.warp
    return Tiling(work.width, work.width, chunk, rows=SIDE, warps=warps, row_run=ROW_RUN, scales="runs")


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
