"""Models with random weights, for measuring speed alone."""

import json
import shutil
import tempfile
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import numpy as np

from bench import tensor_files
from bench.server import Server

# A real model's sizes in Llama's architecture, which every side can read.
SHAPES: dict[str, dict[str, Any]] = {
    "qwen2.5-0.5b-shape": {
        "architectures": ["LlamaForCausalLM"],
        "model_type": "llama",
        "torch_dtype": "bfloat16",
        "vocab_size": 151936,
        "hidden_size": 896,
        "intermediate_size": 4864,
        "num_hidden_layers": 24,
        "num_attention_heads": 14,
        "num_key_value_heads": 2,
        "max_position_embeddings": 32768,
        "rms_norm_eps": 1e-6,
        "rope_theta": 1e6,
        "tie_word_embeddings": True,
    }
}


def _tensor_shapes(config: Mapping[str, Any]) -> dict[str, list[int]]:
    hidden, inner = config["hidden_size"], config["intermediate_size"]
    kv = hidden // config["num_attention_heads"] * config["num_key_value_heads"]
    layer = {
        "input_layernorm": [hidden],
        "self_attn.q_proj": [hidden, hidden],
        "self_attn.k_proj": [kv, hidden],
        "self_attn.v_proj": [kv, hidden],
        "self_attn.o_proj": [hidden, hidden],
        "post_attention_layernorm": [hidden],
        "mlp.gate_proj": [inner, hidden],
        "mlp.up_proj": [inner, hidden],
        "mlp.down_proj": [hidden, inner],
    }
    shapes = {"embed_tokens": [config["vocab_size"], hidden], "norm": [hidden]}
    for index in range(config["num_hidden_layers"]):
        shapes |= {f"layers.{index}.{name}": shape for name, shape in layer.items()}
    return {f"model.{name}.weight": shape for name, shape in shapes.items()}


def write_checkpoint(config: Mapping[str, Any], tokenizer: Path, folder: Path) -> None:
    """One of `SHAPES` in bf16, with the tokenizer of the checkpoint at `tokenizer`."""
    folder.mkdir()
    (folder / "config.json").write_text(json.dumps(config))
    for path in tokenizer.glob("tokenizer*.json"):
        shutil.copyfile(path, folder / path.name)
    shapes, rng = _tensor_shapes(config), np.random.default_rng(0)

    def make_up(shape: list[int]) -> np.ndarray:
        noise = (rng.random(shape, np.float32) - 0.5) / 16
        return tensor_files.narrow(noise + 1 if len(shape) == 1 else noise)  # A gain is near 1.

    kinds = {name: ("BF16", shape) for name, shape in shapes.items()}
    tensor_files.write(folder, kinds, map(make_up, shapes.values()))


@contextmanager
def random_server(config: Mapping[str, object], **flags: object) -> Iterator[Server]:
    """For a model that no peer has to read, so the server can make up its weights."""
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "config.json").write_text(json.dumps(config))
        with Server(Path(folder), random_weights=True, **flags) as server:
            yield server
