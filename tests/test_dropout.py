"""Dropout's masks: that they are random, and a function of the seed and the element's index alone."""

import math
from unittest import mock

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import torch
from jax.sharding import NamedSharding
from jax.sharding import PartitionSpec as P
from torch.utils.checkpoint import checkpoint

import xnorm_jax
import xnorm_torch
from tests.harness import BACKENDS, FRONTENDS, KERNELS, device_of, dropout_mask, randn, same_bits, through
from tests.test_jax_sharding import COLLECTIVES, every_mesh, make_mesh
from tests.torch_closeness import with_gradients
from xnorm import Dropout, _plan

every_backend = pytest.mark.parametrize("backend", BACKENDS)
on_kernels = pytest.mark.parametrize("backend", KERNELS)
every_frontend = pytest.mark.parametrize("frontend", FRONTENDS)
SHAPE = (3, 4, 64)  # most tests share its kernels
SIGMAS = 5.5  # a fair mask strays this far once in 26 million checks


def drop(module, x, seed, backend, p=0.5, **options):
    return module.add_rms_norm(x, None, dropout=Dropout(p, seed), backend=backend, **options)[1]


def ones(backend, shape=SHAPE):
    return torch.ones(shape, device=device_of(backend))


def mask(frontend, backend, seed, shape=SHAPE, p=0.5, **options):
    function = through(frontend, "add_rms_norm")
    _, dropped = function(ones(backend, shape), None, dropout=Dropout(p, seed), backend=backend, **options)
    return dropped.cpu() != 0


def expected(seed, shape=SHAPE):
    return dropout_mask(shape, 0.5, seed)


def standardised(shape, p, seed):
    """A mask with mean 0 and variance 1, if it is fair."""
    return (dropout_mask(shape, p, seed).double() - (1 - p)) / math.sqrt(p * (1 - p))


def assert_unbiased(values, axis=None):
    """Each mean is as near 0 as that of independent values of variance 1."""
    means = values.mean(axis)
    assert means.abs().max() * math.sqrt(values.numel() / means.numel()) < SIGMAS


@pytest.mark.parametrize("p", [0.001, 0.1, 0.5, 0.9])
def test_the_rate(p):
    values = standardised((1024, 1024), p, 1)
    assert_unbiased(values)
    if p >= 0.1:
        assert_unbiased(values, 0)
        assert_unbiased(values, 1)
    for period in (2, 4, 8):  # of the columns that may share one draw
        assert_unbiased(values.view(-1, period), 0)


@pytest.mark.parametrize("p", [0.1, 0.5])
def test_elements_are_independent(p):
    values = standardised((2**20,), p, 2)
    for lag in {*range(1, 17), *(2**power + step for power in range(5, 20) for step in (-1, 0, 1))}:
        assert_unbiased(values[lag:] * values[:-lag])


@pytest.mark.parametrize("by", ["rows", "columns"])
def test_every_two_rows_and_columns_are_independent(by):
    values = standardised((64, 4096), 0.5, 3) if by == "rows" else standardised((4096, 64), 0.5, 3).T
    assert (values @ values.T).fill_diagonal_(0).abs().max() / math.sqrt(4096) < SIGMAS


def test_neighbouring_seeds_are_independent():
    seeds = [*range(-2, 8), 2**16, 2**16 + 1, 2**31 - 1, -(2**31)]
    values = torch.stack([standardised((2**14,), 0.5, seed) for seed in seeds])
    for shift in range(17):  # nor is one mask another that has slid along
        products = values @ values.roll(shift, 1).T
        assert products.fill_diagonal_(0).abs().max() / math.sqrt(2**14) < SIGMAS


@every_backend
@every_frontend
@pytest.mark.parametrize(
    ("shape", "group_size"), [((840,), None), ((8, 105), None), ((2, 3, 140), 20), ((280, 3), None)], ids=str
)
def test_one_mask_for_every_frontend_backend_and_shape(shape, group_size, frontend, backend):
    got = mask(frontend, backend, 7, shape, group_size=group_size)
    assert torch.equal(got.flatten(), expected(7, (1000,))[:840])


@every_backend
def test_the_backward_pass_has_the_same_mask_beside_a_trained_scale_for_each_sample(backend):
    """The scale's gradient makes that pass alone count samples and rows apart."""
    x, scale = (ones(backend, shape).requires_grad_() for shape in (SHAPE, (3, 1, 64)))
    dropped = drop(xnorm_torch, x, 7, backend, x_scale=scale)
    d_x, d_scale = torch.autograd.grad(dropped, (x, scale), x.detach())
    assert torch.equal(d_scale, dropped.sum(1, keepdim=True))
    assert torch.equal(dropped.cpu(), expected(7) * 2.0) and torch.equal(d_x, dropped)


