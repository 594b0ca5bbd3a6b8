"""From a call on any pytrees to a function of arrays. Every other leaf is static."""

from __future__ import annotations

import dataclasses
import inspect
from collections.abc import Callable, Sequence
from typing import Any

import jax
import numpy as np
from jax.tree_util import Partial

from xnorm_jax._fuse import state


@jax.tree_util.register_static
@dataclasses.dataclass(frozen=True)
class Form:
    """A pytree without its arrays."""

    structure: Any
    leaves: tuple[Any, ...]  # None for an array
    kinds: tuple[Any, ...]  # tells 1 from 1.0 and True, and 0.0 from -0.0

    @classmethod
    def of(cls, tree: Any) -> tuple[Form, list[Any]]:
        leaves, structure = jax.tree.flatten(tree)
        static = tuple(None if _is_array(leaf) else leaf for leaf in leaves)
        kinds = tuple(repr(leaf) if isinstance(leaf, float) else type(leaf) for leaf in static)
        return cls(structure, static, kinds), [leaf for leaf in leaves if _is_array(leaf)]

    def filled(self, arrays: Sequence[Any]) -> Any:
        left = iter(arrays)
        return jax.tree.unflatten(self.structure, [next(left) if a is None else a for a in self.leaves])

    def is_hashable(self) -> bool:
        try:
            hash(self)
        except TypeError:
            return False
        return True

    def trace(self, arrays: Sequence[Any]) -> tuple[Any, Any]:
        """For the form of a `Given`: the call's jaxpr, and the structure of what `Given.finish` takes."""

        def call(*arrays: Any) -> tuple[Form, list[Any]]:
            (f, args, kwargs), changes = state.merge(self.filled(arrays))
            result = f(*args, **kwargs)
            return Form.of((result, changes()))

        jaxpr, shapes = jax.make_jaxpr(call, return_shape=True)(*arrays)
        return jaxpr, jax.tree.structure(shapes)


class Given:
    """A call. A model's own arrays count among its arguments, so that a later call sees their new values."""

    def __init__(self, f: Callable[..., Any], args: Any, kwargs: Any) -> None:
        model = model_of(f)
        pure, self._update = state.split((Partial(f) if model is None else model, args, kwargs))
        self.form, self.arrays = Form.of(pure)

    def finish(self, returned: tuple[Form, list[Any]]) -> Any:
        result, changes = returned[0].filled(returned[1])
        self._update(changes)
        return result


def _is_array(leaf: Any) -> bool:
    return isinstance(leaf, (jax.Array, np.ndarray, jax.ShapeDtypeStruct))


def model_of(f: Any) -> Any:
    """A model, or a method of one, as a pytree that can be called. None for a plain function."""

    def is_model(value: Any) -> bool:
        return state.is_stateful(value) or not jax.tree_util.all_leaves([value])

    if inspect.ismethod(f) and is_model(f.__self__):
        return Partial(f.__func__, f.__self__)
    return f if is_model(f) else None
