"""A job in brief: all that the tuning rules know of it.

It follows from what the steps and operands say of themselves. No rule knows a particular step or operand.
"""

from __future__ import annotations

from collections.abc import Collection, Mapping
from functools import cached_property

from xnorm._dtypes import ITEMSIZE
from xnorm._program import Job, Operand
from xnorm._program.gradients import redone
from xnorm._program.step import Measuring


class Work:
    """`dtypes` and `lengths`, of the last axis, are those of the job's inputs.

    `with_rows` names the broadcast operands that are loaded anew for each row. `rows_alike` is a power of two
    of neighbouring rows that read the same of a rope's tables. Both depend on the rows, so no order may.
    """

    def __init__(
        self,
        job: Job,
        width: int,
        dtypes: Mapping[str, str],
        lengths: Mapping[str, int],
        with_rows: Collection[str],
        rows_alike: int,
    ) -> None:
        self._program, self._steps, self._dtypes = job.program, job.program.steps, dtypes
        self._wanted = [job.program.operand(name).name for name in job.names] if job.backward else []
        self._lengths, self._with_rows, self.rows_alike = lengths, with_rows, rows_alike
        self.pairs = next((step.pairs for step in self._steps if step.pairs), None)
        self.width = width
        self.routed = job.program.inputs[job.program.lead].routed
        self.dtype = dtypes[job.lead(dtypes)]  # of the earliest form of the row

        # The norms. Where there is none, every step counts as coming after them.
        measuring = [step for step in self._steps if isinstance(step, Measuring)]
        norms = [step for step in measuring if step.normalises]
        places = [index for index, step in enumerate(self._steps) if step.normalises] or [-1]
        self._first_norm, self._last_norm = places[0], places[-1]
        self.norms = len(norms)
        self.group = (norms[0].span if norms else None) or width
        self.centred = any(sum(o is not None for o in step.statistics) > 1 for step in norms)  # it has a mean

        # The activations.
        self._last_gates = [step for step in self._steps[self._last_norm + 1 :] if step.activates]
        self.gated = any(step.activates for step in self._steps)
        self.gate_last = bool(self._last_gates)

        # The result.
        scales = [step for step in measuring if step.result is not None]
        self.quantised = any(not job.program.outputs[name].gradient for name in job.program.results)
        self.dynamic_scale = bool(scales)
        self.packing = (scales and scales[0].result and scales[0].result.span) or 1  # columns in a value
        self.scale_group = scales[0].span if scales else None  # None also for one scale to a row
        self._watches = any(step.watches for step in measuring)

    @property
    def measures_rows(self) -> bool:
        """Whether a scale or a sum takes in the whole row, whatever the norm's groups."""
        return self._watches or (self.dynamic_scale and self.scale_group is None)

    @property
    def free_group(self) -> int:
        """A tile's group where no norm sets one: the row, unless only a head keeps its pairs in order."""
        return self.pairs.head if self.pairs and not self.pairs.fit(self.width) else self.width

    # What is loaded for each element of a row.

    @cached_property
    def row_itemsizes(self) -> list[int]:
        operands = [(self._program.operand(name), dtype) for name, dtype in self._dtypes.items()]
        return [
            ITEMSIZE[dtype]
            for o, dtype in operands
            if o.kind == "elements"
            for _ in range(o.routed.slots if o.routed and o.routed.per_slot else o.parts)
        ]

    @cached_property
    def input_bytes(self) -> int:
        return sum(self.row_itemsizes)

    @property
    def broadcast_bytes(self) -> int:
        """What broadcast operands add to that. It depends on the rows, so it is for schedules alone."""
        return sum(ITEMSIZE[self._dtypes[name]] for name in self._with_rows)

    # The vectors.

    @cached_property
    def _vectors(self) -> list[tuple[int, Operand]]:
        """Each with the place of its step.

        A broadcast operand with columns is one, whichever rows share it: their number must have no say. Nor
        must the number of devices, so the integers that tell a shard which columns it has are left out.
        """
        return [
            (index, o)
            for index, step in enumerate(self._steps)
            for o in step.operands
            if o and self._dtypes.get(o.name) != "int32"
            if (o.kind == "vector" or (o.kind == "broadcast" and self._lengths.get(o.name) != 1))
        ]

    @cached_property
    def _read_vectors(self) -> list[tuple[int, Operand]]:
        return [(index, o) for index, o in self._vectors if o.name in self._dtypes]

    @property
    def late_itemsizes(self) -> list[int]:
        """Of the learned vectors that come after a norm, such as its weight and bias."""
        late = [o for index, o in self._read_vectors if o.gradient and index > self._first_norm]
        return [ITEMSIZE[self._dtypes[o.name]] for o in late]

    @property
    def broadcasts_late(self) -> bool:
        """Whether one of those is a broadcast operand, such as a modulation."""
        return any(o.kind == "broadcast" and index > self._first_norm for index, o in self._read_vectors)

    @property
    def multiplier_dtypes(self) -> list[str]:
        """Of the learned vectors that are not just added, such as a weight."""
        return [self._dtypes[o.name] for _, o in self._read_vectors if o.gradient and not o.added]

    @property
    def holds_extras(self) -> bool:
        """Whether the forward pass holds a running sum, or other vectors than the late ones."""
        return self._watches or len(self._read_vectors) > len(self.late_itemsizes)

    # What the backward pass holds for each element of a row.

    @cached_property
    def summed_vectors(self) -> int:
        """The vectors whose gradients it sums."""
        return sum(o.name in self._wanted for _, o in self._vectors)

    @cached_property
    def held_vectors(self) -> int:
        """The vectors whose values it needs. One that is only added is needed if its step is redone."""
        again = redone(self._program, self._wanted)
        return sum(not o.added or again[index] for index, o in self._read_vectors if index < len(again))

    @property
    def tables(self) -> int:
        """Those of them that are used up as they are loaded."""
        return sum(bool(o.table) for _, o in self._read_vectors)

    @property
    def later_gradients(self) -> int:
        """The incoming gradients that join after the first sweep, such as that of a returned sum."""
        return sum(f"d_{name}" in self._dtypes for name in self._program.carriers[:-1])

    @cached_property
    def step_registers(self) -> float:
        """What the steps keep from one sweep to the next. One before a norm may keep its row too."""
        before = [step for index, step in enumerate(self._steps) if index < self._last_norm]
        rows = sum(step.needs_row(self._wanted) for step in before if not step.normalises)
        return rows + sum(step.registers for step in self._steps)

    @property
    def last_gate_registers(self) -> float:
        """The part of `step_registers` that is for activations after the last norm."""
        return sum(step.registers for step in self._last_gates)
