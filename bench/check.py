"""Inputs for a workload, and the check that a contender passes before it is timed.

The check runs on the full shape but compares a sample of rows, with float64 on the CPU. The incoming
gradients are zero outside the sample, so that the parameters' gradients depend on the sample alone.
"""

from __future__ import annotations

from collections.abc import Callable

import torch
from torch import Tensor

from bench.torch_contenders import eager
from bench.torch_step import TorchStep
from bench.workloads import PARAMETERS, Workload

# Of an array's largest element. Room for peers that round between steps, and none for a missing term.
TOLERANCE = {"bfloat16": 2**-6, "float16": 2**-9, "float32": 2**-13, "int8": 2**-6, "float8_e4m3fn": 2**-4}


class WrongResult(Exception):
    pass


def make_inputs(w: Workload, mode: str, device: str) -> list[Tensor]:
    generator = torch.Generator(device).manual_seed(0)

    def normal(*shape: int, dtype: str) -> Tensor:
        return torch.randn(shape, generator=generator, dtype=getattr(torch, dtype), device=device)

    def make(name: str) -> Tensor:
        if name in PARAMETERS:
            return normal(w.width, dtype=w.weight_dtype).mul_(0.25).add_(1)
        array = normal(w.rows, w.width, dtype=w.dtype)
        if name == "x":  # rows differ in mean and spread, or no norm would look like any norm
            array.add_(0.5).mul_(normal(w.rows, 1, dtype=w.dtype).mul_(0.5).exp_())
        return array

    return [make(name) for name in w.arguments(mode)]


def check(run: Callable[[list[Tensor]], list[Tensor]], w: Workload, mode: str, device: str) -> None:
    """Raise `WrongResult` unless `run` computes the workload's results from its arguments."""
    arrays = make_inputs(w, mode, device)
    rows = torch.linspace(0, w.rows - 1, min(max(2**17 // w.width, 2), 64, w.rows), dtype=torch.float64)
    rows = rows.round().long().to(device)
    for gradient in arrays[len(w.inputs) :]:
        kept = gradient[rows]
        gradient.zero_()[rows] = kept

    def sample(array: Tensor) -> Tensor:
        if array.ndim == 2:  # as bytes, because fp8 cannot be indexed everywhere
            array = array.contiguous().view(torch.uint8)[rows].view(array.dtype)
        return array.cpu().double()

    reference = TorchStep(eager(w.unquantised()), w, mode)
    # Before the contender runs, since it may write to its inputs.
    expected = reference.get(reference.call(*reference.put([sample(array) for array in arrays])))
    got = dict(zip(w.results(mode), run(arrays), strict=True))
    for name, array in got.items():
        _check_type(name, array, w)

    samples = {name: sample(array) for name, array in got.items()}
    tolerances = dict.fromkeys(samples, TOLERANCE[w.dtype])
    if w.quant_dtype:
        values, scale = samples.pop("values"), samples.pop("scale")
        y = values * scale.repeat_interleave(w.quant_group_size or w.width, dim=-1)
        samples, tolerances["y"] = {"y": y, **samples}, TOLERANCE[w.quant_dtype]
    for (name, array), want in zip(samples.items(), expected, strict=True):
        error = ((array - want).abs().max() / want.abs().max()).item()
        if not error <= tolerances[name]:
            raise WrongResult(f"{name} is off by {error:.2g} of its largest element")


def _check_type(name: str, array: Tensor, w: Workload) -> None:
    """A narrower or smaller result would be less work."""
    shape, dtype = {
        "dweight": ((w.width,), w.weight_dtype),
        "dbias": ((w.width,), w.weight_dtype),
        "values": ((w.rows, w.width), w.quant_dtype),
        "scale": ((w.rows, w.width // (w.quant_group_size or w.width)), "float32"),
    }.get(name, ((w.rows, w.width), w.dtype))
    if array.shape != shape or str(array.dtype) != f"torch.{dtype}":
        raise WrongResult(f"{name} is {array.dtype} {tuple(array.shape)}, not {dtype} {shape}")
