"""The sampler's contract in plain NumPy: it sorts, and works in float64."""

import numpy as np


def adjusted(logits, history=(), allowed=None, bias=None, **penalties):
    """Apply `allowed`, the bias and the penalties, rounding to the logits' type after each."""
    limit = np.finfo(logits.dtype).max

    def changed(values, new):  # a finite logit stays finite, and an infinite one stays as it is
        return np.where(np.isfinite(values), np.clip(new, -limit, limit), values).astype(
            limit.dtype
        )

    offsets = np.zeros(len(logits))
    offsets[list(bias or {})] = list((bias or {}).values())
    seen = np.array([token for token in history if 0 <= token < len(logits)], int)
    counts = np.bincount(seen, minlength=len(logits))
    repetition = penalties.get("repetition_penalty", 1.0)
    with np.errstate(all="ignore"):
        values = changed(logits, logits + offsets).astype(float)
        new = np.where(values > 0, values / repetition, values * repetition)
        new -= counts * penalties.get("frequency_penalty", 0) + penalties.get("presence_penalty", 0)
        values = changed(values, np.where(counts > 0, new, values)).astype(float)
    values[offsets == -np.inf] = -np.inf
    return values if allowed is None else np.where(allowed, values, -np.inf)


def filtered(values, temperature=1.0, top_k=0, top_p=1.0, min_p=0.0, slack=0.0):
    """Return the distances from the top over the temperature, and which tokens are kept.

    `slack` loosens (or, if negative, tightens) top-p and min-p by about a rounding error.
    """
    if temperature == 0:
        temperature, top_k = 1.0, 1
    if values.max() == np.inf:
        values = np.where(values == np.inf, 0, -np.inf)
    order = np.argsort(-values, kind="stable")
    order = order[values[order] > -np.inf][: top_k if top_k > 0 else None]
    with np.errstate(over="ignore"):
        scaled = (values - values.max()) / temperature
    if top_p < 1:
        mass = np.cumsum(np.exp(scaled[order]))
        order = order[: np.searchsorted(mass, (top_p + slack) * mass[-1]) + 1]
    if min_p > 0:
        order = order[scaled[order] >= min(np.log(min_p) * (1 + slack), 0)]
    kept = np.zeros(len(values), bool)
    kept[order] = True
    return scaled, kept


def log_softmax(values):
    if values.max() == np.inf:
        values = np.where(values == np.inf, 0, -np.inf)
    with np.errstate(over="ignore"):
        distances = values.astype(float) - values.max()
    return distances - np.log(np.exp(distances).sum())


def draw(scaled, u):
    """Return the first id at which the running mass passes u."""
    mass = np.cumsum(np.exp(scaled))
    return int(np.searchsorted(mass, u * mass[-1], side="right"))


def uniform(seed, stream, count):
    """Philox4x32-10, in Python's integers."""
    key = [seed % 2**32, seed >> 32]
    a, b, c, d = count % 2**32, count >> 32, stream % 2**32, stream >> 32
    for _ in range(10):
        (high_a, low_a), (high_c, low_c) = (
            divmod(a * 0xD2511F53, 2**32),
            divmod(c * 0xCD9E8D57, 2**32),
        )
        a, b, c, d = high_c ^ b ^ key[0], low_c, high_a ^ d ^ key[1], low_a
        key = [(key[0] + 0x9E3779B9) % 2**32, (key[1] + 0xBB67AE85) % 2**32]
    return ((a << 32 | b) >> 11) / 2**53
