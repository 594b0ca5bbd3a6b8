"""A module whose forward calls a rope function, or modulates the result of one of its norms.

It does much else, and all of that stays its own code. The swap runs a copy of the forward, which finds our
rope under the function's name, and under a norm's name something that leaves the norm pending. No global of
the forward's own file changes.
"""

from __future__ import annotations

import functools
import itertools
from collections.abc import Mapping
from dataclasses import dataclass
from types import FunctionType
from typing import Any

from torch import nn
from torch.compiler import is_compiling

from . import pending
from .functions import Binding, Copier, global_names, is_pure, own_code
from .install import installed_swap, patched_class
from .internals import hub_function
from .rope_calls import rope_for
from .ropes import Resembles, applies_a_rope
from .swaps import MANY, Swap
from .trial import in_a_new_thread
from .unpatched import ORIGINAL, unpatched_class
from .uses import ROPE, Use, is_only_called, use_of

Names = tuple[str, ...]

_NUMBERS = itertools.count()


@dataclass(frozen=True, kw_only=True)
class CallerSwap(Swap):
    ropes: Names  # global functions
    norms: Names  # submodules
    helpers: Names  # callable objects whose own code calls a rope function, as diffusers' processors do
    text: str

    def call(self, module: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        if is_compiling():  # a compiler joins these steps by itself
            return NotImplemented
        cls = getattr(type(module), ORIGINAL)  # FSDP may have put a subclass on top of ours
        copier = _copier(cls, cls.forward, self.ropes, self.norms, self.helpers)
        forward = copier and _with_our_ropes(copier, self.ropes, module, self.backend)
        return forward(module, *args, **kwargs) if forward else NotImplemented

    def __str__(self) -> str:
        return self.text


def recognise_caller(module: nn.Module, swaps: Mapping[str, Swap], backend: str) -> CallerSwap | str | None:
    """`swaps` are those of its children. A string says why a rope is left."""
    function = own_code(getattr(unpatched_class(module), "forward", None))
    if function is None:
        return None
    attributes = {name: vars(module)[name] for name in function.__code__.co_names if name in vars(module)}
    try:
        ropes = _ropes_in(function, module)
        helpers = tuple(
            name
            for name, value in attributes.items()
            if _helpers_ropes(type(value)) and is_only_called(function, name)
        )
    except Resembles as miss:
        return str(miss)
    norms = [name for name, swap in swaps.items() if pending.can_wait(swap)]
    uses = {name: use.kind for name in norms if (use := use_of(function, name, ropes))}
    roped = " and ".join(name for name, use in uses.items() if use == ROPE)
    words = [f"rope, joined to {roped}" if roped else "rope"] if ropes or helpers else []
    kernels = MANY if words else max([swaps[name].kernels for name in uses], default=0)
    words += [f"{use}, joined to {name}" for name, use in uses.items() if use != ROPE]
    if not words:
        return None
    return CallerSwap(
        arguments=(),
        ranks=(),
        backend=backend,
        kernels=kernels,
        ropes=ropes,
        norms=tuple(uses),
        helpers=helpers,
        text="; ".join(words),
    )


def _ropes_in(function: FunctionType, module: nn.Module | None) -> Names:
    """The names of the global functions that it calls to apply a rope."""
    ropes = []
    for name in global_names(function):
        called = hub_function(function.__globals__.get(name), module)
        reached: list[Binding] = []
        verdict = is_pure(called, reached) and applies_a_rope(called, *[one.value for one in reached])
        if isinstance(verdict, str):
            raise Resembles(f"calls {name}, which {verdict}")
        if verdict:
            ropes.append(name)
    return tuple(ropes)


def _with_our_ropes(copier: Copier, names: Names, module: nn.Module | None, backend: str) -> Any:
    """None if one of the names no longer stands for a plain function."""
    scope, ropes = copier.function.__globals__, {}
    for name in names:
        function = hub_function(scope.get(name), module)
        if not isinstance(function, FunctionType):
            return None
        ropes[name] = rope_for(function, backend)
    return copier.copy(ropes)


@functools.cache
def _copier(cls: Any, forward: Any, ropes: Names, norms: Names, helpers: Names) -> Copier | None:
    """The proofs are made again here, since a pickle may meet another version of the forward."""
    function = own_code(forward)
    if function is None:
        return None
    uses: dict[str, Use | None] = {name: None for name in helpers if is_only_called(function, name)}
    uses |= {name: use for name in norms if (use := use_of(function, name, ropes))}
    renamed = {name: f"_xnorm_{name}_{next(_NUMBERS)}" for name in uses}
    for name, use in uses.items():
        setattr(patched_class(cls), renamed[name], _Attribute(name, use))
    return Copier(forward, renamed)


@dataclass
class _Attribute:
    """What the copy reads in place of a norm or a helper. TorchScript would try to compile a `property`."""

    name: str
    use: Use | None  # None for a helper

    def __get__(self, module: nn.Module | None, owner: type) -> Any:
        value = getattr(module, self.name, None)
        if module is None or value is None:
            return value
        if self.use is not None:
            is_module = isinstance(value, nn.Module)
            return functools.partial(pending.start, module, value, self.use) if is_module else value
        cls: Any = type(value)
        found, swap = _helpers_copier(cls), installed_swap(module)
        call = found and swap and _with_our_ropes(*found, None, swap.backend)
        return _Helper(value, call) if call else value


def _helpers_ropes(cls: type) -> Names:
    function = None if issubclass(cls, nn.Module) else own_code(cls.__call__)
    return _ropes_in(function, None) if function else ()


@functools.lru_cache(256)
def _helpers_copier(cls: Any) -> tuple[Copier, Names] | None:
    """A helper may be exchanged after patching, so its class may be a new one."""
    try:
        ropes = in_a_new_thread(_helpers_ropes, cls)
    except Resembles:
        return None
    return (Copier(cls.__call__, {}), ropes) if ropes else None


class _Helper:
    """It has all the attributes of the real one. Only a call of it differs."""

    def __init__(self, *state: Any) -> None:
        object.__setattr__(self, "state", state)

    def __getattribute__(self, name: str) -> Any:
        return getattr(object.__getattribute__(self, "state")[0], name)

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        helper, call = object.__getattribute__(self, "state")
        return call(helper, *args, **kwargs)
