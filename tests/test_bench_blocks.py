"""The blocks benchmark runs at toy sizes, and reports what it is given."""

import functools
import json
import operator

import pytest

from bench import blocks, jax_blocks, torch_blocks
from bench.block_sizes import BLOCKS


@pytest.mark.parametrize("name", BLOCKS)
def test_each_block_gives_every_gradient(name):
    block = BLOCKS[name].tiny()
    pytest.importorskip({"wan": "diffusers", "dinov2": "timm"}.get(block.family, "transformers"))
    gradients = torch_blocks.Step(block, "eager")._run()
    assert gradients[0].shape == (*block.batch, block.width)
    assert all(gradient.isfinite().all() for gradient in gradients)


def test_the_jax_blocks_are_all_fused():
    block = BLOCKS["Gemma 3 4B"].tiny()
    layers, x, _, cos, sin = jax_blocks.Step(block, "xla")._arguments
    forward = functools.partial(jax_blocks._blocks, block, operator.matmul)
    report = jax_blocks.xnorm_jax.explain(forward, layers, x, cos, sin)
    assert len(report.fused) == 11 and not report.left


def test_a_saved_run_is_printed_and_drawn(tmp_path):
    figures = {"glue": 3.0, "floor": 2.0, "matmuls": 30.0, "peak": 5e8, "first": 9.0, "kernels": {"k": 3.0}}
    records = [
        {"block": "B", "contender": "xnorm", **figures},
        {"block": "B", "contender": "xla", "error": ""},
    ]
    assert "| B | xnorm | 3.00 | 1.50 | 30.0 | 500 | 9.0 |\n| B | xla | failed |" in blocks.render(records)
    (tmp_path / "run.json").write_text(json.dumps({"device": "GPU", "records": records}))
    assert blocks.main(["--plot", str(tmp_path / "run.json")]) == 0
    assert (tmp_path / "run.png").read_bytes().startswith(b"\x89PNG")


KERNELS = {
    "matmul": [
        "nvjet_sm90_qqtst_128x128_128x6_2x1_v_bz_coopA_algo2_ovscale_TNT",
        "sm90_xmma_gemm_e4m3bf16_e4m3f32_f32_tn_n_tilesize128x128x128_execute_segment_k_off_kernel__5x_cublas",
        "_ZN7cutlass13device_kernelIN2at4cuda6detail25enable_3x_kernel_for_sm9xINS_4gemm6kernel13GemmUniversal",
        "gemm_fusion_dot_7",
    ],
    "attention": ["void pytorch_flash::flash_fwd_kernel<cutlass::bfloat16_t>", "cudnn_generated_sdpa_sm90"],
    "glue": ["triton_red_fused__scaled_mm__scaled_dot_product_cudnn_attention_3", "xnorm_fp8_fwd", "Memset"],
}


def test_the_fp8_table_tells_matmuls_from_glue():
    assert all(blocks.kind_of(name) == kind for kind, names in KERNELS.items() for name in names)

    def record(contender, **times):
        kernels = {name: time / len(KERNELS[kind]) for kind, time in times.items() for name in KERNELS[kind]}
        return {"block": "B", "contender": contender, "peak": 5e8, **blocks.figures_of(kernels)}

    records = [
        record("compile", matmul=28, attention=2, glue=3),
        record("torchao", matmul=16, attention=2, glue=12),
        record("rowwise", matmul=14, attention=2, glue=6),
        {"block": "B", "contender": "fuse-fp8", "error": ""},
    ]
    table = blocks.render(records, kernels=True)
    assert (
        "| B | rowwise | 22.00 | 14.00 | 2.00 | 6.00 | 0.50 | 1.50 | 500 |\n| B | fuse-fp8 | failed |"
        in table
    )
    assert "| B | rowwise | 22.00 | 14.00 | 2.00 | 6.00 |  |  | 500 |" in blocks.render(records[2:])


@pytest.mark.sweep
@pytest.mark.parametrize("recipe", ["rowwise", "blockwise"])
def test_an_fp8_block_gives_the_gradients_of_the_plain_one(recipe):
    block = BLOCKS["Llama 3 8B"].tiny(fp8=True)
    got, plain = (torch_blocks.Step(block, contender)._run() for contender in (recipe, "eager"))
    assert all(0 < (a - b).float().norm() < 0.2 * b.float().norm() for a, b in zip(got, plain, strict=True))
