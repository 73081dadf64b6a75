"""Tool calls and reasoning, from a model that recites them under published chat templates."""

import json

import openai
import pytest
from support.checkpoints import save_reciter
from support.openai_client import Client
from support.stubs import TOOL_CALLS, join
from support.tool_formats import PUBLISHED
from transformers import AutoTokenizer

ASK = [{"role": "user", "content": "Weather in Zürich?"}]
TOOLS = [
    {"type": "function", "function": {"name": name, "parameters": {"type": "object"}}}
    for name in ("weather", "add")
]
WEATHER = ("weather", {"city": "Zürich 🌲"})
ADD = ("add", {"terms": [1, 2.5]})


def hermes(name, arguments):
    call = json.dumps({"name": name, "arguments": arguments}, ensure_ascii=False)
    return f"<tool_call>\n{call}\n</tool_call>"


def llama3(name, arguments):
    return json.dumps({"name": name, "parameters": arguments}, ensure_ascii=False)


SCRIPTS = {
    "qwen3": {
        "call": hermes(*WEATHER),
        "thought": "<think>\nIt is cold.\n</think>\n\nTake a coat.",
        "paragraphs": "<think>\nOne.\n\nTwo.\n</think>\n\nWear a hat.\n\n\n\n\nOr stay in.\n",
        "all": f"<think>\nBoth.\n</think>\n\nOne moment.\n{hermes(*WEATHER)}\n{hermes(*ADD)}",
        "broken": '<tool_call>\n{"name": oops}\n</tool_call>',
    },
    "llama3_1": {
        "call": llama3(*WEATHER),
        "broken": '{"answer": "not a call"}',
    },
}


class Reciter:
    def __init__(self, launch, folder, template):
        self.scripts = SCRIPTS[template]
        self.cues = save_reciter(
            folder, self.scripts, (PUBLISHED / f"{template}.jinja").read_text()
        )
        self.tokenizer = AutoTokenizer.from_pretrained(folder)
        self.server = launch.serve(folder)
        self.client = Client(self.server)

    def say(self, script, messages=ASK, **fields):
        return self.client.chat(messages, logit_bias=self.cues[script], **fields)

    def prompt(self, messages=ASK, **options):
        render = self.tokenizer.apply_chat_template
        return render(messages, add_generation_prompt=True, **options)["input_ids"]


@pytest.fixture(scope="module")
def reciters(launch_shared, tmp_path_factory):
    return {name: Reciter(launch_shared, tmp_path_factory.mktemp(name), name) for name in SCRIPTS}


@pytest.fixture(params=SCRIPTS)
def model(request, reciters):
    return reciters[request.param]


def calls(answer):
    made = answer.choices[0].message.tool_calls or []
    return [(call.function.name, json.loads(call.function.arguments)) for call in made]


def test_a_call_and_its_result(model):
    answer = model.say("call", tools=TOOLS)
    (choice,) = answer.choices
    assert answer.prompt_token_ids == model.prompt(tools=TOOLS)
    assert (calls(answer), choice.finish_reason) == ([WEATHER], "tool_calls")
    assert choice.message.content is None

    result = {"role": "tool", "tool_call_id": choice.message.tool_calls[0].id, "content": "Snow"}
    sequel = model.say("broken", [*ASK, choice.message, result], tools=TOOLS)
    function = {"name": WEATHER[0], "arguments": WEATHER[1]}
    called = {"role": "assistant", "content": "", "tool_calls": [{"function": function}]}
    assert sequel.prompt_token_ids == model.prompt([*ASK, called, result], tools=TOOLS)


def test_what_is_not_a_call_stays_text(model):
    (choice,) = model.say("broken", tools=TOOLS).choices
    assert (choice.message.content, choice.finish_reason) == (model.scripts["broken"], "stop")
    cut = model.say("call", tools=TOOLS, max_tokens=6)
    assert (calls(cut), cut.choices[0].finish_reason) == ([], "length")
    assert cut.choices[0].message.content == model.tokenizer.decode(cut.choices[0].token_ids)


def test_tool_choice(model):
    none = model.say("call", tools=TOOLS, tool_choice="none")
    assert none.prompt_token_ids == model.prompt()
    assert (calls(none), none.choices[0].message.content) == ([], model.scripts["call"])

    def named(name):
        return {"tools": TOOLS, "tool_choice": {"type": "function", "function": {"name": name}}}

    assert calls(model.say("call", tools=TOOLS, tool_choice="required")) == [WEATHER]
    assert calls(model.say("call", **named("weather"))) == [WEATHER]
    with pytest.raises(openai.BadRequestError, match="tool_choice"):
        model.say("call", **named("unknown"))


def test_a_call_over_grpc(model):
    chat = {"messages": ASK, "tools_json": map(json.dumps, TOOLS)}
    (choice,) = join(model.server.stream(chat=chat, logit_bias=model.cues["call"])).choices
    assert [(call.name, json.loads(call.arguments_json)) for call in choice.tool_calls] == [WEATHER]
    assert choice.finish_reason == TOOL_CALLS


def test_reasoning_has_its_own_field(reciters):
    qwen = reciters["qwen3"]
    message = qwen.say("thought").choices[0].message
    assert (message.reasoning, message.content) == ("It is cold.", "Take a coat.")
    off = qwen.say("call", extra_body={"chat_template_kwargs": {"enable_thinking": False}})
    assert off.prompt_token_ids == qwen.prompt(enable_thinking=False) != qwen.prompt()


def test_reasoning_text_and_two_calls(reciters):
    answer = reciters["qwen3"].say("all", tools=TOOLS)
    message = answer.choices[0].message
    assert (message.reasoning, message.content) == ("Both.", "One moment.")
    assert calls(answer) == [WEATHER, ADD]
    assert len({call.id for call in message.tool_calls}) == 2
    assert calls(reciters["qwen3"].say("all", tools=TOOLS, parallel_tool_calls=False)) == [WEATHER]


@pytest.mark.parametrize("stop", ["\n\n", ".", "hat", "in.\n", "Two"])
def test_stops_apply_to_the_content(reciters, stop):
    qwen = reciters["qwen3"]
    thought, _, content = qwen.scripts["paragraphs"].partition("</think>\n\n")
    (choice,) = qwen.say("paragraphs", stop=[stop]).choices
    assert choice.message.reasoning == "One.\n\nTwo."
    assert choice.message.content == content.partition(stop)[0]
    if stop in content:
        end = len(thought + "</think>\n\n") + content.index(stop) + len(stop)
        ids = choice.token_ids
        assert len(qwen.tokenizer.decode(ids[:-1])) < end <= len(qwen.tokenizer.decode(ids))
        assert choice.stop_reason == stop


def test_a_stop_does_not_cut_a_call(model):
    assert calls(model.say("call", tools=TOOLS, stop=["\n", "city"])) == [WEATHER]
