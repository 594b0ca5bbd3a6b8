"""The ops that work across rows, and the block formats: `python -m bench.across_rows`.

Their results do not line up with their inputs row by row, so they have their own list, and their own check:
each contender's results are compared with those of xnorm's formula. Figures are shares of copy speed.
"""

from __future__ import annotations

import argparse
import fnmatch
import multiprocessing
import os
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from typing import Any, NamedTuple

import jax
import torch

import xnorm_jax
import xnorm_torch
from bench import probes, timer
from bench.pool import WORKER_ENVIRONMENT
from xnorm import Quant

CONTENDERS = ("xnorm-torch", "xnorm-jax", "compile", "xla")
EXPERTS = 128
DEVICE = "cuda" if torch.cuda.is_available() else "cpu"


class Case(NamedTuple):
    """`call` takes a frontend, a backend and the inputs. The peers run `plain`, or else the formula."""

    make: Callable[[], list[Any]]
    call: Callable[..., Any]
    least_bytes: tuple[float, ...]  # forward, and with the backward pass if it has one
    plain: Callable[..., Any] | None = None


def normal(*shape: int) -> torch.Tensor:
    return torch.randn(shape, dtype=torch.bfloat16, device=DEVICE)


def expert_cases(tokens: int, width: int, slots: int) -> dict[str, Case]:
    def routing() -> list[Any]:
        """Also the same for plain indexing: the token of each row, and the rows of each token."""
        ids = torch.rand(tokens, EXPERTS, device=DEVICE).topk(slots).indices
        order = ids.flatten().argsort(stable=True)
        return [xnorm_torch.route(ids, EXPERTS), (order // slots).int(), order.argsort().view_as(ids).int()]

    size, one = f"{tokens}x{width}-k{slots}", 2 * tokens * width
    return {
        f"dispatch-{size}": Case(
            lambda: [normal(tokens, width), *routing()],
            lambda f, backend, x, routing, *_: f.dispatch(x, routing, backend=backend),
            (one * (1 + slots), one * 2 * (1 + slots)),
            lambda x, routing, sources, places: x[sources],
        ),
        f"combine-{size}": Case(
            lambda: [normal(tokens * slots, width), normal(tokens, slots), *routing()],
            lambda f, backend, y, weights, routing, *_: f.combine(y, routing, weights, backend=backend),
            (one * (1 + slots), one * (2 + 3 * slots)),
            lambda y, weights, routing, sources, places: (y[places] * weights[..., None]).sum(1),
        ),
    }


def cast_cases(rows: int, width: int) -> dict[str, Case]:
    fp8 = "float8_e4m3fn"
    quants = {  # each with the bytes that it writes for an element
        "fp8-q128-both": (Quant(fp8, group_size=128, transposed=True), 2),
        "fp8-rows-both": (Quant(fp8, transposed=True), 2),
        "fp8-tiles-both": (Quant(fp8, group_size=(128, 128), transposed=True), 2),
        "mxfp8": (Quant("mxfp8"), 1),
        "nvfp4": (Quant("nvfp4"), 0.5625),
    }
    casts = {
        "quantize": ["fp8-q128-both", "fp8-rows-both", "fp8-tiles-both"],
        "rms_norm": ["fp8-q128-both", "mxfp8", "nvfp4"],
        "swiglu": ["mxfp8", "nvfp4"],
    }
    shapes = {"quantize": [], "rms_norm": [(width,)], "swiglu": [(rows, width)]}

    def case(op: str, name: str) -> Case:
        quant, written = quants[name]
        return Case(
            lambda: [normal(*shape) for shape in [(rows, width), *shapes[op]]],
            lambda f, backend, *inputs: getattr(f, op)(*inputs, quant=quant, backend=backend),
            (rows * width * (2 + 2 * (op == "swiglu") + written),),
        )

    return {f"{op}-{rows}x{width}-{name}": case(op, name) for op in casts for name in casts[op]}


def cases_of(options: argparse.Namespace) -> dict[str, Case]:
    return expert_cases(*options.experts) | cast_cases(*options.casts)


def prepare(case: Case, contender: str, train: bool, backend: str = "auto") -> tuple[Any, Any]:
    """A step, and a function that makes its inputs out of tensors."""
    in_jax = contender in ("xnorm-jax", "xla")
    frontend, ours = xnorm_jax if in_jax else xnorm_torch, contender.startswith("xnorm")

    def forward(*inputs: Any) -> Any:
        if case.plain and not ours:
            return case.plain(*inputs)
        return case.call(frontend, backend if ours else "native", *inputs)

    function = torch.compile(forward, dynamic=False) if contender == "compile" else forward

    def torch_step(gradient: Any, *inputs: Any) -> Any:
        y = function(*inputs)
        return y, torch.autograd.grad(y, inputs[:-3], gradient)

    def jax_step(gradient: Any, *inputs: Any) -> Any:
        y, pull_back = jax.vjp(lambda *trained: forward(*trained, *inputs[-3:]), *inputs[:-3])
        y, gradient = jax.lax.optimization_barrier((y, gradient))
        return y, pull_back(gradient)

    def put(tensors: list[Any]) -> Any:
        if in_jax:
            return xnorm_jax.from_torch(tensors)
        return [
            a.detach().requires_grad_() if train and n < len(tensors) - 3 else a
            for n, a in enumerate(tensors)
        ]

    if in_jax:
        return jax.jit(jax_step if train else forward), put
    return torch_step if train else function, put


def inputs_of(case: Case, train: bool) -> list[Any]:
    inputs = case.make()
    return [torch.randn_like(case.call(xnorm_torch, "auto", *inputs)), *inputs] if train else inputs


def agrees(got: Any, wanted: Any) -> bool:
    """A peer's sums may round between steps, and some quantised values fall on the other side of a tie."""
    for a, b in zip(jax.tree.leaves(got), jax.tree.leaves(wanted), strict=True):
        if b.itemsize == 1:
            a = a.view(torch.uint8) if isinstance(a, torch.Tensor) else xnorm_torch.from_jax(a.view("uint8"))
            wrong = (a != b.view(torch.uint8)).sum() > b.numel() / 20
        else:
            a = a if isinstance(a, torch.Tensor) else xnorm_torch.from_jax(a)
            wrong = ~((a - b).abs().max() <= 2**-6 * b.abs().max())
        if wrong:
            return False
    return True


def checked(case: Case, contender: str, train: bool) -> tuple[Any, Any]:
    """What `prepare` gives, once it has been compiled and its results are known to be right."""
    step, put = prepare(case, contender, train)
    formula, put_for_formula = prepare(case, "xnorm-torch", train, "native")
    inputs = inputs_of(case, train)
    if not agrees(step(*put(inputs)), formula(*put_for_formula(inputs))):
        raise ValueError("wrong results")
    return step, put


def measure(
    options: argparse.Namespace, contender: str, names: list[str], ready: Any, turn: Any
) -> dict[tuple[str, str], list[float]]:
    """Processes compile side by side. Once all are `ready`, each takes its `turn` on an idle GPU."""
    cases, steps, shares = cases_of(options), {}, {}
    for name in names:
        for train in (False, True)[: len(cases[name].least_bytes)]:
            try:
                steps[name, train] = checked(cases[name], contender, train)
            except Exception as error:
                print(f"{name}, {contender}: {type(error).__name__}: {error}"[:400])
            torch.cuda.empty_cache()
    ready.wait()
    time = timer.time_jax if contender in ("xnorm-jax", "xla") else timer.time_torch
    with turn:
        for (name, train), (step, put) in steps.items():
            seconds = time(step, [put(inputs_of(cases[name], train)) for _ in range(2)], 0.01)
            copy = probes.copy_seconds(int(cases[name].least_bytes[train]))
            shares.setdefault((name, contender), []).append(100 * copy / seconds)
    return shares


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("-w", "--workloads", nargs="+", default=["*"], help="patterns of their names")
    parser.add_argument("-c", "--contenders", nargs="+", default=CONTENDERS, choices=CONTENDERS)
    parser.add_argument(
        "--experts", nargs=3, type=int, default=(8192, 2048, 8), metavar=("TOKENS", "WIDTH", "K")
    )
    parser.add_argument("--casts", nargs=2, type=int, default=(16384, 4096), metavar=("ROWS", "WIDTH"))
    parser.add_argument("-j", "--jobs", type=int, default=3, help="processes for each contender")
    options = parser.parse_args()
    if DEVICE == "cpu":
        parser.error("this needs a GPU")
    names = [name for name in cases_of(options) if any(fnmatch.fnmatch(name, w) for w in options.workloads)]
    work = [(one, names[n :: options.jobs]) for one in options.contenders for n in range(options.jobs)]

    os.environ.update(WORKER_ENVIRONMENT)
    spawn, shares = multiprocessing.get_context("spawn"), {}
    with spawn.Manager() as manager, ProcessPoolExecutor(len(work), spawn) as pool:
        ready, turn = manager.Barrier(len(work)), manager.Lock()
        for done in [pool.submit(measure, options, *part, ready, turn) for part in work]:
            shares |= done.result()

    print(f"{torch.cuda.get_device_name()}, % of copy speed: forward / train\n")
    print("| workload |", " | ".join(options.contenders), "|")
    print("|---" * (len(options.contenders) + 1) + "|")
    for name in names:
        columns = [shares.get((name, one), []) for one in options.contenders]
        print(f"| `{name}` |", " | ".join(" / ".join(f"{n:.0f}" for n in c) for c in columns), "|")


if __name__ == "__main__":
    main()
