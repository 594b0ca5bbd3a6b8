"""What `fuse` and `explain` take: any pytrees, and Flax's and Equinox's models as they are."""

import inspect

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import linen, nnx

import xnorm_jax
from tests.fuse.common import arrays, assert_same, count_ops, steps
from tests.fuse.models import rms
from xnorm_jax import _launch

fuse = xnorm_jax.fuse(backend="interpret")
DTYPES = pytest.mark.parametrize("dtype", ["float32", "bfloat16"])


def assert_close(got, expected):
    jax.tree.map(lambda a, b: np.testing.assert_allclose(a, b, rtol=1e-5, atol=1e-5), got, expected)


@DTYPES
@pytest.mark.parametrize("fast", [True, False])
def test_linen_norms(fast, dtype):
    class Model(linen.Module):
        @linen.compact
        def __call__(self, x):
            x += linen.Dense(16, dtype=x.dtype)(linen.RMSNorm(dtype=x.dtype)(x))
            return linen.LayerNorm(dtype=x.dtype, use_fast_variance=fast)(x)

    (x,) = arrays((2, 4, 16), dtype=dtype)
    leaves, structure = jax.tree.flatten(jax.eval_shape(Model().init, jax.random.key(0), x))
    variables = jax.tree.unflatten(structure, arrays(*[leaf.shape for leaf in leaves], seed=1))
    assert steps(Model().apply, variables, x) == ["rms_norm", "bias add layer_norm"]
    assert all(e.source.startswith(__file__) for e in xnorm_jax.explain(Model().apply, variables, x).fused)
    assert_same(Model().apply, variables, x)


@DTYPES
@pytest.mark.parametrize(("kind", "expected"), [(nnx.RMSNorm, "rms_norm"), (nnx.LayerNorm, "layer_norm")])
def test_nnx_norms(kind, expected, dtype):
    model, (x, w) = kind(16, param_dtype=dtype, rngs=nnx.Rngs(0)), arrays((2, 4, 16), (16,), dtype=dtype)
    model.scale[...] = w
    assert steps(model, x) == [expected]
    assert_same(lambda model, x: model(x), model, x)


class Stateful(nnx.Module):
    def __init__(self):
        rngs = nnx.Rngs(0)
        self.norm, self.batch = nnx.RMSNorm(16, rngs=rngs), nnx.BatchNorm(16, momentum=0.5, rngs=rngs)
        self.dropout, self.again = nnx.Dropout(0.5, rngs=rngs), self.batch

    def __call__(self, x):
        y = self.again(self.dropout(self.batch(self.norm(x))))
        self.last = nnx.Intermediate(y.sum(0))
        return y


@pytest.mark.parametrize(
    "call",
    [
        lambda fuse, model, x: fuse(model)(x),
        lambda fuse, model, x: fuse(model.__call__)(x),
        lambda fuse, model, x: fuse(lambda x, given: given["model"](x))(x, given={"model": model}),
        lambda fuse, model, x: nnx.jit(nnx.grad(fuse(lambda model, x: jnp.sin(model(x)).sum())))(model, x),
    ],
    ids=["model", "method", "argument", "training"],
)
def test_nnx_state_is_updated(call):
    def numbers(model):
        return nnx.state(model, nnx.Not(nnx.RngKey))

    (x,), model, plain = arrays((8, 16)), Stateful(), Stateful()
    assert steps(model, x) == ["rms_norm"]  # and it changes nothing
    for _ in range(2):
        assert_close(call(fuse, model, x), call(lambda f: f, plain, x))
        assert_close(numbers(model), numbers(plain))
    assert model.dropout.rngs.count[...] == 2 and model.again is model.batch


def test_a_fused_model_sees_its_new_parameters():
    (x,), model = arrays((4, 16)), nnx.RMSNorm(16, rngs=nnx.Rngs(0))
    fused = fuse(model)
    first = fused(x)
    model.scale[...] *= 2
    assert jnp.array_equal(fused(x), 2 * first)


@pytest.mark.parametrize("backend", ["auto", "interpret"])
@pytest.mark.parametrize("part", [lambda model: model, lambda model: model.__call__], ids=["model", "method"])
@pytest.mark.parametrize("library", ["equinox", "flax.nnx"])
def test_a_fused_model_gets_its_gradients(library, part, backend):
    def loss(model):
        return jnp.sin(model(x)).sum()

    (x,), module = arrays((16,)), pytest.importorskip(library)
    if module is nnx:
        model, grad = nnx.LayerNorm(16, rngs=nnx.Rngs(0)), nnx.grad
    else:
        model, grad = module.nn.LayerNorm(16), module.filter_grad
    got = jax.tree.leaves(grad(loss)(xnorm_jax.fuse(part(model), backend=backend)))
    assert len(got) == 2
    assert_close(got, jax.tree.leaves(grad(loss)(model)))


