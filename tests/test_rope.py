"""Rope: its conventions, its copies, and how its result lies in memory. The matrix has its accuracy."""

import contextlib

import pytest
import torch

import xnorm_torch
from tests.cases import Case, on_heads
from tests.harness import (
    BACKENDS,
    FRONTENDS,
    KERNELS,
    device_of,
    launches,
    lay_out,
    make_arrays,
    no_copies,
    randn,
    run,
    same_bits,
    through,
    verify,
)
from xnorm import Quant, Rope

every_backend = pytest.mark.parametrize("backend", BACKENDS)
on_kernels = pytest.mark.parametrize("backend", KERNELS)
B, S, H, D = 2, 5, 3, 64

# Each gives `[B, H, S, d]` from a projection of 3 H d columns.
VIEWS = {
    "transposed": lambda qkv: qkv.flatten()[: B * S * H * D].view(B, S, H, D).transpose(1, 2),
    "fused": lambda qkv: qkv.chunk(3, -1)[1].unflatten(-1, (H, D)).transpose(1, 2),
    "heads_apart": lambda qkv: qkv.view(B, S, H, 3 * D)[..., :D].transpose(1, 2),
}
CALLS = {
    "rope": lambda x, cos, sin, **o: xnorm_torch.rope(x, cos, sin, **o),
    "rms_norm": lambda x, cos, sin, **o: xnorm_torch.rms_norm(x, rope=Rope(cos, sin), **o),
}


def tables(backend, *shape):
    return [randn(*shape, backend=backend, seed=seed) for seed in (1, 2)]


@every_backend
@pytest.mark.parametrize("frontend", FRONTENDS)
@pytest.mark.parametrize(
    ("options", "cos", "sin", "expected"),
    [
        ({}, [0, 0, 0, 0], [1, 1, 1, 1], [-3, -4, 1, 2, 5, 6]),
        ({"interleaved": True}, [0, 0, 0, 0], [1, 1, 1, 1], [-2, 1, -4, 3, 5, 6]),
        ({}, [1, 2, 3, 4], [10, 20, 30, 40], [-29, -76, 39, 96, 5, 6]),
        ({"per_pair": True}, [1, 2], [10, 20], [-29, -76, 13, 48, 5, 6]),
        ({"per_pair": True, "interleaved": True}, [1, 2], [10, 20], [-19, 12, -74, 68, 5, 6]),
        ({"head_size": 3}, [0, 0], [1, 1], [-2, 1, 3, -5, 4, 6]),
    ],
    ids=str,
)
def test_worked_examples(options, cos, sin, expected, frontend, backend):
    arrays = [
        torch.tensor(values, dtype=torch.float32, device=device_of(backend))
        for values in ([1, 2, 3, 4, 5, 6], cos, sin)
    ]
    assert through(frontend, "rope")(*arrays, **options, backend=backend).tolist() == expected


@every_backend
@pytest.mark.parametrize("interleaved", [False, True])
def test_a_nan_reaches_its_partner_alone(interleaved, backend):
    x = randn(2, 48, backend=backend)
    x[0, 26], x[1, 20] = torch.nan, torch.inf
    y = xnorm_torch.rope(x, *tables(backend, 16), interleaved=interleaved, head_size=24, backend=backend)
    assert (~y.isfinite()).nonzero().tolist() == [[0, 26], [0, 27 if interleaved else 34], [1, 20]]
    assert same_bits(y[:, 16:24], x[:, 16:24])


@on_kernels
@pytest.mark.parametrize("weight", [False, True], ids=["no weight", "1 + weight"])
@pytest.mark.parametrize(
    ("width", "head", "interleaved"), [(9, 9, True), (9, 9, False), (75, 25, False), (40001, 40001, True)]
)
def test_the_lane_after_an_odd_head_stays_out_of_the_norm_s_sums(width, head, interleaved, weight, backend):
    """A plain weight would hide it, since it is zero in that lane."""
    dtypes = dict.fromkeys(("x", "cos", "sin", *["weight"] * weight), "float32")
    options = {"group_size": head, "weight_offset": 1.0, "rope": {"interleaved": interleaved}}
    tables = {"spread": {"cos": "last", "sin": "last"}, "table_width": 6, "frozen": ("cos", "sin")}
    verify(Case("layer_norm", (2,), width, dtypes, options, **tables), backend)


@every_backend
@pytest.mark.parametrize(("rows", "heads", "head"), [(7, 8, 48), (1, 6, 96)])
def test_the_tables_gradients_add_up_a_few_heads(rows, heads, head, backend):
    """At these sizes, XLA's code for the CPU is wrong if the formula cuts a table into halves."""
    dtypes = dict.fromkeys(("x", "cos", "sin"), "bfloat16")
    tables = {"spread": {"cos": "all", "sin": "all"}, "table_width": head}
    verify(Case("rope", (rows,), heads * head, dtypes, {"rope": {"head_size": head}}, **tables), backend)


@on_kernels
@pytest.mark.parametrize("frozen", [(), ("cos",), ("x", "sin")], ids=str)
def test_each_table_has_its_own_shape_dtype_and_gradient(frozen, backend):
    dtypes, spread = {"x": "bfloat16", "cos": "float32", "sin": "bfloat16"}, {"cos": "first", "sin": "last"}
    options = {"rope": {"head_size": 32}}
    verify(Case("rope", (2, 3), 64, dtypes, options, spread=spread, table_width=16, frozen=frozen), backend)


