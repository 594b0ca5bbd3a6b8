"""`out=`, `residual_out=` and `scale_out=`, and quantised outputs as matmul operands."""

import jax
import pytest
import torch
from torch.utils.flop_counter import FlopCounterMode

import xnorm_jax
import xnorm_torch
from tests.cases import LAYOUTS
from tests.harness import BACKENDS, KERNELS, launches, lay_out, randn, same_bits
from xnorm import Quant

every_backend = pytest.mark.parametrize("backend", BACKENDS)


@every_backend
@pytest.mark.parametrize("layout", LAYOUTS)
def test_buffers_of_any_layout(layout, backend):
    x, r = (randn(2, 3, 64, backend=backend, seed=seed) for seed in (0, 1))
    options = {"quant": Quant("int8", group_size=16), "backend": backend}
    q, total = xnorm_torch.add_layer_norm(x, r, **options)
    out, residual_out, scale_out = (lay_out(torch.zeros_like(a), layout) for a in (q.values, total, q.scale))
    got = xnorm_torch.add_layer_norm(x, r, **options, out=out, residual_out=residual_out, scale_out=scale_out)
    assert got[0].values is out and got[0].scale is scale_out and got[1] is residual_out
    assert same_bits(residual_out, total) and (out - q.values).abs().max() <= 1
    torch.testing.assert_close(scale_out, q.scale)


@every_backend
@pytest.mark.parametrize("width", [8, 768, 40000, 140000])
@pytest.mark.parametrize("swapped", [False, True])
def test_in_place(swapped, width, backend):
    x, r = (randn(2, width, backend=backend, dtype=torch.bfloat16, seed=seed) for seed in (0, 1))
    expected = xnorm_torch.add_rms_norm(x, r, backend=backend)
    out, residual_out = (r, x) if swapped else (x, r)
    xnorm_torch.add_rms_norm(x, r, out=out, residual_out=residual_out, backend=backend)
    assert same_bits(out, expected[0]) and same_bits(residual_out, expected[1])


@every_backend
def test_a_glu_in_place_and_beside_its_input(backend):
    fused = randn(3, 3 * 32, backend=backend)
    gate, up, spare = fused.chunk(3, -1)
    expected = xnorm_torch.swiglu(gate, up, backend=backend)
    assert same_bits(xnorm_torch.swiglu(gate, up, out=spare, backend=backend), expected)
    assert same_bits(xnorm_torch.swiglu(gate, up, out=gate, backend=backend), expected)


@every_backend
def test_a_static_scale_comes_back(backend):
    x, scale_out = randn(3, 8, backend=backend), randn(1, backend=backend)
    given = torch.full((1, 1), 0.25, dtype=torch.bfloat16, device=x.device)
    q = xnorm_torch.rms_norm(x, quant=Quant("int8", scale=given), backend=backend)
    assert same_bits(q.scale, given.float())
    changing = given.float()
    kept = xnorm_torch.rms_norm(x, quant=Quant("int8", scale=changing), backend=backend).scale
    assert changing.mul_(2) == 0.5 and kept == 0.25
    by_number = xnorm_torch.rms_norm(x, quant=Quant("int8", scale=0.25), scale_out=scale_out, backend=backend)
    assert scale_out == 0.25 and same_bits(by_number.values, q.values)


@every_backend
def test_bad_buffers_are_refused_and_left_alone(backend):
    memory, spare = randn(5, 8, backend=backend), randn(4, 8, backend=backend)
    before, x = (memory.clone(), spare.clone()), memory[:4]
    for options, kind, message in [
        ({"out": memory[1:]}, ValueError, "out overlaps x"),
        ({"out": spare, "residual_out": spare}, ValueError, "(residual_)?out overlaps"),
        ({"out": x, "weight": x[0]}, ValueError, "out overlaps weight"),
        ({"out": spare[:1].expand(4, 8)}, ValueError, "out must not overlap itself"),
        ({"out": spare[:3]}, ValueError, r"out must have shape \(4, 8\), got \(3, 8\)"),
        ({"out": spare.half()}, TypeError, "out must have dtype float32, got float16"),
        ({"out": spare.to("meta")}, ValueError, "out must be on the inputs' device"),
        ({"out": spare, "scale_out": spare}, ValueError, "scale_out was given, but expected only with quant"),
        ({"out": spare, "weight": randn(8, backend=backend, grad=True)}, ValueError, "without gradients"),
    ]:
        with pytest.raises(kind, match=message):
            xnorm_torch.add_rms_norm(x, None, **options, backend=backend)
    assert all(map(same_bits, (memory, spare), before))


