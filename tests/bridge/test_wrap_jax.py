"""`wrap_jax`, against the same functions written in PyTorch."""

import jax
import jax.numpy as jnp
import pytest
import torch
from flax import linen
from torch.testing import assert_close
from torch.utils.checkpoint import checkpoint

from xnorm_jax import from_torch, wrap_torch
from xnorm_torch import from_jax, wrap_jax


def leaf(*shape, device="cpu", dtype=torch.float32):
    values = torch.randn(shape, dtype=dtype, generator=torch.Generator().manual_seed(sum(shape)))
    return values.to(device).requires_grad_()


def test_nested_arguments_and_results(device):
    def model(xp, params, rows, *, power, name):
        h = xp.tanh(params["w"][rows] * params["scale"][0]) ** power
        return {"h": h, "rest": (params["w"] * 2, rows + 1, name, None)}

    params = {"w": leaf(5, 4, device=device), "scale": [leaf(4, device=device)]}
    rows = torch.tensor([4, 0, 2], dtype=torch.int32, device=device)
    ours = wrap_jax(model)(jnp, params, rows, power=3, name="first")
    theirs = model(torch, params, rows, power=3, name="first")
    assert list(ours) == ["h", "rest"] and ours["rest"][2:] == ("first", None)
    assert_close((ours["h"], ours["rest"][:2]), (theirs["h"], theirs["rest"][:2]))
    assert not ours["rest"][1].requires_grad
    inputs = params["w"], params["scale"][0]
    assert_close(torch.autograd.grad(ours["h"].sum(), inputs), torch.autograd.grad(theirs["h"].sum(), inputs))


def test_an_unused_output_adds_no_nan():
    x = torch.zeros(3, requires_grad=True)
    used, _ = wrap_jax(lambda x: (x * 2, jnp.sqrt(x)))(x)
    used.sum().backward()
    assert_close(x.grad, torch.full((3,), 2.0))


@pytest.mark.parametrize("dtype", [torch.float64, torch.complex128])
def test_gradcheck(dtype, device):
    wrapped = wrap_jax(lambda x, y: (jnp.exp(x * y), jnp.abs(x.T), y))
    x, y = leaf(2, 3, device=device, dtype=dtype), leaf(3, device=device, dtype=dtype)
    with jax.enable_x64():
        assert torch.autograd.gradcheck(wrapped, (x, y))


def test_custom_gradients_loops_and_random_keys():
    @jax.custom_vjp
    def double_the_gradient(x):
        return x

    double_the_gradient.defvjp(lambda x: (x, None), lambda _, g: (2 * g,))

    def fn(x, key):
        step = jax.checkpoint(lambda h, _: (jnp.sin(h) * jax.random.bernoulli(key, 0.7, h.shape), None))
        return jax.lax.scan(step, double_the_gradient(jax.nn.relu(x)), length=3)[0].sum()

    x, key = leaf(16), jax.random.key(0)
    wrap_jax(fn)(x, key).backward()
    assert_close(x.grad, from_jax(jax.grad(fn)(from_torch(x), key)))


def test_a_flax_module_trains_its_parameters():
    model, x = linen.Dense(3), leaf(2, 4)
    params = from_jax(model.init(jax.random.key(0), from_torch(x)), copy=True)
    kernel = params["params"]["kernel"].requires_grad_()
    wrap_jax(model.apply)(jax.tree.map(lambda p: p.cpu(), params), x).sum().backward()
    assert_close(kernel.grad.cpu(), x.sum(0)[:, None].expand(4, 3))
    assert_close(x.grad, kernel.sum(1).expand(2, 4).cpu())


def test_compiles_once_per_shape():
    compilations = []

    def listener(event, _, **__):
        compilations.append(event.endswith("backend_compile_duration"))

    wrapped = wrap_jax(lambda x: jnp.sin(x) * x)
    jax.monitoring.register_event_duration_secs_listener(listener)
    try:
        for size in 2, 3, 2, 3, 2:
            wrapped(leaf(size)).sum().backward()
    finally:
        jax.monitoring.unregister_event_duration_listener(listener)
    assert sum(compilations) == 2 * 2  # a forward and a backward for each


@pytest.mark.parametrize("written", ["input", "output"])
def test_a_write_before_the_backward_raises(written):
    x = leaf(4) * 1
    y = wrap_jax(jnp.exp)(x)
    (x if written == "input" else y).add_(1)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        y.sum().backward()


def test_an_output_that_is_no_residual_may_be_written():
    x = leaf(4)
    wrap_jax(jnp.sin)(x).mul_(3).sum().backward()
    assert_close(x.grad, 3 * x.cos())


def test_residuals_live_until_the_last_backward_and_share_memory():
    def arrays():
        return {a.unsafe_buffer_pointer() for a in jax.live_arrays("cpu") if a.shape == (37,)}

    x, w = leaf(37), leaf(37)
    y = wrap_jax(lambda x, w: jnp.exp(jnp.sin(x) * w))(x, w)
    held = arrays() - {x.data_ptr(), w.data_ptr(), y.data_ptr()}
    assert len(held) == 2  # sin(x) and cos(x), but no copy of w or y
    first = torch.autograd.grad(y.sum(), x, retain_graph=True)
    assert held <= arrays()
    assert_close(torch.autograd.grad(y.sum(), x), first)
    assert not held & arrays()
    with pytest.raises(RuntimeError, match="a second time"):
        y.sum().backward()


def test_without_gradients():
    wrapped, x = wrap_jax(jnp.sin), leaf(4)
    for mode in torch.no_grad, torch.inference_mode:
        with mode():
            y = wrapped(x * 1)
        assert not y.requires_grad
        assert_close(y, x.sin())


@pytest.mark.parametrize(
    "transform",
    [lambda f: lambda x: checkpoint(f, x, use_reentrant=False), lambda f: torch.compile(f, backend="eager")],
    ids=["checkpoint", "compile"],
)
def test_inside_pytorch_transforms(transform):
    wrapped, x = wrap_jax(jnp.sin), leaf(4)
    transform(lambda x: wrapped(x * 2) * 3)(x).sum().backward()
    assert_close(x.grad, 6 * (2 * x).cos())


def test_pytorch_inside_jax_inside_pytorch(device):
    inner, x = wrap_torch(torch.sin), leaf(4, device=device)
    wrap_jax(lambda x: inner(x * 2))(x).sum().backward()
    assert_close(x.grad, 2 * (2 * x).cos())


def test_a_second_derivative_raises():
    x = leaf(4)
    with pytest.raises(RuntimeError, match="second derivative"):
        torch.autograd.grad(wrap_jax(jnp.sin)(x).sum(), x, create_graph=True)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: wrap_jax(3), "fn is a int"),
        (lambda: wrap_jax(jnp.take)(leaf(3), indices=torch.arange(2)), r"kwargs\['indices'\].*narrow"),
        (lambda: wrap_jax(jnp.add)(leaf(3), {1}), r"args\[1\] is a set.*hashable"),
        (lambda: wrap_jax(lambda: [jax.random.key(0)])(), r"result\[0\].*key_data"),
    ],
)
def test_bad_arguments(call, message):
    with pytest.raises(TypeError, match=message):
        call()
