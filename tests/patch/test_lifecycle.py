"""What patching keeps, and what users do to a model afterwards."""

import copy
import functools
import gc
import inspect
import io
import pickle
import subprocess
import sys
import weakref
from types import MethodType, SimpleNamespace

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.nn.utils import parametrize
from torch.utils.checkpoint import checkpoint

import xnorm_torch
from xnorm_torch import patch
from xnorm_torch._patch import walk

from .common import Block, Formula, GatedFormula, Llama, assert_close, assert_same_function, patched_copy, rms


@pytest.fixture
def stock():
    return nn.Sequential(Llama(), Block(), nn.LayerNorm(16))


@pytest.fixture
def x():
    return torch.randn(3, 5, 16)


def identities(model):
    return [(id(m), type(m), list(vars(m))) for m in model.modules()]


def test_keeps_objects_names_and_state(stock):
    stock[2].weight = stock[0].weight
    modules, parameters = list(stock.modules()), list(stock.parameters())
    text, state, random_state = repr(stock), copy.deepcopy(stock.state_dict()), torch.get_rng_state()
    assert len(patch(stock).swapped) == 3
    assert list(stock.modules()) == modules
    assert list(map(id, stock.parameters())) == list(map(id, parameters))
    assert stock[2].weight is stock[0].weight
    assert all(p.grad is None for p in parameters)
    assert isinstance(stock[0], Llama) and type(stock[0]).__name__ == "Llama" and stock[0].eps == 1e-3
    assert list(inspect.signature(stock[0].forward).parameters) == ["hidden"]
    assert repr(stock) == text
    assert torch.equal(torch.get_rng_state(), random_state)
    torch.testing.assert_close(stock.state_dict(), state, rtol=0, atol=0)


def test_undo_and_patching_twice(stock, x, calls):
    before, y = identities(stock), stock(x)
    first, second = patch(stock), patch(stock)
    assert not second.swapped
    assert second.skipped == dict.fromkeys(first.swapped, "already patched")
    second.undo()
    stock(x)
    assert len(calls) == 3
    first.undo()
    assert identities(stock) == before
    assert torch.equal(stock(x), y) and len(calls) == 3
    patch(stock)
    first.undo()
    stock(x)
    assert len(calls) == 6


@pytest.mark.parametrize("stage", ["install", "_judge"])
def test_failure_halfway_changes_nothing(stock, stage, monkeypatch):
    before, real, count = identities(stock), getattr(walk, stage), iter(range(99))

    def failing(*args):
        if next(count) == 2:
            raise KeyboardInterrupt
        return real(*args)

    monkeypatch.setattr(walk, stage, failing)
    with pytest.raises(KeyboardInterrupt):
        patch(stock)
    assert identities(stock) == before


def test_bad_arguments(stock):
    before = identities(stock)
    with pytest.raises(TypeError, match=r"model must be a torch\.nn\.Module, got str"):
        patch("gpt2")
    with pytest.raises(ValueError, match=r"backend.*'cuda'"):
        patch(stock, backend="cuda")
    for option in ({"include": "0"}, {"exclude": [0]}):
        with pytest.raises(TypeError, match="clude must be a list of patterns"):
            patch(stock, **option)
    assert identities(stock) == before


@pytest.mark.parametrize(
    ("options", "swapped"),
    [
        ({"include": ["[01]"]}, ["0", "1"]),
        ({"exclude": ["1"]}, ["0", "2"]),
        ({"include": ("0", "2"), "exclude": ["2"]}, ["0"]),
        ({"exclude": ["again"]}, ["1", "2"]),
        ({"include": []}, []),
    ],
)
def test_include_and_exclude(stock, options, swapped):
    stock.again, stock[1].act = stock[0], nn.GELU()
    report = patch(stock, **options)
    assert list(report.swapped) == swapped
    assert report.skipped == {name: "excluded" for name in "012" if name not in swapped}
    assert [name for name, module in stock.named_modules() if "_xnorm_swap" in vars(module)] == swapped


def test_backend_is_passed_on(stock, x, calls):
    ours, _ = patched_copy(stock, backend="interpret")
    assert_same_function(ours, stock, x)
    assert calls == ["interpret"] * 3
    report = patch(ours)
    ours(x)
    report.undo()
    ours(x)
    assert calls[3:] == ["auto"] * 3 + ["interpret"] * 3