@every_backend
def test_the_index_is_not_the_place_in_memory(backend):
    x = ones(backend, (4, 3, 64)).transpose(0, 1).requires_grad_()
    dropped = drop(xnorm_torch, x, 7, backend)
    (d_x,) = torch.autograd.grad(dropped, x, x.detach())
    assert torch.equal(dropped.cpu(), expected(7) * 2.0) and torch.equal(d_x, dropped)


@every_backend
@every_frontend
@pytest.mark.parametrize("seed", [7, -7, 2**31 - 1])
def test_an_array_seed_is_its_int(seed, frontend, backend):
    for shape in ((), (1,)):
        array = torch.full(shape, seed, dtype=torch.int32, device=device_of(backend))
        assert torch.equal(mask(frontend, backend, array), expected(seed))
    assert torch.equal(mask(frontend, backend, seed), expected(seed))


@on_kernels
@pytest.mark.parametrize("make", [jax.random.key, jax.random.PRNGKey])
def test_jax_keys(make, backend):
    keys = [make(0), make(1), *jax.random.split(make(0))]
    step = jax.jit(lambda key, backend: drop(xnorm_jax, jnp.ones(SHAPE), key, backend), static_argnums=1)
    masks = [np.asarray(step(key, backend)) for key in keys]
    assert len({array.tobytes() for array in masks}) == len(keys)
    for key, array in zip(keys, masks, strict=True):
        np.testing.assert_array_equal(array, drop(xnorm_jax, jnp.ones(SHAPE), key, "native"))


@on_kernels
def test_a_new_seed_plans_nothing(backend):
    x = ones(backend).requires_grad_()

    def gradient(seed):
        return torch.autograd.grad(drop(xnorm_torch, x, seed, backend), x, x.detach())[0].cpu()

    gradient(2)
    for seed in (0, 1, 16, -5, 2**31 - 1):  # Triton would specialise on 1, and on multiples of 16
        with mock.patch.object(_plan, "plan", None):
            got = gradient(seed)
        assert torch.equal(got, expected(seed) * 2.0)


@every_backend
def test_a_new_seed_traces_nothing_in_jax(backend):
    x = jnp.ones(SHAPE)
    drop(xnorm_jax, x, 2, backend)
    with jax.no_tracing():
        got = drop(xnorm_jax, x, 3, backend)
    np.testing.assert_array_equal(got, expected(3) * 2.0)
    traced = jax.jit(lambda seed: drop(xnorm_jax, x, seed, backend))
    np.testing.assert_array_equal(traced(3), got)


@on_kernels
@pytest.mark.parametrize("kind", ["int", "array"])
def test_a_new_seed_is_not_compiled_again(kind, backend):
    torch.compiler.reset()
    step = torch.compile(
        lambda x, seed: drop(xnorm_torch, x, seed, backend), fullgraph=True, dynamic=True, backend="aot_eager"
    )
    for seed in (2, 3, 40):
        given = seed if kind == "int" else torch.tensor(seed, dtype=torch.int32, device=device_of(backend))
        with torch.compiler.set_stance("default" if seed == 2 else "fail_on_recompile"):
            got = step(ones(backend), given)
        assert torch.equal(got.cpu(), expected(seed) * 2.0)


@every_backend
@every_frontend
def test_none_or_all_are_dropped(frontend, backend):
    x, r = (randn(*SHAPE, backend=backend, seed=seed) for seed in (0, 1))
    function = through(frontend, "add_rms_norm")
    for p, branch in ((0, x), (1, torch.zeros_like(x))):
        got = function(x, r, dropout=Dropout(p, 1), backend=backend)
        assert all(map(same_bits, got, function(branch, r, backend=backend)))


@every_backend
def test_what_is_dropped_has_no_gradient(backend):
    x = randn(*SHAPE, backend=backend, grad=True)
    dropped, d_x = with_gradients(lambda x: drop(xnorm_torch, x, 1, backend, p=1.0), [x])
    assert not dropped.any() and not d_x.any()


@every_backend
@pytest.mark.parametrize("compiled", [False, True])
def test_no_seed_follows_the_generator(compiled, backend):
    def function(x):
        return torch.stack([drop(xnorm_torch, x, None, backend) for _ in range(2)])

    torch.compiler.reset()
    compiler = "inductor" if backend == "triton" else "aot_eager"
    step = torch.compile(function, fullgraph=True, backend=compiler) if compiled else function
    x = ones(backend).requires_grad_()
    torch.manual_seed(1)
    first, second = step(x), step(x)
    assert len({tuple(m.flatten().tolist()) for m in (*first, *second)}) == 4
    assert torch.equal(torch.autograd.grad(first.sum(), x)[0], first.sum(0))
    torch.manual_seed(1)
    assert torch.equal(step(x), first) and torch.equal(step(x), second)