@DTYPES
def test_equinox_models_under_vmap(dtype):
    eqx = pytest.importorskip("equinox")

    class Model(eqx.Module):
        first: eqx.nn.RMSNorm
        second: eqx.nn.LayerNorm
        activation: object

        def __call__(self, x):
            return jax.vmap(self.second)(x + self.activation(jax.vmap(self.first)(x)))

    def f(x, *vectors):
        model = Model(eqx.nn.RMSNorm(16), eqx.nn.LayerNorm(16), jnp.sin)
        model = eqx.tree_at(lambda m: (m.first.weight, m.first.bias, m.second.weight), model, vectors)
        return model, x

    inputs = arrays((2, 4, 16), (16,), (16,), (16,), dtype=dtype)
    model, x = f(*inputs)
    assert steps(model, x[0]) == steps(jax.vmap(model), x) == ["rms_norm", "add layer_norm"]
    assert count_ops(fuse(model), x[0]) == 2
    assert_same(lambda model, x: jax.vmap(model)(x), *inputs, outside=lambda g: lambda *a: g(*f(*a)))


def test_other_leaves_stay_static_and_a_call_is_traced_once():
    traces = []

    @fuse
    def f(x, options, *, w):
        """A docstring."""
        traces.append(options["factor"])
        return {"y": rms(x, w) * options["factor"] if options["on"] else x, "name": options["name"]}

    x, w = arrays((4, 16), (16,))
    for factor in (2, 2, 2.0, 2):
        result = f(np.asarray(x), {"on": True, "factor": factor, "name": "a"}, w=w)
        assert result["name"] == "a"
        assert_close(result["y"], rms(x, w) * 2)
    assert [*map(type, traces)] == [int, float]
    for _ in range(2):
        jax.grad(lambda x: f(x, {"on": True, "factor": 2, "name": "a"}, w=w)["y"].sum())(x)
    assert len(traces) == 2
    assert f.__doc__ == "A docstring." and [*inspect.signature(f).parameters] == ["x", "options", "w"]


def test_a_leaf_that_cannot_be_hashed_is_read_anew():
    f, (x, w), names = fuse(lambda x, w, names: rms(x, w) * len(names)), arrays((4, 16), (16,)), {"a"}
    first = f(x, w, names)
    names.add("b")
    assert_close(f(x, w, names), 2 * first)


def test_off_a_gpu_nothing_is_replaced(monkeypatch):
    monkeypatch.setattr(_launch, "gpu", lambda: None)
    inputs = arrays((4, 16), (16,))
    assert str(jax.make_jaxpr(xnorm_jax.fuse(rms))(*inputs)) == str(jax.make_jaxpr(rms)(*inputs))
    with pytest.raises(ValueError, match="needs an NVIDIA or AMD GPU"):
        xnorm_jax.fuse(rms, backend="triton")(*inputs)


@pytest.mark.parametrize("backend", ["native", "interpret"])
def test_forward_mode(backend):
    inputs = tuple(arrays((4, 16), (16,)))
    assert_close(jax.jvp(xnorm_jax.fuse(rms, backend=backend), inputs, inputs), jax.jvp(rms, inputs, inputs))


def test_explain_names_the_users_line_and_needs_only_shapes():
    def f(x):
        return [jax.nn.standardize(jnp.sin(x + n)) for n in range(2)]

    jax.make_jaxpr(jax.nn.standardize)(x := jax.ShapeDtypeStruct((4, 16), "float32"))  # JAX keeps this trace
    line = f"{__file__}:{f.__code__.co_firstlineno + 1}"
    assert str(xnorm_jax.explain(f, x=x)) == f"xnorm: 2 fused, 0 left\n  fused  2 × {line}  layer_norm"


def test_bad_arguments():
    with pytest.raises(ValueError, match="backend must be"):
        xnorm_jax.fuse(backend="cuda")
    for entry in (xnorm_jax.fuse, xnorm_jax.explain):
        with pytest.raises(TypeError, match="f must be a function or a model, got str"):
            entry("interpret")


def test_an_old_jax_is_named(monkeypatch):
    monkeypatch.setattr(jax, "__version__", "0.10.2")
    for read in (xnorm_jax.fuse(jnp.sin, backend="interpret"), lambda x: xnorm_jax.explain(jnp.sin, x)):
        with pytest.raises(ValueError, match=r"needs jax 0\.11"):
            read(jnp.ones(2))