@on_kernels
@pytest.mark.parametrize("view", VIEWS)
@pytest.mark.parametrize("op", CALLS)
def test_a_view_of_a_projection_is_read_in_place(op, view, backend):
    x = VIEWS[view](randn(B, S, 3 * H * D, backend=backend)).requires_grad_()
    cos, sin = tables(backend, B, 1, S, D)
    by_head = randn(B, H, S, D, backend=backend, seed=3)
    by_token = by_head.transpose(1, 2).contiguous().transpose(1, 2)
    dense = x.detach().contiguous().requires_grad_()
    expected = CALLS[op](dense, cos, sin, backend=backend)
    (expected_d_x,) = torch.autograd.grad(expected, dense, by_head)

    for dy in (by_token, by_head):  # attention may hand back either
        with no_copies(), launches() as seen:
            y = CALLS[op](x, cos, sin, backend=backend)
            (d_x,) = torch.autograd.grad(y, x, dy)
        assert seen == ["forward", "backward"] and same_bits(y, expected) and same_bits(d_x, expected_d_x)
        assert y.transpose(1, 2).is_contiguous()
        assert dy is by_head or d_x.transpose(1, 2).is_contiguous()


@on_kernels
@pytest.mark.parametrize("layout", ["dense", "offset"])
@pytest.mark.parametrize("op", ["rope", "rms_norm"])
def test_a_head_s_bits_do_not_depend_on_the_number_of_heads(op, layout, backend):
    """Four, two or no heads of a thread share their tables."""

    def results(heads):
        rows = {name: lay_out(arrays[name][:, :heads], layout) for name in ("x", "dy")}
        got = run(on_heads(op, (5, heads), 128), "torch", backend, arrays | rows)
        return torch.stack([got["y"][:, :3], got["d_x"][:, :3]])

    arrays = make_arrays(on_heads(op, (5, 8), 128), backend)
    expected = results(3)
    assert same_bits(results(6), expected) and same_bits(results(8), expected)


@on_kernels
@pytest.mark.parametrize("heads", [4, 6])
def test_heads_that_share_their_tables_are_cast_in_square_tiles(heads, backend):
    """A thread has four rows of such a tile, and the last tile is not full."""
    x, (cos, sin) = randn(37, heads, 128, backend=backend, dtype=torch.bfloat16), tables(backend, 37, 1, 128)
    quant = Quant("int8", group_size=128, transposed=True)
    got = xnorm_torch.rope(x, cos, sin, quant=quant, backend=backend)
    expected = xnorm_torch.quantize(xnorm_torch.rope(x, cos, sin, backend=backend), quant, backend=backend)
    for ours, theirs in zip(got, expected, strict=True):
        assert same_bits(ours.values, theirs.values) and same_bits(ours.scale, theirs.scale)


@on_kernels
def test_a_slice_of_a_fused_projection_with_the_heads_in_its_row(backend):
    k = randn(B, S, 3 * H * D, backend=backend).chunk(3, -1)[1]
    cos, sin = tables(backend, 1, S, D)
    with no_copies():
        y = xnorm_torch.rope(k, cos, sin, head_size=D, backend=backend)
    heads = xnorm_torch.rope(k.unflatten(-1, (H, D)), cos[:, :, None], sin[:, :, None], backend=backend)
    assert y.is_contiguous() and same_bits(y, heads.flatten(-2))


@every_backend
@pytest.mark.parametrize("compiler", [None, "aot_eager", "inductor"])
def test_the_result_has_the_input_s_order_in_memory(compiler, backend):
    if compiler == "inductor" and backend == "native":
        pytest.skip("Inductor would compile the formula for the CPU")
    torch.compiler.reset()

    def function(x, cos, sin):
        return xnorm_torch.rope(x, cos, sin, backend=backend)

    step = torch.compile(function, fullgraph=True, backend=compiler) if compiler else function
    x, (cos, sin) = VIEWS["fused"](randn(B, S, 3 * H * D, backend=backend)), tables(backend, B, 1, S, D)
    y = step(x, cos, sin)
    assert y.transpose(1, 2).is_contiguous() and same_bits(y, function(x.contiguous(), cos, sin))


@every_backend
@pytest.mark.parametrize("op", CALLS)
def test_in_place_in_a_fused_projection(op, backend):
    qkv, (cos, sin) = randn(B, S, 3 * H * D, backend=backend), tables(backend, B, 1, S, D)
    expected, k = qkv.clone(), VIEWS["fused"](qkv)
    VIEWS["fused"](expected).copy_(CALLS[op](k, cos, sin, backend=backend))
    with no_copies() if backend != "native" else contextlib.nullcontext():
        assert CALLS[op](k, cos, sin, out=k, backend=backend) is k
    assert same_bits(qkv, expected)


@on_kernels
@pytest.mark.parametrize("op", CALLS)
@pytest.mark.parametrize("width", [5120, 40000, 140000])
def test_in_place_when_partners_are_far_apart(width, op, backend):
    """A column must be read before its partner, which another chunk or program has, is written."""
    x, (cos, sin) = randn(2, width, backend=backend), tables(backend, width)
    expected = CALLS[op](x, cos, sin, backend=backend)
    assert same_bits(CALLS[op](x, cos, sin, out=x, backend=backend), expected)
