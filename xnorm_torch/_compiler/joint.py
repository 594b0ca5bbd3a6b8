"""Adds a pass over the graph that holds both the forward and the backward pass.

Inductor has no public way to do that, so this uses its private one.
"""

from __future__ import annotations

from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

from torch import fx
from torch._inductor import config
from torch._inductor.custom_graph_pass import CustomGraphPass, get_hash_for_files

SETTING = "joint_custom_post_pass"


def with_pass(options: Mapping[str, Any], function: Callable[[fx.Graph], None]) -> dict[str, Any]:
    """Inductor's options. Any pass that they had, such as the user's own, runs after this one."""
    others = options.get(SETTING, getattr(config, SETTING)) or []
    return {**options, SETTING: _Pass(function, [*others] if isinstance(others, (list, tuple)) else [others])}


class _Pass(CustomGraphPass):
    def __init__(self, function: Callable[[fx.Graph], None], others: list[Any]) -> None:
        self._function, self._others = function, others

    def __call__(self, graph: fx.Graph) -> None:
        for function in (self._function, *self._others):
            function(graph)

    def uuid(self) -> Any:
        """For the key of Inductor's cache. With None, nothing is cached."""
        theirs = [other.uuid() if isinstance(other, CustomGraphPass) else None for other in self._others]
        ours = get_hash_for_files(tuple(sorted(map(str, Path(__file__).parent.glob("*.py")))))
        return None if None in theirs else (ours, self._function.__name__, *theirs)
