"""The benchmark of the ops that work across rows checks what it times."""

import pytest

from bench import across_rows

CASES = across_rows.expert_cases(8, 32, 2) | across_rows.cast_cases(8, 128)
QUICK = ("combine-8x32-k2", "quantize-8x128-fp8-q128-both")


@pytest.mark.parametrize("contender", ["xnorm-jax", "xla"])
@pytest.mark.parametrize(
    "name", [pytest.param(name, marks=[] if name in QUICK else pytest.mark.sweep) for name in CASES]
)
def test_each_case_passes_its_check(name, contender):
    step, _ = across_rows.checked(CASES[name], contender, train=len(CASES[name].least_bytes) > 1)
    assert callable(step)


def test_a_wrong_peer_is_refused():
    case = CASES["dispatch-8x32-k2"]._replace(plain=lambda x, routing, sources, places: x[sources[::-1]])
    with pytest.raises(ValueError, match="wrong results"):
        across_rows.checked(case, "xla", train=False)
