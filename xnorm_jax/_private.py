"""Every private JAX API that the ops use, each for a need that no public one meets."""

from __future__ import annotations

import dataclasses
import itertools
from typing import Any

import jax
import numpy as np
from jax._src import core, custom_partitioning
from jax.extend.mlir import ir
from jax.sharding import AbstractMesh, Mesh


def vmapped_axes() -> frozenset[Any]:
    """The explicit mesh axes that an enclosing `vmap` maps over, which `shard_map` must not be given."""
    return core.get_axis_env().explicit_mesh_axis_names


def same_tiles(a: Any, b: Any, ndim: int) -> bool:
    """`a.is_equivalent_to(b, ndim)`, for shardings on a mesh that has no devices yet."""
    return bool(a._to_xla_hlo_sharding(ndim) == b._to_xla_hlo_sharding(ndim))


def exporting(context: Any) -> bool:
    """Whether a lowering rule was called by `jax.export`."""
    return bool(context.module_context.lowering_parameters.for_export)


def target(context: Any) -> tuple[Any, ...]:
    """The platforms and the mesh that a lowering rule was called for, with no word of particular devices."""
    axes = context.module_context.axis_context
    if hasattr(axes, "mesh"):  # inside `shard_map`
        return context.module_context.platforms, axes.mesh.abstract_mesh, sorted(axes.manual_axes, key=str)
    return context.module_context.platforms, axes.abstract_mesh, axes.num_devices


def with_devices(context: Any) -> Any:
    """A lowering context that `custom_partitioning` accepts. It needs devices, but only counts them."""
    axes = context.module_context.axis_context
    if isinstance(getattr(axes, "mesh", None), AbstractMesh):  # inside `shard_map`, with no mesh set
        grid = np.reshape(_any_devices(axes.mesh.size), axes.mesh.axis_sizes)
        axes = dataclasses.replace(axes, mesh=Mesh(grid, axes.mesh.axis_names, axes.mesh.axis_types))
    elif not hasattr(axes, "mesh") and axes.device_assignment is None:
        axes = dataclasses.replace(axes, device_assignment=_any_devices(axes.num_devices))
    else:
        return context
    return context.replace(module_context=context.module_context.replace(axis_context=axes))


def _any_devices(count: int) -> tuple[Any, ...]:
    return tuple(itertools.islice(itertools.cycle(jax.devices()), count))


def rename_partitioning(context: Any, partition: Any, name: str) -> bool:
    """Rename the callback of the `custom_partitioning` just lowered with `partition`. False if it has none.

    JAX's own remedy is a global flag, which drops every library's callbacks from the cache's key.
    """
    callbacks, found = custom_partitioning._sharding_callbacks, False
    block: Any = ir.InsertionPoint.current.block
    for op in block:
        if (
            op.operation.name != "stablehlo.custom_call"
            or op.call_target_name.value != "CustomSPMDPartitioning"
        ):
            continue
        callback = callbacks[op.attributes["backend_config"].value_bytes]
        if callback.partition is partition:
            # The table is weak. Programs that share a name share one entry, and each keeps it alive.
            context.module_context.add_keepalive(callbacks.setdefault(name.encode(), callback))
            op.attributes["backend_config"], found = ir.StringAttr.get(name), True
    return found
