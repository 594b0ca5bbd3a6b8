"""The PyTorch half of `wrap_torch`: the function on flat lists of tensors, checked against its types."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from itertools import compress
from typing import Any

import jax
import torch

from xnorm._interop import Bridge, trees
from xnorm._interop.handover import each
from xnorm_jax._bridge.introspection import generator_state, run_on_meta, was_written


class Call:
    """`fn` for one set of argument types. JAX builds it while tracing; XLA calls its two passes."""

    def __init__(
        self,
        bridge: Bridge,
        fn: Callable[..., Any],
        arguments: trees.Skeleton,
        inputs: Sequence[jax.Array],
        out_type: Any,
    ) -> None:
        self._fn, self._arguments = fn, arguments
        self.random_op: str | None = None
        dtypes = each(bridge.torch_dtype, [x.dtype for x in inputs], self._argument_name)
        if out_type is None:
            outputs, self.results = self._infer([x.shape for x in inputs], dtypes)
            out_dtypes = [y.dtype for y in outputs]
        else:
            args, kwargs = arguments.fill(jax.ShapeDtypeStruct(x.shape, x.dtype) for x in inputs)
            outputs, self.results = _declared(out_type(*args, **kwargs) if callable(out_type) else out_type)
            out_dtypes = each(bridge.torch_dtype, [y.dtype for y in outputs], self._result_name)
        shapes = [tuple(y.shape) for y in outputs]
        jax_dtypes = each(bridge.jax_dtype, out_dtypes, self._result_name)
        self.out_types = list(map(jax.ShapeDtypeStruct, shapes, jax_dtypes))
        self._expected = dict(zip(self.results.paths(), zip(shapes, out_dtypes, strict=True), strict=True))

    def forward(self, *inputs: torch.Tensor) -> list[torch.Tensor]:
        outputs, results = self._run(inputs)
        by_path = dict(zip(results.paths(), outputs, strict=True))
        found = {path: (tuple(y.shape), y.dtype) for path, y in by_path.items()}
        if found != self._expected:
            raise ValueError(
                f"fn returned {_describe(found)}; expected {_describe(self._expected)}. "
                "Pass an out_type that matches"
            )
        return [by_path[path] for path in self._expected]

    def backward(
        self, wanted: Sequence[bool], inputs: Sequence[torch.Tensor], grads: Sequence[torch.Tensor | None]
    ) -> list[torch.Tensor | None]:
        """The `wanted` inputs' gradients, from running `fn` again."""
        leaves = [x.requires_grad_() for x in compress(inputs, wanted)]
        state = generator_state(inputs)
        with torch.enable_grad():
            outputs = self.forward(*inputs)
        # Shape inference may not have run. Another thread can move a generator too, hence the second look.
        if generator_state(inputs) != state and not all(map(_equal, outputs, self.forward(*inputs))):
            raise not_repeatable("from PyTorch's default generator")
        # For complex numbers, one framework's gradient is the conjugate of the other's.
        used = [
            (y, g.conj()) for y, g in zip(outputs, grads, strict=True) if g is not None and y.requires_grad
        ]
        if not used:
            return [None] * len(leaves)
        roots, root_grads = zip(*used, strict=True)
        input_grads = torch.autograd.grad(roots, leaves, root_grads, allow_unused=True)
        return [None if grad is None else grad.to_dense().conj() for grad in input_grads]

    def _run(self, inputs: Sequence[torch.Tensor]) -> tuple[list[torch.Tensor], trees.Skeleton]:
        args, kwargs = self._arguments.fill(inputs)
        result = self._fn(*args, **kwargs)
        for i, tensor in enumerate(inputs):
            if was_written(tensor):
                raise _WriteToArgument(
                    f"fn wrote to {self._argument_name(i)}, but JAX's arrays are immutable. Clone it first"
                )
        return trees.split(jax, result, torch.is_tensor)

    def _infer(
        self, shapes: Sequence[Any], dtypes: Sequence[torch.dtype]
    ) -> tuple[list[Any], trees.Skeleton]:
        def run() -> tuple[list[torch.Tensor], trees.Skeleton]:
            return self._run([torch.empty(shape, dtype=t) for shape, t in zip(shapes, dtypes, strict=True)])

        try:
            result, self.random_op = run_on_meta(run)
        except _WriteToArgument:
            raise
        except Exception as error:
            raise ValueError(
                f"fn failed on the meta device, where its results' shapes are inferred: {error!r}. "
                "If it needs real data, pass out_type"
            ) from error
        return result

    def _argument_name(self, i: int) -> str:
        return trees.argument_name(self._arguments.paths()[i])

    def _result_name(self, i: int) -> str:
        return f"result{self.results.paths()[i]}"


class _WriteToArgument(ValueError):
    pass


def not_repeatable(draw: str) -> ValueError:
    return ValueError(
        f"fn draws random numbers ({draw}), so running it again for the gradient would give a wrong one. "
        "Pass the noise or mask as an argument, or call .eval() on the module"
    )


def _equal(a: torch.Tensor, b: torch.Tensor) -> bool:
    return bool(((a == b) | ((a != a) & (b != b))).all())


def _declared(out_type: Any) -> tuple[list[Any], trees.Skeleton]:
    types, results = trees.split(
        jax, out_type, lambda leaf: hasattr(leaf, "shape") and hasattr(leaf, "dtype")
    )
    if any(results.slots):
        raise TypeError(
            f"out_type is {out_type!r}; expected jax.ShapeDtypeStructs, nested as fn's results are"
        )
    return types, results


def _describe(types: dict[str, tuple[Any, Any]]) -> str:
    return (
        ", ".join(f"result{path}: {dtype} {shape}" for path, (shape, dtype) in types.items()) or "no tensor"
    )