def test_report_is_a_short_table():
    layers = [nn.ModuleDict({"norm1": Llama(), "mlp": Block(act=nn.Mish())}) for _ in range(12)]
    assert str(patch(nn.ModuleList(layers))).splitlines() == [
        "xnorm: 12 swapped, 12 left",
        "  swapped  12 × *.norm1  rms_norm",
        "  left     12 × *.mlp    runs mish",
    ]


def test_xnorm_layers_are_left():
    assert patch(xnorm_torch.RMSNorm(16)).skipped == {"": "already an xnorm layer"}


@pytest.mark.skipif(not hasattr(torch.jit, "script"), reason="this PyTorch has no TorchScript")
def test_torchscript_is_left():
    report = patch(nn.Sequential(torch.jit.script(nn.LayerNorm(4)), nn.LayerNorm(4)))
    assert (list(report.swapped), report.skipped) == (["1"], {"0": "has no forward in Python"})


def test_hooks_fire_as_before(stock, x, calls):
    fired = []
    for name in ("0", "1", "1.gate", "1.up", "1.down"):
        stock.get_submodule(name).register_forward_hook(lambda *_, name=name: fired.append(name))
    patch(stock)
    assert not fired
    stock(x)
    assert fired == ["0", "1.gate", "1.up", "1.down", "1"] and len(calls) == 3


@pytest.mark.parametrize(
    "register",
    [
        nn.Module.register_forward_hook,
        nn.Module.register_forward_pre_hook,
        nn.Module.register_full_backward_hook,
        nn.Module.register_full_backward_pre_hook,
        lambda _, hook: nn.modules.module.register_module_forward_hook(hook),
        lambda _, hook: nn.modules.module.register_module_forward_pre_hook(hook),
        lambda _, hook: nn.modules.module.register_module_full_backward_pre_hook(hook),
    ],
)
def test_hook_on_a_fused_activation_fires(register, x, calls):
    block, fired = Block(), []
    patch(block)
    with register(block.act, lambda module, *_: fired.append(module)):
        block(x.requires_grad_()).sum().backward()
    assert block.act in fired and not calls
    block(x)
    assert calls


def test_forward_replaced_on_an_instance_is_left():
    model = nn.Sequential(Llama(), Llama(), Block(), Block())
    model[0].forward = MethodType(lambda self, x: x, model[0])
    model[2].act.forward = F.relu
    report = patch(model)
    assert (list(report.swapped), list(report.skipped)) == (["1", "3"], ["0", "2"])


def test_forward_that_was_wrapped_after_patching_outlives_undo(stock, x, calls):
    ours, report = patched_copy(stock)
    for module in ours:
        module.forward = functools.partial(module.forward)
    report.undo()
    assert torch.equal(ours(x), stock(x)) and not calls


@pytest.mark.parametrize("hook_first", [True, False])
def test_accelerate_offloading(stock, x, hook_first, calls):
    accelerate = pytest.importorskip("accelerate")
    y = stock(x)
    if hook_first:
        accelerate.cpu_offload(stock, "cpu")
    report = patch(stock)
    if not hook_first:
        accelerate.cpu_offload(stock, "cpu")
    assert stock[0].weight.is_meta
    assert_close(stock(x), y)
    assert len(calls) == 3
    report.undo()
    assert torch.equal(stock(x), y) and len(calls) == 3


def through_torch_save(model):
    buffer = io.BytesIO()
    torch.save(model, buffer)
    return torch.load(io.BytesIO(buffer.getvalue()), weights_only=False)


@pytest.mark.parametrize(
    "clone", [copy.deepcopy, lambda m: pickle.loads(pickle.dumps(m)), through_torch_save]
)
def test_copies_are_patched_and_independent(stock, x, clone, calls):
    ours, report = patched_copy(stock)
    twin = clone(ours)
    report.undo()
    nn.init.zeros_(ours[0].weight)
    assert_same_function(twin, stock, x)
    assert len(calls) == 3


def test_deleted_model_is_freed_without_the_collector(x):
    model = Llama()
    patch(model)
    model(x)
    gc.collect()  # the examination's own garbage
    weight = weakref.ref(model.weight)
    del model
    assert weight() is None


