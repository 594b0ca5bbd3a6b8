"""Finds the bookkeeping of a mixture of experts: what `route`, `dispatch` and `combine` compute.

    sorted, order = sort(ids)                          ids has k for each token, flattened
    offsets = cumsum(histc(sorted, E, 0, E - 1))
    rows = x[order // k]
    result = (y * weights[order])[inverse of order].view(T, k, D).sum(1)     or weighted after the unsort

A sort leaves the order of equal ids open, so ours is as right as any other, if nothing else sees it.
Ids past the last expert come last. Their rows are zero in `dispatch` and skipped by `combine`, so the code
must mask them or hide them in a grouped matmul, unless the ids come from a `topk` over the experts.
With a negative id such code goes wrong by itself: the id comes first, but is not counted.
"""

from __future__ import annotations

import dataclasses
from collections.abc import Collection, Iterator
from typing import Any, NamedTuple

import torch
from torch import fx

from xnorm._dtypes import FLOATS
from xnorm._recognise.links import Miss
from xnorm._recognise.sizes import product
from xnorm._steps.route import MOST_EXPERTS
from xnorm_torch._arrays import dtype_of
from xnorm_torch._compiler import effects, internals
from xnorm_torch._compiler.reader import DUAL_LEVELS, NUMBERS, SIZES
from xnorm_torch._compiler.terms import CASTS, VIEWS, Term, Terms
from xnorm_torch._compiler.values import example_of, is_plain, size_of

EMPTY = ("empty", "empty_like")


class Dispatch(NamedTuple):
    statement: fx.Node
    x: fx.Node  # it may have more axes


class Combine(NamedTuple):
    statement: fx.Node
    y: fx.Node
    weights: fx.Node | None  # in the order of the ids, with any shape


@dataclasses.dataclass
class Experts:
    """The statements that give each result, and the tensors that it is made from."""

    sort: fx.Node
    ids: fx.Node
    count: int
    chosen: int  # for each token
    offsets: list[fx.Node]
    dispatches: list[Dispatch]
    combines: list[Combine]
    idle_masks: list[tuple[fx.Node, fx.Node]]  # these change nothing any more; each with its input
    unneeded: set[fx.Node]


def is_a_sort(statement: fx.Node) -> bool:
    """Of integers."""
    if not statement.op.startswith("call") or effects.name_of(statement) not in ("sort", "argsort"):
        return False
    return all(is_plain(a) and a.dtype in (torch.int32, torch.int64) for a in _inputs(statement))


def _inputs(statement: fx.Node) -> list[Any]:
    return [example_of(source) for source in statement.all_input_nodes[:1]]


def experts_at(sort: fx.Node, terms: Terms, devices: Collection[str]) -> Experts | None:
    """It raises `Miss` if the sort's order gathers rows, and yet the code must stay."""
    return _Search(sort, terms).find() if _inputs(sort)[0].device.type in devices else None


def _order_of(sort: fx.Node, terms: Terms) -> Any:
    made = terms.made_by(sort)
    return made[-1] if isinstance(made, list) else made


def _is(value: Any, number: int) -> bool:
    """Without a guard on a symbol."""
    return isinstance(value, (int, float)) and value == number


def _number(value: Any) -> int | None:
    """With `dynamic=True` a module's integer may be a symbol. This adds a guard on it."""
    known = isinstance(value, (int, torch.SymInt)) and internals.example(value) is not None
    return int(value) if known else None


