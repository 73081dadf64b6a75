"""The models and the text that the benchmarks run on."""

import functools
import json
import random
from pathlib import Path
from pydoc_data.topics import topics

from huggingface_hub import snapshot_download
from tokenizers import Tokenizer

from bench import cache
from bench.shapes import SHAPES, write_checkpoint

K = 1024
SMALL = "HuggingFaceTB/SmolLM2-135M-Instruct"
LARGE = "HuggingFaceTB/SmolLM2-1.7B-Instruct"
QUESTION_OPENING, ANSWER_OPENING = "<|im_start|>user\n", "<|im_end|>\n<|im_start|>assistant\n"


def _find(name: str) -> Path:
    if shape := SHAPES.get(name):
        return cache.made_once(
            cache.path_for(name, shape), lambda to: write_checkpoint(shape, _find(SMALL), to)
        )
    if Path(name).is_dir():
        return Path(name).resolve()
    files = [
        "config.json",
        "generation_config.json",
        "tokenizer*.json",
        "*.jinja",
        "model*.safetensors*",
    ]
    return Path(snapshot_download(name, allow_patterns=files))


class Model:
    def __init__(self, source: str) -> None:
        self.name = Path(source).name
        self.folder = _find(source)
        self.config = json.loads((self.folder / "config.json").read_text())
        self.weight_bytes = sum(file.stat().st_size for file in self.folder.glob("*.safetensors"))
        self._tokenizer = Tokenizer.from_file(str(self.folder / "tokenizer.json"))

    def encode(self, text: str) -> list[int]:
        return list(self._tokenizer.encode(text).ids)

    def decode(self, tokens: list[int]) -> str:
        return str(self._tokenizer.decode(tokens))

    def chat(self, question: str) -> list[int]:
        return self.encode(QUESTION_OPENING + question + ANSWER_OPENING)

    @property
    def trained_length(self) -> int:
        return int(self.config["max_position_embeddings"])

    @property
    def step_bytes(self) -> int:
        """The weights that a step reads: all but an embedding that is not also the output layer."""
        embedding = 2 * int(self.config["vocab_size"] * self.config["hidden_size"])
        return self.weight_bytes - (0 if self.config.get("tie_word_embeddings") else embedding)

    @property
    def kv_bytes_per_token(self) -> int:
        config = self.config
        head = config["hidden_size"] // config["num_attention_heads"]
        return int(4 * head * config["num_key_value_heads"] * config["num_hidden_layers"])

    @functools.cached_property
    def _paragraphs(self) -> list[list[int]]:
        """Python's language reference, which every Python has, without its repeats."""
        paragraphs = (
            " ".join(each.split()) for text in topics.values() for each in text.split("\n\n")
        )
        return [self.encode(each + "\n\n") for each in dict.fromkeys(paragraphs) if len(each) > 40]

    def paragraphs(self, length: int, seed: int) -> list[list[int]]:
        """Running text of exactly `length` tokens. It starts over if it must."""
        index = random.Random(seed).randrange(len(self._paragraphs))
        chosen = []
        while length > 0:
            chosen.append(self._paragraphs[index % len(self._paragraphs)][:length])
            length -= len(chosen[-1])
            index += 1
        return chosen

    def text(self, length: int, seed: int) -> list[int]:
        return [token for paragraph in self.paragraphs(length, seed) for token in paragraph]
