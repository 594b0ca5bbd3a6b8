"""The op that stands for a chain in Dynamo's graph.

It is a registered op, so that the graph's text says all that it does, and the compiled graph can be cached.
AOTAutograd then traces through it, down to `xnorm::run_program`.
"""

from __future__ import annotations

from typing import Any

import torch

from xnorm._program import Arrays, Program, forward_job
from xnorm._program.program import AGAIN, parse
from xnorm_torch import _autograd, _op, _private
from xnorm_torch._arrays import by_formula, named, needs_grad

NAME = "xnorm::run_chain"


def _run(
    arrays: list[torch.Tensor], text: str, readers: int, with_sum: bool, reuses: bool, backend: str
) -> list[torch.Tensor]:
    """`y` once for each reader, and then the sum if it is wanted. The arrays are in the program's order.

    With `reuses`, the backward pass writes over the gradient of `y`.
    """
    program = parse(text)
    # Inductor can often avoid this copy, which it could not if the launch made it.
    inputs = named([*program.inputs], [a if a.stride(-1) == 1 else a.contiguous() for a in arrays])
    job, sums = forward_job(program, for_backward=needs_grad(inputs)), ["residual_out"] * with_sum
    names = ["y"] * readers + sums
    if not needs_grad(inputs):
        job = job._replace(outputs=tuple(output for output in job.outputs if output[0] in names))

    if _private.transforming():  # `torch.func` does not see through the op
        results = [*map(by_formula(job, inputs).__getitem__, names)]
    elif (readers > 1 or reuses) and needs_grad(inputs):
        kind = _autograd.ReusingRules if reuses else _autograd.Rules
        trained = [name for name, a in inputs.items() if a.requires_grad]
        rules = kind(job, backend, inputs, trained, ["y" + AGAIN * n for n in range(readers)] + sums)
        results = [*_Shared.apply(rules, *inputs.values())]
    else:
        results = [*map(_op.call(job, backend, inputs).__getitem__, names)]
    if with_sum and not _sum_needs_grad(program, inputs):
        results[-1] = results[-1].detach()
    return results


def _sum_needs_grad(program: Program, inputs: Arrays) -> bool:
    """A weight that is trained must not give a gradient to the sum before it."""
    return any(inputs[name].requires_grad for name in program.up_to("residual_out").inputs)


class _Shared(torch.autograd.Function):
    """Gives each reader its own view of `y`, so that the backward kernel adds up their gradients."""

    @staticmethod
    def forward(ctx: Any, rules: _autograd.Rules, *values: Any) -> tuple[torch.Tensor, ...]:
        inputs, returned = named(rules.inputs, values), rules.returned
        arrays = inputs | _op.call(rules.job, rules.backend, inputs)
        arrays |= {name: arrays["y"].view_as(arrays["y"]) for name in returned if name.rstrip(AGAIN) == "y"}
        rules.record(ctx, arrays)
        return tuple(arrays[name] for name in returned)

    @staticmethod
    def backward(ctx: Any, *incoming: Any) -> Any:
        return None, *ctx.rules.pull_back(ctx, ctx.needs_input_grad[1:], incoming)


torch.library.define(
    NAME, "(Tensor[] arrays, str program, int readers, bool with_sum, bool reuses, str backend) -> Tensor[]"
)
torch.library.impl(NAME, "CompositeImplicitAutograd", _run)
