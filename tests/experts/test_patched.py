"""`patch` on the experts of transformers."""

import copy
import io
import subprocess
import sys
from types import MethodType
from unittest import mock

import pytest
import torch
from torch import nn

transformers = pytest.importorskip("transformers")

import xnorm_torch  # noqa: E402
from tests.compiler.common import steps_of  # noqa: E402
from xnorm_torch import _experts  # noqa: E402
from xnorm_torch._compiler.internals import clamp_passes_at_limit  # noqa: E402
from xnorm_torch._experts import internals  # noqa: E402

from .common import PLACES, assert_close, assert_same_bits, backend_for, forward_steps, watched  # noqa: E402
from .models import FAMILIES, experts, experts_step, one_by_one, routed, step, tiny  # noqa: E402

ONLY_EXPERTS = {"include": ["*experts"], "exclude": ["*shared_experts"]}


@PLACES
@pytest.mark.parametrize("family", FAMILIES)
def test_a_model_keeps_its_outputs_and_gradients(family, device, dtype):
    """Only the experts are swapped, so that the router sees the same bits and makes the same choice."""
    model = tiny(family, dtype, device)
    plain = step(model)
    report = xnorm_torch.patch(model, backend=backend_for(device), **ONLY_EXPERTS)
    assert [*report.swapped] == ["model.layers.0.mlp.experts"]
    with watched() as seen:
        got = step(model)
    gate = ["swiglu"] * (family != "gpt_oss" or clamp_passes_at_limit())
    assert forward_steps(seen) == ["route", "dispatch", *gate, "combine"]
    assert_close(got, plain)
    assert_same_bits(step(model), got)

    report.undo()
    assert model.model.layers[0].mlp.experts.config is model.config
    assert_close(step(model), plain)


@pytest.mark.parametrize(
    ("family", "device"),
    [
        *[
            pytest.param(name, "cpu", marks=[] if name == "qwen3_moe" else pytest.mark.sweep)
            for name in FAMILIES
        ],
        *[pytest.param(name, "cuda", marks=pytest.mark.gpu) for name in FAMILIES],
    ],
)
def test_a_whole_patched_model(family, device):
    model = tiny(family, device=device, num_hidden_layers=2)
    plain, report = (
        step(model),
        xnorm_torch.patch(model, backend="interpret" if device == "cpu" else "triton"),
    )
    assert sum(name.endswith(".experts") for name in report.swapped) == 2
    assert_close(got := step(model), plain)
    assert_same_bits(step(model), got)


LAYOUTS = {
    "plain": {},
    "biases, transposed": {"has_bias": True, "is_transposed": True},
    "no gate": {"has_gate": False, "has_bias": True, "activation": nn.GELU()},
    "a gate with a weight": {"has_bias": True, "activation": nn.PReLU()},
    "no gate, but a weight": {"has_gate": False, "activation": nn.PReLU()},
}
if "has_post_expert_norm" in internals.moe.use_experts_implementation.__kwdefaults__:
    LAYOUTS["a last norm"] = {"has_post_expert_norm": True, "activation": nn.PReLU()}


@PLACES
@pytest.mark.parametrize("layout", LAYOUTS.values(), ids=LAYOUTS)
def test_unused_rows_reach_nothing(layout, device, dtype):
    module = copy.deepcopy(experts(**layout)).to(device, dtype)
    expected = experts_step(module, lambda *arguments: one_by_one(module, *arguments))
    assert [*xnorm_torch.patch(module, backend=backend_for(device)).swapped] == [""]
    with watched() as seen:
        got = experts_step(module)
    assert steps_of(seen).count("route") == 1
    assert_close(got, expected)
    assert_same_bits(experts_step(module), got)


def test_a_gate_that_changes_runs_as_it_is():
    module = experts()
    xnorm_torch.patch(module, backend="interpret")
    module.act_fn = nn.Tanh()
    assert_close(experts_step(module), experts_step(module, lambda *given: one_by_one(module, *given)))


