"""Dense decoding deep in a context, beside llama.cpp."""

import json
from argparse import Namespace
from contextlib import ExitStack

from bench.inputs import K, Model
from bench.peer import DEEP_STEPS, open_deep_peers
from bench.report import Figures
from bench.server import Server
from bench.streams import decode_rate


def run(model: Model, options: Namespace) -> None:
    figures, length = Figures("dense", model.name), options.length or 32 * K
    work = f"dense decoding at {length // K}k"
    prompt = model.text(length + 1, 0)
    flags = {"threads": options.threads, "max_context": length + K}
    if (
        factor := (length + K) / model.trained_length
    ) > 1:  # It costs nothing, and lifts the limit.
        flags["rope_scaling"] = json.dumps({"rope_type": "linear", "factor": factor})
    with ExitStack() as stack:
        # The peers come first so that a fault of theirs does not waste the long read.
        peers = open_deep_peers(stack, model, options.threads, length)
        ours = stack.enter_context(Server(model.folder, **flags))
        seconds = ours.complete(prompt, 1).first_token_seconds
        figures.add(f"first token from cold at {length // K}k, seconds", seconds)
        figures.print()
        for _ in range(options.rounds):
            figures.add_rate(work, "Longleaf", decode_rate([ours.complete(prompt, 33)]))
            for name, peer in peers.items():
                figures.add_rate(work, name, peer.decode_rate([[1]], DEEP_STEPS))
        figures.compare(work)
    read = model.step_bytes + length * model.kv_bytes_per_token
    figures.add("weights and KV read, GB/s", figures.rate(work) * read / 1e9)
    figures.print()
