"""Real longleaf processes on free loopback ports, which never outlive their test.

Flags are keywords: `tp=2` is `--tp 2`, `exact=True` is `--exact`, `graphs=False` is `--no-graphs`,
and `None` leaves the flag out.
"""

import functools
import json
import os
import re
import socket
import subprocess
import time
from concurrent.futures import ThreadPoolExecutor

import grpc
import requests

from support.paths import BINARY
from support.stubs import request, rpc

PATIENCE = 120  # Seconds. Only a hang should reach it, however busy the machine is.

# The kernel kills a child when the thread that started it ends, so one lasting thread starts all.
_STARTER = ThreadPoolExecutor(1)


def wait_until(condition, what="the condition", timeout=PATIENCE):
    """Polls until `condition()` is true, and returns its value."""
    deadline = time.monotonic() + timeout
    while not (value := condition()):
        assert time.monotonic() < deadline, f"waited {timeout} s in vain for {what}"
        time.sleep(0.01)
    return value


def free_port():
    """For an address that must be known beforehand. Port 0 is safer, and the default."""
    with socket.create_server(("127.0.0.1", 0)) as listener:
        return listener.getsockname()[1]


def environment(extra=None):
    """Ours, less the variables that would set flags."""
    kept = {name: value for name, value in os.environ.items() if not name.startswith("LONGLEAF_")}
    return kept | {name: str(value) for name, value in (extra or {}).items()}


def arguments(**flags):
    line = []
    for name, value in flags.items():
        flag = name.replace("_", "-")
        if isinstance(value, bool):
            line.append(f"--{flag}" if value else f"--no-{flag}")
        elif value is not None:
            line += [f"--{flag}", str(value)]
    return line


def command_line(*words, binary=BINARY, **flags):
    return ["setpriv", "--pdeathsig", "KILL", *map(str, [binary, *words]), *arguments(**flags)]


def run(*words, stdin="", env=None, **flags):
    """Runs a command of the binary to its end."""
    return subprocess.run(
        command_line(*words, **flags),
        input=stdin,
        env=environment(env),
        capture_output=True,
        encoding="utf-8",
        timeout=PATIENCE,
    )


class Server:
    """A `serve`, `coordinator` or `worker` process. `process` is its Popen."""

    def __init__(self, line, env, log_path):
        self.log_path = log_path
        self.http = requests.Session()
        self.http.trust_env = False
        with log_path.open("wb") as log:
            streams = {"stdin": subprocess.DEVNULL, "stdout": log, "stderr": log}
            self.process = _STARTER.submit(subprocess.Popen, line, env=env, **streams).result()

    @property
    def log(self):
        return self.log_path.read_text(errors="replace")

    def events(self, message):
        """The log's records with this message."""
        lines = self.log.split("\n")[:-1]
        records = (json.loads(line) for line in lines if line.startswith("{"))
        return [record for record in records if record["msg"] == message]

    def wait_for(self, message):
        def logged():
            status = self.process.poll()
            found = self.events(message)
            assert found or status is None, f"exit status {status} before {message!r}:\n{self.log}"
            return found

        return wait_until(logged, f"{message!r} in {self.log_path}")[0]

    def wait_ready(self):
        self.wait_for("ready")
        return self

    @functools.cached_property
    def address(self):
        """host:port of its gRPC service."""
        return f"127.0.0.1:{self.wait_for('listening')['grpc_port']}"

    @functools.cached_property
    def http_port(self):
        return self.wait_for("listening")["http_port"]

    @property
    def url(self):
        return f"http://127.0.0.1:{self.http_port}"

    @functools.cached_property
    def channel(self):
        options = {"grpc.enable_http_proxy": 0, "grpc.max_receive_message_length": -1}
        return grpc.insecure_channel(self.address, list(options.items()))

    @functools.cached_property
    def stub(self):
        return rpc.LongleafStub(self.channel)

    def generate(self, prompt=None, **fields):
        return self.stub.Generate(request(prompt, **fields), timeout=PATIENCE)

    def stream(self, prompt=None, **fields):
        return self.stub.GenerateStream(request(prompt, **fields), timeout=PATIENCE)

    def get(self, path):
        return self.http.get(self.url + path, timeout=PATIENCE)

    def post(self, path, **body):
        return self.http.post(self.url + path, json=body, timeout=PATIENCE)

    def metric(self, name, **labels):
        """The sum of the samples of longleaf_NAME that have these labels."""
        pattern = rf"^longleaf_{name}(\{{.*\}})? (\S+)$"
        samples = re.findall(pattern, self.get("/metrics").text, re.MULTILINE)
        assert samples, f"there is no metric {name}"
        wanted = [f'{key}="{value}"' for key, value in labels.items()]
        return sum(float(value) for has, value in samples if all(pair in has for pair in wanted))

    def wait_idle(self):
        """Waits until no sequence is left and all their pages have come back."""
        names = ("num_requests_running", "num_requests_waiting", "kv_cache_usage_perc")
        wait_until(lambda: not any(map(self.metric, names)), "an idle server")

    def kill(self):
        self.process.kill()
        self.process.wait()

    def close(self):
        if "channel" in vars(self):
            self.channel.close()
        self.http.close()
        self.kill()


class Launcher:
    """Starts servers. On leaving its `with` block it kills them all, and prints their logs."""

    def __init__(self, folder):
        self.folder = folder
        self.servers = []

    def __enter__(self):
        return self

    def __exit__(self, *_):
        for server in self.servers:
            server.close()
            print(*server.process.args[3:], "\n" + server.log[-4000:])

    def start(self, command, model, env=None, **flags):
        """Returns at once. Servers run on the CPU with one thread a rank, unless told otherwise."""
        defaults = {"grpc_port": 0, "http_port": 0, "log_format": "json"}
        if command != "coordinator":
            defaults |= {"device": "cpu", "threads": 1}
        line = command_line(command, model=model, **(defaults | flags))
        log_path = self.folder / f"{len(self.servers)}-{command}.log"
        self.servers.append(Server(line, environment(env), log_path))
        return self.servers[-1]

    def serve(self, model, **flags):
        return self.start("serve", model, **flags).wait_ready()

    def group(self, model, tp=1, **flags):
        """A worker process for each rank, the leader first."""
        leader = self.start("worker", model, tp=tp, rank=0, **flags)
        followers = [
            self.start("worker", model, tp=tp, rank=rank, leader=leader.address, **flags)
            for rank in range(1, tp)
        ]
        return [leader.wait_ready(), *followers]

    def coordinator(self, model, leaders, **flags):
        workers = ",".join(leader.address for leader in leaders)
        return self.start("coordinator", model, workers=workers, **flags).wait_ready()
