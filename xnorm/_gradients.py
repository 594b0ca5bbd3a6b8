"""The bookkeeping of reverse mode, for both frameworks: what to keep, and which job gives the gradients."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from xnorm._formula import Namespace, sum_rows
from xnorm._spec import Arrays, Job, Spec

DIFFERENTIABLE = ("x", "residual", "z", "x_bias", "weight", "bias")


def differentiable_inputs(spec: Spec) -> tuple[str, ...]:
    if spec.quant_dtype is None:
        return DIFFERENTIABLE
    return ("x", "residual", "x_bias") if spec.residual_dtype is not None else ()


def differentiable_outputs(job: Job) -> list[str]:
    if job.backward:
        return job.names
    carriers = ("residual_out",) if job.spec.quant_dtype is not None else ("y", "residual_out")
    return [name for name in job.names if name in carriers]


def keep(spec: Spec, arrays: Arrays) -> Arrays:
    """What the backward pass needs of the forward pass's arrays: the inputs and the row statistics."""
    if spec.quant_dtype is not None:
        return {}
    kept: Arrays = {
        name: arrays[name]
        for name in ("x", "z", "x_bias", "weight", "bias", "mean", "rstd")
        if name in arrays
    }
    if spec.residual_dtype is not None:  # the sum stands for its terms
        kept["x"] = arrays["residual_out"]
        kept.pop("x_bias", None)
    return kept


def backward_job(spec: Spec, wanted: dict[str, str]) -> Job:
    """The job that gives the gradients of the `wanted` inputs, which map to their dtypes."""
    # `x` and `residual` have the same gradient. In one dtype, it is written once.
    twin = "residual" if wanted.get("residual") == wanted.get("x") else None
    return Job(spec, tuple((f"d_{name}", dtype) for name, dtype in wanted.items() if name != twin), True)


def pull_back(
    run: Callable[[Job, Arrays], Arrays],
    xp: Namespace,
    job: Job,
    kept: Arrays,
    dy: Any,
    d_residual_out: Any,
) -> Arrays:
    """Gradients by input name. Either incoming gradient may be None, and a gradient left out is zero."""
    if dy is not None:
        incoming = {"dy": dy} if d_residual_out is None else {"dy": dy, "d_residual_out": d_residual_out}
        outputs = run(job, {**kept, **incoming})
    elif d_residual_out is not None:
        outputs = {
            name: xp.cast(_through_add(xp, job.spec, name, d_residual_out), dtype)
            for name, dtype in job.outputs
            if name in ("d_x", "d_residual", "d_x_bias")
        }
    else:
        outputs = {}
    gradients = {name[2:]: outputs[name] for name, _ in job.outputs if name in outputs}
    if "x" in gradients:
        gradients.setdefault("residual", gradients["x"])
    return gradients


def _through_add(xp: Namespace, spec: Spec, name: str, d_residual_out: Any) -> Any:
    return sum_rows(spec, xp.cast(d_residual_out, "float32")) if name == "d_x_bias" else d_residual_out
