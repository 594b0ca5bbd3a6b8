"""A use of PyTorch's private API: whether the running `backward()` retains its graph.

Autograd frees a node's saved tensors after its backward, but not what else the node holds, and has no
public way to tell the node that it may do so itself.
"""

import torch


def retains_graph() -> bool:
    return torch._C._autograd._get_current_graph_task_keep_graph()  # type: ignore[attr-defined, unused-ignore]
