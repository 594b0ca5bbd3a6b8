"""The bookkeeping of a mixture of experts in a graph: its spellings, and its near misses."""

import pytest
import torch

import xnorm_torch
from tests.experts.common import ROUTING, forward_steps

from .common import INTERPRET, arrays, jobs, outcome

TOKENS, CHOSEN, EXPERTS, WIDTH = 6, 2, 4, 8


class Layer:
    """As transformers writes it. A case replaces some of the pieces. The matmul is one that takes fp32."""

    def __init__(self, **pieces):
        vars(self).update(pieces)

    def choose(self, scores):
        return scores.topk(CHOSEN)

    def sort(self, ids):
        return torch.sort(ids)

    def gather(self, x, order):
        return x[order // CHOSEN]

    def count(self, ids):
        return torch.histc(ids.float(), bins=EXPERTS, min=0, max=EXPERTS - 1).cumsum(0, dtype=torch.int32)

    def mask(self, rows, ids):
        return rows.masked_fill((ids >= EXPERTS)[:, None], 0.0)

    def mask_result(self, rows, ids):
        return self.mask(rows, ids)

    def unsort(self, y, order):
        inverse = torch.empty_like(order)
        inverse[order] = torch.arange(order.size(0))
        return y[inverse]

    def weigh(self, y, weights, order):
        return self.unsort(y * weights.reshape(-1)[order].unsqueeze(-1), order).view(-1, CHOSEN, WIDTH)

    def add(self, slots):
        return slots.sum(1)

    def more(self, order):
        return ()

    def __call__(self, x, scores, scales):
        weights, ids = self.choose(scores)
        ids, order = self.sort(ids.reshape(-1))
        rows, offsets = self.mask(self.gather(x, order), ids), self.count(ids)
        experts = (torch.arange(len(ids))[:, None] >= offsets[:-1]).sum(1)
        y = self.mask_result(rows.cos() * scales[experts], ids)
        return self.add(self.weigh(y, weights, order)), *self.more(order)


USUAL = Layer()


def elsewhere(scores):
    """With the ids of another device's experts."""
    weights, ids = scores.topk(CHOSEN)
    return weights, ids.masked_fill(ids == 1, EXPERTS)


def elsewhere_in_place(scores):
    weights, ids = scores.detach().topk(CHOSEN)
    ids.masked_fill_(ids == 1, EXPERTS)
    return weights, ids


def unmasked(rows, ids):
    return rows


def weighted_last(y, weights, order):
    return weights[..., None] * torch.empty_like(y).index_copy_(0, order, y).unflatten(0, (-1, CHOSEN))


def with_a_write(y, weights, order):
    slots = USUAL.weigh(y, weights, order)
    y.mul_(2)
    return slots


def without_grad(y, weights, order):
    with torch.no_grad():
        weights = weights.reshape(-1)[order]
    return USUAL.unsort(y * weights[:, None], order).view(-1, CHOSEN, WIDTH)


def hooked(slots):
    slots.register_hook(lambda gradient: gradient * 2)
    return slots.sum(1)


SAME = {
    "as it is": {},
    "with expert parallelism": {"choose": elsewhere},
    "weighted last": {"weigh": weighted_last, "mask": unmasked},
    "argsort": {
        "unsort": lambda y, order: y.index_select(0, order.argsort()),
        "gather": lambda x, order: torch.index_select(x, 0, torch.div(order, CHOSEN, rounding_mode="floor")),
    },
    "no weights": {"weigh": lambda y, _, order: USUAL.unsort(y, order).view(-1, CHOSEN, WIDTH)},
    "a wider sum": {"add": lambda slots: slots.sum(-2, dtype=torch.float32)},
}
SILENT = {
    "descending": {"sort": lambda ids: ids.sort(descending=True, stable=True)},
    "other tokens": {"gather": lambda x, order: x[order % TOKENS]},
    "another divisor": {"gather": lambda x, order: x[order // (CHOSEN + 1)]},
}
LEFT = {
    "other bins": {"count": lambda ids: ids.float().histc(EXPERTS, 0, 8).cumsum(0, dtype=torch.int32)},
    "no mask before": {"choose": elsewhere, "mask": unmasked, "mask_result": USUAL.mask},
    "no mask after": {"choose": elsewhere, "mask_result": unmasked},
    "ids that are written to": {"choose": elsewhere_in_place, "mask_result": unmasked},
    "a topk of more": {
        "choose": lambda scores: scores.repeat(1, 2).cumsum(1).topk(CHOSEN),
        "mask_result": unmasked,
    },
    "a mask of ones": {
        "choose": elsewhere,
        "mask": lambda rows, ids: rows.masked_fill((ids >= EXPERTS)[:, None], 1.0),
    },
    "sorted twice": {"unsort": lambda y, order: y[order]},
    "a reversed inverse": {"unsort": lambda y, order: y[order.argsort(descending=True)]},
    "slots first": {"add": lambda slots: slots.view(CHOSEN, -1, WIDTH).sum(0)},
    "a mean": {"add": lambda slots: slots.mean(1)},
    "the order is returned": {"more": lambda order: [order]},
    "a second gather, with another divisor": {
        "gather": lambda x, order: x[order // CHOSEN] + x[:3].cos()[order // (2 * CHOSEN)]
    },
    "detached weights": {"add": lambda slots: slots.detach().sum(1)},
    "a write to the rows": {"weigh": lambda y, weights, order: with_a_write(y + 0, weights.detach(), order)},
    "no gradient for the weights": {"weigh": without_grad},
    "a hook": {"add": hooked},
}


def given(tokens=TOKENS):
    return arrays((tokens, WIDTH), (tokens, EXPERTS), (EXPERTS, WIDTH))


def compare(compiled, layer, inputs):
    """It gives the names of the ops that ran."""
    with jobs() as seen:
        got = outcome(compiled, inputs)
    torch.testing.assert_close(got, outcome(layer, inputs))
    return forward_steps(seen)[:3]


def cases(table, quick):
    return [pytest.param(v, id=k, marks=[] if k in quick else pytest.mark.sweep) for k, v in table.items()]


@pytest.mark.parametrize("pieces", cases(SAME, ["with expert parallelism", "weighted last"]))
def test_spellings(pieces):
    layer = Layer(**pieces)
    assert compare(torch.compile(layer, fullgraph=True, **INTERPRET), layer, given()) == ROUTING


@pytest.mark.parametrize("name", [*SAME, *SILENT, *LEFT])
def test_explain(name):
    report = xnorm_torch.explain(Layer(**(SAME | SILENT | LEFT)[name]), *given())
    assert [entry.steps for entry in report.fused] == [(step,) for step in ROUTING if name in SAME]
    assert ["sorts rows" in entry.reason for entry in report.left] == [True] * (name in LEFT)
    assert all(entry.source.startswith(__file__) for entry in (*report.fused, *report.left))


@pytest.mark.parametrize("pieces", cases(SILENT | LEFT, []))
def test_near_misses(pieces):
    layer = Layer(**pieces)
    assert compare(torch.compile(layer, fullgraph=True, **INTERPRET), layer, given()) == []


@pytest.mark.parametrize("stable", [False, True])
@pytest.mark.parametrize("again", ["for the weights", "in another graph"])
def test_ids_that_are_sorted_twice(again, stable):
    """Of this many, PyTorch's sort does not keep equal ones in order, unless it is asked to."""

    def twice(x, scores, scales):
        weights, ids = scores.topk(CHOSEN)
        sorted_ids, order = ids.reshape(-1).sort(stable=stable)
        y = x[order // CHOSEN] * USUAL.count(sorted_ids)[0].cos() * scales[sorted_ids]
        if again == "in another graph":
            del order
            torch._dynamo.graph_break()
        second = ids.flatten().argsort(stable=stable)
        y = y * weights.flatten()[second, None]
        return USUAL.unsort(y, order if again == "for the weights" else second).view(-1, CHOSEN, WIDTH).sum(1)

    assert bool(compare(torch.compile(twice, **INTERPRET), twice, given(50))) == stable


@pytest.mark.sweep
def test_one_graph_serves_any_number_of_tokens():
    compiled = torch.compile(layer := Layer(), fullgraph=True, dynamic=True, **INTERPRET)
    with torch._dynamo.config.patch(error_on_recompile=True):
        for tokens in (7, 11):
            assert compare(compiled, layer, given(tokens)) == ROUTING
