"""Keys, certificates, and what the logs may and may not hold."""

import json
import subprocess

import grpc
import pytest
import requests
from google.protobuf.descriptor_pool import DescriptorPool
from grpc_health.v1 import health_pb2, health_pb2_grpc
from grpc_reflection.v1alpha.proto_reflection_descriptor_database import (
    ProtoReflectionDescriptorDatabase,
)
from support.checkpoints import random_ids
from support.processes import PATIENCE, free_port, run, wait_until
from support.stubs import pb, request, rpc

KEYS = ["first-secret", "second-secret"]
NO_PROXY = [("grpc.enable_http_proxy", 0)]
WORK = {
    "/v1/completions": {"prompt": "Hi", "max_tokens": 1},
    "/v1/chat/completions": {"messages": [{"role": "user", "content": "Hi"}], "max_tokens": 1},
    "/tokenize": {"prompt": "Hi"},
    "/detokenize": {"tokens": [1]},
    "/v1/models": None,
}


class Identity:
    """A certificate for 127.0.0.1, its key, and the authority that signed it."""

    def __init__(self, folder):
        self.ca, self.cert, self.key = (folder / name for name in ("ca", "cert", "key"))
        new = ["openssl", "req", "-x509", "-nodes", "-newkey", "ec"]
        new += ["-pkeyopt", "ec_paramgen_curve:P-256"]
        authority = ["-subj", "/CN=authority", "-keyout", "ca-key", "-out", "ca"]
        leaf = ["-subj", "/CN=leaf", "-keyout", "key", "-out", "cert", "-CA", "ca"]
        leaf += ["-CAkey", "ca-key", "-addext", "subjectAltName=IP:127.0.0.1"]
        for words in (authority, leaf):
            subprocess.run(new + words, cwd=folder, check=True, capture_output=True)

    def flags(self, trusted):
        return {"cluster_cert": self.cert, "cluster_key": self.key, "cluster_ca": trusted.ca}


@pytest.fixture(scope="module")
def ours(tmp_path_factory):
    return Identity(tmp_path_factory.mktemp("ours"))


@pytest.fixture(scope="module")
def stranger(tmp_path_factory):
    return Identity(tmp_path_factory.mktemp("stranger"))


@pytest.fixture(scope="module")
def key_file(tmp_path_factory):
    path = tmp_path_factory.mktemp("keys") / "keys"
    path.write_text("\n".join(KEYS))
    return path


@pytest.fixture(scope="module")
def group(launch_shared, tiny, ours):
    return launch_shared.group(tiny(), tp=2, block=16, log_level="debug", **ours.flags(ours))


@pytest.fixture(scope="module")
def front(launch_shared, tiny, ours, group, key_file):
    """A coordinator with every guard on."""
    guards = {"api_key_file": key_file, "tls_cert": ours.cert, "tls_key": ours.key}
    flags = guards | ours.flags(ours)
    server = launch_shared.coordinator(tiny(), group[:1], log_level="debug", **flags)
    server.channel = connect(server, ours)
    return server


def connect(server, trusted=None, shown=None):
    if trusted is None:
        return grpc.insecure_channel(server.address, NO_PROXY)
    files = [trusted.ca, *([shown.key, shown.cert] if shown else [])]
    credentials = grpc.ssl_channel_credentials(*(file.read_bytes() for file in files))
    return grpc.secure_channel(server.address, credentials, NO_PROXY)


def bearer(key):
    return [("authorization", f"Bearer {key}")] if key is not None else []


def outcome(channel, method, metadata=()):
    """Sends one empty message, which suits a method of any kind, and awaits the first reply."""
    call = channel.stream_stream(method)(iter([b""]), metadata=metadata, timeout=PATIENCE)
    try:
        next(call, None)
    except grpc.RpcError as error:
        return error.code()
    call.cancel()
    return grpc.StatusCode.OK


def https(front, ours, path, body=None, headers=()):
    url = f"https://127.0.0.1:{front.http_port}{path}"
    options = {"json": body, "headers": dict(headers), "verify": str(ours.ca), "timeout": PATIENCE}
    return front.http.request("POST" if body else "GET", url, **options)


