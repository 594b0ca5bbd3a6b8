"""Runs a function on small tensors, and makes a neutral graph of its ops by the compiler's rules."""

from __future__ import annotations

import functools
import threading
from collections.abc import Callable, Collection, Sequence
from typing import Any, NamedTuple, cast

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from xnorm._recognise.graph import Graph, Node
from xnorm_torch._arrays import dtype_of
from xnorm_torch._compiler import aten

from .internals import TorchDispatchMode
from .tracer import Branches, Size, Unexplained, UnknownOp, spelling_of

_FACTS = {"dtype", "ndim", "dim", "device", "is_floating_point"}
_VIEWS = ("view", "unsqueeze", "slice", "alias")
# A dispatch mode sets global flags, and then puts back what it found. Two that overlap would leave them set.
_ONE_AT_A_TIME = threading.Lock()


class _Complex(NamedTuple):
    real: Node
    imaginary: Node


class Recording:
    """A size that has one of `primes` as a factor stands for any size.

    The node of a complex input is that of its `as_real`.
    """

    def __init__(self, inputs: Sequence[Tensor], primes: Collection[int]) -> None:
        self.graph = Graph()
        self.inputs = [self.graph.add("input", (), t.shape, dtype_of(t)) for t in map(as_real, inputs)]
        self._modes = _Questions(primes), _Ops(self)
        self._dtypes = {torch.float32, *(tensor.dtype for tensor in inputs)}
        self._values: dict[Tensor, Node | _Complex] = {}
        for tensor, node in zip(inputs, self.inputs, strict=True):
            self._values[tensor] = self._parts(node, tensor.shape) if tensor.is_complex() else node

    def run(self, function: Callable[[], Any]) -> Any:
        with _ONE_AT_A_TIME, self._modes[0], self._modes[1]:
            return function()

    def node(self, tensor: Any) -> Node:
        if not isinstance(tensor, Tensor) or not isinstance(node := self._values.get(tensor), Node):
            raise Unexplained("uses a value that does not come from its inputs")
        return node

    def add(self, op: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
        name = op.overloadpacket.__name__
        if op.namespace != "aten" or name not in (*aten.RULES, "view_as_complex", "view_as_real"):
            raise UnknownOp(name)
        inputs, options = self._translated(args), {key: self._translated(a) for key, a in kwargs.items()}
        result = op(*args, **kwargs)
        results = result if isinstance(result, list | tuple) else [result]
        dtype = results[0].dtype.to_real()
        if dtype not in self._dtypes:
            raise Unexplained(f"casts to {dtype}")
        call = aten.Call(self.graph, [tuple(t.shape) for t in results], str(dtype).removeprefix("torch."))
        try:
            if results[0].is_complex() or any(isinstance(a, _Complex) for a in inputs):
                made: Any = self._on_complex(name, call, inputs, options)
            else:
                made = aten.RULES[name](call, *inputs, **options)
        except aten.Unknown:
            raise UnknownOp(name) from None
        self._values.update(zip(results, made if isinstance(made, list) else [made], strict=False))
        return result

    def _on_complex(self, name: str, call: aten.Call, inputs: list[Any], options: dict[str, Any]) -> Any:
        first, *rest = inputs
        if name == "view_as_complex":
            return self._parts(first, call.shapes[0])
        if not isinstance(first, _Complex):
            raise aten.Unknown
        if name == "view_as_real":
            return aten.RULES["stack"](call, first, -1)
        if name in _VIEWS:
            return _Complex(*[aten.RULES[name](call, part, *rest, **options) for part in first])  # type: ignore[arg-type]
        if name != "mul" or not isinstance(rest[0], _Complex):
            raise aten.Unknown
        (a, b), (c, d), times = first, rest[0], functools.partial(call.of, "mul")
        return _Complex(call.of("sub", times(a, c), times(b, d)), call.of("add", times(a, d), times(b, c)))

    def _parts(self, pairs: Node, shape: Sequence[Any]) -> _Complex:
        """Of an array whose last axis has them by turns."""
        last, length = len(pairs.shape) - 1, cast(int, pairs.shape[-1])
        parts = [self.graph.slice(pairs, last, start, length, 2) for start in (0, 1)]
        return _Complex(*[self.graph.reshape(part, shape) for part in parts])

    def _translated(self, value: Any) -> Any:
        if isinstance(value, list | tuple):
            return [*map(self._translated, value)]
        return self._values.get(value) or self.node(value) if isinstance(value, Tensor) else value


def as_real(tensor: Tensor) -> Tensor:
    return torch.view_as_real(tensor).flatten(-2) if tensor.is_complex() else tensor


class _Ops(TorchDispatchMode):
    def __init__(self, recording: Recording) -> None:
        super().__init__()
        self._recording = recording

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        return self._recording.add(op, args, kwargs or {})


class _Questions(TorchFunctionMode):
    """Lets the code learn nothing of a tensor that may differ in a later call."""

    def __init__(self, primes: Collection[int]) -> None:
        super().__init__()
        self._primes = primes

    def __torch_function__(
        self, func: Any, types: object, args: Sequence[Any] = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        name = spelling_of(func).strip("_")
        if name in ("data", "requires_grad"):
            raise UnknownOp(name)
        if name == "getitem":
            self._check_index(*args)
        result = func(*args, **kwargs or {})
        if name in ("shape", "size"):
            return self._size(result) if isinstance(result, int) else torch.Size([*map(self._size, result)])
        if name not in _FACTS and not all(
            map(torch.is_tensor, result if type(result) is tuple else [result])
        ):
            raise Branches(f"asks for a tensor's {name}")
        return result

    def _size(self, size: int) -> int:
        return Size(size) if any(size % prime == 0 for prime in self._primes) else size

    def _check_index(self, tensor: Tensor, index: Any) -> None:
        """A slice that takes all of a small tensor runs no op, and may not take all of a large one."""
        parts = [part for part in (index if type(index) is tuple else (index,)) if part is not None]
        axis = 0
        for part in parts:
            if part is Ellipsis:
                axis += tensor.ndim - len(parts)
            elif part != slice(None) and isinstance(self._size(tensor.shape[axis]), Size):
                raise Unexplained("indexes an axis whose size varies")
            axis += 1
