import shlex
import subprocess

import pytest
from support.paths import BINARY


@pytest.fixture
def confined(tmp_path):
    """`confined(kind, setup)` is the binary in a new namespace, after a shell command there."""

    def binary(kind, setup="true"):
        enter = [
            "unshare",
            "--map-root-user",
            f"--{kind}",
            "sh",
            "-c",
            f'{setup} && exec "$@"',
            "sh",
        ]
        trial = subprocess.run([*enter, "true"], capture_output=True, text=True)
        if trial.returncode:
            pytest.skip(f"DID NOT RUN: no {kind} namespace can be made here: {trial.stderr}")
        script = tmp_path / "confined"
        script.write_text(f'#!/bin/sh\nexec {shlex.join([*enter, str(BINARY)])} "$@"\n')
        script.chmod(0o755)
        return script

    return binary


@pytest.fixture
def endless(tiny):
    """A model whose answers go on until they are cancelled, in little memory."""
    return tiny("mistral", max_position_embeddings=1 << 20)
