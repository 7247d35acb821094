"""JSON files: a row a line, or an array of rows, whatever the name says.

PyArrow parses the wanted keys of a chunk at once. A chunk that it refuses, and chats, which have
no one schema, are parsed a row at a time. Both ways give the same rows.
"""

import json
import re
from collections.abc import Generator, Iterator
from contextlib import closing, suppress
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.json

from seqloom.errors import SeqloomError
from seqloom.sources import json_records as records
from seqloom.sources.assembly import RowFaults, add_faults, assemble
from seqloom.sources.blocks import BLOCK_BYTES, TOO_DEEP, BadRow, Block, Cells
from seqloom.sources.cells import TYPES, expected, is_list, utf8_fault
from seqloom.sources.files import File
from seqloom.sources.json_layout import first_state, json_chunks
from seqloom.sources.kept import keep_values, kind_of
from seqloom.sources.names import has_all, lacks_columns, positions, quoted
from seqloom.sources.options import Request
from seqloom.sources.scanning import Offsets, buffers_of, gather
from seqloom.sources.streams import HEAD_BYTES, Chunk, Piece, cut_pieces, cuts_after
from seqloom.sources.text_files import LINE_END
from seqloom.sources.values import HALF_PAIR, REFUSED_BY_ARROW, has_half_pair, load_json

_SEARCH_BYTES = 16 << 20  # how far into a file a wanted key may first appear
_SIMPLE = (pa.string(), pa.int64(), pa.float64(), pa.bool_())
_ARROW_TYPES = {TYPES[Cells.TEXT], *_SIMPLE, *map(pa.list_, _SIMPLE)}
_Parsed = tuple[dict[str, Any], RowFaults, Offsets]  # columns, their faults, each row's span
_SURROGATE = re.compile(rb"\\u[dD][89a-fA-F]")


