"""A random model, which only the grammar keeps in line, under each form of tool calls."""

import json
import random

import grpc
import jsonschema
import pytest
from support.checkpoints import random_model, save
from support.processes import run
from support.stubs import LENGTH, STOP, TOOL_CALLS, join, pb
from support.tokenizer import EOS, SIZE
from support.tool_formats import (
    PUBLISHED,
    SPECIAL_TOKENS,
    TEMPLATES,
    function,
    random_object,
    template_file,
)

ASK = [{"role": "user", "content": "Go."}]
# Tokens of their own, so that the model comes to the end of free text. Some are special.
PIECES = [b"</parameter>", b"</think>", b"<think>", b"<tool_call>", b"</mm:think>", b"<mm:think>"]
SPECIAL = ["[TOOL_CALLS]", "[ARGS]", "[THINK]", "[/THINK]", "<|tool_call|>", "<|python_tag|>"]
SPECIAL += ["]<]minimax[>["]
MARKERS = range(SIZE, SIZE + len(PIECES) + len(SPECIAL))
# Nearly flat, so that the model gets stuck in no loop, and leaning to what ends things.
BIAS = dict.fromkeys([*MARKERS, *b'"{}', EOS], 20) | dict.fromkeys(b"]<", 14)
SAMPLING = {"temperature": 4, "logit_bias": BIAS}
ANSWER = {"type": "object", "properties": {"text": {"type": "string"}}, "required": ["text"]}


def save_model(folder, **tokens):
    shape = {"num_attention_heads": 1, "num_key_value_heads": 1, "max_position_embeddings": 8192}
    model = random_model(num_hidden_layers=1, hidden_size=32, intermediate_size=32, **shape)
    return save(model, folder, **tokens)


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return save_model(tmp_path_factory.mktemp("model"), pieces=PIECES, special=SPECIAL)


@pytest.fixture(scope="module")
def folders(tmp_path_factory, folder):
    """By template. The families with many tokens have theirs in place of the others."""
    return dict.fromkeys(TEMPLATES, folder) | {
        name: save_model(tmp_path_factory.mktemp(name), special=special)
        for name, special in SPECIAL_TOKENS.items()
    }


@pytest.fixture(scope="module", params=TEMPLATES)
def server(request, launch_shared, folders):
    server = launch_shared.serve(folders[request.param], chat_template=template_file(request.param))
    server.tool_format = server.stub.GetModel(pb.GetModelRequest()).tool_format
    assert server.tool_format == TEMPLATES[request.param][1]
    yield server
    server.kill()


def offer(server, seed):
    rng = random.Random(seed)
    restricted = server.tool_format != "minimax_m3"
    return {name: random_object(rng, restricted=restricted)[0] for name in ("f", "f.2", "gö")}


def ask(server, schemas, seed, strict=False, fields=None, **chat):
    """The choices that came to their end, with every call checked."""
    tools = [json.dumps(function(*tool, strict=strict)) for tool in schemas.items()]
    chat = {"messages": ASK, "tools_json": tools, **chat}
    fields = {"n": 6, "max_tokens": 400, **SAMPLING, **(fields or {})}
    answer = join(server.stream(chat=chat, seed=seed, return_tool_call_pieces=True, **fields))
    for choice in answer.choices:
        for index, call in enumerate(choice.tool_calls):
            jsonschema.validate(
                json.loads(call.arguments_json),
                schemas[call.name],
                format_checker=jsonschema.FormatChecker(),
            )
            pieces = [piece for piece in choice.tool_call_pieces if piece.index == index]
            assert (pieces[0].id, pieces[0].name) == (call.id, call.name)
            assert "".join(piece.arguments for piece in pieces) == call.arguments_json
    return [choice for choice in answer.choices if choice.finish_reason != LENGTH]


def test_a_required_call_fits_its_schema(server):
    choices = [
        choice
        for seed in range(4)
        for choice in ask(server, offer(server, seed), seed, tool_choice="TOOL_CHOICE_REQUIRED")
    ]
    assert len(choices) >= 12
    assert {(choice.finish_reason, choice.text) for choice in choices} == {(TOOL_CALLS, "")}


@pytest.mark.parametrize(
    "chat",
    [
        {"required_tool": "f.2"},
        {"tool_choice": "TOOL_CHOICE_REQUIRED", "parallel_tool_calls": False},
    ],
)
def test_just_one_call(server, chat):
    choices = ask(server, offer(server, 4), 4, **chat)
    assert choices
    for choice in choices:
        (call,) = choice.tool_calls
        assert call.name == chat.get("required_tool", call.name)


