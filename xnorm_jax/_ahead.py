"""Compile the kernels of a program side by side. jax-triton would take them one by one, as JAX lowers them.

Half of Triton's work is in Python, so threads gain little, and each kernel gets a process. That only fills
jax-triton's cache: it still compiles whatever it does not find there, and reports the errors.
"""

from __future__ import annotations

import functools
import os
import threading
from collections.abc import Callable, Hashable
from concurrent import futures

MOST_PROCESSES = 16
FEWEST_KERNELS = 4  # that are worth starting processes for

_lock = threading.Lock()
_traced: dict[Hashable, Callable[[], object]] = {}  # since a kernel was last lowered
_taken: dict[Hashable, futures.Future[object] | None] = {}  # by a process, or by jax-triton


def expect(key: Hashable, work: Callable[[], object]) -> None:
    """Note a kernel that has been traced. It may never be lowered, so its `work` does not start yet."""
    with _lock:
        if key not in _taken:
            _traced[key] = work


def wait_for(key: Hashable) -> None:
    """Before a kernel is lowered: start on those that were traced with it, and wait if it is under way."""
    with _lock:
        future = _taken.setdefault(key, None)
        if len(_traced) >= FEWEST_KERNELS and (pool := _pool()):
            _taken.update({other: pool.submit(work) for other, work in _traced.items() if other != key})
        _traced.clear()
    if future is not None and not future.cancel():
        futures.wait([future])


@functools.cache
def _pool() -> futures.Executor | None:
    """Each thread waits for one process. Two cores are left to the caller."""
    count = min(len(os.sched_getaffinity(0)) - 2, MOST_PROCESSES)
    return futures.ThreadPoolExecutor(count, "xnorm") if count > 0 else None