@pytest.mark.parametrize("key", [None, "", "third-secret", KEYS[0][:-1], KEYS[0]])
def test_every_public_method_and_route_needs_a_key(front, ours, key):
    good = key in KEYS
    for method in pb.DESCRIPTOR.services_by_name["Longleaf"].methods:
        code = outcome(front.channel, f"/longleaf.v1.Longleaf/{method.name}", bearer(key))
        assert code != grpc.StatusCode.UNAVAILABLE
        assert (code == grpc.StatusCode.UNAUTHENTICATED) != good, method.name
    for path, body in WORK.items():
        assert https(front, ours, path, body, bearer(key)).status_code == (200 if good else 401)
    assert https(front, ours, "/health").ok


def test_grpcios_health_and_reflection_clients_need_no_key(front):
    health, serving = (
        health_pb2_grpc.HealthStub(front.channel),
        health_pb2.HealthCheckResponse.SERVING,
    )
    ask = health_pb2.HealthCheckRequest
    assert health.Check(ask(), timeout=PATIENCE).status == serving
    assert next(health.Watch(ask(service="liveness"), timeout=PATIENCE)).status == serving
    for length, code in [(1000, "NOT_FOUND"), (20_000, "RESOURCE_EXHAUSTED")]:
        for compression in grpc.Compression:
            with pytest.raises(grpc.RpcError) as refused:
                health.Check(ask(service="x" * length), timeout=PATIENCE, compression=compression)
            assert refused.value.code().name == code

    database = ProtoReflectionDescriptorDatabase(front.channel)
    pool = DescriptorPool(database)
    methods = {name: pool.FindServiceByName(name).methods for name in database.get_services()}
    assert len(methods["longleaf.v1.Longleaf"]) == len(
        pb.DESCRIPTOR.services_by_name["Longleaf"].methods
    )
    assert [method.name for method in methods["grpc.health.v1.Health"]] == ["Check", "Watch"]
    assert not database.FindAllExtensionNumbers("longleaf.v1.Chat")
    with pytest.raises(KeyError):
        pool.FindMessageTypeByName("longleaf.v1.Nothing")


@pytest.mark.parametrize("compression", [grpc.Compression.Gzip, grpc.Compression.Deflate])
def test_a_compressed_request_means_the_same(front, compression):
    message = pb.TokenizeRequest(text="Hi there. " * 20_000)
    options = {"metadata": bearer(KEYS[0]), "timeout": PATIENCE}
    expected = front.stub.Tokenize(message, **options)
    assert front.stub.Tokenize(message, compression=compression, **options) == expected


def test_the_public_ports_speak_only_tls(front, ours, stranger):
    for channel in (connect(front), connect(front, stranger)):
        code = outcome(channel, "/longleaf.v1.Longleaf/GetModel", bearer(KEYS[0]))
        assert code == grpc.StatusCode.UNAVAILABLE
    with pytest.raises(requests.ConnectionError):
        front.get("/health")
    with pytest.raises(requests.exceptions.SSLError):
        https(front, stranger, "/health")
    client = {"server": front.address, "api_key": KEYS[0]}
    assert run("status", tls_ca=ours.ca, **client).returncode == 0
    assert run("status", tls_ca=stranger.ca, **client).returncode == 1


@pytest.mark.parametrize("method", ["Generate", "Watch", "Find"])
def test_a_leader_needs_a_certificate(group, ours, stranger, method):
    def served(*credentials):
        with connect(group[0], *credentials) as channel:
            code = outcome(channel, f"/longleaf.internal.Worker/{method}")
            return code != grpc.StatusCode.UNAVAILABLE

    assert served(ours, ours)
    assert [served(), served(ours), served(ours, stranger)] == [False] * 3


def test_the_other_ports_of_workers_take_no_work(group, ours):
    with connect(group[1], ours, ours) as channel:
        assert outcome(channel, "/longleaf.internal.Worker/Watch") == grpc.StatusCode.UNIMPLEMENTED
    for worker in group:
        assert worker.post("/v1/completions", prompt="Hi").status_code == 404


