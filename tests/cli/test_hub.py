"""Model downloads from a mock hub on loopback, with huggingface_hub as the cache's other user."""

import hashlib
import json
import os
import random
import resource
import signal
import socket
import subprocess
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path
from urllib.parse import unquote

import pytest
from huggingface_hub import hf_hub_download, scan_cache_dir
from support.processes import run

BUILD = Path(os.environ.get("LONGLEAF_BUILD", Path(__file__).parents[2] / "build"))
MODEL = "owner/name"
COMMIT = "c0" * 20
WEIGHTS = random.Random(1).randbytes(300_000)
DIGEST = hashlib.sha256(WEIGHTS).hexdigest()
TEXT_FILES = {"config.json", "tokenizer.json", "tokenizer_config.json", "chat_template.jinja"}


class Handler(BaseHTTPRequestHandler):
    """Like the hub, redirects small files within its host and weights to a storage host."""

    def do_GET(self):
        hub = self.server.hub
        self.server.requests.append((self.command, self.path, self.headers))
        if self.server.refusals:
            return self.reply(*self.server.refusals.pop(0), b"busy")
        if self.path.startswith("/bytes/"):
            return self.send_file(hub, hub.files[self.path.removeprefix("/bytes/")])
        repository, rest = self.path[1:].split("/resolve/")
        revision, name = rest.split("/", 1)
        if repository != MODEL:
            return self.reply(401, {"X-Error-Code": "RepoNotFound"})
        if hub.token and self.headers["Authorization"] != f"Bearer {hub.token}":
            return self.reply(401, {"X-Error-Code": "GatedRepo"})
        if unquote(revision) not in ("main", "refs/pr/1", COMMIT):
            return self.reply(404, {"X-Error-Code": "RevisionNotFound"})
        if name not in hub.files:
            return self.reply(404, {"X-Error-Code": "EntryNotFound", "X-Repo-Commit": COMMIT})
        data = hub.files[name]
        headers = {"X-Repo-Commit": COMMIT, "Location": f"/bytes/{name}"}
        if name.endswith(".safetensors"):
            headers["Location"] = hub.storage.url + headers["Location"]
            headers["X-Linked-Size"] = len(data)
            headers["X-Linked-Etag"] = f'"{hashlib.sha256(data).hexdigest()}"'
        else:
            headers["X-Linked-Etag"] = f'"{hashlib.sha1(data).hexdigest()}"'
        self.reply(307, headers | hub.forged_headers)

    do_HEAD = do_GET

    def send_file(self, hub, data):
        headers = {"X-Repo-Commit": COMMIT, "ETag": f'"{hashlib.sha1(data).hexdigest()}"'}
        start = int(self.headers.get("Range", "bytes=0-")[6:-1]) if hub.ranges else 0
        if start:
            headers["Content-Range"] = f"bytes {start}-{len(data) - 1}/{len(data)}"
        body, limit = data[start:], None
        if self.server is hub.storage:
            body = hub.tamper(body)
            limit = hub.cuts.pop(0) if hub.cuts else None
        self.reply(206 if start else 200, headers | hub.forged_headers, body, limit)

    def reply(self, status, headers, body=b"", limit=None):
        self.send_response(status)
        for name, value in {"Content-Length": len(body), **headers}.items():
            self.send_header(name, str(value))
        self.end_headers()
        if self.command == "GET":
            self.wfile.write(body[:limit])

    def log_message(self, *_):
        pass


