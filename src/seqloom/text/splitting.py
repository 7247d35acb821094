"""The reference routes of tokenizers that cannot be told which spellings to take whole."""

import re
from abc import ABC, abstractmethod
from collections.abc import Iterator
from functools import cached_property
from typing import Any

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from seqloom.errors import SeqloomError
from seqloom.text.encoded import Encoded, from_rows, joined, offsets_of, patched, taken
from seqloom.text.specials import Spellings, Whole, any_of, holding
from seqloom.threads import core_count


class SplittingReference(ABC):
    """Cuts a text at the spellings that are taken whole, and tokenizes each stretch alone."""

    def __init__(self, whole: dict[str, Whole]) -> None:
        self._whole = whole
        self._pattern = re.compile(any_of(whole) or "(?!)")

    @abstractmethod
    def _plain(self, texts: pa.Array) -> Encoded:
        """Return the ids of texts that hold no such spelling."""

    def encode(self, texts: pa.Array) -> Encoded:
        """Return the ids of `texts`."""
        mixed = holding(texts, self._whole)
        if not mixed.any():
            return self._plain(texts)
        rows = np.flatnonzero(mixed)
        parts = [list(self._parts(text)) for text in texts.take(rows).to_pylist()]
        flat = [part for row in parts for _, _, part in row]
        stretches = pa.array([part for part in flat if isinstance(part, str)], texts.type)
        tokens = [[part] for part in flat if isinstance(part, int)]
        is_token = np.array([isinstance(part, int) for part in flat])
        pieces = taken(joined([self._plain(stretches), from_rows(tokens)]), _merging(is_token))
        patch = Encoded(pieces.ids, pieces.offsets[offsets_of([len(row) for row in parts])])
        return taken(joined([self._plain(texts.filter(~mixed)), patch]), _merging(mixed))

    def _parts(self, text: str) -> Iterator[tuple[int, int, str | int]]:
        """Yield the start, the end, and the text or the id, of each part of `text`."""
        done = 0
        for match in self._pattern.finditer(text):
            token, (start, end) = self._whole[match[0]], match.span()
            if token.single_word and re.search(
                r"\w", text[start - 1 : start] + text[end : end + 1]
            ):
                continue
            stretch = text[done:start].rstrip() if token.lstrip else text[done:start]
            if stretch:
                yield done, done + len(stretch), stretch
            yield start, end, token.id
            done = end
            while token.rstrip and text[done : done + 1].isspace():
                done += 1
        if done < len(text):
            yield done, len(text), text[done:]


class SentencePieceReference(SplittingReference):
    """Gives the sentencepiece library's ids."""

    def __init__(self, processor: Any, spellings: Spellings, parse_specials: bool) -> None:
        super().__init__(spellings.whole(parse_specials))
        self._processor = processor
        # Text matches a special token that the model defines as a user's symbol.
        self._barred = [
            index
            for index in spellings.controls.values()
            if index < len(processor)
            and not (processor.is_control(index) or processor.is_unknown(index))
        ]

    def encode_with_offsets(self, texts: list[str]) -> tuple[Encoded, NDArray[np.int64]]:
        """Return the ids of `texts`, and each id's first and end character in its text."""
        rows: list[list[int]] = [[] for _ in texts]
        spans: list[tuple[int, int]] = []
        for ids, text in zip(rows, texts, strict=True):
            for start, end, part in self._parts(text):
                if isinstance(part, int):
                    ids.append(part)
                    spans.append((start, end))
                    continue
                found = self._blind.encode(part, return_type="offset_mapping")
                ids.extend(found["ids"])
                spans.extend((start + first, start + last) for first, last in found["offsets"])
        return from_rows(rows), np.array(spans, np.int64).reshape(-1, 2)

    def _plain(self, texts: pa.Array) -> Encoded:
        encoded = _run(self._processor, texts)
        rows = encoded.rows_with(np.isin(encoded.ids, self._barred)) if self._barred else []
        return patched(encoded, rows, _run(self._blind, texts.take(rows))) if len(rows) else encoded

    @cached_property
    def _blind(self) -> Any:
        """The processor in which no text matches a special token."""
        if not self._barred:
            return self._processor
        from sentencepiece import sentencepiece_model_pb2

        model = sentencepiece_model_pb2.ModelProto.FromString(
            self._processor.serialized_model_proto()
        )
        for index in self._barred:
            model.pieces[index].type = model.SentencePiece.CONTROL
        return type(self._processor)(model_proto=model.SerializeToString())


class PythonReference(SplittingReference):
    """Gives the ids of a transformers tokenizer that is written in Python, such as ByT5's."""

    def __init__(self, tokenizer: Any, spellings: Spellings, parse_specials: bool) -> None:
        super().__init__(spellings.markers)
        self._tokenizer = tokenizer
        self._barred = {} if parse_specials else spellings.controls
        self._unknown = spellings.unknown

    def encode_with_offsets(self, texts: list[str]) -> tuple[Encoded, NDArray[np.int64]]:
        """Refuse: such tokenizers do not say where an id came from."""
        raise SeqloomError(
            f"{type(self._tokenizer).__name__} does not say which characters a token came from, "
            "so no loss mask can be made. Use a tokenizer with a tokenizer.json or a .model file."
        )

    def _plain(self, texts: pa.Array) -> Encoded:
        spelled = holding(texts, self._barred)
        return from_rows(
            [
                self._literal(text) if literal else self._ids(text, split_special_tokens=False)
                for text, literal in zip(texts.to_pylist(), spelled, strict=True)
            ]
        )

    def _literal(self, text: str) -> list[int]:
        barred = {index: text for text, index in self._barred.items() if index != self._unknown}
        ids: list[int] = []
        for index in self._ids(text, split_special_tokens=True):
            if index in barred:  # the vocabulary itself matched it, so spell it out
                ids += [piece for letter in barred[index] for piece in self._ids(letter, True)]
            else:
                ids.append(index)
        return ids

    def _ids(self, text: str, split_special_tokens: bool) -> list[int]:
        tokens = self._tokenizer.tokenize(text, split_special_tokens=split_special_tokens)
        return list(self._tokenizer.convert_tokens_to_ids(tokens))


def _run(processor: Any, texts: pa.Array) -> Encoded:
    if not len(texts):
        return from_rows([])
    utf8 = texts.cast(pa.large_binary()).to_pylist()
    rows = processor.encode(utf8, return_type="numpy", num_threads=core_count())
    lengths = np.fromiter(map(len, rows), np.int64, len(rows))
    return Encoded(np.concatenate(rows).view(np.uint32), offsets_of(lengths))


def _merging(second: NDArray[np.bool_]) -> NDArray[np.int64]:
    """Return the order that puts back together the unflagged items and, after them, the flagged."""
    return np.where(second, np.count_nonzero(~second) + np.cumsum(second), np.cumsum(~second)) - 1
