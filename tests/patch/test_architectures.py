"""Tiny models of many architectures, patched, against their own code."""

import copy
import sys

import pytest
import torch
from torch.utils._pytree import tree_leaves

from xnorm_torch import patch
from xnorm_torch._patch.fused import Fused

ARCHITECTURES = pytest.importorskip("tests.compiler.architectures").ARCHITECTURES

# Modules that can apply a rope, but are given no tables or are never called.
IDLE = {
    "diffusers/LTXVideoTransformer3DModel": 2,
    "timm/eva02_tiny_patch14_224": 1,
    "timm/vit_small_patch16_dinov3": 1,
}

pytestmark = pytest.mark.sweep


def step(model, arguments):
    torch.manual_seed(0)
    outputs = [y for y in tree_leaves(model(**arguments)) if torch.is_tensor(y) and y.requires_grad]
    loss = sum((y * torch.randn(y.shape)).sum() for y in outputs)
    gradients = torch.autograd.grad(
        loss, [p for p in model.parameters() if p.requires_grad], allow_unused=True
    )
    return outputs, gradients


@pytest.mark.parametrize("name", ARCHITECTURES)
def test_results_are_the_same_and_every_rope_runs(name, monkeypatch):
    monkeypatch.setitem(sys.modules, "fla", None)
    stock, arguments = ARCHITECTURES[name]()
    ours = copy.deepcopy(stock)
    report, ropes, run = patch(ours), [], Fused.run

    def spy(self, arrays, dtype, backend):
        ropes.extend(step for step in self.program.steps if step.pairs and backend == "auto")
        return run(self, arrays, dtype, backend)

    monkeypatch.setattr(Fused, "run", spy)
    for mine, theirs in zip(step(ours, arguments), step(stock, arguments), strict=True):
        assert [a is None for a in mine] == [b is None for b in theirs]
        mine, theirs = (
            torch.cat([a.flatten() for a in arrays if a is not None]) for arrays in (mine, theirs)
        )
        torch.testing.assert_close(mine, theirs, rtol=0, atol=1e-4 * theirs.abs().max().item())
    swapped = sum(text.startswith("rope") for text in report.swapped.values())
    assert len(ropes) >= 2 * (swapped - IDLE.get(name, 0))  # for the queries and for the keys
