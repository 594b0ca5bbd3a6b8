"""A Llama MLP block served in fp8: each matmul's input comes quantised out of the kernel before it."""

import torch

import xnorm_torch
from xnorm import Quant

TOKENS, WIDTH, HIDDEN = 64, 256, 704
FP8 = Quant("float8_e4m3fn")  # one scale per token
on_gpu = torch.cuda.is_available() and torch.cuda.get_device_capability() >= (8, 9)
device = "cuda" if on_gpu else "cpu"


def quantise_weight(weight):
    scale = weight.float().abs().amax(1, keepdim=True) / 448
    return (weight / scale).to(torch.float8_e4m3fn), scale


def linear(q, weight):
    values, scale = weight
    if on_gpu:
        return torch._scaled_mm(q.values, values.T, q.scale, scale.T, out_dtype=torch.bfloat16)
    return ((q.values.float() * q.scale) @ (values.float() * scale).T).bfloat16()


def block(x, residual, norm_weight, gate_up, down):
    q, residual = xnorm_torch.add_rms_norm(x, residual, norm_weight, quant=FP8)
    return linear(xnorm_torch.swiglu(linear(q, gate_up), quant=FP8), down), residual


torch.manual_seed(0)
x, residual = torch.randn(2, TOKENS, WIDTH, device=device, dtype=torch.bfloat16)
norm_weight = torch.ones(WIDTH, device=device, dtype=torch.bfloat16)
gate_up = torch.randn(2 * HIDDEN, WIDTH, device=device, dtype=torch.bfloat16) / WIDTH**0.5
down = torch.randn(WIDTH, HIDDEN, device=device, dtype=torch.bfloat16) / HIDDEN**0.5

y, _ = block(x, residual, norm_weight, quantise_weight(gate_up), quantise_weight(down))
in_bf16 = xnorm_torch.swiglu(xnorm_torch.rms_norm(x + residual, norm_weight) @ gate_up.T) @ down.T
error = (y - in_bf16).float().norm() / in_bf16.float().norm()
print(f"fp8 block on {device}: {error:.1%} away from bf16")
assert error < 0.1
