"""Other libraries' names on xnorm's kernels: `mamba`, `aiter`, `trtllm` and `unsloth`."""

from xnorm_torch.compat import aiter, mamba, trtllm, unsloth

__all__ = ["aiter", "mamba", "trtllm", "unsloth"]
