"""Keeps shared GPU memory from being reused while the other framework's queued work still reads it.

Each allocator takes a block back as soon as the host drops it, trusting that the next user is queued
behind the last on the same stream. DLPack orders the streams at the hand-over, but not at this release.
The CPU needs none of this: PyTorch has no queue there, and XLA holds its inputs until it has run.
"""

from __future__ import annotations

import atexit
import contextlib
import ctypes
import gc
import os
import threading
import weakref
from collections import deque
from concurrent.futures import ThreadPoolExecutor
from time import monotonic
from typing import Any

_POOL_SIZE = 32  # torch.cuda.Stream() deals out this many streams per priority, round and round
_LEGACY_DEFAULT_STREAM = 1  # DLPack's name for CUDA's stream 0
# Asking all of PyTorch's streams whether they are busy takes 100 to 240 µs on an H100, ten times a
# hand-over. So it is done for a batch of arrays, once that is this large or the last batch this old.
_BATCH_BYTES = 32 << 20
_BATCH_SECONDS = 0.01


class SharedGpu:
    """One GPU that both frameworks use."""

    def __init__(self, torch: Any, jax: Any, index: int) -> None:
        self._torch, self._jax, self._index = torch, jax, index
        device = _jax_device(torch, jax, index)
        self._xla_stream = torch.cuda.ExternalStream(_compute_stream(jax, device), device=index)
        # PyTorch records events on that stream for as long as it frees tensors, the interpreter's shutdown
        # included. So the client that owns the stream must never be destroyed.
        ctypes.pythonapi.Py_IncRef(ctypes.py_object(device.client))
        self._other_readers = _OtherReaders(_every_stream(torch, index))
        # By a weak reference to the borrower's storage: (JAX's array, its memory, the hand-over's stream).
        self._loans: dict[weakref.ref[Any], tuple[Any, Any, Any]] = {}
        self._dropped: deque[tuple[Any, Any, Any]] = deque()
        self._event = torch.cuda.Event()
        self._releasing = threading.Lock()
        gc.callbacks.append(self._after_collection)
        atexit.register(self._stop_releasing)
        if hasattr(os, "register_at_fork"):
            os.register_at_fork(after_in_child=self._stop_releasing)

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
        torch = self._torch
        stream = torch.cuda.current_stream(self._index)
        handle = stream.cuda_stream or (0 if torch.version.hip else _LEGACY_DEFAULT_STREAM)
        memory = torch.from_dlpack(array.__dlpack__(stream=handle))
        # The caller gets a second storage on that memory. It dies with the last view, and `memory` lives on.
        tensor = torch.from_dlpack(torch.to_dlpack(memory))
        self._loans[weakref.ref(tensor.untyped_storage(), self._drop)] = array, memory, stream
        return tensor

    def _drop(self, storage: weakref.ref[Any]) -> None:
        self._dropped.append(self._loans.pop(storage))
        self._release()

    def _stop_releasing(self) -> None:
        """Neither an interpreter that shuts down nor a forked data loader may call CUDA."""
        self._releasing.acquire(blocking=False)

    def _after_collection(self, phase: str, info: dict[str, int]) -> None:
        if phase == "stop" and info["generation"] == 2:
            self._release(everything=True)

    def _release(self, everything: bool = False) -> None:
        """Give JAX back what is safe to reuse. Any thread may get here, at any point, even from in here."""
        if not (self._dropped or self._other_readers) or not self._releasing.acquire(blocking=False):
            return
        try:
            if self._torch.cuda.is_current_stream_capturing():
                return  # an event or a query would break the capture
            while self._dropped:
                array, memory, stream = self._dropped.popleft()
                self._event.record(stream)
                self._event.wait(self._xla_stream)  # so XLA reuses the memory behind that stream's reads
                # Holding the array keeps its memory, and unlike holding `memory` lets its owner donate it.
                self._other_readers.hold(memory if array.is_deleted() else array, memory.nbytes, stream)
            self._other_readers.release(everything)
        finally:
            self._releasing.release()


class _OtherReaders:
    """Holds JAX's memory for the PyTorch streams that it was not handed to.

    Any of them may have read it: `record_stream` ignores foreign memory, so there is no telling. But they
    may as well be running a long copy or a collective, which XLA must not wait for. The memory waits instead.
    """

    def __init__(self, streams: list[Any]) -> None:
        self._streams = streams
        self._batch: list[Any] = []
        self._batch_bytes = 0
        self._batch_streams: set[int] = set()  # those that its tensors were handed to
        self._deadline = 0.0
        # What outlives its batch has another owner, so holding it once more costs no memory.
        self._survivors: weakref.WeakValueDictionary[int, Any] = weakref.WeakValueDictionary()
        self._waiting: deque[tuple[list[Any], list[Any]]] = deque()  # (a batch, the events it must outlast)

    def __bool__(self) -> bool:
        return bool(self._batch or self._waiting)

    def hold(self, owner: Any, nbytes: int, stream: Any) -> None:
        self._batch.append(owner)
        self._batch_streams.add(stream.cuda_stream)
        if id(owner) not in self._survivors:
            self._batch_bytes += nbytes

    def release(self, everything: bool) -> None:
        while self._waiting and all(event.query() for event in self._waiting[0][1]):
            self._waiting.popleft()
        if self._batch and (everything or self._batch_bytes >= _BATCH_BYTES or monotonic() >= self._deadline):
            self._close_batch()

    def _close_batch(self) -> None:
        # XLA already waits for each tensor's own stream, so one that they all share can be passed over.
        busy = [s for s in self._streams if not s.query() and {s.cuda_stream} != self._batch_streams]
        if busy:
            self._waiting.append((self._batch, [stream.record_event() for stream in busy]))
        self._survivors = weakref.WeakValueDictionary({id(owner): owner for owner in self._batch})
        self._batch, self._batch_bytes, self._batch_streams = [], 0, set()
        self._deadline = monotonic() + _BATCH_SECONDS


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
