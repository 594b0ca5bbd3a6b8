"""The one function that is compiled."""

import functools

import triton
import triton.language as tl

from xnorm._kernels.backward import backward
from xnorm._kernels.blocks import blocks, maxima, scales
from xnorm._kernels.forward import forward
from xnorm._kernels.sort import assign, count
from xnorm._kernels.stream import merge, stream
from xnorm._kernels.sums import sum_shares
from xnorm._kernels.view import BackwardView, BlocksView, ForwardView, SortView, StreamView, View
from xnorm._plan import Kernel

BODIES = {
    "forward": (forward, ForwardView),
    "stream": (stream, StreamView),
    "merge": (merge, StreamView),
    "blocks": (blocks, BlocksView),
    "maxima": (maxima, BlocksView),
    "scales": (scales, BlocksView),
    "count": (count, SortView),
    "assign": (assign, SortView),
    "backward": (backward, BackwardView),
    "sum_shares": (sum_shares, View),
}


@functools.cache
def view_of(kernel: Kernel) -> View:
    body, view = BODIES[kernel.body]
    return view(kernel, body)


# `triton_call` takes a tuple of inputs, but each output must be a parameter. Those that are not used are
# None.
@triton.jit(repr=lambda specialisation: specialisation.constants["op"].record.name)
def entry(
    inputs, numbers,
    o0, o1, o2, o3, o4, o5, o6, o7, o8, o9, o10, o11,
    o12, o13, o14, o15, o16, o17, o18, o19, o20, o21, o22, o23,
    op: tl.constexpr, tiling: tl.constexpr,
) -> None:  # fmt: skip
    outputs = (
        o0, o1, o2, o3, o4, o5, o6, o7, o8, o9, o10, o11,
        o12, o13, o14, o15, o16, o17, o18, o19, o20, o21, o22, o23,
    )  # fmt: skip
    op.body(op.arrays(inputs, outputs, numbers), op.sizes(numbers), op, tiling)


OUTPUTS = entry.arg_names[2:-2]
