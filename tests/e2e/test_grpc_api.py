"""grpcio and grpcurl, against a coordinator in front of a group of two worker processes."""

import json
import subprocess

import grpc
import pytest
from grpc_health.v1 import health_pb2, health_pb2_grpc
from support.checkpoints import random_ids
from support.paths import tool
from support.processes import PATIENCE, wait_until
from support.reference import F32_TOLERANCE, Reference
from support.stubs import LENGTH, join, pb
from support.tokenizer import BOS, EOS

HELLO = {"messages": [{"role": "user", "content": "Héllo"}]}


@pytest.fixture(scope="module")
def workers(launch_shared, tiny):
    return launch_shared.group(tiny(), tp=2, dtype="f32")


@pytest.fixture(scope="module")
def server(launch_shared, tiny, workers, tmp_path_factory):
    weightless = tmp_path_factory.mktemp("weightless")
    for path in tiny().iterdir():
        if path.suffix != ".safetensors":
            (weightless / path.name).symlink_to(path)
    return launch_shared.coordinator(weightless, workers[:1], served_model_name="tiny")


@pytest.mark.parametrize("prompt", [{"text": "Héllo"}, {"chat": HELLO}, {"prompt": random_ids(99)}])
def test_a_stream_is_the_whole_answer_and_matches_transformers(server, tiny, prompt):
    fields = {"seed": 3, "max_tokens": 50, "ignore_eos": True, "logprobs": 2}
    pieces = list(server.stream(**prompt, **fields, prompt_logprobs=True))
    streamed, whole = join(pieces), server.generate(**prompt, **fields, prompt_logprobs=True)
    assert len(pieces) > 1
    assert streamed.choices == whole.choices
    assert streamed.prompt_logprobs == whole.prompt_logprobs
    assert whole.choices[0].finish_reason == LENGTH
    assert pieces[-1].usage.completion_tokens == 50
    assert Reference(tiny()).errors(streamed).max() < F32_TOLERANCE


def test_the_seed_that_the_server_chose_repeats_the_answer(server):
    first = server.generate("Hi", max_tokens=20, ignore_eos=True)
    assert server.generate("Hi", max_tokens=20, ignore_eos=True).seed != first.seed
    assert server.generate("Hi", max_tokens=20, ignore_eos=True, seed=first.seed).choices == (
        first.choices
    )


def test_tokens_and_model(server):
    ids = server.stub.Tokenize(pb.TokenizeRequest(text="é!")).ids
    assert ids == [BOS, *"é!".encode()]
    assert server.stub.Detokenize(pb.DetokenizeRequest(ids=ids)).text == "<s>é!"
    model = server.stub.GetModel(pb.GetModelRequest())
    assert (model.name, model.family, model.vocabulary) == ("tiny", "llama", 320)
    assert (model.max_context, model.end_token_ids) == (4096, [EOS])


def test_cancelling_a_stream_returns_its_pages(server, workers):
    stream = server.stream("Hi", ignore_eos=True, n=16)
    next(stream)
    wait_until(lambda: workers[0].metric("kv_cache_usage_perc") > 0)
    finished = server.metric("request_success_total")
    stream.cancel()
    workers[0].wait_idle()
    assert server.metric("request_success_total") == finished


@pytest.mark.parametrize(
    ("fields", "code", "words"),
    [
        ({}, "INVALID_ARGUMENT", "no prompt"),
        ({"prompt": [320]}, "INVALID_ARGUMENT", "outside the vocabulary"),
        ({"prompt": [1] * 4097}, "INVALID_ARGUMENT", "4096"),
        ({"text": "Hi", "temperature": float("nan")}, "INVALID_ARGUMENT", "temperature"),
        ({"text": "Hi", "model": "other"}, "NOT_FOUND", "tiny"),
    ],
)
def test_a_bad_request_has_a_status_and_harms_no_other(server, fields, code, words):
    good = {"seed": 1, "max_tokens": 100, "ignore_eos": True}
    beside = server.stream("Hi", **good)
    with pytest.raises(grpc.RpcError) as refusal:
        server.generate(**fields)
    assert refusal.value.code().name == code
    assert words in refusal.value.details()
    assert join(beside).choices == server.generate("Hi", **good).choices


def test_every_process_has_health_and_metrics(server, workers):
    check = health_pb2_grpc.HealthStub(server.channel).Check(health_pb2.HealthCheckRequest())
    assert check.status == check.SERVING
    for process in [server, *workers]:
        wait_until(lambda process=process: process.get("/health").status_code == 200)
        assert "# TYPE longleaf_" in process.get("/metrics").text


def test_promtool_accepts_every_process(server, workers, launch, tiny):
    together = launch.serve(tiny(), replicas=2)
    for front in (server, together):
        front.generate("Hi", max_tokens=3)
        front.post("/v1/completions", prompt=[-1])
    for process in [server, *workers, together]:
        result = subprocess.run(
            [tool("promtool"), "check", "metrics"],
            input=process.get("/metrics").content,
            capture_output=True,
        )
        assert (result.returncode, result.stdout, result.stderr) == (0, b"", b"")


def test_grpcurl_needs_only_reflection(server):
    def grpcurl(*words, request=None):
        data = ["-d", json.dumps(request)] if request else []
        line = [tool("grpcurl"), "-plaintext", *data, server.address, *words]
        return subprocess.check_output(line, text=True, timeout=PATIENCE)

    assert {"grpc.health.v1.Health", "longleaf.v1.Longleaf"} <= set(grpcurl("list").split())
    assert "temperature" in grpcurl("describe", "longleaf.v1.Sampling")
    assert json.loads(grpcurl("grpc.health.v1.Health/Check")) == {"status": "SERVING"}
    request = {"chat": HELLO, "sampling": {"seed": 1}, "max_tokens": 8, "return_token_ids": True}
    (choice,) = json.loads(grpcurl("longleaf.v1.Longleaf/Generate", request=request))["choices"]
    (expected,) = server.generate(chat=HELLO, seed=1, max_tokens=8).choices
    assert choice["token_ids"] == expected.token_ids
