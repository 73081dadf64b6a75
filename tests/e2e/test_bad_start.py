"""What cannot be served is refused at start-up, in one line with the cause."""

import json
import shutil
import socket

import pytest
import torch
from safetensors.torch import load, save_file
from support.checkpoints import edit_json, random_model, save
from support.processes import run

WEIGHTS = "model.safetensors"
NORM = "model.layers.1.input_layernorm.weight"


def refusal(model, **flags):
    quiet = {"device": "cpu", "grpc_port": 0, "http_port": 0, "log_level": "warning"}
    result = run("serve", model=model, **(quiet | flags))
    assert result.returncode in (1, 2), result.stderr
    (line,) = result.stderr.splitlines()
    assert line.startswith("longleaf: ") and not result.stdout
    return line


def remove(name):
    return lambda folder: (folder / name).unlink()


def rewrite(name, change):
    return lambda folder: (folder / name).write_bytes(change((folder / name).read_bytes()))


def configure(**changes):
    return lambda folder: edit_json(folder / "config.json", **changes)


def replace(name, tensor):
    def change(folder):
        tensors = load((folder / WEIGHTS).read_bytes())
        del tensors[name]
        save_file(tensors if tensor is None else tensors | {name: tensor}, folder / WEIGHTS)

    return change


DAMAGE = {
    "no folder": (shutil.rmtree, "model"),
    "no config": (remove("config.json"), "config.json"),
    "no weights": (remove(WEIGHTS), "safetensors"),
    "no tokenizer": (remove("tokenizer.json"), "tokenizer.json"),
    "cut config": (rewrite("config.json", lambda data: data[:50]), "config.json"),
    "config is a list": (rewrite("config.json", lambda _: b"[]"), "config.json"),
    "cut tokenizer": (rewrite("tokenizer.json", lambda data: data[:500]), "tokenizer.json"),
    "cut generation config": (rewrite("generation_config.json", lambda _: b"{"), "generation_"),
    "empty weights": (rewrite(WEIGHTS, lambda _: b""), "download it again"),
    "cut header": (rewrite(WEIGHTS, lambda data: data[:100]), "cut short"),
    "cut weights": (rewrite(WEIGHTS, lambda data: data[:-1]), "cut short"),
    "web page": (rewrite(WEIGHTS, lambda _: b"<html>Sign in</html>"), "not a safetensors file"),
    "lfs pointer": (rewrite(WEIGHTS, lambda _: b"version https://git-lfs.github.com/"), "LFS"),
    "missing tensor": (replace(NORM, None), NORM),
    "wrong shape": (replace(NORM, torch.ones(5)), NORM),
    "integer tensor": (replace(NORM, torch.ones(96, dtype=torch.int8)), "I8"),
    "more layers": (configure(num_hidden_layers=3), "model.layers.2"),
    "fewer layers": (configure(num_hidden_layers=1), "model.layers.1"),
    "other width": (configure(intermediate_size=192), "config.json"),
    "other vocabulary": (configure(vocab_size=999), "config.json"),
    "heads": (configure(num_key_value_heads=4), "num_key_value_heads"),
    "text for a number": (configure(hidden_size="96"), "hidden_size"),
    "architecture": (configure(model_type="mamba"), "mamba"),
    "rope type": (configure(rope_parameters={"rope_type": "longrope"}), "longrope"),
    "old rope type": (configure(rope_scaling={"type": "dynamic", "factor": 2}), "dynamic"),
    "quantised": (configure(quantization_config={"quant_method": "gptq"}), "gptq"),
}


@pytest.mark.parametrize("name", DAMAGE)
def test_a_damaged_checkpoint(tiny, tmp_path, name):
    damage, cause = DAMAGE[name]
    folder = shutil.copytree(tiny(), tmp_path / "model")
    damage(folder)
    assert cause in refusal(folder, tp=2)


def configure_index(**changes):
    return configure(sparse_attention_config=changes)


def nest(**changes):
    def change(folder):
        text = json.loads((folder / "config.json").read_text()) | changes
        outer = {"model_type": "minimax_m3_vl", "text_config": text}
        (folder / "config.json").write_text(json.dumps(outer))

    return change


