"""Faults, partitions, overload and a soak, on real processes that the tests' launchers start."""

import sys
from pathlib import Path

sys.path.append(str(Path(__file__).resolve().parents[2] / "tests"))
