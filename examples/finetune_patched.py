"""Fine-tunes a small patched Llama to count, then loads the result as a stock model.

For a real model, replace `from_config(...)` with `from_pretrained(name)`. Needs `transformers`.
"""

import tempfile

import torch
from transformers import AutoModelForCausalLM, LlamaConfig

import xnorm_torch

torch.manual_seed(0)
device = "cuda" if torch.cuda.is_available() else "cpu"
config = LlamaConfig(
    vocab_size=64, hidden_size=64, intermediate_size=128, num_hidden_layers=2, num_attention_heads=4
)
model = AutoModelForCausalLM.from_config(config).to(device)

print(xnorm_torch.patch(model))  # the only line that differs from ordinary training

optimizer = torch.optim.AdamW(model.parameters(), lr=5e-3)
for step in range(41):
    tokens = ((torch.randint(64, (8, 1)) + torch.arange(16)) % 64).to(device)
    with torch.autocast(device, torch.bfloat16, enabled=device == "cuda"):
        loss = model(tokens, labels=tokens).loss
    loss.backward()
    optimizer.step()
    optimizer.zero_grad()
    if step % 10 == 0:
        print(f"step {step:2}: loss {loss.item():.3f}")

with tempfile.TemporaryDirectory() as folder:
    model.save_pretrained(folder)
    stock = AutoModelForCausalLM.from_pretrained(folder).to(device)
    counted = stock.generate(torch.tensor([[10, 11]], device=device), max_new_tokens=6)[0].tolist()

print("the saved model, without xnorm, counts:", counted)
assert counted == list(range(10, 18))
