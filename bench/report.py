"""Collects repeated measurements, and prints their medians and spread."""

import statistics
from collections import defaultdict


class Figures:
    def __init__(self) -> None:
        self._values: dict[str, list[float]] = defaultdict(list)

    def add(self, name: str, value: float) -> None:
        self._values[name].append(value)

    def median(self, name: str) -> float:
        return statistics.median(self._values[name])

    def best_of(self, prefix: str) -> float:
        """The highest median among the figures whose names start so."""
        return max(self.median(name) for name in self._values if name.startswith(prefix))

    def print(self) -> None:
        for name, values in self._values.items():
            spread = f"  ({min(values):.4g} to {max(values):.4g})" if len(values) > 1 else ""
            print(f"{name:<64}{self.median(name):>10.4g}{spread}", flush=True)
