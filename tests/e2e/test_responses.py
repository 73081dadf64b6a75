"""The Responses API through the openai package, which is made to check every field's type."""

import itertools
import json

import openai
import pydantic
import pytest
from support.agent_model import (
    ANSWER,
    CITY,
    CITY_SCHEMA,
    PATCH,
    QUESTION,
    REPORT,
    THOUGHT,
    AgentModel,
    called,
    function,
)

WEATHER = {"type": "function", "name": "weather", "parameters": CITY_SCHEMA}
ASKED = {"role": "user", "content": QUESTION}


class Report(pydantic.BaseModel):
    city: str
    celsius: int


@pytest.fixture(scope="module")
def model(launch_shared, tmp_path_factory):
    return AgentModel(launch_shared, tmp_path_factory.mktemp("agent"))


def connect(model, key=AgentModel.KEY):
    return openai.OpenAI(
        base_url=f"{model.server.url}/v1",
        api_key=key,
        http_client=openai.DefaultHttpxClient(trust_env=False),
        _strict_response_validation=True,
    ).responses


@pytest.fixture(scope="module")
def api(model):
    return connect(model)


def said(response):
    return [item.model_dump(exclude={"id"}) for item in response.output]


def create(api, **fields):
    """A whole response, which is checked against its stream."""
    fields = {"model": AgentModel.NAME, "extra_body": {"seed": 1}, **fields}
    whole = api.create(**fields)
    events = list(api.create(**fields, stream=True))
    assert [event.sequence_number for event in events] == list(range(len(events)))
    assert (events[0].type, events[-1].type) == ("response.created", f"response.{whole.status}")
    last = events[-1].response
    assert said(last) == said(whole) and last.usage.total_tokens == whole.usage.total_tokens
    by_item = itertools.groupby(events[2:-1], lambda event: event.output_index)
    for item, (_, group) in zip(last.output, by_item, strict=True):
        added, *middle, done = group
        assert (added.type, added.item.id, done.item) == (
            "response.output_item.added",
            item.id,
            item,
        )
        text = "".join(event.delta for event in middle if event.type.endswith(".delta"))
        kept = item.model_dump()
        assert text == (kept.get("arguments") or kept.get("input") or kept["content"][0]["text"])
    return whole


def result(call, output="Snow"):
    return {"type": f"{call.type}_output", "call_id": call.call_id, "output": output}


def test_text_reasoning_and_usage(api, model):
    fields = {"instructions": "Be brief. " * 30, "input": QUESTION}
    response = create(api, **fields)
    assert (response.output[0].content[0].text, response.output_text) == (THOUGHT, ANSWER)
    assert model.prompt_of("/v1/responses", **fields) == model.render(
        [{"role": "system", "content": fields["instructions"]}, ASKED]
    )
    usage = api.create(model=model.NAME, **fields).usage
    assert 0 < usage.input_tokens_details.cached_tokens < usage.input_tokens
    assert 0 < usage.output_tokens_details.reasoning_tokens < usage.output_tokens
    plain = create(api, input=QUESTION, reasoning={"effort": "none"})
    assert [item.type for item in plain.output] == ["message"]


def test_a_cut_answer_is_incomplete(api):
    response = create(api, input=QUESTION, reasoning={"effort": "none"}, max_output_tokens=2)
    assert (response.status, response.output[0].status) == ("incomplete", "incomplete")
    assert response.incomplete_details.reason == "max_output_tokens"


def test_parse(api, model):
    fields = {"model": model.NAME, "input": QUESTION, "text_format": Report}
    assert api.parse(**fields).output_parsed == Report(**REPORT)
    with api.stream(**fields) as stream:
        assert stream.get_final_response().output_parsed == Report(**REPORT)
    # The model would say something else.
    schema = {"type": "json_schema", "name": "x", "schema": {"enum": ["rain"]}}
    forced = create(api, input=QUESTION, text={"format": schema}, reasoning={"effort": "none"})
    assert json.loads(forced.output_text) == "rain"


