"""Import jax-triton without its two side effects. This is the one place that reaches into Triton for it."""

from __future__ import annotations

import functools
import os
from typing import Any


@functools.cache
def load() -> Any:
    # jax-triton 0.4 imports this constant of Triton 3.7. On 3.6, which torch 2.11 pins, it would quietly
    # drop its NVIDIA backend. Only tensor descriptors use the value, and the kernels have none.
    try:
        from triton.backends.nvidia import driver

        vars(driver).setdefault("TMA_TF32", 11)
    except ImportError:  # a build of Triton for AMD alone
        pass

    cache = os.environ.get("TRITON_CACHE_DIR")  # importing jax-triton deletes it
    try:
        import jax_triton
    finally:
        if cache is not None:
            os.environ["TRITON_CACHE_DIR"] = cache
    return jax_triton
