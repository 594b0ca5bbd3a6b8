"""`wrap_torch`: a PyTorch function and its gradient, as a pair of callbacks under `custom_vjp`."""

from __future__ import annotations

import functools
from collections.abc import Callable
from dataclasses import dataclass
from itertools import compress
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.custom_derivatives import SymbolicZero

from xnorm._interop import Bridge, trees
from xnorm_jax._bridge.call import Call, not_repeatable
from xnorm_jax._bridge.callback import call_torch, varying_like


def wrap(bridge: Bridge, fn: Callable[..., Any], out_type: Any) -> Callable[..., Any]:
    @functools.partial(jax.jit, static_argnums=0)  # so that an eager call compiles once, not every time
    def run(arguments: trees.Skeleton, inputs: list[jax.Array]) -> tuple[list[jax.Array], _Results]:
        call = Call(bridge, fn, arguments, inputs, out_type)
        # Outside the custom gradient, this has JAX sum a replicated input's gradient over the shards.
        inputs = varying_like(inputs, inputs)
        return _differentiable(call)(*inputs), _Results(call.results)

    @functools.wraps(fn, updated=())
    def wrapped(*args: Any, **kwargs: Any) -> Any:
        inputs, arguments = trees.split(jax, (args, kwargs), _is_array)
        arguments.require_hashable()
        outputs, results = run(arguments, inputs)
        return results.skeleton.fill(outputs)

    return wrapped


@jax.tree_util.register_static
@dataclass(frozen=True, eq=False)
class _Results:
    """Carries the results' nesting out of `jit`."""

    skeleton: trees.Skeleton


def _is_array(leaf: Any) -> bool:
    return isinstance(leaf, jax.Array | np.ndarray)


def _differentiable(call: Call) -> Callable[..., list[jax.Array]]:
    @jax.custom_vjp
    def op(*inputs: jax.Array) -> list[jax.Array]:
        return call_torch(call.forward, call.out_types, *inputs)

    def op_fwd(*primals: Any) -> tuple[list[jax.Array], tuple[list[Any], list[Any]]]:
        # The residuals are the inputs alone. JAX may drop, repeat or batch either pass, so PyTorch's graph
        # cannot be kept from one to the other.
        varied = [primal.value if primal.perturbed else None for primal in primals]
        fixed = [None if primal.perturbed else primal.value for primal in primals]
        return op(*(primal.value for primal in primals)), (varied, fixed)

    def op_bwd(residuals: tuple[list[Any], list[Any]], cotangents: list[Any]) -> tuple[Any, ...]:
        if call.random_op:
            raise not_repeatable(call.random_op)
        varied, fixed = residuals
        inputs = [y if x is None else x for x, y in zip(varied, fixed, strict=True)]
        wanted = [x is not None and _is_inexact(x) for x in varied]
        grads = [None if isinstance(ct, SymbolicZero) or not _is_inexact(ct) else ct for ct in cotangents]
        backward = functools.partial(call.backward, wanted)
        input_grads = iter(call_torch(backward, list(compress(inputs, wanted)), inputs, grads))
        return tuple(next(input_grads) if want else None for want in wanted)

    op.defvjp(op_fwd, op_bwd, symbolic_zeros=True)
    return op


def _is_inexact(array: Any) -> bool:
    return jnp.issubdtype(array.dtype, jnp.inexact)
