"""Reads a matmul. Its roundings and its bias are nodes of their own, which a chain may take over."""

from __future__ import annotations

import operator
from collections.abc import Callable
from typing import Any

import torch
from torch import fx
from torch.nn import functional

from xnorm._recognise.graph import Graph, Node
from xnorm._recognise.sizes import Shape
from xnorm_torch._arrays import dtype_of
from xnorm_torch._compiler.memory import Memory, Seen
from xnorm_torch._compiler.values import example_of

# Under autocast each rounds its first few arguments, of which this is the number.
FACTORS: dict[Any, int] = {
    functional.scaled_dot_product_attention: 3,
    torch.ops.xnorm.fp8_linear.default: 1,
    **dict.fromkeys((functional.linear, operator.matmul, torch.matmul, torch.mm, torch.bmm), 2),
    **dict.fromkeys(("matmul", "mm", "bmm"), 2),
}


def is_a_matmul(statement: fx.Node) -> bool:
    return statement.target in FACTORS and statement.op != "call_module" and "out" not in statement.kwargs


class Matmuls:
    def __init__(self, graph: Graph, memory: Memory) -> None:
        self._graph, self._memory = graph, memory
        self._roundings: dict[tuple[Node, str], Node] = {}

    def read(self, statement: fx.Node, seen: Seen, shape: Shape) -> Node:
        """It puts the roundings into `seen`."""
        dtype, count = dtype_of(example_of(statement)), FACTORS[statement.target]
        factors = [source for source in statement.args[:count] if isinstance(source, fx.Node)]
        seen.update({source: self._rounded(seen[source], dtype) for source in factors})

        bias = statement.args[-1] if statement.target is functional.linear and statement.args[2:] else None
        if not isinstance(bias, fx.Node) or bias in factors:
            return self._graph.add("matmul", seen.values(), shape, dtype)
        x, weight = (seen[source] for source in factors)

        def without_bias(graph: fx.Graph, find: Callable[[Node], fx.Node]) -> fx.Node:
            return graph.call_function(functional.linear, (find(x), find(weight)))

        product = self._memory.hold(self._graph.add("matmul", [x, weight], shape, dtype), without_bias)
        return self._graph.elementwise("add", [product, seen[bias]], dtype)

    def _rounded(self, node: Node, dtype: str) -> Node:
        if node.dtype != "float32" or dtype not in ("bfloat16", "float16") or node.op == "input":
            return node
        if (node, dtype) not in self._roundings:
            cast = self._graph.add("cast", [node], node.shape, dtype)
            self._roundings[node, dtype] = self._memory.hold(cast, node)
        return self._roundings[node, dtype]
