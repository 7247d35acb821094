"""Parses cells that hold a list as Python, JSON or NumPy prints it. Nothing is evaluated.

['a', "it's"]    ["a", "\\u00e9"]    ['a' 'b']    (1, 2)    [np.int64(1)]    array([1, 2])
"""

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from seqloom.compiled import helper, kernel
from seqloom.sources.scanning import (
    BACKSLASH,
    COMMA,
    QUOTE,
    Bytes,
    Offsets,
    buffers_of,
    copy,
    find,
    skip_spaces,
)

APOSTROPHE, OPEN, CLOSE, OPEN_ROUND, CLOSE_ROUND, SMALL_U, BIG_U, SMALL_X = b"'[]()uUx"
FAILED = -1


def _table(values: dict[int, int], default: int) -> Offsets:
    return np.array([values.get(byte, default) for byte in range(256)], np.int64)


_DIGITS = b"0123456789"
_LETTERS = bytes([*range(65, 91), *range(97, 123)])
ESCAPED = _table(dict(zip(b"\\'\"/abfnrtv", b"\\'\"/\a\b\f\n\r\t\v", strict=True)), FAILED)
HEX = _table({byte: int(chr(byte), 16) for byte in _DIGITS + b"abcdefABCDEF"}, FAILED)
IN_WORD = _table(dict.fromkeys(_DIGITS + _LETTERS + b"_.+-", 1), 0)


@helper
def _word_end(data: Bytes, at: int, stop: int) -> int:
    while at < stop and IN_WORD[data[at]]:
        at += 1
    return at


@helper
def _past_call(data: Bytes, at: int, stop: int) -> int:
    """Step over the start of `np.str_(` or `array(`, if one is at `at`."""
    end = _word_end(data, at, stop)
    return end + 1 if at < end < stop and data[end] == OPEN_ROUND else at


@helper
def _hex(data: Bytes, at: int, stop: int, digits: int) -> int:
    if at + digits > stop:
        return FAILED
    code = 0
    for index in range(at, at + digits):
        if HEX[data[index]] == FAILED:
            return FAILED
        code = code * 16 + HEX[data[index]]
    return code


@helper
def _escape(data: Bytes, at: int, stop: int) -> tuple[int, int]:
    """Read the escape whose letter is at `at`. Return its code point, or FAILED, and its end."""
    letter = data[at]
    digits = 2 if letter == SMALL_X else 4 if letter == SMALL_U else 8 if letter == BIG_U else 0
    code = _hex(data, at + 1, stop, digits) if digits else ESCAPED[letter]
    at += 1 + digits
    if 0xD800 <= code < 0xDC00:  # JSON writes a code point past 0xFFFF as two halves
        low = _hex(data, at + 2, stop, 4)
        if 0xDC00 <= low < 0xE000 and data[at] == BACKSLASH and data[at + 1] == SMALL_U:
            return 0x10000 + ((code - 0xD800) << 10) + low - 0xDC00, at + 6
    return FAILED if 0xD800 <= code < 0xE000 or code > 0x10FFFF else code, at


@helper
def _put_utf8(out: Bytes, size: int, code: int) -> int:
    more = (code >= 0x80) + (code >= 0x800) + (code >= 0x10000)
    out[size] = (0xFF80 >> more) & 0xFF | code >> 6 * more if more else code
    for index in range(1, more + 1):
        out[size + index] = 0x80 | (code >> 6 * (more - index)) & 0x3F
    return size + more + 1


@helper
def _string(data: Bytes, at: int, stop: int, out: Bytes, size: int) -> tuple[int, int]:
    """Copy the quoted string at `at` to out[size:]. Return its end, or FAILED, and the new size."""
    at += at < stop and data[at] == SMALL_U  # Python 2 printed u'a'
    if at == stop or (data[at] != QUOTE and data[at] != APOSTROPHE):
        return FAILED, size
    marks = (np.int64(data[at]), np.int64(BACKSLASH))
    at += 1
    while True:
        mark = find(data, at, stop, marks)
        if mark + 1 >= stop:
            return FAILED, size
        size = copy(out, size, data, at, mark - at)
        if data[mark] != BACKSLASH:
            return mark + 1, size
        code, at = _escape(data, mark + 1, stop)
        if code == FAILED:
            return FAILED, size
        size = _put_utf8(out, size, code)


