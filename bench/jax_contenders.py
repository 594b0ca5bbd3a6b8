"""The contenders that run in JAX. Each turns a workload into an op."""

from __future__ import annotations

from collections.abc import Callable

import jax
import jax.numpy as jnp
from jax import Array
from jax.sharding import AxisType

from bench.ops import Op, as_tuple, vmapped, xnorm_op
from bench.workloads import EPS, QUANT_MAX, Workload


def xla(w: Workload) -> Op:
    """Plain `jax.numpy` in fp32, left to XLA to fuse."""

    def norm(x: Array, weight: Array, centre: bool = False) -> Array:
        h = x.astype(jnp.float32).reshape(-1, w.group_size or w.width)
        if centre:
            h = h - h.mean(-1, keepdims=True)
        return (h * jax.lax.rsqrt(jnp.square(h).mean(-1, keepdims=True) + EPS)).reshape(x.shape) * weight

    def silu(z: Array) -> Array:
        return jax.nn.silu(z.astype(jnp.float32))

    def add_rms(x: Array, residual: Array, weight: Array) -> tuple[Array, Array]:
        h = x + residual
        return norm(h, weight).astype(x.dtype), h

    def quantised(*inputs: Array) -> tuple[Array, ...]:
        assert w.quant_dtype
        y, *rest = as_tuple(op(*inputs))
        v = y.astype(jnp.float32).reshape(w.rows, -1, w.quant_group_size or w.width)
        limit = QUANT_MAX[w.quant_dtype]
        scale = jnp.maximum(jnp.abs(v).max(-1, keepdims=True), 1e-6) / limit
        v = jnp.round(v / scale) if w.quant_dtype == "int8" else v / scale
        return jnp.clip(v, -limit, limit).reshape(y.shape).astype(w.quant_dtype), scale[..., 0], *rest

    ops: dict[str, Op] = {
        "rms": lambda x, weight: norm(x, weight).astype(x.dtype),
        "layer": lambda x, weight, bias: (norm(x, weight, centre=True) + bias).astype(x.dtype),
        "gate_rms": lambda x, weight, z: norm(x * silu(z), weight).astype(x.dtype),
        "rms_gate": lambda x, weight, z: (norm(x, weight) * silu(z)).astype(x.dtype),
        "add_rms": add_rms,
        "geglu": lambda gate, up: jax.nn.gelu(gate.astype(jnp.float32)).astype(up.dtype) * up,
        "swiglu": lambda gate, up: silu(gate).astype(up.dtype) * up,
    }
    op = ops[w.op]
    return quantised if w.quant_dtype else op


def ours(w: Workload) -> Op:
    import xnorm_jax

    return xnorm_op(xnorm_jax, w, "triton" if jax.default_backend() == "gpu" else "interpret")


BUILDERS: dict[str, Callable[[Workload], Op]] = {
    "xla": xla,
    "xnorm-jax": ours,
    "xnorm-jax+vmap": lambda w: vmapped(jax.vmap, ours(w), w),
    "xnorm-jax+mesh": ours,
    "xnorm-jax+automesh": ours,
}
MESH_AXES = {"xnorm-jax+mesh": AxisType.Explicit, "xnorm-jax+automesh": AxisType.Auto}
