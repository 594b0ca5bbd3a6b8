"""What holds for every step: few launches, little kept, no copies, and the same bits in any batch."""

import dataclasses

import jax
import pytest
import torch

import xnorm_jax
import xnorm_torch
from tests.cases import Case
from tests.harness import (
    BACKENDS,
    KERNELS,
    as_float64,
    call,
    launches,
    make_arrays,
    no_copies,
    oracle_for,
    randn,
    run,
    same_bits,
    verify,
)

WIDTH = 256


def case(op, names, options, **fields):
    names = names.split()
    spread = {"x_scale": "first", "scale": "first", "shift": "first", "cos": "last", "sin": "last"}
    spread = {name: spread[name] for name in names if name in spread}
    dtypes = dict.fromkeys(names, "bfloat16")
    return Case(
        op, (3, 40), WIDTH, dtypes, options, spread=spread, table_width=32, frozen=("cos", "sin"), **fields
    )


BOTH, DROPOUT = ("y", "residual_out"), {"dropout": {"p": 0.1, "seed": 1}}
CASES = {
    "dit": case("add_layer_norm", "x residual x_scale scale shift", {}, loss=BOTH),
    "gemma": case("add_rms_norm", "x residual x_norm weight", {"weight_offset": 1.0}, loss=BOTH),
    "dropout": case("add_layer_norm", "x residual x_bias weight bias", DROPOUT, loss=BOTH),
    "qk_norm": case("rms_norm", "x weight cos sin", {"group_size": 64, "rope": {}}, shared=("weight",)),
    "across_heads": case("rms_norm", "x weight cos sin", {"rope": {"head_size": 64, "interleaved": True}}),
    "l2": case("l2_norm", "x", {"group_size": 64}),
    "rope": case("rope", "x cos sin", {"rope": {"head_size": 64, "per_pair": True}}),
    "activation": case("activation", "x x_bias", {"kind": "gelu_tanh"}),
    "glu": case("glu", "gate x_bias", {"interleaved": True, "limit": 1.5, "alpha": 1.702, "up_offset": 1.0}),
}
every_case = pytest.mark.parametrize("case", CASES.values(), ids=CASES)
on_kernels = pytest.mark.parametrize("backend", KERNELS)


def by_row(results):
    return {name: array for name, array in results.items() if name in (*BOTH, "d_x", "d_residual", "d_gate")}


@on_kernels
@every_case
def test_few_launches_no_copies_and_the_same_bits_in_any_batch(case, backend):
    arrays = make_arrays(case, backend)
    with launches() as seen, no_copies():
        whole = run(case, "torch", backend, arrays)
    assert seen in (["forward", "backward"], ["forward", "backward", "sum_shares"])
    for batch, rows in ((1, 5), (2, 1)) if "dropout" not in case.options else [(1, 5)]:
        part = run(
            case, "torch", backend, {n: a[:batch, :rows] if a.ndim > 1 else a for n, a in arrays.items()}
        )
        assert all(same_bits(array, whole[name][:batch, :rows]) for name, array in by_row(part).items())


@every_case
def test_the_backward_keeps_only_inputs_and_statistics(case):
    case = dataclasses.replace(case, leading=(2, 3))
    arrays = make_arrays(case, "interpret")
    inputs = {name: arrays[name].detach().requires_grad_(name in case.trained) for name in case.dtypes}
    statistics = 2 * 3 * WIDTH // case.options.get("group_size", WIDTH)

    saved = []
    with torch.autograd.graph.saved_tensors_hooks(lambda tensor: saved.append(tensor), lambda _: None):
        outputs = call(xnorm_torch, case, "interpret", inputs)
    known = [array.data_ptr() for name, array in (inputs | outputs).items() if name != "y"]
    assert saved and all(a.data_ptr() in known or a.numel() <= statistics for a in saved)

    given = xnorm_jax.from_torch({name: array.detach() for name, array in inputs.items()})
    trained = {name: given[name] for name in case.trained}
    _, pull_back = jax.vjp(lambda varied: call(xnorm_jax, case, "interpret", given | varied), trained)
    for kept in (saved, jax.tree.leaves(pull_back)):
        large = sum(a.nbytes for a in kept if a.nbytes > 4 * statistics)
        assert large <= sum(a.nbytes for a in inputs.values())


