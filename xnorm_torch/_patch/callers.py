"""A module whose forward calls a rope function, or modulates the result of one of its norms.

It does much else, and all of that stays its own code. The swap runs a copy of the forward, which finds our
rope under the function's name, and under a norm's name something that leaves the norm pending. No global of
the forward's own file changes.
"""

from __future__ import annotations

import functools
from collections.abc import Callable, Collection
from dataclasses import dataclass
from types import FunctionType
from typing import Any

from torch import nn
from torch.compiler import is_compiling

from . import pending
from .functions import Copier, can_be_copied, global_names, is_pure, layers
from .install import patched_class
from .internals import hub_function
from .rope_calls import rope_for
from .ropes import applies_a_rope
from .swaps import Swap
from .unpatched import unpatched_class
from .uses import ROPE, SCALE_AND_SHIFT, use_of


@dataclass(frozen=True, kw_only=True)
class CallerSwap(Swap):
    ropes: tuple[str, ...]  # the names of global functions
    norms: tuple[str, ...]  # of submodules
    text: str

    def call(self, module: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        if is_compiling():  # a compiler joins these steps by itself
            return NotImplemented
        copier = _copier(unpatched_class(module), self.ropes, self.norms)
        if copier is None:
            return NotImplemented
        scope, ropes = copier.function.__globals__, {}
        for name in self.ropes:
            function = hub_function(scope.get(name), module)
            if not isinstance(function, FunctionType):
                return NotImplemented
            ropes[name] = rope_for(function, self.backend)
        return copier.copy(ropes)(module, *args, **kwargs)

    def __str__(self) -> str:
        return self.text


def recognise_caller(module: nn.Module, norms: Collection[str], backend: str) -> CallerSwap | str | None:
    """`norms` are the children that can be left pending. A string says why a rope is left."""
    cls = unpatched_class(module)
    function = _own_forward(cls)
    if function is None:
        return None
    ropes = []
    for name in _global_names(function):
        called = hub_function(function.__globals__.get(name), module)
        verdict = isinstance(called, FunctionType) and _is_pure(called) and applies_a_rope(called)
        if isinstance(verdict, str):
            return f"calls {name}, which {verdict}"
        ropes += [name] * verdict
    uses = {name: use for name in norms if (use := _use_of(function, name, tuple(ropes)))}
    roped = [name for name, use in uses.items() if use == ROPE]
    words = ["rope" + f", joined to {' and '.join(roped)}" * bool(roped)] * bool(ropes)
    words += [f"{use}, joined to {name}" for name, use in uses.items() if use != ROPE]
    if not words:
        return None
    return CallerSwap(
        arguments=(), ranks=(), backend=backend, ropes=tuple(ropes), norms=tuple(uses), text="; ".join(words)
    )


_global_names = functools.lru_cache(256)(global_names)
_is_pure = functools.lru_cache(256)(is_pure)


@functools.lru_cache(256)
def _own_forward(cls: Any) -> FunctionType | None:
    """Inside its decorators."""
    function = next(reversed(layers(getattr(cls, "forward", None))), None)
    return function if function and can_be_copied(function) else None


@functools.lru_cache(256)
def _use_of(function: FunctionType, name: str, ropes: tuple[str, ...]) -> str | None:
    return use_of(function, name, ropes) if name in function.__code__.co_names else None


@functools.cache
def _copier(cls: Any, ropes: tuple[str, ...], norms: tuple[str, ...]) -> Copier | None:
    """The proofs are made again here, since a pickle may meet another version of the forward."""
    function = _own_forward(cls)
    if function is None:
        return None
    renamed = {}
    for name in norms:
        if use := _use_of(function, name, ropes):
            renamed[name] = f"_xnorm_pending_{name}"
            setattr(patched_class(cls), renamed[name], property(_starter(name, use == SCALE_AND_SHIFT)))
    return Copier(cls.forward, renamed)


def _starter(name: str, shifted: bool) -> Callable[[nn.Module], Any]:
    def get(module: nn.Module) -> Any:
        norm = getattr(module, name)
        return functools.partial(pending.start, norm, shifted) if isinstance(norm, nn.Module) else norm

    return get
