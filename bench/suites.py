"""The suites: which workloads each one measures, with which contenders, against which targets."""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field

from bench.workloads import Workload

OURS = ("xnorm-torch", "xnorm-jax")
PEERS = ("eager", "compile", "liger", "fla", "xla")
TRANSFORMED = (
    "xnorm-torch+compile",
    "xnorm-torch+vmap",
    "xnorm-jax+vmap",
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
    targets: Mapping[str, tuple[int, ...]] = field(default_factory=dict)  # % of copy speed: forward, train
    modes: tuple[str, ...] = ("forward", "train")
    budget: float = 0.02  # seconds of device time for one cell


TABLE = {
    "rms-16384x4096": (97, 94),
    "rms-524288x128": (97, 94),
    "rms-12288x5120": (97, 94),
    "rms-4096x16384": (95, 90),
    "rms-512x131072": (75, 62),
    "layer-65536x768": (97, 92),
    "layer-8192x8192": (95, 90),
    "gate_rms-12288x5120": (97, 94),
    "gate_rms-8192x8192-g1024": (97, 94),
    "rms_gate-524288x128": (97, 94),
    "add_rms-8192x7168": (97, 94),
    "add_rms-16384x4096-fp8": (95,),
    "layer-8192x8192-int8": (80,),
    "gate_rms-12288x5120-fp8-q128": (85,),
    "geglu-4096x14336": (99, 99),
    "swiglu-4096x11008": (100, 100),
    "swiglu-4096x11008-fp8": (85,),
}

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
WIDTHS = dict.fromkeys(_ALIGNED, (90, 85)) | dict.fromkeys(_UNALIGNED, (70, 70))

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
    "table": Suite("common workloads, beside the peers", OURS + PEERS, {"device": list(TABLE)}, TABLE),
    "widths": Suite(
        "widths from 64 to 16384, groups, odd widths and dtypes",
        ("xnorm-torch",),
        {"device": list(WIDTHS)},
        WIDTHS,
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
        "torch.compile, vmap and a one-device mesh, against the plain call",
        OURS + TRANSFORMED,
        {"device": ["rms-16384x4096", "gate_rms-12288x5120", "add_rms-8192x7168", "swiglu-4096x11008"]},
    ),
}