class _Search:
    def __init__(self, sort: fx.Node, terms: Terms) -> None:
        self._sort, self._terms, self._behind = sort, terms, terms.behind
        self._order = _order_of(sort, terms)
        self._later = [*terms.positions][terms.positions[sort] + 1 :]
        self._count = self._chosen = 0
        self._in_range = False
        self._offsets: list[fx.Node] = []
        self._masks: list[fx.Node] = []

    def find(self) -> Experts | None:
        order = self._order
        if order is None or order.op != "sort" or order["descending"] or len(order.shape) != 1:
            return None
        if order["self"].source is None or self._is_order(order["self"], of_any_sort=True):
            return None
        near = self._downstream()
        made = {one: term for one in near if isinstance(term := self._terms.made_by(one), Term)}
        made = {one: term for one, term in made.items() if term.statement is one and term.source is None}
        dispatches = [Dispatch(one, x) for one, term in made.items() if (x := self._dispatched(term))]
        if not dispatches:
            return None
        offsets = [one for one, term in made.items() if self._is_offsets(term)]
        if not offsets:
            raise Miss("sorts rows as experts do, but does not count them with histc and cumsum")

        self._offsets, self._in_range = offsets, self._is_from_topk(order["self"])
        masks = [one for one, term in made.items() if self._is_mask(term)]
        self._masks = masks
        combines = [found for term in made.values() if (found := self._combined(term))]
        if not self._in_range and not all(self._hides_unused_rows(one.statement) for one in dispatches):
            raise Miss("sorts rows as experts do, but may use the rows of ids that are out of range")
        unneeded = self._between(dispatches, combines)
        if not order["stable"] and (not combines or self._is_sorted_again(order["self"])):
            raise Miss("sorts rows as experts do, but may count on another sort to give the same order")
        self._check_modes(max([*offsets, *unneeded], key=self._terms.positions.__getitem__))

        idle = [
            (mask, rows.source)
            for mask, rows in ((mask, made[mask]["self"]) for mask in masks)
            if self._in_range or self._behind(rows).statement in dict(dispatches)
        ]
        ids = order["self"].source
        return Experts(
            self._sort, ids, self._count, self._chosen, offsets, dispatches, combines, idle, unneeded
        )

    def _downstream(self) -> list[fx.Node]:
        """The statements that the sort leads to, as far as the next sort of other ids."""
        reached, found = {self._sort}, []
        for statement in self._later:
            if not reached.isdisjoint(statement.all_input_nodes):
                if effects.name_of(statement) == "topk":
                    break
                found.append(statement)
                reached.add(statement)
                if self._written_by(statement):
                    reached.add(statement.all_input_nodes[0])
        return found

    def _written_by(self, statement: fx.Node) -> bool:
        return effects.may_change(statement, statement.all_input_nodes[0])

    # The integers.

    def _through(self, term: Term, ops: Collection[str]) -> Term:
        term = self._behind(term)
        return self._through(term["self"], ops) if term.op in ops else term

    def _is_order(self, term: Any, *, of_any_sort: bool = False) -> bool:
        term = self._behind(term)
        if not isinstance(term, Term) or (term.op, term.index) != ("sort", 1):
            return False
        return of_any_sort or term.statement is self._sort

    def _is_sorted_ids(self, term: Term) -> bool:
        return (term.op, term.index, term.statement) == ("sort", 0, self._sort)

    def _is_inverse(self, term: Any) -> bool:
        term = self._behind(term)
        if self._is_order(term, of_any_sort=True):
            return not term["descending"] and self._is_order(term["self"])
        counted = self._behind(self._scattered(term))
        if counted is None or counted.op != "arange" or counted.shape != self._order.shape:
            return False
        exact = {counted.tensor.dtype, term.tensor.dtype} <= {torch.int32, torch.int64}
        return (
            exact and _is(counted.arguments.get("start", 0), 0) and _is(counted.arguments.get("step", 1), 1)
        )

    def _is_offsets(self, term: Term) -> bool:
        if term.op != "cumsum" or term.tensor.dtype != torch.int32:
            return False
        if self._terms.writes(term.statement, term.statement):
            return False
        counts = self._behind(term["self"])
        if counts.op != "histc" or counts.tensor.dtype not in (torch.float32, torch.int32, torch.int64):
            return False
        ids = self._behind(counts["self"])
        if not self._is_sorted_ids(self._behind(ids["self"]) if ids.op == "_to_copy" else ids):
            return False
        count, low, high = (_number(counts.arguments.get(name, 0)) for name in ("bins", "min", "max"))
        if not count or not 1 < count <= MOST_EXPERTS or (low, high) != (0, count - 1):
            return False
        self._count = self._count or count
        return count == self._count

    def _is_from_topk(self, ids: Term) -> bool:
        ids = self._through(ids, (*VIEWS, "clone"))
        if (ids.op, ids.index) != ("topk", 1):
            return False
        choices = ids["self"].shape[ids.arguments.get("dim", -1)]
        return isinstance(choices, int) and choices <= self._count

    # The rows.

    def _gathered(self, term: Term) -> tuple[Term, Term] | None:
        """The array and the index of `array[index]`."""
        if term.op == "index" and len(term["indices"]) == 1:
            return term["self"], term["indices"][0]
        return (term["self"], term["index"]) if term.op == "index_select" and _is(term["dim"], 0) else None

    def _scattered(self, term: Term) -> Term | None:
        """The values of `array[order] = values`, for a new array."""
        if term.op == "index_put" and len(term["indices"]) == 1 and not term["accumulate"]:
            index, values = term["indices"][0], term["values"]
        elif term.op == "index_copy" and _is(term["dim"], 0):
            index, values = term["index"], term["source"]
        else:
            return None
        whole = term.shape == values.shape and term.shape[:1] == self._order.shape
        return values if whole and self._is_order(index) and self._behind(term["self"]).op in EMPTY else None

    def _dispatched(self, term: Term) -> fx.Node | None:
        x, tokens = self._gathered(term) or (None, None)
        if x is None or x.source is None or len(x.shape) != 2 or not _are_rows(term.tensor):
            return None
        tokens = self._behind(tokens)
        divides = tokens.op == "floor_divide" or (tokens.op == "div" and tokens["rounding_mode"])
        if not divides or not self._is_order(tokens["self"]) or not (chosen := _number(tokens["other"])):
            return None
        if (product((x.shape[0], chosen)),) != self._order.shape or self._chosen not in (0, chosen):
            return None
        self._chosen = chosen
        # With a view of its own, it gets a gradient of its own from the op that made `x`.
        source = x.source
        while (view := self._behind(x)).op in VIEWS and (x := view["self"]).source is not None:
            if self._is_unchanged(x, term.statement) and self._is_one_mode(x.statement, term.statement):
                source = x.source
        return source

    def _is_mask(self, term: Term) -> bool:
        """Whether it zeroes the rows whose ids are past the last expert."""
        if term.op != "masked_fill" or not _is(term["value"], 0) or term["self"].source is None:
            return False
        test = self._through(term["mask"], VIEWS)
        if (
            term["mask"].shape != (*self._order.shape, 1)
            or term["self"].shape != term.shape
            or test.op != "ge"
        ):
            return False
        beyond = self._is_sorted_ids(self._behind(test["self"])) and _number(test["other"]) == self._count
        return beyond and len(term.shape) == 2

    def _is_grouped_matmul(self, statement: fx.Node) -> bool:
        """With our offsets. It neither reads nor writes the rows past the last."""
        if not effects.is_grouped_matmul(statement) or statement.kwargs.get("bias") is not None:
            return False
        offsets = statement.args[2] if len(statement.args) == 3 else statement.kwargs.get("offs")
        ranks = [example_of(source).ndim for source in statement.all_input_nodes]
        return offsets in self._offsets and ranks == [2, 3, 1]

    def _hides_unused_rows(self, rows: fx.Node) -> bool:
        for user in sorted(rows.users, key=self._terms.positions.__getitem__):
            if user in self._masks and example_of(user) is example_of(rows):  # in place, for all later users
                return True
            term = self._terms.made_by(user)
            if isinstance(term, Term) and (term.op in CASTS or term.source is rows):
                if not self._hides_unused_rows(user):
                    return False
            elif not (user in self._masks or self._is_grouped_matmul(user) or _reads_sizes(user)):
                return False
        return True

    def _combined(self, term: Term) -> Combine | None:
        if term.op != "sum" or [*(term["dim"] or ())] not in ([1], [-2]) or term["keepdim"]:
            return None
        shape = term["self"].shape
        if len(shape) != 3 or (shape[1], (product(shape[:2]),)) != (self._chosen, self._order.shape):
            return None
        flat = (*self._order.shape, shape[2])

        slots, weights = self._factors(term["self"], shape)
        slots = self._behind(slots)
        if slots.op not in VIEWS or slots["self"].shape != flat:
            return None
        unsorted = self._behind(slots["self"])
        y, index = self._gathered(unsorted) or (self._scattered(unsorted), None)
        if y is None or y.shape != flat or (index is not None and not self._is_inverse(index)):
            return None
        if weights is None:
            y, weights = self._less_sorted_weights(y, flat)

        last = self._last_cast(term.statement)
        operands = [y] if weights is None else [y, weights]
        if not all(a.source and self._is_unchanged(a, last) and _are_floats(a.tensor) for a in operands):
            return None
        if not _are_rows(example_of(last)) or not (self._in_range or self._has_no_unused_rows(y)):
            return None
        assert y.source is not None
        return Combine(last, y.source, None if weights is None else weights.source)

    def _factors(self, term: Term, shape: tuple[Any, ...]) -> tuple[Term, Term | None]:
        """If it is a product of rows and a weight for each."""
        made = self._behind(term)
        pairs = [(made["self"], made["other"]), (made["other"], made["self"])] if made.op == "mul" else []
        for rows, weights in pairs:
            if [getattr(factor, "shape", ()) for factor in (rows, weights)] == [shape, (*shape[:-1], 1)]:
                return rows, weights
        return term, None

    def _less_sorted_weights(self, term: Term, shape: tuple[Any, ...]) -> tuple[Term, Term | None]:
        rows, weights = self._factors(term, shape)
        gathered = weights and self._gathered(self._through(weights, VIEWS))
        if gathered and gathered[0].shape[:1] == self._order.shape and self._is_order(gathered[1]):
            return rows, gathered[0]
        return term, None

    def _last_cast(self, statement: fx.Node) -> fx.Node:
        """A sum is often wider than its rows, and is then rounded to their dtype."""
        cast = self._terms.made_by(*statement.users) if len(statement.users) == 1 else None
        if not isinstance(cast, Term) or cast.op != "_to_copy" or cast["self"].source is not statement:
            return statement
        return cast.statement if _are_rows(cast.tensor) else statement

    def _has_no_unused_rows(self, y: Term) -> bool:
        """That is, they are zero or undefined, and so is their gradient unless a mask stays to clear it."""
        assert y.source is not None
        if self._behind(y).statement in self._masks and self._behind(y).op == "masked_fill":
            return True
        return self._is_grouped_matmul(y.source) and not self._terms.writes(y.source, y.source, y.statement)

    # What must hold around them.

    def _is_unchanged(self, read: Term, until: fx.Node) -> bool:
        assert read.source is not None
        return not self._terms.writes(read.source, read.statement, until)

    def _is_sorted_again(self, ids: Term) -> bool:
        """Two sorts of the same ids order the equal ones alike, but not as `route` does."""
        others = (one for one in self._terms.positions if one is not self._sort and is_a_sort(one))
        orders = filter(None, (_order_of(one, self._terms) for one in others))
        return any(self._origin(order["self"]) == self._origin(ids) for order in orders)

    def _origin(self, ids: Term) -> tuple[fx.Node, int]:
        ids = self._through(ids, (*VIEWS, *CASTS))
        return ids.source or ids.statement, ids.index

    def _is_one_mode(self, start: fx.Node, stop: fx.Node) -> bool:
        positions = self._terms.positions
        between = [*positions][positions[start] : positions[stop] + 1]
        calls = [one for one in between if one.op.startswith("call") and one.target not in internals.HARMLESS]
        calls = [one for one in calls if not isinstance(example_of(one), NUMBERS)]
        streams = {str(one.meta.get("custom")) for one in calls if effects.tensors_of(one)}
        return len(streams) < 2 and not any(map(effects.may_switch_mode, calls))

    def _check_modes(self, last: fx.Node) -> None:
        forward_mode = any(effects.name_of(statement) in DUAL_LEVELS for statement in self._terms.positions)
        if forward_mode or not self._is_one_mode(self._sort, last):
            raise Miss("sorts rows as experts do, but changes a mode on the way")

    def _between(self, dispatches: list[Dispatch], combines: list[Combine]) -> set[fx.Node]:
        """The statements from the sort's order to the results. Nothing else may use them."""
        results = {one.statement for one in dispatches} | {one.statement for one in combines}
        found: set[fx.Node] = set()
        waiting = [one for one in (self._sort, *self._sort.users) if self._is_order(self._terms.made_by(one))]
        while waiting:
            if (statement := waiting.pop()) in found:
                continue
            found.add(statement)
            if statement not in results:
                if not statement.users and not self._written_by(statement):
                    continue
                if statement.op == "output" or self._terms.made_by(statement) is None:
                    raise Miss(
                        "sorts rows as experts do, but uses their order for more than to put them back"
                    )
                waiting += [user for user in self._readers(statement) if not _reads_sizes(user)]
        if any(operand in found - results for combine in combines for operand in combine[1:]):
            raise Miss("sorts rows as experts do, but uses their order for more than to put them back")
        return found

    def _readers(self, statement: fx.Node) -> Iterator[fx.Node]:
        yield from statement.users
        if self._written_by(statement):
            target = statement.all_input_nodes[0]
            if getattr(self._terms.made_by(target), "op", None) not in EMPTY:
                raise Miss("sorts rows as experts do, but puts them back into an array that has other uses")
            yield target


def _reads_sizes(statement: fx.Node) -> bool:
    return statement.op.startswith("call") and effects.name_of(statement) in SIZES


def _are_floats(tensor: torch.Tensor) -> bool:
    return dtype_of(tensor) in FLOATS and tensor.dtype != torch.float64


def _are_rows(tensor: torch.Tensor) -> bool:
    """As our ops give them."""
    return _are_floats(tensor) and tensor.is_contiguous() and isinstance(size_of(tensor.shape[-1]), int)
