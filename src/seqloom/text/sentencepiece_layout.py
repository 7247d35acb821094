"""Framing, truncation and padding of a whole batch of ids at once."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from functools import lru_cache
from itertools import chain, pairwise
from typing import Any

import numpy as np
import orjson
from numpy.typing import NDArray
from tokenizers import Encoding

from seqloom.errors import SeqloomError

Integers = NDArray[np.int64]
Ids = NDArray[np.int32]


@dataclass(frozen=True)
class Layout:
    """What one call of a tokenizer asks of its rows."""

    post_processor: Any  # of the tokenizers library; it knows the frame
    add_special_tokens: bool
    truncation: str | None  # "longest_first", "only_first" or "only_second"
    truncation_side: str
    padding: str | None  # "longest" or "max_length"
    padding_side: str
    max_length: int
    pad_to_multiple_of: int | None
    stride: int
    pad_id: int
    pad_type_id: int
    pad_token: str

    def padded_width(self, longest: int) -> int:
        """Return the length that shorter rows are padded to, which is 0 for no padding."""
        width = {None: 0, "longest": longest, "max_length": self.max_length}[self.padding]
        return width + -width % (self.pad_to_multiple_of or 1)


@dataclass(frozen=True)
class Rows:
    """A batch as runs of tokens: each row is the same series of runs, of its own lengths.

    run      padding  [CLS]  text  [SEP]  pair  [SEP]  padding
    lengths  0        1      7     1      3     1      2
    """

    lengths: Integers  # (rows, runs)
    values: dict[str, list[int]]  # each column's value in each run
    content: list[Ids]  # the texts' ids, in order of row, then run

    def column(self, name: str, as_matrix: bool) -> Integers | list[list[int]]:
        """Return one column, such as "input_ids". Rows of unequal length are always lists."""
        flat = self._spread(self.values[name], np.int64)
        if name == "input_ids" and self.content:
            is_text = [not special for special in self.values["special_tokens_mask"]]
            flat[self._spread(is_text, np.bool_)] = np.concatenate(self.content)
        widths = self.widths()
        if len(set(widths)) <= 1:
            matrix = flat.reshape(len(widths), max(widths, default=0))
            return matrix if as_matrix else matrix.tolist()
        values = flat.tolist()
        return [values[start:end] for start, end in pairwise([0, *np.cumsum(widths).tolist()])]

    def widths(self) -> list[int]:
        """Return each row's length, padding included."""
        return list(self.lengths.sum(axis=1).tolist())

    def _spread(self, values: Sequence[int], dtype: type[np.generic]) -> NDArray[Any]:
        grid = np.empty(self.lengths.shape, dtype)
        grid[:] = values
        return grid.repeat(self.lengths.ravel())


def lay_out(sides: Sequence[Sequence[Ids]], layout: Layout) -> Rows:
    """Frame, cut and pad the ids of a batch's texts (one side) or of its pairs (two)."""
    frame = layout.post_processor.process(*_stand_ins(len(sides)), layout.add_special_tokens)
    special = [1, *frame.special_tokens_mask, 1]
    text_runs = [run for run, flag in enumerate(special) if not flag]
    sizes = np.array([[len(ids) for ids in side] for side in sides], np.int64)  # (sides, rows)
    if layout.truncation:
        sizes = _cut_sizes(sizes, layout, frame_size=len(frame) - len(sides))
        sides = [_cut(side, kept, layout) for side, kept in zip(sides, sizes, strict=True)]

    lengths = np.zeros((sizes.shape[1], len(special)), np.int64)
    lengths[:, 1:-1] = 1
    lengths[:, text_runs] = sizes.T
    if layout.padding:
        widths = lengths.sum(axis=1)
        missing = layout.padded_width(int(widths.max(initial=0))) - widths
        lengths[:, 0 if layout.padding_side == "left" else -1] = np.maximum(missing, 0)
    values = {
        "input_ids": [layout.pad_id, *frame.ids, layout.pad_id],
        "token_type_ids": [layout.pad_type_id, *frame.type_ids, layout.pad_type_id],
        "attention_mask": [0, *frame.attention_mask, 0],
        "special_tokens_mask": special,
    }
    return Rows(lengths, values, list(chain.from_iterable(zip(*sides, strict=True))))


def frame_mask(post_processor: Any, sizes: Sequence[int]) -> list[int]:
    """Return 1 for each token that frames texts of these sizes, and 0 for each of their own."""
    frame, remaining = post_processor.process(*_stand_ins(len(sizes))), iter(sizes)
    runs = ([1] if special else [0] * next(remaining) for special in frame.special_tokens_mask)
    return list(chain.from_iterable(runs))


def make_encoding(
    ids: list[int],
    tokens: list[str],
    offsets: list[tuple[int, int]],
    words: Iterable[int],
    type_id: int,
) -> Encoding:
    """Return one unframed text as the tokenizers library holds it."""
    state = {
        "ids": ids,
        "type_ids": [type_id] * len(ids),
        "tokens": tokens,
        "words": list(words),
        "offsets": offsets,
        "special_tokens_mask": [0] * len(ids),
        "attention_mask": [1] * len(ids),
        "overflowing": [],
        "sequence_ranges": {},
    }
    encoding = Encoding()
    encoding.__setstate__(orjson.dumps(state))  # the class has no other constructor
    return encoding


@lru_cache
def _stand_ins(sides: int) -> tuple[Encoding, Encoding | None]:
    """Return texts of one token, whose framing shows where each special token goes."""
    first, second = (make_encoding([0], [""], [(0, 0)], [0], side) for side in range(2))
    return first, second if sides == 2 else None


def _cut(side: Sequence[Ids], sizes: Integers, layout: Layout) -> list[Ids]:
    rows = zip(side, sizes.tolist(), strict=True)
    if layout.truncation_side == "left":
        return [ids[len(ids) - size :] for ids, size in rows]
    return [ids[:size] for ids, size in rows]


def _cut_sizes(sizes: Integers, layout: Layout, frame_size: int) -> Integers:
    """Return how many ids each text keeps, by the rules of the tokenizers library."""
    room = layout.max_length - frame_size
    if room < 0:
        raise SeqloomError(
            f"max_length={layout.max_length} cannot hold the {frame_size} special tokens of a "
            "row. Raise it, or pass add_special_tokens=False."
        )
    if room == 0 or (len(sizes) == 1 and layout.truncation != "only_second"):
        return np.minimum(sizes, room)
    if layout.truncation == "longest_first":
        short = np.minimum(sizes.min(axis=0), room // 2)
        long = np.minimum(sizes.max(axis=0), room - short)
        return np.where(sizes[0] > sizes[1], [long, short], [short, long])

    side = int(layout.truncation == "only_second")
    excess = np.maximum(sizes.sum(axis=0) - room, 0)
    available = sizes[side] if side < len(sizes) else 0
    if len(stuck := np.flatnonzero((excess > 0) & (excess >= available))):
        raise SeqloomError(
            f"Row {stuck[0]} does not fit max_length={layout.max_length} with "
            f'truncation="{layout.truncation}". Raise max_length, or pass truncation=True.'
        )
    return sizes - excess * (np.arange(len(sizes)) == side)[:, None]
