"""`wrap_torch`, against the same functions written in JAX."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import torch
import torch.nn.functional as F

import xnorm_jax
import xnorm_torch
from xnorm_jax import wrap_torch


def normal(*shape):
    return jnp.asarray(np.random.default_rng(sum(shape)).standard_normal(shape, np.float32))


def assert_close(ours, theirs):
    assert jax.tree.structure(ours) == jax.tree.structure(theirs)
    torch.testing.assert_close(*(list(map(np.array, jax.tree.leaves(tree))) for tree in (ours, theirs)))


def model(xp, params, x, rows, *, power):
    h = xp.tanh(x[rows] * params["w"] + params["b"][0]) ** power
    return {"loss": h.sum(), "rest": (h, rows + 1, None)}


def grad(f):
    return jax.grad(lambda *args: f(*args)["loss"], argnums=(0, 1))


def vmap(f):
    return lambda params, x, rows: jax.vmap(f, (None, 0, None))(params, jnp.stack([x, 2 * x]), rows)


def grad_of_vmap(f):
    return grad(lambda *args: {"loss": vmap(f)(*args)["loss"].sum()})


TRANSFORMS = {
    "eager": lambda f: f,
    "jit": jax.jit,
    "grad": grad,
    "jit-vmap": lambda f: jax.jit(vmap(f)),
    "jit-vmap-grad": lambda f: jax.jit(vmap(grad(f))),
    "jit-grad-vmap": lambda f: jax.jit(grad_of_vmap(f)),
    "jit-grad-checkpoint": lambda f: jax.jit(grad(jax.checkpoint(f))),
}


@pytest.mark.parametrize("transform", TRANSFORMS.values(), ids=TRANSFORMS)
def test_nested_arguments_and_results(transform, device):
    args = {"w": normal(4), "b": [normal(1)]}, normal(5, 4), jnp.array([4, 0, 2])
    ours = transform(functools.partial(wrap_torch(model), torch, power=2))
    theirs = jax.jit(transform(functools.partial(model, jnp, power=2)))
    assert_close(ours(*args), theirs(*args))


def test_shard_map_sums_over_the_shards():
    def loss_and_grads(sin_times):
        def loss(x, w):
            return jax.lax.psum(sin_times(x, w).sum(), "rows")

        mesh = jax.sharding.Mesh(jax.devices("cpu")[:2], "rows")
        sharded = jax.shard_map(loss, mesh=mesh, in_specs=(jax.P("rows"), jax.P()), out_specs=jax.P())
        return jax.jit(jax.value_and_grad(sharded, (0, 1)))(normal(4, 3), normal(3))

    assert_close(
        loss_and_grads(wrap_torch(lambda x, w: x.sin() * w)), loss_and_grads(lambda x, w: jnp.sin(x) * w)
    )


def test_unused_inputs_and_outputs_add_no_nan():
    wrapped = wrap_torch(lambda x, y: (x * 2, x.sqrt()))
    grads = jax.grad(lambda x, y: wrapped(x, y)[0].sum(), (0, 1))(jnp.zeros(3), jnp.ones(2))
    assert_close(grads, (jnp.full(3, 2.0), jnp.zeros(2)))


def test_complex_gradients_follow_jax():
    def gradient(exp):
        return jax.jit(jax.grad(lambda z: (exp(z) * (1 + 2j)).real.sum()))(normal(3) + 1j)

    assert_close(gradient(wrap_torch(torch.exp)), gradient(jnp.exp))


def test_narrow_dtypes_scalars_and_empty_arrays(device):
    arrays = [jnp.ones((0, 3)), jnp.float32(2), jnp.array([True, False])]
    arrays += [jnp.array([1.5, -2], dtype) for dtype in (jnp.bfloat16, jnp.float8_e4m3fn)]
    for ours, theirs in zip(wrap_torch(lambda tensors: tensors)(arrays), arrays, strict=True):
        np.testing.assert_array_equal(ours, theirs, strict=True)


def test_a_module_s_shapes_are_inferred_and_its_weights_are_read_afresh(device):
    layer = torch.nn.LayerNorm(4, device=device)
    wrapped, x = jax.jit(wrap_torch(layer)), normal(2, 4)
    before = wrapped(x).block_until_ready()
    torch.nn.init.constant_(layer.weight, 2)
    assert_close(wrapped(x), 2 * before)
    jax.grad(lambda x: wrapped(x).sum())(x).block_until_ready()
    assert layer.weight.grad is None and layer.weight.device.type == device


def test_xnorm_s_own_pytorch_layer(device):
    def value_and_grad(norm):
        return jax.jit(jax.value_and_grad(lambda x, z: norm(x, z)[:, 0].sum()))(
            normal(2, 64), normal(2, 64) + 1
        )

    layer = xnorm_torch.LayerNormGated(64, device=device)
    expected = value_and_grad(lambda x, z: xnorm_jax.layer_norm_gated(x, None, z, eps=1e-5))
    assert_close(value_and_grad(wrap_torch(layer)), expected)


def test_the_function_reads_the_array_s_own_memory(device):
    addresses = []

    def fn(x):
        addresses.append(x.data_ptr())
        return x

    x = normal(64)
    wrap_torch(fn, out_type=x)(x).block_until_ready()
    assert addresses == [x.unsafe_buffer_pointer()]


def test_eager_calls_trace_once_per_shape():
    devices = []
    wrapped = wrap_torch(lambda x: devices.append(x.device.type) or x)
    for size in 2, 3, 2, 3:
        wrapped(normal(size)).block_until_ready()
    assert devices.count("meta") == 2


def needs_data(x):
    return {"b": x * x.max().item(), "a": -x}


@pytest.mark.parametrize("as_function", [False, True])
def test_out_type_is_matched_by_key(as_function):
    x, like = jnp.array([1.0, 3.0]), jax.ShapeDtypeStruct((2,), jnp.float32)
    out_type = (lambda x: {"a": x, "b": x}) if as_function else {"a": like, "b": like}
    assert_close(wrap_torch(needs_data, out_type)(x), {"a": -x, "b": 3 * x})


def fails(x):
    raise KeyError("no such layer")


def test_an_exception_reaches_the_caller(device):
    x = normal(2)
    with pytest.raises(ValueError, match="no such layer"):
        wrap_torch(fails)(x)
    with pytest.raises(jax.errors.JaxRuntimeError, match="no such layer"):
        jax.jit(wrap_torch(fails, out_type=x))(x).block_until_ready()
    assert_close(wrap_torch(torch.neg)(x), -x)


def test_random_numbers_are_refused_under_grad_only():
    dropout, x = torch.nn.Dropout(0.5), jnp.ones(64)
    assert set(wrap_torch(dropout)(x).tolist()) == {0, 2}
    with pytest.raises(ValueError, match="draws random numbers"):
        jax.grad(lambda x: wrap_torch(dropout)(x).sum())(x)
    assert_close(jax.grad(lambda x: wrap_torch(dropout.eval())(x).sum())(x), x)


def test_random_numbers_are_refused_with_out_type_too():
    def unused_draw(x):
        torch.rand(1, device=x.device)
        return 2 * x

    def gradient(fn):
        return jax.grad(lambda x: wrap_torch(fn, jax.ShapeDtypeStruct(x.shape, x.dtype))(x).sum())(x)

    x = jnp.ones(64)
    assert_close(gradient(unused_draw), 2 * x)
    with pytest.raises(Exception, match="draws random numbers"):
        gradient(torch.nn.Dropout(0.5)).block_until_ready()


def test_attention_without_dropout_is_not_random():
    attention = wrap_torch(lambda v: F.scaled_dot_product_attention(v * 0, v * 0, v).sum())
    assert_close(jax.grad(attention)(normal(1, 1, 2, 8)), jnp.ones((1, 1, 2, 8)))


SCALAR = jax.ShapeDtypeStruct((), jnp.float32)


@pytest.mark.parametrize(
    ("fn", "out_type", "error", "message"),
    [
        (3, None, TypeError, "fn is a int"),
        (needs_data, None, ValueError, "pass out_type"),
        (lambda x: x + x.data_ptr(), None, ValueError, "address.*pass out_type"),
        (torch.argmax, None, TypeError, "result has dtype torch.int64.*narrow"),
        (torch.relu_, None, ValueError, r"wrote to args\[0\]"),
        (lambda x: x.neg_().sum(), SCALAR, jax.errors.JaxRuntimeError, r"wrote to args\[0\]"),
        (torch.neg, SCALAR, jax.errors.JaxRuntimeError, r"returned result: torch.float32 \(2,\); expected"),
        (torch.neg, (2,), TypeError, "out_type is"),
    ],
)
def test_bad_functions(fn, out_type, error, message):
    with pytest.raises(error, match=message):
        wrap_torch(fn, out_type)(normal(2)).block_until_ready()
