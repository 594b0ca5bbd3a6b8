"""What the steps share that take their scales from the row: groups, tiles and the transpose."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, ClassVar

from xnorm._program import Measuring, Operand
from xnorm._program.formula import Array, Namespace
from xnorm._program.operands import SWIZZLE_COLUMNS, SWIZZLE_ROWS, Blocks
from xnorm._steps.device import arithmetic, device, matrix, tile, tl
from xnorm._steps.formats import Quantising


@dataclass(frozen=True)
class Scaling(Quantising, Measuring):
    """A subclass says how a group is quantised, in three methods.

    scaled(xp, groups, amax, *operands) -> values, scale      the formula
    scale_for(amax, *operands) -> scale                       in Triton, as it is stored
    forward(h, *operands, scale, at, tiling) -> values
    """

    scaled: ClassVar[Callable[..., Any]]
    scale_for: ClassVar[Callable[..., Any]]

    @property
    def scale_dtype(self) -> str:
        return "float32"

    @property
    def layout(self) -> tuple[int, bool, bool]:
        """The rows that share a scale, and whether the scales are column-major, and swizzled."""
        raise NotImplementedError

    @property
    def block(self) -> tuple[int | None, int | None] | None:
        return (self.span, self.span) if self.transposed or self.layout[0] > 1 else None

    @property
    def statistics(self) -> tuple[Operand]:
        rows, column_major, swizzled = self.layout
        scale = Operand("scale_out", "statistic", (self.scale_dtype,), False, rows_innermost=column_major)
        if rows > 1 or swizzled:
            return (scale._replace(kind="blocks", blocks=Blocks(rows, self.span or 1, False, swizzled)),)
        return (scale._replace(span=self.span),)

    @property
    def extras(self) -> tuple[Operand, ...]:
        if not self.transposed:
            return ()
        rows, column_major, swizzled = self.layout
        scale = Operand("scale_transposed", "blocks", (self.scale_dtype,), False, rows_innermost=column_major)
        return self.transposed_values, scale._replace(blocks=Blocks(self.span, rows, True, swizzled))

    def formula(self, xp: Namespace, h: Array, *operands: Array) -> tuple[Array, ...]:
        outputs = self.one_way(xp, h, operands)
        return (*outputs, *self.one_way(xp, h.mT, operands)) if self.transposed else outputs

    def one_way(self, xp: Namespace, h: Array, operands: tuple[Array, ...]) -> tuple[Array, Array]:
        """The values and the scales, with groups along the last axis."""
        rows, _, swizzled = self.layout
        shape = h.shape
        if self.block is not None:  # a last group may be short
            h = xp.pad(h, -shape[-2] % rows, -shape[-1] % self.span if self.span else int(shape[-1] == 0))
        size = self.span or h.shape[-1]
        groups = h.reshape((*h.shape[:-1], h.shape[-1] // size, size))
        amax = xp.amax(abs(groups))
        if rows > 1:
            groups = groups.reshape((*h.shape[:-2], h.shape[-2] // rows, rows, *groups.shape[-2:]))
            amax = xp.amax(amax.reshape(groups.shape[:-1]).mT).mT[..., None]

        values, scale = self.scaled(xp, groups, amax, *[a if a is None else a[..., None] for a in operands])
        if self.packing == 2:
            values = values[..., 0::2] + 16 * values[..., 1::2]
        values = values.reshape((*h.shape[:-1], values.shape[-2] * values.shape[-1]))
        scale = scale[..., 0, :, 0] if rows > 1 else scale[..., 0]
        if self.block is not None:
            values = values[..., : shape[-2], : (shape[-1] + self.packing - 1) // self.packing]
        scale = swizzle(xp, scale) if swizzled else scale
        return values, scale if self.scale_dtype != "float8_e8m0fnu" else xp.e8m0(scale)

    @device
    def write_runs(
        self,
        h: tl.tensor,
        operands: tl.tuple,
        y: tl.tensor,
        scale_out: tl.tensor,
        at: tile.Place,
        index: tl.constexpr,
        tiling: tl.constexpr,
    ) -> None:
        """For a chunk that holds whole runs of `span` columns, each with its scale."""
        count: tl.constexpr = tiling.chunk // self.span  # type: ignore[operator]
        runs = tl.reshape(h, (tiling.rows, tiling.groups, count, self.span))
        scale = self.scale_for(arithmetic.largest(arithmetic.size_of(runs, tiling), 3), *operands)
        lanes = tile.chunk(at, index, tiling)
        values = tl.reshape(self.forward(runs, *operands, scale, lanes, tiling), h.shape)
        if self.packing == 1:
            tile.store(y, values, lanes, tiling)
        else:
            pairs = tile.runs(at, index, 2, tiling)
            tile.store_statistic(y, arithmetic.pack(values, 2), pairs, tiling.width // 2, tiling)

        # If a single thread of each run stored its scale, they would all have to meet at barriers. In a tile
        # of several rows or groups, the compiler has them meet anyway.
        repeats: tl.constexpr = tiling.rows * tiling.groups == 1 and self.span > tiling.vector  # type: ignore[operator]
        copies: tl.constexpr = self.span // tiling.vector if repeats else 1  # type: ignore[operator]
        where = tile.runs(at, index, self.span, tiling, copies)
        scale = tl.broadcast_to(scale, (tiling.rows, tiling.groups, count, copies))
        scale = tl.reshape(scale, (tiling.rows, tiling.groups, count * copies))
        if self.statistics[0].blocks is None:
            pointers = tile.statistic_address(scale_out, where, tiling.width // self.span, tiling)
        else:
            pointers = matrix.address(scale_out, self.statistics[0], where, tiling)
        tl.store(pointers, scale.to(pointers.dtype.element_ty), where.mask)


# Swizzled scales lie in tiles of 128 rows and 4 columns. Within one, row r is at (r % 32, r // 32).


def swizzle(xp: Namespace, scales: Array) -> Array:
    scales = xp.pad(scales, -scales.shape[-2] % SWIZZLE_ROWS, -scales.shape[-1] % SWIZZLE_COLUMNS)
    *batch, height, length = scales.shape
    tiles = scales.reshape(
        (*batch, height // SWIZZLE_ROWS, 4, 32, length // SWIZZLE_COLUMNS, SWIZZLE_COLUMNS)
    )
    return tiles.swapaxes(-4, -2).reshape((*batch, height * length))


def unswizzle(flat: Array, height: int, length: int) -> Array:
    down, across = -(-height // SWIZZLE_ROWS), -(-length // SWIZZLE_COLUMNS)
    tiles = flat.reshape((down, across, 32, 4, SWIZZLE_COLUMNS)).swapaxes(1, 3)
    return tiles.reshape((down * SWIZZLE_ROWS, across * SWIZZLE_COLUMNS))[:height, :length]
