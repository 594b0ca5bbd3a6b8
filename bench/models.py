"""Whole models from `transformers`: stock, with Liger, and with `xnorm_torch.patch`.

    python -m bench.models                       # on a GPU
    python -m bench.models --models llama gpt2   # only these
    python -m bench.models --small-calls         # only batch 1, where a patch has least to gain
    python -m bench.models --tiny                # toy sizes, to try the script on a CPU

The variants of a model share one set of random bf16 weights and are timed in turns.

    Liger               its defaults: norms, activations, rotary embedding, and the loss fused with the head
    Liger, stock loss   the same with fused_linear_cross_entropy=False, which shows what that op adds
    patched             norms, activations and the rope
"""

from __future__ import annotations

import argparse
import contextlib
import copy
import gc
import json
import statistics
import sys
import time
import traceback
from collections import deque
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial
from importlib import metadata, util
from pathlib import Path
from typing import Any
from unittest import mock

import torch
import transformers
from torch import Tensor, nn
from torch.profiler import ProfilerActivity, profile

import xnorm_torch

Row = dict[str, Any]
Variants = dict[str, nn.Module]

GPU = torch.cuda.is_available()
DEVICE = "cuda" if GPU else "cpu"
FAILURES: list[str] = []
LIGER_OPTIONS = {"Liger": {}, "Liger, stock loss": {"fused_linear_cross_entropy": False}}


@dataclass(frozen=True)
class Model:
    family: str
    sizes: dict[str, Any]
    batch: tuple[int, int] | None  # of a training step; None to time batch 1 only
    has_liger: bool = False
    generates: bool = True  # or else it is an encoder


def _attention(hidden: int, mlp: int, heads: int, kv_heads: int, head_dim: int, vocab: int) -> dict[str, int]:
    return {
        "hidden_size": hidden,
        "intermediate_size": mlp,
        "num_attention_heads": heads,
        "num_key_value_heads": kv_heads,
        "head_dim": head_dim,
        "vocab_size": vocab,
        "num_hidden_layers": 4,
    }


def _mamba(hidden: int, heads: int, head_dim: int, state: int, vocab: int) -> dict[str, int]:
    sizes = {"hidden_size": hidden, "num_heads": heads, "head_dim": head_dim, "state_size": state}
    # Without mamba_ssm the scan is plain PyTorch, whose temporaries grow with the chunk.
    return sizes | {"vocab_size": vocab, "n_groups": 1, "chunk_size": 64, "num_hidden_layers": 4}


MODELS = {
    "Llama 3 8B": Model("llama", _attention(4096, 14336, 32, 8, 128, 128256), (2, 2048), has_liger=True),
    "Gemma 3 4B": Model("gemma3_text", _attention(2560, 10240, 8, 4, 256, 262208), (2, 2048), has_liger=True),
    "Mamba-2 2.7B": Model("mamba2", _mamba(2560, 80, 64, 128, 50288), (1, 2048)),
    "GPT-2": Model("gpt2", {}, None),
    "BERT": Model("bert", {}, None, generates=False),
}
TINY_MODELS = {
    "Llama": Model("llama", _attention(32, 64, 4, 2, 8, 64), (2, 16), has_liger=True),
    "Gemma 3": Model("gemma3_text", _attention(32, 64, 4, 2, 8, 64), (2, 16), has_liger=True),
    "Mamba-2": Model("mamba2", _mamba(32, 8, 8, 8, 64), (1, 16)),
    "GPT-2": Model("gpt2", {"n_embd": 32, "n_head": 4, "n_layer": 2}, None),
    "BERT": Model("bert", _attention(32, 64, 4, 4, 8, 64), None, generates=False),
}


def build(model: Model) -> Variants:
    torch.manual_seed(0)
    config = transformers.AutoConfig.for_model(model.family, **model.sizes)
    auto = transformers.AutoModelForCausalLM if model.generates else transformers.AutoModel
    with torch.device(DEVICE):
        stock = auto.from_config(config, dtype=torch.bfloat16)

    def twin() -> nn.Module:
        return copy.deepcopy(stock, {id(p): p for p in stock.parameters()})

    variants = {"stock": stock}
    if model.has_liger and GPU and util.find_spec("liger_kernel"):
        for name, options in LIGER_OPTIONS.items():
            with survive(name):
                variants[name] = with_liger(twin(), model.family, **options)
    variants["patched"] = twin()
    xnorm_torch.patch(variants["patched"])
    return variants


