"""Finds where the rows of JSON text begin and end, and how deep they go. It parses no value."""

import numpy as np

from seqloom.compiled import helper, kernel
from seqloom.sources.blocks import MAX_NESTING
from seqloom.sources.scanning import BACKSLASH, COMMA, QUOTE, Bytes, Offsets, find, skip_spaces

OPEN_LIST, CLOSE_LIST, OPEN_OBJECT, CLOSE_OBJECT = b"[]{}"
CUT_SHORT = -1

OBJECT, BLANK, OTHER, DEEP = range(4)  # what a row is
# Where the text stands between rows: objects that follow one another, or the items of one array.
BARE, BEFORE_ARRAY, BEFORE_ITEM, AFTER_ITEM, AFTER_ARRAY = range(5)


@helper
def _value_end(data: Bytes, at: int, stop: int) -> tuple[int, int]:
    """Return the end of the object, list or string at `at`, or CUT_SHORT, and its depth."""
    depth = deepest = 0
    while True:
        at = find(data, at, stop, (QUOTE, OPEN_LIST, CLOSE_LIST, OPEN_OBJECT, CLOSE_OBJECT))
        if at == stop:
            return CUT_SHORT, deepest
        if data[at] == QUOTE:
            at = find(data, at + 1, stop, (QUOTE, BACKSLASH))
            while at < stop and data[at] == BACKSLASH:
                at = find(data, at + 2, stop, (QUOTE, BACKSLASH))
        else:
            depth += 1 if data[at] == OPEN_LIST or data[at] == OPEN_OBJECT else -1
            deepest = depth if depth > deepest else deepest
        at += 1
        if depth <= 0 and at <= stop:
            return at, deepest


@kernel
def _classify(data: Bytes, spans: Offsets, kinds: Offsets) -> None:
    for row in range(len(spans)):
        stop = spans[row, 1]
        at = skip_spaces(data, spans[row, 0], stop)
        end, depth = _value_end(data, at, stop)
        whole = (
            end != CUT_SHORT and data[at] == OPEN_OBJECT and skip_spaces(data, end, stop) == stop
        )
        kinds[row] = (
            BLANK if at == stop else DEEP if depth > MAX_NESTING else OBJECT if whole else OTHER
        )


@kernel
def _find_items(data: Bytes, state: int, spans: Offsets) -> tuple[int, int, int, bool]:
    at = count = 0
    size = len(data)
    while True:
        at = skip_spaces(data, at, size)
        if at == size:
            break
        byte = data[at]
        if byte == OPEN_LIST and state == BEFORE_ARRAY:
            at, state = at + 1, BEFORE_ITEM
        elif byte == CLOSE_LIST and BEFORE_ITEM <= state <= AFTER_ITEM:
            at, state = at + 1, AFTER_ARRAY
        elif byte == COMMA and state == AFTER_ITEM:
            at, state = at + 1, BEFORE_ITEM
        elif state == BEFORE_ITEM or (state == BARE and byte == OPEN_OBJECT):
            if byte in (OPEN_OBJECT, OPEN_LIST, QUOTE):
                end = _value_end(data, at, size)[0]
            else:
                end = find(data, at, size, (COMMA, CLOSE_LIST))
            if end == at:
                return at, count, state, True
            if end == CUT_SHORT or (end == size and state != BARE and byte != OPEN_OBJECT):
                break
            spans[count, 0], spans[count, 1] = at, end
            at, count, state = end, count + 1, BARE if state == BARE else AFTER_ITEM
        else:
            return at, count, state, True
    return at, count, state, False


def classify(data: Bytes, spans: Offsets) -> Offsets:
    """Say of each span whether it is one OBJECT by its brackets, BLANK, too DEEP or OTHER."""
    kinds = np.empty(len(spans), np.int64)
    _classify(data, spans, kinds)
    return kinds


def find_items(data: Bytes, state: int) -> tuple[int, Offsets, int, bool]:
    """Find the whole rows of JSON that is not laid out a row a line, starting in `state`.

    Returns the bytes used, the rows' spans, the next state, and whether what follows is no JSON.
    """
    spans = np.empty((len(data) // 2 + 1, 2), np.int64)  # only the pages written take memory
    used, count, state, broken = _find_items(data, state, spans)
    return used, spans[:count].copy(), state, broken
