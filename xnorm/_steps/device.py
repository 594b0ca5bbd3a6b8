"""What a step's Triton code needs. A formula must work without Triton, so nothing is imported yet."""

from __future__ import annotations

import importlib
from collections.abc import Callable
from types import ModuleType
from typing import TYPE_CHECKING, Any, TypeVar

__all__ = ["arithmetic", "device", "matrix", "tile", "tl"]

Method = TypeVar("Method", bound=Callable[..., Any])


def device(method: Method) -> Method:
    """Marks a method as Triton code. It is `triton.jit`, put off until a kernel is compiled."""
    vars(method)["on_device"] = True
    return method


def _on_first_use(name: str) -> ModuleType:
    module = ModuleType(name)
    vars(module)["__getattr__"] = lambda attribute: getattr(importlib.import_module(name), attribute)
    return module


if TYPE_CHECKING:
    import triton.language as tl

    from xnorm._kernels import arithmetic, matrix, tile
else:
    tl = _on_first_use("triton.language")
    tile = _on_first_use("xnorm._kernels.tile")
    matrix = _on_first_use("xnorm._kernels.matrix")
    arithmetic = _on_first_use("xnorm._kernels.arithmetic")
