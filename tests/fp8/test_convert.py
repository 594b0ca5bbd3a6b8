"""`fp8.convert`, alone and with `patch` and FSDP2."""

import copy
import pickle
import runpy
import sys
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard

import xnorm_torch
from tests.test_imports import ROOT
from xnorm_torch import fp8

from .common import RECIPES, Block, arrays, distance, outcome


def same(first, second):
    return all(a.equal(b) for a, b in zip(first, second, strict=True))


@RECIPES
def test_a_model_keeps_all_but_its_matmuls(recipe):
    model, (x,), called = Block(), arrays((2, 5, 128)), []
    model.mlp.up.weight = model.mlp.gate.weight
    model.mlp.down.register_forward_hook(lambda module, args, y: called.append((*args, y)))
    parameters, state, plain = [*model.parameters()], model.state_dict(), outcome(model, x)

    report = fp8.convert(model, recipe=recipe)
    assert report.swapped == dict.fromkeys(["mlp.gate", "mlp.up", "mlp.down"], f"{recipe} fp8")
    assert not report.skipped and f"recipe={recipe}" in repr(model)
    assert [*map(id, model.parameters())] == [*map(id, parameters)] and [*model.state_dict()] == [*state]
    assert all(0 < distance(a, b) < 0.15 for a, b in zip(outcome(model, x), plain, strict=True))
    hidden, y = called[1]
    assert y.equal(fp8.linear(hidden, model.mlp.down.weight, recipe=recipe))

    report.undo()
    assert type(model.mlp.up) is nn.Linear and same(outcome(model, x), plain)


def test_copies_pickles_and_a_second_conversion():
    model, (x,) = Block(), arrays((5, 128))
    fp8.convert(model, recipe="blockwise")
    results = outcome(model, x)
    assert same(outcome(copy.deepcopy(model), x), results)
    assert same(outcome(pickle.loads(pickle.dumps(model)), x), results)
    second = fp8.convert(model)
    assert "recipe=rowwise" in repr(model)
    second.undo()
    assert same(outcome(model, x), results)


def test_what_is_left_and_why():
    with torch.device("meta"):
        layers = {name: nn.Linear(16, 32) for name in ("plain", "head", "wrapped", "shared")}
        layers |= {"odd": nn.Linear(16, 10), "wide": nn.Linear(16, 16).double(), "again": layers["shared"]}
        model = nn.ModuleDict(layers | {"attention": nn.MultiheadAttention(16, 1), "lazy": nn.LazyLinear(16)})
    model.wrapped.forward = lambda x: x
    report = fp8.convert(model, exclude=["he*", "again"])
    assert [*report.swapped] == ["plain"]
    assert report.skipped == {
        "head": "excluded",
        "wrapped": "its forward was replaced on the instance",
        "shared": "excluded",
        "odd": "its weight is 10 × 16, and the matmul needs multiples of 16",
        "wide": "its weight is torch.float64",
        "attention.out_proj": "is a NonDynamicallyQuantizableLinear, and no plain nn.Linear",
        "lazy": "is a LazyLinear, and no plain nn.Linear",
    }
    assert "multiples of 128" in fp8.convert(model, recipe="blockwise").skipped["plain"]
    assert [*fp8.convert(Block(), include=["mlp.*"], exclude=["*.up"]).swapped] == ["mlp.gate", "mlp.down"]


def test_stacked_experts_are_listed():
    experts, positions = (nn.ParameterDict({"all": torch.ones(count, 16, 16)}) for count in (4, 1))
    others = {"positions": positions, "convolution": nn.Conv1d(16, 16, 3), "lazy": nn.LazyBatchNorm1d()}
    report = fp8.convert(nn.ModuleDict({"experts": experts} | others))
    assert not report.swapped and [*report.skipped] == ["experts"]
    assert "stack of matrices" in report.skipped["experts"]


def test_bad_arguments():
    with pytest.raises(TypeError, match="model must be"):
        fp8.convert(torch.ones(2))
    with pytest.raises(TypeError, match="exclude must be"):
        fp8.convert(Block(), exclude="head")
    with pytest.raises(ValueError, match="recipe must be"):
        fp8.convert(Block(), recipe="mxfp8")


def test_patch_comes_before_or_after():
    first, (x,) = Block(), arrays((5, 128))
    second, unpatched = copy.deepcopy(first), copy.deepcopy(first)
    reports = [fp8.convert(first), xnorm_torch.patch(first), xnorm_torch.patch(second), fp8.convert(second)]
    assert [len(report.swapped) for report in reports] == [3, 2, 2, 3]
    fp8.convert(unpatched)
    assert same(outcome(first, x), outcome(second, x))
    assert all(distance(a, b) < 0.005 for a, b in zip(outcome(first, x), outcome(unpatched, x), strict=True))


def sharded(rank, store, world):
    dist.init_process_group("gloo", init_method=f"file://{store}", rank=rank, world_size=world)
    try:
        torch.manual_seed(0)
        model, mesh = nn.Sequential(Block(32), Block(32)), init_device_mesh("cpu", (world,))
        whole, batches = copy.deepcopy(model), torch.randn(world, 5, 32)
        fp8.convert(whole)
        fp8.convert(model[0])
        for part in (model[0].mlp.down, *model, model):
            fully_shard(part, mesh=mesh)
        assert len(fp8.convert(model[1]).swapped) == 3
        model(batches[rank]).square().sum().backward()
        (sum(whole(batch).square().sum() for batch in batches) / world).backward()
        got = [parameter.grad.full_tensor() for parameter in model.parameters()]
        torch.testing.assert_close(got, [parameter.grad for parameter in whole.parameters()])
    finally:
        dist.destroy_process_group()


@pytest.mark.parametrize("world", [1, pytest.param(2, marks=pytest.mark.sweep)])
def test_fsdp_comes_before_or_after(world, tmp_path, monkeypatch):
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo")
    if world == 1:
        sharded(0, tmp_path / "store", world)
    else:
        monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
        torch.multiprocessing.spawn(sharded, (tmp_path / "store", world), nprocs=world)


def losses_of_the_example(*arguments):
    """The first and the last of each run."""
    with mock.patch.object(sys, "argv", ["fp8_training.py", *arguments]):
        losses = runpy.run_path(str(ROOT / "examples" / "fp8_training.py"))["losses"]
    assert [*losses] == ["bf16", "rowwise", "blockwise"]
    return [run[0] for run in losses.values()], [run[-20:].mean() for run in losses.values()]


@pytest.mark.sweep
def test_the_example_takes_two_steps(tmp_path):
    first, last = losses_of_the_example("--steps", "2", "--batch", "1", "--plot", f"{tmp_path}/losses.png")
    assert max(last) < min(first) and max(last) < 1.02 * min(last)
    assert (tmp_path / "losses.png").read_bytes().startswith(b"\x89PNG")


@pytest.mark.gpu
@pytest.mark.sweep
def test_the_example_ends_within_two_percent():
    first, last = losses_of_the_example()
    assert max(last) < min(first) / 2 and max(last) < 1.02 * min(last)
