"""Three adapters that put a job into autograd, over one set of derivative rules.

No one of them serves every case. `Eager` is the cheapest. `Transformable` also serves `torch.func` and
forward mode, but Dynamo rejects it. The custom op serves tracers, but its `jvp` would silently be zero.
"""

from __future__ import annotations

from collections.abc import Callable, Collection, Sequence
from typing import Any, NamedTuple

import torch

from xnorm._program import Arrays, Job, forward_job, gradients, row_shape
from xnorm._program.partition import numbered, under_vmap
from xnorm._program.program import AGAIN
from xnorm_torch import _op, _private
from xnorm_torch._arrays import NAMESPACE, all_plain, by_formula, dtype_of, named, needs_grad, with_tensors
from xnorm_torch._launch import Runner, launch, launch_if_plain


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
        arrays = launch(job, backend, inputs)
        return {name: arrays[name] for name, _ in job.outputs}
    return named(job.names, Transformable.apply(job, backend, tuple(inputs), *with_tensors(inputs).values()))


class _WayBack(NamedTuple):
    """What follows from which inputs need a gradient, and which outputs have one."""

    backward: gradients.Backward | None  # None if no gradient comes in
    incoming: dict[str, int]  # the names that it knows those by, each with its output's place
    wanted: list[str]


class Rules:
    """How to differentiate one job.

    `trained` has the inputs that may need a gradient, and `returned` the outputs that autograd gets.
    """

    def __init__(
        self, job: Job, backend: str, inputs: Arrays, trained: Collection[str], returned: Sequence[str]
    ) -> None:
        self.job, self.backend, self.inputs, self.returned = job, backend, tuple(inputs), returned
        self.carriers = gradients.differentiable_outputs(job)
        self._dtypes = {name: dtype_of(inputs[name]) for name in job.program.differentiable if name in inputs}
        kept = gradients.kept(job.program, trained)
        # A graph that was traced without gradients has no statistics, so its inputs must stand for them.
        self._measures_again = not job.backward and not {*kept} <= {*inputs, *job.names}
        self._kept = self.inputs if job.backward or self._measures_again else kept
        self._numbers = [name for name in self._kept if isinstance(inputs.get(name), (float, int))]
        self._kept = [name for name in self._kept if name not in self._numbers]
        self._constant = [name for name in returned if name.rstrip(AGAIN) not in self.carriers]
        self._ways_back: dict[tuple[Any, ...], _WayBack] = {}

    def record(self, ctx: Any, arrays: Arrays) -> None:
        """Prepare `ctx`. `arrays` has the inputs and outputs."""
        ctx.rules = self
        ctx.save_for_backward(*[arrays[name] for name in self._kept])
        ctx.set_materialize_grads(False)
        if self._numbers:
            ctx.numbers = {name: arrays[name] for name in self._numbers}
        if self._constant:
            ctx.mark_non_differentiable(*[arrays[name] for name in self._constant])

    def pull_back(self, ctx: Any, needed: Sequence[bool], incoming: Sequence[Any]) -> list[Any]:
        """The gradient of each input, in order. Those that are not `needed` are not computed."""
        kept = named(self._kept, ctx.saved_tensors)
        if self._numbers:
            kept.update(ctx.numbers)
        rule = self._second_order if self.job.backward else self._first_order
        found = rule(needed, kept, incoming)
        return [found.get(name) for name in self.inputs]

    def push_forward(self, inputs: Arrays, tangents: Arrays) -> Arrays:
        """The outputs' tangents, by transposing reverse mode, since forward mode does not nest."""
        if not self.carriers:
            return {}
        outputs, transposed = self._vjp(inputs, list(tangents), self.carriers)
        push = torch.func.vjp(transposed, {name: torch.zeros_like(a) for name, a in outputs.items()})[1]
        return push((tangents,))[0]

    def _first_order(self, needed: Sequence[bool], kept: Arrays, incoming: Sequence[Any]) -> Arrays:
        key = *needed, *[gradient is None for gradient in incoming]
        way = self._ways_back.get(key) or self._ways_back.setdefault(key, self._way_back(needed, incoming))
        backward, places, wanted = way
        found = {}
        if backward:
            if self._measures_again:
                job = forward_job(self.job.program, for_backward=True)
                kept = kept | run(job._replace(batch_axes=self.job.batch_axes), self.backend, kept)
            cotangents = {name: incoming[place] for name, place in places.items()}
            found = backward.gradients(self._run, NAMESPACE, kept, cotangents)
        if len(found) < len(wanted):
            found = {name: torch.zeros_like(kept[name]) for name in wanted if name in kept} | found
        return found

    def _way_back(self, needed: Sequence[bool], incoming: Sequence[Any]) -> _WayBack:
        places: dict[str, int] = {}
        for place, name in enumerate(self.returned):
            if incoming[place] is not None and (name := name.rstrip(AGAIN)) in self.carriers:
                while name in places:
                    name += AGAIN
                places[name] = place
        wanted = {
            n: self._dtypes[n] for n, need in named(self.inputs, needed).items() if need and n in self._dtypes
        }
        return _WayBack(gradients.Backward(self.job, wanted, places) if places else None, places, [*wanted])

    def _second_order(self, needed: Sequence[bool], inputs: Arrays, incoming: Sequence[Any]) -> Arrays:
        cotangents = {name: a for name, a in named(self.returned, incoming).items() if a is not None}
        varied = [name for name, need in named(self.inputs, needed).items() if need]
        return self._vjp(inputs, varied, list(cotangents))[1](cotangents)[0] if cotangents else {}

    def _vjp(self, inputs: Arrays, varied: Sequence[str], outputs: Sequence[str]) -> Any:
        """`torch.func.vjp` of the formula, from some of the inputs to some of the outputs."""
        # A saved tensor may still wear the wrapper of a transform that has ended. Any op takes it off.
        inputs = {name: a if isinstance(a, (float, int)) else a.view_as(a) for name, a in inputs.items()}

        def formula(arrays: Arrays) -> Arrays:
            results = by_formula(self.job, inputs | arrays)
            return {name: results[name] for name in outputs}

        return torch.func.vjp(formula, {name: inputs[name] for name in varied})

    def _run(self, job: Job, inputs: Arrays) -> Arrays:
        """`run`, with a short cut for a first derivative of ordinary tensors."""
        outputs = (
            None
            if torch.is_grad_enabled() or _private.watched()
            else launch_if_plain(job, self.backend, inputs)
        )
        return outputs or run(job, self.backend, inputs)


