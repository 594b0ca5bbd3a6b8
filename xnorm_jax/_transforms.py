"""The rules for JAX's transforms. Outermost first, a call passes through:

custom_vjp    first derivatives, by the backward kernels
custom_jvp    derivatives of those, and of the forward pass beneath them, by the formula
custom_vmap   a mapped axis becomes more rows, or the kernels' batch axis
sharding      each device runs its shard
"""

from __future__ import annotations

import functools
import itertools
from collections.abc import Iterable
from typing import Any, NamedTuple, NoReturn

import jax
import jax.numpy as jnp
from jax.custom_derivatives import SymbolicZero
from jax.extend.core import Primitive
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
        name: _reverse_only_p.bind(array)
        if name in job.program.differentiable
        else jax.lax.stop_gradient(array)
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


@functools.partial(jax.custom_vjp, nondiff_argnums=(0, 1, 2))
def _first_order(job: Job, backend: str, readers: Readers, inputs: Arrays) -> Arrays:
    return for_readers(batchable(job, backend, inputs), readers)


# One call that `jit` has cached may be differentiated for some inputs here, and for others there. JAX then
# remembers only the latest tree of residuals, and which of those were inputs, and uses that for both. So
# neither may depend on which gradients are wanted. Only the residuals' shapes can say so.


@jax.tree_util.register_static
class Static(tuple):  # type: ignore[type-arg]
    """Plain values that ride along with the residuals, and are the same whichever gradients are wanted."""


def as_shape(flags: Iterable[bool]) -> jax.Array:
    """An empty residual, with the flags as its axes after the first."""
    return jnp.zeros((0, *map(int, flags)), bool)


def kept_if(needed: bool, array: jax.Array) -> jax.Array:
    """A residual that only some gradients need. It is never the array itself."""
    return jnp.copy(array) if needed else jax.lax.slice(array, [0] * array.ndim, [0] * array.ndim)


def _first_order_forward(job: Job, backend: str, readers: Readers, primals: Any) -> Any:
    inputs = {name: primal.value for name, primal in primals.items()}
    outputs = _higher_order(job_for(job.program, for_backward=True), backend, inputs)
    results = for_readers({name: outputs[name] for name in job.names}, readers)
    return results, keep(job.program, primals, outputs)


def keep(program: Program, primals: Any, outputs: Arrays) -> tuple[Static, jax.Array, Arrays]:
    """The residuals that `pull_back` takes."""
    arrays = {name: primal.value for name, primal in primals.items()} | outputs
    wanted = [name for name, primal in primals.items() if primal.perturbed]
    always, now, ever = (gradients.kept(program, names) for names in ([], wanted, primals))
    return (
        Static((name, str(primal.value.dtype)) for name, primal in primals.items()),
        as_shape(primal.perturbed for primal in primals.values()),
        {name: arrays[name] if name in always else kept_if(name in now, arrays[name]) for name in ever},
    )


def pull_back(job: Job, backend: str, readers: Readers, residuals: Any, cotangents: Arrays) -> tuple[Arrays]:
    dtypes, flags, kept = residuals
    wanted = dict(itertools.compress(dtypes, flags.shape[1:]))
    incoming: Arrays = {}
    for name in job.program.carriers:
        given = [
            a for n, a in cotangents.items() if n.rstrip(AGAIN) == name and not isinstance(a, SymbolicZero)
        ]
        incoming |= {name + AGAIN * count: gradient for count, gradient in enumerate(given)}
    found = {}
    if incoming and wanted:
        backward = gradients.Backward(job, wanted, incoming)

        def run(one: Job, inputs: Arrays) -> Arrays:
            return _higher_order(
                one._replace(over_gradient=readers.spare and "d_y" in inputs), backend, inputs
            )

        found = backward.gradients(run, NAMESPACE, kept, incoming)
    return ({name: found.get(name) for name, _ in dtypes},)


_first_order.defvjp(_first_order_forward, pull_back, symbolic_zeros=True)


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
        told, numbers = numbered(NAMESPACE, job, arrays[lead], rows, split=_sharding.may_split(arrays))
        arrays, is_mapped = arrays | vary(numbers, like=arrays), is_mapped | dict.fromkeys(numbers, False)
        wider, names = under_vmap(told, is_mapped)
        spread = {n: jnp.broadcast_to(arrays[n], (size, *arrays[n].shape)) for n in names if not is_mapped[n]}
        return batchable(wider, backend, {**arrays, **spread}), dict.fromkeys(job.names, True)

    return op(inputs)


# JAX refuses forward mode through a `custom_vjp`, without saying what to do. So inputs first pass an
# identity whose tangent vanishes when it is transposed, and speaks up if it is ever computed.


def _refuse(*arguments: Any, **keywords: Any) -> NoReturn:
    raise TypeError("xnorm's kernels serve reverse mode alone; for jvp or jacfwd, pass backend='native'")


_tangent_p = Primitive("xnorm_tangent")
_tangent_p.def_abstract_eval(lambda aval: aval)
_tangent_p.def_impl(_refuse)
mlir.register_lowering(_tangent_p, _refuse)
batching.fancy_primitive_batchers[_tangent_p] = _refuse
ad.deflinear2(_tangent_p, lambda cotangent, _: [cotangent])

_reverse_only_p = Primitive("xnorm_reverse_only")
_reverse_only_p.def_abstract_eval(lambda aval: aval)
_reverse_only_p.def_impl(lambda array: array)
mlir.register_lowering(_reverse_only_p, lambda context, array: [array])
batching.defvectorized(_reverse_only_p)
# The primal leaves it behind, since forward mode over reverse mode is served.
ad.primitive_jvps[_reverse_only_p] = lambda primals, tangents: (primals[0], _tangent_p.bind(tangents[0]))
