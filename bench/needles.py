"""Long documents with facts hidden in them, and a question about each fact."""

import random
from dataclasses import dataclass

from bench.inputs import Model
from bench.server import Server

TASKS = ("pass-key", "many-key", "key-value", "latest-fact")
FIRST_SEED = 100  # The defaults were tuned on seeds below this.

# Each pass key is the only fact of its kind, while the many keys all look alike.
_SECRETS = ["pass key", "door code", "ticket number", "locker combination", "phone extension"]
_SECRETS += ["flight number", "postal code", "bank PIN"]
_THINGS = ["apple", "tiger", "violin", "harbor", "candle", "meadow", "rocket", "pepper", "castle"]
_THINGS += ["dolphin", "marble", "lantern", "walnut", "glacier", "saddle", "trumpet", "orchid"]
_THINGS += ["anchor", "falcon", "barrel", "velvet", "cactus", "helmet", "lemon", "otter", "piano"]
_OBJECTS = ["suitcase", "trophy", "bicycle", "necklace", "umbrella", "camera", "guitar", "mirror"]
ANSWER_TOKENS = 7
_ROOM_FOR_QUESTIONS = 48


@dataclass
class Question:
    task: str
    prompt: list[int]  # Follows the document.
    answer: str
    depth: float  # Of the fact, from 0 at the start to 1 at the end.


Marks = list[tuple[Question, bool]]  # Whether each was answered rightly.


@dataclass
class Document:
    tokens: list[int]
    questions: list[Question]


def make_document(model: Model, length: int, seed: int, updates: int = 6) -> Document:
    """Has 32 questions beside the `updates`. With any one and its answer, it fits `length`."""
    rng = random.Random(seed)
    facts: list[tuple[float, list[int]]] = []
    questions: list[Question] = []

    def hide(depth: float, fact: str) -> None:
        facts.append((depth, model.encode(fact + "\n\n")))

    def ask(task: str, depth: float, prompt: str, answer: object) -> None:
        questions.append(Question(task, model.encode("\n\n" + prompt), str(answer), depth))

    def spread(count: int) -> list[float]:
        return [(place + rng.random()) / count for place in rng.sample(range(count), count)]

    for secret, depth in zip(_SECRETS, spread(len(_SECRETS)), strict=True):
        number = rng.randrange(10_000, 100_000)
        hide(depth, f"The {secret} is {number}. Remember it. {number} is the {secret}.")
        ask("pass-key", depth, f"What is the {secret}? The {secret} is", number)

    things = rng.sample(_THINGS, 24)
    for thing, depth in zip(things[:12], spread(12), strict=True):
        number = rng.randrange(10_000, 100_000)
        hide(depth, f"The magic number for the {thing} is {number}.")
        ask("many-key", depth, f"As said above, the magic number for the {thing} is", number)

    for first, depth in zip(range(12, 24, 4), spread(3), strict=True):
        table = {
            f"{thing}_{rng.randrange(10, 100)}": rng.randrange(10_000, 100_000)
            for thing in things[first : first + 4]
        }
        hide(depth, "{" + ", ".join(f'"{key}": "{value}"' for key, value in table.items()) + "}")
        for key, value in table.items():
            ask("key-value", depth, f'The entry was {{"{key}": "', value)

    for thing in _OBJECTS[:updates]:
        for depth in sorted([rng.random(), rng.random()]):
            price = rng.randrange(10_000, 100_000)
            hide(depth, f"Update: the price of the {thing} is now {price} dollars.")
        ask("latest-fact", depth, f"By the latest update, the price of the {thing} is now", price)

    room = length - _ROOM_FOR_QUESTIONS - sum(len(fact) for _, fact in facts)
    pieces, position = list(facts), 0
    for paragraph in model.paragraphs(room, seed):
        pieces.append((position / room, paragraph))
        position += len(paragraph)
    return Document([token for _, piece in sorted(pieces) for token in piece], questions)


def ask_about_document(
    server: Server, model: Model, length: int, seed: int, updates: int = 6
) -> Marks:
    document = make_document(model, length, seed, updates)
    prompts = [document.tokens + question.prompt for question in document.questions]
    answers = server.complete_all(prompts, ANSWER_TOKENS)
    return [
        (question, answer.text.strip().startswith(question.answer))
        for question, answer in zip(document.questions, answers, strict=True)
    ]


def tally(marks: Marks) -> str:
    scores = {task: [ok for question, ok in marks if question.task == task] for task in TASKS}
    scores["all"] = [ok for _, ok in marks]
    return ", ".join(f"{task} {sum(oks)}/{len(oks)}" for task, oks in scores.items())
