"""Choices that must wait until a program is lowered, since one trace serves both `jit` and `jax.export`."""

from __future__ import annotations

import functools
import hashlib
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import jax
from jax.extend.core import Primitive, jaxpr_as_fun
from jax.interpreters import mlir

from xnorm._backend import Unavailable, version
from xnorm._program import Arrays
from xnorm._source import source_digest
from xnorm_jax import _private

Function = Callable[[Arrays], Arrays]
# Takes JAX's lowering context, the traced function, and the operands. Returns the results.
Rule = Callable[..., Sequence[Any]]


def unless_exported(kernels: Function, formula: Function, inputs: Arrays) -> Arrays:
    """Run `kernels`, or `formula` in an exported program: JAX does not promise to load Triton calls later."""
    structure = jax.tree.structure(inputs)

    def flat_formula(*arrays: jax.Array) -> list[jax.Array]:
        return jax.tree.leaves(formula(jax.tree.unflatten(structure, arrays)))

    def rule(context: Any, traced: Any, *operands: Any) -> Sequence[Any]:
        return mlir.lower_fun(flat_formula if _private.exporting(context) else traced)(context, *operands)

    return _lowered_by(rule, kernels, inputs)


def lowered_after(prepare: Callable[[], None], function: Callable[[Any], Any], inputs: Any) -> Any:
    """Run `function`, and call `prepare` just before it is lowered."""

    def rule(context: Any, traced: Any, *operands: Any) -> Sequence[Any]:
        prepare()
        return mlir.lower_fun(traced)(context, *operands)

    return _lowered_by(rule, function, inputs)


def partitioned(function: Function, partition: Any, mesh: Any, facts: Any, inputs: Arrays) -> Arrays:
    """Run `function`, a `custom_partitioning` by `partition`, so that its program can outlive the process.

    JAX names the callback by its address, so the persistent cache would never find the program again. The
    cache's key is taken before the callback makes the kernels, so our name covers all that decides them.

    JAX also refuses to lower a program that shows a `custom_partitioning` when it knows no devices, as in
    an exported gradient. So it is hidden, unless JAX must see it to tell `partition` the mesh.
    """

    def rule(context: Any, traced: Any, *operands: Any) -> Sequence[Any]:
        results = mlir.lower_fun(traced)(_private.with_devices(context), *operands)
        described = repr((facts, mesh, _source(), context.avals_in, _private.target(context)))
        name = f"xnorm-{hashlib.sha256(described.encode()).hexdigest()}"
        if _private.rename_partitioning(context, partition, name) and _private.exporting(context):
            raise Unavailable(
                "jax.export cannot hold xnorm's kernels on automatic mesh axes, where XLA partitions them "
                "by calling back into Python; pass backend='auto'"
            )
        return results

    return _lowered_by(rule, function, inputs, hidden=not (mesh.empty or mesh.manual_axes))


@functools.cache
def _source() -> list[str | None]:
    """All that tells the code that makes the kernels from another."""
    return [
        source_digest(),
        source_digest(Path(__file__).parent),
        *map(version, ("jax", "jax-triton", "triton")),
    ]


def _lowered_by(rule: Rule, function: Function, inputs: Arrays, *, hidden: bool = False) -> Arrays:
    """Run `function`, and have `rule` lower it. JAX's checks look inside the `shown` jaxpr alone."""
    jaxpr, outputs = jax.make_jaxpr(function, return_shape=True)(inputs)
    results = _lowered_by_p.bind(
        *jax.tree.leaves(inputs),
        rule=rule,
        traced=jaxpr_as_fun(jaxpr),
        types=tuple(jaxpr.out_avals),
        shown=None if hidden else jaxpr,
    )
    return jax.tree.unflatten(jax.tree.structure(outputs), results)


# It sits beneath the rules of `_transforms`, so it is never differentiated or mapped.
_lowered_by_p = Primitive("xnorm_lowered_by")
_lowered_by_p.multiple_results = True
# Otherwise JAX wants a rule to expand high-level primitives in `shown`, such as `frexp`. `lower_fun` does it.
_lowered_by_p.is_high = lambda *avals, **_: False  # type: ignore[method-assign]
_lowered_by_p.def_abstract_eval(lambda *avals, types, **_: types)
_lowered_by_p.def_impl(lambda *arrays, traced, **_: traced(*arrays))
mlir.register_lowering(
    _lowered_by_p, lambda context, *operands, rule, traced, **_: rule(context, traced, *operands)
)
