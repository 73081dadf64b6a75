"""The binary with the CUDA back end's own sources running on the emulator."""

import numpy as np
import pytest
from support.checkpoints import FAMILIES, SMOOTH_FAMILIES, UNUSUAL_FAMILIES, random_model
from support.paths import EMULATED_BINARY
from support.processes import run
from support.quantized import SCHEMES, WIDE, family_for, save_quantized
from support.reference import (
    BF16_MEAN,
    BF16_WORST,
    INT8_MEDIAN,
    Reference,
    RetrievalReference,
    check_bf16,
    scored_answer,
)
from support.stubs import pb
from support.workload import (
    BLOCK,
    CASES,
    INT8,
    PLAIN,
    RETRIEVAL,
    all_at_once,
    one_by_one,
    page_bytes,
    workload,
)

pytestmark = pytest.mark.skipif(
    not EMULATED_BINARY.exists(),
    reason="DID NOT RUN: the emulator needs x86-64, the CUDA toolkit and LONGLEAF_CUDA=ON",
)

USUAL = [name for name in SMOOTH_FAMILIES if name not in UNUSUAL_FAMILIES]
SMALL = {
    "block": BLOCK,
    "device_kv": "4MiB",
    "host_kv": "4MiB",
    "step_tokens": 64,
    "max_running": 16,
}


def serve(launch, folder, schedule=0, **flags):
    env = {"LONGLEAF_EMULATOR_SEED": schedule}
    return launch.serve(folder, binary=EMULATED_BINARY, device="cuda", env=env, **(SMALL | flags))


@pytest.mark.parametrize("exact", [False, True], ids=["cublaslt", "exact"])
@pytest.mark.parametrize("graphs", [True, False], ids=["graphs", "eager"])
@pytest.mark.parametrize("ranks", [1, 2, 4])
@pytest.mark.parametrize("family", USUAL)
def test_family(launch, tiny, family, ranks, graphs, exact):
    folder = tiny(family, head_dim=128 if family == "qwen3" else 64)
    server = serve(launch, folder, schedule=ranks // 2, tp=ranks, graphs=graphs, exact=exact)
    (group,) = server.stub.GetCluster(pb.GetClusterRequest()).groups
    assert (group.kernel_path[:4], group.ranks, group.exact) == ("cuda", ranks, exact)
    check_bf16(Reference(folder).errors(scored_answer(server, length=40, max_tokens=6)), family)


@pytest.mark.parametrize("flags", [{"tp": 2, "exact": False}, {"tp": 4, "graphs": False}], ids=str)
@pytest.mark.parametrize("family", [name for name in FAMILIES if name not in USUAL])
def test_other_families(launch, tiny, family, flags):
    server = serve(launch, tiny(family), schedule=flags["tp"] // 2, **flags)
    answer = scored_answer(server, length=150 if family == "minimax-m3" else 60, max_tokens=6)
    check_bf16(Reference(tiny(family)).errors(answer), family)


@pytest.mark.parametrize("scheme", SCHEMES)
def test_quantised_weights(launch, tmp_path, scheme):
    family = family_for(scheme)
    twin = save_quantized(random_model(family, **WIDE), tmp_path / "model", scheme)
    # Sums over three ranks cut the groups of inputs.
    server = serve(launch, tmp_path / "model", tp=3, exact=False)
    check_bf16(Reference(twin).errors(scored_answer(server, length=40, max_tokens=4)), family)


@pytest.mark.parametrize(("family", "length"), [("qwen2", 40), ("minimax-m3", 150)])
def test_int8(launch, tiny, family, length):
    answer = scored_answer(serve(launch, tiny(family), tp=2, **INT8), length, max_tokens=6)
    assert np.median(Reference(tiny(family)).errors(answer)) < INT8_MEDIAN


@pytest.mark.parametrize("far_positions", ["true", "fixed"])
@pytest.mark.parametrize("selector", ["representatives", "bounds"])
def test_retrieval(launch, tiny, selector, far_positions):
    flags = RETRIEVAL | {"selector": selector, "far_positions": far_positions}
    # bf16 tips a few near ties between blocks, on the CPU too. With one layer those stay a few
    # rows' business, and the median over the rows that select shows the rest.
    model = tiny(num_hidden_layers=1)
    answer = scored_answer(serve(launch, model, tp=2, **flags), length=200, max_tokens=6)
    del flags["attention"]

    def typical_error(judge):
        errors = judge.errors(answer)
        return np.median(errors[len(errors) // 2 :])

    assert typical_error(RetrievalReference(model, **flags)) < BF16_MEAN
    assert typical_error(Reference(model)) > BF16_WORST


@pytest.mark.parametrize(
    "attention",
    [
        "dense",
        "sliding",
        "representatives",
        "bounds",
        "int8-weights",
        "int8-sketch",
        "int8-index",
    ],
)
def test_the_defaults_give_the_same_bits(launch, tiny, attention):
    family, flags = CASES[attention]
    model, requests = tiny(family), workload(max_tokens=10)[2:6]

    def start(**more):
        return serve(launch, model, **(PLAIN | flags | more))

    expected = one_by_one(start(graphs=False, overlap="off", cuda_kernels="portable"), requests)
    pool = (20 if family == "minimax-m3" else 14) * page_bytes(flags) * 2 // 3
    draft = model if attention == "bounds" else "suffix"
    busy = start(tp=2, schedule=2, prefix_cache=True, draft=draft, draft_nodes=4, device_kv=pool)
    assert all_at_once(busy, requests) == expected
    busy.wait_idle()
    assert busy.metric("spec_decode_num_accepted_tokens_total") > 0
    assert busy.metric("kv_moved_bytes_total", tier="host") > 0


@pytest.mark.parametrize(
    ("machine", "flags", "words"),
    [
        ({"DRIVER": 0}, {}, ["driver", "--device cpu"]),
        ({"DEVICES": 2}, {"tp": 4}, ["GPU", "2"]),
        ({"CAPABILITY": 75}, {}, ["7.5", "8.0"]),
        ({"MEMORY_MIB": 1}, {}, ["MiB", "--tp"]),
        ({}, {"device_kv": "40GiB"}, ["--device-kv"]),
        ({"CAPABILITY": 89}, {"cuda_kernels": "hopper"}, ["--cuda-kernels", "8.9"]),
        ({}, {"dtype": "f32"}, ["f32"]),
    ],
    ids=str,
)
def test_an_unfit_machine_is_explained(tiny, machine, flags, words):
    env = {f"LONGLEAF_EMULATOR_{name}": value for name, value in machine.items()}
    result = run(
        "run", binary=EMULATED_BINARY, env=env, model=tiny(), device="cuda", prompt="Hi", **flags
    )
    assert result.returncode == 1, result.stderr
    assert all(word in result.stderr.splitlines()[-1] for word in words), result.stderr


@pytest.mark.parametrize(("driver", "on_gpu"), [(1, True), (0, False)])
def test_auto_takes_a_gpu_if_there_is_one(launch, tiny, driver, on_gpu):
    env = {"LONGLEAF_EMULATOR_DRIVER": driver}
    server = launch.serve(tiny(), binary=EMULATED_BINARY, device="auto", env=env, **SMALL)
    (group,) = server.stub.GetCluster(pb.GetClusterRequest()).groups
    assert group.kernel_path.startswith("cuda") == on_gpu
    assert ("Hopper kernels" if on_gpu else "driver") in server.log
    assert group.exact
    assert server.generate([1], max_tokens=2, ignore_eos=True).usage.completion_tokens == 2
    assert (server.metric("overlapped_steps_total") > 0) == on_gpu
