"""A chat template for each form of tool calls, and seeded schemas with values that fit them."""

import importlib.metadata
from pathlib import Path

import pytest
from huggingface_hub import snapshot_download
from huggingface_hub.errors import HfHubHTTPError, LocalEntryNotFoundError

from support.paths import ROOT

PUBLISHED = Path(importlib.metadata.distribution("trl").locate_file("trl/chat_templates"))
OWN = Path(__file__).parent / "templates"

REPOSITORIES = {
    "smollm2": "HuggingFaceTB/SmolLM2-135M-Instruct",
    "granite": "ibm-granite/granite-3.3-2b-instruct",
    "smollm3": "HuggingFaceTB/SmolLM3-3B",
}

# Each has its file, or None for its repository's, and the format that is to be detected.
TEMPLATES = {
    "qwen3": (PUBLISHED / "qwen3.jinja", "hermes"),
    "qwen3-coder": (PUBLISHED / "qwen3_coder.jinja", "qwen3_coder"),
    "qwen3.5": (PUBLISHED / "qwen3_5_think.jinja", "qwen3_coder"),
    "llama3.1": (PUBLISHED / "llama3_1.jinja", "llama3_json"),
    "mistral-medium": (PUBLISHED / "mistral_medium_3_5.jinja", "mistral"),
    "mistral-nemo": (OWN / "mistral_like.jinja", "mistral_json"),
    "minimax-m3": (OWN / "minimax_like.jinja", "minimax_m3"),
    "gemma4": (PUBLISHED / "gemma4_v5.jinja", "gemma4"),
    "gpt-oss": (PUBLISHED / "gptoss.jinja", "harmony"),
    "granite": (None, "granite"),
    "smollm3": (None, "hermes"),
    "smollm2": (ROOT / "examples/smollm2-tools.jinja", "smollm2"),
}
# The special tokens of the families that have many.
SPECIAL_TOKENS = {
    "gemma4": [
        *("<|turn>", "<turn|>", "<|think|>", "<|channel>", "<channel|>", '<|"|>'),
        *("<|tool_call>", "<tool_call|>", "<|tool_response>", "<tool_response|>"),
    ],
    "gpt-oss": [
        f"<|{name}|>"
        for name in ("start", "channel", "constrain", "message", "end", "call", "return")
    ],
}


def text_files(name):
    """A folder with a repository's config, tokenizer and template."""
    files = ["config.json", "tokenizer*.json", "special_tokens_map.json", "chat_template.jinja"]
    try:
        return Path(snapshot_download(REPOSITORIES[name], allow_patterns=files))
    except (HfHubHTTPError, LocalEntryNotFoundError) as error:
        if name == "smollm2":  # The other tests cannot do without it either.
            raise
        pytest.skip(f"DID NOT RUN: {REPOSITORIES[name]} cannot be downloaded: {error}")


def template_file(name):
    """What to give as --chat-template."""
    if own := TEMPLATES[name][0]:
        return own
    folder = text_files(name)
    files = (folder / "chat_template.jinja", folder / "tokenizer_config.json")
    return next(file for file in files if file.exists())


WORDS = [
    "7",
    "true",
    "null",
    "é🌲",
    " ",
    "\n",
    '"',
    "\\",
    "}",
    "[",
    "<b>",
    "</tool_call>",
    "<think>",
]
KEYS = ["name", "arguments", "item", "a b", "größe", "x-1"]
RESTRICTED = [
    ({"type": "string", "minLength": 1}, "<p></p>"),
    ({"type": "string", "minLength": 2, "maxLength": 3}, "ab"),
    ({"type": "string", "pattern": "^[A-Z]{2}-[0-9]$"}, "AB-1"),
    ({"type": "string", "format": "date"}, "2024-02-29"),
]


def random_object(rng, depth=0, restricted=True):
    """A schema and a value that fits it. `restricted` allows lengths, patterns and formats."""
    keys = rng.sample(KEYS, rng.randint(0, 3))
    members = {key: _random_member(rng, depth + 1, restricted) for key in keys}
    required = [key for key in keys if rng.random() < 0.8]
    properties = {key: schema for key, (schema, _) in members.items()}
    schema = {"type": "object", "properties": properties, "required": required}
    return schema, {key: members[key][1] for key in required}


def _random_member(rng, depth, restricted):
    kind = rng.random()
    if depth < 3 and kind < 0.15:
        return random_object(rng, depth, restricted)
    if depth < 3 and kind < 0.3:
        items, item = _random_member(rng, depth + 1, restricted)
        return {"type": "array", "items": items, "maxItems": 2}, [item] * rng.randint(0, 2)
    text = "".join(rng.choices(WORDS, k=rng.randint(0, 4)))
    scalars = [
        *[({"type": "string"}, text)] * 3,
        ({"type": "integer", "minimum": -5, "maximum": 120}, rng.randint(-5, 120)),
        ({"type": "number", "minimum": 0, "maximum": 9}, rng.choice([0, 2.5])),
        ({"type": "boolean"}, rng.random() < 0.5),
        ({"enum": ["1", "on", 2]}, rng.choice(["1", "on", 2])),
        ({"anyOf": [{"type": "string"}, {"type": "null"}]}, rng.choice(["7", None])),
    ]
    return rng.choice(scalars + (RESTRICTED if restricted else []))


def function(name, parameters, **more):
    described = {"name": name, "description": "Does it.", "parameters": parameters, **more}
    return {"type": "function", "function": described}
