"""Chain a Pallas kernel of your own and one of xnorm's Triton ops, in one jitted, differentiated function.

The kernel runs with Mosaic GPU on an H100 or newer, and in Pallas's interpreter on a CPU.
"""

import jax
import jax.numpy as jnp
from jax.experimental import pallas as pl

import xnorm_jax
import xnorm_jax.pallas

TILE_ROWS = 64


def capped_norm(x, z):
    """Your kernel's maths on one tile: xnorm's tile function, then a step that xnorm does not have."""
    return 3 * jnp.tanh(xnorm_jax.pallas.rms_norm_gated(x, None, z) / 3)


def with_mosaic_gpu(x, z):
    from jax.experimental.pallas import mosaic_gpu as plgpu

    def step(_, x_ref, z_ref, y_ref):
        layout = plgpu.Layout.WGMMA  # in which a tile can be reduced along its rows
        y_ref[...] = capped_norm(plgpu.load(x_ref, layout=layout), plgpu.load(z_ref, layout=layout))

    def kernel(*refs):
        tile = plgpu.BlockSpec((TILE_ROWS, x.shape[1]), lambda _: (jax.lax.axis_index("tile"), 0))
        plgpu.emit_pipeline(step, grid=(1,), in_specs=[tile, tile], out_specs=[tile])(*refs)

    out_type = jax.ShapeDtypeStruct(x.shape, x.dtype)
    return plgpu.kernel(kernel, out_type=out_type, grid=(len(x) // TILE_ROWS,), grid_names=("tile",))(x, z)


def with_interpreter(x, z):
    def kernel(x_ref, z_ref, y_ref):
        y_ref[...] = capped_norm(x_ref[...], z_ref[...])

    tile = pl.BlockSpec((TILE_ROWS, x.shape[1]), lambda i: (i, 0))
    out_type, grid = jax.ShapeDtypeStruct(x.shape, x.dtype), (len(x) // TILE_ROWS,)
    return pl.pallas_call(kernel, out_type, grid=grid, in_specs=[tile, tile], out_specs=tile, interpret=True)(
        x, z
    )


@jax.custom_vjp
def my_op(x, z):
    return (with_mosaic_gpu if jax.default_backend() == "gpu" else with_interpreter)(x, z)


# Tile functions also run outside Pallas, so JAX can work out the backward pass from the same maths.
my_op.defvjp(lambda x, z: (my_op(x, z), (x, z)), lambda saved, dy: jax.vjp(capped_norm, *saved)[1](dy))


def loss(x, z, weight, target, first=my_op):
    return jnp.square(xnorm_jax.layer_norm(first(x, z), weight) - target).mean()


def main():
    x, z, target = jax.random.normal(jax.random.key(0), (3, 4 * TILE_ROWS, 64))
    arguments = x, z, jnp.ones(64), target
    step = jax.jit(jax.value_and_grad(loss, (0, 1, 2)), static_argnames="first")
    value, gradients = step(*arguments)
    _, expected = step(*arguments, first=capped_norm)  # with no Pallas kernel
    error = max(abs(a - b).max() / abs(b).max() for a, b in zip(gradients, expected, strict=True))
    print(f"{jax.default_backend()}: loss {value:.4f}, gradients within {error:.1e} of plain JAX's")
    assert error < 1e-5


if __name__ == "__main__":
    main()