def test_free_text_leads_only_to_valid_calls(server):
    choices = ask(server, offer(server, 5), 5, strict=True, fields={"n": 24})
    assert any(choice.text and choice.tool_calls for choice in choices)
    assert any(choice.finish_reason == STOP for choice in choices)
    # A call that did not parse would have left pieces behind.
    for choice in choices:
        assert len({piece.index for piece in choice.tool_call_pieces}) == len(choice.tool_calls)


def test_calls_or_a_constrained_answer(server):
    fields = {"constraint": {"json_schema": json.dumps(ANSWER)}, "n": 24}
    choices = ask(server, offer(server, 6), 6, fields=fields)
    assert {choice.finish_reason for choice in choices} == {STOP, TOOL_CALLS}
    for choice in choices:
        assert bool(choice.text) != bool(choice.tool_calls)
        if choice.text:
            jsonschema.validate(json.loads(choice.text), ANSWER)


def test_a_string_with_a_length_does_not_swallow_the_next_parameter(launch, folder):
    server = launch.serve(folder, chat_template=template_file("qwen3-coder"))
    properties = {
        "a": {"$ref": "#/$defs/text"},
        "b": {"anyOf": [{"type": "string", "minLength": 9, "maxLength": 30}, {"type": "null"}]},
        "c": {"type": "boolean"},
    }
    schema = {"type": "object", "properties": properties, "required": list(properties)}
    schema["$defs"] = {"text": {"type": "string", "minLength": 1}}
    choices = ask(server, {"f": schema}, 0, strict=True, fields={"n": 24}, required_tool="f")
    assert len(choices) >= 20
    assert {(len(choice.tool_calls), choice.text) for choice in choices} == {(1, "")}


def check_refused_only_if_strict(server, parameter, words):
    schemas, one_token = {"f": object_of({"a": parameter})}, {"max_tokens": 1}
    ask(server, schemas, 0, fields=one_token, required_tool="f")
    with pytest.raises(grpc.RpcError, match=words):
        ask(server, schemas, 0, strict=True, fields=one_token, required_tool="f")


def object_of(properties, **more):
    return {"type": "object", "properties": properties, "required": list(properties), **more}


def test_qwen_parameters_that_could_be_misread_fit_their_schema(launch, folder):
    server = launch.serve(folder, chat_template=template_file("qwen3-coder"))
    digits = {"type": "string", "pattern": "^[0-9e]{1,5}$"}
    properties = {
        "line": {"type": "string", "pattern": "^.{2,14}$"},
        "spaces": {"type": "string", "pattern": "^[ a]{3}$"},
        "short": {"$ref": "#/$defs/short"},
        "decimal": {"anyOf": [{"type": "number"}, digits]},
        "any": {},
        "last": {"type": "boolean"},
    }
    short = {"anyOf": [{"type": "string", "maxLength": 14}, {"type": "null"}]}
    definitions = {"all": object_of(properties, additionalProperties=True), "short": short}
    email = object_of({"to": {"type": "string", "format": "email"}})
    schemas = {"f": {"$ref": "#/$defs/all", "$defs": definitions}, "g": email}
    for name in schemas:
        choices = ask(server, schemas, 0, strict=True, fields={"n": 16}, required_tool=name)
        assert len(choices) >= 8
        assert {(len(choice.tool_calls), choice.text) for choice in choices} == {(1, "")}


STRING = {"type": "string"}
UNREADABLE = {
    "qwen3-coder": [("pattern", {"type": "string", "pattern": "^<.*>$"})],
    "minimax-m3": [
        ("additionalProperties", {"type": "object", "additionalProperties": STRING}),
        ("format", {"type": "string", "format": "date"}),
        ("anyOf", {"anyOf": [object_of({"a": STRING}), object_of({"a": {"type": "integer"}})]}),
    ],
}


@pytest.mark.parametrize("template", UNREADABLE)
def test_what_xml_cannot_hold_is_refused_only_if_strict(launch, folder, template):
    server = launch.serve(folder, chat_template=template_file(template))
    for keyword, parameter in [
        ("anyOf", {"type": ["string", "integer"], "minimum": 3}),
        ("anyOf", {"type": ["string", "array"], "items": STRING}),
        ("enum", {"enum": ["</parameter>]<]minimax[>["]}),
        *UNREADABLE[template],
    ]:
        check_refused_only_if_strict(
            server, parameter, f"{keyword}.*cannot be|cannot be.*{keyword}"
        )


