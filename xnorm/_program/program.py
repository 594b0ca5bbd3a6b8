"""A program is a tuple of steps. The first makes the row, and the last writes `y`."""

from __future__ import annotations

import ast
import functools
import operator

from xnorm._program.operands import Operand
from xnorm._program.step import STEPS, Step

VERSION = "v1"

# Where several ops read `y`, each sends back a gradient: d_y, d_y', d_y'' and so on. The kernel adds them up.
AGAIN = "'"
MOST_READERS = 4  # that the compilers give a gradient of their own


class Program:
    """Steps, and tables of their arrays. Two programs with the same text are equal.

    Dynamo traces this constructor for each call in a model, so it keeps to plain Python, and to one pass.
    """

    def __init__(self, *steps: Step) -> None:
        self.steps = steps
        inputs: dict[str, Operand] = {}
        outputs: dict[str, Operand] = {}
        results: dict[str, int] = {}  # the outputs that hold the row, each with the step that writes it
        carriers, measured, texts, learned, differentiable = [], [], [], [], []
        reach, routed, in_blocks = 0, False, False
        for index, step in enumerate(steps):
            texts.append(_spell(step))
            for operand in step.operands:
                if operand is not None:
                    inputs[operand.name] = operand
                    learned += [operand.name] * operand.gradient
                    routed = routed or operand.routed is not None
            result = step.result
            if result is not None:
                outputs[result.name], results[result.name] = result, index
                if result.gradient:
                    carriers.append(result.name)
                    reach, differentiable = index + 1, [*learned]
            for operand in step.statistics:
                if operand is not None:
                    outputs[operand.name] = operand
                    measured += [operand.name] * step.normalises
                    in_blocks = in_blocks or operand.blocks is not None
        for operand in steps[-1].extras:
            outputs[operand.name], in_blocks = operand, True

        self.text = f"{VERSION}: {', '.join(texts)}"
        self.inputs, self.outputs, self.results = inputs, outputs, results
        self.lead = next(iter(inputs))  # the input whose shape, device and sharding the others follow
        self.carriers: list[str] = carriers  # the results that have a gradient
        self.reach = reach  # how many of the steps it passes through
        self.differentiable: list[str] = differentiable  # the inputs that it comes to
        self.measured: list[str] = measured  # the outputs that only the backward pass needs
        self.routed = routed  # whether it reaches an array through a routing
        self.ties_rows = routed or in_blocks  # whether its outputs depend on which rows come together
        # An MLP's arrays are a block's largest, so it pays to write over the gradient that comes in.
        self.in_an_mlp = not any(step.normalises or step.pairs for step in self.steps)

    def operand(self, name: str) -> Operand:
        """For an input, an output, or the gradient of either, which is `d_` and its name."""
        name = name.rstrip(AGAIN)
        name = name if name in self.inputs or name in self.outputs else name.removeprefix("d_")
        return self.inputs[name] if name in self.inputs else self.outputs[name]

    def up_to(self, result: str) -> Program:
        """The steps that make one of the results."""
        return Program(*self.steps[: self.results[result] + 1])

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Program) and self.text == other.text

    def __hash__(self) -> int:
        return hash(self.text)

    def __repr__(self) -> str:
        return self.text


def _spell(step: Step) -> str:
    """Defaults are left out, so a step can gain a field without changing the text of older programs."""
    names: tuple[str, ...] = step.__match_args__
    values = [(name, _fixed(getattr(step, name))) for name in names]
    usual = [name for name, value in values if value == getattr(type(step), name, ...)]
    options = [f"{name}={value!r}" for name, value in values if name not in usual]
    return f"{type(step).__name__}({', '.join(options)})"


def _fixed(value: object) -> object:
    """With dynamic shapes, Dynamo makes symbols of numbers, and cannot print those. These calls fix them."""
    if isinstance(value, float):
        return float.fromhex(value.hex())
    return operator.index(value) if isinstance(value, int) and not isinstance(value, bool) else value


@functools.lru_cache(1024)
def parse(text: str) -> Program:
    """The program with this text. Exported graphs hold such texts, so steps and fields keep their names."""
    version, _, steps = text.partition(": ")
    try:
        if version != VERSION:
            raise KeyError(version)
        return Program(*map(_step, ast.parse(f"[{steps}]", mode="eval").body.elts))  # type: ignore[attr-defined]
    except (AttributeError, KeyError, SyntaxError, TypeError, ValueError) as error:
        raise ValueError(f"cannot read the program {text!r}; a later xnorm may have written it") from error


def _step(call: ast.Call) -> Step:
    options = {str(keyword.arg): ast.literal_eval(keyword.value) for keyword in call.keywords}
    return STEPS[call.func.id](**options)  # type: ignore[attr-defined]
