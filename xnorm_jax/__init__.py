"""Fused norms and gated activations for JAX. See also `xnorm_jax.nnx`, `.linen` and `.pallas`."""

from xnorm_jax._bridge import from_torch, wrap_torch
from xnorm_jax._functions import (
    add_layer_norm,
    add_rms_norm,
    geglu,
    layer_norm,
    layer_norm_gated,
    rms_norm,
    rms_norm_gated,
    swiglu,
)

__all__ = [
    "add_layer_norm",
    "add_rms_norm",
    "from_torch",
    "geglu",
    "layer_norm",
    "layer_norm_gated",
    "rms_norm",
    "rms_norm_gated",
    "swiglu",
    "wrap_torch",
]
