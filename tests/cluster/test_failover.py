"""Streams outlive the processes that serve them, and no token is lost, repeated or changed."""

import signal

import grpc
import pytest
from grpc_health.v1 import health_pb2, health_pb2_grpc
from support.processes import PATIENCE, wait_until
from support.stubs import pb
from support.workload import PLAIN

from bench.cluster import faults
from bench.cluster.rig import Cluster, ready_groups

ASK = {"seed": 7, "ignore_eos": True, "repetition_penalty": 1.1}


def serving(server, service):
    check = health_pb2_grpc.HealthStub(server.channel).Check
    reply = check(health_pb2.HealthCheckRequest(service=service), timeout=PATIENCE)
    return reply.status == reply.SERVING


class EndlessStream:
    """It cannot end before a fault strikes, however fast the machine is."""

    def __init__(self, coordinator, prompt):
        self.coordinator, self.prompt, self.ids = coordinator, prompt, []
        self.call = coordinator.stream(prompt, **ASK)
        self.read()

    def read(self):
        for choice in next(self.call).choices:
            self.ids += choice.token_ids

    def read_until(self, condition):
        while not condition():
            self.read()

    def check(self, reference):
        """Reads all that the groups have made so far, and compares it."""
        made = self.coordinator.metric("generation_tokens_total")
        self.read_until(lambda: len(self.ids) > made + 10)
        self.call.cancel()
        expected = reference.generate(self.prompt, max_tokens=len(self.ids), **ASK)
        assert self.ids == expected.choices[0].token_ids


def test_a_seeded_fault_run(launch, tiny):
    tally = faults.run(launch, tiny(), faults=6, requests=72, longest=200, seed=0)
    assert (tally.requests, tally.problems) == (72, [])
    assert any(tally.pauses.values()), "no fault struck a stream"


@pytest.mark.parametrize("rank", [0, 1], ids=["leader", "follower"])
def test_a_stream_waits_for_its_only_group_to_form_again(launch, endless, rank):
    cluster = Cluster(launch, endless, [2])
    stream = EndlessStream(cluster.coordinator, "Hi")
    victim = cluster.ranks[rank]
    victim.server.kill()
    wait_until(lambda: ready_groups(cluster.coordinator) == 0)
    victim.start()
    stream.read_until(lambda: cluster.coordinator.metric("request_migrations_total"))
    stream.check(launch.serve(endless, **PLAIN))


def test_a_follower_that_dies_for_good(launch, endless):
    leader, follower = launch.group(endless, tp=2, reform_timeout="3s")
    coordinator = launch.coordinator(endless, [leader], failover_wait="1s")
    stream = EndlessStream(coordinator, "Hi")
    follower.kill()

    with pytest.raises(grpc.RpcError) as lost:
        list(stream.call)
    assert lost.value.code() == grpc.StatusCode.UNAVAILABLE
    assert "no group took the request within 1s" in lost.value.details()
    assert (serving(coordinator, "liveness"), serving(coordinator, "readiness")) == (True, False)
    assert [coordinator.get(path).status_code for path in ("/live", "/health")] == [200, 503]
    assert leader.process.wait(PATIENCE) == 1
    assert "did not form again within 3s: waiting for rank 1" in leader.log


def test_a_frozen_follower_turns_its_leader_unready_until_it_thaws(launch, tiny):
    leader, follower = launch.group(tiny(), tp=2)
    follower.process.send_signal(signal.SIGSTOP)
    wait_until(lambda: not serving(leader, "readiness"))
    assert serving(leader, "liveness")
    assert [leader.get(path).status_code for path in ("/live", "/health")] == [200, 503]
    follower.process.send_signal(signal.SIGCONT)
    wait_until(lambda: serving(leader, "readiness") and serving(follower, "readiness"))


def test_a_rolling_restart_drops_nothing(launch, endless):
    cluster = Cluster(launch, endless, [2, 2], drain_grace="50ms")
    stream = EndlessStream(cluster.coordinator, "Hi")
    for rank in cluster.ranks:
        rank.server.process.terminate()
        stream.read_until(lambda rank=rank: rank.server.process.poll() is not None)
        assert rank.server.process.returncode == 0
        assert cluster.coordinator.generate("Ho", max_tokens=2).choices
        rank.start()
        cluster.wait_whole()
    stream.read_until(lambda: cluster.coordinator.metric("request_migrations_total"))
    stream.check(launch.serve(endless, **PLAIN))


@pytest.mark.parametrize("command", ["coordinator", "worker"])
def test_a_draining_process_is_unready_and_waits_for_its_streams(launch, endless, command):
    (leader,) = launch.group(endless, drain_grace="1h")
    coordinator = launch.coordinator(endless, [leader], drain_grace="1h")
    stream = EndlessStream(coordinator, "Hi")
    leaving = leader if command == "worker" else coordinator
    leaving.process.terminate()
    wait_until(lambda: not serving(leaving, "readiness"))
    wait_until(lambda: not coordinator.stub.GetCluster(pb.GetClusterRequest()).ready)
    assert serving(leaving, "liveness")
    assert coordinator.post("/v1/completions", prompt="Ho").status_code == 503

    made = coordinator.metric("generation_tokens_total")
    stream.read_until(lambda: len(stream.ids) > made + 10)
    assert leaving.process.poll() is None
    stream.call.cancel()
    assert leaving.process.wait(PATIENCE) == 0
