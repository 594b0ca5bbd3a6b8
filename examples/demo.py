"""Train one small gated block in PyTorch and in JAX, on the same kernels, and compare the two.

Without a GPU, the kernels run in Triton's interpreter.
"""

import os

os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")  # leave PyTorch its share of the GPU

import importlib.util

import jax
import torch

import xnorm_jax
import xnorm_torch

ROWS, WIDTH, STEPS, RATE = 32, 128, 20, 2.0

gpu = torch.cuda.is_available() and jax.default_backend() == "gpu"
device = "cuda" if gpu else "cpu"
backend = "triton" if gpu else "interpret" if importlib.util.find_spec("triton") else "native"
print(f"backend: {backend}, on {torch.cuda.get_device_name() if gpu else 'the CPU'}")
jax.config.update("jax_default_matmul_precision", "highest")

torch.manual_seed(0)
inputs, target = torch.randn(2, ROWS, WIDTH, device=device)
project = torch.nn.Linear(WIDTH, 2 * WIDTH, bias=False, device=device)
norm = xnorm_torch.LayerNormGated(WIDTH, device=device, backend=backend)
parameters = {"project": project.weight, "weight": norm.weight, "bias": norm.bias}
optimiser = torch.optim.SGD(parameters.values(), RATE)


def torch_step():
    x, z = project(inputs).chunk(2, -1)
    loss = (norm(x, z) - target).square().mean()
    optimiser.zero_grad()
    loss.backward()
    optimiser.step()
    return loss.item()


@jax.jit
def jax_step(state, inputs, target):
    def loss(p):
        x, z = jax.numpy.split(inputs @ p["project"].T, 2, -1)
        y = xnorm_jax.layer_norm_gated(x, p["weight"], z, p["bias"], eps=norm.eps, backend=backend)
        return ((y - target) ** 2).mean()

    value, gradients = jax.value_and_grad(loss)(state)
    return jax.tree.map(lambda p, g: p - RATE * g, state, gradients), value


state = xnorm_jax.from_torch(parameters, copy=True)  # a copy, since PyTorch updates its own in place
data = xnorm_jax.from_torch((inputs, target))
print("step  PyTorch       JAX")
for step in range(STEPS):
    state, jax_loss = jax_step(state, *data)
    jax_loss, torch_loss = float(jax_loss), torch_step()
    if step % 5 == 0 or step == STEPS - 1:
        print(f"{step:4}  {torch_loss:.6f}  {jax_loss:.6f}")

trained = xnorm_torch.from_jax(state)
gap = max((trained[name] - parameters[name]).abs().max().item() for name in parameters)
print(f"largest difference between the trained parameters: {gap:.1e}")

with torch.no_grad():
    ours = xnorm_torch.rms_norm_gated(inputs, norm.weight, target, backend=backend)
theirs = xnorm_jax.rms_norm_gated(data[0], xnorm_jax.from_torch(norm.weight), data[1], backend=backend)
print(f"the same bits from the same inputs: {torch.equal(ours, xnorm_torch.from_jax(theirs))}")