@pytest.mark.parametrize("patch_first", [False, True])
def test_a_gate_that_one_module_overrides(patch_first):
    first = experts()
    modules = nn.ModuleList([first, copy.deepcopy(first)])
    if patch_first:
        xnorm_torch.patch(modules)
    first.limit, first._apply_gate = 0.5, MethodType(limited, first)
    if not patch_first:
        assert "limit 0.5" in xnorm_torch.patch(modules).swapped["0"]
    for first.limit in (0.5, 0.25):
        with torch.no_grad():
            torch.testing.assert_close(first(*routed()), one_by_one(first, *routed()))


def limited(module, both):
    gate, up = both.chunk(2, -1)
    return module.act_fn(gate.clamp(max=module.limit)) * up.clamp(-module.limit, module.limit)


def test_ids_and_weights_may_have_more_axes_and_no_tokens():
    module, (x, ids, weights) = experts(has_bias=True), routed()
    xnorm_torch.patch(module, backend="interpret")
    assert torch.equal(module(x, ids[None], weights[..., None]), module(x, ids, weights))
    module(x[:0], ids[:0], weights[:0]).square().sum().backward()
    assert not any(parameter.grad.any() for parameter in module.parameters())


@pytest.mark.parametrize("patch_first", [False, pytest.param(True, marks=pytest.mark.sweep)])
def test_lora_on_the_experts_weights(patch_first):
    peft, results = pytest.importorskip("peft"), []
    for patched in (True, False):
        model = tiny("mixtral")
        if patched and patch_first:
            xnorm_torch.patch(model, backend="interpret", **ONLY_EXPERTS)
        names = ["experts.gate_up_proj", "experts.down_proj"]
        config = peft.LoraConfig(r=2, target_modules=[], target_parameters=names, init_lora_weights=False)
        model = peft.get_peft_model(model, config).requires_grad_()
        if patched and not patch_first:
            xnorm_torch.patch(model, backend="interpret", include=["*.experts.*"])
        with watched() as seen:
            results.append(step(model))
        assert steps_of(seen).count("route") == patched
    assert_close(*results)


def test_only_the_chosen_module_changes_and_only_until_another_implementation_is_set():
    model = tiny("mixtral", num_hidden_layers=2)
    before = model.config._experts_implementation
    xnorm_torch.patch(model, backend="interpret", include=["*.1.mlp.experts"])
    names = [layer.mlp.experts.config._experts_implementation for layer in model.model.layers]
    assert names == [before, "xnorm"] and model.config._experts_implementation == before
    for name, count in (("batched_mm", 0), (before, 1)):
        model.set_experts_implementation(name)
        with watched() as seen, torch.no_grad():
            model(torch.tensor([[1, 2]]))
        assert steps_of(seen).count("route") == count


@pytest.mark.parametrize(
    ("hidden", "dtype", "autocast", "ours"),
    [
        (8, torch.float32, False, 1),
        (6, torch.float32, False, 0),
        (8, torch.float64, False, 0),
        (8, torch.float32, True, 0),
    ],
)
def test_eager_experts_keep_the_calls_that_grouped_mm_cannot_take(hidden, dtype, autocast, ours):
    module = experts(implementation="eager", hidden=hidden)
    xnorm_torch.patch(module, backend="interpret")
    with watched() as seen, torch.autocast("cpu", enabled=autocast):
        got, expected = module.to(dtype)(*routed(dtype)), one_by_one(module, *routed(dtype))
    assert steps_of(seen).count("route") == ours
    torch.testing.assert_close(got, expected)


def in_fp32(module, x, ids, weights):
    """As the loop of OpenAI's privacy filter, which is why that model defaults to it."""
    total = 0
    for expert in range(module.num_experts):
        hidden = module._apply_gate(x.float() @ module.gate_up_proj[expert].float().T)
        total += hidden @ module.down_proj[expert].float().T * (weights * (ids == expert)).sum(1, True)
    return total.to(x.dtype)


@pytest.mark.parametrize(
    ("loop", "words"),
    [
        (in_fp32, "wider dtype"),
        (lambda *given: 2 * one_by_one(*given), "other outputs"),
        (lambda m, x, ids, weights: one_by_one(m, x, ids, weights.detach()), "other gradients"),
        (lambda m, *given: nn.functional.dropout(one_by_one(m, *given), 0.5, m.training), "other outputs"),
    ],
    ids=["fp32", "scaled", "detached", "dropout"],
)
def test_a_loop_that_computes_something_else_is_left(loop, words):
    module = experts(implementation="eager", loop=loop).eval()
    state, report = torch.get_rng_state(), xnorm_torch.patch(module)
    assert not report.swapped and words in report.skipped[""]
    assert torch.equal(torch.get_rng_state(), state)


