"""Three adapters that put a job into autograd, over one set of derivative rules.

No one of them serves every case. `Eager` is the cheapest. `Transformable` also serves `torch.func` and
forward mode, but Dynamo rejects it. The custom op serves tracers, but its `jvp` would silently be zero.
"""

from __future__ import annotations

import dataclasses
from collections.abc import Callable, Sequence
from typing import Any

import torch

from xnorm import _gradients
from xnorm._partition import under_vmap
from xnorm._plan import fresh_outputs
from xnorm._spec import Arrays, Job, Spec, forward_job, lead, shapes_of
from xnorm_torch import _private
from xnorm_torch._arrays import NAMESPACE, all_plain, by_formula, dtype_of, needs_grad, with_tensors
from xnorm_torch._launch import Runner, allocator, launch


def run(job: Job, backend: str, inputs: Arrays) -> Arrays:
    """Run a job on the kernels, through the adapter that the moment calls for."""
    if torch.compiler.is_compiling():
        return by_formula(job, inputs) if _private.transforming() else _through_op(job, backend, inputs)
    if _private.transforming():
        if _private.beyond_functions():
            return by_formula(job, inputs)
    elif _private.intercepted() or not all_plain(inputs):
        return _through_op(job, backend, inputs)
    elif not all(isinstance(a, float) or _private.has_memory(a) for a in inputs.values()):
        return by_formula(job, inputs)
    elif not needs_grad(inputs):
        return launch(job, backend, inputs)
    outputs = Transformable.apply(job, backend, tuple(inputs), *with_tensors(inputs).values())
    return _named(job.names, outputs)


def _named(names: Sequence[str], values: Sequence[Any]) -> Arrays:
    return dict(zip(names, values, strict=True))


# The rules.


def _record(ctx: Any, job: Job, backend: str, inputs: Arrays, outputs: Arrays) -> None:
    kept = inputs if job.backward else _gradients.keep(job.spec, inputs, outputs)
    ctx.save_for_backward(*kept.values())
    ctx.job, ctx.backend, ctx.kept = job, backend, tuple(kept)
    ctx.dtypes = {name: dtype_of(a) for name, a in inputs.items() if not isinstance(a, float)}
    ctx.set_materialize_grads(False)
    carriers = _gradients.differentiable_outputs(job)
    ctx.mark_non_differentiable(*(a for name, a in outputs.items() if name not in carriers))


def _pull_back(ctx: Any, needed: dict[str, bool], incoming: Arrays) -> list[torch.Tensor | None]:
    """The gradient of each input, in order. Those that are not `needed` are not computed."""
    spec, backend, kept = ctx.job.spec, ctx.backend, _named(ctx.kept, ctx.saved_tensors)
    names = [name for name, need in needed.items() if need]
    if ctx.job.backward:
        incoming = {name: gradient for name, gradient in incoming.items() if gradient is not None}
        _, transposed = torch.func.vjp(
            _formula_of(ctx.job, kept, list(incoming)), {n: kept[n] for n in names}
        )
        (gradients,) = transposed(incoming) if incoming else ({},)
        return [gradients.get(name) for name in needed]

    if spec.norm is not None and kept and "rstd" not in kept:  # traced without gradients, then trained
        plain = dataclasses.replace(spec, residual_dtype=None)
        again = run(forward_job(plain, for_backward=True), backend, {n: a.detach() for n, a in kept.items()})
        kept.update({name: again[name] for name in ("mean", "rstd") if name in again})
    wanted = {name: ctx.dtypes[name] for name in names if name in _gradients.DIFFERENTIABLE}
    gradients = _gradients.pull_back(
        lambda job, inputs: run(job, backend, inputs),
        NAMESPACE,
        _gradients.backward_job(spec, wanted),
        kept,
        incoming["y"] if spec.quant_dtype is None else None,
        incoming.get("residual_out"),
    )
    for name in wanted:
        if name not in gradients and name in kept:
            gradients[name] = torch.zeros_like(kept[name])
    return [gradients.get(name) if name in wanted else None for name in needed]


def _formula_of(job: Job, inputs: Arrays, outputs: Sequence[str]) -> Callable[[Arrays], Arrays]:
    """Some of a job's outputs as a function of some of its inputs, in ops that PyTorch can differentiate."""

    def function(varied: Arrays) -> Arrays:
        results = by_formula(job, {**inputs, **varied})
        return {name: results[name] for name in outputs}

    return function


# The adapters.


class Eager(torch.autograd.Function):
    """A forward job whose launches are ready."""

    @staticmethod
    def forward(ctx: Any, runner: Runner, names: tuple[str, ...], *values: Any) -> tuple[torch.Tensor, ...]:
        inputs = _named(names, values)
        outputs = runner(inputs)
        _record(ctx, runner.job, runner.backend, inputs, outputs)
        ctx.names = names
        return tuple(outputs.values())

    @staticmethod
    def backward(ctx: Any, *incoming: Any) -> Any:
        needed = _named(ctx.names, ctx.needs_input_grad[2:])
        return None, None, *_pull_back(ctx, needed, _named(ctx.job.names, incoming))


