"""Quantise with the caller's scale."""

from __future__ import annotations

import math
from dataclasses import dataclass

from xnorm._program import Operand
from xnorm._program.formula import Array, Namespace
from xnorm._steps.device import arithmetic, device, tile, tl
from xnorm._steps.formats import Quantising


@dataclass(frozen=True)
class StaticScale(Quantising):
    multiplies: bool = False  # TensorRT-LLM's convention
    transposed: bool = False

    INFINITY = math.inf

    @property
    def operands(self) -> tuple[Operand]:
        return (Operand("quant.scale", "scalar", gradient=False),)

    @property
    def statistics(self) -> tuple[Operand]:
        return (Operand("scale_out", "scalar", ("float32",), gradient=False, copies="quant.scale"),)

    def formula(self, xp: Namespace, h: Array, scale: Array) -> tuple[Array, ...]:
        values = self.saturated(xp, h * scale if self.multiplies else h / scale)
        return (values, scale, values.mT) if self.transposed else (values, scale)

    @device
    def forward(self, h: tl.tensor, scale: tl.tensor, at: tile.Lanes, tiling: tl.constexpr) -> tl.tensor:
        if self.multiplies:
            q = h * scale
        else:
            factor, divisor = self.moderate(scale)
            bound = tl.abs(divisor) * (2.0 * self.highest)  # keeps infinity away from `divide`
            h = arithmetic.clip(h * factor, -bound, bound)
            q = arithmetic.divide(h, divisor, arithmetic.invert(divisor, tiling))
        return self.encode(arithmetic.clip(q, self.lowest, self.highest), tiling)

    @device
    def moderate(self, scale: tl.tensor) -> tl.tuple:
        """A factor, and a divisor far from fp32's limits, that together divide by `scale`."""
        size = tl.abs(scale)
        factor = tl.where(size < 2.0**-60, 2.0**64, tl.where(size > 2.0**60, 2.0**-64, 1.0))
        at_a_limit = (size == 0.0) | (size == self.INFINITY)
        return tl.where(at_a_limit, tl.div_rn(1.0, scale), factor), tl.where(at_a_limit, 1.0, scale * factor)
