"""The Triton kernels, which walk a program's steps at compile time. Triton is imported at the first launch.

entry       the one function that is compiled, and that hands its arrays to a body
forward     the body for rows that fit in registers
stream      the same for wider rows, in sweeps
blocks      the same in square tiles, for results that are transposed or have a scale for each tile
sort        the bodies of `route`
backward    the body for every backward pass
sums        the body that adds up the programs' shares of a gradient
walk        what the bodies share: reading the operands, and running the steps
view        the tables that the bodies consult, in plain Python
tile        addressing
alternate   addressing, for two arrays that alternate by column
routed      addressing, through a routing
matrix      addressing, for transposed and swizzled outputs
arithmetic  elementary operations

A program works on a tile of `[rows, groups, columns]`, held as a tuple of equal chunks of columns. Every body
takes its `arrays`, its `sizes` (see `tile.place`), and two constants: `op`, a `View`, and `tiling`, a
`Tiling`.

They are compiled with no automatic fusing of multiplies and adds, and say `tl.fma` where they want it.
So the bits do not depend on which compiler assembles the PTX, or on which other steps there are.
"""

from xnorm._kernels.entry import OUTPUTS, entry, view_of

__all__ = ["OUTPUTS", "entry", "view_of"]