class Hub:
    def __init__(self, home):
        self.home = home
        self.cache = home / "hub"
        self.blob = self.cache / "models--owner--name/blobs" / DIGEST
        self.files = {name: json.dumps({"name": name}).encode() for name in TEXT_FILES}
        self.files |= {"model.safetensors": WEIGHTS, "pytorch_model.bin": b"unwanted"}
        self.token = None
        self.ranges = True
        self.cuts = []  # For each coming download of weights, the bytes after which it breaks.
        self.tamper = lambda body: body
        self.forged_headers = {}
        self.api, self.storage = self.serve(), self.serve()

    def serve(self):
        server = ThreadingHTTPServer(("127.0.0.1", 0), Handler)
        server.hub, server.requests = self, []
        server.refusals = []  # A status and headers, for each coming request.
        server.url = f"http://127.0.0.1:{server.server_port}"
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        return server

    def run(self, model=MODEL, files="all", preexec_fn=None, **env):
        return subprocess.run(
            [BUILD.resolve() / "tests/cli/hub_probe", model, files],
            env={"HF_HOME": str(self.home), "HF_ENDPOINT": self.api.url, **env},
            cwd=self.home.parent,
            preexec_fn=preexec_fn,
            capture_output=True,
            text=True,
            timeout=30,
        )

    def resolve(self, *args, **env):
        result = self.run(*args, **env)
        assert result.returncode == 0, result.stderr
        return Path(result.stdout.strip())

    def error(self, *args, **env):
        result = self.run(*args, **env)
        assert result.returncode == 1
        (line,) = [x for x in result.stderr.splitlines() if not x.startswith("Downloading")]
        return line

    def weights(self, **env):
        return (self.resolve(**env) / "model.safetensors").read_bytes()

    def ranges_asked(self):
        return [headers["Range"] for _, _, headers in self.storage.requests]

    def shard(self, *names):
        del self.files["model.safetensors"]
        index = {"weight_map": {f"tensor{i}": name for i, name in enumerate(names)}}
        self.files["model.safetensors.index.json"] = json.dumps(index).encode()
        self.files |= {name: name.encode() for name in names}


@pytest.fixture
def hub(tmp_path):
    hub = Hub(tmp_path / "a home ü")
    yield hub
    for server in (hub.api, hub.storage):
        server.shutdown()
        server.server_close()


@pytest.fixture
def dead_endpoint():
    with socket.socket() as unheard:
        unheard.bind(("127.0.0.1", 0))
        yield f"http://127.0.0.1:{unheard.getsockname()[1]}"


def names(folder):
    return {path.name for path in folder.iterdir()}


def test_a_folder_is_returned_as_it_is(hub, tmp_path):
    assert hub.resolve(tmp_path) == tmp_path
    assert not hub.api.requests


def test_fetches_only_what_is_asked(hub):
    assert names(hub.resolve(MODEL, "config")) == {"config.json"}
    assert names(hub.resolve(MODEL, "text")) == TEXT_FILES
    assert "Downloading model.safetensors: 300.0 kB of 300.0 kB" in hub.run().stderr
    folder = hub.resolve()
    assert names(folder) == TEXT_FILES | {"model.safetensors"}
    assert all(path.read_bytes() == hub.files[path.name] for path in folder.iterdir())


def test_fetches_the_shards_that_the_index_names(hub):
    hub.shard("a.safetensors", "b.safetensors", "a.safetensors")
    for name in ("consolidated.safetensors", "original/model.safetensors", "metal/model.bin"):
        hub.files[name] = b"unwanted"
    expected = {"model.safetensors.index.json", "a.safetensors", "b.safetensors"}
    assert names(hub.resolve()) == TEXT_FILES | expected


@pytest.mark.parametrize("revision", ["", "@refs/pr/1", f"@{COMMIT}"])
def test_no_network_once_cached(hub, revision):
    folder = hub.resolve(MODEL + revision)
    hub.api.requests.clear()
    assert hub.resolve(MODEL + revision) == folder
    assert not hub.api.requests


def test_huggingface_hub_reads_our_cache(hub):
    folder = hub.resolve()
    for name in names(folder):
        found = hf_hub_download(MODEL, name, cache_dir=hub.cache, local_files_only=True)
        assert Path(found) == folder / name
    scan = scan_cache_dir(hub.cache)
    assert not scan.warnings
    assert [set(repository.refs) for repository in scan.repos] == [{"main"}]


def test_we_read_the_cache_of_huggingface_hub(hub, dead_endpoint):
    for name in TEXT_FILES | {"model.safetensors"}:
        hf_hub_download(MODEL, name, cache_dir=hub.cache, endpoint=hub.api.url, token=False)
    hub.api.requests.clear()
    assert hub.weights(HF_HUB_OFFLINE="1") == hub.weights(HF_ENDPOINT=dead_endpoint) == WEIGHTS
    assert not hub.api.requests
    hub.resolve()
    assert {method for method, _, _ in hub.api.requests} == {"HEAD"}


