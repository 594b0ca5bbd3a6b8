"""DTensor and FSDP2, with two real processes over gloo."""

import copy
import itertools

import pytest
import torch
import torch.distributed as dist
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import DTensor, Partial, Replicate, Shard, distribute_tensor
from torch.distributed.tensor.debug import CommDebugMode
from torch.utils._pytree import tree_leaves

import xnorm_torch
from tests.ops import OPS, WIDTH, bind
from xnorm import Dropout, Quant, Rope

SPLITS_WIDTH = ("mamba", "geglu", "clamped")


def inputs():
    torch.manual_seed(0)
    return [torch.randn(3, 4, WIDTH), torch.randn(3, 4, WIDTH), torch.randn(WIDTH)]  # 3 rows shard unevenly


def compare(function, mesh, placements, arrays, compiled=False):
    """Checks the output and the gradients against one process's. Returns whether anything was gathered."""
    sharded = [
        distribute_tensor(a, mesh, [p]).requires_grad_() for a, p in zip(arrays, placements, strict=True)
    ]
    plain = [a.clone().requires_grad_() for a in arrays]
    with CommDebugMode() as traffic:
        y = function(*sharded)
        gradients = torch.autograd.grad(y, sharded, y.detach().cos(), allow_unused=True)
    if compiled:
        y = torch.compile(function, fullgraph=True, backend="aot_eager")(*sharded)
        gradients = torch.autograd.grad(y, sharded, y.detach().cos(), allow_unused=True)
    expected = function(*plain)
    expected = [expected, *torch.autograd.grad(expected, plain, expected.detach().cos(), allow_unused=True)]
    got = [a if a is None else a.full_tensor() for a in (y, *gradients)]
    torch.testing.assert_close(got, expected, rtol=1e-4, atol=1e-4)
    return any("all_reduce" not in str(op) for op in traffic.get_comm_counts())


def dtensor_layouts(mesh):
    for op in OPS:
        for axis in (0, 1, 2):
            weight = Shard(0) if axis == 2 else Replicate()
            gathered = compare(
                bind(xnorm_torch, op, "interpret"), mesh, [Shard(axis), Shard(axis), weight], inputs()
            )
            assert gathered == (axis == 2 and op not in SPLITS_WIDTH), (op, axis)
    gated = bind(xnorm_torch, "mamba", "interpret")
    compare(gated, mesh, [Shard(0), Shard(2), Shard(0)], inputs())
    compare(gated, mesh, [Shard(1), Shard(1), Replicate()], inputs(), compiled=True)

    x, z, w = inputs()

    def shared(x, z, w):
        return xnorm_torch.layer_norm_gated(x, w, z, group_size=8, backend="interpret")

    assert not compare(shared, mesh, [Shard(2), Shard(2), Replicate()], [x, z, w[:8]])

    def scaled(x, r, scale):
        return xnorm_torch.add_rms_norm(x, r, x_scale=scale, group_size=8, backend="interpret")[0]

    for scale, axis in itertools.product((z[:, :1], z[:1, :, :1]), range(3)):
        own = Shard(axis) if scale.shape[axis] > 1 else Replicate()
        assert not compare(scaled, mesh, [Shard(axis), Shard(axis), own], [x, z, scale.clone()])

    summed = xnorm_torch.rms_norm(DTensor.from_local(x / 2, mesh, [Partial()]), w, backend="interpret")
    torch.testing.assert_close(summed.full_tensor(), xnorm_torch.rms_norm(x, w))
    for quant in (
        Quant("int8", group_size=8, smooth=w),
        Quant("int8", with_sum=True),
        Quant("int8", scale=0.1),
    ):
        got = xnorm_torch.swiglu(*(distribute_tensor(a, mesh, [Shard(2)]) for a in (x, z)), quant=quant)
        torch.testing.assert_close(
            [a if a is None else a.full_tensor() for a in got], [*xnorm_torch.swiglu(x, z, quant=quant)]
        )
    by_columns = Quant("int8", group_size=8, column_major=True)
    scale = xnorm_torch.rms_norm(distribute_tensor(x[0], mesh, [Shard(0)]), quant=by_columns).scale
    assert (scale.stride(), scale.to_local().stride()) == ((1, 4), (1, 2))


