"""Every private JAX API that the ops use. Both serve meshes whose axes are not all of one kind."""

from __future__ import annotations

from typing import Any

from jax._src import core


def vmapped_axes() -> frozenset[Any]:
    """The explicit mesh axes that an enclosing `vmap` maps over, which `shard_map` must not be given."""
    return core.get_axis_env().explicit_mesh_axis_names


def same_tiles(a: Any, b: Any, ndim: int) -> bool:
    """`a.is_equivalent_to(b, ndim)`, for shardings on a mesh that has no devices yet."""
    return bool(a._to_xla_hlo_sharding(ndim) == b._to_xla_hlo_sharding(ndim))