def test_a_tool_round_trip_with_and_without_the_store(api, model):
    first = create(api, input=QUESTION, tools=[WEATHER], instructions="For one turn only.")
    _, call = first.output
    assert (call.name, json.loads(call.arguments)) == ("weather", CITY)
    stored = {"previous_response_id": first.id, "input": [result(call)], "tools": [WEATHER]}
    assert create(api, **stored).output_text == ANSWER

    items = [ASKED, *(item.model_dump() for item in first.output), result(call)]
    turns = [ASKED, called(("weather", CITY)), {"role": "tool", "content": "Snow"}]
    expected = model.render(turns, tools=[function("weather")])
    assert model.prompt_of("/v1/responses", **stored) == expected
    assert model.prompt_of("/v1/responses", input=items, tools=[WEATHER]) == expected


def test_a_stored_response_belongs_to_its_key(api, model):
    def follow(client, response):
        return client.create(model=model.NAME, previous_response_id=response.id, input="More.")

    *_, last = api.create(model=model.NAME, input=QUESTION, stream=True)
    first = last.response
    assert api.retrieve(first.id) == first
    second = follow(api, first)
    stranger = connect(model, model.OTHER_KEY)
    for attempt in (stranger.retrieve, stranger.delete):
        with pytest.raises(openai.NotFoundError):
            attempt(first.id)
    api.delete(first.id)
    unstored = api.create(model=model.NAME, input=QUESTION, store=False)
    for client, gone in ((stranger, second), (api, first), (api, unstored)):
        with pytest.raises(openai.NotFoundError, match="previous_response_id"):
            follow(client, gone)
    assert follow(api, second).usage.input_tokens > second.usage.input_tokens


def test_what_a_coding_agent_sends(api, model):
    def message(role, text):
        return {"type": "message", "role": role, "content": [{"type": "input_text", "text": text}]}

    grammar = {"type": "grammar", "syntax": "lark", "definition": "start: /.+/"}
    fields = {
        "instructions": "Write code.",
        "input": [message("developer", "Ask first."), message("user", "Here."), ASKED],
        "tools": [
            {"type": "namespace", "name": "maps", "description": "Maps.", "tools": [WEATHER]},
            {"type": "custom", "name": "apply_patch", "format": grammar},
            {"type": "web_search", "external_web_access": False},
        ],
        "tool_choice": "auto",
        "parallel_tool_calls": True,
        "reasoning": {"summary": "auto"},
        "include": ["reasoning.encrypted_content"],
        "prompt_cache_key": "thread",
        "store": False,
    }
    response = create(api, **fields, extra_body={"seed": 1, "client_metadata": {"turn": "1"}})
    _, _, lookup, patch = response.output
    assert (lookup.namespace, lookup.name, json.loads(lookup.arguments)) == (
        "maps",
        "weather",
        CITY,
    )
    assert (patch.type, patch.name, patch.input) == ("custom_tool_call", "apply_patch", PATCH)

    fields["input"] += [item.model_dump() for item in response.output]
    fields["input"] += [result(lookup), result(patch, [{"type": "input_text", "text": "Done"}])]
    turns = [
        {"role": "system", "content": "Write code.\nAsk first."},
        {"role": "user", "content": f"Here.\n{QUESTION}"},
        called(("maps__weather", CITY), ("apply_patch", {"input": PATCH}), content="On it."),
        {"role": "tool", "content": "Snow"},
        {"role": "tool", "content": "Done"},
    ]
    text = {"type": "object", "properties": {"input": {"type": "string"}}, "required": ["input"]}
    tools = [
        function("maps__weather", description="Maps."),
        function("apply_patch", text, description="The input follows this grammar:\nstart: /.+/"),
    ]
    assert model.prompt_of("/v1/responses", **fields) == model.render(turns, tools=tools)


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize(
    ("field", "value"),
    [
        ("input", "x" * 9000),
        ("input", [{"role": "user", "content": [{"type": "input_image"}]}]),
        ("input", [{"type": "item_reference", "id": "msg_1"}]),
        ("max_output_tokens", -1),
        ("tools", [{"type": "web_search"}]),
        ("text", {"format": {"type": "json_schema", "schema": {"type": "nothing"}}}),
        ("include", ["message.output_text.logprobs"]),
        ("background", True),
        ("truncation", "auto"),
        ("conversation", "conv_1"),
    ],
    ids=lambda value: str(value)[:24],
)
def test_a_refusal_names_the_field(api, field, value, stream):
    with pytest.raises(openai.BadRequestError) as refusal:
        api.create(model=AgentModel.NAME, input=QUESTION, stream=stream, extra_body={field: value})
    assert refusal.value.param.startswith(field)
