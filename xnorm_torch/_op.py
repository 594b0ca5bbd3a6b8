"""A job as one registered op, for compilers and tracers. Its derivatives are in `_autograd`.

The op takes the job as plain values, which a traced graph can store. Exported programs hold its schema.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch

from xnorm._plan import dense_strides, fresh_outputs
from xnorm._program import Arrays, Job, shapes_of
from xnorm._program.program import parse as parse_program
from xnorm_torch._arrays import DTYPES, by_formula, named, with_tensors
from xnorm_torch._launch import launch

NAME = "xnorm::run_program"
IN_PLACE = "xnorm::run_in_place"

# The lists of names and dtypes are joined by commas.
_JOB = "str program, str inputs, str outputs, str dtypes, bool backward, int batch_axes, str backend"


def call(job: Job, backend: str, inputs: Arrays) -> Arrays:
    return named(job.names, torch.ops.xnorm.run_program.default(*arguments(job, backend, inputs)))


def call_over_gradient(job: Job, backend: str, inputs: Arrays) -> Arrays:
    """A backward job that writes one of its results over a copy of `d_y`.

    Inductor leaves out the copy if nothing else needs `d_y`. That saves an array, as in its own kernels.
    """
    dy, layouts = inputs["d_y"], fresh_outputs(job, shapes_of(inputs))
    operands = {name: job.program.operand(name) for name, dtype in job.outputs if DTYPES[dtype] == dy.dtype}
    alike = [name for name, operand in operands.items() if operand.in_every_row and operand.parts == 1]
    if not alike or not dy.is_contiguous():
        return call(job, backend, inputs)
    outputs = {name: dy.new_empty(a.shape, dtype=DTYPES[a.dtype]) for name, a in layouts.items()}
    outputs[alike[0]] = dy.clone()
    others = {name: a for name, a in inputs.items() if name != "d_y"}
    torch.ops.xnorm.run_in_place.default([*outputs.values()], alike[0], *arguments(job, backend, others))
    return outputs


def arguments(job: Job, backend: str, inputs: Arrays) -> tuple[Any, ...]:
    lists = list(inputs), job.names, [dtype for _, dtype in job.outputs]
    arrays = list(with_tensors(inputs).values())
    return arrays, job.program.text, *[",".join(one) for one in lists], job.backward, job.batch_axes, backend


def parse(values: Sequence[Any]) -> tuple[Job, str, Arrays]:
    """The inverse of `arguments`."""
    arrays, program, inputs, outputs, dtypes, backward, batch_axes, backend = values
    wanted = tuple(zip(outputs.split(","), dtypes.split(","), strict=True))
    return (
        Job(parse_program(program), wanted, backward, batch_axes),
        backend,
        named(inputs.split(","), arrays),
    )


def _real(*values: Any) -> list[torch.Tensor]:
    job, backend, inputs = parse(values)
    arrays = by_formula(job, inputs) if backend == "native" else launch(job, backend, inputs)
    return [arrays[name] for name in job.names]


def _in_place(outputs: list[torch.Tensor], holds_gradient: str, *values: Any) -> None:
    job, backend, inputs = parse(values)
    buffers = named(job.names, outputs)
    launch(job, backend, {**inputs, "d_y": buffers[holds_gradient], **buffers})


def _fake(*values: Any) -> list[torch.Tensor]:
    job, _, inputs = parse(values)
    return [
        inputs[job.lead(inputs)].new_empty_strided(
            shape, dense_strides(shape) if strides is None else strides, dtype=DTYPES[dtype]
        )
        for shape, dtype, strides, _ in fresh_outputs(job, shapes_of(inputs)).values()
    ]


torch.library.define(NAME, f"(Tensor[] arrays, {_JOB}) -> Tensor[]", tags=(torch.Tag.pt2_compliant_tag,))
torch.library.impl(NAME, ("cpu", "cuda"), _real)
torch.library.register_fake(NAME, _fake)

torch.library.define(IN_PLACE, f"(Tensor(a!)[] results, str holds_gradient, Tensor[] arrays, {_JOB}) -> ()")
torch.library.impl(IN_PLACE, ("cpu", "cuda"), _in_place)
torch.library.register_fake(IN_PLACE, lambda *values: None)
