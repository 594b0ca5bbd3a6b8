"""The PyTorch half of `wrap_jax`: an autograd node that runs the jitted programs."""

from __future__ import annotations

import functools
from collections.abc import Callable
from dataclasses import dataclass
from itertools import compress
from typing import Any

import jax
import torch

from xnorm._interop import Bridge, trees
from xnorm._interop.handover import each
from xnorm_torch._bridge import program
from xnorm_torch._bridge.graph_task import retains_graph


def wrap(bridge: Bridge, fn: Callable[..., Any]) -> Callable[..., Any]:
    forward = program.jit_forward(fn)

    def run(args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        inputs, arguments = trees.split(jax, (args, kwargs), _is_input)
        arguments.require_hashable()
        needs_grad = [isinstance(x, torch.Tensor) and x.requires_grad for x in inputs]
        wanted = tuple(compress(range(len(inputs)), needs_grad)) if torch.is_grad_enabled() else ()
        results, *outputs = _JaxFunction.apply(_Call(bridge, forward, arguments, wanted), *inputs)
        return results.fill(outputs)

    @functools.wraps(fn, updated=())
    def wrapped(*args: Any, **kwargs: Any) -> Any:
        # As a decorator, `disable` would cost every user the seconds that importing Dynamo takes.
        return (torch.compiler.disable(run) if torch.compiler.is_compiling() else run)(args, kwargs)

    return wrapped


def _is_input(leaf: Any) -> bool:
    return isinstance(leaf, torch.Tensor) or program.is_array(leaf)


@dataclass(frozen=True)
class _Call:
    bridge: Bridge
    forward: Callable[..., Any]
    arguments: trees.Skeleton
    wanted: tuple[int, ...]  # the inputs that get a gradient

    def to_jax(self, leaf: Any) -> Any:
        return self.bridge.to_jax(leaf) if isinstance(leaf, torch.Tensor) else leaf


class _JaxFunction(torch.autograd.Function):
    """PyTorch's stream waits for each program's results, so later writes to its inputs are in order too."""

    @staticmethod
    def forward(ctx: Any, call: _Call, *inputs: Any) -> tuple[Any, ...]:
        arrays = each(call.to_jax, inputs, lambda i: trees.argument_name(call.arguments.paths()[i]))
        results, extras, trace = call.forward(call.arguments, call.wanted, arrays)
        outputs = each(call.bridge.to_torch, results, lambda i: f"result{trace.results.paths()[i]}")
        if call.wanted:
            candidates = (*arrays, *results, *extras)
            ctx.call, ctx.trace, ctx.x64 = call, trace, jax.config.jax_enable_x64
            ctx.residuals = [candidates[i] for i in trace.residuals]
            # The residuals share these tensors' memory. Saving them has autograd watch for writes.
            shared_outputs = [y for i, y in enumerate(outputs, len(inputs)) if i in trace.residuals]
            ctx.save_for_backward(*(x for x in inputs if _is_versioned(x)), *shared_outputs)
            ctx.set_materialize_grads(False)
        return trace.results, *outputs

    @staticmethod
    def backward(ctx: Any, _: None, *grads: torch.Tensor | None) -> tuple[torch.Tensor | None, ...]:
        if torch.is_grad_enabled():
            raise RuntimeError(
                "wrap_jax has no second derivative, so create_graph=True cannot pass through it. "
                "Take the inner derivative with jax.grad, inside the wrapped function"
            )
        ctx.saved_tensors  # noqa: B018 (reading them raises after a write, or if the graph has been freed)
        call, trace, residuals = ctx.call, ctx.trace, ctx.residuals
        if not retains_graph():
            ctx.residuals = None
        with jax.enable_x64(ctx.x64):  # the setting is per thread, and autograd has its own threads
            arrays = [call.to_jax(grad) for grad in compress(grads, trace.differentiable)]
            input_grads = map(call.bridge.to_torch, trace.backward(residuals, arrays))
            by_input = dict(zip(call.wanted, input_grads, strict=True))
        return None, *(by_input.get(i) for i in range(len(ctx.needs_input_grad) - 1))


def _is_versioned(leaf: Any) -> bool:
    return isinstance(leaf, torch.Tensor) and not leaf.is_inference()
