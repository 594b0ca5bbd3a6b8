"""The rules for JAX's transforms. Outermost first, a call passes through:

custom_jvp    first derivatives, as a linear primitive whose transpose is the backward kernels
custom_jvp    derivatives of those, and of the forward pass beneath them, by the formula
custom_vmap   a mapped axis becomes more rows, or the kernels' batch axis
sharding      each device runs its shard
"""

from __future__ import annotations

import functools
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple, NoReturn

import jax
import jax.numpy as jnp
from jax.custom_derivatives import SymbolicZero
from jax.extend.core import Primitive, unmapped_aval
from jax.interpreters import ad, batching, mlir

from xnorm._program import Arrays, Job, Program, Shape, forward_job, gradients, row_shape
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
    outputs = _first_order(job, backend, readers, inputs)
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


@functools.partial(jax.custom_jvp, nondiff_argnums=(0, 1, 2))
def _first_order(job: Job, backend: str, readers: Readers, inputs: Arrays) -> Arrays:
    return for_readers(batchable(job, backend, inputs), readers)


@functools.partial(_first_order.defjvp, symbolic_zeros=True)
def _first_order_jvp(job: Job, backend: str, readers: Readers, primals: Any, tangents: Any) -> Any:
    program, (inputs,), (given,) = job.program, primals, tangents
    arrays = inputs | _higher_order(job_for(program, for_backward=True), backend, inputs)
    results = for_readers({name: arrays[name] for name in job.names}, readers)
    types = {name: jax.typeof(array).to_tangent_aval() for name, array in results.items()}
    pushed: Arrays = {name: SymbolicZero(aval) for name, aval in types.items()}
    moving = [name for name in program.differentiable if not isinstance(given[name], SymbolicZero)]
    carried = {name: aval for name, aval in types.items() if name.rstrip(AGAIN) in program.carriers}
    if moving and carried:
        kept = {name: arrays[name] for name in gradients.kept(program, moving)}
        operands = kept | {f"d_{name}": given[name] for name in moving}
        pushed.update(zip(carried, _tangents(job, backend, readers, operands, carried), strict=True))
    return results, pushed


def pull_back(
    job: Job, backend: str, readers: Readers, wanted: Mapping[str, str], kept: Arrays, cotangents: Arrays
) -> Arrays:
    """The gradients of the `wanted` inputs, which map to their dtypes. One that is left out is zero."""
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

    def run(one: Job, inputs: Arrays) -> Arrays:
        return _higher_order(one._replace(over_gradient=readers.spare and "d_y" in inputs), backend, inputs)

    return gradients.Backward(job, wanted, incoming).gradients(run, NAMESPACE, kept, incoming)


@functools.partial(jax.custom_jvp, nondiff_argnums=(0, 1))
def _higher_order(job: Job, backend: str, inputs: Arrays) -> Arrays:
    return batchable(job, backend, inputs)


@_higher_order.defjvp
def _higher_order_jvp(job: Job, backend: str, primals: Any, tangents: Any) -> Any:
    return _higher_order(job, backend, *primals), jax.jvp(
        functools.partial(by_formula, job), primals, tangents
    )[1]


def batchable(job: Job, backend: str, inputs: Arrays) -> Arrays:
    op = jax.custom_batching.custom_vmap(lambda arrays: _sharding.run(job, backend, arrays))

    @op.def_vmap
    def _(size: int, mapped: Any, arrays: Arrays) -> Any:
        lead, is_mapped = job.lead(arrays), mapped[0]
        rows = row_shape(job, {lead: arrays[lead].shape[is_mapped[lead] :]})
        wider, arrays = _with_axis(job, rows, arrays, is_mapped, size)
        return batchable(wider, backend, arrays), dict.fromkeys(job.names, True)

    return op(inputs)


