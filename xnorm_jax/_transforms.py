"""A job as a primitive, with its rules for JAX's transforms. Beneath it, each device runs its shard.

vmap                 a mapped axis becomes more rows, or the kernels' batch axis
first derivatives    a linear primitive, whose transpose is the backward kernels
forward mode         that primitive itself, as the transpose of the formula's backward pass
higher derivatives   of those, and of the forward pass beneath them, by the formula

JAX's decorators would not do. `vmap` maps the backward pass of a `custom_vjp`, which then writes a shared
weight's gradient for each example, and `scan` drops the rule of a `custom_jvp` when it is differentiated.
"""

from __future__ import annotations

import functools
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax.custom_derivatives import SymbolicZero
from jax.extend.core import Primitive, jaxpr_as_fun
from jax.interpreters import ad, batching, mlir

from xnorm._program import Arrays, Job, Program, forward_job, gradients, row_shape
from xnorm._program.partition import numbered, under_vmap
from xnorm._program.program import AGAIN
from xnorm_jax import _sharding
from xnorm_jax._arrays import NAMESPACE, by_formula, vary


class Readers(NamedTuple):
    """What is known of the code that reads `y`."""

    copies: int = 1  # each gives a gradient of its own
    spare: bool = False  # whether nothing else needs the first gradient, so that it may be written over


ANYONE = Readers()


def forward(job: Job, backend: str, readers: Readers, inputs: Arrays) -> Arrays:
    """The forward pass on the kernels."""
    carriers = job.program.carriers
    inputs = {
        name: array if name in job.program.differentiable else jax.lax.stop_gradient(array)
        for name, array in _sharding.conform(job, inputs).items()
    }
    outputs = run_job(job, backend, inputs, readers)
    return {
        name: array if name.rstrip(AGAIN) in carriers else jax.lax.stop_gradient(array)
        for name, array in outputs.items()
    }


def for_readers(outputs: Arrays, readers: Readers) -> Arrays:
    """With a `y` for each of its readers, so that the backward kernel adds up their gradients."""
    return outputs | {"y" + AGAIN * count: outputs["y"] for count in range(1, readers.copies)}


def job_for(program: Program, *, for_backward: bool) -> Job:
    job = forward_job(program, for_backward=for_backward)
    # A static scale is already an array here, so no kernel need hand it back.
    return job._replace(
        outputs=tuple(output for output in job.outputs if not program.outputs[output[0]].copies)
    )


def pull_back(
    job: Job, backend: str, readers: Readers, wanted: Mapping[str, str], kept: Arrays, cotangents: Arrays
) -> Arrays:
    """The gradients of the `wanted` inputs, which map to their dtypes. One that is left out is zero."""

    def run(one: Job, inputs: Arrays) -> Arrays:
        return run_job(one._replace(over_gradient=readers.spare and "d_y" in inputs), backend, inputs)

    return _pull_back_by(run, job, wanted, kept, cotangents)


def _pull_back_by(
    run: Callable[[Job, Arrays], Arrays],
    job: Job,
    wanted: Mapping[str, str],
    kept: Arrays,
    cotangents: Arrays,
) -> Arrays:
    incoming: Arrays = {}
    for name in job.program.carriers:
        given = [
            a
            for n, a in cotangents.items()
            if n.rstrip(AGAIN) == name and not isinstance(a, (SymbolicZero, ad.Zero))
        ]
        incoming |= {name + AGAIN * count: gradient for count, gradient in enumerate(given)}
    if not (incoming and wanted):
        return {}
    return gradients.Backward(job, wanted, incoming).gradients(run, NAMESPACE, kept, incoming)


class _Call(NamedTuple):
    """All but the arrays. JAX has those in flat lists, in the order of these names."""

    job: Job
    backend: str
    readers: Readers | None
    inputs: tuple[str, ...]
    outputs: tuple[str, ...]


def run_job(job: Job, backend: str, inputs: Arrays, readers: Readers | None = None) -> Arrays:
    """The derivatives of a job that has `readers` are the backward kernels. Any other has the formula's."""

    def on_kernels(arrays: Arrays) -> Arrays:
        return for_readers(_sharding.run(job, backend, arrays), readers or ANYONE)

    jaxpr, outputs = jax.make_jaxpr(on_kernels, return_shape=True)(inputs)
    call = _Call(job, backend, readers, tuple(sorted(inputs)), tuple(sorted(outputs)))
    return _named(call.outputs, _job_p.bind(*jax.tree.leaves(inputs), call=call, body=jaxpr))


def _named(names: Sequence[str], values: Sequence[Any]) -> Arrays:
    return dict(zip(names, values, strict=True))


def _vmap(axis: Any, values: Sequence[Any], places: Sequence[int | None], *, call: _Call, body: Any) -> Any:
    if all(place is None for place in places):
        return _job_p.bind(*values, call=call, body=body), [None] * len(call.outputs)
    arrays = _named(call.inputs, values)
    mapped = {name: place for name, place in _named(call.inputs, places).items() if place is not None}
    arrays |= {name: jnp.moveaxis(arrays[name], place, 0) for name, place in mapped.items()}
    lead = call.job.lead(arrays)
    rows = row_shape(call.job, {lead: arrays[lead].shape[lead in mapped :]})
    job, numbers = numbered(NAMESPACE, call.job, arrays[lead], rows, split=_sharding.may_split(arrays))
    arrays |= numbers

    # What broadcasts, such as a token's rope, can follow more rows. A batch axis would copy the weight.
    following = [name for name in mapped if job.program.operand(name).kind == "broadcast"]
    job, widened = under_vmap(job, {name: name in mapped and name not in following for name in arrays})
    for name in () if job.batch_axes else following:
        arrays[name] = jnp.expand_dims(arrays[name], range(1, len(rows) + 2 - arrays[name].ndim))
    for name in widened:
        if name not in mapped:
            arrays[name] = batching.broadcast(arrays[name], axis.size, 0, axis.explicit_mesh_axis)
    outputs = run_job(job, call.backend, vary(arrays, like=arrays), call.readers)
    return [outputs[name] for name in call.outputs], [0] * len(outputs)


