"""What a statement of Dynamo's graph may do, besides giving its result."""

from __future__ import annotations

import functools
import operator
from collections.abc import Iterable
from typing import Any

import torch
from torch import fx

from xnorm_torch._compiler import internals
from xnorm_torch._compiler.values import example_of, is_plain

WATCHERS = ("register_hook", "retain_grad")  # they see or change a tensor's whole gradient
RESHAPERS = (
    "as_strided_", "resize_", "resize_as_", "set_", "squeeze_", "swapaxes_", "swapdims_", "t_", "transpose_",
    "unsqueeze_",
)  # fmt: skip


@functools.cache
def _own_functions() -> set[Any]:
    return {function for some in torch.overrides.get_overridable_functions().values() for function in some}


def name_of(statement: fx.Node) -> str:
    """Of its method, function or op, with no overload."""
    target = statement.target
    return (target if isinstance(target, str) else getattr(target, "__name__", "")).partition(".")[0]


def is_pytorchs(statement: fx.Node) -> bool:
    """Any other function may hide an autograd Function, or write to what it likes."""
    target = statement.target
    if statement.op != "call_function":
        return statement.op == "call_method"
    if isinstance(target, internals.OPS):
        return str(target).startswith("aten.")
    return target in (getattr, getattr(operator, name_of(statement), None)) or target in _own_functions()


def is_grouped_matmul(statement: fx.Node) -> bool:
    """PyTorch's, or the op that transformers puts in its place for dtypes that the compiler refuses."""
    if str(statement.target).startswith("transformers.grouped_mm_fallback"):
        return name_of(statement) == "grouped_mm_fallback"
    return statement.op == "call_function" and name_of(statement) == "_grouped_mm" and is_pytorchs(statement)


def _only_reads(statement: fx.Node) -> bool:
    """Whether it is an op that is known to give new tensors, and to do nothing else."""
    ours = isinstance(statement.target, internals.OPS) and str(statement.target).startswith("xnorm.")
    return (ours and not internals.writes(statement.target)) or is_grouped_matmul(statement)


def tensors_of(statement: fx.Node) -> list[torch.Tensor]:
    result = example_of(statement)
    results = result if isinstance(result, (list, tuple)) else [result]
    return [value for value in results if isinstance(value, torch.Tensor)]


def reshaped_in_place(statements: Iterable[fx.Node]) -> list[torch.Tensor]:
    """Dynamo has only the last shape and strides of these, even for the statements before the change."""
    reshapers = [one for one in statements if one.op.startswith("call") and name_of(one) in RESHAPERS]
    return [
        tensor for one in reshapers for source in one.all_input_nodes[:1] for tensor in tensors_of(source)
    ]


def hides_memory(statement: fx.Node) -> bool:
    """Whether it may share memory with a tensor whose storage does not show that, as a DTensor's does not."""
    for source in statement.all_input_nodes:
        if statement.target is operator.getitem and isinstance(example_of(source), (list, tuple)):
            return hides_memory(source)
    if _only_reads(statement):
        return False
    tensors = [tensor for one in (statement, *statement.all_input_nodes) for tensor in tensors_of(one)]
    return not is_pytorchs(statement) or not all(map(is_plain, tensors))


def may_change(statement: fx.Node, source: fx.Node) -> bool:
    """Whether it may write to this one of its arguments, or watch its gradient."""
    tensor, results, name = example_of(source), tensors_of(statement), name_of(statement)
    if not isinstance(tensor, torch.Tensor) or _only_reads(statement):
        return False
    if not is_pytorchs(statement):
        # A Triton kernel or a C++ op leaves no trace of its writes, but it has no result, or declares them.
        return not results or internals.writes(statement.target) or internals.was_written(tensor)
    in_place = name.endswith("_") and not name.endswith("__") and statement.op == "call_method"
    if source is statement.all_input_nodes[0] and (in_place or name in WATCHERS):
        return True
    return internals.was_written(tensor) and (not results or any(result is tensor for result in results))


def may_switch_mode(statement: fx.Node) -> bool:
    """What else would a call be for that neither takes nor gives a tensor?"""
    nothing = not any(map(tensors_of, (statement, *statement.all_input_nodes)))
    return nothing and not isinstance(example_of(statement), (int, float))
