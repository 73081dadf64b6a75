"""The compose file as Compose reads it, with its Longleaf services run as local processes."""

import json
import re
import shutil
import subprocess
from pathlib import Path

from kubelet import Machine
from support.paths import ROOT, tool
from support.processes import wait_until
from support.stubs import pb


def read_services(folder, **env):
    # Reading the file takes no daemon, and Compose is told of none that exists.
    env |= {"HOME": folder, "DOCKER_HOST": f"unix://{folder}/none"}
    file = ROOT / "deploy/compose/compose.yaml"
    line = [tool("docker-compose"), "-f", file, "config", "--format", "json"]
    return json.loads(subprocess.check_output(line, env=env))["services"]


def test_the_services_answer_a_request(tiny, tmp_path):
    int8 = {"QUANTIZE": "int8", "KV_DTYPE": "int8"}
    services = read_services(tmp_path, MODEL="/models/tiny", THREADS="1", **int8)
    dockerfile = (ROOT / "deploy/Dockerfile").read_text()
    image_env = dict(re.findall(r"(\w+)=(\S+)", re.search(r"^ENV .*", dockerfile, re.M)[0]))

    def replicas(name):
        return [f"{name}-{i}" for i in range(services[name].get("deploy", {}).get("replicas", 1))]

    with Machine(tmp_path) as machine:
        (machine.volume("models") / "tiny").symlink_to(tiny())
        for name in ("coordinator", "worker"):
            service = services[name]
            command, env = ["longleaf", *service["command"]], image_env | service["environment"]
            mounts = {each["target"]: machine.volume(each["source"]) for each in service["volumes"]}
            for replica in replicas(name):
                machine.run(replica, command, env, mounts, replicas)
        coordinator = machine.containers["coordinator-0"].wait_ready()
        wait_until(lambda: coordinator.metric("groups", state="ready") == 2, "both groups")
        reply = coordinator.post("/v1/completions", prompt="Hi", max_tokens=4, ignore_eos=True)
        assert reply.json()["usage"]["completion_tokens"] == 4
        assert machine.containers["worker-1"].metric("group_ready") == 1
        settings = coordinator.stub.GetModel(pb.GetModelRequest()).settings
        assert settings["quantize"] == settings["kv-dtype"] == "int8"


def test_prometheus_takes_the_files_that_are_mounted(tmp_path):
    services = read_services(tmp_path)
    for name in ("prometheus", "grafana"):
        for volume in services[name]["volumes"]:
            shutil.copy(volume["source"], tmp_path / Path(volume["target"]).name)
    line = [tool("promtool"), "check", "config", tmp_path / "prometheus.yml"]
    assert "1 rule files found" in subprocess.check_output(line, text=True)
    assert {port["host_ip"] for s in services.values() for port in s.get("ports", ())} == {
        "127.0.0.1"
    }
