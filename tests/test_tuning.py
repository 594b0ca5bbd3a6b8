"""The order of a row's sums sets its bits. These tests keep what may not change it from doing so."""

from dataclasses import replace

import pytest

from tests.cases import MATRIX, Case, case_of
from tests.plans import DEVICES, kernels, plans

SOME_DEVICES = ("sm_75", "sm_90", "gfx942")
WIDTHS = (64, 100, 333, 448, 768, 1600, 4096, 4160, 7001, 10002, 16384, 32768, 40000, 140000)


def order(tiling):
    return tiling.chunk, tiling.chunks, tiling.groups, tiling.warps, tiling.pieces


def tilings(plan):
    return [launch.kernel.tiling for launch in plan.launches]


@pytest.mark.parametrize("device", SOME_DEVICES)
@pytest.mark.parametrize("norm", ["rms_norm", "layer_norm"])
@pytest.mark.parametrize("options", [{}, {"quant": {"dtype": "int8"}}], ids=["plain", "int8"])
def test_the_residual_has_no_say_in_the_forward_order(options, norm, device):
    for width in WIDTHS:
        plain, add = (case_of(op, (8,), width, options=options) for op in (norm, f"add_{norm}"))
        expected = tilings(plans(plain, DEVICES[device])[0])
        for dtype in ("bfloat16", "float32"):
            found = tilings(plans(replace(add, dtypes=add.dtypes | {"residual": dtype}), DEVICES[device])[0])
            assert [*map(order, found)] == [*map(order, expected)], width
            if width % 8:  # with narrow loads, the rows in a tile set which thread has which columns
                assert found[0].rows == expected[0].rows, width


def test_the_number_of_rows_has_no_say_in_a_tiling():
    """Only the launch that sums the shares of a gradient asks whether there are many batches."""
    for case in MATRIX[::4]:
        device = DEVICES["gfx942" if "float8_e4m3fnuz" in str(case) else "sm_90"]
        one, *others = (
            [k.tiling for k in kernels(replace(case, leading=leading), device) if not k.shares]
            for leading in [(1,), (37,), (64, 4096)]
        )
        if case.spread:  # one row shares a broadcast operand that many load, which is the schedule's business
            one, *others = ([*map(order, found)] for found in (one, *others))
        assert others == [one, one], case


# (chunk, chunks, groups, warps, pieces) in bf16 on an H100. A change here changes the bits that users get.
@pytest.mark.parametrize(
    ("op", "width", "forward", "backward"),
    [
        ("rms_norm", 128, (128, 1, 1, 4, 1), (128, 1, 1, 4, 1)),
        ("rms_norm", 4096, (2048, 2, 1, 8, 1), (4096, 1, 1, 16, 1)),
        ("rms_norm", 4100, (1024, 5, 1, 4, 1), (512, 9, 1, 4, 1)),
        ("rms_norm", 5120, (1024, 5, 1, 4, 1), (2048, 3, 1, 8, 1)),
        ("rms_norm", 131072, (16384, 8, 1, 32, 1), (2048, 1, 1, 8, 64)),
        ("layer_norm", 333, (128, 3, 1, 1, 1), (128, 3, 1, 1, 1)),
        ("layer_norm", 768, (256, 3, 1, 4, 1), (256, 3, 1, 1, 1)),
        ("layer_norm", 8192, (2048, 4, 1, 8, 1), (2048, 4, 1, 8, 1)),
        ("layer_norm", 262144, (2048, 4, 1, 8, 32), (2048, 1, 1, 8, 128)),
        ("rms_norm_gated", 12800, (4096, 4, 1, 16, 1), (2048, 7, 1, 8, 1)),
        ("add_rms_norm", 7168, (2048, 4, 1, 8, 1), (2048, 4, 1, 8, 1)),
    ],
)
def test_a_released_order(op, width, forward, backward):
    found = [order(tilings(plan)[0]) for plan in plans(case_of(op, (64,), width), DEVICES["sm_90"])]
    assert found == [forward, backward]


def test_a_wide_row_is_split_only_if_its_sums_outgrow_a_core():
    def backward(*vectors):
        case = Case("rms_norm", (64,), 32768, dict.fromkeys(("x", *vectors), "bfloat16"))
        return order(tilings(plans(case, DEVICES["sm_90"])[1])[0])

    assert backward("weight") == (4096, 8, 1, 16, 1)
    assert backward("weight", "bias") == (2048, 1, 1, 8, 16)
