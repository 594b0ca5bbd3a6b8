"""The kernels compile for GPUs that are not here, into good code, and JAX lowers the real `triton_call`."""

import ast
import dataclasses
import importlib.util
import itertools
import re
import subprocess
from collections import Counter

import jax
import pytest
import triton

import xnorm_jax
from tests.cases import MATRIX, Case, case_of, on_heads
from tests.harness import call
from tests.plans import DEVICES, Call, kernels, planned
from tests.test_steps import CASES
from xnorm import Quant, _constants
from xnorm._compile import compile_kernel
from xnorm._recipes import RECIPES
from xnorm_jax import _launch

WORKLOADS = [
    case_of("rms_norm_gated", (64,), 5120, options={"norm_before_gate": False}),
    case_of("rms_norm_gated", (64,), 128),
    case_of("layer_norm", (64,), 768),
    case_of("layer_norm", (64,), 8192),
    case_of("add_rms_norm", (64,), 7168),
    Case("rms_norm", (64,), 16384, {"x": "bfloat16", "weight": "bfloat16"}),
    case_of("rms_norm", (64,), 131072),
    case_of("layer_norm", (4,), 2**20),
    case_of("layer_norm", (64,), 8192, options={"quant": {"dtype": "int8"}}),
    case_of("swiglu", (64,), 11008, options={"quant": {"dtype": "float8_e5m2", "group_size": 128}}),
    case_of("geglu", (64,), 14336),
]


def full_size(name, width, table_width=0, **options):
    case = CASES[name]
    return dataclasses.replace(
        case, leading=(4, 64), width=width, table_width=table_width, options=case.options | options
    )


STEP_WORKLOADS = {
    "dit": full_size("dit", 3072),
    "gemma": full_size("gemma", 3072),
    "dropout": full_size("dropout", 3072),
    "qk_norm": full_size("qk_norm", 4096, 128, group_size=128),
    "heads": on_heads("rms_norm", (64, 32), 128),
    "across_heads": full_size("across_heads", 3072, 128, rope={"head_size": 128, "interleaved": True}),
    "l2": full_size("l2", 4096, group_size=128),
    "rope": full_size("rope", 4096, 64, rope={"head_size": 128, "per_pair": True}),
    "activation": full_size("activation", 4096),
    "glu": full_size("glu", 2880),
}


def routed(op, width, slots, weighted=False, **options):
    lead = {"x": ((64, width), "bfloat16")} if op == "dispatch" else {"y": ((64 * slots, width), "bfloat16")}
    weights = {"weights": ((64, slots), "float32")} if weighted else {}
    return Call(op, lead | {"routing": ((64, slots), "int32")} | weights, options)


def cast(quant, op="quantize"):
    return Call(op, {"gate" if op == "swiglu" else "x": ((256, 4096), "bfloat16")}, {"quant": quant})


ACROSS_ROWS = {
    "combine": routed("combine", 2048, 8, weighted=True),
    "combine_wide": routed("combine", 7168, 6, weighted=True),
    "dispatch": routed("dispatch", 2880, 4),  # its backward pass is `combine` with no weights
    "dispatch_fp8": routed("dispatch", 7168, 8, quant=RECIPES["blockwise"].rows),
    "route": Call("route", {"expert_ids": ((64, 8), "int64")}, {"num_experts": 128}),
    "route_many": Call("route", {"expert_ids": ((64, 10), "int32")}, {"num_experts": 2048}),
    "route_most": Call("route", {"expert_ids": ((64, 6), "int32")}, {"num_experts": 4096}),
    "mxfp8": cast(Quant("mxfp8"), "rms_norm"),
    "mxfp4_swizzled": cast(Quant("mxfp4", swizzle=True), "swiglu"),
    "nvfp4": cast(Quant("nvfp4")),
    "nvfp4_swizzled_both": cast(Quant("nvfp4", scale=0.5, swizzle=True, transposed=True)),
    "rows_both": cast(RECIPES["rowwise"].both, "rms_norm"),
    "rows_both_int8": cast(Quant("int8", transposed=True)),
    "groups_both": cast(RECIPES["blockwise"].both, "swiglu"),
    "tiles_both": cast(RECIPES["blockwise"].weight),
    "static_both_e5m2": cast(Quant("float8_e5m2", scale=0.5, transposed=True)),
}


def mostly_swept(cases):
    """`make test` compiles every fourth, and `make sweep` the rest."""
    return [pytest.param(case, marks=pytest.mark.sweep if n % 4 else []) for n, case in enumerate(cases)]


