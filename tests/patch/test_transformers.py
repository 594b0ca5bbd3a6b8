"""Models from `transformers`: small configurations, and two with real weights."""

import copy
import importlib
import itertools
import pickle
import sys
from types import MethodType

import pytest
import torch
from torch import nn

from xnorm_torch import patch

from .common import Block, assert_close, assert_same_function, patched_copy

transformers = pytest.importorskip("transformers")

ATTENTION = {
    "intermediate_size": 48,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "head_dim": 8,
}
CONFIGS = {
    "llama": ATTENTION,
    "gemma3_text": ATTENTION,
    "phi3": ATTENTION,
    "qwen3": ATTENTION,
    "olmo2": ATTENTION,
    "cohere": ATTENTION | {"use_qk_norm": True},
    "mamba2": {"num_heads": 8, "head_dim": 8, "n_groups": 2, "state_size": 8, "chunk_size": 4},
    "qwen3_next": ATTENTION
    | {
        "layer_types": ["linear_attention", "full_attention"],
        "linear_key_head_dim": 8,
        "linear_value_head_dim": 8,
        "linear_num_key_heads": 2,
        "linear_num_value_heads": 4,
        "num_experts": 4,
        "num_experts_per_tok": 2,
        "moe_intermediate_size": 16,
        "shared_expert_intermediate_size": 16,
    },
}


def build(family):
    tokens = {"vocab_size": 64, "pad_token_id": 0, "bos_token_id": 1, "eos_token_id": 2}
    sizes = {"hidden_size": 32, "num_hidden_layers": 2, "initializer_range": 0.1}
    config = transformers.AutoConfig.for_model(family, use_cache=False, **tokens, **sizes, **CONFIGS[family])
    model = transformers.AutoModelForCausalLM.from_config(config)
    with torch.no_grad():  # weights of exactly 0 or 1 would hide a wrong offset
        for name in sorted(norms_of(model)):  # a set's order, and so the draws, would differ between runs
            weight = model.get_submodule(name).weight
            weight += 0.2 * torch.randn_like(weight)
    return model


def norms_of(model):
    return {name for name, module in model.named_modules() if "Norm" in type(module).__name__}


def mlps_of(model):
    return {name for name, module in model.named_modules() if type(module).__name__.endswith("MLP")}


def attention_and_experts_of(model):
    return {name for name, _ in model.named_modules() if name.endswith(("self_attn", ".experts"))}


def launches(report):
    """A rope has one for the queries and one for the keys. A norm that joins it has none of its own."""
    ropes = [text for text in report.swapped.values() if text.startswith("rope")]
    return len(report.swapped) + len(ropes) - sum(text.count("_norm") for text in ropes)


def tokens(device="cpu"):
    return torch.randint(3, 64, (2, 7), generator=torch.Generator().manual_seed(0)).to(device)


def assert_same_step(ours, stock, device="cpu"):
    outputs = []
    for model in (ours, stock):
        torch.manual_seed(0)
        outputs.append(model(tokens(device), labels=tokens(device)))
        outputs[-1].loss.backward()
    assert_close(outputs[0].logits, outputs[1].logits)
    for mine, theirs in zip(ours.parameters(), stock.parameters(), strict=True):
        assert (mine.grad is None) == (theirs.grad is None)
        if mine.grad is not None:
            assert_close(mine.grad, theirs.grad)


@pytest.fixture(autouse=True)
def _no_fla(monkeypatch):
    """Where it is installed, Qwen3-Next takes a delta rule from FLA that runs only on a GPU."""
    monkeypatch.setitem(sys.modules, "fla", None)


@pytest.mark.parametrize("family", CONFIGS)
def test_logits_and_gradients_match(family, calls):
    stock = build(family)
    ours, report = patched_copy(stock)
    assert report.swapped.keys() == norms_of(stock) | mlps_of(stock) | attention_and_experts_of(stock)
    assert not report.skipped
    assert_same_step(ours, stock)
    assert len(calls) == launches(report)


def test_with_the_kernels():
    stock = build("gemma3_text")
    assert_same_step(patched_copy(stock, backend="interpret")[0], stock)


def norm_class(family, name):
    return getattr(importlib.import_module(f"transformers.models.{family}.modeling_{family}"), name)


