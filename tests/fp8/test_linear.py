"""`fp8.linear` against the recipes' definitions."""

from unittest import mock

import pytest
import torch
from torch.nn import functional
from torch.utils.checkpoint import checkpoint

from xnorm_torch import fp8
from xnorm_torch.fp8 import _linear

from .common import DEVICES, RECIPES, arrays, assert_rounding_of, distance, expected


def check(recipe, tokens, dtype=torch.float32, device="cpu", sizes=(256, 128), backend="auto"):
    x, weight, dy = arrays((*tokens, sizes[1]), sizes, (*tokens, sizes[0]), dtype=dtype, device=device)
    y = fp8.linear(x, weight, recipe=recipe, backend=backend)
    results = y, *torch.autograd.grad(y, (x, weight), dy)
    for got, exact in zip(results, expected(x, weight, dy, recipe), strict=True):
        assert got.dtype == dtype and got.is_contiguous()
        assert_rounding_of(got, exact)


@RECIPES
@DEVICES
@pytest.mark.parametrize("tokens", [(), (0,), (2, 0), (3,), (2, 72), (131,), (256,)], ids=str)
def test_any_number_of_tokens(recipe, device, tokens):
    check(recipe, tokens, torch.bfloat16 if device == "cuda" else torch.float32, device)


@RECIPES
@DEVICES
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16, torch.float32], ids=str)
def test_each_dtype(recipe, device, dtype):
    if device == "cuda" and dtype == torch.float32 and torch.cuda.get_device_capability()[0] != 9:
        pytest.skip("this GPU's fp8 matmul gives 16 bits")
    check(recipe, (48,), dtype, device)


@DEVICES
@pytest.mark.parametrize(("recipe", "sizes"), [("rowwise", (48, 16)), ("blockwise", (640, 384))])
def test_other_widths(recipe, device, sizes):
    check(recipe, (20,), torch.bfloat16, device, sizes)


@RECIPES
def test_the_kernels_make_the_casts(recipe):
    check(recipe, (5,), sizes=(128, 128), backend="interpret")


@RECIPES
def test_small_gradients_are_not_flushed(recipe):
    x, weight, dy = arrays((8, 128), (128, 128), (8, 128))
    got, plain = (
        torch.autograd.grad(y, (x, weight), dy * 1e-11)
        for y in (fp8.linear(x, weight, recipe=recipe), functional.linear(x, weight))
    )
    assert all(distance(a, b) < 0.06 for a, b in zip(got, plain, strict=True))


def test_a_bias_strided_arrays_and_a_write_in_place():
    x, weight, bias = arrays((32, 6), (32, 16), (16,))
    y = fp8.linear(x.T, weight.T, bias)
    y.sum().backward()
    exact = expected(x.T, weight.T, torch.ones(6, 16), "rowwise")
    for got, wanted in zip((y - bias, x.grad.T, weight.grad.T), exact, strict=True):
        assert_rounding_of(got, wanted)
    assert bias.grad.eq(6).all()
    y = fp8.linear(x.T[None], weight.T)
    assert y._base is None
    y.relu_().sum().backward()


@RECIPES
@DEVICES
def test_autocast_keeps_the_weight_and_its_gradient_in_fp32(recipe, device):
    x, weight, bias, dy = arrays((16, 128), (256, 128), (256,), (16, 256), device=device)
    with torch.autocast(device, torch.bfloat16):
        y = fp8.linear(x, weight, recipe=recipe)
        assert fp8.linear(x, weight, bias, recipe=recipe).equal(y + bias.bfloat16())
        dx, d_weight = torch.autograd.grad(y, (x, weight), dy.bfloat16())
    assert (y.dtype, dx.dtype, d_weight.dtype) == (torch.bfloat16, torch.float32, torch.float32)
    exact = expected(x.bfloat16(), weight, dy.bfloat16(), recipe)
    for got, wanted in zip((y, dx.bfloat16(), d_weight), exact, strict=True):
        assert_rounding_of(got, wanted)


