"""The Messages API through the anthropic package, which is made to check every field's type."""

import json

import anthropic
import pydantic
import pytest
from support.agent_model import (
    ANSWER,
    CITY,
    CITY_SCHEMA,
    QUESTION,
    REPORT,
    THOUGHT,
    AgentModel,
    called,
    function,
)

WEATHER = {"name": "weather", "input_schema": CITY_SCHEMA}
ASKED = {"role": "user", "content": QUESTION}
REQUEST = {"model": AgentModel.NAME, "max_tokens": 1024, "messages": [ASKED]}
THINKING = {"type": "enabled", "budget_tokens": 1024}


class Report(pydantic.BaseModel):
    city: str
    celsius: int


@pytest.fixture(scope="module")
def model(launch_shared, tmp_path_factory):
    return AgentModel(launch_shared, tmp_path_factory.mktemp("agent"))


def connect(model, key=AgentModel.KEY):
    return anthropic.Anthropic(
        base_url=model.server.url,
        api_key=key,
        http_client=anthropic.DefaultHttpxClient(trust_env=False),
        _strict_response_validation=True,
    )


@pytest.fixture(scope="module")
def api(model):
    return connect(model).messages


def prompt_tokens(usage):
    return usage.input_tokens + usage.cache_read_input_tokens


def create(api, **fields):
    """A whole message, which is checked against its stream."""

    def summary(message):
        blocks = [block.model_dump(exclude_none=True) for block in message.content]
        usage = prompt_tokens(message.usage), message.usage.output_tokens
        return blocks, message.stop_reason, message.stop_sequence, usage

    fields = REQUEST | {"extra_body": {"seed": 1}} | fields
    whole = api.create(**fields)
    with api.stream(**fields) as stream:
        assert next(iter(stream)).message.usage.input_tokens == prompt_tokens(whole.usage)
        assert summary(stream.get_final_message()) == summary(whole)
    return whole


def test_text_and_usage(api, model):
    system = "Be brief. " * 30
    message = create(api, system=system)
    assert ([block.text for block in message.content], message.stop_reason) == (
        [ANSWER],
        "end_turn",
    )
    assert message._request_id in message.id
    prompt = model.render([{"role": "system", "content": system}, ASKED], enable_thinking=False)
    assert model.prompt_of("/v1/messages", **REQUEST, system=system) == prompt
    count = api.count_tokens(model=model.NAME, system=system, messages=[ASKED]).input_tokens
    again = api.create(**REQUEST, system=system).usage
    assert count == prompt_tokens(again) == len(model.tokenizer.encode(prompt)) - 1  # No BOS.
    assert again.cache_read_input_tokens > again.input_tokens > 0


def test_how_an_answer_ends(api):
    assert create(api, max_tokens=2).stop_reason == "max_tokens"
    stopped = create(api, stop_sequences=["cel"])
    assert (stopped.stop_reason, stopped.stop_sequence) == ("stop_sequence", "cel")
    assert stopped.content[0].text == ANSWER.partition("cel")[0]
    used = api.count_tokens(model=AgentModel.NAME, system="x", messages=[ASKED]).input_tokens
    full = api.create(**REQUEST, system="x" * (8190 - used))
    assert full.stop_reason == "model_context_window_exceeded"


def test_the_model_goes_on_from_an_assistants_words(model):
    messages = [ASKED, {"role": "assistant", "content": "It is"}]
    assert model.prompt_of("/v1/messages", max_tokens=1, messages=messages) == model.render(
        messages, add_generation_prompt=False, continue_final_message=True
    )


def test_a_tool_round_trip_with_thinking(api, model):
    fields = {"tools": [WEATHER], "thinking": THINKING}
    first = create(api, **fields)
    thought, call = first.content
    assert (thought.thinking, call.name, call.input) == (THOUGHT, "weather", CITY)
    assert first.stop_reason == "tool_use"
    result = {"type": "tool_result", "tool_use_id": call.id, "content": "Snow"}
    fields["messages"] = [
        ASKED,
        {"role": "assistant", "content": [block.model_dump() for block in first.content]},
        {"role": "user", "content": [result]},
    ]
    assert create(api, **fields).content[-1].text == ANSWER
    turns = [ASKED, called(("weather", CITY)), {"role": "tool", "content": "Snow"}]
    assert model.prompt_of("/v1/messages", **fields) == model.render(
        turns, tools=[function("weather")]
    )


