"""What is measured: an op on a shape, its arrays, and the least bytes that it must move."""

from __future__ import annotations

import re
from dataclasses import dataclass

EPS = 1e-6

# Each op's inputs, in the order that contenders take them. Names say what comes first: `gate_rms` is
# Mamba-2's norm, `rms_gate` is Qwen3-Next's.
INPUTS = {
    "rms": ("x", "weight"),
    "layer": ("x", "weight", "bias"),
    "gate_rms": ("x", "weight", "z"),
    "rms_gate": ("x", "weight", "z"),
    "add_rms": ("x", "residual", "weight"),
    "geglu": ("gate", "up"),
    "swiglu": ("gate", "up"),
}
PARAMETERS = ("weight", "bias")
DTYPES = {"bf16": "bfloat16", "fp16": "float16", "fp32": "float32"}
QUANT_DTYPES = {"fp8": "float8_e4m3fn", "int8": "int8"}
QUANT_MAX = {"float8_e4m3fn": 448.0, "int8": 127.0}

GRAMMAR = "OP-ROWSxWIDTH[-gGROUP][-fp16|-fp32][-wfp32][-fp8|-int8[-qGROUP]]"
_SIZE = r"([1-9]\d*)"
_NAME = re.compile(
    rf"(\w+)-{_SIZE}x{_SIZE}(?:-g{_SIZE})?(?:-(fp16|fp32))?(-wfp32)?(?:-(fp8|int8)(?:-q{_SIZE})?)?"
)


@dataclass(frozen=True)
class Workload:
    """One op on one shape. Its name says all of it, as in `gate_rms-8192x8192-g1024`."""

    name: str
    op: str
    rows: int
    width: int
    group_size: int | None
    dtype: str
    weight_dtype: str
    quant_dtype: str | None
    quant_group_size: int | None

    @classmethod
    def parse(cls, name: str) -> Workload:
        match = _NAME.fullmatch(name)
        if not match or match[1] not in INPUTS:
            raise ValueError(f"got the workload {name!r}; expected {GRAMMAR}, OP one of {', '.join(INPUTS)}")
        op, rows, width, group, dtype, fp32_weights, quant, quant_group = match.groups()
        if any(int(width) % int(size) for size in (group, quant_group) if size):
            raise ValueError(f"got the workload {name!r}; expected groups that divide its width")
        if group and "weight" not in INPUTS[op]:
            raise ValueError(f"got the workload {name!r}; expected groups on a norm only")
        dtype = DTYPES[dtype or "bf16"]
        return cls(
            name,
            op,
            int(rows),
            int(width),
            group_size=int(group) if group else None,
            dtype=dtype,
            weight_dtype="float32" if fp32_weights else dtype,
            quant_dtype=QUANT_DTYPES.get(quant),
            quant_group_size=int(quant_group) if quant_group else None,
        )

    def with_rows(self, rows: int) -> Workload:
        return self.parse(self.name.replace(f"-{self.rows}x", f"-{rows}x"))

    def unquantised(self) -> Workload:
        return self.parse(re.sub(r"-(fp8|int8).*", "", self.name))

    @property
    def is_norm(self) -> bool:
        return "weight" in self.inputs

    @property
    def modes(self) -> tuple[str, ...]:
        return ("forward",) if self.quant_dtype else ("forward", "train")

    @property
    def inputs(self) -> tuple[str, ...]:
        return INPUTS[self.op]

    @property
    def outputs(self) -> tuple[str, ...]:
        y = ("values", "scale") if self.quant_dtype else ("y",)
        return (*y, "residual_out") if "residual" in self.inputs else y

    @property
    def trained(self) -> tuple[int, ...]:
        """Positions of the inputs whose gradients are taken.

        The residual's gradient is the same array as x's. Asking for both would time XLA's copy of it.
        """
        return tuple(i for i, name in enumerate(self.inputs) if name != "residual")

    def arguments(self, mode: str) -> tuple[str, ...]:
        """The arrays that one step takes. In training these end with the outputs' gradients."""
        return self.inputs + (tuple(f"d{name}" for name in self.outputs) if mode == "train" else ())

    def results(self, mode: str) -> tuple[str, ...]:
        """The arrays that one step returns. In training these end with the inputs' gradients."""
        return self.outputs + (tuple(f"d{self.inputs[i]}" for i in self.trained) if mode == "train" else ())

    @property
    def array_bytes(self) -> int:
        return self.rows * self.width * (4 if self.dtype == "float32" else 2)

    def least_bytes(self, mode: str) -> int:
        """Each array of the input's shape, moved once per pass. Vectors and scales do not count."""
        reads = sum(name not in PARAMETERS for name in self.inputs)
        if self.quant_dtype:
            return (reads + ("residual" in self.inputs)) * self.array_bytes + self.rows * self.width
        forward = reads + len(self.outputs)
        # The backward reads the saved arrays and writes a gradient for each. An add saves only its sum.
        saved = reads - ("residual" in self.inputs)
        backward = len(self.outputs) + 2 * saved
        return (forward + backward * (mode == "train")) * self.array_bytes
