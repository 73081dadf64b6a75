"""A client of /v1/completions that takes next to nothing from the cores that it shares."""

import json
import selectors
import socket
import time
from collections.abc import Mapping, Sequence
from contextlib import ExitStack
from dataclasses import dataclass, field

Pieces = list[tuple[float, bytes]]  # What a socket gave, and when.


@dataclass
class Completion:
    """One streamed answer. `arrivals` has a time for each token."""

    sent: float
    tokens: list[int] = field(default_factory=list)
    arrivals: list[float] = field(default_factory=list)
    text: str = ""

    @property
    def first_token_seconds(self) -> float:
        return self.arrivals[0] - self.sent


def decode_rate(completions: Sequence[Completion]) -> float:
    """Tokens a second, over the time in which all the streams were decoding."""
    start = max(each.arrivals[0] for each in completions)
    end = min(each.arrivals[-1] for each in completions)
    rate = 0.0
    for each in completions:  # From an arrival to an arrival, so that no step is counted in part.
        times = [at for at in each.arrivals if start <= at <= end]
        rate += sum(at > times[0] for at in times) / (times[-1] - times[0])
    return rate


def _request(body: Mapping[str, object]) -> bytes:
    """In HTTP/1.0, whose answer has no chunks and ends with the connection."""
    text = json.dumps(body)
    head = f"POST /v1/completions HTTP/1.0\r\nContent-Length: {len(text)}\r\n"
    return f"{head}Content-Type: application/json\r\n\r\n{text}".encode()


def _parse(sent: float, pieces: Pieces) -> Completion:
    whole = b"".join(data for _, data in pieces)
    if not whole.rstrip().endswith(b"data: [DONE]"):
        raise RuntimeError(f"a request failed: {whole[-500:].decode(errors='replace')}")
    completion, rest = Completion(sent), b""
    for arrival, data in pieces:
        *lines, rest = (rest + data).split(b"\n")
        events = (line.removeprefix(b"data: ") for line in lines if line.startswith(b"data: {"))
        for choice in (choice for event in events for choice in json.loads(event)["choices"]):
            tokens = choice.get("token_ids") or []
            completion.tokens += tokens
            completion.arrivals += [arrival] * len(tokens)
            completion.text += choice["text"]
    return completion


def stream_all(port: int, bodies: Sequence[Mapping[str, object]]) -> list[Completion]:
    """Sends the requests at once. Until all have ended, it only stamps what arrives."""
    requests = [_request({**body, "stream": True, "return_token_ids": True}) for body in bodies]
    received: list[Pieces] = [[] for _ in requests]
    with ExitStack() as stack:
        selector = stack.enter_context(selectors.DefaultSelector())
        links = [stack.enter_context(socket.create_connection(("127.0.0.1", port))) for _ in bodies]
        sent = time.perf_counter()
        for index, link in enumerate(links):
            link.sendall(requests[index])
            selector.register(link, selectors.EVENT_READ, index)
        while selector.get_map():
            for key, _ in selector.select():
                if data := links[key.data].recv(1 << 16):
                    received[key.data].append((time.perf_counter(), data))
                else:
                    selector.unregister(key.fileobj)
    return [_parse(sent, pieces) for pieces in received]
