"""The casts of fp8 training, for both frontends."""

from __future__ import annotations

from typing import Any, ClassVar, NamedTuple

from xnorm._quant import Quant


class TrainingQuant(Quant):
    _least_amax: ClassVar[float] = 1e-12  # gradients are small, and the usual floor would flush them


class Recipe(NamedTuple):
    rows: Quant  # for an array that one matmul takes
    both: Quant  # for one that another matmul takes transposed
    weight: Quant  # the same, for a weight


def _quant(**options: Any) -> Quant:
    return TrainingQuant("float8_e4m3fn", power_of_two=True, **options)


RECIPES = {
    "rowwise": Recipe(_quant(), _quant(transposed=True), _quant(transposed=True)),
    "blockwise": Recipe(
        _quant(group_size=128, column_major=True),
        _quant(group_size=128, column_major=True, transposed=True),
        _quant(group_size=(128, 128), transposed=True),
    ),
}
