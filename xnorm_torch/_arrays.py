"""PyTorch's tensors, as the core sees them."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from typing import Any

import torch

from xnorm._dtypes import NUMBERS, number_dtype
from xnorm._plan import Layout
from xnorm._program import Arrays, Job, formula
from xnorm._program.checks import Facts, Framework
from xnorm_torch import _private

_NAMES = {
    dtype: str(dtype).removeprefix("torch.")
    for dtype in vars(torch).values()
    if isinstance(dtype, torch.dtype)
}
DTYPES = {name: dtype for dtype, name in _NAMES.items()}
PLAIN_TENSORS = frozenset((torch.Tensor, torch.nn.Parameter))


def dtype_of(tensor: torch.Tensor) -> str:
    return _NAMES[tensor.dtype]


def _facts(value: Any) -> Facts | str | None:
    if not isinstance(value, torch.Tensor):
        return None
    if value.is_nested:
        return "a nested tensor"
    if value.layout != torch.strided:
        return f"a tensor of layout {value.layout}; call .to_dense() first"
    return Facts(tuple(value.shape), dtype_of(value), value.device)


def _dtype_name(value: Any) -> str | None:
    return _NAMES[value] if isinstance(value, torch.dtype) else None


TORCH = Framework(_facts, _dtype_name)


def _rounded(tensor: torch.Tensor, dtype: str) -> torch.Tensor:
    if DTYPES[dtype].itemsize >= tensor.dtype.itemsize:
        return tensor
    plain = tensor.detach()
    error = plain.to(DTYPES[dtype]).to(tensor.dtype) - plain
    return tensor + torch.where(plain.isinf(), 0.0, error)


def _differentiated_as(plain: Callable[..., Any], careful: Callable[..., Any], a: torch.Tensor) -> Any:
    # A trace may be trained later, and must show the same ops whether or not it is made with gradients.
    return careful(a) if a.requires_grad or _private.transforming() or torch.jit.is_tracing() else plain(a)


def _full(like: torch.Tensor, number: float) -> torch.Tensor:
    return torch.full((), number, dtype=DTYPES[NUMBERS[str(number_dtype(number))]], device=like.device)


def _take(array: torch.Tensor, numbers: torch.Tensor) -> torch.Tensor:
    """Unlike `take_along_dim`, this leaves the number of rows symbolic."""
    return array.gather(-2, numbers.long().expand(*numbers.shape[:-1], array.shape[-1]))


def _tally(values: torch.Tensor, count: int) -> torch.Tensor:
    """Unlike `bincount`, this does not wait for the device."""
    zeros = values.new_zeros((*values.shape[:-1], count))
    return zeros.scatter_add(-1, values.long(), torch.ones_like(values))


NAMESPACE = formula.Namespace(
    dtype=dtype_of,
    cast=lambda a, dtype: a.to(DTYPES[dtype]),
    rounded=_rounded,
    sum=lambda a: a.sum(-1, keepdim=True),
    amax=lambda a: a.amax(-1, keepdim=True),
    repeat=lambda a, times: a.tile((times,)),
    join=lambda arrays: torch.cat(arrays, -1),
    pad=lambda a, rows, columns: torch.nn.functional.pad(a, (0, columns, 0, rows)),
    divide=lambda a, b: a / (b if isinstance(b, torch.Tensor) else _full(a, b)),
    signbit=torch.signbit,
    e8m0=lambda byte: torch.where(byte < 255, torch.exp2(byte - 127.0), math.nan).to(torch.float8_e8m0fnu),
    take=_take,
    order=lambda a: torch.argsort(a, dim=-1, stable=True).int(),
    tally=_tally,
    count=lambda like, shape: torch.arange(math.prod(shape), dtype=torch.int32, device=like.device).view(
        shape
    ),
    full=_full,
    word=lambda a: a.long() & 0xFFFFFFFF,
    rsqrt=torch.rsqrt,
    sigmoid=torch.sigmoid,
    erfc=torch.erfc,
    rint=torch.round,
    clip=torch.clamp,
    where=torch.where,
    frexp=torch.frexp,
    stop_gradient=lambda a: a.detach(),
    differentiated_as=_differentiated_as,
    vjp=lambda function, primals: torch.func.vjp(function, primals),
)


def named(names: Sequence[str], values: Sequence[Any]) -> Arrays:
    return dict(zip(names, values, strict=True))


def all_plain(arrays: Arrays) -> bool:
    """Whether these are numbers and ordinary tensors, with no subclass that may want a say."""
    return all(type(a) in PLAIN_TENSORS or type(a) in (float, int) for a in arrays.values())


def needs_grad(arrays: Arrays) -> bool:
    return torch.is_grad_enabled() and any(
        not isinstance(a, (float, int)) and a.requires_grad for a in arrays.values()
    )


def layout_of(value: torch.Tensor | float) -> Layout:
    if isinstance(value, (float, int)):
        return Layout((), str(number_dtype(value)))
    strides = None if value.is_contiguous() else value.stride()
    return Layout(tuple(value.shape), dtype_of(value), strides, math.gcd(value.data_ptr(), 16))


def with_tensors(inputs: Arrays) -> Arrays:
    """The same inputs, with a tensor in place of each number."""
    like = next(a for a in inputs.values() if not isinstance(a, (float, int)))
    return {name: _full(like, a) if isinstance(a, (float, int)) else a for name, a in inputs.items()}


def by_formula(job: Job, inputs: Arrays) -> Arrays:
    """Run a job in PyTorch's own ops."""
    outputs = formula.run(NAMESPACE, job, inputs)
    for name in () if job.backward else job.names:
        operand, axis = job.program.outputs[name], job.batch_axes
        if operand.rows_innermost:
            outputs[name] = outputs[name].movedim(-1, axis).contiguous().movedim(axis, -1)
        elif job.program.ties_rows and not operand.copies:
            outputs[name] = outputs[name].contiguous()
        elif (
            operand.copies or outputs[name] is inputs[job.program.lead]
        ):  # the caller may yet change an input
            outputs[name] = outputs[name].clone()
    return outputs
