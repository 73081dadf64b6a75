"""A setting takes effect, or the user is told that it does not."""

import json
import socket

import grpc
import pytest
from support.processes import PATIENCE, run
from support.stubs import pb

KEY = "made-up-secret"


def admits(server, key):
    """Whether both ports let the key in. They must agree."""
    headers = {"authorization": f"Bearer {key}"} if key else {}
    status = server.http.get(f"{server.url}/v1/models", headers=headers, timeout=PATIENCE)
    try:
        server.stub.GetModel(pb.GetModelRequest(), metadata=[*headers.items()], timeout=PATIENCE)
    except grpc.RpcError as error:
        assert (error.code(), status.status_code) == (grpc.StatusCode.UNAUTHENTICATED, 401)
        return False
    assert status.status_code == 200
    return True


def warnings(server):
    records = map(json.loads, server.log.splitlines())
    return [record for record in records if record["level"] == "warning"]


@pytest.mark.parametrize("source", ["argument", "variable", "config"])
def test_a_key_guards_a_server(launch, tiny, tmp_path, source):
    (tmp_path / "config").write_text(f"api-key = {KEY}\n")
    flags = {
        "argument": {"api_key": KEY},
        "variable": {"env": {"LONGLEAF_API_KEY": KEY + "\n"}},
        "config": {"config": tmp_path / "config"},
    }[source]
    server = launch.serve(tiny(), log_level="debug", **flags)
    assert [admits(server, key) for key in (None, KEY[:-1], KEY)] == [False, False, True]
    assert run("status", server=server.address, **flags).returncode == 0
    assert KEY not in server.log


def test_a_key_guards_a_coordinator_beside_a_key_file(launch, tiny, tmp_path):
    (tmp_path / "keys").write_text("# café\rfirst\rsecond\r", encoding="utf-16", newline="")
    flags = {"api_key": KEY, "api_key_file": tmp_path / "keys"}
    server = launch.coordinator(tiny(), launch.group(tiny()), **flags)
    assert all(admits(server, key) for key in (KEY, "first", "second"))
    assert not admits(server, None)
    assert run("status", server=server.address, api_key_file=tmp_path / "keys").returncode == 0


@pytest.mark.parametrize("key", ["", " ", "two secrets"])
def test_a_key_that_nobody_could_send_opens_nothing(tiny, key):
    result = run("serve", model=tiny(), device="cpu", grpc_port=0, http_port=0, api_key=key)
    assert result.returncode == 1
    assert "--api-key must be" in result.stderr and "secrets" not in result.stderr


def test_variables_without_effect_are_named(launch, tiny, tmp_path):
    (tmp_path / "config").write_text("tls-ca = ca.pem\n")
    env = {
        "LONGLEAF_APIKEY": KEY,
        "LONGLEAF_MAX_MODEL_LEN": 64,
        "longleaf_tp": 2,
        "LONGLEAF_TLS": "true",
        "LONGLEAF_VENV": "/of/the/dev/script",
    }
    server = launch.serve(tiny(), env=env, config=tmp_path / "config")
    *unknown, of_others = warnings(server)
    assert {record["variable"]: record["nearest"] for record in unknown} == {
        "LONGLEAF_APIKEY": "LONGLEAF_API_KEY",
        "LONGLEAF_MAX_MODEL_LEN": "LONGLEAF_MAX_CONTEXT",
        "longleaf_tp": "LONGLEAF_TP",
    }
    assert of_others["settings"] == f"LONGLEAF_TLS, {tmp_path / 'config'} line 1: tls-ca"
    assert KEY not in server.log


def test_a_worker_says_that_a_key_does_not_guard_it(launch, tiny):
    (worker,) = launch.group(tiny(), env={"LONGLEAF_API_KEY": KEY})
    assert [record["settings"] for record in warnings(worker)] == ["LONGLEAF_API_KEY"]


def test_the_variables_of_kubernetes_services_are_passed_over(launch, tiny, tmp_path):
    env = {}
    for service in ("LONGLEAF", "LONGLEAF_HTTP"):
        env |= {
            f"{service}_SERVICE_HOST": "10.0.0.11",
            f"{service}_SERVICE_PORT": 80,
            f"{service}_SERVICE_PORT_WEB": 80,
            f"{service}_PORT": "tcp://10.0.0.11:80",
            f"{service}_PORT_80_TCP": "tcp://10.0.0.11:80",
            f"{service}_PORT_80_TCP_PORT": 80,
        }
    (tmp_path / "config").write_text("http-port = 0\n")
    server = launch.serve(tiny(), env=env, http_port=None, config=tmp_path / "config")
    (warning,) = warnings(server)
    assert warning["variable"] == "LONGLEAF_HTTP_PORT" and "Kubernetes" in warning["msg"]
    assert server.get("/health").status_code == 200


def test_a_client_says_which_flags_it_cannot_apply(launch, tiny):
    flags = {"server": launch.serve(tiny()).address, "prompt": "Hi", "max_tokens": 1}
    result = run("run", attention="retrieval", raw=True, chat_template_kwargs="{}", **flags)
    assert result.returncode == 0
    ignored = [line for line in result.stderr.splitlines() if "ignoring a flag" in line]
    assert len(ignored) == 2
    assert "--chat-template-kwargs" in ignored[0] and "--attention" in ignored[1]


def test_vllms_command_line_is_answered_with_our_names():
    words = ["owner/name", "--tensor-parallel-size", 2, "--max-model-len=99", "--port", 0]
    result = run("serve", *words)
    assert result.returncode == 2
    assert result.stderr == (
        'longleaf: "owner/name" was not expected (a model goes after --model), '
        "--tensor-parallel-size is not a flag (try --tp), "
        "--max-model-len is not a flag (try --max-context), "
        "--port is not a flag (try --http-port); see `longleaf serve --help`\n"
    )


def test_a_proxy_is_not_for_loopback_and_is_named_when_it_fails(launch, tiny):
    server = launch.serve(tiny())
    with socket.socket() as unheard:
        unheard.bind(("127.0.0.1", 0))
        proxy = f"127.0.0.1:{unheard.getsockname()[1]}"
        env = dict.fromkeys(("grpc_proxy", "https_proxy", "http_proxy"), f"http://me:{KEY}@{proxy}")
        env |= {"no_proxy": "", "no_grpc_proxy": ""}
        for address in (server.address, server.address.replace("127.0.0.1", "localhost")):
            assert run("status", server=address, env=env).returncode == 0
        # The client hands this name to the proxy, and never looks it up.
        error = run("status", server="server.invalid:1", env=env).stderr
    assert f"proxy {proxy}" in error and KEY not in error
