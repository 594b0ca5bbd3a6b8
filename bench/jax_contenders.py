"""The contenders that run in JAX. Each turns a workload into an op."""

from __future__ import annotations

from collections.abc import Callable
from functools import partial

import jax
import jax.numpy as jnp
from jax import Array
from jax.sharding import AxisType

from bench.catalogue import DROPOUT, EPS
from bench.ops import Op, as_tuple, per_token, vmapped, xnorm_op
from bench.workloads import QUANT_MAX, Workload


def _widen(x: Array) -> Array:
    return x.astype(jnp.float32)


class Xla:
    """Each step that the maths in `catalogue` asks for, in plain `jax.numpy` and fp32, for XLA to fuse."""

    widen = staticmethod(_widen)
    sigmoid = staticmethod(jax.nn.sigmoid)

    def __init__(self, w: Workload) -> None:
        self.w = w

    def narrow(self, y: Array, like: Array) -> Array:
        return y.astype(like.dtype)

    def clip(self, x: Array, low: float | None, high: float) -> Array:
        return jnp.clip(_widen(x), low, high)

    def _norm(self, x: Array, centre: bool = False) -> Array:
        h = _widen(x).reshape(*x.shape[:-1], -1, self.w.group_size) if self.w.group_size else _widen(x)
        if centre:
            h = h - h.mean(-1, keepdims=True)
        return (h * jax.lax.rsqrt(jnp.square(h).mean(-1, keepdims=True) + EPS)).reshape(x.shape)

    def rms(self, x: Array, weight: Array) -> Array:
        return (self._norm(x) * weight).astype(x.dtype)

    def layer(self, x: Array, weight: Array | None = None, bias: Array | None = None) -> Array:
        h = self._norm(x, centre=True)
        return (h if weight is None else h * weight + bias).astype(x.dtype)

    def gate_rms(self, x: Array, weight: Array, z: Array) -> Array:
        return (self._norm(x * jax.nn.silu(_widen(z))) * weight).astype(x.dtype)

    def rms_gate(self, x: Array, weight: Array, z: Array) -> Array:
        return (self._norm(x) * weight * jax.nn.silu(_widen(z))).astype(x.dtype)

    def add_rms(self, x: Array, residual: Array, weight: Array) -> tuple[Array, Array]:
        h = x + residual
        return self.rms(h, weight), h

    def l2(self, x: Array) -> Array:
        h = _widen(x)
        return (h * jax.lax.rsqrt(jnp.square(h).sum(-1, keepdims=True) + EPS)).astype(x.dtype)

    def rope(self, x: Array, cos: Array, sin: Array) -> Array:
        h = _widen(x[..., : self.w.rotated])
        if self.w.interleaved:
            a, b = jnp.unstack(h.reshape(*h.shape[:-1], -1, 2), axis=-1)
            turned = jnp.stack([-b, a], -1).reshape(h.shape)
        else:
            a, b = jnp.split(h, 2, -1)
            turned = jnp.concatenate([-b, a], -1)
        y = (h * cos + turned * sin).astype(x.dtype)
        return y if y.shape == x.shape else jnp.concatenate([y, x[..., self.w.rotated :]], -1)

    def dropout(self, x: Array, seed: Array) -> Array:
        kept = jax.random.bernoulli(jax.random.key(seed[0]), 1 - DROPOUT, x.shape)
        return jnp.where(kept, _widen(x) / (1 - DROPOUT), 0).astype(x.dtype)

    def geglu(self, gate: Array, up: Array) -> Array:
        return jax.nn.gelu(_widen(gate)).astype(up.dtype) * up

    def swiglu(self, gate: Array, up: Array) -> Array:
        return jax.nn.silu(_widen(gate)).astype(up.dtype) * up

    def bias_gelu(self, x: Array, bias: Array) -> Array:
        return jax.nn.gelu(_widen(x) + bias).astype(x.dtype)


def xla(w: Workload) -> Op:
    op = partial(w.description.maths, Xla(w))

    def quantised(*inputs: Array) -> tuple[Array, ...]:
        assert w.quant_dtype
        y, *rest = as_tuple(op(*inputs))
        v = _widen(y).reshape(*w.shape[:-1], -1, w.quant_group_size or w.width)
        limit = QUANT_MAX[w.quant_dtype]
        scale = jnp.maximum(jnp.abs(v).max(-1, keepdims=True), 1e-6) / limit
        v = jnp.round(v / scale) if w.quant_dtype == "int8" else v / scale
        return jnp.clip(v, -limit, limit).reshape(y.shape).astype(w.quant_dtype), scale[..., 0], *rest

    return quantised if w.quant_dtype else op


def ours(w: Workload) -> Op:
    import xnorm_jax

    return xnorm_op(xnorm_jax, w, "triton" if jax.default_backend() == "gpu" else "interpret")


BUILDERS: dict[str, Callable[[Workload], Op]] = {
    "xla": xla,
    "xnorm-jax": ours,
    "xnorm-jax+vmap": lambda w: vmapped(jax.vmap, ours(w), w),
    "xnorm-jax+tokens": lambda w: per_token(jax.vmap, ours(w), w),
    "xnorm-jax+mesh": ours,
    "xnorm-jax+automesh": ours,
}
MESH_AXES = {"xnorm-jax+mesh": AxisType.Explicit, "xnorm-jax+automesh": AxisType.Auto}
