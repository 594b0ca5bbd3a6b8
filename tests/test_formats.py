"""`quantize` and `dequantize`, the block formats, tiles and transposed results, to the bit."""

import dataclasses
import pickle
from pathlib import Path

import jax
import numpy as np
import pytest
import torch
from jax.sharding import AxisType, NamedSharding, PartitionSpec
from packaging.version import Version

import xnorm_jax
import xnorm_torch
from tests import number_formats
from tests.compiler.common import INTERPRET, jobs, rms
from tests.fp8.test_compile import QUICK
from tests.fuse.common import count_ops
from tests.harness import (
    BACKENDS,
    FRONTENDS,
    KERNELS,
    device_of,
    guarded,
    launches,
    lay_out,
    randn,
    same_bits,
)
from xnorm import Dropout, Quant, Quantized, Rope
from xnorm._recipes import RECIPES

every_backend = pytest.mark.parametrize("backend", BACKENDS)
on_kernels = pytest.mark.parametrize("backend", KERNELS)
both_frontends = pytest.mark.parametrize("frontend", FRONTENDS)
sweep, FP8 = pytest.mark.sweep, "float8_e4m3fn"

QUANTS = {
    "mxfp8": Quant("mxfp8"),
    "mxfp4-swizzled": Quant("mxfp4", swizzle=True),
    "nvfp4": Quant("nvfp4"),
    "nvfp4-global-swizzled-both": Quant("nvfp4", scale=0.37, swizzle=True, transposed=True),
    "mxfp8-both": Quant("mxfp8", transposed=True, column_major=True),
    "tiles": Quant(FP8, group_size=(128, 128), power_of_two=True),
    "tiles-both": Quant(FP8, group_size=(32, 32), power_of_two=True, transposed=True, column_major=True),
    "groups-both": Quant(FP8, group_size=32, power_of_two=True, transposed=True, column_major=True),
    "rows-both": RECIPES["rowwise"].both,
    "static-both": Quant(FP8, scale=0.25, transposed=True),
}
every_quant = pytest.mark.parametrize("quant", QUANTS.values(), ids=QUANTS)


def wild(*shape, backend, dtype=torch.bfloat16):
    """Sizes that differ by row and by column, with a row of zeros."""
    rows, columns = (2.0 ** (3 * randn(*s, backend=backend, seed=1)) for s in ((*shape[:-1], 1), shape[-1:]))
    x = randn(*shape, backend=backend) * rows * columns
    x.view(-1, shape[-1])[1:2] = 0
    return x.to(dtype)


def to_numpy(array):
    """Of either framework. Anything narrower than fp32 becomes bytes."""
    if isinstance(array, torch.Tensor):
        return (array if array.itemsize == 4 else array.view(torch.uint8)).cpu().numpy()
    return np.asarray(array if array.itemsize == 4 else array.view("uint8"))


def call(frontend, op, *arguments, **options):
    if frontend == "jax":
        arguments = [xnorm_jax.from_torch(a) if isinstance(a, torch.Tensor) else a for a in arguments]
    with guarded():
        return jax.block_until_ready(
            getattr(xnorm_torch if frontend == "torch" else xnorm_jax, op)(*arguments, **options)
        )


def assert_quantised(got, x, quant):
    expected = number_formats.quantised(x.flatten(0, -2).float().cpu().numpy(), quant)
    for one, (values, scales) in zip(got if quant.transposed else [got], expected, strict=True):
        if quant.transposed or x.ndim == 2:
            assert (one.values.shape, one.scale.shape) == (values.shape, scales.shape)
        np.testing.assert_array_equal(to_numpy(one.scale).reshape(scales.shape), scales)
        found = to_numpy(one.values).reshape(values.shape)
        if quant.dtype == FP8:  # these do not keep the sign of a zero
            found, values = (np.where(a == 0x80, 0, a) for a in (found, values))
        np.testing.assert_array_equal(found, values)


