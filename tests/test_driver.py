"""PyTorch's two ways to start a compiled kernel."""

import contextlib
import re
from unittest import mock

import pytest
import torch

from tests.cases import MATRIX
from tests.harness import on_this_gpu, verify
from tests.plans import DEVICES
from xnorm import Quant, _checks, _plan, _spec
from xnorm._compile import compile_launch
from xnorm_torch import _driver, _private
from xnorm_torch._arrays import TORCH, operand


def test_the_flat_arguments_are_the_kernel_s_parameters(monkeypatch):
    x, weight = torch.zeros(4, 3, 96)[:, :2, :64], torch.zeros(64)
    quant, device = Quant("int8", scale=0.5), DEVICES["sm_90"]
    inputs = _checks.gather({"weight": weight, "x": x}, quant)
    job = _spec.forward_job(
        _checks.check(TORCH, _checks.Options("rms", "auto"), inputs, quant), for_backward=False
    )
    plan = _plan.plan(job, {name: operand(a) for name, a in inputs.items()}, device)
    (launch,), order = plan.launches, [*inputs, *plan.fresh]

    monkeypatch.setattr(torch.cuda, "device", contextlib.nullcontext)
    monkeypatch.setattr(_driver, "_loaded", lambda kernel, index: "function")
    monkeypatch.setattr(_private, "raw_stream", lambda index: "stream")
    monkeypatch.setattr(_private, "launch_kernel", start := mock.Mock())
    _driver.prepare(device, 0, launch, plan.arrays, order)(tuple(order))

    *_, types, arguments, _stream = start.call_args.args
    strides = (0, 96 // 16, 3 * 96 // 16, 2)
    assert arguments[:11] == ("x", *strides, "weight", "scale", "y", "static_scale", 8, 1)
    sizes = re.findall(r"^\s+\.param \.\w(\d+)", compile_launch(launch, plan.arrays, device).asm["ptx"], re.M)
    assert 11 <= len(sizes) <= len(arguments) and not any(arguments[11:])
    assert sizes == ["32" if letter == "f" else "64" for letter in types[: len(sizes)]]


@pytest.mark.gpu
@pytest.mark.parametrize("case", MATRIX[::12], ids=str)
def test_triton_s_launcher_serves_where_pytorch_has_none(case, monkeypatch):
    monkeypatch.setattr(_private, "launch_kernel", None)
    verify(on_this_gpu(case), "triton")
