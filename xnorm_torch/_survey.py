"""PyTorch's part of `python -m xnorm`."""

import torch

from xnorm._backend import Survey, triton_obstacle


def survey() -> Survey:
    gpus = [torch.cuda.get_device_name(index) for index in range(torch.cuda.device_count())]
    return Survey(gpus or ["cpu"], bool(gpus), triton_obstacle())
