"""Retrieval attention as the context grows, beside llama.cpp's dense attention at 32k."""

import os
import random
import tempfile
import time
from argparse import Namespace
from contextlib import ExitStack
from pathlib import Path

from bench.inputs import K, Model
from bench.peer import DEEP_STEPS, open_deep_peers
from bench.report import Figures
from bench.server import Server
from bench.shapes import random_server
from bench.streams import decode_rate


def _measure_peer(model: Model, options: Namespace, figures: Figures) -> None:
    with ExitStack() as stack:
        for name, peer in open_deep_peers(stack, model, options.threads, 32 * K).items():
            figures.add_rate("prefill at 32k", name, peer.prefill_rate(model.text(512, 1)))
            for _ in range(options.rounds):
                figures.add_rate("decoding at 32k", name, peer.decode_rate([[1]], DEEP_STEPS))


def _measure_decoding(server: Server, prompt: list[int], seed: int, figures: Figures) -> None:
    """Samples, since greedy text from a small model loops and would flatter the cache."""
    names = ("kv_fetch_hits_total", "kv_fetch_misses_total", "kv_moved_bytes_total")
    label = {"kv_moved_bytes_total": "device"}
    server.complete(prompt, 1)  # What the prompt fetches is not decoding's.
    before = [server.metric(name, label.get(name, "")) for name in names]
    answer = server.complete(prompt, 128, temperature=0.8, seed=seed)
    after = [server.metric(name, label.get(name, "")) for name in names]
    hits, misses, fetched = (new - old for new, old in zip(after, before, strict=True))
    at = f"at {len(prompt) // K}k"
    figures.add_rate(f"decoding {at}", "Longleaf", decode_rate([answer]))
    figures.add(f"first token on a repeat {at}, seconds", answer.first_token_seconds)
    figures.add(f"hit rate {at}", hits / max(1, hits + misses))
    figures.add(f"fetched for each token {at}, KB", fetched / 128e3)


def run(model: Model, options: Namespace) -> None:
    figures = Figures("long", model.name)
    text = model.text(128 * K + 512, 0)
    flags = {"threads": options.threads, "attention": "retrieval", "max_context": 129 * K}
    flags["attention_modes"] = "retrieval"  # No room is kept for skimming's window.
    with Server(model.folder, **flags) as server:
        cold = 0.0
        for length in (8 * K, 32 * K, 128 * K):
            at = f"at {length // K}k"
            cold += server.complete(text[: length + 1], 1).first_token_seconds
            figures.add(f"first token from cold {at}, seconds", cold)
            figures.add(f"device KV {at}, MB", server.metric("kv_bytes", "device") / 1e6)
            figures.add(f"dense KV {at}, MB", length * model.kv_bytes_per_token / 1e6)
            seconds = server.complete(text[: length + 512], 1).first_token_seconds
            figures.add_rate(f"prefill {at}", "Longleaf", 512 / seconds)
            cold += seconds
            figures.print()
        # By turns, so that the lengths meet the same moods of the machine.
        for seed in range(options.rounds):
            for length in (8 * K, 32 * K, 128 * K):
                _measure_decoding(server, text[: length + 1], seed, figures)
    figures.print()
    _measure_peer(model, options, figures)

    figures.compare("prefill at 32k")
    figures.compare("decoding at 32k")
    short, long = (figures.rate(f"decoding at {n}k") for n in (8, 128))
    figures.add("decoding at 128k, share of that at 8k", long / short)
    figures.print()


def run_skim(model: Model, options: Namespace) -> None:
    """One document is skimmed to 32k and on to 128k, and is asked questions at each length."""
    figures = Figures("skim", model.name)
    text = model.text(128 * K, 0)
    flags = {"threads": options.threads, "attention": "skim", "max_context": 129 * K}
    with Server(model.folder, **flags) as server:
        seconds = {0: 0.0}
        for before, length in ((0, 32 * K), (32 * K, 128 * K)):
            at = f"at {length // K}k"
            fetched = server.metric("kv_fetch_misses_total")
            start = time.perf_counter()
            server.read(text[:length])
            seconds[length] = seconds[before] + time.perf_counter() - start
            figures.add(f"reading {at}, seconds", seconds[length])
            figures.add(f"slices fetched {at}", server.metric("kv_fetch_misses_total") - fetched)
            for turn in range(options.rounds):
                # Questions of one length would share their tails.
                question = model.encode(
                    "\n\nIn short, what is this" + " very" * turn + " text about?"
                )
                answer = server.complete(text[:length] + question, 1)
                figures.add(f"first token of a question {at}, seconds", answer.first_token_seconds)
            figures.print()
    figures.add("reading 128k, in times 32k", seconds[128 * K] / seconds[32 * K])
    figures.print()


def run_restore(model: Model, options: Namespace) -> None:
    """A stored context of 32k tokens, on a new server whose files are not in the page cache."""
    figures = Figures("restore", model.name)
    question = model.encode("In short,")
    with tempfile.TemporaryDirectory() as folder:
        document = Path(folder, "document.txt")
        document.write_text(model.decode(model.text(32 * K, 0)))
        flags = {"threads": options.threads, "attention": "retrieval", "max_context": 33 * K}
        with Server(model.folder, context_dir=folder, **flags) as server:
            start = time.perf_counter()
            server.context("create", "report", "--prompt-file", str(document))
            figures.add("reading it, seconds", time.perf_counter() - start)
            server.context("save", "report")
            wanted = server.complete(question, 8, context="report")
        for _ in range(options.rounds):
            for path in Path(folder).rglob("*.kv"):
                with path.open("rb") as file:
                    os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)
            with Server(model.folder, context_dir=folder, **flags) as server:
                answer = server.complete(question, 8, context="report")
                assert answer.tokens == wanted.tokens, "the restored context gave another answer"
                figures.add("first token from the disk, seconds", answer.first_token_seconds)
    figures.print()


def run_million(_: Model, options: Namespace) -> None:
    """With no block to choose from, a step does all its other work, so the rest is selection."""
    config = {"model_type": "llama", "vocab_size": 256, "hidden_size": 128, "num_hidden_layers": 1}
    config |= {"intermediate_size": 384, "num_attention_heads": 2, "num_key_value_heads": 1}
    config |= {"max_position_embeddings": 8 * K}
    tokens = list(random.Random(0).randbytes(K * K))
    flags = {"threads": options.threads, "attention": "retrieval", "max_context": K * K + K}
    for name, change in (("default", {}), ("window only", {"retrieve": 0, "window": K})):
        with random_server(config, **flags, **change) as server:
            seconds = 0.0
            for length in range(256 * K, K * K + 1, 256 * K):
                seconds += server.complete(tokens[:length], 1).first_token_seconds
                device, host = (server.metric("kv_bytes", t) / 1e6 for t in ("device", "host"))
                resident = server.resident_bytes() / 1e6
                print(
                    f"{name}, {length // K}k tokens: {seconds:.1f} s; {device:.0f} MB of KV on "
                    f"the device and {host:.0f} on the host; {resident:.0f} MB resident",
                    flush=True,
                )
