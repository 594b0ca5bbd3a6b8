"""Runs the experts of a transformers model on xnorm's kernels, as the experts implementation "xnorm".

    choice      what one module holds once it has been selected, and the entry in transformers' table
    forward     the implementation
    internals   transformers' private API

The last imports transformers, so all are imported only once a module has shown that it is there.
"""

from __future__ import annotations

import sys
from collections.abc import Callable
from types import MethodType
from typing import TYPE_CHECKING, Any

from torch import Tensor, nn

if TYPE_CHECKING:
    from xnorm_torch._experts.forward import Gate

SOURCE = "transformers.integrations.moe"


def is_experts(module: nn.Module) -> bool:
    """Whether transformers looks up an experts implementation for its forward."""
    if SOURCE not in sys.modules:
        return False
    from xnorm_torch._experts import internals

    return internals.dispatching_class(module) is not None


def gate_alone(module: nn.Module) -> nn.Module:
    """For the recogniser: a view of the module with no weights, whose forward is only its gate."""

    def forward(self: Any, x: Tensor) -> Tensor:
        return self._apply_gate(x) if self.has_gate else self.act_fn(x)

    view: nn.Module = object.__new__(type(type(module).__name__, (type(module),), {"forward": forward}))
    vars(view).update(vars(module), _parameters={})
    vars(view).pop("forward", None)
    for name, value in vars(view).items():
        if isinstance(value, MethodType) and value.__self__ is module:
            vars(view)[name] = MethodType(value.__func__, view)
    return view


def loop_in_use(module: nn.Module) -> Callable[..., Tensor] | None:
    """The forward that its class was written with, if it runs that and no shared implementation."""
    from xnorm_torch._experts import choice

    return choice.loop_in_use(module)


def weight_shapes(module: Any, experts: int, width: int) -> dict[str, tuple[int, ...]]:
    """For a module with its layout, in which every row has this width."""
    from xnorm_torch._experts.forward import first_projection

    shapes: dict[str, tuple[int, ...]] = {}
    for name, outputs in ((first_projection(module), width * (1 + module.has_gate)), ("down_proj", width)):
        shapes[name] = (experts, width, outputs) if module.is_transposed else (experts, outputs, width)
        if module.has_bias:
            shapes[f"{name}_bias"] = (experts, outputs)
    return shapes


def natively(module: Any, x: Tensor, ids: Tensor, weights: Tensor) -> Tensor:
    """What our implementation computes, in PyTorch's ops."""
    from xnorm_torch._experts.forward import run_experts

    return run_experts(module, x, ids, weights, "native", None)


def select(module: nn.Module, backend: str, gate: Gate | None = None) -> str | None:
    """Makes this one module run our kernels, or returns the reason why it is left.

    `gate` is what the recogniser made of `gate_alone`. Without it, the module's own gate runs.
    """
    from xnorm_torch._experts import choice

    return choice.select(module, backend, gate)


def restore(module: nn.Module) -> None:
    from xnorm_torch._experts import choice

    choice.restore(module)
