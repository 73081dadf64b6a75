"""Stored contexts give the same bits as their tokens do, across edits, ranks and crashes."""

import json
import random
import shutil
import threading
from urllib.parse import quote

import grpc
import pytest
from support.checkpoints import random_ids
from support.processes import run
from support.stubs import pb
from support.workload import CASES, INT8_KV, INT8_WEIGHTS, PLAIN, bits
from tokenizers import Tokenizer, decoders, models, pre_tokenizers

DOCUMENT = random_ids(300)
QUESTION = random_ids(9, seed=1)
ASK = {"seed": 1, "max_tokens": 20, "ignore_eos": True, "logprobs": 2}


def call(server, method, **fields):
    request = getattr(pb, f"{method}ContextRequest")(**fields)
    return getattr(server.stub, f"{method}Context")(request)


def tokens_of(server, name):
    return list(call(server, "Get", name=name, return_token_ids=True).token_ids)


def check(server, plain, name, tokens):
    assert tokens_of(server, name) == tokens
    answer = server.generate(QUESTION, context={"name": name}, **ASK)
    assert bits(answer) == bits(plain.generate(tokens + QUESTION, **ASK))
    return answer.usage.cached_tokens


@pytest.fixture(params=CASES)
def serve(request, launch, tiny):
    family, flags = CASES[request.param]
    return lambda **more: launch.serve(tiny(family), **flags, **more)


def test_edits(serve):
    server, plain = serve(tp=2), serve(**PLAIN)
    call(server, "Create", name="a", tokens={"ids": DOCUMENT[:170]})
    call(server, "Append", name="a", tokens={"ids": DOCUMENT[170:]}, expected_length=170)
    assert check(server, plain, "a", DOCUMENT) > 200

    call(server, "Fork", name="a", new_name="b")
    call(server, "Erase", name="b", begin=100, end=133)
    check(server, plain, "b", DOCUMENT[:100] + DOCUMENT[133:])
    call(server, "Truncate", name="b", length=91)
    kept = server.generate(QUESTION, context={"name": "b", "keep": True}, **ASK)
    check(server, plain, "b", [*DOCUMENT[:91], *QUESTION, *kept.choices[0].token_ids])
    assert check(server, plain, "a", DOCUMENT) > 200

    with pytest.raises(grpc.RpcError) as conflict:
        call(server, "Append", name="a", text="late", expected_length=170)
    assert conflict.value.code() == grpc.StatusCode.ABORTED


def test_a_save_on_two_ranks_is_restored_on_one(serve, tmp_path):
    folder, file = tmp_path / "contexts", tmp_path / "a copy.kv"
    two, plain = serve(tp=2, context_dir=folder), serve(**PLAIN)
    call(two, "Create", name="a", tokens={"ids": DOCUMENT})
    assert call(two, "Save", name="a").saved_bytes > 0
    assert run("context", "export", "a", file, server=two.address).returncode == 0
    two.kill()

    one = serve(context_dir=folder)
    assert check(one, plain, "a", DOCUMENT) > 200
    three = serve(tp=3)
    result = run("context", "import", "b", file, server=three.address)
    assert (result.returncode, result.stderr) == (0, "")
    assert check(three, plain, "b", DOCUMENT) > 200


@pytest.mark.parametrize("fault", ["altered", "cut", "other weights", "other config"])
def test_saved_kv_that_cannot_be_used_is_recomputed(launch, tiny, tmp_path, fault):
    writer = launch.serve(tiny(), context_dir=tmp_path)
    call(writer, "Create", name="a", tokens={"ids": DOCUMENT})
    call(writer, "Save", name="a")
    writer.kill()
    saved = max(tmp_path.rglob("*"), key=lambda path: path.stat().st_size)
    data = saved.read_bytes()
    middle = len(data) // 2
    others = {"other weights": {"seed": 1}, "other config": {"rms_norm_eps": 0.01}}
    if fault not in others:
        saved.write_bytes(
            data[:middle] + (b"" if fault == "cut" else b"\x55" * 8 + data[middle + 8 :])
        )

    model = tiny(**others.get(fault, {}))
    reader = launch.serve(model, context_dir=tmp_path)
    check(reader, launch.serve(model, **PLAIN), "a", DOCUMENT)
    assert '"level":"warning"' in reader.log


