"""A real Kubernetes API server and its etcd on loopback, with Helm pointed at them alone."""

import contextlib
import copy
import json
import os
import secrets
import subprocess

import requests
from support.paths import ROOT, tool
from support.processes import PATIENCE, Server, command_line, free_port, wait_until

CHART = ROOT / "deploy/chart"
NAMESPACE = "serving"
# By plural: the API group, and the kind.
THIRD_PARTY = {
    "leaderworkersets": ("leaderworkerset.x-k8s.io", "LeaderWorkerSet"),
    "servicemonitors": ("monitoring.coreos.com", "ServiceMonitor"),
    "prometheusrules": ("monitoring.coreos.com", "PrometheusRule"),
}
VERSIONS = {
    "deployments": "apps/v1",
    "horizontalpodautoscalers": "autoscaling/v2",
    "ingresses": "networking.k8s.io/v1",
    "networkpolicies": "networking.k8s.io/v1",
    "poddisruptionbudgets": "policy/v1",
} | {plural: f"{group}/v1" for plural, (group, _) in THIRD_PARTY.items()}


@contextlib.contextmanager
def daemon(name, folder, flags):
    """Runs a tool with none of our environment, so that no proxy or outside cluster applies."""
    line = command_line(*(f"--{flag}={value}" for flag, value in flags.items()), binary=tool(name))
    server = Server(line, {"PATH": os.environ["PATH"]}, folder / f"{name}.log")
    try:
        yield server
    finally:
        server.close()


def answers(server, url, **options):
    assert server.process.poll() is None, server.log[-4000:]
    with contextlib.suppress(OSError):
        return server.http.get(url, timeout=PATIENCE, **options).ok


def make_certificate(folder, names):
    """One that is its own authority. Returns the files of a TLS Secret."""
    folder.mkdir()
    key, certificate = folder / "tls.key", folder / "tls.crt"
    request = "openssl req -x509 -newkey ec -pkeyopt ec_paramgen_curve:P-256 -nodes -subj /CN=test"
    files = ["-keyout", key, "-out", certificate, "-addext", f"subjectAltName={names}"]
    subprocess.run([*request.split(), *files], check=True, capture_output=True)
    pem = certificate.read_text()
    return {"tls.key": key.read_text(), "tls.crt": pem, "ca.crt": pem}


def helm(folder, *words, preset=None, values=None):
    """Knows of no cluster but the one in `folder`, if any."""
    files = ["-f", CHART / f"values-{preset}.yaml"] if preset else []
    return subprocess.run(
        [tool("helm"), *words, "--namespace", NAMESPACE, *files, "-f", "-"],
        input=json.dumps(values or {}),
        env={"HOME": folder, "KUBECONFIG": folder / "kubeconfig"},
        capture_output=True,
        text=True,
        timeout=PATIENCE,
    )


def selects(labels, thing):
    return labels.items() <= thing["metadata"].get("labels", {}).items()


