"""Reads a whole source into plain Python, for the tests to compare."""

import json
from contextlib import contextmanager
from dataclasses import dataclass, field
from unittest.mock import patch

import pyarrow as pa
import pyarrow.csv
import pyarrow.parquet as pq

from seqloom.sources.blocks import Cells
from seqloom.sources.source import ReadOptions, open_source

TEXT, SENTENCES, IDS, OBJECT, PLAIN = Cells
TEXTS = [f"row {at} " + "é" * (at % 7) for at in range(300)]


@dataclass
class Read:
    columns: dict
    places: list = field(default_factory=list)
    bad: list = field(default_factory=list)
    blank_rows: int = 0
    empty_cells: int = 0
    source_bytes: int = 0
    parts: int = 0

    @property
    def lines(self):
        return [int(place.rpartition(" ")[2]) for place in self.places]

    @property
    def bad_lines(self):
        return [int(row.place.rpartition(" ")[2]) for row in self.bad]

    def __getitem__(self, name):
        return self.columns[name]


def read(source, wanted=None, *, part_bytes=1 << 30, optional=(), **options):
    """`wanted` maps names to kinds, or lists text columns; by default, the obvious one."""
    source = open_source(source, ReadOptions(**options))
    wanted = wanted or [source.obvious_column()]
    wanted = wanted if isinstance(wanted, dict) else dict.fromkeys(wanted, TEXT)
    return read_parts(source.parts(wanted, part_bytes, optional), wanted)


def read_parts(parts, wanted):
    result = Read({name: [] for name in wanted})
    for part in parts:
        result.parts += 1
        for block in part.blocks():
            for name, cells in block.columns.items():
                if not isinstance(cells, list):
                    cells.validate(full=True)
                result[name].extend(cells if isinstance(cells, list) else cells.to_pylist())
            result.places += map(block.place, range(len(block)))
            result.bad += block.bad
            result.blank_rows += block.blank_rows
            result.empty_cells += block.empty_cells
            result.source_bytes += block.source_bytes
    return result


def saved(folder, name, content):
    """Write text as it is, or bytes, and return the path."""
    path = folder / name
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_bytes(content.encode() if isinstance(content, str) else content)
    return path


@contextmanager
def blocks_of(size):
    """Make files come in chunks of `size` bytes."""
    with (
        patch("seqloom.sources.streams.BLOCK_BYTES", size),
        patch("seqloom.sources.opening.BLOCK_BYTES", size),
    ):
        yield


def as_file(format):
    """Return TEXTS, with row numbers where the format has columns, as a file's bytes."""
    table, sink = pa.table({"id": range(len(TEXTS)), "text": TEXTS}), pa.BufferOutputStream()
    if format == "parquet":
        pq.write_table(table, sink, row_group_size=40)
    elif format in ("feather", "arrow"):
        with (pa.ipc.new_stream if format == "arrow" else pa.ipc.new_file)(
            sink, table.schema
        ) as to:
            to.write_table(table, 40)
    elif format in ("csv", "tsv"):
        options = pyarrow.csv.WriteOptions(delimiter="," if format == "csv" else "\t")
        pyarrow.csv.write_csv(table, sink, options)
    elif format == "json":
        sink.write(json.dumps(table.to_pylist()).encode())
    else:
        lines = TEXTS if format == "txt" else map(json.dumps, table.to_pylist())
        sink.write("\n".join(lines).encode())
    return sink.getvalue().to_pybytes()
