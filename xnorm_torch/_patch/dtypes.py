"""Works out a norm's output dtype for every mix of dtypes, with and without autocast, ahead of any call.

Each model has its own rule, so its forward is asked. Asking during a call would run ops that later calls
do not, and selective checkpointing, for one, pairs the ops of two calls by their order.
"""

from __future__ import annotations

import contextlib
import itertools
from collections.abc import Iterator, Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from .fused import DTYPES
from .internals import cuda_autocasts, full_shape
from .standin import Scene, own_tensors, stand_in
from .swaps import NormSwap, Swap
from .tracer import GPU_FACTS, Unexplained, spelling_of
from .trial import in_isolation

# The ops of a norm that autocast may run in fp32 on a GPU, each with the ATen op that decides it.
DECIDED_BY = {
    **dict.fromkeys(("pow", "square"), "pow.Tensor_Scalar"),
    **dict.fromkeys(("reciprocal", "rdiv"), "reciprocal"),
    **dict.fromkeys(("norm", "linalg_norm", "linalg_vector_norm"), "linalg_vector_norm"),
    **{name: name for name in ("rsqrt", "sum", "layer_norm", "rms_norm")},
}


def add_out_dtypes(swap: NormSwap, module: nn.Module) -> None:
    """Fills the swap's table. A mix that fails gets no entry."""
    trailing = swap.trailing or (2 * (swap.group_size or 4),)
    shape = (2,) * (swap.ranks[0] - len(trailing)) + trailing
    names = swap.weights
    others = {name: torch.ones(full_shape(t), dtype=t.dtype) for name, t in own_tensors(module).items()}
    gates = [*_of_each_dtype(shape if swap.gated else None)]
    if swap.gated and swap.plain:
        gates.append(None)
    mixes = list(itertools.product(_of_each_dtype(shape), gates, *map(_of_each_dtype, swap.weight_shapes)))
    table = {}
    for device, autocast in itertools.product(("cpu", "cuda"), (False, torch.bfloat16, torch.float16)):
        with torch.no_grad(), _as_if_on(device, autocast):
            for mix in mixes:
                x, z, *weights = mix
                tensors = others | {n: t for n, t in zip(names, weights, strict=True) if n and t is not None}
                forward = stand_in(module, Scene(tensors, module.training, {}))
                key = (device, autocast, *(None if t is None else t.dtype for t in mix))
                with contextlib.suppress(Exception, Unexplained):
                    table[key] = forward(x, **({} if z is None else {swap.arguments[1]: z})).dtype
    table = {key: dtype for key, dtype in table.items() if dtype in DTYPES}
    vars(swap).update(out_dtypes=table, torch_version=str(torch.__version__))


def renew_out_dtypes(swap: Swap | None, module: nn.Module) -> None:
    """For a swap from a pickle, whose table may be incomplete or follow another PyTorch's autocast."""
    if not isinstance(swap, NormSwap) or swap.torch_version == str(torch.__version__):
        return
    if swap.guard.is_current(module):
        in_isolation(add_out_dtypes, swap, module)


def _of_each_dtype(shape: tuple[int, ...] | None) -> Sequence[Tensor | None]:
    return [None] if shape is None else [torch.ones(shape, dtype=dtype) for dtype in DTYPES]


@contextlib.contextmanager
def _as_if_on(device: str, autocast: Any) -> Iterator[None]:
    """Sets autocast by its flags, because `torch.autocast("cuda")` needs a GPU."""
    usual = torch.get_autocast_dtype(device)
    torch.set_autocast_enabled(device, bool(autocast))
    torch.set_autocast_dtype(device, autocast or usual)
    try:
        with _AsIfOnGpu() if device == "cuda" else contextlib.nullcontext():
            yield
    finally:
        torch.set_autocast_enabled(device, False)
        torch.set_autocast_dtype(device, usual)


class _AsIfOnGpu(TorchFunctionMode):
    """Gives ops on the CPU the dtypes that they have on a GPU. `patch` must not start one, nor need one."""

    def __init__(self) -> None:
        super().__init__()
        self._in_fp32 = {name for name, op in DECIDED_BY.items() if cuda_autocasts(op)}

    def __torch_function__(
        self, func: Any, types: object, args: Sequence[Any] = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        kwargs = kwargs or {}
        name = spelling_of(func).removeprefix("__").removesuffix("__")  # `rsqrt_` is in place, and not cast
        if name in GPU_FACTS:
            return GPU_FACTS[name]
        if name in self._in_fp32 and torch.is_autocast_enabled("cuda"):
            args, kwargs = [_widen(a) for a in args], {key: _widen(a) for key, a in kwargs.items()}
        return func(*args, **kwargs)


def _widen(value: Any) -> Any:
    return value.float() if isinstance(value, Tensor) and value.dtype in DTYPES else value
