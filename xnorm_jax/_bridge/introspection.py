"""Finds out what a PyTorch function does: its results' shapes, its random draws, its writes.

Two things here are documented by PyTorch, yet private. Only a `TorchDispatchMode` sees the random ops inside
composite functions, such as attention's dropout, and only `Tensor._version` counts in-place writes.
"""

from __future__ import annotations

from collections.abc import Callable, Iterable
from typing import Any

import jax
import torch
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode

from xnorm._interop import trees


def run_on_meta(run: Callable[[], Any]) -> tuple[Any, str | None]:
    """What `run` returns when every tensor is on `meta`, and the name of a random op that it calls."""
    random = _RandomOps()
    with torch.inference_mode(False), torch.no_grad(), torch.device("meta"), _OnMeta(), random:
        return run(), random.seen


def generator_state(tensors: Iterable[torch.Tensor]) -> list[bytes]:
    """The state of PyTorch's default generators, on the CPU and on these tensors' GPUs."""
    gpus = sorted({tensor.get_device() for tensor in tensors if tensor.is_cuda})
    return [
        state.numpy().tobytes() for state in (torch.get_rng_state(), *map(torch.cuda.get_rng_state, gpus))
    ]


def was_written(tensor: torch.Tensor) -> bool:
    """Whether anything has changed this tensor in place since it was made."""
    return tensor._version > 0


class _OnMeta(TorchFunctionMode):
    """Stands a meta tensor in for each real one that the function closes over, such as a layer's weight."""

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if (
            func is torch.Tensor.data_ptr
        ):  # it would be 0, and a kernel launched on that ruins the GPU context
            raise RuntimeError("it reads a tensor's address")
        tensors, rest = trees.split(jax, (args, kwargs or {}), torch.is_tensor)
        args, kwargs = rest.fill(tensor.to("meta") for tensor in tensors)
        return func(*args, **kwargs)


class _RandomOps(TorchDispatchMode):
    seen: str | None = None

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if torch.Tag.nondeterministic_seeded in func.tags:
            self.seen = str(func)
        return func(*args, **(kwargs or {}))
