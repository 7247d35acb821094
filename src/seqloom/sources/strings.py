"""Reads quoted strings with backslash escapes, as JSON and Python write them."""

import numpy as np

from seqloom.compiled import helper
from seqloom.sources.scanning import (
    BACKSLASH,
    ZERO,
    Bytes,
    Offsets,
    byte_codes,
    copy,
    find,
)

FAILED = -1
SMALL_U, BIG_U, SMALL_X = byte_codes(b"uUx")


def byte_table(values: dict[int, int], default: int) -> Offsets:
    """Return a kernel's look-up table, with an entry for each byte."""
    return np.array([values.get(byte, default) for byte in range(256)], np.int64)


_IN_JSON = dict(zip(b'\\"/bfnrt', b'\\"/\b\f\n\r\t', strict=True))
_IN_PYTHON = _IN_JSON | dict(zip(b"'av", b"'\a\v", strict=True))
ESCAPED = np.stack([byte_table(_IN_JSON, FAILED), byte_table(_IN_PYTHON, FAILED)])
HEX = byte_table({byte: int(chr(byte), 16) for byte in b"0123456789abcdefABCDEF"}, FAILED)


@helper
def _hex(data: Bytes, at: int, end: int, stop: int) -> int:
    if end > stop:
        return FAILED
    code = 0
    for index in range(at, end):
        if HEX[data[index]] == FAILED:
            return FAILED
        code = code * 16 + HEX[data[index]]
    return code


@helper
def _escape(data: Bytes, at: int, stop: int, python: bool) -> tuple[int, int]:
    """Read the escape whose letter is at `at`. Return its code point, or FAILED, and its end."""
    letter = data[at]
    digits = 4 * (letter == SMALL_U) + python * (2 * (letter == SMALL_X) + 8 * (letter == BIG_U))
    end = at + 1 + digits
    code = _hex(data, at + 1, end, stop) if digits else ESCAPED[np.int64(python), letter]
    if 0xD800 <= code < 0xDC00:  # JSON writes a code point past 0xFFFF as two halves
        low = _hex(data, end + 2, end + 6, stop)
        if 0xDC00 <= low < 0xE000 and data[end] == BACKSLASH and data[end + 1] == SMALL_U:
            return 0x10000 + ((code - 0xD800) << 10) + low - 0xDC00, end + 6
    return FAILED if (python and 0xD800 <= code < 0xE000) or code > 0x10FFFF else code, end


@helper
def read_string(
    data: Bytes, at: int, stop: int, python: bool, out: Bytes, size: int
) -> tuple[int, int]:
    """Copy the string whose quote is at `at` to out[size:]. Return its end or FAILED, and the size.

    No escape is shorter than its UTF-8. Half a surrogate pair fails if `python`; JSON allows one,
    and it comes out as bytes that are not UTF-8.
    """
    marks = (data[at] + ZERO, BACKSLASH)  # of one type
    at += 1
    while True:
        mark = find(data, at, stop, marks)
        if mark + 1 >= stop:  # a bracket, at least, must follow
            return FAILED, size
        size = copy(out, size, data, at, mark - at)
        if data[mark] != BACKSLASH:
            return mark + 1, size
        code, at = _escape(data, mark + 1, stop, python)
        if code == FAILED:
            return FAILED, size
        more = (code >= 0x80) + (code >= 0x800) + (code >= 0x10000)
        out[size] = (0xFF80 >> more) & 0xFF | code >> 6 * more if more else code
        for index in range(1, more + 1):
            out[size + index] = 0x80 | (code >> 6 * (more - index)) & 0x3F
        size += more + 1
