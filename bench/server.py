"""A Longleaf server to measure, driven over HTTP as a client would."""

import json
import os
import re
import subprocess
import tempfile
import time
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Self

import requests

BUILD = Path(os.environ.get("LONGLEAF_BUILD", Path(__file__).parent.parent / "build"))


@dataclass
class Completion:
    """One streamed answer. `arrivals` has a time for each token."""

    sent: float
    tokens: list[int] = field(default_factory=list)
    arrivals: list[float] = field(default_factory=list)
    text: str = ""
    usage: dict[str, Any] = field(default_factory=dict)

    @property
    def first_token_seconds(self) -> float:
        return self.arrivals[0] - self.sent


def decode_rate(completions: Sequence[Completion]) -> float:
    """Tokens a second, over the time in which all the streams were decoding."""
    start = max(each.arrivals[0] for each in completions)
    end = min(each.arrivals[-1] for each in completions)
    return sum(start < at <= end for each in completions for at in each.arrivals) / (end - start)


class Server:
    """`longleaf serve` on free ports. Flags are keywords: `tp=2` is `--tp 2`."""

    def __init__(self, model: Path, **flags: object) -> None:
        line = [str(BUILD / "longleaf"), "serve", "--model", str(model), "--device", "cpu"]
        line += ["--grpc-port", "0", "--http-port", "0", "--log-format", "json"]
        for name, value in ({"draft": "none"} | flags).items():
            line += [f"--{name.replace('_', '-')}"] + ([] if value is True else [str(value)])
        self._folder = tempfile.TemporaryDirectory()
        log = Path(self._folder.name, "log")
        start = time.perf_counter()
        with log.open("wb") as stream:
            self._process = subprocess.Popen(line, stderr=stream)
        while not (ready := re.search(r'.*"msg": ?"ready".*\n', log.read_text())):
            if self._process.poll() is not None:
                raise RuntimeError(f"the server did not start:\n{log.read_text()}")
            time.sleep(0.005)
        self.ready_seconds = time.perf_counter() - start
        record = json.loads(ready[0])
        self.url = f"http://127.0.0.1:{record['http_port']}"
        self.address = f"127.0.0.1:{record['grpc_port']}"

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self._process.kill()
        self._process.wait()
        self._folder.cleanup()

    def post(self, path: str, **body: Any) -> requests.Response:
        session = requests.Session()
        session.trust_env = False
        response = session.post(self.url + path, json=body, stream=True)
        if not response.ok:
            raise RuntimeError(f"{path}: {response.text}")
        return response

    def complete(self, prompt: Sequence[int], max_tokens: int, **fields: object) -> Completion:
        """Greedy and past the end token, unless the fields say otherwise."""
        body = {"temperature": 0, "ignore_eos": True, "stream": True, "return_token_ids": True}
        completion = Completion(time.perf_counter())
        response = self.post(
            "/v1/completions",
            prompt=list(prompt),
            max_tokens=max_tokens,
            stream_options={"include_usage": True},
            **(body | fields),
        )
        # Lines are only timed here. Parsing them now would take a core from the server.
        lines = [(time.perf_counter(), line) for line in response.iter_lines(1 << 16)]
        for arrival, line in lines:
            if not line.startswith(b"data: {"):
                continue
            event = json.loads(line.removeprefix(b"data: "))
            if "error" in event:
                raise RuntimeError(event["error"])
            completion.usage = event.get("usage") or completion.usage
            for choice in event["choices"]:
                tokens = choice.get("token_ids") or []
                completion.tokens += tokens
                completion.arrivals += [arrival] * len(tokens)
                completion.text += choice["text"]
        return completion

    def complete_all(
        self, prompts: Sequence[Sequence[int]], max_tokens: int, **fields: object
    ) -> list[Completion]:
        with ThreadPoolExecutor(len(prompts)) as pool:
            return list(pool.map(lambda each: self.complete(each, max_tokens, **fields), prompts))

    def score(self, prompt: Sequence[int]) -> list[float]:
        """The log-probability of each token after the first."""
        body = self.post(
            "/v1/completions", prompt=list(prompt), max_tokens=0, echo=True, logprobs=0
        )
        return list(body.json()["choices"][0]["logprobs"]["token_logprobs"][1:])

    def context(self, *words: str) -> None:
        """Runs `longleaf context WORDS` against the server."""
        line = [str(BUILD / "longleaf"), "context", *words, "--server", self.address]
        subprocess.run(line, check=True, capture_output=True)

    def metric(self, name: str, label: str = "") -> float:
        """The sum of the samples of longleaf_NAME whose labels contain `label`."""
        session = requests.Session()
        session.trust_env = False
        text = session.get(self.url + "/metrics").text
        samples = re.findall(rf"^longleaf_{name}(\{{.*\}})? (\S+)$", text, re.MULTILINE)
        return sum(float(value) for labels, value in samples if label in labels)

    def resident_bytes(self) -> int:
        status = Path(f"/proc/{self._process.pid}/status").read_text()
        return int(re.findall(r"VmRSS:\s+(\d+)", status)[0]) << 10
