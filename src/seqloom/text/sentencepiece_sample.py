"""An even sample of a corpus of any size, in passages that sentencepiece's trainer takes."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

from seqloom.checks import one_of, whole_number
from seqloom.errors import SeqloomError
from seqloom.progress import progress
from seqloom.sources.blocks import Block, Cells
from seqloom.sources.source import Source

PASSAGE_BYTES = 4_000
_PART_BYTES = 8 << 20


@dataclass(frozen=True)
class Sample:
    """Passages of a corpus, in random order, and what they were drawn from."""

    texts: list[str]
    corpus_bytes: int
    skipped_rows: int


def sample_texts(
    source: Source, text: str | Sequence[str] | None, sample_bytes: int, seed: int, bad_rows: str
) -> Sample:
    """Read the `text` columns once, and keep about `sample_bytes` of them."""
    one_of("bad_rows", bad_rows, ("error", "skip"))
    reservoir = _Reservoir(
        whole_number("sample_bytes", sample_bytes), whole_number("seed", seed, least=0)
    )
    columns = [text] if isinstance(text, str) else list(text or [source.obvious_column()])
    corpus_bytes = skipped_rows = 0
    for block in _blocks(source, columns):
        if block.bad and bad_rows == "error":
            raise SeqloomError(
                f'{block.bad[0]}\nMend the row, or pass bad_rows="skip" to train without it.'
            )
        skipped_rows += len(block.bad)
        for column in columns:
            corpus_bytes += int(_sizes(block.columns[column]).sum())
            reservoir.add(_passages(block.columns[column]))
    if not (texts := reservoir.texts()):
        raise SeqloomError(
            f"The source holds no text in {', '.join(map(repr, columns))}. "
            "Pass a corpus, and name its column with text=."
        )
    return Sample(texts, corpus_bytes, skipped_rows)


class _Reservoir:
    """Gives each passage a random key, and keeps those of lowest key that fill the budget."""

    def __init__(self, budget_bytes: int, seed: int):
        self._budget_bytes, self._held_bytes = budget_bytes, 0
        self._random = np.random.default_rng(seed)
        self._highest_key = 1.0
        self._keys = [np.empty(0)]
        self._passages = [pa.array([], pa.large_string())]

    def add(self, passages: pa.Array) -> None:
        keys = self._random.random(len(passages))
        wanted = keys <= self._highest_key
        self._keys.append(keys[wanted])
        self._passages.append(passages.filter(wanted))
        self._held_bytes += int(_sizes(self._passages[-1]).sum())
        if self._held_bytes > 2 * self._budget_bytes:
            self._trim()

    def texts(self) -> list[str]:
        self._trim()
        return list(self._passages[0].to_pylist())

    def _trim(self) -> None:
        keys, passages = np.concatenate(self._keys), pa.concat_arrays(self._passages)
        order = np.argsort(keys)
        filled = np.searchsorted(np.cumsum(_sizes(passages)[order]), self._budget_bytes) + 1
        if filled <= len(order):
            self._highest_key = keys[order[filled - 1]]
        self._keys, self._passages = [keys[order[:filled]]], [passages.take(order[:filled])]
        self._held_bytes = int(_sizes(self._passages[0]).sum())


def _blocks(source: Source, columns: list[str]) -> Iterator[Block]:
    with progress("Reading", source.size_bytes) as advance:
        for part in source.parts(dict.fromkeys(columns, Cells.TEXT), _PART_BYTES):
            for block in part.blocks():
                yield block
                advance(block.source_bytes)


def _sizes(texts: pa.Array) -> NDArray[np.int64]:
    return np.asarray(pc.binary_length(texts), np.int64)


def _passages(texts: pa.Array) -> pa.Array:
    """Cut long texts up, since the trainer skips them, and leave blank ones out."""
    if (_sizes(texts) > PASSAGE_BYTES).any():
        cut = [part for text in texts.cast(pa.large_binary()).to_pylist() for part in _cut(text)]
        texts = pa.array(cut, pa.large_string())
    return texts.filter(pc.match_substring_regex(texts, r"\S"))


def _cut(text: bytes) -> Iterator[bytes]:
    start = 0
    while len(text) - start > PASSAGE_BYTES:
        limit = start + PASSAGE_BYTES
        gap = max(text.rfind(blank, start + PASSAGE_BYTES // 2, limit) for blank in (b" ", b"\n"))
        end = gap + 1 if gap >= 0 else limit
        while text[end] & 0xC0 == 0x80:  # inside a character
            end -= 1
        yield text[start:end]
        start = end
    yield text[start:]
