"""Helpers shared by the tests of the `torch.compile` backend."""

import contextlib
from unittest import mock

import torch
from torch._dynamo.backends.common import aot_autograd
from torch._dynamo.backends.registry import lookup_backend
from torch._functorch.aot_autograd import make_boxed_func
from torch._functorch.partitioners import min_cut_rematerialization_partition
from torch.utils._pytree import tree_leaves

import xnorm_torch
from tests.closeness import assert_as_accurate
from xnorm_torch import _op
from xnorm_torch._compiler import internals, joint

INTERPRET = {"backend": "xnorm", "options": {"xnorm.backend": "interpret"}}


def without_inductor():
    """AOTAutograd still traces the graph, which then runs op by op. That is many times quicker."""
    return mock.patch.object(internals, "inductor", lambda *_: lookup_backend("aot_eager"))


def with_only_our_passes():
    """The same, after our passes over the graph that holds the forward and the backward pass."""

    def compiler(mode, options):
        def passed(graph):
            options[joint.SETTING](graph.graph)
            graph.graph.lint()
            graph.recompile()
            return graph

        return aot_autograd(
            fw_compiler=lambda graph, _: make_boxed_func(graph),
            inference_compiler=lambda graph, _: make_boxed_func(passed(graph)),
            partition_fn=lambda graph, *a, **k: min_cut_rematerialization_partition(passed(graph), *a, **k),
        )

    return mock.patch.object(internals, "inductor", compiler)


@contextlib.contextmanager
def jobs():
    """Those that compiled graphs launch."""
    seen, launch = [], _op.launch

    def spy(job, *rest):
        seen.append(job)
        return launch(job, *rest)

    with mock.patch.object(_op, "launch", spy):
        yield seen


def steps_of(seen):
    """For each forward job, the names of its steps in one string."""
    return [
        " ".join(step.word for step in job.program.steps if step.word) for job in seen if not job.backward
    ]


def arrays(*shapes, dtype=torch.float32, device="cpu"):
    generator = torch.Generator().manual_seed(0)
    return [torch.randn(shape, generator=generator).to(device, dtype).requires_grad_() for shape in shapes]


def wide(x):
    """`x.float()`, except in the float64 run."""
    return x.to(torch.promote_types(x.dtype, torch.float32))


def rms(x, eps=1e-5):
    return x * torch.rsqrt(x.pow(2).mean(-1, keepdim=True) + eps)


def turn(x):
    first, second = x.chunk(2, -1)
    return torch.cat((-second, first), -1)


def copies(given, dtype=None):
    def copy(a):
        if not isinstance(a, torch.Tensor):
            return a
        new = a.detach().clone().to(dtype if dtype and a.is_floating_point() else a.dtype)
        vars(new).update(vars(a))  # such as the marks of dynamic axes
        return new.requires_grad_(a.requires_grad)

    return [*map(copy, given)]


def outcome(function, given, dtype=None):
    """Its results, and then its arguments afterwards and their gradients. It runs on copies."""
    given = copies(given, dtype)
    torch.manual_seed(0)
    results = tree_leaves(function(*given))
    tensors = [a for a in given if isinstance(a, torch.Tensor)]
    trained, ends = ([a for a in some if a.requires_grad] for some in (tensors, results))
    # Any dtype holds these exactly.
    incoming = [
        ((torch.arange(y.numel()) * 7 + n) % 11 / 4 - 1).view(y.shape).to(y) for n, y in enumerate(ends)
    ]
    gradients = torch.autograd.grad(ends, trained, incoming, materialize_grads=True) if ends else ()
    return results, [*tensors, *gradients]


def layout(a):
    """The stride of an axis of size 1 cannot be told from any other."""
    strides = [stride for size, stride in zip(a.shape, a.stride(), strict=True) if size != 1]
    return a.dtype, a.shape, strides, a.requires_grad


def assert_same(compiled, function, *given):
    got, trusted, exact = (
        outcome(compiled, given),
        outcome(function, given),
        outcome(function, given, torch.float64),
    )
    assert [*map(layout, got[0])] == [*map(layout, trusted[0])]
    for tensors in zip(*map(tree_leaves, (got, trusted, exact)), strict=True):
        assert tensors[0].dtype == tensors[1].dtype
        if tensors[0].numel():
            assert_as_accurate(*(a.detach().to("cpu", torch.float64).numpy() for a in tensors))


def run(function, *given, **settings):
    """Checks the compiled function against the plain one, and gives the steps of the ops that ran."""
    with jobs() as seen:
        assert_same(torch.compile(function, **INTERPRET, **{"fullgraph": True} | settings), function, *given)
    return steps_of(seen)


def check(function, *given, fused, left=None, **settings):
    """Just these ops run, and `explain` says so. It gives `left` as one of its reasons."""
    assert run(function, *given, **settings) == fused
    report = xnorm_torch.explain(function, *copies(given))
    assert [" ".join(entry.steps) for entry in report.fused] == fused
    assert left is None or any(left in entry.reason for entry in report.left), report
