"""PyTorch tensors and functions in JAX. PyTorch is imported at the first call."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any

import jax.experimental.buffer_callback

from xnorm._interop import Bridge, connect


def from_torch(tree: Any, *, copy: bool | None = None) -> Any:
    """Turn tensors into JAX arrays, on the same memory where the layout allows.

    The arrays wait for the work queued on PyTorch's current stream, and PyTorch does not reuse their memory
    before JAX's queued work is done with it. Do not write to a tensor while JAX still uses its array. A
    tensor that requires grad is detached: to keep its gradient, see `xnorm_torch.wrap_jax`.

    Args:
        tree: A tensor, or any nesting of dicts, lists, tuples, named tuples and JAX pytree nodes. Leaves that
            are not tensors are left alone.
        copy: `None` shares if it can and copies if not. `False` shares or raises. `True` copies.
    """
    return _bridge().tree_to_jax(tree, copy)


def wrap_torch(fn: Callable[..., Any], out_type: Any = None) -> Callable[..., Any]:
    """Turn a PyTorch function into a JAX function that works under `jit`, `grad` and `vmap`.

    Arguments and results nest as in `from_torch`. Arrays reach `fn` as tensors on XLA's own buffers and
    stream; every other argument is a hashable constant. Tensors that `fn` closes over get no gradient.

    Args:
        fn: A pure function. The backward pass runs it again, so it must draw no random numbers. It must
            not write to its arguments or keep them.
        out_type: The results as `jax.ShapeDtypeStruct`s, nested as `fn` nests them, or a function from the
            call's arguments to that. By default it is inferred, by running `fn` on the `meta` device.
    """
    if not callable(fn):
        raise TypeError(f"fn is a {type(fn).__name__}; expected a function")
    bridge = _bridge()
    from xnorm_jax._bridge.function import wrap

    return wrap(bridge, fn, out_type)


@functools.cache
def _bridge() -> Bridge:
    try:
        import torch
    except ModuleNotFoundError as error:
        raise ImportError("from_torch and wrap_torch need PyTorch, which is not installed") from error
    return connect(torch, jax)
