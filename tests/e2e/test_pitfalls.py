"""Kinds of fault that other servers have shipped."""

import json
import shutil
import socket

import grpc
import pytest
from support import tokenizer
from support.checkpoints import (
    TOKEN_BYTES,
    edit_json,
    random_ids,
    random_model,
    save,
    save_reciter,
)
from support.processes import wait_until
from support.reference import scored_answer
from support.stubs import LENGTH, STOP, join
from support.tokenizer import BOS, EOS, TURN_END, TURN_START
from support.workload import PLAIN, bits

SCRIPTS = {"count": "one two three four five six seven eight nine ten", "faces": "a🙂b🙃c🌲d🌳e"}


@pytest.fixture(scope="module")
def server(launch_shared, tiny):
    return launch_shared.serve(tiny(max_position_embeddings=1 << 20), device_kv="1GiB")


@pytest.fixture(scope="module")
def reciter(tmp_path_factory):
    folder = tmp_path_factory.mktemp("reciter")
    return folder, save_reciter(folder, SCRIPTS, tokenizer.TEMPLATE)


def test_every_listed_end_id_ends_a_turn(launch, tiny, tmp_path):
    folder = shutil.copytree(tiny(), tmp_path / "model")
    edit_json(folder / "generation_config.json", eos_token_id=[TURN_END, 7])
    server = launch.serve(folder)
    for end in (EOS, TURN_END, 7):
        (choice,) = server.generate("Hi", logit_bias={end: 100}, max_tokens=5).choices
        assert (choice.token_ids, choice.text, choice.finish_reason) == ([end], "", STOP)


def test_the_tokenizers_end_token_ends_a_turn(launch, tiny, tmp_path):
    folder = shutil.copytree(tiny(), tmp_path / "model")
    edit_json(folder / "tokenizer_config.json", eos_token="<|im_end|>")
    server = launch.serve(folder)
    for end in (TURN_END, EOS):
        (choice,) = server.generate("Hi", logit_bias={end: 100}, max_tokens=5).choices
        assert (choice.token_ids, choice.finish_reason) == ([end], STOP)


@pytest.mark.parametrize(
    ("stop", "least", "length", "reason"),
    [
        ("<|im_start|>", 0, 1, STOP),
        ("<|im_start|>", 2, 3, STOP),
        ("<|im_start|>" * 2, 0, 2, STOP),
        ("start", 0, 5, LENGTH),
    ],
)
def test_a_stop_string_that_names_a_special_token(server, stop, least, length, reason):
    fields = {"logit_bias": {TURN_START: 100}, "min_tokens": least, "max_tokens": 5}
    (choice,) = server.generate("Hi", stop=[stop], **fields).choices
    assert (choice.text, len(choice.token_ids), choice.finish_reason) == ("", length, reason)
    assert choice.stop_string == (stop if reason == STOP else "")


def test_ids_beyond_the_tokenizer_decode_to_nothing(server):
    fields = {"temperature": 50, "seed": 0, "max_tokens": 300, "ignore_eos": True, "logprobs": 5}
    (choice,) = server.generate("Hi", **fields).choices
    known = [token for token in choice.token_ids if token < tokenizer.SIZE]
    assert len(known) < 300
    decoded = server.post("/detokenize", tokens=known, skip_special_tokens=True).json()
    assert choice.text == decoded["prompt"]


def test_a_template_that_starts_with_bos_gives_one(server):
    chat = {"messages": [{"role": "user", "content": "Hi"}]}
    for prompt in ({"chat": chat}, {"text": "Hi"}):
        ids = list(server.generate(**prompt, max_tokens=1).prompt_token_ids)
        assert (ids[0], ids.count(BOS)) == (BOS, 1)


def test_max_tokens_that_cuts_a_character(launch, reciter):
    folder, cues = reciter
    server = launch.serve(folder)
    texts = []
    for limit in range(1, 6):
        fields = {"logit_bias": cues["faces"], "max_tokens": limit, "logprobs": 0}
        (choice,) = server.generate("Hi", **fields).choices
        assert join(server.stream("Hi", **fields)).choices == [choice]
        data = b"".join(token.raw for token in choice.logprobs)
        assert choice.text == data.decode(errors="replace")
        texts.append(choice.text)
    assert any(text.endswith("\ufffd") for text in texts)


