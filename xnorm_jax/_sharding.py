"""Run a job on each device's shard, under any kind of mesh axis.

Rows may be split anyhow, and the width at group boundaries. Any other layout is gathered first.
"""

from __future__ import annotations

import functools
import itertools
import math
from collections.abc import Mapping, Sequence
from typing import Any

import jax
from jax import lax
from jax.experimental.custom_partitioning import SdyShardingRule, custom_partitioning
from jax.sharding import AbstractMesh, AxisType, NamedSharding, PartitionSpec

from xnorm._backend import Unavailable
from xnorm._program import Arrays, Job, Shape, output_shapes, row_shape, shapes_of
from xnorm._program.partition import axes_of, column_unit, numbered, splits_width
from xnorm_jax import _launch, _lowering, _private
from xnorm_jax._arrays import NAMESPACE, vary
from xnorm_jax._launch import launch


def conform(job: Job, inputs: Arrays) -> Arrays:
    """Give the inputs the types that `run` works in. JAX then converts their gradients back."""
    inputs = vary(inputs, like=inputs)
    mesh = mesh_of(inputs)
    if not mesh.explicit_axes:
        return inputs
    return _reshard(
        inputs,
        mesh,
        _layout(job, mesh, jax.typeof(inputs[job.lead(inputs)]).sharding.spec, shapes_of(inputs)),
    )


def may_split(inputs: Arrays) -> bool:
    """Whether a job on these arrays may yet be split between devices."""
    mesh = mesh_of(inputs)
    return bool(mesh.explicit_axes or mesh.auto_axes) or (mesh.empty and jax.device_count() > 1)


def run(job: Job, backend: str, inputs: Arrays) -> Arrays:
    mesh = mesh_of(inputs)
    if may_split(inputs):
        rows = row_shape(job, shapes_of(inputs))
        job, numbers = numbered(NAMESPACE, job, None, rows, split=True)
        inputs = inputs | vary(numbers, like=inputs)
    if frozenset(mesh.explicit_axes) - _private.vmapped_axes():
        return vary(_explicit(job, backend, mesh, inputs), like=inputs)

    def kernels(arrays: Arrays) -> Arrays:
        if mesh.auto_axes or (mesh.empty and jax.device_count() > 1):  # `jit` may yet bring a mesh
            return vary(_auto(job, backend, mesh, arrays), like=arrays)
        return vary(launch(job, backend, arrays), like=arrays)

    formula = functools.partial(_launch.stand_in, job)
    symbolic = [a.shape for a in inputs.values() if any(map(jax.export.is_symbolic_dim, a.shape))]
    if backend == "auto":
        return formula(inputs) if symbolic else _lowering.unless_exported(kernels, formula, inputs)
    if symbolic:
        raise Unavailable(
            f"backend={backend!r} needs fixed sizes to plan its launches, got the symbolic shape "
            f"{symbolic[0]}; pass backend='auto'"
        )
    return kernels(inputs)


def _explicit(job: Job, backend: str, mesh: Any, inputs: Arrays) -> Arrays:
    shapes = shapes_of(inputs)
    shapes.update(output_shapes(job, shapes))
    layout = _layout(job, mesh, jax.typeof(inputs[job.lead(inputs)]).sharding.spec, shapes)
    mapped = jax.shard_map(
        functools.partial(_on_shard, run, job, backend, layout),
        mesh=mesh,
        axis_names=frozenset(mesh.explicit_axes) - _private.vmapped_axes(),
        in_specs=({name: layout[name] for name in inputs},),
        out_specs={name: layout[name] for name in job.names},
        check_vma=False,
    )
    return mapped(_reshard(inputs, mesh, layout))


def _auto(job: Job, backend: str, traced_mesh: Any, inputs: Arrays) -> Arrays:
    names, shapes = list(inputs), shapes_of(inputs)
    shapes.update(output_shapes(job, shapes))

    def flat(function: Any) -> Any:
        def on_tuples(*arrays: jax.Array) -> tuple[jax.Array, ...]:
            outputs = function(dict(zip(names, arrays, strict=True)))
            return tuple(outputs[name] for name in job.names)

        return on_tuples

    def partition(mesh: Any, arguments: Any, results: Any) -> Any:
        mesh, given = _decode(mesh, traced_mesh, arguments[names.index(job.lead(names))])
        layout = _layout(job, mesh, given, shapes)
        shardings = {name: NamedSharding(mesh, spec) for name, spec in layout.items()}
        # XLA shards within one manual group, but numbers the devices of a `psum` across all of them.
        whole = traced_mesh if traced_mesh.manual_axes else mesh
        manual = AbstractMesh(whole.axis_sizes, whole.axis_names, (AxisType.Manual,) * len(whole.axis_names))
        # XLA lowers the shard's function on its own, where a callback to the interpreter crashes the process.
        inner = "native" if backend == "interpret" else backend

        def local(arrays: Arrays) -> Arrays:
            with jax.sharding.use_abstract_mesh(manual):
                return jax.jit(functools.partial(_on_shard, launch, job, inner, layout))(arrays)

        return whole, flat(local), tuple(shardings[n] for n in job.names), tuple(shardings[n] for n in names)

    op = custom_partitioning(flat(functools.partial(launch, job, backend)))
    op.def_partition(
        partition,
        infer_sharding_from_operands=lambda *arguments: partition(*arguments)[2],
        sharding_rule=_rule(job, names, shapes),
    )

    def partitioned(arrays: Arrays) -> Arrays:
        return dict(zip(job.names, op(*(arrays[name] for name in names)), strict=True))

    device = _launch.gpu()
    if device is not None and device.vendor == "hip":
        return partitioned(inputs)  # its kernels lie in temporary files, which a later process would not find
    return _lowering.partitioned(partitioned, partition, traced_mesh, (job, backend, names, device), inputs)


