"""A cluster on loopback whose processes can be replaced, and streams that are timed."""

import random
import socket
import threading
import time
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field
from itertools import pairwise
from pathlib import Path
from typing import Any

import grpc
from support.processes import PATIENCE, Launcher, Server, wait_until
from support.stubs import join, pb, request

# Small pools, so that pages are soon evicted and sequences preempted.
ENGINE = {"block": 16, "device_kv": "8MiB", "host_kv": "8MiB"}


def steady_port() -> int:
    """A free port below those that the kernel hands out, so it stays free during a restart."""
    for port in random.sample(range(20000, 32000), 100):
        try:
            socket.create_server(("127.0.0.1", port)).close()
        except OSError:
            continue
        return port
    raise RuntimeError("found no free port")


def ready_groups(coordinator: Server) -> int:
    groups = coordinator.stub.GetCluster(pb.GetClusterRequest(), timeout=PATIENCE).groups
    return sum(group.state == pb.Group.STATE_READY for group in groups)


class Rank:
    """A place in a group, and the process that holds it now. Nothing runs before `start`."""

    def __init__(self, launcher: Launcher, model: Path, **flags: Any) -> None:
        self._launcher, self._model, self._flags = launcher, model, flags
        self.role = "follower" if flags["rank"] else "leader"

    def start(self) -> None:
        self.server = self._launcher.start("worker", self._model, **self._flags)


class Group:
    def __init__(self, launcher: Launcher, model: Path, size: int, **flags: Any) -> None:
        port = steady_port()
        self.address = f"127.0.0.1:{port}"
        flags = ENGINE | flags | {"tp": size}
        self.ranks = [Rank(launcher, model, rank=0, grpc_port=port, **flags)]
        for rank in range(1, size):
            self.ranks.append(Rank(launcher, model, rank=rank, leader=self.address, **flags))


class Cluster:
    """A coordinator, and a ready group of each size. The flags are the workers'.

    The ranks of every second group exchange data over TCP, as between hosts.
    """

    def __init__(
        self,
        launcher: Launcher,
        model: Path,
        sizes: Sequence[int],
        context_dir: Path | None = None,
        **flags: Any,
    ) -> None:
        self.groups = [
            Group(launcher, model, size, shared_memory=index % 2 == 0, **flags)
            for index, size in enumerate(sizes)
        ]
        self.ranks = [rank for group in self.groups for rank in group.ranks]
        for rank in self.ranks:
            rank.start()
        self.coordinator = launcher.coordinator(model, self.groups, context_dir=context_dir)
        self.wait_whole()

    def wait_whole(self) -> None:
        for rank in self.ranks:
            rank.server.wait_ready()
        wait_until(lambda: ready_groups(self.coordinator) == len(self.groups), "every group")


def random_request(rng: random.Random, longest: int = 300) -> Any:
    """Greedy or sampled, some with penalties, several choices or a prefix that others have."""
    prefix = random.Random(rng.randrange(8)).choices(range(256), k=rng.choice([0, 100]))
    return request(
        prefix + rng.choices(range(256), k=rng.randint(1, 100)),
        max_tokens=rng.randint(longest // 3, longest),
        ignore_eos=True,
        seed=rng.getrandbits(63),
        temperature=rng.choice([0, 0.7, 1]),
        top_p=rng.choice([1, 0.9]),
        repetition_penalty=rng.choice([1, 1.2]),
        frequency_penalty=rng.choice([0, 0.1]),
        n=rng.choice([1] * 7 + [2]),
        logprobs=rng.choice([None, 0]),
        prompt_logprobs=rng.random() < 0.1,
    )


def answer_of(response: Any) -> tuple[list[Any], list[Any]]:
    """What no fault may change: text, ids, log-probabilities and the reason for the end."""
    return list(response.choices), list(response.prompt_logprobs)


def answers(server: Server, requests: Sequence[Any]) -> list[Any]:
    with ThreadPoolExecutor(16) as pool:
        responses = pool.map(lambda each: server.stub.Generate(each, timeout=PATIENCE), requests)
        return [answer_of(response) for response in responses]


@dataclass
class Streamed:
    answer: Any = None
    error: str = ""
    migrations: int = 0
    arrivals: list[float] = field(default_factory=list)

    @property
    def pause(self) -> float:
        """The longest wait for a piece, in seconds."""
        return max((after - before for before, after in pairwise(self.arrivals)), default=0)


class Streams:
    """Requests that are all streamed at once, in the background."""

    def __init__(self, server: Server, requests: Sequence[Any]) -> None:
        self._begun = threading.Semaphore(0)
        self._pool = ThreadPoolExecutor(len(requests))
        self._results = self._pool.map(self._read, [server.stub] * len(requests), requests)

    def _read(self, stub: Any, message: Any) -> Streamed:
        result, pieces = Streamed(arrivals=[time.monotonic()]), []
        try:
            for piece in stub.GenerateStream(message, timeout=PATIENCE):
                result.arrivals.append(time.monotonic())
                pieces.append(piece)
                if len(pieces) == 1:
                    self._begun.release()
        except grpc.RpcError as error:
            result.error = f"{error.code().name}: {error.details()}"
            if not pieces:
                self._begun.release()
        whole = join(pieces)
        result.answer, result.migrations = answer_of(whole), whole.usage.migrations
        return result

    def wait_begun(self, count: int) -> None:
        """Until this many have had a piece, or have failed."""
        for _ in range(count):
            self._begun.acquire()

    def results(self) -> list[Streamed]:
        with self._pool:
            return list(self._results)
