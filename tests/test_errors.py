"""Bad input gets a clear error before any launch, in the same words from both frontends."""

import math
import sys
import warnings

import jax
import numpy as np
import pytest
import torch

import xnorm_jax
import xnorm_torch
from tests.cases import case_of
from tests.harness import FRONTENDS, launches, through
from tests.plans import plans
from xnorm import Dropout, Quant, Rope, _backend
from xnorm._tuning import Device
from xnorm_jax import _launch as jax_launch
from xnorm_torch import _call

X, W = torch.ones(3, 8), torch.ones(8)

BAD = [
    ("rms_norm", (X, torch.ones(7)), {}, ValueError, "weight must have shape (8,), got (7,)"),
    ("rms_norm", (X, W, X), {}, ValueError, "bias must have shape (8,), got (3, 8)"),
    (
        "rms_norm",
        (X, torch.ones(2)),
        {"group_size": 4},
        ValueError,
        "weight must have shape (8,) or (4,), got (2,)",
    ),
    (
        "rms_norm",
        (X,),
        {"x_bias": torch.ones(4), "group_size": 4},
        ValueError,
        "x_bias must have shape (8,), got (4,)",
    ),
    ("rms_norm", (torch.ones(()),), {}, ValueError, "x must have at least one axis, got shape ()"),
    ("rms_norm", (torch.ones(3, 0),), {}, ValueError, "x must have a width from 1 to 16777216, got 0"),
    (
        "rms_norm",
        (torch.ones(0, 2**24 + 1),),
        {},
        ValueError,
        "x must have a width from 1 to 16777216, got 16777217",
    ),
    (
        "rms_norm",
        (X.int(),),
        {},
        TypeError,
        "x must have dtype float32, float16, bfloat16 or float64, got int32",
    ),
    ("rms_norm", ([1.0],), {}, TypeError, "x must be an array of this framework, got list"),
    ("rms_norm", (None,), {}, TypeError, "x must be an array of this framework, got NoneType"),
    ("rms_norm", (X, 1e-5), {}, TypeError, "weight must be an array of this framework, got float"),
    ("rms_norm", (X,), {"eps": -1}, ValueError, "eps must be a finite number >= 0, got -1.0"),
    ("rms_norm", (X,), {"eps": math.nan}, ValueError, "eps must be a finite number >= 0, got nan"),
    ("rms_norm", (X,), {"eps": [1]}, TypeError, "eps must be a number, got list"),
    (
        "rms_norm",
        (X,),
        {"weight_offset": math.inf},
        ValueError,
        "weight_offset must be a finite number, got inf",
    ),
    (
        "rms_norm",
        (X,),
        {"group_size": 3},
        ValueError,
        "group_size must be a positive divisor of the width, 8, got 3",
    ),
    (
        "rms_norm",
        (X,),
        {"group_size": 0},
        ValueError,
        "group_size must be a positive divisor of the width, 8, got 0",
    ),
    ("rms_norm", (X,), {"group_size": 4.0}, TypeError, "group_size must be an integer or None, got 4.0"),
    (
        "rms_norm",
        (X,),
        {"out_dtype": "int8"},
        ValueError,
        "out_dtype must be float32, float16, bfloat16 or float64, got int8",
    ),
    (
        "rms_norm",
        (X,),
        {"backend": "cuda"},
        ValueError,
        "backend must be 'auto', 'triton', 'native' or 'interpret', got 'cuda'",
    ),
    (
        "rms_norm",
        (X,),
        {"backend": "triton"},
        ValueError,
        "backend='triton' needs an NVIDIA or AMD GPU, got arrays on cpu",
    ),
    ("rms_norm_gated", (X, X, W), {}, ValueError, "z must have x's shape, (3, 8), got (8,)"),
    (
        "rms_norm_gated",
        (X, W, X),
        {"activation": "relu"},
        ValueError,
        "activation must be 'silu' or 'sigmoid', got 'relu'",
    ),
    (
        "rms_norm_gated",
        (X, W, X),
        {"norm_before_gate": "no"},
        TypeError,
        "norm_before_gate must be True or False, got 'no'",
    ),
    ("add_layer_norm", (X, W), {}, ValueError, "residual must have x's shape, (3, 8), got (8,)"),
    (
        "swiglu",
        (torch.ones(3, 7),),
        {},
        ValueError,
        "a packed gate must have an even width, got shape (3, 7)",
    ),
    ("swiglu", (X, X[:1]), {}, ValueError, "up must have gate's shape, (3, 8), got (1, 8)"),
    ("geglu", (X,), {"approximate": "fast"}, ValueError, "approximate must be 'none' or 'tanh', got 'fast'"),
    ("swiglu", (X,), {"eps": 1e-6}, TypeError, "swiglu() got an unexpected keyword argument 'eps'"),
    ("rms_norm", (X,), {"z": None}, TypeError, "rms_norm() got an unexpected keyword argument 'z'"),
    (
        "add_rms_norm",
        (X,),
        {},
        TypeError,
        "add_rms_norm() missing 1 required positional argument: 'residual'",
    ),
    ("swiglu", (X,), {"quant": "int8"}, TypeError, "quant must be an xnorm.Quant or None, got str"),
]
BAD_QUANT = [
    (
        {"dtype": "int4"},
        "quant.dtype must be int8, float8_e4m3fn, float8_e5m2, float8_e4m3fnuz, "
        "mxfp8, mxfp4 or nvfp4, got int4",
    ),
    ({"scale": W}, "quant.scale must be a number or a one-element array, got shape (8,)"),
    ({"scale": 0}, "quant.scale must be a finite number > 0, got 0.0"),
    ({"scale": 1, "group_size": 4}, "quant.group_size must be None with a static quant.scale, got 4"),
    ({"group_size": 5}, "quant.group_size must be a positive divisor of the width, 8, got 5"),
    ({"smooth": W[:4]}, "quant.smooth must have shape (8,), got (4,)"),
    ({"clamp": (2, 1)}, "quant.clamp must have low <= high, got (2.0, 1.0)"),
    ({"clamp": 2}, "quant.clamp must be (low, high) or a two-element array, got 2"),
    ({"min_scale": -1}, "quant.min_scale must be a finite number >= 0, got -1.0"),
]
X3, T = torch.ones(3, 3, 8), torch.ones(4)
# Each has what its message must say. A record is made inside the test, since that may be what raises.
BAD_STEPS = [
    ("rms_norm", (X,), {"x_norm": W}, "unexpected keyword argument 'x_norm'"),
    ("add_rms_norm", (X, X), {"x_norm": T}, r"x_norm must have shape \(8,\), got \(4,\)"),
    ("add_rms_norm", (X, X), {"x_norm": True}, "x_norm must be an array"),
    ("layer_norm", (X,), {"modulation": X[:2]}, "modulation must be"),
    ("layer_norm", (X,), {"modulation": (W, W, W)}, "modulation must be"),
    ("layer_norm", (X,), {"modulation": (1.0, None)}, r"modulation\[0\] must be an array"),
    ("layer_norm", (X3,), {"modulation": (X, None)}, r"modulation\[0\] .* the 3 axes of x.*\[:, None\]"),
    ("layer_norm", (X,), {"modulation": (W, X[:2])}, r"modulation\[1\] must have x's size or 1"),
    ("layer_norm", (X,), {"modulation": (X[:, :1], W)}, r"modulation\[0\] .* 8 on the last"),
    ("rms_norm", (X,), {"dropout": 0.1}, "dropout must be an xnorm.Dropout"),
    *(
        ("rms_norm", (X,), {"dropout": lambda p=p: Dropout(p, 0)}, "p must be")
        for p in (-0.1, 1.5, math.nan, "1")
    ),
    *(
        ("rms_norm", (X,), {"dropout": lambda seed=seed: Dropout(0.1, seed)}, "seed must")
        for seed in (1.5, "1", torch.ones(1), torch.ones(2, dtype=torch.int32))
    ),
    ("rms_norm", (X,), {"rope": (W, W)}, "rope must be an xnorm.Rope"),
    ("rms_norm", (X,), {"rope": lambda: Rope(W, None)}, "sin must be an array"),
    (
        "rms_norm",
        (X,),
        {"rope": lambda: Rope(W, W), "group_size": 4},
        r"cos must .* to 4, a head.* got shape \(8,\)",
    ),
    ("rope", (X, W, T), {}, "sin"),
    ("rope", (X, W[:3], W[:3]), {}, "cos.* even"),
    ("rope", (X, W[:0], W[:0]), {}, "cos"),
    ("rope", (X, W, W), {"per_pair": True}, "cos"),
    ("rope", (X, W[0], W[0]), {}, "cos"),
    ("rope", (X, W.int(), W), {}, "cos must have dtype"),
    ("rope", (X3, X, X), {}, "cos must be a vector or have the 3 axes of x"),
    ("rope", (X, X[:2], X[:2]), {}, "cos must have x's size or 1"),
    ("rope", (X, T, T), {"head_size": 5}, "head_size must be a positive divisor of the width, 8, got 5"),
    ("rope", (X, T, T), {"interleaved": "no"}, "interleaved must be True or False"),
    ("rope", (X, T, T), {"per_pair": "no"}, "per_pair must be True or False"),
    ("l2_norm", (X,), {"eps": -1}, "eps must be a finite number >= 0"),
    ("l2_norm", (X,), {"group_size": 3}, "group_size must be a positive divisor"),
    ("activation", (X, "tanh"), {}, "kind must be 'silu', .* 'relu2', got 'tanh'"),
    ("activation", (X,), {}, "missing 1 required positional argument: 'kind'"),
    ("activation", (X, "relu"), {"x_bias": T}, r"x_bias must have shape \(8,\)"),
    ("glu", (X,), {"activation": "swish"}, "activation must be 'silu', .* got 'swish'"),
    ("glu", (X,), {"activation": "gelu", "alpha": 2.0}, "alpha"),
    ("glu", (X,), {"alpha": math.nan}, "alpha must be a finite number"),
    ("glu", (X,), {"limit": -1}, "limit must be"),
    ("glu", (X,), {"limit": math.nan}, "limit must be"),
    ("glu", (X,), {"limit": 1, "limit_after": "no"}, "limit_after must be True or False"),
    ("glu", (X,), {"up_offset": math.inf}, "up_offset must be a finite number"),
    ("glu", (X, X), {"interleaved": True}, "interleaved"),
    ("glu", (X[:, :7],), {"interleaved": True}, "even width"),
    ("glu", (X,), {"x_bias": T}, r"x_bias must have shape \(8,\), got \(4,\)"),
    ("glu", (X,), {"x_bias": (T, T)}, "x_bias must"),
    ("glu", (X, X), {"x_bias": W}, "x_bias must"),
    ("glu", (X, X), {"x_bias": (W, T)}, r"bias.* must have shape \(8,\), got \(4,\)"),
]