NORM_CLASSES = {
    "llama": "LlamaRMSNorm",
    "t5": "T5LayerNorm",
    "olmo2": "Olmo2RMSNorm",
    "gemma3": "Gemma3RMSNorm",
    "qwen3_next": "Qwen3NextRMSNormGated",
}


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
@pytest.mark.parametrize("family", [*NORM_CLASSES, "torch"])
def test_output_dtypes_are_kept(family, device, calls):
    stock = nn.LayerNorm(16) if family == "torch" else norm_class(family, NORM_CLASSES[family])(16)
    ours, _ = patched_copy(stock.to(device), backend="triton" if device == "cuda" else "auto")
    dtypes = [torch.float32, torch.bfloat16] + [torch.float16] * (device == "cpu")
    for weights, inputs, autocast in itertools.product(dtypes, dtypes, (False, True)):
        if family == "torch" and weights not in (inputs, torch.float32 if autocast else inputs):
            continue  # PyTorch refuses these
        args = [torch.randn(3, 16, dtype=inputs, device=device)] * (2 if family == "qwen3_next" else 1)
        calls.clear()
        with torch.autocast(device, torch.bfloat16, enabled=autocast):
            assert ours.to(weights)(*args).dtype == stock.to(weights)(*args).dtype
        assert calls


@pytest.mark.parametrize(
    ("family", "name", "description"),
    [
        ("kimi_linear", "KimiLinearRMSNormGated", "rms_norm_gated, sigmoid gate after the norm"),
        ("nemotron", "NemotronLayerNorm1P", "layer_norm, weight + 1"),
    ],
)
def test_unusual_norms_are_swapped(family, name, description, calls):
    stock = norm_class(family, name)(16)
    nn.init.normal_(stock.weight)
    ours, report = patched_copy(stock)
    assert report.swapped == {"": description}
    assert_same_function(ours, stock, *torch.randn(2 if "Gated" in name else 1, 3, 16))
    assert calls == ["auto"]


@pytest.mark.parametrize("family", ["llama", "t5"])
def test_bf16_is_no_further_from_float64(family):
    stock = norm_class(family, NORM_CLASSES[family])(512, eps=1e-6).bfloat16()
    nn.init.normal_(stock.weight)
    ours, _ = patched_copy(stock)
    x, dy = torch.randn(2, 64, 512).bfloat16()

    def results(function, x, weight):
        y = function(x.requires_grad_())
        return y, *torch.autograd.grad(y, (x, weight), dy.to(y.dtype))

    w = stock.weight.double()
    exact = results(lambda x: w * x / (x.square().mean(-1, keepdim=True) + 1e-6).sqrt(), x.double(), w)
    for mine, theirs, truth in zip(
        results(ours, x, ours.weight), results(stock, x, stock.weight), exact, strict=True
    ):
        assert (mine - truth).abs().max() <= (theirs - truth).abs().max()
        assert (mine - truth).norm() < (theirs - truth).norm()


@pytest.mark.parametrize("patch_first", [True, False])
def test_lora(patch_first, calls):
    peft = pytest.importorskip("peft")

    def adapt(model):
        torch.manual_seed(0)
        config = peft.LoraConfig(r=2, target_modules="all-linear", lora_dropout=0.2, init_lora_weights=False)
        return peft.get_peft_model(model, config).train()

    stock = build("llama")
    ours = copy.deepcopy(stock)
    if patch_first:
        report, ours = patch(ours), adapt(ours)
    else:
        report = patch(ours := adapt(ours))
    stock = adapt(stock)
    assert_same_step(ours, stock)
    assert len(calls) == launches(report) == 11 and not report.skipped
    assert_close(ours.merge_and_unload()(tokens()).logits, stock.merge_and_unload()(tokens()).logits)


def test_saves_as_a_stock_model(tmp_path):
    stock = build("llama")
    stock.save_pretrained(tmp_path / "stock")
    patched_copy(stock)[0].save_pretrained(tmp_path / "ours")
    ours, theirs = ({f.name: f.read_bytes() for f in (tmp_path / d).iterdir()} for d in ("ours", "stock"))
    assert ours == theirs
    loaded = transformers.AutoModelForCausalLM.from_pretrained(tmp_path / "ours")
    assert type(loaded.model.norm) is type(stock.model.norm)
    assert torch.equal(loaded(tokens()).logits, stock(tokens()).logits)


@pytest.mark.parametrize(("family", "initial"), [("llama", 1), ("gemma3_text", 0)])
def test_meta_model_is_initialised_by_class(family, initial):
    config = build(family).config
    with torch.device("meta"):
        model = transformers.AutoModelForCausalLM.from_config(config)
    assert norms_of(model) < patch(model).swapped.keys()
    model.to_empty(device="cpu")
    nn.init.constant_(model.model.norm.weight, 7)
    model.init_weights()
    assert (model.model.norm.weight == initial).all()
    assert model(tokens()).logits.isfinite().all()


