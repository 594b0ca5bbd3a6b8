"""The tuning rules: from an op, a width and a device to a tiling. None of them sees the number of rows.

The figures in the comments are shares of copy speed, in bf16 on an H200.
"""

from __future__ import annotations

import math
from dataclasses import replace
from typing import NamedTuple

from xnorm._plan.records import Device, Tiling, ceil_div, power_of_two
from xnorm._spec import ITEMSIZE, Spec

MAX_THREADS = 1024
# Loads in flight per core that suit the backward pass. With half as many it waits, and with twice as many
# it is slower too: 97% at this figure against 88% at twice it, for RMSNorm at width 128.
BYTES_IN_FLIGHT = 52 * 1024
# One program makes all the sweeps over a group up to this wide. Beyond it, the rows that are under way
# outgrow the L2 cache, and a few rows would leave most cores idle.
MAX_UNSPLIT = 2**17


class Work(NamedTuple):
    """What the rules know of a job."""

    spec: Spec
    width: int
    wide_inputs: dict[str, str]  # name to dtype
    names: frozenset[str]  # of all its inputs and outputs

    @property
    def group(self) -> int:
        return self.spec.group_size or self.width

    @property
    def input_bytes(self) -> int:
        """Per column."""
        return sum(ITEMSIZE[dtype] for dtype in self.wide_inputs.values()) * (2 if self.spec.packed else 1)


def _vector(group: int) -> int:
    return math.gcd(group, 8)


def _chunk(group: int, most_chunks: int) -> int:
    """The narrowest chunk that covers a group in `most_chunks` or fewer.

    Several chunks fit an awkward width with few idle lanes. But a chunk narrower than a warp's load
    scatters that load, which pays only where it saves a quarter of the lanes.
    """
    least = 256 if _vector(group) == 8 else 128
    chunk = min(max(power_of_two(ceil_div(group, most_chunks)), least), power_of_two(group))
    while 32 < chunk <= least and ceil_div(group, chunk) * chunk > 1.25 * group:
        chunk //= 2
    return chunk


