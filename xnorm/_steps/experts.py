"""Two first steps, which take rows to the experts and back. Each is the other's backward pass.

Both go through the tokens in order, so a token's row crosses memory once however many slots it has.
`_kernels/routed.py` finds the rows.
"""

from __future__ import annotations

from collections.abc import Collection, Mapping
from dataclasses import dataclass

from xnorm._program import Operand, Step
from xnorm._program.formula import Array, Namespace
from xnorm._program.operands import ROUTING, Routed
from xnorm._steps.device import device, tile, tl
from xnorm._steps.store import Store

EXPERT_OUTPUTS = "expert_outputs"


@dataclass(frozen=True)
class Dispatch(Step):
    """The job has a row for each slot: its token's row of `x`, or zeros if it has no expert here."""

    slots: int

    keeps_zero = True

    @property
    def word(self) -> str:
        return "dispatch"

    @property
    def operands(self) -> tuple[Operand, Operand]:
        per_token = Routed(self.slots, per_slot=False)
        routing = Operand(ROUTING, "statistic", ("int32",), False, parts=self.slots, routed=per_token)
        return Operand("x", routed=per_token), routing

    def adjoint(self, dtype: str) -> tuple[Step, ...]:
        return *combining(self.slots, weighted=False), Store(dtype)

    def result_dtype(self, dtypes: Mapping[str, str]) -> str:
        return dtypes["x"]

    def formula(self, xp: Namespace, h: None, x: Array, places: Array) -> Array:
        # Copies come before the rows move, so that no gradient is added up atomically.
        copies = xp.where(places[..., None] >= 0, x[..., None, :], 0.0)
        rows = (*x.shape[:-2], x.shape[-2] * self.slots)
        slots = xp.order(xp.where(places < 0, ~places, places).reshape(rows))
        return xp.take(copies.reshape((*rows, x.shape[-1])), slots[..., None])

    @device
    def forward(
        self, h: tl.tensor, x: tl.tensor, place: tl.tensor, at: tile.Lanes, tiling: tl.constexpr
    ) -> tl.tensor:
        return tl.where(place >= 0, x, 0.0)


@dataclass(frozen=True)
class Combine(Step):
    """The job has a row for each token. This step adds one of its slots, unless that has no expert here."""

    slot: int
    slots: int
    weighted: bool = False

    keeps_zero = True

    @property
    def word(self) -> str:
        return "" if self.slot else "combine"

    @property
    def operands(self) -> tuple[Operand, Operand, Operand | None]:
        return (
            Operand(EXPERT_OUTPUTS, part=self.slot, routed=Routed(self.slots, per_slot=True)),
            Operand(ROUTING, "statistic", ("int32",), False, part=self.slot, parts=self.slots),
            Operand("weights", "statistic", part=self.slot, parts=self.slots) if self.weighted else None,
        )

    def adjoint(self, dtype: str) -> tuple[Step, ...] | None:
        return None if self.weighted else (Dispatch(self.slots), Store(dtype))

    def needs_row(self, wanted: Collection[str]) -> bool:
        return False

    def formula(self, xp: Namespace, h: Array, y: Array, place: Array, weight: Array) -> Array:
        term = xp.where(place >= 0, xp.take(y, xp.where(place < 0, ~place, place)), 0.0)
        if weight is not None:
            term = term * xp.where(place >= 0, weight, 0.0)
        return term if h is None else h + term

    @device
    def forward(
        self,
        h: tl.tensor,
        y: tl.tensor,
        place: tl.tensor,
        weight: tl.tensor,
        at: tile.Lanes,
        tiling: tl.constexpr,
    ) -> tl.tensor:
        if weight is not None:
            y *= tl.where(place >= 0, weight, 0.0)
        return h + y

    @device
    def backward(
        self,
        dh: tl.tensor,
        h: tl.tensor,
        y: tl.tensor,
        place: tl.tensor,
        weight: tl.tensor,
        at: tile.Lanes,
        tiling: tl.constexpr,
    ) -> tl.tuple:
        mine = tl.where(place >= 0, dh, 0.0)
        return dh, ((mine, tl.where(place >= 0, weight, 0.0)), (0.0, 0.0), (mine, y))


def combining(slots: int, weighted: bool) -> list[Step]:
    return [Combine(slot, slots, weighted) for slot in range(slots)]
