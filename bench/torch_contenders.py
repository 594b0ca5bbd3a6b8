"""The contenders that run in PyTorch. Each turns a workload into an op, or None if it has no such op."""

from __future__ import annotations

from collections.abc import Callable

import torch
import torch.nn.functional as F
from torch import Tensor

from bench.ops import Op, as_tuple, vmapped, xnorm_op
from bench.workloads import EPS, QUANT_MAX, Workload


def eager(w: Workload) -> Op:
    """What a model's author writes: PyTorch's own norm where there is one, else plain ops in fp32."""

    def widen(x: Tensor) -> Tensor:
        return x.to(torch.promote_types(x.dtype, torch.float32))

    def grouped(x: Tensor) -> Tensor:
        return x.unflatten(-1, (-1, w.group_size)) if w.group_size else x

    def plain_rms(x: Tensor, weight: Tensor) -> Tensor:
        h = grouped(widen(x))
        return (h * torch.rsqrt(h.square().mean(-1, keepdim=True) + EPS)).reshape(x.shape) * weight

    def rms(x: Tensor, weight: Tensor) -> Tensor:
        if w.group_size or w.dtype != w.weight_dtype:
            return plain_rms(x, weight).to(x.dtype)
        return F.rms_norm(x, (w.width,), weight, EPS)

    def layer(x: Tensor, weight: Tensor, bias: Tensor) -> Tensor:
        if w.group_size or w.dtype != w.weight_dtype:
            h = F.layer_norm(grouped(widen(x)), (w.group_size or w.width,), eps=EPS)
            return (h.reshape(x.shape) * weight + bias).to(x.dtype)
        return F.layer_norm(x, (w.width,), weight, bias, EPS)

    def add_rms(x: Tensor, residual: Tensor, weight: Tensor) -> tuple[Tensor, Tensor]:
        h = x + residual
        return rms(h, weight), h

    def quantised(*inputs: Tensor) -> tuple[Tensor, ...]:
        assert w.quant_dtype
        y, *rest = as_tuple(op(*inputs))
        v = widen(y).unflatten(-1, (-1, w.quant_group_size or w.width))
        limit = QUANT_MAX[w.quant_dtype]
        scale = v.abs().amax(-1, keepdim=True).clamp(min=1e-6) / limit
        v = (v / scale).round() if w.quant_dtype == "int8" else v / scale
        return v.clamp(-limit, limit).flatten(-2).to(getattr(torch, w.quant_dtype)), scale.squeeze(-1), *rest

    ops: dict[str, Op] = {
        "rms": rms,
        "layer": layer,
        "gate_rms": lambda x, weight, z: plain_rms(widen(x) * F.silu(widen(z)), weight).to(x.dtype),
        "rms_gate": lambda x, weight, z: (plain_rms(x, weight) * F.silu(widen(z))).to(x.dtype),
        "add_rms": add_rms,
        "geglu": lambda gate, up: F.gelu(gate, approximate="tanh") * up,
        "swiglu": lambda gate, up: F.silu(gate) * up,
    }
    op = ops[w.op]
    return quantised if w.quant_dtype else op


def liger(w: Workload) -> Op | None:
    """With its defaults, under which a backward may overwrite its incoming gradient or its inputs."""
    from liger_kernel import ops as liger

    ops: dict[str, Op] = {
        "rms": lambda x, weight: liger.LigerRMSNormFunction.apply(x, weight, EPS),
        "layer": lambda x, weight, bias: liger.LigerLayerNormFunction.apply(x, weight, bias, EPS),
        "add_rms": lambda x, r, weight: liger.LigerFusedAddRMSNormFunction.apply(x, r, weight, EPS),
        "geglu": liger.LigerGELUMulFunction.apply,
        "swiglu": liger.LigerSiLUMulFunction.apply,
    }
    return None if w.group_size or w.quant_dtype else ops.get(w.op)


def fla(w: Workload) -> Op | None:
    """The functions that FLA's own layers call. It has one gated norm for each order."""
    from fla.modules.activations import swiglu
    from fla.modules.norm.fused_norm_gate import rms_norm_gated
    from fla.modules.norm.layernorm import group_norm, layer_norm, rms_norm
    from fla.modules.norm.layernorm_gated import rmsnorm_fn

    ops: dict[str, Op] = {
        "rms": lambda x, weight: rms_norm(x, weight, None, eps=EPS),
        "layer": lambda x, weight, bias: layer_norm(x, weight, bias, eps=EPS),
        "gate_rms": lambda x, weight, z: rmsnorm_fn(x, weight, None, z, EPS, w.group_size, False),
        "rms_gate": lambda x, weight, z: rms_norm_gated(x, z, weight, None, eps=EPS),
        "add_rms": lambda x, residual, weight: rms_norm(x, weight, None, residual, EPS, prenorm=True),
        "swiglu": swiglu,
    }
    if w.group_size:
        groups = {"eps": EPS, "num_groups": w.width // w.group_size}
        ops |= {
            "rms": lambda x, weight: group_norm(x, weight, None, is_rms_norm=True, **groups),
            "layer": lambda x, weight, bias: group_norm(x, weight, bias, **groups),
            "rms_gate": lambda x, weight, z: rmsnorm_fn(x, weight, None, z, EPS, w.group_size, True),
            "add_rms": lambda x, r, weight: group_norm(
                x, weight, None, r, prenorm=True, is_rms_norm=True, **groups
            ),
        }
    return None if w.quant_dtype else ops.get(w.op)


def ours(w: Workload) -> Op:
    import xnorm_torch

    return xnorm_op(xnorm_torch, w, "triton" if torch.cuda.is_available() else "interpret")


def compiled(op: Op) -> Op:
    # Workloads share their code objects, and each one is a recompilation in Dynamo's eyes.
    torch.compiler.config.recompile_limit = torch.compiler.config.accumulated_recompile_limit = 1 << 16
    return torch.compile(op, fullgraph=True, dynamic=False)


BUILDERS: dict[str, Callable[[Workload], Op | None]] = {
    "eager": eager,
    "compile": lambda w: compiled(eager(w)),
    "liger": liger,
    "fla": fla,
    "xnorm-torch": ours,
    "xnorm-torch+cupti": ours,
    "xnorm-torch+compile": lambda w: compiled(ours(w)),
    "xnorm-torch+vmap": lambda w: vmapped(torch.vmap, ours(w), w),
}
