"""Keeps shared GPU memory from being reused while the other framework's queued work still reads it.

Each allocator takes a block back as soon as the host drops it, trusting that the next user is queued
behind the last on the same stream. DLPack orders the streams at the hand-over, but not at this release.
The CPU needs none of this: PyTorch has no queue there, and XLA holds its inputs until it has run.
"""

from __future__ import annotations

import contextlib
import ctypes
import gc
import os
import threading
import weakref
from collections import deque
from concurrent.futures import ThreadPoolExecutor
from typing import Any

_POOL_SIZE = 32  # torch.cuda.Stream() deals out this many streams per priority, round and round
_LEGACY_DEFAULT_STREAM = 1  # DLPack's name for CUDA's stream 0


class SharedGpu:
    """One GPU that both frameworks use."""

    def __init__(self, torch: Any, jax: Any, index: int) -> None:
        self._torch, self._jax, self._index = torch, jax, index
        device = _jax_device(torch, jax, index)
        self._xla_stream = torch.cuda.ExternalStream(_compute_stream(jax, device), device=index)
        # PyTorch records events on that stream for as long as it frees tensors, the interpreter's shutdown
        # included. So the client that owns the stream must never be destroyed.
        ctypes.pythonapi.Py_IncRef(ctypes.py_object(device.client))
        self._torch_streams = _every_stream(torch, index)
        self._dropped: deque[tuple[Any, Any]] = deque()  # (JAX's memory, the stream it was handed to)
        self._in_use: deque[tuple[list[Any], list[Any]]] = deque()  # (JAX's memory, events to outlast)
        self._releasing = threading.Lock()
        gc.callbacks.append(self._after_collection)
        if hasattr(os, "register_at_fork"):  # a forked data loader must not call CUDA: it never releases
            os.register_at_fork(after_in_child=lambda: self._releasing.acquire(blocking=False))

    def lend(self, tensor: Any) -> Any:
        """A JAX array on PyTorch's memory."""
        self._release()
        # When the block is freed, PyTorch's allocator now sets it aside until XLA's stream has caught up.
        tensor.record_stream(self._xla_stream)
        is_current = self._torch.cuda.current_device() == self._index
        with contextlib.nullcontext() if is_current else self._torch.cuda.device(self._index):
            return self._jax.dlpack.from_dlpack(tensor)

    def borrow(self, array: Any) -> Any:
        """A tensor on JAX's memory, ready on the current stream."""
        self._release()
        torch = self._torch
        stream = torch.cuda.current_stream(self._index)
        handle = stream.cuda_stream or (0 if torch.version.hip else _LEGACY_DEFAULT_STREAM)
        memory = torch.from_dlpack(array.__dlpack__(stream=handle))
        # The caller gets a second storage on that memory. It dies with the last view, and `memory` lives on.
        tensor = torch.from_dlpack(torch.to_dlpack(memory))
        weakref.finalize(tensor.untyped_storage(), self._drop, memory, stream).atexit = False
        return tensor

    def _drop(self, memory: Any, stream: Any) -> None:
        self._dropped.append((memory, stream))
        self._release()

    def _after_collection(self, phase: str, info: dict[str, int]) -> None:
        if phase == "stop" and info["generation"] == 2:
            self._release()

    def _release(self) -> None:
        """Give JAX back what is safe to reuse. Any thread may get here, at any point, even from in here."""
        if not (self._dropped or self._in_use) or not self._releasing.acquire(blocking=False):
            return
        try:
            if self._torch.cuda.is_current_stream_capturing():
                return  # a query would abort the capture
            while self._in_use and all(event.query() for event in self._in_use[0][1]):
                self._in_use.popleft()
            if self._dropped:
                self._fence([self._dropped.popleft() for _ in range(len(self._dropped))])
        finally:
            self._releasing.release()

    def _fence(self, dropped: list[tuple[Any, Any]]) -> None:
        """Put all that PyTorch has queued so far before any reuse of this memory."""
        # XLA queues behind the streams that the tensors were handed to, and so may reuse the memory at once.
        owners = {stream for _, stream in dropped}
        for stream in owners:
            self._xla_stream.wait_stream(stream)
        # Any other stream may have read them too: `record_stream` ignores foreign memory, so there is no
        # telling. But it may as well run a long copy or a collective, which XLA must not wait for. The
        # memory waits instead.
        busy = [stream for stream in self._torch_streams if not stream.query() and stream not in owners]
        if busy:
            self._in_use.append((dropped, [stream.record_event() for stream in busy]))


def _jax_device(torch: Any, jax: Any, index: int) -> Any:
    if not torch.cuda.is_available():
        raise RuntimeError("the array is on a GPU, but PyTorch sees none. Install a GPU build of PyTorch")
    with contextlib.suppress(RuntimeError):
        for device in jax.local_devices(backend="gpu"):
            if device.local_hardware_id == index:
                return device
    raise RuntimeError(f"the tensor is on cuda:{index}, which JAX does not see. Install JAX's GPU plugin")


def _compute_stream(jax: Any, device: Any) -> int:
    """The stream that XLA runs on and frees in the order of. Only a running computation is told it."""
    streams: list[int] = []
    report = jax.experimental.buffer_callback.buffer_callback(
        lambda context, _: streams.append(context.stream), jax.ShapeDtypeStruct((), "int32")
    )
    run = jax.jit(report, out_shardings=jax.sharding.SingleDeviceSharding(device))
    # A new thread is outside any trace or mesh that the caller is in.
    with ThreadPoolExecutor(1) as thread:
        thread.submit(lambda: run().block_until_ready()).result()
    return streams[0]


def _every_stream(torch: Any, index: int) -> list[Any]:
    """All the streams that PyTorch has on this GPU. Whole rounds leave its pools as they were."""
    least, greatest = torch.cuda.Stream.priority_range()
    priorities = range(greatest, least + 1)
    pooled = {torch.cuda.Stream(index, priority) for priority in priorities for _ in range(_POOL_SIZE)}
    return [torch.cuda.default_stream(index), *pooled]
