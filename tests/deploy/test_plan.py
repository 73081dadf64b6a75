"""`longleaf plan` against a running server, and against sums worked out from the config."""

import json

import pytest
from support.checkpoints import TOKEN_BYTES, random_ids
from support.processes import run

GIB = 1 << 30
LLAMA_70B = {
    "model_type": "llama",
    "vocab_size": 128256,
    "hidden_size": 8192,
    "intermediate_size": 28672,
    "num_hidden_layers": 80,
    "num_attention_heads": 64,
    "num_key_value_heads": 8,
    "max_position_embeddings": 131072,
    "rms_norm_eps": 1e-5,
    "rope_theta": 500000,
    "tie_word_embeddings": False,
}
RETRIEVAL = {"attention": "retrieval", "block": 16, "window": 32, "retrieve": 2, "host_kv": "1MiB"}


def plan(model, **flags):
    result = run("plan", model=model, json=True, **flags)
    assert result.returncode == 0, result.stderr
    return json.loads(result.stdout)


@pytest.fixture
def large(tmp_path):
    (tmp_path / "config.json").write_text(json.dumps(LLAMA_70B))
    return tmp_path


@pytest.mark.parametrize(
    ("family", "flags"),
    [
        ("llama", {}),
        ("llama", {"tp": 2, "host_kv": "300KiB", "dtype": "f32"}),
        ("llama", RETRIEVAL | {"tp": 2, "far_positions": "fixed"}),
        ("qwen2-sliding", RETRIEVAL | {"selector": "representatives"}),
        ("qwen3-moe", {"quantize": "int8", "kv_dtype": "int8"}),
        ("minimax-m3", {"tp": 2, "host_kv": "1MiB", "kv_dtype": "int8"}),
    ],
)
def test_it_agrees_with_a_running_server(launch, tiny, family, flags):
    flags = flags | {"device_kv": "1MiB"}
    planned = plan(tiny(family), **flags)
    server = launch.serve(tiny(family), **flags)
    for tier in ("device", "host"):
        assert planned["group_bytes"][f"{tier}_kv"] == server.metric("kv_capacity_bytes", tier=tier)

    # The last place is the answer's.
    longest = planned["longest_sequence"]
    assert longest < 4096, "the pools, not the context, should set the limit"
    for length, status in ((longest - 1, 200), (longest, 400)):
        reply = server.post("/v1/completions", prompt=random_ids(length), max_tokens=1)
        assert reply.status_code == status, reply.text


def test_as_many_sequences_fit_as_it_says_and_no_more(launch, tiny):
    flags = {"device_kv": 1100 * TOKEN_BYTES, "block": 16}
    count = plan(tiny(), length=160, **flags)["sequences"][0]["count"]
    server = launch.serve(tiny(), draft="none", **flags)
    assert server.post("/v1/completions", prompt=random_ids(160), max_tokens=1).ok
    one = server.metric("kv_bytes", tier="device")
    assert count == server.metric("kv_capacity_bytes", tier="device") // one == 6

    prompts = [random_ids(20, seed) for seed in range(count)]
    assert server.post("/v1/completions", prompt=prompts, max_tokens=140, ignore_eos=True).ok
    assert server.metric("num_preemptions_total") == 0


def test_a_large_model_needs_only_its_config(large):
    cards = {"tp": 8, "card_memory": "79GiB", "host_memory": "1TiB"}
    dense = plan(large, length=131072, **cards)
    assert dense["group_bytes"]["weights"] == pytest.approx(2 * 70.55e9, rel=1e-3)
    on_card = sum(dense["rank_bytes"][part] for part in ("weights", "overhead", "device_kv"))
    assert 76 * GIB < on_card < 79 * GIB
    token_bytes = 80 * 8 * 128 * 2 * 2
    fit = dense["group_bytes"]["device_kv"] // (131072 * token_bytes)
    assert dense["sequences"] == [{"length": 131072, "count": fit}]

    long = plan(large, attention="retrieval", max_context=1 << 20, host_kv="96GiB", **cards)
    assert long["rank_bytes"]["host_kv"] == pytest.approx(96 * GIB, rel=1e-3)
    assert long["sequences"][-1]["length"] == 1 << 20
    assert long["sequences"][-1]["count"] >= 8 * 96 * GIB // ((1 << 20) * token_bytes)
    assert plan(large, length=131073, **cards)["sequences"][0]["count"] == 0
    assert "16.4GiB" in run("plan", model=large, **cards).stdout


def test_sliding_layers_have_a_window_for_each_sequence(tmp_path):
    gpt_oss = {"model_type": "gpt_oss", "vocab_size": 201088, "num_hidden_layers": 36}
    gpt_oss |= {"hidden_size": 2880, "intermediate_size": 2880, "max_position_embeddings": 131072}
    gpt_oss |= {"num_attention_heads": 64, "num_key_value_heads": 8}
    gpt_oss["quantization_config"] = {"quant_method": "mxfp4"}
    (tmp_path / "config.json").write_text(json.dumps(gpt_oss))
    planned = plan(tmp_path, card_memory="79GiB", host_memory="1TiB", length=1024)
    assert planned["group_bytes"]["weights"] == pytest.approx(69e9, rel=0.01)
    assert planned["longest_sequence"] == 131072
    assert planned["sequences"][0]["count"] > 100


@pytest.mark.parametrize(
    ("flags", "reason"),
    [
        ({"card_memory": "80GiB"}, "raise --tp"),
        ({"host_memory": "64GiB"}, "raise --host-memory"),
        ({"card_memory": "80GiB", "tp": 8, "device_kv": "70GiB"}, "--device-kv is 70GiB"),
        ({"card_memory": "80GiB", "tp": 8, "host_kv": "9GiB", "host_memory": "64GiB"}, "has 8GiB"),
        ({"device": "cuda"}, "needs --card-memory"),
        ({"card_memory": "80GiB", "dtype": "f32"}, "plans for GPUs"),
    ],
)
def test_what_cannot_fit_is_refused_with_the_cure(large, flags, reason):
    result = run("plan", model=large, **flags)
    assert (result.returncode, result.stdout) == (1, "")
    assert reason in result.stderr


def test_the_time_to_read_in_each_mode(large):
    def seconds(length, **flags):
        host = {"card_memory": "79GiB", "host_memory": "2TiB", "tp": 8, "max_context": 1 << 20}
        planned = plan(large, attention_modes="retrieval,skim", length=length, **host, **flags)
        return planned["seconds_to_read"][0]

    # 68.5 billion weights in the layers, and 80 layers of 8,192 channels that attend.
    flops = 2 * 68.45e9 * 65536 + 4 * 80 * 8192 * 65536**2 / 2
    assert seconds(65536)["dense"] == pytest.approx(flops / 8 / 600e12, rel=0.01)
    assert seconds(65536, tflops=300)["dense"] == pytest.approx(flops / 8 / 300e12, rel=0.01)
    half, whole = seconds(1 << 19), seconds(1 << 20)
    assert whole["dense"] is None
    assert 2 < whole["skim"] / half["skim"] < 2.05
    assert whole["retrieval"] / half["retrieval"] > 2.2
