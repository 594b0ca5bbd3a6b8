"""What a fused function is lowered to for a GPU that is not here."""

import re
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import jax
import pytest
from jax.sharding import NamedSharding
from jax.sharding import PartitionSpec as P

import xnorm_jax
from tests.fuse.common import arrays, assert_same, with_gradients
from tests.fuse.models import rms
from tests.test_jax_export import a_gpu, for_cuda  # noqa: F401
from xnorm_jax import _ahead, _jax_triton, _launch


def mlp(gate, up, down):
    return (jax.nn.silu(gate) * up) @ down


def mlp_inputs(dtype="bfloat16", rows=8, width=200):
    return arrays((rows, width), (rows, width), (width, 16), dtype=dtype)


def written_over(f, *inputs):
    """For each kernel, whether a result takes an operand's place."""
    lines = for_cuda(with_gradients(f), *inputs).splitlines()
    return ["output_operand_alias<" in line for line in lines if "@triton_kernel_call" in line]


@pytest.fixture
def compiled_here(a_gpu, monkeypatch):  # noqa: F811
    """The PTX of each kernel that jax-triton itself compiles, from an empty cache and with no processes."""
    from xnorm._kernels import entry

    library, codes = _jax_triton.load().triton_lib, []
    compile_ptx = library.compile_ttir_to_ptx_inplace

    def record(*arguments):
        result = compile_ptx(*arguments)
        codes.append(result.binary)
        return result

    monkeypatch.setattr(library, "compile_ttir_to_ptx_inplace", record)
    monkeypatch.setattr(entry, "_jT_kernel_cache", {}, raising=False)
    for name, value in {"_traced": {}, "_taken": {}, "_pool": lambda: None}.items():
        monkeypatch.setattr(_ahead, name, value)
    return codes


def test_only_a_gradient_from_a_matmul_is_written_over(compiled_here):
    assert written_over(xnorm_jax.fuse(mlp), *mlp_inputs()) == [False, True]
    assert written_over(xnorm_jax.swiglu, *mlp_inputs()[:2]) == [False, False]
    in_place, plain = (code.count(".ptr .global") for code in compiled_here if "swiglu_bwd" in code)
    assert in_place == plain - 1

    def twice(gate, up, down):
        y = jax.nn.silu(gate) * up
        return y @ down, y

    assert written_over(xnorm_jax.fuse(twice), *mlp_inputs()) == [False, False]


@pytest.mark.sweep
@pytest.mark.parametrize("outside", ["remat", "scan", "vmap", "shard_map", "explicit"])
def test_a_gradient_is_written_over_under_transforms(outside, a_gpu):  # noqa: F811
    fused, inputs = xnorm_jax.fuse(mlp), mlp_inputs()
    kind = jax.sharding.AxisType.Explicit if outside == "explicit" else jax.sharding.AxisType.Auto
    mesh, specs = jax.make_mesh((jax.device_count(),), ("rows",), (kind,)), (P("rows"), P("rows"), P())
    f = {
        "remat": jax.checkpoint(fused),
        "scan": lambda gate, up, down: jax.lax.map(lambda one: fused(one, up, down), gate[None]),
        "vmap": jax.vmap(fused, (0, 0, None)),
        "shard_map": jax.shard_map(fused, mesh=mesh, in_specs=specs, out_specs=P("rows")),
    }.get(outside, fused)
    if outside == "explicit":
        inputs = [jax.device_put(a, NamedSharding(mesh, spec)) for a, spec in zip(inputs, specs, strict=True)]
    with jax.set_mesh(mesh if outside in ("shard_map", "explicit") else None):
        text = for_cuda(with_gradients(f), *inputs)
    assert text.count("output_operand_alias<") == 1


@pytest.mark.gpu
@pytest.mark.parametrize("width", [200, 1001, 14336, 70000])
def test_a_gradient_is_written_over_on_a_gpu(width):
    if _launch.gpu() is None:
        pytest.skip("needs a JAX that sees the GPU")
    inputs = mlp_inputs("float32", 300, width)
    assert written_over(xnorm_jax.fuse(mlp), *inputs) == [False, True]
    assert_same(mlp, *inputs, backend="auto")


def test_other_processes_compile_the_same_kernels(compiled_here, monkeypatch):
    from xnorm._kernels import entry

    def lowered():
        jax.clear_caches()
        for cache in (entry._jT_kernel_cache, _ahead._taken, compiled_here):
            cache.clear()
        return for_cuda(with_gradients(xnorm_jax.fuse(mlp)), *mlp_inputs())

    alone = lowered()
    assert len(compiled_here) == 2
    with ThreadPoolExecutor(2) as pool:
        monkeypatch.setattr(_ahead, "_pool", lambda: pool)
        monkeypatch.setattr(_ahead, "FEWEST_KERNELS", 2)
        assert lowered() == alone
        assert [re.search(r"\.entry (\w+)", code)[1] for code in compiled_here] == ["xnorm_swiglu_fwd"]

        monkeypatch.setattr(_jax_triton, "source_digest", lambda: "of the files before an upgrade")
        assert lowered() == alone and len(compiled_here) == 2


def test_tracing_alone_compiles_nothing(compiled_here, monkeypatch):
    monkeypatch.setattr(_ahead, "_pool", lambda: pytest.fail("a process was asked for"))
    f = with_gradients(xnorm_jax.fuse(lambda w, gate, *others: mlp(rms(gate, w), *others)))
    jax.eval_shape(f, *arrays((200,), dtype="bfloat16"), *mlp_inputs())
    assert len(_ahead._traced) >= _ahead.FEWEST_KERNELS and not compiled_here


def test_triton_does_not_import_torch_and_still_knows_its_tensors(a_gpu):  # noqa: F811
    script = (
        "import sys; from xnorm_jax._jax_triton import load; load();"
        "from triton._C.libtriton import native_specialize_impl as look;"
        "from triton.backends.compiler import BaseBackend;"
        "look(BaseBackend, 2, False, True, True); print('torch' in sys.modules); import torch;"
        "print(look(BaseBackend, torch.ones(4), False, True, True))"
    )
    printed = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True, check=True)
    assert printed.stdout == "False\n('*fp32', 'D')\n"
