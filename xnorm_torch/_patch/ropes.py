"""Recognises a function that applies a rope, for one kind of call: its ranks, heads, dtypes and options."""

from __future__ import annotations

import contextlib
import functools
import inspect
import itertools
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from xnorm._program import Program
from xnorm._recognise.graph import Node, behind
from xnorm._recognise.links import Link, Miss
from xnorm._recognise.ropes import WIDEST_HEAD, rope_at
from xnorm._steps.read import Read
from xnorm._steps.rotate import Rotate
from xnorm._steps.store import Store
from xnorm_torch._order import inverse, memory_order

from .fused import Fused
from .recording import Recording, as_real
from .tracer import Unexplained
from .trial import Rejected, confirm

_PRIMES = (2, 3, 5, 7, 11, 13, 17, 19, 23)
_LARGEST_PROBE = 2**22
_KEEP_ORDER = ("cast", "reshape")


class Kind(NamedTuple):
    """All of a tensor that the examination holds for."""

    sizes: tuple[int, ...]  # of the leading axes: 1, or a label from 2 up, which equal sizes share
    width: int
    order: tuple[int, ...]  # its axes, outermost in memory first
    dtype: torch.dtype


class Table(NamedTuple):
    """A view of one of the call's tensors."""

    source: int
    columns: slice | None
    varies: tuple[bool, ...]  # along each leading axis of the rows

    def view(self, tensors: Sequence[Any], rows: Sequence[int]) -> Tensor:
        table = as_real(tensors[self.source])
        if self.columns is not None:  # a kernel needs a table's columns side by side
            table = (
                table[..., self.columns] if self.columns.step == 1 else table[..., self.columns].contiguous()
            )
        return table.view(*[n if v else 1 for n, v in zip(rows, self.varies, strict=False)], table.shape[-1])


class Turn(NamedTuple):
    """One result of the function."""

    source: int
    step: Rotate
    tables: tuple[Table, Table]
    dtype: torch.dtype
    order: tuple[int, ...] | None  # of its axes in memory, if that is not the source's

    def finish(self, y: Tensor) -> Tensor:
        return y if self.order is None else y.permute(self.order).contiguous().permute(inverse(self.order))


class Plan(NamedTuple):
    turns: tuple[Turn, ...]
    container: Any  # tuple or list, or None for one bare result


class Resembles(Unexplained):
    """The function mixes columns by two tables, and yet no op of ours can take its place."""


@functools.lru_cache(256)
def alone(step: Rotate) -> Fused:
    return Fused(Program(Read(), step, Store("float32")), ("x", "cos", "sin"))


def filled(form: Any, values: Iterator[Any]) -> Any:
    """A call's arguments, with these values in the places of its `Kind`s."""
    if isinstance(form, Kind):
        return next(values)
    return type(form)(filled(part, values) for part in form) if type(form) in (tuple, list) else form


def _kinds(form: Any) -> list[Kind]:
    if type(form) in (tuple, list):
        return [kind for part in form for kind in _kinds(part)]
    return [form] if isinstance(form, Kind) else []


def examine(function: Callable[..., Any], form: tuple[Any, ...], keywords: tuple[str, ...] = ()) -> Plan:
    """`form` has the arguments, with a `Kind` for each tensor. The last few of them go by `keywords`."""
    kinds = _kinds(form)
    primes = [p for p in _PRIMES if all(kind.width % p for kind in kinds)]
    if any(label - 2 >= len(primes) for kind in kinds for label in kind.sizes):
        raise Unexplained("has too many axes")
    generator = torch.Generator().manual_seed(0)

    def call(tensors: Sequence[Tensor]) -> Any:
        values, first = filled(form, iter(tensors)), len(form) - len(keywords)
        try:
            return function(*values[:first], **dict(zip(keywords, values[first:], strict=True)))
        except Exception as error:
            raise Rejected(type(error).__name__) from error

    def draw(kind: Kind) -> Tensor:
        shape = (*[1 if label == 1 else primes[label - 2] for label in kind.sizes], kind.width)
        if np.prod(shape) > _LARGEST_PROBE:
            raise Unexplained("has too many axes")
        dtype = torch.complex64 if kind.dtype.is_complex else torch.float32
        values = torch.randn([shape[axis] for axis in kind.order], generator=generator, dtype=dtype)
        return values.permute(inverse(kind.order))

    tensors = [draw(kind).to(kind.dtype) for kind in kinds]
    recording = Recording(tensors, primes)
    plan = _match(recording, tensors, recording.run(lambda: call(tensors)))

    leaves = [draw(kind).requires_grad_() for kind in kinds]
    results = call(leaves)
    for turn, theirs in zip(plan.turns, results if plan.container else [results], strict=True):
        x = leaves[turn.source]
        ours = alone(turn.step).run([x, *[t.view(leaves, x.shape) for t in turn.tables]], x.dtype, "native")
        confirm(theirs, ours, leaves, torch.randn(x.shape, generator=generator, dtype=torch.float32))
    return plan


