"""The public functions: the core's builders, for JAX."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp

from xnorm import Quant, Quantized, _dequantise, _ops
from xnorm._backend import check_backend
from xnorm._options import unpack_dropout
from xnorm._program import Arrays
from xnorm._request import Builder, Op, answer
from xnorm_jax._arrays import JAX, NAMESPACE
from xnorm_jax._call import call


def _unpack_dropout(name: str, dropout: Any, arrays: Arrays) -> float:
    p, seed = unpack_dropout(name, dropout, arrays), arrays.get("dropout.seed")
    if p and seed is None:
        raise ValueError(
            "dropout.seed must be an int, an int32 array or a key, got None: JAX has no global generator"
        )
    dtype, shape = getattr(seed, "dtype", None), getattr(seed, "shape", None)
    if dtype is not None and (
        jnp.issubdtype(dtype, jax.dtypes.prng_key) or (dtype == "uint32" and shape == (2,))
    ):
        bits = jax.random.bits(dropout.seed, (), "uint32")
        arrays["dropout.seed"] = jax.lax.bitcast_convert_type(bits, "int32")
    return p


def _function(build: Builder) -> Callable[..., Any]:
    op = Op(build, {}, Dropout=_unpack_dropout)

    def function(*arguments: Any, **keywords: Any) -> Any:
        return answer(*call(op, arguments, keywords))

    return op.publish(function, __name__, "ArrayLike")


rms_norm = _function(_ops.rms_norm)
layer_norm = _function(_ops.layer_norm)
rms_norm_gated = _function(_ops.rms_norm_gated)
layer_norm_gated = _function(_ops.layer_norm_gated)
add_rms_norm = _function(_ops.add_rms_norm)
add_layer_norm = _function(_ops.add_layer_norm)
l2_norm = _function(_ops.l2_norm)
rope = _function(_ops.rope)
activation = _function(_ops.activation)
glu = _function(_ops.glu)
geglu = _function(_ops.geglu)
swiglu = _function(_ops.swiglu)
quantize = _function(_ops.quantize)
route = _function(_ops.route)
dispatch = _function(_ops.dispatch)
combine = _function(_ops.combine)


def dequantize(q: Quantized, quant: Quant, dtype: Any, *, backend: str = "auto") -> jax.Array:
    check_backend(backend)
    return _dequantise.dequantise(NAMESPACE, JAX, q, quant, dtype)


dequantize.__doc__ = _dequantise.DOC