def compiled(case, device):
    for launch in kernels(case, device):
        yield launch, compile_kernel(launch, device)


def spilt_bytes(kernel, folder):
    (folder / "kernel.cubin").write_bytes(kernel.kernel)
    command = [triton.knobs.nvidia.cuobjdump.path, "-res-usage", folder / "kernel.cubin"]
    return int(re.search(r"STACK:(\d+)", subprocess.check_output(command, text=True))[1])


def assert_good_code(case, device, folder):
    for launch, kernel in compiled(case, device):
        assert not hazards(kernel), launch.body
        assert kernel.metadata.shared * max(1, launch.tiling.per_core) <= device.shared_memory
        moves_rows = launch.body not in ("merge", "sum_shares", "scales", "count", "assign")
        if device.vendor == "hip":
            assert re.search(r"\.vgpr_spill_count: +0\b", kernel.asm["amdgcn"]), launch.body
            assert not moves_rows or "load_dwordx4" in kernel.asm["amdgcn"]
        else:
            assert spilt_bytes(kernel, folder) == 0, launch.body
            assert not moves_rows or re.search(r"ld\.global\S*\.v4\.b32|cp\.async\.cg", kernel.asm["ptx"])
            assert not moves_rows or not re.search(r"ld\.global\S*\.b16", kernel.asm["ptx"])


def unpinned_instructions(kernel):
    """PyTorch and JAX assemble with different versions of ptxas, which is free to fuse these."""
    unpinned = r"\b(?:(?:add|sub|mul)(?:\.ftz)?|div\.full|div\.approx)\.f32"
    return re.findall(unpinned, kernel.asm.get("ptx", ""))


def shared_pairs(kernel):
    """ptxas 12.8 loses a pair of fp8 values that is packed with another, if it has a further use.

    To take the low half of the packed word is such a use.
    """
    ptx = kernel.asm.get("ptx", "")
    pairs, uses = set(re.findall(r"e[45]m[32]x2\.f32\s+(%?\w+)", ptx)), Counter(re.findall(r"%\w+", ptx))
    packed = re.findall(r"mov\.b32\s+(%\w+), \{(%?\w+), (%?\w+)\}", ptx)
    halved = re.findall(r"(?:cvt\.u16\.u32\s+%\w+|mov\.b32\s+\{%\w+, \S+\}), (%\w+);", ptx)
    return [word for word, low, high in packed if {low, high} <= pairs and (uses[low] > 2 or word in halved)]


def tangled_reductions(kernel):
    """Triton 3.6 reduces wrongly unless each axis has neighbouring bits of a thread's number."""
    code, found = kernel.asm["ttgir"], []
    for layout in set(re.findall(r"\}\) : \(tensor<[^)]*(#linear\d*)", code)):
        for bits in re.search(rf"{layout} = .*lane = (.*), warp = (.*), block", code).groups():
            axes = [tuple(map(bool, step)) for step in ast.literal_eval(bits)]
            runs = [axis for axis, _ in itertools.groupby(axes) if any(axis)]
            if len(runs) > len(set(runs)):
                found.append(bits)
    return found


def hazards(kernel):
    """All that is right in the interpreter, and may not be on a GPU."""
    return unpinned_instructions(kernel) + shared_pairs(kernel) + tangled_reductions(kernel)


NAMED = {str(case): case for case in WORKLOADS} | STEP_WORKLOADS
ON_EVERY_GPU = (str(WORKLOADS[4]), "qk_norm")  # `make sweep` has the others, but for sm_90
SPILLS_WITH_TRITON_3_6 = ("dropout-sm_120", "glu-sm_75")  # 120 and 16 bytes


@pytest.mark.parametrize(
    ("case", "target"),
    [
        pytest.param(case, target, id=f"{name}-{target}", marks=[] if quick else pytest.mark.sweep)
        for name, case in NAMED.items()
        for target in DEVICES
        for quick in [target == "sm_90" or name in ON_EVERY_GPU]
    ],
)
def test_wide_loads_and_no_spills(case, target, tmp_path, request):
    if triton.__version__.startswith("3.6.") and request.node.callspec.id in SPILLS_WITH_TRITON_3_6:
        request.applymarker(pytest.mark.xfail(reason="the backward pass spills", strict=True))
    assert_good_code(case, DEVICES[target], tmp_path)


