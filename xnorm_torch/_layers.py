"""The layers."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

from xnorm._checks import check_activation, check_backend, check_eps, check_group_size
from xnorm_torch._functions import layer_norm, layer_norm_gated, rms_norm, rms_norm_gated


class _Gated(nn.Module):
    def __init__(
        self,
        hidden_size: int,
        eps: float,
        group_size: int | None,
        norm_before_gate: bool,
        activation: str,
        backend: str,
        centred: bool,
        **factory: Any,
    ) -> None:
        super().__init__()
        self.hidden_size = hidden_size
        self.eps = check_eps(eps)
        self.group_size = check_group_size("group_size", group_size, hidden_size)
        self.norm_before_gate = norm_before_gate
        self.activation = check_activation(activation)
        self.backend = check_backend(backend)
        self._centred = centred
        self.weight = nn.Parameter(torch.empty(hidden_size, **factory))
        self.bias: Tensor | None
        self.register_parameter(
            "bias", nn.Parameter(torch.empty(hidden_size, **factory)) if centred else None
        )
        self.reset_parameters()

    def reset_parameters(self) -> None:
        nn.init.ones_(self.weight)
        if self.bias is not None:
            nn.init.zeros_(self.bias)

    def forward(self, x: Tensor, z: Tensor | None = None) -> Tensor:
        return (layer_norm_gated if self._centred else rms_norm_gated)(
            x,
            self.weight,
            z,
            self.bias,
            norm_before_gate=self.norm_before_gate,
            activation=self.activation,
            eps=self.eps,
            group_size=self.group_size,
            backend=self.backend,
        )

    def extra_repr(self) -> str:
        options = ("eps", "group_size", "norm_before_gate", "activation", "backend")
        return ", ".join([str(self.hidden_size), *(f"{name}={getattr(self, name)!r}" for name in options)])


class LayerNormGated(_Gated):
    """`layer_norm_gated` with a learned weight and bias. By default the norm comes before the gate."""

    def __init__(
        self,
        hidden_size: int,
        eps: float = 1e-5,
        group_size: int | None = None,
        norm_before_gate: bool = True,
        device: Any = None,
        dtype: torch.dtype | None = None,
        *,
        activation: str = "silu",
        backend: str = "auto",
    ) -> None:
        options = (hidden_size, eps, group_size, norm_before_gate, activation, backend)
        super().__init__(*options, centred=True, device=device, dtype=dtype)


class RMSNormGated(_Gated):
    """`rms_norm_gated` with a learned weight.

    Unlike the function, it gates first by default, as Mamba-2 does. Qwen3-Next needs `norm_before_gate=True`.
    """

    def __init__(
        self,
        hidden_size: int,
        eps: float = 1e-5,
        group_size: int | None = None,
        norm_before_gate: bool = False,
        device: Any = None,
        dtype: torch.dtype | None = None,
        *,
        activation: str = "silu",
        backend: str = "auto",
    ) -> None:
        options = (hidden_size, eps, group_size, norm_before_gate, activation, backend)
        super().__init__(*options, centred=False, device=device, dtype=dtype)


class LayerNorm(nn.LayerNorm):
    """`torch.nn.LayerNorm` on the kernels."""

    def __init__(
        self,
        normalized_shape: Any,
        eps: float = 1e-5,
        elementwise_affine: bool = True,
        bias: bool = True,
        device: Any = None,
        dtype: torch.dtype | None = None,
        *,
        backend: str = "auto",
    ) -> None:
        super().__init__(normalized_shape, check_eps(eps), elementwise_affine, bias, device, dtype)
        self.backend = check_backend(backend)

    def forward(self, input: Tensor) -> Tensor:
        return _over_last_axes(layer_norm, self, input, self.bias, self.eps)

    def extra_repr(self) -> str:
        return f"{super().extra_repr()}, backend={self.backend!r}"


class RMSNorm(nn.RMSNorm):
    """`torch.nn.RMSNorm` on the kernels. As there, `eps=None` is the epsilon of the dtype computed in."""

    def __init__(
        self,
        normalized_shape: Any,
        eps: float | None = None,
        elementwise_affine: bool = True,
        device: Any = None,
        dtype: torch.dtype | None = None,
        *,
        backend: str = "auto",
    ) -> None:
        super().__init__(
            normalized_shape, eps if eps is None else check_eps(eps), elementwise_affine, device, dtype
        )
        self.backend = check_backend(backend)

    def forward(self, x: Tensor) -> Tensor:
        default = 2.0**-52 if x.dtype == torch.float64 else 2.0**-23
        return _over_last_axes(rms_norm, self, x, None, default if self.eps is None else self.eps)

    def extra_repr(self) -> str:
        return f"{super().extra_repr()}, backend={self.backend!r}"


def _over_last_axes(
    norm: Callable[..., Tensor], layer: LayerNorm | RMSNorm, x: Tensor, bias: Tensor | None, eps: float
) -> Tensor:
    shape, weight = layer.normalized_shape, layer.weight
    if x.shape[-len(shape) :] != shape:
        raise ValueError(f"x must have a shape that ends in {shape}, got {tuple(x.shape)}")
    if len(shape) == 1:
        return norm(x, weight, bias, eps=eps, backend=layer.backend)
    vectors = [None if vector is None else vector.flatten() for vector in (weight, bias)]
    return norm(x.flatten(-len(shape)), *vectors, eps=eps, backend=layer.backend).unflatten(-1, shape)