@helper
def _item(data: Bytes, at: int, stop: int, quoted: bool, out: Bytes, size: int) -> tuple[int, int]:
    """Copy one string, or one bare word, as `_string` does."""
    start = _past_call(data, at, stop)
    if quoted:
        end, size = _string(data, start, stop, out, size)
    else:
        end = _word_end(data, start, stop)
        size = copy(out, size, data, start, end - start)
    if end <= start or end == stop or (start > at and data[end] != CLOSE_ROUND):
        return FAILED, size
    return end + (start > at), size


@helper
def _cell(
    data: Bytes, at: int, stop: int, quoted: bool, ends: Offsets, count: int, out: Bytes
) -> int:
    """Add one cell's items after the first `count`. Return the new count, or FAILED."""
    first = count
    start = _past_call(data, at, stop)
    called = start > at
    if start == stop or (data[start] != OPEN and data[start] != OPEN_ROUND):
        return FAILED
    closer = CLOSE if data[start] == OPEN else CLOSE_ROUND
    at = skip_spaces(data, start + 1, stop)
    commas = False
    while at < stop and data[at] != closer:
        end, ends[count + 1] = _item(data, at, stop, quoted, out, ends[count])
        if end == FAILED:
            return FAILED
        count += 1
        at = skip_spaces(data, end, stop)
        comma = at < stop and data[at] == COMMA
        commas = comma if count == first + 1 else commas
        if comma:
            at = skip_spaces(data, at + 1, stop)
        # Python would join the last two of ['a', 'b' 'c'], and NumPy would not.
        if at < stop and data[at] != closer and (at == end or comma != commas):
            return FAILED
    if called and at < stop:  # the rest of `array([1], dtype=int32)`
        at = find(data, at + 1, stop, (np.int64(CLOSE_ROUND), np.int64(OPEN)))
    return count if at < stop and skip_spaces(data, at + 1, stop) == stop else FAILED


@kernel
def _parse(
    data: Bytes,
    cells: Offsets,
    quoted: bool,
    rows: Offsets,
    ends: Offsets,
    out: Bytes,
    failed: NDArray[np.bool_],
) -> None:
    rows[0] = ends[0] = 0
    for row in range(len(failed)):
        stop = cells[row + 1]
        at = skip_spaces(data, cells[row], stop)
        count = _cell(data, at, stop, quoted, ends, rows[row], out) if at < stop else rows[row]
        failed[row] = count == FAILED
        rows[row + 1] = rows[row] if count == FAILED else count


def parse_lists(cells: pa.Array, quoted: bool) -> tuple[pa.Array, NDArray[np.bool_]]:
    """Parse large_string cells with no nulls into large_list<large_string>.

    The items are strings if `quoted`, else bare words such as numbers. Also returns which cells
    hold no such list; those, and blank cells, come out empty.
    """
    offsets, data = buffers_of(cells)
    size = int(offsets[-1] - offsets[0])
    # No escape is shorter than its UTF-8, and an item takes two bytes with its separator.
    out, ends = pa.allocate_buffer(size), np.empty(size // 2 + 2, np.int64)
    rows, failed = np.empty(len(cells) + 1, np.int64), np.empty(len(cells), np.bool_)
    _parse(data, offsets, quoted, rows, ends, np.frombuffer(out, np.uint8), failed)
    count = int(rows[-1])
    buffers = [None, pa.py_buffer(ends[: count + 1].copy()), out]
    items = pa.Array.from_buffers(pa.large_string(), count, buffers)
    return pa.LargeListArray.from_arrays(rows, items), failed
