"""Modules that keep their own forward: the rope in attention, and modulated norms."""

import copy
import functools
import itertools
import pickle
import sys
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from torch import nn
from torch.utils._python_dispatch import is_in_torch_dispatch_mode
from torch.utils.checkpoint import checkpoint

from xnorm_torch import patch
from xnorm_torch._patch import ropes
from xnorm_torch._patch.fused import Fused

from .common import Llama, assert_close, assert_same_function, patched_copy
from .test_tracers import needs_torchscript, seen_by

HERE = sys.modules[__name__]
LOG = []


@pytest.fixture
def programs(monkeypatch):
    """The steps of each op that a swap runs, as words. The probes' are left out."""
    seen, run = [], Fused.run

    def spy(self, arrays, dtype, backend):
        if backend != "native":
            seen.append(" ".join(step.word for step in self.program.steps if step.word))
        return run(self, arrays, dtype, backend)

    monkeypatch.setattr(Fused, "run", spy)
    return seen


def halves(x):
    a, b = x.chunk(2, -1)
    return torch.cat((-b, a), -1)


def neighbours(x):
    return torch.stack((-x[..., 1::2], x[..., ::2]), -1).flatten(-2)


def plain(x, cos, sin):
    return x * cos[:, None] + halves(x) * sin[:, None]


def both(q, k, cos, sin, axis=1):
    cos, sin = cos.unsqueeze(axis), sin.unsqueeze(axis)
    return q * cos + halves(q) * sin, k * cos + halves(k) * sin


def interleaved(x, cos, sin):
    return (x.float() * cos[:, None] + neighbours(x).float() * sin[:, None]).to(x.dtype)


def by_pairs(x, cos, sin):
    a, b = x.chunk(2, -1)
    return torch.cat((a * cos - b * sin, b * cos + a * sin), -1)


def per_pair(x, cos, sin):
    return by_pairs(x, cos[:, None, :, 4:], sin[:, None, :, :4])


def partial(x, cos, sin):
    cos, sin = cos[:, None, :, :2].repeat_interleave(2, -1), sin[:, None, :, :2].repeat_interleave(2, -1)
    return torch.cat((x[..., :4] * cos + neighbours(x[..., :4]) * sin, x[..., 4:]), -1)


def reshaped(x, cos, sin):
    a, b = x.reshape(*x.shape[:-1], -1, 2).unbind(-1)
    return x * cos[:, None] + torch.stack((-b, a), -1).flatten(3) * sin[:, None]


def complex_numbers(x, table):
    numbers = torch.view_as_complex(x.float().reshape(*x.shape[:-1], -1, 2))
    return torch.view_as_real(numbers * table[:, None]).flatten(3).type_as(x)


turn = plain


class Turning(nn.Module):
    def forward(self, x, cos, sin):
        return turn(x, cos, sin)


class Attention(nn.Module):
    """As Qwen3's for the queries, and as Gemma 3's for the keys."""

    def __init__(self):
        super().__init__()
        self.q, self.k, self.first, self.second = nn.Linear(16, 32), nn.Linear(16, 16), Llama(8), Llama(8)

    def forward(self, x, cos, sin, *, scale=0.5):
        q = self.first(self.q(x).unflatten(-1, (-1, 8))).transpose(1, 2)
        k = self.k(x).unflatten(-1, (-1, 8)).transpose(1, 2)
        if self.second is not None:
            k = self.second(k)
        q, k = both(q, k, cos, sin)
        q *= scale
        return torch.cat((q, k), 1)


def heads(batch=2, length=5, device="cpu"):
    tables = torch.randn(2, batch, length, 8, device=device)
    return torch.randn(batch, length, 3, 8, device=device).transpose(1, 2), *tables


def tokens(batch=2, length=5, device="cpu"):
    return torch.randn(batch, length, 16, device=device), *torch.randn(2, 1, length, 8, device=device)


@pytest.mark.parametrize("function", [plain, interleaved, per_pair, partial, reshaped])
def test_rope_is_swapped(function, monkeypatch, programs):
    monkeypatch.setattr(HERE, "turn", function)
    stock = Turning()
    ours, report = patched_copy(stock)
    assert (report.swapped, report.skipped) == ({"": "rope"}, {})
    for inputs in (heads(), heads(3, 3), heads(1, 1)):
        assert_same_function(ours, stock, *inputs)
    assert programs == ["rope"] * 3
    assert turn is function