def test_tool_choice(api):
    assert create(api, tools=[WEATHER], tool_choice={"type": "none"}).content[0].text == ANSWER
    # The model would call `weather`.
    other = {"name": "sky", "input_schema": CITY_SCHEMA | {"properties": {"city": {"const": 1}}}}
    choice = {"type": "tool", "name": "sky", "disable_parallel_tool_use": True}
    (call,) = create(api, tools=[WEATHER, other], tool_choice=choice).content
    assert (call.name, call.input) == ("sky", {"city": 1})


def test_structured_output(api):
    assert api.parse(**REQUEST, output_format=Report).parsed_output == Report(**REPORT)
    forced = create(api, output_config={"format": {"type": "json_schema", "schema": {"const": 7}}})
    assert json.loads(forced.content[0].text) == 7


def test_what_a_coding_agent_sends(model):
    def text(words):
        return {"type": "text", "text": words, "cache_control": {"type": "ephemeral"}}

    source = {"type": "text", "media_type": "text/plain", "data": "Cold."}
    failure = {"type": "tool_result", "tool_use_id": "1", "content": [text("No")], "is_error": True}
    call = {"type": "tool_use", "id": "1", "name": "weather", "input": CITY}
    fields = {
        "model": model.NAME,
        "max_tokens": 32000,
        "system": [text("x-anthropic-billing-header: cch=1;"), text("Write code."), text("Ask.")],
        "messages": [
            {"role": "user", "content": [{"type": "document", "source": source}, text(QUESTION)]},
            {"role": "assistant", "content": [text("On it."), call]},
            {"role": "user", "content": [failure]},
            {"role": "system", "content": "Hurry."},
        ],
        "tools": [WEATHER | {"description": "Looks.", "cache_control": {"type": "ephemeral"}}],
        "thinking": {"type": "adaptive"},
        "output_config": {"effort": "high"},
        "context_management": {"edits": [{"type": "clear_thinking_20251015", "keep": "all"}]},
        "metadata": {"user_id": "one"},
    }
    beta = connect(model).beta.messages
    with beta.stream(**fields, betas=["context-management-2025-06-27"]) as stream:
        assert stream.get_final_text() == ANSWER
    turns = [
        {"role": "system", "content": "Write code.\nAsk."},
        {"role": "user", "content": f"Cold.\n{QUESTION}"},
        called(("weather", CITY), content="On it.", reasoning=""),
        {"role": "tool", "content": "Error: No"},
        {"role": "user", "content": "Hurry."},
    ]
    assert model.prompt_of("/v1/messages", **fields) == model.render(
        turns, tools=[function("weather", description="Looks.")]
    )


@pytest.mark.parametrize(
    ("fields", "status", "kind", "words"),
    [
        ({"max_tokens": -1}, 400, "invalid_request_error", "max_tokens"),
        ({"stop_sequences": [""]}, 400, "invalid_request_error", "stop_sequences"),
        ({"container": "c"}, 400, "invalid_request_error", "container"),
        ({"tools": [{"type": "web_search_20250305"}]}, 400, "invalid_request_error", "tools[0]"),
        ({"system": "x" * 9000}, 400, "invalid_request_error", "prompt is too long"),
        ({"key": "wrong"}, 401, "authentication_error", "API key"),
        ({"model": "other"}, 404, "not_found_error", "model"),
        ({"system": "x" * (1 << 20)}, 413, "request_too_large", "--max-body"),
    ],
    ids=lambda value: str(value)[:24],
)
def test_errors_have_anthropics_shape(model, fields, status, kind, words):
    fields = REQUEST | fields
    api = connect(model, fields.pop("key", model.KEY)).messages
    with pytest.raises(anthropic.APIStatusError) as refusal:
        api.create(**fields)
    body = refusal.value.body
    assert (refusal.value.status_code, body["type"], body["error"]["type"]) == (
        status,
        "error",
        kind,
    )
    assert words in body["error"]["message"]


@pytest.mark.parametrize("bearer", [None, "Bearer placeholder"])
def test_the_key_may_come_as_x_api_key(model, bearer):
    def status(key):
        headers = {"Authorization": bearer, "X-Api-Key": key}
        url = f"{model.server.url}/v1/messages"
        return model.server.http.post(url, json=REQUEST, headers=headers).status_code

    assert (status(model.KEY), status("wrong")) == (200, 401)


def test_a_path_that_we_lack_has_it_too(api):
    with pytest.raises(anthropic.NotFoundError) as refusal:
        api.batches.list()
    assert refusal.value.body["type"] == "error"