class ReusingRules(Rules):
    """For a compiled graph in which nothing else needs the gradient of `y`."""

    def _run(self, job: Job, inputs: Arrays) -> Arrays:
        if torch.is_grad_enabled():
            return run(job, self.backend, inputs)
        return _op.call_over_gradient(job, self.backend, inputs)


def eager(job: Job, backend: str, inputs: Arrays, runner: Runner) -> Callable[[Arrays, Any], Arrays]:
    """A forward job whose launches are ready, as a function of its inputs and sizes that autograd records."""
    returned = [name for name in job.names if name not in job.program.measured]
    trained = [name for name, a in inputs.items() if getattr(a, "requires_grad", False)]
    rules, apply = Rules(job, backend, inputs, trained, returned), _private.plain_apply(Eager)

    def recorded(arrays: Arrays, sizes: Any) -> Arrays:
        apply((rules, runner, arrays, sizes), *arrays.values())
        return arrays  # the runner has added the outputs, and autograd has marked those very tensors

    return recorded


class Eager(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, call: tuple[Rules, Runner, Arrays, Any], *_: Any) -> tuple[torch.Tensor, ...]:
        """The inputs follow one by one, for autograd to see."""
        rules, runner, inputs, sizes = call
        arrays = runner.run(inputs, sizes)
        rules.record(ctx, arrays)
        return tuple([arrays[name] for name in rules.returned])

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
        return tuple(pushed.get(name) for name in ctx.rules.returned)

    @staticmethod
    def vmap(info: Any, axes: tuple[Any, ...], job: Job, backend: str, names: Any, *values: Any) -> Any:
        outputs = _batched(info.batch_size, job, backend, named(names, values), axes[3:])
        return tuple(outputs), (0,) * len(outputs)


def _record(ctx: Any, job: Job, backend: str, inputs: Arrays, outputs: Sequence[torch.Tensor]) -> None:
    Rules(job, backend, inputs, inputs, job.names).record(ctx, inputs | named(job.names, outputs))


def _batched(size: int, job: Job, backend: str, inputs: Arrays, in_axes: Sequence[int | None]) -> list[Any]:
    """Run a job over a new leading axis. An input that lacks it gets it with stride 0."""
    axes = named(list(inputs), in_axes)
    lead = job.lead(inputs)
    shape = [n for axis, n in enumerate(inputs[lead].shape) if axis != axes[lead]]
    job, numbers = numbered(NAMESPACE, job, inputs[lead], row_shape(job, {lead: tuple(shape)}), split=False)
    inputs, axes = inputs | numbers, axes | dict.fromkeys(numbers)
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
