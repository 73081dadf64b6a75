"""Who belongs to a cluster, and what a process that does not is told."""

import itertools
import random

import pytest
from support.processes import PATIENCE, wait_until
from support.stubs import pb
from support.workload import RETRIEVAL

from bench.cluster.rig import Group, Streams, answers, random_request, ready_groups


@pytest.mark.parametrize(
    "order", [*itertools.permutations(["coordinator", "leader", "follower"])], ids="-".join
)
def test_any_start_order(launch, tiny, order):
    group = Group(launch, tiny(), 2)
    for name in order:
        if name == "coordinator":
            coordinator = launch.start("coordinator", tiny(), workers=group.address)
        else:
            group.ranks[name == "follower"].start()
        launch.servers[-1].wait_for("listening")
    coordinator.wait_ready()
    assert coordinator.generate("Hi", max_tokens=3, ignore_eos=True).usage.completion_tokens == 3


def test_leaders_are_found_through_dns(launch, tiny):
    (leader,) = launch.group(tiny())
    name = "dns:///" + leader.address.replace("127.0.0.1", "localhost")
    coordinator = launch.start("coordinator", tiny(), workers=name).wait_ready()
    assert coordinator.generate("Hi", max_tokens=1).choices


@pytest.mark.parametrize(
    ("model", "flags", "difference"),
    [
        ({"num_hidden_layers": 1}, {}, "another model"),
        ({"seed": 1}, {}, "weights is"),
        ({}, {"dtype": "f32"}, "dtype is f32 instead of bf16"),
        ({}, RETRIEVAL, "attention is retrieval instead of dense"),
    ],
)
def test_a_group_that_differs_is_refused(launch, tiny, model, flags, difference):
    (first,) = launch.group(tiny())
    other = Group(launch, tiny(**model), 1, **flags)
    coordinator = launch.coordinator(tiny(), [first, other])
    other.ranks[0].start()

    def refused():
        groups = coordinator.stub.GetCluster(pb.GetClusterRequest(), timeout=PATIENCE).groups
        return [group for group in groups if group.state == pb.Group.STATE_REFUSED]

    (group,) = wait_until(refused)
    assert group.address == other.address
    assert difference in group.detail
    first.kill()
    wait_until(lambda: ready_groups(coordinator) == 0)
    assert coordinator.post("/v1/completions", prompt="Hi").status_code == 503


@pytest.mark.parametrize(
    ("model", "flags", "difference"),
    [
        ({"seed": 1}, {}, "weights is"),
        ({}, {"tp": 3}, "--tp is 3 instead of 2"),
        ({}, {"block": 32}, "block is 32 instead of 64"),
    ],
)
def test_a_rank_that_differs_is_refused(launch, tiny, model, flags, difference):
    leader = launch.start("worker", tiny(), tp=2, rank=0)
    place = {"tp": 2, "rank": 1, "leader": leader.address}
    wrong = launch.start("worker", tiny(**model), **(place | flags))
    assert wrong.process.wait(PATIENCE) == 1
    assert difference in wrong.log
    assert difference in leader.wait_for("refused a rank")["reason"]
    launch.start("worker", tiny(), **place)
    leader.wait_ready()


def test_two_coordinators_front_the_same_groups(launch, tiny):
    leaders = [launch.group(tiny())[0] for _ in range(2)]
    first, second = (launch.coordinator(tiny(), leaders) for _ in range(2))
    rng = random.Random(0)
    batch = [random_request(rng, 30) for _ in range(12)]
    both = [Streams(coordinator, batch) for coordinator in (first, second)]
    results = [[(each.error, each.answer) for each in streams.results()] for streams in both]
    first.kill()
    assert results == [[("", answer) for answer in answers(second, batch)]] * 2
