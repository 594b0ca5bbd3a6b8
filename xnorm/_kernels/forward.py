"""The forward pass for rows that fit in registers: each element is read once.

The steps are cut into stretches at each one that measures, such as a norm. Every chunk goes through a
stretch, the step at its end measures them all, and the next stretch starts with that step.
"""

import triton
import triton.language as tl

from xnorm._kernels import tile, walk

# Every program reads the vectors. Asking the caches to keep them saves layer norm 1 to 2%.
KEEP = tl.constexpr("evict_last")


@triton.jit
def forward(arrays, sizes, op: tl.constexpr, tiling: tl.constexpr) -> None:
    at = walk.place(arrays, sizes, op, tiling)
    chunks = (walk.nothing(),) * tiling.chunks
    values = ((walk.nothing(),) * len(op.values),) * tiling.chunks
    values = read(values, op.with_row, arrays, at, op, tiling)
    if tiling.early:
        values = read(values, op.early, arrays, at, op, tiling)
    walk.prefetch(arrays, at, op, tiling)
    for i in tl.static_range(len(op.stretches)):
        chunks, values = advance(chunks, values, arrays, at, op.stretches[i], op, tiling)
    walk.hand_back(arrays, at, op, tiling)


@triton.jit
def read(values, which, arrays, at: tile.Place, op: tl.constexpr, tiling: tl.constexpr):
    new = ()
    for i in tl.static_range(tiling.chunks):
        new += (walk.read(values[i], which, arrays, tile.chunk(at, i, tiling), op, tiling, None, KEEP),)
    return new


@triton.jit
def advance(
    chunks, values, arrays, at: tile.Place, stretch: tl.constexpr, op: tl.constexpr, tiling: tl.constexpr
):
    """The chunks at the end of a stretch, and their values with what was measured there."""
    new = ()
    for i in tl.static_range(tiling.chunks):
        lanes = tile.chunk(at, i, tiling)
        mine = walk.read(values[i], stretch.reads, arrays, lanes, op, tiling, None, KEEP)
        h = walk.run(chunks[i], mine, arrays, lanes, stretch.start, stretch.stop, True, op, tiling)
        new += (tile.blank(h, lanes, tiling) if stretch.blanks else h,)

    if stretch.step is not None:
        outputs = op.statistics(arrays, stretch.stop)
        if stretch.step.result is not None:
            stretch.step.write(
                new,
                op.operands(values[0], stretch.stop),
                op.result(arrays, stretch.stop),
                *outputs,
                at,
                tiling,
            )
        else:
            measured = stretch.step.measure(new, op.row_dtype(stretch.stop), *outputs, at, tiling)
            values = [op.put(mine, stretch.statistics, measured) for mine in values]
    return new, values
