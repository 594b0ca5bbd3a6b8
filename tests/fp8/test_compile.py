"""Converted models under `torch.compile`, and the casts that `backend="xnorm"` shares and fuses."""

from unittest import mock

import pytest
import torch
from torch import nn
from torch._inductor.custom_graph_pass import CustomGraphPass
from torch.utils.checkpoint import checkpoint

import xnorm_torch
from tests.compiler.common import INTERPRET, jobs, with_only_our_passes
from xnorm._steps.read import Read
from xnorm._steps.store import Store
from xnorm_torch import fp8
from xnorm_torch._compiler import casts, joint

from .common import RECIPES, Block, arrays, distance, outcome

SWEEP, QUICK = pytest.mark.sweep, with_only_our_passes()
REAL = pytest.mark.parametrize(
    "device", [pytest.param("cuda", marks=pytest.mark.gpu), pytest.param("cpu", marks=SWEEP)]
)


@pytest.fixture(autouse=True)
def _fresh_compiler():
    torch.compiler.reset()
    yield
    torch.compiler.reset()


def converted(model, recipe="rowwise", device="cpu", **options):
    fp8.convert(model, recipe=recipe, backend="interpret" if device == "cpu" else "auto", **options)
    return model.to(device)


def compiled(model, device="cpu", **settings):
    backend = INTERPRET if device == "cpu" else {"backend": "xnorm"}
    return torch.compile(model, fullgraph=True, **backend, **settings)


def summary(seen):
    """The forward jobs that do more than cast, each with whether it casts; and the number that only cast."""
    programs = [job.program.steps for job in seen if not job.backward]
    ops = [steps for steps in programs if steps[0] != Read() or any(step.normalises for step in steps)]
    names = ["norm" if steps[0] == Read() else "glu" for steps in ops]
    fused = [name + "+cast" * (not isinstance(s[-1], Store)) for name, s in zip(names, ops, strict=True)]
    return fused, len(programs) - len(ops)


def check(model, function, x, tolerance=0.005):
    """One last digit before a cast may move a value by a step of fp8, but that is rare in fp32."""
    with jobs() as seen:
        got = outcome(function, x)
    for a, b in zip(got, outcome(model, x), strict=True):
        assert a.dtype == b.dtype and distance(a, b) < tolerance
    return seen


# In a block, each of three weights is cast in both passes, and so is each of three gradients in one.
FUSED = ["norm+cast", "glu+cast"], 9


@QUICK
@pytest.mark.parametrize(("recipe", "width"), [("rowwise", 32), pytest.param("blockwise", 128, marks=SWEEP)])
def test_each_cast_of_an_input_is_a_last_step(recipe, width):
    model, (x,) = converted(Block(width), recipe), arrays((2, 3, width))
    function, kept = compiled(model), []
    seen = check(model, function, x)
    assert summary(seen) == FUSED
    backward = [job for job in seen if job.backward]
    assert len(backward) == 2
    assert sum("y" not in job.names for job in seen if not job.backward) == 3  # the weights' transposes
    with torch.autograd.graph.saved_tensors_hooks(lambda a: kept.append(a) or a, lambda a: a):
        function(x)
    in_fp8 = [tuple(a.shape) for a in kept if a.dtype == torch.float8_e4m3fn]
    assert sorted(in_fp8) == [(width, 6), (2 * width, 6)]


@QUICK
def test_inference_in_a_patched_model():
    model, (x,) = converted(Block(32)), arrays((2, 3, 32))
    xnorm_torch.patch(model, backend="interpret")
    with torch.no_grad():
        with jobs() as seen:
            y = compiled(model)(x)
        assert y.equal(model(x)) and summary(seen) == (FUSED[0], 3)


@QUICK
def test_a_native_cast_stays_out_of_the_kernels():
    """As on a GPU before sm_89, for which a kernel with e4m3 cannot be compiled."""
    model, (x,) = Block(32), arrays((2, 3, 32))
    fp8.convert(model)
    assert summary(check(model, compiled(model), x)) == (["norm", "glu"], 0)


class AlsoPlain(Block):
    def forward(self, x):
        h = self.norm(x)
        return self.mlp(h) * h


class Checkpointed(Block):
    def forward(self, x):
        return checkpoint(super().forward, x, use_reentrant=False)


class Autocast(Block):
    def forward(self, x):
        with torch.autocast(x.device.type, torch.bfloat16):
            return super().forward(x)


@QUICK
@SWEEP
@pytest.mark.parametrize(
    ("kind", "wanted", "tolerance"),
    [
        (AlsoPlain, (["norm", "glu+cast"], 10), 0.005),
        (Checkpointed, (FUSED[0] * 2, 11), 0.005),
        (Autocast, FUSED, 0.05),
    ],
)
def test_other_blocks(kind, wanted, tolerance):
    model, (x,) = converted(kind(32)), arrays((2, 3, 32))
    assert summary(check(model, compiled(model), x, tolerance)) == wanted


@QUICK
@SWEEP
def test_a_frozen_layer_shares_the_cast_of_a_trained_one():
    model, (x,) = converted(Block(32)), arrays((2, 3, 32))
    model.mlp.gate.requires_grad_(False)
    assert summary(check(model, compiled(model), x)) == FUSED


@RECIPES
@REAL
@pytest.mark.parametrize("dynamic", [False, True])
def test_with_inductor(recipe, device, dynamic):
    dtype, tolerance = (torch.bfloat16, 0.05) if device == "cuda" else (torch.float32, 0.005)
    model = converted(Block(), recipe, device).to(dtype)
    function = compiled(model, device, dynamic=dynamic)
    with torch._dynamo.config.patch(error_on_recompile=True):
        for length in (16, 5) if dynamic else (16,):
            (x,) = arrays((3, length, 128), dtype=dtype, device=device)
            assert summary(check(model, function, x, tolerance)) == FUSED


@RECIPES
@REAL
def test_with_inductor_alone(recipe, device):
    model = nn.Linear(128, 256, device=device)
    fp8.convert(model, recipe=recipe)
    function = torch.compile(model, fullgraph=True, dynamic=True)
    with torch._dynamo.config.patch(error_on_recompile=True):
        for length in (65, 128, 200):  # PyTorch would specialise on a single group of tokens
            check(model, function, *arrays((2, length, 128), device=device))


def test_a_users_own_pass_still_runs_and_keys_the_cache():
    class Own(CustomGraphPass):
        __call__ = mock.Mock()

        def uuid(self):
            return "own"

    module = torch.fx.symbolic_trace(lambda x: x + 1)
    assert casts.with_fused_casts(module, {}) == {}
    module = torch.fx.symbolic_trace(
        lambda x, w: torch.ops.xnorm.fp8_linear.default(x, w, torch.half, "", "")
    )
    alone, both, unknown = (
        casts.with_fused_casts(module, {joint.SETTING: own})[joint.SETTING] for own in (None, Own(), print)
    )
    assert both.uuid() == (*alone.uuid(), "own") and unknown.uuid() is None
    both(module.graph)
    Own.__call__.assert_called_once_with(module.graph)
