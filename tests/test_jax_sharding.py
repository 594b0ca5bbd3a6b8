"""Sharded inputs on four CPU devices, through the partitioning code that the kernels use."""

import jax
import pytest
from jax.sharding import AxisType, NamedSharding
from jax.sharding import PartitionSpec as P

import xnorm_jax
from tests.ops import bind
from tests.test_imports import python
from tests.test_jax_transforms import ALL, assert_close, inputs, scalar
from xnorm import Quant, Rope

AUTO, EXPLICIT = (AxisType.Auto,) * 2, (AxisType.Explicit,) * 2
every_mesh = pytest.mark.parametrize("types", [AUTO, EXPLICIT], ids=["auto", "explicit"])
COLLECTIVES = ("all-gather", "all-to-all", "collective-permute")

LOCAL = [
    *((op, P("a", "b")) for op in ("rms", "layer_gated", "add", "add_to_int8", "packed", "block", "clamped")),
    ("layer_gated", P(None, ("a", "b"))),
    ("mamba", P("a", None, "b")),
    ("mamba", P(None, None, ("a", "b"))),
    ("geglu", P("a", None, "b")),
]
GATHERED = [(op, P("a", None, "b")) for op in ("layer_gated", "add", "packed", "block")]


def make_mesh(types):
    if len(jax.devices("cpu")) < 4:
        pytest.skip("needs four CPU devices")
    return jax.make_mesh((2, 2), ("a", "b"), types, devices=jax.devices("cpu")[:4])


def place(mesh, spec, arrays):
    specs = (spec, spec, P(*spec[2:]))
    return [jax.device_put(a, NamedSharding(mesh, s)) for a, s in zip(arrays, specs, strict=True)]


def step(function):
    return lambda *arrays: (function(*arrays), jax.grad(scalar(function), ALL)(*arrays))


def run_and_check(function, placed, reference, arrays):
    """Returns the collectives that moved activations."""
    compiled = jax.jit(step(function)).lower(*placed).compile()
    got = compiled(*placed)
    with jax.set_mesh(None):
        assert_close(jax.device_get(got), jax.device_get(jax.jit(step(reference))(*arrays)))
    return [name for name in COLLECTIVES if name in compiled.as_text()]


@every_mesh
@pytest.mark.parametrize(("op", "spec"), LOCAL + GATHERED, ids=str)
def test_sharded_inputs(op, spec, types):
    mesh, arrays = make_mesh(types), inputs(2, 4)
    with jax.set_mesh(mesh):
        function = bind(xnorm_jax, op, "interpret")
        moved = run_and_check(function, place(mesh, spec, arrays), bind(xnorm_jax, op, "native"), arrays)
    assert not moved or (op, spec) in GATHERED


@pytest.mark.parametrize("backend", ["native", "interpret"])
@pytest.mark.parametrize("op", ["layer_gated", "mamba"])
@pytest.mark.parametrize("specs", [(P("a"), P("b"), P("a")), (P("a", None, "b"), P(), P())], ids=str)
def test_explicit_inputs_that_disagree(specs, op, backend):
    mesh, arrays = make_mesh(EXPLICIT), inputs(2, 4)
    placed = [jax.device_put(a, NamedSharding(mesh, spec)) for a, spec in zip(arrays, specs, strict=True)]
    with jax.set_mesh(mesh):
        run_and_check(bind(xnorm_jax, op, backend), placed, bind(xnorm_jax, op, "native"), arrays)


@every_mesh
def test_with_no_mesh_in_context(types):
    mesh, arrays = make_mesh(types), inputs(2, 4)
    function, reference = (bind(xnorm_jax, "mamba", backend) for backend in ("interpret", "native"))
    placed = place(mesh, P("a", None, "b"), arrays)
    y, pull_back = jax.vjp(function, *placed)
    expected, expected_back = jax.vjp(reference, *arrays)
    assert_close(
        jax.device_get((y, pull_back(placed[1]))), jax.device_get((expected, expected_back(arrays[1])))
    )
    assert y.sharding.is_equivalent_to(placed[0].sharding, 3)


