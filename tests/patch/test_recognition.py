"""Which modules are swapped, and which look-alikes are left."""

import contextlib
import math
import random

import pytest
import torch
import torch.nn.functional as F
from torch import nn

from xnorm_torch import patch
from xnorm_torch._patch import norms, swaps
from xnorm_torch._patch.install import installed_swap

from .common import Block, CastsByHand, Formula, GatedFormula, Llama, assert_same_function, patched_copy, rms


def textbook(m, x):
    return (x - x.mean(-1, True)) / (
        x.var(-1, unbiased=False, keepdim=True) + m.eps
    ).sqrt() * m.weight + m.bias


def moments(m, x):
    mean = x.mean(-1, keepdim=True)
    return (x - mean) * ((x * x).mean(-1, keepdim=True) - mean**2 + m.eps) ** -0.5


def in_place(m, x):
    y = x * x.square().mean(-1).add_(m.eps).rsqrt_()[..., None]
    y *= m.weight
    return y


def without_autocast(m, x):
    with torch.autocast(x.device.type, enabled=False):
        return rms(x.float()).to(x.dtype) * m.weight


def grouped(x, size):
    return rms(x.reshape(*x.shape[:-1], -1, size)).flatten(-2)


class Subclass(nn.LayerNorm):
    def forward(self, x):
        return super().forward(x.float()).type_as(x)


NORMS = {
    "llama": (Llama, "rms_norm"),
    "offset": (lambda: Formula(lambda m, x: rms(x) * (1 + m.weight)), "rms_norm, weight + 1"),
    "sum": (
        lambda: Formula(lambda m, x: x / torch.sqrt((x**2).sum(-1, True) / x.size(-1) + m.eps) * m.weight),
        "rms_norm",
    ),
    "length": (lambda: Formula(lambda m, x: x / x.norm(dim=-1, keepdim=True) * 16**0.5), "rms_norm"),
    "in place": (lambda: Formula(in_place), "rms_norm"),
    "without autocast": (lambda: Formula(without_autocast), "rms_norm"),
    "textbook": (lambda: Formula(textbook), "layer_norm"),
    "moments": (lambda: Formula(moments), "layer_norm"),
    "groups": (lambda: Formula(lambda m, x: grouped(x, 4) * m.weight), "rms_norm, groups of 4"),
    "shared weight": (
        lambda: Formula(lambda m, x: (rms(x.unflatten(-1, (-1, 4))) * m.weight).flatten(-2), (4,)),
        "rms_norm, groups of 4",
    ),
    "heads": (lambda: Formula(lambda m, x: rms(x) * m.weight, (5, 16)), "rms_norm, groups of 16"),
    "broadcast weight": (lambda: Formula(lambda m, x: rms(x) * m.weight, (1, 1, 16)), "rms_norm"),
    "nn.LayerNorm": (lambda: nn.LayerNorm(16), "layer_norm"),
    "two axes": (lambda: nn.LayerNorm((5, 16), bias=False), "layer_norm"),
    "no weights": (lambda: nn.LayerNorm(16, elementwise_affine=False), "layer_norm"),
    "nn.RMSNorm": (lambda: nn.RMSNorm(16), "rms_norm"),
    "casts by hand": (lambda: CastsByHand(16), "layer_norm, weight + 1"),
    "asserts": (lambda: Formula(lambda m, x: torch._assert(x.ndim > 1, "rows") or rms(x)), "rms_norm"),
    "torch.norm": (lambda: Formula(lambda m, x: 4 * x / torch.norm(x, dim=-1, keepdim=True)), "rms_norm"),
    "subclass": (lambda: Subclass(16), "layer_norm"),
}


@pytest.mark.parametrize("case", NORMS)
def test_norm_is_swapped(case, calls):
    make, description = NORMS[case]
    stock = make()
    ours, report = patched_copy(stock)
    assert (report.swapped, report.skipped) == ({"": description}, {})
    assert_same_function(ours, stock, torch.randn(3, 5, 16))
    assert calls == ["auto"]


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16])
def test_default_eps_of_torch_rms_norm(dtype):
    stock = nn.RMSNorm(16, dtype=dtype)
    ours, _ = patched_copy(stock)
    x = (torch.randn(3, 16) * 3e-4).to(dtype)
    torch.testing.assert_close(ours(x), stock(x))


def test_norm_without_weights_takes_any_width(calls):
    stock = Formula(lambda m, x: rms(x))
    del stock.weight, stock.bias
    ours, _ = patched_copy(stock)
    for width in (7, 100):
        assert_same_function(ours, stock, torch.randn(3, width))
    assert len(calls) == 2


