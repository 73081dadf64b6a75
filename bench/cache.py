"""Files that are slow to make, kept between runs."""

import hashlib
import json
import os
from collections.abc import Callable
from pathlib import Path
from typing import Any

CACHE = Path(os.environ.get("XDG_CACHE_HOME", Path.home() / ".cache"), "longleaf", "bench")


def path_for(name: str, *inputs: object) -> Path:
    """A place in the cache that changes when the inputs do."""
    CACHE.mkdir(parents=True, exist_ok=True)
    return CACHE / f"{hashlib.sha256(repr(inputs).encode()).hexdigest()[:16]}-{name}"


def replace(path: Path, write: Callable[[Path], object]) -> None:
    """Writes a file or a folder so that an interruption leaves no half of it at `path`."""
    part = path.with_name(f"{path.name}.{os.getpid()}.part")
    write(part)
    part.rename(path)


def made_once(path: Path, write: Callable[[Path], object]) -> Path:
    if not path.exists():
        replace(path, write)
    return path


def computed_once(path: Path, compute: Callable[[], object]) -> Any:
    return json.loads(made_once(path, lambda to: to.write_text(json.dumps(compute()))).read_text())
