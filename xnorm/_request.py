"""From a public function's arguments to a program, and from its outputs to what the function returns."""

from __future__ import annotations

import inspect
import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

from xnorm._backend import check_backend
from xnorm._options import Routing, unpack_dropout, unpack_pair, unpack_rope, unpack_routing
from xnorm._program import Arrays, Program, Step
from xnorm._program.checks import Framework, check_inputs, facts_by_name
from xnorm._quant import Quantized, unpack_quant
from xnorm._steps.experts import EXPERT_OUTPUTS

Builder = Callable[..., Sequence[Step]]

Unpack = Callable[[str, Any, Arrays], Any]

# The options that hold arrays, by their annotations. Each function puts those among the call's.
RECORDS: dict[str, Unpack] = {
    "Quant": unpack_quant,
    "Rope": unpack_rope,
    "Dropout": unpack_dropout,
    "Routing": unpack_routing,
    "Pair": unpack_pair,
}

INPUT_NAMES = {"y": EXPERT_OUTPUTS}  # in a program, `y` is the result


class Op:
    """A builder from `xnorm._ops`, as one frontend offers it. Its arguments are read off its signature.

    `buffers` maps the keywords that the frontend adds to the outputs that they receive. It may have its own
    way to unpack some of the `records`.
    """

    def __init__(self, build: Builder, buffers: Mapping[str, str], **records: Unpack) -> None:
        own = list(inspect.signature(build).parameters.values())
        shared = inspect.signature(build.shares).parameters.values() if hasattr(build, "shares") else ()
        self.build, self.name, self.buffers = build, build.__name__, dict(buffers)
        self.parameters = [p for p in own if p.kind is not p.VAR_KEYWORD]
        self.parameters += [p for p in shared if p.kind is p.KEYWORD_ONLY]
        self.positional = tuple(p.name for p in own if p.kind is p.POSITIONAL_OR_KEYWORD)
        self.keywords = frozenset(["backend", *buffers, *(p.name for p in self.parameters)])
        arrays = [p.name for p in self.parameters if p.annotation.startswith("Array")]
        self.arrays = {name: INPUT_NAMES.get(name, name) for name in arrays} | self.buffers
        kinds = {p.name: p.annotation.split()[0].rpartition(".")[2] for p in self.parameters}
        unpackers = RECORDS | records
        self.records = {name: unpackers[kind] for name, kind in kinds.items() if kind in unpackers}

    def publish(self, function: Any, module: str, array_type: str) -> Any:
        """Give a frontend's `function(*arguments, **keywords)` this op's name, docstring and signature."""
        keyword = inspect.Parameter.KEYWORD_ONLY
        parameters = [
            *(p.replace(annotation=p.annotation.replace("Array", array_type)) for p in self.parameters),
            inspect.Parameter("backend", keyword, default="auto", annotation="str"),
            *(
                inspect.Parameter(name, keyword, default=None, annotation=f"{array_type} | None")
                for name in self.buffers
            ),
        ]
        function.__signature__ = inspect.Signature(parameters)
        function.__name__ = function.__qualname__ = self.name
        function.__module__, function.__doc__ = module, self.build.__doc__
        # With code of its own, it has its name in a traceback and its own entries in `torch.compile`'s cache.
        function.__code__ = function.__code__.replace(co_name=self.name)
        return function


def shares(keywords_of: Builder) -> Callable[[Any], Builder]:
    """Marks a builder whose `**options` are the keywords of another."""

    def mark(build: Any) -> Builder:
        build.shares = keywords_of
        return build

    return mark


def gather(op: Op, arguments: Sequence[Any], keywords: Mapping[str, Any]) -> tuple[Arrays, list[Any]]:
    """A call's arrays by name, buffers included, and a key for the rest of it. Every call runs this."""
    arrays: Arrays = {}
    key: list[Any] = [op, len(arguments)]
    for name, value in zip(op.positional, arguments):  # noqa: B905  (too many or too few is the builder's error)
        if name not in op.arrays:
            key += type(value), op.records[name](name, value, arrays) if name in op.records else value
        elif value is not None:
            arrays[op.arrays[name]] = value
    records: tuple[str, ...] = ()
    for name, value in keywords.items():
        if value is None:
            key.append(name)
        elif name in op.arrays:
            arrays[op.arrays[name]] = value
            key += name, True
        elif name in op.records:
            records += (name,)
        else:
            key += name, type(value), value
    for name in records:  # last, so that the arrays have a device for what these may make
        key += name, op.records[name](name, keywords[name], arrays)
    return arrays, key


class Request(NamedTuple):
    """A call as it came. Its arrays are taken from the `inputs`, which a frontend may have converted."""

    op: Op
    arguments: Sequence[Any]
    keywords: Mapping[str, Any]

    @property
    def backend(self) -> str:
        return check_backend(self.keywords.get("backend", "auto"))

    def buffers(self, arrays: Arrays) -> tuple[str, ...]:
        """The names of those of the arrays that are to receive outputs."""
        return tuple([name for name in self.op.buffers.values() if name in arrays])

    def program(self, framework: Framework, inputs: Arrays) -> Program:
        """Build the program, and check the inputs against it."""
        op = self.op
        facts = facts_by_name(framework, inputs)
        options = {}
        for name, value in self.keywords.items():
            if name not in op.keywords:
                raise TypeError(f"{op.name}() got an unexpected keyword argument {name!r}")
            if name.endswith("_dtype") and not isinstance(value, str):
                value = framework.dtype_name(value) or value
            if name != "backend" and name not in op.buffers:
                options[name] = facts.get(op.arrays[name]) if name in op.arrays else value
        arguments = [*self.arguments]
        for place, name in enumerate(op.positional[: len(arguments)]):
            arguments[place] = facts.get(op.arrays[name]) if name in op.arrays else arguments[place]
        program = Program(*op.build(*arguments, **options))
        for name in program.inputs:
            if name not in facts:
                raise TypeError(f"{name} must be an array of this framework, got NoneType")
        check_inputs(program, facts)
        return program


def answer(program: Program, outputs: Arrays) -> Any:
    """A forward pass's outputs, in the form that the public functions return."""
    y = outputs["y"]
    if "y_transposed" in program.outputs:
        scale = outputs["scale_out"]
        first = Quantized(
            _flat(y), _flat(scale) if program.outputs["scale_out"].in_every_row else scale, None
        )
        y = first, Quantized(outputs["y_transposed"], outputs.get("scale_transposed", scale), None)
    elif "scale_out" in program.outputs:
        y = Quantized(y, outputs["scale_out"], outputs.get("sum_out"))
    elif "offsets" in program.outputs:
        y = Routing(outputs["sizes"], outputs["offsets"], y)
    return (y, outputs["residual_out"]) if "residual_out" in program.outputs else y


def _flat(rows: Any) -> Any:
    return rows if rows.ndim == 2 else rows.reshape((math.prod(rows.shape[:-1]), rows.shape[-1]))
