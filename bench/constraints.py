"""Constrained output against Longleaf's own free decoding."""

import itertools
import json
from argparse import Namespace
from collections.abc import Iterator, Mapping
from concurrent.futures import ThreadPoolExecutor
from typing import Any

from bench.inputs import Model
from bench.report import Figures
from bench.server import Server
from bench.streams import decode_rate

Schema = Mapping[str, Any]

TOKENS = 96
STRING, INTEGER = {"type": "string"}, {"type": "integer"}
FIELD_TYPES: list[Schema] = [
    STRING,
    INTEGER,
    {"type": "number"},
    {"type": "boolean"},
    {"enum": ["low", "medium", "high"]},
    {"type": "array", "items": STRING},
    {"anyOf": [STRING, {"type": "null"}]},
]
PEOPLE = [
    "Maria Lopez, 34, is a nurse in Lima, Peru. She is married and has two children.",
    "Ken Sato, 51, is a pilot in Osaka, Japan. He is single and has no children.",
    "Ada Berg, 29, is a baker in Oslo, Norway. She is married and has one child.",
]


def _object(fields: Mapping[str, Schema]) -> Schema:
    return {"type": "object", "properties": fields, "required": list(fields)}


PERSON = _object(
    {
        "first_name": STRING,
        "last_name": STRING,
        "age": INTEGER,
        "occupation": STRING,
        "city": STRING,
        "country": STRING,
        "is_married": {"type": "boolean"},
        "number_of_children": INTEGER,
    }
)


def _new_schemas(model: Model) -> Iterator[Schema]:
    """Each has 20 fields, with names that no earlier one had."""
    for number in itertools.count():
        words = filter(str.isalpha, model.decode(model.text(200, number)).split())
        names = (f"{word}_{number}_{field}" for field, word in zip(range(20), words, strict=False))
        yield _object({name: FIELD_TYPES[i % len(FIELD_TYPES)] for i, name in enumerate(names)})


def _add_compile_times(
    figures: Figures, server: Server, prompt: list[int], schemas: Iterator[Schema]
) -> None:
    def first_token(**fields: object) -> float:
        return server.complete(prompt, 1, **fields).first_token_seconds

    def bystander_rate(asked: Iterator[Schema]) -> float:
        """Of a free stream, beside four requests that come one after another."""
        with ThreadPoolExecutor() as pool:
            free = pool.submit(server.complete, prompt, TOKENS)
            for schema in itertools.islice(asked, 4):
                first_token(guided_json=schema)
            return decode_rate([free.result()])

    added = first_token(guided_json=next(schemas)) - first_token()
    figures.add("a new 20-field schema, ms added to the first token", 1e3 * added)
    beside_known = bystander_rate(itertools.repeat(PERSON))
    figures.add(
        "a stream beside new schemas, times beside known ones",
        bystander_rate(schemas) / beside_known,
    )


def run(model: Model, options: Namespace) -> None:
    figures, schemas = Figures("constraints", model.name), _new_schemas(model)
    prompts = [model.chat(f"{person}\n\nGive this person's details as JSON.") for person in PEOPLE]
    many = {"type": "array", "items": PERSON, "minItems": 8}
    with (
        Server(model.folder, threads=options.threads) as plain,
        Server(model.folder, threads=options.threads, draft="suffix") as drafting,
    ):
        plain.complete(prompts[0], 1, guided_json=PERSON)
        first = 1e3 * plain.metric("grammar_wait_seconds_sum")
        figures.add("a worker's very first schema, ms", first)
        for turn in range(options.rounds):
            for streams in (1, 16):
                batch = list(itertools.islice(itertools.cycle(prompts), streams))
                free, constrained = (
                    decode_rate(
                        plain.complete_all(batch, TOKENS, temperature=0.7, seed=turn, **how)
                    )
                    for how in ({}, {"guided_json": many})
                )
                figures.add(f"{streams} at a time, constrained, times free", constrained / free)
            for prompt in prompts:
                without, drafted = (
                    server.complete(prompt, 2 * TOKENS, guided_json=PERSON, ignore_eos=False)
                    for server in (plain, drafting)
                )
                assert drafted.tokens == without.tokens, "drafts changed the answer"
                assert json.loads(drafted.text).keys() == PERSON["properties"].keys()
                speed_up = decode_rate([drafted]) / decode_rate([without])
                figures.add("one object with fixed keys, speed-up with drafts", speed_up)
            _add_compile_times(figures, plain, prompts[0], schemas)
        accepted, steps = (
            drafting.metric(name)
            for name in ("spec_decode_num_accepted_tokens_total", "step_time_seconds_count")
        )
        figures.add("the same, tokens a step", 1 + accepted / steps)
    figures.print()
