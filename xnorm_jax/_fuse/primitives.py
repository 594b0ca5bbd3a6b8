"""JAX's primitives as nodes of the neutral graph. Each rule takes a primitive's inputs and its parameters."""

from __future__ import annotations

import itertools
import math
import operator
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np

from xnorm._recognise.graph import Graph, Node
from xnorm._recognise.transposes import permuted

FLOATS = ("float64", "float32", "float16", "bfloat16")
MATMULS = (
    "dot_general", "conv_general_dilated", "ragged_dot", "ragged_dot_general", "ffi_call", "pallas_call",
    "dot_product_attention_fwd_wrapper",
)  # fmt: skip
# Those without a rule. `min` and `clamp` have other gradients at the limit than the graph's `clamp`.
POINTWISE = (
    "abs", "acos", "acosh", "asin", "asinh", "atan", "atan2", "atanh", "cbrt", "ceil", "clamp", "cos", "cosh",
    "eq", "erf_inv", "exp", "exp2", "expm1", "floor", "ge", "gt", "is_finite", "le", "log", "log1p", "lt",
    "max", "min", "ne", "pow", "reduce_precision", "rem", "round", "select_n", "sign", "sin", "sinh", "tan",
)  # fmt: skip


class Unknown(Exception):
    """The primitive has no rule, or none with these arguments."""


class Call(NamedTuple):
    graph: Graph
    shapes: list[tuple[int, ...]]  # of the primitive's results
    dtype: str  # of the first
    known: list[Any]  # of each input: its value, if it is a small array that is known while tracing

    def of(self, op: str, *inputs: Node | float, detail: Any = None) -> Node:
        node = self.graph.elementwise(op, inputs, self.dtype, detail)
        if node.op == "constant":
            node.detail = rounded(node.detail, self.dtype)
        return node

    def moved(self, op: str, x: Node, detail: Any = None) -> Node:
        return self.graph.add(op, [x], self.shapes[0], self.dtype, detail)


def rounded(value: Any, dtype: str) -> float:
    with np.errstate(over="ignore"):
        return float(np.asarray(value).astype(dtype).item())


def _number(node: Node) -> float:
    if node.op != "constant" or not math.isfinite(node.detail):
        raise Unknown
    return float(node.detail)


def _cast(c: Call, x: Node, **_: Any) -> Node:
    if x.op == "constant":
        return c.graph.add("constant", (), x.shape, c.dtype, rounded(x.detail, c.dtype))
    if x.dtype not in FLOATS:
        raise Unknown
    return c.moved("cast", x)


def _max(c: Call, a: Node, b: Node) -> Node:
    x, least = (b, a) if a.op == "constant" else (a, b)
    return c.of("floor", x, detail=_number(least))


def _select(c: Call, which: Node, *cases: Node) -> Node:
    """`jnp.var` selects by whether it has enough elements."""
    choices = [] if c.known[0] is None else np.unique(c.known[0]).tolist()
    if len(choices) != 1 or not 0 <= choices[0] < len(cases):
        raise Unknown
    return c.moved("cast", cases[int(choices[0])])


def _sum(c: Call, x: Node, axes: Sequence[int], **_: Any) -> Node:
    return c.graph.reshape(c.graph.sum(x, axes, c.dtype), c.shapes[0]) if axes else c.moved("cast", x)


def _reshape(c: Call, x: Node, **params: Any) -> Node:
    if params["dimensions"] is not None:
        raise Unknown
    return c.moved("reshape", x)


def _broadcast(c: Call, x: Node, broadcast_dimensions: Sequence[int], **_: Any) -> Node:
    if list(broadcast_dimensions) != sorted(broadcast_dimensions):
        raise Unknown
    sizes = dict(zip(broadcast_dimensions, x.shape, strict=True))
    x = c.graph.reshape(x, [sizes.get(axis, 1) for axis in range(len(c.shapes[0]))])
    return x if x.shape == c.shapes[0] else c.moved("expand", x)


def _slice(c: Call, x: Node, start_indices: Any, limit_indices: Any, strides: Any, **_: Any) -> Node:
    for axis, bounds in enumerate(
        zip(start_indices, limit_indices, strides or itertools.repeat(1), strict=False)
    ):
        if c.shapes[0][axis] != x.shape[axis]:
            x = c.graph.slice(x, axis, *map(int, bounds))
    return x


def _split(c: Call, x: Node, axis: int, sizes: Sequence[int], **_: Any) -> list[Node]:
    starts = itertools.accumulate(map(int, sizes), initial=0)
    return [c.graph.slice(x, axis, start, stop) for start, stop in itertools.pairwise(starts)]


