"""How well llama.cpp quotes from a document that is longer than the model was trained for.

Its dense read of the document is slow, so every stage is cached, and a read that was interrupted
goes on from where it was last saved.
"""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import llama_cpp as llama
import numpy as np

from bench import cache
from bench.inputs import K, Model
from bench.passages import CUE, PASSAGE, Passage
from bench.peer import Peer

_LEAD_IN = 32
_SAVE_EVERY = 2 * K

Rope = Mapping[str, float]


def _scalings(model: Model, length: int) -> dict[str, Rope]:
    factor = length / model.trained_length
    if factor <= 1:
        return {"no scaling": {}}
    scale = {"rope_freq_scale": 1 / factor}
    return {
        "no scaling": {},
        "linear": scale | {"rope_scaling_type": llama.LLAMA_ROPE_SCALING_TYPE_LINEAR},
        "YaRN": scale | {"rope_scaling_type": llama.LLAMA_ROPE_SCALING_TYPE_YARN},
    } | {
        f"base times {times:g}": {"rope_freq_base": model.config["rope_theta"] * times}
        for times in (2 * factor, 4 * factor, 8 * factor)
    }


def _answer(peer: Peer, passage: Passage) -> list[int]:
    """The likeliest token at each place. Up to the first that is wrong, this is greedy decoding."""
    length = peer.length
    logits = peer.logits(passage.prompt + passage.tokens[:-1], PASSAGE)
    peer.truncate(length)
    return [int(token) for token in logits.argmax(axis=1)]


def _trial(
    model: Model, threads: int, rope: Rope, document: list[int], passages: Sequence[Passage]
) -> float:
    """The share of tokens foreseen when only the passages are read, at their true positions."""
    with Peer(model, threads, flash=True, context=2 * K, rope=rope) as peer:
        peer.read(document[:_LEAD_IN])
        spans = [(each.start - _LEAD_IN, each.start + CUE + PASSAGE) for each in passages]
        for start, end in [*spans, (len(document) - _LEAD_IN, len(document))]:
            if tokens := document[max(start, peer.length) : end]:
                peer.read_at(end - len(tokens), tokens)
        return float(np.mean([np.equal(_answer(peer, each), each.tokens) for each in passages]))


def _read_and_answer(
    model: Model, threads: int, rope: Rope, document: list[int], passages: Sequence[Passage]
) -> list[list[int]]:
    state = cache.path_for("peer.state", model.folder, llama.__version__, rope, document)
    with Peer(model, threads, flash=True, context=len(document) + K, rope=rope) as peer:
        if state.exists():
            peer.load(state)
        while peer.length < len(document):
            print(f"llama.cpp has read {peer.length} of {len(document)} tokens", flush=True)
            peer.read(document[peer.length :][:_SAVE_EVERY])
            cache.replace(state, peer.save)
        return [_answer(peer, each) for each in passages]


def peer_answers(
    model: Model, threads: int, length: int, document: list[int], passages: Sequence[Passage]
) -> tuple[str, list[list[int]]]:
    """The rope scaling that does best in a short trial, and the answers under it."""
    scalings = _scalings(model, length)

    def run_once(stage: Callable[..., object], name: str) -> Any:
        inputs = (scalings[name], document, passages)
        path = cache.path_for(f"peer{stage.__name__}.json", model.folder, llama.__version__, inputs)
        return cache.computed_once(path, lambda: stage(model, threads, *inputs))

    shares = {}
    for name in scalings:
        shares[name] = run_once(_trial, name)
        print(f"llama.cpp on the passages alone, {name}: {shares[name]:.1%} foreseen", flush=True)
    best = max(shares, key=shares.__getitem__)
    return best, run_once(_read_and_answer, best)
