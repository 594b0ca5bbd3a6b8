"""The benchmark harness: what it counts, what it rejects and what it reports. It asserts no speed."""

import json
import sys

import pytest
import torch

from bench import plot, probes, report, timer, torch_contenders
from bench.__main__ import main, parser, select
from bench.catalogue import OPS
from bench.suites import NORMS_AND_GLUS, STEP_WIDTHS, STEPS, SUITES, TRANSFORMED, Cell
from bench.workloads import Workload

EVERY_OP = [f"{op}-2x3x2x32" if "cos" in OPS[op].inputs else f"{op}-2x3x96" for op in OPS]
VARIANTS = [
    *("layer-4x96-g32-wfp32", "gate_rms-4x96-fp16-fp8-q32", "add_rms-4x96-fp32-int8", "layer_mod-4x96-g32"),
    *("rms_rope-2x3x2x32-neighbours-tfp32", "rope-2x3x2x32-r8"),
]


def cell(name, contender="eager", mode=None):
    w = Workload.parse(name)
    return Cell(w, contender, mode or w.modes[-1], "device")


@pytest.mark.parametrize(
    ("name", "forward", "backward"),
    [
        ("rms-8x64", 4, 6),
        ("layer-8x64-fp32", 8, 12),
        ("gate_rms-8x64-g16", 6, 10),
        ("swiglu-8x64", 6, 10),
        ("add_rms-8x64-wfp32", 8, 8),
        ("layer_mod-2x4x64", 4, 6),
        ("scale_add_layer_mod-2x4x64", 8, 12),
        ("rms_rope-2x2x2x64-neighbours-tfp32", 4, 6),
        ("rope-2x2x2x64-r16", 4, 4),
        ("rms_add_rms-2x4x64", 8, 12),
        ("dropout_add_layer-2x4x64", 8, 10),
        ("l2-2x2x2x64", 4, 6),
        ("bias_gelu-2x4x64", 4, 6),
        ("oss_glu-2x4x64", 6, 10),
        ("add_rms-8x64-fp8", 7, None),
        ("layer-8x64-int8", 3, None),
        ("gate_rms-8x64-fp8-q16", 5, None),
    ],
)
def test_least_bytes_per_element(name, forward, backward):
    w = Workload.parse(name)
    expected = [forward] if backward is None else [forward, forward + backward]
    assert [w.least_bytes(mode) / (8 * 64) for mode in w.modes] == expected


@pytest.mark.parametrize("name", SUITES)
def test_every_suite_has_cells_for_each_contender(name):
    suite = SUITES[name]
    assert {c.contender for c in select(suite, parser().parse_args([name]))} == set(suite.contenders)


def test_steps_have_the_arrays_that_models_give_them():
    def types(name):
        w = Workload.parse(name)
        return {name: w.type_of(name) for name in w.inputs}, w.results("train")

    arrays, results = types("scale_add_layer_mod-4x4096x3072")
    assert arrays["x_scale"] == arrays["gain"] == arrays["shift"] == ((4, 1, 3072), "bfloat16")
    assert results == ("y", "residual_out", "dx", "dresidual", "dx_scale", "dgain", "dshift")
    arrays, results = types("rms_rope-4x4096x32x128-r64-tfp32")
    assert arrays["cos"] == arrays["sin"] == ((1, 4096, 1, 64), "float32")
    assert results == ("y", "dx", "dweight")
    assert types("dropout_add_layer-4x4096x3072")[0]["seed"] == ((1,), "int32")
    assert types("oss_glu-4x4096x3072")[0] == {"gate_up": ((4, 4096, 6144), "bfloat16")}


def test_no_step_moves_more_than_the_rest_of_the_table():
    """A worker's memory grows with these bytes."""

    def most(names):
        return max(Workload.parse(name).least_bytes("train") for name in names)

    assert most(STEPS + STEP_WIDTHS) <= most(NORMS_AND_GLUS)


def test_flags_pick_from_a_suite_or_add_to_it():
    args = parser().parse_args(["table", "-c", "ours", "-m", "train", "-w", "layer-*", "rms-7x24"])
    cells = select(SUITES["table"], args)
    assert {c.workload.name for c in cells} == {"layer-65536x768", "layer-8192x8192", "rms-7x24"}
    assert {(c.contender, c.mode) for c in cells} == {("xnorm-torch", "train"), ("xnorm-jax", "train")}


@pytest.mark.sweep
@pytest.mark.parametrize("contender", ["eager", "xla", "xnorm-torch"])
@pytest.mark.parametrize("name", EVERY_OP + VARIANTS)
def test_contenders_pass_the_check(name, contender):
    assert probes.prepare(cell(name, contender)) == {"status": "ok"}


