"""Tiny mixtures of experts from transformers, and modules of experts alone."""

import torch
import transformers
from torch import nn
from transformers.integrations.moe import use_experts_implementation

EXPERTS, CHOSEN, WIDTH, HIDDEN = 4, 2, 16, 8

SIZES = {
    "vocab_size": 32,
    "hidden_size": WIDTH,
    "intermediate_size": HIDDEN,
    "num_hidden_layers": 1,
    "num_attention_heads": 2,
    "num_key_value_heads": 2,
    "num_experts_per_tok": CHOSEN,
    "initializer_range": 0.3,
    **dict.fromkeys(("pad_token_id", "bos_token_id", "eos_token_id")),
}
FAMILIES = {
    "qwen3_moe": {"num_experts": EXPERTS, "moe_intermediate_size": HIDDEN, "norm_topk_prob": True},
    "mixtral": {"num_local_experts": EXPERTS},
    "olmoe": {"num_experts": EXPERTS},
    "gpt_oss": {"num_local_experts": EXPERTS, "head_dim": 8},
    "deepseek_v3": {
        **{"n_routed_experts": EXPERTS, "moe_intermediate_size": HIDDEN, "first_k_dense_replace": 0},
        **{"n_group": 2, "topk_group": 1, "q_lora_rank": 8, "kv_lora_rank": 8},
        **{"qk_rope_head_dim": 4, "qk_nope_head_dim": 4, "v_head_dim": 8},
    },
}


def tiny(family, dtype=torch.float32, device="cpu", **settings):
    torch.manual_seed(0)
    config = transformers.AutoConfig.for_model(family, **SIZES | FAMILIES[family] | settings)
    model = transformers.AutoModelForCausalLM.from_config(config, dtype=dtype, attn_implementation="eager")
    for name, parameter in model.named_parameters():
        if name.endswith("bias"):
            nn.init.normal_(parameter, std=0.3)
    return model.to(device)


def step(model, length=6):
    """The logits, and every parameter's gradient."""
    tokens = (torch.arange(2 * length, device=model.device).view(2, length) * 7) % 32
    logits = model(tokens, use_cache=False).logits
    incoming = (torch.arange(logits.numel()) * 7 % 11 / 4 - 1).view(logits.shape).to(logits)
    names, parameters = zip(*model.named_parameters(), strict=True)
    return {
        "logits": logits,
        **dict(zip(names, torch.autograd.grad(logits, parameters, incoming), strict=True)),
    }


def experts(activation=None, implementation="grouped_mm", hidden=HIDDEN, loop=None, **layout):
    """With expert parallelism switched on, so that ids may be past the last expert."""

    @use_experts_implementation(**layout)
    class Experts(nn.Module):
        def __init__(self, config):
            super().__init__()
            self.num_experts, self.act_fn = EXPERTS, activation or nn.SiLU()
            first = ("gate_up_proj", 2 * hidden) if layout.get("has_gate", True) else ("up_proj", hidden)
            for name, after, before in ((*first, WIDTH), ("down_proj", WIDTH, hidden)):
                shape = (before, after) if layout.get("is_transposed") else (after, before)
                setattr(self, name, nn.Parameter(0.3 * torch.randn(EXPERTS, *shape)))
                if layout.get("has_bias"):
                    setattr(self, f"{name}_bias", nn.Parameter(torch.randn(EXPERTS, after)))

        def forward(self, hidden_states, top_k_index, top_k_weights):
            return (loop or one_by_one)(self, hidden_states, top_k_index, top_k_weights)

        def _apply_post_expert_norm(self, y, ids):
            return self.act_fn(y) * (ids[:, None] + 1)

    torch.manual_seed(0)
    module = Experts(transformers.PretrainedConfig(experts_implementation=implementation))
    module._is_expert_parallel = True
    return module


def one_by_one(module, x, ids, weights):
    """The definition: every expert runs on every token, and most of the results count for nothing."""

    def project(name, rows, expert):
        matrix = getattr(module, name)[expert]
        y = rows @ (matrix if module.is_transposed else matrix.T)
        return y + getattr(module, f"{name}_bias")[expert] if module.has_bias else y

    total = 0
    for expert in range(module.num_experts):
        h = project("gate_up_proj" if module.has_gate else "up_proj", x, expert)
        y = project("down_proj", module._apply_gate(h) if module.has_gate else module.act_fn(h), expert)
        if getattr(module, "has_post_expert_norm", False):
            y = module._apply_post_expert_norm(y, torch.full_like(ids[:, 0], expert))
        total = total + y * (weights * (ids == expert)).sum(1, keepdim=True)
    return total.to(x.dtype)


def routed(dtype=torch.float32, device="cpu"):
    """Expert 2 gets no token, one token has an id twice, and one has only another device's experts."""
    ids = torch.tensor([[3, 0], [1, 1], [EXPERTS, 3], [EXPERTS, EXPERTS], [0, 3], [1, EXPERTS], [3, 1]])
    generator = torch.Generator().manual_seed(1)
    x, weights = (torch.randn(len(ids), n, generator=generator).to(device, dtype) for n in (WIDTH, CHOSEN))
    return x.requires_grad_(), ids.to(device), weights.requires_grad_()


def experts_step(module, call=None):
    x, ids, weights = routed(module.down_proj.dtype, module.down_proj.device)
    y = (module if call is None else call)(x, ids, weights)
    incoming = (torch.arange(y.numel()) * 7 % 11 / 4 - 1).view(y.shape).to(y)
    names, inputs = zip(("x", x), ("weights", weights), *module.named_parameters(), strict=True)
    return {"y": y, **dict(zip(names, torch.autograd.grad(y, inputs, incoming), strict=True))}
