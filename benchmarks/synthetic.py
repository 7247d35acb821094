"""Rows of random ids with lognormal lengths, for the paths whose speed the ids do not change."""

import numpy as np
import pyarrow as pa

import seqloom as sl

TOKENIZER = "FacebookAI/roberta-base"


def lognormal_lengths(count: int, seed: int = 0, longest: int = 2048, mu: float = 5) -> np.ndarray:
    """Return lengths with mu 5 and sigma 0.9, which average about 220."""
    lengths = np.random.default_rng(seed).lognormal(mu, 0.9, count)
    return lengths.clip(2, longest).astype(np.int64)


def random_lists(lengths: np.ndarray, seed: int = 0) -> pa.Array:
    """Return a row of ordinary ids for each length."""
    ids = np.random.default_rng(seed).integers(5, 50_000, lengths.sum(), np.int32)
    return pa.LargeListArray.from_arrays(np.append(0, lengths.cumsum()), ids)


def store_of(table: pa.Table, path: str) -> sl.Store:
    """Build a store on disk of a table whose columns are all ids."""
    return sl.build(table, path, TOKENIZER, ids=table.column_names, overwrite=True)
