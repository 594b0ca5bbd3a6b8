"""Blocks from transformers, timm and diffusers, as a training step in PyTorch."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional
from torch.profiler import ProfilerActivity, profile

import xnorm_torch
from bench import fp8_blocks
from bench.block_sizes import DEPTH, TEXT_TOKENS, Block

GPU = torch.cuda.is_available()


class Stack(nn.Module):
    def __init__(self, blocks: Any) -> None:
        super().__init__()
        self.blocks = nn.ModuleList(blocks)

    def forward(self, x: Tensor, **context: Any) -> Tensor:
        for block in self.blocks:
            x = block(x, **context)
        return x


def _causal(module: Any, q: Tensor, k: Tensor, v: Tensor, mask: Any, scaling: float, **_: Any) -> Any:
    """transformers' own would build a mask and repeat the keys under `torch.compile`."""
    out = functional.scaled_dot_product_attention(q, k, v, is_causal=True, scale=scaling, enable_gqa=True)
    return out.transpose(1, 2), None


def _decoder(block: Block, x: Tensor, liger: bool) -> tuple[Stack, dict[str, Any]]:
    import transformers

    transformers.AttentionInterface.register("causal", _causal)
    sizes = {"hidden_size": block.width, "intermediate_size": block.mlp, "head_dim": block.head_size}
    sizes |= {"num_attention_heads": block.heads, "num_key_value_heads": block.kv_heads}
    if block.experts[0]:
        sizes["num_experts"], sizes["num_experts_per_tok"] = block.experts
        sizes["moe_intermediate_size"] = block.mlp
    config = transformers.AutoConfig.for_model(block.family, num_hidden_layers=DEPTH, vocab_size=64, **sizes)
    model = transformers.AutoModel.from_config(config, dtype=x.dtype, attn_implementation="causal")
    if liger:
        from liger_kernel import transformers as patches

        getattr(patches, f"apply_liger_kernel_to_{block.family}")(
            model=model, fused_linear_cross_entropy=False
        )
    kind = config.layer_types[:1] if block.family == "gemma3_text" else []
    tables = model.rotary_emb(x.detach(), torch.arange(x.shape[1])[None], *kind)
    return Stack(model.layers), {"position_embeddings": tables}


def _dinov2(block: Block, x: Tensor) -> tuple[Stack, dict[str, Any]]:
    from timm.models.vision_transformer import Block as Layer

    options = {"mlp_ratio": block.mlp / block.width, "qkv_bias": True, "init_values": 0.1}
    return Stack(Layer(block.width, block.heads, **options) for _ in range(DEPTH)).to(x.dtype), {}


def _wan(block: Block, x: Tensor) -> tuple[Stack, dict[str, Any]]:
    from diffusers.models.transformers.transformer_wan import WanTransformerBlock as Layer

    stack = Stack(Layer(block.width, block.mlp, block.heads, cross_attn_norm=True) for _ in range(DEPTH))
    for name, parameter in stack.named_parameters():
        if "scale_shift_table" not in name and ".norm2." not in name:  # diffusers keeps those in fp32
            parameter.data = parameter.data.to(x.dtype)
    angles = torch.rand(1, x.shape[1], 1, block.head_size // 2).repeat_interleave(2, -1)
    return stack, {
        "encoder_hidden_states": torch.randn(len(x), TEXT_TOKENS, block.width, dtype=x.dtype),
        "temb": torch.randn(len(x), 6, block.width, dtype=x.dtype),
        "rotary_emb": (angles.cos(), angles.sin()),
    }


class Step:
    def __init__(self, block: Block, contender: str) -> None:
        torch.manual_seed(0)
        with torch.device("cuda" if GPU else "cpu"):
            x, dy = torch.randn(2, *block.batch, block.width, dtype=torch.bfloat16)
            if block.in_transformers:
                stack, context = _decoder(block, x, contender == "liger")
            else:
                stack, context = (_wan if block.family == "wan" else _dinov2)(block, x)
        trained = [x.requires_grad_(), *stack.parameters()]
        model: Callable[..., Tensor] = stack
        if contender == "patch":
            xnorm_torch.patch(stack)
        elif contender in ("compile", "xnorm"):
            model = torch.compile(stack, backend="xnorm" if contender == "xnorm" else "inductor")
        elif contender in fp8_blocks.CONTENDERS:
            model = fp8_blocks.compiled(stack, contender)
        self._run = lambda: torch.autograd.grad(model(x, **context), trained, dy)

    def run(self) -> None:
        self._run()
        if GPU:
            torch.cuda.synchronize()
            torch.cuda.empty_cache()

    def kernels(self, steps: int) -> list[tuple[str, float]]:
        """The name and the milliseconds of each."""
        with profile(activities=[ProfilerActivity.CUDA], acc_events=True) as seen:
            for _ in range(steps):
                self._run()
            torch.cuda.synchronize()
        return [(e.name, e.device_time / 1e3) for e in seen.events() if e.device_type.name == "CUDA"]

    def peak_bytes(self) -> int:
        """Beyond the parameters and the inputs."""
        torch.cuda.reset_peak_memory_stats()
        self.run()
        return torch.cuda.max_memory_allocated() - torch.cuda.memory_allocated()