def test_gemma_strings_keep_their_patterns_and_lengths(launch, folders):
    server = launch.serve(folders["gemma4"], chat_template=template_file("gemma4"))
    properties = {
        "time": {"type": "string", "pattern": r"^\d(\.\d{1,3})?$"},
        "short": {"type": "string", "minLength": 2, "maxLength": 4},
        "Any": {},
        "map": {"type": "object", "additionalProperties": {"type": "boolean"}},
        "listed": {"enum": [{"a b": ["}", None]}, "<|"]},
    }
    schemas = {"f": object_of(properties)}
    choices = ask(server, schemas, 0, strict=True, fields={"n": 24}, required_tool="f")
    assert len(choices) >= 12
    # They come in the order in which the template shows them.
    keys = {tuple(json.loads(choice.tool_calls[0].arguments_json)) for choice in choices}
    assert keys == {("Any", "listed", "map", "short", "time")}

    for keyword, parameter in [
        ("properties", object_of({"a:b": STRING})),
        ("propertyNames", {"type": "object", "propertyNames": {"pattern": "^.+$"}}),
        ("format", {"type": "string", "format": "json-pointer"}),
        ("enum", {"enum": [['<|"|>']]}),
    ]:
        check_refused_only_if_strict(server, parameter, f"{keyword}.*cannot be enforced")


def test_harmony_is_held_after_the_start_of_an_answer(launch, folders):
    server = launch.serve(folders["gpt-oss"], chat_template=template_file("gpt-oss"))
    begun = {"messages": [*ASK, {"role": "assistant", "content": "So"}]}
    begun["continue_final_message"] = True
    fields = {"constraint": {"choice": {"values": [" yes"]}}, "n": 16}
    fields["logit_bias"] = BIAS | {ord(" "): 20}
    choices = ask(server, {"f": ANSWER}, 0, fields=fields, **begun)
    assert {(choice.text, len(choice.tool_calls)) for choice in choices} == {(" yes", 0), ("", 1)}


def test_a_worker_takes_any_tool_that_is_not_strict(server):
    properties = {
        "empty": {"type": "number", "minimum": 2, "maximum": 1},
        "none": {"type": "integer", "minimum": 1, "maximum": 2, "multipleOf": 5},
        "itself": {"$ref": "#/properties/itself"},
        "long": {"type": "string", "minLength": 10**6, "maxLength": 10**7},
        "slow": {"type": "string", "pattern": "^((.{1,60}a){1,60}b){1,60}$"},
    }
    schemas = {"f": object_of(properties), "g": object_of({"a>b": STRING})}
    schemas["h"] = object_of({"a": {"type": "string", "pattern": r"\S" * 700}})  # Large, rewritten.
    ask(server, schemas, 0, fields={"max_tokens": 1}, tool_choice="TOOL_CHOICE_REQUIRED")


@pytest.mark.parametrize(("template", "start"), [("llama3.1", "{"), ("granite", "[{")])
def test_a_reply_that_starts_like_a_call_is_one(launch, folder, template, start):
    server = launch.serve(folder, chat_template=template_file(template))
    fields = {"n": 32, "logit_bias": BIAS | dict.fromkeys(b"[{ ", 26), "max_tokens": 100}
    tools = [json.dumps(function("f", None, strict=True))]
    chat = {"messages": ASK, "tools_json": tools}
    choices = server.generate(chat=chat, seed=0, temperature=4, **fields).choices
    assert any(choice.tool_calls for choice in choices)
    assert not any(choice.text.replace(" ", "").startswith(start) for choice in choices)


def test_reasoning_is_not_taken_for_the_answer_to_a_loose_regex(launch, folder):
    server = launch.serve(folder, chat_template=template_file("qwen3"))
    fields = {"constraint": {"regex": "[!-~]{1,20}"}, **SAMPLING, "n": 64, "max_tokens": 200}
    choices = server.generate(chat={"messages": ASK}, seed=0, **fields).choices
    texts = [choice.text for choice in choices if choice.finish_reason == STOP]
    assert len(texts) >= 32
    assert all(1 <= len(text) <= 20 for text in texts)


def test_a_cut_call_says_length(server):
    chat = {"messages": ASK, "tools_json": [json.dumps(function("f", ANSWER))]}
    (choice,) = server.generate(chat=chat | {"required_tool": "f"}, max_tokens=5).choices
    assert (choice.finish_reason, list(choice.tool_calls)) == (LENGTH, [])


