"""The suites: which workloads each one measures, and with which contenders."""

from __future__ import annotations

import re
from collections.abc import Iterable
from dataclasses import dataclass

from bench.workloads import Workload

OURS = ("xnorm-torch", "xnorm-jax")
PEERS = ("eager", "compile", "liger", "fla", "xla")
TRANSFORMED = (
    "xnorm-torch+compile",
    "xnorm-torch+vmap",
    "xnorm-jax+vmap",
    "xnorm-jax+tokens",
    "xnorm-jax+mesh",
    "xnorm-jax+automesh",
)
CONTENDERS = (*OURS, *PEERS, *TRANSFORMED, "xnorm-torch+cupti")  # the last is PyTorch under JAX's timer


@dataclass(frozen=True)
class Cell:
    """One figure of a report."""

    workload: Workload
    contender: str
    mode: str  # "forward", or "train" for forward plus backward
    probe: str  # "device", "host", "compile" or "memory"


@dataclass(frozen=True)
class Suite:
    summary: str
    contenders: tuple[str, ...]
    workloads: dict[str, list[str]]  # by probe
    modes: tuple[str, ...] = ("forward", "train")
    budget: float = 0.02  # seconds of device time for one cell


# Each workload of the steps, with the other sizes at which it is timed. The widest have fewer tokens or
# heads, so that none needs more memory than the table's.
_HEADS = ("4x4096x32x64", "4x4096x32x80", "4x4096x32x96", "4x4096x16x256")
_ROWS = ("4x4096x1152", "4x4096x1536", "4x4096x2560", "4x2048x4096", "4x2048x5120")
_OTHER_SIZES = {
    "layer_mod-4x4096x3072": ("4x4096x1152", "4x4096x1536", "4x4096x4096", "4x2048x5120"),
    "scale_add_layer_mod-4x4096x3072": _ROWS,
    "rms_rope-4x4096x32x128": (*_HEADS, "4x4096x8x128", "4x4096x16x256-r64"),
    "rms_rope-4x4096x32x128-neighbours-tfp32": ("4x4096x32x64", "4x4096x32x96"),
    "rope-4x4096x32x128": (*_HEADS, "4x4096x8x128", "4x4096x32x128-r64-neighbours"),
    "rms_add_rms-4x4096x3072": ("4x4096x1152", "4x4096x2560", "4x2048x5120"),
    "dropout_add_layer-4x4096x3072": ("4x4096x1536", "4x4096x2560", "4x2048x4096"),
    "l2-4x4096x32x128": ("4x4096x32x64", "4x4096x32x96", "4x4096x16x256"),
    "bias_gelu-4x4096x4096": ("4x4096x1152", "4x1024x14336"),
    "oss_glu-4x4096x3072": ("4x4096x2880", "4x1024x14336"),
}
STEPS = list(_OTHER_SIZES)
STEP_WIDTHS = [
    re.sub(r"-[\dx]+", f"-{size}", name, count=1) for name, sizes in _OTHER_SIZES.items() for size in sizes
]

NORMS_AND_GLUS = [
    *("rms-16384x4096", "rms-524288x128", "rms-12288x5120", "rms-4096x16384", "rms-512x131072"),
    *("layer-65536x768", "layer-8192x8192"),
    *("gate_rms-12288x5120", "gate_rms-8192x8192-g1024", "rms_gate-524288x128"),
    "add_rms-8192x7168",
    *("add_rms-16384x4096-fp8", "layer-8192x8192-int8", "gate_rms-12288x5120-fp8-q128"),
    *("geglu-4096x14336", "swiglu-4096x11008", "swiglu-4096x11008-fp8"),
]
TABLE = NORMS_AND_GLUS + STEPS

SWEPT_OPS = ("rms", "layer", "gate_rms", "add_rms")
# Models' widths, and the first width past each power of two, where a padded block is emptiest.
SWEPT_WIDTHS = (
    *range(64, 1025, 64),
    *(1088, 1152, 1280, 1408, 1536, 1600, 1792, 2048, 2112, 2304, 2560, 2880, 3072, 3328, 3584, 3840),
    *(4096, 4160, 4608, 5120, 5376, 5632, 6144, 6656, 7168, 7680, 8192, 8256, 9216, 10240, 11008, 11520),
    *(12288, 12800, 13312, 13824, 14336, 15360, 16000, 16384),
)


def _sweep(ops: Iterable[str], widths: Iterable[int], suffix: str = "") -> list[str]:
    """As many elements at each width as the table's workloads have."""
    return [f"{op}-{2**26 // width}x{width}{suffix}" for op in ops for width in widths]


_ALIGNED = [
    *_sweep(SWEPT_OPS, SWEPT_WIDTHS),
    *(name for group in (80, 96, 192) for name in _sweep(("layer", "gate_rms"), [3840], f"-g{group}")),
    *(
        name
        for dtypes in ("-fp16", "-fp32", "-wfp32")
        for name in _sweep(("layer", "gate_rms"), (768, 1024, 4096, 5120, 12288), dtypes)
    ),
    *(
        name
        for dtypes in ("", "-fp16", "-fp32", "-wfp32")
        for name in _sweep(["rms_gate"], (1024, 4096, 9216, 13312, 16384), dtypes)
    ),
]
_UNALIGNED = _sweep(SWEPT_OPS, (250, 1001, 4097, 4100, 7001, 8191, 10002, 14001))

_FEW_ROWS = [
    f"{op}-{rows}x{width}"
    for op, width in (("rms", 4096), ("gate_rms", 5120), ("add_rms", 7168))
    for rows in (1, 16, 128, 512, 2048)
]
_FIRST_CALLS = [
    *("rms-64x2048", "layer-64x768", "gate_rms-64x5120", "add_rms-64x16384", "layer-64x131072"),
    *("gate_rms-64x13312", "gate_rms-64x14001"),  # among the longest kernels
]

SUITES = {
    "table": Suite("common workloads, beside the peers", OURS + PEERS, {"device": TABLE}),
    "steps": Suite("the table's modulation, rope, dropout and activations", OURS + PEERS, {"device": STEPS}),
    "step-widths": Suite(
        "those steps at other widths and head sizes", OURS, {"device": STEP_WIDTHS}, budget=0.01
    ),
    "widths": Suite(
        "widths from 64 to 16384, groups, odd widths and dtypes",
        ("xnorm-torch",),
        {"device": _ALIGNED + _UNALIGNED},
        budget=0.01,
    ),
    "rows": Suite("1 to 2048 rows", OURS + PEERS, {"device": [*_FEW_ROWS, "rms-4x1048576"]}, budget=0.01),
    "host": Suite(
        "host time of an eager call, and the compile time of a first call",
        (*OURS, "eager", "liger", "fla", "xla"),
        {"host": ["rms-8x4096", "gate_rms-8x4096", "add_rms-8x4096"], "compile": _FIRST_CALLS},
    ),
    "memory": Suite(
        "peak memory beyond inputs and outputs, without gradients",
        OURS,
        {"memory": [*TABLE, "layer-4x16777216-fp8"]},
        modes=("forward",),
    ),
    "transforms": Suite(
        "torch.compile, vmap over batches or tokens, and a one-device mesh, against the plain call",
        OURS + TRANSFORMED,
        {"device": ["rms-16384x4096", "gate_rms-12288x5120", "add_rms-8192x7168", "swiglu-4096x11008"]},
    ),
}
