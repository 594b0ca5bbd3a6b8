"""The ops under PyTorch's compiler, tracers and transforms. The native backend is the reference."""

import copy
import functools
import pickle
import weakref

import pytest
import torch
from torch import func
from torch._subclasses.fake_tensor import FakeTensorMode
from torch.autograd import forward_ad
from torch.utils.checkpoint import checkpoint

import xnorm_torch
from tests.harness import KERNELS, device_of, launches, randn, same_bits
from tests.ops import OPS, WIDTH, bind
from tests.torch_closeness import assert_as_reference, with_gradients
from xnorm import Quant, _ops
from xnorm._program import backward_job, forward_job, gradients
from xnorm._request import Op
from xnorm_torch import _autograd, _call, _op

pytestmark = pytest.mark.parametrize("backend", KERNELS)
every_op = pytest.mark.parametrize("op", OPS)
ALL = (0, 1, 2)


def inputs(backend, *leading, grad=False, dtype=torch.float32):
    shapes = [(*leading, WIDTH), (*leading, WIDTH), (WIDTH,)]
    return [
        randn(*shape, backend=backend, seed=seed, grad=grad, dtype=dtype) for seed, shape in enumerate(shapes)
    ]


def scalar(function):
    return lambda *arrays: function(*arrays).sin().sum()


def assert_as_native(transform, op, backend, *arrays):
    """Returns the kernels that ran."""
    with launches() as seen:
        got = transform(bind(xnorm_torch, op, backend))(*arrays)
    assert_as_reference(lambda *_: got, transform(bind(xnorm_torch, op, "native")), *arrays)
    return seen


@pytest.fixture(autouse=True)
def fresh_compiler():
    torch.compiler.reset()


@every_op
@pytest.mark.parametrize("dynamic", [False, True])
def test_compile(dynamic, op, backend):
    compiler = "inductor" if backend == "triton" else "aot_eager"
    for rows in (3, 5):
        step = torch.compile(
            bind(xnorm_torch, op, backend), fullgraph=True, dynamic=dynamic, backend=compiler
        )
        arrays = inputs(backend, 2, rows, grad=True)
        with launches() as seen:
            got = with_gradients(step, arrays)
        native = bind(xnorm_torch, op, "native")
        assert_as_reference(lambda *_, got=got: got, lambda *a, f=native: with_gradients(f, a), *arrays)
        assert "forward" in seen and (op == "add_to_int8" or any("backward" in name for name in seen))


@pytest.mark.parametrize("mode", [None, "reduce-overhead"])
def test_inductor_gives_the_bits_of_eager(mode, backend):
    layer = xnorm_torch.LayerNormGated(WIDTH, group_size=16, device=device_of(backend), backend=backend)
    step = torch.compile(layer, fullgraph=True, mode=mode, dynamic=mode is None)
    for seed in range(4):
        x, z = (
            randn(6, WIDTH, backend=backend, dtype=torch.bfloat16, seed=seed + s, grad=True) for s in (0, 9)
        )
        got, expected = (
            with_gradients(lambda x, z, *_, f=f: f(x, z), [x, z, layer.weight]) for f in (step, layer)
        )
        assert all(map(same_bits, got, expected))


@pytest.mark.sweep
@pytest.mark.parametrize("dynamic", [False, True])
def test_compile_with_quant_and_buffers(dynamic, backend):
    def function(x, r, w, out):
        grouped = Quant("int8", group_size=8, column_major=True, smooth=w, with_sum=True, min_scale=1e-3)
        static = Quant(torch.int8, scale=0.1, clamp=(-1.0, 1.0))
        xnorm_torch.add_rms_norm(x, r, w, eps=1e-5, out=out, residual_out=r, backend=backend)
        first, second = (xnorm_torch.rms_norm(x, quant=quant, backend=backend) for quant in (grouped, static))
        return *first, *second[:2], r, out

    compiled = torch.compile(function, fullgraph=True, dynamic=dynamic)
    got, expected = (f(*inputs(backend, 5), randn(5, WIDTH, backend=backend)) for f in (compiled, function))
    assert all(map(same_bits, got, expected)) and got[1].stride() == expected[1].stride()


