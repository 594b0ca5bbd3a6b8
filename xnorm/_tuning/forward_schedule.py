"""The schedule of the forward pass: rows per tile, loading ahead and a register limit. It changes no bits.

Rows load with no cache hint: `evict_first` gains 3% on a few hundred rows, but costs up to 7 points on many.
"""

from __future__ import annotations

from dataclasses import replace

from xnorm._tuning import registers, ropes
from xnorm._tuning.device import MEASURED_ARCH, Device
from xnorm._tuning.forward_order import SMALL_CHUNK
from xnorm._tuning.registers import HALF_BYTES
from xnorm._tuning.tiles import (
    LANES_PER_THREAD,
    MAX_THREADS,
    MOST_LANES,
    SMALL_PROGRAM,
    WARP_LOAD,
    fitting_chunk,
    lanes_for,
    threads_of,
    with_more_rows,
    with_prefetch,
)
from xnorm._tuning.tiling import FULL_VECTOR, Tiling, ceil_div, power_of_two
from xnorm._tuning.work import Work


def choose(work: Work, order: Tiling, device: Device) -> Tiling:
    if ropes.is_narrow(work, order):
        return ropes.forward(work, order, device)
    tiling = with_more_rows(order, device, _lanes_per_thread(work, order))
    if not registers.forward_holds(work, tiling, device):
        tiling = replace(tiling, rows=1)
    if tiling.regrouped:
        return replace(tiling, regrouped=replace(tiling.regrouped, rows=tiling.rows))
    if work.dynamic_scale:
        return replace(tiling, registers=_quantising_limit(work, tiling, device))
    tiling = replace(tiling, early=_loads_vectors_early(work, tiling))
    return with_prefetch(work, tiling, device) if _waits_for_memory(work) else tiling


def _waits_for_memory(work: Work) -> bool:
    """Whether registers leave a core too few programs to keep memory busy, so that they should prefetch.

    A modulation does: 94% against 88% at width 1152. So does a second norm: 100% against 95% at 3072. So does
    a long row with no gate: 100% against 97.5% at 8192. And so does a rope whose heads share no tables: 100%
    against 96% with heads of 80, on an H100. Elsewhere there are enough programs, and a prefetch costs up to
    four points.
    """
    long = work.group > registers.LONG_GROUP and not work.gated
    crowded = work.width <= WARP_LOAD if work.pairs else work.broadcasts_late or work.norms > 1 or long
    return crowded and work.group == work.width


SPARSE_LANES_PER_THREAD = 3 * FULL_VECTOR  # fitted


def _lanes_per_thread(work: Work, order: Tiling) -> int:
    """More rows keep enough loads in flight where a thread has few, and some of its lanes are idle.

    The residual has a say here, so this is only for full vectors. With narrower ones, more rows would have
    the compiler deal the columns to the threads anew, which changes the order.
    """
    if work.pairs:  # the tables are more loads already
        return FULL_VECTOR
    few_loads = work.input_bytes <= HALF_BYTES and not work.centred and not work.quantised
    uneven = order.chunks > 1 and order.group != power_of_two(order.group)
    sparse = few_loads and uneven and order.vector == FULL_VECTOR
    return SPARSE_LANES_PER_THREAD if sparse else LANES_PER_THREAD


# The most warps that may load early. The values are fitted.
EARLY_WARPS_FULL_REGISTER = 4  # where the vectors take a whole register for each lane
EARLY_WARPS = 8  # where they take half of one
EARLY_WARPS_LONG_ROW = 16  # the same, where a row loads so many bytes:
LONG_ROW_BYTES = 32 * 1024
EARLY_TILE = 16384  # lanes; a core holds just one larger program, which a single input does not keep busy
EARLY_BROADCAST_BYTES = 6  # for each lane, at most, where a vector broadcasts


