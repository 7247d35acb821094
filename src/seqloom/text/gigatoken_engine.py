"""The engine that runs byte-level BPE in the gigatoken library."""

import unicodedata
from collections.abc import Collection
from importlib.util import find_spec
from typing import Any

import numpy as np
import orjson
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

from seqloom.text.cuts import is_byte_level, steps_of
from seqloom.text.encoded import Encoded, buffers_of
from seqloom.text.pieces import byte_level_alphabet
from seqloom.text.specials import Spellings, any_of, matching

_BYTES_A_LIFE = 1 << 27  # gigatoken never trims its cache, so it is made anew after this much text

# gigatoken knows Unicode 17 and tokenizers does not, so they split words differently at its new
# letters and digits. These ranges hold all of those, and no emoji.
_DISPUTED = (
    r"[\x{88f}\x{c5c}\x{cdc}\x{a7ce}-\x{a7f1}\x{10000}-\x{1cfff}\x{1e000}-\x{1efff}"
    r"\x{20000}-\x{3ffff}]"
)


class GigatokenEngine:
    """Encodes the texts that hold no added token and nothing on which the two libraries differ."""

    name = "gigatoken"

    def __init__(self, backend: Any, whole: Collection[str]) -> None:
        # gigatoken wants a piece for every byte. No text with a made-up one reaches it.
        alphabet, model = byte_level_alphabet(), backend.model
        missing = {piece: at for piece, at in alphabet.items() if model.token_to_id(piece) is None}
        model_json = model.__getstate__()
        if missing:
            free = max(backend.get_vocab(with_added_tokens=False).values()) + 1
            made_up = orjson.dumps({piece: free + step for step, piece in enumerate(missing)})
            model_json = model_json.replace(b'"vocab":{', b'"vocab":' + made_up[:-1] + b",", 1)
        parts = {"pre_tokenizer": backend.pre_tokenizer.__getstate__(), "model": model_json}
        self._json = orjson.dumps({name: orjson.Fragment(part) for name, part in parts.items()})
        self._missing_bytes = "|".join(rf"\x{byte:02x}" for byte in missing.values())
        self._avoided = "|".join(filter(None, [_DISPUTED, any_of(whole)]))
        self._composes = bool(steps_of(backend.normalizer))
        self._renew()

    def declines(self, texts: pa.Array, spelled: NDArray[np.bool_]) -> NDArray[np.bool_]:
        """Return, for each text, whether it must take another route."""
        declined = spelled | matching(texts, self._avoided)
        declined |= matching(texts.cast(pa.large_binary()), self._missing_bytes)
        if self._composes:
            rows = np.flatnonzero(pc.invert(pc.string_is_ascii(texts)))
            changed = [
                not unicodedata.is_normalized("NFC", t) for t in texts.take(rows).to_pylist()
            ]
            declined[rows[changed]] = True
        return declined

    def encode(self, texts: pa.Array) -> Encoded:
        """Return the ids of `texts`."""
        import awkward as ak

        if self._bytes_seen > _BYTES_A_LIFE:
            self._renew()
        bounds, text = buffers_of(texts)
        self._bytes_seen += len(text)
        letters = ak.contents.NumpyArray(text, parameters={"__array__": "char"})
        strings = ak.contents.ListOffsetArray(
            ak.index.Index64(bounds), letters, parameters={"__array__": "string"}
        )
        rows = self._tokenizer.encode_batch(ak.Array(strings)).layout
        return Encoded(rows.content.data, rows.offsets.data)

    def _renew(self) -> None:
        import gigatoken

        self._tokenizer, self._bytes_seen = gigatoken.Tokenizer.from_json(self._json), 0


def gigatoken_engine(
    backend: Any, spellings: Spellings, parse_specials: bool
) -> GigatokenEngine | None:
    """Return the engine for a `tokenizers.Tokenizer`, if it is of a kind shown to be exact."""
    model = backend.model
    if type(model).__name__ != "BPE" or model.dropout or model.byte_fallback:
        return None
    if model.continuing_subword_prefix or model.end_of_word_suffix:
        return None
    if any(step["type"] != "NFC" for step in steps_of(backend.normalizer)):
        return None
    if not is_byte_level(steps_of(backend.pre_tokenizer)) or find_spec("gigatoken") is None:
        return None
    try:
        return GigatokenEngine(backend, spellings.whole(parse_specials))
    except (ImportError, RuntimeError, ValueError):  # it refuses this vocabulary, or is broken
        return None