@pytest.mark.parametrize("fault", ["no certificate", "a stranger's", "trusts another authority"])
def test_a_process_with_the_wrong_certificate_stays_out(launch, tiny, ours, stranger, group, fault):
    flags = {
        "no certificate": {},
        "a stranger's": stranger.flags(ours),
        "trusts another authority": ours.flags(stranger),
    }[fault]
    coordinator = launch.start("coordinator", tiny(), workers=group[0].address, **flags)

    def tried():
        (seen,) = coordinator.stub.GetCluster(pb.GetClusterRequest(), timeout=PATIENCE).groups
        return seen.detail != "not reached yet" and seen

    assert wait_until(tried).state == pb.Group.STATE_UNREACHABLE

    leader = launch.start("worker", tiny(), tp=2, rank=0, **ours.flags(ours))
    wait_until(lambda: "waiting for rank 1" in leader.get("/health").text)
    place = {"tp": 2, "rank": 1, "leader": leader.address}
    launch.start("worker", tiny(), **place, **flags).wait_for("waiting for the leader")
    assert not leader.events("rank joined")
    launch.start("worker", tiny(), **place, **ours.flags(ours)).wait_ready()


def test_keys_share_no_context_and_no_cached_prefix(front):
    stub, prompt = rpc.LongleafStub(front.channel), random_ids(100)
    first, second = ({"metadata": bearer(key), "timeout": PATIENCE} for key in KEYS)

    def cached(key):
        return stub.Generate(request(prompt, max_tokens=1), **key).usage.cached_tokens

    stub.CreateContext(pb.CreateContextRequest(name="a", tokens={"ids": prompt}), **first)
    assert [cached(first), cached(second), cached(second)] == [96, 0, 96]
    assert not stub.ListContexts(pb.ListContextsRequest(), **second).contexts
    for method, message in [
        (stub.Generate, request("Hi", context={"name": "a"})),
        (stub.GetContext, pb.GetContextRequest(name="a")),
        (stub.ForkContext, pb.ForkContextRequest(name="a", new_name="b")),
        (stub.DeleteContext, pb.DeleteContextRequest(name="a")),
    ]:
        with pytest.raises(grpc.RpcError) as hidden:
            method(message, **second)
        assert hidden.value.code() == grpc.StatusCode.NOT_FOUND
    assert stub.CreateContext(pb.CreateContextRequest(name="a"), **second).length == 0
    assert stub.GetContext(pb.GetContextRequest(name="a"), **first).length == 100


def test_logs_follow_a_request_and_hold_no_prompt_or_key(front, group, ours):
    trace, prompt = f"00-{'12' * 16}-{'34' * 8}-01", "a private prompt"

    def headers(name, key=KEYS[0]):
        return [*bearer(key), ("x-request-id", name), ("traceparent", trace)]

    front.stub.Generate(request(prompt, max_tokens=2), metadata=headers("by-grpc"))
    body = {"prompt": prompt, "max_tokens": 2}
    assert https(front, ours, "/v1/completions", body, headers("by-http")).ok
    assert not https(front, ours, "/v1/completions", body, headers("locked", "bad-secret")).ok
    assert not https(front, ours, "/v1/completions", body | {"model": prompt}, headers("bad")).ok

    for server, message in [(front, "request ended"), (group[0], "sequence ended")]:

        def traced(server=server, message=message):
            records = server.events(message)
            return {each["request_id"] for each in records if each.get("traceparent") == trace}

        wait_until(lambda: traced() >= {"by-grpc", "by-http"})
    for server in (front, *group):
        assert all(json.loads(line)["level"] for line in server.log.split("\n")[:-1])
        assert "private" not in server.log
        assert "secret" not in server.log


@pytest.mark.parametrize(("command", "cure"), [("serve", "api-key"), ("worker", "cluster-cert")])
def test_listening_beyond_loopback_unguarded(launch, tiny, confined, ours, key_file, command, cure):
    binary = confined("net")

    def warnings(**flags):
        server = launch.start(command, tiny(), binary=binary, host="0.0.0.0", **flags)
        server.wait_for("listening")
        return [line for line in server.log.splitlines() if "beyond loopback" in line]

    (warning,) = warnings()
    assert cure in warning
    assert not warnings(**({"api_key_file": key_file} if command == "serve" else ours.flags(ours)))


def test_a_host_whose_address_is_listed_twice(launch, tiny, confined, tmp_path):
    (hosts := tmp_path / "hosts").write_text("127.0.0.1 twice\n" * 2)
    binary = confined("mount", f"mount --bind {hosts} /etc/hosts")
    multi = {"RESOLV_MULTI": "on"}
    server = launch.serve(tiny(), binary=binary, env=multi, host="twice", grpc_port=free_port())
    assert server.generate("Hi", max_tokens=1).choices
