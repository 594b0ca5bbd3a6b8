"""The facts about a GPU that tuning depends on."""

from __future__ import annotations

from typing import Any, NamedTuple

# NVIDIA's architectures.
FIRST_WITH_ASYNCHRONOUS_COPIES = 80
FIRST_WITH_FP8 = 89
MEASURED_ARCH = 90  # the forward pass's register limits and prefetches are for this one alone
CORE_THREADS = {75: 1024, 86: 1536, 87: 1536, 89: 1536, 120: 1536, 121: 1536}
USUAL_CORE_THREADS = 2048  # on all other devices


class Device(NamedTuple):
    """`arch` is 90 for sm_90, or a name such as "gfx942"."""

    vendor: str  # "cuda", "hip", or "host" for the interpreter
    arch: Any
    cores: int
    shared_memory: int  # bytes that one program may use
    registers: int = 65536  # per core

    @property
    def warp(self) -> int:
        """The threads that run in step."""
        return 64 if str(self.arch).startswith("gfx9") else 32

    @property
    def threads(self) -> int:
        """How many one core holds at once."""
        return CORE_THREADS.get(self.arch, USUAL_CORE_THREADS)

    @property
    def casts_to_fp8(self) -> bool:
        return self.vendor != "cuda" or self.arch >= FIRST_WITH_FP8

    @property
    def copies_asynchronously(self) -> bool:
        """From memory into shared memory. The interpreter is planned for as if it did."""
        return self.vendor == "host" or (
            self.vendor == "cuda" and self.arch >= FIRST_WITH_ASYNCHRONOUS_COPIES
        )

    @property
    def quant_dtypes(self) -> tuple[str, ...]:
        if self.vendor == "host" or self.arch == "gfx942":
            return ("int8", "float8_e5m2", "float8_e4m3fn", "float8_e4m3fnuz")
        if self.vendor == "cuda" and self.arch < FIRST_WITH_FP8:
            return ("int8", "float8_e5m2")
        return ("int8", "float8_e5m2", "float8_e4m3fn")


# The interpreter gets an H100's tiles, on so few cores that persistent programs loop on small inputs too.
HOST = Device("host", None, cores=2, shared_memory=227 * 1024)
