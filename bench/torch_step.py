"""One forward or training step of a PyTorch contender."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

from bench import timer
from bench.ops import Op, as_tuple
from bench.workloads import Workload


class TorchStep:
    def __init__(self, op: Op, w: Workload, mode: str, cupti: bool = False) -> None:
        self._timer = timer.time_by_cupti if cupti else timer.time_torch
        self._trained = w.trained if mode == "train" else ()
        count = len(w.inputs)

        def train(*arrays: Tensor) -> tuple[Tensor, ...]:
            outputs = as_tuple(op(*arrays[:count]))
            return *outputs, *torch.autograd.grad(outputs, [arrays[i] for i in w.trained], arrays[count:])

        self.call: Op = train if mode == "train" else op

    def put(self, tensors: list[Tensor]) -> list[Tensor]:
        return [tensor.detach().requires_grad_(i in self._trained) for i, tensor in enumerate(tensors)]

    def get(self, results: Any) -> list[Tensor]:
        return [tensor.detach() for tensor in as_tuple(results)]

    def wait(self, results: Any) -> None:
        if torch.cuda.is_available():
            torch.cuda.synchronize()

    def device_time(self, input_sets: timer.InputSets, budget: float) -> float:
        return self._timer(self.call, input_sets, budget)

    def extra_bytes(self, arrays: list[Any]) -> int:
        torch.cuda.reset_peak_memory_stats()
        results = self.call(*arrays)
        extra = torch.cuda.max_memory_allocated() - torch.cuda.memory_allocated()
        del results  # alive until here, so that they do not count
        return extra
