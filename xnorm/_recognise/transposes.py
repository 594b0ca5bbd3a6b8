"""Sees through the transposes that `vmap` puts inside a rope.

Mapped over the heads, a rope slices its input as it lies. Then each part is transposed by itself, and the
result is transposed back. No one array is then the rope's row. The same code without the transposes has one.
"""

from __future__ import annotations

import functools
from collections.abc import Sequence

from xnorm._recognise.graph import Graph, Node, behind, nearby

ELEMENTWISE = ("cast", "add", "sub", "mul")
REACH = 48  # nodes that are searched


class _DoesNotCancel(Exception):
    pass


def permuted(graph: Graph, result: Node, order: Sequence[int]) -> Node:
    """`result` with its axes in this order. Where that undoes the transposes in a rope, it has neither."""
    moved = max((axis + 1 for axis, source in enumerate(order) if axis != source), default=0)

    def order_of(node: Node) -> tuple[int, ...]:
        return *order[:moved], *range(moved, len(node.shape))

    def made(op: str, inputs: Sequence[Node], like: Node, detail: object = None) -> Node:
        return graph.add(op, inputs, [like.shape[axis] for axis in order_of(like)], like.dtype, detail)

    def cancels(node: Node) -> bool:
        if node.op != "permute" or len(node.shape) < moved:
            return False
        return [node.detail[axis] for axis in order_of(node)] == [*range(len(node.shape))]

    def parts(node: Node) -> Sequence[Node]:
        """Its inputs, if it does the same at each place of the axes that move."""
        joins = node.op == "join" and node.detail[0] >= moved
        keeps = node.op == "reshape" and node.inputs[0].shape[:moved] == node.shape[:moved]
        return node.inputs if node.op in ELEMENTWISE or joins or keeps else ()

    @functools.cache
    def without_transposes(node: Node) -> Node:
        if cancels(node):
            return node.inputs[0]
        if node.op == "constant":
            return made("constant", (), node, node.detail)
        if node.shape[:moved] != result.shape[:moved]:  # a table, which costs little to transpose
            stay = [axis for axis in order_of(node) if node.shape[axis] != 1]
            op, detail = ("reshape", None) if stay == sorted(stay) else ("permute", order_of(node))
            return made(op, [node], node, detail)
        if node not in near or not parts(node):
            raise _DoesNotCancel
        return made(node.op, [*map(without_transposes, node.inputs)], node, node.detail)

    near = [*nearby(result, parts, REACH)]
    sources = {node.inputs[0] for node in near if cancels(node)}
    if len(sources) > 1 and any(behind(node).op == "join" for node in [*near, *sources]):
        try:
            return without_transposes(result)
        except _DoesNotCancel:
            pass
    return made("permute", [result], result, tuple(order))
