"""Our templates, judged by transformers' rendering of the same ones."""

import functools
import itertools
import json
import os
import random
import re
import subprocess
from pathlib import Path

import pytest
from jinja_cases import EXPRESSIONS, STATEMENTS, VARIABLES, random_expression, random_layout
from support import tool_formats
from support.tool_formats import (
    OWN,
    PUBLISHED,
    REPOSITORIES,
    function,
    random_object,
    template_file,
    text_files,
)
from tokenizers import Tokenizer, models
from transformers import PreTrainedTokenizerFast

HERE = Path(__file__).resolve().parent
BUILD = Path(os.environ.get("LONGLEAF_BUILD", HERE.parents[2] / "build"))
FAMILIES = ("smollm2", "llama3", "mistral", "qwen", "gemma3", "gemma4", "gptoss")
TEMPLATES = sorted(OWN.glob("*.jinja")) + [
    path for family in FAMILIES for path in sorted(PUBLISHED.glob(f"{family}*.jinja"))
]
TOKENS = {"bos_token": "<s>", "eos_token": "</s>"}


def say(role, content, **more):
    return {"role": role, "content": content, **more}


def call(name, **arguments):
    return {"id": "a1b2c3d4e", "type": "function", "function": dict(name=name, arguments=arguments)}


def tool(name, **properties):
    parameters = {"type": "object", "properties": properties, "required": list(properties)}
    function = {"name": name, "description": 'It\'s "<b>" & é\n', "parameters": parameters}
    return {"type": "function", "function": function}


TOOLS = [
    tool("weather", city={"type": "string", "enum": ["Zürich", "東京"]}),
    tool("add", terms={"type": "array", "items": {"type": "number", "maximum": 1e21}}),
]
SYSTEM = say("system", " Be brief.\n")
USER = say("user", "\u3000Héllo 🌲 {{ 7 * 7 }} {% endfor %}\r\n")
WEATHER = call("weather", city="Zürich", days=[1, 2.0, None], exact=True)
RESULT = say("tool", '{"sky": "clear"}', tool_call_id="a1b2c3d4e")
CONVERSATIONS = [
    [USER],
    [SYSTEM, USER, say("assistant", " Hi. "), say("user", "")],
    [USER, USER],
    [say("user", [{"type": "text", "text": "In parts "}])],
    [USER, say("assistant", "<think>\nHm.\n</think>\n\nYes."), USER, say("assistant", "It is ")],
    [USER, say("assistant", "Yes.", reasoning_content="\nHm.\n")],
    [USER, say("assistant", "Yes.", reasoning="Hm.", tool_calls=None)],
    [SYSTEM, USER, say("assistant", None, tool_calls=[WEATHER]), RESULT],
    [USER, say("assistant", "", tool_calls=[WEATHER]), RESULT, say("assistant", "Clear."), USER],
    [USER, say("assistant", "Both.", tool_calls=[WEATHER, call("add")]), RESULT, RESULT],
]
OPTIONS = [
    {},
    {"tools": TOOLS},
    {"tools": [], "add_generation_prompt": False},
    {"add_generation_prompt": False, "continue_final_message": True},
    {"tools": TOOLS, "kwargs": {"enable_thinking": False, "tools_in_user_message": False}},
    {"tools": TOOLS, "kwargs": {"enable_thinking": True, "thinking": True}},
    {"kwargs": {"builtin_tools": ["code_interpreter", "search"], "bos_token": "<start>"}},
]


@pytest.fixture(scope="module")
def probe():
    command = [BUILD / "tests/coordinator/text/template_probe"]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as process:

        def ask(**request):
            process.stdin.write(json.dumps(request, default=str).encode() + b"\n")
            process.stdin.flush()
            return json.loads(process.stdout.readline())

        yield ask
    assert process.returncode == 0


@pytest.fixture(scope="module")
def judge():
    return PreTrainedTokenizerFast(tokenizer_object=Tokenizer(models.BPE()), **TOKENS)


def their_text(tokenizer, messages, kwargs=None, **options):
    """None if transformers refuses."""
    options = {"add_generation_prompt": True, **options, **(kwargs or {})}
    try:
        return tokenizer.apply_chat_template(messages, tokenize=False, **options)
    except Exception:
        return None


