"""Advisory locks on files, which the system releases when their holder dies."""

import errno
import os
import sys
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import BinaryIO

if sys.platform != "win32":
    import fcntl

_NO_LOCKS = (errno.ENOLCK, errno.ENOSYS, errno.ENOTSUP)


def lock(file: BinaryIO, *, shared: bool = False, wait: bool = True) -> bool:
    """Lock an open file until it is closed. Return False if it is busy or has been deleted.

    Where the file system has no locks, every caller gets one.
    """
    if sys.platform != "win32":
        mode = (fcntl.LOCK_SH if shared else fcntl.LOCK_EX) | (0 if wait else fcntl.LOCK_NB)
        try:
            fcntl.flock(file, mode)
        except BlockingIOError:
            return False
        except OSError as error:
            if error.errno not in _NO_LOCKS:
                raise
    try:
        return os.path.samestat(os.fstat(file.fileno()), os.stat(file.name))
    except FileNotFoundError:
        return False


@contextmanager
def only_writer(path: Path) -> Iterator[None]:
    """Wait for the lock file at `path`. It is removed afterwards, with folders made only for it."""
    made = [folder for folder in path.parents if not folder.exists()]
    while True:
        path.parent.mkdir(parents=True, exist_ok=True)
        try:
            file = path.open("ab")
        except FileNotFoundError:  # the last holder has just removed the empty folder
            if path.is_symlink():
                raise
            continue
        if lock(file):
            break
        file.close()
    try:
        with file:
            try:
                yield
            finally:
                with suppress(OSError):
                    if not path.stat().st_size:  # else it is someone's own file of that name
                        path.unlink()
                    if sys.platform != "win32":  # closing would leave it to forked children
                        fcntl.flock(file, fcntl.LOCK_UN)
    finally:
        with suppress(OSError):
            for folder in made:
                folder.rmdir()
