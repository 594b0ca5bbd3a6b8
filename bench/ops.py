"""What the contenders of both frameworks share, such as the call to xnorm that a workload stands for."""

from __future__ import annotations

import math
from collections.abc import Callable
from functools import partial
from types import ModuleType
from typing import Any

from bench.catalogue import EPS
from bench.workloads import Workload
from xnorm import Quant

Op = Callable[..., Any]  # from a workload's inputs to its output, or to a tuple if it has several


def xnorm_op(frontend: ModuleType, w: Workload, backend: str) -> Op:
    description, options = w.description, {"backend": backend}
    if w.is_norm:
        options |= {"eps": EPS, "group_size": w.group_size}
    if w.quant_dtype:
        options |= {"quant": Quant(w.quant_dtype, group_size=w.quant_group_size)}
    call = partial(getattr(frontend, description.function), **options, **description.keywords)
    if description.call:
        call = partial(description.call, call, w)
    if not w.quant_dtype:
        return call

    def quantised(*inputs: Any) -> tuple[Any, ...]:
        out = call(*inputs)
        y, *rest = out if "residual" in w.inputs else (out,)
        return y.values, y.scale, *rest

    return quantised


def vmapped(vmap: Callable[..., Op], op: Op, w: Workload) -> Op:
    """The same work as `op`, with the rows split into batches that share the parameters."""
    batches = math.gcd(w.shape[0], 4)
    batched_op = per_token(vmap, op, w)

    def call(*inputs: Any) -> tuple[Any, ...]:
        split = [
            array.reshape(batches, -1, *array.shape[1:]) if w.is_batched(name) else array
            for name, array in zip(w.inputs, inputs, strict=True)
        ]
        return tuple(array.reshape(*w.shape[:-1], -1) for array in as_tuple(batched_op(*split)))

    return call


def per_token(vmap: Callable[..., Op], op: Op, w: Workload) -> Op:
    """The same work as `op`, mapped over the first axis. With two axes, it sees one row at a time."""
    return vmap(op, tuple(0 if w.is_batched(name) else None for name in w.inputs))


def as_tuple(outputs: Any) -> tuple[Any, ...]:
    return outputs if isinstance(outputs, tuple) else (outputs,)
