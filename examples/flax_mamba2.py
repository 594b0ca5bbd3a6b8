"""Train a small Mamba-2-style Flax model over a mesh of all devices.

The batch is sharded on one axis and the heads on the other. The gated norm's groups lie within a shard, so
it needs no communication. To try a mesh on a CPU: JAX_NUM_CPU_DEVICES=4 python examples/flax_mamba2.py
"""

import jax
import jax.numpy as jnp
import optax
from flax import nnx
from jax.sharding import AxisType, PartitionSpec

import xnorm_jax.nnx

HEAD, STATE, GROUPS = 64, 32, 2


class Block(nnx.Module):
    """Mamba-2's mixer in its quadratic form, without the short convolution."""

    def __init__(self, width, norms, rngs):
        def linear(inputs, outputs, *axes):
            init = nnx.with_partitioning(nnx.initializers.lecun_normal(), axes)
            return nnx.Linear(
                inputs, outputs, use_bias=False, dtype=jnp.bfloat16, kernel_init=init, rngs=rngs
            )

        inner = 2 * width
        self.norm = norms.RMSNorm(width, dtype=jnp.bfloat16, rngs=rngs)
        self.to_x, self.to_z = linear(width, inner, None, "model"), linear(width, inner, None, "model")
        self.to_bc, self.to_dt = (
            linear(width, 2 * STATE, None, None),
            linear(width, inner // HEAD, None, "model"),
        )
        self.gated_norm = norms.RMSNormGated(
            inner,
            group_size=inner // GROUPS,
            dtype=jnp.bfloat16,
            scale_init=nnx.with_partitioning(nnx.initializers.ones, ("model",)),
            rngs=rngs,
        )
        self.out = linear(inner, width, "model", None)

    def __call__(self, hidden):
        batch, length, _ = hidden.shape
        h = self.norm(hidden)
        x = nnx.silu(self.to_x(h)).reshape(batch, length, -1, HEAD)
        b, c = jnp.split(self.to_bc(h), 2, axis=-1)
        dt = nnx.softplus(self.to_dt(h).astype(jnp.float32)).swapaxes(1, 2)
        elapsed = dt.cumsum(-1)
        causal = jnp.tri(length, dtype=bool)
        decay = jnp.exp(jnp.where(causal, elapsed[..., None, :] - elapsed[..., None], -jnp.inf))
        mixing = decay * dt[..., None, :] * jnp.einsum("btn,bsn->bts", c, b)[:, None] / STATE
        y = jnp.einsum("bhts,bshd->bthd", mixing.astype(x.dtype), x) + x
        return hidden + self.out(self.gated_norm(y.reshape(batch, length, -1), self.to_z(h)))


class Model(nnx.Sequential):
    def __init__(self, vocabulary, width, depth, norms=xnorm_jax.nnx):
        rngs = nnx.Rngs(0)
        super().__init__(
            nnx.Embed(vocabulary, width, dtype=jnp.bfloat16, rngs=rngs),
            *(Block(width, norms, rngs) for _ in range(depth)),
            norms.RMSNorm(width, dtype=jnp.bfloat16, rngs=rngs),
            nnx.Linear(width, vocabulary, dtype=jnp.bfloat16, rngs=rngs),
        )


def loss_of(model, tokens):
    """The task is to name the token before: a model without a working mixer cannot learn it."""
    logits = model(tokens).astype(jnp.float32)
    return optax.softmax_cross_entropy_with_integer_labels(logits[:, 1:], tokens[:, :-1]).mean()


@nnx.jit
def train_step(model, optimizer, tokens):
    loss, gradients = nnx.value_and_grad(loss_of)(model, tokens)
    optimizer.update(model, gradients)
    return loss


def make_mesh():
    shards = GROUPS if jax.device_count() % GROUPS == 0 else 1
    return jax.make_mesh((jax.device_count() // shards, shards), ("data", "model"), (AxisType.Auto,) * 2)


def main():
    mesh = make_mesh()
    print(f"{jax.default_backend()} mesh {dict(mesh.shape)}")
    with jax.set_mesh(mesh):
        model = Model(vocabulary=16, width=64, depth=1)
        optimizer = nnx.Optimizer(model, optax.adam(1e-2), wrt=nnx.Param)
        for step in range(41):
            tokens = jax.random.randint(jax.random.key(step), (8 * mesh.shape["data"], 16), 0, 16)
            loss = train_step(model, optimizer, jax.device_put(tokens, PartitionSpec("data")))
            if step % 10 == 0:
                print(f"step {step:2}  loss {loss:.3f}")


if __name__ == "__main__":
    main()
