"""The private attributes of other libraries that patching relies on."""

from torch import nn
from torch.nn.modules import module as _module

# Accelerate's hooks replace `module.forward`, and call the bound method that they found there from
# this attribute. Unless it is rebound, a model loaded with a `device_map` would never see a swap.
ACCELERATE_FORWARD = "_old_forward"


def is_observed(module: nn.Module) -> bool:
    """Whether calling `module` runs more than its class's forward. PyTorch cannot be asked in public.

    A swap does not call the activation module that it fuses, so it stands back while that has hooks.
    """
    return bool(
        module._forward_hooks
        or module._forward_pre_hooks
        or module._backward_hooks
        or module._backward_pre_hooks
        or _module._global_forward_hooks
        or _module._global_forward_pre_hooks
        or _module._global_backward_hooks
        or _module._global_backward_pre_hooks
        or "forward" in module.__dict__
    )
