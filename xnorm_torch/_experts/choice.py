"""Selects "xnorm" for one module.

A module finds its implementation in its `config`, which the whole model shares, and which `save_pretrained`
writes. So the module gets a stand-in for it, and the real one is never changed.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

from xnorm._steps.route import MOST_EXPERTS
from xnorm_torch._experts import internals
from xnorm_torch._experts.forward import ALIGNMENT, Gate, first_projection, run_experts

NAME = "xnorm"
GROUPED = ("grouped_mm", "auto", NAME)
REPLACED = (*GROUPED, "batched_mm", *internals.LOOPS)


class Choice:
    """Stands for the `shared` config, for as long as that names the implementation that was `replaced`.

    `generate` names another while it decodes, and a user may too.
    """

    def __init__(
        self, shared: Any, owner: type, replaced: str | None, backend: str, gate: Gate | None
    ) -> None:
        vars(self).update(shared=shared, owner=owner, replaced=replaced, backend=backend, gate=gate)
        internals.TABLE.register(NAME, experts_forward)

    def __getattr__(self, name: str) -> Any:
        if name.startswith("__"):  # or else `copy` and `pickle` would find the config's own methods
            raise AttributeError(name)
        value = getattr(self.shared, name)
        return NAME if name == internals.SETTING and value == self.replaced else value

    def __setattr__(self, name: str, value: Any) -> None:
        setattr(self.shared, name, value)

    def __reduce__(self) -> tuple[Any, ...]:
        """Through `__init__`, so that a new process gets the entry in the table."""
        return Choice, (self.shared, self.owner, self.replaced, self.backend, self.gate)


def _shared_config(module: Any) -> Any:
    return module.config.shared if isinstance(module.config, Choice) else module.config


def loop_in_use(module: nn.Module) -> Callable[..., Tensor] | None:
    owner, name = internals.dispatching_class(module), getattr(_shared_config(module), internals.SETTING)
    return internals.implementation(owner, name) if name in internals.LOOPS else None


def select(module: Any, backend: str, gate: Gate | None) -> str | None:
    owner = internals.dispatching_class(module)
    if owner is None:
        return "takes no experts implementation from transformers"
    if internals.table_of(owner) is not internals.TABLE:
        return "has experts implementations of its own, as quantised experts do"
    if module.num_experts > MOST_EXPERTS:
        return f"has more than {MOST_EXPERTS} experts"
    present, shared = module.config, _shared_config(module)
    name = getattr(shared, internals.SETTING)
    if name not in REPLACED:
        return f'runs the experts implementation "{name}", which has kernels of its own'
    wanted = name, backend, gate
    if isinstance(present, Choice) and (present.replaced, present.backend, present.gate) == wanted:
        return "already patched"
    module.config = Choice(shared, owner, *wanted)
    return None


def restore(module: nn.Module) -> None:
    if isinstance(config := getattr(module, "config", None), Choice):
        module.config = config.shared


def experts_forward(module: Any, hidden_states: Tensor, top_k_index: Tensor, top_k_weights: Tensor) -> Tensor:
    """The arguments have the names of transformers' own. A user may also name the entry in a config."""
    arguments, choice = (module, hidden_states, top_k_index, top_k_weights), module.config
    if not isinstance(choice, Choice):
        return run_experts(*arguments, "auto", None)
    if choice.replaced != NAME and _gives_way(choice, module, hidden_states, top_k_index):
        return internals.implementation(choice.owner, choice.replaced)(*arguments)
    return run_experts(*arguments, choice.backend, choice.gate)


def _gives_way(choice: Choice, module: Any, x: Tensor, ids: Tensor) -> bool:
    """Whether the replaced implementation should keep a call, which `grouped_mm` would do worse or refuse."""
    if choice.replaced in GROUPED:
        return choice.replaced == "auto" and internals.prefers_batches(module, x, ids)
    weights = getattr(module, first_projection(module)), module.down_proj
    # People choose `batched_mm` to decode. It launches little, and never waits, so a CUDA graph can hold it.
    decodes = choice.replaced == "batched_mm" and choice.backend == "auto" and x.is_cuda
    if decodes and (ids.numel() <= module.num_experts or _grouped_mm_waits(weights[0])):
        return True
    aligned = all(size * w.element_size() % ALIGNMENT == 0 for w in weights for size in w.shape[1:])
    return not aligned or weights[0].dtype == torch.float64 or torch.is_autocast_enabled(x.device.type)


def _grouped_mm_waits(weight: Tensor) -> bool:
    """PyTorch has a kernel for bf16 on Hopper and Blackwell. Elsewhere it reads the offsets on the host."""
    if weight.dtype != torch.bfloat16 or torch.version.hip:
        return True
    return torch.cuda.get_device_capability(weight.device)[0] not in (9, 10)
