"""xnorm for PyTorch."""
