"""Parses cells that hold a list as Python, JSON or NumPy prints it. Nothing is evaluated.

['a', "it's"]    ["a", "\\u00e9"]    ['a' 'b']    (1, 2)    [np.int64(1)]    array([1, 2])
"""

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from seqloom.compiled import helper, kernel
from seqloom.sources.scanning import (
    COMMA,
    QUOTE,
    SPACE,
    Bytes,
    Offsets,
    byte_codes,
    find,
    raw_buffers,
    skip_spaces,
)
from seqloom.sources.strings import FAILED, SMALL_U, byte_table, read_string

APOSTROPHE, OPEN, CLOSE, OPEN_ROUND, CLOSE_ROUND, SMALL_A = byte_codes(b"'[]()a")
# No x, since Arrow would read 0x1F as a number.
IN_WORD = byte_table(dict.fromkeys(b"0123456789+-._" + b"aefilnrstuy" + b"AEFILNRSTUY", 1), 0)
CALLS = np.frombuffer(
    b"array( tensor( np.str_( np.int64( np.int32( np.uint16( np.uint32( np.float64( np.float32( ",
    np.uint8,
)


@helper
def _past_call(data: Bytes, at: int, stop: int) -> int:
    """Step over one of CALLS, if it is at `at`."""
    if at == stop or data[at] < SMALL_A:
        return at
    end = at
    for letter in CALLS:
        if letter == SPACE:
            if end > at:
                return end
            end = at
        else:
            end = end + 1 if at <= end < stop and data[end] == letter else FAILED
    return at


@helper
def _item(data: Bytes, at: int, stop: int, quoted: bool, out: Bytes, size: int) -> tuple[int, int]:
    """Copy one string or bare word to out[size:]. Return its end, or FAILED, and the new size."""
    start = end = _past_call(data, at, stop)
    if quoted:
        quote = start + (start < stop and data[start] == SMALL_U)  # Python 2 printed u'a'
        if quote < stop and (data[quote] == QUOTE or data[quote] == APOSTROPHE):
            end, size = read_string(data, quote, stop, quoted, out, size)
    else:
        while end < stop and IN_WORD[data[end]]:
            out[size] = data[end]
            end, size = end + 1, size + 1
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
        at = find(data, at + 1, stop, (CLOSE_ROUND, OPEN))
        at = at if at < stop and data[at] == CLOSE_ROUND else stop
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
    offsets, data = raw_buffers(cells)
    size = int(offsets[-1] - offsets[0])
    # An item takes two bytes at least, with its separator.
    out, ends = pa.allocate_buffer(size), np.empty(size // 2 + 2, np.int64)
    rows, failed = np.empty(len(cells) + 1, np.int64), np.empty(len(cells), np.bool_)
    _parse(data, offsets, quoted, rows, ends, np.frombuffer(out, np.uint8), failed)
    count = int(rows[-1])
    buffers = [None, pa.py_buffer(ends[: count + 1].copy()), out]
    items = pa.Array.from_buffers(pa.large_string(), count, buffers)
    return pa.LargeListArray.from_arrays(rows, items), failed
