"""The backend among the other features of `torch.compile`, and `explain`."""

import copy
import functools
import tomllib

import pytest
import torch
import torch.distributed as dist
from torch._dynamo.utils import counters
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import DTensor, Replicate
from torch.fx.experimental.proxy_tensor import make_fx
from torch.nn import functional as F
from torch.utils import checkpoint

import xnorm_torch
from tests.patch.common import Block, Llama, assert_same_function
from tests.test_imports import ROOT, python
from xnorm_torch._compiler.round_trips import skip_round_trips

from .common import (
    INTERPRET,
    arrays,
    assert_same,
    check,
    jobs,
    rms,
    run,
    steps_of,
    turn,
    with_only_our_passes,
    without_inductor,
)

X, D = (2, 3, 8), 8


def add_and_norm(x, r, w, eps=1e-5):
    h = x + r
    batch, length, width = h.shape  # a reader of the sum that comes before its op
    return (rms(h, eps) * w).view(batch * length, width), h


def test_one_graph_serves_any_length():
    def function(x, w, cos, sin):
        q = (rms(x.view(*x.shape[:2], 2, -1)) * w).transpose(1, 2)
        return q * cos + turn(q) * sin

    compiled = torch.compile(function, dynamic=True, fullgraph=True, **INTERPRET)
    with torch._dynamo.config.patch(error_on_recompile=True), jobs() as seen:
        for batch, length in ((3, 5), (6, 7)):
            x, w, *tables = arrays((batch, length, 16), D, (length, D), (length, D))
            assert_same(compiled, function, x, w, *[table.detach() for table in tables])
    assert steps_of(seen) == 2 * ["rms_norm rope"]


def test_a_symbolic_eps_and_another_width_are_guarded():
    compiled = torch.compile(add_and_norm, dynamic=True, fullgraph=True, **INTERPRET)
    with jobs() as seen:
        for shape, eps in ((X, 1e-5), (X, 0.5), ((2, 3, 12), 0.5)):
            assert_same(compiled, add_and_norm, *arrays(shape, shape, shape[-1]), eps)
    assert steps_of(seen) == 3 * ["add rms_norm"]


def test_a_factor_that_changes_is_not_guarded():
    compiled = torch.compile(lambda x, factor: rms(x) * factor, dynamic=True, **INTERPRET)
    with torch._dynamo.config.patch(error_on_recompile=True):
        for factor in (0.5, 0.25):
            assert_same(compiled, lambda x, factor: rms(x) * factor, *arrays(X), factor)


@pytest.mark.parametrize("mark", [torch._dynamo.mark_dynamic, torch._dynamo.decorators.mark_unbacked])
def test_a_marked_length(mark):
    def function(x, w):
        return add_and_norm(x, x.sin(), w)

    compiled = torch.compile(function, fullgraph=True, **INTERPRET)
    with torch._dynamo.config.patch(error_on_recompile=True), jobs() as seen:
        for length in (3, 5):
            x, w = arrays((2, length, D), D)
            mark(x, 1)
            assert_same(compiled, function, x, w)
    assert steps_of(seen) == 2 * ["add rms_norm"]


@pytest.mark.parametrize("dynamic", [None, True])
def test_a_marked_width_is_left(dynamic):
    (x,) = arrays(X)
    torch._dynamo.mark_dynamic(x, 2)
    assert run(rms, x, dynamic=dynamic) == []


@torch._dynamo.config.patch(capture_dynamic_output_shape_ops=True, capture_scalar_outputs=True)
def test_sizes_that_depend_on_data():
    def function(x, w, keep):
        rows = rms(x[keep]) * w
        return rows, F.silu(rows[1:]) * rows[1:].cos()

    for keep in (torch.arange(6) > 1, torch.arange(6) > 9):
        assert run(function, *arrays((6, D), D), keep)[0] == "rms_norm"


def test_graph_breaks():
    def function(x, r, w):
        y, h = add_and_norm(x, r, w)
        h = h + y.view(X).sin()
        torch._dynamo.graph_break()
        return rms(h) * w

    check(function, *arrays(X, X, D), fused=["add rms_norm", "rms_norm"], fullgraph=False)


