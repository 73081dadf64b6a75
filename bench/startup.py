"""What hashing the weights adds to a first start."""

import os
import tempfile
from argparse import Namespace
from pathlib import Path
from unittest.mock import patch

from bench.inputs import Model
from bench.report import Figures, warn_unless_idle
from bench.server import Server


def run(model: Model, options: Namespace) -> None:
    """Each round starts twice with a new cache folder: once to hash, and once to recall."""
    figures = Figures("startup", model.name)

    def seconds() -> float:
        with Server(model.folder, threads=options.threads) as server:
            return server.ready_seconds

    seconds()  # Brings the weights into the page cache, where hashing has the largest share.
    warn_unless_idle()
    for _ in range(options.rounds):
        with tempfile.TemporaryDirectory() as cache, patch.dict(os.environ, XDG_CACHE_HOME=cache):
            first = seconds()
            if not any(Path(cache).glob("longleaf/fingerprints/*")):
                raise RuntimeError("the model is too small or too new for its hash to be recorded")
            later = seconds()
        figures.add("ready after hashing, s", first)
        figures.add("ready with the hash recalled, s", later)
        figures.add("hashing adds, %", 100 * (first / later - 1))
    figures.print()
