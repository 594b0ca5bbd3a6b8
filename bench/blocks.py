"""Two blocks of a model at its real size, forward and backward: how long the glue between the matmuls takes.

    python -m bench.blocks                                # on a GPU
    python -m bench.blocks -b llama -c xnorm --kernels    # one cell, kernel by kernel
    python -m bench.blocks --fp8                          # the dense decoders in fp8
    python -m bench.blocks --tiny                         # toy sizes, to try the script on a CPU

Glue is the device time of every kernel that is neither a matmul nor attention. Its floor is a copy of the
least bytes. Each cell has a process of its own, with empty caches. They compile together, and are timed one
by one.

In fp8, "torchao" is its rowwise recipe under `torch.compile`. "rowwise" and "blockwise" are `fp8.convert`
with `backend="xnorm"`, and "fuse-fp8" is JAX's. A step is the device time of all its kernels.
"""

from __future__ import annotations

import argparse
import importlib
import json
import multiprocessing
import os
import re
import sys
import tempfile
import time
from collections import Counter
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from typing import Any

from bench.block_sizes import BLOCKS, Block
from bench.pool import WORKER_ENVIRONMENT

CONTENDERS = ("eager", "patch", "liger", "compile", "xnorm", "xla", "fuse")
IN_FP8 = ("torchao", "rowwise", "blockwise", "fuse-fp8")
IN_JAX = ("xla", "fuse", "fuse-fp8")

# The first that matches a kernel's name. Inductor names its own kernels after the ops around them, and the
# names of attention's kernels have CUTLASS's types in them.
KINDS = (
    ("glue", "^triton_(poi|per|red)|^xnorm_"),
    ("attention", "flash|fmha|cudnn"),
    ("matmul", "gemm|nvjet|cutlass|cublas|xmma|splitk|triton_tem_"),
)
STEPS = 3

Record = dict[str, Any]

_prepared: list[Any] = []  # in a worker: its step


def _prepare(block: Block, contender: str, folder: str) -> float:
    """Returns the seconds that the first step took."""
    os.environ.update(WORKER_ENVIRONMENT, TORCHINDUCTOR_CACHE_DIR=folder, TRITON_CACHE_DIR=folder)
    module = importlib.import_module("bench.jax_blocks" if contender in IN_JAX else "bench.torch_blocks")
    _prepared.append(module.Step(block, contender))
    start = time.perf_counter()
    _prepared[0].run()
    return time.perf_counter() - start


def _measure() -> Record:
    step, times = _prepared[0], Counter[str]()
    step.run()
    for name, milliseconds in step.kernels(STEPS):
        times[name] += milliseconds / STEPS  # type: ignore[assignment]
    return {**figures_of(dict(times.most_common())), "peak": step.peak_bytes()}


def kind_of(kernel: str) -> str:
    return next((kind for kind, names in KINDS if re.search(names, kernel, re.IGNORECASE)), "glue")


def figures_of(times: dict[str, float]) -> Record:
    """From each kernel's time. "matmuls" includes "attention"."""
    glue = {name: time for name, time in times.items() if kind_of(name) == "glue"}
    others = {name: time for name, time in times.items() if name not in glue}
    attention = sum(time for name, time in others.items() if kind_of(name) == "attention")
    sums = {"glue": sum(glue.values()), "matmuls": sum(others.values()), "attention": attention}
    return {**sums, "kernels": glue, "other kernels": others}


def _runs(block: Block, contender: str, gpu: bool) -> bool:
    if contender == "liger":
        return gpu and block.in_transformers and not block.experts[0]
    if contender == "torchao":
        return gpu
    return block.in_jax or contender not in IN_JAX


def _run_together(cells: list[tuple[str, Block, str]], timed: bool) -> list[Record]:
    spawn, records = multiprocessing.get_context("spawn"), []
    with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as folder:
        workers = [ProcessPoolExecutor(1, spawn) for _ in cells]
        firsts = [
            w.submit(_prepare, *cell[1:], f"{folder}/{n}")
            for n, (w, cell) in enumerate(zip(workers, cells, strict=True))
        ]
        errors = [first.exception() for first in firsts]
        for (name, _, contender), worker, first, error in zip(cells, workers, firsts, errors, strict=True):
            record: Record = {"block": name, "contender": contender}
            measured = worker.submit(_measure) if timed and not error else None
            if error := error or (measured and measured.exception()):
                print(f"{name}, {contender}: {error.__cause__ or error}"[-2000:], file=sys.stderr)
                record["error"] = repr(error)
            else:
                record |= {"first": first.result(), **(measured.result() if measured else {})}
            records.append(record)
        for worker in workers:
            worker.shutdown(wait=False)
    return records


