"""The NNX and Linen layers, against Flax's own norms."""

import inspect
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import linen, nnx, serialization
from jax.sharding import AxisType

import xnorm
import xnorm_jax
import xnorm_jax.linen
import xnorm_jax.nnx
from bench import flax_model
from examples import flax_experts, flax_mamba2
from tests.closeness import assert_as_accurate
from tests.harness import KERNELS

WIDTH = 48

on_kernels = pytest.mark.parametrize("backend", KERNELS)
each_api = pytest.mark.parametrize("api", ["nnx", "linen"])
each_norm = pytest.mark.parametrize("name", ["RMSNorm", "LayerNorm"])


def normal(seed, dtype="float32", shape=(2, 3, WIDTH)):
    return jnp.asarray(np.random.default_rng(seed).normal(0.5, 2, shape)).astype(dtype)


def random_init(key, shape, dtype):
    """Depends on the key, as `jax.random.normal` does, and compiles much faster."""
    return jnp.sin(jax.random.key_data(key)[1] % 1000 + np.arange(np.prod(shape)).reshape(shape)).astype(
        dtype
    )


def build(api, name, x, *, ours=True, **options):
    """A layer with random parameters, as `(apply, parameters)`."""
    options = {
        "scale_init": random_init,
        **({"bias_init": random_init} if "Layer" in name else {}),
        **options,
    }
    if api == "linen":
        layer = getattr(xnorm_jax.linen if ours else linen, name)(**options)
        return layer.apply, layer.init(jax.random.key(0), x)
    layer = getattr(xnorm_jax.nnx if ours else nnx, name)(x.shape[-1], rngs=nnx.Rngs(0), **options)
    graph, state = nnx.split(layer)
    return lambda state, *args, **kwargs: nnx.merge(graph, state)(*args, **kwargs), state


def assert_identical(got, expected):
    jax.tree.map(lambda a, b: np.testing.assert_array_equal(a, b, strict=True), got, expected)


def widened(tree):
    return jax.tree.map(lambda array: array.astype("float64"), tree)


@each_api
@each_norm
@on_kernels
def test_results_and_gradients_are_flaxs(api, name, backend):
    x, dy = normal(0), normal(1)
    ours, parameters = build(api, name, x, backend=backend, epsilon=0.1)
    theirs, their_parameters = build(api, name, x, ours=False, epsilon=0.1)
    assert_identical(parameters, their_parameters)

    @partial(jax.jit, static_argnums=0)
    def step(apply, parameters, x, dy):
        y, pullback = jax.vjp(apply, parameters, x)
        return y, pullback(dy)

    with jax.enable_x64():
        exact = step(theirs, *widened((parameters, x, dy)))
    jax.tree.map(assert_as_accurate, step(ours, parameters, x, dy), step(theirs, parameters, x, dy), exact)


@each_api
@pytest.mark.parametrize(
    ("name", "x_dtype", "options"),
    [
        ("RMSNorm", "bfloat16", {}),
        ("RMSNorm", "bfloat16", {"param_dtype": jnp.bfloat16}),
        ("RMSNorm", "bfloat16", {"use_scale": False}),
        ("RMSNorm", "int32", {"use_scale": False, "reduction_axes": (2,)}),
        ("RMSNorm", "float32", {"dtype": jnp.bfloat16}),
        ("LayerNorm", "float16", {"param_dtype": jnp.bfloat16}),
        ("LayerNorm", "float16", {"dtype": jnp.bfloat16, "use_bias": False}),
        ("LayerNorm", "bfloat16", {"dtype": jnp.float32, "use_scale": False}),
        ("LayerNorm", "int32", {"param_dtype": jnp.bfloat16, "use_fast_variance": False}),
    ],
)
@on_kernels
def test_dtypes_follow_flax(api, name, x_dtype, options, backend):
    x = normal(0, x_dtype)
    ours, parameters = build(api, name, x, backend=backend, **options)
    theirs, _ = build(api, name, x, ours=False, **options)
    unrounded, _ = build(api, name, x, ours=False, **options | {"dtype": None})
    expected = theirs(parameters, x)
    # NNX rounds its inputs to the result's dtype first, and Linen does not.
    read = jax.tree.map(lambda a: a.astype(expected.dtype) if api == "nnx" else a, (parameters, x))
    with jax.enable_x64():
        exact = unrounded(*widened(read))
    assert_as_accurate(ours(parameters, x), expected, exact)


