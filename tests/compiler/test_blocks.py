"""Whole blocks with the real Inductor: on a GPU, and for the sweep also on the CPU."""

import pytest
import torch

from .common import INTERPRET, arrays, assert_same, jobs, rms, steps_of, wide
from .models import DIT_STEPS, LLAMA_STEPS, dit, dit_arrays, llama, llama_arrays

BLOCKS = pytest.mark.parametrize(
    ("block", "arrays", "steps"),
    [(llama, llama_arrays, LLAMA_STEPS), (dit, dit_arrays, DIT_STEPS)],
    ids=["llama", "dit"],
)
DEVICES = pytest.mark.parametrize(
    "device", [pytest.param("cuda", marks=pytest.mark.gpu), pytest.param("cpu", marks=pytest.mark.sweep)]
)


def compile_for(device, block, **settings):
    return torch.compile(
        block, fullgraph=True, **settings, **(INTERPRET if device == "cpu" else {"backend": "xnorm"})
    )


@BLOCKS
@DEVICES
@pytest.mark.parametrize("dynamic", [False, True])
def test_a_block_in_bf16(inductor, block, arrays, steps, device, dynamic):
    compiled = compile_for(device, block, dynamic=dynamic)
    lengths = (24, 40) if dynamic else (24,)
    with torch._dynamo.config.patch(error_on_recompile=True), jobs() as seen:
        for length in lengths:
            assert_same(compiled, block, *arrays(length, 128, batch=3, dtype=torch.bfloat16, device=device))
    assert sorted(steps_of(seen)) == sorted(steps * len(lengths))  # Inductor may reorder them


@DEVICES
@pytest.mark.parametrize("dynamic", [False, True])
def test_an_op_with_two_norms_does_not_keep_its_result(inductor, device, dynamic):
    def block(branch, x, first, second, q, k):
        x = x + (rms(wide(branch)) * first).to(x.dtype)
        h = (rms(wide(x)) * second).to(x.dtype)
        return x, h @ q, h @ k

    shapes = (3, 8, 64), (3, 8, 64), (64,), (64,), (64, 32), (64, 16)
    given, kept = arrays(*shapes, dtype=torch.bfloat16, device=device), []
    compiled = compile_for(device, block, dynamic=dynamic)
    with jobs() as seen:
        assert_same(compiled, block, *given)
    assert steps_of(seen) == ["rms_norm add rms_norm", "rms_norm"]
    with torch.autograd.graph.saved_tensors_hooks(lambda a: kept.append(a) or a, lambda a: a):
        compiled(*given)
    assert sum(a.numel() == given[0].numel() for a in kept) == 2


@BLOCKS
@pytest.mark.gpu
def test_cuda_graphs(inductor, block, arrays, steps):
    compiled = compile_for("cuda", block, mode="reduce-overhead")
    given, launched = arrays(24, 128, batch=3, dtype=torch.bfloat16, device="cuda"), []
    for step in range(4):
        torch.compiler.cudagraph_mark_step_begin()
        with jobs() as seen:
            assert_same(compiled, block, given[0].roll(step, 1), *given[1:])
        launched.append(sorted(steps_of(seen)))
    assert launched[0] == sorted(steps) and launched[-1] == []  # a replay calls no Python
