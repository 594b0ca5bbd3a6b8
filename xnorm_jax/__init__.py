"""xnorm for JAX."""