@pytest.mark.parametrize(
    ("op", "arguments", "options", "message"), BAD_STEPS, ids=[bad[-1] for bad in BAD_STEPS]
)
def test_bad_steps(op, arguments, options, message):
    for frontend in FRONTENDS:
        with launches() as seen, pytest.raises((TypeError, ValueError), match=message):
            made = {name: value() if callable(value) else value for name, value in options.items()}
            through(frontend, op)(*arguments, **made, backend="interpret")
        assert not seen


@pytest.mark.parametrize("frontend", FRONTENDS)
@pytest.mark.parametrize(("op", "arguments", "options", "kind", "message"), BAD, ids=[bad[-1] for bad in BAD])
def test_bad_arguments(op, arguments, options, kind, message, frontend):
    through(frontend, "rms_norm")(X, group_size=4, backend="interpret")  # a good call must not vouch for it
    with launches() as seen, pytest.raises(kind) as error:
        through(frontend, op)(*arguments, **{"backend": "interpret", **options})
    assert str(error.value) == message and not seen


@pytest.mark.parametrize(("fields", "message"), BAD_QUANT, ids=[bad[-1] for bad in BAD_QUANT])
def test_bad_quant(fields, message):
    fields, out = {"dtype": "int8", **fields}, torch.full((3, 8), 7, dtype=torch.int8)
    with pytest.raises(ValueError) as from_torch:
        xnorm_torch.rms_norm(X, quant=Quant(**fields), out=out, backend="interpret")
    with pytest.raises(ValueError) as from_jax:
        xnorm_jax.rms_norm(X.numpy(), quant=Quant(**xnorm_jax.from_torch(fields)), backend="interpret")
    assert str(from_torch.value) == str(from_jax.value) == message and (out == 7).all()


