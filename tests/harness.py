"""Run a case through either frontend, on any backend, and judge it by the oracle."""

import contextlib
import dataclasses
import functools
import math
from unittest import mock

import jax
import numpy as np
import pytest
import torch

import xnorm
import xnorm_jax
import xnorm_torch
from tests.maths import promote
from tests.oracle import Oracle
from xnorm_jax import _launch as jax_launch
from xnorm_torch import _call, _launch

TRITON = pytest.param("triton", marks=pytest.mark.gpu)
KERNELS = ("interpret", TRITON)
BACKENDS = ("native", *KERNELS)
FRONTENDS = ("torch", "jax")
GUARD = 256  # bytes on either side of a guarded array


def device_of(backend):
    return "cuda" if backend == "triton" else "cpu"


def on_this_gpu(case):
    """The case, with a quantised dtype that the GPU has."""
    quant, known = case.options.get("quant"), _launch.describe(torch.device("cuda", 0)).quant_dtypes
    if quant is None or quant["dtype"] in known:
        return case
    return dataclasses.replace(case, options=case.options | {"quant": quant | {"dtype": known[-1]}})


def randn(*shape, backend, dtype=torch.float32, seed=0, grad=False):
    values = torch.randn(shape, generator=torch.Generator().manual_seed(seed))
    return values.to(device_of(backend), dtype).requires_grad_(grad)


def poisoned(count, dtype, device):
    """`count` elements with all bits set, which is NaN in every float; and the same with guard bands."""
    whole = torch.full((count * dtype.itemsize + 2 * GUARD,), 255, dtype=torch.uint8, device=device)
    return whole[GUARD:-GUARD].view(dtype), whole


@contextlib.contextmanager
def guarded():
    """Fresh outputs start as NaN, so an element that is never written shows. So does a write beside one."""
    bands = []

    def allocator(device):
        def allocate(shape, strides, dtype):
            flat, whole = poisoned(math.prod(shape), dtype, device)
            bands.extend((whole[:GUARD], whole[-GUARD:]))
            return flat.new_empty(0).set_(flat.untyped_storage(), flat.storage_offset(), shape, strides)

        return allocate

    def allocate_on_host(array):
        return (
            np.full(array.size * array.dtype.itemsize, 255, np.uint8).view(array.dtype).reshape(array.shape)
        )

    with (
        mock.patch.object(_launch, "allocator", allocator),
        mock.patch.object(jax_launch, "allocate", allocate_on_host),
        mock.patch.object(_launch, "_runners", _launch.Prepared()),
        mock.patch.object(_call, "_ready", _launch.Prepared()),
    ):
        yield
    assert all((band == 255).all() for band in bands), "a kernel wrote outside an output"


@contextlib.contextmanager
def launches():
    """The bodies of the kernels that PyTorch calls launch."""
    seen, call = [], _launch.Runner.run

    def spy(runner, given, sizes):
        seen.extend(runner.plan.launches[index].kernel.body for index, _, _ in sizes.launches)
        return call(runner, given, sizes)

    with (
        mock.patch.object(_launch.Runner, "run", spy),
        mock.patch.object(_call, "_ready", _launch.Prepared()),
    ):
        yield seen


@contextlib.contextmanager
def no_copies():
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU]) as profile:
        yield
    assert not [event.name for event in profile.events() if "copy" in event.name or "clone" in event.name]


def lay_out(values, layout):
    """The same values with other strides, and NaN all around and between them."""
    shape = list(values.shape)
    if layout in ("sliced", "two_strides"):
        shape[-1] += 32
    if layout == "two_strides" and len(shape) > 2:
        shape[-2] += 1
    if layout == "transposed":
        shape.reverse()
    flat, _ = poisoned(math.prod(shape) + 1, values.dtype, values.device)
    view = (flat[1:] if layout == "offset" else flat[:-1]).view(shape)
    if layout == "transposed":
        view = view.permute(*reversed(range(len(shape))))
    view = view[tuple(slice(size) for size in values.shape)]
    return view.copy_(values)


def make_arrays(case, backend):
    """The case's inputs, and the gradients that come in."""
    dtypes = dict(case.dtypes)
    combined = [dtypes[name] for name in ("x", "residual", "gate", "up") if name in dtypes]
    first, promoted = combined[0], promote(combined[0], combined[-1])
    if "y" in case.loss:
        dtypes["dy"] = promoted if case.op.endswith("glu") else case.options.get("out_dtype") or first
    if "residual_out" in case.loss:
        dtypes["d_residual_out"] = case.options.get("residual_dtype") or promoted

    arrays, generator = {}, torch.Generator().manual_seed(case.seed)
    for name, dtype in dtypes.items():
        values = torch.randn(case.shape(name), generator=generator) * (2 if name in ("z", "gate") else 1)
        values += case.centre * (name == "x")
        arrays[name] = lay_out(values.to(device_of(backend), getattr(torch, dtype)), case.layout)
    return arrays


def call(module, case, backend, arrays):
    """The op's outputs, by name."""
    y = getattr(module, case.op)(**case.keywords(arrays), backend=backend)
    outputs = {}
    if case.op.startswith("add"):
        y, outputs["residual_out"] = y
    named = y._asdict() if "quant" in case.options else {"y": y}
    return outputs | {name: array for name, array in named.items() if array is not None}