GATED = {
    "rms_norm_gated, silu gate after the norm": lambda m, x, z: rms(x) * m.weight * F.silu(z),
    "rms_norm_gated, silu gate before the norm": lambda m, x, z: rms(x * z * z.sigmoid()) * m.weight,
    "layer_norm_gated, sigmoid gate after the norm": lambda m, x, z: textbook(m, x) * torch.sigmoid(z),
    "rms_norm_gated, silu gate before the norm, groups of 8": lambda m, x, z: grouped(x * F.silu(z), 8),
}


@pytest.mark.parametrize("description", GATED)
def test_gated_norm_is_swapped(description, calls):
    stock = GatedFormula(GATED[description])
    ours, report = patched_copy(stock)
    assert report.swapped == {"": description}
    assert_same_function(ours, stock, torch.randn(3, 5, 16), torch.randn(3, 5, 16))
    assert calls == ["auto"]


@pytest.mark.parametrize("without", [lambda x: None.to(x), lambda x: 2 * x], ids=["fails", "differs"])
def test_gate_that_only_looks_optional(without, calls):
    class Gated(Llama):
        def forward(self, x, gate=None):
            return without(x) if gate is None else super().forward(x) * gate.sigmoid()

    stock, x = Gated(), torch.randn(3, 16)
    ours, report = patched_copy(stock)
    assert report.swapped == {"": "rms_norm_gated, sigmoid gate after the norm"}
    assert_same_function(ours, stock, x, torch.randn(3, 16))
    with contextlib.suppress(AttributeError):
        assert torch.equal(ours(x), 2 * x)
    assert calls == ["auto"]


