"""Route, dispatch, matmul, gate, matmul and combine.

Rows past the last offset belong to no expert, and the matmuls leave anything in them. Neither the matmuls nor
`combine` read those rows, and our gate keeps each row to itself. So only the module's own code needs a mask.
"""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any, Protocol

import torch
from torch import Tensor, nn
from torch.nn import functional

from xnorm_torch._experts import internals
from xnorm_torch._functions import combine, dispatch, route

ALIGNMENT = 16  # bytes, of the rows that `grouped_mm` takes


class Gate(Protocol):
    def run(self, module: nn.Module, x: Tensor, /) -> Tensor | None:
        """None leaves the call to the module's own gate."""


def run_experts(
    module: Any, x: Tensor, ids: Tensor, weights: Tensor, backend: str, gate: Gate | None
) -> Tensor:
    if ids.ndim != 2 or weights.ndim != 2:  # transformers flattens both
        ids, weights = ids.reshape(-1, ids.shape[-1]), weights.reshape(-1, ids.shape[-1])
    routing = route(ids, module.num_experts, backend=backend)
    offsets = routing.offsets
    h = _project(module, first_projection(module), dispatch(x, routing, backend=backend), offsets)
    hidden = None if gate is None else gate.run(module, h)
    if hidden is None:
        hidden = _on_used_rows(functools.partial(internals.apply_gate, module), h, offsets)
    y = _project(module, "down_proj", hidden, offsets)
    if internals.has_last_norm(module):
        experts = torch.searchsorted(offsets, _row_numbers(y), right=True).clamp(max=module.num_experts - 1)
        y = _on_used_rows(lambda rows: internals.apply_last_norm(module, rows, experts), y, offsets)
    return combine(y, routing, weights, backend=backend).to(x.dtype)


def first_projection(module: Any) -> str:
    return "gate_up_proj" if module.has_gate else "up_proj"


def _project(module: Any, name: str, rows: Tensor, offsets: Tensor) -> Tensor:
    y = internals.grouped_linear(rows, getattr(module, name), offsets, is_transposed=module.is_transposed)
    if not module.has_bias:
        return y
    # A bias is a matmul with ones. So its gradient is summed in a fixed order, and over the used rows only.
    bias = getattr(module, f"{name}_bias")
    depth = ALIGNMENT // bias.element_size()
    matrices = functional.pad(bias[:, None], (0, 0, 0, depth - 1))
    ones = bias.new_ones(rows.shape[0], depth)
    return y.add_(internals.grouped_linear(ones, matrices, offsets, is_transposed=True))


def _row_numbers(rows: Tensor) -> Tensor:
    return torch.arange(rows.shape[0], dtype=torch.int32, device=rows.device)


def _on_used_rows(function: Callable[[Tensor], Tensor], rows: Tensor, offsets: Tensor) -> Tensor:
    """It may have parameters, whose gradients are sums over all rows. The second mask is for the way back."""
    unused = (_row_numbers(rows) >= offsets[-1])[:, None]
    return function(rows.masked_fill(unused, 0)).masked_fill(unused, 0)
