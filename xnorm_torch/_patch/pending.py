"""A norm that has been called and has not run yet, so that the steps after it can join its kernel.

It is no tensor, so any code that was not meant to get one fails, and cannot lose a gradient in silence.
`uses` proves beforehand that no such code does.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn

from xnorm._program import Step
from xnorm._steps.modulate import Modulate
from xnorm._steps.scale import Scale

from .install import runs_its_swap
from .internals import is_observed, version_of
from .swaps import NormSwap, in_memory_order, is_ordinary
from .uses import ROPE, SCALE_AND_SHIFT, Use


class Pending:
    """With `shifted`, a product with it waits for the sum that follows."""

    def __init__(
        self, swap: NormSwap, x: Tensor, weights: list[Tensor | None], dtype: torch.dtype, shifted: bool
    ) -> None:
        self._swap, self._x, self._weights, self._shifted = swap, x, weights, shifted
        self._version = version_of(x)
        self.dtype, self.shape, self.device, self.stride = dtype, x.shape, x.device, x.stride

    def run(self, steps: tuple[Step, ...], arrays: Sequence[Tensor], dtype: torch.dtype) -> Tensor:
        """The norm and then these steps, whose operands are `arrays`."""
        _check_unchanged(self._x, self._version)
        assert self._swap.plain is not None
        inputs = (self._x, None, *self._weights, *arrays)
        return self._swap.plain.followed_by(steps).run(inputs, dtype, self._swap.backend)

    def alone(self) -> Tensor:
        _check_unchanged(self._x, self._version)
        assert self._swap.plain is not None
        return in_memory_order(
            self._swap.plain, 1, self._x, None, *self._weights, self.dtype, self._swap.backend
        )

    def transpose(self, first: int, second: int) -> Pending | Tensor:
        if {first, second} & {-1, len(self.shape) - 1}:
            return self.alone().transpose(first, second)
        _check_unchanged(self._x, self._version)
        return Pending(self._swap, self._x.transpose(first, second), self._weights, self.dtype, self._shifted)

    def __mul__(self, factor: Any) -> Any:
        if not self._takes(factor):
            return self.alone() * factor
        return _Product(self, factor) if self._shifted else self.modulated((Scale(),), factor)

    def __rmul__(self, factor: Any) -> Any:
        return self * factor if self._takes(factor) else factor * self.alone()

    def _takes(self, operand: Any) -> bool:
        """One that varies along inner axes alone would need an array of shares as large as the rows."""
        if not is_ordinary(operand) or operand.device != self.device or not self._x.is_contiguous():
            return False
        *rows, width = self.shape
        if not 0 < operand.ndim <= len(self.shape) or operand.shape[-1] != width:
            return False
        sizes = [1] * (len(self.shape) - operand.ndim) + [*operand.shape[:-1]]
        while sizes and sizes[-1] == 1:
            sizes.pop()
        return sizes == rows[: len(sizes)]

    def modulated(self, steps: tuple[Step, ...], *operands: Tensor) -> Tensor:
        dtype, rank = self.dtype, len(self.shape)
        for operand in operands:
            dtype = torch.promote_types(dtype, operand.dtype)
        return self.run(
            steps, [a if a.ndim == rank else a[(None,) * (rank - a.ndim)] for a in operands], dtype
        )


class _Product:
    def __init__(self, norm: Pending, factor: Tensor) -> None:
        self._norm, self._factor, self._version = norm, factor, version_of(factor)

    def _then(self, steps: tuple[Step, ...], *operands: Tensor) -> Tensor:
        _check_unchanged(self._factor, self._version)
        return self._norm.modulated((Scale(), *steps), self._factor, *operands)

    def __add__(self, shift: Any) -> Any:
        if not self._norm._takes(shift):
            return self._then(()) + shift
        return self._then((Modulate(scale=False),), shift)

    def __radd__(self, shift: Any) -> Any:
        if not self._norm._takes(shift):
            return shift + self._then(())
        return self + shift


def _check_unchanged(tensor: Tensor, version: int | None) -> None:
    if version_of(tensor) != version:
        raise RuntimeError(
            "the input of a norm, or its scale, was changed in place before the norm's result was used; "
            "name the module that calls this norm in the `exclude` of xnorm_torch.patch"
        )


def settled(value: Any) -> Any:
    return value.alone() if type(value) is Pending else value


def can_wait(swap: Any) -> bool:
    """Whether it is that of a norm over the last axis alone, with no gate."""
    if type(swap) is not NormSwap or swap.plain is None:
        return False
    return all(len(shape) == 1 for shape in (swap.trailing, *swap.weight_shapes) if shape is not None)


def _only_reads(module: Any) -> bool:
    """Whether a call of it is known to write to none of its arguments."""
    if not isinstance(module, nn.Module) or is_observed(module):
        return module is None  # which is not called
    return type(module) in (nn.Linear, nn.Identity) or can_wait(runs_its_swap(module))


def _may_miss_a_write(caller: nn.Module, use: Use) -> bool:
    """Inference mode counts no writes, so there must be no code that could make one."""
    if not torch.is_inference_mode_enabled():
        return False
    return use.meanwhile is None or not all(_only_reads(getattr(caller, n, None)) for n in use.meanwhile)


def start(caller: nn.Module, norm: nn.Module, use: Use, x: Any) -> Any:
    """Calls a norm. Its result is pending, unless a hook would miss it or the norm runs its own code."""
    swap = runs_its_swap(norm)
    if not can_wait(swap) or is_observed(norm) or type(norm).__call__ is not nn.Module.__call__:
        return norm(x)
    if _may_miss_a_write(caller, use):
        return norm(x)
    assert isinstance(swap, NormSwap)
    # A rope launches our kernel anyway, so even the smallest norm gains by joining it.
    found = None if use.kind != ROPE and swap.gives_way(x) else swap.admit(norm, x, None)
    if found is None or not (x.is_contiguous() or (swap.keeps_strides and x.stride(-1) == 1)):
        return norm(x)
    weight, bias, dtype = found
    return Pending(swap, x, [weight, bias], dtype, use.kind == SCALE_AND_SHIFT)
