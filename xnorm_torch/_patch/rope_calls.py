"""What a patched forward calls in place of a function that applies a rope."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from xnorm._recent import Recent
from xnorm_torch._arrays import PLAIN_TENSORS
from xnorm_torch._order import memory_order

from .functions import Binding, is_constant, is_pure
from .fused import DTYPES
from .pending import Pending, settled
from .ropes import Kind, Plan, alone, examine, filled
from .tracer import Unexplained
from .trial import Rejected, in_a_new_thread


class _Unusual(Exception):
    """An argument that no examination holds for."""


class Rope:
    """Each new kind of call is examined in a thread of its own, unseen by whatever watches this one."""

    def __init__(self, function: Callable[..., Any], backend: str) -> None:
        self._function, self._backend = function, backend
        self._start_afresh()

    def _start_afresh(self) -> None:
        reached: list[Binding] = []
        self._is_pure = is_pure(self._function, reached)
        self._by_sizes, self._by_kind, self._reached = Recent(), Recent(), reached

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        for scope, name, value in self._reached:
            if scope.get(name) is not value:  # as when a library replaces `rotate_half`
                self._start_afresh()
                break
        values, tensors, key = (*args, *kwargs.values()), [], [*kwargs]  # type: ignore[var-annotated]
        try:
            _gather(values, tensors, key)
        except _Unusual:
            plan = None
        else:
            plan = self._by_sizes.get(signature := tuple(key), False)
            if plan is False:
                plan = self._by_sizes.remember(signature, self._plan(values, tuple(kwargs), tensors))
        if plan is None:
            return self._function(*map(settled, args), **{name: settled(a) for name, a in kwargs.items()})

        results, viewed, tables = [], None, []
        for turn in plan.turns:
            x = tensors[turn.source]
            if turn.tables != viewed:
                viewed, tables = turn.tables, [table.view(tensors, x.shape) for table in turn.tables]
            if type(x) is Pending:
                y = x.run((turn.step,), tables, turn.dtype)
            else:
                y = alone(turn.step).run((x, *tables), turn.dtype, self._backend)
            results.append(turn.finish(y))
        return plan.container(results) if plan.container else results[0]

    def _plan(self, values: tuple[Any, ...], keywords: tuple[str, ...], tensors: list[Any]) -> Plan | None:
        if len({t.device for t in tensors}) != 1 or tensors[0].device.type not in ("cpu", "cuda"):
            return None
        labels = {1: 1}
        kinds = []
        for t in tensors:
            if t.dtype not in (*DTYPES, torch.complex64) or not t.shape or 0 in t.shape:
                return None
            sizes = tuple(labels.setdefault(n, len(labels) + 1) for n in t.shape[:-1])
            kinds.append(Kind(sizes, t.shape[-1], tuple(memory_order(t.stride())), t.dtype))
        form = filled(_blanked(values), iter(kinds))
        key = repr(form), keywords  # in which 1 is not True
        if key not in self._by_kind:
            self._by_kind.remember(key, in_a_new_thread(self._examine, form, keywords))
        plan = self._by_kind[key]
        return plan if plan and _can_read(plan, tensors) else None

    def _examine(self, form: tuple[Any, ...], keywords: tuple[str, ...]) -> Plan | None:
        try:
            return examine(self._function, form, keywords) if self._is_pure else None
        except (Unexplained, Rejected):
            return None


@functools.lru_cache(64)
def rope_for(function: Callable[..., Any], backend: str) -> Rope:
    return Rope(function, backend)


def _gather(values: Any, tensors: list[Any], key: list[Any]) -> None:
    for value in values:
        kind = type(value)
        if kind is Pending or (kind in PLAIN_TENSORS and _is_dense(value)):
            tensors.append(value)
            key += kind, value.shape, value.stride(), value.dtype, value.device
        elif kind is tuple or kind is list:
            key += kind, len(value)
            _gather(value, tensors, key)
        elif is_constant(value):
            key += kind, value
        else:
            raise _Unusual


def _is_dense(tensor: Tensor) -> bool:
    return tensor.layout is torch.strided and not (tensor.is_nested or tensor.is_conj())


def _blanked(value: Any) -> Any:
    if type(value) in (tuple, list):
        return type(value)(map(_blanked, value))
    return Kind((), 0, (), value.dtype) if isinstance(value, Tensor | Pending) else value


def _can_read(plan: Plan, tensors: list[Any]) -> bool:
    """Rows must have their columns innermost and no repeated axis, or the result's layout would differ."""
    rows = [tensors[turn.source] for turn in plan.turns]
    tables = [tensors[table.source] for turn in plan.turns for table in turn.tables]
    return all(x.stride()[-1] == 1 and 0 not in x.stride() for x in rows) and Pending not in map(type, tables)