@on_kernels
@every_case
def test_compiled_and_mapped_calls_have_the_bits_of_eager(case, backend):
    case = dataclasses.replace(case, leading=(2, 3))
    arrays = make_arrays(case, backend)
    inputs = {name: arrays[name].detach().requires_grad_(name in case.trained) for name in case.dtypes}
    keywords, op = case.keywords(inputs), getattr(xnorm_torch, case.op)

    def trained(function):
        y = function()
        y = y[0] if case.op.startswith("add") else y
        return y, *torch.autograd.grad(y, [inputs[name] for name in case.trained], arrays["dy"])

    def eager():
        return op(**keywords, backend=backend)

    torch.compiler.reset()
    compiler = "inductor" if backend == "triton" else "aot_eager"
    expected = trained(eager)
    assert all(map(same_bits, trained(torch.compile(eager, fullgraph=True, backend=compiler)), expected))
    stacked = {name: torch.stack([-array, array]) for name, array in inputs.items()}
    mapped = torch.func.vmap(lambda inputs: call(xnorm_torch, case, backend, inputs)["y"])(stacked)
    assert same_bits(mapped[1], expected[0])


def check_in_torch(case, backend):
    arrays = make_arrays(case, backend)
    oracle_for(case, arrays).check(as_float64(run(case, "torch", backend, arrays)))


@on_kernels
@pytest.mark.parametrize(("name", "trained"), [(name, one) for name in CASES for one in CASES[name].trained])
def test_one_gradient_alone(name, trained, backend):
    """The backward pass keeps and works out again only what the wanted gradients need."""
    frozen = tuple(CASES[name].dtypes.keys() - {trained})
    check_in_torch(dataclasses.replace(CASES[name], leading=(2, 3), frozen=frozen), backend)


@on_kernels
def test_the_gradient_of_an_l2_norm_that_several_programs_share(backend):
    """In fp32, since bf16's rounding would hide the part that comes through the length."""
    with launches() as seen:
        check_in_torch(Case("l2_norm", (1,), 40000, {"x": "float32"}), backend)
    assert seen.count("backward") == 2


def test_a_rope_keeps_only_its_tables():
    x, cos = randn(3, 64, backend="interpret", grad=True), randn(64, backend="interpret")
    y = xnorm_torch.rope(x, cos, cos, backend="interpret")
    assert x.data_ptr() not in [tensor.data_ptr() for tensor in y.grad_fn.saved_tensors]


@pytest.mark.parametrize("backend", BACKENDS)
@every_case
def test_no_rows(case, backend):
    for leading in ((0, 3), (2, 0)):
        verify(dataclasses.replace(case, leading=leading, frozen=()), backend)


@on_kernels
@pytest.mark.parametrize("name", ["dit", "gemma", "dropout", "l2", "activation"])
def test_in_place(name, backend):
    case = dataclasses.replace(CASES[name], leading=(2, 3))
    inputs = {name: array for name, array in make_arrays(case, backend).items() if name in case.dtypes}
    expected = call(xnorm_torch, case, backend, inputs)
    buffers = {"out": inputs["x"]} | ({"residual_out": inputs["residual"]} if "residual" in inputs else {})
    got = call(xnorm_torch, case, backend, inputs | buffers)
    assert got["y"] is inputs["x"] and all(same_bits(got[name], expected[name]) for name in expected)


@on_kernels
def test_a_modulation_s_chunks_are_read_in_place(backend):
    case = CASES["dit"]
    arrays, names = make_arrays(case, backend), ("shift", "scale", "x_scale")
    chunks = torch.cat([arrays[name] for name in names * 2], -1).chunk(6, -1)
    with no_copies():
        got = run(case, "torch", backend, arrays | dict(zip(names, chunks[3:], strict=True)))
    assert all(same_bits(array, got[name]) for name, array in run(case, "torch", backend, arrays).items())
