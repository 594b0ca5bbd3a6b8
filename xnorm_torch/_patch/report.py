"""What `patch` returns."""

from __future__ import annotations

import re
from collections import Counter
from collections.abc import Callable


class Report:
    """What `patch` did to a model. It prints as a table, with repeated layers on one line.

    Attributes:
        swapped: the name of each swapped module, and what it runs now.
        skipped: the name of each module that was excluded, or resembles one of ours but was left, and why.
    """

    def __init__(self, swapped: dict[str, str], skipped: dict[str, str], undo: Callable[[], None]) -> None:
        self.swapped = swapped
        self.skipped = skipped
        self._undo = undo

    def undo(self) -> None:
        """Restores the modules that this call of `patch` swapped. Calling it again does nothing."""
        self._undo()

    def __repr__(self) -> str:
        rows = Counter(
            (outcome, re.sub(r"(?<![^.])\d+(?![^.])", "*", name) or "(the model)", detail)
            for outcome, modules in (("swapped", self.swapped), ("left", self.skipped))
            for name, detail in modules.items()
        )
        count_width = len(str(max(rows.values(), default=0)))
        name_width = max((len(name) for _, name, _ in rows), default=0)
        lines = [
            f"  {outcome:7}  {count:{count_width}} × {name:{name_width}}  {detail}"
            for (outcome, name, detail), count in rows.items()
        ]
        return "\n".join([f"xnorm: {len(self.swapped)} swapped, {len(self.skipped)} left", *lines])
