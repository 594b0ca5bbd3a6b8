"""A program that the recogniser found, in the form that a swap calls and a pickle holds."""

from __future__ import annotations

import dataclasses
import functools
from collections.abc import Sequence
from inspect import Signature
from typing import Any, TypeVar

import torch
from torch import Tensor

from xnorm._program import Program, Step
from xnorm._program.program import parse
from xnorm._program.step import STEPS
from xnorm._request import Op
from xnorm_torch._arrays import DTYPES as BY_NAME
from xnorm_torch._call import call
from xnorm_torch._private import constant_when_compiled

S = TypeVar("S", bound=Step)

_NAMES = ("bfloat16", "float16", "float32")
DTYPES = tuple(BY_NAME[name] for name in _NAMES)


class Fused:
    """Runs a program on arrays that come in the order of `operands`. One that the program lacks is None."""

    def __init__(self, program: Program, operands: tuple[str, ...]) -> None:
        self.program, self.operands = program, operands
        self._ops = _ops(program, operands)
        self._longer: dict[tuple[Step, ...], Fused] = {}

    def run(self, arrays: Sequence[Tensor | None], dtype: torch.dtype, backend: str) -> Tensor:
        return call(self._ops[dtype], arrays, {"backend": backend})[1]["y"]

    def followed_by(self, steps: tuple[Step, ...]) -> Fused:
        """With more steps before the store. Their operands come after its own."""
        longer = self._longer.get(steps)
        if longer is None:
            *own, store = self.program.steps
            names = [operand.name for step in steps for operand in step.operands if operand]
            longer = self._longer[steps] = Fused(Program(*own, *steps, store), (*self.operands, *names))
        return longer

    def step(self, kind: type[S]) -> S | None:
        return next((step for step in self.program.steps if isinstance(step, kind)), None)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Fused) and (self.program, self.operands) == (other.program, other.operands)

    def __hash__(self) -> int:
        return hash((self.program, self.operands))

    def __reduce__(self) -> tuple[Any, ...]:
        """A program's text stays readable when the steps' classes move or gain fields."""
        return _from_text, (self.program.text, self.operands)


def _from_text(text: str, operands: tuple[str, ...]) -> Fused:
    return Fused(parse(text), operands)


def with_options(program: Program, **options: Any) -> Program:
    """Sets each option in the steps that have it."""
    own = [{name: v for name, v in options.items() if name in vars(step)} for step in program.steps]
    return Program(*[dataclasses.replace(step, **o) for step, o in zip(program.steps, own, strict=True)])


@functools.lru_cache(256)
def _ops(program: Program, operands: tuple[str, ...]) -> dict[torch.dtype, Op]:
    """One op for each dtype of the result. Equal programs share them, and so their prepared launches."""
    return {BY_NAME[n]: _op(with_options(program, dtype=n, gate_dtype=n).text, operands) for n in _NAMES}


def _op(text: str, operands: tuple[str, ...]) -> Op:
    def swap(*arrays: Any) -> list[Step]:
        return [STEPS[name](*options) for name, options in _plain_steps(text)]

    swap.__signature__ = Signature()  # type: ignore[attr-defined]
    op = Op(swap, {})
    op.positional, op.arrays = operands, {name: name for name in operands}  # not all are Python's names
    return op


def _plain_steps(text: str) -> tuple[tuple[str, tuple[Any, ...]], ...]:
    """Each step's name and options. With dynamic shapes, Dynamo makes symbols of a stored step's numbers."""
    return tuple((type(step).__name__, dataclasses.astuple(step)) for step in parse(text).steps)


constant_when_compiled(_plain_steps)
