"""Heads that are transposed in memory, as attention has them: run on them in that order, and give it back."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch

from xnorm._program import Arrays, Program


def memory_order(strides: Sequence[int]) -> list[int]:
    """The axes by falling stride. `sorted` cannot compare symbolic sizes."""
    order: list[int] = []
    for axis, stride in enumerate(strides):
        order.insert(len([other for other in order if strides[other] >= stride]), axis)
    return order


def order_for(program: Program, shape: Sequence[int], strides: Sequence[int]) -> list[int] | None:
    """The order of axes to run a rope in, for an input of this shape and strides. None keeps the order."""
    if all(step.pairs is None for step in program.steps):
        return None
    # A mask goes by the order of the axes, and scales that lie with the rows innermost do too.
    if any(step.numbered(None) is not step for step in program.steps):
        return None
    if program.ties_rows or any(operand.rows_innermost for operand in program.outputs.values()):
        return None
    moving = [axis for axis in range(len(shape) - 1) if shape[axis] != 1 and strides[axis] != 0]
    order = list(range(len(shape)))
    for axis, place in zip(moving, memory_order([strides[axis] for axis in moving]), strict=True):
        order[axis] = moving[place]
    return None if order == list(range(len(shape))) else order


def permuted(arrays: Arrays, order: Sequence[int]) -> Arrays:
    return {name: a.permute(order) if _has_axes(a, len(order)) else a for name, a in arrays.items()}


def inverse(order: Sequence[int]) -> list[int]:
    return [order.index(axis) for axis in range(len(order))]


def _has_axes(value: Any, count: int) -> bool:
    return isinstance(value, torch.Tensor) and value.ndim == count
