"""Proves from a forward's source what becomes of the result of a submodule. The source is only read."""

from __future__ import annotations

import ast
import functools
import linecache
import warnings
from collections.abc import Collection, Iterator
from types import CodeType, FunctionType
from typing import Any, NamedTuple

from .functions import codes

ROPE, SCALE, SCALE_AND_SHIFT = "rope", "scale", "scale and shift"

# Methods of a tensor that write to nothing.
_RESHAPES = {"view", "reshape", "flatten", "unflatten", "squeeze", "unsqueeze", "transpose", "permute"}
_READS = {*_RESHAPES, "expand", "chunk", "split", "unbind", "size", "contiguous", "to", "float", "type_as"}


class Use(NamedTuple):
    kind: str
    meanwhile: tuple[str, ...] | None  # the attributes of `self` that are called first; None if other code is


class _Other(Exception):
    """A value may go somewhere else."""


@functools.lru_cache(256)
def use_of(function: FunctionType, child: str, ropes: tuple[str, ...]) -> Use | None:
    """What every result of `self.child(x)` goes to, with nothing else seeing it. None if that is not certain.

    It may be transposed and handed to one of the global functions `ropes`. Or it may be multiplied, and then
    added to, in a module that returns the result.
    """
    tree = _definition(function.__code__) if child in function.__code__.co_names else None
    if tree is None:
        return None
    flow = _Flow(function.__code__, tree, ropes)
    try:
        kinds = set(flow.of_child(child))
    except _Other:
        return None
    return Use(kinds.pop(), flow.called_meanwhile()) if len(kinds) == 1 else None


@functools.lru_cache(256)
def is_only_called(function: FunctionType, name: str) -> bool:
    """Whether `self.name` is called, or has its attributes read, and goes nowhere else."""
    tree = _definition(function.__code__)
    try:
        return tree is not None and all(
            getattr(user, "func", None) is node
            or (type(user) is ast.Attribute and type(user.ctx) is ast.Load)
            for node, user in _Flow(function.__code__, tree, ()).reads(name)
        )
    except _Other:
        return False


@functools.lru_cache(64)
def _definition(code: CodeType) -> ast.FunctionDef | None:
    """None if there is no source, or if it no longer compiles to this code."""
    try:
        with warnings.catch_warnings(action="ignore"):
            tree = ast.parse("".join(linecache.getlines(code.co_filename)))
            if code not in codes(compile(tree, code.co_filename, "exec", dont_inherit=True)):
                return None
    except (SyntaxError, ValueError):
        return None
    for node in ast.walk(tree):
        if isinstance(node, ast.FunctionDef) and node.name == code.co_name:  # noqa: SIM102
            if min([node.lineno, *(d.lineno for d in node.decorator_list)]) == code.co_firstlineno:
                return node
    return None


def _names(node: ast.AST, name: str, context: type) -> list[ast.Name]:
    return [n for n in ast.walk(node) if isinstance(n, ast.Name) and n.id == name and type(n.ctx) is context]


