"""Every private PyTorch API that the ops use. For each, the public way is too slow or does not exist."""

from __future__ import annotations

from typing import Any

import torch
from torch._C import _functorch
from torch.autograd import forward_ad


def raw_stream(device: int) -> int:
    """`torch.cuda.current_stream(device).cuda_stream`, without building a `Stream`."""
    return torch._C._cuda_getCurrentRawStream(device)


def current_device() -> int:
    """`torch.cuda.current_device()`, without the check that CUDA has started."""
    return torch._C._cuda_getDevice()


def transforming() -> bool:
    """Whether a `torch.func` transform or forward-mode AD is at work."""
    return torch._C._are_functorch_transforms_active() or forward_ad._current_level >= 0


def intercepted() -> bool:
    """Whether something watches the dispatcher (a fake mode, a tracer), and would miss a direct launch."""
    return torch._C._len_torch_dispatch_stack() > 0 or torch._C._is_tracing()


def beyond_functions() -> bool:
    """Whether the transforms at work are more than an `autograd.Function` can serve.

    `functionalize` refuses one, and a `jvp` of its `jvp` silently comes out as zero.
    """
    kinds = [level.key() for level in _functorch.get_interpreter_stack() or ()]
    return kinds.count(_functorch.TransformType.Jvp) > 1 or _functorch.TransformType.Functionalize in kinds


def has_memory(tensor: torch.Tensor) -> bool:
    """False for the storage-free tensors of `autograd.grad(is_grads_batched=True)` and of zero gradients."""
    return torch._C._has_storage(tensor) and not tensor._is_zerotensor()


def constant_when_compiled(function: Any) -> None:
    """`torch.compiler.assume_constant_result`, without the seconds that it takes to import Dynamo."""
    function._dynamo_marked_constant = True
