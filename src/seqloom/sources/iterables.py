"""Iterables of dicts, and the Python values in them."""

from collections.abc import Collection, Iterable, Iterator, Mapping
from dataclasses import dataclass
from itertools import chain, islice
from typing import Any

import numpy as np

from seqloom.errors import SeqloomError
from seqloom.sources.assembly import RowFaults, assemble
from seqloom.sources.blocks import BLOCK_BYTES, TOO_DEEP, Block, Cells, Part
from seqloom.sources.cells import expected
from seqloom.sources.columnar_files import MAX_BLOCK_ROWS
from seqloom.sources.names import has_all, lacks_columns, obvious, positions
from seqloom.sources.options import ReadOptions, Request
from seqloom.sources.values import too_deep

_SEARCH_ROWS = 1000  # how far in a wanted key may first appear
_SIMPLE = {str, int, float, bool, type(None)}


@dataclass(frozen=True)
class ReadPart:
    """Blocks that have been read already."""

    held: list[Block]

    def blocks(self) -> Iterator[Block]:
        return iter(self.held)


class IterableSource:
    """The `Source` of an iterable of dicts. A bare string is a row whose one column is "text"."""

    size_bytes = None

    def __init__(self, rows: Iterable[Any]) -> None:
        self._rows = map(_own, rows)
        self._seen = list(islice(self._rows, 1))
        if not self._seen:
            raise SeqloomError("The source yields no rows. Has it been iterated over already?")
        if not isinstance(self._seen[0], dict):
            raise SeqloomError(
                f"The source, row 0: {expected('a dict', self._seen[0])}. Yield dicts."
            )

    def columns(self) -> list[str]:
        return list(map(str, self._keys()))

    def obvious_column(self) -> str:
        return obvious("The source", self.columns())

    def fingerprint(self) -> None:
        return None

    def parts(
        self, wanted: Mapping[str, Cells], part_bytes: int, optional: Collection[str] = ()
    ) -> Iterator[Part]:
        request = Request(ReadOptions(), dict(wanted), frozenset(optional))
        if not has_all(self.columns(), request.required):
            self._seen += islice(self._rows, _SEARCH_ROWS)
        found, keys = positions("The source", self.columns(), request), self._keys()
        keyed = {name: keys[found[name]] if name in found else name for name in wanted}
        return self._parts(request, keyed, part_bytes)

    def _keys(self) -> list[Any]:
        return list(
            dict.fromkeys(key for row in self._seen if isinstance(row, dict) for key in row)
        )

    def _parts(self, request: Request, keys: dict[str, Any], part_bytes: int) -> Iterator[Part]:
        held, size, first = [], 0, 0
        for rows, rows_size in _runs(chain(self._seen, self._rows), min(BLOCK_BYTES, part_bytes)):
            held.append(_block(rows, request, keys, first, rows_size))
            first, size = first + len(rows), size + rows_size
            if size >= part_bytes:
                yield ReadPart(held)
                held, size = [], 0
        if held:
            yield ReadPart(held)


def python_block(
    raw: dict[str, Any],
    request: Request,
    where: str,
    first_row: int,
    size: int,
    faults: RowFaults | None = None,
) -> Block:
    """Make a block of columns that may hold a caller's own objects."""
    faults = faults or {}
    for name, cells in raw.items():
        if isinstance(cells, list) and not set(map(type, cells)) <= _SIMPLE:
            as_json = request.wanted[name] is Cells.OBJECT
            for row, cell in enumerate(cells):
                if too_deep(cell):
                    faults[row], cells[row] = (name, TOO_DEEP), None
                elif as_json:
                    cells[row] = _with_lists(cell)
                elif hasattr(cell, "detach"):  # a torch tensor
                    cells[row] = cell.tolist()
    return assemble(raw, request, lambda row: f"{where}, row {first_row + row}", size, faults)


def rough_size(value: Any) -> int:
    """Return about how many bytes a value holds, without walking all of it."""
    if isinstance(value, str | bytes):
        return len(value) + 8
    if isinstance(value, list | tuple) and value and not isinstance(value[0], int | float):
        inner = (item.values() if isinstance(item, dict) else [item] for item in value)
        return sum(len(text) + 8 if isinstance(text, str) else 64 for text in chain(*inner))
    return (
        8 * len(value) + 8 if isinstance(value, list | tuple) else int(getattr(value, "nbytes", 8))
    )


def _own(row: Any) -> Any:
    """Copy a row, since a generator may go on to refill the same dict, list or array."""
    if isinstance(row, str):
        return {"text": row}
    if not isinstance(row, dict | Mapping):
        return row
    return {
        key: cell.copy() if isinstance(cell, list | np.ndarray) else cell
        for key, cell in row.items()
    }


def _runs(rows: Iterable[Any], limit: int) -> Iterator[tuple[list[Any], int]]:
    run, size = [], 0
    for row in rows:
        run.append(row)
        size += sum(map(rough_size, row.values())) if isinstance(row, dict) else 8
        if size >= limit or len(run) == MAX_BLOCK_ROWS:
            yield run, size
            run, size = [], 0
    if run:
        yield run, size


def _block(rows: list[Any], request: Request, keys: dict[str, Any], first: int, size: int) -> Block:
    faults: RowFaults = {}
    required = [keys[name] for name in request.required]
    for at, row in enumerate(rows):
        if not isinstance(row, dict):
            faults[at], rows[at] = (None, expected("a dict", row)), {}
        elif row and row.keys().isdisjoint(required):
            faults[at] = lacks_columns(row, request)
    raw = {name: [row.get(key) for row in rows] for name, key in keys.items()}
    return python_block(raw, request, "the source", first, size, faults)


def _with_lists(value: Any) -> Any:
    """Return `value` with lists for its tuples and arrays, as pandas gives lists from Parquet."""
    if isinstance(value, dict):
        return {key: _with_lists(item) for key, item in value.items()}
    if isinstance(value, np.ndarray | np.generic):
        return _with_lists(value.tolist())
    return list(map(_with_lists, value)) if isinstance(value, list | tuple) else value
