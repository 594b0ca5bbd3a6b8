"""What PyTorch's fp8 matmul is handed."""

from unittest import mock

import pytest
import torch
from torch._subclasses import FakeTensorMode
from torch.nn import functional

import xnorm_torch
from xnorm._recipes import RECIPES as CASTS
from xnorm_torch.fp8 import _matmul

from .common import RECIPES, arrays, assert_rounding_of, expected


def factors(recipe, tokens, sizes, device="cpu"):
    """The casts for each of the three matmuls, and what the products should be."""
    given = arrays((tokens, sizes[1]), sizes, (tokens, sizes[0]), dtype=torch.bfloat16, device=device)
    quants = CASTS[recipe].both, CASTS[recipe].weight, CASTS[recipe].both
    x, weight, dy = (xnorm_torch.quantize(a.detach(), q) for a, q in zip(given, quants, strict=True))
    return [(x[0], weight[0]), (dy[0], weight[1]), (dy[1], x[1])], expected(*given, recipe)


def on_a_gpu(recipe, *tensors):
    if recipe == "rowwise":
        return _matmul.by_rows(*tensors, torch.bfloat16, False)
    return _matmul.by_blocks(*tensors, torch.bfloat16)


def as_cublas(a, b, a_scale, a_kind, b_scale, b_kind, output_dtype, use_fast_accum=False):
    """After PyTorch's checks for a GPU, it reads the scales from memory in the order that cuBLAS does."""
    with FakeTensorMode():
        fakes = [
            torch.empty_strided(t.shape, t.stride(), dtype=t.dtype, device="cuda")
            for t in (a, b, a_scale, b_scale)
        ]
        SCALED_MM(*fakes[:3], a_kind, fakes[3], b_kind, output_dtype=output_dtype)

    def widened(values, scale, kind):
        (rows, inner), memory = values.shape, scale.as_strided((scale.numel(),), (1,))
        row, group = torch.arange(rows)[:, None], torch.arange(inner) // 128
        assert kind.name == "RowWise" or rows % 4 == 0
        places = {
            "RowWise": row,
            "BlockWise1x128": group * rows + row,
            "BlockWise128x128": row // 128 * (-(-inner // 512) * 4) + group,
        }
        return values.double() * memory[places[kind.name]]

    return (widened(a, a_scale, a_kind) @ widened(b.T, b_scale, b_kind).T).to(output_dtype)


SCALED_MM = functional.scaled_mm


@RECIPES
@pytest.mark.parametrize(("tokens", "sizes"), [(1, (128, 128)), (131, (256, 640)), (256, (512, 128))])
def test_the_layouts_are_those_of_a_gpus_matmul(recipe, tokens, sizes):
    for (a, b), exact in zip(*factors(recipe, tokens, sizes), strict=True):
        with mock.patch.object(functional, "scaled_mm", as_cublas):
            assert_rounding_of(on_a_gpu(recipe, *a[:2], *b[:2]), exact)


def needs_the_matmul(recipe):
    device = torch.device("cuda", 0)
    if not _matmul.has_fp8(device) or (recipe == "blockwise" and not _matmul.is_hopper(device)):
        pytest.skip("this GPU has no such matmul")


@RECIPES
@pytest.mark.gpu
def test_scaled_mm_takes_the_casts_as_they_are(recipe):
    needs_the_matmul(recipe)
    for (a, b), exact in zip(*factors(recipe, 384, (1024, 512), "cuda"), strict=True):
        product = torch._scaled_mm(a.values, b.values.T, a.scale, b.scale.T, out_dtype=torch.bfloat16)
        assert_rounding_of(product, exact)


@RECIPES
@pytest.mark.gpu
def test_a_linear_copies_none_of_its_casts(recipe):
    needs_the_matmul(recipe)
    for (a, b), exact in zip(*factors(recipe, 384, (1024, 512), "cuda"), strict=True):
        with mock.patch.object(functional, "scaled_mm", wraps=SCALED_MM) as spy:
            assert_rounding_of(_matmul.matmul(a, b, torch.bfloat16, blocks=recipe == "blockwise"), exact)
        handed = [tensor.data_ptr() for tensor in spy.call_args.args if isinstance(tensor, torch.Tensor)]
        assert handed == [tensor.data_ptr() for tensor in (a.values, b.values, a.scale, b.scale)]