@pytest.mark.parametrize("strict", [False, True])
def test_export_and_then_train(strict, backend, tmp_path):
    layer = xnorm_torch.RMSNormGated(WIDTH, device=device_of(backend), backend=backend)
    rows = {0: torch.export.Dim("rows")}
    with torch.no_grad():
        program = torch.export.export(
            layer, tuple(inputs(backend, 4)[:2]), dynamic_shapes=(rows, rows), strict=strict
        )
    torch.export.save(program, tmp_path / "layer.pt2")
    loaded = torch.export.load(tmp_path / "layer.pt2").module()
    assert "xnorm.run" in loaded.code
    got, expected = (with_gradients(f, inputs(backend, 7, grad=True)[:2]) for f in (loaded, layer))
    assert all(map(same_bits, got, expected))


@pytest.mark.parametrize("kind", ["forward", "quantised", "backward"])
def test_opcheck(kind, backend):
    x, z, w = inputs(backend, 3, grad=kind == "forward")
    quant = Quant("int8", group_size=8, column_major=True) if kind == "quantised" else None
    program, arrays = _call.program_of(Op(_ops.layer_norm_gated, {}), x=x, z=z, weight=w, quant=quant)
    job = forward_job(program, for_backward=True)
    if kind == "backward":
        saved = arrays | _autograd.run(job, backend, arrays)
        job = backward_job(program, dict.fromkeys(arrays, "float32"))
        arrays = {name: saved[name] for name in gradients.kept(program, arrays)} | {"d_y": x.cos()}
    torch.library.opcheck(torch.ops.xnorm.run_program.default, _op.arguments(job, backend, arrays))


@every_op
def test_meta_and_fake_tensors(op, backend):
    function = bind(xnorm_torch, op, backend)
    shapes = [a.shape for a in with_gradients(function, inputs(backend, 3, grad=True))]
    with launches() as seen:
        meta = with_gradients(function, [a.to("meta").requires_grad_() for a in inputs(backend, 3)])
        arrays = inputs(backend, 3, grad=True)
        with FakeTensorMode() as mode:
            fake = with_gradients(function, [mode.from_tensor(a) for a in arrays])
    assert [a.shape for a in meta] == [a.shape for a in fake] == shapes and not seen


def test_cuda_graph(backend):
    if backend != "triton":
        pytest.skip("needs a GPU")
    function, arrays, stream = (
        bind(xnorm_torch, "add", backend),
        inputs(backend, 300, grad=True),
        torch.cuda.Stream(),
    )
    stream.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(stream):
        with_gradients(function, arrays)
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph(), stream=stream):
        captured = with_gradients(function, arrays)
    arrays[0].detach().mul_(3)
    graph.replay()
    assert all(
        map(same_bits, captured, with_gradients(function, [a.detach().requires_grad_() for a in arrays]))
    )


@pytest.mark.parametrize("reentrant", [False, True])
def test_checkpointing(reentrant, backend):
    function, gradients = bind(xnorm_torch, "add", backend), []
    for step in (function, lambda *arrays: checkpoint(function, *arrays, use_reentrant=reentrant)):
        arrays = inputs(backend, 3, grad=True)
        scalar(step)(*arrays).backward()
        gradients.append([a.grad for a in arrays])
    assert all(map(same_bits, *gradients))


def test_frozen_weights_get_no_gradient_kernel(backend):
    x, z, w = inputs(backend, 600)  # a few rows need no `sum_shares` either way
    with launches() as seen:
        xnorm_torch.layer_norm_gated(x.requires_grad_(), w, z, w, backend=backend).sum().backward()
    assert seen == ["forward", "backward"]


def test_one_graph_is_pulled_back_from_each_output_in_turn(backend):
    def gradients_by(backend, arrays):
        y, total = xnorm_torch.add_rms_norm(*arrays, backend=backend)
        losses = y.sin().sum(), total.sin().sum(), (y * total).sum()
        return [torch.autograd.grad(loss, arrays[:2], retain_graph=True)[0] for loss in losses * 2]

    arrays = inputs(backend, 3, grad=True)
    torch.testing.assert_close(gradients_by(backend, arrays), gradients_by("native", arrays))


def test_a_recorded_call_does_not_keep_its_result_alive(backend):
    x, _, w = inputs(backend, 3, grad=True)
    y = xnorm_torch.rms_norm(x, w, backend=backend)
    node, result = y.grad_fn, weakref.ref(y)
    del y
    assert node is not None and result() is None


def test_inference_and_deterministic_modes(backend):
    function, arrays = bind(xnorm_torch, "mamba", backend), inputs(backend, 3, grad=True)
    expected = with_gradients(function, arrays)
    with torch.inference_mode():
        assert same_bits(function(*arrays), expected[0]) and same_bits(
            function(*inputs(backend, 3)), expected[0]
        )
    torch.use_deterministic_algorithms(True)
    try:
        assert all(map(same_bits, with_gradients(function, arrays), expected))
    finally:
        torch.use_deterministic_algorithms(False)