@each_api
def test_float64(api):
    with jax.enable_x64():
        x = normal(0)
        ours, parameters = build(api, "LayerNorm", x, dtype=jnp.float64)
        theirs, _ = build(api, "LayerNorm", x, ours=False, dtype=jnp.float64)
        np.testing.assert_allclose(
            ours(parameters, x), theirs(parameters, x), rtol=0, atol=1e-13, strict=True
        )


def test_nnx_calls_a_custom_promote_dtype():
    def to_half(arrays, dtype):
        return tuple(None if array is None else array.astype("float16") for array in arrays)

    x = normal(0)
    apply, state = build("nnx", "RMSNorm", x, promote_dtype=to_half)
    assert_identical(apply(state, x), xnorm_jax.rms_norm(*to_half((x, state["scale"][...]), None)))


def test_a_checkpoint_of_flaxs_own_norm_loads():
    def model(norms):
        class Model(linen.Module):
            @linen.compact
            def __call__(self, x):
                return norms.RMSNorm(scale_init=random_init)(norms.LayerNorm(bias_init=random_init)(x))

        return Model()

    x, theirs, ours = normal(0), model(linen), model(xnorm_jax.linen)
    saved = theirs.init(jax.random.key(0), x)
    loaded = serialization.from_bytes(ours.init(jax.random.key(1), x), serialization.to_bytes(saved))
    with jax.enable_x64():
        exact = theirs.apply(*widened((saved, x)))
    assert_as_accurate(ours.apply(loaded, x), theirs.apply(saved, x), exact)

    source = nnx.LayerNorm(WIDTH, scale_init=random_init, bias_init=random_init, rngs=nnx.Rngs(0))
    layer = xnorm_jax.nnx.LayerNorm(WIDTH, rngs=nnx.Rngs(1))
    nnx.update(layer, nnx.state(source))
    assert_identical(layer(x), xnorm_jax.layer_norm(x, source.scale[...], source.bias[...]))


@each_api
@pytest.mark.parametrize(
    ("name", "options", "gate_order"),
    [
        ("RMSNormGated", {}, {"norm_before_gate": False}),
        ("LayerNormGated", {}, {"norm_before_gate": True}),
        ("RMSNormGated", {"norm_before_gate": True, "group_size": 16, "activation": "sigmoid"}, {}),
        ("LayerNormGated", {"norm_before_gate": False, "group_size": 24, "activation": "sigmoid"}, {}),
    ],
)
@on_kernels
def test_gated_layers_are_the_gated_functions(api, name, options, gate_order, backend):
    x, z = normal(0, "bfloat16"), normal(1, "bfloat16")
    apply, parameters = build(api, name, x, backend=backend, **options)
    *bias, scale = jax.tree.leaves(parameters)
    op = xnorm_jax.layer_norm_gated if "Layer" in name else xnorm_jax.rms_norm_gated
    for gate in (z, None):
        expected = op(x, scale, gate, *bias, out_dtype="float32", backend=backend, **options, **gate_order)
        assert_identical(apply(parameters, x, gate), expected)


def some_steps():
    return {
        "residual": normal(1),
        "x_bias": normal(2, shape=WIDTH),
        "x_norm": normal(3, shape=WIDTH),
        "x_scale": normal(4, shape=(2, 1, WIDTH)),
        "dropout": xnorm.Dropout(0.5, jax.random.key(0)),
        "modulation": (normal(5, shape=(2, 1, WIDTH)), None),
        "rope": xnorm.Rope(normal(6, shape=(1, 3, 16)), normal(7, shape=(1, 3, 16)), head_size=16),
    }


@each_api
@each_norm
@pytest.mark.parametrize("absent", [(), ("residual",), ("residual", "x_norm")], ids=str)
@on_kernels
def test_a_call_with_steps_is_the_function(api, name, absent, backend):
    x, steps = normal(0), some_steps() | dict.fromkeys(absent)
    apply, parameters = build(api, name, x, backend=backend, weight_offset=0.5)
    *bias, scale = jax.tree.leaves(parameters)
    op = xnorm_jax.add_layer_norm if "Layer" in name else xnorm_jax.add_rms_norm
    pair = op(x, weight=scale, bias=bias[0] if bias else None, weight_offset=0.5, backend=backend, **steps)
    assert_identical(apply(parameters, x, **steps), pair[0] if absent else pair)
    with pytest.raises(TypeError, match=f"{name} got an unexpected keyword argument 'eps'"):
        apply(parameters, x, eps=1.0)


