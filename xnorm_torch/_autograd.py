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
from xnorm._spec import Arrays, Job, forward_job
from xnorm_torch import _op, _private
from xnorm_torch._arrays import NAMESPACE, all_plain, by_formula, dtype_of, named, needs_grad, with_tensors
from xnorm_torch._launch import Runner, runner_for, signature


def run(job: Job, backend: str, inputs: Arrays) -> Arrays:
    """Run a job on the kernels, through the adapter that the moment calls for."""
    if _private.transforming():
        if torch.compiler.is_compiling() or _private.beyond_functions():
            return by_formula(job, inputs)
    elif _private.watched() or not all_plain(inputs):
        return _op.call(job, backend, inputs)
    elif not all(map(_private.has_memory, inputs.values())):
        return by_formula(job, inputs)
    elif not needs_grad(inputs):
        arrays = runner_for(job, backend, inputs).run(inputs)
        return {name: arrays[name] for name, _ in job.outputs}
    return named(job.names, Transformable.apply(job, backend, tuple(inputs), *with_tensors(inputs).values()))


class Rules:
    """How to differentiate one job."""

    def __init__(self, job: Job, backend: str, inputs: Arrays) -> None:
        self.job, self.backend, self.inputs = job, backend, tuple(inputs)
        self.carriers = _gradients.differentiable_outputs(job)
        self._dtypes = {name: dtype_of(a) for name, a in inputs.items() if name in _gradients.DIFFERENTIABLE}
        self._backward: dict[tuple[bool, ...], tuple[Job, dict[str, str]]] = {}
        self._last: tuple[Any, Any] = None, None

    def record(self, ctx: Any, arrays: Arrays, returned: Sequence[str]) -> None:
        """Prepare `ctx`. `arrays` has the inputs and outputs; autograd gets those named in `returned`."""
        if self.job.backward:
            kept = {name: arrays[name] for name in self.inputs}
        else:
            kept = _gradients.keep(self.job.spec, arrays)
        ctx.save_for_backward(*kept.values())
        ctx.set_materialize_grads(False)
        ctx.rules, ctx.kept, ctx.returned = self, tuple(kept), returned
        if len(returned) > len(self.carriers):
            ctx.mark_non_differentiable(*(arrays[name] for name in returned if name not in self.carriers))

    def pull_back(self, ctx: Any, needed: Sequence[bool], incoming: Sequence[Any]) -> list[Any]:
        """The gradient of each input, in order. Those that are not `needed` are not computed."""
        kept, cotangents = named(ctx.kept, ctx.saved_tensors), named(ctx.returned, incoming)
        rule = self._second_order if self.job.backward else self._first_order
        gradients = rule(tuple(needed), kept, cotangents)
        return [gradients.get(name) if need else None for name, need in zip(self.inputs, needed, strict=True)]

    def push_forward(self, inputs: Arrays, tangents: Arrays) -> Arrays:
        """The outputs' tangents, by transposing reverse mode, since forward mode does not nest."""
        if not self.carriers:
            return {}
        outputs, transposed = self._vjp(inputs, list(tangents), self.carriers)
        push = torch.func.vjp(transposed, {name: torch.zeros_like(a) for name, a in outputs.items()})[1]
        return push((tangents,))[0]

    def _first_order(self, needed: tuple[bool, ...], kept: Arrays, cotangents: Arrays) -> Arrays:
        spec = self.job.spec
        if needed not in self._backward:
            wanted = {
                n: self._dtypes[n]
                for n, need in named(self.inputs, needed).items()
                if need and n in self._dtypes
            }
            self._backward[needed] = _gradients.backward_job(spec, wanted), wanted
        job, wanted = self._backward[needed]
        if spec.norm is not None and kept and "rstd" not in kept:  # traced without gradients, then trained
            measure = forward_job(dataclasses.replace(spec, residual_dtype=None), for_backward=True)
            kept = _gradients.keep(
                measure.spec, self._run(measure, {n: a.detach() for n, a in kept.items()}) | kept
            )
        dy = cotangents["y"] if "y" in self.carriers else None
        gradients = _gradients.pull_back(self._run, NAMESPACE, job, kept, dy, cotangents.get("residual_out"))
        if dy is None:
            gradients = {name: torch.zeros_like(kept[name]) for name in wanted if name in kept} | gradients
        return gradients

    def _second_order(self, needed: tuple[bool, ...], inputs: Arrays, cotangents: Arrays) -> Arrays:
        cotangents = {name: cotangent for name, cotangent in cotangents.items() if cotangent is not None}
        varied = [name for name, need in named(self.inputs, needed).items() if need]
        return self._vjp(inputs, varied, list(cotangents))[1](cotangents)[0] if cotangents else {}

    def _vjp(self, inputs: Arrays, varied: Sequence[str], outputs: Sequence[str]) -> Any:
        """`torch.func.vjp` of the formula, from some of the inputs to some of the outputs."""
        # A saved tensor may still wear the wrapper of a transform that has ended. Any op takes it off.
        inputs = {name: a if isinstance(a, float) else a.view_as(a) for name, a in inputs.items()}

        def formula(arrays: Arrays) -> Arrays:
            results = by_formula(self.job, inputs | arrays)
            return {name: results[name] for name in outputs}

        return torch.func.vjp(formula, {name: inputs[name] for name in varied})

    def _run(self, job: Job, inputs: Arrays) -> Arrays:
        """`run`, with a short cut for a backward pass that is like the last one."""
        if torch.is_grad_enabled() or _private.watched():
            return run(job, self.backend, inputs)
        try:
            key = job, signature(inputs)
        except (TypeError, RuntimeError):  # a tensor subclass, or one with no memory
            return run(job, self.backend, inputs)
        last_key, runner = self._last
        if key != last_key:
            if not all(map(_private.has_memory, inputs.values())):
                return run(job, self.backend, inputs)
            runner = runner_for(job, self.backend, inputs)
            self._last = key, runner
        return runner.run(inputs)


