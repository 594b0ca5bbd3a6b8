"""Runs one statement on fake tensors, and turns the ATen ops that it comes to into nodes."""

from __future__ import annotations

from collections.abc import Collection
from typing import Any

import torch
from torch import fx

from xnorm._recognise.graph import Graph, Node
from xnorm_torch._arrays import dtype_of
from xnorm_torch._compiler import aten, effects, internals
from xnorm_torch._compiler.aten import Unknown
from xnorm_torch._compiler.memory import Seen, Value
from xnorm_torch._compiler.values import example_of, shape_of, size_of

# What these do to a gradient does not show in any op.
UNSEEN = (*effects.WATCHERS, "requires_grad_", "detach", "detach_", "data", "grad")

# A symbolic factor may be new at each call, as on a schedule. Inductor then compiles nothing, so we must not.
PRODUCTS = ("mul", "div")


def called(statement: fx.Node, values: dict[fx.Node, Any], mode: Any, fake: torch.Tensor) -> Any:
    """Its result for these arguments, under a dispatch mode. `fake` is any tensor of the same graph."""
    if any(value is None for value in values.values()):
        raise Unknown
    args, kwargs = fx.map_arg((statement.args, statement.kwargs), values.__getitem__)
    function: Any = statement.target
    if statement.op == "call_method":
        function, args = getattr(args[0], function), args[1:]
    try:
        with internals.as_traced(fake), mode:
            return function(*args, **kwargs)
    except (RuntimeError, TypeError) as error:  # dtypes that only autocast had let through, say
        raise Unknown from error


class Recorder(internals.TorchDispatchMode):
    """An op with no rule stops the statement with `Unknown`, before it has any effect."""

    def __init__(self, graph: Graph, fixed: Collection[Any]) -> None:
        super().__init__()
        self.write: tuple[Node, Node] | None = None  # an array's value before and after an op in place
        self.numbers: list[torch.SymFloat] = []  # symbols whose present values were taken
        self.last: Any = None  # the op that it has seen last

        self._graph, self._fixed = graph, fixed
        self._nodes: dict[int, tuple[torch.Tensor, Node]] = {}  # by each tensor's `id`
        self._given: set[int] = set()
        self._trained = False

    def run(self, statement: fx.Node, seen: Seen) -> Value | None:
        name = statement.args[1] if statement.target is getattr else effects.name_of(statement)
        if not effects.is_pytorchs(statement) or name in UNSEEN:
            raise Unknown
        stand_ins = {source: self._stand_in(example_of(source), node) for source, node in seen.items()}
        values = {source: stand_ins.get(source, example_of(source)) for source in statement.all_input_nodes}
        return self._translated(called(statement, values, self, next(iter(stand_ins.values()))))

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs, name = kwargs or {}, op.overloadpacket.__name__
        if op.namespace == "prim":
            return op(*args, **kwargs)
        if name not in aten.NORMS and internals.is_composite(op):  # in inference mode, these come here whole
            with self:
                return op.decompose(*args, **kwargs)

        self.last, in_place = op, internals.writes(op)
        rule = name.removesuffix("_") if in_place else name
        if op.namespace != "aten" or (rule not in aten.RULES and name != "copy_"):
            raise Unknown
        if in_place and (rule == name or self.write):  # it has `out=`, or is the second that writes
            raise Unknown
        if torch.Tag.inplace_view in op.tags or op is torch.ops.aten.view.dtype:
            raise Unknown
        if rule.startswith("clamp") and self._trained and not internals.clamp_passes_at_limit():
            raise Unknown

        inputs = self._translated(args)
        options = {key: self._translated(value) for key, value in kwargs.items()}
        if rule in PRODUCTS and self.numbers:
            raise Unknown
        if name == "copy_":
            self.write = _copy(self._graph, *inputs[:2])
            return args[0]
        result = args[0] if in_place else op(*args, **kwargs)
        results = result if isinstance(result, (list, tuple)) else [result]
        call = aten.Call(self._graph, [shape_of(a.shape, self._fixed) for a in results], dtype_of(results[0]))
        made = aten.RULES[rule](call, *inputs, **options)
        nodes = made if isinstance(made, list) else [made]
        if in_place and not self._is_scratch(result):
            self.write = inputs[0], nodes[0]
        for tensor, node in zip(results, nodes, strict=False):  # a norm's statistics get no node
            self._nodes[id(tensor)] = tensor, node
        return result

    def _stand_in(self, tensor: torch.Tensor, node: Node) -> torch.Tensor:
        fresh = tensor.detach()
        self._trained |= tensor.requires_grad
        self._nodes[id(fresh)] = fresh, node
        self._given.add(id(fresh))
        return fresh

    def _translated(self, value: Any) -> Any:
        """With nodes for its tensors, and the core's sizes and plain numbers for its symbols."""
        if isinstance(value, torch.Tensor):
            if id(value) not in self._nodes:
                raise Unknown
            return self._nodes[id(value)][1]
        if isinstance(value, torch.SymFloat) and internals.example(value) is not None:
            if not internals.expression(value).free_symbols <= {*self._fixed}:
                self.numbers.append(value)
            return float(internals.example(value))
        if isinstance(value, torch.SymInt):
            return size_of(value, self._fixed)
        return [*map(self._translated, value)] if isinstance(value, (list, tuple)) else value

    def _is_scratch(self, tensor: torch.Tensor) -> bool:
        """Whether the statement made it, and has no view of it."""
        storages = [other.untyped_storage() for other, _ in self._nodes.values()]
        return id(tensor) not in self._given and storages.count(tensor.untyped_storage()) == 1


def _copy(graph: Graph, target: Node, value: Node) -> tuple[Node, Node]:
    """Into a slice of an array, as in `out[..., ::2] = value`."""
    if target.op != "slice" or not isinstance(value, Node) or value.shape != target.shape:
        raise Unknown
    (whole,) = target.inputs
    return whole, graph.add("put", [whole, value], whole.shape, whole.dtype, target.detail)
