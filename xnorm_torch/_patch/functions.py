"""Reads a Python function's code, and makes copies of it that find other things under some names."""

from __future__ import annotations

import builtins
import dis
import functools
import inspect
from collections.abc import Iterator, Mapping
from types import CellType, CodeType, FunctionType, ModuleType
from typing import Any, NamedTuple

import torch
from torch.overrides import get_overridable_functions

_HARMLESS = (len, isinstance, tuple, list, slice, zip, enumerate, min, max, torch.Tensor)
_WRITES = ("STORE_GLOBAL", "DELETE_GLOBAL", "STORE_ATTR", "DELETE_ATTR", "IMPORT_NAME")
_SEES_ITS_SCOPE = {"globals", "locals", "vars", "eval", "exec"}


def codes(code: CodeType) -> Iterator[CodeType]:
    """It, and that of each function and class that is defined inside it."""
    yield code
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from codes(constant)


@functools.lru_cache(256)
def _instructions(code: CodeType) -> list[dis.Instruction]:
    return [i for part in codes(code) for i in dis.get_instructions(part) if i.opname != "EXTENDED_ARG"]


def global_names(function: FunctionType) -> list[str]:
    return [*dict.fromkeys(i.argval for i in _instructions(function.__code__) if i.opname == "LOAD_GLOBAL")]


def own_code(decorated: Any) -> FunctionType | None:
    """A function inside its decorators, if it would do the same with a copy of its globals."""
    function = next(reversed(_layers(decorated)), None)
    if function is None or not _SEES_ITS_SCOPE.isdisjoint(global_names(function)):
        return None
    writes = any(i.opname in ("STORE_GLOBAL", "DELETE_GLOBAL") for i in _instructions(function.__code__))
    return None if writes else function


class Binding(NamedTuple):
    """What a name stood for, among a file's globals."""

    scope: dict[str, Any]
    name: str
    value: Any


def is_pure(function: Any, reached: list[Binding], callers: tuple[Any, ...] = ()) -> bool:
    """Whether it can reach only its arguments, PyTorch's ops on tensors, and other such functions.

    So it is safe to call on trial, and safe to leave uncalled, and a trace sees all that it depends on.
    It adds the globals that it has looked at to `reached`. The answer holds until one of them is replaced.
    """
    if not isinstance(function, FunctionType) or function.__closure__ or function in callers:
        return False
    defaults = [*(function.__defaults__ or ()), *(function.__kwdefaults__ or {}).values()]
    if not all(map(is_constant, defaults)):
        return False
    value: Any = None  # the library whose attribute comes next
    previous = None
    for instruction in _instructions(function.__code__):
        name, reads_attribute = instruction.argval, instruction.opname in ("LOAD_ATTR", "LOAD_METHOD")
        if instruction.opname in _WRITES or (value is not None and not reads_attribute):
            return False
        if reads_attribute and (name == "is_cuda" or (previous, name) == ("device", "type")):
            return False
        if value is not None or instruction.opname == "LOAD_GLOBAL":
            scope = function.__globals__ if value is None else vars(value)
            reached.append(Binding(scope, name, scope.get(name)))
            value = scope.get(name, vars(builtins).get(name) if value is None else None)
            if not isinstance(value, ModuleType):
                if not (_is_harmless(value) or is_pure(value, reached, (*callers, function))):
                    return False
                value = None
        previous = name
    return True


def is_constant(value: Any) -> bool:
    return value is None or type(value) in (int, float, bool, str, torch.dtype)


def _is_harmless(value: Any) -> bool:
    if isinstance(value, type) and issubclass(value, Exception):
        return True
    return isinstance(value, torch.dtype) or id(value) in _harmless_ids()


@functools.cache
def _harmless_ids() -> frozenset[int]:
    ops = get_overridable_functions()
    return frozenset(map(id, (*_HARMLESS, *ops[torch], *ops[torch.functional], *ops[torch.nn.functional])))


def _layers(function: Any) -> list[FunctionType]:
    """A decorated function's wrappers, and last the function itself. None of them if one cannot be copied."""
    if not isinstance(function, FunctionType) or inspect.isgeneratorfunction(function):
        return []
    inner = vars(function).get("__wrapped__")
    if inner is None:
        return [function]
    rest = _layers(inner) if any(_holds(cell, inner) for cell in function.__closure__ or ()) else []
    return [function, *rest] if rest else []


def _holds(cell: CellType, value: Any) -> bool:
    try:
        return cell.cell_contents is value
    except ValueError:  # it is empty
        return False


class Copier:
    """Makes copies of a function, decorators included, in which some attributes have other names."""

    def __init__(self, function: FunctionType, attributes: Mapping[str, str]) -> None:
        *wrappers, self.function = inner = _layers(function)
        code = self.function.__code__
        self._code = code.replace(co_names=tuple(attributes.get(name, name) for name in code.co_names))
        self._wrappers = [
            (wrapper, [_holds(cell, wrapped) for cell in wrapper.__closure__ or ()])
            for wrapper, wrapped in zip(wrappers, inner[1:], strict=True)
        ][::-1]

    def copy(self, names: dict[str, Any]) -> FunctionType:
        """It sees the function's globals as they are now, except for these."""
        function = self.function
        made = _like(function, self._code, function.__globals__ | names, function.__closure__)
        for wrapper, holds in self._wrappers:
            cells = zip(wrapper.__closure__ or (), holds, strict=True)
            closure = tuple([CellType(made) if is_it else cell for cell, is_it in cells])
            made = _like(wrapper, wrapper.__code__, wrapper.__globals__, closure)
        return made


def _like(function: FunctionType, code: CodeType, scope: dict[str, Any], closure: Any) -> FunctionType:
    made = FunctionType(code, scope, None, function.__defaults__, closure)
    made.__kwdefaults__, made.__dict__ = function.__kwdefaults__, function.__dict__
    return made