class Transformable(torch.autograd.Function):
    """Any job, under any `torch.func` transform."""

    @staticmethod
    def forward(job: Job, backend: str, names: tuple[str, ...], *values: Any) -> tuple[torch.Tensor, ...]:
        return tuple(_through_op(job, backend, _named(names, values)).values())

    @staticmethod
    def setup_context(ctx: Any, inputs: tuple[Any, ...], output: Any) -> None:
        job, backend, ctx.names, *values = inputs
        _record(ctx, job, backend, _named(ctx.names, values), _named(job.names, output))
        ctx.save_for_forward(*values)

    @staticmethod
    def backward(ctx: Any, *incoming: Any) -> Any:
        needed = _named(ctx.names, ctx.needs_input_grad[3:])
        return None, None, None, *_pull_back(ctx, needed, _named(ctx.job.names, incoming))

    @staticmethod
    def jvp(ctx: Any, *tangents: Any) -> Any:
        # Forward mode does not nest, so transpose the formula's reverse mode, which is linear.
        inputs = _named(ctx.names, ctx.saved_tensors)
        moving = {name: t for name, t in _named(ctx.names, tangents[3:]).items() if t is not None}
        function = _formula_of(ctx.job, inputs, _gradients.differentiable_outputs(ctx.job))
        pushed: Arrays = {}
        if _gradients.differentiable_outputs(ctx.job):
            outputs, transposed = torch.func.vjp(function, {name: inputs[name] for name in moving})
            _, push = torch.func.vjp(transposed, {name: torch.zeros_like(a) for name, a in outputs.items()})
            (pushed,) = push((moving,))
        return tuple(pushed.get(name) for name in ctx.job.names)

    @staticmethod
    def vmap(info: Any, axes: tuple[Any, ...], job: Job, backend: str, names: Any, *values: Any) -> Any:
        outputs = _batched(info.batch_size, job, backend, _named(names, values), _named(names, axes[3:]))
        return tuple(outputs.values()), (0,) * len(outputs)


def _batched(size: int, job: Job, backend: str, inputs: Arrays, axes: dict[str, int | None]) -> Arrays:
    """Run a job over a new leading axis. An input that lacks it gets it with stride 0."""
    job, widened = under_vmap(job, {name: axis is not None for name, axis in axes.items()})
    inputs = inputs.copy()
    for name in widened:
        a, axis = inputs[name], axes[name]
        inputs[name] = a.expand(size, *a.shape) if axis is None else a.movedim(axis, 0)
    return run(job, backend, inputs)


# The op takes a job as plain values, which is what a traced graph can store. Lists are joined by commas.
_SCHEMA_TYPES = {"str": "str", "str | None": "str?", "int": "int", "int | None": "int?", "float": "float"}
_FIELDS = tuple(field.name for field in dataclasses.fields(Spec))
_SCHEMA = "(Tensor[] arrays, str inputs, str outputs, str dtypes, bool backward, str backend, {}) -> Tensor[]".format(
    ", ".join(f"{_SCHEMA_TYPES.get(str(f.type), 'bool')} {f.name}" for f in dataclasses.fields(Spec))
)


def op_arguments(job: Job, backend: str, inputs: Arrays) -> tuple[Any, ...]:
    arrays, dtypes = list(with_tensors(inputs).values()), ",".join([dtype for _, dtype in job.outputs])
    fields = [getattr(job.spec, field) for field in _FIELDS]
    return arrays, ",".join(list(inputs)), ",".join(job.names), dtypes, job.backward, backend, *fields


def _parse(arguments: Sequence[Any]) -> tuple[Job, str, Arrays]:
    arrays, inputs, outputs, dtypes, backward, backend, *fields = arguments
    wanted = tuple(zip(outputs.split(","), dtypes.split(","), strict=True))
    return Job(Spec(*fields), wanted, backward), backend, _named(inputs.split(","), arrays)


def _through_op(job: Job, backend: str, inputs: Arrays) -> Arrays:
    return _named(job.names, torch.ops.xnorm.run.default(*op_arguments(job, backend, inputs)))


def _op(*arguments: Any) -> list[torch.Tensor]:
    return list(launch(*_parse(arguments)).values())


def _op_fake(*arguments: Any) -> list[torch.Tensor]:
    job, _, inputs = _parse(arguments)
    return [
        allocator(array, lead(inputs).device)() for array in fresh_outputs(job, shapes_of(inputs)).values()
    ]


def _op_setup(ctx: Any, inputs: tuple[Any, ...], output: list[torch.Tensor]) -> None:
    job, backend, arrays = _parse(inputs)
    _record(ctx, job, backend, arrays, _named(job.names, output))
    ctx.names = tuple(arrays)


def _op_backward(ctx: Any, incoming: list[Any]) -> Any:
    needed = _named(ctx.names, ctx.needs_input_grad[0])
    return _pull_back(ctx, needed, _named(ctx.job.names, incoming)), *[None] * (len(ctx.needs_input_grad) - 1)


def _op_vmap(info: Any, axes: tuple[Any, ...], *arguments: Any) -> Any:
    job, backend, inputs = _parse(arguments)
    outputs = _batched(info.batch_size, job, backend, inputs, _named(list(inputs), axes[0]))
    return list(outputs.values()), [0] * len(outputs)


torch.library.define("xnorm::run", _SCHEMA, tags=(torch.Tag.pt2_compliant_tag,))
torch.library.impl("xnorm::run", ("cpu", "cuda"), _op)
torch.library.register_fake("xnorm::run", _op_fake)
torch.library.register_autograd("xnorm::run", _op_backward, setup_context=_op_setup)
torch.library.register_vmap("xnorm::run", _op_vmap)
