"""Checkpoints in FP8 and in four bits, against bf16 and llama.cpp's Q4_0."""

import functools
import json
import shutil
from argparse import Namespace
from collections.abc import Callable
from contextlib import ExitStack
from pathlib import Path

import numpy as np

from bench import cache, tensor_files
from bench.inputs import Model
from bench.peer import open_peers
from bench.report import Figures
from bench.server import Server
from bench.speed import ONE, PREFILL, Side, decode, prefill
from bench.tensor_files import narrow, widen

GROUP = 128
Parts = dict[str, tuple[str, np.ndarray]]  # By the suffix of their names, with their types.


def _to_int4(weights: np.ndarray) -> Parts:
    groups = weights.reshape(len(weights), -1, GROUP)
    scales = narrow(np.abs(groups).max(-1, initial=1e-9) / np.float32(7.5))
    codes = (np.rint(groups / widen(scales)[..., None]).clip(-8, 7) + 8).astype(np.uint8)
    packed = (codes[..., ::2] | codes[..., 1::2] << 4).reshape(len(weights), -1).view(np.int32)
    return {"_packed": ("I32", packed), "_scale": ("BF16", scales)}


def _to_fp8(weights: np.ndarray) -> Parts:
    blocks = weights.reshape(len(weights) // GROUP, GROUP, -1, GROUP)
    sizes = np.abs(blocks)
    scales = sizes.max((1, 3), initial=1e-9) / np.float32(448)
    # Over 2^120, a float's bits begin as E4M3's do.
    bits = (sizes / scales[:, None, :, None] * np.float32(2**-120)).view(np.uint32)
    codes = ((bits + (1 << 19)) >> 20).astype(np.uint8) | np.signbit(blocks).view(np.uint8) << 7
    return {"": ("F8_E4M3", codes.reshape(weights.shape)), "_scale_inv": ("F32", scales)}


_INT4 = {"weights": {"type": "int", "num_bits": 4, "strategy": "group", "group_size": GROUP}}
_FORMATS: dict[str, tuple[Callable[[np.ndarray], Parts], object]] = {
    "FP8": (_to_fp8, {"quant_method": "fp8", "weight_block_size": [GROUP, GROUP]}),
    "4 bits": (_to_int4, {"quant_method": "compressed-tensors", "config_groups": {"all": _INT4}}),
}


def _write(model: Model, form: str, folder: Path) -> None:
    """Rounds the layers' projections to nearest. As is usual, the embeddings stay in bf16."""
    encode, scheme = _FORMATS[form]
    folder.mkdir()
    (folder / "config.json").write_text(json.dumps(model.config | {"quantization_config": scheme}))
    shutil.copyfile(model.folder / "tokenizer.json", folder / "tokenizer.json")
    parts: Parts = {}
    for name, bits in tensor_files.read_bf16(model.folder):
        own = encode(widen(bits)) if name.endswith("_proj.weight") else {"": ("BF16", bits)}
        parts |= {name + suffix: part for suffix, part in own.items()}
    kinds = {name: (dtype, tensor.shape) for name, (dtype, tensor) in parts.items()}
    tensor_files.write(folder, kinds, (tensor for _, tensor in parts.values()))


def run(model: Model, options: Namespace) -> None:
    figures, models = Figures("quantized", model.name), {"bf16": model}
    for form in _FORMATS:
        path = cache.path_for(form, model.folder)
        models[form] = Model(str(cache.made_once(path, functools.partial(_write, model, form))))
    with ExitStack() as stack:
        sides: dict[str, Side] = {}
        for form, own in models.items():
            server = sides[form] = stack.enter_context(Server(own.folder, threads=options.threads))
            server.complete(model.text(16, 0), 8)
            figures.add(f"files, MB: {form}", own.weight_bytes / 1e6)
            figures.add(
                f"resident, times the files: {form}", server.resident_bytes() / own.weight_bytes
            )
            figures.add(f"perplexity: {form}", server.perplexity(model.text(512, 0)))
        for kind in ("bf16", "q4_0"):
            peers = open_peers(stack, model, options.threads, kind=kind)
            sides |= {f"the peer's {kind}: {name}": peer for name, peer in peers.items()}
        for work, measure in (
            (ONE, functools.partial(decode, model, 1)),
            (PREFILL, functools.partial(prefill, model)),
        ):
            for turn in range(options.rounds):
                for name, side in sides.items():
                    figures.add_rate(work, name, measure(side, turn + 1))
            for ours, other in (
                ("FP8", "bf16"),
                ("4 bits", "bf16"),
                ("4 bits", "the peer's q4_0"),
                ("bf16", "the peer's bf16"),
            ):
                figures.add(
                    f"{work}, {ours} against {other}",
                    figures.rate(work, ours) / figures.rate(work, other),
                )
            figures.print()
