"""A checkpoint in llama.cpp's format."""

import ctypes
from pathlib import Path

import gguf
import llama_cpp as llama

from bench import cache, tensor_files
from bench.inputs import Model


def _write_bf16(model: Model, path: Path) -> None:
    """The same bf16 weights, for a Llama or a Granite."""
    config = model.config
    heads = {"q_proj": config["num_attention_heads"], "k_proj": config["num_key_value_heads"]}
    writer = gguf.GGUFWriter(path, config["model_type"])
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
    if config["model_type"] == "granite":
        writer.add_embedding_scale(config["embedding_multiplier"])
        writer.add_attention_scale(config["attention_multiplier"])
        writer.add_residual_scale(config["residual_multiplier"])
        writer.add_logit_scale(config["logits_scaling"])

    names = gguf.get_tensor_name_map(gguf.MODEL_ARCH.LLAMA, config["num_hidden_layers"])
    for name, bits in tensor_files.read_bf16(model.folder):
        if count := heads.get(name.split(".")[-2]):  # llama.cpp rotates neighbouring channels.
            bits = bits.reshape(count, 2, -1, bits.shape[1]).swapaxes(1, 2).reshape(bits.shape)
        own_name = str(names.get_name(name, try_suffixes=(".weight",)))
        if bits.ndim == 1:
            writer.add_tensor(own_name, tensor_files.widen(bits))
        else:
            writer.add_tensor(own_name, bits, raw_dtype=gguf.GGMLQuantizationType.BF16)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()


def _quantize(source: Path, kind: str, path: Path) -> None:
    options = llama.llama_model_quantize_default_params()
    options.ftype = getattr(llama, f"LLAMA_FTYPE_MOSTLY_{kind.upper()}")
    if llama.llama_model_quantize(bytes(source), bytes(path), ctypes.byref(options)) != 0:
        raise RuntimeError(f"llama.cpp could not quantise {source}")


def gguf_file(model: Model, kind: str) -> Path:
    """In bf16, or in a kind such as q8_0 from llama.cpp's own quantiser."""
    bf16 = cache.made_once(
        cache.path_for("bf16.gguf", model.folder), lambda path: _write_bf16(model, path)
    )
    if kind == "bf16":
        return bf16
    return cache.made_once(
        cache.path_for(f"{kind}.gguf", model.folder), lambda path: _quantize(bf16, kind, path)
    )
