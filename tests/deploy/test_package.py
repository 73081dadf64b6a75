"""The Debian package and `cmake --install`, each in a scratch root."""

import re
import subprocess
from pathlib import Path

import pytest
from support.paths import BUILD, ROOT, tool
from support.processes import run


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
