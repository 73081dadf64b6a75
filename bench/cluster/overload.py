"""Goodput at ten times the load that a server can take, against its peak."""

import json
from typing import Any

from support import processes
from support.processes import Launcher, Server

# Large enough that the model, and not the calls around it, sets the peak.
CONFIG = {
    "model_type": "llama",
    "vocab_size": 8192,
    "hidden_size": 512,
    "intermediate_size": 1536,
    "num_hidden_layers": 8,
    "num_attention_heads": 8,
    "num_key_value_heads": 4,
    "max_position_embeddings": 2048,
    "rms_norm_eps": 1e-5,
}
RUNNING = 16
SECONDS = 6


def load(server: Server, **flags: object) -> Any:
    sizes = {"prompt_tokens": 32, "output_tokens": 16}
    done = processes.run("bench", server=server.address, json=True, **sizes, **flags)
    if done.returncode:
        raise RuntimeError(done.stderr)
    return json.loads(done.stdout)


def run(launcher: Launcher) -> None:
    model = launcher.folder / "overload"
    model.mkdir()
    (model / "config.json").write_text(json.dumps(CONFIG))
    limits = {"max_running": RUNNING, "max_queue": 2 * RUNNING, "device_kv": "64MiB", "host_kv": 0}
    server = launcher.serve(model, random_weights=True, draft="none", **limits)
    warm = load(server, concurrency=RUNNING, requests=2 * RUNNING)["requests_per_second"]
    runs = {
        f"{clients} clients": load(server, concurrency=clients, requests=int(warm * SECONDS * 0.7))
        for clients in (RUNNING, 2 * RUNNING)
    }
    peak = max(each["requests_per_second"] for each in runs.values())
    rate = 10 * peak
    runs[f"{rate:.0f} arrivals a second"] = load(server, rate=rate, requests=int(rate * SECONDS))
    print(
        "| Load | Answers a second | Of the peak | Median latency | Failed |\n" + "|---" * 5 + "|"
    )
    for name, result in runs.items():
        goodput, latency = result["requests_per_second"], result["latency_ms"]["request"]["p50"]
        figures = f"{goodput:.1f} | {goodput / peak:.0%} | {latency:.0f} ms"
        print(f"| {name} | {figures} | {result['failures']} |")
