"""Batched decoding beside OpenVINO GenAI, which like llama.cpp pays for no server."""

import json
import os
import subprocess
import sys
import venv
from argparse import Namespace
from collections.abc import Sequence
from contextlib import ExitStack
from pathlib import Path
from typing import Self

from bench import cache
from bench.inputs import Model
from bench.report import Figures
from bench.server import Server
from bench.speed import MANY, STREAMS, decoding_steps, short_prompts
from bench.streams import Completion, decode_rate

PEER = "OpenVINO GenAI"
_REQUIREMENTS = Path(__file__).with_name("requirements-openvino.txt")


def _install() -> Path:
    """Gives the venv's Python."""
    folder = cache.path_for("openvino-venv", _REQUIREMENTS.read_text())
    python, stamp = folder / "bin/python", folder / "installed"
    if not stamp.exists():
        print(f"Installing {PEER} into {folder}", flush=True)
        venv.create(folder, symlinks=True, with_pip=True)
        pip = [str(python), "-m", "pip", "--quiet"]
        install = [*pip, "install", "--no-compile", "-r", str(_REQUIREMENTS)]
        if subprocess.run(install).returncode != 0:
            sys.exit(f"{PEER} could not be installed, so NOTHING was measured")
        # Its packages work without this one, and then have no way to report their use.
        subprocess.run([*pip, "uninstall", "--yes", "openvino-telemetry"], check=True)
        stamp.touch()
    return python


def _convert(python: Path, model: Model, weights: str) -> Path:
    line = [str(python), "-m", "optimum.commands.optimum_cli", "export", "openvino"]
    line += ["--model", str(model.folder), "--task", "text-generation-with-past"]
    line += ["--weight-format", weights]
    offline = os.environ | {"HF_HUB_OFFLINE": "1", "HF_HUB_DISABLE_TELEMETRY": "1"}
    return cache.made_once(
        cache.path_for(f"openvino-{weights}", python, model.folder),
        lambda to: subprocess.run([*line, str(to)], env=offline, stdout=sys.stderr, check=True),
    )


class _Pipeline:
    """A ContinuousBatchingPipeline, in a process that sleeps between its turns."""

    def __init__(self, python: Path, model: Path, threads: int) -> None:
        self._process = subprocess.Popen(
            [str(python), "-m", "bench.openvino_process", str(model), str(threads)],
            cwd=Path(__file__).parent.parent,
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            text=True,
        )

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self._process.kill()
        self._process.wait()

    def complete_all(self, prompts: Sequence[Sequence[int]], max_tokens: int) -> list[Completion]:
        assert self._process.stdin and self._process.stdout
        request = json.dumps({"prompts": prompts, "tokens": max_tokens})
        print(request, file=self._process.stdin, flush=True)
        if not (line := self._process.stdout.readline()):
            raise RuntimeError(f"{PEER} failed; its error is above")
        return [Completion(**answer) for answer in json.loads(line)]


def run(model: Model, options: Namespace) -> None:
    python, figures = _install(), Figures("openvino", model.name)
    settings = {"16-bit": ("fp16", {}), "int8": ("int8", {"quantize": "int8"})}
    for label, (weights, flags) in settings.items():
        work, converted = f"{MANY}, {label}", _convert(python, model, weights)
        with ExitStack() as stack:
            ours = stack.enter_context(Server(model.folder, threads=options.threads, **flags))
            peer = stack.enter_context(_Pipeline(python, converted, options.threads))
            sides: dict[str, Server | _Pipeline] = {"Longleaf": ours, PEER: peer}
            prompts = short_prompts(model, options.rounds, STREAMS)  # To warm up; no turn has them.
            firsts = [[a.tokens[0] for a in s.complete_all(prompts, 4)] for s in sides.values()]
            same = sum(a == b for a, b in zip(*firsts, strict=True))
            figures.add(f"{work}, first tokens that the sides agree on", same)
            for turn in range(options.rounds):
                prompts = short_prompts(model, turn, STREAMS)
                for name, side in sides.items():
                    answers = side.complete_all(prompts, decoding_steps(model, STREAMS) + 1)
                    figures.add_rate(work, name, decode_rate(answers))
            figures.compare(work, PEER)
        figures.print()