@pytest.mark.parametrize(
    ("variable", "below"),
    [
        ("HF_HUB_CACHE", ""),
        ("XDG_CACHE_HOME", "huggingface/hub"),
        ("HOME", ".cache/huggingface/hub"),
    ],
)
def test_cache_location(hub, tmp_path, variable, below):
    folder = hub.resolve(MODEL, "config", HF_HOME="", **{variable: str(tmp_path)})
    assert folder == tmp_path / below / "models--owner--name/snapshots" / COMMIT


@pytest.mark.parametrize("source", ["variable", "file"])
def test_the_token_goes_to_the_hub_alone(hub, source):
    hub.token = "made-up"
    assert "HF_TOKEN" in hub.error()
    if source == "file":
        hub.home.mkdir(exist_ok=True)
        (hub.home / "token").write_text("made-up\r\n")
    hub.api.requests.clear()
    assert hub.weights(HF_TOKEN="made-up" if source == "variable" else "") == WEIGHTS
    assert {headers["Authorization"] for _, _, headers in hub.api.requests} == {"Bearer made-up"}
    assert [headers["Authorization"] for _, _, headers in hub.storage.requests] == [None]


@pytest.mark.parametrize("ranges", [True, False])
def test_resumes_a_cut_connection(hub, ranges):
    hub.ranges, hub.cuts = ranges, [100_000]
    assert hub.weights() == WEIGHTS
    assert hub.ranges_asked() == [None, "bytes=100000-"]


@pytest.mark.parametrize(("host", "status"), [("api", 429), ("storage", 503)])
def test_waits_for_a_busy_hub(hub, host, status):
    getattr(hub, host).refusals += [(status, {"Retry-After": 1}), (status, {})]
    start = time.monotonic()
    assert hub.weights() == WEIGHTS
    assert time.monotonic() - start > 1.5


def test_does_not_wait_for_hours_or_for_a_cached_model(hub):
    hub.api.refusals += [(429, {"Retry-After": 7200})]
    assert "HTTP 429; try again in 2h" in hub.error()
    hub.resolve()
    next(hub.cache.rglob("hf_quant_config.json")).unlink()  # The mark that there is none.
    hub.api.refusals += [(429, {"Retry-After": 300})]
    assert hub.weights() == WEIGHTS


def test_fetches_the_template_for_tools(hub):
    name = "additional_chat_templates/tool_use.jinja"
    hub.files[name] = b"tools"
    assert (hub.resolve(MODEL, "text") / name).read_bytes() == b"tools"


def test_a_proxy_is_not_for_loopback_and_is_named_when_it_fails(hub, dead_endpoint):
    error = hub.error(HF_ENDPOINT="http://hub.invalid", http_proxy=dead_endpoint)
    assert f"through the proxy {dead_endpoint}" in error
    assert hub.weights(http_proxy=dead_endpoint) == WEIGHTS


W4A8 = b'{"quantization": {"quant_algo": "W4A8_AWQ"}}'