def test_layers_pickle_and_copy(backend):
    layer = xnorm_torch.RMSNormGated(WIDTH, group_size=8, device=device_of(backend), backend=backend)
    x, z, _ = inputs(backend, 3)
    expected = layer(x, z)
    assert all(
        same_bits(twin(x, z), expected) for twin in (copy.deepcopy(layer), pickle.loads(pickle.dumps(layer)))
    )


@every_op
def test_func_grad(op, backend):
    seen = assert_as_native(lambda f: func.grad(scalar(f), ALL), op, backend, *inputs(backend, 3))
    assert op == "add_to_int8" or any("backward" in name for name in seen)


@every_op
@pytest.mark.parametrize("axes", [(0, 0, None), (1, 1, None), (None, None, 0), (0, None, 1)], ids=str)
def test_vmap_and_per_sample_gradients(axes, op, backend):
    arrays = [
        a if axis is None else torch.stack([a, a.cos(), a * 2], axis)
        for a, axis in zip(inputs(backend, 2), axes, strict=True)
    ]
    assert assert_as_native(lambda f: func.vmap(f, axes), op, backend, *arrays) == ["forward"]
    assert_as_native(lambda f: func.vmap(func.grad(scalar(f), ALL), axes), op, backend, *arrays)
    assert_as_native(lambda f: func.grad(scalar(func.vmap(f, axes)), ALL), op, backend, *arrays)


@every_op
def test_nested_vmap_then_backward(op, backend):
    x, z, w = inputs(backend, 2, 3, 2)
    arrays = [a.requires_grad_() for a in (x, z, torch.stack([w, -w, w + 1]))]

    def transform(f):
        return lambda *arrays: with_gradients(func.vmap(func.vmap(f), (0, 0, None)), arrays)

    assert assert_as_native(transform, op, backend, *arrays).count("forward") == 1


def test_vmap_over_quant_operands(backend):
    x, z, w = inputs(backend, 3, 2)

    def quantise(backend, x, smooth, scale):
        static = xnorm_torch.rms_norm(x, quant=Quant("int8", scale=scale, clamp=(-1, 1)), backend=backend)
        grouped = Quant("int8", smooth=smooth, group_size=8, column_major=True)
        return static[:2], xnorm_torch.swiglu(x, x, quant=grouped, backend=backend)[:2]

    got, native = (func.vmap(functools.partial(quantise, b)) for b in (backend, "native"))
    assert_as_reference(got, native, x, z[:, 0], w[:3].abs())


@every_op
def test_forward_mode(op, backend):
    def dual(f):
        def tangent(*arrays):
            with forward_ad.dual_level():
                return tuple(
                    forward_ad.unpack_dual(f(forward_ad.make_dual(arrays[0], arrays[1]), *arrays[1:]))
                )

        return tangent

    def pushed(f):
        return lambda *arrays: func.jvp(f, arrays, tuple(a.cos() for a in arrays))

    for transform in (dual, pushed, lambda f: func.jacfwd(f, 2)):
        assert assert_as_native(transform, op, backend, *inputs(backend, 2)) == ["forward"]


@every_op
def test_second_derivatives(op, backend):
    def penalty(f):
        def gradient(*arrays):
            first = torch.autograd.grad(scalar(f)(*arrays), arrays, create_graph=True, materialize_grads=True)
            return torch.autograd.grad(sum(g.square().sum() for g in first), arrays, materialize_grads=True)

        return gradient

    assert_as_native(penalty, op, backend, *inputs(backend, 2, grad=True))
    for outer, inner in ((func.jacfwd, func.grad), (func.jacrev, func.grad), (func.jacfwd, func.jacfwd)):
        assert_as_native(lambda f, o=outer, i=inner: o(i(scalar(f), 2), 0), op, backend, *inputs(backend, 1))


def test_batched_gradients(backend):
    def jacobian(f):
        return lambda *arrays: torch.autograd.functional.jacobian(f, arrays, vectorize=True)

    assert_as_native(jacobian, "mamba", backend, *inputs(backend, 1))


def test_transforms_under_compile(backend):
    def transform(f):
        return torch.compile(
            func.vmap(func.grad(scalar(f), ALL), (0, 0, None)), fullgraph=True, backend="aot_eager"
        )

    assert_as_native(transform, "layer_gated", backend, *inputs(backend, 3, 2))