INDEX_KEY = "model.layers.1.self_attn.indexer.k_proj.weight"
FULL, SPARSE = "full_attention", "indexed_attention"
M3_DAMAGE = {
    "quantised": (configure(quantization_config={"quant_method": "mxfp8"}), "mxfp8"),
    "quantised inside": (nest(quantization_config={"quant_method": "mxfp8"}), "mxfp8"),
    "quantised for mlx": (configure(quantization={"bits": 4}), "quanti"),
    "block score": (configure_index(sparse_score_type="mean"), "sparse_score_type"),
    "first blocks": (configure_index(sparse_init_block=1), "sparse_init_block"),
    "index values": (
        configure_index(sparse_disable_index_value=[0, 1, 0]),
        "sparse_disable_index_value",
    ),
    "router score": (configure(scoring_func="softmax"), "scoring_func"),
    "plain norms": (nest(use_gemma_norm=False), "use_gemma_norm"),
    "output gate": (configure(attention_output_gate=True), "attention_output_gate"),
    "norm over heads": (configure(qk_norm_type="per_layer"), "qk_norm_type"),
    "layer type": (configure(layer_types=[FULL, "linear_attention", SPARSE]), "linear_attention"),
    "too few layer types": (configure(layer_types=[FULL, SPARSE]), "layer_types"),
    "no index weights": (replace(INDEX_KEY, None), "k_proj"),
    "index in a dense layer": (configure(layer_types=[FULL, FULL, SPARSE]), "layer 1"),
    "no layer types": (configure(remove=["layer_types"]), "index"),
    "index heads": (configure(index_n_heads=1), "index_n_heads"),
    "index width": (configure(index_head_dim=48), "index_head_dim"),
    "index narrower than the rotation": (configure(head_dim=128), "index_head_dim"),
    "block": (configure(index_block_size=24), "index_block_size"),
    "no local block": (configure(index_local_blocks=0), "index_local_blocks"),
    "only local blocks": (configure(index_local_blocks=3), "index_local_blocks"),
    "shared width": (configure(shared_intermediate_size=40), "intermediate_size"),
    "more choices than experts": (configure(num_experts_per_tok=7), "num_experts_per_tok"),
    "fewer experts": (configure(num_local_experts=5), "config.json"),
}


@pytest.mark.parametrize("name", M3_DAMAGE)
def test_an_m3_that_cannot_be_served_exactly(tiny, tmp_path, name):
    damage, cause = M3_DAMAGE[name]
    folder = shutil.copytree(tiny("minimax-m3"), tmp_path / "model")
    damage(folder)
    assert cause in refusal(folder)


@pytest.mark.parametrize("flags", [{"block": 32}, {"attention": "retrieval"}], ids=str)
def test_flags_cannot_override_an_index(tiny, flags):
    (flag,) = flags
    assert f"--{flag}" in refusal(tiny("minimax-m3"), **flags)


def test_a_missing_expert(tiny, tmp_path):
    name = "model.layers.1.mlp.experts.4.up_proj.weight"
    folder = shutil.copytree(tiny("qwen3-moe"), tmp_path / "model")
    replace(name, None)(folder)
    assert name in refusal(folder)


def test_a_missing_shard(tmp_path):
    shard = sorted(save(random_model(), tmp_path, shard_size="200KB").glob("model-*"))[1]
    shard.unlink()
    assert shard.name in refusal(tmp_path)


def test_files_saved_on_windows_are_fine(launch, tiny, tmp_path):
    folder = shutil.copytree(tiny(), tmp_path / "model")
    for path in [*folder.glob("*.json"), *folder.glob("*.jinja")]:
        path.write_text(path.read_text(), encoding="utf-8-sig", newline="\r\n")
    fields = {"chat": {"messages": [{"role": "user", "content": "Hi"}]}, "max_tokens": 4, "seed": 0}
    saved, original = (launch.serve(model).generate(**fields) for model in (folder, tiny()))
    assert (saved.prompt_token_ids, saved.choices) == (original.prompt_token_ids, original.choices)


@pytest.mark.parametrize("flag", ["grpc_port", "http_port"])
def test_a_port_in_use(tiny, flag):
    with socket.create_server(("127.0.0.1", 0), reuse_port=True) as taken:
        port = taken.getsockname()[1]
        line = refusal(tiny(), **{flag: port})
    assert str(port) in line and flag.replace("_", "-") in line


RETRIEVAL = {"attention": "retrieval"}


@pytest.mark.parametrize(
    ("flags", "cause"),
    [
        ({"tp": 0}, "--tp"),
        ({"dtype": "fp8"}, "bf16"),
        ({"quantize": "int4"}, "int8"),
        ({"kv_dtype": "fp8"}, "int8"),
        ({"device_kv": "lots"}, "--device-kv"),
        ({"device_kv": "1KiB"}, "--device-kv"),
        ({"max_context": 5000}, "4096"),
        ({"block": 24}, "16"),
        ({"cpu_kernels": "abacus"}, "portable"),
        ({"rope_scaling": "{"}, "--rope-scaling"),
        ({"window": 64}, "--attention retrieval"),
        (RETRIEVAL | {"block": 32, "sinks": 48}, "--sinks"),
        (RETRIEVAL | {"selector": "representatives", "representatives": 99}, "--representatives"),
        (RETRIEVAL | {"far_positions": "true", "max_context": 5000}, "fixed"),
        (RETRIEVAL | {"window": 2048, "device_kv": "256KiB"}, "--device-kv"),
        ({"draft_nodes": 65}, "64"),
        ({"api_key_file": "/no/such/keys"}, "/no/such/keys"),
        ({"colour": "red"}, "--colour"),
    ],
    ids=str,
)
def test_bad_flags(tiny, flags, cause):
    assert cause in refusal(tiny(), **flags)


def test_a_drafter_with_another_tokenizer(tiny, tmp_path):
    drafter = save(random_model(), tmp_path, pieces=[b"more"])
    assert "tokenizer" in refusal(tiny(), draft=drafter)
