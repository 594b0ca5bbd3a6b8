"""An equation that says which of xnorm's ops a `jit` holds, for `fuse` and `explain` to read.

It has no results, so it is dropped before XLA sees it. It takes all the op's inputs, so no transform can
change the op without passing through it.
"""

from __future__ import annotations

from typing import Any, NamedTuple

from jax.extend.core import Primitive
from jax.interpreters import ad, batching, mlir

from xnorm._program import Arrays, Program


class Mark(NamedTuple):
    program: Program
    backend: str  # the one that was asked for
    as_called: bool  # whether the `jit` still takes the program's inputs by name, and returns its outputs


class Dot(NamedTuple):
    """The mark of `fp8.dot`, whose inputs are `x` and `w`."""

    recipe: str
    backend: str
    as_called: bool


def leave_dot(recipe: str, backend: str, x: Any, w: Any) -> None:
    _mark_p.bind(x, w, mark=Dot(recipe, backend, True))


def leave(program: Program, backend: str, inputs: Arrays) -> None:
    _mark_p.bind(*[inputs[name] for name in program.inputs], mark=Mark(program, backend, True))


def find(jaxpr: Any) -> tuple[Mark | Dot, list[Any]] | None:
    """The mark in the body of a `jit`, and the variables that are the program's inputs."""
    return next(((e.params["mark"], e.invars) for e in jaxpr.eqns if e.primitive is _mark_p), None)


def _transformed(*arguments: Any, mark: Mark | Dot) -> tuple[list[Any], list[Any]]:
    """The rule for `jvp` and for `vmap`. In both, the arrays come last but one."""
    return _mark_p.bind(*arguments[-2], mark=mark._replace(as_called=False)), []


_mark_p = Primitive("xnorm_mark")
_mark_p.multiple_results = True
_mark_p.def_abstract_eval(lambda *avals, mark: [])
_mark_p.def_impl(lambda *arrays, mark: [])
mlir.register_lowering(_mark_p, lambda context, *operands, mark: [])
ad.primitive_jvps[_mark_p] = batching.fancy_primitive_batchers[_mark_p] = _transformed
ad.primitive_transposes[_mark_p] = lambda cotangents, *arrays, mark: [None] * len(arrays)
