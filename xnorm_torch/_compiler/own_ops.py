"""Reads a call of xnorm's own op, as a patched model or one of our functions makes it."""

from __future__ import annotations

from collections.abc import Callable, Iterable
from typing import Any

import torch
from torch import fx

from xnorm._program import Job
from xnorm._recognise.graph import Graph, Known, Node
from xnorm._steps.read import Read
from xnorm._steps.store import Store
from xnorm_torch import _op
from xnorm_torch._compiler.memory import Seen
from xnorm_torch._compiler.values import example_of

Like = Callable[[str, Iterable[Node], Any], Node]  # adds a node with the shape and dtype of a tensor


def is_own_op(statement: fx.Node) -> bool:
    return statement.target is torch.ops.xnorm.run_program.default


def read_own_op(graph: Graph, like: Like, statement: fx.Node, seen: Seen) -> list[Node]:
    """A node for each of its results."""
    job, _, inputs = _op.parse(statement.args)
    program, results = job.program, example_of(statement)
    if not _may_grow(job):
        whole = graph.add("program", seen.values(), (), "unknown", program)
        return [like("opaque", [whole], result) for result in results]
    x, *others = (seen[inputs[name]] for name in program.inputs)
    operands = [graph.with_rank(node, len(x.shape)) for node in others]
    known = Known(program.steps[1:-1], tuple(program.inputs)[1:])
    y = graph.add("steps", [x, *operands], x.shape, dict(job.outputs)["y"], known)
    return [
        y if name == "y" else like("input", (), result)
        for name, result in zip(job.names, results, strict=True)
    ]


def _may_grow(job: Job) -> bool:
    """Whether it is a norm or a rope with one result, which more steps may come before or after."""
    program = job.program
    first, steps, last = program.steps[0], program.steps[1:-1], program.steps[-1]
    if job.backward or job.batch_axes or first != Read() or not isinstance(last, Store):
        return False
    if any(step.numbered(None) is not step for step in steps):  # a mask depends on the order of the axes
        return False
    one_result = [name for name in job.names if name not in program.measured] == [*program.results] == ["y"]
    return one_result and any(step.normalises or step.pairs for step in steps)
