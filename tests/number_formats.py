"""The number formats in NumPy, written from their definitions and not from the steps' formulas."""

import ml_dtypes
import numpy as np

F32 = np.float32


def as_bytes(values, dtype):
    limit = F32(ml_dtypes.finfo(dtype).max)
    return np.clip(values, -limit, limit).astype(dtype).view(np.uint8)


def per_block(x, rows, columns):
    """The largest size in each block, and a function that spreads such values over the elements."""
    down, across = np.arange(x.shape[0]) // rows, np.arange(x.shape[1]) // columns
    amax = np.zeros((-(-x.shape[0] // rows), -(-x.shape[1] // columns)), F32)
    np.maximum.at(amax, (down[:, None], across), np.abs(x))
    return amax, lambda scales: scales[down[:, None], across]


def packed(codes):
    codes = np.pad(codes, ((0, 0), (0, codes.shape[1] % 2)))
    return codes[:, 0::2] | codes[:, 1::2] << 4


def swizzled(scales):
    height, length = -(-scales.shape[0] // 128) * 128, -(-scales.shape[1] // 4) * 4
    flat, (r, c) = np.zeros(height * length, np.uint8), np.indices(scales.shape)
    flat[512 * (r // 128 * (length // 4) + c // 4) + 16 * (r % 32) + 4 * (r % 128 // 32) + c % 4] = scales
    return flat


def one_way(x, quant):
    """The values' bytes and the scales, which are bytes too unless they are fp32."""
    if quant.dtype in ("mxfp8", "mxfp4"):
        element = ml_dtypes.float8_e4m3fn if quant.dtype == "mxfp8" else ml_dtypes.float4_e2m1fn
        amax, spread = per_block(x, 1, 32)
        with np.errstate(divide="ignore"):
            exponent = np.ceil(np.log2(amax.astype(float) / float(ml_dtypes.finfo(element).max))).clip(-127)
        values = as_bytes(x / spread(np.where(exponent > -127, 2**exponent, 1)), element)
        scales = (exponent + 127).astype(np.uint8)
    elif quant.dtype == "nvfp4":
        amax, spread = per_block(x, 1, 16)
        scales = (amax / F32(6) / F32(quant.scale or 1)).clip(2**-6, 448).astype(ml_dtypes.float8_e4m3fn)
        each = spread(scales.astype(F32))
        q = x / each if quant.scale is None else x * (F32(1) / F32(quant.scale) / each)
        values, scales = as_bytes(q, ml_dtypes.float4_e2m1fn), scales.view(np.uint8)
    elif quant.scale is not None:
        return as_bytes(x / F32(quant.scale), ml_dtypes.float8_e4m3fn), np.array(quant.scale, F32)
    else:
        size = quant.group_size or x.shape[1]
        amax, spread = per_block(x, *(size if isinstance(size, tuple) else (1, size)))
        scales = np.maximum(amax, F32(quant._least_amax)) / F32(448)
        scales = (2 ** np.ceil(np.log2(scales.astype(float)))).astype(F32) if quant.power_of_two else scales
        values = as_bytes(x / spread(scales), ml_dtypes.float8_e4m3fn)
    return packed(values) if "fp4" in quant.dtype else values, swizzled(scales) if quant.swizzle else scales


def quantised(x, quant):
    """For a matrix in fp32: `one_way` of it, and of its transpose if that is asked for."""
    return [one_way(x, quant), *([one_way(x.T, quant)] if quant.transposed else [])]
