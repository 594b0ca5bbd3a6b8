"""The two public records of quantisation: what to do, and what comes back."""

from __future__ import annotations

from dataclasses import KW_ONLY, dataclass
from numbers import Real
from typing import Any, ClassVar, NamedTuple

from xnorm import _values
from xnorm._dtypes import BLOCK_FORMATS, QUANT_MAX

LARGEST_BLOCK = 128  # rows or columns that share a scale, where a kernel must hold them in both directions


@dataclass(frozen=True, eq=False)
class Quant:
    """How to quantise an op's output, as the last step of its kernel.

    In order: `v = y * smooth`, `v = clip(v, *clamp)`, `sum = v.sum(-1)`, `values = v / scale`.

    Args:
        dtype: `"int8"`, `"float8_e4m3fn"`, `"float8_e5m2"`, `"float8_e4m3fnuz"`, or the framework's dtype.
            Or a format with scales of its own: `"mxfp8"`, `"mxfp4"` or `"nvfp4"`.
        scale: A number or one-element array for a static scale. Otherwise the scale is
            `max(amax, 1e-6) / dtype_max`, per row or per group. For `"nvfp4"` it is the global scale.
        group_size: Columns that share one dynamic scale. It divides the width. A pair, such as `(128, 128)`,
            gives one scale to each square tile.
        smooth: A vector of the width.
        clamp: `(low, high)`, as numbers or as a two-element array.
        min_scale: The least dynamic scale.
        power_of_two: Round the dynamic scale up to a power of two.
        with_sum: Also return each row's fp32 sum.
        column_major: Store the scales with the rows innermost, as PyTorch's block-scaled matmul needs.
        transposed: Return a pair: the result as a matrix, and its transpose, quantised along its own rows.
        swizzle: Store a format's scales as Blackwell's matmuls read them.
    """

    dtype: Any
    _: KW_ONLY
    scale: Any = None
    group_size: int | tuple[int, int] | None = None
    smooth: Any = None
    clamp: Any = None
    min_scale: float | None = None
    power_of_two: bool = False
    with_sum: bool = False
    column_major: bool = False
    transposed: bool = False
    swizzle: bool = False

    _least_amax: ClassVar[float] = 1e-6  # so that a row of zeros has a scale

    def __post_init__(self) -> None:
        check_quant(self)


class Quantized(NamedTuple):
    """A quantised output: `y ≈ values * scale`. `sum` is `None` unless `Quant.with_sum` is set."""

    values: Any
    scale: Any
    sum: Any


def check_quant(quant: Quant) -> None:
    """All that can be told of a `Quant` without the arrays that it will meet."""
    dtype = dtype_of(quant)
    with_sum = _values.flag("quant.with_sum", quant.with_sum)
    if _values.flag("quant.transposed", quant.transposed) and with_sum:
        raise ValueError("quant.with_sum must be False with quant.transposed")
    if _values.flag("quant.swizzle", quant.swizzle) and (dtype not in BLOCK_FORMATS or quant.column_major):
        raise ValueError(
            f"quant.swizzle is for {_values.either([*BLOCK_FORMATS])}, without quant.column_major"
        )
    if quant.min_scale is not None:
        _values.number("quant.min_scale", quant.min_scale, least=0.0)
    if quant.clamp is not None:
        _check_bounds(quant.clamp)
    if dtype in BLOCK_FORMATS:
        _check_format(quant, dtype)
    elif quant.scale is None:
        _check_groups(quant)
        _values.flag("quant.power_of_two", quant.power_of_two)
        _values.flag("quant.column_major", quant.column_major)
    elif quant.group_size is not None:
        raise ValueError(f"quant.group_size must be None with a static quant.scale, got {quant.group_size}")
    if isinstance(quant.scale, Real):
        _values.number("quant.scale", quant.scale, least=0.0, strictly=True)


def dtype_of(quant: Quant) -> str:
    """A `Quant` does not know which framework it is for. PyTorch's dtypes print as their names."""
    text = str(quant.dtype)
    named = isinstance(quant.dtype, str) or text.startswith("torch.")
    name = text.removeprefix("torch.") if named else _values.numpy_dtype_name(quant.dtype)
    return _values.dtype("quant.dtype", quant.dtype if name is None else name, (*QUANT_MAX, *BLOCK_FORMATS))


def unpack_quant(name: str, quant: Any, arrays: dict[str, Any]) -> tuple[Any, ...]:
    """Put its arrays and numbers among a call's `arrays`. Returns the rest of it, which sets the program."""
    _values.instance(name, quant, Quant)
    if quant.smooth is not None:
        arrays["quant.smooth"] = quant.smooth
    if quant.scale is not None:
        arrays["quant.scale"] = _array_or_float(quant.scale)
    if quant.clamp is not None:
        low, high = _array_or_float(quant.clamp[0]), _array_or_float(quant.clamp[1])
        arrays["quant.clamp[0]"], arrays["quant.clamp[1]"] = low, high
        _check_order(low, high)
    flags = quant.power_of_two, quant.with_sum, quant.column_major, quant.transposed, quant.swizzle
    return quant.dtype, group_of(quant), quant.min_scale, flags, quant._least_amax


def group_of(quant: Quant) -> tuple[int, int | None]:
    """The rows and the columns that share a dynamic scale. None is the whole row."""
    size = quant.group_size
    return (size[0], size[1]) if isinstance(size, (tuple, list)) else (1, size)


def _check_groups(quant: Quant) -> None:
    size, sizes = quant.group_size, [2**n for n in range(LARGEST_BLOCK.bit_length())]
    if isinstance(size, (tuple, list)):
        sides = [_values.integer_or_none("quant.group_size", side) for side in size]
        if len(sides) != 2 or sides[0] != sides[1] or sides[0] not in sizes:
            raise ValueError(
                "quant.group_size must be a square tile, whose side is a power of two "
                f"up to {LARGEST_BLOCK}, got {size!r}"
            )
    elif _values.integer_or_none("quant.group_size", size) not in (None, *sizes) and quant.transposed:
        raise ValueError(
            f"quant.group_size must be a power of two up to {LARGEST_BLOCK} with quant.transposed, got {size}"
        )


def _check_format(quant: Quant, name: str) -> None:
    """A format fixes its groups, and how its scales are found."""
    _values.flag("quant.column_major", quant.column_major)
    refused = {
        "group_size": quant.group_size not in (None, BLOCK_FORMATS[name]),
        "min_scale": quant.min_scale is not None,
        "scale": quant.scale is not None and name != "nvfp4",
        "power_of_two": _values.flag("quant.power_of_two", quant.power_of_two) and name == "nvfp4",
    }
    for field, given in refused.items():
        if given:
            raise ValueError(f"quant.{field} must be left out with {name}, which has scales of its own")


def _array_or_float(value: Any) -> Any:
    return float(value) if isinstance(value, Real) else value


def _check_bounds(clamp: Any) -> None:
    listed = isinstance(clamp, (tuple, list))
    if not (len(clamp) == 2 if listed else getattr(clamp, "shape", ()) == (2,)):
        came = f"shape {tuple(clamp.shape)}" if hasattr(clamp, "shape") else repr(clamp)
        raise ValueError(f"quant.clamp must be (low, high) or a two-element array, got {came}")
    if listed:
        _check_order(clamp[0], clamp[1])


def _check_order(low: Any, high: Any) -> None:
    if isinstance(low, Real) and isinstance(high, Real) and not float(low) <= float(high):
        raise ValueError(f"quant.clamp must have low <= high, got ({float(low)}, {float(high)})")