def eager(job: Job, backend: str, inputs: Arrays, runner: Runner) -> Callable[[Arrays], Arrays]:
    """A forward job whose launches are ready, as a function that autograd records."""
    returned = [name for name in job.names if name not in ("mean", "rstd")]
    prepared = Rules(job, backend, inputs), runner, returned
    apply = _private.plain_apply(Eager)
    return lambda inputs: named(returned, apply(prepared, *inputs.values()))


class Eager(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, prepared: tuple[Rules, Runner, list[str]], *values: Any
    ) -> tuple[torch.Tensor, ...]:
        rules, runner, returned = prepared
        arrays = runner.run(named(rules.inputs, values))
        rules.record(ctx, arrays, returned)
        return tuple([arrays[name] for name in returned])

    @staticmethod
    def backward(ctx: Any, *incoming: Any) -> Any:
        return None, *ctx.rules.pull_back(ctx, ctx.needs_input_grad[1:], incoming)


class Transformable(torch.autograd.Function):
    """Any job, under any `torch.func` transform."""

    @staticmethod
    def forward(job: Job, backend: str, names: tuple[str, ...], *values: Any) -> tuple[torch.Tensor, ...]:
        return tuple(_op.call(job, backend, named(names, values)).values())

    @staticmethod
    def setup_context(ctx: Any, inputs: tuple[Any, ...], output: Any) -> None:
        job, backend, names, *values = inputs
        _record(ctx, job, backend, named(names, values), output)
        ctx.save_for_forward(*values)

    @staticmethod
    def backward(ctx: Any, *incoming: Any) -> Any:
        return None, None, None, *ctx.rules.pull_back(ctx, ctx.needs_input_grad[3:], incoming)

    @staticmethod
    def jvp(ctx: Any, *tangents: Any) -> Any:
        names = ctx.rules.inputs
        moving = {
            name: tangent for name, tangent in named(names, tangents[3:]).items() if tangent is not None
        }
        pushed = ctx.rules.push_forward(named(names, ctx.saved_tensors), moving)
        return tuple(pushed.get(name) for name in ctx.returned)

    @staticmethod
    def vmap(info: Any, axes: tuple[Any, ...], job: Job, backend: str, names: Any, *values: Any) -> Any:
        outputs = _batched(info.batch_size, job, backend, named(names, values), axes[3:])
        return tuple(outputs), (0,) * len(outputs)


def _record(ctx: Any, job: Job, backend: str, inputs: Arrays, outputs: Sequence[torch.Tensor]) -> None:
    Rules(job, backend, inputs).record(ctx, inputs | named(job.names, outputs), job.names)


def _batched(size: int, job: Job, backend: str, inputs: Arrays, in_axes: Sequence[int | None]) -> list[Any]:
    """Run a job over a new leading axis. An input that lacks it gets it with stride 0."""
    axes, inputs = named(list(inputs), in_axes), inputs.copy()
    job, widened = under_vmap(job, {name: axis is not None for name, axis in axes.items()})
    for name in widened:
        a, axis = inputs[name], axes[name]
        inputs[name] = a.expand(size, *a.shape) if axis is None else a.movedim(axis, 0)
    return list(run(job, backend, inputs).values())


def _op_backward(ctx: Any, incoming: list[Any]) -> Any:
    needed, *options = ctx.needs_input_grad
    return ctx.rules.pull_back(ctx, needed, incoming), *[None] * len(options)


def _op_vmap(info: Any, axes: tuple[Any, ...], *arguments: Any) -> Any:
    outputs = _batched(info.batch_size, *_op.parse(arguments), axes[0])
    return outputs, [0] * len(outputs)


torch.library.register_autograd(
    _op.NAME, _op_backward, setup_context=lambda ctx, inputs, output: _record(ctx, *_op.parse(inputs), output)
)
torch.library.register_vmap(_op.NAME, _op_vmap)