@each_api
@pytest.mark.parametrize(("dtype", "expected"), [(None, "float32"), (jnp.bfloat16, "bfloat16")])
def test_the_layers_dtype_does_not_round_the_sum(api, dtype, expected):
    x, residual = normal(0, "bfloat16"), normal(1)
    apply, parameters = build(api, "RMSNorm", x, dtype=dtype, param_dtype=jnp.bfloat16)
    for first, second in ((x, residual), (residual, x)):
        y, total = apply(parameters, first, residual=second)
        assert y.dtype == expected
        assert_identical(total, x + residual)


@each_api
@pytest.mark.parametrize("name", ["RMSNorm", "LayerNorm", "RMSNormGated", "LayerNormGated"])
def test_a_weight_offset_moves_the_default_scale_and_not_the_result(api, name):
    def run(**options):
        kind = getattr(getattr(xnorm_jax, api), name)
        if api == "linen":
            y, variables = kind(**options).init_with_output(jax.random.key(0), normal(0))
            return y, variables["params"]["scale"]
        layer = kind(WIDTH, rngs=nnx.Rngs(0), **options)
        return layer(normal(0)), layer.scale[...]

    y, ones = run()
    assert_identical(ones, jnp.ones(WIDTH))
    assert_identical(run(weight_offset=1), (y, 0 * ones))
    assert_identical(run(weight_offset=1, scale_init=jax.nn.initializers.ones), (2 * y, ones))


def test_linens_weight_offset_takes_no_place_among_the_fields():
    parameters = inspect.signature(xnorm_jax.linen.RMSNormGated).parameters.values()
    positional = [p.name for p in parameters if p.kind is p.POSITIONAL_OR_KEYWORD]
    assert positional[positional.index("backend") :][:2] == ["backend", "group_size"]


@each_api
@each_norm
def test_flaxs_own_code_never_ignores_a_step_or_an_offset(api, name):
    x, mask = normal(0), normal(1) > 0
    apply, parameters = build(api, name, x)
    for step, value in some_steps().items():
        with pytest.raises(ValueError, match=f"{name} with {step} got a mask"):
            apply(parameters, x, mask=mask, **{step: value})
    assert_identical(apply(parameters, x, mask=mask, residual=None), apply(parameters, x, mask=mask))
    with pytest.raises(ValueError, match=r"with weight_offset=1.0 got a mask"):
        build(api, name, x, weight_offset=1.0)[0](parameters, x, mask=mask)


UNSERVED = [
    ({"reduction_axes": (1, 2)}, "reduction_axes=(1, 2)"),
    ({"reduction_axes": 0}, "reduction_axes=0"),
    ({"feature_axes": 1}, "feature_axes=1"),
    ({"axis_name": "shards"}, "axis_name='shards'"),
    ({"dtype": jnp.complex64}, "dtype=complex64"),
]


@each_api
@pytest.mark.parametrize(("options", "blamed"), UNSERVED)
def test_other_options_give_flaxs_result_or_an_error(api, options, blamed):
    def run(name, **more):
        def shard(x):
            apply, parameters = build(api, name, x, **options, **more)
            return apply(parameters, x)

        return jax.vmap(shard, axis_name="shards")(normal(0, shape=(2, 3, 8, 8)))

    assert_identical(run("LayerNorm"), run("LayerNorm", ours=False))
    for name, more in [("RMSNorm", {"backend": "interpret"}), ("RMSNormGated", {})]:
        with pytest.raises(ValueError, match="expected") as error:
            run(name, **more)
        assert name in str(error.value) and blamed in str(error.value)


@each_api
@each_norm
def test_a_mask_gives_flaxs_result(api, name):
    x, mask = normal(0), normal(1) > 0
    (ours, parameters), (theirs, _) = build(api, name, x), build(api, name, x, ours=False)
    assert_identical(ours(parameters, x, mask=mask), theirs(parameters, x, mask=mask))
    with pytest.raises(ValueError, match="got a mask"):
        build(api, name, x, backend="interpret")[0](parameters, x, mask=mask)


def test_linen_reductions_in_low_precision_give_flaxs_result():
    x, options = normal(0, "bfloat16"), {"force_float32_reductions": False}
    (ours, parameters), (theirs, _) = (build("linen", "RMSNorm", x, ours=o, **options) for o in (True, False))
    assert_identical(ours(parameters, x), theirs(parameters, x))


