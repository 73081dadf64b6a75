"""Benchmarks through the server. docs/benchmarks.md has their methods and results."""

import argparse
import os
from pathlib import Path

from bench import drafts, long_contexts, quality, speed
from bench.inputs import SMALL, Model

SUITES = {
    "speed": speed.run,
    "long": long_contexts.run,
    "million": long_contexts.run_million,
    "restore": long_contexts.run_restore,
    "quality": quality.run,
    "suffix": drafts.run_suffix,
    "draft-model": drafts.run_model,
}

parser = argparse.ArgumentParser("./dev bench", description=__doc__)
parser.add_argument("suite", nargs="?", choices=SUITES, default="speed")
parser.add_argument("--model", default=SMALL, help="a Llama-shaped bf16 checkpoint in one file")
parser.add_argument("--threads", type=int, default=min(2, os.cpu_count() or 1))
parser.add_argument("--rounds", type=int, default=3, help="turns that each side takes")
parser.add_argument("--plot", type=Path, help="where `quality` writes its plot")
options = parser.parse_args()
SUITES[options.suite](Model(options.model), options)
