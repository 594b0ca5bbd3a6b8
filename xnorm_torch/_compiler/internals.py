"""The private PyTorch API that the backend uses.

A backend is handed fake tensors, and has no public way to read them, nor to call Inductor.
"""

from __future__ import annotations

import contextlib
import copy
import functools
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import torch
from torch._C._dynamo import eval_frame
from torch._dynamo import config as dynamo_config
from torch._dynamo.convert_frame import input_codes
from torch._dynamo.pgo import get_code_state
from torch._guards import TracingContext
from torch._inductor.cudagraph_trees import reset_cudagraph_trees
from torch._ops import HigherOrderOperator, OpOverload, OpOverloadPacket
from torch._subclasses import FakeTensor
from torch.utils._python_dispatch import TorchDispatchMode, _disable_current_modes

__all__ = ["FakeTensor", "HigherOrderOperator", "TorchDispatchMode", "reset_cudagraph_trees"]

OPS = (OpOverload, OpOverloadPacket)

# Statements with no tensors that change nothing for the ops around them. A cast shows in the dtypes.
HARMLESS = (
    torch.amp.autocast_mode._enter_autocast,
    torch.amp.autocast_mode._exit_autocast,
    torch._check,
    torch._assert,
    torch.ops.aten._assert_scalar.default,
    torch._C._log_api_usage_once,
    torch.cuda.get_device_capability,
    torch.cuda.get_device_name,
    torch.cuda.get_device_properties,
)


def inductor(mode: str | None, options: Mapping[str, Any]) -> Callable[..., Any]:
    """The backend that `torch.compile` would make of these settings."""
    return torch._TorchCompileInductorWrapper(mode, dict(options), None)


@contextlib.contextmanager
def as_traced(tensor: Any) -> Iterator[None]:
    """For running an op on this fake tensor once more. Any new symbols that it makes are thrown away."""
    with tensor.fake_mode, tensor.fake_mode.shape_env.ignore_fresh_unbacked_symbols():
        yield


def writes(op: Any) -> bool:
    """Whether it is a registered op that says that it may write to an argument."""
    if isinstance(op, OpOverloadPacket):
        return any(writes(getattr(op, name)) for name in op.overloads())
    return isinstance(op, OpOverload) and op._schema.is_mutable


def argument_names(op: Any) -> list[str]:
    return [argument.name for argument in op._schema.arguments]


def is_composite(op: Any) -> bool:
    """Whether it is only a name for other ops."""
    return torch._C._dispatch_has_kernel_for_dispatch_key(op.name(), "CompositeImplicitAutograd")


@functools.cache
def clamp_passes_at_limit() -> bool:
    """Whether a value at a limit gets its gradient, as in our GLU. It does in 2.11, but not in 2.14."""
    with _disable_current_modes(), torch.inference_mode(False), torch.enable_grad():
        x = torch.ones((), device="cpu", requires_grad=True)
        return bool(torch.autograd.grad(x.clamp(max=1), x)[0] == 1)


def was_written(tensor: torch.Tensor) -> bool:
    """Whether anything that Dynamo traced has written to it. Its version tells, if it has one."""
    return tensor.is_inference() or tensor._version > 0


def expression(number: Any) -> Any:
    """Of a symbolic number, in SymPy. Unlike a comparison, it adds no guard."""
    return number.node.expr


def example(number: Any) -> Any:
    """The value that a number had while Dynamo traced; None if that depended on data."""
    return number if isinstance(number, (int, float)) else number.node.hint


def marked_sizes() -> list[Any]:
    """Those of the inputs that `mark_dynamic` was called on."""
    tracked = TracingContext.get().fake_mode.shape_env.tracked_fakes  # type: ignore[union-attr]
    inputs = [one for one in tracked or () if isinstance(one.fake, torch.Tensor) and one.symbolic_context]
    pairs = (zip(one.fake.shape, one.symbolic_context.constraint_sizes, strict=True) for one in inputs)
    return [size for some in pairs for size, mark in some if mark is not None and not mark.warn_only]


@contextlib.contextmanager
def trial_compiles() -> Iterator[None]:
    """These have no limit, and are forgotten afterwards.

    Otherwise they would count towards the limit of a later `torch.compile`, and their shapes would make its
    sizes symbols. A function that had been compiled before keeps all its graphs.
    """
    before, shapes = _compiled_code(), copy.deepcopy(get_code_state())
    try:
        with dynamo_config.patch(recompile_limit=2**16, accumulated_recompile_limit=2**16):
            yield
    finally:
        for key, code in _compiled_code().items():
            if key not in before:
                eval_frame.reset_code(code)
        get_code_state().clear()
        get_code_state().update(shapes)


def _compiled_code() -> dict[int, Any]:
    seen = filter(None, (reference() for reference in input_codes.seen))
    return {id(code): code for code in seen if eval_frame._debug_get_cache_entry_list(code)}


def all_sizes_are_symbols() -> bool:
    """Whether they are because of `dynamic=True`, and not because they were seen to change."""
    return not dynamo_config.assume_static_by_default
