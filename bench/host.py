"""A token's time on the host, as the context grows."""

import random
from argparse import Namespace

from bench.inputs import K, Model
from bench.report import Figures
from bench.server import Server
from bench.shapes import random_server

TOKENS = 4000
# So small, and with so short a window, that the host's own work is a large part of a step.
CONFIG = {
    "model_type": "mistral",
    "vocab_size": 256,
    "hidden_size": 128,
    "intermediate_size": 384,
    "num_hidden_layers": 1,
    "num_attention_heads": 2,
    "num_key_value_heads": 1,
    "sliding_window": 64,
    "max_position_embeddings": K * K,
}
HOST_PHASES = ("schedule", "draft", "plan", "settle")


def _seconds(server: Server, prompt: list[int], tokens: int, seed: int) -> list[float]:
    """Of the engine's thread for one answer: in the host's phases, and in all."""

    def read() -> list[float]:
        name = "step_phase_seconds_total"
        return [sum(server.metric(name, phase) for phase in HOST_PHASES), server.metric(name)]

    before = read()
    server.complete(prompt, tokens, temperature=1, seed=seed)
    return [new - old for new, old in zip(read(), before, strict=True)]


def run(_: Model, options: Namespace) -> None:
    figures = Figures("host", "tiny")
    text = list(random.Random(0).randbytes(500 * K))
    lengths = (2 * K, 500 * K)
    with random_server(CONFIG, threads=1, device_kv="1GiB") as server:
        server.complete(text, 1)
        for seed in range(options.rounds):
            for length in lengths:
                # Finding the prompt in the cache is the request's cost, and not a token's.
                start = _seconds(server, text[:length], 1, seed)
                whole = _seconds(server, text[:length], 1 + TOKENS, seed)
                for name, more, less in zip(("host", "whole step"), whole, start, strict=True):
                    figures.add(f"{name} at {length // K}k, us", 1e6 * (more - less) / TOKENS)
    for name in ("host", "whole step"):
        short, long = (figures.median(f"{name} at {length // K}k, us") for length in lengths)
        figures.add(f"{name} at 500k, times that at 2k", long / short)
    figures.print()
