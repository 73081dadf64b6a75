"""What retrieval and skimming cost in right answers, against dense attention."""

from argparse import Namespace
from itertools import pairwise

from bench.inputs import K, Model
from bench.needles import FIRST_SEED, Marks, ask_about_document, tally
from bench.server import Server

DOCUMENTS = {8 * K: 13, 32 * K: 4}  # By length.
UPDATES = 8  # Which makes 40 questions for each document.


def _compare(model: Model, length: int, options: Namespace) -> None:
    modes = ["dense"] * (length <= model.trained_length) + ["retrieval", "skim"]
    documents = options.documents or DOCUMENTS.get(length, 1)
    marks: dict[str, Marks] = {mode: [] for mode in modes}
    for mode in modes:
        flags = {"threads": options.threads, "max_context": length, "attention": mode}
        if mode == "skim" and options.skim_window:
            flags["skim_window"] = options.skim_window
        with Server(model.folder, **flags) as server:
            for count, seed in enumerate(range(FIRST_SEED, FIRST_SEED + documents), 1):
                marks[mode] += ask_about_document(server, model, length, seed, UPDATES)
                line = f"{length // K}k, {count} of {documents}, {mode}: {tally(marks[mode])}"
                print(line, flush=True)
    # The modes met the same questions, so only those that they answer differently tell them apart.
    for first, second in pairwise(modes):
        pairs = [(a, b) for (_, a), (_, b) in zip(marks[first], marks[second], strict=True)]
        print(
            f"{length // K}k: right only under {first} {pairs.count((True, False))}, "
            f"only under {second} {pairs.count((False, True))}"
        )


def run(model: Model, options: Namespace) -> None:
    for length in [options.length] if options.length else DOCUMENTS:
        _compare(model, length, options)
