"""Examines every module of a model, then commits all the swaps or none."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import nn

from xnorm._backend import check_backend

from . import reasons
from .callers import recognise_caller
from .glus import projection_width, recognise_glu
from .install import has_foreign_forward, install, installed_swap, uninstall
from .internals import full_shape
from .norms import recognise_norm
from .pending import can_wait
from .report import Report
from .selection import selected
from .standin import own_tensors
from .swaps import ActivationSwap, GluSwap, Guard, Swap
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

    swaps = {name: outcome for name, outcome in outcomes.items() if isinstance(outcome, Swap)}
    done: list[tuple[nn.Module, Swap | None]] = []

    def undo() -> None:
        while done:
            module, previous = done.pop()
            if previous is None:
                uninstall(module)
            elif installed_swap(module) is not None:
                install(module, previous)

    try:
        for name, swap in swaps.items():
            done.append((modules[name], installed_swap(modules[name])))
            install(modules[name], swap)
    except BaseException:
        undo()
        raise
    skipped = {name: outcome for name, outcome in outcomes.items() if isinstance(outcome, str)}
    return Report({name: str(swap) for name, swap in swaps.items()}, skipped, undo)


@dataclass
class _Verdict:
    """A swap, a reason to report, or None; it holds for every module of the same kind that fits `guard`."""

    outcome: Outcome
    guard: Guard


def _examine_all(modules: dict[str, nn.Module], chosen: set[nn.Module], backend: str) -> dict[str, Outcome]:
    known: dict[Any, list[_Verdict]] = {}
    outcomes: dict[nn.Module, Outcome] = {}

    def swap_of(module: nn.Module) -> Swap | None:
        return outcome if isinstance(outcome := outcomes.get(module), Swap) else installed_swap(module)

    for module in reversed(modules.values()):  # children first
        swapped = {name: child for name, child in module.named_children() if swap_of(child)}
        activations = {name: c for name, c in swapped.items() if isinstance(swap_of(c), ActivationSwap)}
        # A trace runs through children without weights. If one is a norm with a swap, that does the work.
        if all(_has_state(child) or name in activations for name, child in swapped.items()):
            outcome = _examine(module, [name for name in swapped if name not in activations], backend, known)
        else:
            outcome = reasons.for_wrapper(module, swapped)
        if activations:
            outcome = _share_activations(module, outcome, activations, outcomes)
        if not isinstance(outcome, Swap) and not _is_ours(module):
            norms = [
                n for n, c in swapped.items() if can_wait(swap_of(c) if c in chosen else installed_swap(c))
            ]
            outcome = recognise_caller(module, norms, backend) or outcome
        outcomes[module] = outcome

    in_an_mlp = {child for module in modules.values() if _projects(module) for child in module.children()}
    for module, outcome in outcomes.items():
        if isinstance(outcome, Swap) and not _is_worth_it(outcome, module in in_an_mlp):
            outcomes[module] = None
        elif isinstance(outcome, Swap):
            outcomes[module] = _obstacle(module, outcome, chosen) or outcome
    return {name: outcomes[module] for name, module in modules.items()}


def _share_activations(
    module: nn.Module, outcome: Outcome, activations: dict[str, nn.Module], outcomes: dict[nn.Module, Outcome]
) -> Outcome:
    """A swap that joins an activation to more steps takes it over. Otherwise the activation has its own."""
    if not isinstance(outcome, Swap):
        is_plain_mlp = sum(map(_has_state, module.children())) < 3
        worth_it = [name for name, child in activations.items() if _is_worth_it(outcomes.get(child), True)]
        return reasons.for_wrapper(module, worth_it) if worth_it and is_plain_mlp else outcome
    called = [child for name, child in activations.items() if (name,) in outcome.guard.children]
    if called and outcome.activation is not None:
        return None
    outcomes.update(dict.fromkeys(called))
    return outcome


def _is_worth_it(outcome: Outcome, in_an_mlp: bool) -> bool:
    """One kernel of PyTorch's runs an activation at the speed of a copy, unless it is a GELU."""
    if not isinstance(outcome, Swap) or outcome.activation is None or outcome.kernels > 1:
        return True
    return outcome.activation in ("gelu", "gelu_tanh") and (in_an_mlp or isinstance(outcome, GluSwap))


def _projects(module: nn.Module) -> bool:
    """Whether it has a forward, and a linear layer to call in it."""
    return getattr(type(module), "forward", None) is not nn.Module.forward and any(
        map(projection_width, module.children())
    )


def _obstacle(module: nn.Module, swap: Swap, chosen: set[nn.Module]) -> str | None:
    if module not in chosen:
        return "excluded"
    if has_foreign_forward(module):
        return "its forward was replaced on the instance"
    return "already patched" if swap == installed_swap(module) else None


def _is_ours(module: nn.Module) -> bool:
    return any(base.__module__.startswith("xnorm_torch.") for base in unpatched_class(module).__mro__)


def _examine(
    module: nn.Module, swapped_parts: list[str], backend: str, known: dict[Any, list[_Verdict]]
) -> Outcome:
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
    verdicts = known.setdefault((cls, *shapes, *projections.items()), [])
    shareable = not any("forward" in vars(child) for child in module.modules() if not _has_state(child))
    verdict = next((v for v in verdicts if shareable and v.guard.is_current(module)), None)
    if verdict is None:
        verdict = _judge(module, projections, backend)
        if shareable:
            verdicts.append(verdict)
    return verdict.outcome


def _judge(module: nn.Module, projections: dict[str, int], backend: str) -> _Verdict:
    subject = Subject(module)
    outcome: Outcome
    try:
        outcome = _recognise(subject, projections, backend)
    except (Unexplained, Rejected) as failure:
        outcome = reasons.for_failure(subject, projections, failure)

    owners = [path[:-1] for path in subject.settings if path[-1] == "__class__"]
    children = tuple(path for path in owners if issubclass(subject.settings[*path, "__class__"], nn.Module))
    guard = Guard(tuple(subject.settings.items()), children)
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
