"""Tests of the bridge between PyTorch and JAX."""