@every_backend
@both_frontends
@every_quant
@pytest.mark.parametrize("shape", [(3, 45, 160), pytest.param((256, 384), marks=sweep)], ids=str)
def test_the_bits(shape, quant, frontend, backend):
    x = wild(*shape, backend=backend)
    assert_quantised(call(frontend, "quantize", x, quant, backend=backend), x, quant)


@on_kernels
@pytest.mark.parametrize("name", ["tiles", "tiles-both", "rows-both", "static-both"])
def test_any_width_and_strides_where_no_group_needs_them(name, backend):
    x = lay_out(wild(144, 131, backend=backend, dtype=torch.float32), "sliced")
    assert_quantised(call("torch", "quantize", x, QUANTS[name], backend=backend), x, QUANTS[name])


@on_kernels
@both_frontends
@pytest.mark.parametrize(
    ("name", "shape"),
    [
        ("static-both", (1, 16)),
        ("static-both", (186, 8)),
        ("rows-both", (9, 16)),
        ("mxfp8-both", (8, 32)),
        ("nvfp4-global-swizzled-both", (160, 16)),
    ],
    ids=str,
)
def test_the_transpose_of_narrow_rows(name, shape, frontend, backend):
    x = wild(*shape, backend=backend)
    assert_quantised(call(frontend, "quantize", x, QUANTS[name], backend=backend), x, QUANTS[name])


@on_kernels
@pytest.mark.parametrize("name", ["nvfp4", "mxfp4-swizzled"])
def test_four_bits_in_several_chunks_of_a_row(name, backend):
    x = wild(3, 7200, backend=backend)
    assert_quantised(call("torch", "quantize", x, QUANTS[name], backend=backend), x, QUANTS[name])


@every_backend
@pytest.mark.parametrize("dtype", ["mxfp4", "nvfp4"])
def test_every_tie_of_four_bits_goes_to_the_even_code(dtype, backend):
    x = torch.arange(-48, 48, device=device_of(backend)).view(12, 8) / 8
    x = torch.cat([x, torch.full_like(x, 6)], 1).repeat(1, 2)  # so the scale is 1
    assert_quantised(xnorm_torch.quantize(x, Quant(dtype), backend=backend), x, Quant(dtype))


@every_backend
def test_nvfp4_divides_exactly_by_every_scale(backend):
    """A block has a tie, or a value up to two ulps from it, beside the value that sets the scale."""
    scales = torch.arange(8, 127, dtype=torch.uint8).view(torch.float8_e4m3fn).float()
    ties = torch.tensor([0.25, 0.75, 1.25, 1.75, 2.5, 3.5, 5])
    near = (scales[:, None, None] * ties[:, None]).view(torch.int32) + torch.arange(-2, 3, dtype=torch.int32)
    x = torch.zeros(len(scales), len(ties), 16)
    x[..., 0], x[..., 1:6], x[..., 6:11] = 6 * scales[:, None], near.view(x.dtype), -near.view(x.dtype)
    x, quant = x.flatten(1).to(device_of(backend)), Quant("nvfp4")
    assert_quantised(call("torch", "quantize", x, quant, backend=backend), x, quant)


@every_backend
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32])
@pytest.mark.parametrize("name", ["mxfp8", "mxfp4", "nvfp4", "nvfp4-global"])
def test_the_bits_are_torchao_s(name, dtype, backend):
    mx = pytest.importorskip("torchao.prototype.mx_formats.mx_tensor")
    nv = pytest.importorskip("torchao.prototype.mx_formats.nvfp4_tensor")
    x = wild(*((2048, 4096) if backend == "triton" else (32, 256)), backend=backend, dtype=dtype)
    overall = x.abs().max().float() / (448 * 6) if "global" in name else None
    # From 0.18 on, torchao multiplies by a reciprocal with no global scale too, and so rounds ties otherwise.
    as_global = name == "nvfp4" and Version(pytest.importorskip("torchao").__version__).release >= (0, 18)
    got = xnorm_torch.quantize(x, Quant(name[:5], scale=1.0 if as_global else overall), backend=backend)
    if name.startswith("mx"):
        element = torch.float8_e4m3fn if name == "mxfp8" else torch.float4_e2m1fn_x2
        scale, values = mx.to_mx(x.cpu(), element, 32, mx.ScaleCalculationMode.RCEIL)
    else:
        scale, values = nv.nvfp4_quantize(x.cpu(), 16, None if overall is None else overall.cpu())
    assert same_bits(got.scale.cpu(), scale) and same_bits(got.values.cpu(), values)


