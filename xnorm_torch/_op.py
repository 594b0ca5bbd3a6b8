"""A job as one registered op, for compilers and tracers. Its derivatives are in `_autograd`.

The op takes the job as plain values, which is what a traced graph can store.
"""

from __future__ import annotations

import dataclasses
from collections.abc import Sequence
from typing import Any

import torch

from xnorm._plan import dense_strides, fresh_outputs
from xnorm._spec import Arrays, Job, Spec, lead, shapes_of
from xnorm_torch._arrays import DTYPES, named, with_tensors
from xnorm_torch._launch import runner_for

NAME = "xnorm::run"

_FIELDS = {field.name: str(field.type).replace(" | None", "?") for field in dataclasses.fields(Spec)}
_JOB = "str inputs, str outputs, str dtypes, bool backward, str backend"  # the lists are joined by commas
_SCHEMA = (
    f"(Tensor[] arrays, {_JOB}, {', '.join(f'{kind} {name}' for name, kind in _FIELDS.items())}) -> Tensor[]"
)


def call(job: Job, backend: str, inputs: Arrays) -> Arrays:
    return named(job.names, torch.ops.xnorm.run.default(*arguments(job, backend, inputs)))


def arguments(job: Job, backend: str, inputs: Arrays) -> tuple[Any, ...]:
    arrays, dtypes = list(with_tensors(inputs).values()), ",".join([dtype for _, dtype in job.outputs])
    fields = [getattr(job.spec, field) for field in _FIELDS]
    return arrays, ",".join(list(inputs)), ",".join(job.names), dtypes, job.backward, backend, *fields


def parse(values: Sequence[Any]) -> tuple[Job, str, Arrays]:
    """The inverse of `arguments`."""
    arrays, inputs, outputs, dtypes, backward, backend, *fields = values
    wanted = tuple(zip(outputs.split(","), dtypes.split(","), strict=True))
    return Job(Spec(*fields), wanted, backward), backend, named(inputs.split(","), arrays)


def _real(*values: Any) -> list[torch.Tensor]:
    job, backend, inputs = parse(values)
    arrays = runner_for(job, backend, inputs).run(inputs)
    return [arrays[name] for name in job.names]


def _fake(*values: Any) -> list[torch.Tensor]:
    job, _, inputs = parse(values)
    return [
        lead(inputs).new_empty_strided(
            shape, dense_strides(shape) if strides is None else strides, dtype=DTYPES[dtype]
        )
        for shape, dtype, strides, _ in fresh_outputs(job, shapes_of(inputs)).values()
    ]


torch.library.define(NAME, _SCHEMA, tags=(torch.Tag.pt2_compliant_tag,))
torch.library.impl(NAME, ("cpu", "cuda"), _real)
torch.library.register_fake(NAME, _fake)
