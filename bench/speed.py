"""Short contexts beside llama.cpp, and against the machine's limits."""

import json
import subprocess
from argparse import Namespace
from contextlib import ExitStack

from bench.inputs import Model
from bench.peer import Peer
from bench.report import Figures
from bench.server import BUILD, Server, decode_rate

PREFILL, ONE, MANY = "prefill of 512, tokens/s", "one stream, tokens/s", "16 streams, tokens/s"


def _prefill_flops(model: Model, tokens: int) -> float:
    """For each token. Only the last one needs logits, and attention is causal."""
    config = model.config
    weights = model.weight_bytes / 2 - config["vocab_size"] * config["hidden_size"]
    return float(2 * weights + 2 * tokens * config["hidden_size"] * config["num_hidden_layers"])


def run(model: Model, options: Namespace) -> None:
    figures, threads = Figures(), options.threads
    with ExitStack() as stack:
        ours = stack.enter_context(Server(model.folder, threads=threads))
        figures.add("ready, seconds", ours.ready_seconds)
        ours.complete(model.text(512, 0), 8)
        figures.add("resident after a prompt, MB", ours.resident_bytes() / 1e6)
        figures.add("weights, MB", model.weight_bytes / 1e6)
        figures.add("KV in use, MB", ours.metric("kv_bytes") / 1e6)
        ranks = stack.enter_context(Server(model.folder, tp=threads, threads=1))
        peers = {
            f"llama.cpp, flash attention {'on' if flash else 'off'}": (
                stack.enter_context(Peer(model, threads, flash)),
                stack.enter_context(Peer(model, threads, flash, context=256, streams=16)),
            )
            for flash in (True, False)
        }
        for turn in range(options.rounds + 1):
            kept = figures if turn > 0 else Figures()  # The first turn warms everything up.
            limits = json.loads(
                subprocess.check_output([BUILD / "bench/machine_limits", str(threads)])
            )
            kept.add("read bandwidth, GB/s", limits["bytes_per_second"] / 1e9)
            kept.add("arithmetic peak, GFLOP/s", limits["flops"] / 1e9)
            prompt = [turn + 100, *model.text(511, turn)]
            shorts = [model.text(16, 16 * turn + stream) for stream in range(16)]
            for name, server in (("Longleaf", ours), (f"{threads} ranks of one thread", ranks)):
                kept.add(f"{PREFILL}: {name}", 512 / server.complete(prompt, 1).first_token_seconds)
                answer = server.complete(shorts[0], 129)
                kept.add(f"{ONE}: {name}", decode_rate([answer]))
            kept.add(f"{MANY}: Longleaf", decode_rate(ours.complete_all(shorts, 64)))
            for name, (single, batched) in peers.items():
                single.truncate(0)
                kept.add(f"{PREFILL}: {name}", single.prefill_rate(prompt))
                single.truncate(0)
                rate, tokens = single.decode(shorts[:1], 128)
                kept.add(f"{ONE}: {name}", rate)
                kept.add("the peer's first token is ours", tokens[0] == answer.tokens[0])
                batched.truncate(0)
                kept.add(f"{MANY}: {name}", batched.decode(shorts, 32)[0])

    rates = {work: figures.median(f"{work}: Longleaf") for work in (PREFILL, ONE, MANY)}
    for work, rate in rates.items():
        peer = figures.best_of(f"{work}: llama.cpp")
        figures.add(f"{work.split(',')[0]}, times llama.cpp's better setting", rate / peer)
    read = rates[ONE] * model.weight_bytes / 1e9
    figures.add("one stream, share of bandwidth", read / figures.median("read bandwidth, GB/s"))
    computed = rates[PREFILL] * _prefill_flops(model, 512) / 1e9
    figures.add("prefill, share of peak", computed / figures.median("arithmetic peak, GFLOP/s"))
    figures.print()
