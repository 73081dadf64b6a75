"""What int8 weights and KV cost in perplexity, and the room that int8 KV gains."""

from argparse import Namespace

from bench.inputs import K, Model
from bench.report import Figures
from bench.server import Server, plan

_WEIGHTS, _KV = {"quantize": "int8"}, {"kv_dtype": "int8"}
_SETTINGS: dict[str, dict[str, str]] = {
    "bf16": {},
    "int8 weights": _WEIGHTS,
    "int8 KV": _KV,
    "int8 weights and KV": _WEIGHTS | _KV,
}
_HOST_KV = "4GiB"


def run(model: Model, options: Namespace) -> None:
    figures, text = Figures("int8", model.name), model.text(options.length or 4 * K, 0)
    tiers = {"attention": "retrieval", "max_context": K * K, "host_kv": _HOST_KV}
    held = f"longest sequence with {_HOST_KV} of host KV"
    for name, flags in _SETTINGS.items():
        with Server(model.folder, threads=options.threads, **flags) as server:
            figures.add(f"perplexity: {name}", server.perplexity(text))
        sizing = plan(model.folder, host_memory="64GiB", **tiers, **flags)
        figures.add(f"{held}: {name}", sizing["longest_sequence"])
        for figure in ("perplexity", held) if flags else ():
            ratio = figures.median(f"{figure}: {name}") / figures.median(f"{figure}: bf16")
            figures.add(f"{figure}, times bf16's: {name}", ratio)
        figures.print()
