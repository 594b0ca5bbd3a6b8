"""JAX's arrays, as the core sees them."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax

from xnorm._dtypes import NUMBERS, number_dtype
from xnorm._program import Arrays, Job, formula
from xnorm._program.checks import Facts, Framework
from xnorm._values import numpy_dtype_name


def _facts(value: Any) -> Facts | None:
    return Facts(tuple(value.shape), str(value.dtype), None) if isinstance(value, jax.Array) else None


JAX = Framework(_facts, numpy_dtype_name)


@functools.partial(jax.custom_jvp, nondiff_argnums=(1,))
def _rounded(array: jax.Array, dtype: str) -> jax.Array:
    # XLA may drop a cast there and back, as "excess precision". It keeps `reduce_precision`.
    narrowed = array.astype(dtype).astype(array.dtype)
    bits = jnp.finfo(dtype).nmant
    if bits >= jnp.finfo(array.dtype).nmant:
        return array
    return lax.reduce_precision(narrowed, jnp.finfo(array.dtype).nexp, bits)


_rounded.defjvp(lambda dtype, primals, tangents: (_rounded(primals[0], dtype), tangents[0]))


def _amax(array: jax.Array) -> jax.Array:
    # XLA's vectorised maximum on the CPU can lose a NaN.
    return jnp.where(jnp.isnan(array).any(-1, keepdims=True), jnp.nan, array.max(-1, keepdims=True))


def _differentiated_as(plain: Callable[..., Any], careful: Callable[..., Any], array: jax.Array) -> Any:
    function = jax.custom_jvp(plain)
    function.defjvp(functools.partial(jax.jvp, careful))
    return function(array)


def as_array(number: float) -> jax.Array:
    return jnp.asarray(number, NUMBERS[str(number_dtype(number))])


NAMESPACE = formula.Namespace(
    dtype=lambda a: str(a.dtype),
    cast=lambda a, dtype: a.astype(dtype),
    rounded=_rounded,
    sum=lambda a: a.sum(-1, keepdims=True),
    amax=_amax,
    repeat=jnp.tile,
    join=lambda arrays: jnp.concatenate(arrays, -1),
    pad=lambda a, rows, columns: jnp.pad(a, [*[(0, 0)] * (a.ndim - 2), (0, rows), (0, columns)]),
    divide=lambda a, b: jnp.divide(*lax.optimization_barrier(jnp.broadcast_arrays(a, b))),
    signbit=jnp.signbit,
    e8m0=lambda byte: byte.astype(jnp.uint8).view(jnp.float8_e8m0fnu),
    take=lambda a, numbers: jnp.take_along_axis(a, numbers, -2, mode="clip"),
    order=lambda a: jnp.argsort(a, -1, stable=True).astype(jnp.int32),
    tally=lambda a, count: jnp.vectorize(functools.partial(jnp.bincount, length=count), signature="(n)->(m)")(
        a
    ),
    count=lambda like, shape: lax.iota(jnp.int32, math.prod(shape)).reshape(shape),
    full=lambda like, number: as_array(number),
    word=lambda a: a.astype(jnp.uint32),
    rsqrt=lax.rsqrt,
    sigmoid=lax.logistic,
    erfc=lax.erfc,
    rint=jnp.rint,
    clip=jnp.clip,
    where=jnp.where,
    frexp=jnp.frexp,
    stop_gradient=lax.stop_gradient,
    differentiated_as=_differentiated_as,
    vjp=jax.vjp,
)


def vary(arrays: Arrays, like: Arrays) -> Arrays:
    """Inside `shard_map`, mark arrays as differing over every mesh axis that one of `like` differs over."""

    def varying(array: jax.Array) -> frozenset[str]:
        return jax.typeof(array).manual_axis_type.varying

    axes: frozenset[str] = frozenset().union(*map(varying, like.values()))
    missing = {name: tuple(sorted(axes - varying(array))) for name, array in arrays.items()}
    return {
        name: lax.pcast(a, missing[name], to="varying") if missing[name] else a for name, a in arrays.items()
    }


def by_formula(job: Job, inputs: Arrays) -> Arrays:
    """Run a job in JAX's own ops."""
    return formula.run(NAMESPACE, job, inputs)
