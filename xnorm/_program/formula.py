"""A job in any array library, from its steps' formulas.

It is the native backend, the source of higher derivatives, and a stand-in for the kernels: `run` takes
and returns what a launch of the same job does.
"""

from __future__ import annotations

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from xnorm._dtypes import INTEGERS
from xnorm._program.job import Job, output_shapes, row_shape, shapes_of, working_dtype
from xnorm._program.operands import Arrays, Operand, aligned
from xnorm._program.program import AGAIN

Array = Any


@dataclass(frozen=True)
class Namespace:
    """The operations that the formulas need, beyond arithmetic, slicing and `reshape`."""

    dtype: Callable[[Array], str]
    cast: Callable[[Array, str], Array]
    rounded: Callable[[Array, str], Array]  # to a dtype and back; a gradient passes through unrounded
    sum: Callable[[Array], Array]  # over the last axis, which stays with size 1
    amax: Callable[[Array], Array]  # likewise; NaN wins
    repeat: Callable[[Array, int], Array]  # the whole last axis, so many times
    join: Callable[[list[Array]], Array]  # along the last axis
    pad: Callable[[Array, int, int], Array]  # with so many zeros after each of the last two axes
    divide: Callable[[Array, Any], Array]  # rounded once; a compiler may take `/` as a product with 1 / b
    signbit: Callable[[Array], Array]
    e8m0: Callable[[Array], Array]  # from its byte, in int32
    take: Callable[[Array, Array], Array]  # `(array, numbers)`: these of its rows; `numbers` is `[..., n, 1]`
    order: Callable[[Array], Array]  # the int32 places that sort the last axis; equal values keep their order
    tally: Callable[[Array, int], Array]  # how often each integer below this one occurs along the last axis
    count: Callable[[Array, Any], Array]  # `(like, shape)`: int32 from 0 up, in that shape, on that device
    full: Callable[[Array, Any], Array]  # `(like, number)`: an fp32 or int32 array with no axes
    word: Callable[[Array], Array]  # an integer's low 32 bits, unsigned, in a type that holds them
    rsqrt: Callable[[Array], Array]
    sigmoid: Callable[[Array], Array]
    erfc: Callable[[Array], Array]
    rint: Callable[[Array], Array]
    clip: Callable[[Array, Any, Any], Array]  # NaN survives; a bound may be None
    where: Callable[[Array, Any, Any], Array]
    frexp: Callable[[Array], tuple[Array, Array]]
    stop_gradient: Callable[[Array], Array]
    differentiated_as: Callable[..., Any]  # `(f, g, a)` is `f(a)`, with the derivatives of its equal `g(a)`
    vjp: Callable[..., Any]


def run(xp: Namespace, job: Job, inputs: Arrays) -> Arrays:
    """The job's outputs, each in its dtype."""
    lead = inputs[job.lead(inputs)]
    inputs = {name: xp.full(lead, a) if isinstance(a, (float, int)) else a for name, a in inputs.items()}
    working = working_dtype(job.program, [xp.dtype(array) for array in inputs.values()])
    given = {name: a if xp.dtype(a) in INTEGERS else xp.cast(a, working) for name, a in inputs.items()}
    outputs = _backward(xp, job, given) if job.backward else _walk(xp, job, given, None, 0, None)
    if job.program.ties_rows:  # see `_walk`
        shapes = output_shapes(job, shapes_of(inputs))
        outputs = {name: outputs[name].reshape(shapes[name]) for name in job.names}
    return {name: xp.cast(outputs[name], dtype) for name, dtype in job.outputs}


