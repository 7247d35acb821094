"""Opens a file, local or remote, and unpacks it."""

import io
import lzma
import os
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import pyarrow as pa

from seqloom.errors import SeqloomError
from seqloom.sources.blocks import BLOCK_BYTES
from seqloom.sources.files import File, reading

HEAD_BYTES = 256 << 10  # what is read of a file to learn its layout

_SIGNATURES = {
    b"\x1f\x8b": "gzip",
    b"\x28\xb5\x2f\xfd": "zstd",
    b"\x50\x2a\x4d\x18": "zstd",
    b"\xfd7zXZ\x00": "xz",
}


@contextmanager
def open_raw(file: File) -> Iterator[tuple[Any, str | None]]:
    """Open a file as it is stored, and name its compression, which its first bytes state.

    Any failure while it is open becomes a refusal that names the file.
    """
    with reading(file.name), _open(file) as raw:
        if file.can_seek:
            if (os.fstat(raw.fileno()).st_size if file.is_local else raw.size) != file.size:
                raise changed(file)
            start = raw.read(6)
            raw.seek(0)
        else:
            start = raw.peek(6)
        yield (
            raw,
            next((name for sign, name in _SIGNATURES.items() if start.startswith(sign)), None),
        )


def compression_of(file: File) -> str | None:
    """Name a file's compression."""
    with open_raw(file) as (_, compression):
        return compression


def unpacked(raw: Any, compression: str | None) -> Any:
    """Return a reader of what `raw` holds."""
    if compression is None:
        return raw
    buffered = pa.input_stream(raw, compression=None, buffer_size=BLOCK_BYTES // 4)
    return (
        lzma.LZMAFile(buffered)
        if compression == "xz"
        else pa.CompressedInputStream(buffered, compression)
    )


def changed(file: File) -> SeqloomError:
    """Return the refusal of a file that is no longer what it was."""
    return SeqloomError(f"{file.name} changed while it was being read. Let its writer finish.")


def _open(file: File) -> Any:
    if file.is_local:
        return open(file.path, "rb")
    if file.can_seek:
        return file.system.open(file.path, "rb", block_size=HEAD_BYTES, cache_type="readahead")
    return io.BufferedReader(_Download(file.system.open(file.path, "rb", block_size=0)))


class _Download(io.RawIOBase):
    """A response's body as a raw stream, whose reads `io.BufferedReader` makes whole."""

    def __init__(self, body: Any) -> None:
        self._body, self._position = body, 0

    def readable(self) -> bool:
        return True

    def readinto(self, buffer: Any) -> int:
        data = self._body.read(len(buffer))
        buffer[: len(data)] = data
        self._position += len(data)
        return len(data)

    def tell(self) -> int:
        return self._position

    def close(self) -> None:
        self._body.close()
        super().close()
