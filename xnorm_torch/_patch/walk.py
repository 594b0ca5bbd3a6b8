"""Examines every module of a model, then commits all the swaps or none."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import nn

from xnorm._backend import check_backend
from xnorm_torch import _experts

from . import reasons
from .callers import recognise_caller
from .experts import ExpertsSwap, why_left
from .glus import projection_width, recognise_glu
from .install import has_foreign_forward, install, installed_swap, uninstall
from .internals import full_shape
from .norms import recognise_norm
from .report import Report
from .selection import selected
from .standin import own_tensors
from .swaps import ActivationSwap, Guard, Swap
from .tracer import Unexplained
from .trial import Rejected, Subject, in_isolation
from .unpatched import unpatched_class

Outcome = Swap | str | None  # a string is the reason why a module is left


def patch(
    model: nn.Module,
    *,
    backend: str = "auto",
    include: Sequence[str] | None = None,
    exclude: Sequence[str] | None = None,
) -> Report:
    """Swaps a model's norms, ropes, MLP activations and experts for xnorm's ops, in place.

    A module is recognised by what it computes, not by its name, and is left alone if anything that it
    does is unexplained. Modules, parameters, hooks and the `state_dict` stay as they were.

    Args:
        model: any module, on any device, `meta` included.
        backend: passed on to each op: "auto", "triton", "native" or "interpret".
        include: `fnmatch` patterns. If given, only the modules whose names match one are swapped.
        exclude: patterns for the modules to leave. Each submodule is matched by its own name.

    Returns:
        A report, with the dictionaries `swapped` and `skipped` and the method `undo()`.
    """
    if not isinstance(model, nn.Module):
        raise TypeError(f"model must be a torch.nn.Module, got {type(model).__name__}")
    check_backend(backend)
    modules = dict(model.named_modules())
    outcomes = in_isolation(_examine_all, modules, selected(model, include, exclude), backend)

    done: list[Callable[[], None]] = []

    def undo() -> None:
        while done:
            done.pop()()

    try:
        for name, outcome in outcomes.items():
            module = modules[name]
            if isinstance(outcome, ExpertsSwap):
                if isinstance(result := outcome.select(module), str):
                    outcomes[name] = result
                else:
                    done.append(result)
            elif isinstance(outcome, Swap):
                done.append(functools.partial(_put_back, module, installed_swap(module)))
                install(module, outcome)
    except BaseException:
        undo()
        raise
    swapped = {name: str(outcome) for name, outcome in outcomes.items() if isinstance(outcome, Swap)}
    skipped = {name: outcome for name, outcome in outcomes.items() if isinstance(outcome, str)}
    return Report(swapped, skipped, undo)


def _put_back(module: nn.Module, previous: Swap | None) -> None:
    if previous is None:
        uninstall(module)
    elif installed_swap(module) is not None:
        install(module, previous)


@dataclass
class _Verdict:
    """A swap, a reason to report, or None; it holds for every module of the same kind that fits `guard`."""

    outcome: Outcome
    guard: Guard


_Known = dict[Any, list[_Verdict]]


def _examine_all(modules: dict[str, nn.Module], chosen: set[nn.Module], backend: str) -> dict[str, Outcome]:
    known: _Known = {}
    outcomes: dict[nn.Module, Outcome] = {}
    for module in reversed(modules.values()):  # children first
        swaps = {name: swap for name, child in module.named_children() if (swap := _swap_of(child, outcomes))}
        # A trace runs through children without weights. If one has a swap, that already does the work. But
        # an activation that has only just been found is better joined to the steps around it.
        parts = [
            name
            for name, swap in swaps.items()
            if not isinstance(swap, ActivationSwap) or installed_swap(module.get_submodule(name))
        ]
        if _experts.is_experts(module):
            outcome: Outcome = _examine_experts(module, backend, known)
        elif all(_has_state(module.get_submodule(name)) for name in parts):
            outcome = _examine(module, parts, backend, known)
        else:
            outcome = reasons.for_wrapper(module, parts)
        if not isinstance(outcome, Swap) and not _is_ours(module):
            norms = {name: swap for name, swap in swaps.items() if module.get_submodule(name) in chosen}
            outcome = recognise_caller(module, norms, backend) or outcome
        outcomes[module] = outcome

    _settle_activations(outcomes)
    for module, outcome in outcomes.items():
        if isinstance(outcome, Swap):
            outcomes[module] = _obstacle(module, outcome, chosen) or outcome
    return {name: outcomes[module] for name, module in modules.items()}


def _swap_of(module: nn.Module, outcomes: dict[nn.Module, Outcome]) -> Swap | None:
    return outcome if isinstance(outcome := outcomes.get(module), Swap) else installed_swap(module)


def _settle_activations(outcomes: dict[nn.Module, Outcome]) -> None:
    """Drops the swap of an activation that a larger swap takes over, or that would gain nothing."""
    in_an_mlp = {child for module in outcomes if _projects(module) for child in module.children()}
    for module in reversed(outcomes):  # parents first
        swap = outcomes[module]
        if not isinstance(swap, Swap):
            continue
        # One kernel of PyTorch's runs an activation at the speed of a copy, unless it is a GELU.
        is_an_mlps_gelu = swap.activation in ("gelu", "gelu_tanh") and (
            module in in_an_mlp or _projects(module)
        )
        if swap.activation and swap.kernels == 1 and not is_an_mlps_gelu:
            outcomes[module] = None
        for child in swap.guard.called(module):
            if isinstance(outcomes.get(child), ActivationSwap):
                outcomes[child] = None
    for module, outcome in outcomes.items():
        parts = [name for name, c in module.named_children() if isinstance(outcomes[c], ActivationSwap)]
        if not parts or not isinstance(outcome, str) or _experts.is_experts(module):
            continue
        if sum(map(_has_state, module.children())) < 3:
            outcomes[module] = reasons.for_wrapper(module, parts)  # an MLP with no gate has no more to swap


def _projects(module: nn.Module) -> bool:
    """Whether it has a forward, and a linear layer to call in it."""
    return getattr(type(module), "forward", None) is not nn.Module.forward and any(
        map(projection_width, module.children())
    )


def _obstacle(module: nn.Module, swap: Swap, chosen: set[nn.Module]) -> str | None:
    if module not in chosen:
        return "excluded"
    if has_foreign_forward(module) and not isinstance(swap, ExpertsSwap):
        return "its forward was replaced on the instance"
    return "already patched" if swap == installed_swap(module) else None


def _is_ours(module: nn.Module) -> bool:
    return any(base.__module__.startswith("xnorm_torch.") for base in unpatched_class(module).__mro__)


def _examine(module: nn.Module, swapped_parts: list[str], backend: str, known: _Known) -> Outcome:
    cls = unpatched_class(module)
    if _is_ours(module):
        return "already an xnorm layer"

    widths = {name: projection_width(child) for name, child in module.named_children() if _has_state(child)}
    projections = {name: width for name, width in widths.items() if width}
    if len(projections) < len(widths) or len(widths) > 3 or (widths and own_tensors(module)):
        return reasons.for_wrapper(module, swapped_parts)

    shapes = [
        (n, t.dtype, torch.nn.parameter.is_lazy(t) or full_shape(t)) for n, t in own_tensors(module).items()
    ]
    return _verdict(
        module, projections, backend, known.setdefault((cls, *shapes, *projections.items()), [])
    ).outcome


def _examine_experts(module: nn.Module, backend: str, known: _Known) -> ExpertsSwap | str:
    if reason := why_left(module):
        return reason
    verdict = _verdict(_experts.gate_alone(module), {}, backend, known.setdefault(type(module), []))
    gate = verdict.outcome if isinstance(verdict.outcome, Swap) else None
    return ExpertsSwap(
        arguments=(), ranks=(), backend=backend, guard=gate.guard if gate else Guard(), gate=gate
    )


def _verdict(
    module: nn.Module, projections: dict[str, int], backend: str, verdicts: list[_Verdict]
) -> _Verdict:
    """One of the `verdicts` on modules of its kind, or else a new one."""
    shareable = not any("forward" in vars(child) for child in module.modules() if not _has_state(child))
    verdict = next((v for v in verdicts if shareable and v.guard.is_current(module)), None)
    if verdict is None:
        verdict = _judge(module, projections, backend)
        if shareable:
            verdicts.append(verdict)
    return verdict


def _judge(module: nn.Module, projections: dict[str, int], backend: str) -> _Verdict:
    subject = Subject(module)
    outcome: Outcome
    try:
        outcome = _recognise(subject, projections, backend)
    except (Unexplained, Rejected) as failure:
        outcome = reasons.for_failure(subject, projections, failure)

    owners = [path[:-1] for path in subject.settings if path[-1] == "__class__"]
    children = tuple(path for path in owners if issubclass(subject.settings[*path, "__class__"], nn.Module))
    guard = Guard(tuple(subject.settings.items()), children, tuple(sorted(subject.methods)))
    if isinstance(outcome, Swap):
        return _Verdict(replace(outcome, guard=guard), guard)
    return _Verdict(outcome, guard)


def _recognise(subject: Subject, projections: dict[str, int], backend: str) -> Swap:
    if projections:
        return recognise_glu(subject, projections, backend)
    try:
        return recognise_norm(subject, backend)
    except (Unexplained, Rejected):
        if own_tensors(subject.module) or not subject.ops & {"chunk", "split", "getitem"}:
            raise
    return recognise_glu(subject, {}, backend)  # a bare activation of a packed input


def _has_state(module: nn.Module) -> bool:
    return any(True for _ in module.parameters()) or any(True for _ in module.buffers())