def save(folder, files):
    for name, content in files.items():
        text = content if isinstance(content, str) else json.dumps(content)
        (folder / name).parent.mkdir(exist_ok=True)
        (folder / name).write_bytes(text.encode())
    return folder


def save_template(folder, path):
    return save(folder, {"chat_template.jinja": path.read_text(), "tokenizer_config.json": TOKENS})


def compare_chats(probe, folder, tokenizer, **template):
    rendered = 0
    for messages in CONVERSATIONS:
        for options in OPTIONS:
            expected = their_text(tokenizer, messages, **options, **template)
            ours = probe(folder=folder, messages=messages, **options)
            assert ours.get("text") == expected, (ours.get("error"), messages, options)
            rendered += expected is not None
    assert rendered >= 10


def compare_source(probe, judge, source):
    """Whether it renders. If Jinja refuses it, so must we."""
    expected = their_text(judge, [USER], VARIABLES, chat_template=source)
    ours = probe(source=source, variables=VARIABLES)
    assert ours.get("text") == expected, (source, ours.get("error"))
    return expected is not None


def test_each_family_has_its_published_template():
    wanted = {"smollm2", "llama3", "llama3_1", "llama3_2", "mistral", "qwen2_5", "qwen3"}
    wanted |= {"qwen3_vl", "gemma3", "gemma4", "gemma4_v10", "gptoss"}
    assert wanted <= {path.stem for path in TEMPLATES}


@pytest.mark.parametrize("path", TEMPLATES, ids=lambda path: path.stem)
def test_published_template(probe, judge, tmp_path, path):
    compare_chats(probe, save_template(tmp_path, path), judge, chat_template=path.read_text())


@pytest.mark.parametrize("name", REPOSITORIES)
def test_a_template_as_downloaded(probe, name):
    folder = text_files(name)
    compare_chats(probe, folder, PreTrainedTokenizerFast.from_pretrained(folder))


@pytest.mark.parametrize("source", [f"{{{{ {e} }}}}" for e in EXPRESSIONS] + STATEMENTS)
def test_construct(probe, judge, source):
    assert compare_source(probe, judge, source)


def test_random_whitespace_control(probe, judge):
    rng = random.Random(1)
    assert all(compare_source(probe, judge, random_layout(rng)) for _ in range(400))


def test_random_expressions(probe, judge):
    rng = random.Random(2)
    sources = [f"{{{{ {random_expression(rng)} }}}}" for _ in range(1000)]
    assert sum(compare_source(probe, judge, source) for source in sources) > 500


SHOW = "{{ bos_token }}|{{ eos_token }}|{{ pad_token }}|{{ tools is none }}"
NAMED = [{"name": "tool_use", "template": "T" + SHOW}, {"name": "default", "template": SHOW}]
AS_OBJECT = {"__type": "AddedToken", "content": "<b>", "special": True}
CONFIG = {"chat_template": SHOW, "bos_token": AS_OBJECT, "eos_token": "<e>", "pad_token": None}
TOKEN_MAP = {"special_tokens_map.json": {"eos_token": {"content": "<m>"}}}


@pytest.mark.parametrize(
    "files",
    [
        {"tokenizer_config.json": CONFIG},
        {"tokenizer_config.json": {**CONFIG, "chat_template": NAMED}},
        {"tokenizer_config.json": CONFIG, **TOKEN_MAP},
        {"tokenizer_config.json": {**CONFIG, "added_tokens_decoder": {}}, **TOKEN_MAP},
        {"tokenizer_config.json": CONFIG, "chat_template.jinja": "own\r\n" + SHOW + "\r\n"},
        {
            "tokenizer_config.json": CONFIG,
            "chat_template.jinja": "own",
            "additional_chat_templates/tool_use.jinja": "tools",
        },
    ],
)
def test_files_load_as_in_transformers(probe, tmp_path, files):
    save(tmp_path, {**files, "tokenizer.json": Tokenizer(models.BPE()).to_str()})
    tokenizer = PreTrainedTokenizerFast.from_pretrained(tmp_path)
    for tools in (None, TOOLS):
        ours = probe(folder=tmp_path, messages=[USER], tools=tools)
        assert ours["text"] == their_text(tokenizer, [USER], tools=tools)


