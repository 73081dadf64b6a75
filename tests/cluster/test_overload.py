"""Queues are bounded, and a refusal says when to come back."""

import grpc
import pytest
from support.processes import PATIENCE, wait_until
from support.stubs import request


def assert_refused_with_a_hint(coordinator):
    with pytest.raises(grpc.RpcError) as refusal:
        coordinator.generate("Hi", max_tokens=1)
    assert refusal.value.code() == grpc.StatusCode.RESOURCE_EXHAUSTED
    assert dict(refusal.value.trailing_metadata())["grpc-retry-pushback-ms"] == "1000"
    for stream in (False, True):
        response = coordinator.post("/v1/completions", prompt="Hi", stream=stream)
        assert (response.status_code, response.headers["Retry-After"]) == (429, "1")


def hold(coordinator, **fields):
    return coordinator.stream("Hi", ignore_eos=True, **fields)


def test_full_queues_on_every_group(launch, endless):
    leaders = [launch.group(endless, max_running=1, max_queue=1)[0] for _ in range(2)]
    coordinator = launch.coordinator(endless, leaders)

    def sequences():
        names = ("num_requests_running", "num_requests_waiting")
        return sum(leader.metric(name) for leader in leaders for name in names)

    held = []
    for _ in range(4):
        held.append(hold(coordinator))
        wait_until(lambda: sequences() == len(held))
    assert_refused_with_a_hint(coordinator)
    for stream in held:
        stream.cancel()
    wait_until(lambda: sequences() == 0)
    assert coordinator.generate("Hi", max_tokens=1).choices


def test_a_full_coordinator(launch, endless):
    coordinator = launch.coordinator(endless, launch.group(endless), max_requests=1)
    held = hold(coordinator)
    next(held)
    assert_refused_with_a_hint(coordinator)
    assert coordinator.get("/health").ok


def test_a_deadline_reaches_the_worker_and_priority_goes_first(launch, endless):
    (leader,) = launch.group(endless, max_running=1)
    coordinator = launch.coordinator(endless, [leader])
    with pytest.raises(grpc.RpcError) as late:
        coordinator.stub.Generate(request("Hi", ignore_eos=True), timeout=0.3)
    assert late.value.code() == grpc.StatusCode.DEADLINE_EXCEEDED
    leader.wait_idle()

    # Nobody pauses it, so it keeps the only place unless it is preempted.
    running = coordinator.stub.Generate.future(request("Hi", ignore_eos=True), timeout=PATIENCE)
    wait_until(lambda: leader.metric("num_requests_running") == 1)
    assert coordinator.generate("Ho", max_tokens=1, priority=-1).choices
    assert leader.metric("num_preemptions_total") == 1
    assert running.cancel()
