"""The most memory that single requests take in a coordinator."""

import contextlib
import json
import re
import resource
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

import grpc
from support.processes import PATIENCE, Launcher, Server
from support.stubs import pb

KEY = "secret"
MB = 1e6
CAP = 2 << 30
HEALTH = "grpc.health.v1.Health/Check"
REFLECTION = "grpc.reflection.v1alpha.ServerReflection/ServerReflectionInfo"


@dataclass
class Case:
    name: str
    route: str  # An HTTP path, or a gRPC method.
    body: Callable[[int], bytes]  # Of about so many bytes.
    has_key: bool = True
    gzip: bool = False  # The body is then what the message inflates to.

    def allowed(self, size: int) -> float:
        return 8 * size + 100 * MB if self.has_key else 10 * MB


def _repeat(opening: str, item: str, closing: str) -> Callable[[int], bytes]:
    return lambda size: (opening + item * (size // len(item)) + closing).encode()


def _empty_messages(size: int) -> bytes:
    # ToolCall has a string where GenerateRequest has its chat.
    return bytes(pb.ToolCall(name="\x0a\x00" * (size // 2)).SerializeToString())


def _ids(size: int) -> bytes:
    ids = pb.ContextBytes(data=b"\1" * size).SerializeToString()
    return bytes(pb.ImportContextRequest(data=ids).SerializeToString())


def _name(size: int) -> bytes:
    return bytes(pb.GetContextRequest(name="q" * size).SerializeToString())


def _constraint(kind: str, text: Callable[[int], bytes]) -> Callable[[int], bytes]:
    return lambda size: pb.GenerateRequest(
        text="q", constraint={kind: text(size)}
    ).SerializeToString()


def _tools(size: int) -> bytes:
    objects = ",".join(["{}"] * (size // 3000))
    tool = f'{{"function": {{"name": "f", "parameters": [{objects}]}}}}'
    chat = {"messages": [{"role": "user"}], "tools_json": [tool] * 1000}
    return bytes(pb.GenerateRequest(chat=chat).SerializeToString())


def _long_messages(size: int) -> bytes:
    return json.dumps(
        {"messages": [{"role": "user", "content": "q " * (size // 32_000)}] * 16_000}
    ).encode()


CASES = [
    Case("Empty messages, no key", "Generate", _empty_messages, has_key=False),
    Case("Token ids, no key", "/v1/completions", _repeat('{"prompt":[', "1,", "1]}"), False),
    Case("A long name, no key", HEALTH, _name, has_key=False),
    Case("A long name, no key", REFLECTION, _name, has_key=False),
    Case("A long name, no key, gzip", HEALTH, _name, has_key=False, gzip=True),
    Case("A long name, no key, gzip", REFLECTION, _name, has_key=False, gzip=True),
    Case("Empty messages", "Generate", _empty_messages),
    Case("Token ids, gzip", "Generate", _ids, gzip=True),
    Case(
        "A schema of empty objects",
        "Generate",
        _constraint("json_schema", _repeat('{"anyOf":[', "{},", "{}]}")),
    ),
    Case("A long regex", "Generate", _constraint("regex", _repeat("", "q?", ""))),
    Case("Token ids", "Generate", _ids),
    Case("Tools full of empty objects", "Generate", _tools),
    Case("Empty messages", "/v1/chat/completions", _repeat('{"messages":[', "{},", "{}]}")),
    Case("16,000 messages", "/v1/chat/completions", _long_messages),
    Case("Token ids", "/v1/completions", _repeat('{"prompt":[', "1,", "1]}")),
    Case("Token ids in five bytes each", "/v1/completions", _repeat('{"prompt":[', "1   ,", "1]}")),
    Case("Text", "/v1/completions", _repeat('{"prompt":"', "q ", '"}')),
    Case("One word", "/v1/completions", _repeat('{"prompt":"', "q", '"}')),
    Case("Text", "/tokenize", _repeat('{"prompt":"', "q ", '"}')),
    Case(
        "Text, with strings",
        "/tokenize",
        _repeat('{"return_token_strs":true,"prompt":"', "q ", '"}'),
    ),
]


def _status(server: Server, name: str) -> int:
    text = Path(f"/proc/{server.process.pid}/status").read_text()
    return int(re.findall(rf"{name}:\s+(\d+)", text)[0]) << 10


def _send(server: Server, case: Case, body: bytes) -> None:
    """Whether it is served or refused, the server must outlive it."""
    headers = {"authorization": f"Bearer {KEY}"} if case.has_key else {}
    if case.route.startswith("/"):
        # A server that refuses from the headers may close before the body has gone.
        with contextlib.suppress(OSError):
            server.http.post(server.url + case.route, body, headers=headers, timeout=PATIENCE)
    else:
        path = case.route if "/" in case.route else f"longleaf.v1.Longleaf/{case.route}"
        call = server.channel.unary_unary(f"/{path}")
        compression = grpc.Compression.Gzip if case.gzip else None
        with contextlib.suppress(grpc.RpcError):
            call(body, metadata=list(headers.items()), timeout=PATIENCE, compression=compression)
    assert server.get("/health").ok, server.log


def measure(
    launcher: Launcher, model: Path, size: int, cases: Sequence[Case] = CASES
) -> Iterator[tuple[Case, int, int]]:
    """Each case, its body's bytes, and by how much it raises a new coordinator's peak."""
    leaders = launcher.group(model)
    for case in cases:
        server = launcher.coordinator(model, leaders, api_key=KEY)
        resource.prlimit(server.process.pid, resource.RLIMIT_DATA, (CAP, CAP))
        body, before = case.body(size), _status(server, "VmRSS")
        _send(server, case, body)
        yield case, len(body), _status(server, "VmHWM") - before
        server.close()


def run(launcher: Launcher, model: Path) -> None:
    print("| Request | Route | Body, MB | Memory, MB | Allowed |\n" + "|---" * 5 + "|")
    for size in (4 << 20, 15 << 20, 63 << 20):
        for case, body, taken in measure(launcher, model, size):
            figures = " | ".join(f"{each / MB:.0f}" for each in (body, taken, case.allowed(body)))
            print(f"| {case.name} | {case.route} | {figures} |", flush=True)