def dtensor_steps(mesh):
    """Nothing is gathered if a shard has whole groups and heads. Dropout has the whole array's index."""
    x, z, w = inputs()
    for backend, axis in itertools.product(("interpret", "native"), range(3)):

        def block(x, scale, cos, backend=backend):
            steps = {"dropout": Dropout(0.5, 3), "modulation": (scale, None), "rope": Rope(cos, cos * 2)}
            return xnorm_torch.rms_norm(x, group_size=8, **steps, backend=backend)

        placements = [Shard(axis), *(Replicate() if axis == lacks else Shard(axis) for lacks in (1, 2))]
        arrays = [x, z[:, :1].clone(), z[..., :4].clone()]
        assert not compare(block, mesh, placements, arrays, compiled=axis == 1), (backend, axis)

    for head_size in (16, None):  # the tables are as wide as a shard, and still belong to each head

        def rope(x, cos, sin, head_size=head_size):
            return xnorm_torch.rope(x, cos, sin, head_size=head_size, backend="interpret")

        gathered = compare(rope, mesh, [Shard(2), Replicate(), Replicate()], [x, w[:16], w[16:]])
        assert gathered == (head_size is None)

    def glu(gate, up, bias):
        return xnorm_torch.glu(gate, up, x_bias=(bias, bias * 2), limit=1.5, backend="interpret")

    assert not compare(glu, mesh, [Shard(2), Shard(2), Shard(0)], [x, z, w])


def dtensor_across_rows(mesh):
    """Whatever ties rows together gathers them, and so has one process's results."""
    (x, z, _), ids = inputs(), torch.arange(6).view(3, 2) % 4 - 1
    for backend, axis in itertools.product(("interpret", "native"), range(2)):

        def experts(x, weights, backend=backend):
            given = distribute_tensor(ids, mesh, [Shard(0)]) if isinstance(x, DTensor) else ids
            routing = xnorm_torch.route(given, 2, backend=backend)
            rows = xnorm_torch.dispatch(x, routing, backend=backend)
            return xnorm_torch.combine(rows * rows, routing, weights, backend=backend)

        assert compare(experts, mesh, [Shard(axis), Shard(0)], [x[:, 0].clone(), z[:, 0, :2].clone()])
        for quant in (Quant("nvfp4"), Quant("mxfp8", swizzle=True), Quant("int8", transposed=True)):
            split = distribute_tensor(x, mesh, [Shard(2 * axis)])
            got, want = (tree_leaves(xnorm_torch.quantize(a, quant, backend=backend)) for a in (split, x))
            for a, b in zip(got, want, strict=True):
                assert a is b is None or torch.equal(a.float().full_tensor(), b.float())


def fsdp(mesh):
    x = inputs()[0]
    norm = xnorm_torch.LayerNormGated(WIDTH, backend="interpret")
    model = torch.nn.Sequential(torch.nn.Linear(WIDTH, WIDTH), norm, torch.nn.Linear(WIDTH, 4))
    whole = copy.deepcopy(model)
    fully_shard(norm, mesh=mesh)
    fully_shard(model, mesh=mesh)
    for module, batch in ((model, x.chunk(2, 1)[dist.get_rank()]), (whole, x)):
        optimiser = torch.optim.SGD(module.parameters(), 0.5)
        for _ in range(2):
            optimiser.zero_grad()
            module(batch).square().mean().backward()
            optimiser.step()
    torch.testing.assert_close([p.full_tensor() for p in model.parameters()], list(whole.parameters()))


def worker(rank, store):
    dist.init_process_group("gloo", init_method=f"file://{store}", rank=rank, world_size=2)
    try:
        mesh = init_device_mesh("cpu", (2,))
        dtensor_layouts(mesh)
        dtensor_steps(mesh)
        dtensor_across_rows(mesh)
        fsdp(mesh)
    finally:
        dist.destroy_process_group()


def test_two_processes(tmp_path, monkeypatch):
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo")
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
    torch.multiprocessing.spawn(
        worker, (tmp_path / "store",), nprocs=2
    )  # raises what a worker's checks raise


@pytest.mark.gpu
def test_a_dtensor_on_one_gpu(tmp_path):
    dist.init_process_group("gloo", init_method=f"file://{tmp_path}/store", rank=0, world_size=1)
    try:
        mesh, arrays = init_device_mesh("cuda", (1,)), [a.cuda() for a in inputs()]
        assert not compare(bind(xnorm_torch, "mamba", "triton"), mesh, [Shard(2), Shard(2), Shard(0)], arrays)
    finally:
        dist.destroy_process_group()