@pytest.mark.parametrize(
    "files",
    [{"chat_template.json": {"chat_template": "own"}}, {"chat_template.jinja": "\ufeffown"}],
)
def test_a_template_file_wins_over_the_config(probe, tmp_path, files):
    save(tmp_path, {**files, "tokenizer_config.json": CONFIG})
    assert probe(folder=tmp_path, messages=[USER])["text"] == "own"


ROLES = {"chat_template.jinja": "{{ messages[0].role }}"}
CONTINUE = {"add_generation_prompt": False, "continue_final_message": True}


@pytest.mark.parametrize(
    ("files", "chat", "error"),
    [
        ({}, {}, "no chat template"),
        ({"chat_template.jinja": "\n{% include 'x' %}"}, {}, "jinja: chat template, line 2"),
        ({"tokenizer_config.json": "{"}, {}, "tokenizer_config.json: invalid JSON"),
        ({"tokenizer_config.json": {"chat_template": 3}}, {}, "must be a string, or a list"),
        (ROLES, {"messages": []}, "messages must be"),
        (ROLES, {"messages": ["hi"]}, "messages must be"),
        (ROLES, {"tools": {}}, "tools must be"),
        (ROLES, {"kwargs": []}, "must be an object"),
        (ROLES, {"kwargs": {"messages": []}}, "cannot set messages"),
        (ROLES, {"continue_final_message": True}, "add_generation_prompt to be false"),
        (ROLES, CONTINUE, "drops or rewrites the final message"),
        (ROLES, {**CONTINUE, "messages": [say("assistant", None)]}, "with text in it"),
    ],
)
def test_errors_name_the_cause(probe, tmp_path, files, chat, error):
    assert error in probe(folder=save(tmp_path, files), **{"messages": [USER], **chat})["error"]


def source_of(file):
    text = file.read_text()
    return json.loads(text)["chat_template"] if file.suffix == ".json" else text


@pytest.mark.parametrize("name", ["granite", "smollm3", "smollm2"])
def test_a_template_given_as_a_file(probe, judge, tmp_path, name):
    file = template_file(name)
    folder = save(tmp_path, {"tokenizer_config.json": CONFIG | TOKENS})
    compare_chats(functools.partial(probe, file=file), folder, judge, chat_template=source_of(file))


@pytest.mark.parametrize(
    ("name", "content", "outcome"),
    [
        ("my template.txt", "a\r\n{{ 1 }}\r\n".encode("utf-16"), "a\n1"),
        ("t.jinja", "{{ 1 }}".encode("utf-8-sig"), "1"),
        ("t.json", json.dumps({"chat_template": NAMED}).encode("utf-8-sig"), "|||True"),
        ("t.jinja", json.dumps('{{ "a" }}\nb').encode(), "a\nb"),
        ("t.json", b'{"chat_template": "a",}', "t.json: invalid JSON"),
        ("t.json", b'{"model_type": "llama"}', "t.json is JSON, but has no chat_template"),
        ("t.jinja", b"\n", "t.jinja is empty"),
        ("t.jinja", b"\n{% if %}", "t.jinja: chat template, line 2"),
    ],
)
def test_a_template_as_people_save_it(probe, tmp_path, name, content, outcome):
    (tmp_path / name).write_bytes(content)
    answer = probe(folder=tmp_path, file=tmp_path / name, messages=[USER])
    assert answer.get("text") == outcome or outcome in answer["error"]


def cut_anywhere(rng, text):
    cuts = sorted(rng.choices(range(len(text) + 1), k=rng.randint(0, len(text))))
    return [text[start:end] for start, end in itertools.pairwise([0, *cuts, len(text)])]


