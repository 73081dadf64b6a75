"""Stored contexts in a cluster: random edits, kills, damaged tokens and a full disk."""

import random
import threading
from pathlib import Path

import grpc
import pytest
from support.checkpoints import random_ids
from support.processes import PATIENCE, wait_until
from support.stubs import pb
from support.workload import PLAIN, REPETITIVE, RETRIEVAL, bits

ATTENTION = {"dense": {"block": 16}} | {
    selector: RETRIEVAL | {"selector": selector}
    for selector in ("sketch", "bounds", "representatives")
}
QUESTION = list(b"abbab" * 3)
ASK = {"seed": 1, "max_tokens": 24, "ignore_eos": True, "logprobs": 2, "logit_bias": REPETITIVE}


def call(server, method, **fields):
    message = getattr(pb, f"{method}ContextRequest")(**fields)
    return getattr(server.stub, f"{method}Context")(message, timeout=PATIENCE)


def refusal(server, method, **fields):
    with pytest.raises(grpc.RpcError) as error:
        call(server, method, **fields)
    return error.value


def tokens_of(server, name):
    return list(call(server, "Get", name=name, return_token_ids=True).token_ids)


def random_edit(rng, tokens):
    """A method, its fields, and the tokens that it should leave."""
    begin, end = sorted(rng.choices(range(len(tokens) * 2 // 3, len(tokens) + 1), k=2))
    more = rng.choices(range(256), k=rng.randint(1, 80))
    append = ("Append", {"tokens": {"ids": more}}, tokens + more)
    truncate = ("Truncate", {"length": end}, tokens[:end])
    erase = ("Erase", {"begin": begin, "end": end}, tokens[:begin] + tokens[end:])
    return rng.choice([append, append, truncate, erase, ("Save", {}, tokens)])


@pytest.mark.parametrize("attention", ATTENTION)
def test_random_edits_give_the_bits_of_the_same_tokens(launch, tiny, tmp_path, attention):
    """Through either of two coordinators on two ranks, and then from the disk on one rank."""
    rng, flags = random.Random(attention), ATTENTION[attention]
    plain = launch.serve(tiny(), **flags, **PLAIN)
    flags = flags | {"draft": "suffix", "draft_nodes": 6}
    leader, _ = launch.group(tiny(), tp=2, **flags)
    fronts = [launch.coordinator(tiny(), [leader], context_dir=tmp_path) for _ in range(2)]

    def check(server, name):
        answer = server.generate(QUESTION, context={"name": name}, **ASK)
        assert bits(answer) == bits(plain.generate(contexts[name] + QUESTION, **ASK))
        return answer.usage

    contexts, accepted = {"0": random_ids(300)}, 0
    call(fronts[0], "Create", name="0", tokens={"ids": contexts["0"]})
    for step in range(1, 13):
        name = rng.choice(list(contexts))
        if step % 4 == 0:
            call(rng.choice(fronts), "Fork", name=name, new_name=str(step))
            contexts[str(step)], name = contexts[name], str(step)
        method, fields, contexts[name] = random_edit(rng, contexts[name])
        call(rng.choice(fronts), method, name=name, **fields)
        accepted += check(rng.choice(fronts), name).accepted_tokens
    assert accepted > 0

    for name in contexts:
        call(fronts[0], "Save", name=name)
    for name, tokens in contexts.items():
        restored = check(launch.serve(tiny(), context_dir=tmp_path, **flags), name).cached_tokens
        # Representatives read a window and a block again, after the last whole page.
        assert restored > len(tokens) - (64 if attention == "representatives" else 16)


@pytest.mark.parametrize("victim", ["coordinator", "worker"])
def test_a_kill_during_edits_loses_nothing_acknowledged(launch, tiny, tmp_path, victim):
    rng, tokens = random.Random(0), random_ids(200)
    for life in range(7):
        (leader,) = launch.group(tiny(), block=16)
        front = launch.coordinator(tiny(), [leader], context_dir=tmp_path, failover_wait="10ms")
        if life == 0:
            call(front, "Create", name="a", tokens={"ids": tokens})
            unacknowledged = tokens
        stored = tokens_of(front, "a")
        assert stored in (tokens, unacknowledged)
        tokens = stored
        # A save that was cut short must not spoil the answer.
        kept = front.generate(QUESTION, context={"name": "a"}, **ASK)
        assert bits(kept) == bits(front.generate(tokens + QUESTION, cache_salt="fresh", **ASK))

        process = (front if victim == "coordinator" else leader).process
        threading.Timer(rng.uniform(0.01, 0.15), process.kill).start()
        with pytest.raises(grpc.RpcError) as lost:
            while True:
                method, fields, unacknowledged = random_edit(rng, tokens)
                call(front, method, name="a", **fields)
                tokens = unacknowledged
        assert lost.value.code() == grpc.StatusCode.UNAVAILABLE, lost.value.details()
        front.kill()
        leader.kill()


def test_only_growth_needs_a_ready_group(launch, tiny):
    (leader,) = launch.group(tiny())
    front = launch.coordinator(tiny(), [leader])
    call(front, "Create", name="a", tokens={"ids": [1, 2, 3, 4, 5]})
    leader.kill()
    wait_until(lambda: not front.get("/health").ok)
    assert refusal(front, "Append", name="a", text="Hi").code() == grpc.StatusCode.UNAVAILABLE
    call(front, "Fork", name="a", new_name="b")
    call(front, "Delete", name="a")
    call(front, "Erase", name="b", begin=0, end=1)
    assert "will be read on its next use" in call(front, "Truncate", name="b", length=3).warnings[0]
    assert tokens_of(front, "b") == [2, 3, 4]


def test_damaged_tokens_are_never_served(launch, tiny, tmp_path):
    server, rng = launch.serve(tiny(), context_dir=tmp_path), random.Random(0)
    call(server, "Create", name="a", tokens={"ids": random_ids(50)})
    (file,) = tmp_path.rglob("*.tokens")
    call(server, "Create", name="sound", tokens={"ids": [1, 2]})
    data = file.read_bytes()
    # Past the version, which has an error of its own, and short of the empty last frame.
    for at in rng.sample(range(12, len(data) - 16), 20):
        for damaged in (data[:at], data[:at] + bytes([data[at] ^ 1]) + data[at + 1 :]):
            file.write_bytes(damaged)
            assert refusal(server, "Get", name="a").code() == grpc.StatusCode.DATA_LOSS
    assert tokens_of(server, "sound") == [1, 2]
    call(server, "Delete", name="a")
    assert not file.exists()


def test_a_full_disk(launch, tiny, tmp_path, confined):
    disk = tmp_path / "disk"
    disk.mkdir()
    binary = confined("mount", f"mount -t tmpfs -o size=128k tmpfs '{disk}'")
    server, tokens = launch.serve(tiny(), binary=binary, context_dir=disk), random_ids(300)
    seen = Path(f"/proc/{server.process.pid}/root{disk}")
    call(server, "Create", name="a", tokens={"ids": tokens})
    files = sorted(seen.rglob("*"))

    errors = [refusal(server, "Save", name="a")]
    assert sorted(seen.rglob("*")) == files
    with pytest.raises(OSError, match="No space"):
        (seen / "filler").write_bytes(bytes(128 << 10))
    errors += [refusal(server, "Append", name="a", text="Hi"), refusal(server, "Create", name="b")]
    for error in errors:
        assert error.code() == grpc.StatusCode.RESOURCE_EXHAUSTED
        assert "No space left on device; free some space" in error.details()
    assert tokens_of(server, "a") == tokens
    assert server.generate(QUESTION, context={"name": "a"}, **ASK).usage.cached_tokens > 0

    (seen / "filler").unlink()
    assert call(server, "Append", name="a", tokens={"ids": [1]}).length == 301
