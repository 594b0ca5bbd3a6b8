"""Nested arguments, taken apart and put together again.

JAX's own flattening sorts a dict's keys and does not look into subclasses of the built-in containers,
such as `torch.return_types.max`. This one does, and leaves every other registered node to JAX.
"""

from __future__ import annotations

from collections import OrderedDict
from collections.abc import Callable, Iterable, Iterator
from typing import Any, NamedTuple


class Node(NamedTuple):
    """The structure of a container, hashable. A leaf's structure is `None`."""

    kind: Any  # a container's class, or a one-level JAX treedef
    keys: tuple[Any, ...]
    children: tuple[Node | None, ...]


class Skeleton(NamedTuple):
    """A tree without its arrays: a cache key, if the leaves that stayed are hashable."""

    structure: Node | None
    # `None` where an array was, else (type, leaf). The type keeps 1, 1.0 and True apart.
    slots: tuple[tuple[type, Any] | None, ...]

    def fill(self, arrays: Iterable[Any]) -> Any:
        """The tree, with `arrays` in the places of those taken out."""
        remaining = iter(arrays)
        return _build(self.structure, (next(remaining) if slot is None else slot[1] for slot in self.slots))

    def paths(self) -> list[str]:
        """Where each array was, such as `['params'][0]`."""
        return [path for path, slot in zip(_paths(self.structure), self.slots, strict=True) if slot is None]

    def require_hashable(self) -> None:
        """Raise unless this skeleton of `(args, kwargs)` can key a compilation."""
        for path, slot in zip(_paths(self.structure), self.slots, strict=True):
            try:
                hash(slot)
            except TypeError:
                assert slot is not None
                raise TypeError(
                    f"{argument_name(path)} is a {slot[0].__name__}; expected an array or a hashable constant"
                ) from None


def argument_name(path: str) -> str:
    """A path into `(args, kwargs)`, as the caller would write it."""
    return ("args" if path.startswith("[0]") else "kwargs") + path[len("[0]") :]


def split(jax: Any, tree: Any, is_array: Callable[[Any], bool]) -> tuple[list[Any], Skeleton]:
    """The arrays of `tree`, and all the rest of it."""
    leaves: list[Any] = []
    structure = _flatten(jax, tree, leaves)
    slots = tuple(None if is_array(leaf) else (type(leaf), leaf) for leaf in leaves)
    arrays = [leaf for leaf, slot in zip(leaves, slots, strict=True) if slot is None]
    return arrays, Skeleton(structure, slots)


def _flatten(jax: Any, item: Any, leaves: list[Any]) -> Node | None:
    kind: Any = type(item)
    if kind not in (dict, OrderedDict, list, tuple) and not jax.tree_util.all_leaves([item]):
        children, kind = jax.tree.flatten(item, is_leaf=lambda child: child is not item)
        keys = tuple(range(len(children)))
    elif isinstance(item, dict):
        keys, children = tuple(item), item.values()
    elif isinstance(item, list | tuple):
        keys, children = tuple(range(len(item))), item
    else:
        leaves.append(item)
        return None
    return Node(kind, keys, tuple(_flatten(jax, child, leaves) for child in children))


def _build(node: Node | None, leaves: Iterator[Any]) -> Any:
    if node is None:
        return next(leaves)
    children = [_build(child, leaves) for child in node.children]
    if not isinstance(node.kind, type):
        return node.kind.unflatten(children)
    return node.kind(dict(zip(node.keys, children, strict=True)) if issubclass(node.kind, dict) else children)


def _paths(node: Node | None, prefix: str = "") -> Iterator[str]:
    if node is None:
        yield prefix
    else:
        for key, child in zip(node.keys, node.children, strict=True):
            yield from _paths(child, f"{prefix}[{key!r}]")
