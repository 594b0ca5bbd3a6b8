"""`include` and `exclude`."""

from __future__ import annotations

from collections.abc import Sequence
from fnmatch import fnmatchcase

from torch import nn


def selected(
    model: nn.Module, include: Sequence[str] | None, exclude: Sequence[str] | None
) -> set[nn.Module]:
    """A module that has several names is matched by any of them."""
    names = [*model.named_modules(remove_duplicate=False)]

    def matching(option: str, patterns: Sequence[str]) -> set[nn.Module]:
        if not isinstance(patterns, list | tuple) or not all(isinstance(p, str) for p in patterns):
            raise TypeError(f"{option} must be a list of patterns, got {patterns!r}")
        return {module for name, module in names if any(fnmatchcase(name, p) for p in patterns)}

    included = matching("include", ["*"] if include is None else include)
    return included - matching("exclude", [] if exclude is None else exclude)