@pytest.mark.parametrize("contender", ["xnorm-jax", *(name for name in TRANSFORMED if "compile" not in name)])
def test_the_jax_frontend_and_transformed_calls_pass_the_check(contender):
    assert probes.prepare(cell("add_rms-4x96", contender)) == {"status": "ok"}


@pytest.mark.parametrize(
    ("name", "contender"),
    [
        ("rms_rope-2x3x2x32", "xnorm-jax"),
        ("dropout_add_layer-2x3x96", "xnorm-jax"),
        ("scale_add_layer_mod-2x3x96", "xnorm-torch+vmap"),
    ],
)
def test_tables_seeds_and_modulations_reach_jax_and_vmap(name, contender):
    assert probes.prepare(cell(name, contender)) == {"status": "ok"}


def with_two_masks(op):
    def wrong(*inputs):
        pairs = zip(op(*inputs), op(*inputs), strict=True)
        return tuple(first.detach() + (second - second.detach()) for first, second in pairs)

    return wrong


def with_last_element(y, value):
    y = y.clone()
    y[-1, -1] = value
    return y


@pytest.mark.parametrize(
    ("name", "fault", "blamed"),
    [
        ("rms-300x96", lambda op: lambda x, w: with_last_element(op(x, w), 3), "y is off"),
        ("rms-300x96", lambda op: lambda x, w: with_last_element(op(x, w), torch.nan), "y is off by nan"),
        ("rms-300x96", lambda op: lambda x, w: op(x, w).half(), "y is torch.float16"),
        ("rms-300x96", lambda op: lambda x, w: op(x, w.detach() + 0 * w), "dweight is off"),
        ("rms-300x96-g32", lambda _: torch_contenders.eager(Workload.parse("rms-1x96")), "y is off"),
        ("gate_rms-4x96", lambda _: torch_contenders.eager(Workload.parse("rms_gate-1x96")), "y is off"),
        ("rms-4x96-fp8", lambda op: lambda x, w: (op(x, w)[0], op(x, w)[1] * 1.2), "y is off"),
        ("rms-4x96-fp8-q32", lambda _: torch_contenders.eager(Workload.parse("rms-1x96-fp8")), "scale is"),
        ("rope-2x3x2x32", lambda op: lambda x, cos, sin: op(x, cos[:, :1], sin[:, :1]), "y is off"),
        (
            "rope-2x3x2x32-neighbours",
            lambda _: torch_contenders.eager(Workload.parse("rope-1x1x1x32")),
            "y is",
        ),
        ("layer_mod-2x3x96", lambda op: lambda x, gain, shift: op(x, gain[:1], shift), "y is off"),
        ("oss_glu-64x96", lambda op: lambda packed: op(packed.clamp(-6, 6)), "y is off"),
        ("dropout_add_layer-64x96", lambda op: lambda x, *rest: op(x * 0.9, *rest), "y is off"),
        ("dropout_add_layer-64x96", lambda op: lambda x, *rest: op(x.relu(), *rest), "the dropout's rate"),
        ("dropout_add_layer-64x96", with_two_masks, "the dropout's rate"),
    ],
)
def test_the_check_rejects_a_wrong_contender(monkeypatch, name, fault, blamed):
    monkeypatch.setitem(torch_contenders.BUILDERS, "liger", lambda w: fault(torch_contenders.eager(w)))
    outcome = probes.prepare(cell(name, "liger"))
    assert outcome["status"] == "wrong"
    assert outcome["reason"].startswith(blamed)


def record(workload, contender, mode="train", **fields):
    return {"workload": workload, "contender": contender, "mode": mode, "probe": "device"} | fields


def timed(workload, contender, microseconds, mode="train", **fields):
    return record(
        workload, contender, mode, status="ok", value=microseconds * 1e-6, copy_seconds=90e-6, **fields
    )


def saved(path, records, device="A GPU"):
    path.write_text(json.dumps({"device": device, "versions": {"torch": "2.11"}, "records": records}))
    return str(path)


def test_a_missing_or_refusing_peer_is_named(monkeypatch):
    def refuse(w):
        raise RuntimeError("too wide")

    monkeypatch.setitem(sys.modules, "liger_kernel", None)
    monkeypatch.setitem(torch_contenders.BUILDERS, "fla", refuse)
    records = [
        record("rms-4x96", peer, **probes.prepare(cell("rms-4x96", peer))) for peer in ("liger", "fla")
    ]
    text = report.render({"device": "cpu", "versions": {}, "records": records})
    assert "liger is missing (ModuleNotFoundError" in text
    assert "fla refuses (RuntimeError: too wide): rms-4x96" in text


