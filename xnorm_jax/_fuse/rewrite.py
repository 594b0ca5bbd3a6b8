"""Finds the ops in a jaxpr and in the bodies of its loops and branches, and runs it with them."""

from __future__ import annotations

import dataclasses
import functools
import heapq
import operator
from collections.abc import Sequence
from typing import Any

import jax

from xnorm._recognise import find
from xnorm._recognise.report import Report
from xnorm_jax import _mark
from xnorm_jax._fuse import casts
from xnorm_jax._fuse.reader import Reading
from xnorm_jax._fuse.statements import Block, Statement
from xnorm_jax._fuse.writer import write

# The parameters that hold a primitive's bodies. Any other, such as a `custom_vjp`, keeps its own.
BODIES = {
    **dict.fromkeys(("jit", "scan", "remat2", "shard_map"), ("jaxpr",)),
    "while": ("cond_jaxpr", "body_jaxpr"),
    "cond": ("branches",),
}


class Rewrite:
    """Layers often share a body, so `done` has the rewrite of each that was seen."""

    def __init__(self, jaxpr: Any, backend: str, done: dict[Any, Rewrite] | None = None) -> None:
        self._jaxpr, self._block, done = (
            jaxpr,
            casts.shared(Block.of(jaxpr), backend),
            {} if done is None else done,
        )
        self._bodies: list[tuple[int, Rewrite]] = []  # each with its statement's position

        def rewrite(position: int, body: Any) -> Rewrite:
            done[body] = done.get(body) or Rewrite(body, backend, done)
            self._bodies.append((position, done[body]))
            return done[body]

        for position, statement in enumerate(self._block.statements):
            if statement.name != "jit" or _mark.find(statement.params["jaxpr"]) is None:
                bodies = {name: statement.params[name] for name in BODIES.get(statement.name, ())}
                bodies = jax.tree.map(functools.partial(rewrite, position), bodies)
                if any(body._changes for body in jax.tree.leaves(bodies)):
                    statement.function = functools.partial(_run_with, statement, bodies)

        reading = Reading(self._block)
        fusions, self._found = find(reading.graph)
        # The statements with a function are those of dots, and those whose bodies change.
        self._changes: bool = bool(fusions) or any(statement.function for statement in self._block.statements)
        self.run = write(self._block, reading, fusions, backend).run

    @functools.cached_property
    def report(self) -> Report:
        def entries(kind: str) -> list[Any]:
            own = [(int(entry.source), entry) for entry in getattr(self._found, kind)]
            own = [(at, dataclasses.replace(e, source=self._block.statements[at].source())) for at, e in own]
            nested = [(at, entry) for at, body in self._bodies for entry in getattr(body.report, kind)]
            return [entry for _, entry in heapq.merge(own, nested, key=operator.itemgetter(0))]

        return Report(entries("fused"), entries("left"))

    @functools.cached_property
    def jaxpr(self) -> Any:
        """The `jit` keeps the constants of inlined calls to itself, since `remat` takes a body with none."""
        return jax.make_jaxpr(jax.jit(self.run))(*self._jaxpr.in_avals) if self._changes else self._jaxpr


def _run_with(statement: Statement, bodies: dict[str, Any], *arrays: Any) -> Sequence[Any]:
    if statement.name != "shard_map":
        return statement.bind(*arrays, **jax.tree.map(operator.attrgetter("jaxpr"), bodies))
    params = statement.params  # its body can only be traced inside it, where the mesh's axes have names
    return jax.shard_map(
        lambda *shards: tuple(bodies["jaxpr"].run(*shards)),
        axis_names=params["newly_manual_axes"],
        **{name: params[name] for name in ("mesh", "in_specs", "out_specs", "check_vma")},
    )(*arrays)