@RECIPES
@pytest.mark.parametrize(
    ("trained", "casts"),
    [("", "x w"), ("x", "x w dy wT"), ("w", "xT w dyT"), ("xw", "xT w dyT wT"), ("no_grad", "x w")],
)
def test_only_what_a_gradient_needs_is_cast_and_kept(recipe, trained, casts):
    x, weight, dy = arrays((8, 128), (256, 128), (8, 256))
    wanted = [a for name, a in (("x", x), ("w", weight)) if name in trained]
    x.requires_grad_("x" in trained or trained == "no_grad")
    weight.requires_grad_("w" in trained or trained == "no_grad")
    kept = []
    with (
        mock.patch.object(_linear, "quantize", wraps=_linear.quantize) as spy,
        torch.autograd.graph.saved_tensors_hooks(lambda a: kept.append(a) or a, lambda a: a),
        torch.set_grad_enabled(trained != "no_grad"),
    ):
        y = fp8.linear(x, weight, recipe=recipe)
        gradients = torch.autograd.grad(y, wanted, dy) if wanted else ()
    names = {x.shape: "x", weight.shape: "w", dy.shape: "dy"}
    assert [names[c.args[0].shape] + "T" * c.args[1].transposed for c in spy.call_args_list] == casts.split()
    assert [(a.dtype, a.shape) for a in kept if a.shape[-1] > 1 and a is not weight] == [
        (torch.float8_e4m3fn, (128, 8))
    ] * ("w" in trained)
    exact = {a.shape: a for a in expected(x, weight, dy, recipe)}
    for got in (y, *gradients):
        assert_rounding_of(got, exact[got.shape])


@pytest.mark.parametrize("reentrant", [False, True])
def test_activation_checkpointing(reentrant):
    x, weight, dy = arrays((5, 32), (16, 32), (5, 16))
    checkpoint(fp8.linear, x, weight, use_reentrant=reentrant).backward(dy)
    plain = torch.autograd.grad(fp8.linear(x, weight), (x, weight), dy)
    assert x.grad.equal(plain[0]) and weight.grad.equal(plain[1])


def test_inference_mode_and_the_meta_device():
    x, weight = arrays((5, 32), (16, 32))
    y = fp8.linear(x, weight)
    with torch.inference_mode():
        assert fp8.linear(x, weight).equal(y)
    assert fp8.linear(x.to("meta"), weight.to("meta")).shape == y.shape


def test_other_derivatives_are_refused():
    x, weight = arrays((5, 32), (16, 32))
    with pytest.raises(RuntimeError, match="no second derivative"):
        torch.autograd.grad(fp8.linear(x, weight).sum(), x, create_graph=True)
    with pytest.raises(RuntimeError, match=r"neither torch\.func nor forward-mode"):
        torch.func.grad(lambda x: fp8.linear(x, weight).sum())(x)


@pytest.mark.parametrize(
    ("change", "error", "words"),
    [
        ({"recipe": "tensorwise"}, ValueError, "recipe must be 'rowwise' or 'blockwise'"),
        ({"recipe": "blockwise"}, ValueError, "multiples of 128 in the blockwise recipe"),
        ({"backend": "cuda"}, ValueError, "backend must be"),
        ({"weight": torch.ones(10, 32)}, ValueError, "multiples of 16"),
        ({"weight": torch.ones(32)}, ValueError, "must be a matrix"),
        ({"weight": None}, TypeError, "weight must be a plain tensor"),
        ({"weight": torch.ones(16, 32, device="meta")}, ValueError, "on the device of x"),
        ({"x": torch.ones(4, 16)}, ValueError, r"x must have shape \[\.\.\., 32\]"),
        ({"x": torch.ones(4, 32).double()}, TypeError, "x must be bfloat16, float16 or float32"),
        ({"x": torch.ones(4, 32).half()}, TypeError, "weight must have the dtype of x"),
        ({"x": torch.ones(4, 32).to_sparse()}, TypeError, "nested or sparse"),
        ({"bias": torch.ones(1)}, ValueError, r"bias must have shape \[16\]"),
    ],
)
def test_bad_arguments(change, error, words):
    with pytest.raises(error, match=words):
        fp8.linear(**{"x": torch.ones(4, 32), "weight": torch.ones(16, 32)} | change)
