"""A checkpoint in llama.cpp's format."""

import ctypes
import json
from pathlib import Path

import gguf
import llama_cpp as llama
import numpy as np

from bench import cache
from bench.inputs import Model


def _write_bf16(model: Model, path: Path) -> None:
    """The same bf16 weights, for a Llama-shaped checkpoint in one file."""
    config = model.config
    heads = {"q_proj": config["num_attention_heads"], "k_proj": config["num_key_value_heads"]}
    writer = gguf.GGUFWriter(path, "llama")
    writer.add_tokenizer_model("none")
    writer.add_vocab_size(config["vocab_size"])
    writer.add_context_length(config["max_position_embeddings"])
    writer.add_embedding_length(config["hidden_size"])
    writer.add_feed_forward_length(config["intermediate_size"])
    writer.add_block_count(config["num_hidden_layers"])
    writer.add_head_count(heads["q_proj"])
    writer.add_head_count_kv(heads["k_proj"])
    writer.add_layer_norm_rms_eps(config["rms_norm_eps"])
    writer.add_rope_freq_base(config["rope_theta"])

    names = gguf.get_tensor_name_map(gguf.MODEL_ARCH.LLAMA, config["num_hidden_layers"])
    file = np.memmap(model.folder / "model.safetensors", mode="r")
    start = 8 + int(file[:8].view(np.uint64)[0])
    header = json.loads(file[8:start].tobytes())
    header.pop("__metadata__", None)
    for name, entry in header.items():
        assert entry["dtype"] == "BF16", f"{name} is not bf16"
        begin, end = entry["data_offsets"]
        bits = file[start + begin : start + end].view(np.uint16).reshape(entry["shape"])
        if count := heads.get(name.split(".")[-2]):  # llama.cpp rotates neighbouring channels.
            bits = bits.reshape(count, 2, -1, bits.shape[1]).swapaxes(1, 2).reshape(bits.shape)
        own_name = str(names.get_name(name, try_suffixes=(".weight",)))
        if bits.ndim == 1:
            writer.add_tensor(own_name, (bits.astype(np.uint32) << 16).view(np.float32))
        else:
            writer.add_tensor(own_name, bits, raw_dtype=gguf.GGMLQuantizationType.BF16)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()


def _quantize(source: Path, path: Path) -> None:
    options = llama.llama_model_quantize_default_params()
    options.ftype = llama.LLAMA_FTYPE_MOSTLY_Q8_0
    if llama.llama_model_quantize(bytes(source), bytes(path), ctypes.byref(options)) != 0:
        raise RuntimeError(f"llama.cpp could not quantise {source}")


def gguf_file(model: Model, q8: bool) -> Path:
    """In bf16, or in Q8_0 from llama.cpp's own quantiser."""
    bf16 = cache.made_once(
        cache.path_for("bf16.gguf", model.folder), lambda path: _write_bf16(model, path)
    )
    if not q8:
        return bf16
    return cache.made_once(
        cache.path_for("q8_0.gguf", model.folder), lambda path: _quantize(bf16, path)
    )
