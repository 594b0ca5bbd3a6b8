"""Makes a cast once for all the matmuls that share its input, and as the last step of the op before it.

This is a pass over the graph that holds both the forward and the backward pass. Only there can one tell that
no gradient needs the uncast tensor.
"""

from __future__ import annotations

import operator
from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import torch
from torch import fx

from xnorm._passes import passes
from xnorm._program import Job, Program
from xnorm._steps.read import Read
from xnorm._steps.round import Round
from xnorm._steps.store import Store
from xnorm_torch import _op
from xnorm_torch._compiler.joint import with_pass
from xnorm_torch._compiler.joint_nodes import (
    CONVERT,
    PASS,
    RESHAPES,
    evaluate,
    fakes_of,
    index_of,
    input_of,
    is_forward,
    job_of,
    with_reshapes,
)

aten = torch.ops.aten

PLACE = (PASS, "recompute", "ac_graph_id", "custom")  # a node's pass, checkpoint and stream


def with_fused_casts(module: fx.GraphModule, options: Mapping[str, Any]) -> dict[str, Any]:
    """Inductor's options for this graph of Dynamo's. A pass of the user's own runs after ours."""
    graphs = [part.graph for part in module.modules() if isinstance(part, fx.GraphModule)]
    linear = torch.ops.xnorm.fp8_linear.default
    if not any(node.target is linear or _is_cast(node) for graph in graphs for node in graph.nodes):
        return dict(options)
    return with_pass(options, _fuse)


def _fuse(graph: fx.Graph) -> None:
    _share(graph)
    for cast in [*filter(_is_cast, graph.nodes)]:
        _join(cast)
    for cast in filter(_is_cast, graph.nodes):
        _skip_unread_rows(cast)
        if cast.meta.get(PASS) == "is_backward":  # or a weight's may be made early, and kept
            cast.meta[PASS] = "must_be_in_backward"


def _is_cast(node: fx.Node) -> bool:
    """Whether it only quantises one array."""
    if not is_forward(node):
        return False
    program = job_of(node).program
    rounds = program.steps[0] == Read() and isinstance(program.steps[1], Round)
    return rounds and not program.carriers and len(program.inputs) == 1


def _place(node: fx.Node) -> list[Any]:
    return [node.meta.get(key) or None for key in PLACE]


def _origin(node: fx.Node) -> tuple[Any, ...]:
    """The node whose elements it has, and then each dtype that they were converted to."""
    if node.target in RESHAPES:
        return _origin(input_of(node))
    return (*_origin(input_of(node)), node.args[1]) if node.target is CONVERT else (node,)


def _shape(node: fx.Node) -> list[str]:
    """As text, since a comparison of symbols would add a guard."""
    return [*map(str, node.meta["val"].shape)]


def _share(graph: fx.Graph) -> None:
    """A cast that also gives the transpose serves for one that does not."""
    firsts: dict[Any, fx.Node] = {}
    for cast in [*filter(_is_cast, graph.nodes)]:
        job, backend, _ = _op.parse(cast.args)
        last: Any = job.program.steps[-1]
        one_way = Program(*job.program.steps[:-1], replace(last, transposed=False))
        key = _origin(input_of(cast)), *_shape(input_of(cast)), one_way, backend, str(_place(cast))
        if (first := firsts.setdefault(key, cast)) is not cast:
            if last.transposed:
                _replace_job(first, job)
            _hand_over(cast, first)


def _hand_over(cast: fx.Node, to: fx.Node) -> None:
    for result in [*cast.users]:
        result.replace_all_uses_with(_result(to, job_of(cast).names[index_of(result)], like=result))
        cast.graph.erase_node(result)
    cast.graph.erase_node(cast)


def _join(cast: fx.Node) -> None:
    """If it is the only reader of another op's `y`, that op takes over its steps."""
    y, *conversions = _origin(input_of(cast))
    if conversions or y.target is not operator.getitem or not is_forward(maker := input_of(y)):
        return
    (first, backend, _), (second, casts_backend, _) = _op.parse(maker.args), _op.parse(cast.args)
    if backend != casts_backend:  # a cast is native on a GPU for which Triton has no e4m3
        return
    last = first.program.steps[-1]
    if (
        first.names[index_of(y)] != "y"
        or not isinstance(last, Store)
        or Round(last.dtype) != second.program.steps[1]
    ):
        return
    views = [view for one in maker.users if index_of(one) == index_of(y) for view in with_reshapes(one)]
    readers = {user for view in views for user in view.users}
    packed = _shape(input_of(cast)) != [*map(str, cast.meta["val"][second.names.index("y")].shape)]
    if not packed:
        readers = {user for user in readers if user.target is not aten.sym_size.int}
    same_rows = _shape(input_of(cast)) in (_shape(y), [_shape(input_of(cast))[0], _shape(y)[-1]])
    if readers - {*views} != {cast} or not same_rows or _place(maker) != _place(cast):
        return
    program = Program(*first.program.steps[:-1], *second.program.steps[1:])
    if len(passes(program, int(y.meta["val"].shape[-1]))) > 1:
        return

    dtypes = dict(first.outputs) | dict(second.outputs)
    _replace_job(
        maker, Job(program, tuple((name, dtypes[name]) for name in program.outputs if name in dtypes))
    )
    _hand_over(cast, maker)
    for view in reversed(views):
        if not view.users:
            view.graph.erase_node(view)
    for view in views:
        if view.users:  # it only gives a size, which the quantised values can do too
            evaluate(view)


def _skip_unread_rows(cast: fx.Node) -> None:
    """The backward pass needs only the transpose of a weight."""
    job = job_of(cast)
    rows = [result for result in cast.users if job.names[index_of(result)] == "y"]
    if "y_transposed" in job.names and not any(_is_read(result) for result in rows):
        for result in rows:
            _erase(result)
        _replace_job(cast, job._replace(outputs=tuple(output for output in job.outputs if output[0] != "y")))


def _is_read(node: fx.Node) -> bool:
    return any(user.target not in RESHAPES for view in with_reshapes(node) for user in view.users)


def _erase(node: fx.Node) -> None:
    for view in [*with_reshapes(node)][::-1]:
        node.graph.erase_node(view)


def _replace_job(node: fx.Node, job: Job) -> None:
    old, backend, fakes = _op.parse(fakes_of(node))
    node.args = node.args[0], *_op.arguments(job, backend, fakes)[1:]
    evaluate(node)
    for result in [*node.users]:
        result.update_arg(1, job.names.index(old.names[index_of(result)]))


def _result(call: fx.Node, name: str, like: fx.Node) -> fx.Node:
    """One of the op's outputs, in the place of `like` and with its shape."""
    with call.graph.inserting_before(like):
        nodes = [call.graph.call_function(operator.getitem, (call, job_of(call).names.index(name)))]
        evaluate(nodes[0])
        if _shape(nodes[0]) != _shape(like):
            shape = [-1, int(like.meta["val"].shape[-1])]
            nodes.append(call.graph.call_function(aten.view.default, (nodes[0], shape)))
            evaluate(nodes[1])
    for node in nodes:
        node.meta = like.meta | node.meta
    return nodes[-1]
