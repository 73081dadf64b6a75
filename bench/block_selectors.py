"""Right answers under each of retrieval's selectors, by the depth of the fact."""

import math
import statistics
from argparse import Namespace
from pathlib import Path

import matplotlib.pyplot as plt

from bench.inputs import Model
from bench.needles import FIRST_SEED, Marks, ask_about_document, tally
from bench.server import Server

DEPTHS = 4
RETRIEVAL: dict[str, object] = {"attention": "retrieval"}


def _methods(trained: int, times: int) -> dict[str, dict[str, object]]:
    """All but dense attention read an eighth of the trained length."""
    methods = {"sketch": RETRIEVAL}
    if times <= 4:
        methods |= {name: RETRIEVAL | {"selector": name} for name in ("bounds", "representatives")}
        methods["window and sinks"] = RETRIEVAL | {"retrieve": 0, "window": trained // 8 - 64}
    if times == 1:
        methods["dense"] = {}
        return methods
    # Far distances end near the trained length.
    return {name: flags | {"far_scale": times + 1} for name, flags in methods.items()}


def _perplexity(server: Server, model: Model, length: int) -> float:
    """Over the later half, where the methods differ."""
    return server.perplexity(model.text(length, FIRST_SEED), length // 2 + 1)


def _plot(results: dict[str, dict[int, Marks]], path: Path) -> None:
    lengths = sorted(results["sketch"])
    figure, panels = plt.subplots(1, len(results), figsize=(11, 2.8), sharey=True, layout="tight")
    for panel, (method, by_length) in zip(panels, results.items(), strict=True):
        shares = [[math.nan] * len(lengths) for _ in range(DEPTHS)]
        for length, marks in by_length.items():
            for row in range(DEPTHS):
                near = [
                    ok
                    for q, ok in marks
                    if int(q.depth * DEPTHS) == row and q.task != "latest-fact"
                ]
                share = shares[row][lengths.index(length)] = statistics.mean(near)
                colour = "white" if share > 0.6 else "black"
                panel.text(
                    lengths.index(length),
                    row,
                    f"{share:.0%}",
                    ha="center",
                    va="center",
                    color=colour,
                )
        panel.imshow(shares, cmap="Greens", vmin=0, vmax=1, aspect="auto")
        panel.set_xticks(range(len(lengths)), [f"{length // 1024}k" for length in lengths])
        panel.set_yticks(
            range(DEPTHS),
            [f"{100 * row // DEPTHS}-{100 * (row + 1) // DEPTHS}%" for row in range(DEPTHS)],
        )
        panel.set(title=method, xlabel="tokens")
    panels[0].set_ylabel("depth of the fact")
    figure.savefig(path, dpi=90)


def run(model: Model, options: Namespace) -> None:
    trained = model.trained_length
    results: dict[str, dict[int, Marks]] = {}
    for times, documents in ((1, 4), (4, 2), (8, 2)):
        length = times * trained
        for method, flags in _methods(trained, times).items():
            if options.method not in (None, method):
                continue
            # The methods that fail inside the trained length get one document past it.
            seeds = range(
                FIRST_SEED, FIRST_SEED + (documents if times == 1 or method == "sketch" else 1)
            )
            with Server(
                model.folder, threads=options.threads, max_context=length, **flags
            ) as server:
                marks = [m for s in seeds for m in ask_about_document(server, model, length, s)]
                line = tally(marks)
                if times == 1 or (times == 4 and method in ("sketch", "window and sinks")):
                    line += f", perplexity {_perplexity(server, model, length):.2f}"
            print(f"{length // 1024}k, {method}: {line}", flush=True)
            results.setdefault(method, {})[length] = marks
    if not results:
        raise SystemExit(f"--method must be one of: {', '.join(_methods(trained, 1))}")
    if options.plot:
        _plot(results, options.plot)
