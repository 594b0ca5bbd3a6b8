"""Training in fp8: `convert` for a model's linear layers, and `linear` for one call."""

from xnorm_torch.fp8._convert import convert
from xnorm_torch.fp8._linear import linear

__all__ = ["convert", "linear"]
