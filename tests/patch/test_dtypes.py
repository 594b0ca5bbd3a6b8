"""A swap's output has the original's dtype, which `patch` works out on the CPU for the GPU too."""

import contextlib
import itertools

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch._subclasses.fake_tensor import FakeTensorMode

from xnorm_torch import patch
from xnorm_torch._patch.install import installed_swap

from .common import CastsByHand, Formula, Llama, patched_copy, rms

DTYPES = (torch.float32, torch.bfloat16, torch.float16)


def weighted(function):
    module = Formula(lambda m, x: function(x) * m.weight)
    del module.bias
    return module


def mean_square(x):
    return (x * x).mean(-1, keepdim=True) + 1e-3


# Each has just one op that autocast may widen, or none.
NORMS = {
    "none": lambda: weighted(lambda x: x / mean_square(x).sqrt()),
    "rsqrt": lambda: weighted(lambda x: x * mean_square(x).rsqrt()),
    "in place": lambda: weighted(lambda x: x * mean_square(x).rsqrt_()),
    "pow": lambda: weighted(lambda x: x * mean_square(x) ** -0.5),
    "square": lambda: weighted(lambda x: x / x.square().mean(-1, keepdim=True).sqrt()),
    "reciprocal": lambda: weighted(lambda x: x * mean_square(x).sqrt().reciprocal()),
    "one over": lambda: weighted(lambda x: x * (1 / mean_square(x).sqrt())),
    "sum": lambda: weighted(lambda x: x / ((x * x).sum(-1, keepdim=True) / 16).sqrt()),
    "norm": lambda: weighted(lambda x: 4 * x / torch.norm(x, dim=-1, keepdim=True)),
    "linalg": lambda: weighted(lambda x: 4 * x / torch.linalg.norm(x, dim=-1, keepdim=True)),
    "var": lambda: weighted(lambda x: (x - x.mean(-1, True)) / x.var(-1, False, True).sqrt()),
    "layer_norm": lambda: weighted(lambda x: F.layer_norm(x, (16,))),
    "rms_norm": lambda: weighted(lambda x: F.rms_norm(x, (16,))),
    "llama": Llama,
}


@contextlib.contextmanager
def autocast_flags(device, dtype):
    usual = torch.get_autocast_dtype(device)
    torch.set_autocast_enabled(device, bool(dtype))
    torch.set_autocast_dtype(device, dtype or usual)
    try:
        yield
    finally:
        torch.set_autocast_enabled(device, False)
        torch.set_autocast_dtype(device, usual)


@pytest.mark.parametrize("case", NORMS)
def test_table_agrees_with_cuda_autocast_on_fake_tensors(case):
    stock = NORMS[case]()
    table = installed_swap(patched_copy(stock)[0]).out_dtypes
    for autocast, inputs, weights in itertools.product((False, torch.float16), DTYPES[:2], DTYPES[:2]):
        with FakeTensorMode(), torch.no_grad(), autocast_flags("cuda", autocast):
            x, weight = (
                torch.empty(3, 16, dtype=inputs, device="cuda"),
                torch.empty(16, dtype=weights, device="cuda"),
            )
            y = torch.func.functional_call(stock, {"weight": weight}, x)
        assert table["cuda", autocast, inputs, None, weights, None] == y.dtype


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
@pytest.mark.parametrize("case", [*NORMS, "by hand"])
def test_output_dtype_is_the_originals(case, device, calls):
    stock = (CastsByHand(16) if case == "by hand" else NORMS[case]()).to(device)
    ours, _ = patched_copy(stock, backend="triton" if device == "cuda" else "auto")
    for autocast, inputs, weights in itertools.product((None, torch.float16), DTYPES[:2], DTYPES[:2]):
        if case == "by hand" and inputs != weights and not (autocast and device == "cuda"):
            continue  # PyTorch refuses some of these
        x = torch.randn(3, 16, dtype=inputs, device=device)
        calls.clear()
        with torch.autocast(device, autocast, enabled=bool(autocast)):
            assert ours.to(weights)(x).dtype == stock.to(weights)(x).dtype
        assert calls


def test_mix_that_the_original_refuses_is_still_refused():
    ours, _ = patched_copy(nn.LayerNorm(16, dtype=torch.bfloat16))
    with pytest.raises(RuntimeError, match=r"dtype|type"):
        ours(torch.randn(3, 16))


def test_dtype_that_depends_on_the_mode_is_left():
    module = Formula(lambda m, x: rms(x).float() if m.training else rms(x))
    assert "different dtypes" in patch(module).skipped[""]
