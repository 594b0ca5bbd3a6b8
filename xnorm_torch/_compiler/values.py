"""What Dynamo knows of the value of each statement, in the core's terms."""

from __future__ import annotations

import re
from collections.abc import Collection, Sequence
from pathlib import Path
from typing import Any

import torch
from torch import fx

from xnorm._recognise.sizes import Shape, Size, Symbolic
from xnorm_torch._compiler import internals
from xnorm_torch._order import memory_order

LIBRARIES = tuple(f"{Path(file).parent}/" for file in (torch.__file__, Path(__file__).parent))

# What a new statement takes over from the one in whose place it stands.
KEPT_META = ("stack_trace", "nn_module_stack", "source_fn_stack", "custom", "recompute")


def example_of(statement: fx.Node) -> Any:
    return statement.meta.get("example_value")


def is_plain(value: Any) -> bool:
    """Whether it is an ordinary dense tensor with some elements."""
    if type(value) is not internals.FakeTensor or value.layout != torch.strided or value.is_nested:
        return False
    return all(internals.example(size) != 0 for size in value.shape)


def size_of(size: int | torch.SymInt, fixed: Collection[Any] = ()) -> Size:
    """The symbols in `fixed` are taken to have their present values."""
    if isinstance(size, int):
        return size
    whole = internals.expression(size)
    if whole.is_number or (fixed and whole.free_symbols <= {*fixed}):
        return int(whole if whole.is_number else internals.example(size))
    count, factors = whole.as_coeff_mul()
    powers = [factor.as_base_exp() for factor in factors]
    if not count.is_Integer or count < 1 or not all(power.is_Integer and power > 0 for _, power in powers):
        return Symbolic(1, (str(whole),))
    return Symbolic(int(count), tuple(sorted(str(base) for base, power in powers for _ in range(power))))


def shape_of(sizes: Sequence[Any], fixed: Collection[Any] = ()) -> Shape:
    return tuple(size_of(size, fixed) for size in sizes)


def order_of(tensor: torch.Tensor) -> list[int]:
    """Its axes by falling stride."""
    strides = [internals.example(stride) for stride in tensor.stride()]
    return list(range(tensor.ndim)) if None in strides else memory_order(strides)


def source_of(statement: fx.Node) -> str:
    """The innermost line that is neither PyTorch's nor ours."""
    frames = re.findall(r'File "(.*)", line (\d+)', statement.meta.get("stack_trace") or "")
    own = [frame for frame in frames if not frame[0].startswith(LIBRARIES)]
    return ":".join((own or frames or [("?", "?")])[-1])