def _jvp(values: Sequence[Any], tangents: Sequence[Any], *, call: _Call, body: Any) -> Any:
    rule = _by_the_formula if call.readers is None else _by_the_kernels
    outputs, pushed = rule(call, _named(call.inputs, values), _named(call.inputs, tangents))
    zeros = {name: ad.Zero(jax.typeof(array).to_tangent_aval()) for name, array in outputs.items()}
    return [outputs[name] for name in call.outputs], [pushed.get(name, zeros[name]) for name in call.outputs]


def _by_the_formula(call: _Call, inputs: Arrays, tangents: Arrays) -> tuple[Arrays, Arrays]:
    tangents = {name: ad.instantiate_zeros(tangent) for name, tangent in tangents.items()}
    _, pushed = jax.jvp(functools.partial(by_formula, call.job), (inputs,), (tangents,))
    pushed = {name: tangent for name, tangent in pushed.items() if tangent.dtype != jax.dtypes.float0}
    return run_job(call.job, call.backend, inputs), pushed


def _by_the_kernels(call: _Call, inputs: Arrays, tangents: Arrays) -> tuple[Arrays, Arrays]:
    program = call.job.program
    job = job_for(program, for_backward=True)._replace(batch_axes=call.job.batch_axes)
    outputs = for_readers(run_job(job, call.backend, inputs), call.readers or ANYONE)
    moving = [name for name in program.differentiable if not isinstance(tangents[name], ad.Zero)]
    if not moving:
        return outputs, {}
    operands = {name: (inputs | outputs)[name] for name in gradients.kept(program, moving)}
    operands |= {f"d_{name}": tangents[name] for name in moving}
    carriers = tuple(name for name in call.outputs if name.rstrip(AGAIN) in program.carriers)
    pushed = _tangents_p.bind(
        *operands.values(),
        call=call._replace(inputs=tuple(operands), outputs=carriers),
        types=tuple(jax.typeof(outputs[name]).to_tangent_aval() for name in carriers),
    )
    return outputs, _named(carriers, pushed)


def _transpose(cotangents: Sequence[Any], *values: Any, call: _Call, types: Any) -> list[Any]:
    operands, incoming = _named(call.inputs, values), _named(call.outputs, cotangents)
    linear = {name: a.aval for name, a in operands.items() if ad.is_undefined_primal(a)}
    wanted = {name.removeprefix("d_"): str(aval.dtype) for name, aval in linear.items()}
    found = pull_back(call.job, call.backend, call.readers or ANYONE, wanted, operands, incoming)
    return [found.get(name.removeprefix("d_")) if name in linear else None for name in call.inputs]


def _evaluate(*values: Any, call: _Call, body: Any) -> Any:
    return jaxpr_as_fun(body)(*values)


def _push(*values: Any, call: _Call, types: Any) -> list[Any]:
    """The inputs of a sum are not kept, so the tangents come from the backward pass, which is linear."""
    operands = _named(call.inputs, values)
    tangents = {name.removeprefix("d_"): a for name, a in operands.items() if name.startswith("d_")}
    wanted = {name: str(tangent.dtype) for name, tangent in tangents.items()}

    def backward(*cotangents: Any) -> Arrays:
        return _pull_back_by(by_formula, call.job, wanted, operands, _named(call.outputs, cotangents))

    found, forward = jax.vjp(backward, *[ad.instantiate_zeros(ad.Zero(aval)) for aval in types])
    return [*forward({name: tangents[name] for name in found})]


def _vmap_of_push(axis: Any, values: Sequence[Any], places: Sequence[int | None], **params: Any) -> Any:
    if all(place is None for place in places):
        return _tangents_p.bind(*values, **params), [None] * len(params["types"])
    push = functools.partial(_push, **params)
    pushed = jax.vmap(push, tuple(places), axis_size=axis.size, spmd_axis_name=axis.spmd_name)(*values)
    return pushed, [0] * len(pushed)


def _jvp_of_push(values: Sequence[Any], tangents: Sequence[Any], **params: Any) -> Any:
    return jax.jvp(functools.partial(_push, **params), [*values], [*map(ad.instantiate_zeros, tangents)])


_job_p = Primitive("xnorm_job")
_job_p.multiple_results = True
_job_p.is_high = lambda *avals, **_: False  # type: ignore[method-assign]  # as in `_lowering`
_job_p.def_effectful_abstract_eval(lambda *avals, call, body: (body.out_avals, body.effects))
_job_p.def_impl(_evaluate)
mlir.register_lowering(_job_p, mlir.lower_fun(_evaluate))
batching.fancy_primitive_batchers[_job_p] = _vmap
ad.primitive_jvps[_job_p] = _jvp

# From what the backward pass keeps, and the inputs' tangents, to the results'.
_tangents_p = Primitive("xnorm_tangents")
_tangents_p.multiple_results = True
_tangents_p.def_abstract_eval(lambda *avals, call, types: types)
_tangents_p.def_impl(_push)
mlir.register_lowering(_tangents_p, mlir.lower_fun(_push))
batching.fancy_primitive_batchers[_tangents_p] = _vmap_of_push
ad.primitive_jvps[_tangents_p] = _jvp_of_push
ad.primitive_transposes[_tangents_p] = _transpose
