"""What retrieval and skimming cost in right answers, against dense attention."""

from argparse import Namespace
from contextlib import ExitStack
from itertools import pairwise

from bench.inputs import K, Model
from bench.needles import FIRST_SEED, Marks, ask_about_document, tally
from bench.server import Server

# By length. A document has 38 questions.
DOCUMENTS = {8 * K: 14, 32 * K: 4}


def _compare(model: Model, length: int, documents: int, threads: int) -> None:
    modes = ["dense"] * (length <= model.trained_length) + ["retrieval", "skim"]
    marks: dict[str, Marks] = {mode: [] for mode in modes}
    with ExitStack() as stack:
        servers = {
            mode: stack.enter_context(
                Server(model.folder, threads=threads, max_context=length, attention=mode)
            )
            for mode in modes
        }
        for count, seed in enumerate(range(FIRST_SEED, FIRST_SEED + documents), 1):
            for mode, server in servers.items():
                marks[mode] += ask_about_document(server, model, length, seed)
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
        _compare(model, length, options.documents or DOCUMENTS.get(length, 1), options.threads)
