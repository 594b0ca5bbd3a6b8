"""The LayerNorm of AMD's AITER. Outputs are the caller's, and `out`'s dtype picks int8 or fp8."""

from __future__ import annotations

import math
from typing import Any

import torch
from torch import Tensor

from xnorm import _checks, _quant
from xnorm_torch import _arrays, _functions

__all__ = [
    "layer_norm",
    "layernorm2d_fwd_with_add",
    "layernorm2d_fwd_with_add_dynamicquant",
    "layernorm2d_fwd_with_add_smoothquant",
    "layernorm2d_fwd_with_dynamicquant",
    "layernorm2d_fwd_with_smoothquant",
]


def layer_norm(
    input: Tensor, weight: Tensor, bias: Tensor, eps: float = 1e-5, x_bias: Tensor | None = None
) -> Tensor:
    return _functions.layer_norm(input, weight, bias, eps=eps, x_bias=x_bias)


def layernorm2d_fwd_with_add(
    out: Tensor,
    input: Tensor,
    residual_in: Tensor,
    residual_out: Tensor,
    weight: Tensor,
    bias: Tensor,
    epsilon: float,
    x_bias: Tensor | None = None,
) -> Tensor:
    """Write the norm of `input + residual_in` and that sum. Gradients flow through both. Returns `out`."""
    options: dict[str, Any] = {"eps": epsilon, "x_bias": x_bias, "out_dtype": out.dtype}
    options["residual_dtype"] = residual_out.dtype
    buffers: dict[str, Any] = {"out": out, "residual_out": residual_out}
    tensors = (input, residual_in, weight, bias, x_bias, out, residual_out)
    if not (torch.is_grad_enabled() and any(getattr(tensor, "requires_grad", False) for tensor in tensors)):
        return _functions.add_layer_norm(input, residual_in, weight, bias, **options, **buffers)[0]

    for name, buffer in buffers.items():
        _checks.check_like(_arrays.TORCH, name, buffer, _checks.Facts(tuple(input.shape), None, input.device))
    results = _functions.add_layer_norm(input, residual_in, weight, bias, **options)
    for buffer, result in zip(buffers.values(), results, strict=True):
        if buffer.grad_fn is not None and buffer._base is None:
            buffer.detach_()  # a buffer in its second use must not drag the first one's graph along
        buffer.copy_(result)
    return out


def layernorm2d_fwd_with_dynamicquant(
    out: Tensor,
    input: Tensor,
    yscale: Tensor,
    weight: Tensor,
    bias: Tensor,
    epsilon: float = 1e-5,
    x_bias: Tensor | None = None,
) -> None:
    _quantised(out, input, None, None, None, yscale, weight, bias, epsilon, x_bias)


def layernorm2d_fwd_with_smoothquant(
    out: Tensor,
    input: Tensor,
    xscale: Tensor,
    yscale: Tensor,
    weight: Tensor,
    bias: Tensor,
    epsilon: float = 1e-5,
    x_bias: Tensor | None = None,
) -> None:
    _quantised(out, input, None, None, xscale, yscale, weight, bias, epsilon, x_bias)


def layernorm2d_fwd_with_add_dynamicquant(
    out: Tensor,
    input: Tensor,
    residual_in: Tensor,
    residual_out: Tensor,
    yscale: Tensor,
    weight: Tensor,
    bias: Tensor,
    epsilon: float = 1e-5,
    x_bias: Tensor | None = None,
) -> None:
    _quantised(out, input, residual_in, residual_out, None, yscale, weight, bias, epsilon, x_bias)


def layernorm2d_fwd_with_add_smoothquant(
    out: Tensor,
    input: Tensor,
    residual_in: Tensor,
    residual_out: Tensor,
    xscale: Tensor,
    yscale: Tensor,
    weight: Tensor,
    bias: Tensor,
    epsilon: float = 1e-5,
    x_bias: Tensor | None = None,
) -> None:
    _quantised(out, input, residual_in, residual_out, xscale, yscale, weight, bias, epsilon, x_bias)


@torch.no_grad()
def _quantised(
    out: Tensor,
    x: Tensor,
    residual: Tensor | None,
    residual_out: Tensor | None,
    xscale: Tensor | None,
    yscale: Tensor,
    weight: Tensor,
    bias: Tensor,
    eps: float,
    x_bias: Tensor | None,
) -> None:
    rows = math.prod(x.shape[:-1])
    shape = (*x.shape[:-1], 1) if getattr(yscale, "ndim", 1) == x.ndim > 1 else (rows,)
    _checks.check_like(_arrays.TORCH, "yscale", yscale, _checks.Facts(shape, "float32", x.device))
    options: dict[str, Any] = {"eps": eps, "x_bias": x_bias, "quant": _quant.Quant(out.dtype, smooth=xscale)}
    options.update(out=out, scale_out=yscale.view(*x.shape[:-1], 1))
    if residual_out is None:
        _functions.layer_norm(x, weight, bias, **options)
    else:
        options.update(residual_out=residual_out, residual_dtype=residual_out.dtype)
        _functions.add_layer_norm(x, residual, weight, bias, **options)