@pytest.mark.parametrize(
    ("files", "flags", "cause"),
    [
        ({"config.json": b'{"model_type": "mamba"}'}, {}, "mamba"),
        ({"hf_quant_config.json": W4A8}, {}, "W4A8_AWQ"),
        ({"chat_template.jinja": b"{% include 'x' %}"}, {}, "include"),
        ({"tokenizer.json": b"{}"}, {}, "tokenizer.json"),
        ({}, {"max_context": 5000}, "--max-context"),
        ({}, {"device_kv": "1KiB"}, "--device-kv"),
        ({}, {"cpu_kernels": "abacus"}, "portable"),
        ({}, {"api_key_file": "/no/such/keys"}, "/no/such/keys"),
        ({}, {"context_dir": f"{__file__}/contexts"}, "--context-dir"),
        ({}, {"tls_cert": __file__, "tls_key": __file__}, "PEM"),
        ({}, {"draft": "owner/typo"}, "--draft"),
        ({}, {}, "not a safetensors file"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_refuses_before_any_weights_move(hub, tiny, files, flags, cause):
    hub.files |= {name: (tiny() / name).read_bytes() for name in TEXT_FILES} | files
    env = {"HF_HOME": hub.home, "HF_HUB_CACHE": hub.cache, "HF_ENDPOINT": hub.api.url}
    result = run("serve", model=MODEL, device="cpu", grpc_port=0, http_port=0, env=env, **flags)
    assert result.returncode == 1 and cause in result.stderr.splitlines()[-1]
    assert bool(hub.storage.requests) == (not files and not flags)


def test_the_checks_leave_piped_keys_for_the_server(hub, tiny):
    hub.files |= {name: (tiny() / name).read_bytes() for name in TEXT_FILES}
    env = {"HF_HOME": hub.home, "HF_HUB_CACHE": hub.cache, "HF_ENDPOINT": hub.api.url}
    flags = {"device": "cpu", "grpc_port": 0, "http_port": 0, "api_key_file": "/dev/stdin"}
    result = run("serve", model=MODEL, env=env, stdin="made-up\n", **flags)
    assert "msg=listening" in result.stderr and "not a safetensors file" in result.stderr


def test_resumes_in_a_later_run(hub):
    hub.cuts = [100_000, 0, 0, 0]
    assert "check the network" in hub.error()
    assert not hub.blob.exists()
    hub.storage.requests.clear()
    assert hub.weights() == WEIGHTS
    assert hub.ranges_asked() == ["bytes=100000-"]


@pytest.mark.parametrize("size", [1000, len(WEIGHTS), len(WEIGHTS) + 1])
def test_replaces_a_damaged_partial_file(hub, size):
    hub.blob.parent.mkdir(parents=True)
    hub.blob.with_suffix(".incomplete").write_bytes(bytes(size))
    assert hub.weights() == WEIGHTS


@pytest.mark.parametrize(
    ("tamper", "named"),
    [(lambda x: x[::-1], "SHA-256"), (lambda x: x[:-1], "size"), (lambda x: x + b"!", "size")],
)
def test_wrong_bytes_are_not_kept(hub, tamper, named):
    hub.tamper = tamper
    assert f"wrong {named}" in hub.error()
    hub.tamper = lambda body: body
    assert hub.weights() == WEIGHTS


def test_concurrent_processes_download_once(hub):
    hub.tamper = lambda body: threading.Event().wait(0.3) or body
    with ThreadPoolExecutor(4) as pool:
        assert list(pool.map(lambda _: hub.weights(), range(4))) == [WEIGHTS] * 4
    assert len(hub.storage.requests) == 1


@pytest.mark.parametrize("field", ["X-Repo-Commit", "X-Linked-Etag", "relative", "absolute"])
def test_names_from_the_server_stay_in_the_cache(hub, tmp_path, field):
    if field.startswith("X-"):
        hub.forged_headers = {field: "../../../../escaped"}
    else:
        hub.shard(f"{'../../../../..' if field == 'relative' else tmp_path}/escaped.safetensors")
    assert ("no valid" if field.startswith("X-") else "inside the repository") in hub.error()
    assert not list(tmp_path.rglob("escaped*"))


def test_errors_name_the_cause(hub, tmp_path, dead_endpoint):
    assert "check the spelling" in hub.error("owner/typo")
    assert "no such revision" in hub.error(f"{MODEL}@typo")
    for model in ("", "./missing", "a/b/c", "../name", f"{MODEL}@../up", "two\nlines"):
        assert "neither a folder nor a hub id" in hub.error(model)
    (tmp_path / "file").touch()
    assert "is a file" in hub.error(tmp_path / "file")
    assert "writable folder" in hub.error(HF_HOME=str(tmp_path / "file"))
    assert "check the network" in hub.error(HF_ENDPOINT=dead_endpoint)
    assert "unset HF_HUB_OFFLINE" in hub.error(HF_HUB_OFFLINE="1")
    assert not hub.home.exists()
    del hub.files["model.safetensors"]
    assert "no model.safetensors under" in hub.error()


def test_a_full_disk(hub):
    def limit_file_size():
        signal.signal(signal.SIGXFSZ, signal.SIG_IGN)
        resource.setrlimit(resource.RLIMIT_FSIZE, (50_000, 50_000))

    assert "free some space" in hub.error(preexec_fn=limit_file_size)
    hub.forged_headers = {"X-Linked-Size": 2**60}
    assert "MB free" in hub.error()
    hub.forged_headers = {}
    assert hub.weights() == WEIGHTS