def _match(recording: Recording, tensors: Sequence[Tensor], returned: Any) -> Plan:
    container = type(returned) if type(returned) in (tuple, list) else None
    results = returned if container else [returned]
    if not results:
        raise Unexplained("is no rope")
    ends = [recording.node(result) for result in results]
    for end in ends:
        recording.graph.add("opaque", [end], (), end.dtype)
    widest = min(max(result.shape[-1] if result.ndim else 0 for result in results), WIDEST_HEAD)
    try:
        links = [link for node in recording.graph.finish() if (link := rope_at(node, widest))]
    except Miss as miss:
        raise Resembles(str(miss)) from None
    if not links:
        raise Unexplained("is no rope")

    inputs, turns = recording.inputs, []
    for result, end in zip(results, ends, strict=True):
        link = next((link for link in links if link.out is behind(end, _KEEP_ORDER)), None)
        x = link and behind(link.row, _KEEP_ORDER)
        if not link or x not in inputs or x.shape != end.shape or link.columns != x.shape[-1]:
            raise Resembles("does more than apply a rope to each of its inputs")
        source = inputs.index(x)
        if tensors[source].is_complex():
            raise Resembles("takes complex rows")
        order = None if _order(result) == _order(tensors[source]) else tuple(memory_order(result.stride()))
        turns.append(Turn(source, *_step_and_tables(link, x, inputs), result.dtype, order))
    if len({turn.source for turn in turns}) < len(turns):
        raise Resembles("returns one input twice")
    return Plan(tuple(turns), container)


def _order(tensor: Tensor) -> list[int]:
    return [axis for axis in memory_order(tensor.stride()) if tensor.shape[axis] > 1]


def _step_and_tables(link: Link, x: Node, inputs: list[Node]) -> tuple[Rotate, tuple[Table, Table]]:
    """Tables that the function spreads over both columns of each pair are read as they came."""
    (step,), (operands,), rows = link.steps, link.operands, x.shape[:-1]
    assert isinstance(step, Rotate)
    if link.row.shape[: len(rows)] != rows:
        raise Resembles("moves the axes of its input")
    found = [_elements(operands[name]) for name in ("cos", "sin")]
    sources = [inputs.index(source) for source, _ in found]
    tables = [places.reshape(*places.shape[: len(rows)], -1) for _, places in found]
    if not step.per_pair:
        sides = [(t[..., 0::2], t[..., 1::2]) if step.interleaved else np.split(t, 2, -1) for t in tables]
        if all(np.array_equal(a, b) for a, b in sides):
            step, tables = replace(step, per_pair=True), [a for a, _ in sides]
    cos, sin = (_table(s, inputs[s], places) for s, places in zip(sources, tables, strict=True))
    return step, (cos, sin)


def _elements(node: Node) -> tuple[Node, np.ndarray]:
    """The input that a table is made of, and the place in it of each of the table's elements."""
    shape: Any = node.shape
    if node.op == "input":
        return node, np.arange(np.prod(shape)).reshape(shape)
    if node.op in (*_KEEP_ORDER, "expand", "slice", "join"):
        (source, *others), parts = zip(*map(_elements, node.inputs), strict=True)
        if node.op == "join" and all(other is source for other in others):
            return source, np.concatenate(parts, node.detail[0])
        if node.op == "slice":
            return source, parts[0].take(range(*node.detail[1:]), node.detail[0])
        if node.op == "expand":
            return source, np.broadcast_to(parts[0], shape)
        if node.op in _KEEP_ORDER:
            return source, parts[0].reshape(shape)
    raise Resembles("works out its own tables")


def _table(source: int, node: Node, places: np.ndarray) -> Table:
    first, whole = places.reshape(-1, places.shape[-1])[0].tolist(), _elements(node)[1]
    columns = slice(first[0], first[-1] + 1, max(first[1] - first[0], 1) if first[1:] else 1)
    taken = whole[..., columns]
    same_axes = [n for n in taken.shape if n > 1] == [n for n in places.shape if n > 1]
    if not same_axes or not np.array_equal(taken.ravel(), places.ravel()):
        raise Resembles("rearranges its tables")
    varies = tuple(n > 1 for n in places.shape[:-1])
    return Table(source, None if taken.shape == whole.shape else columns, varies)


@functools.lru_cache(256)
def applies_a_rope(function: Callable[..., Any], *reached: Any) -> bool | str:
    """Whether it does, when called in a usual way. If it only resembles a rope, why it is none.

    The globals that it has `reached` are part of the cache's key.
    """
    parameters = inspect.signature(function).parameters.values()
    count = sum(p.default is p.empty and p.kind <= p.POSITIONAL_OR_KEYWORD for p in parameters)
    verdict: bool | str = False
    for form in _usual_calls():
        if len(form) == count:
            with contextlib.suppress(Unexplained, Rejected):
                try:
                    return bool(examine(function, form))
                except Resembles as miss:
                    verdict = verdict or str(miss)
    return verdict


def _usual_calls() -> Iterator[tuple[Any, ...]]:
    """One input or two, and then the tables: apart, as a pair, in one tensor, or as complex numbers."""

    def kind(rank: int, width: int, dtype: torch.dtype = torch.float32) -> Kind:
        """Its leading axes have one size, so that a table fits along any of them."""
        return Kind((2,) * (rank - 1), width, tuple(range(rank)), dtype)

    for rank, table_rank, width, rows in itertools.product((4, 3), (3, 2), (8, 4), (2, 1)):
        inputs, table = [kind(rank, 8)] * rows, kind(table_rank, width)
        joined = kind(table_rank, 16) if width == 8 else kind(table_rank, 4, torch.complex64)
        yield from ((*inputs, table, table), (*inputs, (table, table)), (*inputs, joined))
