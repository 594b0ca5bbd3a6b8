"""`convert`: a model's linear layers get a class whose forward runs in fp8."""

from __future__ import annotations

from collections.abc import Sequence

from torch import Tensor, nn

from xnorm_torch._arrays import PLAIN_TENSORS
from xnorm_torch._patch.report import Report
from xnorm_torch._patch.selection import selected
from xnorm_torch.fp8._linear import DTYPES, check_options, fits, linear, multiple_for

OPTIONS = "fp8_options"

Options = tuple[str, str] | None  # the recipe and the backend


class Fp8Linear(nn.Linear):
    """Pickles of converted models name this class and its attribute."""

    fp8_options: Options = None  # None after `undo`, where FSDP has since made a subclass of this class

    def forward(self, input: Tensor) -> Tensor:
        if self.fp8_options is None:
            return super().forward(input)
        recipe, backend = self.fp8_options
        return linear(input, self.weight, self.bias, recipe=recipe, backend=backend)

    def extra_repr(self) -> str:
        return super().extra_repr() + (f", recipe={self.fp8_options[0]}" if self.fp8_options else "")


def convert(
    model: nn.Module,
    *,
    recipe: str = "rowwise",
    include: Sequence[str] | None = None,
    exclude: Sequence[str] | None = None,
    backend: str = "auto",
) -> Report:
    """Makes a model's `nn.Linear`s train in fp8, in place.

    Modules, parameters, hooks and the `state_dict` stay as they were.

    Args:
        model: any module, on any device, `meta` included.
        recipe: "rowwise" or "blockwise".
        include: `fnmatch` patterns. If given, only the layers whose names match one are converted.
        exclude: patterns for the layers to leave, such as `["lm_head"]`.
        backend: what runs the casts: "auto", "triton", "native" or "interpret".

    Returns:
        A report, with the dictionaries `swapped` and `skipped` and the method `undo()`.
    """
    if not isinstance(model, nn.Module):
        raise TypeError(f"model must be a torch.nn.Module, got {type(model).__name__}")
    check_options(recipe, backend)
    chosen = selected(model, include, exclude)
    layers = {name: module for name, module in model.named_modules() if _multiplies(module)}
    swapped, skipped, before = {}, {}, {}
    for name, layer in layers.items():
        if layer not in chosen:
            skipped[name] = "excluded"
        elif reason := _obstacle(layer, recipe):
            skipped[name] = reason
        else:
            swapped[name], before[layer] = f"{recipe} fp8", vars(layer).get(OPTIONS)
            layer.__class__, vars(layer)[OPTIONS] = Fp8Linear, (recipe, backend)

    def undo() -> None:
        while before:
            _restore(*before.popitem())

    return Report(swapped, skipped, undo)


def _restore(layer: nn.Module, options: Options) -> None:
    vars(layer)[OPTIONS] = options
    if options is None and type(layer) is Fp8Linear:
        layer.__class__ = nn.Linear  # type: ignore[assignment]
        del vars(layer)[OPTIONS]


def _multiplies(module: nn.Module) -> bool:
    """Whether it is a linear layer, or seems to hold a stack of them, as a mixture of experts does."""
    if isinstance(module, nn.Linear):
        return True
    if hasattr(module, "kernel_size"):  # a convolution
        return False
    own = [p for p in module.parameters(recurse=False) if not nn.parameter.is_lazy(p)]
    return any(p.ndim == 3 and min(p.shape) > 1 for p in own)


def _obstacle(layer: nn.Module, recipe: str) -> str | None:
    if not isinstance(layer, nn.Linear):
        return "holds a stack of matrices, as experts do, and only an nn.Linear is converted"
    if type(layer) not in (nn.Linear, Fp8Linear):
        return f"is a {type(layer).__name__}, and no plain nn.Linear"
    if "forward" in vars(layer):
        return "its forward was replaced on the instance"
    weight: Tensor = layer.weight
    if type(weight) not in PLAIN_TENSORS and type(weight).__name__ not in ("DTensor", "FakeTensor"):
        return f"its weight is a {type(weight).__name__}"
    if weight.dtype not in DTYPES:
        return f"its weight is {weight.dtype}"
    if not fits(weight, recipe):
        shape = " × ".join(map(str, weight.shape))
        return f"its weight is {shape}, and the matmul needs multiples of {multiple_for(recipe)}"
    return None
