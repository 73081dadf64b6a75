"""Retrieval attention for one KV head, written for reading: the definition for the kernels."""

from dataclasses import dataclass

import numpy as np


@dataclass
class Settings:
    sinks: int  # the first tokens, always attended; a multiple of block in the product
    window: int  # the most recent tokens, always attended at their true distance
    block: int  # tokens in a block
    top_k: int  # blocks retrieved for each token
    selector: str = "representatives"  # or "bounds" or "sketch"
    representatives: int = 4  # keys that stand for a block, for each query head
    far_positions: str = "fixed"  # or "true" or "scaled"
    far_scale: int = 1
    skim_end: int = 0  # tokens before it are skimmed: they read only these two
    skim_window: int = 0
    skim_sinks: int = 0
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


def score_by_sketch(q, keys):
    """A block's best logit among 4-bit copies of its keys' slow channels, pooled by softmax."""
    d = q.shape[-1]
    slow = np.arange(d) % (d // 2) >= d // 2 * 5 / 8
    q, keys = q[:, slow], keys[..., slow]
    low = keys.min(1, keepdims=True)
    step = (keys - low).max((1, 2), keepdims=True) / 15
    # A code's distance from the middle meets a query that is rounded to 8 bits.
    unit = np.abs(q).max(-1, keepdims=True) / (127 if d == 64 else 91)
    spread = (np.round((keys - low) / step) - 7.5) * step
    logits = (low + 7.5 * step) @ q.T + spread @ (np.round(q / unit) * unit).T
    return softmax(logits.max(1).T / np.sqrt(d)).sum(0)


def far_positions(t, s):
    """Where a query at t stands for the keys outside its window, and where a key at t stands."""
    if s.far_positions == "fixed":
        return s.window - 1, 0 * t
    return t // s.far_scale + s.window - s.window // s.far_scale, t // s.far_scale


def attend(q, k, v, s):
    """q[heads, tokens, d], k[tokens, d] and v[tokens, d], none yet rotated.

    Returns the output[heads, tokens, d] and each token's retrieved blocks. Token t reads nothing
    after t, so the result cannot depend on how the tokens were cut into steps.
    """
    heads, tokens, d = q.shape
    rotated_k = rotate(k, np.arange(tokens), s.rope_theta)
    far_k = rotate(k, far_positions(np.arange(tokens), s)[1], s.rope_theta)
    importance = np.zeros((heads, tokens))
    out, retrieved = np.zeros_like(q), []
    for t in range(tokens):
        near_q = rotate(q[:, t], t, s.rope_theta)
        if t < s.skim_end:
            near = np.arange(max(0, t + 1 - s.skim_window), t + 1)
            sinks = np.arange(min(s.skim_sinks, near[0]))
            far_q = rotate(q[:, t], s.skim_window, s.rope_theta)
            logits = np.concatenate([far_q @ k[sinks].T, near_q @ rotated_k[near].T], -1)
            out[:, t] = softmax(logits / np.sqrt(d)) @ v[np.concatenate([sinks, near])]
            retrieved.append([])
            continue

        far_q = rotate(q[:, t], far_positions(t, s)[0], s.rope_theta)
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
            score = score_by_sketch if s.selector == "sketch" else score_by_bounds
            chosen = best(score(far_q, far_k[blocks]), s.top_k)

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