@every_backend
@both_frontends
@pytest.mark.parametrize(
    ("dtype", "scales"),
    [("mxfp8", [0, 0, 255, 254]), ("mxfp4", [0, 0, 255, 254]), ("nvfp4", [0x08, 0x08, 0x7F, 0x7E])],
)
def test_zeros_tiny_values_nan_and_infinity(dtype, scales, frontend, backend):
    x = torch.zeros(5, 32, device=device_of(backend))
    x[:, 0] = torch.tensor([0, 2.0**-126, torch.nan, -torch.inf, 3])
    q = call(frontend, "quantize", x, Quant(dtype), backend=backend)
    found = to_numpy(q.scale)[:4, 0]
    assert (found & 0x7F if dtype == "nvfp4" else found).tolist() == scales
    back = to_numpy(call(frontend, "dequantize", q, Quant(dtype), "float32"))
    assert not back[:2].any() and np.isnan(back[2, :16]).all() and back[4, 0] == 3
    assert back[3, 0] == (-448 * 6 if dtype == "nvfp4" else -np.inf)


@pytest.mark.parametrize(
    ("name", "frontend"),
    [
        pytest.param(name, frontend, marks=[] if frontend == "torch" or name == "mxfp4-swizzled" else sweep)
        for name in QUANTS
        for frontend in FRONTENDS
    ],
)
def test_dequantize_gives_back_what_the_format_can_hold(name, frontend):
    quant = QUANTS[name]
    x = (
        2.0 ** randn(2, 67, 96, backend="native").clamp(0, 1).round()
        * randn(2, 67, 96, backend="native").sign()
    )
    quant = dataclasses.replace(quant, scale=0.25) if quant.scale else quant
    x = 3 * x * 2.0 ** (torch.arange(134) // 128).view(2, 67, 1)
    got = call(frontend, "quantize", x, quant)
    wanted = [x.flatten(0, 1), x.flatten(0, 1).T] if quant.transposed else [x]
    for q, expected in zip(got if quant.transposed else [got], wanted, strict=True):
        np.testing.assert_array_equal(to_numpy(call(frontend, "dequantize", q, quant, "float32")), expected)


def programs(backend, width):
    weight, scale = randn(width, backend=backend, seed=2), randn(2, 1, width, backend=backend, seed=3)
    other, table = wild(2, 9, width, backend=backend).flip(1), randn(1, 9, 32, backend=backend, seed=4)
    return {
        "layer_norm": lambda x, **o: xnorm_torch.layer_norm(
            x, weight, weight, modulation=(scale, scale), **o
        ),
        "add": lambda x, **o: xnorm_torch.add_rms_norm(x, other, weight, dropout=Dropout(0.2, 1), **o),
        "groups": lambda x, **o: xnorm_torch.rms_norm_gated(x, weight, other, group_size=width // 4, **o),
        "swiglu": lambda x, **o: xnorm_torch.swiglu(x, other, **o),
        "rope": lambda x, **o: xnorm_torch.rms_norm(x, rope=Rope(table, table, head_size=32), **o),
    }


@on_kernels
@pytest.mark.parametrize("program", ["layer_norm", "add", "groups", "swiglu", "rope"])
@pytest.mark.parametrize(
    ("name", "width"),
    [
        ("nvfp4", 96),
        ("rows-both", 160),
        *[pytest.param(name, 288, marks=sweep) for name in ("groups-both", "mxfp8", "tiles")],
        pytest.param("mxfp4-swizzled", 33 * 1024, marks=sweep),
    ],
)
def test_any_op_can_end_in_any_format(name, width, program, backend):
    function, quant, x = programs(backend, width)[program], QUANTS[name], wild(2, 9, width, backend=backend)
    with guarded():
        plain, got = function(x, backend=backend), function(x, quant=quant, backend=backend)
    if program == "add":
        (plain, residual), (got, found) = plain, got
        assert same_bits(found, residual)
    if quant.transposed or program in ("swiglu", "rope"):
        assert_quantised(got, plain, quant)
    else:  # a norm that quantises in the same launch has its own order of sums, so a rare value rounds apart
        apart = xnorm_torch.quantize(plain, quant, backend=backend)
        assert all(
            (to_numpy(a) != to_numpy(b)).mean() < 1e-3 for a, b in zip(got[:2], apart[:2], strict=True)
        )


@on_kernels
@pytest.mark.parametrize(
    ("op", "name", "bodies"),
    [
        ("rms_norm", "nvfp4", ["forward"]),
        ("swiglu", "mxfp4-swizzled", ["forward"]),
        ("quantize", "groups-both", ["blocks"]),
        ("rms_norm", "groups-both", ["forward", "blocks"]),
        ("quantize", "rows-both", ["maxima", "scales", "blocks"]),
    ],
)
def test_the_launches(op, name, bodies, backend):
    with launches() as seen:
        getattr(xnorm_torch, op)(wild(4, 128, backend=backend), quant=QUANTS[name], backend=backend)
    assert seen == bodies


@every_backend
def test_how_a_transposed_pair_lies_in_memory(backend):
    x = wild(2, 100, 256, backend=backend)
    rows, columns = xnorm_torch.quantize(x, RECIPES["blockwise"].both, backend=backend)
    assert (rows.values.stride(), rows.scale.shape, rows.scale.stride()) == ((256, 1), (200, 2), (1, 200))
    assert (columns.values.stride(), columns.scale.shape, columns.scale.stride()) == (
        (200, 1),
        (256, 2),
        (1, 256),
    )


@every_backend
@both_frontends
@pytest.mark.parametrize("name", ["nvfp4-global-swizzled-both", "rows-both", "tiles-both"])
def test_vmap_takes_each_batch_as_a_matrix(name, frontend, backend):
    x, quant = wild(2, 48, 32, backend=backend), QUANTS[name]
    module, vmap = (xnorm_torch, torch.vmap) if frontend == "torch" else (xnorm_jax, jax.vmap)
    mapped = vmap(lambda one: [q[:2] for q in module.quantize(one, quant, backend=backend)])
    got = mapped(x if frontend == "torch" else xnorm_jax.from_torch(x))
    for n in range(2):
        assert_quantised([Quantized(v[n], s[n], None) for v, s in got], x[n], quant)


@every_backend
@both_frontends
@every_quant
def test_no_rows(quant, frontend, backend):
    got = call(frontend, "quantize", torch.ones(0, 64, device=device_of(backend)), quant, backend=backend)
    assert [q.values.shape[n] for n, q in enumerate(got if quant.transposed else [got])][-1] == 0


@on_kernels
def test_the_sum_before_a_transposed_result_keeps_its_gradient(backend):
    x = randn(3, 32, backend=backend, grad=True)
    _, total = xnorm_torch.add_rms_norm(x, x, quant=QUANTS["rows-both"], backend=backend)
    assert torch.equal(torch.autograd.grad(total.sum(), x)[0], torch.full_like(x, 2))


@on_kernels
def test_one_compiled_graph_serves_any_number_of_rows(backend):
    def cast(x):
        return xnorm_torch.quantize(x, QUANTS["groups-both"], backend=backend)

    torch.compiler.reset()
    compiled = torch.compile(cast, backend="aot_eager", fullgraph=True)
    for stance, rows in (("default", 70), ("fail_on_recompile", 144)):
        x = wild(rows, 64, backend=backend)
        torch._dynamo.mark_dynamic(x, 0)
        with torch.compiler.set_stance(stance):
            assert_quantised(compiled(x), x, QUANTS["groups-both"])


@pytest.mark.parametrize(
    ("name", "axis_type"),
    [
        pytest.param(name, kind, marks=[] if (name, kind) == ("groups-both", AxisType.Explicit) else sweep)
        for name in QUANTS
        for kind in (AxisType.Auto, AxisType.Explicit)
    ],
)
def test_a_mesh_gathers_only_for_what_ties_rows(name, axis_type):
    x, quant = wild(2, 6, 64, backend="interpret", dtype=torch.float32), QUANTS[name]
    mesh = jax.make_mesh((2, 2), ("a", "b"), (axis_type,) * 2, devices=jax.devices("cpu")[:4])
    split = jax.device_put(x.numpy(), NamedSharding(mesh, PartitionSpec(None, "a", "b")))
    with jax.set_mesh(mesh):
        cast = jax.jit(lambda x: xnorm_jax.quantize(x, quant, backend="interpret")).lower(split).compile()
        assert_quantised(cast(split), x, quant)
    assert ("all-gather" in cast.as_text()) == (name not in ("mxfp8", "nvfp4"))


@pytest.mark.parametrize("name", ["nvfp4-global-swizzled-both", "groups-both", "tiles"])
def test_jax_exports_a_cast_for_any_number_of_rows(name):
    rows = jax.ShapeDtypeStruct(jax.export.symbolic_shape("rows, 32"), "float32")
    exported = jax.export.export(jax.jit(lambda x: xnorm_jax.quantize(x, QUANTS[name])))(rows)
    x = wild(35, 32, backend="native", dtype=torch.float32)
    assert_quantised(exported.call(x.numpy()), x, QUANTS[name])


SOME_IN_THE_SWEEP = [name if name == "groups-both" else pytest.param(name, marks=sweep) for name in QUANTS]


@pytest.mark.parametrize("name", SOME_IN_THE_SWEEP)
@pytest.mark.parametrize("dynamic", [False, pytest.param(True, marks=sweep)])
def test_the_compile_backend_joins_a_cast_to_the_op_before_it(dynamic, name):
    quant, interpret = QUANTS[name], {"backend": "interpret"}

    def function(x, ids):
        routing = xnorm_torch.route(ids, 3, **interpret)
        made = rms(x).flatten(0, 1), xnorm_torch.dispatch(x[0], routing, **interpret)
        return [xnorm_torch.quantize(y, quant, **interpret) for y in made]

    inputs = wild(2, 9, 64, backend="interpret").float(), torch.arange(27).view(9, 3) % 4
    for a, axis in zip(inputs, (1, 0), strict=True) if dynamic else ():
        torch._dynamo.mark_dynamic(a, axis)
    torch.compiler.reset()
    with QUICK, jobs() as seen:
        got = torch.compile(function, fullgraph=True, **INTERPRET)(*inputs)
    for a, b in zip(*map(jax.tree.leaves, (got, function(*inputs))), strict=True):
        assert same_bits(a, b) and a.stride() == b.stride()
    ties_rows = quant.transposed or name == "tiles"  # then `dispatch` stores its rows first
    assert len(seen) == (5 if name in ("static-both", "nvfp4-global-swizzled-both") else 3 + ties_rows)


@pytest.mark.parametrize("name", SOME_IN_THE_SWEEP)
def test_fuse_passes_a_cast_through(name):
    def function(x):
        y = x * jax.lax.rsqrt((x * x).mean(-1, keepdims=True) + 1e-5)
        return y, xnorm_jax.quantize(y, QUANTS[name], backend="interpret")

    fused, x = (
        xnorm_jax.fuse(function, backend="interpret"),
        wild(2, 9, 64, backend="interpret").float().numpy(),
    )
    y, got = jax.jit(fused)(jax.numpy.asarray(x))
    assert_quantised(got, torch.tensor(np.asarray(y)), QUANTS[name])
    assert count_ops(fused, x) == 2


def test_fx_records_a_cast_and_its_way_back():
    def there_and_back(x):
        quant = QUANTS["nvfp4"]
        return xnorm_torch.dequantize(xnorm_torch.quantize(x, quant), quant, torch.float32)

    x = wild(3, 32, backend="native")
    assert torch.equal(torch.fx.symbolic_trace(there_and_back)(x), there_and_back(x))


def test_a_quant_pickled_before_there_were_formats_has_their_defaults():
    old = pickle.loads((Path(__file__).parent / "stored" / "Quant.pkl").read_bytes())
    new, x = Quant("int8", group_size=8, clamp=(-1.5, 1.5), power_of_two=True), randn(3, 16, backend="native")
    assert "transposed" not in vars(old) and repr(old) == repr(dataclasses.replace(old)) == repr(new)
    assert torch.equal(*(xnorm_torch.dequantize(xnorm_torch.quantize(x, q), q, x.dtype) for q in (old, new)))


def test_a_recipe_keeps_small_gradients():
    x, quant = torch.full((1, 128), 2.0**-36), RECIPES["rowwise"].rows
    assert torch.equal(xnorm_torch.dequantize(xnorm_torch.quantize(x, quant), quant, x.dtype), x)
    assert pickle.loads(pickle.dumps(quant))._least_amax == 1e-12


@pytest.mark.parametrize(
    ("options", "words"),
    [
        ({"dtype": "mxfp8", "group_size": 16}, "group_size must be left out"),
        ({"dtype": "mxfp4", "scale": 2.0}, "scale must be left out"),
        ({"dtype": "nvfp4", "scale": 0.0}, "quant.scale must be a finite number > 0"),
        ({"dtype": "nvfp4", "min_scale": 1.0}, "min_scale must be left out"),
        ({"dtype": FP8, "swizzle": True}, "swizzle is for mxfp8"),
        ({"dtype": FP8, "group_size": (64, 128)}, "square tile"),
        ({"dtype": FP8, "group_size": 24, "transposed": True}, "power of two up to 128"),
        ({"dtype": FP8, "with_sum": True, "transposed": True}, "with_sum must be False"),
        ({"dtype": "mxfp8"}, "mxfp8 needs a width that is a multiple of 32, got 48"),
    ],
)
def test_errors(options, words):
    with pytest.raises(ValueError, match=words):
        xnorm_torch.quantize(torch.ones(2, 48), Quant(**options))


def test_dequantize_refuses_another_quant_s_result():
    q = xnorm_torch.quantize(torch.ones(2, 64), Quant("mxfp4"))
    with pytest.raises(TypeError, match=r"q\.values must have dtype float8_e4m3fn"):
        xnorm_torch.dequantize(q, Quant("mxfp8"), torch.float32)
    with pytest.raises(ValueError, match=r"q\.scale must have shape \(2, 4\)"):
        xnorm_torch.dequantize(q, Quant("nvfp4"), torch.float32)
    q = xnorm_torch.quantize(torch.ones(2, 64), Quant("int8"))
    with pytest.raises(ValueError, match=r"q\.scale must have one element"):
        xnorm_torch.dequantize(q, Quant("int8", scale=0.5), torch.float32)


def test_a_tile_s_sides_are_integers():
    with pytest.raises(TypeError, match="group_size must be an integer"):
        Quant(FP8, group_size=(8, 8.0))
