"""Models that choose their own blocks and experts, against transformers."""

import json
import shutil

import pytest
import torch
from safetensors.torch import load_file, save_file
from support import tokenizer
from support.checkpoints import TOKEN_BYTES, edit_json, random_ids, random_model, save
from support.reference import F32_TOLERANCE, Reference, scored_answer
from support.workload import bits
from transformers import AutoConfig, AutoModelForImageTextToText

M3, MOE = "minimax-m3", "qwen3-moe"
LENGTH = 250  # The tiny M3 reads at most 48 keys.
SPARSE, FULL = "indexed_attention", "full_attention"
VISION = {
    "hidden_size": 32,
    "intermediate_size": 32,
    "num_hidden_layers": 1,
    "num_attention_heads": 1,
}
# transformers' names for the indexer's sizes, and the published config's.
PUBLISHED_SIZES = {
    "index_n_heads": "sparse_num_index_heads",
    "index_head_dim": "sparse_index_dim",
    "index_block_size": "sparse_block_size",
    "index_topk_blocks": "sparse_topk_blocks",
    "index_local_blocks": "sparse_local_block",
}


def answer_of(launch, folder, length=LENGTH, **flags):
    return scored_answer(launch.serve(folder, dtype="f32", **flags), length)


def check(launch, folder, length=LENGTH, **flags):
    answer = answer_of(launch, folder, length, **flags)
    assert Reference(folder).errors(answer).max() < F32_TOLERANCE
    return answer


@pytest.fixture(scope="module")
def m3_answer(launch_shared, tiny):
    return answer_of(launch_shared, tiny(M3))


def test_the_index_matches_where_dense_attention_fails(tiny, m3_answer):
    assert Reference(tiny(M3)).errors(m3_answer).max() < F32_TOLERANCE
    assert Reference(tiny(M3), layer_types=[FULL] * 3).errors(m3_answer).mean() > 0.3


@pytest.mark.parametrize(
    "change",
    [
        {"index_topk_blocks": 4},
        {"index_local_blocks": 2},
        {"swiglu_limit": 7.0},
        {"swiglu_alpha": 1.702},
        {"routed_scaling_factor": 2.0},
    ],
    ids=str,
)
def test_the_judge_notices(tiny, m3_answer, change):
    assert Reference(tiny(M3), **change).errors(m3_answer).max() > 0.1


@pytest.mark.parametrize(
    "config",
    [
        {"index_head_dim": 64, "partial_rotary_factor": 0.25},
        {"index_head_dim": 128, "head_dim": 128},
        # transformers ignores rotary_dim, and so rotates every channel here.
        {"index_head_dim": 64, "partial_rotary_factor": None, "rotary_dim": 32},
        {"rope_parameters": {"rope_type": "yarn", "factor": 4.0, "rope_theta": 1e4}},
        {"index_local_blocks": 2, "index_topk_blocks": 5},
        {"index_block_size": 48, "index_topk_blocks": 2},
        {"num_key_value_heads": 1, "index_n_heads": 1},
        {"layer_types": [SPARSE] * 3, "mlp_layer_types": ["sparse"] * 3},
        {"layer_types": [SPARSE, FULL, SPARSE], "mlp_layer_types": ["dense"] * 3},
        {"layer_types": [FULL] * 3},
        {"shared_intermediate_size": 16, "num_experts_per_tok": 1},
        {"shared_intermediate_size": 112, "num_experts_per_tok": 6},
        {"tie_word_embeddings": True},
    ],
    ids=str,
)
def test_m3_variant(launch, tmp_path, config):
    check(launch, save(random_model(M3, **config), tmp_path), tp=2)


def test_m3_with_the_published_index_over_many_steps(launch, tiny):
    sizes = {"index_block_size": 128, "index_head_dim": 128, "index_topk_blocks": 3}
    check(launch, tiny(M3, **sizes), length=1300)


def test_a_block_that_is_the_models_own_may_be_named(launch, tiny, m3_answer):
    assert bits(answer_of(launch, tiny(M3), block=16)) == bits(m3_answer)


def save_with_vision(folder, published_names):
    text = random_model(M3)
    config = AutoConfig.for_model(
        "minimax_m3_vl",
        text_config=text.config.to_dict(),
        vision_config=VISION,
        projector_hidden_size=32,
    )
    model = AutoModelForImageTextToText.from_config(config)
    model.model.language_model, model.lm_head = text.model, text.lm_head
    model.to(torch.bfloat16).save_pretrained(folder, save_original_format=published_names)
    tokenizer.write_tokenizer(folder)
    return folder


