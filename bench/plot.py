"""Draws the ratios against llama.cpp that the other suites last saved."""

import json
import sys
from argparse import Namespace

import matplotlib.pyplot as plt

from bench.inputs import Model
from bench.report import SAVED

_SUITES = ("speed", "dense", "quote")


def run(model: Model, options: Namespace) -> None:
    ratios: dict[str, float] = {}
    for suite in _SUITES:
        if (path := SAVED / f"{suite}-{model.name}.json").exists():
            ratios |= json.loads(path.read_text())["times llama.cpp"]
        else:
            print(f"`{suite}` is left out: it has saved no figures for {model.name}")
    if not ratios:
        sys.exit(f"There is nothing to plot in {SAVED}")

    figure, axes = plt.subplots(figsize=(8, 1.1 + 0.36 * len(ratios)), layout="tight")
    # On a logarithmic axis a bar grows from 1, so a loss points left.
    labels = [work[0].upper() + work[1:] for work in ratios]
    colours = ["#2e7d4f" if ratio >= 1 else "#b5533c" for ratio in ratios.values()]
    axes.barh(labels, [ratio - 1 for ratio in ratios.values()], 0.62, left=1, color=colours)
    for row, ratio in enumerate(ratios.values()):
        text = f"{ratio:.{2 if ratio < 10 else 0}f}×"
        axes.annotate(text, (max(ratio, 1), row), (5, 0), textcoords="offset points", va="center")
    axes.axvline(1, color="black", linewidth=1)
    low, high = min(1, *ratios.values()) / 1.15, max(1, *ratios.values()) * 1.5
    ticks = [tick for tick in (0.2, 0.5, 1, 2, 5, 10, 20, 50, 100, 200) if low <= tick <= high]
    axes.set(xscale="log", xlim=(low, high))
    axes.set_xlabel(f"Tokens a second, times llama.cpp's ({model.name}; log scale)")
    axes.set_xticks(ticks, [f"{tick:g}" for tick in ticks])
    axes.minorticks_off()
    axes.invert_yaxis()
    axes.tick_params(left=False)
    axes.spines[["top", "right", "left"]].set_visible(False)
    path = options.plot or SAVED / "ratios.png"
    figure.savefig(path, dpi=110)
    print(path)
