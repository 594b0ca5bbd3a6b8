"""The formats that come with scales of their own, one for each short block of columns: MX and NVFP4."""

from __future__ import annotations

import math
from dataclasses import dataclass

from xnorm._dtypes import BLOCK_FORMATS, QUANT_MAX
from xnorm._program import Operand
from xnorm._program.formula import Array, Namespace
from xnorm._steps.device import arithmetic, device, matrix, tile, tl
from xnorm._steps.scaling import Scaling

E2M1 = (0.0, 0.5, 1.0, 1.5, 2.0, 3.0, 4.0, 6.0)  # by their low three bits; the fourth is the sign


@dataclass(frozen=True)
class BlockScale(Scaling):
    """`dtype` names the format. Its values are e4m3, or e2m1 packed in pairs, the first in the low bits."""

    transposed: bool = False
    column_major: bool = False
    swizzle: bool = False

    sweeps = False

    @property
    def word(self) -> str:
        return self.dtype

    @property
    def span(self) -> int:
        return BLOCK_FORMATS[self.dtype]

    @property
    def layout(self) -> tuple[int, bool, bool]:
        return 1, self.column_major, self.swizzle

    @property
    def packing(self) -> int:
        return 1 if self.dtype == "mxfp8" else 2

    @property
    def highest(self) -> float:
        return QUANT_MAX["float8_e4m3fn"] if self.packing == 1 else E2M1[-1]

    @property
    def result(self) -> Operand:
        if self.packing == 1:
            return Operand("y", dtypes=("float8_e4m3fn",), gradient=False)
        return Operand("y", "statistic", ("uint8",), gradient=False, span=2)

    def saturated(self, xp: Namespace, q: Array) -> Array:
        if self.packing == 1:
            return xp.clip(q, -self.highest, self.highest)
        code = xp.cast(xp.signbit(q), "int32") * 8
        for below in range(len(E2M1) - 1):  # a tie goes to the even code
            middle = (E2M1[below] + E2M1[below + 1]) / 2
            code = code + xp.cast(abs(q) >= middle if below % 2 else abs(q) > middle, "int32")
        return code

    @device
    def e2m1(self, h: tl.tensor, factor: tl.tensor, rest: tl.tensor, tiling: tl.constexpr) -> tl.tensor:
        """The code that is nearest to `h * (factor + rest)`. Hopper has no instruction for it.

        The codes of sizes from 0 to 8 are the least of three lines, each rounded to an integer by a sum. The
        last line passes 6.5 just after a size of 5, and is so shallow that it never reaches 7.5.
        """
        eighth = arithmetic.eighth_of_size(h, factor, rest, tiling)
        code = tl.minimum(tl.fma(eighth, 16.0, 2.0**23), tl.fma(eighth, 8.0, 2.0**23 + 2))
        code = tl.minimum(code, tl.fma(eighth, 2.3999999, 2.0**23 + 5))
        return arithmetic.signed_code(code, h, tiling)

    @device
    def write(
        self,
        chunks: tl.tuple,
        operands: tl.tuple,
        y: tl.tensor,
        scale_out: tl.tensor,
        at: tile.Place,
        tiling: tl.constexpr,
    ) -> None:
        for i in tl.static_range(tiling.chunks):
            self.write_runs(chunks[i], operands, y, scale_out, at, i, tiling)
        if self.swizzle:
            matrix.clear_padding(scale_out, self.statistics[0], at, tiling)


