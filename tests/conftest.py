"""Process-wide test set-up. It runs before either framework starts a backend."""

import gc
import os

import pytest

os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")
os.environ.setdefault("JAX_NUM_CPU_DEVICES", "4")


def pytest_collection_modifyitems(items):
    import torch

    gc.freeze()  # or the collector walks both frameworks again and again while Triton compiles
    if not torch.cuda.is_available():
        for item in items:
            if item.get_closest_marker("gpu"):
                item.add_marker(pytest.mark.skip(reason="needs a GPU"))