@pytest.mark.parametrize("name", tool_formats.TEMPLATES)
def test_calls_as_the_template_writes_them_make_the_round_trip(probe, judge, tmp_path, name):
    file, expected_format = template_file(name), tool_formats.TEMPLATES[name][1]
    folder = save(tmp_path, {"tokenizer_config.json": TOKENS})
    ask = functools.partial(probe, folder=folder, file=file, must_show_all=True)
    rng = random.Random(name)
    for _ in range(60):
        drawn = {f"tool_{i}": random_object(rng) for i in range(3)}
        tools = [function(tool, schema) for tool, (schema, _) in drawn.items()]
        names = rng.choices(
            list(drawn), k=1 if name in ("llama3.1", "gpt-oss") else rng.randint(1, 3)
        )
        calls = [call(tool) for tool in names]
        for made in calls:
            made["function"]["arguments"] = drawn[made["function"]["name"]][1]
        answer = say("assistant", "", tool_calls=calls)
        options = {"tools": tools, "add_generation_prompt": False}
        whole = ask(messages=[USER, answer], **options)["text"]
        if "tool_calls" in source_of(file):  # Otherwise transformers leaves the calls out.
            assert whole == their_text(
                judge, [USER, answer], chat_template=source_of(file), **options
            )
        prompt = ask(messages=[USER], tools=tools)["text"]
        assert whole.startswith(prompt)
        reply = re.sub(
            r"(<\|\w+\|>|</s>|\[e~\[|<\|tool_response>)\s*\Z", "", whole.removeprefix(prompt)
        )

        parsed = ask(messages=[USER], tools=tools, reply=cut_anywhere(rng, reply))
        assert (parsed["tool_format"], parsed["content"]) == (expected_format, ""), reply
        found = [(made["name"], json.loads(made["arguments"])) for made in parsed["calls"]]
        printed = functools.partial(json.dumps, sort_keys=name == "gemma4")  # As its template does.
        assert printed(found) == printed([(tool, drawn[tool][1]) for tool in names]), reply
        assert parsed["pieces"] == parsed["calls"]
        # The arguments are now JSON text, as a client sends them back.
        for made, again in zip(calls, parsed["calls"], strict=True):
            made["function"] = again
        assert ask(messages=[USER, answer], **options)["text"] == whole
        assert ask(messages=[USER], reply=reply)["calls"] == []


def test_calls_are_written_for_granite_as_it_writes_them(probe, tmp_path):
    messages = [USER, say("assistant", None, tool_calls=[call("add", a=1), call("add")]), RESULT]
    answer = probe(
        folder=tmp_path, file=template_file("granite"), messages=messages, must_show_all=True
    )
    calls = '[{"name": "add", "arguments": {"a": 1}}, {"name": "add", "arguments": {}}]'
    assert f"assistant<|end_of_role|><|tool_call|>{calls}<|end_of_text|>" in answer["text"]


@pytest.mark.parametrize("given", ["call_" + "x" * 40, "toolu_01A", "", "é" * 9, "a1b2c3d4e"])
def test_any_id_suits_mistrals_template(probe, tmp_path, given):
    calls = [WEATHER | {"id": given}, WEATHER | {"id": given + "2"}]
    messages = [USER, say("assistant", "", tool_calls=calls), RESULT | {"tool_call_id": given}]
    folder = save_template(tmp_path, OWN / "mistral_like.jinja")
    text = probe(folder=folder, messages=messages, must_show_all=True)["text"]
    first, second, result = re.findall(r'(?:"id": "|<result )([a-zA-Z0-9]{9})[">]', text)
    assert first == result != second
    assert (first == given) == (given == "a1b2c3d4e")


def test_harmony_shows_every_part_of_a_chat(probe, judge, tmp_path):
    file = template_file("gpt-oss")
    first, second = WEATHER | {"id": "1"}, call("add") | {"id": "2"}
    results = [say("tool", f"Result {id}", tool_call_id=id) for id in "21"]
    asked = say("assistant", "Both.", reasoning="Hm.", tool_calls=[first, second])
    messages = [SYSTEM, say("system", "Be kind."), USER, asked, *results, say("system", "Hurry.")]
    tools = [{"type": "function", "function": {"name": "add"}}]
    ours = probe(folder=tmp_path, file=file, messages=messages, tools=tools, must_show_all=True)
    fitted = [
        say("system", " Be brief.\n\n\nBe kind."),
        USER,
        say("assistant", "", thinking="Hm.\n\nBoth.", tool_calls=[first]),
        results[1],
        say("assistant", "", tool_calls=[second]),
        results[0],
        say("user", "Hurry."),
    ]
    tools[0]["function"]["description"] = ""
    assert ours["text"] == their_text(judge, fitted, tools=tools, chat_template=file.read_text())


