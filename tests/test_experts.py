"""`route`, `dispatch` and `combine`, against loops over the slots."""

import itertools

import jax
import jax.numpy as jnp
import pytest
import torch
from jax.sharding import AxisType, NamedSharding, PartitionSpec
from torch.utils.checkpoint import checkpoint

import xnorm_jax
import xnorm_torch
from tests.compiler.common import INTERPRET, jobs, rms, steps_of, without_inductor
from tests.fuse import common as fusing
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
from xnorm import Quant

every_backend = pytest.mark.parametrize("backend", BACKENDS)
on_kernels = pytest.mark.parametrize("backend", KERNELS)
both_frontends = pytest.mark.parametrize("frontend", FRONTENDS)
sweep, gpu = pytest.mark.sweep, pytest.mark.gpu


def random_ids(tokens, slots, experts, strays=1):
    """Some repeat within a token, and with `strays` some belong to other devices."""
    generator = torch.Generator().manual_seed(tokens)
    return torch.randint(-strays, experts + strays, (tokens, slots), generator=generator)


ROUTINGS = {
    "plain": (random_ids(70, 4, 8, strays=0), 8),
    "strays": (random_ids(45, 3, 5), 5),
    "one_slot": (random_ids(9, 1, 3), 3),
    "one_expert_has_all": (torch.full((5, 2), 2), 4),
    "none_here": (torch.full((3, 2), 7), 7),
    "no_tokens": (torch.zeros((0, 2), dtype=torch.int64), 3),
    "many_experts": (random_ids(11, 6, 1024), 1024),
}


def sorted_slots(ids, experts):
    """The (token, slot) of each used row."""
    found = [(int(e), t, s) for t, row in enumerate(ids) for s, e in enumerate(row) if 0 <= e < experts]
    return [(t, s) for _, t, s in sorted(found)]


def by_loops(ids, experts, x, y, weights, d_rows, d_sum):
    """All results, in float64 but for the sums, which are in fp32 and in order of slot."""
    rows, d_y, d_weights = torch.zeros_like(y), torch.zeros_like(y), torch.zeros_like(weights).double()
    total, d_x = torch.zeros_like(x).float(), torch.zeros_like(x).float()
    for row, (t, s) in sorted(enumerate(sorted_slots(ids, experts)), key=lambda item: item[1]):
        rows[row], d_y[row] = x[t], d_sum[t].float() * weights[t, s].float()
        total[t] += weights[t, s].float() * y[row].float()
        d_x[t] += d_rows[row].float()
        d_weights[t, s] = d_sum[t].double() @ y[row].double()
    return {
        "rows": rows,
        "sum": total.to(x.dtype),
        "d_x": d_x.to(x.dtype),
        "d_y": d_y,
        "d_weights": d_weights,
    }


def in_torch(backend, ids, experts, x, y, weights, d_rows, d_sum):
    x, y, weights = (a if a is None else a.detach().requires_grad_() for a in (x, y, weights))
    routing = xnorm_torch.route(ids, experts, backend=backend)
    rows = xnorm_torch.dispatch(x, routing, backend=backend)
    total = xnorm_torch.combine(y, routing, weights, backend=backend)
    inputs = [a for a in (x, y, weights) if a is not None]
    return routing[:2], rows, total, torch.autograd.grad((rows, total), inputs, (d_rows, d_sum))


def in_jax(backend, ids, experts, *arrays):
    @jax.jit
    def step(ids, x, y, weights, d_rows, d_sum):
        routing = xnorm_jax.route(ids, experts, backend=backend)

        def both(x, y, weights=None):
            rows = xnorm_jax.dispatch(x, routing, backend=backend)
            return rows, xnorm_jax.combine(y, routing, weights, backend=backend)

        outputs, pull_back = jax.vjp(both, *[a for a in (x, y, weights) if a is not None])
        return routing[:2], *outputs, pull_back((d_rows, d_sum))

    return xnorm_torch.from_jax(jax.block_until_ready(step(*xnorm_jax.from_torch((ids.int(), *arrays)))))


