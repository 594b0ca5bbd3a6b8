"""The contenders of `bench.blocks` that train in fp8, in PyTorch."""

from __future__ import annotations

from collections.abc import Callable

import torch
from torch import Tensor, nn

import xnorm_torch

CONTENDERS = ("torchao", "rowwise", "blockwise")


def compiled(stack: nn.Module, contender: str) -> Callable[..., Tensor]:
    """It converts the stack in place, and keeps its parameters."""
    if contender == "torchao":
        from torchao.float8 import Float8LinearConfig, convert_to_float8_training

        convert_to_float8_training(stack, config=Float8LinearConfig.from_recipe_name("rowwise"))
        return torch.compile(stack)
    report = xnorm_torch.fp8.convert(stack, recipe=contender)
    if report.skipped:
        raise ValueError(f"some layers would stay in bf16:\n{report}")
    return torch.compile(stack, backend="xnorm")
