"""Makes the result of an op with two norms again in the backward pass, and does not keep it.

Such an op keeps a row for each norm: its input, and the sum. Inductor would keep only the first, and work the
sum out again. We cannot, but the result follows from the sum in one short pass, so the memory is the same.
"""

from __future__ import annotations

import operator
from typing import Any

import torch
from torch import fx

from xnorm._program import Program, forward_job
from xnorm._steps.read import Read
from xnorm_torch import _op
from xnorm_torch._compiler.joint_nodes import (
    PASS,
    RESHAPES,
    evaluate,
    index_of,
    input_of,
    is_forward,
    job_of,
    with_reshapes,
)


def remake_results(graph: fx.Graph) -> None:
    positions = {node: position for position, node in enumerate(graph.nodes)}
    for call in [*filter(is_forward, graph.nodes)]:
        job = job_of(call)
        results = {job.names[index_of(result)]: result for result in call.users}
        norms = sum(step.normalises for step in job.program.steps)
        if norms < 2 or not {"y", "residual_out"} <= results.keys() or call.meta.get("recompute"):
            continue
        views = [*with_reshapes(results["y"])]
        reads = [(user, view) for view in views for user in view.users if _reads_in_backward(user)]
        arguments = _from_the_sum(call, results["residual_out"])
        if reads and all(map(_is_kept, arguments[0])):
            with graph.inserting_before(min((user for user, _ in reads), key=positions.__getitem__)):
                again = _in_backward(graph.call_function(torch.ops.xnorm.run_program.default, arguments))
                remade = {results["y"]: _in_backward(graph.call_function(operator.getitem, (again, 0)))}
            for user, view in sorted(reads, key=lambda read: positions[read[0]]):
                with graph.inserting_before(user):
                    user.replace_input_with(view, _same_view(view, remade))


def _reads_in_backward(node: fx.Node) -> bool:
    return node.meta.get(PASS) == "is_backward" and node.target not in (
        *RESHAPES,
        torch.ops.aten.sym_size.int,
    )


def _is_kept(array: fx.Node) -> bool:
    """Those of a frozen op are not, and so its weight may change before the backward pass."""
    return any(_reads_in_backward(user) for view in with_reshapes(array) for user in view.users)


def _from_the_sum(call: fx.Node, total: fx.Node) -> tuple[Any, ...]:
    """The arguments of an op that gives the same `y`."""
    job, backend, given = _op.parse(call.args)
    program = Program(Read(), *job.program.steps[job.program.results["residual_out"] + 1 :])
    inputs = {name: total if name == "x" else given[name] for name in program.inputs}
    return _op.arguments(forward_job(program, for_backward=False), backend, inputs)


def _same_view(view: fx.Node, remade: dict[fx.Node, fx.Node]) -> fx.Node:
    if view not in remade:
        source = _same_view(input_of(view), remade)
        remade[view] = _in_backward(
            view.graph.node_copy(view, lambda a: source if a is input_of(view) else a)
        )
    return remade[view]


def _in_backward(node: fx.Node) -> fx.Node:
    evaluate(node)
    node.meta[PASS] = "must_be_in_backward"
    return node
