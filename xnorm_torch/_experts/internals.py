"""The private API of transformers that the experts use.

Its table of implementations is public. Which classes look into it, which entry a module gets, and the matmul
that serves every device and dtype are not.
"""

from __future__ import annotations

import inspect
from collections.abc import Callable
from typing import Any

from torch import Tensor, nn
from transformers.integrations import moe

TABLE = moe.ALL_EXPERTS_FUNCTIONS
SETTING = "_experts_implementation"  # of a module's `config`
LOOPS = ("eager", None)  # with these, a module runs the forward that its class was written with

# Its rows past the last offset are not initialised, going forward or backward. It reads none of them.
grouped_linear = moe._grouped_linear


def dispatching_class(module: nn.Module) -> type[nn.Module] | None:
    """The one among its classes that `use_experts_implementation` has given a forward."""
    for cls in type(module).__mro__:
        forward = vars(cls).get("forward")
        if inspect.isfunction(forward) and "experts_interface" in forward.__code__.co_freevars:
            return cls
    return None


def table_of(cls: type[nn.Module]) -> Any:
    """Quantised experts have one of their own."""
    return inspect.getclosurevars(cls.forward).nonlocals["experts_interface"]


def implementation(cls: Any, name: str | None) -> Callable[..., Tensor]:
    return cls.forward.__wrapped__ if name in LOOPS else TABLE[name]


def prefers_batches(module: nn.Module, x: Tensor, ids: Tensor) -> bool:
    """Whether "auto" would take `batched_mm`, as it does for a few tokens. Older versions have no "auto"."""
    return vars(moe)["get_best_experts_implementation"](module, x, ids) == "batched_mm"


def apply_gate(module: Any, x: Tensor) -> Tensor:
    return module._apply_gate(x) if module.has_gate else module.act_fn(x)


def has_last_norm(module: nn.Module) -> bool:
    return getattr(module, "has_post_expert_norm", False)  # which older versions lack


def apply_last_norm(module: Any, y: Tensor, experts: Tensor) -> Tensor:
    return module._apply_post_expert_norm(y, experts)