@pytest.mark.parametrize("function", [plain, interleaved, partial])
def test_result_has_the_original_dtype_and_layout(function, monkeypatch, programs):
    monkeypatch.setattr(HERE, "turn", function)
    (ours, _), (x, *tables) = patched_copy(Turning()), heads()
    for given in (x.bfloat16(), x.half().contiguous()):
        mine, theirs = ours(given, *tables), function(given, *tables)
        assert (mine.dtype, mine.stride()) == (theirs.dtype, theirs.stride())
    assert len(programs) == 2


def test_rope_of_a_single_pair(monkeypatch, programs):
    monkeypatch.setattr(HERE, "turn", lambda x, cos, sin: by_pairs(x, cos[:, None], sin[:, None]))
    x, cos, sin = heads()
    assert_same_function(patched_copy(Turning())[0], Turning(), x[..., :2], cos[..., :1], sin[..., :1])
    assert programs == ["rope"]


def test_rope_by_complex_numbers(programs):
    class Polar(nn.Module):
        def forward(self, x, real, imaginary):
            table = torch.complex(real, imaginary)[..., :4]
            return complex_numbers(x, table) + 2 * complex_numbers(x, table.conj())

    ours, report = patched_copy(Polar())
    assert report.swapped == {"": "rope"}
    assert_same_function(ours, Polar(), *heads())
    assert programs == ["rope"]


def logs(x, cos, sin):
    LOG.append(x)
    return plain(x, cos, sin)


