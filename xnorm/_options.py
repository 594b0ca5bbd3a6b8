"""The records for rope, dropout and routing, and how a call takes arrays out of its options."""

from __future__ import annotations

from dataclasses import dataclass
from numbers import Integral
from typing import Any, NamedTuple

from xnorm import _values
from xnorm._program.operands import ROUTING


@dataclass(frozen=True, eq=False)
class Rope:
    """A rotary embedding, as the last step of a norm: `h * cos + turn(h) * sin`.

    It acts on the first R columns of each head, and leaves the rest.

    Args:
        cos: A vector, or an array of `x`'s rank with 1 on any leading axes. Its last axis is R.
        sin: Likewise.
        interleaved: `turn` maps neighbouring columns `(a, b)` to `(-b, a)`. Otherwise it maps the two halves.
        per_pair: The tables have one value for both columns of a pair, so R is twice their last axis.
        head_size: The columns of a head; by default the norm's group, or else the whole width.
    """

    cos: Any
    sin: Any
    interleaved: bool = False
    per_pair: bool = False
    head_size: int | None = None

    def __post_init__(self) -> None:
        _values.flag("interleaved", self.interleaved)
        _values.flag("per_pair", self.per_pair)
        _values.integer_or_none("head_size", self.head_size)


@dataclass(frozen=True, eq=False)
class Dropout:
    """Zero each element with probability `p`, and scale the rest by `1 / (1 - p)`.

    The mask is a function of the seed and of the element's row-major index, in both frameworks.

    Args:
        p: From 0 to 1.
        seed: An int, an int32 array of one element, or a JAX key. In PyTorch, None draws one from the
            device's generator at each call.
    """

    p: float
    seed: Any = None

    def __post_init__(self) -> None:
        if _values.number("dropout.p", self.p, least=0.0) > 1:
            raise ValueError(f"dropout.p must be at most 1, got {self.p}")


class Routing(NamedTuple):
    """Which rows each expert gets. `route` makes it, and `dispatch` and `combine` take it.

    Args:
        sizes: How many, in int32, as `lax.ragged_dot` takes them.
        offsets: Their running sum, as `grouped_mm` takes it.
        places: For xnorm's own use. Each slot's row, with its bits inverted if no expert here has the slot.
    """

    sizes: Any
    offsets: Any
    places: Any


# Each of these puts an option's arrays and numbers among a call's `arrays`, and returns the rest of it.


def unpack_rope(name: str, rope: Any, arrays: dict[str, Any]) -> tuple[Any, ...]:
    _values.instance(name, rope, Rope)
    arrays["cos"], arrays["sin"] = rope.cos, rope.sin
    return rope.interleaved, rope.per_pair, rope.head_size


def unpack_dropout(name: str, dropout: Any, arrays: dict[str, Any]) -> float:
    _values.instance(name, dropout, Dropout)
    seed = dropout.seed
    if dropout.p and seed is not None:
        whole = isinstance(seed, (int, Integral)) and not isinstance(seed, bool)
        arrays["dropout.seed"] = (int(seed) + 2**31) % 2**32 - 2**31 if whole else seed
    return dropout.p


def unpack_routing(name: str, routing: Any, arrays: dict[str, Any]) -> None:
    if not isinstance(routing, Routing):
        raise TypeError(f"{name} must be what `route` returns, got {type(routing).__name__}")
    arrays[ROUTING] = routing.places


def unpack_pair(name: str, pair: Any, arrays: dict[str, Any]) -> int | None:
    """Where one array may stand instead, the builder says so."""
    if not isinstance(pair, (tuple, list)):
        arrays[name] = pair
        return None
    arrays.update({f"{name}[{place}]": array for place, array in enumerate(pair) if array is not None})
    return len(pair)