def with_liger(model: nn.Module, family: str, **options: bool) -> nn.Module:
    """Liger also replaces names in the model's module, such as the rotary embedding.

    The other variants share that module, so here Liger's names hold only while this model runs.
    """
    from liger_kernel import transformers as liger

    apply = getattr(liger, f"apply_liger_kernel_to_{family}")
    names = vars(sys.modules[type(model).__module__])
    before = dict(names)
    try:
        apply(model=model, **options)
    finally:
        replaced = {name: names[name] for name in before if names[name] is not before[name]}
        stock = {name: before[name] for name in replaced}
        names.update(stock)
    model.register_forward_pre_hook(lambda *_: names.update(replaced))
    model.register_forward_hook(lambda *_: names.update(stock), always_call=True)
    return model


def time_in_turns(calls: dict[str, Callable[[], Any]], seconds: float) -> dict[str, float]:
    """Median wall-clock milliseconds, after a round of warm-up. The order rotates, to share out any drift."""
    for call in calls.values():
        call()
    times: dict[str, list[float]] = {name: [] for name in calls}
    order, deadline = deque(calls), synchronised_clock() + seconds
    while len(times[order[0]]) < 3 or synchronised_clock() < deadline:
        for name in order:
            start = synchronised_clock()
            calls[name]()
            times[name].append(synchronised_clock() - start)
        order.rotate()
    return {name: statistics.median(values) * 1e3 for name, values in times.items()}


def synchronised_clock() -> float:
    if GPU:
        torch.cuda.synchronize()
    return time.perf_counter()


def training(variants: Variants, batch: tuple[int, int], seconds: float) -> dict[str, Row]:
    """Forward, loss, backward and a fused AdamW update."""
    stock = variants["stock"]
    tokens = torch.randint(stock.config.vocab_size, batch, device=DEVICE)
    optimizer = torch.optim.AdamW(stock.parameters(), lr=1e-6, fused=True)

    def loss(model: nn.Module) -> Tensor:
        return model.train()(tokens, labels=tokens, use_cache=False).loss

    def step(model: nn.Module) -> None:
        loss(model).backward()
        optimizer.step()
        optimizer.zero_grad()

    steps = time_in_turns({name: partial(step, model) for name, model in variants.items()}, seconds)
    rows: dict[str, Row] = {name: {"step ms": ms} for name, ms in steps.items()}
    for name, model in variants.items():
        with survive(f"norms and activations of {name}"):
            rows[name]["norms+acts ms"] = norms_and_activations_ms(model, partial(loss, model))
        if GPU:
            gc.collect()
            torch.cuda.reset_peak_memory_stats()
            step(model)
            rows[name]["peak MiB"] = torch.cuda.max_memory_allocated() / 2**20
            idle = torch.cuda.memory_allocated()
            graph = loss(model)
            rows[name]["saved MiB"] = (torch.cuda.memory_allocated() - idle) / 2**20
            del graph
    with torch.no_grad():  # on the same weights, as a check that the variants compute the same
        for name, model in variants.items():
            rows[name]["loss"] = loss(model).item()
    return rows


def norms_and_activations_ms(model: nn.Module, forward: Callable[[], Any]) -> float:
    """The kernel time of each norm and gated activation of a step, forward and backward, replayed alone."""
    replays: list[Callable[[], Any]] = []

    def record(module: nn.Module, inputs: tuple[Tensor, ...], output: Tensor) -> None:
        if hasattr(module, "gate_proj"):
            replays.append(activation_replay(module, *inputs))
        else:
            leaves = [x.detach().requires_grad_() for x in inputs]
            dy = torch.randn_like(output)
            replays.append(lambda: torch.autograd.grad(module(*leaves), [*leaves, module.weight], dy))

    with contextlib.ExitStack() as hooks, torch.no_grad():
        for module in model.modules():
            if "Norm" in type(module).__name__ or hasattr(module, "gate_proj"):
                hooks.enter_context(module.register_forward_hook(record))
        forward()
    synchronised_clock()
    with profile(activities=[ProfilerActivity.CUDA if GPU else ProfilerActivity.CPU]) as profiler:
        for replay in replays:
            replay()
        synchronised_clock()
    events = profiler.key_averages()
    return sum(e.self_device_time_total if GPU else e.self_cpu_time_total for e in events) / 1e3


