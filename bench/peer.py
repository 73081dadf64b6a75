"""llama.cpp, called in-process: it pays for no server, which Longleaf does."""

import ctypes
import time
from collections.abc import Mapping, Sequence
from contextlib import ExitStack
from pathlib import Path
from typing import Self

import llama_cpp as llama
import numpy as np

from bench.gguf_files import gguf_file
from bench.inputs import K, Model

DEEP_STEPS = 6  # Enough to time where a step takes a good part of a second.
_STEP = 512
_SILENCE = llama.llama_log_callback(lambda *_: None)


class Peer:
    """`rope` sets fields of llama_context_params. All but decoding works on the first stream."""

    def __init__(
        self,
        model: Model,
        threads: int,
        flash: bool,
        context: int = K,
        streams: int = 1,
        kind: str = "bf16",
        rope: Mapping[str, float] | None = None,
    ) -> None:
        llama.llama_log_set(_SILENCE, None)
        llama.llama_backend_init()
        self._vocabulary = model.config["vocab_size"]
        self._model = llama.llama_model_load_from_file(
            bytes(gguf_file(model, kind)), llama.llama_model_default_params()
        )
        options = llama.llama_context_default_params()
        options.n_ctx = context * streams
        options.n_seq_max = max(2, streams)
        options.kv_unified = streams == 1  # For `stretch`; otherwise a cache for each is faster.
        options.n_threads = options.n_threads_batch = threads
        options.flash_attn_type = int(flash)
        for name, value in (rope or {}).items():
            setattr(options, name, value)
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

    @property
    def length(self) -> int:
        return self._lengths[0]

    def _step(self, chunks: Mapping[int, Sequence[int]], outputs: int = 1) -> np.ndarray:
        """Appends tokens to streams, and lends the logits of each one's last `outputs` tokens."""
        batch, row = self._batch, 0
        for stream, tokens in chunks.items():
            for index, token in enumerate(tokens):
                batch.token[row], batch.pos[row] = token, self._lengths[stream] + index
                batch.n_seq_id[row], batch.seq_id[row][0] = 1, stream
                batch.logits[row] = index >= len(tokens) - outputs
                row += 1
            self._lengths[stream] += len(tokens)
        batch.n_tokens = row
        if llama.llama_decode(self._context, batch) != 0:
            raise RuntimeError("llama_decode failed")
        shape = (len(chunks) * outputs, self._vocabulary)
        return np.ctypeslib.as_array(llama.llama_get_logits(self._context), shape)

    def logits(self, tokens: Sequence[int], outputs: int = 1) -> np.ndarray:
        return self._step({0: tokens}, outputs).copy()

    def read(self, tokens: Sequence[int]) -> None:
        for first in range(0, len(tokens), _STEP):
            self._step({0: tokens[first : first + _STEP]})

    def read_at(self, position: int, tokens: Sequence[int]) -> None:
        """Leaves a gap. A batch may not, so the first token is moved after it is read."""
        gap = position - self.length
        self.read(tokens[:1])
        llama.llama_memory_seq_add(self._memory, 0, self.length - 1, -1, gap)
        self._lengths[0] += gap
        self.read(tokens[1:])

    def truncate(self, length: int) -> None:
        for stream in range(len(self._lengths)):
            llama.llama_memory_seq_rm(self._memory, stream, length, -1)
            self._lengths[stream] = length

    def prefill_rate(self, tokens: Sequence[int]) -> float:
        start = time.perf_counter()
        self.read(tokens)
        return len(tokens) / (time.perf_counter() - start)

    def decode_rate(self, prompts: Sequence[Sequence[int]], steps: int) -> float:
        """Greedy tokens a second over all the streams."""
        latest = [int(self._step({s: each}).argmax()) for s, each in enumerate(prompts)]
        start = time.perf_counter()
        for _ in range(steps):
            latest = self._step({s: [token] for s, token in enumerate(latest)}).argmax(1).tolist()
        return steps * len(prompts) / (time.perf_counter() - start)

    def save(self, path: Path) -> None:
        no_tokens = (llama.llama_token * 0)()
        if llama.llama_state_seq_save_file(self._context, bytes(path), 0, no_tokens, 0) == 0:
            raise RuntimeError(f"the peer's cache could not be written to {path}")

    def load(self, path: Path) -> None:
        no_tokens, count = (llama.llama_token * 0)(), ctypes.byref(ctypes.c_size_t())
        if llama.llama_state_seq_load_file(self._context, bytes(path), 0, no_tokens, 0, count) == 0:
            raise RuntimeError(f"the peer's cache could not be read; delete {path}")
        self._lengths[0] = llama.llama_memory_seq_pos_max(self._memory, 0) + 1

    def stretch(self, length: int) -> None:
        """Doubles the cache until it has `length` tokens. Its speed does not depend on which."""
        while (filled := self.length) < length:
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


def open_peers(
    stack: ExitStack,
    model: Model,
    threads: int,
    context: int = K,
    streams: int = 1,
    kind: str = "bf16",
) -> dict[str, Peer]:
    """One for each setting, since which is the faster depends on the work."""
    return {
        f"llama.cpp, flash attention {'on' if flash else 'off'}": stack.enter_context(
            Peer(model, threads, flash, context, streams, kind)
        )
        for flash in (True, False)
    }


def open_deep_peers(stack: ExitStack, model: Model, threads: int, length: int) -> dict[str, Peer]:
    """Their caches are filled by copying, so they are good for timing alone."""
    peers = open_peers(stack, model, threads, length + K)
    for peer in peers.values():
        peer.read(model.text(64, 0))
        peer.stretch(length)
    return peers
