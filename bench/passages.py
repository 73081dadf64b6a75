"""A long document, and passages to quote from it."""

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import accumulate

from bench.inputs import ANSWER_OPENING, QUESTION_OPENING, Model

CUE, PASSAGE = 24, 128  # Tokens that the model is given, and that it must go on with.
_COUNT = 6
_ROOM_FOR_AN_ANSWER = 256


@dataclass
class Passage:
    start: int  # Of its cue, in the document.
    prompt: list[int]  # Follows the document, and ends with the cue.
    tokens: list[int]

    def count_right(self, answer: Sequence[int]) -> int:
        """The tokens that an answer has right before it first strays."""
        pairs = enumerate(zip(answer, self.tokens, strict=True))
        return next((index for index, (got, wanted) in pairs if got != wanted), PASSAGE)


def _is_prose(text: str) -> bool:
    """Tables and grammars repeat themselves, so a cue does not say what must follow."""
    return sum(each.isalpha() or each.isspace() for each in text) >= 0.93 * len(text)


def make_passages(model: Model, length: int) -> tuple[list[int], list[Passage]]:
    """Prose nearest to even depths, from the start of a paragraph whose cue occurs only there."""
    pieces = [model.encode(QUESTION_OPENING), *model.paragraphs(length - _ROOM_FOR_AN_ANSWER, 0)]
    document = [token for piece in pieces for token in piece]
    text = model.decode(document)
    starts = [
        start
        for start in accumulate(map(len, pieces))
        if start + CUE + PASSAGE <= len(document)
        and text.count(model.decode(document[start : start + CUE])) == 1
        and _is_prose(model.decode(document[start : start + CUE + PASSAGE]))
    ]
    question = model.encode(f"\n\nQuote a passage of the text above exactly.{ANSWER_OPENING}")
    depths = ((index + 0.5) / _COUNT * len(document) for index in range(_COUNT))
    nearest = {min(starts, key=lambda start: abs(start - depth)) for depth in depths}
    return document, [
        Passage(start, question + document[start:][:CUE], document[start + CUE :][:PASSAGE])
        for start in sorted(nearest)
    ]
