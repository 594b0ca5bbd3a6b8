"""`torch.compile(model, backend="xnorm")`: xnorm's ops go into Dynamo's graph, and the rest to Inductor.

    reader      from Dynamo's graph to the neutral one, with the `recorder`, `aten`'s rules and `values`;
                `matmuls`, `complex_numbers` and `own_ops` read what the recorder cannot
    memory      what each statement stands for at each moment, given the `effects` of the others
    dynamic     sizes that are symbols
    writer      puts the ops that the core has found into Dynamo's graph
    op          the op that stands for a chain there
    experts     puts in `route`, `dispatch` and `combine`, which `sorted_rows` finds among the graph's `terms`
    joint       adds passes over the graph that autograd makes, on its `joint_nodes`: `casts` shares and fuses
                the casts to fp8, `round_trips` skips casts that change nothing, and `remake` saves memory
    entry       the backend, and `explain`
    internals   PyTorch's private API, but for the `registration` of the backend

Dynamo takes seconds to import, so these modules are imported when they are first needed.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import torch

from xnorm._recognise.report import Report
from xnorm_torch._compiler.registration import register_backend


def backend(
    graph: torch.fx.GraphModule, example_inputs: Sequence[Any], **settings: Any
) -> Callable[..., Any]:
    from xnorm_torch._compiler import entry

    return entry.compile_graph(graph, example_inputs, **settings)


def explain(model: Callable[..., Any], *args: Any, **kwargs: Any) -> Report:
    """Says which of a model's code `torch.compile(model, backend="xnorm")` would run on xnorm's kernels.

    It takes a module or any function, and calls it once with these arguments. It needs no GPU, and says what
    a GPU would get.
    """
    from xnorm_torch._compiler import entry

    return entry.explain(model, args, kwargs)


def _reset() -> None:
    from xnorm_torch._compiler import internals

    internals.reset_cudagraph_trees()


vars(backend)["reset"] = _reset  # `torch.compiler.reset` calls it, as it does Inductor's
register_backend("xnorm", backend)
