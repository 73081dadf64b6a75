"""Many, slow and silent clients, and the metrics that count them."""

import contextlib
import http.client
import json
import os
import re
import resource
import socket
import threading
import time

import grpc
import pytest
from support.checkpoints import random_ids
from support.processes import PATIENCE, wait_until
from support.stubs import request, rpc

STREAMS = 1000
# Twenty alternatives a token fill a connection's buffers soon.
WORDY = {"ignore_eos": True, "logprobs": 20, "seed": 1}


@pytest.fixture(scope="module")
def endless(tiny):
    return tiny("mistral", num_hidden_layers=1, max_position_embeddings=1 << 20)


def open_stream(server, stack, **body):
    connection = http.client.HTTPConnection("127.0.0.1", server.http_port, timeout=PATIENCE)
    stack.callback(connection.close)
    connection.request("POST", "/v1/completions", json.dumps({"stream": True, **body}))
    return connection


def streamed_ids(response):
    for line in response:
        if line.startswith(b"data: {"):
            yield from json.loads(line[6:])["choices"][0]["token_ids"]


def discard(stream):
    with contextlib.suppress(grpc.RpcError):
        for _ in stream:
            pass


def test_a_thousand_open_streams(launch, endless):
    resource.setrlimit(resource.RLIMIT_NOFILE, [resource.getrlimit(resource.RLIMIT_NOFILE)[1]] * 2)
    server = launch.serve(endless, max_running=16)
    fields = {"max_tokens": 4, "ignore_eos": True}
    expected = [server.generate("Hi", seed=seed, **fields).choices[0].token_ids for seed in (0, 1)]
    with contextlib.ExitStack() as stack:
        with contextlib.ExitStack() as blockers:
            # Endless answers that are read take every place, so all the others stay open at once.
            blocking = server.stream("Hi", n=16, ignore_eos=True)
            blockers.callback(blocking.cancel)
            threading.Thread(target=discard, args=[blocking]).start()
            wait_until(lambda: server.metric("num_requests_running") == 16)
            body = {"prompt": "Hi", "return_token_ids": True, **fields}
            connections = [open_stream(server, stack, seed=i % 2, **body) for i in range(STREAMS)]
            wait_until(lambda: server.metric("num_requests_waiting") == STREAMS)
            assert server.get("/health").status_code == 200
            assert len(os.listdir(f"/proc/{server.process.pid}/task")) < 100 + 2 * os.cpu_count()
        answers = [list(streamed_ids(connection.getresponse())) for connection in connections]
    assert answers == expected * (STREAMS // 2)
    server.wait_idle()


@pytest.mark.parametrize("protocol", ["http", "grpc"])
def test_a_slow_reader_pauses_only_itself(launch, endless, protocol):
    server = launch.serve(endless)
    with contextlib.ExitStack() as stack:
        if protocol == "http":
            body = {"prompt": "Hi", "max_tokens": 500_000, "return_token_ids": True, **WORDY}
            ids = streamed_ids(open_stream(server, stack, **body).getresponse())
        else:
            fixed_window = [("grpc.http2.bdp_probe", 0), ("grpc.enable_http_proxy", 0)]
            channel = stack.enter_context(grpc.insecure_channel(server.address, fixed_window))
            pieces = rpc.LongleafStub(channel).GenerateStream(request("Hi", **WORDY))
            ids = (token for piece in pieces for one in piece.choices for token in one.token_ids)
        received = [next(ids)]

        def at_rest():
            steps = server.metric("step_time_seconds_count")
            time.sleep(0.5)
            return server.metric("step_time_seconds_count") == steps

        wait_until(at_rest, "the sequence to pause")
        paused_at = int(server.metric("generation_tokens_total"))
        assert paused_at < 50_000
        (other,) = server.generate(
            "Hi", seed=1, ignore_eos=True, max_tokens=paused_at + 2000
        ).choices
        received += [next(ids) for _ in other.token_ids[1:]]
        assert received == other.token_ids
    server.wait_idle()


def test_a_full_queue_refuses_with_429(launch, endless):
    server = launch.serve(endless, max_running=1, max_queue=1)
    held = [server.stream("Hi", ignore_eos=True)]
    next(held[0])
    held.append(server.stream("Hi", ignore_eos=True))
    wait_until(lambda: server.metric("num_requests_waiting") == 1)
    refused = server.post("/v1/completions", prompt="Hi")
    assert (refused.status_code, "Retry-After" in refused.headers) == (429, True)
    for stream in held:
        stream.cancel()
    server.wait_idle()
    assert server.post("/v1/completions", prompt="Hi").ok


@pytest.mark.parametrize(
    "sent",
    [b"", b"POST /v1/comp", b"POST /tokenize HTTP/1.1\r\nHost: x\r\nContent-Length: 9\r\n\r\n{"],
    ids=["idle", "half a head", "half a body"],
)
def test_a_silent_client_is_dropped(launch, tiny, sent):
    server = launch.serve(tiny(), idle_timeout="300ms", request_timeout="300ms")
    with socket.create_connection(("127.0.0.1", server.http_port), timeout=25) as connection:
        connection.sendall(sent)
        assert connection.makefile("rb").read()[:12] in (b"", b"HTTP/1.1 408")


def test_a_body_over_the_limit(launch, tiny):
    server = launch.serve(tiny(), max_body="64KiB")
    assert server.post("/tokenize", prompt="x" * 70_000).status_code == 413
    assert server.post("/tokenize", prompt="x" * 60_000).json()["count"] == 60_001


def test_metrics_count_each_request_once(launch, tiny):
    server = launch.serve(tiny(), tp=2, replicas=2)
    prompt = random_ids(300)
    for _ in range(3):
        server.generate(prompt, max_tokens=10, ignore_eos=True)
        server.wait_idle()  # A late report of this request's load could steer the next away.
    expected = {
        "prompt_tokens_total": 900,
        "generation_tokens_total": 30,
        "request_success_total": 3,
        "prefix_cache_queries_total": 900,
        "time_to_first_token_seconds_count": 3,
        "e2e_request_latency_seconds_count": 3,
        "request_queue_time_seconds_count": 3,
        "num_preemptions_total": 0,
        "request_migrations_total": 0,
    }
    assert {name: server.metric(name) for name in expected} == expected
    assert server.metric("request_success_total", finished_reason="length") == 3
    assert server.metric("prefix_cache_hits_total") > 300, "repeats go to the group with the prefix"
    for name in ("inter_token_latency_seconds_count", "collective_seconds_total", "kv_bytes"):
        assert server.metric(name) > 0, name


def test_vllm_metric_names(launch, tiny):
    text = launch.serve(tiny(), metrics_prefix="vllm:").get("/metrics").text
    names = set(re.findall(r"^# TYPE (\S+)", text, re.MULTILINE))
    assert {"vllm:num_requests_running", "vllm:time_to_first_token_seconds"} <= names
    assert all(name.startswith("vllm:") for name in names)
    samples = [line for line in text.splitlines() if not line.startswith("#")]
    assert all(f'model_name="{tiny()}"' in line for line in samples)
