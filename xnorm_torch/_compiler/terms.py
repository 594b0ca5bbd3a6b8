"""What a tensor of Dynamo's graph holds at some moment, as a tree of ATen ops.

The neutral graph has no integers and no indexing, which is all that the experts' bookkeeping is. As there,
PyTorch itself says which ops a statement comes to. A term is worked out only when it is asked for.
"""

from __future__ import annotations

import dataclasses
import operator
from collections.abc import Sequence
from typing import Any

import torch
from torch import fx

from xnorm_torch._compiler import effects, internals
from xnorm_torch._compiler.aten import Unknown
from xnorm_torch._compiler.recorder import UNSEEN, called
from xnorm_torch._compiler.values import example_of, is_plain, shape_of

VIEWS = ("view", "_unsafe_view", "_reshape_alias", "alias", "squeeze", "unsqueeze")
FACTORIES = (torch.arange, torch.empty)
CASTS = ("_to_copy", "clone")
OPS = {
    *VIEWS, *CASTS, "sort", "topk", "floor_divide", "div", "index", "index_select", "index_put", "index_copy",
    "histc", "cumsum", "ge", "masked_fill", "mul", "sum", "arange", "empty_like", "empty",
}  # fmt: skip


@dataclasses.dataclass(frozen=True, eq=False)
class Term:
    """An op's result. If the op is "read", it is the tensor of `source` as `statement` finds it."""

    op: str
    arguments: dict[str, Any]  # by their names in the op's schema, with terms for tensors
    tensor: torch.Tensor  # a fake
    statement: fx.Node
    index: int = 0  # among the op's results
    source: fx.Node | None = None

    def __getitem__(self, name: str) -> Any:
        return self.arguments.get(name)

    @property
    def shape(self) -> tuple[Any, ...]:
        return shape_of(self.tensor.shape)


class Terms:
    def __init__(self, statements: Sequence[fx.Node]) -> None:
        self.positions = {statement: position for position, statement in enumerate(statements)}
        self._reshaped = {id(tensor) for tensor in effects.reshaped_in_place(statements)}
        self._made: dict[fx.Node, Any] = {}
        self._writes: dict[
            Any, list[tuple[fx.Node, fx.Node]]
        ] = {}  # by storage: statements and their targets
        for statement in statements:
            for source in statement.all_input_nodes if statement.op.startswith("call") else ():
                if is_plain(tensor := example_of(source)) and effects.may_change(statement, source):
                    self._writes.setdefault(tensor.untyped_storage(), []).append((statement, source))

    def writes(self, source: fx.Node, start: fx.Node, stop: fx.Node | None = None) -> list[Any]:
        """The statements from `start` until `stop` that may change its memory, each with its target."""
        first, last = self.positions[start], len(self.positions) if stop is None else self.positions[stop]
        writes = self._writes.get(example_of(source).untyped_storage(), ())
        return [write for write in writes if first <= self.positions[write[0]] < last]

    def made_by(self, statement: fx.Node) -> Any:
        """The term of its result or of what it writes, or a list of terms. None if that is unknown."""
        if statement not in self._made:
            try:
                self._made[statement] = self._run(statement)
            except Unknown:
                self._made[statement] = None
        return self._made[statement]

    def behind(self, term: Any) -> Any:
        """For a tensor that is read, the op that made it, if that is known. Anything else stays as it is."""
        while isinstance(term, Term) and term.source is not None:
            writes = self.writes(term.source, term.source, term.statement)
            writer, target = next((w for w in writes[::-1] if w[0] is not term.source), (term.source,) * 2)
            made = self.made_by(writer) if example_of(target) is term.tensor else None
            if not isinstance(made, Term):
                break
            term = made
        return term

    def _run(self, statement: fx.Node) -> Any:
        sources = statement.all_input_nodes
        if statement.target is operator.getitem and isinstance(example_of(sources[0]), (list, tuple)):
            parts, index = self.made_by(sources[0]), statement.args[1]
            if not isinstance(parts, list) or not isinstance(index, int):
                raise Unknown
            return None if self.writes(statement, sources[0], statement) else parts[index]

        results = effects.tensors_of(statement)
        tensors = [*results, *(tensor for source in sources for tensor in effects.tensors_of(source))]
        if not tensors or not (effects.is_pytorchs(statement) or statement.target in FACTORIES):
            raise Unknown
        if statement.target is getattr and isinstance(parts := self.made_by(sources[0]), list):
            index = {"values": 0, "indices": 1}.get(str(statement.args[1]))
            return None if index is None or self.writes(statement, sources[0], statement) else parts[index]
        if not all(is_plain(a) and id(a) not in self._reshaped for a in tensors):
            raise Unknown
        if statement.target is getattr or effects.name_of(statement) in UNSEEN:
            raise Unknown
        if len({tensor.device for tensor in tensors}) > 1:
            raise Unknown
        return _Recorder(statement).run(tensors[0])


class _Recorder(internals.TorchDispatchMode):
    def __init__(self, statement: fx.Node) -> None:
        super().__init__()
        self._statement = statement
        self._terms: dict[int, tuple[torch.Tensor, Term]] = {}  # by each tensor's `id`
        self._written: Term | None = None

    def run(self, any_tensor: torch.Tensor) -> Any:
        values = {source: example_of(source) for source in self._statement.all_input_nodes}
        for source, tensor in values.items():
            if isinstance(tensor, torch.Tensor):
                values[source] = fresh = tensor.detach()
                self._terms[id(fresh)] = fresh, Term("read", {}, tensor, self._statement, source=source)
        result = called(self._statement, values, self, any_tensor)
        return self._written if result is None else self._translated(result)

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs, name, in_place = kwargs or {}, op.overloadpacket.__name__, internals.writes(op)
        if op.namespace == "prim":
            return op(*args, **kwargs)
        if internals.is_composite(op):  # in inference mode, these come here whole
            with self:
                return op.decompose(*args, **kwargs)
        rule = name.removesuffix("_") if in_place else name
        if name == "detach" and self._translated(args[0]).op != "read":  # a function that makes a tensor does
            return args[0]
        if name == "slice" and shape_of(op(*args, **kwargs).shape) == shape_of(args[0].shape):
            rule = "alias"
        if op.namespace != "aten" or rule not in OPS or (in_place and rule == name):  # that is with `out=`
            raise Unknown
        if torch.Tag.inplace_view in op.tags or op is torch.ops.aten.view.dtype:
            raise Unknown
        given = dict(zip(internals.argument_names(op), args, strict=False)) | kwargs
        arguments = {key: self._translated(value) for key, value in given.items()}
        if in_place and arguments["self"].op != "read":  # it would change a part of another tensor
            raise Unknown
        result = args[0] if in_place else op(*args, **kwargs)
        for index, tensor in enumerate(result if isinstance(result, tuple) else [result]):
            self._terms[id(tensor)] = tensor, Term(rule, arguments, tensor, self._statement, index)
        if in_place:
            self._written = self._terms[id(result)][1]
        return result

    def _translated(self, value: Any) -> Any:
        if isinstance(value, torch.Tensor):
            if id(value) not in self._terms:
                raise Unknown
            return self._terms[id(value)][1]
        return [*map(self._translated, value)] if isinstance(value, (list, tuple)) else value