@pytest.mark.parametrize("selective", [False, True])
def test_activation_checkpointing(selective):
    contexts = functools.partial(checkpoint.create_selective_checkpoint_contexts, [torch.ops.aten.mm.default])
    options = {"context_fn": contexts} if selective else {}

    def block(x, r, w, matrix):
        y, h = add_and_norm(x, r, w)
        return (y @ matrix).sin() * (y @ matrix.T), h

    def function(*given):
        return checkpoint.checkpoint(block, *given, use_reentrant=False, **options)

    given = arrays(X, X, D, (D, D))
    assert run(function, *given) == 2 * ["add rms_norm"]  # it runs again in the backward pass
    assert [entry.steps for entry in xnorm_torch.explain(function, *given).fused] == [("add", "rms_norm")]


class Layers(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.norms = torch.nn.ModuleList([Llama(), torch.nn.LayerNorm(16)])
        self.mlps = torch.nn.ModuleList([Block(), Block()])

    def forward(self, x):
        for norm, mlp in zip(self.norms, self.mlps, strict=True):
            x = x + mlp(norm(x))
        return x


def test_a_patched_model_gets_the_same_norms():
    model, (x,) = Layers(), arrays((2, 3, 16))
    patched = copy.deepcopy(model)
    assert xnorm_torch.patch(patched, backend="interpret").swapped
    with jobs() as seen:
        assert_same_function(torch.compile(patched, fullgraph=True, **INTERPRET), model, x)
    expected = ["rms_norm", "swiglu", "bias add layer_norm", "swiglu"]
    assert steps_of(seen) == expected
    assert [" ".join(entry.steps) for entry in xnorm_torch.explain(model, x).fused] == expected


def test_explain_names_the_users_line_and_folds_equal_entries():
    def function(x):
        for _ in range(3):
            x = torch.nn.functional.layer_norm(x.sin(), (D,))
        return x

    report, line = xnorm_torch.explain(function, *arrays(X)), function.__code__.co_firstlineno + 2
    assert str(report) == f"xnorm: 3 fused, 0 left\n  fused  3 × {__file__}:{line}  layer_norm"
    with pytest.raises(TypeError, match="must be a module or a function"):
        xnorm_torch.explain(3)


@torch._dynamo.config.patch(recompile_limit=1)
def test_explain_has_no_effect_on_a_later_compile():
    for shape in (X, D):
        assert xnorm_torch.explain(rms, *arrays(shape)).fused
    assert run(rms, *arrays(X)) == ["rms_norm"]


def test_nothing_is_replaced_off_a_gpu():
    with jobs() as seen:
        assert_same(torch.compile(add_and_norm, backend="xnorm"), add_and_norm, *arrays(X, X, D))
    assert not seen


@pytest.mark.parametrize(
    ("settings", "words"),
    [
        ({"mode": "quickest"}, "Unrecognized mode"),
        ({"options": {"no_such_option": 1}}, "Unexpected optimization option"),
        ({"options": {"xnorm.backend": "quickest"}}, "backend must be"),
    ],
)
def test_bad_settings(inductor, settings, words):
    with pytest.raises(RuntimeError, match=words):
        torch.compile(rms, backend="xnorm", **settings)(*arrays(X))


def test_inductor_gets_its_mode_and_options(inductor, monkeypatch):
    given = []

    def compile_fx(module, inputs, config_patches, **_):
        given.append(config_patches)
        return module

    monkeypatch.setattr("torch._inductor.compile_fx.compile_fx", compile_fx)
    torch.compile(rms, backend="xnorm", mode="reduce-overhead")(*arrays(X))
    torch.compile(rms, backend="xnorm", options={"xnorm.backend": "native", "max_autotune": True})(*arrays(X))
    assert given == [{"triton.cudagraphs": True}, {"max_autotune": True}]


def test_inductor_and_its_caches(inductor, monkeypatch, tmp_path):
    """The graph is all ours, so Inductor needs no C++ compiler for it."""
    monkeypatch.setenv("TORCHINDUCTOR_CACHE_DIR", str(tmp_path))
    hits = []
    for eps in (1e-5, 1e-5, 0.5):
        torch.compiler.reset()
        counters.clear()
        assert run(add_and_norm, *arrays(X, X, D), eps) == ["add rms_norm"]
        hits.append(
            (counters["aot_autograd"]["autograd_cache_hit"], counters["inductor"]["fxgraph_cache_hit"])
        )
    assert hits == [(0, 0), (1, 2), (0, 0)]


@pytest.mark.parametrize(
    "imports",
    [
        "import xnorm_torch; assert 'torch._dynamo' not in sys.modules",
        pytest.param("import torch._dynamo, xnorm_torch", marks=pytest.mark.sweep),
        "pass",
    ],
    ids=["ours_first", "dynamo_first", "entry_point"],
)
def test_the_backend_is_found_by_its_name(imports, tmp_path):
    if imports == "pass":
        points = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]["entry-points"]
        (folder := tmp_path / "xnorm-0.dist-info").mkdir()
        (folder / "METADATA").write_text("Name: xnorm\nVersion: 0\n")
        (folder / "entry_points.txt").write_text(
            f"[torch_dynamo_backends]\nxnorm = {points['torch_dynamo_backends']['xnorm']}\n"
        )
    script = (
        f"import sys, torch; sys.path.insert(0, {str(tmp_path)!r}); {imports};"
        "print(torch._dynamo.lookup_backend('xnorm').__module__)"
    )
    assert python("-c", script) == "xnorm_torch._compiler\n"


