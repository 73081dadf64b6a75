"""What one key's load, a long queue and a hung step cost the other requests."""

import contextlib
import ctypes
import json
import os
import random
import statistics
import time
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

from support.processes import PATIENCE, Launcher, Server, wait_until
from support.stubs import pb, request

from bench.cluster.overload import CONFIG, RUNNING, load

PTRACE_SEIZE, PTRACE_INTERRUPT, WAIT_FOR_THREADS = 0x4206, 0x4207, 0x40000000
RANDOM = {"random_weights": True, "draft": "none", "host_kv": 0}
SECONDS = 8


def write_model(folder: Path, **changes: object) -> Path:
    folder.mkdir()
    (folder / "config.json").write_text(json.dumps(CONFIG | changes))
    return folder


def _ticks_by_thread(server: Server) -> dict[int, int]:
    tasks = Path(f"/proc/{server.process.pid}/task").iterdir()
    return {int(t.name): int((t / "stat").read_text().rsplit(")")[1].split()[11]) for t in tasks}


@contextlib.contextmanager
def hung_engine(leader: Server) -> Iterator[None]:
    """Stops the busiest thread of a leader that we started. Afterwards, waits for its exit."""
    before = _ticks_by_thread(leader)

    def busiest() -> int:
        spent = {
            each: ticks - before.get(each, 0) for each, ticks in _ticks_by_thread(leader).items()
        }
        return next((each for each, ticks in spent.items() if ticks > 30), 0)

    thread = wait_until(busiest, "a busy thread")
    libc = ctypes.CDLL(None, use_errno=True)
    if libc.ptrace(PTRACE_SEIZE, thread, None, None) != 0:
        raise PermissionError(f"ptrace: {os.strerror(ctypes.get_errno())}")
    libc.ptrace(PTRACE_INTERRUPT, thread, None, None)
    os.waitpid(thread, WAIT_FOR_THREADS)
    try:
        yield
        wait_until(lambda: os.waitpid(thread, WAIT_FOR_THREADS | os.WNOHANG)[0], "its exit")
    except BaseException:
        leader.process.kill()
        os.waitpid(thread, WAIT_FOR_THREADS)
        raise


def _tokens(count: int, seed: int) -> list[int]:
    return list(random.Random(seed).randbytes(count))


def _step_seconds(server: Server, seconds: float) -> float:
    """All of the engine's time, for each step."""
    names = ("step_phase_seconds_total", "step_time_seconds_count")
    before = [server.metric(name) for name in names]
    time.sleep(seconds)
    spent, steps = (server.metric(name) - old for name, old in zip(names, before, strict=True))
    return float(spent / steps)


def two_keys(launcher: Launcher) -> None:
    limits = {"max_running": RUNNING, "max_queue": 2 * RUNNING, "device_kv": "64MiB"}
    (keys := launcher.folder / "keys").write_text("flood\nquiet\n")
    model = write_model(launcher.folder / "keys-model")
    server = launcher.serve(model, api_key_file=keys, **RANDOM, **limits)

    def first_tokens(seconds: float) -> list[float]:
        """A refusal raises."""
        times: list[float] = []
        end = time.monotonic() + seconds
        while (start := time.monotonic()) < end:
            ask = request(_tokens(32, hash(start)), max_tokens=1)
            server.stub.Generate(ask, metadata=[("authorization", "Bearer quiet")])
            times.append(time.monotonic() - start)
            time.sleep(random.uniform(0.05, 0.15))
        return times

    quiet = statistics.median(first_tokens(3))
    flood = {"api_key": "flood", "concurrency": RUNNING, "requests": 8 * RUNNING}
    rate = 10 * load(server, **flood)["requests_per_second"]
    with ThreadPoolExecutor(2) as pool:
        pool.submit(load, server, api_key="flood", rate=rate, requests=int(rate * (SECONDS + 2)))
        time.sleep(1)
        step = pool.submit(_step_seconds, server, SECONDS)
        loaded = first_tokens(SECONDS)
    print(f"First token of the quiet key: {1e3 * quiet:.1f} ms alone, and ", end="")
    print(f"{1e3 * statistics.median(loaded):.1f} ms beside {rate:.0f} arrivals a second.")
    print(f"None of {len(loaded)} was refused. A step took {1e3 * step.result():.1f} ms.")
    server.close()


def _long_model(folder: Path, layers: int) -> Path:
    long = {"model_type": "mistral", "sliding_window": 256, "max_position_embeddings": 1 << 20}
    return write_model(folder, num_hidden_layers=layers, **long)


def long_queue(launcher: Launcher) -> None:
    model = _long_model(launcher.folder / "queue-model", 1)
    server = launcher.serve(model, max_running=1, device_kv="256MiB", **RANDOM)
    document = _tokens(100_000, 0)
    server.generate(document, max_tokens=1)
    calls: list[Any] = []
    for queued in (3, 300):
        while len(calls) <= queued:
            ask = request(document + _tokens(20, len(calls)), ignore_eos=True)
            calls.append(server.stub.Generate.future(ask, timeout=PATIENCE))
        wait_until(lambda: server.metric("num_requests_waiting") == len(calls) - 1)
        print(f"A step with {queued} queued questions: {1e6 * _step_seconds(server, 3):.0f} us.")
    server.close()


def hang_and_restore(launcher: Launcher) -> None:
    model = _long_model(launcher.folder / "hang-model", 4)
    flags = RANDOM | {"device_kv": "512MiB", "step_timeout": "2s", "abort_timeout": "1s"}
    leaders = [launcher.group(model, **flags)[0] for _ in range(3)]
    folder = launcher.folder / "contexts"
    front = launcher.coordinator(model, leaders, random_weights=True, context_dir=folder)
    start = time.monotonic()
    front.stub.CreateContext(
        pb.CreateContextRequest(name="c", tokens={"ids": _tokens(32 << 10, 0)})
    )
    print(f"Reading a context of 32k tokens: {time.monotonic() - start:.1f} s.")
    front.stub.SaveContext(pb.SaveContextRequest(name="c"))
    stream = front.stream([1], context={"name": "c"}, ignore_eos=True)
    next(stream)

    def serving() -> Server:
        return next(each for each in leaders if each.metric("num_requests_running"))

    def drain() -> None:
        for _ in stream:
            pass

    def pause(times: int) -> float:
        start = time.monotonic()
        wait_until(lambda: front.metric("request_migrations_total") == times)
        return time.monotonic() - start

    with ThreadPoolExecutor(1) as pool:
        pool.submit(drain)
        victim = serving()
        victim.kill()
        leaders.remove(victim)
        print(f"Resuming on its saved KV after a kill: {pause(1):.2f} s.")
        with hung_engine(serving()):
            print(f"Resuming after a hang, with --step-timeout 2s: {pause(2):.2f} s.")
        stream.cancel()


def run(launcher: Launcher) -> None:
    two_keys(launcher)
    long_queue(launcher)
    hang_and_restore(launcher)
