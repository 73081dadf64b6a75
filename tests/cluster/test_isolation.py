"""No client, request or hung step stops the rest."""

import contextlib
import resource
import signal
import socket
import threading
from concurrent.futures import ThreadPoolExecutor

import grpc
import pytest
from support.processes import PATIENCE, wait_until
from support.stubs import pb, request, rpc

from bench.cluster import isolation, memory


def test_no_request_takes_many_times_its_size(launch, tiny):
    for case, body, taken in memory.measure(launch, tiny(), 12 << 20):
        assert taken < case.allowed(body), f"{case.name} to {case.route}"


def test_a_message_that_inflates_past_the_limit_takes_no_memory(launch, tiny):
    bomb = memory.Case("Zeros", "Generate", bytes, gzip=True)
    ((_, _, taken),) = memory.measure(launch, tiny(), 130 << 20, [bomb])
    assert taken < 10 * memory.MB


def test_a_key_that_fills_every_place_and_the_queue_shuts_nobody_out(launch, endless, tmp_path):
    (keys := tmp_path / "keys").write_text("flood\nquiet\n")
    server = launch.serve(endless, api_key_file=keys, max_running=4, max_queue=4)

    def call(key, **fields):
        metadata = [("authorization", f"Bearer {key}")]
        ask = request("Hi", ignore_eos=True, **fields)
        return server.stub.Generate.future(ask, metadata=metadata, timeout=PATIENCE)

    held = [call("flood", n=16, priority=-1)]
    wait_until(lambda: server.metric("num_requests_running") == 4)
    wait_until(lambda: server.metric("num_requests_waiting") == 4)
    assert call("flood", max_tokens=1).exception().code() == grpc.StatusCode.RESOURCE_EXHAUSTED
    assert call("quiet", max_tokens=3).result().usage.completion_tokens == 3
    assert held[0].cancel()


def test_grpc_accepts_again_after_descriptors_ran_out(launch, tiny):
    server = launch.serve(tiny())
    host, port = server.address.split(":")
    resource.prlimit(server.process.pid, resource.RLIMIT_NOFILE, (256, 256))
    with contextlib.ExitStack() as stack:
        for _ in range(270):
            stack.enter_context(socket.create_connection((host, int(port))))
    assert server.stub.GetModel(pb.GetModelRequest(), wait_for_ready=True, timeout=PATIENCE).name


def test_looping_clients_are_told_to_go_elsewhere_on_sigterm(launch, tiny):
    server = launch.serve(tiny())
    under_way = threading.Barrier(9)

    def loop(_):
        options = [("grpc.enable_http_proxy", 0), ("grpc.use_local_subchannel_pool", 1)]
        with grpc.insecure_channel(server.address, options) as channel:
            stub, codes = rpc.LongleafStub(channel), set()
            stub.Generate(request("Hi", max_tokens=1), timeout=PATIENCE)
            under_way.wait()
            while server.process.poll() is None:
                try:
                    stub.Generate(request("Hi", max_tokens=1), timeout=PATIENCE)
                except grpc.RpcError as error:
                    codes.add(error.code())
            return codes

    with ThreadPoolExecutor(8) as pool:
        outcomes = pool.map(loop, range(8))
        under_way.wait()
        server.process.send_signal(signal.SIGTERM)
        assert set().union(*outcomes) == {grpc.StatusCode.UNAVAILABLE}
    assert server.process.returncode == 0


def test_a_hung_step_moves_its_streams_and_ends_its_process(launch, tmp_path):
    model = isolation.write_model(tmp_path / "model")
    flags = isolation.RANDOM | {"step_timeout": "2s", "abort_timeout": "1s"}
    leaders = [launch.group(model, **flags)[0] for _ in range(2)]
    front = launch.coordinator(model, leaders, random_weights=True)
    ask = request([1, 2, 3], seed=1, max_tokens=900, ignore_eos=True)
    call = front.stub.Generate.future(ask, timeout=PATIENCE)
    hung = wait_until(lambda: [each for each in leaders if each.metric("num_requests_running")])[0]
    try:
        with isolation.hung_engine(hung):
            answer = call.result()
    except PermissionError as error:
        pytest.skip(f"DID NOT RUN: {error}")
    assert hung.process.wait(PATIENCE) == 1
    assert "--step-timeout" in hung.log
    assert answer.usage.migrations == 1
    assert answer.choices == front.stub.Generate(ask, timeout=PATIENCE).choices


def test_a_long_step_is_no_hang_and_holds_up_no_look_up(launch, tmp_path):
    # Each layer is quick, and all of them take seconds.
    sizes = {"hidden_size": 128, "intermediate_size": 128, "num_attention_heads": 2}
    model = isolation.write_model(
        tmp_path / "model", num_hidden_layers=400, num_key_value_heads=1, **sizes
    )
    flags = isolation.RANDOM | {"step_timeout": "1s", "step_tokens": 2048, "device_kv": "512MiB"}
    server = launch.serve(model, **flags)
    server.stub.CreateContext(pb.CreateContextRequest(name="c", tokens={"ids": [1] * 130}))
    steps = server.metric("step_time_seconds_count")
    call = server.stub.Generate.future(request([2] * 2040, max_tokens=1), timeout=PATIENCE)
    wait_until(lambda: server.metric("num_requests_running") == 1)
    (listed,) = server.stub.ListContexts(pb.ListContextsRequest(), timeout=PATIENCE).contexts
    assert (listed.resident_tokens, server.metric("step_time_seconds_count")) == (128, steps)
    assert call.result().usage.migrations == 0
    assert server.metric("step_time_seconds_sum") > 1, "the step was too short to show anything"
    assert server.metric("group_formations_total") == 1


def test_a_frozen_group_holds_up_no_context_of_another(launch, tiny):
    leaders = [launch.group(tiny())[0] for _ in range(2)]
    front = launch.coordinator(tiny(), leaders, worker_timeout="10m")
    front.stub.CreateContext(pb.CreateContextRequest(name="c", tokens={"ids": [1] * 130}))
    (idle,) = [each for each in leaders if not each.metric("kv_bytes", tier="device")]
    idle.process.send_signal(signal.SIGSTOP)

    more = pb.AppendContextRequest(name="c", tokens={"ids": [2] * 70})
    assert not front.stub.AppendContext(more, timeout=PATIENCE).warnings
    (listed,) = front.stub.ListContexts(pb.ListContextsRequest(), timeout=PATIENCE).contexts
    usage = front.generate([3], context={"name": "c"}, max_tokens=2).usage
    assert (listed.resident_tokens, usage.cached_tokens, usage.migrations) == (192, 192, 0)
