"""A call that `jit` has cached is differentiated for some inputs, then for others, and then as at first."""

import functools

import jax
import numpy as np
import pytest

import xnorm_jax
from tests.fuse.common import arrays

sweep = pytest.mark.sweep

OPS = {
    "norm": lambda x, w, backend: xnorm_jax.rms_norm(x, w[0], backend=backend),
    "rope": lambda x, w, backend: xnorm_jax.rope(x, w[0], w[1], backend=backend),  # only a table's needs `x`
    "dot": lambda x, w, backend: xnorm_jax.fp8.dot(x, w, backend=backend),
}
OUTSIDE = {
    "remat": jax.checkpoint,
    "scan": lambda f: lambda x, w: jax.lax.map(lambda x: f(x, w), x[None]),
}


def gradient(f, places):
    return jax.grad(lambda x, w: jax.numpy.sin(f(x, w)).sum(), places)


@pytest.mark.parametrize("mapped", [False, pytest.param(True, marks=sweep)])
@pytest.mark.parametrize("between", [0, 1])
@pytest.mark.parametrize("outside", ["remat", pytest.param("scan", marks=sweep)])
@pytest.mark.parametrize("op", OPS)
def test_it_is_traced_as_it_was_at_first(op, outside, between, mapped):
    f, given = functools.partial(OPS[op], backend="interpret"), arrays((2, 3, 16), (16, 16))
    f = jax.vmap(f, (0, None)) if mapped else f

    def traced():
        return jax.jit(gradient(OUTSIDE[outside](lambda x, w: f(x, w)), (0, 1))).trace(*given).jaxpr

    def primitives(jaxpr):
        inner = [name for body in jax.extend.core.subjaxprs(jaxpr) for name in primitives(body)]
        return [(e.primitive.name, [v.aval for v in e.outvars]) for e in jaxpr.eqns] + inner

    jax.clear_caches()
    first = primitives(traced())
    jax.clear_caches()
    for places in ((0, 1), between):
        jax.eval_shape(gradient(f, places), *given)
    assert primitives(traced()) == first


def test_a_gradient_is_not_lost():
    given = arrays((3, 16), (1, 16))
    f, native = (functools.partial(OPS["norm"], backend=backend) for backend in ("interpret", "native"))
    for places in ((0, 1), 1):
        jax.eval_shape(gradient(f, places), *given)
    got, expected = (jax.jit(gradient(jax.checkpoint(g), (0, 1)))(*given) for g in (f, native))
    jax.tree.map(functools.partial(np.testing.assert_allclose, atol=1e-5), got, expected)