class JsonReader:
    """Reads rows that are JSON objects. Keys that are not wanted may hold anything."""

    def __init__(self, file: File, request: Request) -> None:
        self._file, self._request = file, request
        self._state = first_state(file, request.options.encoding)
        sample = self._sample()
        self._columns = list(dict.fromkeys(key for row in sample for key in row))
        found = positions(file.name, self._columns, request) if sample else {}
        self._keys = {
            name: self._columns[found[name]] if name in found else name for name in request.wanted
        }
        cells = {name: [row.get(key) for row in sample] for name, key in self._keys.items()}
        self._kinds = {name: kind_of(values) for name, values in cells.items()}
        self._schema = self._arrow_schema(cells)

    def columns(self) -> list[str]:
        return self._columns

    def pieces(self, part_bytes: int) -> Iterator[Piece]:
        cuts = cuts_after(self._file, LINE_END, part_bytes) if self._state is None else ()
        return cut_pieces(self._file, self._request.options.encoding, cuts)

    def blocks(self, piece: Piece) -> Iterator[Block]:
        return map(self._block, self._chunks(piece, BLOCK_BYTES))

    def _sample(self) -> list[dict[str, Any]]:
        """Return the first rows; and more, up to a limit, while a required key has not come."""
        sample: list[dict[str, Any]] = []
        keys: set[str] = set()
        first_fault = None
        with closing(self._chunks(Piece(self._file), HEAD_BYTES)) as chunks:
            for chunk in chunks:
                rows, faults = _parse_rows(chunk)
                if faults and first_fault is None:
                    row = min(faults)
                    first_fault = BadRow(chunk.place(chunk.rows[row, 0]), *faults[row])
                sample += filter(None, rows)
                keys.update(*rows)
                if (sample and has_all(keys, self._request.required)) or chunk.end > _SEARCH_BYTES:
                    break
        if first_fault and not sample:
            raise SeqloomError(f"{first_fault} No row is readable: mend the file, or pass format=.")
        return sample

    def _chunks(self, piece: Piece, block_bytes: int) -> Generator[Chunk, None, None]:
        return json_chunks(piece, self._request.options.encoding, self._state, block_bytes)

    def _arrow_schema(self, cells: dict[str, list[Any]]) -> pa.Schema | None:
        types = {}
        for name, kind in self._request.wanted.items():
            seen = pa.null()
            with suppress(*REFUSED_BY_ARROW):
                seen = pa.array([cell for cell in cells[name] if cell is not None][:64]).type
            type_ = TYPES[kind] if kind is Cells.TEXT else seen
            if kind is Cells.OBJECT or type_ not in _ARROW_TYPES:
                return None
            if types.setdefault(self._keys[name], type_) != type_:
                return None
        return pa.schema(types)

    def _block(self, chunk: Chunk) -> Block:
        raw, faults, spans = self._by_arrow(chunk) or self._by_rows(chunk)
        block = assemble(
            raw, self._request, lambda row: chunk.place(spans[row, 0]), chunk.source_bytes, faults
        )
        block.blank_rows += len(chunk.rows) - len(spans)
        return block

    def _by_arrow(self, chunk: Chunk) -> _Parsed | None:
        kinds = records.classify(chunk.data, chunk.rows)
        spans = chunk.rows[kinds == records.OBJECT]
        if self._schema is None or not len(spans) or kinds.max() > records.BLANK:
            return None
        text = chunk.data if self._state is None else buffers_of(gather(chunk.data, spans))[1]
        try:
            table = pyarrow.json.read_json(
                pa.BufferReader(pa.py_buffer(text)),
                pyarrow.json.ReadOptions(use_threads=False, block_size=len(text) + 1),
                pyarrow.json.ParseOptions(self._schema, unexpected_field_behavior="ignore"),
            )
            raw = {name: table[key] for name, key in self._keys.items()}
            absent = np.logical_and.reduce([np.asarray(raw[name].is_null()) for name in raw])
            kept = [raw[name] for name, kind in self._request.wanted.items() if kind is Cells.PLAIN]
            for column in kept:
                column.validate(full=True)
        except pa.ArrowException:
            return None
        return None if absent.any() or any(map(_may_be_rounded, kept)) else (raw, {}, spans)

    def _by_rows(self, chunk: Chunk) -> _Parsed:
        rows, faults = _parse_rows(chunk)
        raw: dict[str, Any] = {
            name: [row.get(key) for row in rows] for name, key in self._keys.items()
        }
        keys = [self._keys[name] for name in self._request.required]
        for at, (row, (start, end)) in enumerate(zip(rows, chunk.rows.tolist(), strict=True)):
            if row and row.keys().isdisjoint(keys):
                faults[at] = lacks_columns(row, self._request)
            elif row:
                self._mend(raw, at, chunk.data[start:end].tobytes(), faults)
        for name, kind in self._request.wanted.items():
            if kind is Cells.PLAIN:
                raw[name], found = keep_values(raw[name], self._kinds[name])
                add_faults(faults, name, found)
        return raw, faults, chunk.rows

    def _mend(self, raw: dict[str, Any], row: int, text: bytes, faults: RowFaults) -> None:
        """Restore the spelling of a number that is wanted as text, and flag broken text."""
        not_utf8 = None if text.isascii() else utf8_fault(text)
        suspect = not_utf8 or _SURROGATE.search(text)
        for name, kind in self._request.wanted.items():
            if suspect and has_half_pair(raw[name][row]):
                faults.setdefault(row, (name, not_utf8 or HALF_PAIR))
                raw[name][row] = None
            elif kind is Cells.TEXT and type(raw[name][row]) in (int, float):
                spelled = json.loads(text.decode(errors="replace"), parse_int=str, parse_float=str)
                raw[name][row] = spelled[self._keys[name]]


def _parse_rows(chunk: Chunk) -> tuple[list[dict[str, Any]], RowFaults]:
    """Parse each row. Those that are blank or bad come out empty."""
    rows: list[dict[str, Any]] = []
    faults: RowFaults = {}
    kinds = records.classify(chunk.data, chunk.rows).tolist()
    for (start, end), kind in zip(chunk.rows.tolist(), kinds, strict=True):
        row = {}
        if kind == records.DEEP:
            faults[len(rows)] = None, TOO_DEEP
        elif kind != records.BLANK:
            row, cause = _parse_row(chunk.data[start:end].tobytes())
            if cause:
                faults[len(rows)] = None, cause
        rows.append(row)
    return rows, faults


def _parse_row(text: bytes) -> tuple[dict[str, Any], str | None]:
    try:
        row = load_json(text)
    except json.JSONDecodeError as error:
        near = quoted(error.doc[max(0, error.pos - 20) : error.pos + 20])
        problem = error.msg.removesuffix(" at").removesuffix(" starting")
        return {}, f"the row is not JSON ({problem} at character {error.pos + 1}, near {near})"
    except ValueError:
        return {}, "the row holds a number of thousands of digits"
    return (row, None) if isinstance(row, dict) else ({}, expected("a JSON object", row))


def _may_be_rounded(column: pa.ChunkedArray) -> bool:
    """Say whether a float may have been written as an integer with more digits than it holds."""
    numbers = pc.list_flatten(column) if is_list(column.type) else column
    return numbers.type == pa.float64() and bool(
        pc.any(pc.greater_equal(pc.abs(numbers), 2.0**53)).as_py()
    )