def _decode(mesh: Any, traced_mesh: Any, array: Any) -> tuple[Any, PartitionSpec]:
    """The mesh and partitioning of an array, as XLA hands it to `partition`.

    JAX decodes it only when it has the program's mesh at hand (see `_lowering`). Otherwise we try each
    way to put the automatic axes on the array's. If none matches, the array is gathered.
    """
    if not mesh.empty:
        return mesh, array.sharding.spec
    sizes = {axis: traced_mesh.shape[axis] for axis in traced_mesh.auto_axes}
    sizes = sizes or {"devices": array.sharding.num_devices}
    mesh = AbstractMesh(tuple(sizes.values()), tuple(sizes))
    for axes in itertools.permutations(axis for axis, size in sizes.items() if size > 1):
        for places in itertools.combinations_with_replacement(range(-1, array.ndim), len(axes)):
            placed = list(zip(axes, places, strict=True))
            spec = PartitionSpec(*(tuple(a for a, at in placed if at == dim) for dim in range(array.ndim)))
            if _private.same_tiles(NamedSharding(mesh, spec), array.sharding, array.ndim):
                return mesh, spec
    return mesh, PartitionSpec()


def _on_shard(inner: Any, job: Job, backend: str, layout: dict[str, PartitionSpec], inputs: Arrays) -> Arrays:
    """Run on one shard, and sum each gradient, in fp32, over the devices that share its operand."""
    in_use = _axes(layout[job.lead(inputs)])
    sums = {
        name: tuple(a for a in in_use if a not in _axes(layout[name]))
        for name in job.names
        if not job.program.operand(name).in_every_row
    }
    widened = tuple((name, "float32" if sums.get(name) else dtype) for name, dtype in job.outputs)
    outputs = inner(job._replace(outputs=widened), backend, inputs)
    return {
        name: lax.psum(outputs[name], sums[name]).astype(dtype) if sums.get(name) else outputs[name]
        for name, dtype in job.outputs
    }


def _layout(
    job: Job, mesh: Any, given: PartitionSpec, shapes: Mapping[str, Shape]
) -> dict[str, PartitionSpec]:
    """Each array's partitioning, from that of the leading input."""
    shape = row_shape(job, shapes)

    def devices(entry: Any) -> int:
        return math.prod(mesh.shape[axis] for axis in _axes([entry]))

    *entries, columns = list(given) + [None] * (len(shape) - len(given))
    rows = [
        entry if size % devices(entry) == 0 else None for entry, size in zip(entries, shape, strict=False)
    ]
    if not splits_width(job.program, shape[-1], devices(columns)):
        columns = None

    entries = [*rows, columns]
    return {
        name: PartitionSpec(*(None if axis is None else entries[axis] for axis in axes))
        for name, axes in axes_of(job, shapes).items()
    }


def _rule(job: Job, inputs: Sequence[str], shapes: Mapping[str, Shape]) -> Any:
    """Tell Shardy which axes are the same, so that shardings pass through as `_layout` has them."""
    from jax.experimental.custom_partitioning import ArrayMapping, CompoundFactor

    *leading, width = row_shape(job, shapes)
    units, axes = width // column_unit(job.program, width), axes_of(job, shapes)
    whole: dict[str, None] = {}  # factors that must not be split
    sizes: dict[str, Any] = {}

    def kept_whole(factor: str) -> str:
        whole[factor] = None
        return factor

    def factor(place: int, size: int, axis: int | None) -> Any:
        if axis is None:
            return kept_whole(f"whole{size}at{place}")
        if axis < len(leading):
            return f"row{axis}"
        if units == 1 or size == units:
            return kept_whole(f"whole{size}") if units == 1 else "units"
        rest = kept_whole(f"whole{size // units}")
        sizes.update({"units": units, rest: size // units})
        return CompoundFactor("units", rest)

    def factors(name: str) -> Any:
        return ArrayMapping(*map(factor, itertools.count(), shapes[name], axes[name]))

    operands, results = tuple(map(factors, inputs)), tuple(map(factors, job.names))
    alone = {factor for mapping in (*operands, *results) for factor in mapping if isinstance(factor, str)}
    sizes = {factor: size for factor, size in sizes.items() if factor not in alone}
    return SdyShardingRule(operands, results, need_replication_factors=tuple(whole), **sizes)


def _axes(spec: Any) -> tuple[str, ...]:
    return tuple(
        axis for entry in spec if entry for axis in (entry if isinstance(entry, tuple) else (entry,))
    )


def mesh_of(inputs: Arrays) -> Any:
    meshes = [
        jax.sharding.get_abstract_mesh(),
        *(jax.typeof(array).sharding.mesh for array in inputs.values()),
    ]
    return next((mesh for mesh in meshes if not mesh.empty), meshes[0])


def _reshard(inputs: Arrays, mesh: Any, layout: dict[str, PartitionSpec]) -> Arrays:
    return {
        name: jax.sharding.reshard(array, NamedSharding(mesh, layout[name])) for name, array in inputs.items()
    }
