"""Makes one statement of the `fp8.dot`s that share an input, so that it is cast once."""

from __future__ import annotations

from collections.abc import Hashable, Sequence
from dataclasses import dataclass
from typing import Any

from xnorm_jax import _dots, _mark
from xnorm_jax._fuse.statements import Block, Slot, Statement


@dataclass(frozen=True)
class Dots:
    """The function of such a statement. It takes the input, and then each weight."""

    recipe: str
    backend: str

    def __call__(self, x: Any, *weights: Any) -> Sequence[Any]:
        return _dots.dots(self.recipe, self.backend, x, weights)


def shared(block: Block, backend: str) -> Block:
    """A dot that leaves its backend to "auto" gets this one."""
    statements: list[Statement] = []
    origins: dict[Slot, Hashable] = {}
    groups: dict[Hashable, Statement] = {}
    for statement in block.statements:
        if statement.name in ("reshape", "convert_element_type"):  # each layer may do so for itself
            x = statement.inputs[0]
            how = statement.params.get("dimensions"), statement.outputs[0].aval
            origins[statement.outputs[0]] = origins.get(x, x), how
        if (dot := _as_dot(statement, backend)) is not None:
            (x, weight), statement = dot.inputs, dot
            key = origins.get(x, x), dot.function, dot.outputs[0].aval.manual_axis_type
            if key in groups and _move_up(statements, weight, before=groups[key]):
                groups[key].inputs.append(weight)
                groups[key].outputs += dot.outputs
                continue
            groups[key] = dot
        statements.append(statement)
    return Block(block.inputs, statements, block.outputs).pruned()


def _as_dot(statement: Statement, backend: str) -> Statement | None:
    mark, _ = (statement.name == "jit" and _mark.find(statement.params["jaxpr"])) or (None, None)
    if not isinstance(mark, _mark.Dot) or not mark.as_called or len(statement.inputs) != 2:
        return None
    function = Dots(mark.recipe, backend if mark.backend == "auto" else mark.backend)
    return Statement(statement.equations, [*statement.inputs], [*statement.outputs], function)


def _move_up(statements: list[Statement], slot: Slot, before: Statement) -> bool:
    """Have a slot made before a statement. False if that takes the statement's results, or has effects."""
    start, needed, moved = statements.index(before), {slot}, []
    for statement in statements[start:][::-1]:
        if not needed.isdisjoint(statement.outputs):
            if statement is before or statement.equations[0].effects:
                return False
            needed.update(statement.inputs)
            moved.append(statement)
    statements[start:] = moved[::-1] + [
        statement for statement in statements[start:] if statement not in moved
    ]
    return True
