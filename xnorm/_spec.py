"""What a call computes: its validated options, and the names and shapes of its arrays.

Every op is one row pipeline with steps switched on or off: add, gate, normalise, scale, gate, quantise.
A GLU is the pipeline with no norm, `up` as `x` and `gate` as `z`. Arrays travel in dicts, by name.
"""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple

Shape = tuple[int, ...]
Arrays = dict[str, Any]

MAX_WIDTH = 2**24
FLOAT_DTYPES = ("float32", "float16", "bfloat16", "float64")
QUANT_MAX = {"int8": 127.0, "float8_e4m3fn": 448.0, "float8_e5m2": 57344.0, "float8_e4m3fnuz": 240.0}
ITEMSIZE = {"float64": 8, "float32": 4, "float16": 2, "bfloat16": 2, **dict.fromkeys(QUANT_MAX, 1)}
LEAST_AMAX = 1e-6

# Arrays by shape. `batch` stands for the axes that vmap adds, `rows` for the caller's leading axes.
# [*batch, *rows, width]
WIDE = ("x", "residual", "z", "y", "residual_out", "dy", "d_residual_out", "d_x", "d_residual", "d_z")
# [*batch, width], or [*batch, group_size] for a weight or bias that all groups share
VECTORS = ("x_bias", "weight", "bias", "smooth", "d_x_bias", "d_weight", "d_bias")
# [*batch] and any axes of size 1; an input may be a Python float instead
SCALARS = ("scale", "low", "high", "static_scale")
# [*batch, *rows, groups]
STATISTICS = ("mean", "rstd", "scale_out", "sum_out")


@dataclass(frozen=True)
class Spec:
    """The static options of a call. The kernels take it as a compile-time constant."""

    norm: str | None  # "rms", "layer", or None in a GLU
    out_dtype: str
    eps: float = 0.0
    group_size: int | None = None
    weight_offset: float = 0.0
    activation: str | None = None  # "silu", "sigmoid", "gelu", "gelu_tanh", or None without a gate
    gate_first: bool = False
    packed: bool = False  # `z` holds the gate and then `x`
    residual_dtype: str | None = None  # set in the add forms alone
    quant_dtype: str | None = None
    quant_group: int | None = None
    static_scale: bool = False
    scale_multiplies: bool = False
    min_scale: float = 0.0
    power_of_two: bool = False
    with_sum: bool = False
    column_major: bool = False
    batch_axes: int = 0

    @property
    def centred(self) -> bool:
        return self.norm == "layer"

    @property
    def gate_last(self) -> bool:
        return self.activation is not None and not self.gate_first

    @property
    def dynamic_scale(self) -> bool:
        return self.quant_dtype is not None and not self.static_scale

    @property
    def quant_max(self) -> float:
        return QUANT_MAX[self.quant_dtype or ""]


class Job(NamedTuple):
    """One pass over the rows, forward or backward, and the outputs wanted of it as (name, dtype)."""

    spec: Spec
    outputs: tuple[tuple[str, str], ...]
    backward: bool = False

    @property
    def names(self) -> list[str]:
        return [name for name, _ in self.outputs]


def forward_job(spec: Spec, *, for_backward: bool) -> Job:
    """The forward pass. With `for_backward`, it also returns the row statistics."""
    outputs = [("y", spec.quant_dtype or spec.out_dtype)]
    if spec.residual_dtype is not None:
        outputs.append(("residual_out", spec.residual_dtype))
    if spec.quant_dtype is not None:
        outputs.append(("static_scale" if spec.static_scale else "scale_out", "float32"))
    elif for_backward and spec.norm is not None:
        outputs += [(name, "float32") for name in (("mean", "rstd") if spec.centred else ("rstd",))]
    if spec.with_sum:
        outputs.append(("sum_out", "float32"))
    return Job(spec, tuple(outputs))


def working_dtype(spec: Spec, input_dtypes: Iterable[str]) -> str:
    """What a call computes in: fp32, unless any of its arrays is float64."""
    return "float64" if "float64" in (spec.out_dtype, spec.residual_dtype, *input_dtypes) else "float32"


def lead(inputs: Arrays) -> Any:
    """The input whose device and sharding the others follow."""
    return inputs["x"] if "x" in inputs else inputs["z"]


def shapes_of(arrays: Arrays) -> dict[str, Shape]:
    return {name: () if isinstance(array, float) else tuple(array.shape) for name, array in arrays.items()}


def row_shape(spec: Spec, shapes: Mapping[str, Shape]) -> Shape:
    """The shape of `y`."""
    return (*shapes["z"][:-1], shapes["z"][-1] // 2) if spec.packed else shapes["x"]


def output_shapes(job: Job, shapes: Mapping[str, Shape]) -> dict[str, Shape]:
    """The shape of each output. Sizes may be symbolic, so nothing here is hashed or cached."""
    spec = job.spec
    *leading, width = row_shape(spec, shapes)

    def shape(name: str) -> Shape:
        if name in ("mean", "rstd"):
            return (*leading, width // spec.group_size if spec.group_size else 1)
        if name == "scale_out":
            return (*leading, width // spec.quant_group if spec.quant_group else 1)
        if name == "sum_out":
            return (*leading, 1)
        if name == "static_scale":
            return shapes["scale"]
        if name == "d_x_bias":
            return (*leading[: spec.batch_axes], width)
        if name in ("d_z", "d_weight", "d_bias"):
            return shapes[name[2:]]
        return (*leading, width)

    return {name: shape(name) for name in job.names}
