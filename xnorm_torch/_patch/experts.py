"""The experts of a transformers model. They keep their class, and select another implementation."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from types import MethodType
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from xnorm_torch import _experts

from .install import has_foreign_forward
from .standin import Scene, stand_in
from .swaps import Swap
from .tracer import Unexplained, spelling_of
from .trial import confirm

_EXPERTS, _TOKENS, _WIDTH = 4, 6, 16  # of a probe
_MATMULS = {"linear", "matmul", "mm", "addmm", "bmm", "baddbmm", "einsum"}


@dataclass(frozen=True, kw_only=True)
class ExpertsSwap(Swap):
    gate: Swap | None  # None if it is no op of ours, and the module's own runs

    def select(self, module: Any) -> Callable[[], None] | str:
        """Gives a function that undoes it, or the reason why the module is left."""
        before = module.config
        if reason := _experts.select(module, self.backend, self.gate):  # type: ignore[arg-type]
            return reason

        def undo() -> None:
            chosen = module.config
            _experts.restore(module)
            if module.config is not chosen:  # or else an earlier patch has been undone
                module.config = before

        return undo

    def __str__(self) -> str:
        return f"experts, {self.gate or 'with their own gate'}"


def why_left(module: Any) -> str | None:
    """A module that runs its own loop may do so because that differs from the shared implementations."""
    # A wrapper, as for expert parallelism, goes on to the class's forward. A method takes its place.
    if has_foreign_forward(module) and isinstance(module.forward, MethodType):
        return "its forward was replaced on the instance"
    loop = _experts.loop_in_use(module)
    if loop is None:
        return None
    try:
        with torch.random.fork_rng(devices=[]):
            for training in (True, False):
                _probe(module, loop, training)
    except Unexplained as failure:
        return f"runs its own loop over the experts, which {failure}"
    except Exception as error:
        return f"runs its own loop over the experts, which fails on probe inputs ({type(error).__name__})"
    return None


def _probe(module: Any, loop: Callable[..., Tensor], training: bool) -> None:
    generator = torch.Generator().manual_seed(0)
    ids = torch.rand(_TOKENS, _EXPERTS, generator=generator, dtype=torch.float32).topk(2).indices
    shapes = {"x": (_TOKENS, _WIDTH), "weights": ids.shape} | _experts.weight_shapes(module, _EXPERTS, _WIDTH)
    leaves = [torch.randn(shape, generator=generator, dtype=torch.float32) for shape in shapes.values()]

    def run(function: Callable[..., Tensor], dtype: torch.dtype) -> Tensor:
        arrays: dict[str, Any] = {
            n: a.requires_grad_().to(dtype) for n, a in zip(shapes, leaves, strict=True)
        }
        x, weights = arrays.pop("x"), arrays.pop("weights")
        small = stand_in(module, Scene(arrays | {"num_experts": _EXPERTS}, training, {}))
        return function(small, x, ids, weights)

    confirm(run(loop, torch.float32), run(_experts.natively, torch.float32), leaves, leaves[0].detach())
    with _OnlyInBf16():
        run(loop, torch.bfloat16)


class _OnlyInBf16(TorchFunctionMode):
    def __torch_function__(
        self, func: Any, types: object, args: Sequence[Any] = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        result = func(*args, **kwargs or {})
        if spelling_of(func).strip("_") in _MATMULS and result.dtype != torch.bfloat16:
            raise Unexplained("multiplies in a wider dtype than that of its weights")
        return result