@pytest.mark.parametrize(
    ("name", "target"),
    [
        pytest.param(name, target, marks=[] if quick else pytest.mark.sweep)
        for name in ACROSS_ROWS
        for target in DEVICES
        for quick in [target == "sm_90" and name in ("combine", "tiles_both")]
    ],
)
def test_experts_and_formats(name, target, tmp_path):
    case, device = ACROSS_ROWS[name], DEVICES[target]
    dtype = getattr(case.options.get("quant"), "dtype", None)
    if dtype in ("float8_e4m3fn", "mxfp8", "nvfp4") and "float8_e4m3fn" not in device.quant_dtypes:
        with pytest.raises(ValueError, match=f"on {target}, got"):
            kernels(case, device)
    else:
        assert_good_code(case, device, tmp_path)


@pytest.mark.parametrize(("dtype", "width"), [("float8_e4m3fn", 8), ("float8_e4m3fn", 32), ("nvfp4", 16)])
def test_a_narrow_transpose_has_no_hazard(dtype, width):
    """In a tile as narrow as these, the compiler unrolls the loop over bytes, and parts a run of rows."""
    quant = Quant(dtype, scale=0.25, transposed=True)
    case = Call("quantize", {"x": ((8, width), "bfloat16")}, {"quant": quant})
    ((_, kernel),) = compiled(case, DEVICES["sm_90"])
    assert not hazards(kernel)


def test_a_row_s_four_bit_cast_exchanges_nothing_through_shared_memory():
    ((_, kernel),) = compiled(ACROSS_ROWS["nvfp4"], DEVICES["sm_90"])
    assert kernel.metadata.shared == 0


@pytest.mark.parametrize(
    ("dtype", "weight", "width"),
    [("bfloat16", "float32", 13312), ("float16", "float16", 14336), ("float32", "float32", 12288)],
)
def test_wide_rows_with_the_gate_last_fit_the_registers(dtype, weight, width, tmp_path):
    case = Case("rms_norm_gated", (64,), width, {"x": dtype, "z": dtype, "weight": weight})
    for launch, kernel in compiled(case, DEVICES["sm_90"]):
        assert launch.body == "sum_shares" or launch.tiling.pieces == 1
        assert spilt_bytes(kernel, tmp_path) == 0, launch.body


@pytest.mark.parametrize("case", mostly_swept(MATRIX[::7]), ids=str)
def test_no_assembler_may_change_the_bits(case):
    fnuz = case.options.get("quant", {}).get("dtype") == "float8_e4m3fnuz"
    for _, kernel in compiled(case, DEVICES["gfx942" if fnuz else "sm_90"]):
        assert kernel.kernel and not hazards(kernel)


@pytest.mark.parametrize("case", mostly_swept(MATRIX[3::14]), ids=str)
def test_the_oldest_gpu_has_every_instruction(case):
    if "quant" in case.options and case.options["quant"]["dtype"] != "int8":
        quant = case.options["quant"] | {"dtype": "float8_e5m2"}
        case = dataclasses.replace(case, options=case.options | {"quant": quant})
    assert all(kernel.kernel for _, kernel in compiled(case, DEVICES["sm_75"]))


def test_kernels_are_named_for_what_they_do():
    def names(case):
        return [kernel.name for _, kernel in compiled(case, DEVICES["sm_90"])]

    assert names(WORKLOADS[4]) == [f"xnorm_add_rms_norm_{end}" for end in ("fwd", "bwd", "bwd_sum")]
    assert names(WORKLOADS[9]) == ["xnorm_swiglu_fp8_fwd"]
    ends = ("fwd_measure", "fwd_merge", "fwd", "bwd_measure", "bwd", "bwd_sum")
    assert names(WORKLOADS[7]) == [f"xnorm_layer_norm_{end}" for end in ends]


def test_a_change_in_the_core_misses_triton_s_disk_cache(monkeypatch):
    def key():
        compile_kernel.cache_clear()
        return next(compiled(case_of("rms_norm", (1,), 8), DEVICES["sm_90"]))[1].hash

    before = key()
    assert key() == before
    monkeypatch.setattr(_constants, "source_digest", lambda: "another release")
    assert key() != before


@pytest.mark.parametrize("target", ["sm_86", "sm_90"])
@pytest.mark.parametrize(("width", "group", "run"), [(200, 50, 40), (1920, 96, 128), (2400, 300, 24)])
def test_regrouping_for_the_scales_is_short(width, group, run, target):
    """By shuffles, its length is the square of the tile's size, and it compiles for minutes."""
    options = {"group_size": group, "quant": {"dtype": "int8", "group_size": run}}
    ((launch, kernel),) = compiled(case_of("rms_norm", (64,), width, options=options), DEVICES[target])
    assert launch.tiling.scales == "regroup" and kernel.asm["ptx"].count("shfl.sync.idx") < 100


