"""A tiling: how a launch cuts up its work."""

from __future__ import annotations

import math
from dataclasses import dataclass, field, replace

from xnorm._program import Pairs

FULL_VECTOR = 8  # 16-bit elements in a thread's widest load, of 16 bytes
HALF_VECTOR = FULL_VECTOR // 2


def ceil_div(a: int, b: int) -> int:
    return -(-a // b)


def power_of_two(at_least: int) -> int:
    return 1 << max(at_least - 1, 0).bit_length()


def vector_of(group: int) -> int:
    """How many 16-bit elements of such a group a thread can load at once, if the arrays are aligned."""
    return math.gcd(group, FULL_VECTOR)


@dataclass(frozen=True)
class Tiling:
    """How a launch cuts up `[rows, groups, columns]`. It holds no row count: it keys compiled kernels."""

    # The tile. All of it but `rows` is the order, which sets a row's bits.
    width: int
    group: int  # columns per group
    chunk: int  # columns of each group that a program loads at once
    chunks: int = 1  # how many times it does so
    rows: int = 1  # per tile
    groups: int = 1  # per tile
    warps: int = 4

    # The rest of the schedule.
    persistent: bool = False  # each program takes many tiles
    per_core: int = field(default=0, repr=False, compare=False)  # how many persistent programs
    registers: int = 0  # per thread at most; 0 leaves it to the compiler
    stages: int = 1  # more than 1 has loops prefetch through shared memory
    prefetch: int = 0  # columns per request to prefetch a later tile into the L2; 0 for none
    ahead: int = 0  # how many strips later that is; a persistent program prefetches its own next one
    early: bool = False  # load the weight and bias with the row, and not only when the norm is known
    lean: bool = False  # keep a tile's bf16 inputs in registers and work on them twice, not its fp32 terms
    revisits: bool = False  # the launch sweeps its columns more than once
    kept: int = 0  # so many of the last chunks then stay in registers, and are read only once
    row_run: int = 1  # so many neighbouring rows of a tile go to one thread; see `tile.lanes`
    reverse: bool = False  # run the programs last first, to meet what the launch before left in the L2

    # The device.
    sm: int = 0  # the NVIDIA architecture, such as 90; 0 for any other device
    casts_to_fp8: bool = True  # whether its cast rounds to even and keeps a NaN
    warp: int = 32  # threads

    # Where dynamic scales lie: on the tile's "groups" or rows, on "runs" within a chunk, or on the groups of
    # `regrouped`.
    scales: str = "groups"
    regrouped: Tiling | None = None

    # The arrays' layout.
    unit: int = 16  # every stride is a multiple of this many elements
    batched: bool = False
    few_rows: bool = True  # whether their number fits 32 bits
    pairs: Pairs | None = None  # the columns that a step needs together

    @property
    def ptx(self) -> bool:
        """Whether NVIDIA's assembly may be used."""
        return self.sm > 0

    @property
    def pair_run(self) -> int:
        """The lanes from a column to its partner: as many as one load can take from either side."""
        assert self.pairs is not None
        head, _, distance = self.pairs
        return 1 if head % 2 else math.gcd(distance, head // 2, FULL_VECTOR)

    def table_run(self, length: int, every: int) -> int:
        """The neighbouring values that a thread can load of a table, if each serves `every` lanes."""
        assert self.pairs is not None
        lanes = math.gcd(self.pair_run if self.deals_pairs else self.vector, self.pairs.head, self.chunk)
        return math.gcd(max(lanes // every, 1), length)

    @property
    def deals_pairs(self) -> bool:
        """Whether the lanes hold the columns in another order than memory does."""
        return self.pairs is not None and self.pairs.distance > self.pair_run

    @property
    def unpaired(self) -> Tiling:
        return replace(self, pairs=None)

    @property
    def size(self) -> int:
        """Lanes in a tile, idle ones included."""
        return self.rows * self.groups * self.chunks * self.chunk

    @property
    def row_groups(self) -> int:
        return self.width // self.group

    @property
    def blocks(self) -> int:
        """Tiles across a row's groups."""
        return ceil_div(self.row_groups, self.groups)

    @property
    def pieces(self) -> int:
        """Programs across one group."""
        return ceil_div(self.group, self.chunks * self.chunk)

    @property
    def across(self) -> int:
        """Programs across one row."""
        return self.blocks * self.pieces

    @property
    def piece_lanes(self) -> int:
        return power_of_two(self.pieces)

    @property
    def prefetch_lanes(self) -> int:
        return power_of_two(ceil_div(self.chunks * self.chunk, self.prefetch))

    @property
    def vector(self) -> int:
        return vector_of(self.group)

    @property
    def threads_span_rows(self) -> bool:
        return self.groups * self.chunk < self.warp * self.warps * self.vector

    @property
    def spare_columns(self) -> bool:
        return self.group % (self.chunks * self.chunk) != 0

    @property
    def spare_groups(self) -> bool:
        return self.row_groups % self.groups != 0

    @property
    def unsplit(self) -> Tiling:
        """The same, with one program per group."""
        return replace(self, chunks=self.chunks * self.pieces)

    @property
    def whole_rows(self) -> Tiling:
        """The same, with one program per row."""
        return replace(self.unsplit, groups=self.row_groups)
