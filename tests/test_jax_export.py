"""What outlives a process: `jax.export`, and the persistent compilation cache.

Without a GPU, an imaginary one makes "auto" trace the real kernels, as it does on a machine that has one.
"""

import gc
import importlib.util
import re
import subprocess

import jax
import numpy as np
import pytest
import triton
from flax import nnx
from jax import export
from jax.sharding import NamedSharding
from jax.sharding import PartitionSpec as P

import xnorm_jax
import xnorm_jax.linen
import xnorm_jax.nnx
from tests.ops import WIDTH, bind
from tests.test_imports import python
from tests.test_jax_sharding import AUTO, every_mesh, make_mesh, place, run_and_check, step
from tests.test_jax_transforms import assert_close, inputs
from xnorm import Quant, Quantized
from xnorm._tuning import Device
from xnorm_jax import _jax_triton, _launch, _lowering

HOPPER = Device("cuda", 90, 132, 227 * 1024)
each_batch = pytest.mark.parametrize("batch", ["2", "b"], ids=["fixed", "symbolic"])


@pytest.fixture
def a_gpu(monkeypatch):
    if _launch.obstacle() or not any(
        map(importlib.util.find_spec, ("jax_cuda13_plugin", "jax_cuda12_plugin"))
    ):
        pytest.skip("needs jax-triton and JAX's CUDA plugin")
    if _launch.gpu() is None:
        monkeypatch.setattr(_launch, "gpu", lambda: HOPPER)
    yield
    jax.clear_caches()  # they hold the imaginary GPU


def shapes(batch):
    rows = jax.ShapeDtypeStruct(export.symbolic_shape(f"{batch}, 4, {WIDTH}"), "float32")
    return rows, rows, jax.ShapeDtypeStruct((WIDTH,), "float32")


def stored(function, *arguments, vjp_order=1, platforms=("cuda", "cpu")):
    exported = export.export(jax.jit(function), platforms=platforms)(*arguments)
    return export.deserialize(exported.serialize(vjp_order)).call


def for_cuda(function, *arguments):
    return jax.jit(function).trace(*arguments).lower(lowering_platforms=("cuda",)).as_text()


def assert_same_step(got, expected, *arrays):
    assert_close(*(jax.device_get(jax.jit(step(function))(*arrays)) for function in (got, expected)))


@each_batch
@pytest.mark.parametrize("op", ["layer_gated", "mamba", "add", "packed"])
def test_an_export_gives_results_and_gradients(op, batch, a_gpu):
    loaded = stored(bind(xnorm_jax, op, "auto"), *shapes(batch))
    assert_same_step(loaded, bind(xnorm_jax, op, "native"), *inputs(3 if batch == "b" else 2, 4))


@each_batch
def test_second_derivatives_of_a_mapped_export(batch, a_gpu):
    ours, native = (jax.vmap(bind(xnorm_jax, "mamba", b), (0, 0, None)) for b in ("auto", "native"))
    loaded = stored(ours, *shapes(batch), vjp_order=2)
    slopes = (jax.grad(lambda *arrays, f=f: f(*arrays).sum()) for f in (loaded, native))
    assert_same_step(*slopes, *inputs(2, 4))


def test_one_trace_gives_jit_the_kernels_and_an_export_the_formula(a_gpu):
    function = jax.jit(bind(xnorm_jax, "rms", "auto"))
    assert "triton_kernel_call" not in export.export(function, platforms=["cuda"])(*shapes("2")).mlir_module()
    assert "triton_kernel_call" in for_cuda(function, *shapes("2"))


@each_batch
def test_a_quantised_result_is_serialised(batch, a_gpu):
    def function(x, z, w, backend="auto"):
        return xnorm_jax.rms_norm(x, w, quant=Quant("int8", group_size=8), backend=backend)

    got = stored(function, *shapes(batch), vjp_order=0)(*inputs(2, 4))
    assert isinstance(got, Quantized)
    assert_close(got, function(*inputs(2, 4), "native"))


