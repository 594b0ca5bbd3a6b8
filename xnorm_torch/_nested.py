"""Nested tensors: run the op on their rows, and nest the results as the input was."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from xnorm._program import Arrays, Program
from xnorm_torch import _private


def among(arrays: Arrays) -> bool:
    return any(_is_nested(a) for a in arrays.values())


def on_rows(
    first: Any, inputs: Arrays, buffers: Arrays, run: Callable[[Arrays], tuple[Program, Arrays]]
) -> tuple[Program, Arrays]:
    """`run` takes dense inputs and buffers. A jagged tensor is read in place, and a strided one is copied."""
    if not _is_nested(first):
        raise ValueError("the first array must be nested if another is, got a dense one")
    if not _has_one_width(first):
        raise ValueError(f"a nested tensor's last axis must not be ragged, got shape {_shape(first)}")
    if buffers and first.layout != torch.jagged:
        raise ValueError("out, residual_out and scale_out need the jagged layout, got the strided one")

    def dense(name: str, array: Any) -> Any:
        if not isinstance(array, Tensor) or (not array.is_nested and (array.ndim < 2 or array.numel() == 1)):
            return array
        if not array.is_nested or _leading(array) != _leading(first) or not _has_one_width(array):
            raise ValueError(f"{name} must be nested as the input is, {_shape(first)}, got {_shape(array)}")
        if array.layout == torch.jagged:
            return array.values()
        return torch.cat([part.reshape(-1, part.shape[-1]) for part in array.unbind()])

    program, outputs = run({name: dense(name, a) for name, a in (inputs | buffers).items()})
    if program.ties_rows:
        raise ValueError(
            "routing, tiles, and transposed or swizzled results need dense arrays, got a nested one"
        )
    results = {n: _nested_as(first, a) if program.outputs[n].in_every_row else a for n, a in outputs.items()}
    return program, results | buffers


def _nested_as(model: Any, rows: Tensor) -> Tensor:
    if model.layout == torch.jagged:
        axis, known = _private.ragged_axis(model), _private.known_lengths(model)
        return torch.nested.nested_tensor_from_jagged(rows, model.offsets(), model.lengths(), axis, **known)
    shapes = _leading(model)
    parts = zip(rows.split([shape.numel() for shape in shapes]), shapes, strict=True)
    return torch.nested.as_nested_tensor([part.reshape(*shape, rows.shape[-1]) for part, shape in parts])


def _is_nested(value: Any) -> bool:
    return isinstance(value, Tensor) and value.is_nested


def _has_one_width(nested: Tensor) -> bool:
    if nested.layout == torch.jagged:
        return _private.ragged_axis(nested) != nested.ndim - 1
    return nested.ndim > 1 and len({part.shape[-1] for part in nested.unbind()}) == 1


def _leading(nested: Tensor) -> Any:
    """The sizes of all axes but the last: of the whole if it is jagged, or else of each part."""
    if nested.layout == torch.jagged:
        return nested.shape[:-1]
    return [part.shape[:-1] for part in nested.unbind()]


def _shape(tensor: Tensor) -> Any:
    if tensor.is_nested and tensor.layout != torch.jagged:
        return [tuple(part.shape) for part in tensor.unbind()]
    return tuple(tensor.shape)
