"""transformers in float32, as the judge of log-probabilities."""

import numpy as np
import torch
from transformers import AttentionInterface, AutoModelForCausalLM

from support import retrieval
from support.checkpoints import CHOOSING_FAMILIES, random_ids

F32_TOLERANCE = 1e-3
# In log-probability, against float32, where the logits have a deviation of 2.
BF16_WORST, BF16_MEAN = 0.15, 0.02
INT8_MEDIAN = 0.1  # With int8 weights, tiny models measure 0.03 to 0.06.


class Reference:
    def __init__(self, folder, kind=AutoModelForCausalLM, **config):
        self.model = kind.from_pretrained(
            folder, dtype=torch.float32, attn_implementation="eager", **config
        ).requires_grad_(False)

    def logits(self, ids):
        """Row i is for the token after ids[i]."""
        return self.model(torch.tensor([ids]), use_cache=False).logits[0]

    def errors(self, answer):
        """How far off each of an answer's log-probabilities is, those of its prompt included."""
        (choice,) = answer.choices
        ids = [*answer.prompt_token_ids, *choice.token_ids]
        scored = [*answer.prompt_logprobs[1:], *choice.logprobs]
        assert [token.id for token in scored] == ids[1:]
        errors = []
        for token, row in zip(scored, self.logits(ids[:-1]).log_softmax(-1).numpy(), strict=True):
            errors += [given.logprob - row[given.id] for given in [token, *token.alternatives]]
            # The alternatives must also be the best. Values are compared, as near ties may swap.
            best = np.sort(row)[::-1]
            errors += [given.logprob - best[i] for i, given in enumerate(token.alternatives)]
        return np.abs(errors)


class RetrievalReference(Reference):
    """The same, with its attention replaced by the definition of retrieval."""

    def __init__(self, folder, *, retrieve, **flags):
        super().__init__(folder)
        theta = self.model.config.rope_parameters["rope_theta"]
        self.model.config.retrieval = retrieval.Settings(top_k=retrieve, rope_theta=theta, **flags)
        self.model.config._attn_implementation = "retrieval"

    def logits(self, ids):
        # The definition does its own rotating, and at position 0 transformers does none.
        tokens = torch.tensor([ids])
        return self.model(tokens, position_ids=torch.zeros_like(tokens), use_cache=False).logits[0]


def _attend_by_retrieval(layer, query, key, value, *_, **__):
    q, k, v = (x[0].double().numpy() for x in (query, key, value))
    groups = zip(np.split(q, len(k)), k, v, strict=True)
    heads = np.concatenate([retrieval.attend(*g, layer.config.retrieval)[0] for g in groups])
    return torch.from_numpy(heads).float().transpose(0, 1)[None], None


AttentionInterface.register("retrieval", _attend_by_retrieval)


def check_bf16(errors, family):
    """A tipped choice spoils a few rows, so families that choose are judged by the rest."""
    if family in CHOOSING_FAMILIES:
        assert np.median(errors) < BF16_MEAN
        assert np.quantile(errors, 0.85) < BF16_WORST
    else:
        assert errors.max() < BF16_WORST
        assert errors.mean() < BF16_MEAN


def scored_answer(server, length=150, max_tokens=20, below=256):
    """Scores a random prompt, which checks prefill, and a greedy answer, which checks decoding."""
    answer = server.generate(
        random_ids(length, below=below),
        temperature=0,
        max_tokens=max_tokens,
        ignore_eos=True,
        logprobs=3,
        prompt_logprobs=True,
    )
    assert len(answer.choices[0].token_ids) == max_tokens
    return answer
