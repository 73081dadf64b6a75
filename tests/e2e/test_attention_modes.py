"""Dense, retrieved and skimmed requests on one server, with contexts and chats."""

import bisect
import itertools
import json

import grpc
import pytest
from support.checkpoints import random_ids
from support.processes import run
from support.reference import F32_TOLERANCE, RetrievalReference
from support.stubs import pb, request
from support.workload import PLAIN, RETRIEVAL, all_at_once, bits, one_by_one, page_bytes

DENSE, RETRIEVE, SKIM = (f"ATTENTION_{mode}" for mode in ("DENSE", "RETRIEVAL", "SKIM"))
TAIL = 24
SKIMMING = RETRIEVAL | {"attention": "skim", "skim_window": 64, "skim_tail": TAIL, "far_scale": 3}
MIXED = SKIMMING | {"attention": "dense", "attention_modes": "retrieval,skim"}
DOCUMENT = random_ids(300)
QUESTION = random_ids(9, seed=1)
ASK = {"seed": 1, "max_tokens": 20, "ignore_eos": True, "logprobs": 2}


@pytest.fixture(scope="module")
def plain(launch_shared, tiny):
    return launch_shared.serve(tiny(), **MIXED, **PLAIN)


def create(server, name, **fields):
    return server.stub.CreateContext(pb.CreateContextRequest(name=name, **fields))


def ask(server, name, question=QUESTION, **fields):
    return server.generate(question, context={"name": name}, **ASK, **fields)


def test_a_batch_of_all_modes(launch, tiny, plain):
    requests = [
        request(DOCUMENT[:length] + QUESTION, attention=mode, n=2, **ASK)
        for mode in (DENSE, RETRIEVE, SKIM)
        for length in (10, 150, 157)
    ]
    expected = one_by_one(plain, requests)
    assert expected[1] != expected[4] != expected[7] != expected[1]
    pools = {"device_kv": 32 * page_bytes({}), "host_kv": 64 * page_bytes({})}
    server = launch.serve(tiny(), tp=2, draft_nodes=8, **MIXED, **pools)
    assert all_at_once(server, requests) == all_at_once(server, requests) == expected
    assert server.metric("kv_fetch_misses_total") > 0


def test_a_context_keeps_its_mode(launch, tiny, plain, tmp_path):
    folder, file = tmp_path / "contexts", tmp_path / "copy"
    expected = bits(plain.generate(DOCUMENT + QUESTION, attention=SKIM, **ASK))
    body = (len(DOCUMENT + QUESTION) - TAIL) // 16 * 16

    two = launch.serve(tiny(), tp=2, context_dir=folder, **MIXED)
    made = create(two, "a", tokens={"ids": DOCUMENT}, attention=SKIM)
    two.stub.SaveContext(pb.SaveContextRequest(name="a"))
    two.stub.ForkContext(pb.ForkContextRequest(name="a", new_name="fork"))
    assert run("context", "export", "a", file, server=two.address).returncode == 0
    two.kill()

    restarted, other = (
        launch.serve(tiny(), context_dir=folder, **MIXED),
        launch.serve(tiny(), **MIXED),
    )
    assert run("context", "import", "imported", file, server=other.address).returncode == 0
    for server, name in [(restarted, "fork"), (other, "imported")]:
        answer = ask(server, name)
        assert (bits(answer), answer.usage.cached_tokens) == (expected, body)
        assert server.stub.GetContext(pb.GetContextRequest(name=name)).attention == made.attention

    dense = ask(restarted, "a", attention=DENSE)
    assert (bits(dense), dense.usage.cached_tokens) == (
        bits(plain.generate(DOCUMENT + QUESTION, **ASK)),
        0,
    )


def test_saved_kv_serves_only_the_mode_that_it_was_read_in(launch, tiny, plain, tmp_path):
    server = launch.serve(tiny(), context_dir=tmp_path, **MIXED)
    create(server, "a", tokens={"ids": DOCUMENT})
    server.stub.SaveContext(pb.SaveContextRequest(name="a"))
    (file,) = tmp_path.rglob("*.kv")
    dense = file.read_bytes()
    server.stub.DeleteContext(pb.DeleteContextRequest(name="a"))
    create(server, "a", tokens={"ids": DOCUMENT}, attention=SKIM)
    server.kill()
    file.write_bytes(dense)  # As a save that outlasted the first context would.

    answer = ask(launch.serve(tiny(), context_dir=tmp_path, **MIXED), "a")
    assert "another attention" in answer.context.warnings[0]
    assert bits(answer) == bits(plain.generate(DOCUMENT + QUESTION, attention=SKIM, **ASK))