@pytest.mark.parametrize(
    "quant",
    [
        pytest.param(Quant("mxfp4", transposed=True), marks=pytest.mark.sweep),
        Quant("nvfp4", transposed=True, swizzle=True),
    ],
    ids=["mx", "nv"],
)
def test_four_bits_are_dequantised_along_a_symbolic_axis(quant):
    def function(x):
        return xnorm_jax.dequantize(xnorm_jax.quantize(x, quant, backend="native")[1], quant, "float32")

    rows = jax.ShapeDtypeStruct(export.symbolic_shape(f"n, {WIDTH}"), "float32")
    loaded, (x, _, _) = stored(function, rows, vjp_order=0), inputs(65)
    np.testing.assert_array_equal(loaded(x), jax.jit(function)(x), strict=True)


@each_batch
def test_flax_layers(batch, a_gpu):
    def model(backend):
        first = xnorm_jax.nnx.RMSNormGated(WIDTH, group_size=8, backend=backend, rngs=nnx.Rngs(0))
        second = xnorm_jax.linen.LayerNorm(use_bias=False, backend=backend)
        return lambda x, z, w: second.apply({"params": {"scale": w}}, first(x, z))

    assert_same_step(stored(model("auto"), *shapes(batch)), model("native"), *inputs(2, 4))


@every_mesh
@pytest.mark.parametrize("devices", [True, False], ids=["concrete", "abstract"])
def test_an_export_over_a_mesh(devices, types, a_gpu):
    mesh = make_mesh(types)
    placed = place(mesh, P("a", None, "b"), inputs(2, 4))
    target = mesh if devices else mesh.abstract_mesh
    specs = [
        jax.ShapeDtypeStruct(a.shape, a.dtype, sharding=NamedSharding(target, a.sharding.spec))
        for a in placed
    ]
    loaded = stored(bind(xnorm_jax, "mamba", "auto"), *specs)
    with jax.set_mesh(mesh):
        assert_same_step(loaded, bind(xnorm_jax, "mamba", "native"), *placed)


@every_mesh
def test_gradients_in_a_partly_manual_shard_map(types, a_gpu):
    """With a GPU in sight, "auto" traces the formula beside the kernels."""
    mesh, arrays, rows = make_mesh(types), inputs(2, 4), P("a")
    ours, native = (bind(xnorm_jax, "mamba", backend) for backend in ("auto", "native"))
    mapped = jax.shard_map(ours, mesh=mesh, in_specs=(rows, rows, P()), out_specs=rows, axis_names={"a"})
    with jax.set_mesh(mesh):
        assert not run_and_check(mapped, place(mesh, P("a", "b"), arrays), native, arrays)


def test_triton_names_the_cause_or_exports_its_kernels(a_gpu):
    function = jax.jit(bind(xnorm_jax, "rms", "triton"))
    with pytest.raises(ValueError, match=r"needs fixed sizes .* symbolic shape \(b, 4, .* backend='auto'"):
        stored(function, *shapes("b"), platforms=["cuda"])
    with pytest.raises(ValueError, match=r"(?s)no compatibility guarantees.*triton_kernel_call"):
        stored(function, *shapes("2"), platforms=["cuda"])
    waived = [export.DisabledSafetyCheck.custom_call("triton_kernel_call_ffi")]
    exported = export.export(function, platforms=["cuda"], disabled_checks=waived)(*shapes("2"))
    assert "triton_kernel_call" in exported.mlir_module()
    with pytest.raises(ValueError, match=r"automatic mesh axes.* backend='auto'"):
        stored(function, *place(make_mesh(AUTO), P("a"), inputs(2, 4)), platforms=["cuda"])


@pytest.mark.gpu
@each_batch
def test_an_export_runs_on_the_gpu(batch):
    loaded = stored(bind(xnorm_jax, "mamba", "auto"), *shapes(batch), platforms=["cuda"])
    arrays = inputs(3 if batch == "b" else 2, 4)
    assert [device.platform for device in loaded(*arrays).devices()] == ["gpu"]
    assert_same_step(loaded, bind(xnorm_jax, "mamba", "triton"), *arrays)


