"""What a vocabulary's pieces say about the text that they stand for."""

import re
import unicodedata
from collections.abc import Mapping
from functools import cache

import numpy as np
from numpy.typing import NDArray

# Thai and Lao, Myanmar, Khmer, kana, and Han: scripts that put no spaces between words.
_UNSPACED = re.compile(
    "[\u0e00-\u0eff\u1000-\u109f\u1780-\u17ff\u3040-\u30ff\u3400-\u9fff\uf900-\ufaff"
    "\uff66-\uff9d\U00020000-\U0003ffff]"
)
_BYTE_PIECE = re.compile("<0x([0-9A-F]{2})>")


@cache
def byte_level_alphabet() -> dict[str, int]:
    """Return the byte behind each character of a byte-level vocabulary.

    A visible byte is its own Latin-1 character, and the others take those from U+0100 on.
    """
    visible = [byte for byte in range(256) if chr(byte).isprintable() and byte != ord(" ")]
    others = sorted(set(range(256)) - set(visible))
    stand_ins = {chr(0x100 + step): byte for step, byte in enumerate(others)}
    return {chr(byte): byte for byte in visible} | stand_ins


def starts_of_words(vocab: Mapping[str, int], inner_mark: str) -> NDArray[np.bool_]:
    """Return, for each id, whether it begins a word. `inner_mark` is such as WordPiece's ##."""
    counts = {
        mark: sum(piece.startswith(mark) for piece in vocab) for mark in (inner_mark, "▁", "Ġ")
    }
    mark = max(counts, key=counts.__getitem__)
    starts = np.ones(max(vocab.values()) + 1, np.bool_)
    for piece, index in vocab.items():
        if piece.startswith(mark) == (mark == inner_mark):
            rest = piece.removeprefix(mark)
            starts[index] = _stands_alone(_byte_level_first(rest) if mark == "Ġ" else _first(rest))
    return starts


def _first(piece: str) -> str:
    byte = _BYTE_PIECE.fullmatch(piece)
    return _completed(bytes.fromhex(byte[1])) if byte else piece[:1]


def _byte_level_first(piece: str) -> str:
    alphabet = byte_level_alphabet()
    return _completed(bytes(alphabet.get(letter, 0xFF) for letter in piece[:4]))


def _completed(utf8: bytes) -> str:
    """Return the first character, or one near it where `utf8` holds only its opening bytes."""
    return (utf8 + b"\x81\x81\x81").decode(errors="replace")[0]


def _stands_alone(letter: str) -> bool:
    if not letter or letter.isspace():
        return True
    kind = unicodedata.category(letter)
    return kind.startswith("P") or (kind == "Lo" and bool(_UNSPACED.match(letter)))