def _unstack(c: Call, x: Node, axis: int, **_: Any) -> list[Node]:
    return [c.moved("reshape", part) for part in _split(c, x, axis, [1] * len(c.shapes))]


def _join(c: Call, *parts: Node, dimension: int, **_: Any) -> Node:
    return c.graph.add("join", parts, c.shapes[0], c.dtype, (dimension,))


def _stack(c: Call, *parts: Node, axis: int, **_: Any) -> Node:
    return _join(
        c, *[c.graph.reshape(a, (*a.shape[:axis], 1, *a.shape[axis:])) for a in parts], dimension=axis
    )


def _reverse(c: Call, x: Node, dimensions: Sequence[int]) -> Node:
    for axis in dimensions:
        x = c.graph.slice(x, axis, c.shapes[0][axis] - 1, -1, -1)
    return x


def _scatter(c: Call, x: Node, _: Node, update: Node, dimension_numbers: Any, **__: Any) -> Node:
    """`x.at[..., start:stop:step].set(update)`, which has one window, or else one for each index."""
    numbers, shape, indices = dimension_numbers, c.shapes[0], c.known[1]
    if indices is None or len(numbers.scatter_dims_to_operand_dims) != 1 or numbers.operand_batching_dims:
        raise Unknown
    (axis,), inserted = numbers.scatter_dims_to_operand_dims, numbers.inserted_window_dims
    windows = tuple(a for a in range(len(shape)) if a not in inserted)
    if (
        inserted not in ((), (axis,))
        or numbers.update_window_dims != windows
        or len(update.shape) != len(shape)
    ):
        raise Unknown
    indices, count = indices.ravel().tolist(), update.shape[axis]
    assert isinstance(count, int)
    start, step = indices[0], indices[1] - indices[0] if len(indices) > 1 else 1
    stop = start + (count - 1) * step + 1
    if step < 1 or start < 0 or stop > shape[axis] or indices != [*range(start, stop, step)][: len(indices)]:
        raise Unknown
    if update.shape != (*shape[:axis], count, *shape[axis + 1 :]):
        raise Unknown
    return c.graph.add("put", [x, update], shape, c.dtype, (axis, start, stop, step))


def _function(op: str, detail: Any = None) -> Callable[..., Node]:
    return lambda c, *inputs, **_: c.of(op, *inputs, detail=detail)


RULES: dict[str, Callable[..., Node | list[Node]]] = {
    **{name: _function(name) for name in ("add", "sub", "mul", "div", "tanh", "erf", "erfc")},
    **{name: _function("pow", power) for name, power in (("sqrt", 0.5), ("rsqrt", -0.5), ("square", 2))},
    "logistic": _function("sigmoid"),
    "neg": lambda c, x: c.of("mul", x, -1),
    "integer_pow": lambda c, x, y: c.of("pow", x, detail=y),
    "pow": lambda c, x, y: c.of("pow", x, detail=_number(y)),
    "max": _max,
    "select_n": _select,
    "reduce_sum": _sum,
    # Inside `shard_map`, `pvary` only changes a type, which the writer sees to.
    **dict.fromkeys(("convert_element_type", "copy", "pvary"), _cast),
    "reshape": _reshape,
    "squeeze": lambda c, x, **_: c.moved("reshape", x),
    "transpose": lambda c, x, permutation: permuted(c.graph, x, tuple(map(int, permutation))),
    "broadcast_in_dim": _broadcast,
    "slice": _slice,
    "split": _split,
    "unstack": _unstack,
    "concatenate": _join,
    "stack": _stack,
    "rev": _reverse,
    "scatter": _scatter,
}


def _spread(x: Any, shape: Sequence[int], broadcast_dimensions: Sequence[int], **_: Any) -> Any:
    sizes = dict(zip(broadcast_dimensions, x.shape, strict=True))
    return np.broadcast_to(x.reshape([sizes.get(axis, 1) for axis in range(len(shape))]), shape)


# The same in NumPy, for the indices and conditions that `jax.numpy` works out from literals.
IN_NUMPY: dict[str, Callable[..., Any]] = {
    **{
        name: lambda a, b, name=name, **_: getattr(operator, name)(a, b)
        for name in ("add", "sub", "mul", "gt")
    },
    **dict.fromkeys(("convert_element_type", "pvary"), lambda x, **_: x),
    "iota": lambda shape, dimension, **_: np.indices(shape)[dimension],
    "broadcast_in_dim": _spread,
}
