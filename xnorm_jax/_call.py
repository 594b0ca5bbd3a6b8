"""From a public function's arguments to its outputs: check, choose the backend, and run."""

from __future__ import annotations

import dataclasses
import functools
from collections.abc import Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from xnorm import _backend
from xnorm._options import Routing
from xnorm._passes import passes
from xnorm._program import Arrays, Program
from xnorm._program.job import working_dtype
from xnorm._quant import Quant, Quantized
from xnorm._recent import Recent
from xnorm._request import Op, Request, gather
from xnorm_jax import _launch, _mark, _sharding, _transforms
from xnorm_jax._arrays import JAX, as_array, by_formula

# An exported function that returns one can then be serialised. Stored programs hold these names.
jax.export.register_namedtuple_serialization(Quantized, serialized_name="xnorm.Quantized")
jax.export.register_namedtuple_serialization(Routing, serialized_name="xnorm.Routing")


_programs = Recent()


def call(op: Op, arguments: Sequence[Any], keywords: Mapping[str, Any]) -> tuple[Program, Arrays]:
    """Run the forward pass."""
    given, key = gather(op, arguments, keywords)
    if "quant" in keywords:
        keywords = {**keywords, "quant": _row_major(keywords["quant"])}
    elif "quant" in op.positional:
        arguments = [*map(_row_major, arguments)]
    request, inputs = Request(op, arguments, keywords), {name: _as_array(a) for name, a in given.items()}
    backend, program = request.backend, _program(request, key, inputs)
    inputs = {name: as_array(a) if isinstance(a, (float, int)) else a for name, a in inputs.items()}
    return program, run(program, backend, inputs)


def _row_major(value: Any) -> Any:
    """An array has no strides here."""
    column_major = isinstance(value, Quant) and value.column_major
    return dataclasses.replace(value, column_major=False) if column_major else value


def run(
    program: Program, backend: str, inputs: Arrays, readers: _transforms.Readers = _transforms.ANYONE
) -> Arrays:
    """On inputs that fit the program. `y` comes once for each of its `readers`; see `AGAIN`."""
    return _forward(program, backend, choose_backend(backend, program, inputs), readers, inputs)


def _program(request: Request, key: list[Any], inputs: Arrays) -> Program:
    """A call like a recent one was checked then."""
    try:
        like = (
            *key,
            *[
                (name, type(a)) if type(a) in (float, int) else (name, type(a), a.shape, a.dtype)
                for name, a in inputs.items()
            ],
        )
        found = _programs.get(like)
    except (AttributeError, TypeError):  # something that the checks will refuse
        return request.program(JAX, inputs)
    return found or _programs.remember(like, request.program(JAX, inputs))


def _as_array(value: Any) -> Any:
    """Anything that JAX's own functions take as an array, as one. The checks deal with the rest."""
    convertible = isinstance(value, np.ndarray) or hasattr(value, "__jax_array__")
    return jnp.asarray(value) if convertible and not isinstance(value, jax.Array) else value


def choose_backend(backend: str, program: Program, inputs: Arrays) -> str:
    x = inputs[program.lead]
    on_cpu = not isinstance(x, jax.core.Tracer) and x.committed and next(iter(x.devices())).platform == "cpu"
    float64 = working_dtype(program, [str(a.dtype) for a in inputs.values()]) == "float64"
    chosen = _backend.choose(
        backend,
        gpu=not on_cpu and _launch.gpu() is not None,
        where="cpu" if on_cpu else jax.default_backend(),
        float64=float64,
        obstacle=_launch.obstacle,
    )
    return backend if chosen == "triton" else chosen  # "auto" leaves the last word to the lowering platform


@functools.partial(jax.jit, static_argnums=(0, 1, 2, 3), inline=True)
def _forward(
    program: Program, asked: str, backend: str, readers: _transforms.Readers, inputs: Arrays
) -> Arrays:
    _mark.leave(program, asked, inputs)
    job = _transforms.job_for(program, for_backward=False)
    if backend == "native":
        outputs = _transforms.for_readers(by_formula(job, _sharding.conform(job, inputs)), readers)
    else:
        outputs = {}
        for part in passes(program, inputs[program.lead].shape[-1]):
            given = {name: outputs["y"] if outputs and name == "x" else inputs[name] for name in part.inputs}
            job = _transforms.job_for(part, for_backward=False)
            outputs |= _transforms.forward(job, backend, readers, given)
    for name, operand in program.outputs.items():
        if operand.copies:
            outputs[name] = jax.lax.stop_gradient(inputs[operand.copies]).astype(operand.dtypes[0])
    return outputs
