"""Kills, freezes and restarts under load, with every answer compared to the fault-free one."""

import random
import signal
import statistics
import time
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from support.processes import PATIENCE, Launcher, wait_until

from bench.cluster.rig import (
    Cluster,
    Rank,
    Streamed,
    Streams,
    answers,
    random_request,
    ready_groups,
)


@dataclass
class Tally:
    requests: int = 0
    problems: list[str] = field(default_factory=list)
    # By kind of fault: how often it struck, and the pause of each stream that it moved.
    faults: dict[str, int] = field(default_factory=lambda: defaultdict(int))
    pauses: dict[str, list[float]] = field(default_factory=lambda: defaultdict(list))

    def add(self, fault: str, results: Sequence[Streamed], expected: Sequence[Any]) -> None:
        self.faults[fault] += 1
        for result, answer in zip(results, expected, strict=True):
            if result.error or result.answer != answer:
                what = result.error or "another answer"
                self.problems.append(f"request {self.requests}, {fault}: {what}")
            if result.migrations:
                self.pauses[fault].append(result.pause)
            self.requests += 1

    def __str__(self) -> str:
        lines = ["| Fault | Times | Streams moved | Median pause | Longest |", "|---" * 5 + "|"]
        for fault, times in sorted(self.faults.items()):
            pauses = self.pauses[fault]
            spread = f"{statistics.median(pauses):.2f} s | {max(pauses):.2f} s" if pauses else "|"
            lines.append(f"| {fault} | {times} | {len(pauses)} | {spread} |")
        verdict = f"{self.requests} requests, {len(self.problems)} problems"
        return "\n".join([*lines, *self.problems, verdict])


def kill(rank: Rank, rng: random.Random) -> None:
    rank.server.kill()
    time.sleep(rng.uniform(0, 1))
    rank.start()


def freeze(rank: Rank, rng: random.Random) -> None:
    """Some end before anyone has noticed, some just then, and some after the streams have left."""
    rank.server.process.send_signal(signal.SIGSTOP)
    time.sleep(rng.uniform(1, 5))
    rank.server.process.send_signal(signal.SIGCONT)


def restart(rank: Rank, _: random.Random) -> None:
    rank.server.process.terminate()
    if status := rank.server.process.wait(PATIENCE):
        raise RuntimeError(f"exit status {status} after SIGTERM:\n{rank.server.log}")
    rank.start()


def run(
    launcher: Launcher, model: Path, faults: int, requests: int, longest: int, seed: int
) -> Tally:
    """Each fault strikes its share of the requests, whether or not the last one has healed."""
    rng = random.Random(seed)
    share = -(-requests // faults)
    reference = launcher.serve(model, block=16, draft="none", prefix_cache=False)
    # With a grace this short, a restart has streams left to hand over.
    cluster = Cluster(launcher, model, [2, 2, 1], drain_grace="20ms")
    kinds = [(fault, role) for fault in (kill, freeze, restart) for role in ("leader", "follower")]
    tally = Tally()
    for fault, role in rng.sample(kinds * -(-faults // len(kinds)), faults):
        batch = [random_request(rng, longest) for _ in range(share)]
        victim = rng.choice([rank for rank in cluster.ranks if rank.role == role])
        victim.server.wait_for("listening")  # Until then it may have no handler for SIGTERM.
        wait_until(lambda: ready_groups(cluster.coordinator) >= 2, "two groups")
        streams = Streams(cluster.coordinator, batch)
        streams.wait_begun(rng.randint(1, share))
        fault(victim, rng)
        tally.add(f"{fault.__name__} {role}", streams.results(), answers(reference, batch))
        for rank in cluster.ranks:
            if (status := rank.server.process.poll()) is not None:
                tally.problems.append(f"{rank.server.log_path.name} exited by itself: {status}")
                rank.start()
    cluster.wait_whole()
    for group in cluster.groups:
        group.ranks[0].server.wait_idle()
    return tally
