"""Start a compiled kernel on the current stream, given its arrays' addresses."""

from __future__ import annotations

import functools
import operator
from collections.abc import Iterator
from typing import TYPE_CHECKING, Any

import torch
from triton.runtime import driver

from xnorm._compile import compile_launch, parameters
from xnorm._plan import NUMBER, Device, Launch, Operand
from xnorm_torch import _private

if TYPE_CHECKING:
    from xnorm_torch._launch import Step

# Triton ends each kernel's parameters with pointers to scratch memory, two so far. The driver ignores extras.
NO_SCRATCH = (0,) * 4


def prepare(gpu: Device, index: int, launch: Launch, arrays: dict[str, Operand], order: list[str]) -> Step:
    """Compile a launch for GPU number `index`. The step takes the addresses of the arrays in `order`."""
    kernel = compile_launch(launch, arrays, gpu, index)
    scratch = gpu.vendor == "cuda" and (
        kernel.metadata.global_scratch_size or kernel.metadata.profile_scratch_size
    )
    with torch.cuda.device(index):
        if gpu.vendor == "cuda" and _private.launch_kernel is not None and not scratch:
            return _by_pytorch(kernel, index, launch, arrays, order)
        return _by_triton(kernel, index, launch, order)


def _by_triton(kernel: Any, index: int, launch: Launch, order: list[str]) -> Step:
    start, names = kernel.run, parameters(launch)
    slots = [(names.index(p), order.index(name), strides) for p, (name, strides) in launch.refs.items()]
    blank = [launch.sizes if p == "sizes" else None for p in names]
    no_hooks = (None, None, None)

    def step(addresses: tuple[Any, ...]) -> None:
        arguments: list[Any] = blank.copy()
        for slot, array, strides in slots:
            arguments[slot] = (addresses[array], *strides) if strides else addresses[array]
        where = launch.programs, 1, 1, _private.raw_stream(index)
        start(*where, kernel.function, kernel.packed_metadata, *no_hooks, *arguments)

    return step


def _by_pytorch(
    kernel: Any, index: int, launch: Launch, arrays: dict[str, Operand], order: list[str]
) -> Step:
    """Inductor's launcher takes less time per call than Triton's, which in 3.6 also runs a C compiler."""
    arguments: list[Any] = []  # arrays' names and integers
    for parameter in parameters(launch):
        if parameter in launch.refs:
            arguments += _flat(launch.refs[parameter])
    arguments += *launch.sizes, *NO_SCRATCH

    integers = tuple({a for a in arguments if isinstance(a, int)})
    pick = operator.itemgetter(*map([*order, *integers].index, arguments))
    types = "".join("l" if a in integers else "f" if arrays[a].dtype == NUMBER else "K" for a in arguments)
    fixed = _loaded(kernel, index), launch.programs, 1, 1, launch.tiling.warps, kernel.metadata.shared, types
    start, stream = functools.partial(_private.launch_kernel, *fixed), _private.raw_stream
    return lambda addresses: start(pick(addresses + integers), stream(index))


@functools.cache
def _loaded(kernel: Any, index: int) -> int:
    _module, function, *_ = driver.active.utils.load_binary(
        kernel.name, kernel.kernel, kernel.metadata.shared, index
    )
    return function


def _flat(nested: tuple[Any, ...]) -> Iterator[Any]:
    for item in nested:
        yield from _flat(item) if isinstance(item, tuple) else (item,)
