"""Puts the ops that the core has found among the statements."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any, cast

import jax
from jax import lax
from jax.extend.core.primitives import convert_element_type_p
from jax.sharding import PartitionSpec

from xnorm._program import Arrays, row_shape
from xnorm._program.program import AGAIN, MOST_READERS
from xnorm._recognise.assembly import Fusion
from xnorm._recognise.graph import Node
from xnorm._recognise.placement import View
from xnorm_jax import _call, _dots
from xnorm_jax._fuse.casts import Dots
from xnorm_jax._fuse.reader import Reading
from xnorm_jax._fuse.statements import Block, Slot, Statement
from xnorm_jax._transforms import Readers, job_for


def write(block: Block, reading: Reading, fusions: Sequence[Fusion], backend: str) -> Block:
    """An op writes the slots of its results, and so the statements that led to them are no longer needed."""
    before: dict[int, list[Statement]] = {}
    replaced = {fusion.outputs["y"].node.position for fusion in fusions}
    for fusion in fusions:
        dots = _dots_of(block, reading, fusion, backend)
        position = fusion.outputs["y"].node.users[0].position if dots else fusion.position
        before.setdefault(position, []).append(_op(block, reading, fusion, backend, dots))
        replaced |= {position} if dots else set()
    statements = []
    for position, statement in enumerate(block.statements):
        statements += before.get(position, []) + [statement] * (position not in replaced)
    return Block(block.inputs, statements, block.outputs).pruned()


def _op(block: Block, reading: Reading, fusion: Fusion, backend: str, dots: Statement | None) -> Statement:
    """With `dots`, it also does the work of that statement."""
    y, view = fusion.outputs["y"]
    inputs = [reading.slots[a.node] for a in fusion.inputs.values()]
    copies = [reading.slots[y]] if view.permutes else _share(block, y, reading.slots[y])
    outputs = {"y" + AGAIN * count: slot for count, slot in enumerate(copies)}
    # The gradient from a matmul has no other use. If it had, XLA would copy it before it is written over.
    spare = [user.op for user in y.users] == ["matmul"] and not view.permutes and fusion.program.in_an_mlp
    if "residual_out" in fusion.outputs:
        # Inside `shard_map`, an op's results differ between devices wherever one of its inputs does.
        h = reading.slots[fusion.outputs["residual_out"].node]
        if all(_varying(slot.aval) <= _varying(h.aval) for slot in inputs):
            outputs["residual_out"] = h

    def operands(arrays: Sequence[Any]) -> Arrays:
        return {
            name: _viewed(getattr(lax, reading.parts[node])(array) if node in reading.parts else array, view)
            for (name, (node, view)), array in zip(fusion.inputs.items(), arrays, strict=True)
        }

    def finished(results: Arrays) -> list[Any]:
        return [
            _typed(_viewed(results[name], fusion.outputs[name.rstrip(AGAIN)].view), slot.aval)
            for name, slot in outputs.items()
            if name in results
        ]

    def run(*arrays: Any) -> list[Any]:
        results = _call.run(fusion.program, backend, operands(arrays), Readers(len(copies), spare))
        return finished(_apart(results) if len(copies) > 1 else results)

    if dots is None:
        return Statement(block.statements[y.position].equations, inputs, [*outputs.values()], run)
    function, products = cast(Dots, dots.function), dots.outputs

    def run_with_dots(*given: Any) -> list[Any]:
        arrays, weights = given[: len(inputs)], given[len(inputs) :]
        found = _dots.dots_after(fusion.program, function.recipe, function.backend, operands(arrays), weights)
        if found is None:
            x, *others = run(*arrays)
            return [*function(x, *weights), *others]
        ys = [_typed(_reshaped(a, s.aval.shape), s.aval) for a, s in zip(found[0], products, strict=True)]
        return ys + finished(found[1])

    _, *others = outputs.values()
    return Statement(dots.equations, inputs + dots.inputs[1:], products + others, run_with_dots)


def _dots_of(block: Block, reading: Reading, fusion: Fusion, backend: str) -> Statement | None:
    """The statement of fp8 dots whose cast can be the op's last step, since nothing else reads `y`."""
    y, view = fusion.outputs["y"]
    if [user.op for user in y.users] != ["matmul"] or view.permutes:
        return None
    reader, slot = block.statements[y.users[0].position], reading.slots[y]
    job = job_for(fusion.program, for_backward=False)
    shapes: dict[str, Any] = {name: given.view.shape for name, given in fusion.inputs.items()}
    width = row_shape(job, shapes)[-1]
    if not isinstance(reader.function, Dots) or reader.function.backend != backend or width != y.shape[-1]:
        return None
    # Inside `shard_map`, the sum would come to differ between devices wherever a weight does.
    wider = "residual_out" in fusion.outputs and not _varying(reader.outputs[0].aval) <= _varying(slot.aval)
    return None if wider or slot in reader.inputs[1:] else reader


def _share(block: Block, y: Node, slot: Slot) -> list[Slot]:
    """Give each matmul that reads `y` a slot of its own. XLA joins other readers' gradients for nothing."""
    matmuls = [block.statements[user.position] for user in y.users if user.op == "matmul"]
    copies = [slot]
    for reader in matmuls[len(matmuls) == len(y.users) :][: MOST_READERS - 1]:
        copies.append(Slot(slot.aval))
        reader.inputs = [copies[-1] if given is slot else given for given in reader.inputs]
    return copies


def _apart(results: Arrays) -> Arrays:
    """XLA would join the matmuls that read one array, and pay with copies of all their other arrays."""
    copies = {name: array for name, array in results.items() if name.rstrip(AGAIN) == "y"}
    return results | lax.optimization_barrier(copies)


def _viewed(array: Any, view: View) -> Any:
    if view.permutes:
        array = lax.transpose(_reshaped(array, view.split), view.order)
    return _reshaped(array, view.shape)


def _reshaped(array: Any, shape: Any) -> Any:
    """JAX follows only simple reshapes on explicit mesh axes. A split stays if an axis starts there."""
    if array.shape == shape:
        return array
    sharding = jax.typeof(array).sharding
    if not any(sharding.spec):
        return lax.reshape(array, shape)
    entries = [None] * len(shape)
    starts = {math.prod(shape[:axis]): axis for axis in range(len(shape))}
    for old, (entry, size) in enumerate(zip(sharding.spec, sharding.shard_shape(array.shape), strict=True)):
        new = starts.get(math.prod(array.shape[:old]))
        if new is not None and size < array.shape[old] and shape[new] % (array.shape[old] // size) == 0:
            entries[new] = entry
    return lax.reshape(array, shape, out_sharding=sharding.update(spec=PartitionSpec(*entries)))


def _typed(array: Any, aval: Any) -> Any:
    """With the whole type of the variable that it stands for."""
    if jax.typeof(array).sharding.spec != aval.sharding.spec:
        array = jax.sharding.reshard(array, aval.sharding)
    if missing := _varying(aval) - _varying(jax.typeof(array)):
        array = lax.pcast(array, tuple(sorted(missing)), to="varying")
    if jax.typeof(array).weak_type != aval.weak_type:
        array = convert_element_type_p.bind(
            array, new_dtype=aval.dtype, weak_type=aval.weak_type, sharding=None
        )
    return array


def _varying(aval: Any) -> frozenset[str]:
    return frozenset(aval.manual_axis_type.varying)
