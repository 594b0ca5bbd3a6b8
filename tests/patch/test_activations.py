"""GLUs with limits, plain activations, and the calls that stay with PyTorch's own kernels."""

import pickle
from pathlib import Path
from unittest import mock

import pytest
import torch
import torch.nn.functional as F
from torch import nn

from xnorm_torch import patch
from xnorm_torch._compiler import internals
from xnorm_torch._patch.install import installed_swap

from .common import Block, Llama, assert_close, assert_same_function, patched_copy
from .test_callers import Given
from .test_recognition import gelu_new
from .test_tracers import needs_torchscript


def gpt_oss(m, x):
    both = m.packed(x)
    gate, up = both[..., ::2].clamp(min=None, max=0.5), both[..., 1::2].clamp(min=-0.5, max=0.5)
    return m.down((up + 1) * (gate * torch.sigmoid(gate * 1.702)))


def deepseek(m, x):
    return m.down(m.act(torch.clamp(m.gate(x), max=0.5)) * torch.clamp(m.up(x), -0.5, 0.5))


def step(m, x):
    gate, up = m.packed(x).chunk(2, -1)
    return m.down(m.act(gate).clamp_max(0.25) * up.clip(-0.25, 0.25))


LIMITED = {
    "swiglu, alpha 1.702, limit 0.5, up + 1, interleaved": lambda: Block(gpt_oss).pack(),
    "swiglu, limit 0.5": lambda: Block(deepseek),
    "swiglu, limit 0.25 after the activation, packed": lambda: Block(step).pack(),
}


@pytest.mark.parametrize("description", LIMITED)
def test_glu_with_a_limit_has_the_originals_gradient_there(description, calls):
    stock, trains = LIMITED[description](), internals.clamp_passes_at_limit()
    for parameter in stock.parameters():  # so that many values land on a limit
        parameter.data = torch.randint(-1, 2, parameter.shape) / 4
    ours, report = patched_copy(stock, backend="interpret")
    assert report.swapped == {"": description + ("" if trains else ", only without gradients")}
    x = torch.randint(-1, 2, (3, 5, 16)).float()
    assert_same_function(ours, stock, x)
    with torch.no_grad():
        assert_close(ours(x), stock(x))
    assert len(calls) == 1 + trains


@pytest.mark.parametrize("passes", [False, True])
def test_pickle_follows_the_clamp_of_the_pytorch_that_loads_it(passes, calls):
    stored = pickle.dumps(patched_copy(Block(deepseek))[0])
    with mock.patch.object(internals, "clamp_passes_at_limit", lambda: passes):
        pickle.loads(stored)(torch.randn(3, 16))
    assert len(calls) == passes


@pytest.mark.parametrize("description", LIMITED)
def test_projections_in_float64(description, calls):
    stock, x = LIMITED[description]().double(), torch.randn(3, 16)
    for projection in filter(None, (stock.gate, stock.up, stock.packed)):
        projection.register_forward_pre_hook(lambda _, args: args[0].double())
    ours, _ = patched_copy(stock)
    with torch.no_grad():
        torch.testing.assert_close(ours(x), stock(x), rtol=1e-12, atol=1e-12)
    assert not calls


class Function(nn.Module):
    def __init__(self, function):
        super().__init__()
        self.function = function

    def forward(self, x):
        return self.function(x)


def mlp(act):
    return nn.Sequential(nn.Linear(16, 24), act, nn.Dropout(0.0), nn.Linear(24, 16))


ACTIVATIONS = {
    "gelu": nn.GELU,
    "gelu_tanh": lambda: Function(gelu_new),
    "quick_gelu": lambda: Function(lambda x: x * torch.sigmoid(1.702 * x)),
    "relu2": lambda: Function(lambda x: F.relu(x).square()),
}


@pytest.mark.parametrize("name", ACTIVATIONS)
def test_activation_is_swapped(name, calls):
    stock = mlp(ACTIVATIONS[name]())
    ours, report = patched_copy(stock)
    assert (report.swapped, report.skipped) == ({"1": name}, {})
    assert_same_function(ours, stock, torch.randn(3, 5, 16))
    x = torch.randn(2, 3, 4, 5).to(memory_format=torch.channels_last)
    assert ours[1](x).stride() == x.stride()
    assert calls == ["auto"]


@pytest.mark.parametrize(
    "act", [nn.ReLU(), nn.SiLU(), nn.Mish(), Function(lambda x: F.relu_(x).square())], ids=str
)
def test_activation_that_gains_nothing_or_is_none_of_ours_is_left(act):
    assert not patch(mlp(act)).swapped
    assert not patch(Block(lambda m, x: m.down(m.act(m.up(x)).mul(2)), act)).swapped


