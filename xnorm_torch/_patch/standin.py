"""The `self` that a traced forward sees: the module's code and settings, but none of its tensors.

The real module is only read. Its hooks do not fire, its weights may be anywhere or nowhere, and each
setting that the forward reads is noted, so that a swap can tell later when one has changed.
"""

from __future__ import annotations

import copy
import enum
import functools
import inspect
from collections.abc import Mapping
from dataclasses import dataclass, field
from types import MethodType
from typing import Any

import torch
from torch import Tensor, nn

from .swaps import Path
from .tracer import Unexplained
from .unpatched import unpatched_class


@dataclass
class Scene:
    """What a stand-in hands out in place of tensors and projections, and its notes."""

    substitutes: Mapping[str, Any]
    training: bool
    settings: dict[Path, Any]
    methods: set[Path] = field(default_factory=set)  # those that came from a class
    lent: list[tuple[Any, Any]] = field(default_factory=list)

    def check_unchanged(self) -> None:
        if any(given != original for given, original in self.lent):
            raise Unexplained("changes its own state")


def own_tensors(module: nn.Module) -> dict[str, Tensor]:
    return dict([*module.named_parameters(recurse=False), *module.named_buffers(recurse=False)])


def stand_in(real: Any, scene: Scene, path: Path = ()) -> Any:
    """A proxy for a module, or for an object that one holds, such as a child or a configuration."""
    return _StandIn(real, scene, path)


class _StandIn:
    def __init__(self, *state: Any) -> None:
        object.__setattr__(self, "state", state)

    def __getattribute__(self, name: str) -> Any:
        real, scene, path = object.__getattribute__(self, "state")
        cls = unpatched_class(real)
        if name == "__class__":  # enough for isinstance() and super()
            return cls
        if not path and name in scene.substitutes:
            return scene.substitutes[name]
        if isinstance(real, nn.Module):
            if name == "training":
                return scene.training
            member = inspect.getattr_static(cls, name, None)
            if hasattr(member, "__get__") and (name == "forward" or name not in vars(real)):
                if inspect.isfunction(member) and name != "forward":
                    scene.methods.add((*path, name))
                return member.__get__(self, cls)  # type: ignore[union-attr]
        if not hasattr(real, name):
            scene.settings[*path, name] = None
        value = getattr(real, name)
        if isinstance(value, MethodType) and value.__self__ is real:
            scene.settings[*path, name, "__func__"] = value.__func__
            return MethodType(value.__func__, self)
        return _lend(value, scene, (*path, name))

    def __setattr__(self, name: str, value: object) -> None:
        raise Unexplained("changes its own state")

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        real, _, path = object.__getattribute__(self, "state")
        if path and ("forward" in vars(real) or type(real).__call__ is not nn.Module.__call__):
            raise Unexplained(f"calls {'.'.join(path)}, whose forward is wrapped or replaced")
        return self.forward(*args, **kwargs)


def _lend(value: Any, scene: Scene, path: Path) -> Any:
    if _is_plain(value):
        scene.settings[path] = copy.deepcopy(value)
        scene.lent.append((copy.deepcopy(value), value))
        return scene.lent[-1][0]
    if isinstance(value, functools.partial) and _is_plain([value.args, value.keywords]):
        # Each layer has its own, and equal ones do not compare equal. Their parts do.
        scene.settings |= {(*path, part): copy.copy(getattr(value, part)) for part in ("args", "keywords")}
        scene.settings[*path, "func"] = value.func
        return value
    if callable(value) and not isinstance(value, nn.Module):
        scene.settings[path] = value
        return value
    if isinstance(value, Tensor | dict) or not hasattr(value, "__dict__"):
        raise Unexplained(f"reads {'.'.join(path)}")
    scene.settings[*path, "__class__"] = type(value)
    return stand_in(value, scene, path)


def _is_plain(value: object) -> bool:
    if isinstance(value, tuple | list | set):
        return all(map(_is_plain, value))
    if type(value) is dict:
        return all(map(_is_plain, value.items()))
    return value is None or isinstance(value, int | float | str | enum.Enum | torch.dtype)
