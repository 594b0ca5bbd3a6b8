"""Every case, through both frontends and every backend, against the oracle."""

import dataclasses
import os

import pytest

from tests.cases import MATRIX, random_case
from tests.harness import BACKENDS, verify
from xnorm_torch import _launch

RANDOM_CASES = int(os.environ.get("XNORM_RANDOM_CASES", "24"))


def on_this_gpu(case):
    """The case, with a quantised dtype that the GPU has."""
    import torch

    quant, known = case.options.get("quant"), _launch.describe(torch.device("cuda", 0)).quant_dtypes
    if quant is None or quant["dtype"] in known:
        return case
    return dataclasses.replace(case, options=case.options | {"quant": quant | {"dtype": known[-1]}})


@pytest.mark.parametrize("backend", BACKENDS)
@pytest.mark.parametrize("case", MATRIX, ids=str)
def test_matrix(case, backend):
    verify(on_this_gpu(case) if backend == "triton" else case, backend)


@pytest.mark.gpu
@pytest.mark.parametrize("seed", range(RANDOM_CASES))
def test_random_case(seed):
    verify(on_this_gpu(random_case(seed)), "triton")
