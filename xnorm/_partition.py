"""How a job spreads over vmap's axes, and over devices with no exchange of activations."""

from __future__ import annotations

import math
from dataclasses import replace

from xnorm._spec import SCALARS, VECTORS, Job, Spec


def under_vmap(job: Job, mapped: dict[str, bool]) -> tuple[Job, list[str]]:
    """The job for a new leading axis, and the inputs that must have that axis. `mapped` says which do."""
    per_batch = [name for name in mapped if name in VECTORS or name in SCALARS]
    own_parameters = any(mapped[name] for name in per_batch)
    own_results = any(name in VECTORS or name in SCALARS for name in job.names) or job.spec.column_major
    if job.spec.batch_axes or own_parameters or own_results:
        return job._replace(spec=replace(job.spec, batch_axes=job.spec.batch_axes + 1)), list(mapped)
    return job, [name for name in mapped if name not in per_batch]  # just more rows


def column_unit(spec: Spec, width: int) -> int:
    """The run of columns that must stay on one device. Leading axes can always be split."""
    if spec.packed or spec.with_sum:
        return width
    norm = 1 if spec.norm is None else spec.group_size or width
    return math.lcm(norm, (spec.quant_group or width) if spec.dynamic_scale else 1)


def splits_width(spec: Spec, width: int, shards: int) -> bool:
    return width % (shards * column_unit(spec, width)) == 0
