"""What a step must provide. The steps themselves are in `xnorm._steps`."""

from __future__ import annotations

from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass
from typing import Any, ClassVar, NamedTuple

from xnorm._program.operands import Operand

STEPS: dict[str, type[Step]] = {}  # by class name, as a program's text has them


class Pairs(NamedTuple):
    """Columns that a step needs together: the first `paired` of each head, each with one `distance` away."""

    head: int
    paired: int
    distance: int

    def fit(self, group: int) -> bool:
        """Whether a tile of such groups can hold each pair in neighbouring lanes."""
        if self.head % 2:
            return group == self.head
        return group % (2 if self.distance == 1 else self.head) == 0


@dataclass(frozen=True)
class Step:
    """One piece of maths on the row `h`. Its fields are its options, and are constants in the kernels.

    A step has three methods. Each takes the values of its `operands`, in their order, in fp32. One that is
    absent is None.

        formula(xp, h, *operands) -> h
            On whole arrays of any library, which broadcast against `h`.
        forward(h, *operands, at, tiling) -> h
            In Triton, on one chunk. The kernel does the loads and stores. `at` has the chunk's coordinates.
        backward(dh, h, *operands, at, tiling) -> dh, gradients
            From the gradient of the step's result to that of `h`. `gradients` has a pair of factors for each
            operand. The kernel multiplies them, and sums over the axes that the operand lacks.

    In idle lanes every operand is 0, and all that a step returns must be finite there. If `backward` gets a
    `dh` of 0 there, it must return 0, since an earlier norm adds up those lanes too.

    A program's first step gets no `h`, and makes the row from its operands.

    An operand that is a `table` is the exception. Its step loads it, with `read(table, slot, at, tiling)`,
    and its gradient, which is seldom wanted, comes from the formula.
    """

    formula: ClassVar[Callable[..., Any]]
    forward: ClassVar[Callable[..., Any]]
    backward: ClassVar[Callable[..., Any]]

    # What a step may promise. The defaults are always right; the others save memory or work.
    keeps_zero: ClassVar[bool] = False  # where the row and every column's operand are 0, so is the result
    only_adds: ClassVar[bool] = False  # the row and its operands, none broadcast, get `dh` as it is

    normalises: ClassVar[bool] = False  # a gradient passes through its statistics; see `Normalise`
    sorts: ClassVar[bool] = False  # it is a program by itself, with kernels of its own; see `Route`

    # For tuning.
    activates: ClassVar[bool] = False  # it spends an exponential on each element
    registers: ClassVar[float] = 0  # per element, that its backward keeps while a norm's sums are made

    def __init_subclass__(cls) -> None:
        STEPS[cls.__name__] = cls

    @property
    def word(self) -> str:
        """Its part of a kernel's name, if it deserves one."""
        return ""

    @property
    def operands(self) -> tuple[Operand | None, ...]:
        return ()

    @property
    def result(self) -> Operand | None:
        """The output that the row is written to after this step."""
        return None

    @property
    def statistics(self) -> tuple[Operand | None, ...]:
        """Its other outputs. `formula` returns them after `h`."""
        return ()

    @property
    def extras(self) -> tuple[Operand, ...]:
        """Further outputs, which no step reads. `formula` returns them last."""
        return ()

    @property
    def block(self) -> tuple[int | None, int | None] | None:
        """For a last step that combines rows, the rows and columns that it takes together. None is all."""
        return None

    @property
    def pairs(self) -> Pairs | None:
        """The columns that it combines, if any. `tile.partners` then gives each lane the other's value."""
        return None

    def numbered(self, whole_width: int | None) -> Step:
        """This step for a part of an array, if it depends on an element's place. See `partition.numbered`."""
        return self

    def adjoint(self, dtype: str) -> tuple[Step, ...] | None:
        """For a first step that only moves rows: the program that takes the gradient of `y` back."""
        return None

    def needs_row(self, wanted: Collection[str]) -> bool:
        """Whether `backward` reads `h`, given the operands whose gradients are wanted."""
        return not self.only_adds

    def result_dtype(self, dtypes: Mapping[str, str]) -> str:
        """The narrowest dtype that holds the row exactly after this step, given those of the inputs."""
        return "float32"


@dataclass(frozen=True)
class Measuring(Step):
    """A step that must see a whole group of columns before it can go on, as a norm does.

    Its `forward` and `backward` get the statistics after the operands. It has more Triton methods, where
    `arrays` are the statistics' arrays and `pieces` those in which a split group's programs meet.

        measure(chunks, dtype, *arrays, at, tiling) -> statistics
            For a row that is held in registers, and is exact in `dtype`.
        write(chunks, operands, y, *arrays, at, tiling)
            In place of `measure`, for a step that has a result.
        start(tiling) -> running;  accumulate(running, h, index, at, tiling) -> running
            For a wider row, a chunk at a time.
        finish(running, *arrays, *pieces, at, tiling) -> statistics
            Stores them, or this program's piece of them.
        merge(*arrays, *pieces, sizes, tiling)
            A kernel of its own, which joins the pieces.
    """

    measure: ClassVar[Callable[..., Any]]
    start: ClassVar[Callable[..., Any]]
    accumulate: ClassVar[Callable[..., Any]]
    finish: ClassVar[Callable[..., Any]]
    merge: ClassVar[Callable[..., Any]]

    sweeps: ClassVar[bool] = True  # without the methods for a wider row, it takes the row a tile at a time
    watches: ClassVar[bool] = False  # no step reads its statistics, so they are made while the row is written

    @property
    def span(self) -> int | None:
        """The columns in a group; None for the whole row."""
        return None

    @property
    def pieces(self) -> tuple[str | None, ...]:
        """The names of the arrays for its pieces."""
        return ()
