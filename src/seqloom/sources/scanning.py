"""Kernels over a file's bytes that several readers share. A line ends at LF, CRLF or CR."""

from typing import Any

import numpy as np
import pyarrow as pa
from llvmlite import ir
from numba.core import cgutils, types
from numba.extending import intrinsic
from numpy.typing import NDArray

from seqloom.compiled import helper, kernel

Bytes = NDArray[np.uint8]
Offsets = NDArray[np.int64]

LANES = 32


def byte_codes(letters: bytes) -> list[int]:
    """Return constants for kernels. Numba compiles a helper anew for each plain int it is given."""
    return list(np.array(list(letters), np.int64))


TAB, LF, CR, SPACE, QUOTE, COMMA, BACKSLASH = byte_codes(b'\t\n\r ",\\')
[ZERO] = byte_codes(b"\0")


def _address(context: Any, builder: Any, array_type: Any, array: Any, at: Any) -> Any:
    return builder.gep(context.make_array(array_type)(context, builder, array).data, [at])


def _first_match(context: Any, data: Any, at: Any, marks: Any) -> Any:
    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        start = _address(context, builder, data, *arguments[:2])
        lanes = builder.bitcast(start, ir.VectorType(ir.IntType(8), LANES).as_pointer())
        loaded = builder.load(lanes, align=1)
        zeros = ir.Constant(ir.VectorType(ir.IntType(32), LANES), None)
        hits = ir.Constant(ir.VectorType(ir.IntType(1), LANES), None)
        for index in range(len(marks)):
            mark = builder.trunc(builder.extract_value(arguments[2], index), ir.IntType(8))
            first = builder.insert_element(ir.Constant(loaded.type, None), mark, ir.IntType(32)(0))
            every = builder.shuffle_vector(first, first, zeros)
            hits = builder.or_(hits, builder.icmp_unsigned("==", loaded, every))
        lane = builder.cttz(builder.bitcast(hits, ir.IntType(LANES)), ir.IntType(1)(0))
        return builder.zext(lane, ir.IntType(64))

    return types.int64(data, types.int64, marks), generate


def _copy(context: Any, target: Any, to: Any, data: Any, at: Any, count: Any) -> Any:
    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        into = _address(context, builder, target, *arguments[:2])
        start = _address(context, builder, data, *arguments[2:4])
        cgutils.raw_memcpy(builder, into, start, arguments[4], 1)
        return builder.add(arguments[1], arguments[4])

    return types.int64(target, types.int64, data, types.int64, types.int64), generate


# The first of the LANES bytes from data[at] that is among `marks`, or LANES: one vector compare.
first_match = intrinsic(_first_match)
# copy(target, to, data, at, count) is memcpy, and returns to + count.
copy = intrinsic(_copy)


@helper
def find(data: Bytes, at: int, stop: int, marks: tuple[int, ...]) -> int:
    """Return the first position in [at, stop) whose byte is among `marks`, or `stop`."""
    while at < stop and at + LANES <= len(data):
        lane: int = first_match(data, at, marks)
        if lane < LANES:
            return at + lane if at + lane < stop else stop
        at += LANES
    while at < stop:
        for mark in marks:
            if data[at] == mark:
                return at
        at += 1
    return stop


@helper
def skip_spaces(data: Bytes, at: int, stop: int) -> int:
    """Return the first position in [at, stop) that is no ASCII white space, or `stop`."""
    while at < stop and (data[at] == SPACE or TAB <= data[at] <= CR):
        at += 1
    return at


@helper
def past_line_end(data: Bytes, end: int) -> int:
    """Return where the next line starts, given where this one's text ends."""
    if end + 1 < len(data) and data[end] == CR and data[end + 1] == LF:
        return end + 2
    return end + 1 if end < len(data) else end


@kernel
def count_line_ends(data: Bytes) -> int:
    """Count the line ends."""
    count = 0
    for start in range(0, len(data) - 1, 224):  # byte-wide sums and no branch: a vectorised loop
        run, some = data[start : start + 225], np.uint8(0)
        for at in range(len(run) - 1):
            some = np.uint8(some + ((run[at] == LF) | ((run[at] == CR) & (run[at + 1] != LF))))
        count += int(some)
    return count + (len(data) > 0 and (data[-1] == LF or data[-1] == CR))


@kernel
def _find_lines(data: Bytes, spans: Offsets) -> int:
    at = count = ZERO
    while at < len(data):
        end = find(data, at, len(data), (LF, CR))
        spans[count, 0] = at
        spans[count, 1] = at if skip_spaces(data, at, end) == end else end
        count += 1
        at = past_line_end(data, end)
    return count


def find_lines(data: Bytes) -> Offsets:
    """Return each line's (start, end), without its line end. A line of spaces comes out empty."""
    spans = np.empty((count_line_ends(data) + 1, 2), np.int64)
    return spans[: _find_lines(data, spans)]


@kernel
def _gather(data: Bytes, spans: Offsets, offsets: Offsets, out: Bytes) -> None:
    size = offsets[0] = ZERO
    for row in range(len(spans)):
        at, end = spans[row, 0], spans[row, 1]
        if end < 0:
            end = -end
            quote = find(data, at, end, (QUOTE,))
            while quote < end:
                size = copy(out, size, data, at, quote + 1 - at)
                at = quote + 2
                quote = find(data, at, end, (QUOTE,))
        size = copy(out, size, data, at, end - at)
        offsets[row + 1] = size


def gather(data: Bytes, spans: Offsets) -> pa.Array:
    """Copy each (start, end) of `data` into a large_binary array.

    A negated end marks a span whose quotes are all doubled; they are made single.
    """
    offsets = np.empty(len(spans) + 1, np.int64)
    out = pa.allocate_buffer(int(np.abs(spans[:, 1]).sum() - spans[:, 0].sum()))
    _gather(data, np.ascontiguousarray(spans), offsets, np.frombuffer(out, np.uint8))
    return pa.Array.from_buffers(pa.large_binary(), len(spans), [None, pa.py_buffer(offsets), out])


def raw_buffers(cells: pa.Array) -> tuple[Offsets, Bytes]:
    """Return read-only views of a large string or binary array's offsets, and of all its bytes."""
    _, offsets, data = cells.buffers()
    if len(cells) == 0:
        offsets = bytes(8 * (cells.offset + 1))
    return (
        np.frombuffer(memoryview(offsets).toreadonly(), np.int64, len(cells) + 1, 8 * cells.offset),
        np.frombuffer(memoryview(data or b"").toreadonly(), np.uint8),
    )