def _loads_vectors_early(work: Work, tiling: Tiling) -> bool:
    """Whether to load the weight and bias beside the row, which takes a fifth off the time of a few rows.

    It costs registers, and so programs per core. Those that are left must still have enough to load: layer
    norm at width 1600, with its idle lanes, would go from 93% to 81%.
    """
    odd = tiling.vector == 1  # each load then takes a register
    held = sum(registers.REGISTER_BYTES if odd else size for size in work.late_itemsizes)  # bytes per lane
    if work.broadcasts_late and not work.gate_last:  # rows differ in these, so they are seldom in the L1
        return held <= EARLY_BROADCAST_BYTES and tiling.warps <= EARLY_WARPS
    if work.gate_last or held > registers.REGISTER_BYTES:
        return False
    if tiling.size > EARLY_TILE and (work.input_bytes <= HALF_BYTES or work.gated):
        return False  # 98% against 75% at width 18432
    if held > HALF_BYTES:
        return tiling.warps <= EARLY_WARPS_FULL_REGISTER and not tiling.spare_columns
    long_row = tiling.group * work.input_bytes >= LONG_ROW_BYTES
    return tiling.warps <= (EARLY_WARPS_LONG_ROW if long_row else EARLY_WARPS)


LIMITED_WARPS = 8  # at most; fitted


def _quantising_limit(work: Work, tiling: Tiling, device: Device) -> int:
    """Kernels with dynamic scales wait at several barriers, and so need many programs on each core.

    Left alone, the assembler spends registers on loading the weight early. A limit gains some 5%. It is only
    for kernels that hold one register for each lane, and for Hopper: on sm_100 they would spill.
    """
    halves = max(work.row_itemsizes) == HALF_BYTES and tiling.vector == FULL_VECTOR
    one_register = halves and not work.gate_last and not work.holds_extras
    if device.arch == MEASURED_ARCH and tiling.warps <= LIMITED_WARPS and one_register:
        return min(registers.MAX_REGISTERS, registers.OVERHEAD + tiling.size // threads_of(tiling, device))
    return 0


def revisiting(work: Work, order: Tiling, device: Device) -> Tiling:
    """For one launch that sweeps a wide row and then writes it.

    The second read and the weight double what the L2 must serve. So a long row's end stays in the registers
    that a core can spare: 89% against 80% for RMSNorm at width 131072. A shorter row does better with two
    programs on a core, and more steps leave nothing to spare.
    """
    spare = registers.for_row(device) * registers.REGISTER_BYTES
    long = threads_of(order, device) == MAX_THREADS and order.group * work.input_bytes >= spare
    plain = work.norms == 1 and not (work.holds_extras or work.broadcasts_late or work.pairs or work.routed)
    if work.centred or work.quantised:
        spare //= 2
    keeps = long and plain and order.vector == FULL_VECTOR
    kept = spare // (order.chunk * work.input_bytes) if keeps else 0
    return replace(order, revisits=True, kept=kept)


# One vector for each thread, in small programs, is the fastest for a GLU, at 102%.
ELEMENTWISE_TILE = SMALL_CHUNK
DOUBLE_TILE = 2 * SMALL_CHUNK  # to quantise, or for rows that slots share; fitted
LEAST_ELEMENTWISE_CHUNK = 64  # fitted
# Four-bit values of several rows change threads on their way out, so a tile takes chunks of one row instead:
# 102% against 92% for a plain cast to NVFP4, on an H100.
PACKED_CHUNKS = (4, 3, 2)


def elementwise(work: Work, device: Device) -> Tiling:
    """For a job that sums nothing, in either pass. All of its tiling is schedule."""
    group = work.free_group
    chunk = fitting_chunk(group, SMALL_CHUNK, max(LEAST_ELEMENTWISE_CHUNK, work.scale_group or 1))
    size = DOUBLE_TILE if work.quantised or (work.routed and not work.routed.per_slot) else ELEMENTWISE_TILE
    # Chunks of one head would otherwise fetch the same sectors, each in a program of its own.
    chunks = ceil_div(group, chunk) if work.pairs and group <= SMALL_CHUNK else 1
    rows, warps = size // chunk, SMALL_PROGRAM // device.warp
    if work.packing > 1 and chunk == SMALL_CHUNK and not work.routed:
        fitting = (n for n in PACKED_CHUNKS if lanes_for(group, n * chunk) <= MOST_LANES * group)
        rows, chunks = 1, next(fitting, 1)
    tiling = Tiling(work.width, group, chunk, chunks, rows=rows, warps=warps, scales="runs")
    return ropes.alone(work, tiling, device)
