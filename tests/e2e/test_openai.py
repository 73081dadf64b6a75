"""The official openai package. Every answer is fetched both whole and streamed, and compared."""

import json
import re
import shutil
import struct

import openai
import pytest
from support.checkpoints import edit_json, random_ids
from support.openai_client import Client
from support.reference import F32_TOLERANCE, Reference
from support.tokenizer import BOS, EOS
from transformers import AutoTokenizer

HELLO = [{"role": "user", "content": "Héllo 🌲"}]
ENDLESS = {"ignore_eos": True}
LETTERS = dict.fromkeys(map(str, b"abcd"), 30)


@pytest.fixture(scope="module")
def server(launch_shared, tiny):
    return launch_shared.serve(tiny(), dtype="f32", served_model_name="org/tiny")


@pytest.fixture(scope="module")
def client(server):
    return Client(server)


def ids_of(answer):
    return [choice.token_ids for choice in answer.choices]


def test_models(client, server):
    assert client.model == client.api.models.retrieve("org/tiny").id == "org/tiny"
    with pytest.raises(openai.NotFoundError):
        client.api.models.retrieve("other")
    assert server.post("/v1/completions", prompt="Hi").json()["model"] == "org/tiny"


def test_a_completion_has_sixteen_tokens_by_default(client):
    answer = client.complete("Hi", extra_body=ENDLESS)
    assert (answer.object, answer.choices[0].finish_reason) == ("text_completion", "length")
    assert (answer.usage.prompt_tokens, answer.usage.completion_tokens) == (3, 16)


def test_seeds_and_choices(client):
    three = ids_of(client.complete("Hi", n=3, extra_body=ENDLESS))
    assert len(set(map(tuple, three))) == 3
    assert ids_of(client.complete("Hi", extra_body=ENDLESS)) == three[:1]
    assert ids_of(client.complete("Hi", seed=-2, extra_body=ENDLESS)) != three[:1]
    assert len(client.chat(HELLO, n=3, max_completion_tokens=9).choices) == 3


@pytest.mark.parametrize("prompts", [["Hi", "Ho ho"], [[1, 2], [3]]])
def test_several_prompts(client, prompts):
    apart = [ids for prompt in prompts for ids in ids_of(client.complete(prompt, n=2))]
    assert ids_of(client.complete(prompts, n=2)) == apart


def test_stop_strings(client):
    text = client.complete("Hi", max_tokens=60, logit_bias=LETTERS).choices[0].text
    stops = [text[40:44], text[20:25]]
    (choice,) = client.complete("Hi", max_tokens=60, logit_bias=LETTERS, stop=stops).choices
    first = min(stops, key=lambda stop: text.index(stop) + len(stop))
    assert (choice.text, choice.finish_reason) == (text[: text.index(first)], "stop")
    # What was held back as a possible start of a stop string comes out in the end.
    answer = client.complete("Hi", max_tokens=60, logit_bias=LETTERS, stop=text[-5:] + "!")
    assert answer.choices[0].text == text


def test_end_tokens(client):
    def ids(**extra):
        return ids_of(client.complete("Hi", logit_bias={str(EOS): 100}, extra_body=extra))[0]

    assert ids() == [EOS]
    assert ids(ignore_eos=True) == [EOS] * 16
    free = ids(min_tokens=4)
    assert free.index(EOS) == 4
    (choice,) = client.complete("Hi", extra_body={"stop_token_ids": [free[0]]}).choices
    assert (choice.token_ids, choice.finish_reason) == (free[:1], "stop")


@pytest.mark.parametrize(
    "field",
    [
        {"temperature": 0.25},
        {"top_p": 0.5},
        {"top_k": 2},
        {"min_p": 0.5},
        {"presence_penalty": 2},
        {"frequency_penalty": 2},
        {"repetition_penalty": 3},
    ],
    ids=str,
)
def test_a_sampling_field_means_what_it_does_over_grpc(client, server, field):
    def ids(**extra):
        return ids_of(client.complete("Hi", max_tokens=80, extra_body=ENDLESS | extra))

    native = server.generate("Hi", seed=1, max_tokens=80, ignore_eos=True, **field)
    assert ids(**field) == ids_of(native) != ids()