@pytest.mark.parametrize(
    ("written", "read"), [({}, INT8_WEIGHTS), ({}, INT8_KV), (INT8_KV, {})], ids=str
)
def test_saved_kv_of_another_precision_is_not_used(launch, tiny, tmp_path, written, read):
    writer = launch.serve(tiny(), context_dir=tmp_path, **written)
    call(writer, "Create", name="a", tokens={"ids": DOCUMENT})
    call(writer, "Save", name="a")
    writer.kill()
    reader = launch.serve(tiny(), context_dir=tmp_path, **read)
    assert check(reader, launch.serve(tiny(), **PLAIN, **read), "a", DOCUMENT) == 0
    assert '"level":"warning"' in reader.log


def test_kills_lose_no_acknowledged_token(launch, tiny, tmp_path):
    rng = random.Random(0)
    model = tiny("mistral", max_position_embeddings=1 << 20)
    server = launch.serve(model, context_dir=tmp_path)
    call(server, "Create", name="log")
    acknowledged = []
    for _ in range(8):
        threading.Timer(rng.uniform(0.02, 0.2), server.process.kill).start()
        with pytest.raises(grpc.RpcError) as lost:
            while True:
                more = rng.choices(range(256), k=rng.randint(1, 20))
                call(server, "Append", name="log", tokens={"ids": more})
                acknowledged += more
        assert lost.value.code() == grpc.StatusCode.UNAVAILABLE
        server = launch.serve(model, context_dir=tmp_path)
        stored = tokens_of(server, "log")
        assert stored in (acknowledged, acknowledged + more)
        acknowledged = stored
    assert acknowledged


def test_names_never_become_paths_and_quotas_hold(launch, tiny, tmp_path):
    names = ["../escape", str(tmp_path / "absolute"), "..", "Zürich 🌲/a"]
    server = launch.serve(tiny(), context_dir=tmp_path / "contexts", max_contexts=len(names))
    for name in names:
        call(server, "Create", name=name, text="Hi")
    listed = server.stub.ListContexts(pb.ListContextsRequest()).contexts
    assert [context.name for context in listed] == sorted(names)
    assert [path.name for path in tmp_path.iterdir()] == ["contexts"]
    with pytest.raises(grpc.RpcError) as refusal:
        call(server, "Create", name="one more")
    assert refusal.value.code() == grpc.StatusCode.RESOURCE_EXHAUSTED


def test_from_the_terminal_and_over_http(launch, tiny):
    server = launch.serve(tiny())

    def context(*words, **flags):
        result = run("context", *words, server=server.address, **flags)
        assert result.returncode == 0, result.stderr
        return result.stdout

    context("create", "a", stdin="0123", raw=True)
    context("append", "a", prompt="456789", raw=True, expect_length=5)
    context("fork", "a", "b")
    context("erase", "b", 2, 4)
    context("truncate", "b", 7)
    assert context("show", "b", text=True) == "<s>034567"
    context("generate", "b", prompt="8", raw=True, max_tokens=3, ignore_eos=True, keep=True)
    context("replace", "a", "345", "")
    context("erase", "a", 1, 2, replacement="zero")
    assert context("show", "a", text=True) == "<s>zero126789"
    context("delete", "a")
    (listed,) = json.loads(context("list", json=True))["contexts"]
    assert (listed["name"], listed["length"]) == ("b", 11)

    body = {"seed": 1, "max_tokens": 5}
    continued = server.post("/v1/completions", context="b", prompt=QUESTION, **body).json()
    direct = server.post("/v1/completions", prompt=tokens_of(server, "b") + QUESTION, **body).json()
    assert continued["choices"] == direct["choices"]
    assert server.post("/v1/completions", context="a", prompt="Hi").status_code == 404