@pytest.mark.parametrize(
    ("fields", "message"),
    [
        ({"dtype": "int4"}, "quant.dtype must be int8, .* got int4"),
        ({"dtype": torch.float16}, "quant.dtype must be int8, .* got float16"),
        ({"dtype": jax.numpy.uint8}, "quant.dtype must be int8, .* got uint8"),
        ({"dtype": None}, "quant.dtype must be int8, .* got None"),
        ({"power_of_two": "no"}, "quant.power_of_two must be True or False, got 'no'"),
        ({"with_sum": [False]}, r"quant.with_sum must be True or False, got \[False\]"),
        ({"column_major": "False"}, "quant.column_major must be True or False"),
        ({"group_size": 4.0}, "quant.group_size must be an integer"),
        ({"scale": -1}, "quant.scale must be a finite number > 0"),
        ({"clamp": (2, 1)}, "quant.clamp must have low <= high"),
    ],
    ids=str,
)
def test_a_bad_quant_is_refused_when_it_is_made(fields, message):
    with pytest.raises((TypeError, ValueError), match=message):
        Quant(**{"dtype": "int8", **fields})


@pytest.mark.parametrize("value", [None, 0, 1, 2, np.True_, torch.tensor(False)], ids=repr)
def test_a_flag_may_be_whatever_is_plainly_true_or_false(value):
    assert (xnorm_torch.rms_norm(X, quant=Quant("int8", with_sum=value)).sum is not None) == bool(value)


