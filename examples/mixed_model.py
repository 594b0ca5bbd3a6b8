"""One model, half PyTorch and half Flax, trained by one PyTorch optimiser.

python examples/mixed_model.py
"""

from __future__ import annotations

import os
from collections.abc import Iterator

import flax.linen as nn
import jax
import jax.numpy as jnp
import torch
from flax.traverse_util import flatten_dict, unflatten_dict

import xnorm_jax
import xnorm_torch

FEATURES, WIDTH, BATCH = 16, 64, 128


class Head(nn.Module):
    """The Flax half."""

    @nn.compact
    def __call__(self, h: jax.Array) -> jax.Array:
        x, z = jnp.split(nn.Dense(2 * WIDTH, name="project")(h), 2, axis=-1)
        scale = self.param("scale", nn.initializers.ones, (WIDTH,))
        return nn.Dense(1, name="out")(xnorm_jax.rms_norm_gated(x, scale, z))


class MixedModel(torch.nn.Module):
    """The PyTorch half, which also owns the Flax half's parameters."""

    def __init__(self, device: str) -> None:
        super().__init__()
        self.project = torch.nn.Linear(FEATURES, 2 * WIDTH, device=device)
        self.norm = xnorm_torch.LayerNormGated(WIDTH, device=device)

        head = Head()
        params = flatten_dict(jax.jit(head.init)(jax.random.key(0), jnp.zeros((1, WIDTH)))["params"], sep="/")
        # The optimiser writes to these, so they get memory of their own.
        self.head_params = torch.nn.ParameterDict(xnorm_torch.from_jax(params, copy=True)).to(device)
        self.head = xnorm_torch.wrap_jax(head.apply)

    def forward(self, inputs: torch.Tensor) -> torch.Tensor:
        x, z = self.project(inputs).chunk(2, dim=-1)
        params = unflatten_dict(dict(self.head_params), sep="/")
        return self.head({"params": params}, self.norm(x, z))


def train(model: torch.nn.Module, device: str, steps: int) -> Iterator[float]:
    """Fit a smooth function of two of the features. Yields each step's loss."""
    optimiser = torch.optim.AdamW(model.parameters(), lr=3e-3)
    data = torch.Generator().manual_seed(0)
    for _ in range(steps):
        inputs = torch.randn(BATCH, FEATURES, generator=data).to(device)
        targets = inputs[:, :1].sin() + inputs[:, 1:2].abs()
        loss = torch.nn.functional.mse_loss(model(inputs), targets)
        optimiser.zero_grad()
        loss.backward()
        optimiser.step()
        yield loss.item()


def main() -> None:
    os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")  # or JAX takes 75% of the GPU
    device = "cuda" if torch.cuda.is_available() and jax.default_backend() == "gpu" else "cpu"
    torch.manual_seed(0)
    for step, loss in enumerate(train(MixedModel(device), device, steps=201)):
        if step % 40 == 0:
            print(f"step {step:3}  loss {loss:.4f}")


if __name__ == "__main__":
    main()
