"""Partitions between hosts, each a network namespace. Needs root, iproute2 and nftables.

The hosts, their bridge and the client are all inside namespaces made here, with no way out.
"""

import contextlib
import ctypes
import os
import random
import subprocess
import time
from collections.abc import Iterator, Sequence
from pathlib import Path

from support.processes import Launcher, Server, command_line, environment, wait_until

from bench.cluster.faults import Tally
from bench.cluster.rig import ENGINE, Streams, answers, random_request, ready_groups

CLONE_NEWNET = 0x40000000
SUBNET = "192.0.2"
PORT = 50052
STREAMS = 20


def ip(command: str, prefix: Sequence[str] = ()) -> None:
    subprocess.run([*prefix, "ip", *command.split()], check=True)


def leave_the_network() -> None:
    """Moves this thread, and the threads and processes that it starts, to an empty network."""
    if ctypes.CDLL(None, use_errno=True).unshare(CLONE_NEWNET):
        raise OSError(ctypes.get_errno(), "cannot make a network namespace; run this as root")
    ip("link set lo up")
    ip("link add name switch type bridge")
    ip(f"address add {SUBNET}.254/24 dev switch")
    ip("link set switch up")


class Host:
    """One process in a namespace of its own. The namespace ends with the process."""

    def __init__(self, launcher: Launcher, command: str, **flags: object) -> None:
        number = len(launcher.servers) + 1
        self.address = f"{SUBNET}.{number}"
        line = command_line(command, host="0.0.0.0", grpc_port=PORT, log_format="json", **flags)
        # It starts once it has a link, since it must find its own address.
        await_link = 'until ip route | grep -q eth0; do sleep 0.05; done; exec "$@"'
        line = ["unshare", "--net", "sh", "-c", await_link, "sh", *line]
        self.server = Server(line, environment(), launcher.folder / f"host-{number}.log")
        self.server.address = f"{self.address}:{PORT}"
        launcher.servers.append(self.server)

        pid = self.server.process.pid
        ours = os.readlink("/proc/thread-self/ns/net")
        wait_until(lambda: os.readlink(f"/proc/{pid}/ns/net") != ours, "a namespace")
        self._inside = ["nsenter", f"--net=/proc/{pid}/ns/net"]
        ip(f"link add name host{number} master switch up type veth peer name eth0 netns {pid}")
        ip("link set lo up", self._inside)
        ip(f"address add {self.address}/24 dev eth0", self._inside)
        ip("link set eth0 up", self._inside)

    @contextlib.contextmanager
    def deaf_to(self, *others: "Host") -> Iterator[None]:
        """Drops what they send, without a word."""
        senders = ", ".join(other.address for other in others)
        chain = f"type filter hook input priority 0; ip saddr {{ {senders} }} drop;"
        subprocess.run(
            [*self._inside, "nft", f"table ip cut {{ chain in {{ {chain} }}; }}"], check=True
        )
        yield
        subprocess.run([*self._inside, "nft", "delete table ip cut"], check=True)


def start_group(launcher: Launcher, model: Path) -> tuple[Host, Host]:
    flags = ENGINE | {"model": model, "device": "cpu", "threads": 1, "shared_memory": False}
    leader = Host(launcher, "worker", tp=2, rank=0, **flags)
    return leader, Host(launcher, "worker", tp=2, rank=1, leader=leader.server.address, **flags)


def run(launcher: Launcher, model: Path, rounds: int, longest: int, seed: int) -> Tally:
    """Cuts one of two groups in each way in turn, until its streams have ended on the other."""
    leave_the_network()
    rng = random.Random(seed)
    reference = launcher.serve(model, block=16, draft="none", prefix_cache=False)
    groups = [start_group(launcher, model) for _ in range(2)]
    leaders = ",".join(leader.server.address for leader, _ in groups)
    front = Host(launcher, "coordinator", model=model, workers=leaders)
    front.server.wait_ready()
    tally = Tally()
    for _ in range(rounds):
        leader, follower = rng.choice(groups)
        cuts: dict[str, list[tuple[Host, ...]]] = {
            "leader from follower": [(leader, follower), (follower, leader)],
            "leader from coordinator": [(leader, front), (front, leader)],
            "leader from both": [(leader, front, follower), (front, leader), (follower, leader)],
            "one way, to the leader from its follower": [(leader, follower)],
            "one way, to the coordinator from a leader": [(front, leader)],
        }
        for name, ears in cuts.items():
            wait_until(lambda: ready_groups(front.server) == 2, "both groups")
            batch = [random_request(rng, longest) for _ in range(STREAMS)]
            streams = Streams(front.server, batch)
            streams.wait_begun(rng.randint(1, STREAMS // 2))
            with contextlib.ExitStack() as stack:
                for host, *senders in ears:
                    stack.enter_context(host.deaf_to(*senders))
                cut = time.monotonic()
                wait_until(lambda: ready_groups(front.server) == 1, "the cut to be noticed")
                noticed = time.monotonic() - cut
                results = streams.results()
            healed = time.monotonic()
            wait_until(lambda: ready_groups(front.server) == 2, "the group's return")
            back = time.monotonic() - healed
            print(f"{name}: noticed in {noticed:.1f} s, back in {back:.1f} s", flush=True)
            tally.add(name, results, answers(reference, batch))
    return tally
