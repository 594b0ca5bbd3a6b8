"""Runs a function on small tensors, and makes a neutral graph of its ops by the compiler's rules."""

from __future__ import annotations

from collections.abc import Callable, Collection, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from xnorm._recognise.graph import Graph, Node
from xnorm_torch._arrays import dtype_of
from xnorm_torch._compiler import aten

from .internals import TorchDispatchMode
from .tracer import Branches, Size, Unexplained, UnknownOp, spelling_of

_FACTS = {"dtype", "ndim", "dim", "device", "is_floating_point"}


class Recording:
    """A size that has one of `primes` as a factor stands for any size."""

    def __init__(self, inputs: Sequence[Tensor], primes: Collection[int]) -> None:
        self.graph = Graph()
        self._modes = _Questions(primes), _Ops(self)
        self._dtypes = {torch.float32, *(tensor.dtype for tensor in inputs)}
        self.nodes = {t: self.graph.add("input", (), t.shape, dtype_of(t)) for t in inputs}

    def run(self, function: Callable[[], Any]) -> Any:
        with self._modes[0], self._modes[1]:
            return function()

    def node(self, tensor: Any) -> Node:
        if not isinstance(tensor, Tensor) or tensor not in self.nodes:
            raise Unexplained("uses a value that does not come from its inputs")
        return self.nodes[tensor]

    def add(self, op: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
        name = op.overloadpacket.__name__
        if op.namespace != "aten" or name not in aten.RULES:
            raise UnknownOp(name)
        inputs, options = self._translated(args), {key: self._translated(a) for key, a in kwargs.items()}
        result = op(*args, **kwargs)
        results = result if isinstance(result, list | tuple) else [result]
        if results[0].dtype not in self._dtypes:
            raise Unexplained(f"casts to {results[0].dtype}")
        call = aten.Call(self.graph, [tuple(t.shape) for t in results], dtype_of(results[0]))
        try:
            made = aten.RULES[name](call, *inputs, **options)
        except aten.Unknown:
            raise UnknownOp(name) from None
        self.nodes.update(zip(results, made if isinstance(made, list) else [made], strict=False))
        return result

    def _translated(self, value: Any) -> Any:
        if isinstance(value, list | tuple):
            return [*map(self._translated, value)]
        return self.node(value) if isinstance(value, Tensor) else value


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
