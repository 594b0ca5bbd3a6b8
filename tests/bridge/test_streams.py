"""Order and lifetime on a GPU, where both frameworks run behind the host."""

import gc

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import torch

from bench import bridge as bench
from xnorm_jax import from_torch, wrap_torch
from xnorm_torch import from_jax, wrap_jax

pytestmark = pytest.mark.gpu


def keep_busy(matmuls=20):
    """Queue work on the current stream, a few milliseconds a matmul."""
    matrix = torch.zeros(4096, 4096, device="cuda")
    for _ in range(matmuls):
        torch.mm(matrix, matrix)


@pytest.mark.parametrize("mode", bench.STREAMS)
@pytest.mark.parametrize(
    ("stress", "hand_over"),
    [(bench.stress_from_jax, from_jax), (bench.stress_from_torch, from_torch)],
    ids=["from_jax", "from_torch"],
)
def test_no_wrong_value_and_no_growth_under_stress(stress, hand_over, mode):
    stress(hand_over, mode, rounds=2)
    before = bench.bytes_in_use()
    assert stress(hand_over, mode) == 0
    assert bench.bytes_in_use() <= before


@pytest.mark.parametrize("side", [False, True], ids=["default", "side"])
def test_each_side_waits_for_the_other_s_queued_writes(side):
    @jax.jit
    def slowly_add_one(x):
        zeros = jax.lax.fori_loop(0, 50, lambda _, zeros: jnp.sin(zeros), jnp.zeros(2**26) * x[0])
        return x + 1 + zeros.max()

    with torch.cuda.stream(torch.cuda.Stream() if side else None):
        for value in 1.0, 2.0:  # the first round compiles, which hides any race
            tensor = torch.zeros(1024, device="cuda")
            keep_busy()
            tensor.fill_(value)
            assert (from_jax(slowly_add_one(from_torch(tensor))) == value + 1).all()


def test_unrelated_streams_are_not_waited_for():
    def round_trip():
        from_jax(jnp.negative(from_torch(tensor)))
        jnp.negative(from_torch(tensor)).block_until_ready()

    tensor, unrelated = torch.ones(8, device="cuda"), torch.cuda.Stream()
    round_trip()
    with torch.cuda.stream(unrelated):
        keep_busy(300)
    round_trip()
    assert not unrelated.query()
    unrelated.synchronize()


def test_a_large_array_goes_back_to_jax_as_soon_as_it_is_dropped():
    def in_use():
        jnp.zeros(1).block_until_ready()
        return jax.devices()[0].memory_stats()["bytes_in_use"]

    bench.bytes_in_use()
    before = in_use()
    tensors = from_jax([jnp.ones(2**24), jnp.ones(2**24)])
    assert in_use() >= before + 2**27
    del tensors
    assert in_use() < before + 2**26


def test_donation_works_after_the_tensor_is_dropped_and_on_a_copy():
    add_one = jax.jit(lambda x: x + 1, donate_argnums=0)
    tensor = torch.zeros(1024, device="cuda")
    for array in jnp.zeros(1024), from_torch(tensor, copy=True):
        for _ in range(3):
            assert from_jax(array).isfinite().all()
            array = add_one(array)
            torch.cuda.synchronize()
            [torch.full_like(tensor, -1) for _ in range(8)]
        np.testing.assert_array_equal(array, np.full(1024, 3))
    assert (tensor == 0).all()


def test_nothing_is_copied():
    array = jnp.ones((256, 256))
    x, w, dy = (torch.ones(256, 256, device="cuda", requires_grad=True) for _ in range(3))
    wrapped = wrap_jax(lambda x, w: jnp.exp(x * w))
    assert bench.gpu_activity(lambda: (from_jax(array), from_torch(x), from_torch(x.T))) == []
    kernels = bench.gpu_activity(lambda: torch.autograd.grad(wrapped(x, w), (x, w), dy))
    assert kernels and not [name for name in kernels if "copy" in name.lower() or "memcpy" in name.lower()]
    assert bench.gpu_activity(lambda: from_jax(array, copy=True))  # the profiler does see a copy


def test_a_tensor_may_be_dropped_during_a_graph_capture():
    dropped, x, graph = from_jax(jnp.ones(8)), torch.ones(8, device="cuda"), torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        y = x + 1
        del dropped
        gc.collect()
    graph.replay()
    assert (y == 2).all()


def test_a_pinned_tensor_stays_on_the_cpu():
    tensor = torch.ones(64).pin_memory()
    array = from_torch(tensor, copy=False)
    assert array.device.platform == "cpu" and array.unsafe_buffer_pointer() == tensor.data_ptr()


def test_wrap_torch_is_ordered_with_writes_to_the_tensors_it_closes_over():
    weight = torch.zeros(8, device="cuda")

    def fn(x):
        keep_busy()
        return x * weight

    x = jnp.ones(8)
    wrapped = wrap_torch(fn, out_type=x)
    for value in 1.0, 2.0:
        keep_busy(40)
        weight.fill_(value)
        y = wrapped(x)
        weight.fill_(-1)
        np.testing.assert_array_equal(y, np.full(8, value))
