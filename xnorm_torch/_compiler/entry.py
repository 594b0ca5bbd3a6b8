"""The backend, and `explain`."""

from __future__ import annotations

from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from typing import Any

import torch
from torch import fx

from xnorm import _backend
from xnorm._recognise import find
from xnorm._recognise.chains import Found
from xnorm._recognise.report import Report
from xnorm_torch import _call, _op, _survey
from xnorm_torch._arrays import by_formula
from xnorm_torch._compiler import internals
from xnorm_torch._compiler.casts import with_fused_casts
from xnorm_torch._compiler.dynamic import fix_widths
from xnorm_torch._compiler.experts import replace_experts
from xnorm_torch._compiler.joint import with_pass
from xnorm_torch._compiler.own_ops import is_own_op
from xnorm_torch._compiler.reader import Reading
from xnorm_torch._compiler.remake import remake_results
from xnorm_torch._compiler.round_trips import skip_round_trips
from xnorm_torch._compiler.values import example_of, is_plain
from xnorm_torch._compiler.writer import Writer

OPTION = "xnorm.backend"

# These run their graph as it is. Others, such as a user's autograd Function, are left alone.
TRANSPARENT = ("tag_activation_checkpoint", "wrap_activation_checkpoint", "invoke_subgraph", "wrap")


def compile_graph(
    module: fx.GraphModule,
    example_inputs: Sequence[Any],
    mode: str | None = None,
    options: Mapping[str, Any] | None = None,
) -> Callable[..., Any]:
    options = dict(options or {})
    backend = _backend.check_backend(options.pop(OPTION, "auto"))
    options, fused = with_fused_casts(module, options), False
    gpu = any(is_plain(value := example_of(statement)) and value.is_cuda for statement in module.graph.nodes)
    gpu |= backend == "triton" and torch.cuda.is_available()  # after a graph break, a piece may have none
    chosen = _backend.choose(backend, gpu=gpu, where="cpu", float64=False, obstacle=_survey.obstacle)
    if chosen != "native":
        for graph in _with_parts(module):
            reading, found = _find(graph, ["cpu" if chosen == "interpret" else "cuda"], chosen)
            if found.fusions:
                Writer(graph, reading, chosen).write(found.fusions)
            fused |= bool(found.report.fused)
        options = with_pass(with_pass(options, remake_results), skip_round_trips) if fused else options
    return internals.inductor(mode, options)(module, example_inputs)


def _part_called_by(statement: fx.Node) -> fx.GraphModule | None:
    if isinstance(statement.target, internals.HigherOrderOperator) and statement.target.name() in TRANSPARENT:
        return getattr(statement.graph.owning_module, str(statement.all_input_nodes[0].target))
    return None


def _with_parts(module: fx.GraphModule) -> list[fx.GraphModule]:
    parts = filter(None, map(_part_called_by, module.graph.nodes))
    return list(dict.fromkeys([module, *(graph for part in parts for graph in _with_parts(part))]))


def _find(module: fx.GraphModule, devices: Collection[str], backend: str) -> tuple[Reading, Found]:
    """Experts are replaced at once, and then read as our own ops are."""
    if internals.all_sizes_are_symbols():
        fix_widths(module, devices)
    left = replace_experts(module, devices, backend)
    reading = Reading(module, devices)
    found = find(reading.graph)
    found.report.left += left
    return reading, found


def explain(model: Callable[..., Any], args: Sequence[Any], kwargs: Mapping[str, Any]) -> Report:
    if not callable(model):
        raise TypeError(f"model must be a module or a function, got {type(model).__name__}")
    token = _call.explained.set(report := Report())
    try:
        with internals.trial_compiles():
            torch.compile(model, backend=_explain_graph, dynamic=False)(*args, **kwargs)
    finally:
        _call.explained.reset(token)
    return report


def _explain_graph(module: fx.GraphModule, example_inputs: Sequence[Any]) -> Callable[..., Any]:
    """Each graph adds its entries when it runs, so that one which serves many layers counts for each."""
    entries = [*_reports(module)]
    for graph in (part for part in module.modules() if isinstance(part, fx.GraphModule)):
        for statement in filter(is_own_op, graph.graph.nodes):
            statement.target = _by_formula
        graph.recompile()

    def run(*arguments: Any) -> Any:
        report = _call.explained.get()
        report.fused += [entry for part in entries for entry in part.fused]
        report.left += [entry for part in entries for entry in part.left]
        return module(*arguments)

    return run


def _reports(module: fx.GraphModule) -> Iterator[Report]:
    yield _find(module, ["cpu", "cuda", "meta"], "native")[1].report
    for part in filter(None, map(_part_called_by, module.graph.nodes)):
        yield from _reports(part)


def _by_formula(*arguments: Any) -> list[torch.Tensor]:
    job, _, inputs = _op.parse(arguments)
    return list(by_formula(job, inputs).values())
