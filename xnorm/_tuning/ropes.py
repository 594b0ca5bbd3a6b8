"""Schedules for a rope on narrow rows, which are the heads of tokens.

With one vector for each thread, finding, loading and widening the tables takes more instructions than all the
rest. So a thread takes several neighbouring heads, and does that once for them all.
"""

from __future__ import annotations

from dataclasses import replace

from xnorm._tuning import registers
from xnorm._tuning.device import MEASURED_ARCH, Device
from xnorm._tuning.tiles import WARP_LOAD, threads_of
from xnorm._tuning.tiling import FULL_VECTOR, Tiling
from xnorm._tuning.work import Work

FORWARD_HEADS = 2  # 97% against 79% for RMSNorm and rope, with heads of 128
# The assembler would save registers by loading the tables after the norm. Given so many, it loads them beside
# the row: 98% against 93%.
FORWARD_REGISTERS = 64

BACKWARD_HEADS = 4  # in programs of one warp: 90% against 82% for the same op's backward pass
BACKWARD_PROGRAMS = 12  # that a core must still hold; fitted


def is_narrow(work: Work, tiling: Tiling) -> bool:
    """Whether one warp can load a head in full vectors of 16-bit values."""
    if work.pairs is None or work.quantised or set(work.row_itemsizes) != {registers.HALF_BYTES}:
        return False
    one_load = tiling.chunks == 1 and tiling.chunk <= WARP_LOAD and tiling.group == tiling.width
    return one_load and replace(tiling, pairs=work.pairs).table_run(FULL_VECTOR, 1) == FULL_VECTOR


def alone(work: Work, tiling: Tiling, device: Device) -> Tiling:
    """With no norm, in either pass. One chunk is better than two: 90% against 79% with heads of 80."""
    joined = replace(tiling, chunk=2 * tiling.chunk, chunks=1) if tiling.chunks == 2 else tiling
    if work.rows_alike >= FORWARD_HEADS and is_narrow(work, joined):
        return _with_heads(FORWARD_HEADS, work, joined, device)
    return tiling


def forward(work: Work, order: Tiling, device: Device) -> Tiling:
    limited = device.arch == MEASURED_ARCH and len(work.row_itemsizes) == 1
    tiling = _with_heads(FORWARD_HEADS, work, order, device)
    return replace(tiling, early=True, registers=FORWARD_REGISTERS if limited else 0)


def backward(work: Work, order: Tiling, device: Device) -> Tiling:
    """The number of heads has no say in the warps, on which the order of a misaligned row depends."""
    heads = max(1, order.size // (threads_of(order, device) * FULL_VECTOR))
    roomy = replace(
        _with_heads(BACKWARD_HEADS, work, replace(order, warps=1), device), row_run=BACKWARD_HEADS
    )
    limit = registers.limit(roomy, BACKWARD_PROGRAMS, device)
    if not work.summed_vectors or registers.backward_needs(work, roomy, device) > limit:
        return _with_heads(heads, work, order, device)
    return roomy if work.rows_alike >= BACKWARD_HEADS else _with_heads(heads, work, roomy, device)


def loads_enough(tiling: Tiling) -> bool:
    """A backward pass with all its heads in each thread needs no prefetch: 92% without, against 90.5%."""
    return tiling.row_run >= BACKWARD_HEADS


def _with_heads(heads: int, work: Work, tiling: Tiling, device: Device) -> Tiling:
    """So many for each thread. They share the tables as far as they belong to one token."""
    rows = heads * threads_of(tiling, device) * FULL_VECTOR // tiling.chunk
    return replace(tiling, rows=rows, row_run=min(heads, work.rows_alike))
