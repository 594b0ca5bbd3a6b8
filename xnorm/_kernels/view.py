"""A kernel's program and arrays, as tables that a body consults while it is compiled.

Triton code has tuples, but no dictionaries. So a body holds its `arrays` in one tuple, and the `values` that
it has of a chunk in another, and these methods pick from them by name. None of this runs on the GPU.
"""

from __future__ import annotations

import itertools
from collections.abc import Iterable, Iterator, Sequence
from typing import Any, NamedTuple

from xnorm._plan import Kernel, Slot
from xnorm._program import Operand, Step
from xnorm._program.gradients import redone
from xnorm._program.operands import ROUTING
from xnorm._program.program import AGAIN
from xnorm._program.step import Measuring
from xnorm._tuning import sort_bins


class Value(NamedTuple):
    """An operand, a statistic or a gradient, of which a body holds a chunk."""

    operand: Operand
    step: int
    reader: Step  # that step, which reads the operand itself if it is a table
    slot: Slot | None  # where it is read from, if it is

    @property
    def name(self) -> str:
        return self.operand.name

    @property
    def key(self) -> tuple[str, int]:
        return self.operand.name, self.operand.part


class Stretch(NamedTuple):
    """The steps from `start` up to `stop`, which a body runs on each chunk before any goes further."""

    start: int
    stop: int
    reads: tuple[Value, ...]  # what it loads first
    step: Step | None  # the one at `stop`, which needs whole groups
    blanks: bool  # whether that step's idle lanes must be set to zero
    statistics: tuple[Value | None, ...]  # what that step measures
    writes: bool = True  # whether the steps' results are stored


class View:
    def __init__(self, kernel: Kernel, body: Any) -> None:
        self.kernel, self.body, self.name, self.steps = kernel, body, kernel.name, kernel.program.steps
        self._reads = {slot.name: (place, slot) for place, slot in enumerate(kernel.reads)}
        self._writes = {
            slot.name: (place, slot) for place, slot in enumerate(kernel.writes, len(kernel.reads))
        }

        # In the order in which a chunk of them is loaded.
        steps = list(enumerate(self.steps))
        results = [(s, step.result) for s, step in steps[::-1] if step.result is not None]
        self._further = [name for name in self._reads if name.endswith(AGAIN)]
        self.values = tuple(
            self._value(s, operand)
            for s, operand in (
                *((s, o) for s, step in steps for o in self._statistics(step)),
                *((s, o._replace(name=f"d_{o.name}")) for s, o in results),
                *((len(steps) - 1, Operand(name)) for name in self._further),
                *results,
                *((s, o) for s, step in steps for o in step.operands),
            )
            if operand is not None
        )
        self._places = {value.key: place for place, value in enumerate(self.values)}
        outputs = kernel.program.outputs.values()
        self.copies = tuple(o for o in outputs if o.copies and o.name in self._writes)
        routed = kernel.program.inputs[kernel.program.lead].routed
        self.slots_as_rows = routed.slots if routed and not routed.per_slot else 0  # of each token

    @property
    def prefetched(self) -> tuple[Slot, ...]:
        rows = [v.slot for v in self.values if v.slot and v.operand.in_every_row and v.operand.routed is None]
        return _whole_rows(rows, self.kernel.tiling.width)

    def __repr__(self) -> str:
        return repr(self.kernel)

    def sizes(self, numbers: Sequence[Any]) -> tuple[Any, ...]:
        return tuple(numbers[: self.kernel.size_count])

    def arrays(
        self, inputs: Sequence[Any], outputs: Sequence[Any], numbers: Sequence[Any]
    ) -> tuple[Any, ...]:
        """Each array's pointer, with its strides if it has any, as `tile` takes it."""
        rest = iter(numbers[self.kernel.size_count :])
        return tuple(
            (pointer, *(tuple(itertools.islice(rest, n)) for n in slot.strides)) if slot.strides else pointer
            for slot, pointer in zip(self.kernel.slots, (*inputs, *outputs), strict=False)
        )

    def source(self, arrays: Sequence[Any], name: str | None) -> Any:
        """The array of this name if the kernel reads it, or else None."""
        return arrays[self._reads[name][0]] if name in self._reads else None

    def target(self, arrays: Sequence[Any], name: str | None) -> Any:
        """Likewise, if the kernel writes it."""
        return arrays[self._writes[name][0]] if name in self._writes else None

    def routing(self, arrays: Sequence[Any]) -> Any:
        return self.source(arrays, ROUTING)

    def result(self, arrays: Sequence[Any], step: int) -> Any:
        """The array to store the row in after a step, or None."""
        return self.target(arrays, _name(self.steps[step].result))

    def statistics(self, arrays: Sequence[Any], step: int) -> tuple[Any, ...]:
        return tuple(self.target(arrays, _name(operand)) for operand in self.steps[step].statistics)

    def given(self, values: Sequence[Any], step: int) -> tuple[Any, ...]:
        """What a step's methods take after the row."""
        operands = (*self.steps[step].operands, *self._statistics(self.steps[step]))
        return tuple(None if o is None else values[self._places[o.name, o.part]] for o in operands)

    def operands(self, values: Sequence[Any], step: int) -> tuple[Any, ...]:
        """The same, without the statistics."""
        return self.given(values, step)[: len(self.steps[step].operands)]

    def row_after(self, values: Sequence[Any], step: int) -> Any:
        return values[self._places[self.steps[step].result.name, 0]]

    def put(
        self, values: Sequence[Any], which: Iterable[Value | None], new: Iterable[Any]
    ) -> tuple[Any, ...]:
        """`values`, with some of them replaced."""
        changed = {self._places[v.key]: one for v, one in zip(which, new, strict=True) if v is not None}
        return tuple(changed.get(place, old) for place, old in enumerate(values))

    def _value(self, step: int, operand: Operand) -> Value:
        slot = self._reads[operand.name][1] if operand.name in self._reads else None
        return Value(operand, step, self.steps[step], slot)

    def _statistics(self, step: Step) -> tuple[Operand | None, ...]:
        return step.statistics if isinstance(step, Measuring) else ()

    def _stretch(self, start: int, stop: int, reads: Iterable[Value], writes: bool = True) -> Stretch:
        step = self.steps[stop] if stop < len(self.steps) else None
        statistics = tuple(o and self._value(stop, o) for o in step.statistics) if step else ()
        blanks = step is not None and not all(earlier.keeps_zero for earlier in self.steps[:stop])
        return Stretch(start, stop, tuple(reads), step, blanks, statistics, writes)


