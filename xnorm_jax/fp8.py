"""Training in fp8."""

from __future__ import annotations

import functools
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import ArrayLike

from xnorm import _backend, _values
from xnorm_jax import _dots, _mark

__all__ = ["dot"]

_DTYPES = ("bfloat16", "float16", "float32")


def dot(x: ArrayLike, w: ArrayLike, *, recipe: str = "rowwise", backend: str = "auto") -> jax.Array:
    """`x @ w`, with the result and both gradients from fp8 matmuls.

    Where the device has no fp8 matmul, the same quantised values are multiplied in fp32. The backward pass
    keeps fp8 copies of `x` and `w`, and not the arrays themselves. There is no second derivative.

    Args:
        x: `[..., K]`, with any number of tokens. The result has its dtype.
        w: `[K, N]`. It may have another dtype, as fp32 parameters do.
        recipe: "rowwise", where each factor has one scale for each run along the matmul's inner axis.
        backend: what runs the casts: "auto", "triton", "native" or "interpret".
    """
    _values.choice("recipe", recipe, ("rowwise",))  # XLA has no matmul with scales for blocks
    _backend.check_backend(backend)
    x, w = _checked("x", x), _checked("w", w)
    if w.ndim != 2:
        raise ValueError(f"w must be a matrix, got shape {w.shape}")
    if x.ndim == 0 or x.shape[-1] != w.shape[0]:
        raise ValueError(f"x must have shape [..., {w.shape[0]}], got {x.shape}")
    if x.size == 0 or w.size == 0:
        return x @ w.astype(x.dtype)
    return _dot(recipe, backend, x, w)


def _checked(name: str, value: Any) -> jax.Array:
    array = jnp.asarray(value) if isinstance(value, np.ndarray) or hasattr(value, "__jax_array__") else value
    if not isinstance(array, jax.Array):
        raise TypeError(f"{name} must be an array of this framework, got {type(value).__name__}")
    if str(array.dtype) not in _DTYPES:
        raise TypeError(f"{name} must be bfloat16, float16 or float32, got {array.dtype}")
    return array


@functools.partial(jax.jit, static_argnums=(0, 1))
def _dot(recipe: str, backend: str, x: jax.Array, w: jax.Array) -> jax.Array:
    _mark.leave_dot(recipe, backend, x, w)
    return _dots.dots(recipe, backend, x, [w])[0]