def run(case, frontend, backend, arrays):
    """The outputs and every gradient, as tensors by name."""
    incoming = [arrays["dy" if name == "y" else f"d_{name}"] for name in case.loss]
    inputs = {name: arrays[name].detach() for name in case.dtypes}
    trained = case.trained

    if frontend == "torch":
        outputs = call(
            xnorm_torch, case, backend, {n: a.requires_grad_(n in trained) for n, a in inputs.items()}
        )
        sources, losses = [inputs[name] for name in trained], [outputs[name] for name in case.loss]
        gradients = torch.autograd.grad(losses, sources, incoming, materialize_grads=True) if trained else ()
    else:

        @jax.jit
        def step(inputs, incoming):
            def function(*varied):
                outputs = call(xnorm_jax, case, backend, inputs | dict(zip(trained, varied, strict=True)))
                return [outputs[name] for name in case.loss], outputs

            _, pull_back, outputs = jax.vjp(function, *(inputs[name] for name in trained), has_aux=True)
            return outputs, pull_back(incoming)

        outputs, gradients = xnorm_torch.from_jax(
            jax.block_until_ready(step(*xnorm_jax.from_torch((inputs, incoming))))
        )
    results = outputs | {f"d_{name}": gradient for name, gradient in zip(trained, gradients, strict=True)}
    return {name: tensor.detach() for name, tensor in results.items()}


def as_float64(tensors):
    return {name: tensor.detach().cpu().to(torch.float64).numpy() for name, tensor in tensors.items()}


def dropout_mask(shape, p, seed):
    """Which elements are kept, from a call on ones. `test_dropout` checks the masks themselves."""
    _, dropped = xnorm_torch.add_rms_norm(
        torch.ones(shape), None, dropout=xnorm.Dropout(p, seed), backend="native"
    )
    return dropped != 0


def oracle_for(case, arrays):
    if "dropout" in case.options:
        arrays = arrays | {"mask": dropout_mask(arrays["x"].shape, **case.options["dropout"])}
    oracle = Oracle(case.op, as_float64(arrays), case.dtypes, case.options, case.order)
    for name in case.dtypes.keys() - case.trained:
        oracle.exact.values.pop(f"d_{name}", None)
    return oracle


def bits(tensor):
    return tensor.detach().contiguous().view(-1).view(torch.uint8)


def same_bits(a, b):
    return a.shape == b.shape and a.dtype == b.dtype and torch.equal(bits(a), bits(b))


def verify(case, backend, arrays=None, oracle=None):
    """Run a case through both frontends and check all that is promised of it. Returns PyTorch's results."""
    arrays = arrays or make_arrays(case, backend)
    before = {name: tensor.clone() for name, tensor in arrays.items()}
    oracle = oracle or oracle_for(case, arrays)
    with guarded():
        results = {frontend: run(case, frontend, backend, arrays) for frontend in FRONTENDS}
    for frontend, got in results.items():
        try:
            oracle.check(as_float64(got))
        except AssertionError as error:
            raise AssertionError(f"{frontend}: {error}\n{case!r}") from error
        assert all(got[f"d_{n}"].dtype == arrays[n].dtype for n in case.dtypes if f"d_{n}" in got)
    assert all(same_bits(arrays[name], before[name]) for name in arrays), "an input was written to"

    # JAX's arrays are dense and aligned. The bits are the same if PyTorch's rows are aligned as those are.
    aligned_alike = case.layout in ("dense", "transposed") or (
        case.layout != "offset" and case.width % 16 == 0
    )
    if backend == "interpret" or (backend == "triton" and aligned_alike):
        # No kernel makes the tables' gradients, nor that of `x_bias` without `y` in the loss.
        by_framework = ("d_cos", "d_sin", *["d_x_bias"] * ("y" not in case.loss))
        names = [name for name in results["torch"] if name not in by_framework]
        expected = results["torch"]
        if case.layout == "transposed" and "rope" in case.options:
            # PyTorch adds up such rows in their order in memory, so its sums need JAX's layout.
            dense = run(case, "torch", backend, {name: a.contiguous() for name, a in arrays.items()})
            summed = [f"d_{name}" for name in case.trained if case.shape(name)[:-1] != case.leading]
            expected = expected | {name: dense[name] for name in summed}
        differing = [name for name in names if not same_bits(expected[name], results["jax"][name])]
        assert not differing, f"the frontends' bits differ in {differing}\n{case!r}"
    return results["torch"]


def _in_jax(value):
    if isinstance(value, xnorm.Rope):
        tables = xnorm_jax.from_torch((value.cos, value.sin))
        return xnorm.Rope(*tables, value.interleaved, value.per_pair, value.head_size)
    if isinstance(value, xnorm.Dropout):
        return xnorm.Dropout(value.p, xnorm_jax.from_torch(value.seed))
    return xnorm_jax.from_torch(value)


def through(frontend, op):
    """An op of either frontend, as a function from tensors to tensors."""
    if frontend == "torch":
        return getattr(xnorm_torch, op)

    @functools.wraps(getattr(xnorm_jax, op))
    def function(*arguments, **options):
        arguments, options = _in_jax(arguments), {name: _in_jax(value) for name, value in options.items()}
        return xnorm_torch.from_jax(getattr(xnorm_jax, op)(*arguments, **options))

    return function
