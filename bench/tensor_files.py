"""safetensors, as raw bits, since numpy has neither bf16 nor FP8."""

import json
import math
from collections.abc import Iterable, Iterator, Mapping, Sequence
from pathlib import Path

import numpy as np

_BYTES = {"BF16": 2, "F32": 4, "I32": 4, "F8_E4M3": 1}


def widen(bits: np.ndarray) -> np.ndarray:
    return (bits.astype(np.uint32) << 16).view(np.float32)


def narrow(values: np.ndarray) -> np.ndarray:
    """To bf16, towards zero."""
    return (values.view(np.uint32) >> 16).astype(np.uint16)


def read_bf16(folder: Path) -> Iterator[tuple[str, np.ndarray]]:
    for path in sorted(folder.glob("model*.safetensors")):
        file = np.memmap(path, mode="r")
        start = 8 + int(file[:8].view(np.uint64)[0])
        header = json.loads(file[8:start].tobytes())
        header.pop("__metadata__", None)
        for name, entry in header.items():
            assert entry["dtype"] == "BF16", f"{name} is not bf16"
            begin, end = entry["data_offsets"]
            yield name, file[start + begin : start + end].view(np.uint16).reshape(entry["shape"])


def write(
    folder: Path, kinds: Mapping[str, tuple[str, Sequence[int]]], tensors: Iterable[np.ndarray]
) -> None:
    """`kinds` has each tensor's type and shape, in the order of `tensors`."""
    header: dict[str, object] = {"__metadata__": {"format": "pt"}}
    end = 0
    for name, (dtype, shape) in kinds.items():
        begin, end = end, end + _BYTES[dtype] * math.prod(shape)
        header[name] = {"dtype": dtype, "shape": shape, "data_offsets": [begin, end]}
    text = json.dumps(header).encode()
    text += b" " * (-len(text) % 8)
    with (folder / "model.safetensors").open("wb") as file:
        file.write(len(text).to_bytes(8, "little") + text)
        for tensor in tensors:
            file.write(np.ascontiguousarray(tensor).data)