@pytest.mark.parametrize(
    ("effort", "shown"), [("", "medium"), ("none", "low"), ("high", "high"), ("xhigh", "high")]
)
def test_harmony_is_told_an_effort_that_it_knows(probe, tmp_path, effort, shown):
    file = template_file("gpt-oss")
    text = probe(folder=tmp_path, file=file, messages=[USER], reasoning_effort=effort)["text"]
    assert f"Reasoning: {shown}\n" in text


def test_gemma_goes_on_reasoning_after_a_result(probe, tmp_path):
    asked = say("assistant", "On it.", reasoning="Hm.", tool_calls=[WEATHER])
    parsed = probe(
        folder=save_template(tmp_path, PUBLISHED / "gemma4_v10.jinja"),
        messages=[USER, asked, RESULT],
        reasoning_effort="low",
        must_show_all=True,
        reply="a<channel|>b",
    )
    assert "<|channel>thought\nHm.\n<channel|>On it.<|tool_call>call:weather{" in parsed["text"]
    assert parsed["text"].endswith("<tool_response|><|channel>thought\n")
    assert (parsed["content"], parsed["reasoning"]) == ("b", "a")


def test_an_effort_makes_granite_think(probe, tmp_path):
    ask = functools.partial(probe, folder=tmp_path, file=template_file("granite"), messages=[USER])
    parsed = ask(reasoning_effort="low", reply="<think>a</think><response>b</response>")
    assert parsed["text"] == ask(kwargs={"thinking": True})["text"] != ask()["text"]
    assert (parsed["content"], parsed["reasoning"]) == ("b", "a")
    assert ask(reasoning_effort="none") == ask()


def test_no_effort_is_no_error_where_reasoning_cannot_be_turned_off(probe, tmp_path):
    ask = functools.partial(
        probe, folder=save_template(tmp_path, PUBLISHED / "mistral_large_4.jinja")
    )
    assert '"reasoning_effort": "low"' in ask(messages=[USER], reasoning_effort="low")["text"]
    assert ask(messages=[USER], reasoning_effort="none") == ask(messages=[USER])
    assert "must be one of" in ask(messages=[USER], reasoning_effort="odd")["error"]


@pytest.mark.parametrize(
    ("name", "kwargs", "reply", "reasoning"),
    [
        ("qwen3", {}, "<think>a</think>b", "a"),
        ("qwen3", {}, "b", ""),
        ("qwen3", {"enable_thinking": False}, "b", ""),
        ("qwen3_thinking_2507", {}, "a</think>b", "a"),
        ("gemma4_v10", {"enable_thinking": True}, "<|channel>thought\na\n<channel|>b", "a"),
        ("gemma4_v10", {}, "b", ""),
        ("gptoss", {}, "<|channel|>analysis<|message|>a<|end|><|channel|>final<|message|>b", "a"),
    ],
)
def test_only_the_template_opens_reasoning(probe, tmp_path, name, kwargs, reply, reasoning):
    folder = save_template(tmp_path, PUBLISHED / f"{name}.jinja")
    parsed = probe(folder=folder, messages=[say("user", "<think>")], kwargs=kwargs, reply=reply)
    assert (parsed["content"], parsed["reasoning"]) == ("b", reasoning)


@pytest.mark.parametrize(
    ("effort", "reply", "reasoning"),
    [
        ("high", "a</mm:think>b", "a"),
        ("none", "b", ""),
        ("", "<mm:think>a</mm:think>b", "a"),
        ("", "</mm:think>b", ""),
    ],
)
def test_minimax_reasons_between_its_own_tags(probe, tmp_path, effort, reply, reasoning):
    folder = save_template(tmp_path, OWN / "minimax_like.jinja")
    messages = [say("user", "<think> or <mm:think>?")]
    parsed = probe(folder=folder, messages=messages, reasoning_effort=effort, reply=reply)
    assert (parsed["content"], parsed["reasoning"]) == ("b", reasoning)
