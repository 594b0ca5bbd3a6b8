"""Compile a kernel for a device, which need not be present.

Triton's own dispatch looks at every argument on every call, and specialises on row counts. A plan already
knows the types and alignments, so they go to the compiler directly.
"""

from __future__ import annotations

import functools
import threading
from typing import Any

import triton
from triton.backends.compiler import GPUTarget
from triton.compiler import ASTSource

from xnorm._constants import Constants
from xnorm._dtypes import NUMBERS
from xnorm._kernels import OUTPUTS, entry, view_of
from xnorm._plan import Kernel, Slot
from xnorm._tuning import Device

TRITON_TYPES = {
    "float32": "fp32",
    "float16": "fp16",
    "bfloat16": "bf16",
    "int64": "i64",
    "int32": "i32",
    "uint8": "u8",
    "int8": "i8",
    "float8_e4m3fn": "fp8e4nv",
    "float8_e5m2": "fp8e5",
    "float8_e4m3fnuz": "fp8e4b8",
}

# The interpreter patches `triton.language` while it runs, so nothing may compile at the same time.
LANGUAGE_LOCK = threading.RLock()


def constants(kernel: Kernel) -> dict[str, Any]:
    """The entry's arguments that are known when it is compiled."""
    unused = dict.fromkeys(OUTPUTS[len(kernel.writes) :])
    return {**unused, "op": Constants(view_of(kernel)), "tiling": Constants(kernel.tiling)}


@functools.cache  # a kernel holds no row count, so there are few
def compile_kernel(kernel: Kernel, device: Device, ordinal: int = 0) -> Any:
    """Triton's `CompiledKernel`. Each GPU (`ordinal`) gets its own, which loads onto it."""
    fixed = constants(kernel)
    signature = {
        "inputs": tuple(map(_type, kernel.reads)),
        "numbers": ("i64",) * kernel.number_count,
        **dict(zip(OUTPUTS, map(_type, kernel.writes), strict=False)),
        **dict.fromkeys(fixed, "constexpr"),
    }
    paths = [(0, place) for place in range(len(kernel.reads))] + [(2 + n,) for n in range(len(kernel.writes))]
    hints = {
        path: [["tt.divisibility", slot.alignment]]
        for path, slot in zip(paths, kernel.slots, strict=True)
        if slot.dtype not in NUMBERS
    }
    with LANGUAGE_LOCK:
        source = ASTSource(entry, signature, fixed, hints)
        return triton.compile(source, GPUTarget(device.vendor, device.arch, device.warp), kernel.options)


def _type(slot: Slot) -> str:
    return TRITON_TYPES[NUMBERS[slot.dtype]] if slot.dtype in NUMBERS else f"*{TRITON_TYPES[slot.dtype]}"
