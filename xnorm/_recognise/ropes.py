"""Finds a rope around the node that puts its columns back together.

The code is run on one head, as a NumPy array with an expression for each column. So NumPy does the slicing
and joining, in whatever way it is spelt, and the result is compared with that of the step's own formula.
"""

from __future__ import annotations

import functools
import itertools
import math
from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np

from xnorm._recognise import algebra, symbols
from xnorm._recognise.expressions import OPERATORS
from xnorm._recognise.graph import Node, behind, nearby
from xnorm._recognise.links import Link, Miss, are_used_elsewhere, without_borrowed
from xnorm._recognise.sizes import product
from xnorm._steps.rotate import Rotate

COLUMN_WISE = ("cast", "add", "sub", "mul", "reshape", "slice", "put", "join")
REACH = 24  # nodes that are searched in each direction
WIDEST_HEAD = 1024


class _Line(NamedTuple):
    """One op on a head. A list of these holds no node, so that equal code is worked out once."""

    op: str  # or "row", or "table"
    inputs: tuple[int, ...]  # earlier lines
    shape: tuple[int, ...]  # of the axes within a head
    detail: Any


class _NoRope(Exception):
    pass


def rope_at(joined: Node, widest: int = WIDEST_HEAD) -> Link | None:
    """A `Miss` if two tables turn a row here, and yet not as a rope does."""
    if joined.op not in ("join", "put") or joined.detail[0] < len(joined.shape) - 2:
        return None
    rows = [*nearby(joined, lambda node: node.inputs if node.op in COLUMN_WISE else (), REACH)][1:]
    outs = [*nearby(joined, lambda node: [user for user in node.users if user.op in COLUMN_WISE], REACH)]
    found: Link | None = None
    resembles = False
    for row, out in itertools.product(rows, outs):
        for leading, head in _heads(row, out):
            if head > widest or (found and (found.columns or 0) >= head):
                continue
            try:
                lines, inner, tables = _lines(row, out, leading)
            except _NoRope:
                continue
            if joined not in inner or len(tables) != 2:
                continue
            resembles |= row.shape[leading + 1 :] in ((), (2,))  # or else it may only join some tokens
            if match := _match(lines):
                step, cos = match
                operands = {"cos": tables[cos], "sin": tables[1 - cos]}
                link = Link(row, out, without_borrowed(inner, row, out), (step,), (operands,), head)
                found = found if found and are_used_elsewhere(link.inner, out) else link
    if found is None and resembles:
        raise Miss("mixes columns by two tables, but not as a rope does")
    if found and are_used_elsewhere(found.inner, found.out):
        raise Miss("is a rope, but other code uses a value from inside it")
    return found


def _heads(row: Node, out: Node) -> Iterator[tuple[int, int]]:
    """How many axes may come before a head, which has one axis or two, and the head's size."""
    if row.op in ("constant", "empty") or out.op not in ("add", "sub", "join", "put"):
        return
    for leading in range(max(len(row.shape) - 2, 0), len(row.shape))[::-1]:
        if row.shape[:leading] == out.shape[:leading] and len(out.shape) > leading:
            head = product(row.shape[leading:])
            if isinstance(head, int) and head >= 2 and head == product(out.shape[leading:]):
                yield leading, head


def _lines(row: Node, out: Node, leading: int) -> tuple[tuple[_Line, ...], set[Node], list[Node]]:
    """The code from `row` to `out`, its nodes, and the other arrays that it reads."""
    lines: list[_Line] = []
    numbers: dict[Node, int] = {}
    inner: set[Node] = set()
    tables: dict[Any, Node] = {}

    @functools.cache
    def follows(node: Node) -> bool:
        return node is row or (
            node.number > row.number and node.op in COLUMN_WISE and any(map(follows, node.inputs))
        )

    def visit(node: Node) -> int:
        if node not in numbers:
            head: Any = node.shape[leading:]
            if not all(isinstance(size, int) for size in head) or len(inner) > 2 * REACH:
                raise _NoRope
            lines.append(made(node, head) if follows(node) else given(node, head))
            numbers[node] = len(lines) - 1
        return numbers[node]

    def made(node: Node, head: tuple[int, ...]) -> _Line:
        if node is row:
            return _Line("row", (), head, None)
        detail = node.detail
        if node.op in ("slice", "put", "join"):
            detail = (detail[0] - leading, *detail[1:])
        if node.shape[:leading] != row.shape[:leading] or (detail and detail[0] < 0):
            raise _NoRope
        inner.add(node)
        return _Line(node.op, tuple(map(visit, node.inputs)), head, detail)

    def given(node: Node, head: tuple[int, ...]) -> _Line:
        if node.op in ("constant", "empty"):
            return _Line(node.op, (), head, node.detail)
        table = behind(node, ("expand",))
        key = behind(table, ("reshape", "cast")), table.shape  # JAX gives each use a view of its own
        tables.setdefault(key, table)
        if len(tables) > 2 or table.shape[leading:] != head:
            raise _NoRope
        return _Line("table", (), head, [*tables].index(key))

    if not follows(out):
        raise _NoRope
    visit(out)
    return tuple(lines), inner, [*tables.values()]


@functools.lru_cache(64)
def _match(lines: tuple[_Line, ...]) -> tuple[Rotate, int] | None:
    """The step, and which of the two tables is its `cos`."""
    values: list[Any] = []
    for line in lines:
        values.append(_run(line, [values[number] for number in line.inputs]))
    (row,) = [value.ravel() for line, value in zip(lines, values, strict=True) if line.op == "row"]
    tables = {
        line.detail: value.ravel() for line, value in zip(lines, values, strict=True) if line.op == "table"
    }
    length = len(tables[0])
    for per_pair, interleaved, cos in itertools.product((False, True), (False, True), (0, 1)):
        rotated = 2 * length if per_pair else length
        if length == len(tables[1]) and rotated % 2 == 0 and rotated <= len(row):
            step = Rotate(len(row), rotated, interleaved, per_pair)
            if [*symbols.by_column(step, row, tables[cos], tables[1 - cos])] == [*values[-1].ravel()]:
                return step, cos
    return None


def _run(line: _Line, inputs: list[Any]) -> Any:
    if line.op == "constant":
        return np.full(line.shape, algebra.lift(line.detail), object)
    if line.op in ("row", "table", "empty"):
        names = [f"{line.op}{line.detail}[{column}]" for column in range(math.prod(line.shape))]
        return np.array([algebra.symbol(name) for name in names], object).reshape(line.shape)
    if line.op in OPERATORS:
        return OPERATORS[line.op](*inputs)
    if line.op == "join":
        return np.concatenate(inputs, line.detail[0])
    if line.op in ("cast", "reshape"):
        return np.reshape(inputs[0], line.shape)
    axis, start, stop, step = line.detail
    index = (*[slice(None)] * axis, slice(start, stop if stop >= 0 else None, step))
    if line.op == "slice":
        return inputs[0][index]
    whole = inputs[0].copy()
    whole[index] = inputs[1]
    return whole