def test_compiles_without_graph_breaks():
    stock = build("gemma3_text")
    ours, _ = patched_copy(stock)
    assert_same_step(torch.compile(ours, backend="aot_eager", fullgraph=True), stock)


@pytest.mark.parametrize(
    ("name", "auto_class", "prompt"),
    [
        ("google/flan-t5-small", "AutoModelForSeq2SeqLM", "Translate to German: The house is old and big."),
        ("openai-community/gpt2", "AutoModelForCausalLM", "The capital of France is"),
    ],
)
def test_real_weights_generate_the_same_text(name, auto_class, prompt, calls):
    try:
        tokenizer = transformers.AutoTokenizer.from_pretrained(name)
        model = getattr(transformers, auto_class).from_pretrained(name, dtype=torch.float32)
    except OSError as error:
        pytest.skip(f"cannot get {name} from the Hugging Face hub: {error}")

    def generate():
        inputs = tokenizer(prompt, return_tensors="pt")
        return tokenizer.decode(model.generate(**inputs, max_new_tokens=16, do_sample=False)[0])

    text = generate()
    assert norms_of(model) <= patch(model).swapped.keys()
    assert generate() == text and calls


@pytest.mark.gpu
@pytest.mark.parametrize("family", ["llama", "qwen3", "gemma3_text", "phi3", "olmo2", "cohere", "mamba2"])
def test_on_the_gpu(family, calls):
    stock = build(family).cuda()
    ours, report = patched_copy(stock, backend="triton")
    assert_same_step(ours, stock, "cuda")
    assert calls == ["triton"] * launches(report)


@pytest.mark.gpu
def test_compiles_on_the_gpu():
    layer = build("llama").model.layers[0]
    stock = nn.Sequential(layer.input_layernorm, layer.mlp).cuda()
    ours, _ = patched_copy(stock, backend="triton")
    assert_same_function(torch.compile(ours, fullgraph=True), stock, torch.randn(2, 7, 32, device="cuda"))


@pytest.mark.gpu
@pytest.mark.parametrize("gradients", [False, True])
@pytest.mark.parametrize(("make", "rows"), [(lambda: nn.LayerNorm(16), 2**19), (Block, 2**17)])
def test_small_calls_stay_with_a_quicker_original(make, rows, gradients, calls):
    module = make().cuda()
    patch(module)
    with torch.set_grad_enabled(gradients):
        module(torch.randn(rows - 1, 16, device="cuda"))
        assert not calls
        module(torch.randn(rows, 16, device="cuda"))
    assert calls


def test_rope_from_the_hub_is_left_to_run(calls):
    """`kernelize` gives each of these wrappers a forward."""
    model = build("llama")
    patch(model, include=["*.self_attn"])
    wrappers = [w for module in model.modules() for w in getattr(module, "_kernel_funcs", {}).values()]
    if not any(isinstance(wrapper, nn.Module) for wrapper in wrappers):
        pytest.skip("transformers wraps its rope only with a `kernels` of a version that it knows")
    y, seen = model(tokens()).logits, []
    wrappers[0].forward = MethodType(lambda self, q, k, *tables: seen.append(1) or (q, k), wrappers[0])
    assert not torch.equal(model(tokens()).logits, y) and seen == [1] and len(calls) == 4 + 2


@pytest.mark.parametrize("family", ["qwen3", pytest.param("gemma3_text", marks=pytest.mark.sweep)])
def test_generates_with_a_cache_and_trains_with_checkpoints(family):
    stock = build(family)
    ours, report = patched_copy(stock)
    assert report.swapped["model.layers.0.self_attn"] == "rope, joined to q_norm and k_norm"
    options = {"max_new_tokens": 3, "do_sample": False, "use_cache": True}
    assert torch.equal(*[model.eval().generate(tokens(), **options) for model in (ours, stock)])
    ours = pickle.loads(pickle.dumps(ours))
    ours.gradient_checkpointing_enable()
    assert_same_step(ours.train(), stock)


@pytest.mark.sweep
@pytest.mark.parametrize("strict", [False, True])
def test_exports(strict):
    stock = build("qwen3")
    program = torch.export.export(patched_copy(stock)[0], (tokens(),), strict=strict)
    assert_close(program.module()(tokens()).logits, stock(tokens()).logits)


@pytest.mark.sweep
def test_compiles_with_a_graph_break_in_attention():
    stock = build("qwen3")
    ours, _ = patched_copy(stock)
    for layer in ours.model.layers:
        layer.self_attn.k_proj.forward = torch.compiler.disable(layer.self_attn.k_proj.forward)
    assert_same_step(torch.compile(ours, backend="aot_eager"), stock)