@each_api
@pytest.mark.parametrize(
    ("name", "options", "message"),
    [
        ("RMSNorm", {"epsilon": "1e-5"}, "epsilon must be a number, got str"),
        ("LayerNorm", {"epsilon": -1.0}, "epsilon must be a finite number >= 0"),
        ("LayerNorm", {"backend": "cuda"}, "backend must be"),
        ("RMSNorm", {"backend": "triton", "axis_name": "a"}, "backend='triton' got axis_name='a'"),
        ("RMSNorm", {"weight_offset": 1.0, "axis_name": "a"}, "weight_offset=1.0 got axis_name='a'"),
        ("LayerNorm", {"weight_offset": None}, "weight_offset must be a number"),
        ("RMSNormGated", {"activation": "relu"}, "activation must be"),
        ("RMSNormGated", {"norm_before_gate": "no"}, "norm_before_gate must be True or False"),
        ("RMSNormGated", {"dtype": "int8"}, "RMSNormGated got dtype=int8"),
        ("LayerNormGated", {"group_size": 4.0}, "group_size must be an integer"),
        ("LayerNormGated", {"group_size": 0}, "group_size must be (a )?positive"),
    ],
)
def test_a_bad_option_is_refused_when_the_layer_is_made(api, name, options, message):
    required = {"num_features": 8, "rngs": nnx.Rngs(0)} if api == "nnx" else {}
    with pytest.raises((TypeError, ValueError), match=message):
        getattr(getattr(xnorm_jax, api), name)(**required, **options)


@each_api
@pytest.mark.parametrize(
    ("name", "options", "keywords"),
    [
        ("RMSNorm", {}, {}),
        ("RMSNormGated", {"group_size": 4}, {}),
        ("LayerNormGated", {"use_scale": False}, {}),
        ("LayerNorm", {}, {"mask": True}),
    ],
)
def test_a_wrong_width_is_blamed_on_x(api, name, options, keywords):
    apply, parameters = build(api, name, normal(0), **options)
    with pytest.raises(ValueError, match=rf"x has shape \(2, 4\); expected a last axis of \D*{WIDTH}"):
        apply(parameters, normal(0, shape=(2, 4)), **keywords)


@each_api
def test_an_array_as_epsilon_gives_flaxs_result(api):
    x, options = normal(0), {"epsilon": jnp.float32(0.1)}
    (ours, parameters), (theirs, others) = (
        build(api, "RMSNorm", x, ours=o, **options) for o in (True, False)
    )
    assert_identical(ours(parameters, x), theirs(others, x))


def test_bad_arguments():
    with pytest.raises(ValueError, match="group_size must be a positive divisor of the width, 16, got 5"):
        xnorm_jax.nnx.RMSNormGated(16, group_size=5, rngs=nnx.Rngs(0))
    layer = xnorm_jax.nnx.RMSNormGated(16, group_size=16, rngs=nnx.Rngs(0))
    with pytest.raises(ValueError, match="expected a last axis of num_features=16"):
        layer(normal(0))
    with pytest.raises(ValueError, match="z must have x's shape"):
        layer(jnp.ones((2, 16)), jnp.ones(16))


@pytest.mark.parametrize("axis_type", [AxisType.Auto, AxisType.Explicit])
def test_partitioning_annotations_shard_the_scale_with_no_gather(axis_type):
    mesh = jax.make_mesh((len(jax.devices()),), ("model",), (axis_type,))
    x = normal(0, shape=(4, 16 * mesh.size))
    options = {"group_size": 16, "backend": "auto"}
    boxed = xnorm_jax.linen.RMSNormGated(
        scale_init=linen.with_partitioning(random_init, ("model",)), **options
    )
    assert linen.get_partition_spec(boxed.init(jax.random.key(0), x))["params"]["scale"] == jax.P("model")

    with jax.set_mesh(mesh):
        init = nnx.with_partitioning(random_init, ("model",))
        apply, state = build("nnx", "RMSNormGated", x, scale_init=init, **options)
        x = jax.device_put(x, jax.P(None, "model"))
        step = jax.jit(jax.grad(lambda state, x: apply(state, x, x).sum())).lower(state, x).compile()
        gradient = step(state, x)["scale"][...]
    assert gradient.sharding.is_equivalent_to(jax.NamedSharding(mesh, jax.P("model")), 1)
    assert "all-gather" not in step.as_text()


def test_the_mamba2_example_learns(capsys):
    flax_mamba2.main()
    first, *_, last = (float(line.split()[-1]) for line in capsys.readouterr().out.splitlines()[1:])
    assert last < 0.8 * np.log(16) < first  # log(16) is a guess at random


def test_the_experts_example_learns(capsys):
    flax_experts.main()
    first, *_, last = (float(line.split()[-1]) for line in capsys.readouterr().out.splitlines())
    assert last < first / 10


def test_the_mamba2_model_follows_plain_jax_numpy():
    assert flax_model.main(["--check"]) == 0
