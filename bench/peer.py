"""llama.cpp, called in-process: it pays for no server, which Longleaf does."""

import ctypes
import json
import os
import time
from collections.abc import Sequence
from pathlib import Path
from typing import Self

import gguf
import llama_cpp as llama
import numpy as np

from bench.inputs import Model

_CACHE = Path(os.environ.get("XDG_CACHE_HOME", Path.home() / ".cache"), "longleaf", "gguf")
_STEP = 512
_SILENCE = llama.llama_log_callback(lambda *_: None)


def _write_gguf(model: Model, path: Path) -> None:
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


class Peer:
    def __init__(
        self, model: Model, threads: int, flash: bool, context: int = 1024, streams: int = 1
    ) -> None:
        path = _CACHE / f"{model.folder.resolve().name}.gguf"
        if not path.exists():
            _CACHE.mkdir(parents=True, exist_ok=True)
            _write_gguf(model, path.with_suffix(".part"))
            path.with_suffix(".part").rename(path)
        llama.llama_log_set(_SILENCE, None)
        llama.llama_backend_init()
        self._vocabulary = model.config["vocab_size"]
        self._model = llama.llama_model_load_from_file(
            bytes(path), llama.llama_model_default_params()
        )
        options = llama.llama_context_default_params()
        options.n_ctx = context * streams
        options.n_seq_max = max(2, streams)
        options.kv_unified = streams == 1  # For `stretch`; otherwise a cache for each is faster.
        options.n_threads = options.n_threads_batch = threads
        options.flash_attn_type = int(flash)
        self._context = llama.llama_init_from_model(self._model, options)
        self._memory = llama.llama_get_memory(self._context)
        self._batch = llama.llama_batch_init(_STEP, 0, 1)
        self._lengths = [0] * streams

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        llama.llama_batch_free(self._batch)
        llama.llama_free(self._context)
        llama.llama_model_free(self._model)

    def _step(self, chunks: dict[int, Sequence[int]]) -> dict[int, int]:
        """Appends tokens to streams, and gives each one's likeliest next token."""
        batch, row, last_rows = self._batch, 0, {}
        for stream, tokens in chunks.items():
            for token in tokens:
                batch.token[row], batch.pos[row] = token, self._lengths[stream]
                batch.n_seq_id[row], batch.seq_id[row][0], batch.logits[row] = 1, stream, False
                self._lengths[stream] += 1
                row += 1
            batch.logits[row - 1], last_rows[stream] = True, row - 1
        batch.n_tokens = row
        if llama.llama_decode(self._context, batch) != 0:
            raise RuntimeError("llama_decode failed")
        logits = {s: llama.llama_get_logits_ith(self._context, r) for s, r in last_rows.items()}
        return {
            stream: int(np.ctypeslib.as_array(pointer, (self._vocabulary,)).argmax())
            for stream, pointer in logits.items()
        }

    def truncate(self, length: int) -> None:
        for stream in range(len(self._lengths)):
            llama.llama_memory_seq_rm(self._memory, stream, length, -1)
            self._lengths[stream] = length

    def prefill_rate(self, tokens: Sequence[int]) -> float:
        start = time.perf_counter()
        for first in range(0, len(tokens), _STEP):
            self._step({0: tokens[first : first + _STEP]})
        return len(tokens) / (time.perf_counter() - start)

    def decode(self, prompts: Sequence[Sequence[int]], steps: int) -> tuple[float, list[int]]:
        """Tokens a second over all the streams, and the first stream's tokens."""
        latest = {stream: self._step({stream: each})[stream] for stream, each in enumerate(prompts)}
        answer, start = [latest[0]], time.perf_counter()
        for _ in range(steps):
            latest = self._step({stream: [token] for stream, token in latest.items()})
            answer.append(latest[0])
        return steps * len(prompts) / (time.perf_counter() - start), answer

    def stretch(self, length: int) -> None:
        """Doubles the cache until it has `length` tokens. Its speed does not depend on which."""
        while (filled := self._lengths[0]) < length:
            size = llama.llama_state_seq_get_size(self._context, 0)
            state = (ctypes.c_uint8 * size)()
            llama.llama_state_seq_get_data(self._context, state, size, 0)
            if llama.llama_state_seq_set_data(self._context, state, size, 1) == 0:
                raise RuntimeError("the peer's cache could not be copied")
            llama.llama_memory_seq_add(self._memory, 1, -1, -1, filled)
            llama.llama_memory_seq_cp(self._memory, 1, 0, -1, -1)
            llama.llama_memory_seq_rm(self._memory, 1, -1, -1)
            self._lengths[0] *= 2
        self._step({0: [1]})  # Applies the shifts.
        self.truncate(length)
