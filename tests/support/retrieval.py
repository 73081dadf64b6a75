"""Retrieval attention for one KV head, written for reading: the definition for the kernels."""

from dataclasses import dataclass

import numpy as np


@dataclass
class Settings:
    sinks: int  # the first tokens, always attended; a multiple of block in the product
    window: int  # the most recent tokens, always attended at their true distance
    block: int  # tokens in a block
    top_k: int  # blocks retrieved for each token
    selector: str = "representatives"  # or "bounds"
    representatives: int = 4  # keys that stand for a block, for each query head
    far_positions: str = "fixed"  # or "true"
    rope_theta: float = 10000.0


def rotate(x, position, theta):
    """Half-split rotary embedding of x[..., d] at a position (or one position a row)."""
    half = x.shape[-1] // 2
    angle = np.multiply.outer(position, theta ** (-np.arange(half) / half))
    a, b = x[..., :half], x[..., half:]
    return np.concatenate(
        [a * np.cos(angle) - b * np.sin(angle), b * np.cos(angle) + a * np.sin(angle)], -1
    )


def softmax(x):
    e = np.exp(x - x.max(-1, keepdims=True))
    return e / e.sum(-1, keepdims=True)


def best(scores, count):
    """Indices of the highest scores, ascending. A tie goes to the lower index."""
    return np.sort(np.argsort(-scores, kind="stable")[:count])


def score_by_representatives(q, keys, importance, count):
    """InfLLM: for each head, a block stands as the keys that drew most attention in the window."""
    heads = range(len(q))
    return np.array(
        [
            sum(q[h] @ k[best(w[h], count)].sum(0) for h in heads)
            for k, w in zip(keys, importance, strict=True)
        ]
    )


def score_by_bounds(q, keys):
    """Quest: the best logit that a block's channel ranges allow, pooled over heads by softmax."""
    low, high = keys.min(1), keys.max(1)
    bound = np.maximum(q[:, None] * low, q[:, None] * high).sum(-1)
    return softmax(bound / np.sqrt(q.shape[-1])).sum(0)


def attend(q, k, v, s):
    """q[heads, tokens, d], k[tokens, d] and v[tokens, d], none yet rotated.

    Returns the output[heads, tokens, d] and each token's retrieved blocks. Token t reads nothing
    after t, so the result cannot depend on how the tokens were cut into steps.
    """
    heads, tokens, d = q.shape
    rotated_k = rotate(k, np.arange(tokens), s.rope_theta)
    far_k = k if s.far_positions == "fixed" else rotated_k
    importance = np.zeros((heads, tokens))
    out, retrieved = np.zeros_like(q), []
    for t in range(tokens):
        near_q = rotate(q[:, t], t, s.rope_theta)
        far_q = (
            rotate(q[:, t], s.window - 1, s.rope_theta) if s.far_positions == "fixed" else near_q
        )

        edge = max(0, t + 1 - s.window)  # tokens before it have left the window
        sealed = max(0, (t - s.window - s.sinks) // s.block)
        blocks = s.sinks + np.arange(sealed * s.block).reshape(sealed, s.block)
        if sealed <= s.top_k:
            chosen = np.arange(sealed)
        elif s.selector == "representatives":
            weights = [importance[:, b] for b in blocks]
            chosen = best(
                score_by_representatives(far_q, far_k[blocks], weights, s.representatives), s.top_k
            )
        else:
            chosen = best(score_by_bounds(far_q, far_k[blocks]), s.top_k)

        not_yet_sealed = np.arange(s.sinks + sealed * s.block, edge)
        far = np.concatenate(
            [np.arange(min(s.sinks, edge)), blocks[chosen].ravel(), not_yet_sealed]
        )
        near = np.arange(edge, t + 1)
        p = softmax(
            np.concatenate([far_q @ far_k[far].T, near_q @ rotated_k[near].T], -1) / np.sqrt(d)
        )
        out[:, t] = p @ v[np.concatenate([far, near])]
        importance[:, near] += p[:, len(far) :]
        retrieved.append(chosen)
    return out, retrieved