@pytest.mark.parametrize("width", [128, 1024, 4096])
def test_fp32_weights_leave_the_rows_in_their_threads(width):
    """A weight with a layout of its own would send each tile through shared memory, and back."""
    case = case_of("layer_norm", (64,), width)
    case.dtypes.update(weight="float32", bias="float32")
    for launch, kernel in compiled(case, DEVICES["sm_90"]):
        shape = f"{launch.tiling.rows}x{launch.tiling.groups}x{launch.tiling.chunk}"
        assert not re.search(rf"convert_layout \S+ : tensor<{shape}x", kernel.asm["ttgir"])


@pytest.mark.parametrize("dtype", ["bfloat16", "float32"])
@pytest.mark.parametrize("width", [20, 100, 250, 320, 512, 1100, 3584])
@pytest.mark.parametrize("norm", ["rms_norm", "layer_norm"])
def test_the_add_form_sums_in_the_order_of_the_plain_form(norm, width, dtype):
    """The interpreter cannot show this: it is in how the compiler deals a row's columns to threads."""

    def order(op):
        case = case_of(op, (64,), width, dtype)
        launch, kernel = next(compiled(case, DEVICES["sm_90"]))
        code = kernel.asm["ttgir"]
        layouts = re.findall(r"\}\) : \(tensor<\S+, (#blocked\d*)>\) ->", code)
        columns = [re.findall(r"(\d+)\]", re.search(f"{name} = (.*), order", code)[1]) for name in layouts]
        assert columns
        return launch.tiling.chunk, columns

    assert order(f"add_{norm}") == order(norm)


@pytest.mark.parametrize("backend", ["triton", "auto"])
@pytest.mark.parametrize(
    "case", mostly_swept([*(WORKLOADS[i] for i in (0, 4, 7, 9)), *STEP_WORKLOADS.values()]), ids=str
)
def test_jax_lowers_the_real_call(case, backend, monkeypatch):
    def step(arrays):
        outputs, pull_back = jax.vjp(lambda arrays: call(xnorm_jax, case, backend, arrays), arrays)
        return outputs, pull_back(outputs)

    assert_lowers(step, case, backend, monkeypatch)


@pytest.mark.parametrize(
    ("name", "backend"),
    [
        pytest.param(
            name, backend, marks=[] if (name, backend) == ("dispatch_fp8", "auto") else pytest.mark.sweep
        )
        for name in ACROSS_ROWS
        for backend in ("triton", "auto")
    ],
)
def test_jax_lowers_experts_and_formats(name, backend, monkeypatch):
    case = ACROSS_ROWS[name]

    def step(arrays):
        def op(trained):
            return getattr(xnorm_jax, case.op)(**case.keywords(arrays | trained), backend=backend)

        if case.op == "route" or "quant" in case.options:
            return op({})
        y, pull_back = jax.vjp(op, {name: a for name, a in arrays.items() if name != "routing"})
        return y, pull_back(y)

    with jax.enable_x64("int64" in case.dtypes.values()):
        assert_lowers(step, case, backend, monkeypatch)


def assert_lowers(step, case, backend, monkeypatch):
    if _launch.obstacle() or not any(
        map(importlib.util.find_spec, ("jax_cuda13_plugin", "jax_cuda12_plugin"))
    ):
        pytest.skip("needs jax-triton and JAX's CUDA plugin")
    device = DEVICES["sm_90"]
    monkeypatch.setattr(_launch, "gpu", lambda: device)

    if backend == "auto":  # inside `shard_map`, the kernels' outputs must have the type of the formula's
        mesh, whole = jax.make_mesh((1,), ("a",)), jax.sharding.PartitionSpec()
        inner = step

        def step(arrays):
            def shard(arrays):
                return jax.tree.map(lambda a: a[None], inner(jax.lax.pcast(arrays, "a", to="varying")))

            return jax.shard_map(shard, mesh=mesh, in_specs=whole, out_specs=jax.sharding.PartitionSpec("a"))(
                arrays
            )

    arrays = {name: jax.ShapeDtypeStruct(case.shape(name), dtype) for name, dtype in case.dtypes.items()}
    traced = jax.jit(step).trace(arrays)
    expected = sum(len(sizes.launches) for _, sizes in planned(case, device))
    assert traced.lower(lowering_platforms=("cuda",)).as_text().count("@triton_kernel_call") == expected
    if backend == "auto":
        assert "triton_kernel_call" not in traced.lower(lowering_platforms=("cpu",)).as_text()
    jax.clear_caches()  # they hold the imaginary GPU
