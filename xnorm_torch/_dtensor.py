"""DTensor inputs: run the op on each rank's shard."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch
from torch.distributed.tensor import DTensor, Partial, Replicate, Shard

from xnorm._plan import dense_strides, fresh_outputs
from xnorm._program import Arrays, Program, forward_job, output_shapes, row_shape, shapes_of
from xnorm._program.partition import axes_of, numbered, splits_width
from xnorm_torch._arrays import NAMESPACE


def on_shards(program: Program, inputs: Arrays, run: Callable[[Program, Arrays], Arrays]) -> Arrays:
    """Keep the leading input's sharding where the op allows it, and bring the other inputs into line."""
    mesh = next(a for a in inputs.values() if isinstance(a, DTensor)).device_mesh
    whole = [Replicate()] * mesh.ndim
    lead = inputs[program.lead]
    job = forward_job(program, for_backward=False)
    job, numbers = numbered(NAMESPACE, job, lead, row_shape(job, shapes_of(inputs)), split=True)
    program, inputs = job.program, inputs | numbers
    spread: dict[str, Any] = {
        name: a
        if isinstance(a, (float, int, DTensor))
        else DTensor.from_local(a, mesh, whole, run_check=False)
        for name, a in inputs.items()
    }
    shapes = shapes_of(inputs)
    axes = axes_of(job, shapes | output_shapes(job, shapes))
    *leading, width = row_shape(job, shapes)
    columns = Shard(len(leading))

    rows: list[Any] = [
        p if type(p) is Shard and p.dim in axes[program.lead] else Replicate()
        for p in spread[program.lead].placements
    ]
    shards = 1
    for axis, placement in enumerate(rows):
        shards *= mesh.size(axis) if placement == columns else 1
    if not splits_width(program, width, shards):
        rows = [Replicate() if p == columns else p for p in rows]

    def placed(name: str) -> list[Any]:
        return [
            Shard(axes[name].index(p.dim)) if p.is_shard() and p.dim in axes[name] else Replicate()
            for p in rows
        ]

    def local(name: str, tensor: Any) -> Any:
        if name not in program.differentiable:  # `to_local` cannot take None for a gradient
            tensor = tensor.detach()
        placements = placed(name)
        # Ranks with other rows, or other groups, each hold a part of the gradient.
        partial = [
            Partial() if p.is_shard() and q.is_replicate() else q
            for p, q in zip(rows, placements, strict=True)
        ]
        return tensor.redistribute(mesh, placements).to_local(grad_placements=partial)

    outputs = run(
        program, {name: a if isinstance(a, (float, int)) else local(name, a) for name, a in spread.items()}
    )
    results = {}
    for name, (shape, _, strides, _) in fresh_outputs(job, shapes).items():
        results[name] = DTensor.from_local(
            outputs[name] if strides else outputs[name].contiguous(),
            mesh,
            placed(name),
            run_check=False,
            shape=torch.Size(shape),
            stride=strides or dense_strides(shape),
        )
    return results


def agreed(seed: torch.Tensor, mesh: Any) -> DTensor:
    """One seed out of those that the ranks have drawn, so that they agree on the mask of the whole array."""
    return DTensor.from_local(seed, mesh, [Partial()] * mesh.ndim).redistribute(
        mesh, [Replicate()] * mesh.ndim
    )
