"""Carry out a plan on tensors: allocate, then launch."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any

import torch

from xnorm import _plan
from xnorm._plan import HOST, Device, Launch, Operand
from xnorm._spec import Arrays, Job, lead
from xnorm_torch import _private
from xnorm_torch._arrays import DTYPES, PLAIN_TENSORS, operand

CACHE_SIZE = 512

Step = Callable[[tuple[Any, ...]], None]  # a launch, given the address of each array


class Recent(dict):
    """A cache that forgets its oldest entry when full, so that ever new row counts do not grow it."""

    def remember(self, key: Any, value: Any) -> Any:
        if len(self) >= CACHE_SIZE:
            self.pop(list(self)[0], None)  # noqa: RUF015  (`list` is atomic, where `iter` could race)
        self[key] = value
        return value


def signature(arrays: Arrays, subclasses: bool = False) -> list[Any]:
    """All that a plan, or autograd's part in it, depends on. A tensor subclass is a TypeError by default."""
    parts: list[Any] = []
    for name, a in arrays.items():
        if type(a) in PLAIN_TENSORS or (subclasses and isinstance(a, torch.Tensor)):
            strides, device = a.is_contiguous() or a.stride(), a.get_device() if a.is_cuda else a.device
            alignment = (a.data_ptr() or 1) & 15  # a tensor with no memory must not pass for an aligned one
            parts += name, a.shape, strides, a.dtype, device, alignment, a.is_neg(), a.requires_grad
        elif type(a) is float:
            parts.append(name)
        else:
            raise TypeError(f"{name} is no plain tensor")
    return parts


@functools.cache
def describe(device: torch.device) -> Device:
    facts: Any = torch.cuda.get_device_properties(device)
    if torch.version.hip:
        return Device("hip", facts.gcnArchName.split(":")[0], facts.multi_processor_count, 64 * 1024)
    arch = 10 * facts.major + facts.minor
    return Device("cuda", arch, facts.multi_processor_count, facts.shared_memory_per_block_optin)


def allocator(array: Operand, device: torch.device) -> Callable[[], torch.Tensor]:
    """Makes such an array. A GPU must be the current one at that time."""
    strides = _plan.dense_strides(array.shape) if array.strides is None else array.strides
    if device.type == "cuda":
        return functools.partial(_private.empty_on_current_gpu, array.shape, strides, DTYPES[array.dtype])
    return functools.partial(
        torch.empty_strided, array.shape, strides, dtype=DTYPES[array.dtype], device=device
    )


class Runner:
    """A job that is planned and compiled for arrays of one signature. Outputs among them are written to."""

    def __init__(self, job: Job, backend: str, arrays: Arrays) -> None:
        device = lead(arrays).device
        negated = [name for name, a in arrays.items() if not isinstance(a, float) and a.is_neg()]
        given = {name: operand(a) for name, a in arrays.items()}
        given.update({name: Operand(given[name].shape, given[name].dtype) for name in negated})

        self.plan = plan = _plan.plan(job, given, HOST if backend == "interpret" else describe(device))
        self._outputs = job.names
        self._index = device.index if backend == "triton" else None
        self._fresh = [(name, allocator(plan.arrays[name], device)) for name in plan.fresh]
        self._staged = [(name, allocator(plan.arrays[name], device)) for name in {*plan.staged, *negated}]
        self._address = (
            _address if any(isinstance(a, float) for a in arrays.values()) else torch.Tensor.data_ptr
        )
        order = [*arrays, *plan.fresh]
        prepare = _interpreted if backend == "interpret" else functools.partial(_compiled, device)
        self._steps = [prepare(launch, plan.arrays, order) for launch in plan.launches]
        for launch in plan.skipped:
            prepare(launch, plan.arrays, order)

    def run(self, given: Arrays) -> Arrays:
        """Returns every array of the plan, the outputs among them."""
        if self._index is not None and self._index != _private.current_gpu():
            with torch.cuda.device(self._index):
                return self.run(given)
        arrays = given.copy()
        for name, allocate in self._fresh:
            arrays[name] = allocate()
        if self._staged or not self._steps:
            return self._run_staged(arrays)
        addresses = (*map(self._address, arrays.values()),)
        for step in self._steps:
            step(addresses)
        return arrays

    def _run_staged(self, arrays: Arrays) -> Arrays:
        """Through dense copies of what the kernels cannot address. With no rows, there are no steps."""
        dense = arrays.copy()
        for name, allocate in self._staged:
            dense[name] = allocate() if name in self._outputs else allocate().copy_(arrays[name])
        addresses = (*map(self._address, dense.values()),)
        for step in self._steps:
            step(addresses)
        for name in self._outputs:
            if not self._steps:
                arrays[name][...] = arrays["scale"] if name == "static_scale" else 0
            elif dense[name] is not arrays[name]:
                arrays[name].copy_(dense[name])
        return arrays


_runners = Recent()


def runner_for(job: Job, backend: str, arrays: Arrays) -> Runner:
    key = (job, backend, *signature(arrays, subclasses=True))
    return _runners.get(key) or _runners.remember(key, Runner(job, backend, arrays))


def _address(value: Any) -> Any:
    return value if isinstance(value, float) else value.data_ptr()


def _interpreted(launch: Launch, arrays: dict[str, Operand], order: list[str]) -> Step:
    from xnorm._interpret import interpret

    return lambda addresses: interpret(launch, arrays, dict(zip(order, addresses, strict=True)))


def _compiled(device: torch.device, launch: Launch, arrays: dict[str, Operand], order: list[str]) -> Step:
    from xnorm_torch._driver import prepare

    return prepare(describe(device), device.index, launch, arrays, order)
