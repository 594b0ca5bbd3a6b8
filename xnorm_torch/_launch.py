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
from xnorm_torch._arrays import DTYPES, operand

CACHE_SIZE = 512

Step = Callable[[dict[str, Any]], None]


class Recent(dict):
    """A cache that forgets its oldest entry when full, so that ever new row counts do not grow it."""

    def remember(self, key: Any, value: Any) -> Any:
        if len(self) >= CACHE_SIZE:
            self.pop(list(self)[0], None)  # noqa: RUF015  (`list` is atomic, where `iter` could race)
        self[key] = value
        return value


def signature(arrays: Arrays) -> list[Any]:
    """All that a plan, or autograd's part in it, depends on in these plain tensors and floats."""
    return [
        name
        if type(a) is float
        else (name, a.shape, a.stride(), a.dtype, a.device, a.data_ptr() & 15, a.is_neg(), a.requires_grad)
        for name, a in arrays.items()
    ]


@functools.cache
def describe(device: torch.device) -> Device:
    facts = torch.cuda.get_device_properties(device)
    if torch.version.hip:
        return Device("hip", facts.gcnArchName.split(":")[0], facts.multi_processor_count, 64 * 1024)
    arch = 10 * facts.major + facts.minor
    return Device("cuda", arch, facts.multi_processor_count, facts.shared_memory_per_block_optin)


def allocator(array: Operand, device: torch.device) -> Callable[[], torch.Tensor]:
    strides = _plan.dense_strides(array.shape) if array.strides is None else array.strides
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
        self.job, self.backend, self._outputs = job, backend, job.names
        self._index = device.index if backend == "triton" else None
        self._fresh = [(name, allocator(plan.arrays[name], device)) for name in plan.fresh]
        self._staged = [(name, allocator(plan.arrays[name], device)) for name in (*plan.staged, *negated)]
        prepare = _interpreted if backend == "interpret" else functools.partial(_compiled, device)
        self._steps = [prepare(launch, plan.arrays) for launch in plan.launches]

    def __call__(self, given: Arrays) -> Arrays:
        if self._index is not None and self._index != _private.current_device():
            with torch.cuda.device(self._index):
                return self(given)
        arrays = given.copy()
        for name, allocate in self._fresh:
            arrays[name] = allocate()
        for name, allocate in self._staged:
            arrays[name] = allocate() if name in self._outputs else allocate().copy_(given[name])

        addresses = {name: a if type(a) is float else a.data_ptr() for name, a in arrays.items()}
        for step in self._steps:
            step(addresses)
        if not self._steps:
            for name in self._outputs:
                arrays[name][...] = given["scale"] if name == "static_scale" else 0

        for name, _ in self._staged:
            if name in self._outputs:
                arrays[name] = given[name].copy_(arrays[name])
        return {name: arrays[name] for name in self._outputs}


_runners = Recent()


def runner_for(job: Job, backend: str, arrays: Arrays) -> Runner:
    key = (job, backend, *signature(arrays))
    return _runners.get(key) or _runners.remember(key, Runner(job, backend, arrays))


def launch(job: Job, backend: str, inputs: Arrays) -> Arrays:
    """Run a job on the "triton" or "interpret" backend."""
    return runner_for(job, backend, inputs)(inputs)


def _interpreted(launch: Launch, arrays: dict[str, Operand]) -> Step:
    from xnorm._interpret import interpret

    return functools.partial(interpret, launch, arrays)


def _compiled(device: torch.device, launch: Launch, arrays: dict[str, Operand]) -> Step:
    from xnorm._compile import compile_launch, parameters

    kernel = compile_launch(launch, arrays, describe(device), device.index)
    with torch.cuda.device(device):
        start = kernel.run  # loads the kernel onto the device
    # The grid, the stream, the kernel, no launch hooks, and then the kernel's own parameters.
    template = [launch.programs, 1, 1, None, kernel.function, kernel.packed_metadata, None, None, None]
    refs, slots = {**launch.reads, **launch.writes}, []
    for name in parameters(launch):
        if name in refs:
            slots.append((len(template), *refs[name]))
        template.append(launch.sizes if name == "sizes" else None)
    index = device.index

    def step(addresses: dict[str, Any]) -> None:
        arguments = template.copy()
        arguments[3] = _private.raw_stream(index)
        for slot, name, strides in slots:
            arguments[slot] = (addresses[name], *strides) if strides else addresses[name]
        start(*arguments)

    return step
