"""What the CUDA image promises the driver and NCCL. The image itself is not built."""

import re
import subprocess
from pathlib import Path

import pytest
from support.paths import BUILD, ROOT, tool
from support.processes import run

DOCKERFILE = (ROOT / "deploy/Dockerfile").read_text().replace("\\\n", "")
(STAGE,) = (stage for stage in DOCKERFILE.split("\nFROM ") if stage.startswith("runtime AS cuda\n"))


def toolkit():
    found = re.search(r"^NCCL_INCLUDE_DIR:PATH=(/.+)", (BUILD / "CMakeCache.txt").read_text(), re.M)
    if not found:
        pytest.skip("DID NOT RUN: this build has no CUDA")
    return Path(found[1]).parent


def test_the_binary_looks_for_the_driver_where_gke_mounts_it(tiny, tmp_path):
    toolkit()
    (tmp_path / "usr/local/nvidia/lib64").mkdir(parents=True)
    folders = re.search(r"^ENV .*\bLD_LIBRARY_PATH=(\S+)", STAGE, re.M)[1].split(":")
    env = {"LD_LIBRARY_PATH": ":".join(f"{tmp_path}{each}" for each in folders), "LD_DEBUG": "libs"}
    result = run("run", model=tiny(), prompt="Hi", max_tokens=1, env=env)
    assert f"trying file={tmp_path}/usr/local/nvidia/lib64/libcuda.so.1" in result.stderr


def test_nccl_is_recent_and_made_for_the_toolkit():
    release, cuda = re.search(r"^ARG NCCL=([\d.]+)-1\+cuda(\S+)", DOCKERFILE, re.M).groups()
    assert [int(part) for part in release.split(".")] >= [2, 28, 9]
    assert f"\nARG CUDA=nvidia/cuda:{cuda}." in DOCKERFILE
    assert f"libcublasLt.so.{cuda.split('.')[0]} " in STAGE


def test_the_image_installs_the_verbs_library_that_nccl_opens():
    library = next(toolkit().glob("lib*/**/libnccl.so.2"), None)
    if library is None:
        pytest.skip("DID NOT RUN: NCCL's library is not beside its header")
    line = [tool("grep"), "-aoFm1", "libibverbs.so", library]
    assert subprocess.run(line, capture_output=True).returncode == 0
    packages = re.search(r"apt-get install ([^&]+)", STAGE)[1].split()
    assert {"libibverbs1", "ibverbs-providers"} <= set(packages)
