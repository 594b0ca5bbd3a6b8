"""Seeded random programs that end in a random format, against the same program's result in floats."""

import dataclasses
import math
import random

import jax
import numpy as np
import pytest

import xnorm_jax
import xnorm_torch
from tests import number_formats
from tests.cases import random_case
from tests.harness import KERNELS, as_float64, call, guarded, make_arrays, oracle_for, same_bits
from tests.plans import DEVICES
from tests.test_compile import compiled, hazards
from tests.test_formats import FP8, to_numpy
from tests.test_matrix import RANDOM_CASES
from xnorm import Quant

pytestmark = pytest.mark.sweep
every_seed = pytest.mark.parametrize("seed", range(RANDOM_CASES // 8))

LARGEST = 2**16  # elements, which the interpreter takes a few seconds for


def random_quant(rng, width):
    """Its scales are powers of two or few bits, so that a last bit of `y` seldom shows in them."""
    side = rng.choice((2, 8, 32, 64, 128))
    layout = {"transposed": rng.random() < 0.6, "column_major": rng.random() < 0.3}
    dynamic = {"dtype": FP8, "power_of_two": True} | layout
    blocks = layout | {"swizzle": not layout["column_major"] and rng.random() < 0.5}
    choices = [
        (1, dynamic | {"group_size": (side, side)}),
        (1, dynamic | {"transposed": True}),
        (1, {"dtype": FP8, "scale": 0.25, "transposed": True}),
        (side, dynamic | {"group_size": side, "transposed": True}),
        (32, blocks | {"dtype": "mxfp8"}),
        (32, blocks | {"dtype": "mxfp4"}),
        (16, blocks | {"dtype": "nvfp4"}),
        (16, blocks | {"dtype": "nvfp4", "scale": 0.37}),
    ]
    return rng.choice([quant for block, quant in choices if width % block == 0])


def random_pair(seed):
    """A case without gradients, and the same with a format."""
    rng, case = random.Random(seed), random_case(seed)
    leading = case.leading
    while math.prod(leading) * case.width > LARGEST and max(leading) > 1:
        leading = tuple(-(-size // 2) for size in leading)
    options = {name: value for name, value in case.options.items() if name != "quant"}
    dtypes = {name: dtype for name, dtype in case.dtypes.items() if name != "smooth"}
    plain = dataclasses.replace(case, leading=leading, dtypes=dtypes, options=options, loss=())
    return plain, dataclasses.replace(plain, options=options | {"quant": random_quant(rng, case.width)})


def results(module, case, backend, arrays):
    """Each `Quantized`, and `residual_out` if there is one."""
    with guarded():
        got = jax.block_until_ready(getattr(module, case.op)(**case.keywords(arrays), backend=backend))
    got, *residual_out = got if case.op.startswith("add") else [got]
    return got if case.options["quant"].get("transposed") else [got], residual_out


@every_seed
@pytest.mark.parametrize("backend", KERNELS)
def test_the_values_and_scales(seed, backend):
    plain, case = random_pair(seed)
    arrays = make_arrays(plain, backend)
    floats = call(xnorm_torch, plain, backend, arrays)
    y = floats["y"].reshape(-1, case.width).float().cpu().numpy()
    expected = number_formats.quantised(y, Quant(**case.options["quant"]))
    for module, given in ((xnorm_torch, arrays), (xnorm_jax, xnorm_jax.from_torch(arrays))):
        got, residual_out = results(module, case, backend, given)
        for stream in xnorm_torch.from_jax(residual_out):
            # In fp32, a branch's norm shows the order of its sums, which depends on what the kernel stores.
            if "x_norm" in case.dtypes and case.dtypes["x"] == "float32":
                oracle_for(plain, arrays).check_close("residual_out", as_float64({"sum": stream})["sum"])
            else:
                assert same_bits(stream, floats["residual_out"])
        for found, wanted in zip(got, expected, strict=True):
            for a, b in zip(map(to_numpy, found[:2]), wanted, strict=True):
                a = a.reshape(b.shape)
                if case.options["quant"]["dtype"] == FP8:  # it does not keep the sign of a zero
                    a, b = (np.where(bytes_ == 0x80, 0, bytes_) for bytes_ in (a, b))
                # A norm that quantises has its own order of sums, so a rare value rounds apart.
                assert (a != b).mean() < 1e-3, f"{module.__name__}: {case!r}"


@every_seed
def test_no_assembler_may_change_the_bits(seed):
    for _, kernel in compiled(random_pair(seed)[1], DEVICES["sm_90"]):
        assert not hazards(kernel)
