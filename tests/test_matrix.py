"""Every case, through both frontends and every backend, against the oracle."""

import dataclasses
import os
import random

import pytest

from tests.cases import DETAILS, MATRIX, NARROW, NORM_CHOICES, STEP_CHOICES, build, case_of, random_case
from tests.harness import KERNELS, TRITON, on_this_gpu, verify
from tests.plans import DEVICES, kernels
from tests.sampling import draw

RANDOM_CASES = int(os.environ.get("XNORM_RANDOM_CASES", "80"))
ON_THE_CPU = ("native", "interpret")
SHAPES_PER_KERNEL = 8  # cases that differ in rows and values alone, since compiling takes most of the time


@pytest.mark.parametrize(
    "backend", [*(pytest.param(name, marks=pytest.mark.sweep) for name in ON_THE_CPU), TRITON]
)
@pytest.mark.parametrize("case", MATRIX, ids=str)
def test_matrix(case, backend):
    verify(on_this_gpu(case) if backend == "triton" else case, backend)


@pytest.mark.parametrize("backend", ON_THE_CPU)
@pytest.mark.parametrize("case", [case for case in MATRIX if case.width <= 4096][::5], ids=str)
def test_a_sample_on_the_cpu(case, backend):
    verify(case, backend)


# Some of the chunks stay in registers, or all of them. Except at 65536, the last has idle lanes.
KEPT = [
    case_of("rms_norm", (2,), 65536),
    case_of("rms_norm", (2,), 100000, "float16"),
    case_of("add_layer_norm", (2,), 40000),
    case_of("rms_norm_gated", (2,), 40000, "float32"),
    case_of("add_rms_norm", (2,), 40000, options={"quant": {"dtype": "int8"}}, loss=()),
]


@pytest.mark.parametrize("backend", KERNELS)
@pytest.mark.parametrize("case", KEPT, ids=str)
def test_a_wide_row_whose_end_is_read_once(case, backend):
    assert kernels(case, DEVICES["sm_90"])[0].tiling.kept
    verify(case, backend)


@pytest.mark.gpu
@pytest.mark.parametrize("seed", range(RANDOM_CASES // SHAPES_PER_KERNEL))
def test_random_cases(seed):
    case, rng = on_this_gpu(random_case(seed)), random.Random(seed)
    for variant in range(SHAPES_PER_KERNEL):
        verify(case, "triton")
        leading = tuple(rng.randint(1, 2 * size) for size in random_case(seed).leading)
        case = dataclasses.replace(
            case, leading=leading, seed=10**6 * (variant + 1) + seed, centre=rng.gauss(0, 2)
        )


@pytest.mark.parametrize("step", STEP_CHOICES)
def test_each_step_s_choices_reach_a_case(step):
    every = (
        NORM_CHOICES
        | STEP_CHOICES
        | DETAILS
        | {"op": ["add_rms_norm"], "size": NARROW[4:5], "leading": [(2,)]}
    )
    choice = draw(every, random.Random(0))
    assert build(choice | {step: STEP_CHOICES[step][-1]}, 0) != build(choice | {step: None}, 0)
