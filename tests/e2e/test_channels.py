"""gpt-oss's and Gemma's ways to reason and call, through every API.

The model recites under the family's published template, with its markers as special tokens.
"""

import json
import re
import shutil

import anthropic
import pytest
from support import tokenizer
from support.agent_model import CITY, CITY_SCHEMA, QUESTION, THOUGHT, called, function
from support.checkpoints import edit_json, random_model, save
from support.openai_client import Client
from support.stubs import TOOL_CALLS, join, pb
from support.tool_formats import PUBLISHED, SPECIAL_TOKENS, template_file
from transformers import AutoTokenizer, Gemma3TextConfig

ASK = [{"role": "user", "content": QUESTION}]
TOOL = function("weather", description="Looks it up.")
PREAMBLE = "On it."
# Each token of a script leads to the next, so none may come twice. The other markers are spelt out.
SCRIPTS = {
    "gpt-oss": [
        *("<|channel|>", "analysis", "<|message|>", THOUGHT, "<|end|>", "<|start|>"),
        *("assistant<|channel|>commentary<|message|>On", " it.<|end|><|start|>assistant"),
        *("<|channel|>commentary to=functions.weather ", "<|constrain|>", 'json<|message|>{"ci'),
        *('ty":"Zür', 'ich"}', "<|call|>"),
    ],
    "gemma4": [
        *("<|channel>", "thought\n", THOUGHT, "<channel|>", PREAMBLE, "<|tool_call>"),
        *("call:weather{city:", '<|"|>', "Zür", 'ich<|"|>}', "<tool_call|>", "<|tool_response>"),
    ],
}


class Family:
    """Its config does not name the script's last token as an end."""

    def __init__(self, launch, folder, name):
        self.name = name
        script, special = SCRIPTS[name], SPECIAL_TOKENS[name]
        plain = [piece for piece in script if piece not in special]
        ids = [tokenizer.SIZE + (plain + special).index(piece) for piece in script]
        model = random_model(num_hidden_layers=1, max_position_embeddings=8192)
        for weight in model.parameters():
            weight.zero_()
        model.model.norm.weight.fill_(10)
        model.model.embed_tokens.weight[:, 0] = 1
        for step, token in enumerate(ids):
            model.lm_head.weight[token, step] = 1
            model.model.embed_tokens.weight[token] = 0
            model.model.embed_tokens.weight[token, step + 1] = 1
        pieces = [piece.encode() for piece in plain]
        save(
            model, folder, template=template_file(name).read_text(), pieces=pieces, special=special
        )
        self.tokenizer = AutoTokenizer.from_pretrained(folder)
        self.server = launch.serve(folder)
        self.client = Client(self.server)


@pytest.fixture(scope="module", params=SCRIPTS)
def family(request, launch_shared, tmp_path_factory):
    return Family(launch_shared, tmp_path_factory.mktemp(request.param), request.param)


@pytest.mark.parametrize("strict", [False, True])
def test_grpc(family, strict):
    chat = {"messages": ASK, "tools_json": [json.dumps(function("weather", strict=strict))]}
    answer = join(family.server.stream(chat=chat, return_tool_call_pieces=True, max_tokens=50))
    (choice,) = answer.choices
    (call,) = choice.tool_calls
    assert (choice.reasoning, choice.text, choice.finish_reason) == (THOUGHT, PREAMBLE, TOOL_CALLS)
    assert (call.name, json.loads(call.arguments_json)) == ("weather", CITY)
    assert "".join(piece.arguments for piece in choice.tool_call_pieces) == call.arguments_json
    assert answer.usage.completion_tokens == len(SCRIPTS[family.name])


