"""Train a small mixture of experts in Flax.

xnorm sorts the tokens by expert, runs the GLU, and adds each token's results up again. The matmuls are
`lax.ragged_dot`. No token is dropped and no expert is padded, however unevenly the router chooses.
"""

import jax
import jax.numpy as jnp
import optax
from flax import nnx
from jax import lax

import xnorm_jax

WIDTH, HIDDEN, EXPERTS, CHOSEN = 16, 32, 8, 2
TOKENS, STEPS = 256, 200


class Experts(nnx.Module):
    def __init__(self, width, hidden, experts, chosen, rngs):
        init = nnx.initializers.lecun_normal(batch_axis=0)
        self.experts, self.chosen = experts, chosen
        self.router = nnx.Linear(width, experts, use_bias=False, rngs=rngs)
        self.gate_up = nnx.Param(init(rngs.params(), (experts, width, 2 * hidden)))
        self.down = nnx.Param(init(rngs.params(), (experts, hidden, width)))

    def __call__(self, x):
        """For `[tokens, width]`. Also returns how many tokens each expert got."""
        logits, ids = lax.top_k(self.router(x), self.chosen)
        routing = xnorm_jax.route(ids, self.experts)
        h = xnorm_jax.dispatch(x, routing)
        h = xnorm_jax.swiglu(lax.ragged_dot(h, self.gate_up[...], routing.sizes))
        h = lax.ragged_dot(h, self.down[...], routing.sizes)
        # The router learns through these weights.
        return xnorm_jax.combine(h, routing, nnx.softmax(logits)), routing.sizes


def batch(step):
    """Tokens from a few clusters. Each cluster has a linear map of its own, which is to be learned."""
    centres = jax.random.normal(jax.random.key(0), (EXPERTS, WIDTH))
    maps = jax.random.normal(jax.random.key(1), (EXPERTS, WIDTH, WIDTH)) / WIDTH**0.5
    first, second = jax.random.split(jax.random.fold_in(jax.random.key(2), step))
    clusters = jax.random.randint(first, (TOKENS,), 0, EXPERTS)
    noise = jax.random.normal(second, (TOKENS, WIDTH))
    return centres[clusters] + noise / 2, jnp.einsum("ti,tio->to", noise, maps[clusters])


def loss_of(model, x, target):
    y, sizes = model(x)
    return jnp.mean((y - target) ** 2), sizes


@nnx.jit
def train_step(model, optimizer, step):
    (loss, sizes), gradients = nnx.value_and_grad(loss_of, has_aux=True)(model, *batch(step))
    optimizer.update(model, gradients)
    return loss, sizes


def main():
    model = Experts(WIDTH, HIDDEN, EXPERTS, CHOSEN, nnx.Rngs(0))
    optimizer = nnx.Optimizer(model, optax.adam(1e-2), wrt=nnx.Param)
    for step in range(STEPS + 1):
        loss, sizes = train_step(model, optimizer, step)
        if step % 50 == 0:
            print(f"step {step:3}  tokens for each expert {sizes}  loss {loss:.3f}")


if __name__ == "__main__":
    main()
