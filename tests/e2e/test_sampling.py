"""Penalties, filters and the sampled distribution, against transformers' logits processors."""

from collections import Counter

import pytest
import torch
import transformers
from support.checkpoints import random_ids, random_model, save
from support.reference import Reference
from support.tokenizer import EOS

PROMPT = random_ids(40)


@pytest.fixture(scope="module")
def server(launch_shared, tiny):
    return launch_shared.serve(tiny(), dtype="f32", draft_nodes=8)


@pytest.fixture(scope="module")
def reference(tiny):
    return Reference(tiny())


def greedy(server, **fields):
    answer = server.generate(PROMPT, temperature=0, max_tokens=60, ignore_eos=True, **fields)
    return list(answer.choices[0].token_ids)


def test_repetition_penalty(server, reference):
    want = reference.model.generate(
        torch.tensor([PROMPT]), max_new_tokens=60, repetition_penalty=1.4, eos_token_id=None
    )
    assert greedy(server, repetition_penalty=1.4) == want[0, len(PROMPT) :].tolist()
    assert greedy(server, repetition_penalty=1.4) != greedy(server)


@pytest.mark.parametrize(("presence", "frequency"), [(1.5, 0), (0, 0.7), (-1, 0.25), (0, -2)])
def test_openai_penalties_and_bias(server, reference, presence, frequency):
    bias = {5: 4.0, 6: 5.0, greedy(server)[0]: -100.0}
    got = greedy(server, presence_penalty=presence, frequency_penalty=frequency, logit_bias=bias)
    assert got != greedy(server, logit_bias=bias)
    for step, logits in enumerate(reference.logits(PROMPT + got[:-1])[len(PROMPT) - 1 :]):
        for token, value in bias.items():
            logits[token] += value
        for token, count in Counter(got[:step]).items():
            logits[token] -= presence + frequency * count
        assert got[step] == logits.argmax()


def test_min_tokens_holds_back_the_end_token(server):
    (choice,) = server.generate(PROMPT, logit_bias={EOS: 100}, min_tokens=5).choices
    assert list(choice.token_ids).index(EOS) == 5


def chi_square_excess(counts, chances):
    """Pearson's statistic in deviations above its mean. Rare outcomes are pooled."""
    seen = torch.tensor([counts[token] for token in range(len(chances))], dtype=torch.float64)
    assert seen[chances == 0].sum() == 0, "a token that the filters exclude was drawn"
    expected = chances * seen.sum()
    common = expected >= 10
    seen, expected = (torch.cat([x[common], x[~common].sum()[None]]) for x in (seen, expected))
    freedom = (expected > 0).sum() - 1
    return (((seen - expected) ** 2 / expected).nansum() - freedom) / (2 * freedom) ** 0.5


@pytest.mark.parametrize(
    "fields",
    [
        {"temperature": 0.7},
        {"temperature": 1.0, "top_k": 12},
        {"temperature": 1.2, "top_p": 0.6},
        {"temperature": 1.5, "min_p": 0.2},
        {"temperature": 2.0, "top_k": 30, "top_p": 0.8, "min_p": 0.1},
    ],
    ids=str,
)
def test_the_distribution_of_a_token(server, reference, fields):
    warpers = {
        "temperature": transformers.TemperatureLogitsWarper,
        "top_k": transformers.TopKLogitsWarper,
        "top_p": transformers.TopPLogitsWarper,
        "min_p": transformers.MinPLogitsWarper,
    }
    logits = reference.logits(PROMPT)[-1:]
    for name, value in fields.items():
        logits = warpers[name](value)(None, logits)
    answers = [server.generate(PROMPT, n=128, max_tokens=1, seed=s, **fields) for s in range(24)]
    counts = Counter(choice.token_ids[0] for answer in answers for choice in answer.choices)
    assert chi_square_excess(counts, logits[0].softmax(-1)) < 4
    assert chi_square_excess(counts, (logits[0] * 1.6).softmax(-1)) > 4, "the test must have power"


@pytest.mark.parametrize("rule", ["coupled", "residual"])
def test_drafts_keep_the_distribution(launch, tiny, reference, tmp_path, rule):
    """Of the first two tokens together, since a draft can supply only the second."""
    drafter = random_model()
    drafter.lm_head.weight += 0.7 * random_model(seed=1).lm_head.weight
    flags = {"draft": save(drafter, tmp_path), "draft_nodes": 3, "verify": rule}
    server = launch.serve(tiny(), dtype="f32", **flags)
    answers = [server.generate([1], seed=seed, n=128, max_tokens=3, top_k=4) for seed in range(24)]
    accepted = sum(answer.usage.accepted_tokens for answer in answers) / (24 * 128)
    assert 0.1 < accepted < 0.95, "both outcomes must be common"

    def likeliest(ids):
        logits, tokens = reference.logits(ids)[-1].topk(4)
        return zip(tokens.tolist(), logits.softmax(-1), strict=True)

    joint = {(a, b): p * q for a, p in likeliest([1]) for b, q in likeliest([1, a])}
    pairs = [tuple(choice.token_ids[:2]) for answer in answers for choice in answer.choices]
    counts = Counter(map(list(joint).index, pairs))
    assert chi_square_excess(counts, torch.tensor(list(joint.values()))) < 4