def test_changed_settings_take_effect(stock, x, calls):
    stock.append(Formula(lambda m, x: rms(x, m.config.eps) * getattr(m, "scale", 1)))
    stock[3].config = SimpleNamespace(eps=1e-3)
    ours, first = patched_copy(stock)
    for model in (ours, stock):
        model[0].eps, model[1].act, model[2].bias, model[3].config.eps = 0.5, nn.GELU(), None, 0.25
    assert_same_function(ours, stock, x)
    assert not calls
    second = patch(ours)
    assert_same_function(ours, stock, x)
    assert len(calls) == 4
    ours[3].scale = stock[3].scale = 2
    assert_same_function(ours, stock, x)
    first.undo()
    second.undo()
    assert type(ours[0]) is Llama


def test_new_weights_and_parametrisations_take_effect(stock, x, calls):
    ours, report = patched_copy(stock)
    for model in (ours, stock):
        model[2].weight = nn.Parameter(torch.arange(16.0))
        parametrize.register_parametrization(model[0], "weight", nn.Softplus())
    assert_same_function(ours, stock, x)
    assert len(calls) == 3
    report.undo()
    assert torch.equal(ours(x), stock(x)) and len(calls) == 3


class OptionalGate(Llama):
    def forward(self, x, gate=None):
        return super().forward(x if gate is None else x * F.silu(gate))


def test_argument_forms(x, calls):
    stock, z = OptionalGate(), torch.randn_like(x)
    ours, _ = patched_copy(stock)
    forms = [((x,), {}), ((x, None), {}), ((x, z), {}), ((x,), {"gate": z}), ((), {"gate": z, "x": x})]
    for args, kwargs in forms:
        assert_close(ours(*args, **kwargs), stock(*args, **kwargs))
    assert len(calls) == len(forms)
    for args, kwargs in [((), {}), ((x, z, z), {}), ((x,), {"z": z}), ((x,), {"x": x}), ((), {"gate": z})]:
        with pytest.raises(TypeError, match="forward"):
            ours(*args, **kwargs)


def test_calls_that_were_not_examined_run_the_original(x, calls):
    stock = GatedFormula(lambda m, x, z: rms(x) * m.weight * F.silu(z))
    ours, _ = patched_copy(stock)
    six_axes = x[None, None, None]
    for inputs in [(x, x[0]), (x[..., :1], x[..., :1]), (x.double(), x.double()), (six_axes, six_axes)]:
        assert torch.equal(ours(*inputs), stock(*inputs))
    with pytest.raises(TypeError, match="gate"):
        ours(x)
    assert not calls


def test_projections_that_cannot_be_fused(x, calls):
    stock = Block()
    ours, _ = patched_copy(stock)
    ours.gate = stock.gate = nn.Linear(16, 1)
    assert torch.equal(ours(x), stock(x)) and not calls


@pytest.mark.parametrize("make", [Llama, lambda: nn.LayerNorm(16)])
def test_output_has_the_original_layout(make, calls):
    stock, x = make(), torch.randn(2, 3, 5, 16).permute(2, 0, 1, 3)
    ours, _ = patched_copy(stock)
    assert ours(x).stride() == stock(x).stride()
    assert_same_function(ours, stock, x)
    assert len(calls) == 2


def test_no_rows(stock):
    patch(stock)
    assert stock(torch.empty(2, 0, 16)).shape == (2, 0, 16)


@pytest.mark.parametrize(
    "context",
    [torch.inference_mode, torch.no_grad, lambda: torch.autocast("cpu"), lambda: torch.device("meta")],
)
def test_patches_in_any_context(stock, context):
    with context():
        assert len(patch(stock).swapped) == 3


def test_meta_model(stock, x, calls):
    ours = copy.deepcopy(stock).to("meta")
    assert len(patch(ours).swapped) == 3
    assert ours(x.to("meta")).shape == x.shape
    ours.load_state_dict(copy.deepcopy(stock.state_dict()), assign=True)
    calls.clear()
    assert_same_function(ours, stock, x)
    assert len(calls) == 3


def partition(model):
    """As DeepSpeed's ZeRO-3: a parameter has its values only during its module's forward and backward."""
    values = {p: p.data for p in model.parameters()}

    def gather(module, *_):
        for p in module.parameters(recurse=False):
            p.data = values[p].clone()

    def release(module, *_):
        for p in module.parameters(recurse=False):
            p.ds_shape, p.data = values[p].shape, p.new_empty(0)

    for module in model.modules():
        release(module)
        if list(module.parameters(recurse=False)):
            module.register_forward_pre_hook(gather)
            module.register_forward_hook(release)
            module.register_full_backward_pre_hook(gather)


