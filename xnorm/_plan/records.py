"""What a plan is made of."""

from __future__ import annotations

from typing import Any, NamedTuple

from xnorm._plan.form import Array, Form
from xnorm._program import Job, Program
from xnorm._tuning import Tiling


class Slot(NamedTuple):
    """An array, as a kernel takes it. `access` says what it has a value for:

    elements    each column of each row
    columns     each column, the same in all the rows of a batch
    groups      each group of columns of each row, or each row
    scalar      each batch
    """

    name: str
    dtype: str
    access: str
    length: int  # of its last axis
    alignment: int = 16
    strides: tuple[int, ...] = ()  # how many integers locate a batch, a row and a column
    rows_alike: int = 0  # see `Array`
    in_words: bool = False  # whether each two neighbouring columns are aligned as one word


class Kernel(NamedTuple):
    """All that is compiled into a kernel. It holds no number of rows.

    Its arguments are the pointers of its `reads`, its integers, and the pointers of its `writes`. The
    integers are its sizes, and then the strides of each array that has any.
    """

    body: str  # the function in `xnorm._kernels`
    program: Program
    tiling: Tiling
    reads: tuple[Slot, ...]
    writes: tuple[Slot, ...]
    measures: tuple[int, ...] = ()  # of a wide row: the steps whose statistics or sums this launch makes
    shares: tuple[Tiling, ...] = ()  # in `sum_shares`: each gradient's
    joins: tuple[int, ...] = ()  # in `scales`: the rows and columns of the tiles whose maxima it joins

    @property
    def slots(self) -> tuple[Slot, ...]:
        return self.reads + self.writes

    @property
    def size_count(self) -> int:
        return 2 * max(1, len(self.shares))

    @property
    def number_count(self) -> int:
        return self.size_count + sum(sum(slot.strides) for slot in self.slots)

    @property
    def name(self) -> str:
        """As a profile shows it, such as `xnorm_add_rms_norm_bwd`."""
        endings = {"forward": "fwd", "stream": "fwd", "backward": "bwd", "sum_shares": "bwd_sum"}
        words = ["xnorm", *(s.word for s in self.program.steps), endings.get(self.body, f"fwd_{self.body}")]
        if self.measures and self.body != "merge" and all(s.access == "groups" for s in self.writes):
            words.append("measure")
        return "_".join(filter(None, words))

    @property
    def options(self) -> dict[str, Any]:
        """For Triton's compiler."""
        limit = {"maxnreg": self.tiling.registers} if self.tiling.registers else {}
        return {"num_warps": self.tiling.warps, "num_stages": 1, "enable_fp_fusion": False, **limit}


class Launch(NamedTuple):
    """A kernel, and how many programs it takes."""

    kernel: Kernel
    across: int  # programs across one row
    capacity: int  # the most that are of use, if they are persistent; otherwise 0
    strided: tuple[str, ...]  # its arrays that have strides
    more_strips: int = 0  # in each batch, beyond those that its rows make


class Shares(NamedTuple):
    """A scratch array for the terms of a gradient. Those of each of the gradient's rows lie together."""

    slot: Slot
    gradient: Array
    kept: tuple[int, ...]  # the leading axes that the gradient runs along
    tiling: Tiling  # of their sum


class Plan(NamedTuple):
    """A job's launches, in order. There are none if there are no rows, and the outputs are then zero."""

    job: Job
    form: Form
    launches: tuple[Launch, ...]
    given: tuple[Array, ...]  # the caller's arrays, in the caller's order
    lead: int  # which of them the others follow
    fresh: tuple[Array, ...]  # outputs and scratch arrays to allocate
    strided: tuple[tuple[Array, int], ...]  # those whose strides must be looked at, and their places
    shares: tuple[Shares, ...] = ()  # more to allocate, which the last launch adds up
    direct: bool = False  # whether a single strip of programs writes the gradients, with no last launch

    @property
    def dtypes(self) -> dict[str, str]:
        """Of each array to allocate, in the order of `Sizes.allocations`."""
        return {a.name: a.dtype for a in self.fresh} | {s.slot.name: s.slot.dtype for s in self.shares}
