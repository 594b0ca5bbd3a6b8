"""Puts `route`, `dispatch` and `combine` into Dynamo's graph, just as a patched model would have called them.

This comes before the search for chains, which then sees the gate with no masks around it.
"""

from __future__ import annotations

import operator
from collections.abc import Collection
from typing import Any

import torch
from torch import fx

from xnorm._program import Program, forward_job
from xnorm._program.operands import ROUTING
from xnorm._recognise.links import Miss
from xnorm._recognise.report import Left
from xnorm._steps.experts import EXPERT_OUTPUTS, Dispatch, combining
from xnorm._steps.route import Route
from xnorm._steps.store import Store
from xnorm_torch import _op
from xnorm_torch._arrays import dtype_of
from xnorm_torch._compiler import internals
from xnorm_torch._compiler.sorted_rows import Combine, Experts, experts_at, is_a_sort
from xnorm_torch._compiler.terms import Terms
from xnorm_torch._compiler.values import KEPT_META, example_of, source_of

aten = torch.ops.aten


def replace_experts(module: fx.GraphModule, devices: Collection[str], backend: str) -> list[Left]:
    """It returns the near misses."""
    statements = [*module.graph.nodes]
    if not (sorts := [*filter(is_a_sort, statements)]):
        return []
    terms, left = Terms(statements), []
    found: list[Experts] = []
    for sort in sorts:
        try:
            found += filter(None, [experts_at(sort, terms, devices)])
        except Miss as miss:
            left.append(Left(str(miss), source_of(sort)))
    writer = _Writer(module.graph, backend)
    for experts in found:
        writer.write(experts)
    unneeded = {statement for experts in found for statement in experts.unneeded}
    for statement in reversed(statements):
        if statement in unneeded and not statement.users:
            module.graph.erase_node(statement)
    module.recompile()
    return left


class _Writer:
    def __init__(self, graph: fx.Graph, backend: str) -> None:
        self._graph, self._backend = graph, backend
        self._place: Any = None  # the statement before which the new ones go
        self._replaced: dict[fx.Node, fx.Node] = {}

    def write(self, experts: Experts) -> None:
        self._place, slots = experts.sort, experts.chosen
        routing = self._run(Program(Route(experts.count)), expert_ids=self._rows(experts.ids, slots))
        for statement in experts.offsets:
            self._replace(statement, routing["offsets"])
        for self._place, x in experts.dispatches:
            rows = example_of(self._place)
            program = Program(Dispatch(slots), Store(dtype_of(rows)))
            result = self._run(program, x=self._rows(x, rows.shape[1]), **{ROUTING: routing["y"]})["y"]
            self._replace(self._place, result)
        for self._place, rows in experts.idle_masks:
            in_place = example_of(self._place) is example_of(rows)
            self._replace(self._place, self._now(rows) if in_place else self._call(aten.clone.default, rows))
            self._graph.erase_node(self._place)
        for combine in experts.combines:
            self._combine(combine, routing["y"], slots)

    def _combine(self, combine: Combine, places: fx.Node, slots: int) -> None:
        self._place, y, weights = combine
        wanted = example_of(self._place).dtype
        y = self._cast(y, torch.promote_types(example_of(y).dtype, wanted))
        inputs, dtype = {EXPERT_OUTPUTS: y, ROUTING: places}, dtype_of(example_of(y))
        if weights is not None:
            inputs["weights"] = self._rows(weights, slots)
        result = self._run(Program(*combining(slots, weights is not None), Store(dtype)), **inputs)["y"]
        self._replace(self._place, self._cast(result, wanted))

    def _now(self, statement: fx.Node) -> fx.Node:
        return self._now(self._replaced[statement]) if statement in self._replaced else statement

    def _replace(self, old: fx.Node, new: fx.Node) -> None:
        """The old example stays, since later views and writes share its memory."""
        old.replace_all_uses_with(new)
        self._replaced[old], new.meta["example_value"] = new, example_of(old)

    def _rows(self, tensor: fx.Node, width: int) -> fx.Node:
        return self._call(aten.reshape.default, tensor, [-1, int(width)])

    def _cast(self, tensor: fx.Node, dtype: torch.dtype) -> fx.Node:
        return tensor if example_of(tensor).dtype == dtype else self._call(aten.to.dtype, tensor, dtype)

    def _run(self, program: Program, **given: fx.Node) -> dict[str, fx.Node]:
        job, inputs = forward_job(program, for_backward=False), {name: given[name] for name in program.inputs}
        call = self._call(torch.ops.xnorm.run_program.default, *_op.arguments(job, self._backend, inputs))
        return {name: self._call(operator.getitem, call, index) for index, name in enumerate(job.names)}

    def _call(self, function: Any, *given: Any) -> fx.Node:
        arguments: Any = fx.map_arg(given, self._now)
        with self._graph.inserting_before(self._place):
            call = self._graph.call_function(function, arguments)
        call.meta = {key: value for key, value in self._place.meta.items() if key in KEPT_META}
        fakes = fx.map_arg(arguments, example_of)
        with internals.as_traced(fakes[0][0] if isinstance(fakes[0], (list, tuple)) else fakes[0]):
            call.meta["example_value"] = function(*fakes)
        return call
