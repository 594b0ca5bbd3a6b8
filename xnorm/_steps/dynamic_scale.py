"""Quantise with an fp32 scale for each row, group of columns or tile, from its largest value."""

from __future__ import annotations

from dataclasses import dataclass

from xnorm._program.formula import Array, Namespace
from xnorm._steps.device import arithmetic, device, tile, tl
from xnorm._steps.scaling import Scaling


@dataclass(frozen=True)
class DynamicScale(Scaling):
    group_size: int | None = None
    min_scale: float = 0.0
    power_of_two: bool = False
    column_major: bool = False
    transposed: bool = False
    group_rows: int = 1  # or `group_size`, for tiles
    least_amax: float = 1e-6

    @property
    def span(self) -> int | None:
        return self.group_size

    @property
    def layout(self) -> tuple[int, bool, bool]:
        return self.group_rows, self.column_major, False

    @property
    def pieces(self) -> tuple[str]:
        return ("piece_amax",)

    def scaled(self, xp: Namespace, groups: Array, amax: Array) -> tuple[Array, Array]:
        scale = xp.clip(xp.clip(amax, self.least_amax, None) / self.highest, self.min_scale, None)
        if self.power_of_two:
            mantissa, _ = xp.frexp(scale)
            scale = xp.where((mantissa > 0.5) & (mantissa < 1), scale / mantissa, scale)
        scale = xp.rounded(scale, "float32")
        return self.saturated(xp, groups / scale), scale

    @device
    def forward(self, h: tl.tensor, scale: tl.tensor, at: tile.Lanes, tiling: tl.constexpr) -> tl.tensor:
        reciprocal = arithmetic.invert(scale, tiling, self.min_scale < 2.0**126)
        if self.dtype == "int8":  # 127 is prime, so ties are too rare to pay for an exact division
            q = h * reciprocal
        elif self.power_of_two:
            q = tl.fma(h, reciprocal, 0.0)  # as in `divide`, a zero loses its sign
        else:
            q = arithmetic.divide(h, scale, reciprocal)
        return self.encode(q, tiling)

    @device
    def scale_for(self, amax: tl.tensor) -> tl.tensor:
        scale = arithmetic.average(arithmetic.larger(amax, self.least_amax), int(self.highest))
        if self.min_scale > 0.0:
            scale = arithmetic.larger(scale, tl.full((), self.min_scale, tl.float32))
        if self.power_of_two:
            exponent = (scale.to(tl.int32, bitcast=True) + 0x007FFFFF) & 0x7F800000
            scale = tl.where(scale == scale, exponent.to(tl.float32, bitcast=True), scale)
        return scale

    # A row in registers. The scales' groups need not be the tile's, so the step stores the row by itself.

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
        if tiling.scales == "runs":
            for i in tl.static_range(tiling.chunks):
                self.write_runs(chunks[i], operands, y, scale_out, at, i, tiling)
        elif tiling.scales == "regroup":
            moved = tile.regroup(chunks[0], at, tiling, tiling.regrouped)
            self.write_groups((moved,), y, scale_out, at, tiling.regrouped)
        else:
            self.write_groups(chunks, y, scale_out, at, tiling)

    @device
    def write_groups(
        self, chunks: tl.tuple, y: tl.tensor, scale_out: tl.tensor, at: tile.Place, tiling: tl.constexpr
    ) -> None:
        """With one scale for each group of the tile, or for each row."""
        amax = tl.abs(chunks[0])
        for i in tl.static_range(1, tiling.chunks):
            amax = arithmetic.larger(amax, tl.abs(chunks[i]))
        amax = arithmetic.largest(amax, 2)
        if self.group_size is None:
            scale = self.scale_for(arithmetic.largest(amax, 1))
            tile.store_statistic(scale_out, scale, tile.one_per_row(at, 0, tiling), 1, tiling)
        else:
            scale = self.scale_for(amax)
            tile.store_per_group(scale_out, scale, at, tiling)
        for i in tl.static_range(tiling.chunks):
            lanes = tile.chunk(at, i, tiling)
            tile.store(y, self.forward(chunks[i], scale, lanes, tiling), lanes, tiling)

    # A wider row.

    @device
    def start(self, tiling: tl.constexpr) -> tl.tensor:
        return tile.zeros(tiling)

    @device
    def accumulate(
        self, amax: tl.tensor, h: tl.tensor, index: tl.tensor, at: tile.Lanes, tiling: tl.constexpr
    ) -> tl.tensor:
        return arithmetic.larger(amax, tl.abs(h))

    @device
    def finish(
        self,
        lanes: tl.tensor,
        scale_out: tl.tensor,
        piece_amax: tl.tensor,
        at: tile.Place,
        tiling: tl.constexpr,
    ) -> tl.tuple:
        amax = arithmetic.largest(lanes, 2)
        scale = self.scale_for(amax)
        tile.store_piece(piece_amax, amax, at, tiling)
        tile.store_per_group(scale_out, scale, at, tiling)
        return (scale,)

    @device
    def merge(
        self, scale_out: tl.tensor, piece_amax: tl.tensor, sizes: tl.tuple, tiling: tl.constexpr
    ) -> None:
        at = tile.place(sizes, tiling.unsplit)
        self.finish(tile.load_pieces(piece_amax, at, tiling), scale_out, None, at, tiling)