def test_overlaps_are_refused_under_tracers_too():
    x, out = torch.ones(5, 8), torch.ones(5, 8)
    with FlopCounterMode(display=False), pytest.raises(ValueError, match="out overlaps x"):
        xnorm_torch.rms_norm(x[:4], out=x[1:])
    with pytest.raises(ValueError, match="out overlaps residual_out"):
        torch.compile(lambda: xnorm_torch.add_rms_norm(x, x, out=out, residual_out=out), backend="eager")()


@every_backend
def test_autograd_sees_a_buffer_change(backend):
    x, w = randn(2, 8, backend=backend), randn(8, backend=backend, grad=True)
    loss = (x * w).sum()
    xnorm_torch.rms_norm(x, out=x, backend=backend)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        loss.backward()


@every_backend
def test_column_major_scales(backend):
    x = randn(2, 3, 256, backend=backend)
    rows, columns = (
        xnorm_torch.rms_norm(x, quant=Quant("int8", group_size=64, column_major=flag), backend=backend).scale
        for flag in (False, True)
    )
    assert columns.stride() == (3, 1, 6) and same_bits(rows, columns)


@pytest.mark.parametrize("backend", KERNELS)
@pytest.mark.parametrize("quant_group", [None, 96, 128, 20])
def test_quantising_takes_one_launch(quant_group, backend):
    x, quant = (
        randn(2, 1920, backend=backend),
        Quant("int8", group_size=quant_group, with_sum=True, clamp=(-1, 1)),
    )
    with launches() as seen:
        xnorm_torch.rms_norm_gated(x, x[0], x, group_size=96, quant=quant, backend=backend)
    assert seen == ["forward"]


@pytest.mark.gpu
def test_quantising_does_not_wait_for_the_device():
    x = randn(8, 256, backend="triton")
    quants = [
        Quant("int8", scale=scale, clamp=clamp) for scale, clamp in ((0.5, (-1, 1)), (x[0, :1], x[1, :2]))
    ]
    torch.cuda.set_sync_debug_mode("error")
    try:
        results = [xnorm_torch.rms_norm(x, quant=quant) for quant in quants]
    finally:
        torch.cuda.set_sync_debug_mode("default")
    assert [q.scale.item() for q in results] == [0.5, x[0, 0].item()]


def assert_is_the_product(got, q, weight):
    scale = q.scale.repeat_interleave(q.values.shape[-1] // q.scale.shape[-1], -1)
    expected = (q.values.double() * scale) @ weight.double().T
    assert (got - expected).norm() < 2**-8 * expected.norm()  # a bf16 rounding


@pytest.mark.gpu
@pytest.mark.parametrize("group_size", [None, 128])
def test_fp8_feeds_scaled_mm(group_size):
    if torch.cuda.get_device_capability() != (9, 0):
        pytest.skip("needs a Hopper GPU")
    x, weight = (
        randn(256, 512, backend="triton"),
        randn(512, 512, backend="triton", dtype=torch.float8_e4m3fn),
    )
    q = xnorm_torch.rms_norm(x, quant=Quant("float8_e4m3fn", group_size=group_size, column_major=True))
    ones = torch.ones(1, 512, device="cuda") if group_size is None else torch.ones(4, 4, device="cuda").T
    assert_is_the_product(
        torch._scaled_mm(q.values, weight.T, q.scale, ones, out_dtype=torch.bfloat16), q, weight
    )


@pytest.mark.gpu
def test_int8_feeds_int_mm():
    x, weight = randn(256, 512, backend="triton"), (randn(128, 512, backend="triton") * 20).to(torch.int8)
    q = xnorm_torch.layer_norm(x, quant=Quant("int8"))
    assert_is_the_product(torch._int_mm(q.values, weight.T) * q.scale, q, weight)


@pytest.mark.gpu
def test_fp8_feeds_dot_general():
    x, weight = (
        randn(256, 512, backend="triton"),
        randn(128, 512, backend="triton", dtype=torch.float8_e4m3fn),
    )

    @jax.jit
    def block(x, weight):
        q = xnorm_jax.rms_norm(x, quant=Quant("float8_e4m3fn"))
        axes = (((1,), (1,)), ((), ()))
        return jax.lax.dot_general(q.values, weight, axes, preferred_element_type="float32") * q.scale, q

    assert_is_the_product(*xnorm_torch.from_jax(block(*xnorm_jax.from_torch((x, weight)))), weight)
