"""The recipes written afresh in float64, and small models."""

import pytest
import torch
from torch import nn
from torch.nn import functional

RECIPES = pytest.mark.parametrize("recipe", ["rowwise", "blockwise"])
DEVICES = pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])


def rounded(matrix, rows, columns):
    """To e4m3, with a power of two as the scale of each tile of this size."""
    result = matrix.detach().to("cpu", torch.float64, copy=True)
    for strip in result.split(rows) if result.numel() else ():
        for tile in strip.split(columns, 1):
            scale = 2 ** (tile.abs().max().clamp(min=1e-12) / 448).log2().ceil()
            tile.copy_((tile / scale).to(torch.float8_e4m3fn).double() * scale)
    return result


def expected(x, weight, dy, recipe):
    """The output, and the gradients of `x` and `weight`."""

    def product(a, b, rows_of_b):
        blocks = recipe == "blockwise"
        columns = 128 if blocks else max(a.shape[1], 1)
        return rounded(a, 1, columns) @ rounded(b, rows_of_b if blocks else 1, columns).T

    rows, d_rows = x.reshape(-1, x.shape[-1]), dy.reshape(-1, dy.shape[-1])
    y, dx = product(rows, weight, 128), product(d_rows, weight.T, 128)
    return y.view(dy.shape), dx.view(x.shape), product(d_rows.T, rows.T, 1)


def distance(got, wanted):
    got, wanted = (a.detach().to("cpu", torch.float64) for a in (got, wanted))
    assert got.shape == wanted.shape
    return float((got - wanted).norm() / wanted.norm().clamp(min=1e-300))


def assert_rounding_of(got, exact):
    """Tensor cores keep about 14 bits of an fp8 matmul's sums. An operand's rounding to fp8 is 0.03."""
    assert distance(got, exact) <= max(torch.finfo(got.dtype).eps, 2e-3 if got.is_cuda else 1e-6)


def arrays(*shapes, dtype=torch.float32, device="cpu"):
    """Their rows and columns differ in size, so that a scale in the wrong place shows."""
    generator = torch.Generator().manual_seed(0)

    def array(shape):
        rows, columns = (2 ** torch.randn(s, generator=generator) for s in ((*shape[:-1], 1), shape[-1:]))
        return (
            (torch.randn(shape, generator=generator) * rows * columns / 4).to(device, dtype).requires_grad_()
        )

    return [*map(array, shapes)]


class Mlp(nn.Module):
    def __init__(self, width):
        super().__init__()
        self.gate, self.up = (nn.Linear(width, 2 * width, bias=False) for _ in range(2))
        self.down = nn.Linear(2 * width, width, bias=False)

    def forward(self, x):
        return self.down(functional.silu(self.gate(x)) * self.up(x))


class Block(nn.Module):
    def __init__(self, width=128):
        super().__init__()
        self.norm, self.mlp = nn.RMSNorm(width, 1e-5), Mlp(width)

    def forward(self, x):
        return x + self.mlp(self.norm(x))


def outcome(model, x):
    """The output and every gradient."""
    y = model(x)
    dy = torch.arange(y.numel(), device=y.device).view(y.shape).sin().to(y.dtype)
    return [y, *torch.autograd.grad(y, [a for a in (x, *model.parameters()) if a.requires_grad], dy)]
