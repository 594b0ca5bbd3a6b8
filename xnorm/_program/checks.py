"""Arrays against their operands. The errors are worded here, for both frameworks."""

from __future__ import annotations

import math
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

from xnorm import _values
from xnorm._dtypes import FLOATS, INTEGER, NUMBER, NUMBERS, number_dtype
from xnorm._program.operands import Arrays, Operand, Shape
from xnorm._program.program import Program

MAX_WIDTH = 2**24
_PYTHON_TYPES = {NUMBER: "float", INTEGER: "int"}


class Facts(NamedTuple):
    """What the checks need to know of an array. `device` is None where the framework checks it itself."""

    shape: Shape
    dtype: Any
    device: Any


class Framework(NamedTuple):
    """How to read a framework's objects. Each function gives None for an object of another kind.

    For an array that the ops cannot take, such as a sparse one, `facts` says in words what it is.
    """

    facts: Callable[[Any], Facts | str | None]
    dtype_name: Callable[[Any], str | None]


def facts_of(framework: Framework, name: str, array: Any) -> Facts:
    facts = framework.facts(array)
    if facts is None:
        package = type(array).__module__.partition(".")[0]
        kind = type(array).__name__ if package == "builtins" else f"{package}'s {type(array).__name__}"
        raise _no_array(name, kind)
    if isinstance(facts, str):
        raise TypeError(f"{name} must be an ordinary dense array, got {facts}")
    return facts


def facts_by_name(framework: Framework, inputs: Arrays) -> dict[str, Facts]:
    return {
        name: Facts((), number_dtype(a), None)
        if isinstance(a, (float, int))
        else facts_of(framework, name, a)
        for name, a in inputs.items()
    }


def width_of(name: str, lead: Facts | None, parts: int = 1, dtypes: tuple[str, ...] = FLOATS) -> int:
    """Check the input that the others follow, which may pack several `parts`. Returns the rows' width."""
    if lead is None or lead.dtype in NUMBERS:
        raise _no_array(name, "NoneType" if lead is None else _PYTHON_TYPES[lead.dtype])
    if not lead.shape:
        raise ValueError(f"{name} must have at least one axis, got shape ()")
    _check_dtype(name, lead.dtype, dtypes)
    if parts > 1 and lead.shape[-1] % parts:
        raise ValueError(f"a packed {name} must have an even width, got shape {lead.shape}")
    width = lead.shape[-1] if parts == 1 else lead.shape[-1] // parts
    if not 1 <= width <= MAX_WIDTH:
        raise ValueError(f"{name} must have a width from 1 to {MAX_WIDTH}, got {width}")
    return width


def check_inputs(program: Program, inputs: Mapping[str, Facts]) -> None:
    lead, first = inputs[program.lead], program.inputs[program.lead]
    width_of(program.lead, lead, first.parts, first.dtypes)
    rows = first.rows(lead.shape)
    for name, operand in program.inputs.items():
        got = inputs[name]
        if got.dtype in NUMBERS:
            if operand.kind == "scalar" and NUMBERS[got.dtype] in operand.dtypes:
                continue
            raise _no_array(name, _PYTHON_TYPES[got.dtype])
        _check_dtype(name, got.dtype, operand.dtypes)
        if got.device != lead.device:
            raise ValueError(f"{name} must be on {program.lead}'s device, {lead.device}, got {got.device}")
    for in_every_row in (True, False):  # of two arguments that were swapped, this names the more telling
        for name, operand in program.inputs.items():
            if operand.in_every_row == in_every_row:
                _check_shape(operand, inputs[name].shape, rows, program.lead)


