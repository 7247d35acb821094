"""The reference route for tokenizers that the `tokenizers` library runs: the ids by definition."""

import os
import re
import uuid
from functools import cached_property
from itertools import pairwise
from typing import Any

import numpy as np
import orjson
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray
from tokenizers import AddedToken, Tokenizer

from seqloom.text.encoded import Encoded, from_rows, joined, patched
from seqloom.text.exact_copy import exact_model
from seqloom.text.specials import Spellings, Whole, any_of
from seqloom.threads import core_count, map_ahead

# A call takes a hundred times its text's memory, and is turned into arrays during the next.
_BYTES_A_CALL = 1 << 17
_IMPORTED_IN = os.getpid()


class Pipeline:
    """A tokenizer's steps round a model, without its truncation, padding and framing."""

    def __init__(self, backend: Any, model: Any, whole: dict[str, Whole]) -> None:
        self.tokenizer = Tokenizer(model)  # shares the model: no copy is made
        if backend.normalizer is not None:
            self.tokenizer.normalizer = backend.normalizer
        if backend.pre_tokenizer is not None:
            self.tokenizer.pre_tokenizer = backend.pre_tokenizer
        self.tokenizer.add_tokens([_added_token(text, token) for text, token in whole.items()])
        # A spelling that the model lacks got the next free id, and a marker stands for another.
        self.own_ids = {text: self.tokenizer.token_to_id(text) for text in whole}
        moved = {own: whole[text].id for text, own in self.own_ids.items() if own != whole[text].id}
        self._moved = np.array(sorted(moved.items()), np.uint32).reshape(-1, 2).T

    def run(self, texts: list[str], with_offsets: bool = False) -> list[Any]:
        """Return the library's encodings of `texts`."""
        # Told to stay parallel, the library would wait in a forked child for the parent's threads.
        if os.getpid() != _IMPORTED_IN and "TOKENIZERS_PARALLELISM" in os.environ:
            return [self.tokenizer.encode(text) for text in texts]
        run = self.tokenizer.encode_batch if with_offsets else self.tokenizer.encode_batch_fast
        return list(run(texts))

    def translated(self, encoded: Encoded) -> Encoded:
        """Turn this pipeline's own ids into the tokenizer's, in place."""
        own, real = self._moved
        if len(own):
            places = np.flatnonzero(np.isin(encoded.ids, own))
            encoded.ids[places] = real[np.searchsorted(own, encoded.ids[places])]
        return encoded


class FastReference:
    """Gives the ids of a `tokenizers.Tokenizer`, which it leaves as it is."""

    def __init__(
        self,
        backend: Any,
        spellings: Spellings,
        parse_specials: bool,
        also_whole: dict[str, Whole] | None = None,
    ) -> None:
        self._backend, self._spellings = backend, spellings
        self._whole = spellings.whole(parse_specials) | (also_whole or {})
        self._pipeline = Pipeline(backend, backend.model, self._whole)
        self._marker = re.compile(any_of(spellings.markers) or "(?!)")
        self._unknown = -1 if spellings.unknown is None else spellings.unknown
        # The model itself must not make these pieces, as T5's does from the text "</s>".
        self._barred = {} if parse_specials else dict(spellings.controls)
        self._barred.update({text: self._pipeline.own_ids[text] for text in spellings.markers})
        self._barred = {
            text: index
            for text, index in self._barred.items()
            if backend.model.token_to_id(text) == index
        }

    def encode(self, texts: pa.Array) -> Encoded:
        """Return the ids of `texts`."""
        if len(calls := _calls(texts)) < 2:
            return self._encode(texts)
        return joined(list(map_ahead(self._encode, calls, core_count(), core_count())))

    def encode_with_offsets(self, texts: list[str]) -> tuple[Encoded, NDArray[np.int64]]:
        """Return the ids of `texts`, and each id's first and end character in its text."""
        encodings = self._pipeline.run(texts, with_offsets=True)
        encoded = from_rows([encoding.ids for encoding in encodings])
        rows = self._trespassing(texts, encoded)
        encoded = self._pipeline.translated(encoded)
        if len(rows):
            again = self._blind.run([texts[row] for row in rows], with_offsets=True)
            patch = self._blind.translated(from_rows([encoding.ids for encoding in again]))
            encoded = patched(encoded, rows, patch)
            for row, encoding in zip(rows, again, strict=True):
                encodings[row] = encoding
        bounds = (bound for encoding in encodings for span in encoding.offsets for bound in span)
        return encoded, np.fromiter(bounds, np.int64, 2 * len(encoded.ids)).reshape(-1, 2)

    def _encode(self, array: pa.Array) -> Encoded:
        texts = array.to_pylist()
        encoded = from_rows([encoding.ids for encoding in self._pipeline.run(texts)])
        rows = self._trespassing(texts, encoded)
        encoded = self._pipeline.translated(encoded)
        if not len(rows):
            return encoded
        patch = from_rows([encoding.ids for encoding in self._blind.run([texts[r] for r in rows])])
        return patched(encoded, rows, self._blind.translated(patch))

    def _trespassing(self, texts: list[str], encoded: Encoded) -> NDArray[np.int64]:
        """Return the rows in which the model made a barred piece."""
        barred = {index: text for text, index in self._barred.items()}
        markers = self._spellings.markers
        # The unknown id rightly stands for rare characters, so it counts only if it is spelled.
        unknown = barred.get(self._unknown, "")
        rare = {self._unknown} if unknown and unknown not in markers else set()
        suspects = set(encoded.rows_with(np.isin(encoded.ids, list(barred.keys() - rare))).tolist())
        if rare:
            suspects.update(row for row, text in enumerate(texts) if unknown in text)

        def trespasses(row: int) -> bool:
            excused = () if unknown in texts[row] else rare
            made = sum(at in barred and at not in excused for at in encoded.row(row).tolist())
            return made > sum(text in self._barred for text in self._marker.findall(texts[row]))

        return np.array([row for row in sorted(suspects) if trespasses(row)], np.int64)

    @cached_property
    def _blind(self) -> Pipeline:
        """The pipeline on a copy of the model in which no text matches a barred piece."""
        model = orjson.loads(self._backend.model.__getstate__())
        hidden = {text: uuid.uuid4().hex for text in self._barred}
        if isinstance(model["vocab"], list):
            model["vocab"] = [(hidden.get(piece, piece), score) for piece, score in model["vocab"]]
        else:
            model["vocab"] = {hidden.get(text, text): at for text, at in model["vocab"].items()}
        if model.get("unk_token") in hidden:
            model["unk_token"] = hidden[model["unk_token"]]
        if "merges" in model:
            inner = model["continuing_subword_prefix"] or ""
            model["merges"] = [
                (left, right)
                for left, right in model["merges"]
                if hidden.keys().isdisjoint((left, right, left + right.removeprefix(inner)))
            ]
        return Pipeline(self._backend, exact_model(model), self._whole)


def _added_token(text: str, token: Whole) -> Any:
    return AddedToken(
        text,
        lstrip=token.lstrip,
        rstrip=token.rstrip,
        single_word=token.single_word,
        normalized=token.normalized,
    )


def _calls(texts: pa.Array) -> list[pa.Array]:
    ends = np.cumsum(pc.binary_length(texts).to_numpy())
    starts = np.flatnonzero(np.diff(ends // _BYTES_A_CALL, prepend=-1)).tolist()
    return [texts[start:end] for start, end in pairwise([*starts, len(texts)])]
