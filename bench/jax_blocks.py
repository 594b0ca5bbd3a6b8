"""The dense decoders' blocks in plain `jax.numpy`, as a training step."""

from __future__ import annotations

import functools
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

import xnorm_jax
from bench.block_sizes import DEPTH, Block
from bench.catalogue import EPS

GPU = jax.default_backend() == "gpu"
SAMPLE = 1_000_003


def _norm(x: Array, weight: Array, offset: float) -> Array:
    h = x.astype(jnp.float32)
    h = h * jax.lax.rsqrt(jnp.mean(h * h, -1, keepdims=True) + EPS)
    return (h * (1 + weight.astype(jnp.float32) if offset else weight)).astype(x.dtype)


def _rope(x: Array, cos: Array, sin: Array) -> Array:
    a, b = jnp.split(x, 2, -1)
    return x * cos + jnp.concatenate([-b, a], -1) * sin


def _blocks(
    block: Block, dot: Any, layers: list[dict[str, Array]], x: Array, cos: Array, sin: Array
) -> Array:
    gemma = block.family == "gemma3_text"
    norm = functools.partial(_norm, offset=gemma)
    for p in layers:
        h = norm(x, p["before_attention"])
        q, k, v = (dot(h, p[name]).reshape(*x.shape[:2], -1, block.head_size) for name in "qkv")
        if block.family != "llama":
            q, k = norm(q, p["q_norm"]), norm(k, p["k_norm"])
        q, k = _rope(q, cos, sin), _rope(k, cos, sin)
        h = jax.nn.dot_product_attention(q, k, v, is_causal=True, implementation="cudnn" if GPU else "xla")
        h = dot(h.reshape(*x.shape[:2], -1), p["out"])
        x += norm(h, p["after_attention"]) if gemma else h
        h = norm(x, p["before_mlp"])
        h = dot((jax.nn.gelu if gemma else jax.nn.silu)(dot(h, p["gate"])) * dot(h, p["up"]), p["down"])
        x += norm(h, p["after_mlp"]) if gemma else h
    return x


def _parameter_shapes(block: Block) -> dict[str, tuple[int, ...]]:
    width, queries, keys = block.width, block.heads * block.head_size, block.kv_heads * block.head_size
    norms = ["before_attention", "before_mlp"] + ["after_attention", "after_mlp"] * (
        block.family == "gemma3_text"
    )
    return {
        **dict.fromkeys(norms, (width,)),
        **dict.fromkeys(["q_norm", "k_norm"] * (block.family != "llama"), (block.head_size,)),
        **{"q": (width, queries), "k": (width, keys), "v": (width, keys), "out": (queries, width)},
        **{"gate": (width, block.mlp), "up": (width, block.mlp), "down": (block.mlp, width)},
    }


class Step:
    def __init__(self, block: Block, contender: str) -> None:
        rng = np.random.default_rng(0)

        def normal(shape: tuple[int, ...], scale: float = 1.0) -> Array:
            """A sample, repeated. `jax.random` would take seconds to compile for each shape."""
            return jnp.asarray(np.resize((rng.standard_normal(SAMPLE) * scale).astype(jnp.bfloat16), shape))

        shapes = _parameter_shapes(block)
        layers = [{name: normal(s, s[0] ** -0.5) for name, s in shapes.items()} for _ in range(DEPTH)]
        rows = [normal((*block.batch, block.width)) for _ in range(2)]
        angles = jnp.tile(normal((1, block.batch[1], 1, block.head_size // 2)), 2)
        forward = functools.partial(
            _blocks, block, xnorm_jax.fp8.dot if contender == "fuse-fp8" else jnp.matmul
        )
        model = forward if contender == "xla" else xnorm_jax.fuse(forward)

        def step(layers: Any, x: Array, dy: Array, cos: Array, sin: Array) -> Any:
            y, pull_back = jax.vjp(lambda layers, x: model(layers, x, cos, sin), layers, x)
            return y, pull_back(dy)

        self._arguments = layers, *rows, jnp.cos(angles), jnp.sin(angles)
        self._compile = functools.cache(lambda: jax.jit(step).lower(*self._arguments).compile())

    def run(self) -> None:
        jax.block_until_ready(self._compile()(*self._arguments))

    def kernels(self, steps: int) -> list[tuple[str, float]]:
        from jax.experimental.mosaic.gpu.profiler import Cupti

        measured = Cupti(finalize=False).measure(self._compile(), aggregate=False)
        return [kernel for _ in range(steps) for kernel in measured(*self._arguments)[1]]

    def peak_bytes(self) -> int:
        memory = self._compile().memory_analysis()
        return memory.temp_size_in_bytes + memory.output_size_in_bytes
