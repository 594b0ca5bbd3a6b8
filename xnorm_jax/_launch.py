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
from xnorm_jax import _ahead, _jax_triton, _lowering
from xnorm_jax._arrays import by_formula, vary

# Launches a kernel, given its number of programs, its integers, its inputs and its outputs' types. Last
# come the places of an input and of an output that is written over it, or None.
Start = Callable[[Kernel, int, tuple[int, ...], tuple[Any, ...], tuple[Any, ...], Any], Sequence[Any]]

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
        over = _over_gradient(plan, types, inputs["d_y"]) if job.over_gradient and index == 0 else None
        written = start(kernel, programs, numbers, reads, tuple(types[name] for name in writes), over)
        arrays.update(zip(writes, written, strict=True))
    arrays |= {name: arrays[name].view(dtype) for name, dtype in job.outputs if dtype in AS_BYTES}
    return vary({name: arrays[name] for name in job.names}, like=inputs)


def _over_gradient(plan: _plan.Plan, types: dict[str, Any], gradient: jax.Array) -> tuple[int, int] | None:
    """The places of `d_y` and of a result that can be written over it, in a plan's first launch."""
    first, *later = (launch.kernel for launch in plan.launches)
    if any(slot.name == "d_y" for kernel in later for slot in kernel.reads):
        return None
    read = [slot.name for slot in first.reads].index("d_y")
    for written, slot in enumerate(first.writes):
        alike = slot._replace(name="d_y") == first.reads[read] and types[slot.name].shape == gradient.shape
        if alike and first.program.operand(slot.name).in_every_row:
            return read, written
    return None


def _triton_call(
    device: Device, kernel: Kernel, programs: int, numbers: tuple[int, ...], reads: Any, types: Any, over: Any
) -> Sequence[Any]:
    from xnorm._kernels import entry
    from xnorm_jax import _ptx

    options, fresh = dict(kernel.options), [*types]
    if device.arch in PTX_VERSIONS:
        options["ptx_version"] = PTX_VERSIONS[device.arch]
    if over:
        del fresh[over[1]]

    def call(arrays: Any) -> list[Any]:
        arrays = [jax.new_ref(a) if over and place == over[0] else a for place, a in enumerate(arrays)]
        with jax.enable_x64():  # or it would refuse the numbers that pass 32 bits
            results = _jax_triton.load().triton_call(
                tuple(arrays),
                numbers,
                kernel=entry,
                out_type=fresh,
                grid=programs,
                name=kernel.name,
                compute_capability=device.arch if device.vendor == "cuda" else None,
                backend_options=options,
                **_ptx.constants(kernel, over),
            )
        if over:
            results.insert(over[1], jax.freeze(arrays[over[0]]))
        return results

    def type_of(array: Any) -> Any:
        return jax.core.ShapedArray(array.shape, array.dtype)

    key = kernel, over, device.arch, _jax_triton.number_types(numbers)
    if device.vendor == "cuda":
        described = kernel, over, [tuple(map(type_of, reads)), numbers, *map(type_of, fresh)], device.arch
        _ahead.expect(key, functools.partial(_jax_triton.compile_in_a_process, *described, options))
    return _lowering.lowered_after(functools.partial(_ahead.wait_for, key), call, reads)


def _interpret(
    kernel: Kernel, programs: int, numbers: tuple[int, ...], reads: Any, types: Any, over: Any
) -> Sequence[Any]:
    from xnorm._interpret import interpret

    def on_host(*inputs: Any) -> tuple[np.ndarray, ...]:
        outputs = tuple(map(allocate, types))
        held = [*map(np.ascontiguousarray, inputs), *outputs]
        if over:
            outputs[over[1]][...], held[over[0]] = inputs[over[0]], outputs[over[1]]
        interpret(kernel, programs, [array.ctypes.data for array in held], numbers)
        return outputs

    return jax.pure_callback(on_host, types, *reads)


def allocate(array: jax.ShapeDtypeStruct) -> np.ndarray:
    return np.empty(array.shape, array.dtype)