def _check_shape(operand: Operand, shape: Shape, rows: Shape, lead: str) -> None:
    name, length = operand.name, operand.length(rows[-1])
    lengths = (length,) if operand.table or operand.repeats in (None, length) else (length, operand.repeats)
    if operand.kind == "scalar":
        if math.prod(shape) != 1:
            raise ValueError(f"{name} must be a number or a one-element array, got shape {shape}")
    elif operand.kind == "statistic":
        if shape != (*operand.leading(rows[:-1]), length):
            raise ValueError(f"{name} must have shape {(*operand.leading(rows[:-1]), length)}, got {shape}")
    elif operand.kind == "elements":
        if shape != (*operand.leading(rows[:-1]), length):
            raise ValueError(f"{name} must have {lead}'s shape, {rows}, got {shape}")
    elif operand.kind == "vector" or len(shape) == 1:
        if len(shape) != 1 or not any(shape[0] == n for n in lengths):
            allowed = _values.either([f"({n},)" for n in lengths])
            raise ValueError(f"{name} must have shape {allowed}, got {shape}")
    elif len(shape) != len(rows):
        raise ValueError(
            f"{name} must be a vector or have the {len(rows)} axes of {lead}, {rows}, got shape {shape}; "
            + _missing_axes(name, shape, rows)
        )
    elif not _broadcasts(shape[:-1], rows[:-1]) or not any(shape[-1] == n for n in lengths):
        last = _values.either([f"{n}" for n in lengths])
        raise ValueError(
            f"{name} must have {lead}'s size or 1 on each leading axis, and {last} on the last; "
            f"{lead} has shape {rows}, got {shape}"
        )


def _broadcasts(shape: Shape, rows: Shape) -> bool:
    return all(size == 1 or size == full for size, full in zip(shape, rows, strict=False))


def _missing_axes(name: str, shape: Shape, rows: Shape) -> str:
    """No axis is guessed: `[B, D]` against `[B, S, D]` would be silently wrong whenever B equals S."""
    missing = len(rows) - len(shape)
    if not shape or missing < 0:
        return "reshape it"
    spellings = [
        f"{name}[{', '.join([':'] * at + ['None'] * missing)}]"
        for at in range(len(shape) - 1, -1, -1)
        if _broadcasts((*shape[:at], *[1] * missing, *shape[at:-1]), rows)
    ]
    return (
        f"add the axes that it is the same along, as in {_values.either(spellings or [f'{name}[:, None]'])}"
    )


def check_buffers(
    framework: Framework, program: Program, wanted: Mapping[str, Facts], buffers: Arrays
) -> None:
    """Caller-owned outputs, against the arrays that the call would have made."""
    for name, buffer in buffers.items():
        label = buffer_label(name)
        if name not in wanted:
            raise ValueError(f"{label} was given, but expected only with quant")
        if program.operand(name).blocks is not None:
            raise ValueError(f"{label} cannot take scales that are swizzled or in tiles")
        want = wanted[name]
        if program.operand(name).kind == "scalar" and math.prod(getattr(buffer, "shape", (0,))) == 1:
            want = want._replace(shape=tuple(buffer.shape))
        check_like(framework, label, buffer, want)


def check_like(framework: Framework, label: str, array: Any, want: Facts) -> None:
    """An array of a known shape and device. With no dtype in `want`, any float will do."""
    got = facts_of(framework, label, array)
    if got.shape != want.shape:
        raise ValueError(f"{label} must have shape {want.shape}, got {got.shape}")
    _check_dtype(label, got.dtype, FLOATS if want.dtype is None else (want.dtype,))
    if got.device != want.device:
        raise ValueError(f"{label} must be on the inputs' device, {want.device}, got {got.device}")


def buffer_label(name: str) -> str:
    """The argument that brings an output's buffer."""
    return {"y": "out", "d_z": "dz"}.get(name, name)


def _check_dtype(name: str, dtype: str, allowed: tuple[str, ...]) -> None:
    if dtype not in allowed:
        raise TypeError(f"{name} must have dtype {_values.either(allowed)}, got {dtype}")


def _no_array(name: str, kind: str) -> TypeError:
    return TypeError(f"{name} must be an array of this framework, got {kind}")
