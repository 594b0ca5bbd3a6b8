"""The two public records of quantisation: what to do, and what comes back."""

from __future__ import annotations

from dataclasses import KW_ONLY, dataclass
from typing import Any, NamedTuple


@dataclass(frozen=True, eq=False)
class Quant:
    """How to quantise an op's output, as the last step of its kernel.

    In order: `v = y * smooth`, `v = clip(v, *clamp)`, `sum = v.sum(-1)`, `values = v / scale`.

    Args:
        dtype: `"int8"`, `"float8_e4m3fn"`, `"float8_e5m2"`, `"float8_e4m3fnuz"`, or the framework's dtype.
        scale: A number or one-element array for a static scale. Otherwise the scale is
            `max(amax, 1e-6) / dtype_max`, per row or per group.
        group_size: Columns that share one dynamic scale. It divides the width.
        smooth: A vector of the width.
        clamp: `(low, high)`, as numbers or as a two-element array.
        min_scale: The least dynamic scale.
        power_of_two: Round the dynamic scale up to a power of two.
        with_sum: Also return each row's fp32 sum.
        column_major: Store the scales with the rows innermost, as PyTorch's block-scaled matmul needs.
    """

    dtype: Any
    _: KW_ONLY
    scale: Any = None
    group_size: int | None = None
    smooth: Any = None
    clamp: Any = None
    min_scale: float | None = None
    power_of_two: bool = False
    with_sum: bool = False
    column_major: bool = False


class Quantized(NamedTuple):
    """A quantised output: `y ≈ values * scale`. `sum` is `None` unless `Quant.with_sum` is set."""

    values: Any
    scale: Any
    sum: Any
