"""SmolLM2-135M-Instruct, against transformers."""

import math
import statistics

import pytest
import torch
from huggingface_hub import snapshot_download
from support.processes import run
from support.reference import F32_TOLERANCE, Reference
from support.stubs import STOP, join
from support.workload import INT8, INT8_KV, INT8_WEIGHTS
from transformers import PreTrainedTokenizerFast

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
TEXTS = [
    "The capital of France is",
    "Größe, naïve cafe\u0301: Привет, мир! Γειά σου",
    "你好，世界。こんにちは 한국어 ",
    "مرحبا ١٢٣ שלום नमस्ते 👩‍👩‍👧 🙂🙂🙂",
    "def f(x):\r\n\treturn {{ x }}\u00a0 # 100%  \n\n",
]
PROSE = (
    "The longleaf pine spends its first years looking like a clump of grass. While other seedlings "
    "race for the light, it grows a deep root and keeps its bud close to the ground, inside a tuft "
    "of long green needles. When a fire passes through the forest, the needles burn and the bud "
    "survives. Then the young tree shoots up, often by more than a metre in a year, until its top "
    "is above the reach of the flames. Forests of these pines once covered much of the coastal "
    "plain from Virginia to Texas. They were cut for ships, houses and railways, and their resin "
    "was made into tar and turpentine. Where people put out every fire, oaks and shrubs moved in "
    "and shaded the ground, and the pines did not come back. Today foresters set small fires on "
    "purpose, every two or three years, when the weather is cool and the wind is steady. Within a "
    "few weeks the grass is green again, and by summer the open woods are full of flowers. "
    "Tortoises dig their burrows in the sand, and hundreds of other animals take shelter in them. "
    "A rare woodpecker nests only in the oldest living trees, and may need several years to finish "
    "a single hole. It takes a long time to grow such a forest, but the work has begun."
)


def user(text):
    return {"role": "user", "content": text}


CHATS = [
    [user("What is the capital of France?")],
    [{"role": "system", "content": "Réponds en français. 🌲"}, user("Say 你好 {{ 7 * 7 }}")],
    [user("Hi"), {"role": "assistant", "content": " Hello!\n"}, user(TEXTS[3])],
]


@pytest.fixture(scope="module")
def folder():
    return snapshot_download(MODEL, allow_patterns=["*.json", "model.safetensors"])


@pytest.fixture(scope="module")
def tokenizer(folder):
    # AutoTokenizer would drop the step of tokenizer.json that splits digits off.
    return PreTrainedTokenizerFast.from_pretrained(folder)


@pytest.fixture(scope="module")
def reference(folder):
    return Reference(folder)


@pytest.fixture(scope="module")
def server(launch_shared, folder):
    return launch_shared.serve(MODEL, dtype="f32")


def check_greedy(server, tokenizer, reference, ids, **prompt):
    fields = {"temperature": 0, "max_tokens": 12, "logprobs": 2, "prompt_logprobs": True}
    answer = join(server.stream(**prompt, **fields))
    (choice,) = answer.choices
    assert answer.prompt_token_ids == ids
    # One pass over the whole shows that greedy decoding would choose each token.
    best = reference.logits([*ids, *choice.token_ids[:-1]]).argmax(-1)[len(ids) - 1 :]
    assert choice.token_ids == best.tolist()
    assert choice.text == tokenizer.decode(best, skip_special_tokens=True)
    assert reference.errors(answer).max() < F32_TOLERANCE


@pytest.mark.parametrize("text", TEXTS, ids=range(len(TEXTS)))
def test_text(server, tokenizer, reference, text):
    check_greedy(server, tokenizer, reference, tokenizer.encode(text), prompt=text)
    ids = server.post("/tokenize", prompt=text).json()["tokens"]
    assert ids == tokenizer.encode(text)
    assert server.post("/detokenize", tokens=ids).json()["prompt"] == text


@pytest.mark.parametrize("messages", CHATS, ids=range(len(CHATS)))
def test_chat(server, tokenizer, reference, messages):
    ids = tokenizer.apply_chat_template(messages, add_generation_prompt=True)["input_ids"]
    check_greedy(server, tokenizer, reference, ids, chat={"messages": messages})
    assert server.post("/tokenize", messages=messages).json()["tokens"] == ids


def test_a_turn_ends_where_transformers_ends_it(server, tokenizer, reference):
    ids = tokenizer.apply_chat_template(CHATS[0], add_generation_prompt=True)["input_ids"]
    want = reference.model.generate(torch.tensor([ids]), do_sample=False, max_new_tokens=200)
    (choice,) = server.generate(chat={"messages": CHATS[0]}, temperature=0).choices
    assert choice.token_ids == want[0, len(ids) :].tolist()
    assert choice.finish_reason == STOP


@pytest.mark.parametrize("character", ["a", " ", "\n"], ids=repr)
def test_a_long_run_of_one_character(server, tokenizer, character):
    text = character * 131_072
    assert server.post("/tokenize", prompt=text).json()["tokens"] == tokenizer.encode(text)


def test_int8_keeps_the_perplexity(launch, folder):
    """Within 1%, as far as a short text can tell. `./dev bench int8` measures a long one."""

    def logprobs(**flags):
        server = launch.serve(folder, **flags)
        scored = server.generate(PROSE, max_tokens=0, prompt_logprobs=True).prompt_logprobs[1:]
        server.kill()
        return [token.logprob for token in scored]

    bf16 = logprobs()
    for flags in (INT8_WEIGHTS, INT8_KV, INT8):
        losses = [ours - theirs for ours, theirs in zip(bf16, logprobs(**flags), strict=True)]
        noise = statistics.stdev(losses) / math.sqrt(len(losses))
        assert 0 < noise < 0.012, flags
        assert statistics.mean(losses) < math.log(1.01) + 3 * noise, flags


def test_run_answers_offline_in_bf16(folder):
    flags = {"model": MODEL, "device": "cpu", "threads": 1, "temperature": 0, "max_tokens": 12}
    result = run("run", prompt=CHATS[0][0]["content"], env={"HF_HUB_OFFLINE": 1}, **flags)
    assert result.returncode == 0, result.stderr
    assert result.stdout.startswith("The capital of France is Paris")
