"""The Triton kernels. Plans refer to them by name, so Triton is imported at the first launch.

A program works on a tile of `[rows, groups, columns]`, held as a tuple of equal chunks of columns.
Every kernel takes its arrays (None for one that is absent), `sizes` (see `tile.place`), and two
constants: `op`, the call's `Spec`, and `tiling`, the plan's `Tiling`. In any launch, the arrays that are read
come before those that are written, which is the order in which XLA hands over the pointers.

They are compiled with no automatic fusing of multiplies and adds, and say `tl.fma` where they want it.
So the bits do not depend on which compiler assembles the PTX, or on which other steps are switched on.
"""

from xnorm._kernels.backward import backward, sum_partials
from xnorm._kernels.forward import forward
from xnorm._kernels.glu import glu_backward
from xnorm._kernels.stream import merge_moments, merge_ranges, stream

KERNELS = {
    kernel.__name__: kernel
    for kernel in (forward, stream, merge_moments, merge_ranges, backward, sum_partials, glu_backward)
}
