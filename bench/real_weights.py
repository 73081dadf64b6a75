"""Published checkpoints against transformers, with their own tokenizers and templates.

Run it with the tests' Python, as `PYTHONPATH=tests python -m bench.real_weights MODEL...`.
"""

import argparse
import json
import tempfile
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

import openai
from support.processes import Launcher
from support.reference import Reference
from support.tool_formats import function
from transformers import AutoTokenizer

from bench.inputs import Model


def _tool(name: str, description: str, argument: str) -> Any:
    schema = {
        "type": "object",
        "properties": {argument: {"type": "string"}},
        "required": [argument],
    }
    return function(name, schema, description=description)


TOOLS = [
    _tool("get_weather", "Gives the weather in a city.", "city"),
    _tool("get_price", "Gives the price of a share.", "ticker"),
    _tool("track_parcel", "Says where a parcel is.", "number"),
]
# With the call that each should lead to, and a word among its arguments.
REQUESTS = [
    ("What is the weather in Oslo?", "get_weather", "Oslo"),
    ("Do I need an umbrella in Lima today?", "get_weather", "Lima"),
    ("I am flying to Osaka now. Will I be cold there?", "get_weather", "Osaka"),
    ("What does MSFT trade at?", "get_price", "MSFT"),
    ("How much is one share of Apple?", "get_price", "AAPL"),
    ("Where is my parcel ZX1234?", "track_parcel", "ZX1234"),
    ("Package 99812 has not come yet. Please look into it.", "track_parcel", "99812"),
    ("What is the capital of Peru?", None, "Lima"),
]
SWITCHES = {"enable_thinking": False}


def _answers_rightly(client: openai.OpenAI, text: str, tool: str | None, word: str) -> bool:
    reply: Any = (
        client.chat.completions.create(
            model="",
            messages=[{"role": "user", "content": text}],
            tools=TOOLS,
            temperature=0,
            max_tokens=48,
            extra_body={"chat_template_kwargs": SWITCHES},
        )
        .choices[0]
        .message
    )
    calls = [call.function for call in reply.tool_calls or []]
    if tool is None:
        return not calls and word in reply.content
    return [call.name for call in calls] == [tool] and word in json.loads(
        calls[0].arguments
    ).values()


def _check(model: Model, launcher: Launcher) -> None:
    messages = [{"role": "user", "content": model.decode(model.text(150, 0)) + "\n\nSum this up."}]
    tokenizer: Any = AutoTokenizer.from_pretrained(model.folder)
    prompt = tokenizer.apply_chat_template(
        messages, add_generation_prompt=True, return_dict=False, **SWITCHES
    )
    answers = {}
    for dtype in ("bf16", "f32"):
        server = launcher.serve(
            model.folder, dtype=dtype, threads=2, max_context=4096, device_kv="1GiB"
        )
        answers[dtype] = server.generate(
            prompt, temperature=0, max_tokens=16, logprobs=0, prompt_logprobs=True
        )
        if dtype == "bf16":
            client = openai.OpenAI(base_url=f"{server.url}/v1", api_key="none")
            ids = server.post("/tokenize", messages=messages, chat_template_kwargs=SWITCHES).json()
            print(f"The chat's {len(prompt)} ids are transformers': {ids['tokens'] == prompt}")
            with ThreadPoolExecutor(len(REQUESTS)) as pool:
                marks = [pool.submit(_answers_rightly, client, *each) for each in REQUESTS]
            print(f"Right with tools: {sum(each.result() for each in marks)} of {len(marks)}")
        server.close()
    judge = Reference(model.folder)
    for dtype, answer in answers.items():
        errors = judge.errors(answer)
        print(f"Error in {dtype}: mean {errors.mean():.2g}, most {errors.max():.2g}", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("models", nargs="+")
    for name in parser.parse_args().models:
        with tempfile.TemporaryDirectory() as logs, Launcher(Path(logs)) as launcher:
            print(name)
            _check(Model(name), launcher)


if __name__ == "__main__":
    main()
