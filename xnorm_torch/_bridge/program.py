"""The JAX half of `wrap_jax`: a function as two jitted programs, forward and backward."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from itertools import compress
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from xnorm._interop import trees


@jax.tree_util.register_static
@dataclass(frozen=True, eq=False)
class Trace:
    """What tracing the forward found out. It leaves `jit` as a static result, and so is cached with it."""

    results: trees.Skeleton
    differentiable: tuple[bool, ...]  # per output
    # The residuals, as indices into (*inputs, *outputs, *extras). XLA would copy an input or an output that
    # a program returned once more as a residual, so only the others are returned, as `extras`.
    residuals: tuple[int, ...] = ()
    # (residuals, a gradient or None per differentiable output) -> a gradient per wanted input
    backward: Callable[..., list[jax.Array]] | None = None


def jit_forward(fn: Callable[..., Any]) -> Callable[..., tuple[list[jax.Array], list[jax.Array], Trace]]:
    """`fn` as `(arguments, wanted, inputs) -> (outputs, extras, trace)`; `wanted` inputs get gradients."""

    def forward(
        arguments: trees.Skeleton, wanted: tuple[int, ...], inputs: list[jax.Array]
    ) -> tuple[list[jax.Array], list[jax.Array], Trace]:
        def run(*primals: jax.Array) -> tuple[list[jax.Array], tuple[list[jax.Array], Trace]]:
            replaced = dict(zip(wanted, primals, strict=True))
            args, kwargs = arguments.fill(replaced.get(i, array) for i, array in enumerate(inputs))
            outputs, results = trees.split(jax, fn(*args, **kwargs), is_array)
            trace = Trace(results, tuple(jnp.issubdtype(y.dtype, jnp.inexact) for y in outputs))
            return list(compress(outputs, trace.differentiable)), (outputs, trace)

        if not wanted:
            outputs, trace = run()[1]
            return outputs, [], trace

        primals = [inputs[i] for i in wanted]
        _, linear, (outputs, trace) = jax.linearize(run, *primals, has_aux=True)
        residuals, linear_structure = jax.tree.flatten(linear)
        known = {id(array): i for i, array in enumerate((*inputs, *outputs))}
        extras = list({id(array): array for array in residuals if id(array) not in known}.values())
        known |= {id(array): len(inputs) + len(outputs) + i for i, array in enumerate(extras)}
        types = [jax.ShapeDtypeStruct(primal.shape, primal.dtype) for primal in primals]
        backward = jax.jit(functools.partial(_transpose, linear_structure, types))
        return (
            outputs,
            extras,
            replace(trace, residuals=tuple(known[id(r)] for r in residuals), backward=backward),
        )

    return jax.jit(forward, static_argnums=(0, 1))


def is_array(leaf: Any) -> bool:
    return isinstance(leaf, jax.Array | np.ndarray)


def _transpose(
    linear_structure: Any, types: Sequence[Any], residuals: Sequence[Any], grads: Sequence[jax.Array | None]
) -> list[jax.Array]:
    """Pull back the gradients that came. Zeros in place of the others would turn an infinity into NaN."""
    linear = linear_structure.unflatten(residuals)
    used = [grad is not None for grad in grads]
    pullback = jax.linear_transpose(lambda *tangents: list(compress(linear(*tangents), used)), *types)
    # For complex numbers, one framework's gradient is the conjugate of the other's.
    return [jnp.conj(grad) for grad in pullback([jnp.conj(grad) for grad in grads if grad is not None])]
