"""The bridge against bare DLPack on a GPU: time per hand-over, copies, and wrong values under stress.

Run it with `python -m bench.bridge`.
"""

from __future__ import annotations

import gc
import os
import statistics
import time
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import torch

from xnorm_jax import from_torch, wrap_torch
from xnorm_torch import from_jax, wrap_jax

HandOver = Callable[[Any], Any]

ROUNDS = 1000
ELEMENTS = 2**18  # 1 MB a round
BALLAST = 2**27  # a pass over this many floats keeps a stream behind the host
# Where PyTorch works: on the default stream, on a side stream, or on a side stream apart from the hand-over.
STREAMS = ("default", "side", "mixed")


@jax.jit
def _filled(value: int) -> jax.Array:
    return jnp.full(ELEMENTS, value, jnp.int32)


@jax.jit
def _delay(ballast: jax.Array) -> jax.Array:
    return -ballast


@jax.jit
def _differs(array: jax.Array, value: int) -> jax.Array:
    return (array != value).any()


def _streams(mode: str) -> tuple[torch.cuda.Stream, torch.cuda.Stream]:
    """The stream of the hand-over, and the stream of PyTorch's work."""
    default, side = torch.cuda.default_stream(), torch.cuda.Stream()
    return (side if mode == "side" else default), (default if mode == "default" else side)


def stress_from_jax(hand_over: HandOver, mode: str, rounds: int = ROUNDS) -> int:
    """Wrong results when PyTorch reads late, through a view, and JAX allocates again at once."""
    handing, working = _streams(mode)
    ballast = torch.zeros(BALLAST, device="cuda")
    torch.cuda.synchronize()
    wrong = []
    for value in range(rounds):
        with torch.cuda.stream(handing):
            view = hand_over(_filled(value))[1:]
        working.wait_stream(handing)
        with torch.cuda.stream(working):
            ballast.neg_()
            wrong.append((view != value).any())
        del view
        _filled(-1)
    torch.cuda.synchronize()
    return int(torch.stack(wrong).sum())


def stress_from_torch(hand_over: HandOver, mode: str, rounds: int = ROUNDS) -> int:
    """Wrong results when JAX reads late, and PyTorch allocates again at once."""
    handing, working = _streams(mode)
    ballast = jnp.zeros(BALLAST)
    wrong = []
    for value in range(rounds):
        with torch.cuda.stream(working):
            tensor = torch.full((ELEMENTS,), value, dtype=torch.int32, device="cuda")
        handing.wait_stream(working)
        with torch.cuda.stream(handing):
            array = hand_over(tensor)
        _delay(ballast)
        wrong.append(_differs(array, value))
        del tensor, array
        with torch.cuda.stream(working):
            torch.full((ELEMENTS,), -1, dtype=torch.int32, device="cuda")
    return int(sum(jax.device_get(wrong)))


def bytes_in_use() -> int:
    """What the two allocators have handed out, once all queued work is done."""
    _filled(0).block_until_ready()
    torch.cuda.synchronize()
    gc.collect()
    _filled(0).block_until_ready()  # JAX drops its last references at its next call
    torch.empty(1, device="cuda")  # and PyTorch looks at its events at its next allocation
    return (
        jax.devices()[0].memory_stats()["bytes_in_use"]
        + torch.cuda.memory_stats()["active_bytes.all.current"]
    )


def gpu_activity(run: Callable[[], Any]) -> list[str]:
    """The kernels and copies of either framework that the profiler sees during `run`, once it is warm."""
    run()
    torch.cuda.synchronize()
    with torch.profiler.profile(
        activities=[torch.profiler.ProfilerActivity.CUDA], acc_events=True
    ) as profile:
        run()
        torch.cuda.synchronize()
    return [event.name for event in profile.events() if event.device_type == torch.autograd.DeviceType.CUDA]


def microseconds(argument: Any, *calls: Callable[[Any], Any]) -> list[float]:
    """Each call's host time, with dropping its result: the median of 15 runs of 100, taken in turns."""

    def run(call: Callable[[Any], Any], count: int) -> float:
        torch.cuda.synchronize()
        start = time.perf_counter()
        for _ in range(count):
            call(argument)
        return (time.perf_counter() - start) / count * 1e6

    _, *runs = ([run(call, count) for call in calls] for count in (2, *[100] * 15))
    return [statistics.median(times) for times in zip(*runs, strict=True)]


def _report_times() -> None:
    print(f"\n{'hand-over and release':<24}{'bridge µs':>10}{'DLPack µs':>11}{'ratio':>7}")
    for label, size in (("1 KB", 2**10), ("1 GB", 2**30)):
        array, tensor = jnp.ones(size, jnp.uint8), torch.ones(size, dtype=torch.uint8, device="cuda")
        for bridge, bare, source in (
            (from_jax, torch.from_dlpack, array),
            (from_torch, jax.dlpack.from_dlpack, tensor),
        ):
            ours, theirs = microseconds(source, bridge, bare)
            print(f"{f'{bridge.__name__}, {label}':<24}{ours:>10.1f}{theirs:>11.1f}{ours / theirs:>7.2f}")

    in_torch, in_jax = wrap_jax(jnp.sin), jax.jit(wrap_torch(torch.sin))
    x = torch.ones(256, device="cuda", requires_grad=True)
    forward, both = microseconds(x, in_torch, lambda x: torch.autograd.grad(in_torch(x), x, x))
    print("\none call of a wrapped sin, 1 KB, µs")
    print(f"wrap_jax forward        {forward:>10.1f}")
    print(f"wrap_jax and backward   {both:>10.1f}")
    print(f"wrap_torch forward      {microseconds(jnp.ones(256), in_jax)[0]:>10.1f}")


def _report_copies() -> None:
    array = jnp.ones((1024, 1024))
    x, w, dy = (torch.ones(1024, 1024, device="cuda", requires_grad=True) for _ in range(3))
    wrapped = wrap_jax(lambda x, w: jnp.exp(x * w))
    print("\nwhat the profiler sees on the GPU")
    for label, run in {
        "from_jax": lambda: from_jax(array),
        "from_torch": lambda: from_torch(x),
        "wrap_jax and backward": lambda: torch.autograd.grad(wrapped(x, w), (x, w), dy),
        "control: copy=True": lambda: from_jax(array, copy=True),
    }.items():
        print(f"{label:<24}{', '.join(gpu_activity(run)) or 'nothing'}")


def _report_stress() -> None:
    print(f"\n{f'wrong of {ROUNDS}':<24}{'bridge':>10}{'DLPack':>11}{'growth, bytes':>16}")
    for stress, bridge, bare in (
        (stress_from_jax, from_jax, torch.from_dlpack),
        (stress_from_torch, from_torch, jax.dlpack.from_dlpack),
    ):
        for mode in STREAMS:
            theirs = stress(bare, mode)
            before = bytes_in_use()
            ours = stress(bridge, mode)
            print(f"{f'{bridge.__name__}, {mode}':<24}{ours:>10}{theirs:>11}{bytes_in_use() - before:>16}")


def main() -> None:
    os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")
    if not torch.cuda.is_available() or jax.default_backend() != "gpu":
        raise SystemExit("This benchmark needs a GPU that both PyTorch and JAX can use.")
    print(f"{torch.cuda.get_device_name()}, torch {torch.__version__}, jax {jax.__version__}")
    _report_times()
    _report_stress()
    _report_copies()  # last: the profiler slows every later launch


if __name__ == "__main__":
    main()
