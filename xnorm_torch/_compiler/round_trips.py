"""Spares our ops a cast to a wider dtype and back, in the graph that holds the forward and the backward pass.

`(h.float() + branch).type_as(h)` gives `h` such a gradient. In Inductor's own kernels it costs nothing, but
for an op of ours Inductor would write it out, as a copy of the gradient that came in.
"""

from __future__ import annotations

import torch
from torch import fx

from xnorm_torch._compiler.joint_nodes import CONVERT
from xnorm_torch._compiler.own_ops import is_own_op


def skip_round_trips(graph: fx.Graph) -> None:
    for node in filter(is_own_op, graph.nodes):
        for array in node.all_input_nodes:
            if array.target is CONVERT and (wide := array.all_input_nodes[0]).target is CONVERT:
                source = wide.all_input_nodes[0]
                first, second, third = (one.meta["val"] for one in (source, wide, array))
                exact = first.dtype == third.dtype and second.dtype == torch.float32
                if exact and first.dtype in (torch.bfloat16, torch.float16) and _same_strides(first, third):
                    node.replace_input_with(array, source)


def _same_strides(a: torch.Tensor, b: torch.Tensor) -> bool:
    """As text, since a comparison of symbols would add a guard."""
    return str(a.stride()) == str(b.stride())
