"""A rope that is written for one head and mapped over the others, as Equinox's is."""

import jax
import jax.numpy as jnp
import pytest

from tests.fuse.common import arrays, assert_same, steps
from tests.fuse.models import rms
from tests.fuse.test_spellings import every_two, halves, strided, unstacked

HEADS, TABLE = (4, 4, 16), (4, 8)  # as many heads as tokens, so that a mix-up would raise nothing


def by_head(rope):
    return jax.vmap(rope, (1, None, None), 1)


def turned(x, sign=-1):
    return jnp.concatenate([sign * x[:, 8:], x[:, :8]], -1)


def doubled(x, cos, sin, sign=-1):
    return x * jnp.tile(cos, 2) + turned(x, sign) * jnp.tile(sin, 2)


@pytest.mark.parametrize("spelling", [doubled, halves, strided, unstacked, every_two])
def test_spellings(spelling):
    inputs = arrays(HEADS, TABLE, TABLE)
    assert steps(by_head(spelling), *inputs) == ["rope"]
    assert_same(by_head(spelling), *inputs)


def test_after_a_norm_and_with_tables_for_each_example():
    def f(x, w, cos, sin):
        return jax.vmap(by_head(doubled))(rms(x, w), cos, sin) / 4

    inputs = arrays((4, *HEADS), (16,), (4, *TABLE), (4, *TABLE), dtype="bfloat16")
    assert steps(f, *inputs) == ["rms_norm rope multiply"]
    assert_same(f, *inputs)


@pytest.mark.parametrize(
    "rope",
    [
        lambda x, cos, sin: doubled(x, cos, sin, sign=1),
        lambda x, cos, sin: (lambda t: (x * jnp.tile(cos, 2) + t * jnp.tile(sin, 2), t))(turned(x)),
        lambda x, cos, sin: x * jnp.tile(cos, 2) + jax.lax.stop_gradient(turned(x)) * jnp.tile(sin, 2),
    ],
    ids=["flipped", "used_elsewhere", "stopped"],
)
def test_near_misses(rope):
    inputs = arrays(HEADS, TABLE, TABLE)
    assert steps(by_head(rope), *inputs) == []


def test_a_result_that_is_not_transposed_back_is_the_plain_run_s():
    def f(x, cos, sin):
        return jax.vmap(jax.vmap(doubled, (1, None, None), 0), (0, None, None), 1)(x, cos, sin)

    assert_same(f, *arrays((4, *HEADS), TABLE, TABLE))


def test_equinox_s_attention():
    eqx = pytest.importorskip("equinox")
    attention = eqx.nn.MultiheadAttention(2, 32, key=jax.random.key(0))
    rope = jax.vmap(eqx.nn.RotaryPositionalEmbedding(16), 1, 1)

    def f(x):
        return jax.vmap(lambda x: attention(x, x, x, process_heads=lambda q, k, v: (rope(q), rope(k), v)))(x)

    inputs = arrays((2, 4, 32))
    assert steps(f, *inputs) == ["rope", "rope multiply"]  # the queries are scaled
    assert_same(f, *inputs)