def test_a_wrong_kind_of_array_is_named():
    with pytest.raises(TypeError, match=r"x must be .* dense .* torch.sparse_coo; call .to_dense\(\)"):
        xnorm_torch.rms_norm(X.to_sparse())
    with pytest.raises(TypeError, match="weight must be an array of this framework, got numpy's ndarray"):
        xnorm_torch.rms_norm(X, W.numpy())
    with pytest.raises(TypeError, match="x must be an array of this framework, got torch's Tensor"):
        xnorm_jax.rms_norm(X)


def test_each_framework_takes_its_own_dtype_objects():
    assert xnorm_torch.swiglu(X, quant=Quant(torch.float8_e5m2)).values.dtype == torch.float8_e5m2
    assert xnorm_jax.swiglu(X.numpy(), quant=Quant(jax.numpy.int8)).values.dtype == np.int8
    with pytest.raises(TypeError, match="out_dtype must be"):
        xnorm_jax.rms_norm(X.numpy(), out_dtype=torch.float16)


@pytest.mark.parametrize("other", ["meta", pytest.param("cuda:0", marks=pytest.mark.gpu)])
def test_two_devices_are_both_named(other):
    with pytest.raises(ValueError, match=f"weight must be on x's device, {other}, got cpu"):
        xnorm_torch.rms_norm(X.to(other), W)


@pytest.mark.parametrize(("arch", "dtype"), [(80, "float8_e4m3fn"), (90, "float8_e4m3fnuz")])
def test_a_dtype_that_the_device_lacks(arch, dtype):
    case = case_of("rms_norm", (3,), 8, options={"quant": {"dtype": dtype}})
    with pytest.raises(ValueError, match=f"quant.dtype must be one of int8, .* on sm_{arch}, got {dtype}"):
        plans(case, Device("cuda", arch, 100, 99 * 1024))


def test_float64_is_native_and_stays_float64():
    x = torch.randn(3, 8, dtype=torch.float64)
    expected = torch.nn.functional.layer_norm(x, (8,), eps=1e-6)
    with jax.enable_x64():
        for frontend in FRONTENDS:
            assert (through(frontend, "layer_norm")(x) - expected).abs().max() < 1e-14
            with pytest.raises(ValueError, match="backend must be 'auto' or 'native' for float64"):
                through(frontend, "layer_norm")(x, backend="interpret")


def test_a_gpu_without_kernels_warns_once_and_says_why(monkeypatch):
    monkeypatch.setitem(sys.modules, "triton", None)
    monkeypatch.setattr(_backend, "_warned", set())
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        assert [_call._resolve("auto", "cuda", False) for _ in range(2)] == ["native"] * 2
    assert len(caught) == 1 and "triton cannot be imported" in str(caught[0].message)
    with pytest.raises(ValueError, match=r"backend='triton' cannot run: .* pip install"):
        _call._resolve("triton", "cuda", False)


def test_jax_without_jax_triton_falls_back(monkeypatch):
    monkeypatch.setattr(jax_launch, "gpu", lambda: Device("cuda", 90, 132, 227 * 1024))
    monkeypatch.setattr(_backend, "find_spec", lambda name: None)
    monkeypatch.setattr(_backend, "_warned", set())
    with pytest.warns(RuntimeWarning, match="native backend: jax-triton"):
        assert (xnorm_jax.rms_norm(X.numpy(), eps=0.0) == 1).all()