def test_a_prompt_larger_than_the_pool_is_refused_and_the_next_is_served(launch, tiny):
    server = launch.serve(tiny(), device_kv=512 * TOKEN_BYTES, max_context=4096)
    with pytest.raises(grpc.RpcError) as refusal:
        server.generate(random_ids(1000), max_tokens=1)
    assert refusal.value.code() == grpc.StatusCode.INVALID_ARGUMENT
    assert server.metric("step_time_seconds_count") == 0
    # With no limit of its own, an answer ends when the pool is full.
    assert server.generate(random_ids(400), ignore_eos=True).choices[0].finish_reason == LENGTH


def test_closing_a_request_that_does_not_stream_stops_it(server):
    finished = server.metric("request_success_total")
    body = json.dumps({"prompt": "Hi", "max_tokens": 500_000, "ignore_eos": True})
    head = f"POST /v1/completions HTTP/1.1\r\nHost: localhost\r\nContent-Length: {len(body)}"
    server.wait_idle()
    with socket.create_connection(("127.0.0.1", server.http_port)) as connection:
        connection.sendall(f"{head}\r\n\r\n{body}".encode())
        wait_until(lambda: server.metric("num_requests_running") == 1)
    server.wait_idle()
    assert server.metric("request_success_total") == finished


def test_more_ranks_than_kv_heads(launch, tiny):
    model = tiny("qwen3", num_attention_heads=8, num_key_value_heads=2)
    one, four = (bits(scored_answer(launch.serve(model, tp=ranks))) for ranks in (1, 4))
    assert one == four


@pytest.mark.parametrize("temperature", [0, 1])
def test_no_padding_id_is_sampled_when_all_logits_are_negative(launch, tmp_path, temperature):
    model = random_model(vocab_size=101, bos_token_id=1, eos_token_id=2)
    model.model.embed_tokens.weight[:, 0] = 100
    model.lm_head.weight[:, 0] -= 2
    assert model(model.dummy_inputs["input_ids"]).logits.max() < 0
    server = launch.serve(save(model, tmp_path), tp=4)
    fields = {"max_tokens": 50, "ignore_eos": True, "logprobs": 20}
    (choice,) = server.generate([5, 6], temperature=temperature, **fields).choices
    assert len(choice.logprobs) == 50
    assert all(one.id < 101 for token in choice.logprobs for one in [token, *token.alternatives])


def test_a_stop_string_inside_an_accepted_draft(launch, reciter):
    folder, cues = reciter
    server = launch.serve(folder, draft=folder, draft_nodes=9, draft_chain=True)
    fields = {"logit_bias": cues["count"], "temperature": 0}
    whole = server.generate("Hi", **fields)
    assert whole.choices[0].text == SCRIPTS["count"]
    assert whole.usage.accepted_tokens >= 7 * whole.usage.drafts > 0

    # The pieces are "one", " tw", "o t" and so on, of which a draft supplies all but the first.
    for limit in (3, 4, 9):
        stopped = server.generate("Hi", stop=["two"], max_tokens=limit, **fields)
        (choice,) = stopped.choices
        assert (choice.text, choice.finish_reason, len(choice.token_ids)) == ("one ", STOP, 3)
        assert stopped.usage.completion_tokens == 3


@pytest.mark.parametrize("guess", [EOS, 319], ids=["the end token", "always wrong"])
def test_a_stubborn_drafter_changes_nothing(launch, tiny, tmp_path, guess):
    drafter = random_model(num_hidden_layers=1)
    drafter.model.embed_tokens.weight[:, 0] = 100
    drafter.lm_head.weight[guess, 0] = 10
    fields = {"seed": 0, "max_tokens": 40, "logprobs": 1, "logit_bias": {EOS: -8}}
    drafted = launch.serve(tiny(), draft=save(drafter, tmp_path), draft_nodes=2)
    answer = drafted.generate("Hi", **fields)
    assert answer.usage.draft_tokens > 20 and answer.usage.accepted_tokens == 0
    assert answer.choices == launch.serve(tiny(), **PLAIN).generate("Hi", **fields).choices


def test_trees_at_the_context_limit(launch, tiny):
    drafted = launch.serve(tiny(), max_context=64, tp=2, draft=tiny(), draft_nodes=16)
    plain = launch.serve(tiny(), max_context=64, **PLAIN)
    for length in range(58, 64):
        fields = {"temperature": 0, "ignore_eos": True, "logprobs": 1}
        answer = drafted.generate(random_ids(length), **fields)
        assert answer.usage.completion_tokens == 64 - length
        assert answer.choices == plain.generate(random_ids(length), **fields).choices
    drafted.wait_idle()
    assert drafted.metric("spec_decode_num_accepted_tokens_total") > 0