class ForwardView(View):
    """The whole row is loaded at once. A vector waits for its stretch, unless registers are plenty."""

    def __init__(self, kernel: Kernel, body: Any) -> None:
        super().__init__(kernel, body)
        stops = [s for s, step in enumerate(self.steps) if isinstance(step, Measuring)]
        stops += [len(self.steps)] * (len(self.steps) - 1 not in stops)
        read = [value for value in self.values if value.slot is not None]
        vectors = [value for value in read if _is_shared(value) and value.step > stops[0]]
        self.with_row = tuple(value for value in read if value not in vectors)
        self.early, late = (tuple(vectors), []) if kernel.tiling.early else ((), vectors)
        self.stretches = tuple(
            self._stretch(start, stop, (value for value in late if start <= value.step < stop))
            for start, stop in zip([0, *stops], stops, strict=False)
        )

    def row_dtype(self, step: int) -> str:
        """The narrowest that holds the row before a step."""
        return self.steps[step - 1].result_dtype({slot.name: slot.dtype for slot in self.kernel.reads})


class StreamView(View):
    """Each sweep starts from the inputs. The one that writes is last, and stops on its way for a watcher."""

    def __init__(self, kernel: Kernel, body: Any) -> None:
        super().__init__(kernel, body)
        read = [value for value in self.values if value.slot is not None]
        self.sweeps = tuple(
            self._stretch(0, stop, (value for value in read if value.step < stop), writes=False)
            for stop in kernel.measures
        )
        if "y" in self._writes:
            watchers = [
                s for s, step in enumerate(self.steps) if isinstance(step, Measuring) and step.watches
            ]
            (stop,) = watchers or [len(self.steps)]
            self.sweeps += (self._stretch(0, stop, read),)
        self.kept = tuple(v for v in self.sweeps[0].reads if _has_columns(v) and v.operand.in_every_row)

    def not_kept(self, sweep: Stretch) -> tuple[Value, ...]:
        return tuple(value for value in sweep.reads if value not in self.kept)

    def pieces(self, arrays: Sequence[Any], step: int) -> tuple[Any, ...]:
        """A sweep writes them, and a merge reads them."""
        find = self.source if self.kernel.body == "merge" else self.target
        return tuple(find(arrays, name) for name in self.steps[step].pieces)


class BlocksView(View):
    """A tile starts from the inputs, or from a result that an earlier launch has written."""

    def __init__(self, kernel: Kernel, body: Any) -> None:
        super().__init__(kernel, body)
        self.last, step = len(self.steps) - 1, self.steps[-1]
        self.start = max(
            (s + 1 for name, s in kernel.program.results.items() if name in self._reads), default=0
        )
        self.reads = tuple(v for v in self.values if v.slot is not None and v.operand.blocks is None)
        self.tile = kernel.joins

        # A plain cast has nothing to round, and its idle lanes hold the zeros that were loaded.
        dtypes = {slot.name: slot.dtype for slot in kernel.reads}
        first, second, *others = self.steps
        only_reads = [o.name for o in first.operands if o] == ["x"] and "x" in dtypes
        plain = only_reads and len(others) == 1 and first.result_dtype(dtypes) == second.result_dtype(dtypes)
        self.stop, self.blanks = 1 if plain else self.last, not plain
        if not isinstance(step, Measuring):
            self.scaled_by = "nothing"
        elif step.span is None:
            self.scaled_by = "whole rows"
        else:
            self.scaled_by = "tiles" if step.layout[0] > 1 else "groups"


