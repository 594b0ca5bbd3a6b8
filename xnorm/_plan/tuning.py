"""The tuning rules."""

from __future__ import annotations

from dataclasses import replace
from typing import NamedTuple

from xnorm._plan.records import Device, Tiling, ceil_div, power_of_two
from xnorm._spec import Spec

VECTOR = 8  # elements in a 128-bit load of bf16
RESIDENT = 16384


class Work(NamedTuple):
    spec: Spec
    width: int
    wide_inputs: dict[str, str]  # name to dtype
    names: frozenset[str]  # of all inputs and outputs


def _cut(group, most):
    chunk = min(power_of_two(group), most)
    while chunk > 128 and ceil_div(group, chunk) * chunk > 1.15 * group and ceil_div(group, chunk) < 5:
        chunk //= 2
    return chunk, ceil_div(group, chunk)


def forward(work: Work, device: Device) -> Tiling | None:
    spec, width = work.spec, work.width
    whole = spec.with_sum or (spec.dynamic_scale and spec.quant_group is None)
    run = spec.quant_group
    if spec.norm is None and not whole and (run is None or (run == power_of_two(run) and run <= 1024)):
        return replace(elementwise(work, device), scales="runs")
    group = (spec.group_size or width) if spec.norm is not None else run or width
    chunk, chunks = _cut(group, 2048)
    scales = "groups"
    if run is not None and run != group:
        if run == power_of_two(run) and group % run == 0:
            scales, chunk = "runs", max(chunk, run)
            chunks = ceil_div(group, chunk)
        else:
            scales, whole, chunk, chunks = "regroup", True, power_of_two(group), 1
    groups = power_of_two(width // group) if whole else 1
    size = groups * chunk * chunks
    if (
        size > 2 * RESIDENT
        or (width if whole else group) > RESIDENT
        or (scales == "regroup" and size * 4 > device.shared_memory)
    ):
        return None
    warps = min(max(4, groups * chunk // 256, power_of_two(size) // 1024), 1024 // device.warp)
    rows = max(1, warps * 256 // (groups * chunk), 2048 // power_of_two(size))
    target = None
    if scales == "regroup":
        target = Tiling(width, run, power_of_two(run), rows=rows, groups=power_of_two(width // run))
    return Tiling(width, group, chunk, chunks, rows, groups, warps, scales=scales, regrouped=target)


def elementwise(work: Work, device: Device) -> Tiling:
    chunk = max(
        min(1024, max(work.width & -work.width, 128), power_of_two(work.width)), work.spec.quant_group or 1
    )
    return Tiling(work.width, work.width, chunk, rows=max(1, 1024 // chunk))


def stream(work: Work, group: int, device: Device) -> Tiling:
    chunk = min(power_of_two(group), 8192)
    chunks = ceil_div(group, chunk) if group <= 2**17 else 2
    groups = min(8192 // chunk, power_of_two(work.width // group))
    return Tiling(work.width, group, chunk, chunks, groups=groups, warps=1024 // device.warp)


def merge(tiling: Tiling) -> Tiling:
    return replace(tiling, warps=4, reverse=False)


def backward(work: Work, device: Device) -> Tiling:
    group = work.spec.group_size or work.width
    chunk, chunks = _cut(group, 2048) if group <= RESIDENT else (2048, 2)
    warps = min(max(4, chunk // 256, power_of_two(chunk * chunks) // 1024), 1024 // device.warp)
    return Tiling(work.width, group, chunk, chunks, max(1, 1024 // chunk), warps=warps, per_core=2)


def measure_backward(tiling: Tiling) -> Tiling:
    return replace(tiling, write=False, per_core=0, registers=0, stages=1, prefetch=0, reverse=True)


def sum_partials(width: int, length: int, producer: Tiling, device: Device) -> Tiling:
    shares = max(1, device.cores * producer.per_core // (producer.blocks * producer.pieces)) * (
        width // length
    )
    chunk = min(max(8, power_of_two(length) // 256), 1024)
    rows = min(power_of_two(shares), 8192 // chunk)
    return Tiling(width, width, chunk, rows=rows, warps=8 if rows * chunk > 2048 else 4)