def test_report_from_saved_runs(tmp_path, capsys):
    earlier = [
        timed("rms-8x64", "xnorm-torch", 500),
        timed("rms-8x64", "liger", 450),
        timed("rms-8x64", "fla", 200),
        timed("layer-8x64", "xnorm-torch", 90, target=94),  # older runs have this key
        timed("layer-8x64", "xnorm-torch+vmap", 99),
        timed("layer-8x64", "xla", 720),
        timed("swiglu-8x64", "xnorm-torch", 100),
        timed("swiglu-8x64", "compile", 90),
    ]
    later = [
        timed("rms-8x64", "xnorm-torch", 100),
        timed("rms-8x64", "xnorm-torch", 120, "forward"),
    ]
    assert main(["report", saved(tmp_path / "a.json", earlier), saved(tmp_path / "b.json", later)]) == 0
    text = " ".join(capsys.readouterr().out.split())
    assert "| rms-8x64 | 120.0 / 100.0 | | 450.0 | 200.0 | | |" in text
    assert "| rms-8x64 | 75 / 90 | | 20 | 45 | | |" in text
    assert "| layer-8x64 | 1.100 |" in text
    assert "xnorm-torch trains 4.00 times as fast as the best peer of each of 2 norm workloads" in text
    assert text.endswith("best peer** - swiglu-8x64, xnorm-torch, train: 1.11 times compile's time")


@pytest.mark.parametrize("probe", ["device", "host", "compile", "memory"])
def test_a_run_of_any_one_probe_prints_its_figures(probe):
    records = [timed("rms-8x64", "xnorm-torch", 100) | {"probe": probe}]
    text = report.render({"device": "A GPU", "versions": {}, "records": records})
    assert "| rms-8x64 |" in text and "not measured" not in text


def test_plot_from_a_saved_run(tmp_path):
    records = [
        timed("rms-8x128", "fla", 180),
        timed("rms-8x64", "fla", 100),
        timed("rms-8x64-g8", "fla", 900),
    ]
    path, picture = saved(tmp_path / "run.json", records), tmp_path / "widths.png"
    assert main(["plot", path, "-o", str(picture)]) == 0
    assert picture.read_bytes().startswith(b"\x89PNG")
    (line,) = [line for panel in plot.draw(report.load([tmp_path / "run.json"])).axes for line in panel.lines]
    assert line.get_xydata().ravel() == pytest.approx([64, 90, 128, 50])


def test_bad_arguments_get_one_line_and_status_2(tmp_path, capsys):
    empty, other = saved(tmp_path / "a.json", []), saved(tmp_path / "b.json", [], "Another GPU")
    for argv, message in [
        (["-w", "rms-8"], "expected OP-ROWSxWIDTH"),
        (["-w", "rms-8x64-g48"], "expected groups that divide its width"),
        (["-w", "rope-8x64"], "expected BATCHxTOKENSxHEADSxWIDTH"),
        (["-w", "rope-2x2x2x64-r66"], "expected an even number of columns"),
        (["-w", "rms-8x64-neighbours"], "on a rope only"),
        (["-w", "rms-8x64-fp8", "-m", "train"], "nothing to run"),
        (["report", str(tmp_path / "absent.json")], "is not a saved run"),
        (["report", empty, other], "expected one device"),
        (["plot", empty], "nothing to plot"),
    ]:
        assert main(argv) == 2
        (line,) = capsys.readouterr().err.splitlines()
        assert message in line


def test_the_command_checks_in_a_worker_and_saves_json(tmp_path, capsys):
    path = tmp_path / "new" / "run.json"
    assert main(["--check", "-c", "eager", "-w", "rms-16384x4096", "-j", "1", "-o", str(path)]) == 0
    assert json.loads(path.read_text())["records"] == [
        record("rms-4x4096", "eager", mode, status="ok") for mode in ("forward", "train")
    ]
    assert "checked 2/2" in capsys.readouterr().err


@pytest.mark.gpu
def test_the_timer_rotates_inputs_and_outputs():
    seen = []

    def call(x):
        y = x + 1
        seen.append((x.data_ptr(), y.data_ptr()))
        return y

    assert timer.time_torch(call, [(torch.ones(1 << 20, device="cuda"),) for _ in range(3)]) > 0
    inputs, outputs = zip(*seen[1:], strict=True)  # the first call is the warm-up
    assert len(set(inputs)) == len(set(outputs)) == 3
