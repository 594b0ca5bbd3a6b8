"""Follows the ops of one forward call, and gives each tensor an expression or refuses the call.

It only translates. An op that is one of xnorm's steps gets its expression from that step's formula.
"""

from __future__ import annotations

import math
import operator
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from xnorm._recognise import algebra, symbols
from xnorm._recognise.algebra import Expr, lift
from xnorm._steps.affine import Affine
from xnorm._steps.normalise import Normalise


class Unexplained(BaseException):
    """Why a module is left alone. Not an `Exception`, which the traced code might catch."""


class Branches(Unexplained):
    """The forward takes a path that the trace cannot vouch for."""


class UnknownOp(Unexplained):
    """The forward runs an op that no formula of xnorm's has."""

    def __init__(self, op: str) -> None:
        super().__init__(f"runs {op}")
        self.op = op


def spelling_of(func: Any) -> str:
    """The name of a function or property that a `TorchFunctionMode` is handed."""
    return func.__self__.__name__ if func.__name__ == "__get__" else func.__name__


class Size(int):
    """A size that differs from call to call: fit for arithmetic and reshapes, but not for a branch."""

    __hash__ = int.__hash__

    def __eq__(self, other: object) -> bool:
        return int(self) == int(other) if isinstance(other, Size) else self._branch()

    def __ne__(self, other: object) -> bool:
        return not self == other

    def _branch(self, *_: object) -> bool:
        raise Branches("branches on the size of its input")

    __lt__ = __le__ = __gt__ = __ge__ = __bool__ = _branch


def _stays_a_size(method: Callable[[int, Any], Any]) -> Callable[[int, Any], Any]:
    return lambda self, other: Size(method(self, other)) if isinstance(other, int) else NotImplemented


for _name in ("add", "sub", "mul", "floordiv", "mod"):
    for _method in (f"__{_name}__", f"__r{_name}__"):
        setattr(Size, _method, _stays_a_size(getattr(int, _method)))


_BINARY: dict[str, Callable[[Expr, Expr], Expr]] = {
    **dict.fromkeys(("mul", "multiply", "rmul"), operator.mul),
    **dict.fromkeys(("div", "divide", "truediv", "true_divide"), operator.truediv),
    **dict.fromkeys(("add", "radd"), operator.add),
    **dict.fromkeys(("sub", "subtract"), operator.sub),
    "rsub": lambda a, b: b - a,
    "rdiv": lambda a, b: b / a,
}
_UNARY: dict[str, Callable[[Expr], Expr]] = {
    "neg": lambda x: x * -1,
    "square": lambda x: x**2,
    "sqrt": lambda x: x**0.5,
    "rsqrt": lambda x: x**-0.5,
    "reciprocal": lambda x: x**-1,
    "tanh": algebra.tanh,
    "erf": algebra.erf,
    "sigmoid": algebra.sigmoid,
    "silu": lambda x: symbols.activated("silu", x),
    "relu": lambda x: symbols.activated("relu", x),
}
_CASTS = {"to", "type", "type_as", "float", "double", "half", "bfloat16"}
_RESHAPES = {"view", "view_as", "reshape", "reshape_as", "flatten", "unflatten", "squeeze", "unsqueeze"}
_COPIES = {"contiguous", "clone"}
_MOMENTS = {"mean", "sum", "var", "norm", "linalg_norm", "linalg_vector_norm"}
_FUSED_NORMS = {"layer_norm", "rms_norm"}
_FACTS = {"dtype", "ndim", "dim", "is_floating_point", "is_contiguous", "requires_grad"}
GPU_FACTS = {"device": torch.device("cuda", 0), "is_cuda": True, "is_cpu": False}
_SIZES = {"shape", "size", "numel"}
_VALUE_READS = {"bool", "item", "tolist", "numpy"}
_OTHER = {"pow", "gelu", "dropout", "getitem", "chunk", "split"}
_FREE = {*_CASTS, *_RESHAPES, "contiguous", "dropout", "getitem", "chunk", "split"}
_CLAMPS = {"clamp", "clip", "clamp_max"}
_KNOWN = {*_BINARY, *_UNARY, *_CASTS, *_RESHAPES, *_COPIES, *_MOMENTS, *_FUSED_NORMS, *_OTHER}


