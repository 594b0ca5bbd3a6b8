"""Puts the ops that the core has found into Dynamo's graph."""

from __future__ import annotations

import functools
import operator
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import fx
from torch.nn import functional

from xnorm._program.program import MOST_READERS
from xnorm._recognise.assembly import Fusion
from xnorm._recognise.graph import Node, nearby
from xnorm._recognise.placement import View
from xnorm._recognise.sizes import Shape
from xnorm_torch._arrays import dtype_of
from xnorm_torch._compiler import op  # noqa: F401  (importing it registers the op)
from xnorm_torch._compiler.dynamic import Sizes
from xnorm_torch._compiler.memory import Holder
from xnorm_torch._compiler.reader import Reading
from xnorm_torch._compiler.values import KEPT_META, example_of, order_of
from xnorm_torch._order import inverse

aten = torch.ops.aten


class _Result(NamedTuple):
    """One of an op's. Statements before the op, which can only want its shape, keep the old tensor."""

    position: int  # of the op
    tensor: fx.Node
    own: dict[int, fx.Node]  # a view for the reader at each position alone


class Writer:
    def __init__(self, module: fx.GraphModule, reading: Reading, backend: str) -> None:
        self._module, self._graph, self._reading, self._backend = module, module.graph, reading, backend
        self._memory, self._sizes = reading.memory, Sizes(reading)
        self._position = 0  # of the op that is being put in
        self._results: dict[Node, _Result] = {}
        self._copies: dict[fx.Node, fx.Node] = {}  # by the statement that writes to each
        self._written: dict[Node, fx.Node] = {}  # the same, by what it writes

    def write(self, fusions: Sequence[Fusion]) -> None:
        for statement, (target, result) in self._memory.writes.items():
            with self._graph.inserting_before(statement):
                self._copies[statement] = self._written[result] = copy = self._call(aten.clone, target)
            copy.meta["example_value"] = example_of(target)
        for fusion in filter(self._has_its_sizes, fusions):
            self._insert(fusion)
        for position, statement in enumerate(self._reading.statements):
            self._redirect(statement, position)
        self._remove_unused()
        self._graph.lint()
        self._module.recompile()

    def _has_its_sizes(self, fusion: Fusion) -> bool:
        """A size that depends on data may be known only after the op's place."""
        views = [view for _, view in (*fusion.inputs.values(), *fusion.outputs.values())]
        return all(self._sizes.is_known(n, fusion.position) for v in views for n in (*v.split, *v.shape))

    def _insert(self, fusion: Fusion) -> None:
        for node in _between(fusion):
            for number in self._reading.numbers.get(node.position, ()):
                float(number)  # a guard: the program holds this value

        y, view = fusion.outputs["y"]
        readers = self._readers(y)
        count, with_sum = min(max(len(readers), 1), MOST_READERS), "residual_out" in fusion.outputs
        self._position, place = fusion.position, self._reading.statements[fusion.position]
        with self._graph.inserting_before(self._copies.get(place, place)):
            arrays = [
                self._viewed(self._operand(a.node), a.view, a.node.shape) for a in fusion.inputs.values()
            ]
            arguments = (
                arrays,
                fusion.program.text,
                count,
                with_sum,
                self._reuses(fusion, readers),
                self._backend,
            )
            call = self._graph.call_function(torch.ops.xnorm.run_chain.default, arguments)
            call.meta = {key: value for key, value in place.meta.items() if key in KEPT_META}
            views = [self._result(call, index, y, view) for index in range(count)]
            self._results[y] = _Result(fusion.position, views[-1], dict(zip(readers, views, strict=False)))
            if with_sum:
                h, view = fusion.outputs["residual_out"]
                self._results[h] = _Result(fusion.position, self._result(call, count, h, view), {})

    def _readers(self, y: Node) -> list[int]:
        """Those that may each have a view of their own. Autograd lets nobody write to such a view."""
        sharing = self._memory.sharing(self._statement_of(y))
        if y.overwritten or any(user.op == "output" for one in sharing for user in one.users):
            return []
        return sorted({user.position for user in y.users})

    def _reuses(self, fusion: Fusion, readers: list[int]) -> bool:
        """The gradient from an MLP's last matmul has no other use."""
        from_a_matmul = len(readers) == 1 and fusion.outputs["y"].node.users[0].op == "matmul"
        return from_a_matmul and fusion.program.in_an_mlp

    def _statement_of(self, node: Node) -> fx.Node:
        """The one whose tensor an op's result takes the place of."""
        holder: Holder = node
        while isinstance(holder, Node):
            holder = self._memory.holders[holder]
        assert isinstance(holder, fx.Node)
        return self._memory.writes[holder].target if holder in self._memory.writes else holder

    def _operand(self, node: Node) -> fx.Node:
        """The op takes over the view of the last reader before it, which is likely to be one of its steps."""
        result = self._results.get(node)
        earlier = [position for position in result.own if position <= self._position] if result else []
        return self._find(node, max(earlier, default=self._position))

    def _moved(self, node: Node, position: int) -> fx.Node | None:
        """Where a node's tensor is now for the statement at this position, if no longer where it was."""
        holder: Holder | None = node
        while isinstance(holder, Node):
            if (result := self._results.get(holder)) and result.position <= position:
                return result.own.get(position, result.tensor)
            if holder in self._written:
                return self._written[holder]
            holder = self._memory.holders.get(holder)
        return None

    def _find(self, node: Node, position: int) -> fx.Node:
        if moved := self._moved(node, position):
            return moved
        while isinstance(holder := self._memory.holders[node], Node):
            node = holder
        if isinstance(holder, fx.Node):
            return holder
        with self._graph.inserting_before(self._reading.statements[node.position]):
            made = holder(self._graph, functools.partial(self._find, position=node.position))
        self._memory.holders[node] = made
        return made

    def _result(self, call: fx.Node, index: int, node: Node, view: View) -> fx.Node:
        """With the shape of the node that it stands for, and its strides where those could be told apart."""
        result = self._viewed(self._graph.call_function(operator.getitem, (call, index)), view)
        if all(self._reading.statements[user.position].target is functional.linear for user in node.users):
            return result
        example = example_of(self._statement_of(node))
        order = order_of(example)
        result = self._permuted(self._call(aten.contiguous, self._permuted(result, order)), inverse(order))
        if dtype_of(example) == node.dtype:
            result.meta["example_value"] = example
        return result

    def _call(self, function: Any, *arguments: Any) -> fx.Node:
        """AOTAutograd caches no graph that calls a method of a value with no example. So these are ops."""
        return self._graph.call_function(function.default, arguments)

    def _viewed(self, tensor: fx.Node, view: View, shape: Shape | None = None) -> fx.Node:
        """`shape` is the tensor's, if that is known."""
        if view.permutes:
            tensor, shape = self._permuted(self._reshaped(tensor, view.split), view.order), None
        return tensor if shape == view.shape else self._reshaped(tensor, view.shape)

    def _permuted(self, tensor: fx.Node, order: Sequence[int]) -> fx.Node:
        return tensor if [*order] == sorted(order) else self._call(aten.permute, tensor, [*order])

    def _reshaped(self, tensor: fx.Node, shape: Shape) -> fx.Node:
        sizes = [self._sizes.add_to(self._graph, size, self._position) for size in shape]
        return self._call(aten.reshape, tensor, sizes)

    def _redirect(self, statement: fx.Node, position: int) -> None:
        """Give it its arguments from where they now are."""
        moved = {old: self._moved(node, position) for old, node in self._reading.seen[statement].items()}
        if copy := self._copies.get(statement):
            target = self._memory.writes[statement].target
            copy.args, moved[target] = (moved[target] or target,), copy
        arguments = statement.args, statement.kwargs
        statement.args, statement.kwargs = fx.map_arg(arguments, lambda old: moved.get(old) or old)

    def _remove_unused(self) -> None:
        for statement in [*self._graph.nodes][::-1]:
            removable = statement in self._reading.pure or statement not in self._memory.positions
            write_is_read = statement in self._copies and len(self._copies[statement].users) > 1
            if removable and not statement.users and not write_is_read:
                self._graph.erase_node(statement)


def _between(fusion: Fusion) -> list[Node]:
    """The nodes from an op's inputs to its result."""
    inputs = {a.node for a in fusion.inputs.values()}
    return [*nearby(fusion.outputs["y"].node, lambda node: () if node in inputs else node.inputs, 1000)]
