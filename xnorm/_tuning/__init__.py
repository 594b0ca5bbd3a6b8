"""The tuning rules: from a program, a width and a device to a tiling. Nothing is timed in a user's run.

A tiling has two halves, and no rule of either sees the number of rows.

The order sets a row's bits: how wide a chunk is, how many there are, how many threads share them, and whether
one program holds a whole group. A change to these rules changes users' results.

The schedule changes at most the bits of gradients that are summed over rows: the rows in a tile, the programs
on a core, how far ahead they load, their register limit, and how their shares of a gradient are added up.

    passes                                  each pass's order, and then its schedule
    forward_order, backward_order           the order
    forward_schedule, backward_schedule     the schedule
    ropes                                   the schedules of a rope on narrow rows
    across_rows                             the tilings of square tiles, and of `route`
    tiles, registers                        what several rules share
    work, device                            all that the rules know
    tiling                                  what they make

The figures in the comments are shares of copy speed, in bf16 on an H200. A value that is called "fitted" did
well in the benchmarks there, and has no deeper reason.
"""

from xnorm._tuning.across_rows import blocks, join_maxima, sort, sort_bins
from xnorm._tuning.backward_schedule import measure_backward, sum_across, sum_broadcast, sum_shares
from xnorm._tuning.device import HOST, Device
from xnorm._tuning.forward_order import merge, stream
from xnorm._tuning.forward_schedule import elementwise, revisiting
from xnorm._tuning.passes import backward, forward
from xnorm._tuning.tiles import MAX_THREADS
from xnorm._tuning.tiling import Tiling
from xnorm._tuning.work import Work

__all__ = [
    "HOST",
    "MAX_THREADS",
    "Device",
    "Tiling",
    "Work",
    "backward",
    "blocks",
    "elementwise",
    "forward",
    "join_maxima",
    "measure_backward",
    "merge",
    "revisiting",
    "sort",
    "sort_bins",
    "stream",
    "sum_across",
    "sum_broadcast",
    "sum_shares",
]
