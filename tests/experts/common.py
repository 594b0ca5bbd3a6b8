"""Helpers shared by the tests of patched and of compiled experts."""

import contextlib
import itertools
from unittest import mock

import pytest
import torch
from functorch.compile import make_boxed_func
from torch._dynamo.backends.common import aot_autograd
from torch.utils._python_dispatch import TorchDispatchMode

from tests.compiler.common import jobs, steps_of
from xnorm_torch._compiler import internals

ROUTING = ["route", "dispatch", "combine"]
PLACES = pytest.mark.parametrize(
    ("device", "dtype"),
    [("cpu", torch.float32), pytest.param("cuda", torch.bfloat16, marks=pytest.mark.gpu)],
    ids=["cpu", "cuda"],
)


def backend_for(device):
    return "interpret" if device == "cpu" else "auto"


class Poisoned(TorchDispatchMode):
    """Fills the rows that `grouped_mm` does not write with NaN. Under a mode, launches go through our op."""

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        result = op(*args, **kwargs or {})
        if op is torch.ops.aten._grouped_mm.default and result.ndim == 2:
            result[args[2][-1] :] = torch.nan
        return result


@contextlib.contextmanager
def watched():
    """It gives the jobs that are launched."""
    with jobs() as seen, Poisoned():
        yield seen


def assert_close(got, expected):
    """To a few roundings of each array's largest element. An fp32 router gets its gradient through bf16."""
    assert got.keys() == expected.keys()
    narrow = any(a.dtype == torch.bfloat16 for a in got.values())
    for name, a in got.items():
        b = expected[name]
        tolerance = (2**-5 if narrow else 2**-17) * b.abs().max().item()
        torch.testing.assert_close(
            a, b, rtol=0, atol=tolerance, msg=lambda text, name=name: f"{name}: {text}"
        )


def assert_same_bits(got, expected):
    torch.testing.assert_close(got, expected, rtol=0, atol=0)


def forward_steps(seen):
    """Those before the first backward job, since the backward pass of `dispatch` is a `combine`."""
    return steps_of(itertools.takewhile(lambda job: not job.backward, seen))


def poisoning_compiler():
    """In Inductor's place, it runs the forward and the backward graph with `Poisoned`."""

    def interpreted(graph, inputs):
        return make_boxed_func(lambda *given: _poisoned(graph, given))

    return mock.patch.object(internals, "inductor", lambda *_: aot_autograd(fw_compiler=interpreted))


def _poisoned(graph, given):
    with Poisoned():
        return graph(*given)
