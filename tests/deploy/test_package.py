"""The Debian package and `cmake --install`, each in a scratch root."""

import re
import subprocess
import sys
from pathlib import Path

import pytest
from support import tokenizer
from support.checkpoints import save_reciter
from support.paths import BUILD, ROOT, tool
from support.processes import PATIENCE, environment, run


def output(*line, **options):
    return subprocess.check_output(line, text=True, **options)


def check_installed(prefix, model):
    flags = {"model": model, "device": "cpu", "prompt": "Hi", "max_tokens": 8, "seed": 1}
    installed = run("run", binary=prefix / "bin/longleaf", **flags)
    assert installed.returncode == 0, installed.stderr
    assert installed.stdout.strip()
    assert installed.stdout == run("run", **flags).stdout

    protos = [f"proto/{file.name}" for file in (ROOT / "proto").glob("*.proto")]
    output("protoc", "-I.", "-o/dev/null", *protos, cwd=prefix / "share/longleaf")


@pytest.fixture(scope="module")
def package(tmp_path_factory):
    tool("dpkg-shlibdeps")
    folder = tmp_path_factory.mktemp("package")
    output("cpack", "-B", folder, cwd=BUILD)
    (file,) = folder.glob("longleaf_*.deb")
    output("dpkg-deb", "--extract", file, folder / "root")
    return file


def test_cmake_installs_a_working_copy(tiny, tmp_path):
    output("cmake", "--install", BUILD, "--prefix", tmp_path / "my prefix")
    check_installed(tmp_path / "my prefix", tiny())


def test_the_package_holds_a_working_copy(package, tiny):
    check_installed(package.parent / "root/usr", tiny())
    owners = {line.split()[1] for line in output("dpkg-deb", "--contents", package).splitlines()}
    assert owners == {"root/root"}


@pytest.fixture(scope="module")
def parisian(launch_shared, package):
    """The package's server, whose every answer is about Paris."""
    folder = package.parent / "parisian"
    folder.mkdir()
    save_reciter(folder, {"only": "Oh, Paris."}, tokenizer.TEMPLATE, unprompted="only")
    return launch_shared.serve(folder, binary=package.parent / "root/usr/bin/longleaf")


def as_a_user(line, folder, *more_path):
    """Runs away from the checkout, and with this Python as `python3`."""
    env = environment({"no_proxy": "127.0.0.1", "PYTHONPATH": ""})
    env["PATH"] = ":".join(map(str, [Path(sys.executable).parent, *more_path, env["PATH"]]))
    return output(*line, cwd=folder, env=env, timeout=PATIENCE)


@pytest.mark.parametrize("name", sorted(p.name for p in ROOT.glob("examples/*.[ps][yh]")))
def test_an_example_runs_from_the_package(package, parisian, tmp_path, name):
    tools = [Path(tool("grpcurl")).parent] if "grpcurl" in name else []
    address = parisian.address if "grpc" in name else f"127.0.0.1:{parisian.http_port}"
    example = package.parent / "root/usr/share/doc/longleaf/examples" / name
    assert "Oh, Paris." in as_a_user([example, address], tmp_path, *tools)


def test_the_documented_protoc_line_makes_a_working_client(package, parisian, tmp_path):
    line = re.search(r"^protoc .*?(?=\n```)", (ROOT / "docs/grpc.md").read_text(), re.M | re.S)[0]
    line = line.replace("/usr/share", f"{package.parent}/root/usr/share")
    as_a_user(["sh", "-c", line], tmp_path)
    client = f"""
import grpc
from proto import longleaf_pb2, longleaf_pb2_grpc
stub = longleaf_pb2_grpc.LongleafStub(grpc.insecure_channel("{parisian.address}"))
chat = dict(messages=[dict(role="user", content="Where?")])
print(stub.Generate(longleaf_pb2.GenerateRequest(chat=chat, sampling=dict(temperature=0))))
"""
    assert "Oh, Paris." in as_a_user(["python3", "-c", client], tmp_path)


def test_the_package_depends_on_its_libraries_and_not_on_cuda(package):
    field = output("dpkg-deb", "--field", package, "Depends")
    depends = {clause.split()[0] for clause in field.split(",")}
    dynamic = output("readelf", "--dynamic", package.parent / "root/usr/bin/longleaf")
    assert "PATH" not in dynamic, "the binary looks for libraries outside the system's folders"
    needed = re.findall(r"\(NEEDED\).*\[(.+)\]", dynamic)
    assert "libc.so.6" in needed
    # A dependency may be on a name that a package only provides.
    installed = output("dpkg-query", "--show", "--showformat", "${binary:Package} ${Provides}\n")
    packages = [
        line.split()[0] for line in installed.splitlines() if depends & set(re.split("[ ,:]", line))
    ]
    files = output("dpkg-query", "--listfiles", *packages).splitlines()
    assert set(needed) - {Path(file).name for file in files} == set()
    assert "ca-certificates" in depends
    assert not re.search("cuda|cublas|nccl", field)
