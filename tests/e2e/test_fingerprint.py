"""What tells two models apart: every byte of the weights, and the whole of the config."""

import json
import os
import random
import shutil
import time

import pytest
from safetensors.torch import load, save_file
from support.checkpoints import edit_json, random_model, save
from support.processes import run
from support.stubs import pb

WEIGHTS = "model.safetensors"


@pytest.fixture
def fingerprint(launch, tmp_path):
    def of(folder, **flags):
        server = launch.serve(folder, env={"XDG_CACHE_HOME": tmp_path / "cache"}, **flags)
        settings = server.stub.GetModel(pb.GetModelRequest()).settings
        server.kill()
        return settings["weights"]

    return of


def tensor_ranges(path):
    with path.open("rb") as file:
        start = 8 + int.from_bytes(file.read(8), "little")
        header = json.loads(file.read(start - 8))
    header.pop("__metadata__", None)
    return {name: [start + at for at in entry["data_offsets"]] for name, entry in header.items()}


def flip(path, offset):
    """Changes one bit in place, and leaves the time of modification as it was."""
    before = path.stat()
    with path.open("r+b") as file:
        (byte,) = os.pread(file.fileno(), 1, offset)
        os.pwrite(file.fileno(), bytes([byte ^ 1]), offset)
    os.utime(path, ns=(before.st_atime_ns, before.st_mtime_ns))


def test_any_bit_counts(fingerprint, tiny, tmp_path):
    folder = shutil.copytree(tiny(), tmp_path / "model")
    ranges = list(tensor_ranges(folder / WEIGHTS).values())
    rng = random.Random(0)
    seen = [fingerprint(folder)]
    for offset in [ranges[0][1] - 1, *(rng.randrange(*rng.choice(ranges)) for _ in range(6))]:
        flip(folder / WEIGHTS, offset)
        seen.append(fingerprint(folder))
    assert len(set(seen)) == len(seen)


def test_swapped_tensors_count(fingerprint, tiny, tmp_path):
    folder = shutil.copytree(tiny(), tmp_path / "model")
    tensors = load((folder / WEIGHTS).read_bytes())
    gate, up = (f"model.layers.0.mlp.{name}_proj.weight" for name in ("gate", "up"))
    save_file(tensors | {gate: tensors[up], up: tensors[gate]}, folder / WEIGHTS)
    assert fingerprint(folder) != fingerprint(tiny())


def test_the_files_and_the_ranks_do_not_count(fingerprint, tiny, tmp_path):
    sharded = save(random_model(), tmp_path / "model", shard_size="200KB")
    assert fingerprint(sharded, tp=3) == fingerprint(tiny())


def test_a_rank_is_refused_for_a_bit_outside_its_own_shard(launch, tiny, tmp_path):
    folder = shutil.copytree(tiny(), tmp_path / "model")
    flip(folder / WEIGHTS, tensor_ranges(folder / WEIGHTS)["lm_head.weight"][0] + 5000)
    leader = launch.start("worker", tiny(), tp=2, rank=0)
    launch.start("worker", folder, tp=2, rank=1, leader=leader.address)
    assert "weights is" in leader.wait_for("refused a rank")["reason"]


def test_it_is_remembered_until_a_file_changes(fingerprint, tmp_path):
    # The embeddings alone are two chunks of the hash.
    folder = save(random_model(vocab_size=88_000), tmp_path / "model")
    records = tmp_path / "cache/longleaf/fingerprints"
    time.sleep(3)  # Newer files are not remembered, since a write might not move their time.
    first = fingerprint(folder)
    (record,) = records.iterdir()
    assert int(os.readlink(record)) == int(first, 16)
    record.unlink()
    record.symlink_to(str(0xABC))
    assert fingerprint(folder) == "abc", "the weights were hashed again"

    flip(folder / WEIGHTS, tensor_ranges(folder / WEIGHTS)["lm_head.weight"][1] - 2)
    time.sleep(3)
    assert fingerprint(folder) not in (first, "abc")


def test_every_part_of_the_config_counts(tiny, tmp_path):
    changes = [
        {},
        {"mlp_layer_types": ["dense", "sparse", "dense"]},
        {"layer_types": ["indexed_attention", "full_attention", "indexed_attention"]},
        {"num_experts_per_tok": 3},
        {"index_topk_blocks": 4},
        {"rms_norm_eps": 1.1e-6},
        {"routed_scaling_factor": 1.6},
        {"swiglu_alpha": 1.5},
        {"swiglu_limit": 2},
    ]
    seen = set()
    for change in changes:
        edit_json(
            shutil.copyfile(tiny("minimax-m3") / "config.json", tmp_path / "config.json"), **change
        )
        seen.add(json.loads(run("plan", "--json", model=tmp_path).stdout)["settings"]["constants"])
    assert len(seen) == len(changes)
