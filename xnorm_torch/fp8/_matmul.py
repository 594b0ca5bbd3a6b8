"""The product of two quantised matrices, as one registered op.

Compilers do not look inside it. So its padding puts no guard on the number of tokens, and nothing can change
the strides that PyTorch's matmul insists on.
"""

from __future__ import annotations

import functools

import torch
from torch import Tensor
from torch.nn import functional
from torch.nn.functional import ScalingType

from xnorm import Quant, Quantized
from xnorm_torch._functions import dequantize

NAME = "xnorm::scaled_matmul"

BLOCK = 128
ALIGNMENT = 16  # of both axes of the second factor, in any recipe
SCALES_ALIGNMENT = 4  # of the innermost axis of an array of block scales


def matmul(a: Quantized, b: Quantized, dtype: torch.dtype, *, blocks: bool, fast: bool = False) -> Tensor:
    """`a @ b.T`. Each has a scale for each row, or with `blocks`, for each group or tile.

    With `fast`, a GPU may keep its sums in fewer bits than fp32 has.
    """
    return torch.ops.xnorm.scaled_matmul.default(a.values, a.scale, b.values, b.scale, dtype, blocks, fast)


@functools.cache
def is_hopper(device: torch.device) -> bool:
    """With a cuBLAS that takes these scales. Only that has block scales, and results in fp32."""
    cuda = tuple(map(int, str(torch.version.cuda).split(".")))
    return torch.cuda.get_device_capability(device)[0] == 9 and cuda >= (12, 9)


@functools.cache
def has_fp8(device: torch.device) -> bool:
    nvidia = device.type == "cuda" and torch.cuda.is_available() and not torch.version.hip
    return nvidia and torch.cuda.get_device_capability(device) >= (8, 9)


def _real(
    a: Tensor, a_scale: Tensor, b: Tensor, b_scale: Tensor, dtype: torch.dtype, blocks: bool, fast: bool
) -> Tensor:
    if not a.numel():
        return a.new_zeros(len(a), len(b), dtype=dtype)
    if has_fp8(a.device) and not blocks:
        return by_rows(a, a_scale, b, b_scale, dtype, fast)
    if has_fp8(a.device) and is_hopper(a.device):
        return by_blocks(a, a_scale, b, b_scale, dtype)
    with torch.autocast(a.device.type, enabled=False):
        return (_widened(a, a_scale, blocks) @ _widened(b, b_scale, blocks).T).to(dtype)


def _widened(values: Tensor, scale: Tensor, blocks: bool) -> Tensor:
    group = (BLOCK, BLOCK) if _has_tiles(values, scale) else BLOCK if blocks else None
    return dequantize(Quantized(values, scale, None), Quant(values.dtype, group_size=group), torch.float32)


def _has_tiles(values: Tensor, scale: Tensor) -> bool:
    return len(scale) != len(values)


def by_rows(a: Tensor, a_scale: Tensor, b: Tensor, b_scale: Tensor, dtype: torch.dtype, fast: bool) -> Tensor:
    return functional.scaled_mm(
        _padded(a, 1, ALIGNMENT),
        _padded(b, 1, ALIGNMENT).T,
        a_scale.flatten().contiguous().view(-1, 1),
        ScalingType.RowWise,
        b_scale.flatten().contiguous().view(1, -1),
        ScalingType.RowWise,
        output_dtype=dtype if dtype != torch.float32 or is_hopper(a.device) else torch.bfloat16,
        use_fast_accum=fast,
    ).to(dtype)


def by_blocks(a: Tensor, a_scale: Tensor, b: Tensor, b_scale: Tensor, dtype: torch.dtype) -> Tensor:
    tiles = _has_tiles(b, b_scale)
    product = functional.scaled_mm(
        _padded(a, SCALES_ALIGNMENT, BLOCK),
        _padded(b, 1, BLOCK).T,
        _by_columns(a_scale),
        ScalingType.BlockWise1x128,
        _by_columns(b_scale.T if tiles else b_scale),
        ScalingType.BlockWise128x128 if tiles else ScalingType.BlockWise1x128,
        output_dtype=dtype,
    )
    return product.resize_(len(a), len(b))  # autograd would take a slice for a view


def _padded(matrix: Tensor, rows: int, columns: int) -> Tensor:
    """Contiguous, and with zeros up to the next multiples of these."""
    height, width = matrix.shape
    if not height % rows and not width % columns:
        return matrix.contiguous()
    padded = matrix.new_zeros(height + -height % rows, width + -width % columns)
    padded[:height, :width] = matrix
    return padded


def _by_columns(scale: Tensor) -> Tensor:
    """With its first axis innermost and aligned. The matmul checks the stride of an axis of length 1 too."""
    columns = _padded(scale.T, 1, SCALES_ALIGNMENT)
    return columns.as_strided(columns.shape[::-1], (1, columns.shape[1]))


def _fake(a: Tensor, a_scale: Tensor, b: Tensor, b_scale: Tensor, dtype: torch.dtype, *_: bool) -> Tensor:
    return a.new_empty(a.shape[0], b.shape[0], dtype=dtype)


torch.library.define(
    NAME,
    "(Tensor a, Tensor a_scale, Tensor b, Tensor b_scale, ScalarType dtype, bool blocks, bool fast)"
    " -> Tensor",
    tags=(torch.Tag.pt2_compliant_tag,),
)
torch.library.impl(NAME, "default", _real)
torch.library.register_fake(NAME, _fake)
