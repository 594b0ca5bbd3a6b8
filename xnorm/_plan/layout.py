"""From arrays' strides to the few that the kernels take (see `_kernels/tile.py`)."""

from __future__ import annotations

import math
from typing import Any, NamedTuple

from xnorm._plan.records import Operand, Ref
from xnorm._spec import SCALARS, STATISTICS, VECTORS, Shape, Spec


class Layout(NamedTuple):
    refs: dict[str, Ref]
    unit: int
    staged: tuple[str, ...]


def dense_strides(shape: Shape) -> tuple[int, ...]:
    return tuple(math.prod(shape[axis + 1 :]) for axis in range(len(shape)))


def column_major_strides(spec: Spec, shape: Shape) -> tuple[int, ...]:
    """Strides with the rows innermost, within each of vmap's batches."""
    batch, rows = shape[: spec.batch_axes], shape[spec.batch_axes : -1]
    strides = dense_strides((*batch, shape[-1], *rows))
    return (*strides[: len(batch)], *strides[len(batch) + 1 :], strides[len(batch)])


def arrange(spec: Spec, width: int, arrays: dict[str, Operand]) -> Layout:
    """Each array's kernel argument. One that has none as it is gets that of a dense copy."""
    found = {name: _strides(spec, name, array) for name, array in arrays.items()}
    staged = tuple(name for name, strides in found.items() if strides is None)
    for name in staged:
        found[name] = _strides(spec, name, arrays[name]._replace(strides=None))

    in_units = {name: strides[0] for name, strides in found.items() if strides and _is_vectorised(name)}
    multiples = [
        step for part in in_units.values() for step in ((part,) if isinstance(part, int) else part[:3])
    ]
    unit = math.gcd(16, width if spec.packed else 0, *multiples)
    for name, part in in_units.items():
        found[name] = (
            part // unit if isinstance(part, int) else (*(s // unit for s in part[:3]), *part[3:]),
        )
    return Layout({name: Ref(name, strides or ()) for name, strides in found.items()}, unit, staged)


def _is_vectorised(name: str) -> bool:
    return name not in STATISTICS and name not in SCALARS


def _strides(spec: Spec, name: str, array: Operand) -> tuple[Any, ...] | None:
    """What follows the array's pointer, in elements: () if nothing does, and None if nothing would do."""
    if name in ("d_x_bias", "d_weight", "d_bias", "static_scale"):
        return ()  # one per batch, and always dense
    shape, axes = array.shape, spec.batch_axes
    strides = dense_strides(shape) if array.strides is None else array.strides
    batch = _merge(shape[:axes], strides[:axes])
    if len(batch) > 1:
        return None
    batch_stride = batch[0][1] if batch else 0
    if name in SCALARS:
        return (batch_stride,) if batch_stride else ()
    column_stride = strides[-1] if shape[-1] > 1 else 1
    if column_stride != 1 and _is_vectorised(name):
        return None
    if name in VECTORS:
        return (batch_stride,) if batch_stride else ()
    if _merge(shape, strides) in ([], [(math.prod(shape), 1)]):
        return ()

    rows = _merge(shape[axes:-1], strides[axes:-1]) or [(1, 0)]
    if len(rows) > 2:
        return None
    size, stride = rows[-1]
    row_strides = (batch_stride, stride) if len(rows) == 1 else (batch_stride, stride, rows[0][1], size)
    return (row_strides,) if _is_vectorised(name) else (row_strides, column_stride)


def _merge(shape: Shape, strides: tuple[int, ...]) -> list[tuple[int, int]]:
    """The fewest (size, stride) axes that address the same elements in the same order."""
    axes: list[tuple[int, int]] = []
    for size, stride in zip(shape, strides, strict=True):
        if size == 1:
            continue
        if axes and axes[-1][1] == size * stride:
            size *= axes.pop()[0]
        axes.append((size, stride))
    return axes
