"""Device time of one call, in seconds, with the host and the L2 cache kept out of it.

A call is timed over several sets of inputs in turn, and its outputs are kept until their turn comes round
again, so that neither reads nor writes are served by the L2. `set_count` says how many sets that takes.
"""

from __future__ import annotations

import functools
import math
import statistics
from collections import deque
from collections.abc import Callable, Sequence
from typing import Any

import torch

BUDGET = 0.02  # seconds of device time for one measurement
MIN_CALLS = 8  # per round, so that the gap between two graph launches is lost in it
MAX_SETS = 64  # inputs too small to outgrow the L2 in this many sets are bound by launch latency anyway

InputSets = Sequence[Sequence[Any]]


def set_count(nbytes: int) -> int:
    """How many sets of inputs of `nbytes` each outgrow four times the L2."""
    l2 = torch.cuda.get_device_properties(torch.cuda.current_device()).L2_cache_size
    return min(max(2, 4 * l2 // nbytes + 1), MAX_SETS)


def time_torch(call: Callable[..., Any], input_sets: InputSets, budget: float = BUDGET) -> float:
    """The median time of `call(*inputs)`, by replaying a CUDA graph. `call` returns all that it writes."""
    calls = _round_length(input_sets)
    graph, stream = torch.cuda.CUDAGraph(), _capture_stream()
    torch.cuda.synchronize()
    with torch.cuda.stream(stream):
        call(*input_sets[0])  # compiles and autotunes, which a capture does not allow
        stream.synchronize()
        graph.capture_begin(capture_error_mode="relaxed")  # JAX may free memory or kernels at any time
        try:
            _rotate(call, input_sets, calls)
        finally:
            graph.capture_end()
        (first,) = _replay(graph, 1)
        seconds = statistics.median(_replay(graph, min(max(3, round(budget / first)), 100)))
    del graph
    torch.cuda.empty_cache()  # the graph's private pool is of no use to anyone else
    return seconds / calls


def time_jax(call: Callable[..., Any], input_sets: InputSets, budget: float = BUDGET) -> float:
    """The median time of `call(*inputs)`, as the sum of its kernels' times from CUPTI.

    `call` is jitted unless it already is.
    """
    import jax

    if not isinstance(call, jax.stages.Wrapped | jax.stages.Compiled):
        call = jax.jit(call)
    return time_by_cupti(call, input_sets, budget)


def time_by_cupti(call: Callable[..., Any], input_sets: InputSets, budget: float = BUDGET) -> float:
    """The same for a call of either framework.

    Tracing adds work to every program. A kernel that waits for memory hides it, and the two timers then agree
    within 1%; one that is busy, as when it quantises, does not. CUPTI has room for one subscriber, so
    `torch.profiler` cannot be used in the same process.
    """
    calls = _round_length(input_sets)
    times = _kernel_times(call, input_sets, calls)
    # The profiler runs everything twice, and the host needs some tens of µs for even the smallest call.
    rounds = int(budget / 2 / max(sum(times), calls * 50e-6)) - 1
    if rounds > 0:
        times += _kernel_times(call, input_sets, rounds * calls)
    return statistics.median(times)


@functools.cache
def copy_time(nbytes: int) -> float:
    """The time of a plain copy that moves `nbytes`, reads and writes together.

    It is the best of two tries each of the driver's copy and of an elementwise kernel. On an H100 the
    driver's is the faster by 0.5% at some sizes, and the slower by 20% at others.
    """
    words = max(nbytes // 8, 1)
    sets = [(torch.randn(words, device="cuda"),) for _ in range(set_count(4 * words))]
    return min(time_torch(copy, sets, BUDGET / 4) for copy in (torch.clone, torch.neg) * 2)


def _round_length(input_sets: InputSets) -> int:
    if not input_sets:
        raise ValueError("input_sets is empty; expected at least one set of arguments")
    return len(input_sets) * math.ceil(MIN_CALLS / len(input_sets))


def _rotate(call: Callable[..., Any], input_sets: InputSets, calls: int) -> list[Any]:
    # With the one being written, as many outputs are alive as there are sets of inputs.
    alive: deque[Any] = deque(maxlen=max(len(input_sets) - 1, 1))
    for turn in range(calls):
        alive.append(call(*input_sets[turn % len(input_sets)]))
    return list(alive)


@functools.cache
def _capture_stream() -> torch.cuda.Stream:
    return torch.cuda.Stream()


def _replay(graph: torch.cuda.CUDAGraph, times: int) -> list[float]:
    marks = [torch.cuda.Event(enable_timing=True) for _ in range(times + 1)]
    marks[0].record()
    for mark in marks[1:]:
        graph.replay()
        mark.record()
    marks[-1].synchronize()
    return [marks[i].elapsed_time(marks[i + 1]) * 1e-3 for i in range(times)]


def _kernel_times(call: Any, input_sets: InputSets, calls: int) -> list[float]:
    from jax.experimental.mosaic.gpu.profiler import Cupti

    def rotation() -> list[Any]:
        results = _rotate(call, input_sets, calls)
        torch.cuda.current_stream().synchronize()  # the profiler waits for JAX alone
        return results

    # The profiler would jit anything that is not a `jax.stages.Wrapped`, and XLA would merge the calls.
    rotation.__dict__.update(trace=NotImplemented, lower=NotImplemented)
    _, kernels = Cupti(finalize=False).measure(rotation, aggregate=False)()
    if not kernels or len(kernels) % calls:
        raise RuntimeError(f"CUPTI saw {len(kernels or ())} kernels in {calls} calls")
    each = len(kernels) // calls
    return [sum(ms for _, ms in kernels[i : i + each]) * 1e-3 for i in range(0, len(kernels), each)]