def check(frontend, backend, ids, experts, width, dtype=torch.bfloat16, weighted=True, layout="dense"):
    tokens, slots = ids.shape
    shapes = (tokens, width), (tokens * slots, width), ids.shape, (tokens * slots, width), (tokens, width)
    arrays = [randn(*shape, backend="native", dtype=dtype, seed=n) for n, shape in enumerate(shapes)]
    arrays[2] = arrays[2].float() if weighted else torch.ones(ids.shape)
    used = len(sorted_slots(ids, experts))
    arrays[1][used:], arrays[3][used:] = torch.nan, torch.nan  # a grouped matmul leaves these as they were
    arrays[2][(ids < 0) | (ids >= experts)] = torch.inf
    want = by_loops(ids, experts, *arrays)

    ids, *given = (lay_out(a.to(device_of(backend)), layout) for a in (ids, *arrays))
    given[2] = given[2] if weighted else None
    with guarded():
        run = in_torch if frontend == "torch" else in_jax
        (sizes, offsets), rows, total, gradients = run(backend, ids, experts, *given)

    counts = (ids.flatten()[:, None] == torch.arange(experts, device=ids.device)).sum(0, dtype=torch.int32)
    assert same_bits(sizes, counts) and same_bits(offsets, counts.cumsum(0, dtype=torch.int32))
    got = dict(zip(want, (rows, total, *gradients), strict=False))
    for name, tensor in got.items():
        assert tensor.dtype == (torch.float32 if name == "d_weights" else dtype)
        if name == "d_weights":
            torch.testing.assert_close(
                tensor.cpu().double(), want[name], rtol=0, atol=2**-21 * width**0.5 * 4
            )
        elif backend == "native" and name in ("sum", "d_x"):  # the framework has its own order, or fuses
            torch.testing.assert_close(tensor.cpu(), want[name])
        else:
            assert torch.equal(tensor.cpu(), want[name]), name


@every_backend
@both_frontends
@pytest.mark.parametrize("name", ROUTINGS)
def test_results_and_gradients(name, frontend, backend):
    check(frontend, backend, *ROUTINGS[name], width=24)


@every_backend
@both_frontends
def test_without_weights(frontend, backend):
    check(frontend, backend, *ROUTINGS["strays"], width=33, dtype=torch.float32, weighted=False)


@on_kernels
@both_frontends
@pytest.mark.parametrize("width", [2304, pytest.param(7168, marks=sweep), pytest.param(2881, marks=sweep)])
def test_rows_that_several_programs_share(width, frontend, backend):
    check(frontend, backend, random_ids(3, 2, 3), 3, width)


@on_kernels
@pytest.mark.parametrize("layout", ["sliced", "transposed", "offset"])
def test_any_strides(layout, backend):
    check("torch", backend, random_ids(7, 3, 4), 4, 16, layout=layout)


