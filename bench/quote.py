"""Quoting from a long document with retrieval and drafts, beside llama.cpp's plain decoding."""

from argparse import Namespace
from collections.abc import Sequence
from contextlib import ExitStack

from bench.inputs import K, Model
from bench.passages import PASSAGE, Passage, make_passages
from bench.peer import DEEP_STEPS, open_deep_peers
from bench.peer_quotes import peer_answers
from bench.report import Figures
from bench.server import Server
from bench.streams import Completion

_LENGTH = 32 * K


def _rate(answers: Sequence[Completion], counts: Sequence[int]) -> float:
    """Over the first `count` tokens of each answer, less those that its prompt's step gave."""
    spans = [each.arrivals[:count] for each, count in zip(answers, counts, strict=True) if count]
    seconds = sum(times[-1] - times[0] for times in spans)
    return sum(at > times[0] for times in spans for at in times) / seconds if seconds else 0


def _add_accuracy(
    figures: Figures, side: str, passages: Sequence[Passage], answers: Sequence[Sequence[int]]
) -> None:
    counts = [each.count_right(answer) for each, answer in zip(passages, answers, strict=True)]
    print(f"Tokens right of {PASSAGE}, from the earliest passage to the latest: {counts}")
    figures.add(f"share quoted before straying: {side}", sum(counts) / PASSAGE / len(counts))
    figures.print()


def _add_peer_accuracy(model: Model, options: Namespace, figures: Figures) -> None:
    length = options.length or _LENGTH
    document, passages = make_passages(model, length)
    scaling, answers = peer_answers(model, options.threads, length, document, passages)
    _add_accuracy(figures, f"llama.cpp, {scaling}", passages, answers)


def run(model: Model, options: Namespace) -> None:
    figures, length = Figures("quote", model.name), options.length or _LENGTH
    work = f"quoting at {length // K}k"
    document, passages = make_passages(model, length)
    flags = {"attention": "retrieval", "draft": "suffix", "max_context": length}
    with ExitStack() as stack:
        peers = open_deep_peers(stack, model, options.threads, length)
        ours = stack.enter_context(Server(model.folder, threads=options.threads, **flags))
        figures.add("reading the document, seconds", ours.complete(document, 1).first_token_seconds)
        figures.print()
        for _ in range(options.rounds):
            answers = [ours.complete(document + each.prompt, PASSAGE) for each in passages]
            # An answer that has strayed may loop, which would flatter the drafts.
            right = [p.count_right(a.tokens) for p, a in zip(passages, answers, strict=True)]
            figures.add_rate(work, "Longleaf", _rate(answers, right))
            whole = _rate(answers, [PASSAGE] * len(answers))
            figures.add_rate(work, "whole answers, right or wrong", whole)
            for name, peer in peers.items():
                figures.add_rate(work, name, peer.decode_rate([[1]], DEEP_STEPS))
        figures.compare(work)
    _add_accuracy(figures, "Longleaf", passages, [each.tokens for each in answers])
    _add_peer_accuracy(model, options, figures)


def run_peer(model: Model, options: Namespace) -> None:
    """The slow part of `run`, which is cached and times nothing, so it can share the machine."""
    _add_peer_accuracy(model, options, Figures("quote-peer", model.name))
