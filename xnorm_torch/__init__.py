"""Fused norms and gated activations for PyTorch."""

from xnorm_torch import _first_op, fp8  # noqa: F401  (importing the first registers its op)
from xnorm_torch._bridge import from_jax, wrap_jax
from xnorm_torch._compiler import explain
from xnorm_torch._functions import (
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
from xnorm_torch._layers import LayerNorm, LayerNormGated, RMSNorm, RMSNormGated
from xnorm_torch._patch import patch

__all__ = [
    "LayerNorm",
    "LayerNormGated",
    "RMSNorm",
    "RMSNormGated",
    "activation",
    "add_layer_norm",
    "add_rms_norm",
    "combine",
    "dequantize",
    "dispatch",
    "explain",
    "fp8",
    "from_jax",
    "geglu",
    "glu",
    "l2_norm",
    "layer_norm",
    "layer_norm_gated",
    "patch",
    "quantize",
    "rms_norm",
    "rms_norm_gated",
    "rope",
    "route",
    "swiglu",
    "wrap_jax",
]
