"""What the NNX and Linen layers share: which of Flax's options the ops serve, and Flax's dtypes."""

from __future__ import annotations

from collections.abc import Iterable
from typing import Any

import jax.numpy as jnp
from jax import Array

from xnorm._checks import check_backend
from xnorm._spec import FLOAT_DTYPES
from xnorm_jax._functions import layer_norm_gated, rms_norm_gated

_FLOATS = tuple(map(jnp.dtype, FLOAT_DTYPES))


def result_dtype(layer: Any, *arrays: Array | None) -> jnp.dtype:
    """Flax's promotion: the layer's `dtype`, or else that of its inputs and parameters together."""
    if layer.dtype is not None:
        return jnp.result_type(layer.dtype)
    dtype = jnp.result_type(*(array for array in arrays if array is not None))
    return dtype if jnp.issubdtype(dtype, jnp.inexact) else jnp.promote_types(dtype, jnp.float32)


def needs_flax(layer: Any, x: Array, mask: Array | None) -> bool:
    """Whether this call is left to Flax's own code. It is an error if the layer asked for the kernels."""
    if check_backend(layer.backend) not in ("auto", "native"):
        require_served(layer, x, mask, f" with backend={layer.backend!r}")
    return _obstacle(layer, x, mask) is not None


def require_served(layer: Any, x: Array, mask: Array | None = None, context: str = "") -> None:
    if obstacle := _obstacle(layer, x, mask):
        raise ValueError(f"{type(layer).__name__}{context} got {obstacle}")


def _obstacle(layer: Any, x: Array, mask: Array | None) -> str | None:
    if mask is not None:
        return "a mask; expected mask=None"
    if layer.axis_name is not None:
        return f"axis_name={layer.axis_name!r}; expected None"
    if not getattr(layer, "force_float32_reductions", True):  # Linen alone has it
        return "force_float32_reductions=False; expected True"
    for name in ("reduction_axes", "feature_axes"):
        axes = getattr(layer, name)
        given = set(axes) if isinstance(axes, Iterable) else {axes}
        if not given or not given <= {-1, x.ndim - 1}:
            return f"{name}={axes!r}; expected the last axis alone"
    if jnp.iscomplexobj(x):
        return f"x of dtype {x.dtype}; expected a real dtype"
    for name in ("dtype", "param_dtype"):
        if (dtype := getattr(layer, name)) is not None and jnp.dtype(dtype) not in _FLOATS:
            return f"{name}={jnp.dtype(dtype)}; expected one of {', '.join(map(str, _FLOATS))}"
    return None


def gate_options(layer: Any) -> dict[str, Any]:
    return {name: getattr(layer, name) for name in ("group_size", "norm_before_gate", "activation")}


def normalise(
    layer: Any,
    x: Array,
    z: Array | None,
    scale: Array | None,
    bias: Array | None,
    *,
    centre: bool,
    dtype: jnp.dtype,
    **options: Any,
) -> Array:
    """The layer's op. Unlike Flax it widens no input first: the op reads any mix of floats as it is."""

    def readable(array: Any) -> Any:
        if array is None or (array.dtype in _FLOATS and dtype != jnp.float64):
            return array
        return array.astype(jnp.promote_types(dtype, jnp.float32))

    op = layer_norm_gated if centre else rms_norm_gated
    arrays = map(readable, (x, scale, z, bias))
    return op(*arrays, eps=layer.epsilon, out_dtype=dtype, backend=layer.backend, **options)