def activation_replay(mlp: nn.Module, x: Tensor) -> Callable[[], Any]:
    """Runs an MLP with its projections cut out."""
    gate, up = mlp.gate_proj(x).requires_grad_(), mlp.up_proj(x).requires_grad_()
    dy = torch.randn_like(gate)

    def replay() -> None:
        with (
            mock.patch.object(mlp.gate_proj, "forward", lambda _: gate),
            mock.patch.object(mlp.up_proj, "forward", lambda _: up),
            mock.patch.object(mlp.down_proj, "forward", lambda hidden: hidden),
        ):
            torch.autograd.grad(mlp(x), [gate, up], dy)

    return replay


def generation(variants: Variants, seconds: float, new_tokens: int = 16) -> dict[str, Row]:
    """Greedy `generate` at batch 1, which the host's speed bounds."""
    prompt = torch.randint(3, 64, (1, 8), device=DEVICE)
    options = {"min_new_tokens": new_tokens, "max_new_tokens": new_tokens, "do_sample": False}
    calls = {name: partial(model.eval().generate, prompt, **options) for name, model in variants.items()}
    return beside_stock("ms/token", {n: ms / new_tokens for n, ms in time_in_turns(calls, seconds).items()})


@torch.no_grad()
def encoding(variants: Variants, seconds: float) -> dict[str, Row]:
    """One short text. An encoder's norms and GELUs are one kernel each, so every swap gives way."""
    tokens = torch.randint(3, 64, (1, 32), device=DEVICE)
    calls = {name: partial(model.eval(), tokens) for name, model in variants.items()}
    return beside_stock("ms/call", time_in_turns(calls, seconds))


def beside_stock(column: str, times: dict[str, float]) -> dict[str, Row]:
    return {name: {column: ms, "× stock": ms / times["stock"]} for name, ms in times.items()}


@contextlib.contextmanager
def survive(what: str) -> Iterator[None]:
    """One failure costs its own figures only, but shows in the output and in the exit status."""
    try:
        yield
    except Exception:
        FAILURES.append(what)
        print(f"FAILED: {what}\n{traceback.format_exc()}", flush=True)


def measure(title: str, model: Model, seconds: float, trains: bool) -> dict[str, Row]:
    variants = build(model)
    rows: dict[str, Row] = {name: {} for name in variants}
    parts = {"batch 1": partial(generation if model.generates else encoding, variants, seconds)}
    if model.batch and trains:
        parts["training"] = partial(training, variants, model.batch, seconds)
    for part, run in parts.items():
        with survive(f"{part} of {title}"):
            for name, figures in run().items():
                rows[name] |= figures
    return rows


def show(title: str, rows: dict[str, Row]) -> None:
    columns = list(dict.fromkeys(column for row in rows.values() for column in row))
    print(f"\n{title:20}" + "".join(f"{column:>15}" for column in columns))
    for name, row in rows.items():
        cells = (f"{row[column]:15.3f}" if column in row else f"{'–':>15}" for column in columns)
        print(f"  {name:18}" + "".join(cells), flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--tiny", action="store_true", help="toy sizes; needs no GPU")
    parser.add_argument("--small-calls", action="store_true", help="time no training step")
    families = [model.family for model in MODELS.values()]
    parser.add_argument("--models", nargs="+", choices=families, default=families, help="default: all")
    parser.add_argument("--seconds", type=float, default=3, help="to spend on each comparison (default: 3)")
    parser.add_argument("--out", type=Path, default=Path("bench-models.json"), help="the JSON file to write")
    args = parser.parse_args()
    if not (GPU or args.tiny):
        parser.error("the real sizes need a GPU; pass --tiny to try the script without one")
    transformers.logging.set_verbosity_error()

    versions = {"torch": torch.__version__, "transformers": transformers.__version__}
    if util.find_spec("liger_kernel"):
        versions["liger-kernel"] = metadata.version("liger-kernel")
    device = torch.cuda.get_device_name() if GPU else "CPU"
    print(device, *(f"{name} {version}" for name, version in versions.items()), sep=", ")
    results: dict[str, Any] = {"device": device, "versions": versions, "models": {}, "failures": FAILURES}
    for title, model in (TINY_MODELS if args.tiny else MODELS).items():
        if model.family not in args.models:
            continue
        with survive(title):
            rows = measure(title, model, args.seconds, trains=not args.small_calls)
            results["models"][title] = {"sizes": model.sizes, "batch": model.batch, "variants": rows}
            show(title, rows)
        args.out.write_text(json.dumps(results, indent=2))
        gc.collect()
        torch.cuda.empty_cache()
    sys.exit(1 if FAILURES else 0)


if __name__ == "__main__":
    main()