def test_a_kept_answer_is_skimmed_by_the_next_question(launch, tiny, plain):
    server = launch.serve(tiny(), **SKIMMING)
    create(server, "a", tokens={"ids": DOCUMENT})
    kept = server.generate(QUESTION, context={"name": "a", "keep": True}, **ASK)
    whole = [*DOCUMENT, *QUESTION, *kept.choices[0].token_ids, *QUESTION]
    assert bits(ask(server, "a")) == bits(plain.generate(whole, attention=SKIM, **ASK))


def test_a_chat_has_its_system_message_as_sinks_and_its_last_as_the_tail(launch, tiny):
    server = launch.serve(tiny(), dtype="f32", **SKIMMING)
    system, document, question = "Be brief. " * 5, "Some long text. " * 12, "What of it? " * 5
    opening = [{"role": "system", "content": system}, {"role": "user", "content": document}]
    last = [{"role": "user", "content": question}]
    answer = server.generate(chat={"messages": opening + last}, prompt_logprobs=True, **ASK)

    chat = pb.TokenizeRequest(chat={"messages": opening + last}, return_pieces=True)
    pieces = server.stub.Tokenize(chat).pieces
    ends = list(itertools.accumulate(map(len, pieces)))

    def start_of(text):
        """The token that holds its first character."""
        return bisect.bisect(ends, "".join(pieces).index(text))

    flags = {name: SKIMMING[name] for name in SKIMMING.keys() - {"attention", "skim_tail"}}
    reference = RetrievalReference(
        tiny(),
        selector="sketch",
        far_positions="scaled",
        skim_sinks=-(-start_of(document) // 16) * 16,
        skim_end=start_of(question) - 8,  # The role's tokens too.
        **flags,
    )
    assert reference.errors(answer).max() < F32_TOLERANCE

    create(server, "whole", chat={"messages": opening})
    create(server, "grown")
    server.stub.AppendContext(pb.AppendContextRequest(name="grown", chat={"messages": opening}))
    create(server, "edited", chat={"messages": [{"role": "system", "content": "@"}, opening[1]]})
    server.stub.EraseContext(pb.EraseContextRequest(name="edited", text="@", new_text=system))
    for name in ("whole", "grown", "edited"):
        in_context = server.generate(chat={"messages": last}, context={"name": name}, **ASK)
        assert bits(in_context)[1] == bits(answer)[1]


def test_a_mode_that_is_not_offered_names_the_flag(launch, tiny):
    server = launch.serve(tiny(), **RETRIEVAL)
    modes = server.stub.GetModel(pb.GetModelRequest()).attention_modes
    assert list(modes) == [request(attention=mode).attention for mode in (RETRIEVE, SKIM)]
    for refused in (
        lambda: server.generate(QUESTION, attention=DENSE),
        lambda: create(server, "a", text="Hi", attention=DENSE),
    ):
        with pytest.raises(grpc.RpcError, match=r"dense attention.*--attention-modes") as error:
            refused()
        assert error.value.code() == grpc.StatusCode.INVALID_ARGUMENT


def test_dense_requests_end_at_the_trained_length(launch, tiny):
    server = launch.serve(tiny(max_position_embeddings=256), max_context=512, **MIXED)
    with pytest.raises(grpc.RpcError, match=r"length is 256 tokens.*retrieval"):
        server.generate(DOCUMENT, **ASK)
    assert server.generate(DOCUMENT[:250], **ASK).usage.completion_tokens == 6
    assert server.generate(DOCUMENT, attention=RETRIEVE, **ASK).usage.completion_tokens == 20


def test_the_command_line_creates_a_context_in_a_mode(plain):
    words = ("context", "create", "by hand", "--raw", "--json")
    result = run(*words, prompt="Some text", attention="skim", server=plain.address)
    assert json.loads(result.stdout)["attention"] == SKIM
