"""Arrays of more than 2^31 elements.

Each test fills much of a GPU, so they take turns in one process. PyTorch's come first, since JAX never gives
memory back.
"""

import dataclasses
import math

import jax
import pytest
import torch

import xnorm_jax
import xnorm_torch
from tests.cases import case_of
from tests.harness import FRONTENDS, dropout_mask, run, same_bits
from tests.test_dropout import assert_unbiased
from tests.test_steps import CASES, WIDTH
from xnorm import Dropout

pytestmark = [pytest.mark.gpu, pytest.mark.xdist_group("large")]

BATCH = 2**31 // (40 * WIDTH) + 3  # the last two lie wholly past 2^31
LARGE = {
    "rms_norm": case_of("rms_norm", (2**19 + 8,), 4096),
    "swiglu": case_of("swiglu", (150000,), 14336),
    "layer_norm": case_of("layer_norm", (130,), 2**24),
    **{
        name: dataclasses.replace(case, leading=(BATCH, 40), width=WIDTH // (1 + (name == "glu")))
        for name, case in CASES.items()
        if name != "dropout"
    },
}


@pytest.fixture(scope="module", autouse=True)
def room():
    torch.cuda.empty_cache()
    if torch.cuda.mem_get_info()[0] < 40 * 2**30:
        pytest.skip("needs 40 GB of free GPU memory")


@pytest.fixture(autouse=True)
def memory_given_back():
    yield
    torch.cuda.empty_cache()


def test_dropout_s_index_has_more_than_32_bits():
    edge = 8 * 4096

    def ends(width):
        """The mask's first elements, and those from 2^32 on."""
        row = torch.ones(width, dtype=torch.bfloat16, device="cuda")
        x = row.expand((2**32 + edge) // width, width).requires_grad_()
        y = xnorm_torch.rms_norm(x, dropout=Dropout(0.5, 7), backend="triton")
        first, last = y.view(-1)[:edge] != 0, y.view(-1)[-edge:] != 0
        (d_x,) = torch.autograd.grad(y, x, row.float().cumsum(0).cos().bfloat16().expand_as(y))
        passed = d_x[-(edge // width + 1) :].flatten()[-edge:] != 0
        assert not (passed & ~last).any() and passed.sum() > 0.99 * last.sum()
        return first.cpu(), last.cpu()

    first, last = ends(4096)
    assert torch.equal(first, dropout_mask((edge,), 0.5, 7))
    assert_unbiased(last * 2.0 - 1)
    assert_unbiased((first == last) * 2.0 - 1)
    assert torch.equal(ends(3072)[1], last)  # here a row lies across 2^32


def with_gradients(frontend, op, ids, experts, arrays, incoming=None):
    """The result of `dispatch` or `combine`, and its gradients. By default the result is its own."""
    module = xnorm_torch if frontend == "torch" else xnorm_jax

    def function(ids, first, *rest):
        return getattr(module, op)(
            first, module.route(ids, experts, backend="triton"), *rest, backend="triton"
        )

    if frontend == "torch":
        arrays = [a.detach().requires_grad_() for a in arrays]
        y = function(ids, *arrays)
        return y.detach(), *torch.autograd.grad(y, arrays, y.detach() if incoming is None else incoming)
    ids, arrays, incoming = xnorm_jax.from_torch((ids, arrays, incoming))
    y, pull_back = jax.vjp(lambda *arrays: function(ids, *arrays), *arrays)
    return xnorm_torch.from_jax((y, *pull_back(y if incoming is None else incoming)))


def check_experts(frontend, slots, rows=2**19 + 2**14, width=4096, experts=128):
    """It checks every element, and holds at most four arrays of 4.4 GB. With one slot, `x` is one of them."""
    ids = torch.randint(-1, experts, (rows // slots, slots), dtype=torch.int32, device="cuda")
    x = torch.randn(len(ids), width, dtype=torch.bfloat16, device="cuda")
    weights = torch.randint_like(ids, 1, 4).float()  # so all sums are exact in fp32
    here, order = ids >= 0, torch.where(ids >= 0, ids, experts).flatten().argsort(stable=True)
    tokens = torch.arange(len(ids), device="cuda")

    def assert_multiples(array, sources, factors):
        for got, source, factor in zip(*(a.split(4096) for a in (array, sources, factors)), strict=True):
            assert torch.equal(got, (x[source].float() * factor[:, None]).bfloat16())

    y, d_x = with_gradients(frontend, "dispatch", ids, experts, [x])
    assert_multiples(y, order // slots, here.flatten()[order])
    assert_multiples(d_x, tokens, here.sum(1))
    del d_x
    total, d_y, d_weights = with_gradients(frontend, "combine", ids, experts, [y, weights], x)
    assert_multiples(total, tokens, (weights * here).sum(1))
    assert_multiples(d_y, order // slots, (weights * here).flatten()[order])
    squares = torch.cat([part.double().square().sum(1, keepdim=True) for part in x.split(4096)])
    torch.testing.assert_close(d_weights, (squares * here).float())


@pytest.mark.parametrize("slots", [1, 8])
def test_experts_in_pytorch(slots):
    check_experts("torch", slots)


@pytest.mark.parametrize(("frontend", "name"), [(frontend, name) for frontend in FRONTENDS for name in LARGE])
def test_the_last_rows_are_as_they_are_alone(frontend, name):
    case = LARGE[name]
    shapes = {name: case.shape(name) for name in (*case.dtypes, "dy", "d_residual_out")}
    values = torch.randn(max(map(math.prod, shapes.values())), dtype=torch.bfloat16, device="cuda")
    arrays = {name: values[: math.prod(shape)].view(shape) for name, shape in shapes.items()}
    last = {name: a[-2:].clone() for name, a in run(case, frontend, "triton", arrays).items() if a.ndim > 1}
    alone = run(case, frontend, "triton", {name: a[-2:] if a.ndim > 1 else a for name, a in arrays.items()})
    for name, array in last.items():
        if name.removeprefix("d_") in case.spread:  # a sum over rows, whose order depends on their number
            torch.testing.assert_close(array, alone[name], rtol=2**-7, atol=1e-3)
        else:
            assert same_bits(array, alone[name]), name


@pytest.mark.parametrize("slots", [1, 8])
def test_experts_in_jax(slots):
    check_experts("jax", slots)
