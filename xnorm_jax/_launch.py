"""Carry out a plan on one device's arrays, as a chain of `triton_call`s or of interpreter callbacks."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from xnorm import _backend, _plan
from xnorm._dtypes import AS_BYTES
from xnorm._plan import Kernel
from xnorm._program import Arrays, Job
from xnorm._tuning import HOST, Device
from xnorm_jax import _jax_triton
from xnorm_jax._arrays import by_formula, vary

# Launches a kernel, given its number of programs, its integers, its inputs and its outputs' types.
Start = Callable[[Kernel, int, tuple[int, ...], tuple[Any, ...], tuple[Any, ...]], Sequence[Any]]

# Triton marks its PTX with the version of the ptxas that it ships, but XLA assembles it with its own, which
# refuses a newer mark. For these GPUs Triton 3.8 ships CUDA 13.3's. The kernels need only PTX 8.8, which is
# CUDA 12.9's, or 9.0 where the GPU came with CUDA 13.0.
PTX_VERSIONS: dict[int | str, int] = {100: 88, 103: 88, 110: 90, 120: 88, 121: 88}


def gpu() -> Device | None:
    """The GPU that JAX computes on, if it does."""
    if jax.default_backend() != "gpu":
        return None
    device = jax.local_devices()[0]
    arch = str(device.compute_capability)
    if arch.startswith("gfx"):
        return Device("hip", arch.split(":")[0], device.core_count, 64 * 1024)
    return Device("cuda", int(arch.replace(".", "")), device.core_count, device.shared_memory_per_block_optin)


def obstacle() -> _backend.Obstacle | None:
    found = _backend.jax_triton_obstacle()
    if found is None:
        try:
            _jax_triton.load()
        except (ImportError, AttributeError) as error:
            return _backend.Obstacle(f"jax-triton cannot be imported ({error})", "pip install -U jax-triton")
    return found


def launch(job: Job, backend: str, inputs: Arrays) -> Arrays:
    """Run a job on "triton", "interpret" or "native"; "auto" is "triton" wherever XLA puts it on a GPU."""
    if backend == "native":
        return stand_in(job, inputs)
    if backend == "interpret":
        return _carry_out(job, HOST, _interpret, inputs)
    device = gpu()
    assert device is not None, "the backend was chosen with a GPU in sight"
    kernels = functools.partial(_carry_out, job, device, functools.partial(_triton_call, device))
    if backend == "triton":
        return kernels(inputs)
    return lax.platform_dependent(
        inputs, cuda=kernels, rocm=kernels, default=functools.partial(stand_in, job)
    )


def stand_in(job: Job, inputs: Arrays) -> Arrays:
    """The formula in the kernels' place, with the types that they would give."""
    # Where our `shard_map` is inside another, its inputs keep their marks of varying, but what is computed
    # from them has none, and the formula's `vjp` refuses the mix. So compute each; XLA drops the product.
    return vary(by_formula(job, {name: array * 1 for name, array in inputs.items()}), like=inputs)


def _carry_out(job: Job, device: Device, start: Start, inputs: Arrays) -> Arrays:
    plan = _plan.plan(job, {name: _plan.Layout(a.shape, str(a.dtype)) for name, a in inputs.items()}, device)
    sizes = _plan.size(plan, [a.shape for a in inputs.values()], [None] * len(inputs))
    assert sizes is not None, "the plan was made for these arrays"
    stored = {name: AS_BYTES.get(dtype, dtype) for name, dtype in plan.dtypes.items()}
    types = {name: jax.ShapeDtypeStruct(shape, stored[name]) for name, shape, _ in sizes.allocations}
    arrays = dict(inputs)
    if not plan.launches:
        arrays.update({name: jnp.zeros(types[name].shape, stored[name]) for name in job.names})
    for index, programs, numbers in sizes.launches:
        kernel = plan.launches[index].kernel
        reads, writes = (
            tuple(arrays[slot.name] for slot in kernel.reads),
            [slot.name for slot in kernel.writes],
        )
        written = start(kernel, programs, numbers, reads, tuple(types[name] for name in writes))
        arrays.update(zip(writes, written, strict=True))
    arrays |= {name: arrays[name].view(dtype) for name, dtype in job.outputs if dtype in AS_BYTES}
    return vary({name: arrays[name] for name in job.names}, like=inputs)


def _triton_call(
    device: Device, kernel: Kernel, programs: int, numbers: tuple[int, ...], reads: Any, types: Any
) -> Sequence[Any]:
    from xnorm._compile import constants
    from xnorm._kernels import entry

    options = dict(kernel.options)
    if device.arch in PTX_VERSIONS:
        options["ptx_version"] = PTX_VERSIONS[device.arch]
    with jax.enable_x64():  # or it would refuse the numbers that pass 32 bits
        return _jax_triton.load().triton_call(
            reads,
            numbers,
            kernel=entry,
            out_type=types,
            grid=programs,
            name=kernel.name,
            compute_capability=device.arch if device.vendor == "cuda" else None,
            backend_options=options,
            **constants(kernel),
        )


def _interpret(
    kernel: Kernel, programs: int, numbers: tuple[int, ...], reads: Any, types: Any
) -> Sequence[Any]:
    from xnorm._interpret import interpret

    def on_host(*inputs: Any) -> tuple[np.ndarray, ...]:
        outputs = tuple(map(allocate, types))
        held = [*map(np.ascontiguousarray, inputs), *outputs]
        interpret(kernel, programs, [array.ctypes.data for array in held], numbers)
        return outputs

    return jax.pure_callback(on_host, types, *reads)


def allocate(array: jax.ShapeDtypeStruct) -> np.ndarray:
    return np.empty(array.shape, array.dtype)