@pytest.mark.gpu
@pytest.mark.parametrize(("dtype", "tokens"), [(torch.bfloat16, 2), (torch.float32, 7)])
def test_batched_experts_keep_the_calls_of_decoding(dtype, tokens):
    module = experts(implementation="batched_mm").to("cuda", dtype)
    x, ids, weights = (a[:tokens].detach() for a in routed(dtype, "cuda"))
    expected = module(x, ids := ids % module.num_experts, weights)
    xnorm_torch.patch(module)
    with watched() as seen:
        assert torch.equal(module(x, ids, weights), expected)
    assert not seen


def test_a_replaced_forward_and_too_many_experts_are_left():
    replaced, wrapped, many = experts(), experts(), experts()
    replaced.forward, wrapped.forward = MethodType(one_by_one, replaced), mock.Mock(wraps=wrapped.forward)
    many.num_experts = 5000
    report = xnorm_torch.patch(nn.ModuleList([replaced, wrapped, many]))
    assert [*report.swapped] == ["1"]
    assert report.skipped == {
        "0": "its forward was replaced on the instance",
        "2": "has more than 4096 experts",
    }


def test_other_kernels_are_left():
    own_table = experts(experts_interface=type(internals.TABLE)())
    for module, words in ((experts(implementation="sonicmoe"), "sonicmoe"), (own_table, "of its own")):
        config, report = module.config, xnorm_torch.patch(module)
        assert words in report.skipped[""] and module.config is config
    assert not _experts.is_experts(nn.Linear(2, 2))


def test_patching_twice_and_undoing():
    module = experts()
    config, first, second = module.config, xnorm_torch.patch(module), xnorm_torch.patch(module)
    assert second.skipped == {"": "already patched"}
    third = xnorm_torch.patch(module, backend="interpret")
    for report in (third, second):
        report.undo()
        assert module.config.backend == "auto"
    first.undo()
    assert module.config is config


def test_a_config_may_name_the_implementation():
    xnorm_torch.patch(experts())
    module = experts(implementation="xnorm")
    assert_close(experts_step(module), experts_step(module, lambda *given: one_by_one(module, *given)))


def test_copies_pickles_and_checkpoints(tmp_path):
    model = tiny("qwen3_moe")
    xnorm_torch.patch(model, backend="interpret", **ONLY_EXPERTS)
    expected, stream = step(model), io.BytesIO()
    torch.save(model, stream)
    for other in (copy.deepcopy(model), torch.load(io.BytesIO(stream.getvalue()), weights_only=False)):
        config = other.model.layers[0].mlp.experts.config
        assert config.shared is other.config is not model.config and config.gate is not None
        with watched() as seen:
            assert_same_bits(step(other), expected)
        assert steps_of(seen).count("route") == 1
    model.save_pretrained(tmp_path)
    assert "xnorm" not in (tmp_path / "config.json").read_text()


FRESH = """
import sys, torch, transformers
tokens, folder = torch.tensor([[1, 2, 3]]), sys.argv[1]
plain = transformers.AutoModelForCausalLM.from_pretrained(folder)(tokens).logits
assert "xnorm_torch" not in sys.modules
model = torch.load(folder + "/model.pickle", weights_only=False)
assert model.model.layers[0].mlp.experts.config._experts_implementation == "xnorm"
torch.testing.assert_close(model(tokens).logits, plain)
"""


@pytest.mark.sweep
def test_in_a_fresh_process(tmp_path):
    model = tiny("qwen3_moe")
    xnorm_torch.patch(model, backend="interpret")
    model.save_pretrained(tmp_path)
    torch.save(model, tmp_path / "model.pickle")
    subprocess.run([sys.executable, "-c", FRESH, tmp_path], check=True)


@pytest.mark.sweep
def test_patch_does_not_import_transformers():
    code = "import sys, torch, xnorm_torch; xnorm_torch.patch(torch.nn.RMSNorm(8))"
    subprocess.run([sys.executable, "-c", f"{code}; assert 'transformers' not in sys.modules"], check=True)