def test_a_second_process_finds_sharded_programs_in_the_cache(tmp_path):
    script = """
import jax
from tests.test_jax_sharding import *
events, mesh, arrays = [], make_mesh(AUTO), inputs(2, 4)
jax.monitoring.register_event_listener(lambda event, **_: events.append(event))
function, placed = bind(xnorm_jax, "mamba", "interpret"), place(mesh, P("a", "b"), arrays)
rows = P("a")
partly = jax.shard_map(function, mesh=mesh, in_specs=(rows, rows, P()), out_specs=rows, axis_names={"a"})
expected = jax.jit(step(bind(xnorm_jax, "mamba", "native")))(*arrays)
for program, given, context in [
    (jax.jit(step(function)), placed, mesh),
    (jax.jit(step(partly)), placed, mesh),
    (jax.jit(step(function), in_shardings=[a.sharding for a in placed]), arrays, None),
]:
    with jax.set_mesh(context):
        lowered = program.lower(*given)
        events.clear()
        compiled = lowered.compile()
    print("CustomSPMD" in lowered.as_text() and any(event.endswith("cache_hits") for event in events))
    assert_close(jax.device_get(compiled(*given)), jax.device_get(expected))
"""
    cache = {
        "JAX_PLATFORMS": "cpu",
        "JAX_COMPILATION_CACHE_DIR": str(tmp_path),
        "JAX_PERSISTENT_CACHE_MIN_COMPILE_TIME_SECS": "0",
    }
    assert [python("-c", script, **cache).split() for _ in range(2)] == [["False"] * 3, ["True"] * 3]


def test_the_cache_tells_apart_what_only_the_callback_knows(a_gpu, monkeypatch):
    placed = place(make_mesh(AUTO), P("a"), inputs(2, 4))

    def name(op=xnorm_jax.rms_norm, **options):
        jax.clear_caches()
        (found,) = re.findall(r"xnorm-\w+", for_cuda(lambda x, z, w: op(x, w, **options), *placed))
        return found

    assert name() == name()
    names = [name(), name(eps=0.5), name(xnorm_jax.layer_norm), name(backend="triton")]
    monkeypatch.setattr(_launch, "gpu", lambda: Device("cuda", 80, 108, 163 * 1024))
    names.append(name())
    monkeypatch.setattr(_lowering, "_source", lambda: "an upgrade")
    assert len({*names, name()}) == 6


def test_a_program_compiles_after_its_twin_is_gone(a_gpu):
    arrays, function = inputs(2, 4), bind(xnorm_jax, "rms", "auto")
    placed = place(make_mesh(AUTO), P("a", "b"), arrays)
    lowered = []
    for _ in range(3):
        lowered.append(jax.jit(function).lower(*placed))
        jax.clear_caches()
    del lowered[::2]
    gc.collect()
    assert_close(np.asarray(lowered[0].compile()(*placed)), bind(xnorm_jax, "rms", "native")(*arrays))
    assert not run_and_check(function, placed, bind(xnorm_jax, "rms", "native"), arrays)


@pytest.mark.parametrize("arch", [100, 120])
def test_cuda_12_assembles_the_kernels_for_blackwell(arch, a_gpu, monkeypatch, tmp_path):
    """XLA runs its own ptxas, which may be older than the one that Triton ships for these GPUs."""
    library, codes = _jax_triton.load().triton_lib, []
    compile_ptx = library.compile_ttir_to_ptx_inplace

    def record(*arguments):
        codes.append(compile_ptx(*arguments))
        return codes[-1]

    monkeypatch.setattr(library, "compile_ttir_to_ptx_inplace", record)
    monkeypatch.setattr(_launch, "gpu", lambda: Device("cuda", arch, 148, 99 * 1024))
    x, w = jax.ShapeDtypeStruct((512, 1024), "bfloat16"), jax.ShapeDtypeStruct((1024,), "bfloat16")
    for_cuda(step(bind(xnorm_jax, "layer_gated", "triton")), x, x, w)
    for_cuda(lambda x: xnorm_jax.swiglu(x, quant=Quant("float8_e4m3fn"), backend="triton"), x)
    shipped = (triton.knobs.nvidia.ptxas, triton.knobs.nvidia.ptxas_blackwell)
    ptxas = next((tool.path for tool in shipped if tool.version == "12.9"), None)
    assert codes and all(".version 8.8" in code.binary for code in codes)
    for code in codes if ptxas else ():
        (tmp_path / "kernel.ptx").write_text(code.binary)
        subprocess.run([ptxas, f"--gpu-name=sm_{arch}a", "kernel.ptx"], cwd=tmp_path, check=True)