@pytest.mark.parametrize("max_tokens", [0, 5])
def test_echo_scores_the_prompt(client, server, tiny, max_tokens):
    text = "the hat is on the shed"
    (choice,) = client.complete(text, echo=True, logprobs=2, max_tokens=max_tokens).choices
    ids = AutoTokenizer.from_pretrained(tiny()).encode(text) + choice.token_ids
    assert choice.text.startswith(text) and len(choice.token_ids) == max_tokens
    first, *scores = choice.logprobs.token_logprobs
    want = Reference(tiny()).logits(ids[:-1]).log_softmax(-1)[range(len(ids) - 1), ids[1:]]
    assert first is None
    assert scores == pytest.approx(want.tolist(), abs=F32_TOLERANCE)
    assert all(len(top) in (2, 3) for top in choice.logprobs.top_logprobs[1:])
    native = server.generate(ids, max_tokens=0, prompt_logprobs=True).prompt_logprobs[1:]
    assert [struct.pack("f", score) for score in scores] == [
        struct.pack("f", token.logprob) for token in native
    ]


def test_text_offsets_point_into_the_text(client):
    (choice,) = client.complete("thé hat", echo=True, logprobs=0, logit_bias=LETTERS).choices
    pairs = zip(choice.logprobs.tokens[-16:], choice.logprobs.text_offset[-16:], strict=True)
    assert all(choice.text[offset:].startswith(token) for token, offset in pairs)


def test_chat_with_log_probabilities(client, tiny):
    answer = client.chat(HELLO, max_completion_tokens=20, logprobs=True, top_logprobs=3)
    prompt = AutoTokenizer.from_pretrained(tiny()).apply_chat_template(
        HELLO, add_generation_prompt=True
    )["input_ids"]
    (choice,) = answer.choices
    assert answer.prompt_token_ids == prompt
    rows = Reference(tiny()).logits(prompt + choice.token_ids[:-1]).log_softmax(-1)[-20:]
    for token, chosen, row in zip(choice.logprobs.content, choice.token_ids, rows, strict=True):
        assert token.logprob == pytest.approx(row[chosen].item(), abs=F32_TOLERANCE)
        tops = [top.logprob for top in token.top_logprobs]
        assert tops == pytest.approx(row.topk(3).values.tolist(), abs=F32_TOLERANCE)
        assert chosen > 255 or token.bytes == [chosen]


def test_text_parts_and_template_variables(client, server):
    parts = [{"type": "text", "text": "{{ 7 * 7 }}"}, {"type": "text", "text": "two"}]
    answer = client.chat(
        [{"role": "user", "content": parts}],
        max_tokens=1,
        extra_body={"chat_template_kwargs": {"opening": "Well,"}},
    )
    prompt = server.post("/detokenize", tokens=answer.prompt_token_ids).json()["prompt"]
    assert prompt == "<s><|im_start|>user\n{{ 7 * 7 }}\ntwo<|im_end|>\n<|im_start|>assistant\nWell,"
    assert server.post("/tokenize", prompt="é").json()["tokens"] == [BOS, *"é".encode()]


ORDERED = {
    "type": "object",
    "properties": {"z": {"type": "boolean"}, "a": {"enum": [1, 2]}},
    "required": ["z", "a"],
}
IN_ORDER = r'\{\s*"z"\s*:\s*(true|false)\s*,\s*"a"\s*:\s*[12]\s*\}'


