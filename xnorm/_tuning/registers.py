"""How many registers a tile needs, and how many it may have."""

from __future__ import annotations

from xnorm._tuning.device import Device
from xnorm._tuning.tiles import threads_of
from xnorm._tuning.tiling import FULL_VECTOR, Tiling, ceil_div, vector_of
from xnorm._tuning.work import Work

# The hardware.
REGISTER_BYTES = 4
HALF_BYTES = 2  # of a 16-bit float
MAX_REGISTERS = 255  # of one thread
BANKS = 4  # a core's registers lie in these, each of which holds whole warps
GRANULE = 8  # a thread gets its registers in multiples of this

# These are fitted to the compiler's reports.
OVERHEAD = 32  # registers that a thread needs whatever its tile
LEAN_OVERHEAD = 0.25  # more for each lane of a lean tile
PACKED = 0.5  # registers for a value that stays in 16 bits

ROW_SHARE = 0.5  # of a core's registers; fitted
LONG_GROUP = 4096  # columns, above which the backward pass is short of registers; fitted


def limit(tiling: Tiling, programs: int, device: Device) -> int:
    """The most that a thread may have, if so many programs share a core."""
    threads_per_bank = ceil_div(programs * tiling.warps, BANKS) * device.warp
    return min(MAX_REGISTERS, device.registers // BANKS // threads_per_bank // GRANULE * GRANULE)


def for_row(device: Device) -> int:
    """How many of a core's registers the forward pass may fill with the row."""
    return int(ROW_SHARE * device.registers)


def forward_holds(work: Work, tiling: Tiling, device: Device) -> bool:
    """Whether a core can keep the tile in fp32, beside a gate that waits for the norm."""
    per_lane = 1 + (PACKED if work.gate_last and work.norms else 0)
    return int(per_lane * tiling.size) <= for_row(device)


def gate_is_brief(work: Work) -> bool:
    """A gate that comes last is used up in the backward's first sweep. Long rows load it as it is needed."""
    return work.gate_last and vector_of(work.group) == FULL_VECTOR and work.group > LONG_GROUP


def backward_needs(work: Work, tiling: Tiling, device: Device) -> float:
    """For one thread. A lean tile keeps its inputs as they were loaded; any other keeps the steps' terms."""
    if tiling.lean and device.vendor != "hip" and work.dtype != "float32":
        held = PACKED * work.held_vectors + work.input_bytes / REGISTER_BYTES + LEAN_OVERHEAD
    else:
        terms = work.step_registers - (work.last_gate_registers if gate_is_brief(work) else 0)
        vectors = (work.held_vectors - PACKED * work.tables) / tiling.row_run  # a run of rows shares them
        held = vectors + terms + PACKED * work.later_gradients
    return OVERHEAD + (work.summed_vectors + held) * tiling.size / threads_of(tiling, device)
