"""The ops under JAX's transforms. The native backend is the reference."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import xnorm_jax
from tests.harness import KERNELS
from tests.ops import OPS, WIDTH, bind
from xnorm import Quant

pytestmark = pytest.mark.parametrize("backend", KERNELS)
every_op = pytest.mark.parametrize("op", OPS)
ALL = (0, 1, 2)


def inputs(*leading):
    rng = np.random.default_rng(0)
    return [
        rng.standard_normal(shape, np.float32) for shape in [(*leading, WIDTH), (*leading, WIDTH), (WIDTH,)]
    ]


def scalar(function):
    return lambda *arrays: jnp.sin(function(*arrays)).sum()


def assert_close(got, expected):
    """For two fp32 evaluations of a chain of ops: within 1e-5 of each array's largest element."""

    def check(a, b):
        np.testing.assert_allclose(a, b, 0, 1e-5 * max(1, np.abs(np.asarray(b, float)).max()), strict=True)

    jax.tree.map(check, got, expected)


def assert_as_native(transform, op, backend, *arrays):
    assert_close(*(jax.jit(transform(bind(xnorm_jax, op, b)))(*arrays) for b in (backend, "native")))


def launches(function, *arrays):
    text = jax.jit(function).lower(*arrays).as_text()
    assert "stablehlo.while" not in text
    return text.count("@triton_kernel_call") + text.count("_callback(")


def written(function, *arrays):
    """The size of each array that each launch writes."""

    def walk(jaxpr):
        for equation in jaxpr.eqns:
            if equation.primitive.name in ("pure_callback", "triton_kernel_call"):
                yield [variable.aval.size for variable in equation.outvars]
            for body in jax.extend.core.jaxprs_in_params(equation.params):
                yield from walk(body)

    return [*walk(jax.make_jaxpr(function)(*arrays))]


def over_tokens(function, depth):
    for _ in range(depth):
        function = jax.vmap(function, (0, 0, None))
    return function


@every_op
def test_grad_without_jit_on_numpy_inputs(op, backend):
    assert_close(*(jax.grad(scalar(bind(xnorm_jax, op, b)), ALL)(*inputs(3)) for b in (backend, "native")))


@pytest.mark.sweep
@every_op
@pytest.mark.parametrize("axes", [(0, 0, None), (2, 1, None), (None, None, 0), (0, None, 1)], ids=str)
def test_vmap_and_per_sample_gradients(axes, op, backend):
    arrays = [
        a if axis is None else np.stack([a, -a, a * 2], axis) for a, axis in zip(inputs(2), axes, strict=True)
    ]

    def transform(f):
        both = jax.vmap(jax.value_and_grad(scalar(f), ALL), axes), jax.grad(scalar(jax.vmap(f, axes)), ALL)
        return lambda *arrays: [g(*arrays) for g in both]

    assert_as_native(transform, op, backend, *arrays)
    assert launches(jax.vmap(bind(xnorm_jax, op, backend), axes), *arrays) == 1


@every_op
@pytest.mark.parametrize("weights_outside", [False, True])
def test_nested_vmap(weights_outside, op, backend):
    x, z, w = inputs(3, 3, 2)
    inner, outer = ((0, 0, None), 0) if weights_outside else (0, (0, 0, None))

    def nested(f):
        return jax.vmap(jax.vmap(f, inner), outer)

    arrays = x, z, np.stack([w, -w, w + 1])
    assert_as_native(lambda f: jax.value_and_grad(scalar(nested(f)), ALL), op, backend, *arrays)
    assert launches(nested(bind(xnorm_jax, op, backend)), *arrays) == 1


@pytest.mark.parametrize(
    "op", [op if op in ("rms", "block") else pytest.param(op, marks=pytest.mark.sweep) for op in OPS]
)
def test_grad_of_a_vmap_over_tokens_has_the_launches_of_the_plain_call(op, backend):
    function, arrays = bind(xnorm_jax, op, backend), inputs(2, 300)
    plain, mapped = (written(jax.grad(scalar(over_tokens(function, n)), ALL), *arrays) for n in (0, 2))
    assert mapped == plain != []


@pytest.mark.sweep
@every_op
@pytest.mark.parametrize("between", [lambda f: f, jax.jit, jax.checkpoint], ids=["plain", "jit", "remat"])
def test_gradients_of_a_vmap_over_tokens(between, op, backend):
    def transform(f):
        loss = scalar(over_tokens(between(over_tokens(f, 1)), 1))
        per_example = jax.vmap(jax.grad(scalar(between(over_tokens(f, 1))), ALL), (0, 0, None))
        penalty = jax.grad(lambda *a: sum((g**2).sum() for g in jax.grad(loss, ALL)(*a)), 2)
        return lambda *arrays: [g(*arrays) for g in (jax.grad(loss, ALL), per_example, penalty)]

    assert_as_native(transform, op, backend, *inputs(2, 3))