def test_activation_is_swapped_once(calls):
    act = Function(gelu_new)
    plain = Block(lambda m, x: m.down(m.act(m.up(x))), act)
    stock = nn.Sequential(mlp(act), plain, Block(act=act))
    ours, report = patched_copy(stock)
    assert report.swapped == {"1": "gelu_tanh", "2": "geglu, tanh"}
    assert not patch(ours).swapped
    assert_same_function(ours, stock, torch.randn(3, 16))
    assert len(calls) == 2


def test_mlp_around_a_patched_activation_stays_as_it_is(calls):
    block = Block(act=Function(gelu_new))
    patch(block.act)
    assert not patch(block).swapped
    pickle.loads(pickle.dumps(block))(torch.randn(3, 16))
    assert len(calls) == 1


def test_glu_with_arguments_that_it_does_not_use(calls):
    """As the GEGLU of diffusers."""

    class Geglu(nn.Module):
        def __init__(self):
            super().__init__()
            self.proj = nn.Linear(16, 48)

        def forward(self, x, *args, **kwargs):
            up, gate = self.proj(x).chunk(2, -1)
            return up * F.gelu(gate) * kwargs.get("scale", 1)

    stock, x = Geglu(), torch.randn(3, 16)
    ours, _ = patched_copy(stock)
    assert_same_function(ours, stock, x)
    assert torch.equal(ours(x, scale=2), stock(x, scale=2)) and len(calls) == 1


@pytest.mark.gpu
@pytest.mark.parametrize("name", ACTIVATIONS)
def test_dtype_under_autocast_is_kept(name):
    class Half(Block):
        def forward(self, x):
            return self.act(self.up(x))

    for stock in (Half(act=ACTIVATIONS[name]()).cuda(), mlp(ACTIVATIONS[name]())[:2].cuda()):
        (ours, report), x = patched_copy(stock, backend="triton"), torch.randn(3, 16, device="cuda")
        with torch.autocast("cuda", torch.bfloat16):
            assert report.swapped and ours(x).dtype == stock(x).dtype


def native_modulation():
    module = Given()
    module.norm = nn.LayerNorm(16)
    return module


@pytest.mark.parametrize(
    ("make", "least"),
    [
        (lambda: nn.LayerNorm(16), 2**23),
        (native_modulation, 2**23),
        (Block, 2**21),
        (Llama, 0),
        (lambda: Function(gelu_new), 0),
    ],
)
def test_one_or_two_of_pytorchs_kernels_take_the_small_calls_on_a_gpu(make, least):
    module = make()
    if installed_swap(module) is None:
        patch(module)
    swap, (small, large) = (
        installed_swap(module),
        (torch.empty(n, device="meta") for n in (least or 2, least)),
    )
    assert not swap.gives_way(small[1:])
    with mock.patch.object(torch.Tensor, "is_cuda", True):
        assert (swap.gives_way(small[1:]), swap.gives_way(large)) == (least > 0, False)
        patch(module, backend="triton")
        assert not installed_swap(module).gives_way(small[1:])


@pytest.mark.parametrize("options", [{}, {"bias": False}, {"elementwise_affine": False}], ids=str)
def test_layer_norm_that_gives_way_is_pytorchs(options, calls):
    stock, x = nn.LayerNorm((3, 16), **options), torch.randn(2, 3, 16)
    for parameter in stock.parameters():
        nn.init.normal_(parameter)
    ours, _ = patched_copy(stock)
    ours.eps = stock.eps = 0.5
    with mock.patch.object(torch.Tensor, "is_cuda", True):
        assert torch.equal(ours(x), stock(x)) and torch.equal(ours(input=x), stock(x))
        with mock.patch.object(nn.LayerNorm, "forward", lambda self, x: -x):
            assert torch.equal(ours(x), -x)
    assert not calls


@needs_torchscript
@pytest.mark.filterwarnings("error::torch.jit.TracerWarning")
def test_no_call_gives_way_in_a_trace():
    (ours, _), x = patched_copy(nn.LayerNorm(16)), torch.randn(3, 16)
    with mock.patch.object(torch.Tensor, "is_cuda", True):
        assert_close(torch.jit.trace(ours, x)(x), F.layer_norm(x, (16,)))


def test_swaps_from_the_first_release_give_way_too():
    model = pickle.loads((Path(__file__).parents[1] / "stored/patched.pkl").read_bytes())
    assert [installed_swap(module).kernels for module in (model.norm, model.mlp, model.last)] == [3, 2, 1]