def test_only_a_strict_tool_is_refused_for_its_schema(server):
    numbers = {"type": "array", "items": {"type": "integer"}, "uniqueItems": True}
    loose = {
        "a": numbers,
        "b": {},
        "c": {"type": "object"},
        "d": {"type": "string", "minLength": 1},
    }
    chat = {"messages": ASK, "required_tool": "f"}
    tools = [
        [json.dumps(function("f", {"type": "object", "properties": loose}, strict=strict))]
        for strict in (False, True)
    ]
    server.generate(chat=chat | {"tools_json": tools[0]}, max_tokens=1)
    with pytest.raises(grpc.RpcError, match=r'parameters of \\?"f\\?".*uniqueItems'):
        server.generate(chat=chat | {"tools_json": tools[1]}, max_tokens=1)


@pytest.mark.parametrize(
    "template", ["qwen3", "qwen3.5", "minimax-m3", "mistral-medium", "gemma4", "gpt-oss"]
)
def test_reasoning_is_free_before_a_constrained_answer(launch, folders, template):
    server = launch.serve(folders[template], chat_template=template_file(template))
    values = [" yes", "no</think>", "a<tool_call>"]
    if template == "gpt-oss":
        values[1] = "<|end|>no"
    fields = {"constraint": {"choice": {"values": values}}, **SAMPLING, "n": 16, "seed": 1}
    answer = server.generate(chat={"messages": ASK}, max_tokens=500, **fields)
    assert {choice.text for choice in answer.choices} <= set(values)
    assert any(choice.reasoning for choice in answer.choices)
    assert 0 < answer.usage.reasoning_tokens < answer.usage.completion_tokens
    if template in ("qwen3", "qwen3.5", "minimax-m3"):  # The others only ask the model not to.
        direct = server.generate(chat={"messages": ASK, "reasoning_effort": "none"}, **fields)
        assert direct.usage.reasoning_tokens == 0


def test_an_unknown_form_of_calls_is_warned_of_and_can_be_named(launch, folder):
    template = PUBLISHED / "glm4moe.jinja"
    chat = {"messages": ASK, "tools_json": [json.dumps(function("f", None))], "required_tool": "f"}
    unknown = launch.serve(folder, chat_template=template)
    assert "its form of calls is not known" in unknown.log
    with pytest.raises(grpc.RpcError, match="--tool-format"):
        unknown.generate(chat=chat)
    offered = {"messages": ASK, "tools_json": chat["tools_json"]}
    with pytest.raises(grpc.RpcError, match="with a constraint"):
        unknown.generate(chat=offered, constraint={"regex": "a"})
    with pytest.raises(grpc.RpcError, match="cannot be strict"):
        ask(unknown, {"f": ANSWER}, 0, strict=True)
    named = launch.serve(folder, chat_template=template, tool_format="hermes")
    assert "form of calls" not in named.log
    (call,) = named.generate(chat=chat, **SAMPLING, seed=1).choices[0].tool_calls
    assert (call.name, call.arguments_json) == ("f", "{}")


def test_run_takes_a_schema_from_a_file(folder, tmp_path):
    schema = {"type": "array", "items": {"type": "boolean"}, "minItems": 2, "maxItems": 2}
    file = tmp_path / "my schema.json"
    file.write_bytes(json.dumps(schema, indent=1).replace("\n", "\r\n").encode("utf-8-sig"))
    result = run("run", model=folder, device="cpu", threads=1, prompt="Go.", json_schema=file)
    jsonschema.validate(json.loads(result.stdout), schema)


def test_smollm2_makes_a_call_and_is_shown_its_result(launch):
    server = launch.serve(
        "HuggingFaceTB/SmolLM2-135M-Instruct", chat_template=template_file("smollm2")
    )
    schema = {"type": "object", "properties": {"city": {"type": "string"}}, "required": ["city"]}
    messages = [{"role": "user", "content": "What is the weather in Oslo?"}]
    chat = {"messages": messages, "tools_json": [json.dumps(function("weather", schema))]}
    greedy = {"temperature": 0, "max_tokens": 60}
    (asked,) = server.generate(chat=chat | {"required_tool": "weather"}, **greedy).choices
    (call,) = asked.tool_calls
    assert json.loads(call.arguments_json) == {"city": "Oslo"}
    messages.append({"role": "assistant", "tool_calls": [call]})
    messages.append({"role": "tool", "tool_call_id": call.id, "content": "Heavy snow in Oslo"})
    asked_text = '<tool_call>[{"name": "weather", "arguments": {"city": "Oslo"}}]</tool_call>'
    shown = server.generate(chat=chat, max_tokens=0, echo=True).choices[0].text
    assert f"assistant\n{asked_text}<|im_end|>" in shown and "Heavy snow" in shown