class ControlPlane:
    """Nothing reconciles here: there are no controllers and no nodes."""

    def __init__(self, folder, stack):
        self.folder = folder
        port, token = free_port(), secrets.token_hex()
        self.url = f"https://127.0.0.1:{port}"
        make_certificate(folder / "pki", "IP:127.0.0.1")
        certificate, key = str(folder / "pki/tls.crt"), folder / "pki/tls.key"
        (folder / "tokens").write_text(f"{token},admin,admin,system:masters\n")
        flags = {
            "etcd-servers": self._start_etcd(stack),
            "bind-address": "127.0.0.1",
            "advertise-address": "127.0.0.1",
            "secure-port": port,
            "tls-cert-file": certificate,
            "tls-private-key-file": key,
            "token-auth-file": folder / "tokens",
            "service-account-issuer": self.url,
            "service-account-key-file": certificate,
            "service-account-signing-key-file": key,
            "service-cluster-ip-range": "10.96.0.0/24",
            "endpoint-reconciler-type": "none",
            "disable-admission-plugins": "ServiceAccount",
        }
        server = stack.enter_context(daemon("kube-apiserver", folder, flags))
        self.http = server.http
        self.http.verify = certificate
        self.http.headers["Authorization"] = f"Bearer {token}"
        self._write_kubeconfig(certificate, token)
        wait_until(lambda: answers(server, f"{self.url}/readyz"), "the API server")

        strictest = {"pod-security.kubernetes.io/enforce": "restricted"}
        self._post("/api/v1/namespaces", {"metadata": {"name": NAMESPACE, "labels": strictest}})
        for plural in THIRD_PARTY:
            self._define(plural)
            wait_until(lambda plural=plural: answers(server, self.url + self._path(plural)), plural)

    def _start_etcd(self, stack):
        clients, peers = (f"http://127.0.0.1:{free_port()}" for _ in range(2))
        flags = {
            "data-dir": self.folder / "etcd",
            "listen-client-urls": clients,
            "advertise-client-urls": clients,
            "listen-peer-urls": peers,
            "initial-advertise-peer-urls": peers,
            "initial-cluster": f"default={peers}",
            "unsafe-no-fsync": "true",
        }
        stack.enter_context(daemon("etcd", self.folder, flags))
        return clients

    def _write_kubeconfig(self, certificate, token):
        cluster = {"server": self.url, "certificate-authority": certificate}
        config = {
            "clusters": [{"name": "test", "cluster": cluster}],
            "users": [{"name": "test", "user": {"token": token}}],
            "contexts": [{"name": "test", "context": {"cluster": "test", "user": "test"}}],
            "current-context": "test",
        }
        (self.folder / "kubeconfig").write_text(json.dumps(config))

    def _define(self, plural):
        """A stand-in for a third party's definition, which takes any fields."""
        group, kind = THIRD_PARTY[plural]
        schema = {"type": "object", "x-kubernetes-preserve-unknown-fields": True}
        version = {"name": "v1", "served": True, "storage": True}
        spec = {
            "group": group,
            "scope": "Namespaced",
            "names": {"plural": plural, "kind": kind},
            "versions": [version | {"schema": {"openAPIV3Schema": schema}}],
        }
        definition = {"metadata": {"name": f"{plural}.{group}"}, "spec": spec}
        self._post("/apis/apiextensions.k8s.io/v1/customresourcedefinitions", definition)

    def _path(self, plural):
        root = f"/apis/{VERSIONS[plural]}" if plural in VERSIONS else "/api/v1"
        return f"{root}/namespaces/{NAMESPACE}/{plural}"

    def _post(self, path, body, **query):
        query |= {"fieldValidation": "Strict"}
        reply = self.http.post(self.url + path, json=body, params=query, timeout=PATIENCE)
        assert reply.status_code == requests.codes.created, reply.text
        return reply.json()

    def get(self, plural, name=""):
        reply = self.http.get(f"{self.url}{self._path(plural)}/{name}", timeout=PATIENCE)
        assert reply.ok, reply.text
        return reply.json()

    def of_release(self, release, plural):
        label = {"app.kubernetes.io/instance": release}
        return [thing for thing in self.get(plural)["items"] if selects(label, thing)]

    def add_secret(self, name, files):
        self._post(self._path("secrets"), {"metadata": {"name": name}, "stringData": files})

    def install(self, release, preset=None, **values):
        """Or upgrades. Returns the chart's notes."""
        words = ("upgrade", "--install", release, CHART)
        result = helm(self.folder, *words, preset=preset, values=values)
        assert result.returncode == 0, result.stderr
        assert "Warning" not in result.stderr
        return result.stdout

    def pods(self, release):
        """What the workloads' controllers would create, as the API server checks and fills them."""
        pods = []
        for deployment in self.of_release(release, "deployments"):
            name, spec = deployment["metadata"]["name"], deployment["spec"]
            pods += [self._admit(f"{name}-{i}", spec["template"]) for i in range(spec["replicas"])]
        for lws in self.of_release(release, "leaderworkersets"):
            for group in range(lws["spec"].get("replicas", 1)):
                pods += self._group(f"{lws['metadata']['name']}-{group}", lws)
        return pods

    def _group(self, leader, lws):
        templates = lws["spec"]["leaderWorkerTemplate"]
        address = f"{leader}.{lws['metadata']['name']}.{NAMESPACE}"
        for index in range(templates["size"]):
            template = copy.deepcopy(templates["workerTemplate" if index else "leaderTemplate"])
            template["spec"]["containers"][0]["env"][:0] = [
                {"name": "LWS_LEADER_ADDRESS", "value": address},
                {"name": "LWS_WORKER_INDEX", "value": str(index)},
            ]
            yield self._admit(f"{leader}-{index}" if index else leader, template)

    def _admit(self, name, template):
        pod = {"metadata": template["metadata"] | {"name": name}, "spec": template["spec"]}
        return self._post(self._path("pods"), pod, dryRun="All")
