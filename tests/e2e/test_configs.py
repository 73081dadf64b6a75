"""No key of a config that changes the model's function is passed over."""

import json

import pytest
from support.checkpoints import GEMMA4, SHAPE
from support.processes import run

FULL, SLIDING = "full_attention", "sliding_attention"
YARN = {"rope_type": "yarn", "factor": 4}


@pytest.fixture
def plan(tmp_path):
    def of(*flags, **changes):
        config = SHAPE | {"model_type": "llama"} | changes
        (tmp_path / "config.json").write_text(json.dumps(config))
        return run("plan", "--json", *flags, model=tmp_path, host_memory="1TiB")

    return of


@pytest.mark.parametrize(
    ("changes", "cause"),
    [
        ({"rope_parameters": {FULL: {"rope_theta": 1e6}}}, "nested by layer type"),
        ({"rope_scaling": {FULL: YARN}}, "nested by layer type"),
        ({"rope_parameters": {"mrope_section": [8, 12, 12]}}, "mrope_section"),
        ({"rope_scaling": YARN | {"llama_4_scaling_beta": 0.1}}, "llama_4_scaling_beta"),
        ({"rope_scaling": {"factor": 4}}, "needs a rope_type"),
        ({"partial_rotary_factor": 0.5}, "partial_rotary_factor"),
        ({"layer_types": [FULL, SLIDING], "sliding_window": 8}, "layer_types"),
        ({"model_type": "qwen3", "layer_types": [FULL, SLIDING]}, "layer_types"),
        ({"model_type": "qwen2", "layer_types": [FULL, "linear_attention"]}, "linear_attention"),
        ({"model_type": "mistral", "layer_types": [FULL, "chunked_attention"]}, "chunked_"),
        ({"model_type": "mistral", "layer_types": [FULL]}, "layer_types"),
        ({"model_type": "mistral", "attention_bias": True}, "attention_bias"),
        ({"model_type": "qwen3_moe", "shared_expert_intermediate_size": 64}, "shared_expert"),
        ({"is_causal": False}, "is_causal"),
        ({"per_layer_config": {"1": {"intermediate_size": 32}}}, "per_layer_config"),
        ({"rope_interleaved": True}, "rope_interleaved"),
        ({"final_logit_softcapping": 30}, "final_logit_softcapping"),
        ({"residual_multiplier": 0.22}, "residual_multiplier"),
        ({"no_rope_layers": [1, 0]}, "no_rope_layers"),
        ({"model_type": "granite", "mlp_bias": True}, "mlp_bias"),
        ({"model_type": "granite", "logit_scale": 0.5}, "logit_scale"),
        ({"model_type": "smollm3", "no_rope_layers": [1]}, "no_rope_layers"),
        ({"model_type": "gemma3_text", "attn_logit_softcapping": 50}, "attn_logit_softcapping"),
        ({"model_type": "gemma3_text", "hidden_activation": "relu"}, "hidden_activation"),
        ({"model_type": "gemma3_text", "use_bidirectional_attention": True}, "bidirectional"),
        ({"model_type": "gemma3_text", "rope_parameters": YARN}, "nested by layer type"),
        ({"model_type": "gemma4_text"}, "hidden_size_per_layer_input"),
        (GEMMA4 | {"num_kv_shared_layers": 1}, "num_kv_shared_layers"),
        (GEMMA4 | {"use_bidirectional_attention": "all"}, "use_bidirectional_attention"),
        (GEMMA4 | {"per_layer_config": {"1": {"intermediate_size": 32}}}, "intermediate_size"),
        (GEMMA4 | {"per_layer_config": {"2": {"head_dim": 128}}}, "no layer"),
        (GEMMA4 | {"global_head_dim": 384}, "384"),
        ({"model_type": "mistral3", "text_config": {"model_type": "mamba"}}, "mamba"),
        ({"compression_config": {"quant_method": "compressed-tensors"}}, "compressed-tensors"),
    ],
    ids=str,
)
def test_refused_by_name(plan, changes, cause):
    result = plan(**changes)
    assert result.returncode == 1 and cause in result.stderr


def compressed(format="pack-quantized", **weights):
    usual = {"type": "int", "num_bits": 4, "strategy": "group", "group_size": 32}
    groups = {"group_0": {"weights": usual | weights}}
    return {"quant_method": "compressed-tensors", "format": format, "config_groups": groups}


@pytest.mark.parametrize(
    ("scheme", "cause"),
    [
        ({"quant_method": "gptq"}, "gptq"),
        ({"quant_method": "bitsandbytes"}, "bitsandbytes"),
        ({"quant_method": "fp8", "fmt": "e5m2"}, "e5m2"),
        ({"quant_method": "fp8", "weight_block_size": [128]}, "weight_block_size"),
        ({"quant_method": "fp8", "weight_block_size": [128, 24]}, "24 inputs"),
        ({"quant_method": "awq", "bits": 3}, "bits 3"),
        ({"quant_method": "awq", "version": "gemv"}, "gemv"),
        ({"quant_method": "modelopt", "quant_algo": "W4A8_AWQ"}, "W4A8_AWQ"),
        ({"quant_algo": "MIXED_PRECISION", "quantized_layers": {"a": {"quant_algo": "X"}}}, '"X"'),
        (compressed(num_bits=8), "num_bits 8"),
        (compressed(actorder="group"), "weight_g_idx"),
        (compressed(strategy="token"), "token"),
        (compressed("marlin-24"), "marlin-24"),
        (compressed() | {"transform_config": {"config_groups": {}}}, "transform_config"),
        (compressed() | {"sparsity_config": {"format": "sparse-24-bitmask"}}, "sparse-24"),
    ],
    ids=str,
)
def test_a_scheme_is_refused_by_name(plan, scheme, cause):
    result = plan(quantization_config=scheme)
    assert result.returncode == 1 and cause in result.stderr


def test_keys_that_change_nothing_are_fine(plan):
    neutral = {
        "rope_interleaved": False,
        "partial_rotary_factor": 1.0,
        "layer_types": [FULL, FULL],
        "logits_scaling": 1.0,
        "attn_logit_softcapping": None,
        "rope_scaling": {},
        "transformers.js_config": {"dtype": "q4"},
    }
    assert plan(rope_parameters=YARN, **neutral).stdout == plan(rope_parameters=YARN).stdout != ""


def test_the_flag_replaces_rope_settings_that_are_refused(plan):
    odd = YARN | {"attn_factor": 0.9}
    assert "--rope-scaling" in plan(rope_scaling=odd).stderr
    replaced = plan("--rope-scaling", json.dumps(YARN), rope_scaling=odd)
    assert replaced.stdout == plan(rope_scaling=YARN).stdout != ""


def test_dual_chunk_models_are_trained_for_one_chunk(plan):
    chunks = {"chunk_size": 262144, "local_size": 8192, "original_max_position_embeddings": 262144}
    config = {
        "model_type": "qwen2",
        "max_position_embeddings": 1_010_000,
        "dual_chunk_attention_config": chunks,
    }
    assert json.loads(plan(**config).stdout)["longest_sequence"] == 262144
    assert "past the 262144 tokens" in plan("--max-context", 1_000_000, **config).stderr
    stretched = plan("--max-context", 1_000_000, "--attention", "retrieval", **config)
    assert json.loads(stretched.stdout)["settings"]["far-positions"] == "scaled by 8"
