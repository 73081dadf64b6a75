"""Models that read only some of their KV or their experts, against themselves reading all."""

import random
from argparse import Namespace
from collections.abc import Mapping, Sequence
from contextlib import ExitStack
from typing import Any

from bench.inputs import K, Model
from bench.report import Figures, warn_unless_idle
from bench.server import Server
from bench.shapes import random_server
from bench.streams import decode_rate

# The real model's KV heads, indexer and routing. With a single layer, the server's own work for
# a token would be half of a step.
_MINIMAX: dict[str, Any] = {
    "model_type": "minimax_m3_vl_text",
    "vocab_size": 1024,
    "bos_token_id": 0,
    "eos_token_id": 1,
    "max_position_embeddings": 512 * K,
    "hidden_size": 384,
    "num_hidden_layers": 3,
    "layer_types": ["indexed_attention"] * 3,
    "mlp_layer_types": ["sparse"] * 3,
    "num_attention_heads": 8,
    "num_key_value_heads": 4,
    "head_dim": 64,
    "partial_rotary_factor": 0.5,
    "index_n_heads": 4,
    "index_head_dim": 64,
    "index_block_size": 128,
    "index_topk_blocks": 16,
    "index_local_blocks": 1,
    "num_local_experts": 128,
    "num_experts_per_tok": 4,
    "intermediate_size": 192,
    "shared_intermediate_size": 192,
    "dense_intermediate_size": 768,
}

# Its experts take 805 MB, and a token uses a sixteenth of them, as in Qwen3-30B-A3B.
_QWEN: dict[str, Any] = {
    "model_type": "qwen3_moe",
    "vocab_size": 1024,
    "max_position_embeddings": 4 * K,
    "hidden_size": 1024,
    "num_hidden_layers": 8,
    "num_attention_heads": 8,
    "num_key_value_heads": 2,
    "head_dim": 128,
    "num_experts": 32,
    "num_experts_per_tok": 2,
    "norm_topk_prob": True,
    "moe_intermediate_size": 512,
    "intermediate_size": 3072,
}


def _race(
    figures: Figures,
    work: str,
    servers: Mapping[str, Server],
    prompt: Sequence[int],
    steps: int,
    rounds: int,
) -> None:
    """Samples, since a greedy random model loops, and would find all that it reads in a cache."""
    for turn in range(rounds):
        for name, server in servers.items():
            answer = server.complete(prompt, steps + 1, temperature=1, seed=turn)
            figures.add_rate(work, name, decode_rate([answer]))
    some, every = (figures.rate(work, name) for name in servers)
    warn_unless_idle()
    figures.add(f"{work}, speed-up", some / every)


def run(_: Model, options: Namespace) -> None:
    figures, length = Figures("sparse", "minimax-m3"), options.length or 64 * K
    config, longest = _MINIMAX, length + K
    prompt = random.Random(0).choices(range(config["vocab_size"]), k=length + 1)
    dense = length * 4 * config["head_dim"] * config["num_key_value_heads"]
    dense *= config["num_hidden_layers"]
    flags = {"threads": options.threads, "max_context": longest}
    with ExitStack() as stack:
        sparse = stack.enter_context(random_server(config, **flags))
        # With room for all its KV on the device, so that it pays for no fetching.
        every_block = config | {"index_topk_blocks": longest // config["index_block_size"]}
        full = stack.enter_context(random_server(every_block, device_kv="2GiB", **flags))
        servers = {f"top {config['index_topk_blocks']} blocks": sparse, "every block": full}
        for name, server in servers.items():
            seconds = server.complete(prompt, 1).first_token_seconds
            figures.add(f"first token from cold, seconds: {name}", seconds)
            figures.print()
        _race(figures, f"decoding at {length // K}k", servers, prompt, 256, options.rounds)
        device = sparse.metric("kv_bytes", "device")
    figures.add("device KV with index keys, MB", device / 1e6)
    figures.add("dense K and V, MB", dense / 1e6)
    figures.add("device KV, share of the dense size", device / dense)
    figures.print()


def _step_bytes(config: Mapping[str, Any], experts: int) -> int:
    """Of a Qwen3-MoE's matrices, if a step reads so many experts."""
    heads = config["num_attention_heads"] + config["num_key_value_heads"]
    rows = 2 * heads * config["head_dim"] + config["num_experts"]
    rows += 3 * experts * config["moe_intermediate_size"]
    return int(
        2 * config["hidden_size"] * (config["num_hidden_layers"] * rows + config["vocab_size"])
    )


def run_experts(_: Model, options: Namespace) -> None:
    figures, prompt = Figures("experts", "qwen3-moe"), list(range(8))
    used, total = _QWEN["num_experts_per_tok"], _QWEN["num_experts"]
    with ExitStack() as stack:
        servers = {}
        for count in (used, total):
            name, config = f"{count} of {total} experts", _QWEN | {"num_experts_per_tok": count}
            servers[name] = stack.enter_context(random_server(config, threads=options.threads))
            figures.add(f"weights that a step uses, MB: {name}", _step_bytes(_QWEN, count) / 1e6)
        _race(figures, "one stream", servers, prompt, 48, options.rounds)
    figures.add("ratio of the weights used", _step_bytes(_QWEN, total) / _step_bytes(_QWEN, used))
    figures.print()