@pytest.mark.parametrize(
    ("kind", "value", "pattern"),
    [
        ("json", ORDERED, IN_ORDER),
        ("json", json.dumps(ORDERED), IN_ORDER),
        ("regex", "[a-c]{5}", "[a-c]{5}"),
        ("choice", ["yes", "no"], "yes|no"),
        ("grammar", 'root ::= "x" [0-9]', "x[0-9]"),
    ],
    ids=["json", "json as text", "regex", "choice", "grammar"],
)
def test_vllms_constraints_under_both_names(client, kind, value, pattern):
    older = client.complete("Hi", max_tokens=200, extra_body={f"guided_{kind}": value})
    assert re.fullmatch(pattern, older.choices[0].text)
    newer = client.chat(HELLO, extra_body={"structured_outputs": {kind: value}})
    assert re.fullmatch(pattern, newer.choices[0].message.content)


def test_response_format(client):
    schema = {"type": "json_schema", "json_schema": {"name": "x", "schema": ORDERED}}
    answer = client.chat(HELLO, response_format=schema)
    assert re.fullmatch(IN_ORDER, answer.choices[0].message.content)
    brief = {str(ord("}")): 100}
    answer = client.chat(HELLO, response_format={"type": "json_object"}, logit_bias=brief)
    assert json.loads(answer.choices[0].message.content) == {}


def test_what_other_clients_send(client, server):
    def chat(**extra):
        return ids_of(client.chat(HELLO, max_tokens=9, extra_body=extra))

    hints = {"prompt_cache_options": {"ttl": "30m"}, "cache_control": {"type": "ephemeral"}}
    assert chat(**hints, reasoning_effort="low", attention="dense") == chat()
    assert chat(top_p=0) == chat(temperature=0) != chat()

    cut = client.complete([1, 2, 3, 4], extra_body={"truncate_prompt_tokens": 2})
    assert ids_of(cut) == ids_of(client.complete([3, 4]))
    keep = {"include_stop_str_in_output": True}
    text = client.complete("Hi", logit_bias=LETTERS, stop="b", extra_body=keep).choices[0].text
    assert re.fullmatch("[acd]*b", text)
    lone = server.post("/tokenize", prompt="\ud83c").json()["tokens"]
    assert lone == [BOS, *"\ufffd".encode()]


def test_prompt_logprobs(server, tiny):
    ids = random_ids(9)
    body = {"max_tokens": 1, "prompt_logprobs": 2}
    (choice,) = server.post("/v1/completions", prompt=ids, logprobs=0, **body).json()["choices"]
    first, *places = choice["prompt_logprobs"]
    assert first is None and len(choice["logprobs"]["tokens"]) == 1
    rows = Reference(tiny()).logits(ids[:-1]).log_softmax(-1)
    for place, token, row in zip(places, ids[1:], rows, strict=True):
        ranks = {token: None} | {id: i + 1 for i, id in enumerate(row.topk(2).indices.tolist())}
        assert {int(id): entry["rank"] for id, entry in place.items()} == ranks
        assert place[str(token)]["logprob"] == pytest.approx(row[token].item(), abs=F32_TOLERANCE)
    chat = server.post("/v1/chat/completions", messages=HELLO, **body).json()
    assert len(chat["prompt_logprobs"]) == chat["usage"]["prompt_tokens"]


def test_cached_tokens(client):
    def cached(**extra):
        answer = client.api.completions.create(
            model=client.model, prompt=random_ids(600, seed=9), max_tokens=1, extra_body=extra
        )
        return answer.usage.prompt_tokens_details.cached_tokens

    assert cached() == 0
    assert 400 < cached() < 600
    assert cached(cache_salt="mine") == 0


def test_sampling_defaults_come_from_the_checkpoint(launch, tiny, client, tmp_path):
    defaults = {"temperature": 0.5, "top_k": 5, "repetition_penalty": 1.5}
    folder = shutil.copytree(tiny(), tmp_path / "model")
    edit_json(folder / "generation_config.json", do_sample=True, **defaults)
    own = Client(launch.serve(folder, dtype="f32"))
    assert ids_of(own.complete("Hi")) == ids_of(client.complete("Hi", extra_body=defaults))
    neutral = {"temperature": 1, "top_k": -1, "repetition_penalty": 1}
    assert ids_of(own.complete("Hi", extra_body=neutral)) == ids_of(client.complete("Hi"))
    assert ids_of(own.complete("Hi")) != ids_of(client.complete("Hi"))


