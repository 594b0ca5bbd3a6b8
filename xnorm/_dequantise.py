"""From a `Quantized` back to floats, in any array library."""

from __future__ import annotations

import math
from typing import Any

from xnorm import _values
from xnorm._dtypes import BLOCK_FORMATS, FLOATS
from xnorm._program.checks import Framework, facts_of
from xnorm._program.formula import Array, Namespace
from xnorm._program.operands import Blocks, Shape
from xnorm._quant import Quant, Quantized, dtype_of, group_of
from xnorm._steps.block_scale import E2M1
from xnorm._steps.scaling import unswizzle

DOC = """`q.values * q.scale` in fp32, rounded to `dtype`, for any format and layout that `quant` describes.

    `q` may be either one of a transposed pair. `smooth` is not undone. This runs in the framework's own ops
    on every backend: it is for checking and for export, as a matmul takes the quantised arrays themselves.
    """


def dequantise(xp: Namespace, framework: Framework, q: Quantized, quant: Quant, dtype: Any) -> Array:
    if not isinstance(q, Quantized):
        raise TypeError(f"q must be an xnorm.Quantized, got {type(q).__name__}")
    _values.instance("quant", quant, Quant)
    name = dtype_of(quant)
    dtype = _values.dtype("dtype", framework.dtype_name(dtype) or dtype, FLOATS)
    stored = {"mxfp8": "float8_e4m3fn", "mxfp4": "uint8", "nvfp4": "uint8"}.get(name, name)
    if (found := facts_of(framework, "q.values", q.values).dtype) != stored:
        raise TypeError(f"q.values must have dtype {stored} for this quant, got {found}")
    scale_shape = facts_of(framework, "q.scale", q.scale).shape

    values = _unpacked(xp, q.values) if stored == "uint8" else xp.cast(q.values, "float32")
    scale = xp.cast(q.scale, "float32")
    if quant.scale is not None and name not in BLOCK_FORMATS:
        if math.prod(scale_shape) != 1:
            raise ValueError(f"q.scale must have one element for this quant, got shape {scale_shape}")
        return xp.cast(values * scale.reshape(()), dtype)

    *leading, width = values.shape
    rows, columns = (1, BLOCK_FORMATS[name]) if name in BLOCK_FORMATS else group_of(quant)
    count, length = math.prod(leading), (width + columns - 1) // columns if columns else 1
    expected = (*leading, length)
    if rows > 1 or quant.swizzle:
        expected = Blocks(rows, columns or 1, swizzled=bool(quant.swizzle)).shape((count,), width)
    if scale_shape != expected and _may_be_padded(xp, q, name, expected):
        scale = scale[..., xp.count(scale, expected[-1:])]
    elif scale_shape != expected:
        raise ValueError(f"q.scale must have shape {expected} for this quant, got {scale_shape}")
    if quant.swizzle:
        scale = unswizzle(scale, count, length)
    if rows > 1:
        scale = _each(xp, scale.mT, rows, count).mT
    if quant.scale is not None:
        scale = scale * (quant.scale.reshape(()) if hasattr(quant.scale, "reshape") else quant.scale)
    scale = scale.reshape((*leading, length))
    return xp.cast(values * (_each(xp, scale, columns, width) if columns else scale), dtype)


def _may_be_padded(xp: Namespace, q: Quantized, name: str, expected: Shape) -> bool:
    """Whether the scales may have the expected shape, under another symbol for the length of the last axis.

    Four bits round a symbolic width up to an even one. JAX cannot tell that it then has as many blocks.
    """
    return (
        not isinstance(q.values.shape[-1], int)
        and (name, xp.dtype(q.scale)) in (("mxfp4", "float8_e8m0fnu"), ("nvfp4", "float8_e4m3fn"))
        and len(q.scale.shape) == len(expected)
        and tuple(q.scale.shape[:-1]) == expected[:-1]
    )


def _each(xp: Namespace, array: Array, times: int, length: int) -> Array:
    """Each element of the last axis so many times, up to this length."""
    repeated = xp.repeat(array[..., None], times)
    return repeated.reshape((*array.shape[:-1], array.shape[-1] * times))[..., :length]


def _unpacked(xp: Namespace, packed: Array) -> Array:
    pairs = xp.cast(packed, "int32")[..., None]
    codes = xp.join([pairs & 15, pairs >> 4]).reshape((*packed.shape[:-1], 2 * packed.shape[-1]))
    size = xp.cast(codes & 7, "float32") / 2
    for code in range(5, len(E2M1)):  # up to here, the steps are halves
        size = xp.where(codes & 7 == code, E2M1[code], size)
    return xp.where(codes >= 8, -size, size)
