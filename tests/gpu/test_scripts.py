"""The parts of the GPU bundle's scripts that a rehearsal on the emulator does not reach."""

import re
import subprocess

import pytest
from support.paths import BUILD, ROOT

SCRIPTS = ROOT / "tests/gpu"
PREFIX = "void longleaf::(anonymous namespace)::"


def bash(script, stdin=""):
    parts = "".join(f'source "$here/{part}.sh"; ' for part in ("programs", "client", "checks"))
    line = ["bash", "-c", f"set -uo pipefail; here=$1; {parts}{script}", "bash", SCRIPTS]
    return subprocess.run(line, input=stdin, capture_output=True, text=True)


def summarise(spans):
    lines = "".join(f"{start}\t{end}\t{name}\n" for start, end, name in sorted(spans))
    line = ["awk", "-f", ROOT / "bench/gpu/timeline.awk"]
    return subprocess.run(line, input=lines, capture_output=True, text=True)


def test_a_timeline_charges_early_starters_for_their_own_time_alone():
    assert "EmbedKernel" in (ROOT / "kernels/cuda/row_ops.cu").read_text()
    step = [
        (0, 10, PREFIX + "EmbedKernel(longleaf::Row const*)"),
        (2, 40, PREFIX + "Matmul<(longleaf::Kind)1, 8>(int)"),
        (12, 45, PREFIX + "Norm(float*)"),
        (20, 30, "copies"),
        (41, 75, PREFIX + "Matmul<(longleaf::Kind)1, 8>(int)"),
    ]
    # The first steps are slow, as if they read prompts, and must not count.
    starts = [0, 5000, *range(10_000, 11_800, 100)]
    result = summarise(
        (1000 * (at + start), 1000 * (at + end), name) for at in starts for start, end, name in step
    )
    title, _, *rows = result.stdout.splitlines()
    assert title == "The mean of 8 steps: 100.0 us"
    assert [" ".join(row.split()) for row in rows] == [
        "60.0% 60.0 2.0 Matmul<(Kind)1, 8>",
        "25.0% 25.0 idle",
        "10.0% 10.0 1.0 EmbedKernel",
        "5.0% 5.0 1.0 Norm",
        "0.0% 0.0 1.0 copies",
    ]


def test_a_timeline_without_steps_fails():
    result = summarise([(0, 1, "copies")])
    assert (result.returncode, result.stdout[:6]) == (1, "FAILED")


def test_the_sanitizer_names_tests_that_exist():
    program = BUILD / "tests/kernels/ops_test"
    listing = subprocess.check_output([program, "--gtest_list_tests"], text=True)
    listing, cases = re.subn(r"/cuda_sm90_exact\b", "/gpu_exact", listing)
    if not cases:
        pytest.skip("DID NOT RUN: this build has no CUDA emulator")
    result = bash('check_filter "$memcheck_tests"', listing)
    assert result.returncode == 0, result.stderr
    result = bash('check_filter "$memcheck_tests:*.Renamed/gpu_exact"', listing)
    assert "no test matches *.Renamed/gpu_exact" in result.stderr


@pytest.mark.parametrize(
    ("rows", "passes"),
    [("-1 -1.01\n-2 -1.99\n-3 -9\n", True), ("-1 -1.01\n-2 -1.9\n-3 -9\n", False), ("", False)],
)
def test_rows_are_judged_by_their_median_error(rows, passes):
    assert (bash("judge_rows rows 0.02", rows).returncode == 0) == passes