@pytest.mark.parametrize("spec", [P("b", "a"), P(("b", "idle0", "a")), P(None, "b", "a")], ids=str)
def test_a_mesh_of_many_axes_with_its_devices_out_of_order(spec):
    devices = make_mesh(AUTO).devices[::-1].reshape(2, 2, *[1] * 10)
    mesh, arrays = jax.sharding.Mesh(devices, ("a", "b", *(f"idle{i}" for i in range(10)))), inputs(4, 4)
    function, reference = (bind(xnorm_jax, "mamba", backend) for backend in ("interpret", "native"))
    with jax.set_mesh(mesh):
        assert not run_and_check(function, place(mesh, spec, arrays), reference, arrays)


def test_shardings_that_only_jit_knows():
    mesh, arrays = make_mesh(AUTO), inputs(2, 4)
    shardings = [a.sharding for a in place(mesh, P("a", "b"), arrays)]
    compiled = (
        jax.jit(step(bind(xnorm_jax, "mamba", "interpret")), in_shardings=shardings).lower(*arrays).compile()
    )
    assert_close(compiled(*arrays), step(bind(xnorm_jax, "mamba", "native"))(*arrays))
    assert "all-gather" not in compiled.as_text()


@every_mesh
def test_a_weight_that_the_groups_share(types):
    mesh, (x, z, w) = make_mesh(types), inputs(2, 4)

    def function(backend):
        return lambda x, z, w: xnorm_jax.layer_norm_gated(x, w, z, group_size=8, backend=backend)

    placed = [*place(mesh, P("a", None, "b"), (x, z, w))[:2], jax.device_put(w[:8], NamedSharding(mesh, P()))]
    with jax.set_mesh(mesh):
        assert not run_and_check(function("interpret"), placed, function("native"), (x, z, w[:8]))


@every_mesh
@pytest.mark.parametrize(("head_size", "turned"), [(8, 4), (16, 16), (32, 16)])
def test_a_rope_is_split_between_heads(head_size, turned, types):
    mesh, (x, z, w) = make_mesh(types), inputs(2, 4)

    def function(backend):
        return lambda x, cos, sin: xnorm_jax.l2_norm(
            x, group_size=8, rope=Rope(cos, sin, head_size=head_size), backend=backend
        )

    arrays, specs = (x, z[..., :turned], w[:turned]), (P("a", None, "b"), P("a"), P())
    placed = [jax.device_put(a, NamedSharding(mesh, spec)) for a, spec in zip(arrays, specs, strict=True)]
    with jax.set_mesh(mesh):
        moved = run_and_check(function("interpret"), placed, function("native"), arrays)
    assert not moved or head_size == 32


@every_mesh
@pytest.mark.parametrize("options", [{"group_size": 16}, {"with_sum": True}, {"scale": 0.1}], ids=str)
def test_quantised(options, types):
    mesh, arrays = make_mesh(types), inputs(2, 4)

    def function(x, z, w, backend):
        return xnorm_jax.rms_norm_gated(
            x, w, z, group_size=8, quant=Quant("int8", smooth=w, **options), backend=backend
        )

    placed = place(mesh, P("a", None, "b"), arrays)
    with jax.set_mesh(mesh):
        compiled = jax.jit(function, static_argnums=3).lower(*placed, "interpret").compile()
    assert_close(jax.device_get(compiled(*placed)), jax.device_get(function(*arrays, "native")))
    assert ("all-gather" in compiled.as_text()) == ("with_sum" in options)


@every_mesh
def test_vmap_over_a_sharded_axis(types):
    mesh, arrays = make_mesh(types), inputs(2, 4)
    function, reference = (
        jax.vmap(bind(xnorm_jax, "mamba", b), (0, 0, None)) for b in ("interpret", "native")
    )
    with jax.set_mesh(mesh):
        assert not run_and_check(function, place(mesh, P("a", "b"), arrays), reference, arrays)


@pytest.mark.sweep
@every_mesh
@pytest.mark.parametrize("op", ["rms", "block"])
@pytest.mark.parametrize("weights", [None, 0])
def test_vmap_over_sharded_tokens(weights, op, types):
    mesh, (x, z, w) = make_mesh(types), inputs(2, 4)
    function, reference = (
        jax.vmap(jax.vmap(bind(xnorm_jax, op, b), (0, 0, None)), (0, 0, weights))
        for b in ("interpret", "native")
    )
    arrays = x, z, w if weights is None else x[:, 0]
    specs = P("a", "b"), P("a", "b"), P() if weights is None else P("a")
    with jax.set_mesh(mesh):
        assert not run_and_check(function, jax.device_put(arrays, specs), reference, arrays)


