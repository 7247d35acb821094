"""A state of format 1, as a release saved it. Every later release must resume it so."""

import numpy as np

import seqloom as sl

STATE = {
    "version": 1,
    "options": {
        "temperature": [0.7, 1.2],
        "top_k": 6,
        "top_p": 1.0,
        "min_p": 0.0,
        "repetition_penalty": 1.5,
        "frequency_penalty": 0.0,
        "presence_penalty": 0.0,
        "window": 3,
        "bias": {"2": 1.0},
    },
    "shared_key": 7,
    "opened": 2,
    "rows": 2,
    "streams": [[7, 0, 5, 0], [7, 1, 5, 0]],
    "history": [[2, 5, 5], [3, 3, 2]],
}


def test_a_saved_state_gives_the_tokens_that_followed_it():
    sampler, logits = sl.Sampler(), np.tile(np.arange(8, dtype=np.float32) / 4, (2, 1))
    sampler.load_state_dict(STATE)
    tokens = [sampler(logits).tolist() for _ in range(6)]
    assert tokens == [[5, 6], [7, 5], [3, 4], [2, 6], [6, 4], [7, 7]]
