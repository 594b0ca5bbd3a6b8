"""The bookkeeping of reverse mode, for both frameworks: what to keep, and which job gives the gradients."""

from __future__ import annotations

import functools
import itertools
import operator
from collections.abc import Callable, Collection, Mapping

from xnorm._program.formula import Array, Namespace, sum_rows
from xnorm._program.formula import run as by_formula
from xnorm._program.job import Job, backward_job, forward_job
from xnorm._program.operands import Arrays
from xnorm._program.program import AGAIN, Program


def differentiable_outputs(job: Job) -> list[str]:
    return job.names if job.backward else job.program.carriers


def redone(program: Program, wanted: Collection[str]) -> list[bool]:
    """For each step with a gradient, whether the backward pass must work out its result again.

    It must if a later step needs the row, unless a result that was written in between stands for it.
    """
    needed, flags = False, []
    for step in reversed(program.steps[: program.reach]):
        needed = needed and step.result is None
        flags.append(needed)
        needed = needed or step.needs_row(wanted)
    return flags[::-1]


def kept(program: Program, wanted: Collection[str]) -> list[str]:
    """What the backward pass needs of the forward pass's arrays, for the gradients of the `wanted` inputs."""
    if program.steps[0].adjoint("float32") is not None:
        return [name for name, operand in program.inputs.items() if not operand.gradient]
    # A sum that is returned stands for its terms. A row that no step needs, as in a rope, is not kept.
    summed = max([index + 1 for name, index in program.results.items() if name != "y"], default=0)
    inputs = [
        operand.name
        for index, (step, again) in enumerate(zip(program.steps, redone(program, wanted), strict=False))
        for operand in step.operands
        if operand is not None and (again or 0 < summed <= index or not step.only_adds)
    ]
    measured = [o.name for step in program.steps[: program.reach] for o in step.statistics if o is not None]
    statistics = [name for name in measured if name in program.measured]
    return [*dict.fromkeys(inputs), *program.carriers[:-1], *statistics]


class Backward:
    """How to get the gradients of the `wanted` inputs, which map to their dtypes.

    `incoming` names the results of the forward pass that have a gradient. There is at least one. See `AGAIN`
    for a `y` that has several.
    """

    def __init__(self, forward: Job, wanted: Mapping[str, str], incoming: Collection[str]) -> None:
        program = forward.program.up_to(
            next(name for name in forward.program.carriers[::-1] if name in incoming)
        )
        dtypes = {name: dtype for name, dtype in wanted.items() if name in program.differentiable}
        self._only_adds = all(step.only_adds for step in program.steps)
        twins = _twins(program, dtypes)
        if "y" in incoming and f"y{AGAIN}" not in incoming and not self._only_adds:
            twins |= dict.fromkeys(_last_terms(program, dtypes), "y")
        written = {name: dtype for name, dtype in dtypes.items() if name not in twins}
        tables = {name: written.pop(name) for name in dtypes if program.inputs[name].table}
        self._job = backward_job(program, written, forward.batch_axes)
        self._for_tables = backward_job(program, tables, forward.batch_axes)
        self._sources = [(name, f"d_{twins.get(name, name)}") for name in dtypes]
        self._needed = kept(program, dtypes)
        adjoint = program.steps[0].adjoint(dtypes[program.lead]) if program.lead in dtypes else None
        self._adjoint = adjoint and forward_job(Program(*adjoint), for_backward=False)._replace(
            batch_axes=forward.batch_axes
        )

    def gradients(
        self, run: Callable[[Job, Arrays], Arrays], xp: Namespace, saved: Arrays, incoming: Arrays
    ) -> Arrays:
        """By input name; one that is left out is zero. `saved` has the arrays that `kept` names."""
        job = self._job
        if self._adjoint:
            inputs = {self._adjoint.program.lead: functools.reduce(operator.add, incoming.values())}
            inputs |= {name: saved[name] for name in self._needed}
            return {job.program.lead: run(self._adjoint, inputs)["y"]}
        if self._only_adds:  # that takes no kernel
            dh = functools.reduce(operator.add, incoming.values())
            outputs = {name: xp.cast(_through_adds(xp, job, name, dh), dtype) for name, dtype in job.outputs}
        else:
            inputs = {name: saved[name] for name in self._needed}
            for name, gradient in incoming.items():
                inputs[f"d_{name}"] = gradient
            outputs = by_formula(xp, self._for_tables, inputs) if self._for_tables.outputs else {}
            outputs = inputs | outputs | (run(job, inputs) if job.outputs else {})
        return {name: outputs[source] for name, source in self._sources}


def _twins(program: Program, dtypes: Mapping[str, str]) -> dict[str, str]:
    """The terms of a sum have one gradient, which is written once for each dtype. Maps them to the first."""
    first: dict[str, str] = {}
    twins = {}
    for step in itertools.takewhile(lambda step: step.only_adds, program.steps):
        for name in (o.name for o in step.operands if o is not None and o.in_every_row and o.name in dtypes):
            if first.setdefault(dtypes[name], name) != name:
                twins[name] = first[dtypes[name]]
        if step.result is not None:
            break
    return twins


def _last_terms(program: Program, dtypes: Mapping[str, str]) -> list[str]:
    """What is only added at the very end, in the dtype of `y`, has the gradient of `y`."""
    steps = itertools.takewhile(lambda step: step.only_adds and not step.result, program.steps[-2::-1])
    names = [o.name for step in steps for o in step.operands if o is not None and o.in_every_row]
    return [name for name in names if dtypes.get(name) == program.outputs["y"].dtypes[0]]


def _through_adds(xp: Namespace, job: Job, name: str, dh: Array) -> Array:
    return dh if job.program.operand(name).in_every_row else sum_rows(xp.cast(dh, "float32"), job.batch_axes)
