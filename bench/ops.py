"""What the contenders of both frameworks share, such as the call to xnorm that a workload stands for."""

from __future__ import annotations

import math
from collections.abc import Callable
from functools import partial
from types import ModuleType
from typing import Any

from bench.workloads import EPS, PARAMETERS, Workload
from xnorm import Quant

Op = Callable[..., Any]  # from a workload's inputs to its output, or to a tuple if it has several


def xnorm_op(frontend: ModuleType, w: Workload, backend: str) -> Op:
    calls: dict[str, tuple[str, dict[str, Any]]] = {
        "rms": ("rms_norm", {}),
        "layer": ("layer_norm", {}),
        "gate_rms": ("rms_norm_gated", {"norm_before_gate": False}),
        "rms_gate": ("rms_norm_gated", {"norm_before_gate": True}),
        "add_rms": ("add_rms_norm", {}),
        "geglu": ("geglu", {"approximate": "tanh"}),
        "swiglu": ("swiglu", {}),
    }
    name, options = calls[w.op]
    call = partial(getattr(frontend, name), backend=backend, **options)
    if w.is_norm:
        call = partial(call, eps=EPS, group_size=w.group_size)
    if not w.quant_dtype:
        return call
    quant = Quant(w.quant_dtype, group_size=w.quant_group_size)

    def quantised(*inputs: Any) -> tuple[Any, ...]:
        out = call(*inputs, quant=quant)
        y, *rest = out if "residual" in w.inputs else (out,)
        return y.values, y.scale, *rest

    return quantised


def vmapped(vmap: Callable[..., Op], op: Op, w: Workload) -> Op:
    """The same work as `op`, with the rows split into batches that share the parameters."""
    batches = math.gcd(w.rows, 4)
    batched_op = vmap(op, tuple(None if name in PARAMETERS else 0 for name in w.inputs))

    def call(*inputs: Any) -> tuple[Any, ...]:
        split = [
            array if name in PARAMETERS else array.reshape(batches, -1, w.width)
            for name, array in zip(w.inputs, inputs, strict=True)
        ]
        return tuple(array.reshape(w.rows, -1) for array in as_tuple(batched_op(*split)))

    return call


def as_tuple(outputs: Any) -> tuple[Any, ...]:
    return outputs if isinstance(outputs, tuple) else (outputs,)