def train(model, x):
    optimiser = torch.optim.SGD(model.parameters(), 0.1)
    for _ in range(2):
        optimiser.zero_grad()
        model(x).square().mean().backward()
        optimiser.step()
    return [p.full_tensor() if isinstance(p, DTensor) else p for p in model.parameters()]


def worker(rank, store):
    dist.init_process_group("gloo", init_method=f"file://{store}", rank=rank, world_size=2)
    try:
        torch.manual_seed(0)
        mesh, x, whole = init_device_mesh("cpu", (2,)), torch.randn(4, 3, 16), Layers()
        replicated, sharded = copy.deepcopy(whole), copy.deepcopy(whole)
        expected = train(whole, x)

        # Buckets this small make Dynamo split the graph.
        dist._DEFAULT_FIRST_BUCKET_BYTES = 2**10
        replicated = torch.nn.parallel.DistributedDataParallel(replicated, bucket_cap_mb=0.004)
        for module in (*sharded.mlps, sharded):
            fully_shard(module, mesh=mesh)
        with without_inductor():
            for model in (replicated, sharded):
                with jobs() as seen:
                    torch.testing.assert_close(
                        train(torch.compile(model, **INTERPRET), x.chunk(2)[rank]), expected
                    )
                assert [steps_of(seen).count(steps) for steps in ("rms_norm", "swiglu")] == [2, 4]

            def writes_to_a_shard(whole, x):
                whole.to_local().mul_(2)
                return rms(x)

            ones = DTensor.from_local(torch.ones(4), mesh, [Replicate()])
            with torch.no_grad():
                torch.compile(writes_to_a_shard, **INTERPRET)(ones, x)
            assert ones.to_local().tolist() == [2] * 4
    finally:
        dist.destroy_process_group()


def test_ddp_and_fsdp(tmp_path, monkeypatch):
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo")
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
    torch.multiprocessing.spawn(worker, (tmp_path / "store",), nprocs=2)


@pytest.mark.parametrize("wide", [torch.float32, torch.float16])
def test_a_gradient_is_not_copied_by_a_cast_and_its_inverse(wide):
    """Only a wider dtype gives it back as it was."""
    convert = torch.ops.prims.convert_element_type.default

    def backward(dy):
        return xnorm_torch.rms_norm(convert(convert(dy, wide), dy.dtype), backend="interpret")

    graph = make_fx(backward, tracing_mode="fake")(torch.ones(X, dtype=torch.bfloat16)).graph
    skip_round_trips(graph)
    (call,) = graph.find_nodes(op="call_function", target=torch.ops.xnorm.run_program.default)
    assert (call.all_input_nodes[0].op == "placeholder") == (wide == torch.float32)


@with_only_our_passes()
@pytest.mark.parametrize("frozen", [False, True])
def test_a_result_is_made_again_only_from_what_is_kept_anyway(frozen):
    """So a teacher's weight may be updated before the student's backward pass."""

    def function(branch, x, w, matrix):
        with torch.set_grad_enabled(not frozen):
            x = x + rms(branch)
            h = rms(x) * w
        return x, h.flatten(0, 1) @ matrix

    def gradient(function):
        *others, w, matrix = arrays(X, X, D, (D, D))
        y = function(*others, w, matrix)[1]
        if frozen:
            w.data.mul_(3)
        return torch.autograd.grad(y.sin().sum(), matrix)

    with jobs() as seen:
        torch.testing.assert_close(gradient(torch.compile(function, **INTERPRET)), gradient(function))
    assert steps_of(seen) == ["rms_norm add rms_norm", *["rms_norm"] * (not frozen)]
