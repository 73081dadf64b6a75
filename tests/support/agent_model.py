"""A model that needs no cue: it calls a tool, and answers once it has a result.

It is a reciter under Qwen3's template. The template ends the prompt with a digit that stands for
what is due, and that digit starts the script.
"""

import importlib.metadata
import json

from safetensors.torch import load_file, save_file
from transformers import AutoTokenizer

from support import tokenizer
from support.checkpoints import save_reciter

QWEN3 = importlib.metadata.distribution("trl").locate_file("trl/chat_templates/qwen3.jinja")

QUESTION = "Weather in Zürich?"
THOUGHT = "Let me see."
CITY = {"city": "Zürich"}
REPORT = {"city": "Zürich", "celsius": -3}
ANSWER = json.dumps(REPORT, ensure_ascii=False)
PATCH = "*** Begin Patch\n+snow"
CITY_SCHEMA = {
    "type": "object",
    "properties": {"city": {"type": "string"}},
    "required": ["city"],
    "additionalProperties": False,
}


def _call(name, arguments):
    call = json.dumps({"name": name, "arguments": arguments}, ensure_ascii=False)
    return f"<tool_call>\n{call}\n</tool_call>"


REPLIES = [
    ANSWER,
    _call("weather", CITY),
    _call("final_result", REPORT),
    f"On it.\n{_call('maps__weather', CITY)}\n{_call('apply_patch', {'input': PATCH})}",
]
DIGIT = """
{%- if add_generation_prompt %}
  {%- set names = (tools or []) | map(attribute='function') | map(attribute='name') | list %}
  {%- set has_result = messages | selectattr('role', 'equalto', 'tool') | list %}
  {%- set reply = (2 if 'final_result' in names else 0) if has_result or not names
                  else 3 if 'apply_patch' in names else 1 %}
  {{- reply + (0 if enable_thinking is defined and not enable_thinking else 4) }}
{%- endif %}"""


def _save(folder):
    scripts = REPLIES + [f"<think>\n{THOUGHT}\n</think>\n\n{reply}" for reply in REPLIES]
    cues = save_reciter(folder, dict(enumerate(scripts)), QWEN3.read_text() + DIGIT)
    weights = load_file(folder / "model.safetensors")
    for digit, (first,) in cues.items():
        # A piece's unit vector is taken, but its opposite is free.
        axis = first - tokenizer.SIZE
        weights["model.embed_tokens.weight"][ord(str(digit)), axis] = -1
        weights["lm_head.weight"][first, axis] = -1
    save_file(weights, folder / "model.safetensors", {"format": "pt"})


class AgentModel:
    NAME = "agent"
    KEY = "first"
    OTHER_KEY = "second"

    def __init__(self, launch, folder):
        _save(folder)
        self.tokenizer = AutoTokenizer.from_pretrained(folder)
        keys = folder / "keys"
        keys.write_text(f"{self.KEY}\n{self.OTHER_KEY}\n")
        self.server = launch.serve(
            folder, served_model_name=self.NAME, api_key_file=keys, max_body="1MiB"
        )
        self.server.http.headers["Authorization"] = f"Bearer {self.KEY}"

    def render(self, messages, **options):
        """The prompt, as transformers makes it."""
        options.setdefault("add_generation_prompt", True)
        return self.tokenizer.apply_chat_template(messages, tokenize=False, **options)

    def prompt_of(self, path, **body):
        """The prompt that the server makes of a request, caught in a context."""
        self.server.post("/v1/contexts", name="prompt").raise_for_status()
        empty = {"name": "prompt", "keep": True, "expected_length": 0}
        answer = self.server.post(path, context=empty, **body)
        context = self.server.get("/v1/contexts/prompt?return_token_ids=true").json()
        self.server.http.delete(f"{self.server.url}/v1/contexts/prompt")
        assert answer.ok, answer.text
        generated = answer.json()["usage"]["output_tokens"]
        return self.tokenizer.decode(context["token_ids"][: context["length"] - generated])


def function(name, parameters=CITY_SCHEMA, **more):
    """A tool as templates are given it."""
    return {"type": "function", "function": {"name": name, **more, "parameters": parameters}}


def called(*calls, content="", reasoning=THOUGHT):
    """An assistant's turn as templates are given it, from pairs of a name and arguments."""
    made = [{"function": {"name": name, "arguments": arguments}} for name, arguments in calls]
    return {
        "role": "assistant",
        "content": content,
        "reasoning_content": reasoning,
        "tool_calls": made,
    }
