"""Programs whose steps meet in orders that no builder uses, against the oracle."""

import dataclasses
import os
import random
from unittest import mock

import pytest

from tests.cases import DETAILS, LEADING, NARROW, NORM_CHOICES, NORMS, STEP_CHOICES, WIDE, build, case_of
from tests.harness import BACKENDS, KERNELS, make_arrays, oracle_for, verify
from tests.maths import steps_of
from tests.sampling import draw
from xnorm import _request
from xnorm._program import Program
from xnorm._recent import Recent
from xnorm_jax import _call

RANDOM_PROGRAMS = int(os.environ.get("XNORM_RANDOM_CASES", "80")) // 8


def shuffled_case(seed):
    rng = random.Random(seed)
    shapes = (
        {"size": [WIDE[2]], "leading": [(2,)]}
        if seed % 10 == 9
        else {"size": NARROW[3:10], "leading": LEADING}
    )
    choices = (
        NORM_CHOICES | STEP_CHOICES | DETAILS | shapes | {"op": NORMS[2:], "head": ("default", "smaller")}
    )
    case = build(draw(choices, rng), seed)
    steps = steps_of(case.op, case.dtypes, case.options)
    return dataclasses.replace(case, order=tuple(rng.sample(steps, len(steps))))


def verify_in_order(case, backend):
    def reordered(read, *steps):
        steps, runs = list(steps), {}
        for name in steps_of(case.op, case.dtypes, case.options):
            runs[name] = [steps.pop(0) for _ in range(3 if name == "branch_norm" else 1)]
        (store,) = steps
        return Program(read, *(step for name in case.order for step in runs[name]), store)

    arrays = make_arrays(case, backend)
    oracle = oracle_for(case, arrays)  # first, since it makes a call of its own for dropout's mask
    with mock.patch.object(_request, "Program", reordered), mock.patch.object(_call, "_programs", Recent()):
        verify(case, backend, arrays, oracle)


@pytest.mark.sweep
@pytest.mark.parametrize("backend", BACKENDS)
@pytest.mark.parametrize("seed", range(RANDOM_PROGRAMS))
def test_steps_in_any_order(seed, backend):
    verify_in_order(shuffled_case(seed), backend)


@pytest.mark.parametrize("backend", KERNELS)
def test_a_pass_with_no_norm_keeps_the_pairs_of_an_odd_head(backend):
    case = case_of("rms_norm", (3,), 200, "float32", table_width=22, order=("rope", "affine", "normalise"))
    case.dtypes |= dict.fromkeys(("cos", "sin"), "float32")
    case.spread = dict.fromkeys(("cos", "sin"), "vector")
    case.options = {"group_size": 50, "rope": {"interleaved": True, "head_size": 25}}
    verify_in_order(case, backend)


@pytest.mark.parametrize("backend", KERNELS)
def test_the_number_of_devices_has_no_say_in_the_order_of_sums(backend):
    """With several devices, JAX tells a dropout which columns it has. This case has no register to spare."""
    spread = dict.fromkeys(("scale", "cos", "sin"), "vector") | {"x_scale": "all, 1"}
    case = case_of("rms_norm_gated", (1,), 200, spread=spread, table_width=24)
    case.dtypes |= dict.fromkeys(("weight", "bias", "x_bias", "z", *spread), "float32")
    case.options = {"group_size": 50, "dropout": {"p": 0.1, "seed": 0}, "rope": {"interleaved": False}}
    case.order = ("add_bias", "normalise", "affine", "scale", "gate", "dropout", "modulate", "rope")
    verify_in_order(case, backend)
