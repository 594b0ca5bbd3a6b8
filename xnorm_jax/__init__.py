"""Fused norms and gated activations for JAX. See also `xnorm_jax.nnx`, `.linen` and `.pallas`."""

from xnorm_jax import fp8
from xnorm_jax._bridge import from_torch, wrap_torch
from xnorm_jax._functions import (
    activation,
    add_layer_norm,
    add_rms_norm,
    combine,
    dequantize,
    dispatch,
    geglu,
    glu,
    l2_norm,
    layer_norm,
    layer_norm_gated,
    quantize,
    rms_norm,
    rms_norm_gated,
    rope,
    route,
    swiglu,
)
from xnorm_jax._fuse import explain, fuse

__all__ = [
    "activation",
    "add_layer_norm",
    "add_rms_norm",
    "combine",
    "dequantize",
    "dispatch",
    "explain",
    "fp8",
    "from_torch",
    "fuse",
    "geglu",
    "glu",
    "l2_norm",
    "layer_norm",
    "layer_norm_gated",
    "quantize",
    "rms_norm",
    "rms_norm_gated",
    "rope",
    "route",
    "swiglu",
    "wrap_torch",
]
