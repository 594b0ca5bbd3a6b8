"""What the quantising steps share: how a scaled value becomes an element of 8 bits, and the transpose."""

from __future__ import annotations

from dataclasses import dataclass
from typing import TYPE_CHECKING

from xnorm._dtypes import QUANT_MAX
from xnorm._program import Operand, Step
from xnorm._program.formula import Array, Namespace
from xnorm._program.operands import Blocks
from xnorm._steps.device import device, tl


@dataclass(frozen=True)
class Quantising(Step):
    dtype: str

    # Adding this rounds a small fp32 value to the nearest even integer, which lands in the low bits.
    ROUNDER = 1.5 * 2**23

    if TYPE_CHECKING:

        @property
        def transposed(self) -> bool: ...  # a field of each subclass, where it keeps its place

    @property
    def word(self) -> str:
        return "int8" if self.dtype == "int8" else "fp8"

    @property
    def result(self) -> Operand:
        return Operand("y", dtypes=(self.dtype,), gradient=False)

    @property
    def packing(self) -> int:
        """How many values an element of `y` holds."""
        return 1

    @property
    def block(self) -> tuple[int | None, int | None] | None:
        return (1, 1) if self.transposed else None

    @property
    def extras(self) -> tuple[Operand, ...]:
        return (self.transposed_values,) if self.transposed else ()

    @property
    def transposed_values(self) -> Operand:
        blocks = Blocks(self.packing, 1, transposed=True)
        return Operand("y_transposed", "blocks", self.result.dtypes, gradient=False, blocks=blocks)

    @property
    def highest(self) -> float:
        return QUANT_MAX[self.dtype]

    @property
    def lowest(self) -> float:
        return -128.0 if self.dtype == "int8" else -self.highest

    def saturated(self, xp: Namespace, q: Array) -> Array:
        """What a cast turns into the element nearest to `q`."""
        return xp.clip(xp.rint(q) if self.dtype == "int8" else q, self.lowest, self.highest)

    @device
    def encode(self, q: tl.tensor, tiling: tl.constexpr) -> tl.tensor:
        """Likewise, for a `q` that is in range."""
        if self.dtype == "int8":
            q = (q + self.ROUNDER).to(tl.int32, bitcast=True)
        elif not tiling.casts_to_fp8:
            q = self.to_e5m2(q)
        return q

    @device
    def to_e5m2(self, q: tl.tensor) -> tl.tensor:
        """Where Triton's cast would round ties away from zero, and turn a NaN into -0."""
        bits = q.to(tl.int32, bitcast=True)
        power = tl.maximum((bits & 0x7F800000).to(tl.float32, bitcast=True), 2.0**-14)
        rounder = power * (self.ROUNDER / 4)  # e5m2 has four steps from one power of two to the next
        half = (tl.abs(q) + rounder - rounder).to(tl.float16)  # exact; e5m2 is the upper byte of fp16
        byte = (half.to(tl.int16, bitcast=True) >> 8 & 0x7F) | (bits >> 24 & 0x80)
        return byte.to(tl.int8).to(tl.float8e5, bitcast=True)
