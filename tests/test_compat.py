"""The drop-in modules, against values worked out in float64."""

import pytest
import torch
import torch.nn.functional as F

from tests.harness import BACKENDS, launches, randn, same_bits
from xnorm_torch import _call
from xnorm_torch.compat import aiter, mamba, trtllm, unsloth

ROWS, WIDTH = 5, 96


@pytest.fixture(params=BACKENDS)
def new(request, monkeypatch):
    """Makes tensors. These modules have no `backend=`, so the choice is made for them."""
    monkeypatch.setattr(_call, "_resolve", lambda *_: request.param)
    monkeypatch.setattr(_call, "_ready", type(_call._ready)())
    seeds = iter(range(100))
    return lambda *shape, **options: randn(*shape, backend=request.param, seed=next(seeds), **options)


def close(got, expected):
    torch.testing.assert_close(got.double(), expected.double(), rtol=1e-5, atol=1e-5)


def normalise(h, size, centred, eps):
    groups = h.double().unflatten(-1, (-1, size))
    mean = groups.mean(-1, keepdim=True) * centred
    rstd = ((groups - mean).square().mean(-1, keepdim=True) + eps).rsqrt()
    return ((groups - mean) * rstd).flatten(-2), mean[..., 0], rstd[..., 0]


def assert_quantised(values, scale, v, limit):
    close(scale, v.abs().amax(-1) / limit)
    step = scale[:, None] * (1 if limit == 127 else 32)
    assert ((values.double() * scale[:, None] - v).abs() <= 0.501 * step).all()


@pytest.mark.parametrize("rms", [False, True])
@pytest.mark.parametrize("norm_first", [False, True])
def test_mamba(norm_first, rms, new):
    x, z, w, b = arrays = [new(*shape, grad=True) for shape in [(ROWS, WIDTH)] * 2 + [(WIDTH,)] * 2]
    dy, gate = new(ROWS, WIDTH), F.silu(z.double())
    normal, mean, rstd = normalise(x * (1 if norm_first else gate), 32, not rms, 1e-3)
    y = (normal * w + b) * (gate if norm_first else 1)
    dx, dz, dw, db = torch.autograd.grad(y, arrays, dy.double())
    options = {"group_size": 32, "norm_before_gate": norm_first}
    close(mamba.layernorm_fn(x, w, b, z, 1e-3, is_rms_norm=rms, **options), y)
    if rms:
        close(mamba.rmsnorm_fn(x, w, b, z, 1e-3, **options), y)
        close(mamba.rms_norm_ref(x, w, b, z, 1e-3, **options), y)

    fused = new(ROWS, 3 * WIDTH)
    out, again, dz_view = fused.chunk(3, -1)
    got, got_mean, got_rstd = mamba._layer_norm_fwd(x, w, b, 1e-3, z, out, is_rms_norm=rms, **options)
    assert got is out and (got_mean is None) == rms
    close(got_rstd, rstd.T.flatten())
    close(mean.T.flatten() if rms else got_mean, mean.T.flatten())
    options.update(is_rms_norm=rms, recompute_output=True, dz=dz_view, out=again)
    gradients = mamba._layer_norm_bwd(dy, x, w, b, 1e-3, got_mean, got_rstd, z, **options)
    assert gradients[3] is dz_view and gradients[4] is again and same_bits(again, out)
    for got, expected in zip(gradients, (dx, dw, db, dz, y), strict=True):
        close(got, expected)


def test_mamba_without_gate_or_bias_and_past_64_kb(new):
    x, w = new(1, 20000), new(20000)
    y, mean, rstd = mamba._layer_norm_fwd(x, w, None, 1e-6)
    close(y, normalise(x, 20000, True, 1e-6)[0] * w)
    dx, dw, db, dz = mamba._layer_norm_bwd(x, x, w, None, 1e-6, mean, rstd)
    assert (dx.shape, db, dz) == (x.shape, None, None)
    close(dw, (x * normalise(x, 20000, True, 1e-6)[0])[0])
    with pytest.raises(ValueError, match=r"rstd must have shape \(1,\), got \(20000,\)"):
        mamba._layer_norm_bwd(x, x, w, None, 1e-6, mean, w)


def test_mambas_backward_in_float64():
    x, dy = (1e6 + torch.randn(3, 16, dtype=torch.float64)).requires_grad_(), torch.randn(3, 16).double()
    _, mean, rstd = mamba._layer_norm_fwd(x, None, None, 1e-5)
    dx = mamba._layer_norm_bwd(dy, x, None, None, 1e-5, mean, rstd)[0]
    assert (dx - torch.autograd.grad(F.layer_norm(x, (16,)), x, dy)[0]).abs().max() < 1e-6


