"""The public functions."""

from __future__ import annotations

from typing import Any

from jax.typing import ArrayLike, DTypeLike

from xnorm._checks import Options, results
from xnorm._quant import Quant
from xnorm_jax._call import call


def rms_norm(
    x: ArrayLike,
    weight: ArrayLike | None = None,
    bias: ArrayLike | None = None,
    *,
    eps: float = 1e-6,
    group_size: int | None = None,
    weight_offset: float = 0.0,
    x_bias: ArrayLike | None = None,
    out_dtype: DTypeLike | None = None,
    quant: Quant | None = None,
    backend: str = "auto",
) -> Any:
    """`x / sqrt(mean(x²) + eps) * (weight + weight_offset) + bias` over the last axis, in fp32.

    Args:
        x: An array of any number of leading axes.
        weight: A vector of the width or of `group_size`. None is a scale of 1.
        bias: Likewise.
        eps: Added to the variance.
        group_size: Take statistics per run of this many columns.
        weight_offset: Added to `weight` in fp32. Gemma uses 1.
        x_bias: A vector added to `x` first.
        out_dtype: The dtype of the result; by default that of `x`.
        quant: Quantise the result, and return an `xnorm.Quantized`.
        backend: "auto", "triton", "native" or "interpret".
    """
    options = Options("rms", backend, eps, group_size, weight_offset, out_dtype)
    arrays = {"x": x, "x_bias": x_bias, "weight": weight, "bias": bias}
    return results(*call(options, arrays, quant))


def layer_norm(
    x: ArrayLike,
    weight: ArrayLike | None = None,
    bias: ArrayLike | None = None,
    *,
    eps: float = 1e-6,
    group_size: int | None = None,
    weight_offset: float = 0.0,
    x_bias: ArrayLike | None = None,
    out_dtype: DTypeLike | None = None,
    quant: Quant | None = None,
    backend: str = "auto",
) -> Any:
    """`(x - mean) / sqrt(var + eps) * (weight + weight_offset) + bias`. Options are as in `rms_norm`."""
    options = Options("layer", backend, eps, group_size, weight_offset, out_dtype)
    arrays = {"x": x, "x_bias": x_bias, "weight": weight, "bias": bias}
    return results(*call(options, arrays, quant))


def rms_norm_gated(
    x: ArrayLike,
    weight: ArrayLike | None,
    z: ArrayLike | None,
    bias: ArrayLike | None = None,
    *,
    norm_before_gate: bool = True,
    activation: str = "silu",
    eps: float = 1e-6,
    group_size: int | None = None,
    weight_offset: float = 0.0,
    x_bias: ArrayLike | None = None,
    out_dtype: DTypeLike | None = None,
    quant: Quant | None = None,
    backend: str = "auto",
) -> Any:
    """`rms_norm(x) * act(z)`, or `rms_norm(x * act(z))` if not `norm_before_gate`.

    Qwen3-Next has the norm first, and Mamba-2 the gate. `activation` is "silu" or "sigmoid". With `z=None`
    there is no gate. Other options are as in `rms_norm`.
    """
    options = Options("rms", backend, eps, group_size, weight_offset, out_dtype, activation, norm_before_gate)
    arrays = {"x": x, "z": z, "x_bias": x_bias, "weight": weight, "bias": bias}
    return results(*call(options, arrays, quant))


def layer_norm_gated(
    x: ArrayLike,
    weight: ArrayLike | None,
    z: ArrayLike | None,
    bias: ArrayLike | None = None,
    *,
    norm_before_gate: bool = True,
    activation: str = "silu",
    eps: float = 1e-6,
    group_size: int | None = None,
    weight_offset: float = 0.0,
    x_bias: ArrayLike | None = None,
    out_dtype: DTypeLike | None = None,
    quant: Quant | None = None,
    backend: str = "auto",
) -> Any:
    """`rms_norm_gated`, with `layer_norm` as its norm."""
    options = Options(
        "layer", backend, eps, group_size, weight_offset, out_dtype, activation, norm_before_gate
    )
    arrays = {"x": x, "z": z, "x_bias": x_bias, "weight": weight, "bias": bias}
    return results(*call(options, arrays, quant))


def add_rms_norm(
    x: ArrayLike,
    residual: ArrayLike | None,
    weight: ArrayLike | None = None,
    bias: ArrayLike | None = None,
    *,
    residual_dtype: DTypeLike | None = None,
    eps: float = 1e-6,
    group_size: int | None = None,
    weight_offset: float = 0.0,
    x_bias: ArrayLike | None = None,
    out_dtype: DTypeLike | None = None,
    quant: Quant | None = None,
    backend: str = "auto",
) -> tuple[Any, Any]:
    """`(rms_norm(h), h)` for `h = x + residual`, rounded to `residual_dtype`.

    That dtype defaults to the promoted dtype of the two. Other options are as in `rms_norm`.
    """
    options = Options(
        "rms", backend, eps, group_size, weight_offset, out_dtype, add=True, residual_dtype=residual_dtype
    )
    arrays = {"x": x, "residual": residual, "x_bias": x_bias, "weight": weight, "bias": bias}
    return results(*call(options, arrays, quant))


def add_layer_norm(
    x: ArrayLike,
    residual: ArrayLike | None,
    weight: ArrayLike | None = None,
    bias: ArrayLike | None = None,
    *,
    residual_dtype: DTypeLike | None = None,
    eps: float = 1e-6,
    group_size: int | None = None,
    weight_offset: float = 0.0,
    x_bias: ArrayLike | None = None,
    out_dtype: DTypeLike | None = None,
    quant: Quant | None = None,
    backend: str = "auto",
) -> tuple[Any, Any]:
    """`add_rms_norm`, with `layer_norm` as its norm."""
    options = Options(
        "layer", backend, eps, group_size, weight_offset, out_dtype, add=True, residual_dtype=residual_dtype
    )
    arrays = {"x": x, "residual": residual, "x_bias": x_bias, "weight": weight, "bias": bias}
    return results(*call(options, arrays, quant))


def geglu(
    gate: ArrayLike,
    up: ArrayLike | None = None,
    *,
    approximate: str = "none",
    quant: Quant | None = None,
    backend: str = "auto",
) -> Any:
    """`gelu(gate) * up`; `approximate` is "none" or "tanh". With `up=None`, `gate` holds both halves."""
    options = Options("geglu", backend, activation=approximate)
    return results(*call(options, {"z": gate, "x": up}, quant))


def swiglu(
    gate: ArrayLike,
    up: ArrayLike | None = None,
    *,
    quant: Quant | None = None,
    backend: str = "auto",
) -> Any:
    """`silu(gate) * up`. With `up=None`, `gate` is a packed projection: first the gate, then up."""
    options = Options("swiglu", backend)
    return results(*call(options, {"z": gate, "x": up}, quant))
