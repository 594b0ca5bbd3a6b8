"""`python -m bench.flax_model`: the Flax example's training step, with xnorm and with plain `jax.numpy`."""

from __future__ import annotations

import argparse
import json
import statistics
import sys
import time
from pathlib import Path
from types import SimpleNamespace
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx

import xnorm_jax.nnx
from examples.flax_mamba2 import Model, loss_of, make_mesh

# Mamba-2 2.7B's layer sizes, and its chunk length as the sequence length.
SIZES = {"width": 2560, "depth": 4, "vocabulary": 8192, "batch": 48, "length": 256}
CHECK_SIZES = {"width": 64, "depth": 1, "vocabulary": 16, "batch": 4, "length": 8}
# Matmuls go to cuBLAS in both variants, so that no autotuner's choice tells them apart.
COMPILER_OPTIONS: dict[str, Any] = {"xla_gpu_enable_triton_gemm": False}
TOLERANCE = 2**-7  # of the loss: the two round to bf16 at the same places


class PlainRMSNormGated(nnx.RMSNorm):
    def __init__(self, num_features: int, *, group_size: int, **options: Any) -> None:
        super().__init__(num_features, **options)
        self.group_size = group_size

    def __call__(self, x: jax.Array, z: jax.Array) -> jax.Array:  # type: ignore[override]
        assert self.scale is not None
        h = x.astype(jnp.float32) * jax.nn.silu(z.astype(jnp.float32))
        h = h.reshape(*x.shape[:-1], -1, self.group_size)
        h = h * jax.lax.rsqrt(jnp.square(h).mean(-1, keepdims=True) + self.epsilon)
        return (h.reshape(x.shape) * self.scale[...].astype(self.dtype)).astype(self.dtype)


NORMS = {
    "jax.numpy": SimpleNamespace(RMSNorm=nnx.RMSNorm, RMSNormGated=PlainRMSNormGated),
    "xnorm": xnorm_jax.nnx,
}


class Trainer:
    """One model and its compiled step: forward, backward and an SGD update."""

    def __init__(self, norms: Any, sizes: dict[str, int]) -> None:
        graph, self._state = nnx.split(Model(sizes["vocabulary"], sizes["width"], sizes["depth"], norms))
        tokens = np.random.default_rng(0).integers(
            sizes["vocabulary"], size=(sizes["batch"], sizes["length"])
        )
        self._tokens = jax.device_put(tokens, jax.P("data"))

        @jax.value_and_grad
        def loss_and_gradients(state: Any, tokens: jax.Array) -> jax.Array:
            return loss_of(nnx.merge(graph, state), tokens)

        def step(state: Any, tokens: jax.Array) -> tuple[Any, jax.Array]:
            loss, gradients = loss_and_gradients(state, tokens)
            return jax.tree.map(lambda p, g: p - 0.1 * g, state, gradients), loss

        layout = jax.tree.map(lambda array: array.sharding, self._state)
        jitted = jax.jit(step, donate_argnums=0, out_shardings=(layout, None))
        self._step = jitted.lower(self._state, self._tokens).compile(COMPILER_OPTIONS)
        memory: Any = self._step.memory_analysis()
        self.temporary_bytes = memory.temp_size_in_bytes

    def train(self, steps: int) -> float:
        """The last step's loss."""
        for _ in range(steps):
            self._state, loss = self._step(self._state, self._tokens)
        return float(loss)

    def step_seconds(self, steps: int = 5) -> float:
        start = time.perf_counter()
        self.train(steps)
        return (time.perf_counter() - start) / steps


def main(argv: list[str]) -> int:
    parser = argparse.ArgumentParser(prog="python -m bench.flax_model", description=__doc__)
    parser.add_argument(
        "--check", action="store_true", help="only compare losses, on a tiny model; needs no GPU"
    )
    parser.add_argument(
        "-o", "--output", type=Path, default=Path("bench-flax.json"), help="default: %(default)s"
    )
    args = parser.parse_args(argv)
    if jax.default_backend() == "cpu" and not args.check:
        parser.exit(
            2, f"{parser.prog}: error: there is no GPU to time on; --check compares losses without one\n"
        )

    sizes = CHECK_SIZES if args.check else SIZES
    with jax.set_mesh(make_mesh()):
        trainers = {}
        for name, norms in NORMS.items():
            print(f"compiling the step with {name}", file=sys.stderr)
            trainers[name] = Trainer(norms, sizes)
        losses = {name: trainer.train(3) for name, trainer in trainers.items()}
        print(f"{jax.devices()[0].device_kind}, bf16, {', '.join(f'{k} {v}' for k, v in sizes.items())}")
        print("loss at the third step:", ", ".join(f"{name} {loss:.4f}" for name, loss in losses.items()))
        if not abs(losses["xnorm"] / losses["jax.numpy"] - 1) <= TOLERANCE:
            print(f"{parser.prog}: the losses differ, so nothing is timed", file=sys.stderr)
            return 1
        if args.check:
            return 0
        # In turns, so that a GPU that slows as it warms up slows both.
        rounds = [{name: trainer.step_seconds() for name, trainer in trainers.items()} for _ in range(5)]

    results = {}
    for name, trainer in trainers.items():
        seconds = statistics.median(times[name] for times in rounds)
        results[name] = {"seconds": seconds, "temporary_bytes": trainer.temporary_bytes, "loss": losses[name]}
        print(f"{name:10} {seconds * 1e3:7.2f} ms a step, {trainer.temporary_bytes >> 20} MiB of temporaries")
    args.output.write_text(json.dumps({"device": jax.devices()[0].device_kind, **sizes, **results}) + "\n")
    return 0


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))
