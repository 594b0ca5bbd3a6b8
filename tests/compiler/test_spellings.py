"""The usual ways to write each chain are fused, and near misses are not."""

import pytest
import torch
from torch._subclasses import FakeTensorMode
from torch.fx.experimental.symbolic_shapes import ShapeEnv
from torch.nn import functional as F

import xnorm
import xnorm_torch
from xnorm._recognise import find
from xnorm._steps.affine import Affine
from xnorm._steps.normalise import Normalise
from xnorm._steps.store import Store
from xnorm_torch._compiler.internals import clamp_passes_at_limit
from xnorm_torch._compiler.reader import Reading

from .common import arrays, check, jobs, rms, run, turn, wide

B, S, H, D = 2, 3, 2, 8
X, HEADS = (B, S, D), (B, S, H, D)


def cases(names, table):
    return pytest.mark.parametrize(names, table.values(), ids=table)


def centred(x):
    return x - x.mean(-1, keepdim=True)


def by_var_mean(x, w, b):
    variance, mean = torch.var_mean(x, -1, keepdim=True, correction=0)
    return (x - mean) * (variance + 1e-5).rsqrt() * w + b


NORMS = {
    "llama": (lambda x, w, b: w * rms(wide(x)).to(x.dtype), "rms_norm"),
    "gemma": (lambda x, w, b: (rms(wide(x)) * (1 + wide(w))).type_as(x), "rms_norm"),
    "divided": (lambda x, w, b: x / ((x * x).sum(-1, keepdim=True) / D + 1e-5).sqrt() * w, "rms_norm"),
    "power": (lambda x, w, b: x * (x.square().mean(-1) + 1e-5).unsqueeze(-1) ** -0.5, "rms_norm"),
    "rms_norm": (lambda x, w, b: F.rms_norm(x, (D,), w), "rms_norm"),
    "layer_norm": (lambda x, w, b: F.layer_norm(x, (D,), w, b), "layer_norm"),
    "two_axes": (lambda x, w, b: F.layer_norm(x, (S, D)), "layer_norm"),
    "by_hand": (lambda x, w, b: rms(centred(x)) * w + b, "layer_norm"),
    "var_mean": (by_var_mean, "layer_norm"),
    "l2": (lambda x, w, b: x * ((x * x).sum(-1, keepdim=True) + 1e-6).rsqrt(), "l2_norm"),
    "groups": (lambda x, w, b: rms(x.view(B, S, 2, 4)).view(X) * w, "rms_norm"),
    "gated": (lambda x, w, b: rms(x) * w * F.silu(x.cos()), "rms_norm gate"),
    "multiplied": (lambda x, w, b: rms(x * 3) * w / 4, "multiply rms_norm multiply"),
    "divisor": (lambda x, w, b: torch.div(2, rms(x.exp())), "rms_norm"),
}


@cases(("function", "steps"), NORMS)
def test_norms(function, steps):
    check(function, *arrays(X, D, D), fused=[steps])


@pytest.mark.parametrize("name", ["llama", "gemma", "layer_norm"])
def test_norms_in_bf16(name):
    function, steps = NORMS[name]
    assert run(function, *arrays(X, D, D, dtype=torch.bfloat16)) == [steps]


def test_a_cast_to_fp8_only_ends_the_chain():
    (x,) = arrays(X)
    assert run(lambda x: rms(x).to(torch.float8_e5m2).to(x.dtype), x.detach()) == ["rms_norm"]


def by_strided_slices(x, cos, sin):
    a, b = x[..., ::2], x[..., 1::2]
    return torch.stack((a * cos - b * sin, a * sin + b * cos), -1).flatten(-2)


