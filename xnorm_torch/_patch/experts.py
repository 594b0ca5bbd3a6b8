"""The experts of a transformers model. They keep their class, and select another implementation."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from xnorm_torch import _experts

from .swaps import Swap


@dataclass(frozen=True, kw_only=True)
class ExpertsSwap(Swap):
    gate: Swap | None  # None if it is no op of ours, and the module's own runs

    def select(self, module: Any) -> Callable[[], None] | str:
        """Gives a function that undoes it, or the reason why the module is left."""
        before = module.config
        if reason := _experts.select(module, self.backend, self.gate):  # type: ignore[arg-type]
            return reason

        def undo() -> None:
            chosen = module.config
            _experts.restore(module)
            if module.config is not chosen:  # or else an earlier patch has been undone
                module.config = before

        return undo

    def __str__(self) -> str:
        return f"experts, {self.gate or 'with their own gate'}"