def test_the_http_routes(launch, tiny, tmp_path):
    server = launch.serve(tiny(), context_dir=tmp_path)
    name = "Zürich/append?"
    path = f"/v1/contexts/{quote(name, safe='')}"

    def text(path):
        ids = server.get(f"{path}?return_token_ids=true").json()["token_ids"]
        return server.post("/detokenize", tokens=ids).json()["prompt"]

    def refusal(response):
        return response.status_code, response.json()["error"]["param"]

    body = {"name": name, "prompt": "0" * 99, "ttl_seconds": 60, "attention": "dense"}
    made = server.post("/v1/contexts", **body).json()
    assert (made["name"], made["length"], made["attention"]) == (name, 100, "dense")
    assert made["expire_time"] > made["create_time"]
    assert server.post("/v1/contexts", **body).status_code == 409
    assert server.http.post(f"{server.url}{path}/save").json()["saved_bytes"] > 0
    assert server.get(path).json()["resident_tokens"] == 64
    assert server.post(f"{path}/truncate", length=2).json()["length"] == 2
    assert server.post(f"{path}/append", prompt=list(b"12345"), expected_length=2).ok
    assert server.post(f"{path}/fork", new_name="b").json()["name"] == "b"
    assert server.post(f"{path}/erase", begin=1, end=3).ok
    assert server.post(f"{path}/erase", text="34", replacement="é").ok
    assert (text(path), text("/v1/contexts/b")) == ("<s>2é5", "<s>012345")

    assert refusal(server.post(f"{path}/append", prompt="x", expected_length=1)) == (409, None)
    assert refusal(server.post(f"{path}/append", prompt=[320])) == (400, "prompt")
    assert refusal(server.post(f"{path}/erase", text="absent")) == (400, "text")
    assert refusal(server.post(f"{path}/erase", text="5", replacement=[320])) == (
        400,
        "replacement",
    )
    too_long = server.post(f"{path}/erase", text="5", replacement="5" * 5000)
    assert refusal(too_long) == (400, "replacement")
    assert refusal(server.post("/v1/contexts/b/rename")) == (404, None)
    assert server.http.delete(f"{server.url}{path}?expected_length=1").status_code == 409
    assert server.http.delete(server.url + path).json()["deleted"]
    assert refusal(server.get(path)) == (404, "name")

    system, user = ({"role": role, "content": "Hi"} for role in ("system", "user"))
    assert server.post("/v1/contexts", name="a", messages=[system]).ok
    assert [entry["name"] for entry in server.get("/v1/contexts").json()["data"]] == ["a", "b"]
    ask = {"seed": 1, "max_tokens": 9}
    continued = server.post("/v1/chat/completions", context="a", messages=[user], **ask).json()
    direct = server.post("/v1/chat/completions", messages=[system, user], **ask).json()
    assert continued["choices"] == direct["choices"]


def with_sentencepiece(folder):
    """A tokenizer that starts each text with a space, and falls back on bytes."""
    merges = [("▁", "t"), ("h", "e"), ("▁t", "he"), ("a", "t")]
    names = [f"<0x{byte:02X}>" for byte in range(256)] + ["<s>", "</s>", *"▁thea"]
    names += map("".join, merges)
    vocabulary = {name: id for id, name in enumerate(names)}
    tokenizer = Tokenizer(models.BPE(vocabulary, merges, byte_fallback=True))
    tokenizer.pre_tokenizer = pre_tokenizers.Metaspace(prepend_scheme="first", split=False)
    steps = [decoders.Replace("▁", " "), decoders.ByteFallback(), decoders.Fuse()]
    tokenizer.decoder = decoders.Sequence([*steps, decoders.Strip(" ", 1, 0)])
    tokenizer.add_special_tokens(["<s>", "</s>"])
    tokenizer.save(str(folder / "tokenizer.json"))


@pytest.mark.parametrize("kind", ["byte-level", "sentencepiece"])
def test_replacing_by_text_is_as_in_a_string(launch, tiny, tmp_path, kind):
    folder = shutil.copytree(tiny(), tmp_path / "model")
    if kind == "sentencepiece":
        with_sentencepiece(folder)
    judge = Tokenizer.from_file(str(folder / "tokenizer.json"))
    server = launch.serve(folder)
    rng = random.Random(0)

    def words(count):
        return "".join(rng.choices([" the", "at", "h", " ", "é", "🌲", "\n"], k=count))

    text = "#" + words(60)
    call(server, "Create", name="a", text=text)
    replaced = 0
    for _ in range(150):
        start = rng.randrange(1, len(text))
        old, new = text[start : start + rng.randint(1, 9)], words(rng.randint(0, 6))
        if text.find(old) != text.rfind(old):
            with pytest.raises(grpc.RpcError, match="more than once"):
                call(server, "Erase", name="a", text=old, new_text=new)
            continue
        call(server, "Erase", name="a", text=old, new_text=new)
        text, replaced = text.replace(old, new), replaced + 1
        assert judge.decode(tokens_of(server, "a")) == text
    assert replaced > 30