def render(records: list[Record], kernels: bool = False) -> str:
    fp8 = any(r["contender"] in IN_FP8 for r in records)
    lines = _fp8_table(records) if fp8 else _table(records)
    for r in records if kernels else ():
        lines += ["", f"{r['block']}, {r['contender']}, in µs:"]
        for name, taken in (r.get("kernels", {}) | r.get("other kernels", {})).items():
            lines.append(f"{1e3 * taken:8.1f}  {kind_of(name):9}  {name[:100]}")
    return "\n".join(lines)


def _table(records: list[Record]) -> list[str]:
    lines = ["| block | contender | glue, ms | over floor | matmuls, attention | peak, MB | first step, s |"]
    lines.append("|---" * 7 + "|")
    for r in records:
        figures = ["failed"] if "error" in r else ["", "", "", "", f"{r['first']:.1f}"]
        if "glue" in r:
            figures[:4] = (
                f"{r['glue']:.2f}",
                f"{r['glue'] / r['floor']:.2f}",
                f"{r['matmuls']:.1f}",
                f"{r['peak'] / 1e6:.0f}",
            )
        lines.append(f"| {' | '.join([r['block'], r['contender'], *figures])} |")
    return lines


def _fp8_table(records: list[Record]) -> list[str]:
    titles = [
        "step, ms",
        "matmuls",
        "attention",
        "glue",
        "over torchao's",
        "speed over compiled bf16",
        "peak, MB",
    ]
    lines = [f"| block | contender | {' | '.join(titles)} |", "|---" * 9 + "|"]
    timed = {(r["block"], r["contender"]): r for r in records if "glue" in r}
    for r in records:
        figures = ["failed"] if "error" in r else [""] * len(titles)
        if "glue" in r:
            torchao, bf16 = timed.get((r["block"], "torchao")), timed.get((r["block"], "compile"))
            step = r["glue"] + r["matmuls"]
            figures = [
                *(f"{time:.2f}" for time in (step, r["matmuls"] - r["attention"], r["attention"], r["glue"])),
                f"{r['glue'] / torchao['glue']:.2f}" if torchao else "",
                f"{(bf16['glue'] + bf16['matmuls']) / step:.2f}" if bf16 else "",
                f"{r['peak'] / 1e6:.0f}",
            ]
        lines.append(f"| {' | '.join([r['block'], r['contender'], *figures])} |")
    return lines


def main(argv: list[str]) -> int:
    parser = argparse.ArgumentParser("python -m bench.blocks", description=__doc__.splitlines()[0])
    families = [block.family for block in BLOCKS.values()]
    parser.add_argument("-b", "--blocks", nargs="+", choices=families)
    parser.add_argument("-c", "--contenders", nargs="+", choices=(*CONTENDERS, *IN_FP8))
    parser.add_argument("--fp8", action="store_true", help="by default, run the fp8 contenders and `compile`")
    parser.add_argument(
        "-j", "--workers", type=int, default=8, help="each needs up to 10 GB of device memory"
    )
    parser.add_argument("-o", "--output", type=Path, default=Path("bench-blocks.json"))
    parser.add_argument("--kernels", action="store_true", help="list each cell's kernels")
    parser.add_argument("--tiny", action="store_true", help="toy sizes; needs no GPU")
    parser.add_argument(
        "--plot", type=Path, metavar="JSON", help="only draw this saved run, as a PNG beside it"
    )
    args = parser.parse_args(argv)
    if args.plot:
        from bench import plot

        plot.draw_blocks(json.loads(args.plot.read_text())).savefig(args.plot.with_suffix(".png"), dpi=120)
        return 0
    import torch

    from bench import timer

    gpu = torch.cuda.is_available()
    if not gpu and not args.tiny:
        parser.error("there is no GPU to time on; --tiny tries the script without one")
    contenders = args.contenders or (("compile", *IN_FP8) if args.fp8 else CONTENDERS)
    fp8 = any(contender in IN_FP8 for contender in contenders)
    chosen = args.blocks or [block.family for block in BLOCKS.values() if block.in_jax or not fp8]
    blocks = {name: b.tiny(fp8) if args.tiny else b for name, b in BLOCKS.items() if b.family in chosen}
    cells = [(name, b, c) for name, b in blocks.items() for c in contenders if _runs(b, c, gpu)]
    seconds_per_byte = timer.copy_time(2**30) / 2**30 if gpu else 0.0
    records: list[Record] = []
    for first in range(0, len(cells), max(args.workers, 1)):
        records += _run_together(cells[first : first + max(args.workers, 1)], gpu)
        for record in records:
            record["floor"] = blocks[record["block"]].least_bytes * seconds_per_byte * 1e3
        device = torch.cuda.get_device_name() if gpu else "cpu"
        args.output.write_text(json.dumps({"device": device, "records": records}) + "\n")
    print(render(records, args.kernels))
    return int(any("error" in record for record in records))


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))
