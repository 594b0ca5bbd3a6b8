"""Sort the tokens' slots by expert. It is a whole program, and its kernels are in `_kernels/sort.py`."""

from __future__ import annotations

from dataclasses import dataclass

from xnorm._dtypes import INTEGERS
from xnorm._program import Operand, Step
from xnorm._program.formula import Array, Namespace

MOST_EXPERTS = 4096  # a kernel keeps a count for each in registers


@dataclass(frozen=True)
class Route(Step):
    """`y` is each slot's row. Slots with no expert here take the last rows, and have their bits inverted.

    So every row belongs to one slot, and whoever writes the slots' rows writes them all.
    """

    experts: int

    sorts = True

    @property
    def word(self) -> str:
        return "route"

    @property
    def operands(self) -> tuple[Operand]:
        return (Operand("expert_ids", dtypes=INTEGERS, gradient=False),)

    @property
    def result(self) -> Operand:
        return Operand("y", dtypes=("int32",), gradient=False)

    @property
    def extras(self) -> tuple[Operand, ...]:
        return tuple(
            [Operand(name, "vector", ("int32",), False, table=self.experts) for name in ("sizes", "offsets")]
        )

    def formula(self, xp: Namespace, h: None, ids: Array) -> tuple[Array, Array, Array]:
        here = (ids >= 0) & (ids < self.experts)
        keys = xp.cast(xp.where(here, ids, self.experts), "int32")
        keys = keys.reshape((*ids.shape[:-2], ids.shape[-2] * ids.shape[-1]))
        places, sizes = (
            xp.order(xp.order(keys)).reshape(ids.shape),
            xp.tally(keys, self.experts + 1)[..., :-1],
        )
        return xp.where(here, places, ~places), sizes, sizes.cumsum(-1)
