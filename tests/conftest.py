"""Fixtures for the tests that run the binary."""

import functools
import os

import pytest

# Tests run side by side, and torch's idle threads would spin on the servers' cores.
os.environ.setdefault("OMP_NUM_THREADS", "1")
os.environ.setdefault("HF_HUB_DISABLE_PROGRESS_BARS", "1")
pytest.register_assert_rewrite("support")

from support.processes import Launcher  # noqa: E402


@pytest.fixture
def launch(tmp_path_factory):
    """Starts servers that end with the test."""
    with Launcher(tmp_path_factory.mktemp("logs")) as launcher:
        yield launcher


@pytest.fixture(scope="module")
def launch_shared(tmp_path_factory):
    """Starts servers that end with the test's file."""
    with Launcher(tmp_path_factory.mktemp("logs")) as launcher:
        yield launcher


@pytest.fixture(scope="session")
def tiny(tmp_path_factory):
    """`tiny(family, **config)` is the folder of a random checkpoint. Copy it to change it."""
    from support.checkpoints import random_model, save  # Importing torch takes seconds.

    @functools.cache
    def folder(family="llama", **config):
        return save(random_model(family, **config), tmp_path_factory.mktemp(family))

    return folder
