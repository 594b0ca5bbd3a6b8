"""The private attributes of other libraries that patching relies on."""

from typing import Any

import torch
from torch import Tensor, nn
from torch._subclasses.fake_tensor import FakeTensor
from torch._subclasses.functional_tensor import FunctionalTensor
from torch.nn.modules import module as _module
from torch.utils._python_dispatch import TorchDispatchMode

__all__ = ["TorchDispatchMode"]  # the only way to see the ATen ops that a function comes to

# Accelerate's hooks replace `module.forward`, and call the bound method that they found there from
# this attribute. Unless it is rebound, a model loaded with a `device_map` would never see a swap.
ACCELERATE_FORWARD = "_old_forward"

# `torch.jit.is_tracing`, less two calls in Python. They show in a small call. Dynamo cannot trace this one.
is_tracing = torch._C._is_tracing

# What `torch.export` and `make_fx` pass in place of plain tensors. They have no public names.
TRACING_TENSORS = (FakeTensor, FunctionalTensor)


def full_shape(weight: Tensor) -> tuple[int, ...]:
    """DeepSpeed's ZeRO-3 leaves a parameter empty between calls, and notes its shape on it."""
    return tuple(getattr(weight, "ds_shape", weight.shape))


def version_of(tensor: Tensor) -> int | None:
    """How often it has been written to. Under inference mode nothing counts that."""
    return None if tensor.is_inference() else tensor._version


def hub_function(value: Any, caller: nn.Module | None) -> Any:
    """The function in a wrapper from the `kernels` package, if that only calls it. Else the value itself.

    Where that package is installed, transformers wraps its rope functions for `kernelize` to replace.
    """
    if not isinstance(value, nn.Module) or not hasattr(type(value), "kernel_layer_name"):
        return value
    forward: Any = type(value).forward
    names = forward.__code__.co_freevars
    if "func" not in names or any(map(is_observed, (value, *getattr(caller, "_kernel_funcs", {}).values()))):
        return value
    return forward.__closure__[names.index("func")].cell_contents


def cuda_autocasts(op: str) -> bool:
    """Whether autocast acts on an ATen op on a GPU. That varies by version, and only the dispatcher knows."""
    return torch._C._dispatch_has_kernel_for_dispatch_key(f"aten::{op}", "AutocastCUDA")


def is_observed(module: nn.Module) -> bool:
    """Whether calling `module` runs more than its class's forward. PyTorch cannot be asked in public.

    A swap does not call the activation module that it fuses, so it stands back while that has hooks.
    """
    return bool(
        module._forward_hooks
        or module._forward_pre_hooks
        or module._backward_hooks
        or module._backward_pre_hooks
        or _module._global_forward_hooks
        or _module._global_forward_pre_hooks
        or _module._global_backward_hooks
        or _module._global_backward_pre_hooks
        or "forward" in module.__dict__
    )