def test_chat_completions_and_the_next_turn(family):
    (choice,) = family.client.chat(ASK, tools=[TOOL], max_tokens=50).choices
    (call,) = choice.message.tool_calls
    assert (choice.message.reasoning, choice.message.content) == (THOUGHT, PREAMBLE)
    assert (call.function.name, json.loads(call.function.arguments)) == ("weather", CITY)

    result = {"role": "tool", "content": "Snow"}
    messages = [*ASK, choice.message, result | {"tool_call_id": call.id}]
    sequel = family.client.chat(messages, tools=[TOOL], reasoning_effort="high", max_tokens=1)
    turns = [called(("weather", CITY), reasoning=f"{THOUGHT}\n\n{PREAMBLE}")]
    if family.name == "gemma4":
        turns = [called(content=PREAMBLE), called(("weather", CITY), reasoning="")]
    expected = family.tokenizer.apply_chat_template(
        [*ASK, *turns, result],
        tools=[TOOL],
        add_generation_prompt=True,
        reasoning_effort="high",
        enable_thinking=True,
    )
    assert sequel.prompt_token_ids == expected["input_ids"]
    shown = family.tokenizer.decode(sequel.prompt_token_ids)
    assert re.search(f"{THOUGHT}.*{PREAMBLE}.*Zürich.*Snow", shown, re.DOTALL)


def test_responses(family):
    tool = {"type": "function", "name": "weather", "parameters": CITY_SCHEMA}
    request = {"model": family.client.model, "input": QUESTION, "max_output_tokens": 50}
    with family.client.api.responses.stream(tools=[tool], **request) as stream:
        thought, message, call = stream.get_final_response().output
    assert (thought.content[0].text, message.content[0].text) == (THOUGHT, PREAMBLE)
    assert (call.name, json.loads(call.arguments)) == ("weather", CITY)


def test_anthropic(family):
    http = anthropic.DefaultHttpxClient(trust_env=False)
    api = anthropic.Anthropic(base_url=family.server.url, api_key="none", http_client=http)
    with api.messages.stream(
        model=family.client.model,
        messages=ASK,
        max_tokens=50,
        tools=[{"name": "weather", "input_schema": CITY_SCHEMA}],
        thinking={"type": "adaptive"},
    ) as stream:
        thought, text, call = stream.get_final_message().content
    assert (thought.thinking, text.text) == (THOUGHT, PREAMBLE)
    assert (call.name, call.input) == ("weather", CITY)


@pytest.mark.parametrize(
    ("path", "key", "kind", "medium"),
    [
        ("/v1/chat/completions", "messages", "image_url", "image"),
        ("/v1/chat/completions", "messages", "input_audio", "audio"),
        ("/v1/chat/completions", "messages", "video_url", "video"),
        ("/v1/responses", "input", "input_image", "image"),
        ("/v1/messages", "messages", "image", "image"),
    ],
)
def test_media_are_refused_by_name(family, path, key, kind, medium):
    answer = family.server.post(path, **{key: [{"role": "user", "content": [{"type": kind}]}]})
    assert answer.status_code == 400
    assert f"{medium} input is not supported" in answer.text


def test_gemma3_as_its_processor_saves_it(launch, tiny, tmp_path):
    folder = shutil.copytree(tiny(), tmp_path / "gemma3")
    (folder / "chat_template.jinja").unlink()
    template = (PUBLISHED / "gemma3.jinja").read_text()
    (folder / "chat_template.json").write_text(json.dumps({"chat_template": template}))
    edit_json(folder / "generation_config.json", eos_token_id=[tokenizer.EOS, tokenizer.TURN_END])
    server = launch.serve(folder)
    model = server.stub.GetModel(pb.GetModelRequest())
    assert (model.calls_tools, model.end_token_ids) == (False, [tokenizer.EOS, tokenizer.TURN_END])
    shown = server.generate(chat={"messages": ASK}, max_tokens=0, echo=True).choices[0].text
    assert shown == f"<s><start_of_turn>user\n{QUESTION}<end_of_turn>\n<start_of_turn>model\n"
    refused = server.post("/v1/chat/completions", messages=ASK, tools=[TOOL])
    assert refused.status_code == 400
    assert "ignores tools" in refused.text


def test_a_coordinator_reads_a_config_as_google_publishes_it(launch, tiny, tmp_path):
    tokenizer.write_tokenizer(tmp_path)
    config = {"model_type": "gemma3", "eos_token_id": [1, 106], "text_config": {"eos_token_id": 7}}
    (tmp_path / "config.json").write_text(json.dumps(config))
    coordinator = launch.start("coordinator", tmp_path, workers=launch.group(tiny())[0].address)
    model = coordinator.stub.GetModel(pb.GetModelRequest())
    assert model.vocabulary == Gemma3TextConfig().vocab_size
    assert set(model.end_token_ids) == {1, 7, 106, tokenizer.EOS}
