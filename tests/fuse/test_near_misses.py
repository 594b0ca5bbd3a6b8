"""Code that only resembles a chain computes what it did, and so does code that is put together at random."""

import random

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax
from jax.ad_checkpoint import checkpoint_name

import xnorm_jax
from tests.fuse.common import arrays, assert_same, count_ops, steps
from tests.fuse.models import gemma_rms, layer_norm, rms


def norm(x, inside=lambda a: a, axis=-1):
    return x * inside(lax.rsqrt((x * x).mean(axis, keepdims=True) + 1e-6))


def with_its_statistic(x):
    rstd = lax.rsqrt((x * x).mean(-1, keepdims=True) + 1e-6)
    return x * rstd, rstd


def flipped_rope(x):
    a, b = jnp.split(x, 2, -1)
    return x * jnp.cos(x[0]) + jnp.concatenate([b, a], -1) * jnp.sin(x[1])


def wrong_statistic(x):
    return x * lax.rsqrt((x * x).mean(-1) + 1e-6)  # it broadcasts along the wrong axis


own_vjp = jax.custom_vjp(lambda x: norm(x))
own_vjp.defvjp(lambda x: (norm(x), None), lambda _, g: (3 * g,))
own_jvp = jax.custom_jvp(lambda x: norm(x))
own_jvp.defjvps(lambda t, *_: 3 * t)

MISSES = {
    "axis": (lambda x: norm(x, axis=0), "another axis"),
    "eps_outside": (lambda x: x / (jnp.sqrt((x * x).mean(-1, keepdims=True)) + 0.1), "outside the root"),
    "unbiased": (
        lambda x: (x - x.mean(-1, keepdims=True)) * lax.rsqrt(x.var(-1, keepdims=True, ddof=1) + 0.1),
        "",
    ),
    "floor": (lambda x: x * lax.rsqrt(jnp.maximum((x * x).mean(-1, keepdims=True), 1.0)), ""),
    "flipped_rope": (flipped_rope, "not as a rope does"),
    "wrong_statistic": (wrong_statistic, ""),
    "stop_gradient": (lambda x: norm(x, lax.stop_gradient), ""),
    "checkpoint_name": (lambda x: norm(x, lambda a: checkpoint_name(a, "rstd")), ""),
    "barrier": (lambda x: norm(x, lax.optimization_barrier), ""),
    "used_elsewhere": (with_its_statistic, "other code uses a value"),
    "custom_vjp": (own_vjp, None),
    "custom_jvp": (own_jvp, None),
}


@pytest.mark.parametrize("name", MISSES)
def test_near_misses(name):
    (f, reason), inputs = MISSES[name], arrays((16, 16))
    report = xnorm_jax.explain(f, *inputs)
    assert not report.fused and not count_ops(xnorm_jax.fuse(f, backend="interpret"), *inputs)
    assert not report.left if reason is None else reason in report.left[0].reason
    assert_same(f, *inputs)


@pytest.mark.parametrize(("clip", "slope"), [(jnp.clip, 0.5), (lambda x, a, b: lax.clamp(a, x, b), 0)])
def test_a_clip_keeps_its_gradient_at_the_limit(clip, slope):
    def f(gate, up):
        return jax.nn.silu(jnp.minimum(gate, 1.0)) * clip(up, -1.0, 1.0)

    ones = jnp.ones((2, 16))
    gradient = jax.grad(lambda up: xnorm_jax.fuse(f, backend="interpret")(ones, up).sum())(ones)
    np.testing.assert_allclose(gradient, slope * jax.nn.silu(ones), rtol=1e-6)
    assert_same(f, ones, ones)


def test_a_reshape_that_also_transposes_ends_the_chain():
    def f(x, r, w):
        return rms(lax.reshape(x + r, x.shape, dimensions=(1, 0)), w)

    x, r, w = arrays((16, 16), (16, 16), (16,))
    assert steps(f, x, r, w) == ["rms_norm"]
    np.testing.assert_allclose(xnorm_jax.fuse(f, backend="interpret")(x, r, w), f(x, r, w), rtol=1e-5)


def test_a_named_sum_stays_for_the_policy_that_saves_it():
    def f(x, r, w):
        return rms(checkpoint_name(x + r, "sum"), w)

    inputs = arrays((4, 16), (4, 16), (16,))
    assert steps(f, *inputs) == ["rms_norm"]
    assert "name=sum" in str(jax.make_jaxpr(xnorm_jax.fuse(f, backend="interpret"))(*inputs))


def test_float64_is_left():
    with jax.enable_x64():
        x, w = arrays((4, 16), (16,), dtype="float64")
        assert "float64" in xnorm_jax.explain(rms, x, w).left[0].reason
        assert jnp.array_equal(xnorm_jax.fuse(rms, backend="interpret")(x, w), jax.jit(rms)(x, w))


def turned(x, cos, sin):
    return x * cos + jnp.concatenate([-x[..., 4:], x[..., :4]], -1) * sin


# Each takes the row, another array of its shape, and two vectors. Every axis has one size, to invite mix-ups.
PIECES = (
    *[lambda h, other, u, v: rms(h, u), lambda h, other, u, v: h + other] * 3,
    lambda h, other, u, v: gemma_rms(h, v),
    lambda h, other, u, v: layer_norm(h) * u + v,
    lambda h, other, u, v: norm(h, axis=1),
    lambda h, other, u, v: h * (1 + other[:, :1]) + other[:, 1:2],
    lambda h, other, u, v: h * other[..., :1],
    lambda h, other, u, v: h * u[:, None],
    lambda h, other, u, v: h + v,
    lambda h, other, u, v: h - other,
    lambda h, other, u, v: h * 0.5,
    lambda h, other, u, v: h * jax.nn.silu(other),
    lambda h, other, u, v: jax.nn.gelu(h) * other,
    lambda h, other, u, v: turned(h, other[0], other[1]),
    lambda h, other, u, v: turned(h, u, v),
    lambda h, other, u, v: h.transpose(1, 0, 2),
    lambda h, other, u, v: h.swapaxes(1, 2),
    lambda h, other, u, v: norm(h.reshape(8, 64)).reshape(h.shape),
    lambda h, other, u, v: norm(h.reshape(8, 8, 2, 4)).reshape(h.shape),
    lambda h, other, u, v: lax.stop_gradient(h),
    lambda h, other, u, v: h @ other[0] / 3,
)


def random_function(seed):
    def f(x, r, u, v):
        rng, values = random.Random(seed), [r, x]
        for _ in range(8):
            row = values[-1] if rng.random() < 0.85 else rng.choice(values)
            values.append(rng.choice(PIECES)(row, rng.choice(values), u, v))
        return values[-1], rng.choice(values[2:])

    return f


def swept(seed):
    reason = "a gradient's terms cancel, and the plain run's own error is several times larger without jit"
    cancels = pytest.mark.xfail(seed in (28, 35, 186), reason=reason, raises=AssertionError)
    return pytest.param(seed, marks=[pytest.mark.sweep, cancels])


@pytest.mark.parametrize("seed", [*range(6), *map(swept, range(6, 200))])
def test_random_graphs(seed):
    f, inputs = random_function(seed), arrays((8, 8, 8), (8, 8, 8), (8,), (8,), seed=seed)
    assert count_ops(xnorm_jax.fuse(f, backend="interpret"), *inputs) == len(steps(f, *inputs))
    assert_same(f, *inputs)
