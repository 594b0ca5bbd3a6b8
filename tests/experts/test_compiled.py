"""The experts of transformers under `torch.compile(backend="xnorm")`, unpatched and patched."""

import contextlib
import functools
from types import SimpleNamespace

import pytest
import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

pytest.importorskip("transformers")

import xnorm_torch
from tests.compiler.common import INTERPRET, jobs, without_inductor

from .common import ROUTING, assert_close, assert_same_bits, backend_for, forward_steps, poisoning_compiler
from .models import FAMILIES, WIDTH, experts, experts_step, one_by_one, tiny

pytestmark = pytest.mark.filterwarnings("ignore:Dynamo detected a call to a `functools.lru_cache`")
SWEEP, GPU = pytest.mark.sweep, pytest.mark.gpu


@pytest.fixture(autouse=True)
def _fresh_compiler():
    torch.compiler.reset()
    yield
    torch.compiler.reset()


def compiled(model, device="cpu", **settings):
    return torch.compile(
        model, fullgraph=True, **settings, **(INTERPRET if device == "cpu" else {"backend": "xnorm"})
    )


def routing_steps(seen):
    return [steps for steps in forward_steps(seen) if steps in ROUTING]


def block_step(block, call=None, length=6):
    """A router and its experts. Only in bf16 does transformers give the compiler `grouped_mm` itself."""
    x = torch.randn(2, length, WIDTH, generator=torch.Generator().manual_seed(2)).to(block.experts.down_proj)
    y = (block if call is None else call)(x.requires_grad_())
    y = y[0] if isinstance(y, tuple) else y
    names, inputs = zip(("x", x), *block.named_parameters(), strict=True)
    return {"y": y, **dict(zip(names, torch.autograd.grad(y, inputs, x.detach().flip(1)), strict=True))}


def block_of(family, device="cpu"):
    return tiny(family, torch.bfloat16, device).model.layers[0].mlp


@pytest.mark.parametrize("patched", [False, True], ids=["unpatched", "patched"])
@pytest.mark.parametrize(
    ("family", "device", "inductor"),
    [
        *[pytest.param(name, "cpu", False, marks=[] if name == "qwen3_moe" else SWEEP) for name in FAMILIES],
        pytest.param("qwen3_moe", "cpu", True, marks=SWEEP),
        *[pytest.param(name, "cuda", True, marks=GPU) for name in ("qwen3_moe", "gpt_oss")],
    ],
)
def test_a_block_keeps_its_outputs_and_gradients(family, device, inductor, patched):
    block = block_of(family, device)
    plain = block_step(block)
    if patched:
        assert "experts" in xnorm_torch.patch(block, backend=backend_for(device)).swapped
    call = compiled(block, device)
    with jobs() as seen, contextlib.nullcontext() if inductor else without_inductor():
        got = block_step(block, call)
    assert routing_steps(seen) == ROUTING
    assert_close(got, plain)
    if patched or family != "gpt_oss":  # whose own code adds up its biases' gradients atomically
        assert_same_bits(block_step(block, call), got)


@pytest.mark.parametrize(
    "layout",
    [
        {"has_bias": True, "is_transposed": True},
        pytest.param({}, marks=SWEEP),
        pytest.param({"has_gate": False, "activation": nn.GELU()}, marks=SWEEP),
    ],
    ids=["biases", "plain", "no gate"],
)
def test_unused_rows_reach_nothing(layout):
    module = experts(**layout).bfloat16()
    with jobs() as seen, poisoning_compiler():
        got = experts_step(module, compiled(module))
    assert routing_steps(seen) == ROUTING
    assert_close(got, experts_step(module, functools.partial(one_by_one, module)))


@pytest.mark.parametrize("patched", [False, pytest.param(True, marks=SWEEP)], ids=["unpatched", "patched"])
def test_explain_lists_the_ops_in_order(patched):
    block = block_of("qwen3_moe")
    if patched:
        xnorm_torch.patch(block)
    report = xnorm_torch.explain(block, torch.randn(2, 3, WIDTH).bfloat16())
    assert [entry.steps for entry in report.fused] == [("route",), ("dispatch",), ("swiglu",), ("combine",)]
    assert not report.left


@SWEEP
@pytest.mark.parametrize("patched", [False, True], ids=["unpatched", "patched"])
def test_one_graph_serves_any_length(patched):
    block = block_of("qwen3_moe")
    plain = {length: block_step(block, length=length) for length in (5, 9)}
    if patched:
        xnorm_torch.patch(block, backend="interpret")
    call = compiled(block, dynamic=True)
    for length, expected in plain.items():
        with jobs() as seen, without_inductor(), torch._dynamo.config.patch(error_on_recompile=True):
            assert_close(block_step(block, call, length), expected)
        assert routing_steps(seen) == ROUTING


def test_a_question_about_the_gpu_is_no_change_of_mode(monkeypatch):
    """On a GPU, transformers asks this before each grouped matmul, and Dynamo keeps the call in its graph."""

    def can_use_grouped_mm(*_):
        return torch.cuda.get_device_capability(0) >= (8, 0)

    monkeypatch.setattr(torch.cuda, "get_device_properties", lambda _: SimpleNamespace(major=9, minor=0))
    monkeypatch.setattr("transformers.integrations.moe._can_use_grouped_mm", can_use_grouped_mm)
    report = xnorm_torch.explain(block_of("qwen3_moe"), torch.randn(2, 3, WIDTH).bfloat16())
    assert len(report.fused) == 4 and not report.left


@SWEEP
def test_activation_checkpointing():
    block = block_of("mixtral")
    with jobs() as seen, without_inductor():
        got = block_step(block, compiled(lambda x: checkpoint(block, x, use_reentrant=False)))
    assert routing_steps(seen)[:3] == ROUTING
    assert_close(got, block_step(block))


@SWEEP
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
def test_inference(dtype, mode):
    block, x = block_of("deepseek_v3").to(dtype), torch.randn(2, 5, WIDTH, dtype=dtype)
    with mode(), jobs() as seen, without_inductor():
        assert_close({"y": compiled(block)(x)}, {"y": block(x)})
    assert routing_steps(seen) == ROUTING


@GPU
def test_cuda_graphs():
    block = block_of("qwen3_moe", "cuda")
    call, plain = compiled(block, "cuda", mode="reduce-overhead"), block_step(block)
    for _ in range(4):
        torch.compiler.cudagraph_mark_step_begin()
        with jobs() as seen:
            assert_close(block_step(block, call), plain)
    assert not seen  # a replay calls no Python
