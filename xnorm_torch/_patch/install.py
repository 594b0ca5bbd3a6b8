"""Puts a swap on a module and takes it off.

The module gets a subclass of its own class, with the same name, that overrides `forward`. A forward
bound to the instance would be simpler, but shallow copies (as `DataParallel` makes) would go on using
the first module's weights, and the reference cycle would keep a deleted model on the GPU.
"""

from __future__ import annotations

import contextlib
import functools
import inspect
from collections.abc import Callable
from types import FunctionType, MethodType
from typing import Any

import torch
from torch import nn

from .dtypes import renew_out_dtypes
from .internals import ACCELERATE_FORWARD
from .swaps import Swap
from .unpatched import ORIGINAL, unpatched_class

_SWAP = "_xnorm_swap"


def installed_swap(module: nn.Module) -> Swap | None:
    return vars(module).get(_SWAP)


def runs_its_swap(module: nn.Module) -> Swap | None:
    """Its swap, unless a later subclass has a forward of its own."""
    swap, cls = installed_swap(module), type(module)
    return swap if swap and cls.forward is patched_class(getattr(cls, ORIGINAL)).forward else None


def has_foreign_forward(module: nn.Module) -> bool:
    """Whether the instance has been given a forward that may not end up in its class's."""
    return "forward" in vars(module) and not _bound_forwards(module)


def install(module: nn.Module, swap: Swap) -> None:
    cls: Any = type(module)
    if not hasattr(cls, ORIGINAL):
        _set_class(module, patched_class(cls))
    vars(module)[_SWAP] = swap


def uninstall(module: nn.Module) -> None:
    """Where FSDP or a parametrisation has since subclassed ours, ours stays and passes calls through."""
    vars(module).pop(_SWAP, None)
    if unpatched_class(module) is not type(module):
        _set_class(module, unpatched_class(module))


def _bound_forwards(module: nn.Module) -> list[str]:
    forward = MethodType(type(module).forward, module)
    return [name for name in ("forward", ACCELERATE_FORWARD) if vars(module).get(name) == forward]


def _set_class(module: nn.Module, cls: type[nn.Module]) -> None:
    bound = _bound_forwards(module)
    module.__class__ = cls
    vars(module).update(dict.fromkeys(bound, MethodType(cls.forward, module)))


@functools.cache
def patched_class(cls: Any) -> Any:
    def __setstate__(self: nn.Module, state: Any) -> None:
        cls.__setstate__(self, state)
        renew_out_dtypes(installed_swap(self), self)

    def __reduce_ex__(self: nn.Module, protocol: int) -> Any:
        """Pickle finds classes by name, and this one's name leads to the original."""
        if type(self) is not patched:
            return cls.__reduce_ex__(self, protocol)
        return _blank, (cls,), self.__getstate__()

    names = {"__module__": cls.__module__, "__qualname__": cls.__qualname__, "__doc__": cls.__doc__}
    members = {
        "forward": _disguised(_forward(cls), cls.forward),
        "__reduce_ex__": __reduce_ex__,
        "__setstate__": __setstate__,
        "__jit_ignored_attributes__": [*getattr(cls, "__jit_ignored_attributes__", ()), _SWAP],
        ORIGINAL: cls,
        _SWAP: None,
    }
    patched = type(cls)(cls.__name__, (cls,), names | members)
    return patched


def _forward(_xnorm_class: Any) -> Any:
    """It will run among the original's globals. So it uses none, and its own names must hide none."""
    _xnorm_is_tracing, _xnorm_layer_norm, _xnorm_getattr = torch.jit.is_tracing, torch.layer_norm, getattr
    is_stock = getattr(nn.LayerNorm.forward, "__globals__", None) is vars(nn.modules.normalization)
    _xnorm_stock = nn.LayerNorm.forward if is_stock else None  # some libraries replace it

    def forward(self: Any, *args: Any, **kwargs: Any) -> Any:
        # A wrapper, as diffusers' hooks are, may still call this after the module has its own class again.
        swap, original = _xnorm_getattr(self, "_xnorm_swap", None), _xnorm_class.forward
        if swap is not None and args and swap.gives_way(args[0]):
            if original is _xnorm_stock and not (kwargs or args[1:]):
                # The same op by a shorter path, which wins back some of the time that it took to ask.
                return _xnorm_layer_norm(args[0], self.normalized_shape, self.weight, self.bias, self.eps)
        elif swap is not None and not _xnorm_is_tracing():  # such a trace is meant to run without Python
            y = swap.call(self, args, kwargs)
            if y is not NotImplemented:
                return y
        return original(self, *args, **kwargs)

    return forward


def _disguised(forward: Any, original: Any) -> Callable[..., Any]:
    """A copy of `forward` that has the source and the scope of `original`, for whoever looks.

    `torch.jit.script` reads the source of the function that is wrapped, but looks its names up in the
    wrapper's scope. A `__prepare_scriptable__` would put unpatched modules into the user's model for good.
    """
    scope = getattr(original, "__globals__", {})
    with contextlib.suppress(TypeError, ValueError):  # not a function, or one with an unbound variable
        if enclosed := inspect.getclosurevars(original).nonlocals:
            scope = scope | dict(enclosed)
    # Each class gets its own code object, on which `torch.compile` keeps what it made for that scope.
    function = FunctionType(forward.__code__.replace(), scope, closure=forward.__closure__)
    return functools.wraps(original, updated=())(function)


def _blank(cls: Any) -> nn.Module:
    return object.__new__(patched_class(cls))
