"""Mixed requests at a gentle rate, and the resident memory of every process over time."""

import contextlib
import random
import re
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

import grpc
import requests
from support.processes import PATIENCE, Launcher, Server
from support.stubs import pb

from bench.cluster.rig import Cluster, random_request

CLIENTS = 4
RATE = 10  # Actions a second, over all clients.
SAMPLES = 10


def whole(server: Server, rng: random.Random) -> None:
    server.stub.Generate(random_request(rng, 30), timeout=PATIENCE)


def streamed(server: Server, rng: random.Random) -> None:
    list(server.stub.GenerateStream(random_request(rng, 30), timeout=PATIENCE))


def cancelled(server: Server, rng: random.Random) -> None:
    stream = server.stub.GenerateStream(random_request(rng), timeout=PATIENCE)
    next(stream)
    stream.cancel()


def late(server: Server, rng: random.Random) -> None:
    try:
        server.stub.Generate(random_request(rng), timeout=rng.uniform(0, 0.02))
    except grpc.RpcError as error:
        if error.code() != grpc.StatusCode.DEADLINE_EXCEEDED:
            raise


def over_http(server: Server, rng: random.Random) -> None:
    """On a new connection. Some are refused for their top_p, and some are left unread."""
    messages = [{"role": "user", "content": rng.randbytes(rng.randint(1, 80)).hex()}]
    top_p = rng.choice([0.9, 0.9, 0.9, 7])
    body: Any = {"messages": messages, "max_tokens": 30, "stream": True, "top_p": top_p}
    with requests.Session() as session:
        session.trust_env = False
        url = server.url + "/v1/chat/completions"
        with contextlib.closing(session.post(url, json=body, stream=True, timeout=PATIENCE)) as got:
            if got.status_code != (200 if top_p < 1 else 400):
                raise RuntimeError(got.text)
            if rng.random() < 0.7:
                list(got.iter_lines())


def context_life(server: Server, rng: random.Random) -> None:
    stub, name, fork = server.stub, rng.randbytes(8).hex(), rng.randbytes(8).hex()
    tokens = {"ids": rng.choices(range(256), k=100)}
    stub.CreateContext(pb.CreateContextRequest(name=name, tokens=tokens), timeout=PATIENCE)
    stub.SaveContext(pb.SaveContextRequest(name=name), timeout=PATIENCE)
    stub.ForkContext(pb.ForkContextRequest(name=name, new_name=fork), timeout=PATIENCE)
    stub.EraseContext(pb.EraseContextRequest(name=fork, begin=70, end=80), timeout=PATIENCE)
    server.generate([1, 2, 3], context={"name": fork, "keep": True}, max_tokens=10)
    for each in (name, fork):
        stub.DeleteContext(pb.DeleteContextRequest(name=each), timeout=PATIENCE)


ACTIONS = [whole, streamed, streamed, cancelled, late, over_http, over_http, context_life]


def client(server: Server, seconds: float, seed: int) -> int:
    """Returns how many actions it took. It stops on time, also if it has fallen behind."""
    rng, start, done = random.Random(seed), time.monotonic(), 0
    while max(due := start + done * CLIENTS / RATE, time.monotonic()) < start + seconds:
        time.sleep(max(0, due - time.monotonic()))
        rng.choice(ACTIONS)(server, rng)
        done += 1
    return done


def footprint(server: Server) -> str:
    folder = Path(f"/proc/{server.process.pid}")
    resident = int(re.findall(r"VmRSS:\s+(\d+)", (folder / "status").read_text())[0])
    return f"{resident / 1024:.1f} MiB, {len(list((folder / 'fd').iterdir()))} files"


def run(launcher: Launcher, model: Path, minutes: float, seed: int) -> None:
    cluster = Cluster(launcher, model, [2, 1], context_dir=launcher.folder / "contexts")
    servers = [cluster.coordinator, *(rank.server for rank in cluster.ranks)]
    print("| Minute | Coordinator | Leader of two | Follower | Group of one |\n" + "|---" * 5 + "|")
    start = time.monotonic()
    with ThreadPoolExecutor(CLIENTS) as pool:
        clients = [
            pool.submit(client, cluster.coordinator, 60 * minutes, seed * CLIENTS + index)
            for index in range(CLIENTS)
        ]
        for sample in range(SAMPLES + 1):
            minute = minutes * sample / SAMPLES
            time.sleep(max(0, start + 60 * minute - time.monotonic()))
            print(f"| {minute:g} |", " | ".join(map(footprint, servers)), "|", flush=True)
            for each in clients:
                if each.done():
                    each.result()
        actions = sum(each.result() for each in clients)
    for group in cluster.groups:
        group.ranks[0].server.wait_idle()
    print(f"{actions} actions, none failed, and every page came back")