@on_kernels
@pytest.mark.parametrize("reentrant", [False, True])
def test_no_seed_under_checkpointing(reentrant, backend):
    def function(x):
        return drop(xnorm_torch, x, None, backend).square() / 2

    x = ones(backend).requires_grad_()
    y = checkpoint(function, x, use_reentrant=reentrant)
    y.sum().backward()
    assert y.any() and torch.equal(x.grad, 2 * y)


@pytest.mark.gpu
def test_no_seed_in_a_cuda_graph():
    x, stream = ones("triton").requires_grad_(), torch.cuda.Stream()

    def step():
        y, dropped = xnorm_torch.add_rms_norm(x, None, dropout=Dropout(0.5), backend="triton")
        (d_x,) = torch.autograd.grad((y, dropped), x, (torch.zeros_like(y), x.detach()))
        return dropped.detach(), d_x

    stream.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(stream):
        step()
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph(), stream=stream):
        dropped, d_x = step()

    def replay():
        graph.replay()
        assert torch.equal(dropped, d_x)
        return dropped.clone()

    torch.manual_seed(1)
    first, second = replay(), replay()
    torch.manual_seed(1)
    assert torch.equal(replay(), first) and not torch.equal(first, second)


def test_no_seed_is_an_error_in_jax():
    with pytest.raises((TypeError, ValueError), match="seed"):
        drop(xnorm_jax, jnp.ones(SHAPE), None, "auto")


@every_backend
@pytest.mark.parametrize("axes", [(0, 0), (0, None), (None, 0)], ids=str)
def test_vmap_has_the_local_index(axes, backend):
    seeds = torch.tensor([5, 6], dtype=torch.int32, device=device_of(backend))
    arrays = ones(backend, (2, *SHAPE)), seeds
    arrays = [array[0] if axis is None else array for array, axis in zip(arrays, axes, strict=True)]
    masks = torch.stack([expected(5), expected(5 if axes[1] is None else 6)]) * 2.0

    def both(module, grad):
        def function(x, seed):
            return drop(module, x, seed, backend)

        return lambda *arrays: (function(*arrays), grad(lambda *a: function(*a).sum())(*arrays))

    in_torch = torch.func.vmap(both(xnorm_torch, torch.func.grad), axes)(*arrays)
    in_jax = xnorm_torch.from_jax(jax.vmap(both(xnorm_jax, jax.grad), axes)(*xnorm_jax.from_torch(arrays)))
    assert all(torch.equal(got.cpu(), masks) for got in (*in_torch, *in_jax))


@every_mesh
@pytest.mark.parametrize("backend", ["native", "interpret"])
@pytest.mark.parametrize("spec", [P("a", "b"), P(None, ("b", "a")), P("b", None, "a")], ids=str)
def test_a_mesh_has_the_whole_array_s_index(spec, backend, types):
    mesh, shape = make_mesh(types), (2, 4, 32)
    x = jax.device_put(np.ones(shape, np.float32), NamedSharding(mesh, spec))

    def step(x):
        dropped, pull_back = jax.vjp(lambda x: drop(xnorm_jax, x, 7, backend, group_size=8), x)
        return dropped, *pull_back(x)

    with jax.set_mesh(mesh):
        compiled = jax.jit(step).lower(x).compile()
    for got in compiled(x):
        np.testing.assert_array_equal(got, expected(7, shape) * 2.0)
    assert not [name for name in COLLECTIVES if name in compiled.as_text()]


@every_mesh
@pytest.mark.parametrize("backend", ["native", "interpret"])
def test_shard_map_has_the_local_index(backend, types):
    mesh, spec, seeds = make_mesh(types), P(("a", "b")), np.array([5, 5, 6, 7], np.int32)
    arrays = jax.device_put((np.ones((8, 32), np.float32), seeds), NamedSharding(mesh, spec))
    function = jax.shard_map(
        lambda x, seed: drop(xnorm_jax, x, seed, backend), mesh=mesh, in_specs=spec, out_specs=spec
    )
    with jax.set_mesh(mesh):
        got = jax.jit(function)(*arrays)
    np.testing.assert_array_equal(got, torch.cat([expected(int(seed), (2, 32)) for seed in seeds]) * 2.0)
