"""A linear layer whose three matmuls run in fp8.

It is one registered op in Dynamo's graph, where the recogniser reads it as a matmul. AOTAutograd traces
through it, down to its casts and products.
"""

from __future__ import annotations

from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from xnorm import Quant, Quantized, _ops, _values
from xnorm._backend import check_backend
from xnorm._program import forward_job
from xnorm._recipes import RECIPES
from xnorm._request import Op, answer
from xnorm_torch import _op, _private
from xnorm_torch._call import program_of
from xnorm_torch._functions import quantize
from xnorm_torch.fp8._matmul import ALIGNMENT, BLOCK, has_fp8, matmul

NAME = "xnorm::fp8_linear"

DTYPES = (torch.bfloat16, torch.float16, torch.float32)

_QUANTIZE = Op(_ops.quantize, {})
_ONE_WAY = {name: replace(recipe.weight, transposed=False) for name, recipe in RECIPES.items()}


def linear(
    x: Tensor, weight: Tensor, bias: Tensor | None = None, *, recipe: str = "rowwise", backend: str = "auto"
) -> Tensor:
    """`torch.nn.functional.linear`, with the output and both gradients from fp8 matmuls.

    Where the device has no fp8 matmul, the same quantised values are multiplied in fp32.

    Args:
        x: `[..., K]`, with any number of tokens.
        weight: `[N, K]`. Both are multiples of 16, or of 128 in the blockwise recipe.
        bias: `[N]`. It is not quantised.
        recipe: "rowwise" or "blockwise".
        backend: what runs the casts: "auto", "triton", "native" or "interpret".
    """
    check_options(recipe, backend)
    if _private.transforming():
        raise RuntimeError("an fp8 linear runs under neither torch.func nor forward-mode AD")
    dtype = _checked_dtype(x, weight, bias, recipe)
    y = torch.ops.xnorm.fp8_linear.default(x, weight, dtype, recipe, backend)
    return y if bias is None else y + bias.to(dtype)


def check_options(recipe: str, backend: str) -> None:
    _values.choice("recipe", recipe, tuple(RECIPES))
    check_backend(backend)


def multiple_for(recipe: str) -> int:
    """What both of a weight's sizes must be a multiple of."""
    return BLOCK if _has_blocks(recipe) else ALIGNMENT


def fits(weight: Tensor, recipe: str) -> bool:
    return weight.ndim == 2 and all(size > 0 and size % multiple_for(recipe) == 0 for size in weight.shape)


def _has_blocks(recipe: str) -> bool:
    return RECIPES[recipe].rows.group_size is not None


def _checked_dtype(x: Tensor, weight: Tensor, bias: Tensor | None, recipe: str) -> torch.dtype:
    """That of the result."""
    arrays = {"x": x, "weight": weight} | ({} if bias is None else {"bias": bias})
    for name, a in arrays.items():
        if not isinstance(a, Tensor) or type(a).__name__ == "DTensor":
            raise TypeError(f"{name} must be a plain tensor, got {type(a).__name__}")
        if a.is_nested or a.layout != torch.strided:
            raise TypeError(f"{name} must be a plain tensor, got a nested or sparse one")
        if a.dtype not in DTYPES:
            raise TypeError(f"{name} must be bfloat16, float16 or float32, got {a.dtype}")
        if a.device != x.device:
            raise ValueError(f"{name} must be on the device of x, {x.device}, got {a.device}")
    if not fits(weight, recipe):
        raise ValueError(
            f"weight must be a matrix whose sizes are multiples of {multiple_for(recipe)} in the {recipe} "
            f"recipe, got shape {tuple(weight.shape)}"
        )
    if x.ndim == 0 or x.shape[-1] != weight.shape[1]:
        raise ValueError(f"x must have shape [..., {weight.shape[1]}], got {tuple(x.shape)}")
    if bias is not None and bias.shape != weight.shape[:1]:
        raise ValueError(f"bias must have shape [{weight.shape[0]}], got {tuple(bias.shape)}")

    if x.device.type != "meta" and torch.is_autocast_enabled(x.device.type):
        return torch.get_autocast_dtype(x.device.type)
    for name, a in arrays.items():
        if a.dtype != x.dtype:
            raise TypeError(f"{name} must have the dtype of x, {x.dtype}, outside autocast, got {a.dtype}")
    return x.dtype


def _run(x: Tensor, weight: Tensor, dtype: torch.dtype, recipe: str, backend: str) -> Tensor:
    if backend == "auto" and not has_fp8(x.device) and not (x.is_cuda and torch.version.hip):
        backend = "native"  # for an older NVIDIA GPU, Triton has no e4m3
    rows = x.to(dtype).reshape(-1, weight.shape[1])
    trains_weight = torch.is_grad_enabled() and weight.requires_grad
    y = _Product.apply(rows, weight, recipe, backend, trains_weight)
    return _private.reshaped_as_new(y, [*x.shape[:-1], weight.shape[0]])


def _cast(matrix: Tensor, quant: Quant, backend: str) -> tuple[Quantized, Any]:
    """The matrix, and its transpose if `quant` asks for that."""
    if backend == "native" and _private.watched():
        # As one op. Inductor takes minutes over the formula on a CPU, and has no e4m3 for an older GPU.
        program, inputs = program_of(_QUANTIZE, x=matrix.detach().contiguous(), quant=quant)
        result = answer(program, _op.call(forward_job(program, for_backward=False), backend, inputs))
    else:
        result = quantize(matrix.detach(), quant, backend=backend)
    return result if quant.transposed else (result, None)


class _Product(torch.autograd.Function):
    """It keeps the transpose of `x` in fp8, but casts the weight anew in the backward pass.

    A kept copy would take a byte for each parameter. Under FSDP every rank would hold all of those bytes.
    """

    @staticmethod
    def forward(
        ctx: Any, x: Tensor, weight: Tensor, recipe: str, backend: str, trains_weight: bool
    ) -> Tensor:
        casts, blocks = RECIPES[recipe], _has_blocks(recipe)
        rows, columns = _cast(x, casts.both if trains_weight else casts.rows, backend)
        kept = (columns.values, columns.scale) if trains_weight else ()
        ctx.save_for_backward(weight if ctx.needs_input_grad[0] else None, *kept)
        ctx.options = recipe, backend, x.dtype, weight.dtype
        return matmul(rows, _cast(weight, _ONE_WAY[recipe], backend)[0], x.dtype, blocks=blocks, fast=True)

    @staticmethod
    def backward(ctx: Any, dy: Tensor) -> Any:
        if torch.is_grad_enabled():
            raise RuntimeError("an fp8 linear has no second derivative, so create_graph=True is refused")
        (recipe, backend, x_dtype, weight_dtype), (weight, *kept) = ctx.options, ctx.saved_tensors
        casts, blocks = RECIPES[recipe], _has_blocks(recipe)
        rows, columns = _cast(dy, casts.both if kept else casts.rows, backend)
        dx = d_weight = None
        if weight is not None:
            dx = matmul(rows, _cast(weight, casts.weight, backend)[1], x_dtype, blocks=blocks)
        if kept:
            d_weight = matmul(columns, Quantized(kept[0], kept[1], None), weight_dtype, blocks=blocks)
        return dx, d_weight, None, None, None


torch.library.define(NAME, "(Tensor x, Tensor weight, ScalarType dtype, str recipe, str backend) -> Tensor")
torch.library.impl(NAME, "CompositeImplicitAutograd", _run)
