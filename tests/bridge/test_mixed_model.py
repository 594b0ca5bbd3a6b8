"""The mixed example trains as the same model does in plain PyTorch."""

import jax
import torch
import torch.nn.functional as F

from examples.mixed_model import WIDTH, MixedModel, train


class PlainModel(torch.nn.Module):
    """The example's model in PyTorch's own ops, from a copy of its parameters."""

    def __init__(self, mixed):
        super().__init__()
        self.weights = torch.nn.ParameterDict(
            {name.replace(".", "/"): weight.detach().clone() for name, weight in mixed.named_parameters()}
        )

    def forward(self, inputs):
        w = self.weights
        x, z = F.linear(inputs, w["project/weight"], w["project/bias"]).chunk(2, dim=-1)
        h = F.layer_norm(x, (WIDTH,), w["norm/weight"], w["norm/bias"], eps=1e-5) * F.silu(z)
        x, z = (h @ w["head_params/project/kernel"] + w["head_params/project/bias"]).chunk(2, dim=-1)
        h = F.rms_norm(x, (WIDTH,), w["head_params/scale"], eps=1e-6) * F.silu(z)
        return h @ w["head_params/out/kernel"] + w["head_params/out/bias"]


def test_losses_follow_those_of_one_framework(device):
    torch.manual_seed(0)
    mixed = MixedModel(device)
    expected = list(train(PlainModel(mixed), device, steps=40))
    with jax.default_matmul_precision("highest"):  # on a GPU, JAX's default is TF32 and PyTorch's is not
        losses = list(train(mixed, device, steps=40))
    torch.testing.assert_close(torch.tensor(losses), torch.tensor(expected))
    assert losses[-1] < losses[0] / 2
