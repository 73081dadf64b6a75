"""Speculation against Longleaf's own plain decoding."""

import json
import random
from argparse import Namespace
from contextlib import ExitStack

from bench.inputs import LARGE, SMALL, Model
from bench.report import Figures
from bench.server import Server
from bench.streams import decode_rate

FRESH = ["Write a story about a lighthouse keeper.", "Explain how vaccines work."]

_CODE = """def summarise(orders):
    total = 0
    largest = None
    by_customer = {}
    for order in orders:
        if order.cancelled or order.amount <= 0:
            continue
        total += order.amount
        by_customer.setdefault(order.customer, []).append(order.amount)
        if largest is None or order.amount > largest.amount:
            largest = order
    averages = {name: sum(values) / len(values) for name, values in by_customer.items()}
    return {"total": total, "largest": largest, "averages": averages}
"""


def _tasks(model: Model) -> dict[str, list[int]]:
    """Each answer is begun for the model, so that a small one does the task that is named."""
    rng = random.Random(0)
    passage = model.decode(model.text(300, 3))
    cities = ["Lima", "Oslo", "Cairo", "Tokyo"]
    parcels = [
        {"id": rng.randrange(10**5), "city": rng.choice(cities), "grams": rng.randrange(5000)}
        for _ in range(10)
    ]
    lines = "\n".join(
        "Parcel {id} goes to {city} and weighs {grams} grams.".format(**p) for p in parcels
    )
    questions = {
        "editing": (
            f"Rename `total` to `revenue`, and give the whole function.\n```python\n{_CODE}```",
            "```python\ndef summarise(orders):\n    revenue = 0",
        ),
        "quoting": (f"{passage}\n\nRepeat the text above exactly.", passage[:40].rsplit(" ", 1)[0]),
        "extraction": (
            f"{lines}\n\nGive each parcel as JSON.",
            "".join(json.dumps(parcel) + "\n" for parcel in parcels[:2]) + '{"id":',
        ),
        "fresh prose": (FRESH[0], ""),
    }
    return {name: model.chat(ask) + model.encode(start) for name, (ask, start) in questions.items()}


def _step_seconds(server: Server, prompt: list[int], tokens: int) -> float:
    server.complete(prompt, 1)
    before = server.metric("step_time_seconds_count")
    answer = server.complete(prompt, tokens, logit_bias={str(prompt[-1]): 100})
    steps = server.metric("step_time_seconds_count") - before - 1
    return (answer.arrivals[-1] - answer.arrivals[0]) / steps


def run_suffix(model: Model, options: Namespace) -> None:
    figures = Figures("suffix", model.name)
    with ExitStack() as stack:
        plain, auto, eight = (
            stack.enter_context(Server(model.folder, threads=options.threads, **flags))
            for flags in ({}, {"draft": "suffix"}, {"draft": "suffix", "draft_nodes": 8})
        )
        for turn in range(options.rounds):
            # One token over and over, so that every draft has all its nodes.
            loop = [100] * 33
            cost = _step_seconds(eight, loop, 257) / _step_seconds(plain, loop, 33)
            figures.add("an 8-node step, times a one-row step", cost)
            for task, prompt in _tasks(model).items():
                fields = {"temperature": 0.8, "seed": turn} if task == "fresh prose" else {}
                without, drafted = (s.complete(prompt, 120, **fields) for s in (plain, auto))
                assert drafted.tokens == without.tokens, "drafts changed the answer"
                figures.add(f"{task}, speed-up", decode_rate([drafted]) / decode_rate([without]))
            prompts = [
                model.chat(f"Write about {model.decode(model.text(8, i))}") for i in range(16)
            ]
            slow, fast = (
                decode_rate(server.complete_all(prompts, 64, temperature=0.8, seed=turn))
                for server in (plain, auto)
            )
            figures.add("16 streams of fresh prose, speed-up", fast / slow)
    figures.print()


def run_model(_: Model, options: Namespace) -> None:
    target, drafter = Model(LARGE), Model(SMALL)
    settings: dict[str, dict[str, object]] = {"no draft": {}}
    for rule in ("coupled", "residual"):
        flags = {"draft": drafter.folder, "verify": rule}
        settings[f"chain, {rule}"] = flags | {"draft_chain": True}
        settings[f"tree, {rule}"] = dict(flags)
    plain: dict[float, float] = {}
    for name, setting in settings.items():
        with Server(target.folder, threads=options.threads, **setting) as server:
            # At temperature 0 the two rules are one.
            for temperature in (0.8,) if "residual" in name else (0, 0.8):
                before = server.metric("step_time_seconds_count")
                answers = [
                    server.complete(target.chat(question), 72, temperature=temperature, seed=1)
                    for question in FRESH
                ]
                steps = server.metric("step_time_seconds_count") - before - len(answers)
                tokens = sum(len(answer.tokens) - 1 for answer in answers)
                rate = tokens / sum(answer.arrivals[-1] - answer.arrivals[0] for answer in answers)
                print(
                    f"{name}, temperature {temperature}: {tokens / steps:.2f} tokens a step, "
                    f"{rate:.1f} tokens/s, {rate / plain.setdefault(temperature, rate):.2f} times",
                    flush=True,
                )