@gpu
@both_frontends
@pytest.mark.parametrize(("tokens", "slots", "experts"), [(8192, 8, 128), (70001, 6, 1024), (999, 10, 4096)])
def test_many_slots_are_sorted_stably(tokens, slots, experts, frontend):
    ids = random_ids(tokens, slots, experts).cuda()
    keys = torch.where((ids >= 0) & (ids < experts), ids, experts).flatten()
    x = torch.arange(1.0, tokens + 1, device="cuda")[:, None]
    if frontend == "torch":
        rows = xnorm_torch.dispatch(x, xnorm_torch.route(ids, experts))
    else:
        routing = xnorm_jax.route(xnorm_jax.from_torch(ids.int()), experts)
        rows = xnorm_torch.from_jax(xnorm_jax.dispatch(xnorm_jax.from_torch(x), routing))
    ordered, order = keys.sort(stable=True)
    assert torch.equal(rows[:, 0], torch.where(ordered < experts, order // slots + 1.0, 0.0))


@every_backend
def test_an_id_beyond_32_bits_is_another_device_s(backend):
    ids = torch.tensor([[2**32 + 1, 1], [-(2**32), 0]], device=device_of(backend))
    assert xnorm_torch.route(ids, 2, backend=backend).sizes.tolist() == [1, 1]


@on_kernels
@pytest.mark.parametrize(
    "quant",
    [
        Quant("int8", with_sum=True),
        Quant("float8_e4m3fn", group_size=32, column_major=True),
        Quant("nvfp4", swizzle=True),
        Quant("mxfp8", transposed=True),
    ],
    ids=["rows", "groups", "swizzled", "transposed"],
)
def test_a_quantised_dispatch_is_the_plain_one_quantised(quant, backend):
    ids, experts = ROUTINGS["strays"]
    routing = xnorm_torch.route(ids.to(device_of(backend)), experts, backend=backend)
    x = randn(len(ids), 64, backend=backend, dtype=torch.bfloat16)
    with guarded():
        fused = xnorm_torch.dispatch(x, routing, quant=quant, backend=backend)
    apart = xnorm_torch.quantize(xnorm_torch.dispatch(x, routing, backend=backend), quant, backend=backend)
    assert all(map(same_bits, jax.tree.leaves(fused), jax.tree.leaves(apart)))


def layer(module, backend):
    def function(x, ids, weights):
        routing = module.route(ids, 4, backend=backend)
        rows = module.dispatch(x, routing, backend=backend)
        return module.combine(rows * rows, routing, weights, backend=backend)

    return function


def plain_layer(x, ids, weights):
    return x * x * (weights * ((ids >= 0) & (ids < 4))).sum(-1)[..., None]


def layer_inputs(backend, *batch, tokens=6):
    ids = torch.randint(-1, 5, (*batch, tokens, 2), generator=torch.Generator().manual_seed(0))
    x, weights = (randn(*batch, tokens, n, backend=backend, seed=n, grad=True) for n in (8, 2))
    return x, ids.to(x.device), weights


def with_gradients(function, x, ids, weights, create_graph=False):
    y = function(x, ids, weights)
    return y, *torch.autograd.grad(y.sin().sum(), (x, weights), create_graph=create_graph)


@on_kernels
def test_each_pass_is_one_launch_after_the_two_of_route(backend):
    with launches() as seen:
        with_gradients(layer(xnorm_torch, backend), *layer_inputs(backend))
    assert seen == ["count", "assign", "forward", "forward", "backward", "forward"]


@every_backend
def test_second_derivatives(backend):
    x, ids, weights = layer_inputs(backend)

    def second(function):
        _, *first = with_gradients(function, x, ids, weights, create_graph=True)
        return torch.autograd.grad(sum(g.square().sum() for g in first), (x, weights))

    torch.testing.assert_close(second(layer(xnorm_torch, backend)), second(plain_layer), rtol=1e-4, atol=1e-4)


@every_backend
@both_frontends
def test_vmap_gives_each_batch_its_own_routing(frontend, backend):
    x, ids, weights = layer_inputs(backend, 3)
    if frontend == "torch":
        got = with_gradients(torch.vmap(layer(xnorm_torch, backend)), x, ids, weights)
    else:
        mapped = jax.vmap(layer(xnorm_jax, backend))
        arrays = xnorm_jax.from_torch((x.detach(), ids.int(), weights.detach()))
        gradients = jax.grad(lambda *a: jnp.sin(mapped(*a)).sum(), (0, 2))(*arrays)
        got = xnorm_torch.from_jax((mapped(*arrays), *gradients))
    torch.testing.assert_close(got, with_gradients(plain_layer, x, ids, weights))


@sweep
@on_kernels
def test_vmap_over_only_some_of_the_arrays(backend):
    batched = layer_inputs(backend, 3)
    for axes in itertools.permutations((0, None, 1)):
        given = [a[0] if axis is None else a.movedim(0, axis) for a, axis in zip(batched, axes, strict=True)]
        got, want = (torch.vmap(f, axes) for f in (layer(xnorm_torch, backend), plain_layer))
        torch.testing.assert_close(with_gradients(got, *given), with_gradients(want, *given))


@on_kernels
@pytest.mark.parametrize("trained", [0, 2], ids=["x", "weights"])
def test_one_gradient_alone_under_checkpointing_and_autocast(trained, backend):
    given = [a if n == trained else a.detach() for n, a in enumerate(layer_inputs(backend))]
    with torch.autocast(device_of(backend)):
        y = checkpoint(layer(xnorm_torch, backend), *given, use_reentrant=False)
    torch.testing.assert_close(
        *[(a, torch.autograd.grad(a.sum(), given[trained])) for a in (y, plain_layer(*given))]
    )


@pytest.mark.parametrize("tracer", ["fx", "trace", pytest.param("export", marks=sweep)])
def test_a_traced_layer_serves_any_number_of_tokens(tracer):
    function, example = layer(xnorm_torch, "auto"), layer_inputs("native")
    traced = torch.jit.trace(function, example) if tracer == "trace" else torch.fx.symbolic_trace(function)
    if tracer == "export":
        shapes = [{0: torch.export.Dim("tokens")}] * 3
        traced = torch.export.export(traced, example, dynamic_shapes=shapes).module()
    inputs = layer_inputs("native", tokens=11)
    torch.testing.assert_close(with_gradients(traced, *inputs), with_gradients(plain_layer, *inputs))


def between_norms(module, norm):
    """The norms are the user's own code, for a compiler to find."""
    return lambda x, ids, weights: norm(layer(module, "interpret")(norm(x), ids, weights) + x)


def test_the_compile_backend_passes_the_ops_through():
    function, inputs = between_norms(xnorm_torch, rms), layer_inputs("interpret")
    torch.compiler.reset()
    with without_inductor(), jobs() as seen:
        got = with_gradients(torch.compile(function, fullgraph=True, **INTERPRET), *inputs)
    torch.testing.assert_close(got, with_gradients(function, *inputs))
    assert sorted(steps_of(seen)) == ["add rms_norm", "combine", "combine", "dispatch", "rms_norm", "route"]


def test_fuse_passes_the_ops_through():
    x, ids, weights = (jnp.asarray(a.detach().numpy()) for a in layer_inputs("interpret"))
    whole = between_norms(xnorm_jax, lambda x: x * jax.lax.rsqrt((x * x).mean(-1, keepdims=True) + 1e-5))

    def function(x, weights):
        return whole(x, ids, weights)

    fused = xnorm_jax.fuse(function, backend="interpret")
    assert (fusing.count_ops(function, x, weights), fusing.count_ops(fused, x, weights)) == (3, 5)
    got, want = (
        xnorm_torch.from_jax(jax.jit(fusing.with_gradients(f))(x, weights)) for f in (fused, function)
    )
    torch.testing.assert_close(got, want)


@every_backend
def test_one_compiled_graph_serves_any_number_of_tokens(backend):
    torch.compiler.reset()
    compiled = torch.compile(layer(xnorm_torch, backend), backend="aot_eager", fullgraph=True, dynamic=True)
    for stance, tokens in (("default", 6), ("fail_on_recompile", 11)):
        inputs = layer_inputs(backend, tokens=tokens)
        with torch.compiler.set_stance(stance):
            torch.testing.assert_close(
                with_gradients(compiled, *inputs), with_gradients(plain_layer, *inputs)
            )


@gpu
def test_a_cuda_graph_follows_new_ids():
    x, ids, weights = (a.detach() for a in layer_inputs("triton"))
    function, graph = layer(xnorm_torch, "triton"), torch.cuda.CUDAGraph()
    function(x, ids, weights)
    with torch.cuda.graph(graph):
        y = function(x, ids, weights)
    ids.copy_(ids.flip(0))
    graph.replay()
    torch.testing.assert_close(y, plain_layer(x, ids, weights))


@pytest.mark.parametrize("axis_type", [AxisType.Auto, AxisType.Explicit])
def test_tokens_that_are_split_over_a_mesh_get_one_routing(axis_type):
    x, ids, weights = layer_inputs("interpret", tokens=8)
    mesh = jax.make_mesh((2,), ("data",), (axis_type,), devices=jax.devices("cpu")[:2])
    sharding = NamedSharding(mesh, PartitionSpec("data"))
    arrays = [jax.device_put(a.detach().numpy(), sharding) for a in (x, ids.int(), weights)]
    with jax.set_mesh(mesh):
        got = jax.jit(jax.grad(lambda *a: jnp.sin(layer(xnorm_jax, "interpret")(*a)).sum(), (0, 2)))(*arrays)
    got = tuple(torch.tensor(a.tolist()) for a in got)
    torch.testing.assert_close(got, with_gradients(plain_layer, x, ids, weights)[1:])


@pytest.mark.parametrize("backend", ["interpret", pytest.param("native", marks=sweep)])
def test_shard_map_splits_the_tokens_and_the_experts_with_no_gather(backend):
    def shard(x, ids, weights):
        routing = xnorm_jax.route(ids - 2 * jax.lax.axis_index("experts"), 2, backend=backend)
        rows = xnorm_jax.dispatch(x, routing, backend=backend)
        return jax.lax.psum(xnorm_jax.combine(rows * rows, routing, weights, backend=backend), "experts")

    inputs, tokens = layer_inputs(backend, tokens=8), PartitionSpec("data")
    mesh = jax.make_mesh((2, 2), ("data", "experts"), (AxisType.Auto,) * 2, devices=jax.devices("cpu")[:4])
    arrays = [jax.device_put(a.detach().numpy(), NamedSharding(mesh, tokens)) for a in inputs]
    mapped = jax.shard_map(shard, mesh=mesh, in_specs=tokens, out_specs=tokens)
    step = jax.jit(jax.grad(lambda *a: jnp.sin(mapped(*a)).sum(), (0, 2))).lower(*arrays).compile()
    got = tuple(torch.tensor(a.tolist()) for a in step(*arrays))
    torch.testing.assert_close(got, with_gradients(plain_layer, *inputs)[1:])
    assert "all-gather" not in step.as_text()


@on_kernels
def test_a_routing_from_elsewhere_writes_nothing_outside_the_result(backend):
    x, ids, _ = layer_inputs(backend)
    routing = xnorm_torch.route(ids, 4, backend=backend)
    with guarded():
        xnorm_torch.dispatch(x.detach()[:2], routing._replace(places=routing.places[:2]), backend=backend)


IDS = torch.zeros(3, 2, dtype=torch.int32)


@pytest.mark.parametrize(
    ("call", "error", "words"),
    [
        (lambda r: xnorm_torch.route(IDS.float(), 2), TypeError, "expert_ids must have dtype int32 or int64"),
        (lambda r: xnorm_torch.route(IDS[0], 2), ValueError, r"\[tokens, slots\]"),
        (lambda r: xnorm_torch.route(IDS, 0), ValueError, "num_experts must be from 1"),
        (lambda r: xnorm_torch.route(IDS, 2.0), TypeError, "num_experts must be an integer"),
        (lambda r: xnorm_torch.dispatch(torch.ones(4, 8), r), ValueError, "a row for each token"),
        (lambda r: xnorm_torch.dispatch(torch.ones(3, 8), IDS), TypeError, "what `route` returns"),
        (lambda r: xnorm_torch.dispatch(torch.ones(3, 8), routing=None), TypeError, "what `route` returns"),
        (lambda r: xnorm_torch.combine(torch.ones(3, 8), r), ValueError, "y must have a row for each slot"),
        (lambda r: xnorm_torch.combine(torch.ones(6, 8), r, torch.ones(2, 3)), ValueError, "weights must"),
    ],
)
def test_errors(call, error, words):
    with pytest.raises(error, match=words):
        call(xnorm_torch.route(IDS, 2))
