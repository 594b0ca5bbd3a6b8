"""Every private PyTorch API that the ops use. For each, the public way is too slow or does not exist."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator
from typing import Any

import torch
from torch._C import _are_functorch_transforms_active, _functorch, _is_tracing, _len_torch_dispatch_stack
from torch.autograd import forward_ad
from torch.compiler import is_compiling

# Each does what a public function does, a microsecond sooner. A build without CUDA lacks the first two.
raw_stream: Any = getattr(torch._C, "_cuda_getCurrentRawStream", None)  # current_stream(index).cuda_stream
current_gpu: Any = getattr(torch._C, "_cuda_getDevice", None)  # current_device()
empty_on_current_gpu: Any = vars(torch._C._dynamo.guards)["_empty_strided_cuda"]  # empty_strided()

# Launches a loaded kernel, as Inductor does. Where it is missing, Triton's launcher serves.
launch_kernel: Any = getattr(getattr(torch._C, "_StaticCudaLauncher", None), "_launch_kernel", None)

# Hides reads of shapes and dtypes from function modes, to which a first call must look like any other.
unseen: Any = torch._C.DisableTorchFunction

# A view that autograd takes for a tensor of its own, as `matmul` returns. FSDP loses a hook on a real view.
reshaped_as_new: Any = torch.ops.aten._unsafe_view.default


def transforming() -> bool:
    """Whether a `torch.func` transform or forward-mode AD is at work."""
    return _are_functorch_transforms_active() or forward_ad._current_level >= 0


def watched() -> bool:
    """Whether a compiler, transform, tracer or dispatch mode is at work, and would miss a direct launch."""
    return (
        is_compiling()
        or _are_functorch_transforms_active()
        or forward_ad._current_level >= 0
        or _len_torch_dispatch_stack() > 0
        or _is_tracing()
    )


@contextlib.contextmanager
def jit_trace_paused() -> Iterator[None]:
    """Under `torch.jit.trace` sizes are tensors, which warn when compared. In here they are integers."""
    state = torch._C._get_tracing_state()
    torch._C._set_tracing_state(None)  # type: ignore[attr-defined]
    try:
        yield
    finally:
        torch._C._set_tracing_state(state)  # type: ignore[attr-defined]


def ragged_axis(jagged: Any) -> int:
    return jagged._ragged_idx


def known_lengths(jagged: Any) -> dict[str, Any]:
    """The shortest and longest sequence, if known. Without them, attention waits for the device."""
    return {"min_seqlen": jagged._maybe_min_seqlen, "max_seqlen": jagged._maybe_max_seqlen}


def plain_apply(function: type[torch.autograd.Function]) -> Any:
    """`function.apply` without the wrapper that serves `torch.func`, for when no transform is at work."""
    return super(torch.autograd.Function, function).apply  # type: ignore[misc]


def beyond_functions() -> bool:
    """Whether the transforms at work are more than an `autograd.Function` can serve.

    `functionalize` refuses one, and a `jvp` of its `jvp` silently comes out as zero.
    """
    kinds = [level.key() for level in _functorch.get_interpreter_stack() or ()]
    return kinds.count(_functorch.TransformType.Jvp) > 1 or _functorch.TransformType.Functionalize in kinds


def has_memory(value: torch.Tensor | float) -> bool:
    """False for the storage-free tensors of `autograd.grad(is_grads_batched=True)` and of zero gradients."""
    return isinstance(value, (float, int)) or (torch._C._has_storage(value) and not value._is_zerotensor())


def constant_when_compiled(function: Any) -> None:
    """`torch.compiler.assume_constant_result`, without the seconds that it takes to import Dynamo."""
    function._dynamo_marked_constant = True
