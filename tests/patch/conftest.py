import pytest
import torch

from xnorm_torch._patch import swaps


@pytest.fixture(autouse=True)
def _seed():
    torch.manual_seed(0)


@pytest.fixture
def calls(monkeypatch):
    """The backend of each call that a swap makes to one of xnorm's ops. The probes' are left out."""
    seen = []

    def spy(op):
        def call(*args, backend, **options):
            if backend != "native":
                seen.append(backend)
            return op(*args, backend=backend, **options)

        return call

    for name in ("rms_norm", "layer_norm", "rms_norm_gated", "layer_norm_gated", "swiglu", "geglu"):
        monkeypatch.setattr(swaps, name, spy(getattr(swaps, name)))
    return seen