def test_mambas_layer_defaults():
    kinds = (mamba.LayerNorm, mamba.RMSNorm, mamba.LayerNormGated, mamba.RMSNormGated)
    assert [kind(8).norm_before_gate for kind in kinds] == [True, True, True, False]
    assert [kind(8).bias is None for kind in kinds] == [False, True, False, True]


def test_aiter_with_gradients(new):
    x, r, w, b, xb = arrays = [new(*shape, grad=True) for shape in [(ROWS, WIDTH)] * 2 + [(WIDTH,)] * 3]
    close(aiter.layer_norm(x, w, b, x_bias=xb), normalise(x + xb, WIDTH, True, 1e-5)[0] * w + b)
    h = x.double() + xb + r
    y = normalise(h, WIDTH, True, 1e-4)[0] * w + b
    expected = torch.autograd.grad((y * h).sum(), arrays)

    out, residual_out = new(ROWS, WIDTH), new(ROWS, WIDTH)
    for _ in range(2):  # the same buffers, step after step
        assert aiter.layernorm2d_fwd_with_add(out, x, r, residual_out, w, b, 1e-4, xb) is out
        for got, gradient in zip(
            torch.autograd.grad((out * residual_out).sum(), arrays), expected, strict=True
        ):
            close(got, gradient)
    with torch.no_grad():
        aiter.layernorm2d_fwd_with_add(out.zero_(), x, r, residual_out.zero_(), w, b, 1e-4, xb)
    close(out, y)
    close(residual_out, h)


@pytest.mark.parametrize(("dtype", "limit"), [(torch.int8, 127), (torch.float8_e4m3fn, 448)])
@pytest.mark.parametrize("smooth", [False, True])
@pytest.mark.parametrize("add", [False, True])
def test_aiter_quantised(add, smooth, dtype, limit, new):
    x, r, w, b, xb, xscale = new(ROWS, WIDTH), new(ROWS, WIDTH), *(new(WIDTH, grad=True) for _ in range(4))
    out, residual_out, yscale = new(ROWS, WIDTH, dtype=dtype), new(ROWS, WIDTH), new(ROWS)
    function = getattr(aiter, f"layernorm2d_fwd_with_{'add_' * add}{'smooth' if smooth else 'dynamic'}quant")
    function(out, x, *(r, residual_out) * add, *(xscale,) * smooth, yscale, w, b, x_bias=xb)
    h = x.double() + xb + r * add
    assert_quantised(
        out, yscale, (normalise(h, WIDTH, True, 1e-5)[0] * w + b) * (xscale if smooth else 1), limit
    )
    if add:
        close(residual_out, h)


def test_trtllm(new):
    x, gamma, beta = new(ROWS, WIDTH), new(WIDTH), new(WIDTH)
    y = normalise(x, WIDTH, False, 1e-6)[0] * gamma + beta
    out, scale, total = trtllm.general_rms_norm(x, gamma, beta, clamp=(-1, 1), with_sum=True)
    assert scale is None
    close(out, y)
    close(total, y.sum(-1, keepdim=True))

    bounds = torch.tensor([-1.0, 2.0], device=x.device)
    out, scale, total = trtllm.general_rms_norm(
        x, gamma, beta, quant_dtype=torch.int8, clamp=bounds, with_sum=True
    )
    assert_quantised(out, scale[:, 0], y.clamp(-1, 2), 127)
    close(total, y.clamp(-1, 2).sum(-1, keepdim=True))

    out, scale, total = trtllm.general_rms_norm(x, gamma, beta, quant_dtype=torch.int8, scale=bounds[1:] * 20)
    assert scale is None and total is None and torch.equal(out.double(), (y * 40).round().clamp(-128, 127))
    _, scale, _ = trtllm.general_rms_norm(x * 0, gamma, quant_dtype=torch.float8_e4m3fn, fp8_rowwise=True)
    assert (scale == 1 / (448 * 512)).all()


@pytest.mark.parametrize(("name", "approximate"), [("exact", "none"), ("approx", "tanh")])
def test_unsloth(name, approximate, new):
    dw, e, g = arrays = [new(2, ROWS, WIDTH) for _ in range(3)]
    gate = e.double().requires_grad_()
    f = F.gelu(gate, approximate=approximate)
    expected = [f * g, dw * f, torch.autograd.grad(f, gate, dw.double() * g)[0]]
    close(getattr(unsloth, f"geglu_{name}_forward_kernel")(e, g), expected[0])

    def allocations():
        return torch.cuda.memory_stats()["allocation.all.allocated"] if dw.is_cuda else 0

    before = allocations()
    with launches() as seen:
        results = getattr(unsloth, f"geglu_{name}_backward_kernel")(dw, e, g)
    assert allocations() == before and seen in ([], ["glu_backward"])
    for got, buffer, value in zip(results, arrays, expected, strict=True):
        assert got is buffer
        close(got, value)