class ClipGradient(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        return x

    @staticmethod
    def backward(ctx, dy):
        return dy.clamp(-1e9, 1e9)


def remembers(m, x):
    m.last = x
    return rms(x)


def logs(m, x):
    m.log.append(1)
    return rms(x)


def frozen_statistic(m, x):
    with torch.no_grad():
        scale = (x.pow(2).mean(-1, keepdim=True) + m.eps).rsqrt()
    return x * scale


def swallows_errors(m, x):
    try:
        return rms(x).clamp(-1e9, 1e9)
    except Exception:
        return rms(x)


def only_if(condition):
    """A norm that is doubled when `condition` holds."""
    return lambda m, x: rms(x) * m.weight * (2 if condition(m, x) else 1)


LOOK_ALIKES = {
    "second axis": (lambda m, x: rms(x, dim=1) * m.weight, "another axis"),
    "first axis": (lambda m, x: rms(x, dim=0) * m.weight, "another axis"),
    "eps outside": (lambda m, x: x / (x.pow(2).mean(-1, True).sqrt() + 1e-12) * m.weight, "outside the root"),
    "extra scale": (lambda m, x: rms(x) * m.weight * 1.00001, "another formula"),
    "two weights": (lambda m, x: rms(x) * m.weight * m.bias, "another formula"),
    "weight first": (lambda m, x: rms(x * m.weight), "another formula"),
    "unbiased": (
        lambda m, x: (x - x.mean(-1, True)) / (x.var(-1, keepdim=True) + 1).sqrt(),
        "another formula",
    ),
    "not centred": (lambda m, x: x / (x.var(-1, False, True) + m.eps).sqrt(), "another formula"),
    "sum of squares": (lambda m, x: x * (x.pow(2).sum(-1, True) + m.eps).rsqrt(), "another formula"),
    "add with alpha": (lambda m, x: torch.add(rms(x), m.bias, alpha=2), "runs add"),
    "far clamp": (lambda m, x: rms(x.clamp(-1e30, 1e30)) * m.weight, "runs clamp"),
    "caught error": (swallows_errors, "runs clamp"),
    "rounding": (lambda m, x: rms(x).half().to(x.dtype), "casts to torch.float16"),
    "detach": (lambda m, x: rms(x) * m.weight.detach(), "runs detach"),
    "no_grad": (frozen_statistic, "gradients off"),
    "own backward": (lambda m, x: rms(ClipGradient.apply(x)), "backward of its own"),
    "dropout": (lambda m, x: F.dropout(rms(x), 0.1, m.training), "runs dropout"),
    "noise": (lambda m, x: rms(x) + 0 * torch.randn_like(x), "runs randn_like"),
    "python noise": (only_if(lambda m, x: random.random() < 1e-9), "random numbers"),
    "writes input": (lambda m, x: x.mul_((x.pow(2).mean(-1, True) + m.eps).rsqrt()), "writes to its input"),
    "remembers": (remembers, "its own state"),
    "logs": (logs, "its own state"),
    "tuple": (lambda m, x: (rms(x), x), "returns a tuple"),
    "flattened": (lambda m, x: (rms(x) * m.weight).view(-1), "another shape"),
    "on values": (only_if(lambda m, x: x.sum(-1)), "on the values"),
    "on length": (only_if(lambda m, x: x.shape[0] * 2 > 8192), "on the size"),
    "on one token": (only_if(lambda m, x: x.size(0) == 1), "on the size"),
    "on numel": (only_if(lambda m, x: x.numel() >= 10**9), "on the size"),
    "on eval": (only_if(lambda m, x: not m.training), "different things"),
    "on grad mode": (only_if(lambda m, x: not torch.is_grad_enabled()), "different things"),
    "on dtype": (only_if(lambda m, x: x.dtype == torch.float16), "different things"),
    "on rank": (only_if(lambda m, x: x.ndim == 4), "different things"),
    "on device": (only_if(lambda m, x: x.device.type == "cuda"), "different things"),
    "on autocast": (only_if(lambda m, x: torch.is_autocast_enabled()), "different things"),
}


@pytest.mark.parametrize("case", LOOK_ALIKES)
def test_look_alike_is_left(case):
    function, reason = LOOK_ALIKES[case]
    module = Formula(function)
    module.log = []
    attributes, state = dict(vars(module)), random.getstate()
    report = patch(module)
    assert not report.swapped
    assert reason in report.skipped[""]
    assert type(module) is Formula
    assert (vars(module).keys(), module.log, random.getstate()) == (attributes.keys(), [], state)


def test_probes_catch_what_the_formula_does_not_show():
    """Reshapes are invisible in the formula: this weight runs down the wrong axis."""
    module = Formula(lambda m, x: (rms(x.unflatten(-1, (4, 4))) * m.weight[..., None]).flatten(-2), (4,))
    assert not patch(module).swapped
    module = Formula(lambda m, x: rms(x) + 1e9 - 1e9)
    assert "other outputs" in patch(module).skipped[""]


def test_probes_compare_gradients(monkeypatch):
    run = norms.over_axes
    monkeypatch.setattr(norms, "over_axes", lambda *args: 2 * run(*args) - run(*args).detach())
    assert "other gradients" in patch(Llama()).skipped[""]


@pytest.mark.parametrize(
    "function",
    [
        lambda m, x, z: rms(x) * torch.tanh(z),
        lambda m, x, z: rms(x + z),
        lambda m, x, z: rms(x) * F.silu(z) + m.bias,
        lambda m, x, z: rms(x) * m.weight,
    ],
)
def test_gated_look_alike_is_left(function):
    assert "another formula" in patch(GatedFormula(function)).skipped[""]


def test_equal_classes_with_other_settings_are_judged_apart():
    model = nn.Sequential(*(Formula(lambda m, x: rms(x, m.eps) * m.scale) for _ in range(3)))
    for module, (eps, scale) in zip(model, [(1e-3, 1), (0.5, 1), (1e-3, 2)], strict=True):
        module.function, module.eps, module.scale = model[0].function, eps, scale
    ours, report = patched_copy(model)
    assert (list(report.swapped), list(report.skipped)) == (["0", "1"], ["2"])
    assert_same_function(ours, model, torch.randn(3, 16))


def test_only_likely_modules_are_reported():
    model = nn.ModuleDict(
        {
            "linear": nn.Linear(4, 4),
            "lazy": nn.LazyLinear(4),
            "one output": nn.Linear(4, 1, bias=False),
            "one channel": nn.Conv2d(4, 1, 1, bias=False),
            "embedding": nn.Embedding(4, 4),
            "act": nn.GELU(),
            "dropout": nn.Dropout(),
            "batch": nn.BatchNorm1d(4),
            "group": nn.GroupNorm(2, 4),
        }
    )
    report = patch(model)
    assert (report.swapped, list(report.skipped)) == ({}, ["batch", "group"])
    assert model["batch"].num_batches_tracked == 0


def named(name, function, shape=(16,)):
    return type(name, (Formula,), {})(function, shape)


LISTED = {
    "Wan's": (
        lambda: named("WanRMS_norm", lambda m, x: F.normalize(x, dim=1) * 4 * m.weight, (16, 1, 1)),
        "xnorm_torch.rms_norm",
    ),
    "by its op": (lambda: named("Unit", lambda m, x: F.normalize(x, dim=-1), (4, 4)), "clamps the length"),
    "by its weights": (lambda: named("Unit", lambda m, x: x.abs() * m.weight, (16, 1, 1)), "runs abs"),
    "by its name": (lambda: named("L1Normalization", lambda m, x: x.abs(), (4, 4)), "in a submodule"),
    "channels first": (lambda: named("Norm2d", lambda m, x: rms(x.transpose(0, -1))), "move the axes"),
    "groups of channels": (lambda: nn.GroupNorm(2, 4), "xnorm has no op"),
    "second argument": (lambda: GatedFormula(lambda m, x, z: rms(x + z)), "with gate taken as a gate"),
    "branches": (lambda: named("Norm", only_if(lambda m, x: x.size(0) == 1)), "one of xnorm's layers"),
    "lazy": (nn.LazyBatchNorm1d, "run the model once"),
}


@pytest.mark.parametrize("case", LISTED)
def test_norm_that_is_left_is_listed_with_its_reason(case):
    make, reason = LISTED[case]
    assert reason in patch(make()).skipped[""]


@pytest.mark.parametrize("affine", [True, False])
def test_wrapper_of_a_norm_names_the_part_that_is_swapped(affine):
    parts = {"linear": nn.Linear(16, 32), "norm": nn.LayerNorm(16, elementwise_affine=affine)}
    report = patch(type("AdaLayerNormZeroSingle", (nn.ModuleDict,), {})(parts))
    assert list(report.swapped) == ["norm"] and "swapped in part (norm)" in report.skipped[""]


def gelu_new(x):
    return 0.5 * x * (1 + torch.tanh(math.sqrt(2 / math.pi) * (x + 0.044715 * x**3)))


def chunks(m, x):
    gate, up = m.packed(x).chunk(2, dim=-1)
    return m.down(up * m.act(gate))


def up_first(m, x):
    up, gate = torch.split(m.packed(x), [24, 24], -1)
    return m.down(up * m.act(gate))


def slices(m, x):
    both = m.packed(x)
    return m.down(m.act(both[..., :24]) * both[..., 24:])


def interleaved(m, x):
    both = m.packed(x)
    return m.down(m.act(both[..., ::2]) * both[..., 1::2])


class SiluAndMul(nn.Module):
    def forward(self, x):
        half = x.shape[-1] // 2
        return F.silu(x[..., :half]) * x[..., half:]


MLPS = {
    "llama": (Block, "swiglu"),
    "in place": (lambda: Block(act=nn.SiLU(inplace=True)), "swiglu"),
    "up first": (lambda: Block(lambda m, x: m.down(m.up(x) * F.silu(m.gate(x)))), "swiglu"),
    "idle dropout": (
        lambda: Block(lambda m, x: m.down(m.act(F.silu(m.gate(x)) * m.up(x))), nn.Dropout(0)),
        "swiglu",
    ),
    "gelu": (lambda: Block(act=nn.GELU()), "geglu"),
    "tanh": (lambda: Block(act=nn.GELU("tanh")), "geglu, tanh"),
    "tanh written out": (lambda: Block(act=gelu_new), "geglu, tanh"),
    "chunks": (lambda: Block(chunks).pack(), "swiglu, packed"),
    "packed up first": (lambda: Block(up_first).pack(), "swiglu, packed"),
    "slices": (lambda: Block(slices, nn.GELU()).pack(), "geglu, packed"),
    "bare": (SiluAndMul, "swiglu, packed"),
    "interleaved": (lambda: Block(interleaved).pack(), "swiglu, interleaved"),
    "relu": (lambda: Block(act=nn.ReLU()), "glu, relu"),
    "sigmoid": (lambda: Block(act=nn.Sigmoid()), "glu, sigmoid"),
    "alpha": (lambda: Block(act=lambda g: g * torch.sigmoid(1.3 * g)), "swiglu, alpha 1.3"),
    "offset": (lambda: Block(lambda m, x: m.down(F.gelu(m.gate(x)) * (m.up(x) - 0.3))), "geglu, up + -0.3"),
    "no gate": (lambda: Block(lambda m, x: m.down(gelu_new(m.up(x)))), "gelu_tanh"),
}


@pytest.mark.parametrize("case", MLPS)
def test_mlp_is_swapped(case, calls):
    make, description = MLPS[case]
    stock = make()
    ours, report = patched_copy(stock)
    assert (report.swapped, report.skipped) == ({"": description}, {})
    assert_same_function(ours, stock, torch.randn(3, 5, 16))
    assert calls == ["auto"]


MLP_LOOK_ALIKES = {
    "clamp": (lambda m, x: m.down(m.act(m.gate(x).clamp(max=10)) * m.up(x)), "runs clamp"),
    "mish": (lambda m, x: m.down(F.mish(m.gate(x)) * m.up(x)), "runs mish"),
    "two limits": (lambda m, x: m.down(m.act(m.gate(x).clamp(max=2)) * m.up(x).clamp(-3, 3)), "runs clamp"),
    "uneven limits": (
        lambda m, x: m.down(m.act(m.gate(x).clamp(max=2)) * m.up(x).clamp(-1, 2)),
        "runs clamp",
    ),
    "gate held below": (
        lambda m, x: m.down(m.act(m.gate(x).clamp(-2, 2)) * m.up(x).clamp(-2, 2)),
        "runs clamp",
    ),
    "clamp for relu": (lambda m, x: m.down(m.gate(x).clamp(min=0) * m.up(x)), "runs clamp"),
    "offset in the limit": (
        lambda m, x: m.down(m.act(m.gate(x).clamp(max=2)) * (m.up(x) + 1).clamp(-2, 2)),
        "runs clamp",
    ),
    "multiplier": (lambda m, x: m.down(m.act(m.gate(x) * 1.0001) * m.up(x)), "not SwiGLU"),
    "scaled input": (lambda m, x: m.down(m.act(m.gate(x * 2)) * m.up(x)), "does more"),
    "scaled output": (lambda m, x: m.down(m.act(m.gate(x)) * m.up(x)).mul_(2), "does more"),
    "sum": (lambda m, x: m.down(m.act(m.gate(x)) + m.up(x)), "not SwiGLU"),
    "dropout": (lambda m, x: m.down(F.dropout(m.act(m.gate(x)) * m.up(x), 0.1, m.training)), "runs dropout"),
    "raw weights": (lambda m, x: F.linear(m.act(m.gate(x)) * m.up(x), m.down.weight), "reads down.weight"),
}


@pytest.mark.parametrize("case", MLP_LOOK_ALIKES)
def test_mlp_look_alike_is_left(case):
    function, reason = MLP_LOOK_ALIKES[case]
    report = patch(Block(function))
    assert not report.swapped
    assert reason in report.skipped[""]


def test_columns_that_alternate_with_up_first_are_left():
    def up_first(m, x):
        both = m.packed(x)
        return m.down(m.act(both[..., 1::2]) * both[..., ::2])

    assert "not SwiGLU" in patch(Block(up_first).pack()).skipped[""]


def test_mlp_with_extra_arguments_is_left():
    class Routed(Block):
        def forward(self, x, scale=None):
            return super().forward(x) * (scale or 1)

    assert "other arguments" in patch(Routed()).skipped[""]


@pytest.mark.parametrize("case", ["llama", "up first", "tanh", "chunks", "packed up first", "slices", "bare"])
def test_mlp_from_the_first_release_has_todays_program(case):
    swap = installed_swap(patched_copy(MLPS[case][0]())[0])
    first = swaps.Glu()
    first.activation = {"tanh": "gelu_tanh", "slices": "gelu"}.get(case, "silu")
    first.gate_first = "up first" not in case
    loaded = object.__new__(swaps.GluSwap)
    loaded.__setstate__(vars(swap) | {"glu": first})
    assert loaded == swap


@pytest.mark.parametrize("optional", [False, True])
def test_norm_from_the_first_release_has_todays_programs(optional):
    class Gated(Formula):
        def forward(self, x, gate=None):
            y = grouped(x, 4) * (self.weight + 1) + self.bias
            return y if optional and gate is None else y * gate.sigmoid()

    swap, first = installed_swap(patched_copy(Gated(None))[0]), swaps.Norm()
    vars(first).update(centred=False, eps=1e-3, group_size=4, weight="weight", weight_offset=1.0, bias="bias")
    vars(first).update(activation="sigmoid", norm_before_gate=True)
    kept = {k: v for k, v in vars(swap).items() if k not in ("plain", "gated", "group_size", "weights")}
    loaded = object.__new__(swaps.NormSwap)
    loaded.__setstate__(kept | {"norm": first, "needs_gate": not optional})
    assert loaded == swap and (swap.plain is not None) == optional
