"""Properties over shapes, strides, offsets, dtypes and options."""

import collections
import dataclasses
import itertools
import math
from unittest import mock

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from triton.runtime import interpreter

from tests.cases import GLUS, NORMS, case_of, random_case
from tests.harness import as_float64, guarded, make_arrays, oracle_for, poisoned, run
from tests.plans import DEVICES, nbytes, plans
from xnorm import _interpret
from xnorm._compile import parameters
from xnorm._spec import ITEMSIZE, MAX_WIDTH


def quick(examples):
    return settings(max_examples=examples, deadline=None, derandomize=True, database=None)


@st.composite
def small_cases(draw):
    case = random_case(draw(st.integers(0, 10**6).filter(lambda seed: random_case(seed).width < 3000)))
    return dataclasses.replace(case, leading=tuple(draw(st.lists(st.integers(1, 3), max_size=3))))


@st.composite
def restrided(draw, values):
    """The same values with the axes in any order in memory, any gaps, and any offset."""
    order, strides, reach = draw(st.permutations(range(values.ndim))), [0] * values.ndim, 1
    if draw(st.booleans()):
        order = sorted(order, key=lambda axis: axis != values.ndim - 1)
    for axis in order:
        strides[axis] = reach
        reach = reach * values.shape[axis] + draw(st.sampled_from((0, 0, 1, 8, 16)))
    offset = draw(st.sampled_from((0, 1, 4, 8)))
    memory, _ = poisoned(offset + reach, values.dtype, "cpu")
    return memory[offset:].as_strided(values.shape, strides).copy_(values)


def byte_addresses(array, address):
    size = ITEMSIZE[array.dtype]
    strides = array.strides or torch.empty(array.shape, device="meta").stride()
    offsets = sum(
        np.ix_(*(np.arange(n) * s for n, s in zip(array.shape, strides, strict=True))), np.zeros((), int)
    )
    return address + offsets.ravel() * size


def watched(launch, arrays, addresses, interpret=_interpret.interpret):
    """Run a launch, and see that it reads only its inputs, and writes each element of its outputs once."""
    touched, builder = collections.defaultdict(list), interpreter.InterpreterBuilder

    def spy(kind, mask_at):
        original = getattr(builder, f"create_masked_{kind}")

        def access(self, pointers, *rest):
            touched[kind].append(pointers.data[rest[mask_at].data].ravel())
            return original(self, pointers, *rest)

        return mock.patch.object(builder, f"create_masked_{kind}", access)

    with spy("load", 0), spy("store", 1):
        interpret(launch, arrays, addresses)

    def elements(names):
        return np.concatenate(
            [byte_addresses(arrays[n], addresses[n]) for n in names if arrays[n].dtype != "number"]
        )

    assert np.isin(np.concatenate(touched["load"]).astype(int), elements(launch.reads)).all()
    written = set(launch.writes)
    for vector in ("x_bias", "weight", "bias"):
        if {f"d_{vector}", f"partial_{vector}"} <= written:  # one strip writes the gradient, and more a share
            written.remove(f"partial_{vector}" if launch.sizes[1] == 1 else f"d_{vector}")
    assert np.array_equal(np.sort(np.concatenate(touched["store"]).astype(int)), np.sort(elements(written)))


def run_watched(case, arrays):
    with guarded(), mock.patch.object(_interpret, "interpret", watched):
        oracle_for(case, arrays).check(as_float64(run(case, "torch", "interpret", arrays)))


@quick(60)
@given(small_cases(), st.data())
def test_any_layout_is_right_and_each_element_is_written_once(case, data):
    run_watched(case, {name: data.draw(restrided(a)) for name, a in make_arrays(case, "interpret").items()})


@pytest.mark.parametrize("quant", [None, {"with_sum": True}, {"group_size": 100, "with_sum": True}], ids=str)
@pytest.mark.parametrize("width", [33300, 133300])
def test_so_is_each_element_of_a_wide_row(width, quant):
    case = case_of("layer_norm", (2,), width)
    if quant is not None:
        case.options, case.loss = {"quant": {"dtype": "int8", **quant}}, ()
    run_watched(case, make_arrays(case, "interpret"))


@quick(1500)
@given(st.integers(0, 10**6), st.sampled_from([1, 1, 1, 3, 8, 50]), st.sampled_from(list(DEVICES.values())))
def test_every_plan_fits_its_device(seed, stretch, device):
    case = random_case(seed)
    case.width = min(case.width * stretch, MAX_WIDTH // case.width * case.width)
    if "quant" in case.options:
        case.options["quant"]["dtype"] = "int8"
    for launch in (launch for plan in plans(case, device) for launch in plan.launches):
        tiling = launch.tiling
        written = [name in launch.writes for name in parameters(launch) if name in launch.refs]
        assert written == sorted(written), "XLA hands over all the inputs first"
        assert 1 <= tiling.warps * device.warp <= 1024 and 1 <= launch.programs < 2**31
        assert all(n & (n - 1) == 0 for n in (tiling.rows, tiling.groups, tiling.chunk, tiling.warps))
        assert tiling.per_core * tiling.warps * device.warp * tiling.registers <= device.registers
        if tiling.per_core and tiling.stages == 1:  # with no copies under way, only threads hide the waits
            assert tiling.per_core * tiling.warps * device.warp >= 256
        if launch.kernel == "forward" and launch.op.norm:  # only the last chunk may have idle lanes
            assert 0 <= tiling.chunks * tiling.chunk - tiling.group < tiling.chunk


@pytest.mark.parametrize("op", NORMS + GLUS)
@pytest.mark.parametrize("width", [64, 5120, 131072, MAX_WIDTH])
def test_the_number_of_rows_changes_no_kernel(op, width):
    def kernels(rows):
        launches = [
            launch
            for plan in plans(case_of(op, (rows,), width), DEVICES["sm_90"])
            for launch in (*plan.launches, *plan.skipped)
        ]
        return [(launch.kernel, launch.op, launch.tiling) for launch in launches]

    assert all(kernels(rows) == kernels(4096) for rows in (1, 2, 255, 1000))


def test_one_very_wide_row_has_work_for_every_core():
    device = DEVICES["sm_90"]
    for plan in plans(case_of("layer_norm", (1,), 2**22), device):
        assert all(
            launch.programs >= device.cores for launch in plan.launches if "merge" not in launch.kernel
        )


def test_a_forward_pass_has_next_to_no_scratch_memory():
    quants = [{}, {"group_size": 128}, {"with_sum": True}, {"scale": 1.0}]
    for op, width, quant in itertools.product(NORMS + GLUS, (128, 8192, 2**17, 2**20), quants):
        case = case_of(op, (16,), width, options={"quant": {"dtype": "int8", **quant}})
        (plan,) = plans(case, DEVICES["sm_90"])
        scratch = [name for name in plan.fresh if name.startswith("piece") or name in ("mean", "rstd")]
        assert sum(nbytes(plan.arrays[name]) for name in scratch) < 0.01 * 2 * math.prod(case.shape("x"))
