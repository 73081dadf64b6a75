"""Where the project, its binaries and outside tools are."""

import os
import shutil
from pathlib import Path

import pytest

ROOT = Path(__file__).resolve().parents[2]
BUILD = Path(os.environ.get("LONGLEAF_BUILD", ROOT / "build"))
BINARY = BUILD / "longleaf"
EMULATED_BINARY = BUILD / "tests/e2e/longleaf_emulated"
CACHE = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "longleaf"


def tool(name):
    """The path of a program that `./dev test` fetches. Without it, the test is skipped."""
    found = shutil.which(name) or shutil.which(name, path=CACHE / "bin")
    if found is None:
        pytest.skip(f"DID NOT RUN: {name} is neither on PATH nor in {CACHE / 'bin'}")
    return found
