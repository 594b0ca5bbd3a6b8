"""From statements to the neutral graph."""

from __future__ import annotations

import functools
import math
from typing import Any

import jax
import numpy as np

from xnorm._recognise.graph import Graph, Known, Node
from xnorm._steps.read import Read
from xnorm_jax import _mark
from xnorm_jax._fuse import complexes, primitives
from xnorm_jax._fuse.complexes import Parts
from xnorm_jax._fuse.primitives import FLOATS, Call, Unknown
from xnorm_jax._fuse.statements import Block, Slot, Statement

MOST_KNOWN = 4096  # elements of an array of indices that is worked out while tracing


class Reading:
    """A node's source is just its position, by which the reports of nested jaxprs can be put in order."""

    def __init__(self, block: Block) -> None:
        self.graph = Graph()
        self.slots: dict[Node, Slot] = {}  # of the visible nodes
        self.parts: dict[Node, str] = {}  # those that are the "real" or the "imag" part of their slot
        self._values: dict[Slot, Node | Parts] = {}
        self._known: dict[Slot, np.ndarray] = {}

        self.graph.position = -1
        for slot in block.inputs:
            self._define(slot, "input", [])
        for position, statement in enumerate(block.statements):
            self._take_constants(statement.inputs)
            self.graph.position, self.graph.source = position, functools.partial(str, position)
            self._read(statement)
        self._take_constants(block.outputs)
        self.graph.position = len(block.statements)
        self.graph.add("opaque", self._nodes(block.outputs), (), "unknown")

    def _take_constants(self, slots: list[Slot]) -> None:
        self.graph.position = -1
        for slot in slots:
            if slot in self._values:
                continue
            shape, dtype = _type(slot)
            if dtype == "unknown" or math.prod(shape) > 1 or not _is_concrete(slot.value):
                self._define(slot, "input", [])
                continue
            self._known[slot] = value = np.asarray(slot.value, dtype)
            number = complex(value.item())
            if dtype == "complex64":
                parts = [
                    self.graph.add("constant", (), shape, "float32", n) for n in (number.real, number.imag)
                ]
                self._values[slot] = Parts(*parts)
            else:
                self._hold(slot, self.graph.add("constant", (), shape, dtype, number.real))

    def _read(self, statement: Statement) -> None:
        self._work_out(statement)
        marked = _mark.find(statement.params["jaxpr"]) if statement.name == "jit" else None
        mark, variables = marked or (None, [])
        if isinstance(mark, _mark.Dot):
            return self._unread(statement, "matmul")
        if mark and mark.backend != "native":
            return self._own_op(statement, mark, variables)
        try:
            values = self._translate(statement)
        except Unknown:
            return self._unread(statement, _kind(statement))
        for slot, value in zip(statement.outputs, values, strict=True):
            self._hold(slot, value)

    def _work_out(self, statement: Statement) -> None:
        if statement.name in primitives.IN_NUMPY and all(slot in self._known for slot in statement.inputs):
            shape, dtype = _type(statement.outputs[0])
            if dtype != "unknown" and math.prod(shape) <= MOST_KNOWN:
                with np.errstate(all="ignore"):
                    inputs = [self._known[slot] for slot in statement.inputs]
                    value = primitives.IN_NUMPY[statement.name](*inputs, **statement.params)
                    self._known[statement.outputs[0]] = np.asarray(value).astype(dtype)

    def _translate(self, statement: Statement) -> list[Any]:
        dtypes = {_type(slot)[1] for slot in statement.inputs + statement.outputs}
        rules: dict[str, Any] = complexes.RULES if "complex64" in dtypes else primitives.RULES
        if statement.name not in rules or "unknown" in dtypes:
            raise Unknown
        shapes, (dtype, *_) = zip(*map(_type, statement.outputs), strict=True)
        dtype = "float32" if dtype == "complex64" else dtype
        if dtype not in FLOATS:
            raise Unknown
        call = Call(self.graph, [*shapes], dtype, [self._known.get(slot) for slot in statement.inputs])
        found = rules[statement.name](
            call, *[self._values[slot] for slot in statement.inputs], **statement.params
        )
        return found if isinstance(found, list) else [found]

    def _hold(self, slot: Slot, value: Node | Parts) -> None:
        """Each slot has a node of its own, made at its statement."""
        shape, dtype = _type(slot)
        if isinstance(value, Parts):
            self._values[slot] = Parts(*[self._spread(part, shape) for part in value])
            return
        node = self._spread(value, shape)
        if node.visible or node.position != self.graph.position:
            node = self.graph.add("cast", [node], shape, dtype)
        node.visible, self.slots[node], self._values[slot] = True, slot, node

    def _spread(self, node: Node, shape: tuple[int, ...]) -> Node:
        """A constant that a rule leaves out may have been what gave the result its shape."""
        if node.shape == shape:
            return node
        return self.graph.add("expand", [self.graph.with_rank(node, len(shape))], shape, node.dtype)

    def _define(self, slot: Slot, op: str, inputs: list[Node]) -> None:
        shape, dtype = _type(slot)
        if dtype != "complex64":
            return self._hold(slot, self.graph.add(op, inputs, shape, dtype))
        self._values[slot] = parts = Parts(*[self.graph.add(op, inputs, shape, "float32") for _ in range(2)])
        for name, node in parts._asdict().items():
            node.visible, self.slots[node], self.parts[node] = True, slot, name

    def _nodes(self, slots: list[Slot]) -> list[Node]:
        values = [self._values[slot] for slot in slots]
        return [node for value in values for node in (value if isinstance(value, Parts) else [value])]

    def _unread(self, statement: Statement, op: str, detail: Any = None) -> None:
        inputs = self._nodes(statement.inputs)
        if len(statement.outputs) != 1 or op == "program":
            op, inputs = "opaque", [self.graph.add(op, inputs, (), "unknown", detail)]
        for slot in statement.outputs:
            self._define(slot, op, inputs)

    def _own_op(self, statement: Statement, mark: _mark.Mark, variables: list[Any]) -> None:
        program, steps = mark.program, mark.program.steps[1:-1]
        if (
            not mark.as_called
            or len(statement.outputs) != 1
            or program.steps[0] != Read()
            or not program.carriers == [*program.results] == ["y"]
            or any(step.numbered(None) is not step for step in steps)
            or not any(step.normalises or step.pairs for step in steps)
            or any(_type(slot)[1] not in FLOATS for slot in statement.inputs)
        ):
            return self._unread(statement, "program", program)
        slots = dict(zip(statement.params["jaxpr"].invars, statement.inputs, strict=True))
        x, *others = self._nodes([slots[variable] for variable in variables])
        operands = [self.graph.with_rank(node, len(x.shape)) for node in others]
        known, (y,) = Known(steps, (*program.inputs,)[1:]), statement.outputs
        self._hold(y, self.graph.add("steps", [x, *operands], *_type(y), known))


def _type(slot: Slot) -> tuple[tuple[int, ...], str]:
    """The shape and dtype of an array that the graph can describe. Anything else has the dtype "unknown"."""
    aval = slot.aval
    if (
        not isinstance(aval, jax.core.ShapedArray)
        or not isinstance(aval.dtype, np.dtype)
        or aval.dtype in (jax.dtypes.float0, np.complex128)
        or any(jax.export.is_symbolic_dim(size) or size == 0 for size in aval.shape)
        or aval.memory_space != jax.memory.Space.Device
        or any(kind.reduced or kind.unreduced for kind in (aval.sharding.spec, aval.manual_axis_type))
    ):
        return (), "unknown"
    return tuple(map(int, aval.shape)), str(aval.dtype)


def _is_concrete(value: Any) -> bool:
    return not isinstance(value, jax.core.Tracer)


def _kind(statement: Statement) -> str:
    if statement.name in primitives.MATMULS:
        return "matmul"
    return "pointwise" if statement.name in primitives.POINTWISE else "opaque"