@dataclass(frozen=True)
class MicroScale(BlockScale):
    """MX. The scale is the least power of two that lets the block fit, stored as its exponent plus 127.

    Byte 0 is for a block too small for any other, whose values are then zero, and 255 is NaN.
    """

    @property
    def scale_dtype(self) -> str:
        return "float8_e8m0fnu"

    @property
    def to_exponent(self) -> int:
        """Added to the bits of `amax`, this leaves the byte in the place of the exponent."""
        mantissa, exponent = math.frexp(self.highest)
        return (1 << 23) - 1 - int((2 * mantissa - 1) * 2**23) - (exponent - 1 << 23)

    def scaled(self, xp: Namespace, groups: Array, amax: Array) -> tuple[Array, Array]:
        (mantissa, exponent), top = xp.frexp(xp.cast(amax, "float32")), math.frexp(self.highest)
        byte = xp.clip(exponent - top[1] + xp.cast(mantissa > top[0], "int32") + 127, 0, None)
        byte = xp.where(amax != amax, 255, xp.where(amax == math.inf, 254, xp.where(amax == 0, 0, byte)))
        inverse = xp.e8m0(xp.where(byte == 0, 127, xp.clip(254 - byte, 1, None)))
        return self.saturated(xp, xp.cast(groups, "float32") * xp.cast(inverse, "float32")), byte

    @device
    def scale_for(self, amax: tl.tensor) -> tl.tensor:
        bits = amax.to(tl.int32, bitcast=True)
        byte = tl.where(bits == 0x7F800000, 254, tl.maximum(bits + self.to_exponent >> 23, 0))
        return tl.where(amax == amax, byte, 255)

    @device
    def forward(self, h: tl.tensor, byte: tl.tensor, at: tile.Lanes, tiling: tl.constexpr) -> tl.tensor:
        inverse = (tl.where(byte == 0, 127, tl.maximum(254 - byte, 1)) << 23).to(tl.float32, bitcast=True)
        # The cast to e4m3 saturates by itself.
        return h * inverse if self.packing == 1 else self.e2m1(h, inverse, None, tiling)


@dataclass(frozen=True)
class TwoLevelScale(BlockScale):
    """NVFP4. A block's scale is in e4m3, and is relative to the caller's global scale, if there is one."""

    global_scale: bool = False

    LEAST, MOST = 2.0**-6, QUANT_MAX["float8_e4m3fn"]

    @property
    def scale_dtype(self) -> str:
        return "float8_e4m3fn"

    @property
    def operands(self) -> tuple[Operand | None]:
        return (Operand("quant.scale", "scalar", gradient=False) if self.global_scale else None,)

    def scaled(self, xp: Namespace, groups: Array, amax: Array, overall: Array) -> tuple[Array, Array]:
        groups, scale = xp.cast(groups, "float32"), xp.divide(xp.cast(amax, "float32"), self.highest)
        if overall is None:
            scale = xp.rounded(xp.clip(scale, self.LEAST, self.MOST), self.scale_dtype)
            return self.saturated(xp, xp.divide(groups, scale)), scale
        overall = xp.cast(overall, "float32")
        scale = xp.rounded(xp.clip(xp.divide(scale, overall), self.LEAST, self.MOST), self.scale_dtype)
        return self.saturated(xp, groups * xp.divide(1 / overall, scale)), scale

    @device
    def scale_for(self, amax: tl.tensor, overall: tl.tensor) -> tl.tensor:
        scale = arithmetic.average(amax, 6)
        if overall is not None:
            scale = tl.div_rn(scale, overall)
        scale = arithmetic.clip(scale, self.LEAST, self.MOST)
        # It is rounded by a sum, since a cast must have no other use than its store.
        rounder = (scale.to(tl.int32, bitcast=True) & 0x7F800000).to(tl.float32, bitcast=True)
        return tl.fma(rounder, -(2.0**20), tl.fma(rounder, 2.0**20, scale))

    @device
    def forward(
        self, h: tl.tensor, overall: tl.tensor, scale: tl.tensor, at: tile.Lanes, tiling: tl.constexpr
    ) -> tl.tensor:
        if overall is None:
            # The scale has so few digits that a reciprocal in two parts divides by it exactly. Both parts are
            # positive, which keeps an infinity.
            factor = arithmetic.invert(scale, tiling, True) * (1 - 2.0**-20)
            codes = self.e2m1(h, factor, tl.fma(scale, -factor, 1.0) * factor, tiling)
        else:
            codes = self.e2m1(h, tl.div_rn(tl.div_rn(1.0, overall), scale), None, tiling)
        return codes