@pytest.mark.sweep
@every_op
@pytest.mark.parametrize("axes", [(0, None, None), (None, 1, None)], ids=str)
def test_the_gradient_of_rows_that_the_examples_share(axes, op, backend):
    arrays = [a if at is None else np.stack([a, -a], at) for a, at in zip(inputs(3), axes, strict=True)]
    assert_as_native(lambda f: jax.grad(scalar(jax.vmap(f, axes)), ALL), op, backend, *arrays)


def test_vmap_over_quant_operands(backend):
    x, z, w = inputs(3, 2)

    def quantise(backend, x, smooth, scale):
        static = xnorm_jax.rms_norm(x, quant=Quant("int8", scale=scale, clamp=(-1, 1)), backend=backend)
        return static, xnorm_jax.swiglu(
            x, x, quant=Quant("int8", smooth=smooth, group_size=8), backend=backend
        )

    assert_close(
        *(jax.vmap(quantise, (None, 0, 0, 0))(b, x, z[:, 0], abs(w[:3])) for b in (backend, "native"))
    )


@pytest.mark.sweep
@every_op
def test_checkpoint_and_scan(op, backend):
    def transform(f):
        def loss(x, z, w):
            body = jax.checkpoint(
                lambda total, row: (total + jnp.sin(f(*row, w * jnp.cos(total))).mean(), None)
            )
            return jax.lax.scan(body, 0.0, (x, z))[0]

        return jax.value_and_grad(loss, ALL)

    assert_as_native(transform, op, backend, *inputs(2, 2))


@every_op
def test_second_derivatives(op, backend):
    def transform(f):
        penalty = jax.grad(lambda *a: sum((g**2).sum() for g in jax.grad(scalar(f), ALL)(*a)), ALL)
        return lambda *arrays: (penalty(*arrays), jax.hessian(scalar(f), 2)(*arrays))

    assert_as_native(transform, op, backend, *inputs(1))


@pytest.mark.parametrize("first", [0, 1], ids=["through_the_op", "beside_it"])
def test_second_derivatives_of_a_scan(first, backend):
    def transform(f):
        def loss(x, z, w):
            return jax.lax.scan(lambda total, row: (total + jnp.sin(f(row, row, w) * z).sum(), None), 0.0, x)[
                0
            ]

        return jax.grad(scalar(jax.grad(loss, first)), 2)

    assert_as_native(transform, "rms", backend, *inputs(2))


@pytest.mark.parametrize(
    "op", [op if op == "packed" else pytest.param(op, marks=pytest.mark.sweep) for op in OPS]
)
def test_forward_mode(op, backend):
    def transform(f):
        def slope(x, z, w):
            return jax.jvp(f, (x, z, w), (z, x, w))[1]

        derivatives = slope, jax.jacfwd(f, 2), jax.jacfwd(slope, 2), jax.grad(scalar(slope), ALL)
        return lambda *arrays: [g(*arrays) for g in derivatives]

    assert_as_native(transform, op, backend, *inputs(2))


def test_a_tangent_that_is_an_array_of_zeros(backend):
    """`checkpoint` works out whatever does not depend on the tangents that it transposes."""
    frozen = jax.custom_jvp(lambda x: x)
    frozen.defjvps(lambda tangent, *_: jnp.zeros_like(tangent))

    def gradient(backend):
        loss = scalar(jax.checkpoint(lambda x: x * xnorm_jax.rms_norm(frozen(x), backend=backend)))
        return jax.grad(loss)(inputs(2)[0])

    assert_close(gradient(backend), gradient("native"))


def test_frozen_weights_get_no_gradient_kernel(backend):
    loss = scalar(bind(xnorm_jax, "layer_gated", backend))
    assert [launches(jax.grad(loss, wanted), *inputs(600)) for wanted in (0, ALL)] == [2, 3]


def test_the_backward_keeps_only_inputs_and_statistics(backend):
    x, z, w = (jnp.asarray(a, jnp.bfloat16) for a in inputs(3))
    _, pull_back = jax.vjp(lambda x, z, w: xnorm_jax.add_layer_norm(x, z, w, backend=backend), x, z, w)
    kept = sorted((a.shape, str(a.dtype)) for a in jax.tree.leaves(pull_back))
    assert kept == [
        ((3, 1), "float32"),
        ((3, 1), "float32"),
        ((3, WIDTH), "bfloat16"),
        ((WIDTH,), "bfloat16"),
    ]


def test_quantised_outputs_carry_no_gradient(backend):
    def loss(x):
        q = xnorm_jax.rms_norm(x, quant=Quant("float8_e5m2", with_sum=True), backend=backend)
        return (q.values.astype(jnp.float32) * q.scale + q.sum).sum()

    assert not jax.grad(loss)(inputs(2)[0]).any()


def test_eval_shape_donation_and_x64(backend):
    function, arrays = bind(xnorm_jax, "add", backend), inputs(3)
    expected = function(*arrays)
    assert jax.eval_shape(function, *arrays).shape == expected.shape
    np.testing.assert_array_equal(jax.jit(function, donate_argnums=0)(*map(jnp.array, arrays)), expected)
    with jax.enable_x64():
        assert_as_native(lambda f: jax.value_and_grad(scalar(f), ALL), "add", backend, *arrays)
