"""Agent frameworks at their default settings, told only the server's address and key.

Each is imported by its own tests: that takes seconds, and must follow the switches below.
"""

import asyncio
import json
import socket

import pydantic
import pytest
from support.agent_model import ANSWER, CITY, QUESTION, REPORT, AgentModel, function

ASKED = {"role": "user", "content": QUESTION}
TOO_LONG = "x" * 9000
OFFLINE = {
    "OPENAI_AGENTS_DISABLE_TRACING": "1",
    "LANGSMITH_TRACING": "false",
    "LITELLM_LOCAL_MODEL_COST_MAP": "True",
    "LITELLM_LOCAL_ANTHROPIC_BETA_HEADERS": "True",
    "LITELLM_MODE": "PRODUCTION",  # Otherwise it reads .env files.
    "no_proxy": "127.0.0.1",
}

both_ways = pytest.mark.parametrize("stream", [False, True], ids=["whole", "streamed"])


class Report(pydantic.BaseModel):
    city: str
    celsius: int


@pytest.fixture(scope="module")
def model(launch_shared, tmp_path_factory):
    return AgentModel(launch_shared, tmp_path_factory.mktemp("agent"))


@pytest.fixture(autouse=True)
def only_our_server(model, monkeypatch):
    """Points the clients at the server, and stops and fails one that seeks any other host."""
    settings = {"OPENAI_BASE_URL": f"{model.server.url}/v1", "OPENAI_API_KEY": model.KEY}
    for name, value in (OFFLINE | settings).items():
        monkeypatch.setenv(name, value)
    strays, resolve = [], socket.getaddrinfo

    def guarded(host, *rest, **options):
        if host not in ("127.0.0.1", b"127.0.0.1"):
            strays.append(host)
            raise socket.gaierror(f"the tests do not reach {host}")
        return resolve(host, *rest, **options)

    monkeypatch.setattr(socket, "getaddrinfo", guarded)
    yield
    assert strays == []


@pytest.fixture
def weather():
    """A tool, which each test must have had called once."""
    cities = []

    def weather(city: str) -> str:
        """Looks at the sky."""
        cities.append(city)
        return "Snow"

    yield weather
    assert cities == [CITY["city"]]


@both_ways
def test_openai_parse(model, weather, stream):
    import openai

    class City(pydantic.BaseModel):
        city: str

    def ask(*messages):
        completions = openai.OpenAI().chat.completions
        tools = [openai.pydantic_function_tool(City, name="weather")]
        fields = dict(model=model.NAME, messages=messages, tools=tools, response_format=Report)
        if not stream:
            return completions.parse(**fields).choices[0].message
        with completions.stream(**fields) as events:
            return events.get_final_completion().choices[0].message

    first = ask(ASKED)
    (call,) = first.tool_calls
    sky = weather(call.function.parsed_arguments.city)
    result = {"role": "tool", "tool_call_id": call.id, "content": sky}
    assert ask(ASKED, first, result).parsed == Report(**REPORT)


@both_ways
@pytest.mark.parametrize("api", ["responses", "chat"])
def test_openai_agents(model, weather, api, stream):
    import agents
    import openai

    async def run():
        # Its default client is shared by the process, and would outlive this event loop.
        async with openai.AsyncOpenAI() as client:
            kind = (
                agents.OpenAIChatCompletionsModel if api == "chat" else agents.OpenAIResponsesModel
            )
            agent = agents.Agent(
                name="Forecaster",
                instructions="Be brief.",
                model=kind(model.NAME, client),
                tools=[agents.function_tool(weather)],
                output_type=Report,
            )
            if not stream:
                return await agents.Runner.run(agent, QUESTION)
            result = agents.Runner.run_streamed(agent, QUESTION)
            assert [event async for event in result.stream_events()]
            return result

    assert asyncio.run(run()).final_output == Report(**REPORT)


@both_ways
@pytest.mark.parametrize("provider", ["openai-responses", "openai-chat", "anthropic"])
def test_pydantic_ai(model, weather, monkeypatch, provider, stream):
    from pydantic_ai import Agent

    monkeypatch.setenv("ANTHROPIC_BASE_URL", model.server.url)
    monkeypatch.setenv("ANTHROPIC_API_KEY", model.KEY)

    async def run():
        async with Agent(f"{provider}:{model.NAME}", tools=[weather], output_type=Report) as agent:
            if not stream:
                return (await agent.run(QUESTION)).output
            async with agent.run_stream(QUESTION) as result:
                return await result.get_output()

    assert asyncio.run(run()) == Report(**REPORT)


@both_ways
def test_langchain(model, weather, stream):
    from langchain_core.tools import tool
    from langchain_openai import ChatOpenAI

    chat = ChatOpenAI(model=model.NAME, streaming=stream)
    first = chat.bind_tools([weather]).invoke([ASKED])
    (call,) = first.tool_calls
    messages = [ASKED, first, tool(weather).invoke(call)]
    assert chat.with_structured_output(Report).invoke(messages) == Report(**REPORT)


@both_ways
def test_langchain_knows_an_overflow(model, stream):
    from langchain_core.exceptions import ContextOverflowError
    from langchain_openai import ChatOpenAI

    with pytest.raises(ContextOverflowError):
        ChatOpenAI(model=model.NAME, streaming=stream).invoke(TOO_LONG)


@pytest.fixture(params=["openai", "hosted_vllm", "anthropic"])
def ask_litellm(request, model):
    import litellm

    def ask(messages, stream, **fields):
        answer = litellm.completion(
            model=f"{request.param}/{model.NAME}",
            api_base=model.server.url + ("" if request.param == "anthropic" else "/v1"),
            api_key=model.KEY,
            messages=messages,
            stream=stream,
            **fields,
        )
        return (litellm.stream_chunk_builder(list(answer)) if stream else answer).choices[0].message

    return ask


@both_ways
def test_litellm(ask_litellm, weather, stream):
    tools = [function("weather")]
    first = ask_litellm([ASKED], stream, tools=tools)
    (call,) = first.tool_calls
    sky = weather(**json.loads(call.function.arguments))
    result = {"role": "tool", "tool_call_id": call.id, "content": sky}
    assert ask_litellm([ASKED, first, result], stream, tools=tools).content == ANSWER


@both_ways
def test_litellm_knows_an_overflow(ask_litellm, stream):
    import litellm

    with pytest.raises(litellm.ContextWindowExceededError):
        ask_litellm([{"role": "user", "content": TOO_LONG}], stream)
