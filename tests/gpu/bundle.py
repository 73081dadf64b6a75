"""Makes the folder that checks and times Longleaf on a GPU host. `./dev gpu-bundle` runs this."""

import argparse
import json
import re
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

from support.checkpoints import CHOOSING_FAMILIES, FAMILIES, random_ids, random_model, save
from support.paths import BUILD, ROOT
from support.processes import arguments
from support.reference import BF16_MEAN, BF16_WORST, INT8_MEDIAN, Reference, RetrievalReference
from support.workload import BLOCK, INT8, INT8_KV, INT8_WEIGHTS, RETRIEVAL
from transformers.utils import logging

MAX_BYTES = 50 << 20

# By name in the bundle: the real program, and its twin on the emulator.
PROGRAMS = {
    "longleaf": ("longleaf", "tests/e2e/longleaf_emulated"),
    "gpu_ops_test": ("tests/kernels/gpu_ops_test", "tests/gpu/emulated_ops_test"),
    "gpu_engine_test": ("tests/gpu/gpu_engine_test", "tests/gpu/emulated_engine_test"),
    "gpu_kernel_bench": ("bench/gpu/gpu_kernel_bench", "tests/gpu/emulated_kernel_bench"),
}
# These go into a folder of their own, which run.sh uses only if the host's are too old.
RUNTIME = re.compile(r"ld-linux|lib(c|m|dl|rt|pthread|resolv|stdc\+\+|gcc_s)\.so")
# The driver asks for these, and must get them from the same glibc as the rest.
GLIBC_STUBS = ["libdl.so.2", "libpthread.so.0", "librt.so.1"]

LLAMA_8B = {
    "model_type": "llama",
    "hidden_size": 4096,
    "intermediate_size": 14336,
    "num_hidden_layers": 32,
    "num_attention_heads": 32,
    "num_key_value_heads": 8,
    "vocab_size": 128256,
    "max_position_embeddings": 131072,
    "rms_norm_eps": 1e-5,
    "rope_theta": 500000.0,
    "rope_scaling": {
        "rope_type": "llama3",
        "factor": 8.0,
        "low_freq_factor": 1.0,
        "high_freq_factor": 4.0,
        "original_max_position_embeddings": 8192,
    },
    "tie_word_embeddings": False,
}
MINIATURE_LLAMA = LLAMA_8B | {
    "hidden_size": 128,
    "intermediate_size": 64,
    "num_hidden_layers": 1,
    "num_attention_heads": 2,
    "num_key_value_heads": 1,
    "vocab_size": 256,
}
LLAMA_70B = LLAMA_8B | {
    "hidden_size": 8192,
    "intermediate_size": 28672,
    "num_hidden_layers": 80,
    "num_attention_heads": 64,
}
# By folder: the real shape, and its miniature.
SHAPES = {
    "llama": (LLAMA_8B, MINIATURE_LLAMA),
    "llama-70b": (
        LLAMA_70B,
        MINIATURE_LLAMA | {"num_key_value_heads": 2, "max_position_embeddings": 512},
    ),
}

BOUNDS = RETRIEVAL | {"selector": "bounds", "far_positions": "fixed"}
# The family, the flags and, where blocks are fetched, a --device-kv too small for the prompt.
FEATURES = {
    "retrieval": ("llama", BOUNDS, "320KiB"),
    "index": ("minimax-m3", {}, "480KiB"),
    "int8-experts": ("qwen3-moe", {"block": BLOCK} | INT8_WEIGHTS, ""),
    "int8-retrieval": ("qwen2", BOUNDS | INT8_KV, "160KiB"),
    "int8-index": ("minimax-m3", INT8, "260KiB"),
}
# Where a tipped choice spoils a few rows outright. The stage `features` judges the other rows.
CHOOSING_WORST, CHOOSING_MEAN = 10.0, 0.15


def output_of(*command):
    return subprocess.run(command, check=True, capture_output=True, text=True).stdout


