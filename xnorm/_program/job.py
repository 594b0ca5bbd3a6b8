"""A job is one pass of a program over the rows, forward or backward, with the outputs that are wanted."""

from __future__ import annotations

from collections.abc import Container, Iterable, Mapping
from typing import NamedTuple

from xnorm._program.operands import Arrays, Shape
from xnorm._program.program import Program


class Job(NamedTuple):
    program: Program
    outputs: tuple[tuple[str, str], ...]  # (name, dtype)
    backward: bool = False
    batch_axes: int = 0  # how many axes `vmap` has put in front of every array
    over_gradient: bool = False  # in JAX, whether a backward pass may write a result over `d_y`

    @property
    def names(self) -> list[str]:
        return [name for name, _ in self.outputs]

    def lead(self, inputs: Container[str]) -> str:
        """The input whose axes, device and sharding the others follow: the earliest form of the row."""
        if self.program.lead in inputs:
            return self.program.lead
        carriers = self.program.carriers
        return next(name for name in (*carriers, f"d_{carriers[-1]}") if name in inputs)


def forward_job(program: Program, *, for_backward: bool) -> Job:
    """The forward pass. With `for_backward`, it also returns the statistics that the gradients need."""
    unused = program.measured
    if for_backward:
        beyond = [o.name for step in program.steps[program.reach :] for o in step.statistics if o is not None]
        unused = [name for name in unused if name in beyond]
    return Job(
        program, tuple([(name, o.dtypes[0]) for name, o in program.outputs.items() if name not in unused])
    )


def backward_job(program: Program, wanted: Mapping[str, str], batch_axes: int = 0) -> Job:
    """The pass that gives the gradients of the `wanted` inputs, which map to their dtypes."""
    return Job(program, tuple((f"d_{name}", dtype) for name, dtype in wanted.items()), True, batch_axes)


def working_dtype(program: Program, input_dtypes: Iterable[str]) -> str:
    """What a call computes in: fp32, unless any of its arrays or roundings is float64."""
    roundings = [getattr(step, "dtype", None) for step in program.steps]
    return "float64" if "float64" in (*roundings, *input_dtypes) else "float32"


def shapes_of(arrays: Arrays) -> dict[str, Shape]:
    return {
        name: () if isinstance(array, (float, int)) else tuple(array.shape) for name, array in arrays.items()
    }


def row_shape(job: Job, shapes: Mapping[str, Shape]) -> Shape:
    """The shape of `y`."""
    lead = job.lead(shapes)
    return job.program.operand(lead).rows(shapes[lead])


def output_shapes(job: Job, shapes: Mapping[str, Shape]) -> dict[str, Shape]:
    """The shape of each output. Sizes may be symbolic, so nothing here is hashed or cached."""
    *leading, width = row_shape(job, shapes)

    def shape(name: str) -> Shape:
        operand, source = job.program.operand(name), source_of(job, name)
        if source is not None and source in shapes:
            return shapes[source]
        if operand.blocks is not None:
            return (*leading[: job.batch_axes], *operand.blocks.shape((*leading[job.batch_axes :],), width))
        return (*(leading if operand.in_every_row else leading[: job.batch_axes]), operand.length(width))

    return {name: shape(name) for name in job.names}


def source_of(job: Job, output: str) -> str | None:
    """The input whose shape an output takes: its own for a gradient, or the one that it is a copy of."""
    operand = job.program.operand(output)
    return operand.copies or (operand.name if operand.name in job.program.inputs else None)
