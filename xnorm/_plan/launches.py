"""From a job and its arrays to a plan."""

from __future__ import annotations

import functools
from collections.abc import Mapping

from xnorm._dtypes import QUANT_MAX
from xnorm._plan.backward import plan_backward
from xnorm._plan.form import Form, Layout, form_of
from xnorm._plan.forward import plan_forward
from xnorm._plan.planner import Planner
from xnorm._plan.records import Plan
from xnorm._program import Job
from xnorm._tuning import Device


def plan(job: Job, given: Mapping[str, Layout], device: Device) -> Plan:
    """Plan a job. `given` has its inputs, and any outputs that the caller owns."""
    return _plan(job, form_of(job, given), device)


@functools.lru_cache(1024)
def _plan(job: Job, form: Form, device: Device) -> Plan:
    planner = Planner(job, form, device)
    for _, dtype in job.outputs:
        if dtype in QUANT_MAX and dtype not in device.quant_dtypes:
            name = f"sm_{device.arch}" if device.vendor == "cuda" else device.arch
            raise ValueError(
                f"quant.dtype must be one of {', '.join(device.quant_dtypes)} on {name}, got {dtype}"
            )

    if not form.empty:
        (plan_backward if job.backward else plan_forward)(planner)
    given = tuple(array for array in planner.arrays.values() if not array.fresh)
    fresh = tuple(array for array in planner.arrays.values() if array.fresh)
    return Plan(
        job,
        form,
        tuple(planner.launches),
        given=given,
        lead=given.index(planner.arrays[form.lead]),
        fresh=fresh,
        strided=tuple(
            (a, place) for some in (given, fresh) for place, a in enumerate(some) if a.counts or not a.dense
        ),
        shares=tuple(planner.shares),
        direct=planner.direct,
    )
