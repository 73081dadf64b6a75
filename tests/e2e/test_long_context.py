"""Retrieval attention, against dense attention and against its definition."""

import grpc
import pytest
from support.checkpoints import TOKEN_BYTES, random_ids
from support.reference import F32_TOLERANCE, Reference, RetrievalReference, scored_answer
from support.stubs import pb

BUDGET = {"block": 16, "sinks": 16, "window": 32, "retrieve": 3}
SELECTORS = ["representatives", "bounds", "sketch"]
FAR_POSITIONS = {
    "true": {"far_positions": "true"},
    "fixed": {"far_positions": "fixed"},
    "scaled": {"far_positions": "scaled", "far_scale": 3},
}


def serve(launch, folder, **flags):
    return launch.serve(folder, attention="retrieval", dtype="f32", **flags)


@pytest.mark.parametrize("selector", SELECTORS)
def test_true_positions_are_dense_within_the_budget(launch, tiny, selector):
    server = serve(launch, tiny(), selector=selector, far_positions="true", **BUDGET)
    dense = Reference(tiny())
    fits = BUDGET["sinks"] + BUDGET["window"] + BUDGET["retrieve"] * BUDGET["block"]
    assert dense.errors(scored_answer(server, fits - 20, 20)).max() < F32_TOLERANCE
    assert dense.errors(scored_answer(server, 2 * fits)).max() > 0.1


@pytest.mark.parametrize("far_positions", FAR_POSITIONS)
@pytest.mark.parametrize("selector", SELECTORS)
@pytest.mark.parametrize(
    ("family", "budget"),
    [
        ("qwen2", BUDGET),
        ("qwen3", {"block": 32, "sinks": 0, "window": 64, "retrieve": 1}),
    ],
    ids=["sinks", "no sinks"],
)
def test_the_definition(launch, tiny, family, budget, selector, far_positions):
    flags = budget | {"selector": selector} | FAR_POSITIONS[far_positions]
    answer = scored_answer(serve(launch, tiny(family), **flags), length=220, max_tokens=40)
    assert RetrievalReference(tiny(family), **flags).errors(answer).max() < F32_TOLERANCE


@pytest.mark.parametrize("far_positions", FAR_POSITIONS)
def test_the_definition_of_skimming(launch, tiny, far_positions):
    flags = BUDGET | FAR_POSITIONS[far_positions] | {"selector": "sketch", "skim_window": 70}
    server = launch.serve(tiny("qwen2"), attention="skim", dtype="f32", skim_tail=25, **flags)
    answer = scored_answer(server, length=220, max_tokens=20)

    def error(skim_end):
        reference = RetrievalReference(tiny("qwen2"), skim_end=skim_end, skim_sinks=16, **flags)
        return reference.errors(answer).max()

    assert error(220 - 25) < F32_TOLERANCE
    assert error(220 - 24) > 10 * F32_TOLERANCE


def test_the_defaults_work_alone(launch, tiny):
    server = serve(launch, tiny())
    assert Reference(tiny()).errors(scored_answer(server, 20, 4)).max() < F32_TOLERANCE
    assert server.generate(random_ids(3000), max_tokens=4, ignore_eos=True).usage.completion_tokens


def test_a_context_beyond_the_trained_length_and_the_device(launch, tiny):
    server = launch.serve(
        tiny(max_position_embeddings=256),
        attention="retrieval",
        selector="bounds",
        far_positions="fixed",
        max_context=100_000,
        device_kv=512 * TOKEN_BYTES,
        host_kv=4096 * TOKEN_BYTES,
        step_tokens=64,
        **BUDGET,
    )
    with pytest.raises(grpc.RpcError, match="maximum context length"):
        server.generate(random_ids(6000), max_tokens=1)

    fields = {"max_tokens": 8, "ignore_eos": True, "return_progress": True}
    pieces = list(server.stream(random_ids(3000), **fields))
    assert pieces[-1].usage.completion_tokens == 8
    read = [piece.progress.read_tokens for piece in pieces if piece.HasField("progress")]
    assert read and read == sorted(read) and read[-1] <= 3000

    server.wait_idle()
    assert server.metric("kv_bytes", tier="device") <= 512 * TOKEN_BYTES
    assert server.metric("kv_bytes", tier="host") >= (3000 - 512) * TOKEN_BYTES
    assert server.metric("kv_fetch_misses_total") > 0
    (group,) = server.stub.GetCluster(pb.GetClusterRequest()).groups
    assert 0 < group.capacity.device <= 512 * TOKEN_BYTES < group.capacity.host
