"""Rope: `h * cos + turn(h) * sin` on the first columns of each head, where `turn` maps (a, b) to (-b, a).

The kernels deal the columns to the lanes so that a pair lies in one thread or in two neighbours, whatever the
size of a head. See `tile.paired`.
"""

from __future__ import annotations

from collections.abc import Collection
from dataclasses import dataclass

from xnorm._program import Operand, Pairs, Step
from xnorm._program.formula import Array, Namespace, grouped
from xnorm._steps.device import device, tile, tl


@dataclass(frozen=True)
class Rotate(Step):
    head: int
    rotated: int  # columns of each head
    interleaved: bool = False  # a pair is two neighbours; otherwise they are `rotated / 2` apart
    per_pair: bool = False  # the tables have one value for both

    @property
    def word(self) -> str:
        return "rope"

    @property
    def pairs(self) -> Pairs:
        return Pairs(self.head, self.rotated, 1 if self.interleaved else self.rotated // 2)

    @property
    def operands(self) -> tuple[Operand, ...]:
        length = self.rotated // 2 if self.per_pair else self.rotated
        return tuple([Operand(name, "broadcast", repeats=self.head, table=length) for name in ("cos", "sin")])

    def needs_row(self, wanted: Collection[str]) -> bool:
        return "cos" in wanted or "sin" in wanted

    def formula(self, xp: Namespace, h: Array, cos: Array, sin: Array) -> Array:
        """The tables stay whole. On the CPU, XLA miscompiles the gradient of one that is cut into halves."""
        half = self.rotated // 2

        def sides(a: Array) -> tuple[Array, Array]:
            return (a[..., 0::2], a[..., 1::2]) if self.interleaved else (a[..., :half], a[..., half:])

        def paired(a: Array, b: Array) -> Array:
            parts = [a[..., None], b[..., None]] if self.interleaved else [a, b]
            return xp.join(parts).reshape((*a.shape[:-1], self.rotated))

        if self.per_pair:
            cos, sin = paired(cos, cos), paired(sin, sin)
        heads = grouped(h, self.head)
        pairs = heads[..., : self.rotated]
        a, b = sides(pairs)
        rotated = pairs * cos[..., None, :] + paired(-b, a) * sin[..., None, :]
        rest = [heads[..., self.rotated :]] if self.rotated < self.head else []
        return xp.join([rotated, *rest]).reshape(h.shape)

    @device
    def forward(
        self, h: tl.tensor, cos: tl.tensor, sin: tl.tensor, at: tile.Lanes, tiling: tl.constexpr
    ) -> tl.tensor:
        turned = tile.partners(h, tiling) * (sin * tile.side(tiling))
        return self.where_rotated(tl.fma(h, cos, turned), h, at)

    @device
    def backward(
        self,
        dh: tl.tensor,
        h: tl.tensor,
        cos: tl.tensor,
        sin: tl.tensor,
        at: tile.Lanes,
        tiling: tl.constexpr,
    ) -> tl.tuple:
        turned = tile.partners(dh * (sin * tile.side(tiling)), tiling)
        dh = self.where_rotated(tl.fma(dh, cos, turned), dh, at)
        if self.head % 2:  # the first idle lane has the head's last column for a partner
            dh = tile.blank(dh, at, tiling)
        return dh, ()

    @device
    def where_rotated(self, new: tl.tensor, old: tl.tensor, at: tile.Lanes) -> tl.tensor:
        return new if self.rotated == self.head else tl.where(at.column % self.head < self.rotated, new, old)

    @device
    def read(self, table: tl.tensor, slot: tl.constexpr, at: tile.Lanes, tiling: tl.constexpr) -> tl.tensor:
        """A table's value for each lane. Those beyond the rotated columns get any."""
        if self.interleaved and self.per_pair:
            values = tile.read_table(table, slot, 2, at, tiling)
            values = tl.interleave(values, values)
        else:
            values = tile.read_table(table, slot, 1, at, tiling)
        return values