def gather_programs(folder, emulated):
    for part in ("bin", "lib", "runtime"):
        (folder / part).mkdir()
    libraries = set()
    for name, paths in PROGRAMS.items():
        program = BUILD / paths[emulated]
        output_of("strip", "-o", folder / "bin" / name, program)
        libraries |= set(re.findall(r"(/.+) \(0x", output_of("ldd", program)))
    glibc = next(Path(path).parent for path in libraries if path.endswith("/libc.so.6"))
    for library in {*map(Path, libraries), *(glibc / name for name in GLIBC_STUBS)}:
        part = "runtime" if RUNTIME.match(library.name) else "lib"
        shutil.copy(library, folder / part / library.name)


def record(folder, family, head_size, length):
    """Writes a checkpoint, and what transformers makes of random tokens with it in float32."""
    save(random_model(family, head_dim=head_size), folder)
    tokens = random_ids(length)
    logprobs = Reference(folder).logits(tokens[:-1]).log_softmax(-1)
    chooses = family in CHOOSING_FAMILIES
    recording = {
        "tokens": tokens,
        "own": logprobs[range(length - 1), tokens[1:]].tolist(),
        "best": logprobs.max(-1).values.tolist(),
        "worst_error": CHOOSING_WORST if chooses else BF16_WORST,
        "mean_error": CHOOSING_MEAN if chooses else BF16_MEAN,
    }
    (folder / "recording.json").write_text(json.dumps(recording))


def record_feature(path, checkpoint, flags, small_tier, length=240):
    """Writes a case for run.sh's check_feature, which reads words more easily than JSON."""
    if "selector" in flags:
        rule = {name: flags[name] for name in BOUNDS if name != "attention"}
        judge = RetrievalReference(checkpoint, **rule)
    else:
        judge = Reference(checkpoint)
    tokens = random_ids(length)
    logprobs = judge.logits(tokens[:-1]).log_softmax(-1)[range(length - 1), tokens[1:]].tolist()
    # Twice the usual limits, since only the late rows count, and all of those choose blocks. With
    # int8 weights M3 measures 0.07 to 0.11 there, and dense attention in its place 0.45 or more.
    usual = INT8_MEDIAN if "quantize" in flags else BF16_MEAN * (2 if "kv_dtype" in flags else 1)
    lists = [",".join(map(str, numbers)) for numbers in (tokens, logprobs)]
    lines = [[checkpoint.name], arguments(**flags), [*lists, str(2 * usual), small_tier]]
    path.write_text("".join(" ".join(words) + "\n" for words in lines))


def describe_source():
    try:
        return output_of("git", "-C", ROOT, "describe", "--always", "--dirty").strip()
    except (OSError, subprocess.CalledProcessError):
        return "an unknown commit"


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--emulated", action="store_true", help="a miniature, to rehearse run.sh")
    emulated = parser.parse_args().emulated
    logging.disable_progress_bar()
    folder = BUILD / ("gpu-bundle-emulated" if emulated else "gpu-bundle")
    shutil.rmtree(folder, ignore_errors=True)
    (folder / "features").mkdir(parents=True)

    # Unpacked, gRPC and the other libraries alone would take most of the limit.
    with tempfile.TemporaryDirectory() as programs:
        gather_programs(Path(programs), emulated)
        output_of("tar", "-czf", folder / "programs.tar.gz", "-C", programs, ".")
    for name in [*ROOT.glob("tests/gpu/*.sh"), "bench/gpu/torch_attention.py", "LICENSE"]:
        shutil.copy(ROOT / name, folder)
    (folder / "VERSION").write_text(f"Longleaf's GPU bundle, from {describe_source()}\n")
    for name, shapes in SHAPES.items():
        (folder / name).mkdir()
        (folder / name / "config.json").write_text(json.dumps(shapes[emulated]))
    for family in FAMILIES:
        head_size = 128 if family == "qwen3" else 64
        # 300 tokens pass the end of attention's first split.
        record(folder / "checkpoints" / family, family, head_size, 30 if emulated else 300)
    for name, (family, *settings) in FEATURES.items():
        record_feature(folder / "features" / name, folder / "checkpoints" / family, *settings)
    if emulated:
        (folder / "EMULATED").touch()

    size = sum(path.stat().st_size for path in folder.rglob("*"))
    print(f"{folder}: {size / 2**20:.1f} MiB. Copy it anywhere, and run its run.sh.")
    if size > MAX_BYTES and not emulated:
        sys.exit(f"That is over the limit of {MAX_BYTES >> 20} MiB.")


if __name__ == "__main__":
    main()