def by_split(x, cos, sin):
    a, b = x.split(D // 2, -1)
    return torch.cat((a * cos - b * sin, b * cos + a * sin), -1)


def by_unbind(x, cos, sin):
    a, b = x.reshape(B, S, H, -1, 2).unbind(-1)
    return x * cos + torch.stack((-b, a), -1).flatten(3) * sin


def by_writes(x, cos, sin):
    a, b = x.unflatten(-1, (-1, 2)).unbind(-1)
    cos, sin, out = cos[..., 0::2], sin[..., 1::2], torch.empty_like(x)
    out[..., 0::2] = a * cos - b * sin
    out[..., 1::2] = a * sin + b * cos
    return out


def by_complex_numbers(x, cos, sin):
    numbers = torch.view_as_complex(x.reshape(B, S, H, -1, 2))
    return torch.view_as_real(numbers * torch.complex(cos, sin)).flatten(3)


def partial(x, cos, sin):
    turned, rest = x[..., : D // 2], x[..., D // 2 :]
    return torch.cat((turned * cos + turn(turned) * sin, rest), -1)


def transposed(x, cos, sin):
    x, cos, sin = (a.transpose(1, 2) for a in (x, cos, sin))
    return x * cos + turn(x) * sin


ROPES = {
    "halves": (lambda x, cos, sin: x * cos + turn(x) * sin, D),
    **{function.__name__: (function, D) for function in (transposed, by_unbind, by_writes)},
    **{function.__name__: (function, D // 2) for function in (by_split, by_strided_slices, partial)},
    "by_complex_numbers": (by_complex_numbers, D // 2),
}


@cases(("rope", "length"), ROPES)
def test_ropes_alone_and_after_a_norm(rope, length):
    def function(q, k, w, cos, sin):
        return rope(rms(q) * w, cos, sin), rope(k, cos, sin)

    table = (1, S, 1, length)
    check(function, *arrays(HEADS, HEADS, D, table, table), fused=["rms_norm rope", "rope"])


def test_a_rope_on_some_tokens_is_not_also_a_near_miss():
    def function(x, cos, sin):
        first, rest = x[:, :1], x[:, 1:]
        return torch.cat((first, rest * cos + turn(rest) * sin), 1)

    given = arrays(X, (S - 1, D), (S - 1, D))
    check(function, *given, fused=["rope"])
    assert not xnorm_torch.explain(function, *given).left


def packed(x):
    gate, up = x.chunk(2, -1)
    return F.silu(gate) * up


def gpt_oss(x):
    gate, up = x[..., ::2].clamp(max=1), x[..., 1::2].clamp(-1, 1)
    return (up + 1) * (gate * torch.sigmoid(gate * 1.702))


GLUS = {
    "two": (lambda x, u, w, b: F.silu(x) * u, "swiglu"),
    "by_hand": (lambda x, u, w, b: u * (x * x.sigmoid()), "swiglu"),
    "gelu": (lambda x, u, w, b: F.gelu(x, approximate="tanh") * u, "geglu"),
    "packed": (lambda x, u, w, b: packed(x), "swiglu"),
    "packed_with_bias": (lambda x, u, w, b: packed(F.linear(x, w, b)), "swiglu"),
    "two_biases": (lambda x, u, w, b: F.gelu(F.linear(x, w, b)) * F.linear(u, w, b), "geglu"),
    "interleaved": (lambda x, u, w, b: F.silu((h := x + b)[..., ::2]) * h[..., 1::2], "swiglu"),
    "bias_and_gelu": (lambda x, u, w, b: F.gelu(F.linear(x, w, b)), "bias gelu"),
}


@cases(("function", "steps"), GLUS)
def test_glus(function, steps):
    check(function, *arrays(X, X, (D, D), D), fused=[steps])


LIMITED = {
    "interleaved": (lambda x, u, b: gpt_oss(x + b), "glu"),
    "limit_after": (lambda x, u, b: F.silu(x).clamp(max=0.5) * u.clamp(-0.5, 0.5), "swiglu"),
}


@cases(("function", "steps"), LIMITED)
def test_glus_with_limits(function, steps):
    """Where PyTorch's clamp has another gradient at a limit than ours, it is fused only for inference."""
    given = arrays(X, X, D)
    check(function, *[a.detach() for a in given], fused=[steps])
    assert run(function, *given) == [steps] * clamp_passes_at_limit()


@pytest.mark.parametrize("limited", [lambda x: x.clamp(max=1), lambda x: torch.minimum(x, x.new_ones(()))])
def test_a_limit_keeps_its_own_gradient(limited):
    gate, up = (a.detach().round().requires_grad_() for a in arrays(X, X))
    assert (gate == 1).any() and (up.abs() == 1).any()
    run(lambda gate, up: F.silu(limited(gate)) * up.clamp(-1, 1), gate, up)


@pytest.mark.parametrize(
    ("gate", "up"), [((None, 1), (None, 1)), ((None, 1), (-0.5, 0.5)), ((-1, 1), (-1, 1))], ids=str
)
def test_limits_that_are_not_a_glu_s(gate, up):
    run(lambda x, u: F.silu(x.clamp(*gate)) * u.clamp(*up), *[2 * a.detach() for a in arrays(X, X)])


def dit(x, r, w, six):
    shift, scale, gate = six[:, None].chunk(6, -1)[:3]
    h = r + gate * x
    return F.layer_norm(h, (D,)) * (1 + scale) + shift, h


def layer_scale_and_drop_path(x, r, w, six):
    h = r + x * w * six[:, :1, None]
    return F.layer_norm(h, (D,), w, w), h


def gemma(x, r, w, six):
    h = r + rms(x) * (1 + w)
    return rms(h) * w, h


def sum_used_first(x, r, w, six):
    early = (h := x + r).sin()
    return rms(h) * w, early


def weight_made_late(x, r, w, six):
    early = (h := x + r).sin()
    return rms(h) * early


RESIDUALS = {
    "dit": (dit, ["scale add layer_norm modulate"]),
    "layer_scale_and_drop_path": (layer_scale_and_drop_path, ["scale scale add layer_norm"]),
    "gemma": (gemma, ["rms_norm add rms_norm"]),
    "post_norm": (lambda x, r, w, six: F.layer_norm(x + r, (D,), w), ["add layer_norm"]),
    "trailing_add": (lambda x, r, w, six: r + rms(x) * w, ["rms_norm add"]),
    "adds_its_own_input": (lambda x, r, w, six: x + rms(x), ["rms_norm add"]),
    "sum_used_first": (sum_used_first, ["add rms_norm"]),
    "weight_made_late": (weight_made_late, ["rms_norm scale"]),
}


@cases(("function", "fused"), RESIDUALS)
def test_residuals_and_modulation(function, fused):
    check(function, *arrays(X, X, D, (B, 6 * D)), fused=fused)


def test_a_trained_weight_gives_no_gradient_to_a_frozen_sum():
    x, r, w = arrays(X, X, D)
    assert run(lambda x, r, w: (rms(h := x + r) * w, h), x.detach(), r.detach(), w) == ["add rms_norm"]


def test_a_trained_scale_after_a_frozen_one():
    x, r, w, keep = arrays(X, X, D, (B, 1, 1))
    assert run(lambda x, r, w, keep: rms(r + x * keep * w), x, r, w, keep.detach()) == [
        "scale scale add rms_norm"
    ]


@pytest.mark.parametrize(("readers", "gradients"), [(2, 2), (6, 4)])
def test_the_backward_kernel_adds_up_the_gradients_of_several_readers(readers, gradients):
    def function(x, r, w, *matrices):
        y = rms(x) * w + r
        return [y @ matrix for matrix in matrices]

    launch, counts = xnorm_torch._op.launch, []
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(
            xnorm_torch._op, "launch", lambda *a: counts.append(str([*a[2]]).count("d_y")) or launch(*a)
        )
        assert run(function, *arrays(X, X, D, *[(D, D)] * readers)) == ["rms_norm add"]
    assert counts == [0, gradients]


def test_a_view_of_y_that_is_returned_can_be_written_to():
    def function(x):
        y = rms(x)
        return y.view(-1, D), y.sin()

    with jobs() as seen:
        rows, _ = torch.compile(function, backend="xnorm", options={"xnorm.backend": "interpret"})(*arrays(X))
    assert seen and rows.add_(1).requires_grad


@pytest.mark.parametrize("shape", [(4,), (4, 1), (4, 4), (4, 1, 1), (4, 1, 4), (1, 4, 1), ()])
def test_square_shapes_are_not_mistaken_for_each_other(shape):
    def function(x, a):
        return rms(x) * a + a, (rms(x.transpose(0, 2)) * a).transpose(1, 2) * (1 + a)

    assert sum("rms_norm" in steps for steps in run(function, *arrays((4, 4, 4), shape))) == 2


@pytest.mark.parametrize("shape", [(1, 1, D), (1, S, D), (B, 1, D)])
def test_a_batch_or_a_sequence_of_one(shape):
    def function(x, r, w, matrix, scale, cos):
        h = r + F.linear(x, matrix, w)
        y = rms(h) * w * (1 + scale)
        return y * cos + turn(y) * cos.flip(-1), h

    given = arrays(shape, shape, D, (D, D), (shape[0], 1, D), shape[1:])
    assert run(function, *given) == ["bias add rms_norm modulate rope"]


def test_no_rows():
    assert run(rms, *arrays((0, D))) == []


def statistic_used(x, cos, sin):
    rstd = torch.rsqrt(x.pow(2).mean(-1, keepdim=True) + 1e-5)
    return x * rstd, rstd


def turn_used(x, cos, sin):
    return x * cos + (turned := turn(x)) * sin, turned


NEAR_MISSES = {
    "another_axis": (lambda x, *_: x * (x.square().mean(1, keepdim=True) + 1e-5).rsqrt(), "another axis"),
    "eps_outside": (lambda x, *_: x / (x.square().mean(-1, keepdim=True).sqrt() + 0.1), "outside the root"),
    "unbiased": (lambda x, *_: centred(x) / (x.var(-1, keepdim=True) + 0.1).sqrt(), "another formula"),
    "l1_norm": (lambda x, *_: x / x.norm(1, -1, keepdim=True), None),
    "no_keepdim": (lambda x, *_: x * (x.square().mean(-1) + 1e-5).rsqrt(), "not as a norm does"),
    "anothers_statistic": (lambda x, *_: x * (x.cos().square().mean(-1, True) + 1).rsqrt(), "root of a mean"),
    "flipped_sign": (lambda x, cos, sin: x * cos - turn(x) * sin, "not as a rope does"),
    "no_sign": (lambda x, cos, sin: x * cos + x.roll(2, -1) * sin, "not as a rope does"),
    "float64": (lambda x, *_: rms(x.double()).to(x.dtype), "float64"),
    "statistic_used": (statistic_used, "other code uses"),
    "turn_used": (turn_used, "other code uses"),
    "halves_of_a_glu": (lambda x, *_: F.glu(x), "inside another op"),
    "plain_activation": (lambda x, *_: F.gelu(x), "plain activation"),
}


@cases(("function", "reason"), NEAR_MISSES)
def test_near_misses(function, reason):
    check(function, *arrays((4, 4, 4), (4, 4), (4, 4)), fused=[], left=reason)


def half(x):
    return x if x.dtype == torch.float64 else x.half()


def sum_rounded_for_the_norm(x, r, w):
    h = x + r
    return rms(wide(half(h))) * w, h


ODD = {
    "one_row": lambda x, r, w: (rms(w + x[0, 0]) * w, F.silu(w) * r[0, 0]),
    "one_column": lambda x, r, w: rms(x[..., :1] + r[..., :1], 0.5) * w,
    "no_axes": lambda x, r, w: rms(x[0, 0, 0]) * F.silu(w[0]) * w[1],
    "mask": lambda x, r, w: rms(x * (r > 0) + r) * (w > 0).long(),
    "expanded": lambda x, r, w: rms(w.expand(X) + r[:1].expand(X)) * x[..., :1].expand(X),
    "result_expanded": lambda x, r, w: (rms(w).expand(X), rms(x[:, :1]) * r),
    "mixed_dtypes": lambda x, r, w: (rms(h := half(x) + r) * half(w), h),
    "sum_rounded_for_the_norm": sum_rounded_for_the_norm,
    "columns_apart": lambda x, r, w: F.layer_norm((x + r).mT, (S,)).mT * w,
    "channels_last": lambda x, r, w: rms(x[None] + 1).to(memory_format=torch.channels_last, copy=True),
    "odd_numbers": lambda x, r, w: rms(x**0 + r) * 0 + (rms(x).abs() / float("inf")).clamp(max=float("inf")),
    "y_is_all_operands": lambda x, r, w: ((y := rms(x)) * y + turn(y) * y, F.linear(y[0], y[1], y[0, :, 0])),
    "branches": lambda x, r, w: torch.cond(w[0] > 0, lambda h: rms(h), lambda h: h.sin(), [rms(x + r)]),
}


@cases("function", ODD)
def test_odd_code(function):
    run(function, *arrays(X, X, D))


OWN = {
    "grows": (lambda x, r, w, o: xnorm_torch.rms_norm(x + r, w, **o) * 2, ["add rms_norm multiply"]),
    "groups": (
        lambda x, r, w, o: xnorm_torch.layer_norm(x, w[:4], group_size=4, **o) + r,
        ["layer_norm add"],
    ),
    "gated": (lambda x, r, w, o: xnorm_torch.rms_norm_gated(x * w, w, r, **o), ["scale rms_norm gate"]),
    "rope": (lambda x, r, w, o: xnorm_torch.rope(rms(x), r, w, **o), ["rms_norm rope"]),
    "stays": (lambda x, r, w, o: xnorm_torch.add_rms_norm(x, r, w, **o), ["add rms_norm"]),
    "glu": (lambda x, r, w, o: rms(xnorm_torch.swiglu(x, r, **o)), ["swiglu", "rms_norm"]),
}


@cases(("function", "fused"), OWN)
def test_our_own_functions(function, fused):
    def on_kernels(x, r, w):
        return function(x, r, w, {"backend": "auto" if x.dtype == torch.float64 else "interpret"})

    given = arrays(X, X, D)
    assert run(on_kernels, *given) == fused
    report = xnorm_torch.explain(function, *given, {})
    assert [" ".join(entry.steps) for entry in report.fused] == fused


def test_explain_lists_our_own_op_that_quantises():
    report = xnorm_torch.explain(lambda x: xnorm_torch.rms_norm(x, quant=xnorm.Quant("int8")), *arrays(X))
    assert [entry.steps for entry in report.fused] == [("rms_norm", "int8")]


@pytest.mark.parametrize("eps", [None, 0.5])
def test_the_op_that_rms_norm_is_on_a_gpu(eps):
    """It is read from a graph of fake tensors, so this needs no GPU."""
    graph = torch.fx.Graph()
    x, w = graph.placeholder("x"), graph.placeholder("w")
    graph.output(y := graph.call_function(torch.rms_norm, (x, (D,), w, eps)))
    with FakeTensorMode(shape_env=ShapeEnv()):
        for statement, shape in ((x, X), (w, D), (y, X)):
            statement.meta["example_value"] = torch.empty(shape, dtype=torch.bfloat16, device="cuda")
    (fusion,) = find(Reading(torch.fx.GraphModule({}, graph), ["cuda"]).graph).fusions
    assert fusion.program.steps[1:] == (Normalise(False, eps or 2**-23), Affine(), Store("bfloat16"))