class Tracer(TorchFunctionMode):
    """Runs each op that it can explain, and raises `Unexplained` in place of any other."""

    def __init__(
        self, *, fixed_axes: int, dtypes: set[torch.dtype], grad: bool, claim_gpu: bool, clamps: bool
    ) -> None:
        super().__init__()
        self.ops: list[str] = []
        self._fixed_axes = fixed_axes
        self._dtypes = {torch.float32, torch.float64, *dtypes}
        self._claim_gpu = claim_gpu
        self._grad = grad
        self._known = _KNOWN | _CLAMPS if clamps else _KNOWN
        self._values: dict[Tensor, Expr] = {}  # tensors hash by identity
        self._read_only: list[Tensor] = []

    @property
    def kernels(self) -> int:
        """How many the ops so far launch at the least."""
        return sum(name not in _FREE for name in self.ops)

    def declare(self, tensor: Tensor, name: str) -> None:
        self._values[tensor] = algebra.symbol(name)

    def protect(self, *tensors: Tensor) -> None:
        """Marks tensors that outlive the call, so that writing to one is a side effect."""
        self._read_only += tensors

    def value(self, operand: object) -> Expr:
        if isinstance(operand, int | float):
            return lift(operand)
        if not isinstance(operand, Tensor) or operand not in self._values:
            raise Unexplained("uses a value that does not come from its inputs and weights")
        return self._values[operand]

    def __torch_function__(
        self, func: Any, types: object, args: Sequence[Any] = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        kwargs = kwargs or {}
        name = spelling_of(func).strip("_")
        if name in _SIZES:
            return self._sizes(name, *args, **kwargs)
        if name in GPU_FACTS and self._claim_gpu:
            return GPU_FACTS[name]
        if name in _FACTS or name in GPU_FACTS or (name == "assert" and isinstance(args[0], bool)):
            return func(*args, **kwargs)
        if name in _VALUE_READS:
            raise Branches("branches on the values of a tensor")
        if torch.is_grad_enabled() != self._grad or name == "set_grad_enabled":
            raise Unexplained("has a backward of its own, or turns gradients off")
        if name not in self._known or not args or kwargs.get("out") is not None:
            raise UnknownOp(name)

        self.ops.append(name)
        result = func(*args, **kwargs)
        if isinstance(result, tuple):
            self._split(result, *args, **kwargs)
            return result
        value = self._explain(name, result, args, kwargs)
        if result is args[0] and value is not self._values[result]:
            self._overwrite(result)
        self._values[result] = value
        return result

    def _explain(self, name: str, result: Tensor, args: Sequence[Any], kwargs: dict[str, Any]) -> Expr:
        x = self.value(args[0])
        options = dict(zip(_option_names(name), args[1:], strict=False)) | kwargs
        if result.dtype not in self._dtypes:
            raise Unexplained(f"casts to {result.dtype}")
        if name in _CASTS | _RESHAPES | _COPIES:
            return x
        if name in _UNARY:
            return _UNARY[name](x)
        if name in _BINARY and options.keys() == {"other"} and len(args) <= 2:
            return _BINARY[name](x, self.value(options["other"]))
        if name == "pow" and isinstance(options["exponent"], int | float):
            return x ** float(options["exponent"])
        if name == "gelu":
            return symbols.activated("gelu_tanh" if options.get("approximate") == "tanh" else "gelu", x)
        if name in _CLAMPS and all(map(_is_a_limit, options.values())):
            return symbols.clamped(x, options.get("min"), options.get("max"))
        if name == "dropout" and not (options["p"] and options.get("training", True)):
            return x
        if name == "getitem":
            return _index(x, args[0], args[1])
        if name in _MOMENTS:
            return _moment(name, x, args[0].shape, options)
        if name in _FUSED_NORMS:
            return self._fused_norm(name, x, options)
        raise UnknownOp(name)

    def _fused_norm(self, name: str, x: Expr, options: dict[str, Any]) -> Expr:
        centred = name == "layer_norm"
        eps = options.get("eps")
        if eps is None:
            eps = 1e-5 if centred else torch.finfo(torch.float32).eps
        width = int(math.prod(options["normalized_shape"]))
        weight, bias = (
            None if options.get(n) is None else self.value(options[n]) for n in ("weight", "bias")
        )
        normal = symbols.after(Normalise(centred, eps), width, x)
        return symbols.after(Affine(weight is not None, bias is not None), width, normal, weight, bias)

    def _split(self, parts: tuple[Tensor, ...], whole: Tensor, *_: object, **__: object) -> None:
        start = 0
        for part in parts:
            if part.shape[:-1] != whole.shape[:-1]:
                raise Unexplained("splits another axis than the last")
            self._values[part] = algebra.columns(self.value(whole), start, start + part.shape[-1])
            start += part.shape[-1]

    def _overwrite(self, tensor: Tensor) -> None:
        """After an in-place op, other views of the same memory no longer hold what was recorded."""
        memory = tensor.untyped_storage().data_ptr()
        if any(t.untyped_storage().data_ptr() == memory for t in self._read_only):
            raise Unexplained("writes to its input or its weights")
        self._values = {t: v for t, v in self._values.items() if t.untyped_storage().data_ptr() != memory}

    def _sizes(self, name: str, tensor: Tensor, dim: int | None = None) -> Any:
        varying = tensor.ndim - self._fixed_axes
        sizes = [Size(n) if axis < varying else n for axis, n in enumerate(tensor.shape)]
        if name == "numel":
            return math.prod(sizes)
        return torch.Size(sizes) if dim is None else sizes[dim]


def _is_a_limit(value: object) -> bool:
    return value is None or (type(value) in (int, float) and math.isfinite(value))  # type: ignore[arg-type]


def _option_names(name: str) -> tuple[str, ...]:
    """The names of an op's positional arguments after the first."""
    return {
        "pow": ("exponent",),
        "clamp": ("min", "max"),
        "clip": ("min", "max"),
        "clamp_max": ("max",),
        "dropout": ("p", "training"),
        "mean": ("dim", "keepdim"),
        "sum": ("dim", "keepdim"),
        "var": ("dim", "unbiased", "keepdim"),
        "norm": ("p", "dim", "keepdim"),
        "linalg_norm": ("ord", "dim", "keepdim"),
        "linalg_vector_norm": ("ord", "dim", "keepdim"),
        "layer_norm": ("normalized_shape", "weight", "bias", "eps"),
        "rms_norm": ("normalized_shape", "weight", "eps"),
    }.get(name, ("other",))


def _moment(name: str, x: Expr, shape: torch.Size, options: dict[str, Any]) -> Expr:
    dim = options.get("dim", options.get("axis"))
    dims = [dim] if isinstance(dim, int) else dim or range(len(shape))
    axes = sorted(int(d) % len(shape) for d in dims)
    if axes != list(range(axes[0], len(shape))):
        raise Unexplained("reduces over another axis than the last; xnorm needs the channels last")
    size = math.prod(shape[axes[0] :])
    if name in ("mean", "sum"):
        return algebra.mean(x, size) * (size if name == "sum" else 1)
    if name == "var":
        correction = options.get("correction", options.get("unbiased", 1))
        return algebra.mean((x - algebra.mean(x, size)) ** 2, size) * size / (size - correction)
    if options.get("p", options.get("ord")) not in (None, 2, "fro"):
        raise Unexplained("takes another norm than the Euclidean")
    return (algebra.mean(x**2, size) * size) ** 0.5


def _index(x: Expr, tensor: Tensor, index: Any) -> Expr:
    """Indexing may add axes, or take columns as `t[..., a:b:c]`."""
    parts = index if isinstance(index, tuple) else (index,)
    if all(map(_keeps_all, parts)):
        return x
    if len(parts) == 2 and parts[0] is Ellipsis and isinstance(parts[1], slice):
        start, stop, step = (int(n) for n in parts[1].indices(tensor.shape[-1]))
        return algebra.columns(x, start, stop, step)
    raise Unexplained("indexes a tensor")


def _keeps_all(part: object) -> bool:
    if isinstance(part, slice):
        return part.start is None and part.stop is None and part.step is None
    return part is None or part is Ellipsis