class BareLinear(nn.Module):
    def __init__(self, inputs, outputs):
        super().__init__()
        self.weight = nn.Parameter(torch.randn(outputs, inputs) / 4)

    def forward(self, x):
        return F.linear(x, self.weight)


@pytest.mark.parametrize("backend", ["auto", "interpret"])
def test_parameters_emptied_by_zero_3(stock, x, backend, calls):
    stock[1].up = BareLinear(16, 24)
    stock.extend([nn.Linear(16, 8), Llama(8)])
    ours = copy.deepcopy(stock)
    partition(ours)
    report = patch(ours, backend=backend)
    assert (list(report.swapped), report.skipped) == (["0", "1", "2", "4"], {})
    assert not any(p.numel() for p in ours.parameters())
    for model in (ours, stock):
        model(x.requires_grad_())[..., 0].sum().backward()
    for mine, theirs in zip(ours.parameters(), stock.parameters(), strict=True):
        assert_close(mine.grad, theirs.grad)
    assert calls == [backend] * 4


def test_checkpointing(stock, x):
    ours, _ = patched_copy(stock)
    x.requires_grad_()
    dx = [
        torch.autograd.grad(checkpoint(m, x, use_reentrant=False)[..., 0].sum(), x)[0] for m in (ours, stock)
    ]
    assert_close(*dx)


def test_per_sample_gradients(stock, x):
    ours, _ = patched_copy(stock)
    dx = [torch.func.vmap(torch.func.grad(lambda row, m=m: m(row)[..., 0].sum()))(x) for m in (ours, stock)]
    assert_close(*dx)


def test_compiles_once_for_all_lengths(stock):
    ours, _ = patched_copy(stock)
    compiled = torch.compile(ours, backend="aot_eager", fullgraph=True, dynamic=True)
    assert_same_function(compiled, stock, torch.randn(3, 5, 16))
    with torch.compiler.set_stance("fail_on_recompile"):
        assert_same_function(compiled, stock, torch.randn(4, 7, 16))
    ours[0].eps = stock[0].eps = 0.5
    assert_same_function(compiled, stock, torch.randn(3, 5, 16))


def test_compiles_different_programs_with_dynamic_shapes(calls):
    def gemma_by_groups(m, x):
        return rms(x.unflatten(-1, (-1, 4)), 0.25).flatten(-2) * (m.weight + 1)

    stock = nn.Sequential(Formula(gemma_by_groups), nn.LayerNorm(16), Block(), Llama())
    ours, _ = patched_copy(stock, backend="interpret")
    compiled = torch.compile(ours, backend="aot_eager", fullgraph=True, dynamic=True)
    assert_same_function(compiled, stock, torch.randn(3, 5, 16))
    assert calls == ["interpret"] * 4


def test_patching_a_compiled_model(stock, x, calls):
    compiled = torch.compile(copy.deepcopy(stock), backend="eager", fullgraph=True)
    compiled(x.requires_grad_())
    assert len(patch(compiled).swapped) == 3
    assert_same_function(compiled, stock, x)
    assert len(calls) == 3


def test_needs_no_transformers():
    code = (
        "import sys; sys.modules['transformers'] = None; import torch, xnorm_torch;"
        "assert xnorm_torch.patch(torch.nn.LayerNorm(8)).swapped"
    )
    subprocess.run([sys.executable, "-c", code], check=True)


class WithAMethod(Llama):
    def normalise(self, x):
        return x * torch.rsqrt(x.pow(2).mean(-1, keepdim=True) + self.eps)

    def forward(self, x):
        return self.weight * self.normalise(x)


@pytest.mark.parametrize("patch_first", [False, True])
@pytest.mark.parametrize("index", [0, 1])
def test_method_that_one_instance_overrides_is_called(index, patch_first, calls):
    stock = nn.Sequential(WithAMethod(), WithAMethod())
    ours = copy.deepcopy(stock)
    if patch_first:
        patch(ours)
    ours[index].normalise = stock[index].normalise = torch.sin
    if not patch_first:
        patch(ours)
    assert_same_function(ours, stock, torch.randn(3, 16))
    assert len(calls) == 1