class SortView(View):
    def __init__(self, kernel: Kernel, body: Any) -> None:
        super().__init__(kernel, body)
        self.experts = kernel.program.outputs["sizes"].table
        self.bins, self.at_once = sort_bins(self.experts)
        self.counts = next(slot.length for slot in kernel.slots if slot.name == "counts")  # of one batch


class Gradient(NamedTuple):
    """Where the gradient of one of a step's operands goes."""

    of: Value
    position: int  # among the step's operands
    slot: Slot  # of the gradient itself, or of the scratch array for its shares
    place: int | None  # among the sums that are kept in registers


class Sweep(NamedTuple):
    """A walk back from the last step to `stop`. It hands over the gradients of those before `start`."""

    start: int
    stop: int
    norm: Step | None  # the one before `stop`, whose sums it makes
    first: bool  # of those that hand anything over
    rereads: bool = False


class BackwardView(View):
    def __init__(self, kernel: Kernel, body: Any) -> None:
        super().__init__(kernel, body)
        read = [value for value in self.values if value.slot is not None]
        # A value is read once for each program, for each tile, or for each sweep.
        tiling = kernel.tiling
        self.per_sweep = tuple(value for value in read if tiling.revisits and _has_columns(value))
        once = [value for value in read if value not in self.per_sweep]
        self.held = tuple(value for value in once if value.slot.access in ("columns", "scalar"))
        self.streamed = tuple(value for value in once if value not in self.held)

        self._norms = [s for s, step in enumerate(self.steps) if step.normalises][::-1]
        stops = [norm + 1 for norm in self._norms if norm >= min(kernel.measures, default=0)]
        stops += [0] * (not kernel.measures)
        self.sweeps = tuple(
            Sweep(start, stop, self.steps[stop - 1] if stop else None, start == len(self.steps))
            for start, stop in zip([len(self.steps), *stops], stops, strict=False)
        )
        if tiling.revisits:  # an output may be an input, so nothing is written before the last read
            summing, writing = self.sweeps
            self.sweeps = (
                summing._replace(start=0, first=False),
                writing._replace(start=summing.start, first=True, rereads=True),
            )

        places = itertools.count()
        self.gradients = tuple(self._gradients(s, places) for s in range(len(self.steps)))
        self.summed = tuple(g for of_step in self.gradients for g in of_step if g.place is not None)
        wanted = [g.of.name for of_step in self.gradients for g in of_step]
        self.saved = tuple(_name(step.result) in self._reads for step in self.steps)
        self.redone = tuple(redone(kernel.program, wanted))
        if "y" in self._writes:
            self.redone = (True,) * len(self.steps)

    @property
    def prefetched(self) -> tuple[Slot, ...]:
        tiling = self.kernel.tiling
        ahead = [v.slot for v in self.streamed if not (v.operand.table and tiling.row_run > 1)]
        return (*_whole_rows(ahead, tiling.width), *(slot for slot in ahead if slot.access == "groups"))

    def _gradients(self, step: int, places: Iterator[int]) -> tuple[Gradient, ...]:
        found = []
        for index, operand in enumerate(self.steps[step].operands):
            names = [f"{prefix}_{_name(operand)}" for prefix in ("shares", "d")]
            name = next((name for name in names if name in self._writes), None)
            if name is not None:
                slot = self._writes[name][1]
                place = None if slot.access == "elements" else next(places)
                found.append(Gradient(self._value(step, operand), index, slot, place))
        return tuple(found)

    def incoming(self, values: Sequence[Any], step: int) -> Any:
        """The gradient of a step's result, or None."""
        name = f"d_{_name(self.steps[step].result)}"
        return values[self._places[name, 0]] if name in self._reads else None

    def further(self, values: Sequence[Any]) -> tuple[Any, ...]:
        """The gradients of `y` beyond its first."""
        return tuple(values[self._places[name, 0]] for name in self._further)

    def means(self, known: Sequence[Any], norm: int) -> Any:
        """One norm's, out of those that the sweeps have made."""
        return known[self._norms.index(norm)]

    def with_one(self, sums: Sequence[Any], place: int, new: Any) -> tuple[Any, ...]:
        return (*sums[:place], new, *sums[place + 1 :])

    def whole(self, arrays: Sequence[Any], gradient: Gradient) -> Any:
        """The gradient's own array, if a single share may go straight there."""
        return self.target(arrays, f"d_{gradient.of.name}")


def _is_shared(value: Value) -> bool:
    """Whether it has columns that many rows may share, so that it mostly comes from a cache."""
    return _has_columns(value) and not value.operand.in_every_row


def _has_columns(value: Value) -> bool:
    return value.slot.access in ("columns", "elements")


def _whole_rows(slots: Iterable[Slot], width: int) -> tuple[Slot, ...]:
    return tuple(slot for slot in slots if slot.access == "elements" and slot.length == width)


def _name(operand: Operand | None) -> str | None:
    return None if operand is None else operand.name