@pytest.mark.sweep
@pytest.mark.parametrize("check_vma", [True, False])
def test_a_vmap_that_names_a_mesh_axis_around_shard_map(check_vma):
    mesh, arrays, specs = make_mesh(AUTO), inputs(2, 4), (P("b"), P("b"), P())
    function, reference = (bind(xnorm_jax, "layer_gated", backend) for backend in ("interpret", "native"))
    function = jax.shard_map(function, mesh=mesh, in_specs=specs, out_specs=P("b"), check_vma=check_vma)
    function = jax.vmap(function, (0, 0, None), spmd_axis_name="a")
    with jax.set_mesh(mesh):
        assert not run_and_check(function, place(mesh, P("a", "b"), arrays), reference, arrays)


@every_mesh
@pytest.mark.parametrize("manual", [("a", "b"), ("a",)], ids=["fully", "partly"])
@pytest.mark.parametrize("check_vma", [True, False])
@pytest.mark.parametrize("op", ["layer_gated", "add"])
def test_inside_shard_map(op, check_vma, manual, types):
    mesh, arrays, spec = make_mesh(types), inputs(2, 4), P(*manual)
    function = jax.shard_map(
        bind(xnorm_jax, op, "interpret"),
        mesh=mesh,
        in_specs=(spec, spec, P()),
        out_specs=spec,
        axis_names=frozenset(manual),
        check_vma=check_vma,
    )
    with jax.set_mesh(mesh):
        assert not run_and_check(
            function, place(mesh, P("a", "b"), arrays), bind(xnorm_jax, op, "native"), arrays
        )


@pytest.mark.parametrize(("mapped", "in_context"), [(False, True), (True, True), (False, False)])
def test_a_mesh_of_both_kinds(mapped, in_context):
    mesh, arrays = make_mesh((AxisType.Explicit, AxisType.Auto)), inputs(2, 4)
    function, reference = (bind(xnorm_jax, "layer_gated", backend) for backend in ("interpret", "native"))
    if mapped:
        function = jax.vmap(function, (0, 0, None))
    with jax.set_mesh(mesh if in_context else None):
        assert not run_and_check(function, place(mesh, P("a", "b"), arrays), reference, arrays)


@pytest.mark.gpu
@pytest.mark.parametrize("kind", ["Auto", "Explicit", "Manual"])
def test_a_mesh_of_the_gpus_at_hand(kind):
    count = jax.device_count()
    mesh = jax.make_mesh((count,), ("a",), (AxisType.Auto if kind == "Auto" else AxisType.Explicit,))
    arrays, function = inputs(count, 4), bind(xnorm_jax, "mamba", "auto")
    if kind == "Manual":
        function = jax.shard_map(function, mesh=mesh, in_specs=(P("a"), P("a"), P()), out_specs=P("a"))
    placed = place(mesh, P("a"), arrays)
    with jax.set_mesh(mesh):
        assert "triton_kernel_call" in jax.jit(function).lower(*placed).compile().as_text()
        assert not run_and_check(function, placed, bind(xnorm_jax, "mamba", "native"), arrays)


@pytest.mark.gpu
def test_the_kernels_compile_for_four_gpus():
    """With three of them imaginary, XLA partitions the real `triton_call`. Nothing runs."""
    script = """
import faulthandler, jax
faulthandler.dump_traceback_later(150, exit=True)  # fail, and say where, if it waits for the imaginary ones
jax.config.update("jax_mock_gpu_topology", "1x4x1")
from tests.test_jax_sharding import *
for types in (AUTO, EXPLICIT):
    mesh, specs = jax.make_mesh((2, 2), ("a", "b"), types), (P("a", None, "b"), P("a", None, "b"), P("b"))
    shardings = zip(inputs(2, 4), (NamedSharding(mesh, spec) for spec in specs))
    arrays = [jax.ShapeDtypeStruct(a.shape, a.dtype, sharding=s) for a, s in shardings]
    with jax.set_mesh(mesh):
        text = jax.jit(step(bind(xnorm_jax, "mamba", "auto"))).lower(*arrays).compile().as_text()
    print("triton_kernel_call" in text, "all-reduce" in text, "all-gather" in text)
"""
    flags = "--xla_gpu_shard_autotuning=false"  # or it asks them for their results: openxla/xla#28959
    assert python("-c", script, XLA_FLAGS=flags).split() == ["True", "True", "False"] * 2