def _with_axis(
    job: Job, rows: Shape, arrays: Arrays, mapped: Mapping[str, bool], size: int, mesh_axis: Any = None
) -> tuple[Job, Arrays]:
    """The job and its arrays for a new axis before these rows. Those that are `mapped` have it in front."""
    job, numbers = numbered(NAMESPACE, job, None, rows, split=_sharding.may_split(arrays))
    arrays, mapped = arrays | vary(numbers, like=arrays), {**mapped, **dict.fromkeys(numbers, False)}
    # What broadcasts, such as a token's rope, can follow more rows. A batch axis would copy the weight.
    following = [name for name in arrays if mapped[name] and job.program.operand(name).kind == "broadcast"]
    wider, names = under_vmap(job, mapped | dict.fromkeys(following, False))
    if not wider.batch_axes:
        arrays |= {n: jnp.expand_dims(arrays[n], range(1, len(rows) + 2 - arrays[n].ndim)) for n in following}
    return wider, arrays | {
        n: batching.broadcast(arrays[n], size, 0, mesh_axis) for n in names if not mapped[n]
    }


# The linear map from the tangents of a job's inputs to those of its results. It is never computed, only
# transposed. A `custom_vjp` would do as much, but `vmap` maps its backward pass, which then writes a shared
# weight's gradient for each example. This is mapped before it is transposed, so the examples are just rows.


def _tangents(job: Job, backend: str, readers: Readers, operands: Arrays, types: Mapping[str, Any]) -> Any:
    """`operands` has what the backward pass keeps, and each tangent as `d_` and its input's name."""
    return _tangents_p.bind(
        *operands.values(),
        job=job,
        backend=backend,
        readers=readers,
        names=tuple(operands),
        types=tuple(types.items()),
    )


def _transposed(cotangents: Sequence[Any], *values: Any, names: Any, types: Any, **call: Any) -> list[Any]:
    operands = dict(zip(names, values, strict=True))
    wanted = {
        n.removeprefix("d_"): str(a.aval.dtype) for n, a in operands.items() if ad.is_undefined_primal(a)
    }
    incoming = dict(zip(dict(types), cotangents, strict=True))
    found = pull_back(**call, wanted=wanted, kept=operands, cotangents=incoming)
    return [found.get(name.removeprefix("d_")) if name.startswith("d_") else None for name in names]


def _mapped(axis: Any, values: Any, places: Any, *, job: Job, names: Any, types: Any, **call: Any) -> Any:
    operands, types = dict(zip(names, values, strict=True)), dict(types)
    mapped = {name: place is not None for name, place in zip(names, places, strict=True)}
    if not any(mapped.values()):
        return _tangents(job, **call, operands=operands, types=types), [None] * len(types)
    operands |= {n: jnp.moveaxis(operands[n], at, 0) for n, at in zip(names, places, strict=True) if at}
    rows = row_shape(job, {name: aval.shape for name, aval in types.items()})
    job, operands = _with_axis(job, rows, operands, mapped, axis.size, axis.explicit_mesh_axis)
    operands = vary(operands, like=operands)  # under `spmd_axis_name`, the mapped ones differ over more axes
    manual = jax.typeof(operands[names[-1]]).manual_axis_type
    types = {
        name: unmapped_aval(axis.size, 0, aval, axis.explicit_mesh_axis).update(manual_axis_type=manual)
        for name, aval in types.items()
    }
    return _tangents(job, **call, operands=operands, types=types), [0] * len(types)


def _refuse(*arguments: Any, **keywords: Any) -> NoReturn:
    raise TypeError("xnorm's kernels serve reverse mode alone; for jvp or jacfwd, pass backend='native'")


_tangents_p = Primitive("xnorm_tangents")
_tangents_p.multiple_results = True
_tangents_p.def_abstract_eval(lambda *avals, types, **_: [aval for _, aval in types])
_tangents_p.def_impl(_refuse)
mlir.register_lowering(_tangents_p, _refuse)
ad.primitive_jvps[_tangents_p] = _refuse
ad.primitive_transposes[_tangents_p] = _transposed
batching.fancy_primitive_batchers[_tangents_p] = _mapped
