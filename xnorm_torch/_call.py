"""From a public function's arguments to its outputs: check, choose the backend, and take the shortest road."""

from __future__ import annotations

from collections.abc import Callable

import torch

from xnorm import _backend
from xnorm._checks import Options, check, gather
from xnorm._quant import Quant
from xnorm._spec import Arrays, Job, Spec, forward_job, lead
from xnorm_torch import _autograd, _buffers, _private
from xnorm_torch._arrays import TORCH, all_plain, by_formula, needs_grad
from xnorm_torch._launch import Recent, Runner, runner_for, signature

Ready = Callable[[Arrays, Arrays], Arrays]

_ready = Recent()


def call(options: Options, arrays: Arrays, quant: Quant | None, buffers: Arrays) -> tuple[Spec, Arrays]:
    """Run the forward pass. `buffers` are the outputs that the caller owns. None marks an absent array."""
    owned = {name: buffer for name, buffer in buffers.items() if buffer is not None} if buffers else buffers
    return _call(options, gather(arrays, quant), quant, owned)


def _call(options: Options, inputs: Arrays, quant: Quant | None, buffers: Arrays) -> tuple[Spec, Arrays]:
    if _watched():
        return _traced(options, inputs, quant, buffers)
    arrays = {**inputs, **buffers} if buffers else inputs
    if not all_plain(arrays):
        return _traced(options, inputs, quant, buffers)

    # A call like a recent one is one lookup: it was checked, planned and compiled then.
    try:
        static = quant and (
            *(quant.dtype, quant.group_size, type(quant.group_size), quant.min_scale),
            *(quant.power_of_two, quant.with_sum, quant.column_major),
        )
        key = (options, type(options.group_size), static, torch.is_grad_enabled(), *signature(arrays))
        found = _ready.get(key)
    except (TypeError, RuntimeError):  # an unhashable option, or a tensor without strides: the checks say so
        return _traced(options, inputs, quant, buffers)
    spec, ready = found or _ready.remember(key, _prepare(options, inputs, quant, buffers))
    return spec, ready(inputs, buffers)


def _checked(options: Options, inputs: Arrays, quant: Quant | None, buffers: Arrays) -> tuple[Job, str]:
    spec = check(TORCH, options, inputs, quant)
    job = forward_job(spec, for_backward=needs_grad(inputs))
    _buffers.check(job, inputs, buffers)
    return job, choose_backend(options.backend, spec, inputs)


def choose_backend(backend: str, spec: Spec, inputs: Arrays) -> str:
    device = lead(inputs).device
    if device.type == "meta":
        return "native"
    if backend == "interpret" and device.type != "cpu":
        raise _backend.Unavailable(f"backend='interpret' needs arrays on the CPU, got arrays on {device}")
    float64 = "float64" in (spec.out_dtype, spec.residual_dtype) or any(
        not isinstance(a, float) and a.dtype == torch.float64 for a in inputs.values()
    )
    return _resolve(backend, device.type, float64)


def _resolve(backend: str, where: str, float64: bool) -> str:
    gpu = where == "cuda"
    return _backend.choose(backend, gpu=gpu, where=where, float64=float64, obstacle=_backend.triton_obstacle)


_private.constant_when_compiled(_resolve)


def _prepare(options: Options, inputs: Arrays, quant: Quant | None, buffers: Arrays) -> tuple[Spec, Ready]:
    job, backend = _checked(options, inputs, quant, buffers)
    if backend == "native":

        def native(inputs: Arrays, buffers: Arrays) -> Arrays:
            _buffers.check_overlap(inputs, buffers)
            return _buffers.fill(buffers, by_formula(job, inputs))

        return job.spec, native

    runner = Runner(job, backend, {**inputs, **buffers})
    names, outputs = tuple(inputs), job.names
    if buffers:
        return job.spec, lambda inputs, buffers: _buffers.write(runner, inputs, buffers)
    if needs_grad(inputs):
        apply = _autograd.Eager.apply
        return job.spec, lambda inputs, _: dict(
            zip(outputs, apply(runner, names, *inputs.values()), strict=True)
        )
    return job.spec, lambda inputs, _: runner(inputs)


def _traced(options: Options, inputs: Arrays, quant: Quant | None, buffers: Arrays) -> tuple[Spec, Arrays]:
    """The road for compilers, transforms and tensor subclasses. It caches nothing, as sizes may be symbolic."""
    job, backend = _checked(options, inputs, quant, buffers)
    if any(type(a).__name__ == "DTensor" for a in inputs.values()):
        from xnorm_torch._dtensor import on_shards

        outputs = on_shards(job.spec, inputs, lambda shards: _call(options, shards, quant, {})[1])
    elif backend == "native":
        outputs = by_formula(job, inputs)
    else:
        if _private.transforming():  # a mapped tensor does not say whether it needs a gradient
            job = forward_job(job.spec, for_backward=torch.is_grad_enabled())
        outputs = _autograd.run(job, backend, inputs)
    return job.spec, _buffers.fill(buffers, outputs)


@torch.no_grad()
def run_job(job: Job, backend: str, inputs: Arrays, buffers: Arrays) -> Arrays:
    """Run a job that the caller has put together, outside autograd. Any output may be among `buffers`."""
    _buffers.check(job, inputs, buffers)
    backend = choose_backend(backend, job.spec, inputs)
    arrays = {**inputs, **buffers}
    if not _watched() and all_plain(arrays):
        if backend != "native":
            return _buffers.write(runner_for(job, backend, arrays), inputs, buffers)
        _buffers.check_overlap(inputs, buffers)
    outputs = by_formula(job, inputs) if backend == "native" else _autograd.run(job, backend, inputs)
    return _buffers.fill(buffers, outputs)


def _watched() -> bool:
    return torch.compiler.is_compiling() or _private.transforming() or _private.intercepted()
