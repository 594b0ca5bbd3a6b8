"""JAX arrays and functions in PyTorch. JAX is imported at the first call."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any

import torch

from xnorm._interop import Bridge, connect


def from_jax(tree: Any, *, copy: bool | None = None) -> Any:
    """Turn JAX arrays into tensors on the same memory.

    The tensors are ready on the current stream, and JAX does not reuse their memory before PyTorch's queued
    work is done with it. Do not write to one while JAX still uses its array. No gradient flows back: for
    that, see `wrap_jax`.

    Args:
        tree: An array, or any nesting of dicts, lists, tuples, named tuples and JAX pytree nodes. Leaves that
            are not JAX arrays are left alone.
        copy: `True` gives tensors with memory of their own. `None` and `False` share, which always works.
    """
    return _bridge().tree_to_torch(tree, copy)


def wrap_jax(fn: Callable[..., Any]) -> Callable[..., Any]:
    """Turn a JAX function into a PyTorch function that `backward()` flows through.

    Arguments and results nest as in `from_jax`. Tensors reach `fn` as arrays on the same memory, and JAX or
    NumPy arrays pass through with no gradient. Every other argument is a hashable constant. `fn` is jitted,
    once for each set of shapes, dtypes and constants.
    """
    if not callable(fn):
        raise TypeError(f"fn is a {type(fn).__name__}; expected a function")
    bridge = _bridge()
    from xnorm_torch._bridge.function import wrap

    return wrap(bridge, fn)


@functools.cache
def _bridge() -> Bridge:
    try:
        import jax.experimental.buffer_callback
    except ModuleNotFoundError as error:
        raise ImportError("from_jax and wrap_jax need JAX, which is not installed") from error
    return connect(torch, jax)