def grouped(h: Array, size: int | None) -> Array:
    """With one more axis, so that the last holds a group. `None` stands for the whole row."""
    return h if size is None else h.reshape((*h.shape[:-1], h.shape[-1] // size, size))


def per_group(statistic: Array, size: int | None) -> Array:
    """A statistic of `grouped(h, size)`, with the groups on its last axis."""
    return statistic if size is None else statistic.reshape(statistic.shape[:-1])


def sum_rows(array: Array, batch_axes: int) -> Array:
    """Sum over the caller's leading axes, and not over vmap's."""
    axes = tuple(range(batch_axes, array.ndim - 1))
    return array.sum(axes) if axes else array


def _walk(xp: Namespace, job: Job, given: Arrays, h: Array, start: int, stop: int | None) -> Arrays:
    """The outputs of some of the steps, from the row `h` before them."""
    program, outputs = job.program, {}
    rows = row_shape(job, shapes_of(given))
    rank, width = len(rows), rows[-1]

    def value(operand: Operand | None, constant: bool) -> Array:
        if operand is None:
            return None
        array = xp.stop_gradient(given[operand.name]) if constant else given[operand.name]
        if operand.interleaved:
            array = array[..., operand.part :: operand.parts]
        elif operand.parts > 1 and operand.routed is None:
            length = array.shape[-1] // operand.parts
            array = array[..., operand.part * length : (operand.part + 1) * length]
        if array.ndim != rank:
            array = array.reshape(aligned(operand, tuple(array.shape), rank, job.batch_axes))
        if operand.repeats not in (None, 1) and not operand.table and array.shape[-1] != width:
            array = xp.repeat(array, width // operand.repeats)
        return array

    for index, step in list(enumerate(program.steps))[start:stop]:
        if 0 < index == program.reach:
            h = xp.stop_gradient(h)
        if program.ties_rows and 0 < index == len(program.steps) - 1:  # it gets the rows as one matrix
            rank = job.batch_axes + 2
            h = h.reshape((*rows[: job.batch_axes], math.prod(rows[job.batch_axes : -1]), width))
        h = step.formula(xp, h, *[value(operand, index >= program.reach) for operand in step.operands])
        if step.statistics or step.extras:
            h, *statistics = h
            for operand, statistic in zip((*step.statistics, *step.extras), statistics, strict=True):
                if operand is not None:
                    outputs[operand.name] = (
                        xp.stop_gradient(given[operand.copies]) if operand.copies else statistic
                    )
        if step.result is not None:
            outputs[step.result.name] = h
    return outputs


def _backward(xp: Namespace, job: Job, given: Arrays) -> Arrays:
    """The backward pass, by differentiating the steps from one result to the next, last first.

    It works out the statistics again: the saved ones would hide their part in higher derivatives.
    """
    program, rows = job.program, given[f"d_{job.program.carriers[-1]}"]
    outputs: Arrays = {}
    dh = None
    for earlier, result in reversed(list(zip([None, *program.carriers], program.carriers, strict=False))):
        start, stop = 0 if earlier is None else program.results[earlier] + 1, program.results[result] + 1
        operands = [o for step in program.steps[start:stop] for o in step.operands if o is not None]
        arrays = {o.name: given[o.name] if o.name in given else _stand_in(xp, job, o, rows) for o in operands}
        varied = {o.name: arrays[o.name] for o in operands if o.gradient}
        if earlier is not None:
            varied[earlier] = given[earlier]
        for gradient in (given[name] for name in given if name.rstrip(AGAIN) == f"d_{result}"):
            dh = gradient if dh is None else dh + gradient

        def stretch(
            varied: Arrays, fixed: Arrays = arrays, ends: Any = (earlier, start, stop, result)
        ) -> Array:
            return _walk(xp, job, fixed | varied, varied.get(ends[0]), ends[1], ends[2])[ends[3]]

        outputs[result], pull_back = xp.vjp(stretch, varied)
        (gradients,) = pull_back(dh)
        outputs.update({f"d_{name}": gradient for name, gradient in gradients.items()})
        dh = gradients.get(earlier)
    return outputs


def _stand_in(xp: Namespace, job: Job, operand: Operand, rows: Array) -> Array:
    """For an input that was not kept, since no gradient depends on its values: any array of its shape."""
    rows = xp.stop_gradient(rows)
    return rows if operand.in_every_row else sum_rows(rows, job.batch_axes)