def spell_as_published(config):
    """Rewrites a text config as MiniMax writes it."""
    sparse = [int(kind == SPARSE) for kind in config.pop("layer_types")]
    rope = config.pop("rope_parameters")
    sizes = {theirs: config.pop(ours) for ours, theirs in PUBLISHED_SIZES.items()}
    config |= {
        "sparse_attention_config": sizes
        | {
            "sparse_attention_freq": sparse,
            "sparse_disable_index_value": sparse,
            "sparse_init_block": 0,
            "sparse_score_type": "max",
        },
        "moe_layer_freq": [int(kind == "sparse") for kind in config.pop("mlp_layer_types")],
        "rope_theta": rope["rope_theta"],
        "partial_rotary_factor": rope["partial_rotary_factor"],
        "rotary_dim": 32,
        "hidden_act": "swigluoai",
        "scoring_func": "sigmoid",
        "qk_norm_type": "per_head",
        "use_gemma_norm": True,
        "attention_output_gate": False,
    }


@pytest.mark.parametrize("published_config", [False, True], ids=["config", "published config"])
@pytest.mark.parametrize("published_names", [False, True], ids=["names", "published names"])
def test_m3_inside_a_vision_model(launch, tmp_path, m3_answer, published_names, published_config):
    folder = save_with_vision(tmp_path, published_names)
    names = " ".join(load_file(folder / "model.safetensors"))
    assert "vision_tower" in names
    assert ("experts.0.w1" in names and "index_q_proj" in names) == published_names
    if published_config:
        text = json.loads((folder / "config.json").read_text())["text_config"]
        spell_as_published(text)
        edit_json(folder / "config.json", text_config=text)
    assert bits(answer_of(launch, folder, tp=2)) == bits(m3_answer)


def test_m3_with_the_older_name_for_sparse_layers(launch, tiny, tmp_path, m3_answer):
    folder = shutil.copytree(tiny(M3), tmp_path / "model")
    edit_json(folder / "config.json", layer_types=[FULL, "minimax_m3_sparse", "minimax_m3_sparse"])
    assert bits(answer_of(launch, folder)) == bits(m3_answer)


def test_m3s_layers_for_predicting_further_tokens_are_ignored(launch, tiny, tmp_path, m3_answer):
    path = shutil.copytree(tiny(M3), tmp_path / "model") / "model.safetensors"
    tensors = {name: tensor.clone() for name, tensor in load_file(path).items()}
    save_file(tensors | {"model.mtp.layers.0.enorm.weight": torch.ones(96)}, path)
    assert bits(answer_of(launch, path.parent)) == bits(m3_answer)


def test_sparse_layers_outgrow_the_device(launch, tiny):
    dense_bytes = 2000 * TOKEN_BYTES * 3 // 2
    server = launch.serve(
        tiny(M3),
        device_kv=dense_bytes * 2 // 3,
        host_kv=2 * dense_bytes,
        max_context=2048,
        step_tokens=64,
    )
    answer = server.generate(random_ids(2000), max_tokens=8, ignore_eos=True)
    assert answer.usage.completion_tokens == 8
    assert server.metric("kv_fetch_misses_total") > 0


@pytest.mark.parametrize(
    "config",
    [
        {"norm_topk_prob": False},
        {"mlp_only_layers": [1]},
        {"decoder_sparse_step": 2, "num_hidden_layers": 4, "mlp_only_layers": [3]},
        {"num_experts": 40, "num_experts_per_tok": 8, "moe_intermediate_size": 16},
        {"use_sliding_window": True, "sliding_window": 24},
    ],
    ids=str,
)
def test_qwen3_moe_variant(launch, tmp_path, config):
    check(launch, save(random_model(MOE, **config), tmp_path), length=100, tp=2)


def test_qwen3_moe_fused_and_as_published(launch, tiny, tmp_path):
    published = shutil.copytree(tiny(MOE), tmp_path / "published")
    edit_json(published / "config.json", ["num_local_experts"], num_experts=6)
    fused = shutil.copytree(tiny(MOE), tmp_path / "fused")
    random_model(MOE).to(torch.bfloat16).save_pretrained(fused, save_original_format=False)
    for folder, name in ((published, "0.up_proj.weight"), (fused, "gate_up_proj")):
        assert f"model.layers.0.mlp.experts.{name}" in load_file(folder / "model.safetensors")
    assert bits(answer_of(launch, fused, tp=2)) == bits(check(launch, published))
