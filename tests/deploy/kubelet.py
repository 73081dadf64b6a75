"""Runs containers' commands as local processes, in place of a kubelet, its network and its DNS.

Each has its own loopback address, so the ports stay as they are. Only three things in a command or
a variable are changed: 0.0.0.0, DNS names, and paths under a mount.
"""

import base64
import contextlib
import os
import random
import re
import shlex
import warnings

import grpc
from control_plane import NAMESPACE, selects
from grpc_health.v1 import health_pb2, health_pb2_grpc
from support.paths import BINARY
from support.processes import PATIENCE, Server, command_line


class Container(Server):
    def __init__(self, ip, line, env, log_path):
        self.ip = ip
        super().__init__(line, env, log_path)

    @property
    def address(self):
        return f"{self.ip}:{self.wait_for('listening')['grpc_port']}"

    @property
    def url(self):
        return f"http://{self.ip}:8000"


class Machine:
    """On leaving its `with` block it kills its containers, and prints their logs."""

    def __init__(self, folder, binary=BINARY):
        self.folder = folder
        self.containers = {}
        self._ips = {}
        self._subnet = f"127.{random.SystemRandom().randrange(1, 255)}.{os.getpid() % 256}"
        # A rank that a script started ends with that script.
        script = folder / "bin/longleaf"
        script.parent.mkdir()
        script.write_text(f'#!/bin/sh\nexec {shlex.join(command_line(binary=binary))} "$@"\n')
        script.chmod(0o755)

    def __enter__(self):
        return self

    def __exit__(self, *_):
        for name, container in self.containers.items():
            container.close()
            print(name, container.log[-3000:], sep="\n")

    def ip(self, name):
        return self._ips.setdefault(name, f"{self._subnet}.{len(self._ips) + 1}")

    def volume(self, name):
        folder = self.folder / "volumes" / name
        folder.mkdir(parents=True, exist_ok=True)
        return folder

    def run(self, name, command, env, mounts, resolve):
        """`mounts` maps paths to folders, and `resolve` a DNS name to containers' names."""

        def localise(text):
            if text == "0.0.0.0":
                return self.ip(name)
            if target := re.fullmatch(r"dns:///(.+):(\d+)", text):
                return ",".join(f"dns:///{self.ip(n)}:{target[2]}" for n in resolve(target[1]))
            for path, folder in mounts.items():
                if text == path or text.startswith(f"{path}/"):
                    return str(folder) + text.removeprefix(path)
            return text

        env = {variable: localise(value) for variable, value in env.items()}
        env |= {"PATH": f"{self.folder / 'bin'}:{os.environ['PATH']}", "HF_HUB_OFFLINE": "1"}
        line = command_line(*map(localise, command[1:]), binary=command[0])
        self.containers[name] = Container(self.ip(name), line, env, self.folder / f"{name}.log")
        return self.containers[name]


class Kubelet(Machine):
    def __init__(self, folder, api, release, binary=BINARY):
        super().__init__(folder, binary)
        self.api = api
        self.pods = {pod["metadata"]["name"]: pod for pod in api.pods(release)}

    def endpoints(self, service):
        selector = self.api.get("services", service)["spec"]["selector"]
        return [name for name, pod in self.pods.items() if selects(selector, pod)]

    def port(self, name, port):
        """The number of a pod's port, given its name or its number."""
        ports = self._container(name)["ports"]
        return next(p["containerPort"] for p in ports if port in (p["name"], p["containerPort"]))

    def start(self, name):
        container = self._container(name)
        volumes = {volume["name"]: volume for volume in self.pods[name]["spec"]["volumes"]}
        mounts = {
            mount["mountPath"]: self._provide(name, volumes[mount["name"]])
            for mount in container["volumeMounts"]
        }
        env = {}
        for variable in container["env"]:
            env[variable["name"]] = self._value(name, variable, env)
        command = [_expand(word, env) for word in container["command"]]
        return self.run(name, command, env, mounts, self.endpoints)

    def probe(self, name, kind):
        container = self.containers[name]
        assert container.process.poll() is None, container.log
        probe = self._container(name)[f"{kind}Probe"]
        if check := probe.get("grpc"):
            address = f"{container.ip}:{check['port']}"
            request = health_pb2.HealthCheckRequest(service=check["service"])
            with (
                grpc.insecure_channel(address, [("grpc.enable_http_proxy", 0)]) as channel,
                contextlib.suppress(grpc.RpcError),
            ):
                reply = health_pb2_grpc.HealthStub(channel).Check(request, timeout=PATIENCE)
                return reply.status == reply.SERVING
            return False
        get = probe["httpGet"]
        url = f"{get['scheme']}://{container.ip}:{self.port(name, get['port'])}{get['path']}"
        # A kubelet checks no certificate.
        with warnings.catch_warnings(action="ignore"), contextlib.suppress(OSError):
            return container.http.get(url, verify=False, timeout=PATIENCE).ok
        return False

    def _container(self, name):
        (container,) = self.pods[name]["spec"]["containers"]
        return container

    def _secret(self, name):
        data = self.api.get("secrets", name)["data"]
        return {key: base64.b64decode(value).decode() for key, value in data.items()}

    def _provide(self, pod, volume):
        if claim := volume.get("persistentVolumeClaim"):
            return self.volume(claim["claimName"])
        folder = self.volume(f"{pod}-{volume['name']}")
        if secret := volume.get("secret"):
            for key, text in self._secret(secret["secretName"]).items():
                (folder / key).write_text(text)
        return folder

    def _value(self, pod, variable, earlier):
        match variable:
            case {"name": "LWS_LEADER_ADDRESS", "value": address}:
                assert address.endswith(f".{NAMESPACE}")
                return self.ip(address.split(".")[0])
            case {"valueFrom": {"fieldRef": {"fieldPath": "status.podIP"}}}:
                return self.ip(pod)
            case {"valueFrom": {"secretKeyRef": {"name": secret, "key": key}}}:
                return self._secret(secret)[key]
        return _expand(variable["value"], earlier)


def _expand(text, env):
    """Kubernetes replaces $(NAME) if it is set, and $$ with $."""
    return re.sub(r"\$\$|\$\((\w+)\)", lambda m: env.get(m[1], m[0]) if m[1] else "$", text)
