"""Our ops as nodes of the graph that holds both the forward and the backward pass."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

import torch
from torch import fx

from xnorm._program import Job
from xnorm_torch import _op
from xnorm_torch._compiler.own_ops import is_own_op

aten = torch.ops.aten

# These give the same elements in the same order.
RESHAPES = (
    aten.view.default,
    aten.reshape.default,
    aten._unsafe_view.default,
    aten.alias.default,
    aten.detach.default,
    aten.clone.default,
)
CONVERT = torch.ops.prims.convert_element_type.default
PASS = "partitioner_tag"  # the key, in a node's `meta`, of the pass that it belongs to


def job_of(node: fx.Node) -> Job:
    return _op.parse(node.args)[0]


def input_of(node: fx.Node) -> fx.Node:
    return node.all_input_nodes[0]


def index_of(result: fx.Node) -> Any:
    """Which of an op's outputs it is."""
    return result.args[1]


def is_forward(node: fx.Node) -> bool:
    return is_own_op(node) and not job_of(node).backward and not job_of(node).batch_axes


def with_reshapes(node: fx.Node) -> Iterator[fx.Node]:
    yield node
    for user in node.users:
        if user.target in RESHAPES:
            yield from with_reshapes(user)


def fakes_of(node: fx.Node) -> Any:
    return fx.map_arg(node.args, lambda source: source.meta["val"])


def evaluate(node: fx.Node) -> None:
    """Each node holds a fake of its result."""
    function: Any = node.target
    node.meta["val"] = function(*fakes_of(node))
    node.meta.pop("tensor_meta", None)
