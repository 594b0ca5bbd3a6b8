"""The public functions: the core's builders, with PyTorch's buffers."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from typing import Any

import torch

from xnorm import Quant, Quantized, _dequantise, _ops
from xnorm._backend import check_backend
from xnorm._options import unpack_dropout, unpack_routing
from xnorm._program import Arrays
from xnorm._request import Builder, Op, answer
from xnorm_torch import _script
from xnorm_torch._arrays import NAMESPACE, TORCH
from xnorm_torch._call import call
from xnorm_torch._tracers import Traced, record, stop_at_proxies


def _unpack_dropout(name: str, dropout: Any, arrays: Arrays) -> float:
    """With no seed, one is drawn on the device, so that a CUDA graph draws anew at each replay."""
    p, x = unpack_dropout(name, dropout, arrays), arrays.get("x")
    if p and dropout.seed is None and isinstance(x, torch.Tensor):
        seed = torch.randint(-(2**31), 2**31 - 1, (), dtype=torch.int32, device=x.device)
        if type(x).__name__ == "DTensor":
            from xnorm_torch._dtensor import agreed

            seed = agreed(seed, x.device_mesh)  # type: ignore[attr-defined]
        arrays["dropout.seed"] = seed
    return p


def _unpack_routing(name: str, routing: Any, arrays: Arrays) -> None:
    """Under `torch.fx`, one proxy stands for the whole of it."""
    if not isinstance(routing, tuple):
        stop_at_proxies({name: routing})
    unpack_routing(name, routing, arrays)


BUFFERS = {"out": "y", "scale_out": "scale_out"}
ADD_BUFFERS = {"out": "y", "residual_out": "residual_out", "scale_out": "scale_out"}


def _function(build: Builder, buffers: Mapping[str, str] = BUFFERS) -> Callable[..., Any]:
    op = Op(build, buffers, Dropout=_unpack_dropout, Routing=_unpack_routing)

    def function(*arguments: Any, **keywords: Any) -> Any:
        try:
            return answer(*call(op, arguments, keywords))
        except Traced as traced:
            given = {
                name: value for name, value in keywords.items() if value is not None or name in op.positional
            }
            return record(function, arguments, given, traced)

    return op.publish(function, __name__, "Tensor")


rms_norm = _function(_ops.rms_norm)
layer_norm = _function(_ops.layer_norm)
rms_norm_gated = _function(_ops.rms_norm_gated)
layer_norm_gated = _function(_ops.layer_norm_gated)
add_rms_norm = _function(_ops.add_rms_norm, ADD_BUFFERS)
add_layer_norm = _function(_ops.add_layer_norm, ADD_BUFFERS)
l2_norm = _function(_ops.l2_norm)
rope = _function(_ops.rope)
activation = _function(_ops.activation)
glu = _function(_ops.glu)
geglu = _function(_ops.geglu)
swiglu = _function(_ops.swiglu)
quantize = _function(_ops.quantize)
route = _function(_ops.route, {})
dispatch = _function(_ops.dispatch, {})
combine = _function(_ops.combine, {})


def dequantize(q: Quantized, quant: Quant, dtype: Any, *, backend: str = "auto") -> torch.Tensor:
    check_backend(backend)
    try:
        stop_at_proxies({"q": q.values if isinstance(q, Quantized) else q})
    except Traced as traced:
        return record(dequantize, (q, quant, dtype), {}, traced)
    return _dequantise.dequantise(NAMESPACE, TORCH, q, quant, dtype)


dequantize.__doc__ = _dequantise.DOC

_script.stand_in_for(globals())
