"""Runs PyTorch code as one step of an XLA program, on XLA's buffers and stream."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import jax
import torch
from jax.experimental.buffer_callback import buffer_callback


def call_torch(
    compute: Callable[..., Sequence[torch.Tensor | None]], out_types: Sequence[Any], *operands: Any
) -> list[jax.Array]:
    """`compute(*operands)` as a JAX op. It takes tensors and returns one per type, or `None` for zeros."""

    def callback(context: Any, out_buffers: list[Any], *in_buffers: Any) -> None:
        with _on_xla_stream(context, out_buffers[0]), _plain_autograd():
            results = compute(*jax.tree.map(torch.from_dlpack, in_buffers))
            for out, result in zip(map(torch.from_dlpack, out_buffers), results, strict=True):
                if result is None:
                    out.zero_()
                else:
                    out.copy_(result)

    if not out_types:
        return []
    # One call per element is right for any function; `torch.vmap` has no rule for many.
    results = buffer_callback(callback, list(out_types), vmap_method="sequential")(*operands)
    return varying_like(results, jax.tree.leaves(operands))


def varying_like(arrays: Sequence[jax.Array], others: Sequence[jax.Array]) -> list[jax.Array]:
    """Under `shard_map`, mark `arrays` as differing over each mesh axis that one of `others` differs over."""

    def axes(array: jax.Array) -> frozenset[Any]:
        return jax.typeof(array).manual_axis_type.varying

    wanted = frozenset().union(*map(axes, others))
    return [
        jax.lax.pcast(x, tuple(wanted - axes(x)), to="varying") if wanted - axes(x) else x for x in arrays
    ]


@contextlib.contextmanager
def _on_xla_stream(context: Any, buffer: Any) -> Iterator[None]:
    kind, index = buffer.__dlpack_device__()
    if kind == torch.utils.dlpack.DLDeviceType.kDLCPU:
        yield
        return
    xla_stream = torch.cuda.ExternalStream(context.stream, device=index)
    # Tensors that the function closes over, such as weights, are written and freed on PyTorch's stream.
    torch_stream = torch.cuda.current_stream(index)
    xla_stream.wait_stream(torch_stream)
    try:
        with torch.cuda.device(index), torch.cuda.stream(xla_stream):
            yield
    finally:
        torch_stream.wait_stream(xla_stream)


@contextlib.contextmanager
def _plain_autograd() -> Iterator[None]:
    """The same state on whichever thread XLA calls from. Autograd's own thread may be the one waiting."""
    with torch.inference_mode(False), torch.no_grad(), torch.autograd.set_multithreading_enabled(False):
        yield