def test_api_keys(launch, tiny, tmp_path):
    (tmp_path / "keys").write_bytes(b"\xef\xbb\xbffirst\r\nsecond\r\n")
    server = launch.serve(tiny(), api_key_file=tmp_path / "keys")
    for key in ("first", "second"):
        assert Client(server, key).complete("Hi").choices
    with pytest.raises(openai.AuthenticationError):
        Client(server, "third")
    assert server.post("/v1/completions", prompt="Hi").status_code == 401
    assert server.get("/health").status_code == 200


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize(
    ("route", "field", "value"),
    [
        ("completions", "prompt", [320]),
        ("completions", "prompt", [-1]),
        ("completions", "prompt", "x" * 5000),
        ("completions", "prompt", []),
        ("completions", "temperature", -1),
        ("completions", "temperature", "hot"),
        ("completions", "top_p", -0.1),
        ("completions", "prompt_logprobs", 21),
        ("completions", "truncate_prompt_tokens", -2),
        ("completions", "attention", "skim"),
        ("completions", "n", 0),
        ("completions", "n", 129),
        ("completions", "max_tokens", -1),
        ("completions", "max_tokens", 1.5),
        ("completions", "logprobs", 21),
        ("completions", "logit_bias", {"320": 1}),
        ("completions", "logit_bias", {"word": 1}),
        ("completions", "stop", ["x"] * 65),
        ("completions", "stop_token_ids", [999]),
        ("completions", "best_of", 2),
        ("completions", "suffix", "end"),
        ("chat", "messages", []),
        ("chat", "messages", [{"role": "user"}]),
        ("chat", "messages", [{"role": "user", "content": [{"type": "image_url"}]}]),
        ("chat", "max_completion_tokens", -1),
        ("chat", "top_logprobs", 2),
        ("chat", "response_format", {"type": "json_schema", "json_schema": {"name": "x"}}),
        ("chat", "guided_regex", "(a"),
        ("chat", "guided_choice", []),
        ("chat", "structured_outputs", {"json": {"type": "array", "uniqueItems": True}}),
        ("chat", "tool_choice", "required"),
        ("chat", "tools", [{"type": "function", "function": {"name": "f"}}]),
    ],
    ids=lambda value: str(value)[:24],
)
def test_a_refusal_names_the_field(client, route, field, value, stream):
    api = client.api.chat if route == "chat" else client.api
    prompt = {"messages": HELLO} if route == "chat" else {"prompt": "Hi"}
    with pytest.raises(openai.BadRequestError) as refusal:
        api.completions.create(
            model=client.model, stream=stream, extra_body={field: value}, **prompt
        )
    assert refusal.value.type == "invalid_request_error"
    assert refusal.value.param.startswith(field)
    assert field in refusal.value.body["message"]


@pytest.mark.parametrize(
    ("path", "body", "status"),
    [
        ("/v1/completions", b"", 400),
        ("/v1/completions", b'{"prompt": "Hi"', 400),
        ("/v1/completions", b'{"prompt": "\xff"}', 400),
        ("/v1/completions", b'{"prompt": ' + b"[" * 100_000, 400),
        ("/v1/completions", b'{"prompt": "Hi", "model": "other"}', 404),
        ("/v1/embeddings", b"{}", 404),
        ("/detokenize", b'{"tokens": [320]}', 400),
    ],
    ids=lambda value: str(value)[:24],
)
def test_a_malformed_request(server, path, body, status):
    response = server.http.post(server.url + path, data=body)
    assert response.status_code == status
    assert response.json()["error"].keys() >= {"message", "type", "param", "code"}
    assert server.post("/v1/completions", prompt="Hi").ok
