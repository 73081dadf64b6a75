"""What cannot be served is refused at start-up, in one line with the cause."""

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


def replace_norm(tensor):
    def change(folder):
        tensors = load((folder / WEIGHTS).read_bytes())
        del tensors[NORM]
        save_file(tensors if tensor is None else tensors | {NORM: tensor}, folder / WEIGHTS)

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
    "missing tensor": (replace_norm(None), NORM),
    "wrong shape": (replace_norm(torch.ones(5)), NORM),
    "integer tensor": (replace_norm(torch.ones(96, dtype=torch.int8)), "I8"),
    "more layers": (configure(num_hidden_layers=3), "model.layers.2"),
    "fewer layers": (configure(num_hidden_layers=1), "model.layers.1"),
    "other width": (configure(intermediate_size=192), "config.json"),
    "other vocabulary": (configure(vocab_size=999), "config.json"),
    "heads": (configure(num_key_value_heads=4), "num_key_value_heads"),
    "text for a number": (configure(hidden_size="96"), "hidden_size"),
    "architecture": (configure(model_type="mamba"), "mamba"),
    "rope type": (configure(rope_parameters={"rope_type": "longrope"}), "longrope"),
    "old rope type": (configure(rope_scaling={"type": "dynamic", "factor": 2}), "dynamic"),
    "quantised": (configure(quantization_config={"quant_method": "awq"}), "awq"),
}


@pytest.mark.parametrize("name", DAMAGE)
def test_a_damaged_checkpoint(tiny, tmp_path, name):
    damage, cause = DAMAGE[name]
    folder = shutil.copytree(tiny(), tmp_path / "model")
    damage(folder)
    assert cause in refusal(folder, tp=2)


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
