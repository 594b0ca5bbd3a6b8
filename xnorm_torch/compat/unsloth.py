"""The GeGLU kernels of Unsloth."""

from __future__ import annotations

from torch import Tensor

from xnorm import _checks, _spec
from xnorm_torch import _arrays, _call, _functions

__all__ = [
    "geglu_approx_backward_kernel",
    "geglu_approx_forward_kernel",
    "geglu_exact_backward_kernel",
    "geglu_exact_forward_kernel",
]


def geglu_exact_forward_kernel(gate: Tensor, up: Tensor) -> Tensor:
    return _functions.geglu(gate, up)


def geglu_approx_forward_kernel(gate: Tensor, up: Tensor) -> Tensor:
    return _functions.geglu(gate, up, approximate="tanh")


def geglu_exact_backward_kernel(DW: Tensor, e: Tensor, g: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """With `f = gelu(e)`, overwrite and return `DW ← f * g`, `e ← DW * f` and `g ← DW * g * f'(e)`."""
    return _backward("none", DW, e, g)


def geglu_approx_backward_kernel(DW: Tensor, e: Tensor, g: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """`geglu_exact_backward_kernel`, for the tanh form."""
    return _backward("tanh", DW, e, g)


def _backward(approximate: str, dy: Tensor, gate: Tensor, up: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    inputs = {"z": gate, "x": up}
    spec = _checks.check(
        _arrays.TORCH, _checks.Options("geglu", "auto", activation=approximate), inputs, None
    )
    _checks.check_like(_arrays.TORCH, "DW", dy, _checks.Facts(tuple(gate.shape), None, gate.device))
    buffers = {"y": dy, "d_x": gate, "d_z": up}
    outputs = tuple((name, _arrays.dtype_of(buffer)) for name, buffer in buffers.items())
    _call.run_job(_spec.Job(spec, outputs, backward=True), {**inputs, "dy": dy}, buffers)
    return dy, gate, up