class _Flow:
    def __init__(self, code: CodeType, tree: ast.FunctionDef, ropes: Collection[str]) -> None:
        self._code, self._tree = code, tree
        self._self = code.co_varnames[0] if code.co_argcount else ""
        self._ropes = set(ropes) - {*code.co_varnames, *code.co_cellvars, *code.co_freevars}
        self._parents = {part: node for node in ast.walk(tree) for part in ast.iter_child_nodes(node)}
        self._meanwhile: set[ast.AST] = set()

    def reads(self, name: str) -> Iterator[tuple[ast.Attribute, ast.AST]]:
        """Each `self.name`, with the node around it. The name must stand for nothing else."""
        if _names(self._tree, self._self, ast.Store) or _names(self._tree, name, ast.Load):
            raise _Other
        for node in ast.walk(self._tree):
            if isinstance(node, ast.alias) and name in node.name.split("."):
                raise _Other
            if isinstance(node, ast.Attribute) and node.attr == name:
                if not self._is_own(node) or type(node.ctx) is not ast.Load:
                    raise _Other
                yield node, self._parents[node]

    def of_child(self, child: str) -> Iterator[str]:
        for node, user in self.reads(child):
            if isinstance(user, ast.Call) and user.func is node and _is_plain(user, 1):
                self._check_calm(self._statement(user), done=user)
                yield from self._follow(user)
            elif ast.unparse(user).removeprefix(ast.unparse(node)) not in (" is None", " is not None"):
                raise _Other

    def called_meanwhile(self) -> tuple[str, ...] | None:
        """After `of_child`: between a call of the child and the last use of its result."""
        names = set()
        for callee in (node.func for node in self._meanwhile if isinstance(node, ast.Call)):
            if isinstance(callee, ast.Attribute) and self._is_own(callee):
                names.add(callee.attr)
            elif (
                getattr(callee, "attr", None) not in _READS and getattr(callee, "id", None) not in self._ropes
            ):
                return None
        return tuple(sorted(names))

    def _is_own(self, node: ast.AST) -> bool:
        return isinstance(node, ast.Attribute) and getattr(node.value, "id", None) == self._self

    def _follow(self, value: ast.AST) -> Iterator[str]:
        user = self._parents[value]
        after = self._parents[user]
        if isinstance(user, ast.Attribute) and user.attr == "transpose":
            if not (isinstance(after, ast.Call) and after.func is user and _is_plain(after, 2)):
                raise _Other
            yield from self._follow(after)
        elif isinstance(user, ast.Call) and getattr(user.func, "id", None) in self._ropes:
            yield ROPE
        elif isinstance(user, ast.BinOp) and isinstance(user.op, ast.Mult):
            shifted = isinstance(after, ast.BinOp) and isinstance(after.op, ast.Add)
            factor = user.right if user.left is value else user.left
            if isinstance(factor, ast.Constant) or self._is_own(factor):
                raise _Other
            self._check_returned(after if shifted else user)
            yield SCALE_AND_SHIFT if shifted else SCALE
        elif isinstance(user, ast.Assign) and [type(target) for target in user.targets] == [ast.Name]:
            yield from self._follow_name(user, user.targets[0].id)  # type: ignore[attr-defined]
        else:
            raise _Other

    def _follow_name(self, assignment: ast.stmt, name: str) -> Iterator[str]:
        """Through the statements up to the one that binds the name anew, or else the last that reads it."""
        if name not in self._code.co_varnames or name in self._code.co_cellvars:
            raise _Other
        later = [*self._after(assignment)]
        binds = [type(s) is ast.Assign and bool(_names(s, name, ast.Store)) for s in later]
        later = later[: binds.index(True) + 1] if any(binds) else later
        while later and not _names(later[-1], name, ast.Load):
            later.pop()
        if not later:
            raise _Other
        for statement in later:
            self._check_calm(statement)
            for read in _names(statement, name, ast.Load):
                yield from self._follow(read)

    def _after(self, statement: ast.AST) -> Iterator[ast.stmt]:
        """Those that run next. Only an `if` may be left: a loop leads back, and a `with` ends a mode."""
        while statement is not self._tree:
            outer = self._parents[statement]
            if not (isinstance(outer, ast.If) or outer is self._tree):
                raise _Other
            block: list[Any] = outer.body if statement in outer.body else getattr(outer, "orelse", [])
            yield from block[block.index(statement) + 1 :]
            statement = outer

    def _statement(self, node: ast.AST) -> ast.stmt:
        while not isinstance(node, ast.stmt):
            node = self._parents[node]
        return node

    def _check_calm(self, statement: ast.stmt, done: ast.AST | None = None) -> None:
        """The norm runs later than it is called. What comes between must show no sign of writing in place."""
        self._meanwhile |= {*ast.walk(statement)} - {*(ast.walk(done) if done else ())}
        for node in ast.walk(statement):
            if isinstance(node, ast.stmt) and not isinstance(node, ast.Assign | ast.If | ast.Return):
                raise _Other
            if isinstance(node, ast.Lambda | ast.NamedExpr | ast.comprehension):
                raise _Other
            if isinstance(node, ast.Subscript | ast.Attribute) and not isinstance(node.ctx, ast.Load):
                raise _Other
            if isinstance(node, ast.keyword) and node.arg in ("out", "inplace"):
                raise _Other
            if isinstance(node, ast.Attribute) and node.attr.endswith("_"):
                raise _Other

    def _check_returned(self, value: ast.AST) -> None:
        """A block that merely has a modulated norm in it keeps its class, by which libraries look it up."""
        user = self._parents[value]
        if isinstance(user, ast.Assign) and isinstance(name := user.targets[0], ast.Name):
            returns = [node.value for node in ast.walk(self._tree) if isinstance(node, ast.Return)]
            parts = [part for returned in returns for part in getattr(returned, "elts", [returned])]
            if any(getattr(part, "id", None) == name.id for part in parts):
                return
        if not isinstance(self._statement(value), ast.Return):
            raise _Other


def _is_plain(call: ast.Call, count: int) -> bool:
    return len(call.args) == count and not call.keywords and ast.Starred not in map(type, call.args)
