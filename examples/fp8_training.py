"""Trains a small Llama on the bytes of Python's own manual: in bf16, and in each fp8 recipe.

    python examples/fp8_training.py                        # on a GPU
    python examples/fp8_training.py --plot docs/fp8.png    # needs matplotlib
    python examples/fp8_training.py --steps 2 --batch 1    # to try it on a CPU

All three runs start from the same weights, and see the same batches.
"""

import argparse
import math
from pydoc_data.topics import topics

import torch
from torch import nn
from torch.nn import functional

import xnorm_torch

WIDTH, HEAD_SIZE, DEPTH, LENGTH = 256, 64, 3, 128
LAST = 20  # the steps whose losses are averaged at the end

device = "cuda" if torch.cuda.is_available() else "cpu"


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.attention_norm, self.mlp_norm = nn.RMSNorm(WIDTH, 1e-5), nn.RMSNorm(WIDTH, 1e-5)
        self.qkv, self.out = nn.Linear(WIDTH, 3 * WIDTH, bias=False), nn.Linear(WIDTH, WIDTH, bias=False)
        self.up, self.down = nn.Linear(WIDTH, 6 * WIDTH, bias=False), nn.Linear(3 * WIDTH, WIDTH, bias=False)

    def forward(self, x, cos, sin):
        heads = self.qkv(self.attention_norm(x)).unflatten(-1, (-1, HEAD_SIZE)).transpose(1, 2)
        qk, v = heads.split(2 * WIDTH // HEAD_SIZE, 1)
        q, k = (qk * cos + qk.roll(HEAD_SIZE // 2, -1) * sin).to(v.dtype).chunk(2, 1)
        attended = functional.scaled_dot_product_attention(q, k, v, is_causal=True)
        x = x + self.out(attended.transpose(1, 2).flatten(2))
        gate, up = self.up(self.mlp_norm(x)).chunk(2, -1)
        return x + self.down(functional.silu(gate) * up)


class Llama(nn.Module):
    def __init__(self):
        super().__init__()
        self.embedding = nn.Embedding(256, WIDTH)
        self.blocks = nn.ModuleList(Block() for _ in range(DEPTH))
        self.norm, self.head = nn.RMSNorm(WIDTH, 1e-5), nn.Linear(WIDTH, 256, bias=False)
        angles = torch.arange(LENGTH)[:, None] * 10000 ** -(torch.arange(0, HEAD_SIZE, 2) / HEAD_SIZE)
        self.cos = nn.Buffer(torch.cat([angles.cos(), angles.cos()], -1))
        self.sin = nn.Buffer(torch.cat([-angles.sin(), angles.sin()], -1))

    def forward(self, tokens):
        x = self.embedding(tokens)
        for block in self.blocks:
            x = block(x, self.cos, self.sin)
        return self.head(self.norm(x))


def train(recipe, batches):
    """Returns each step's loss."""
    torch.manual_seed(0)
    model = Llama().to(device)
    if recipe != "bf16":
        xnorm_torch.fp8.convert(model, recipe=recipe, exclude=["head"])  # the only line that differs

    optimizer = torch.optim.AdamW(model.parameters(), betas=(0.9, 0.95), weight_decay=0.1, fused=True)
    losses = []
    for step, tokens in enumerate(batches):
        done = (step + 0.5) / len(batches)
        optimizer.param_groups[0]["lr"] = 1e-3 * min(10 * done, 1) * (1 + math.cos(math.pi * done)) / 2
        with torch.autocast(device, torch.bfloat16):
            loss = functional.cross_entropy(model(tokens[:, :-1]).flatten(0, 1), tokens[:, 1:].flatten())
        loss.backward()
        nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        optimizer.zero_grad()
        losses.append(loss.detach())
    return torch.stack(losses).cpu()


def plot(losses, path):
    from matplotlib.figure import Figure

    figure = Figure(figsize=(7, 3.6), layout="constrained")
    panel = figure.subplots()
    for (name, values), width in zip(losses.items(), (2.4, 1.4, 0.7), strict=True):
        panel.plot(values.numpy(), linewidth=width, label=f"{name}: ends at {values[-LAST:].mean():.3f}")
    panel.set(xlabel="step", ylabel="loss, nats per byte", title="A small Llama on Python's manual")
    panel.legend()
    figure.savefig(path, dpi=120)


parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
parser.add_argument("--steps", type=int, default=300)
parser.add_argument("--batch", type=int, default=32, help=f"sequences of {LENGTH} bytes")
parser.add_argument("--plot", metavar="PNG", help="draw the losses in this file")
args = parser.parse_args()
if min(args.steps, args.batch) < 1:
    parser.error("--steps and --batch must be at least 1")

text = torch.tensor([*"\n".join(topics.values()).encode()])
torch.manual_seed(0)
starts = torch.randint(len(text) - LENGTH, (args.steps, args.batch, 1))
batches = text[starts + torch.arange(LENGTH + 1)].to(device)

losses = {}
for name in ("bf16", "rowwise", "blockwise"):
    losses[name] = train(name, batches)
    last, in_bf16 = losses[name][-LAST:].mean(), losses["bf16"][-LAST:].mean()
    print(f"{name:9}  first loss {losses[name][0]:.4f}  last {last:.4f}  {last / in_bf16 - 1:+.2%} from bf16")
if args.plot:
    plot(losses, args.plot)