class Straight(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        return halves(x)

    @staticmethod
    def backward(ctx, dy):
        return dy


LOOK_ALIKES = {
    "backwards": lambda x, cos, sin: x * cos[:, None] - halves(x) * sin[:, None],
    "scaled": lambda x, cos, sin: plain(x, cos, sin) * 1.00001,
    "scaled table": lambda x, cos, sin: plain(x, cos * 2, sin),
    "reversed table": lambda x, cos, sin: plain(x, cos.flip(-1), sin),
    "rounded": lambda x, cos, sin: plain(x.half().float(), cos, sin),
    "detached": lambda x, cos, sin: plain(x, cos.detach(), sin),
    "data": lambda x, cos, sin: plain(x.data, cos, sin),
    "own backward": lambda x, cos, sin: x * cos[:, None] + Straight.apply(x) * sin[:, None],
    "in place": lambda x, cos, sin: x.copy_(plain(x, cos, sin)),
    "side effect": logs,
    "on values": lambda x, cos, sin: plain(x, cos, sin) if x.sum() < 1e9 else x,
    "on gradients": lambda x, cos, sin: x if x.requires_grad else plain(x, cos, sin),
    "on the mode": lambda x, cos, sin: plain(x, cos, sin) if torch.is_grad_enabled() else x,
    "on the device": lambda x, cos, sin: x if x.device.type == "cuda" else plain(x, cos, sin),
    "on len": lambda x, cos, sin: plain(x, cos, sin) if len(x) < 99 else x,
}


@pytest.mark.parametrize("case", LOOK_ALIKES)
def test_look_alike_is_left(case, monkeypatch):
    monkeypatch.setattr(HERE, "turn", LOOK_ALIKES[case])
    assert not patch(Turning()).swapped and not LOG


def test_near_miss_has_its_reason(monkeypatch):
    monkeypatch.setattr(HERE, "turn", LOOK_ALIKES["backwards"])
    assert patch(Turning()).skipped == {
        "": "calls turn, which mixes columns by two tables, but not as a rope does"
    }


@pytest.mark.parametrize(
    "function",
    [
        lambda x, cos, sin: plain(x, cos, sin) if x.shape[2] < 64 else x,
        lambda x, cos, sin: plain(x[:, :, :64], cos[:, :64], sin[:, :64]),
        lambda x, cos, sin: plain(x, cos.roll(1, 1), sin),
        lambda x, cos, sin: plain(x, cos, sin) if x.dtype == torch.float32 else x,
    ],
    ids=["branch", "slice", "roll", "dtype"],
)
def test_call_that_the_first_trial_did_not_show_runs_the_function(function, monkeypatch, programs):
    monkeypatch.setattr(HERE, "turn", plain)
    ours, _ = patched_copy(Turning())
    monkeypatch.setattr(HERE, "turn", function)
    inputs = [a.bfloat16() for a in heads(2, 70)]
    assert torch.equal(ours(*inputs), function(*inputs)) and not programs


def test_unusual_calls_run_the_function(programs):
    (ours, _), (x, cos, sin) = patched_copy(Turning()), heads()
    for given in (x.double(), x[:, :1].expand(x.shape), x[:1], x[:, :0], x.mT.contiguous().mT):
        assert torch.equal(ours(given, cos, sin), plain(given, cos, sin))
    assert ours(*[a.to("meta") for a in (x, cos, sin)]).shape == x.shape
    with pytest.raises(RuntimeError, match="must match"):
        ours(x, cos[:, :2], sin)
    assert not programs


def test_probes_compare_the_ropes_gradients(monkeypatch):
    alone = ropes.alone

    class Wrong:
        def __init__(self, step):
            self.run = lambda *args: 2 * alone(step).run(*args) - alone(step).run(*args).detach()

    monkeypatch.setattr(ropes, "alone", Wrong)
    monkeypatch.setattr(HERE, "turn", lambda x, cos, sin: plain(x, cos, sin))
    assert not patch(Turning()).swapped


@pytest.mark.parametrize("backend", ["auto", "interpret", pytest.param("triton", marks=pytest.mark.gpu)])
def test_norms_join_the_rope(backend, programs):
    device = "cuda" if backend == "triton" else "cpu"
    stock = Attention().to(device)
    ours, report = patched_copy(stock, backend=backend)
    assert report.swapped == {
        "": "rope, joined to first and second",
        "first": "rms_norm",
        "second": "rms_norm",
    }
    assert_same_function(ours, stock, *tokens(device=device))
    with torch.inference_mode():
        inputs = tokens(1, 1, device)
        assert_close(ours(*inputs), stock(*inputs))
    assert programs == ["rms_norm rope"] * 4


def test_rope_and_its_gradient_copy_nothing():
    class Returns(Attention):
        def forward(self, x, cos, sin):
            return both(self.first(x).transpose(1, 2), x.transpose(1, 2), cos, sin)

    (ours, _), (x, cos, sin) = patched_copy(Returns(), backend="interpret"), heads()
    x, dy = x.transpose(1, 2).requires_grad_(), torch.randn(x.shape)

    def step():
        for y in ours(x, cos, sin):
            assert torch.autograd.grad(y, x, dy)[0].is_contiguous()

    assert not {"aten::copy_", "aten::cat", "aten::mul"} & {*seen_by("profiler", step)}


def test_norm_runs_alone_when_it_must(monkeypatch, programs):
    stock, inputs, seen = Attention(), tokens(), []
    ours, _ = patched_copy(stock)
    with ours.first.register_forward_hook(lambda module, args, y: seen.append(type(y))):
        assert_same_function(ours, stock, *inputs)
    assert seen == [torch.Tensor] and programs == ["rms_norm", "rope", "rms_norm rope"]

    programs.clear()
    for model in (ours, stock):
        model.first.eps, model.second = 0.5, None
    assert_same_function(ours, stock, *inputs)
    assert programs == ["rope", "rope"]


def test_excluded_norm_is_not_joined():
    report = patch(Attention(), exclude=["first"])
    assert report.swapped == {"": "rope, joined to second", "second": "rms_norm"}


def test_function_that_is_replaced_later_is_called(monkeypatch, programs):
    stock = Attention()
    ours, _ = patched_copy(stock)
    for function in (lambda q, k, cos, sin: (q * 2, k), functools.partial(both, axis=0)):
        monkeypatch.setattr(HERE, "both", function)
        assert_same_function(ours, stock, *tokens())
    assert programs == ["rms_norm"] * 4


@pytest.mark.parametrize(
    "helper", [neighbours, torch.sin, functools.partial(torch.cos)], ids=["rope", "op", "impure"]
)
def test_helper_of_the_function_that_is_replaced_later_is_called(helper, monkeypatch, programs):
    (ours, _), inputs = patched_copy(Turning()), heads()
    ours(*inputs)
    with monkeypatch.context() as later:
        later.setattr(HERE, "halves", helper)
        assert_same_function(ours, Turning(), *inputs)
        assert bool(patch(Turning()).swapped) == (helper is neighbours)
    assert_same_function(ours, Turning(), *inputs)
    assert len(programs) == 2 + (helper is neighbours)


def test_first_calls_in_many_threads_leave_no_mode_behind(monkeypatch):
    monkeypatch.setattr(HERE, "turn", lambda x, cos, sin: plain(x, cos, sin))
    ours, _ = patched_copy(Turning())
    calls = [heads(*sizes) for sizes in itertools.product((1, 2, 3), repeat=2)]
    with ThreadPoolExecutor(len(calls)) as threads:
        for y, inputs in zip(threads.map(lambda inputs: ours(*inputs), calls), calls, strict=True):
            assert_close(y, plain(*inputs))
    assert not is_in_torch_dispatch_mode()


def test_subclass_on_top_keeps_the_rope(programs):
    """As `fully_shard` makes."""
    stock = Attention()
    ours, _ = patched_copy(stock)
    ours.__class__ = type("Sharded", (type(ours),), {})
    assert_same_function(ours, stock, *tokens())
    assert programs == ["rms_norm rope"] * 2


class Kept(Attention):
    def forward(self, x, cos, sin):
        q = self.first(x)
        return both(q, x, cos, sin)[0] + Straight.apply(q)


class Overwritten(Attention):
    def forward(self, x, cos, sin):
        x = x.clone()
        q = self.first(x)
        k = x.detach().clone().mul_(2)
        return both(q, k, cos, sin)[0]


class Looped(Attention):
    def forward(self, x, cos, sin):
        q = x
        for _ in range(2):
            y = both(q, q.sin(), cos, sin)[1]
            q = self.first(y)
        return both(q, x, cos, sin)[0]


class Frozen(Attention):
    def forward(self, x, cos, sin):
        with torch.no_grad():
            q = self.first(x)
        return both(q, x, cos, sin)[0]


class OneBranch(Attention):
    def forward(self, x, cos, sin):
        q = self.first(x)
        if x.ndim == 3:
            q, _ = both(q, x, cos, sin)
        return q + both(x, x, cos, sin)[0]


@pytest.mark.parametrize("cls", [Kept, Overwritten, Looped, Frozen, OneBranch])
def test_norm_whose_result_may_go_elsewhere_is_not_joined(cls, programs):
    stock = cls()
    ours, report = patched_copy(stock)
    assert report.swapped[""] == "rope"
    assert_same_function(ours, stock, *heads())
    assert set(programs) == {"rms_norm", "rope"}


class Hidden(Attention):
    def __init__(self):
        super().__init__()
        self.k = nn.ReLU(inplace=True)

    def forward(self, x, cos, sin):
        q = self.first(x)
        k = self.k(x)
        return both(q, k, cos, sin)[0]


class HiddenBeforeATranspose(Hidden):
    def forward(self, x, cos, sin):
        q = self.first(x)
        k = self.k(x)
        return both(q.transpose(1, 2), k.transpose(1, 2), cos, sin, 2)[0]


class HiddenInAFunction(Hidden):
    def forward(self, x, cos, sin):
        q = self.first(x)
        k = nn.functional.relu(x, True)
        return both(q, k, cos, sin)[0]


class HiddenInAHook(Hidden):
    def __init__(self):
        super().__init__()
        self.k = nn.Linear(8, 8)
        self.k.register_forward_pre_hook(lambda _, args: args[0].relu_())


class HiddenAfterTheScale(Hidden):
    def forward(self, x, cos, sin):
        scale = x.clone()
        return self.first(x) * scale + self.k(scale)


@pytest.mark.parametrize(
    "cls", [Hidden, HiddenBeforeATranspose, HiddenInAFunction, HiddenInAHook, HiddenAfterTheScale]
)
def test_unforeseen_write_while_a_norm_is_pending(cls):
    """It is an error. Under inference mode it could not be seen, so the norm does not wait."""
    stock, (x, *tables) = cls(), heads()
    (ours, report), x = patched_copy(stock), x.contiguous()
    assert "joined to first" in report.swapped[""]
    with pytest.raises(RuntimeError, match=r"changed in place.*exclude"):
        ours(x.clone(), *tables)
    with torch.inference_mode():
        assert_close(ours(x.clone(), *tables), stock(x.clone(), *tables))


def test_source_that_has_changed_proves_nothing(tmp_path):
    source = "def forward(self, x, cos, sin):\n    return both(self.first(x){}, x, cos, sin)[0]\n"
    for name, swapped in (("", "rope, joined to first"), (".sin()", "rope")):
        (file := tmp_path / f"model{name}.py").write_text(source.format(""))
        exec(compile(source.format(name), file, "exec"), scope := {"both": both})
        assert patch(type("Loaded", (Attention,), {"forward": scope["forward"]})()).swapped[""] == swapped


def doubled(forward):
    @functools.wraps(forward)
    def wrapper(self, *args, **kwargs):
        return 2 * forward(self, *args, **kwargs)

    return wrapper


def test_decorators_still_run(programs):
    stock = type("Decorated", (Attention,), {"forward": doubled(doubled(Attention.forward))})()
    assert_same_function(patched_copy(stock)[0], stock, *tokens())
    assert programs == ["rms_norm rope"] * 2


class Processor:
    def __call__(self, x, cos, sin):
        self.last = type(self)
        return plain(x, cos, sin)


class Delegating(nn.Module):
    """As the attention of diffusers."""

    def __init__(self):
        super().__init__()
        self.processor = Processor()

    def forward(self, x, cos, sin):
        return self.processor(x, cos, sin) if self.processor.__class__ is Processor else self.processor(x)


def test_rope_in_a_processor(programs):
    stock, inputs = Delegating(), heads()
    ours, report = patched_copy(stock)
    assert report.swapped == {"": "rope"}
    assert_same_function(ours, stock, *inputs)
    assert programs == ["rope"] and ours.processor.last is Processor
    ours.processor = torch.neg
    assert torch.equal(ours(*inputs), -inputs[0])


@pytest.mark.parametrize("clone", [copy.deepcopy, lambda model: pickle.loads(pickle.dumps(model))])
def test_copies_and_undo(clone, programs):
    stock, inputs = Attention(), tokens()
    ours, report = patched_copy(stock)
    ours(*inputs)
    twin = clone(ours)
    assert set(patch(twin).skipped.values()) == {"already patched"}
    report.undo()
    assert type(ours) is Attention and torch.equal(ours(*inputs), stock(*inputs))
    assert not any("xnorm" in name for name in vars(Attention))
    assert_same_function(twin, stock, *inputs)
    assert programs == ["rms_norm rope"] * 4


@pytest.mark.parametrize("reentrant", [False, True])
def test_checkpointing(reentrant):
    stock, (x, *tables) = Attention(), tokens()
    ours, _ = patched_copy(stock)
    for model in (ours, stock):
        checkpoint(model, x.requires_grad_(), *tables, use_reentrant=reentrant).square().sum().backward()
    for mine, theirs in zip(ours.parameters(), stock.parameters(), strict=True):
        assert_close(mine.grad, theirs.grad)


@pytest.mark.parametrize("watcher", ["dispatch", "function", "profiler"])
def test_examination_of_a_first_call_is_not_seen(watcher, monkeypatch, programs):
    monkeypatch.setattr(HERE, "turn", lambda x, cos, sin: plain(x, cos, sin))
    (ours, _), inputs, state = patched_copy(Turning()), heads(), torch.get_rng_state()
    first, second = (seen_by(watcher, lambda: ours(*inputs)) for _ in range(2))
    if watcher == "function":  # which also sees sizes being read
        first, second = (
            [op for op in ops if op.__name__ not in ("__get__", "stride")] for ops in (first, second)
        )
    assert first == second and programs == ["rope"] * 2
    assert torch.equal(torch.get_rng_state(), state)


def test_per_sample_gradients(programs):
    stock, (x, *tables) = Attention(), tokens()
    ours, _ = patched_copy(stock)
    losses = [lambda row, m=m: m(row[None], *tables).square().sum() for m in (ours, stock)]
    assert_close(*[torch.func.vmap(torch.func.grad(loss))(x) for loss in losses])
    assert programs == ["rms_norm rope"] * 2


@pytest.mark.sweep
def test_compiles_and_exports():
    stock, inputs = Attention(), tokens()
    ours, _ = patched_copy(stock)
    ours(*inputs)
    assert_same_function(torch.compile(ours, backend="eager", fullgraph=True), stock, *inputs)
    assert_close(torch.export.export(ours, inputs).module()(*inputs), stock(*inputs))
    assert_close(torch.fx.symbolic_trace(patched_copy(Turning())[0])(*(given := heads())), plain(*given))


class Given(nn.Module):
    def __init__(self):
        super().__init__()
        self.norm = Llama()

    def forward(self, x, scale, shift):
        return shift + scale * self.norm(x)


@pytest.mark.parametrize("backend", ["auto", "interpret", pytest.param("triton", marks=pytest.mark.gpu)])
def test_modulation_joins_the_norm(backend, programs):
    device = "cuda" if backend == "triton" else "cpu"
    stock = Given().to(device)
    ours, report = patched_copy(stock, backend=backend)
    assert report.swapped == {"": "scale and shift, joined to norm", "norm": "rms_norm"}
    x, (scale, shift) = (
        torch.randn(3, 3, 16, device=device),
        torch.randn(3, 1, 32, device=device).chunk(2, -1),
    )
    assert_same_function(ours, stock, x, scale, shift)
    assert programs == ["rms_norm scale modulate"]


@pytest.mark.parametrize(
    ("scale", "shift", "steps"),
    [
        ((16,), (3, 3, 16), "rms_norm scale modulate"),
        ((3, 1, 16), (), "rms_norm scale"),
        ((3, 16), (16,), "rms_norm"),
        ((3, 3, 1), (16,), "rms_norm"),
        ((2, 1, 1, 16), (16,), "rms_norm"),
    ],
)
def test_modulation_broadcasts_as_the_original(scale, shift, steps, programs):
    stock = Given()
    ours, _ = patched_copy(stock)
    x, scale, shift = torch.randn(3, 3, 16), torch.randn(scale), torch.randn(shift)
    assert_same_function(ours, stock, x, scale, shift)
    assert programs == [steps]
    for dtypes in ((torch.bfloat16, torch.bfloat16, torch.float32), (torch.half, torch.bfloat16, torch.half)):
        inputs = [a.to(dtype) for a, dtype in zip((x, scale, shift), dtypes, strict=True)]
        assert ours.to(dtypes[0])(*inputs).dtype == stock.to(dtypes[0])(*inputs).dtype
    assert torch.equal(ours(x, 2, 1), 1 + 2 * ours.norm(x))


@needs_torchscript
def test_modulated_norm_can_be_scripted_after_a_call():
    (ours, _), inputs = patched_copy(Given()), torch.randn(3, 2, 16)
    ours.norm = nn.LayerNorm(16)
    y = ours(*inputs)
    assert_close(torch.jit.script(ours)(*inputs), y)


def test_block_with_a_modulated_norm_inside_keeps_its_class():
    class Block(Given):
        def forward(self, x, scale, shift):
            hidden = self.norm(x) * scale + shift
            return x + hidden.sin()

    assert list(patch(Block()).swapped) == ["norm"]


ADAPTIVE = {
    "AdaLayerNorm": ({"embedding_dim": 16, "output_dim": 32, "chunk_dim": 1}, ["x", None, "e"], 1),
    "AdaLayerNormZero": ({"embedding_dim": 16}, ["x", None, None, None, "e"], 1),
    "AdaLayerNormZeroSingle": ({"embedding_dim": 16}, ["x", "e"], 1),
    "AdaLayerNormContinuous": ({"embedding_dim": 16, "conditioning_embedding_dim": 16}, ["x", "e"], 1),
    "SD35AdaLayerNormZeroX": ({"embedding_dim": 16}, ["x", "e"], 2),
    "LuminaRMSNormZero": (
        {"embedding_dim": 16, "norm_eps": 1e-5, "norm_elementwise_affine": True},
        ["x", "e"],
        1,
    ),
    "CogVideoXLayerNormZero": ({"conditioning_dim": 16, "embedding_dim": 16}, ["x", "x", "e"], 2),
    "CogView3PlusAdaLayerNormZeroTextImage": ({"embedding_dim": 16, "dim": 16}, ["x", "x", "e"], 2),
}


@pytest.mark.sweep
@pytest.mark.parametrize("name", ADAPTIVE)
def test_diffusers_adaptive_norms(name, programs):
    options, arguments, count = ADAPTIVE[name]

    class Flat(nn.Sequential):
        def forward(self, x, e):
            y = self[0](*[{"x": x, "e": e}.get(argument) for argument in arguments])
            return torch.cat([part.flatten() for part in (y if isinstance(y, tuple) else [y])])

    stock = Flat(getattr(pytest.importorskip("diffusers.models.normalization"), name)(**options))
    ours, report = patched_copy(stock)
    assert "joined to norm" in report.swapped["0"]
    assert_same_function(ours, stock, torch.randn(3, 3, 16), torch.randn(3, 16))
    assert len(programs) == count and all("norm scale" in steps for steps in programs)
