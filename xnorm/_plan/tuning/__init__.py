"""The tuning rules: from an op, a width and a device to a tiling. None of them sees the number of rows.

The figures in the comments are shares of copy speed, in bf16 on an H200.
"""

from xnorm._plan.tuning.backward_pass import backward, measure_backward, sum_partials
from xnorm._plan.tuning.forward_pass import elementwise, forward, merge, stream
from xnorm._plan.tuning.tiles import MAX_THREADS, Work

__all__ = [
    "MAX_THREADS",
    "Work",
    "backward",
    "elementwise",
    "forward",
    "measure_backward",
    "merge",
    "stream",
    "sum_partials",
]