def _tile(
    width: int, group: int, chunk: int, threads: int, elements: int, device: Device, *, whole: bool = False
) -> Tiling:
    """A tile in which each thread loads one vector per chunk, and holds at least `elements`.

    It has at least `threads` threads. Those that a chunk does not need take more groups, and then more
    rows: neighbouring groups are neighbours in memory (97% against 92% for groups of 96). With `whole`,
    it spans the row.
    """
    vector, count, chunks = _vector(group), width // group, ceil_div(group, chunk)
    groups = power_of_two(count) if whole else 1
    threads = min(max(threads, device.warp, groups * chunk // vector), MAX_THREADS)
    while groups * chunk < threads * vector and ceil_div(count, 2 * groups) * 2 * groups <= 1.15 * count:
        groups *= 2
    rows = max(1, threads * vector // (groups * chunk))
    while rows * groups * chunk * chunks < min(threads * elements, 8192):
        rows *= 2
    return Tiling(width, group, chunk, chunks, rows, groups, threads // device.warp)


def forward(work: Work, device: Device) -> Tiling | None:
    """The tiling that reads each element once, or None if the registers are too few for it."""
    spec, width, run = work.spec, work.width, work.spec.quant_group
    whole = spec.with_sum or (spec.dynamic_scale and run is None)
    if spec.norm is None and not whole and (run is None or 1024 % run == 0):
        return elementwise(work, device)

    # A thread does best with some 64 bytes of loads. Each step that makes the threads wait for one another
    # calls for fewer threads with more each: layer norm to int8 has 64% with 2 chunks, and 82% with 8.
    group = work.group if spec.norm is not None else run or width
    # Chunks and threads set the order of the sums, so the residual has no say in them. With full vectors it
    # may change the rows; with narrower ones, more rows would have the compiler deal the columns anew.
    most_chunks = 3 + spec.centred * (1 if "z" in work.names else 3) + 2 * spec.dynamic_scale
    plain = most_chunks == 3 and spec.quant_dtype is None
    elements = 24 if plain and work.input_bytes <= 2 and _vector(group) == 8 else 16
    if plain and group == power_of_two(group) and group <= 4096:
        most_chunks, elements = 1, 16
    if _vector(group) < 4:  # narrow loads: two rows or more share each load of the weight
        most_chunks, elements = 17 // _vector(group), 32
    chunk, scales = _chunk(group, most_chunks), "groups"
    if run is not None and run != group:
        if run == power_of_two(run) and group % run == 0:
            chunk, scales = max(chunk, run), "runs"
        else:
            chunk, scales, whole = power_of_two(group), "regroup", True

    tiling = _tile(width, group, chunk, 128, elements, device, whole=whole)
    if tiling.rows > 1 and _registers_to_hold(tiling, spec) > device.registers // 2:
        tiling = replace(tiling, rows=1)
    if _registers_to_hold(tiling, spec) > device.registers // 2:
        return None
    if scales == "regroup":  # through shared memory
        assert run is not None
        target = Tiling(width, run, power_of_two(run), rows=tiling.rows, groups=power_of_two(width // run))
        if 4 * max(tiling.size, target.size) > device.shared_memory:
            return None
        tiling = replace(tiling, regrouped=target)
    elif spec.dynamic_scale and device.arch == 90 and tiling.warps <= 8 and _holds_little(work, tiling):
        # These wait at several barriers, so they need many programs per core. Left alone, the assembler
        # spends registers on loading the weight early, most of all under XLA (84% against 95%). The limit
        # is fitted to Hopper: on sm_100 it would spill.
        tiling = replace(tiling, registers=min(255, 32 + tiling.size // (tiling.warps * device.warp)))
    return replace(tiling, scales=scales)


def _holds_little(work: Work, tiling: Tiling) -> bool:
    """Whether the forward kernel holds no more than one register per element."""
    halves = "float32" not in work.wide_inputs.values() and tiling.vector == 8
    return halves and not work.spec.gate_last and not work.names & {"x_bias", "smooth", "sum_out"}


def _registers_to_hold(tiling: Tiling, spec: Spec) -> int:
    return tiling.size * 3 // 2 if spec.gate_last and spec.norm is not None else tiling.size


def elementwise(work: Work, device: Device) -> Tiling:
    """For a GLU. One vector per thread in small programs is the fastest, at 102%."""
    run = work.spec.quant_group
    chunk = min(1024, power_of_two(work.width))
    while chunk > max(64, run or 1) and ceil_div(work.width, chunk) * chunk > 1.15 * work.width:
        chunk //= 2
    size = 1024 if work.spec.quant_dtype is None else 2048
    return Tiling(work.width, work.width, chunk, rows=size // chunk, warps=128 // device.warp, scales="runs")


def stream(work: Work, group: int, device: Device) -> Tiling:
    """For the sweeps over rows that `forward` cannot hold, tiled by groups of `group` columns."""
    if group > MAX_UNSPLIT:
        return Tiling(work.width, group, 2048, 4, warps=256 // device.warp)
    if group <= 2048:
        return _tile(work.width, group, power_of_two(group), 256, 0, device)
    # A few large chunks, in so many threads that few rows are under way at once, and stay in the L2: at
    # width 131072, 80% with chunks of 32768 and 72% with half that. More to keep per lane allows less.
    spec = work.spec
    plain = spec.norm == "rms" and spec.activation is None and spec.quant_dtype is None
    light = plain and work.wide_inputs["x"] != "float32" and _vector(group) == 8
    chunk = min(max(power_of_two(group) // 4, 2048), 32768 if light else 8192)
    return Tiling(
        work.width, group, chunk, ceil_div(group, chunk), warps=min(chunk // 8, MAX_THREADS) // device.warp
    )


def merge(tiling: Tiling) -> Tiling:
    return replace(tiling, warps=4, reverse=False)


def backward(work: Work, device: Device) -> Tiling:
    """The first of a few tilings that fits the registers; failing those, pieces of a group."""
    group, width = work.group, work.width

    def tile(chunk: int, threads: int = 0, elements: int = 0, **schedule: bool) -> Tiling:
        return replace(_tile(width, group, chunk, threads, elements, device), **schedule)  # type: ignore[arg-type]

    if _vector(group) == 1:
        choices = [tile(max(_chunk(group, 17), 32), 128, 16)]
    elif group == power_of_two(group) and group <= 4096:
        choices = [tile(group, 128, 16), tile(group, 128, 16, lean=True)]
    else:
        # No more warps than a row needs, down to one: they all wait for the slowest at each row (94%
        # against 83% for layer norm at width 768).
        few = _chunk(group, 4 * 8 // _vector(group))
        few = min(few, 512 * _vector(group))
        choices = [tile(few, elements=16), *([tile(few, lean=True), tile(2 * few)] if few <= 1024 else [])]
    # 512 threads hide the arithmetic better, and 256 lose fewer registers to addresses. More than 20 chunks
    # would take too long to compile.
    wide = [
        tile(n * _vector(group), lean=True) for n in (512, 256) if 4096 < group <= 20 * n * _vector(group)
    ]
    # A few registers spilt cost less than a worse tiling, and many still less than a second pass.
    for tiling, slack in [
        *((t, 1.0) for t in choices),
        *((t, 1.07) for t in wide),
        *((t, 1.2) for t in wide[1:]),
    ]:
        if _registers(work, tiling, device) <= slack * _register_limit(tiling, 1, device):
            return _persistent(work, tiling, device)
    chunk = min(2048, power_of_two(group))
    return _persistent(work, Tiling(width, group, chunk, warps=max(1, chunk // 8 // device.warp)), device)


def _registers(work: Work, tiling: Tiling, device: Device) -> float:
    """How many a thread of the backward kernel needs, as fitted to the compiler's reports."""
    spec, names = work.spec, work.names
    sums = len(names & {"d_x_bias", "d_weight", "d_bias"})
    vectors = len(names & {"x_bias", "weight"}) + ("bias" in names and spec.gate_last)
    if tiling.lean and device.vendor != "hip" and tiling.vector > 1:
        per_element = sums + vectors / 2 + work.input_bytes / 4 + 0.25
    else:
        per_element = (
            sums + vectors + 2 + ("d_residual_out" in names) / 2 + 2 * ("z" in names) + spec.gate_first
        )
    return 32 + per_element * tiling.size / (tiling.warps * device.warp)


def _register_limit(tiling: Tiling, programs: int, device: Device) -> int:
    # A core's registers lie in four banks, each of which holds whole warps.
    return min(255, device.registers // 4 // (ceil_div(programs * tiling.warps, 4) * device.warp) // 8 * 8)


def _persistent(work: Work, tiling: Tiling, device: Device) -> Tiling:
    """Choose how many programs share a core, and how far each loads ahead, for `BYTES_IN_FLIGHT`."""
    threads = tiling.warps * device.warp
    needed = _registers(work, tiling, device)
    counts = [n for n in (1, 2, 3, 4, 6, 8, 12) if n == 1 or needed <= _register_limit(tiling, n, device)]
    counts = [n for n in counts if n * threads <= device.threads]
    loaded = tiling.rows * tiling.groups * min(tiling.group, tiling.chunks * tiling.chunk) * work.input_bytes

    def fits(programs: int, stages: int) -> bool:
        return programs * ((stages - 1) * tiling.size * work.input_bytes + 4096) <= device.shared_memory

    def cost(programs: int, stages: int) -> float:
        starved = 0.15 * max(0.0, math.log2(256 / (programs * threads)))  # of warps to hide the arithmetic
        return abs(math.log(programs * (stages - 1) * loaded / BYTES_IN_FLIGHT)) + starved + (stages == 2)

    # Asynchronous copies move 4 bytes or more. Without them, fill the core and prefetch into the L2.
    copies = device.vendor != "hip" and tiling.vector > 1
    options = [(n, stages) for n in counts for stages in (3, 4, 2) if copies and fits(n, stages)]
    programs, stages = min(options, key=lambda option: cost(*option)) if options else (counts[-1], 1)
    nvidia = device.vendor == "cuda"
    return replace(
        tiling,
        per_core=programs,
        stages=stages,
        prefetch=32 if stages == 1 and nvidia else 0,
        registers=_register_limit(tiling, programs, device) if nvidia else 0,
    )


def measure_backward(tiling: Tiling) -> Tiling:
    """The first of a split group's two launches. It keeps no sums, so it has a program per tile."""
    return replace(tiling, write=False, per_core=0, registers=0, stages=1, prefetch=0, reverse=True)


def sum_partials(width: int, length: int, producer: Tiling, device: Device) -> Tiling:
    """For a vector of `length`: narrow chunks, so that every core has one, and all their rows at once."""
    programs = max(1, device.cores * producer.per_core // (producer.blocks * producer.pieces))
    shares = power_of_two(programs * (width // length))
    chunk = min(max(8, power_of_two(length) // (2 * power_of_two(device.cores)), 1024 // shares), 4096)
    chunk = min(chunk, power_of_two(length))
    rows = min(shares, 8192 // chunk)
    return Tiling(width, width, chunk, rows=rows, warps=(256 if rows * chunk > 2048 else 128) // device.warp)
