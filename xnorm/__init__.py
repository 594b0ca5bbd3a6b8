"""The framework-free core of xnorm. Use `xnorm_torch` or `xnorm_jax` to run the ops."""

from xnorm._options import Dropout, Rope
from xnorm._quant import Quant, Quantized

__version__ = "0.2.0"
__all__ = ["Dropout", "Quant", "Quantized", "Rope"]
