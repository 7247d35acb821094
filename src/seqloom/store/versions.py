"""How one path passes from a store to the next, without a gap and without harm to readers.

corpus.loom/
  manifest.json    names the current data folder, and is replaced in one step
  data-1f…/        the current files; each reader holds a shared lock on readers.lock
  data-9c…/        replaced, with its manifest as retired.json; the last reader deletes it
"""

import shutil
from contextlib import suppress
from pathlib import Path
from typing import BinaryIO

from seqloom.errors import SeqloomError
from seqloom.store.folder import TEMPORARY, Folder, RemoteFolder
from seqloom.store.locks import lock
from seqloom.store.manifest import DATA_FOLDER, MANIFEST, Manifest, decode_manifest

READERS = "readers.lock"
RETIRED = "retired.json"


def current_manifest(folder: Folder) -> Manifest:
    """Return the manifest of the store in `folder`, or say why there is none."""
    if (raw := folder.read(MANIFEST)) is not None:
        return decode_manifest(raw, f"{folder.place}/{MANIFEST}")
    try:
        names = list(folder.sizes())
    except NotADirectoryError:
        raise SeqloomError(
            f"{folder.place} is a file. A store is the folder `build` made."
        ) from None
    if any(map(DATA_FOLDER.fullmatch, names)):
        raise SeqloomError(
            f"{folder.place} has no {MANIFEST}: its build has not finished. Run the same build "
            "again to finish it."
        )
    cause = f"it has no {MANIFEST}" if names else "it does not exist or is empty"
    raise SeqloomError(f"{folder.place} is not a store: {cause}. Give the path that `build` wrote.")


def make_current(folder: Folder, manifest: Manifest) -> None:
    """Make `manifest` the store in `folder`, as its only writer."""
    if not isinstance(folder, RemoteFolder):  # whose readers have copies of their own
        with suppress(SeqloomError):
            old = current_manifest(folder)
            if old.data != manifest.data:
                folder.write(f"{old.data}/{RETIRED}", [old.encode()])
    folder.write(MANIFEST, [manifest.encode()])
    clear_up(folder, manifest)


def clear_up(folder: Folder, manifest: Manifest) -> None:
    """Delete what builds have left beside the current `manifest`, unless it is being read."""
    listed = {file.name.partition("/")[0] for file in (*manifest.shards, *manifest.files)}
    strays = folder.sizes(manifest.data).keys() - listed
    folder.remove([f"{manifest.data}/{name}" for name in strays])
    names = folder.sizes().keys() - {manifest.data}
    folder.remove([*filter(TEMPORARY.fullmatch, names)])
    for name in filter(DATA_FOLDER.fullmatch, names):
        if isinstance(folder, RemoteFolder):
            folder.remove([name])
        else:
            _remove_unread(folder.local / name)


def release(lease: BinaryIO, data: Path) -> None:
    """Give up a reader's lock, and delete its data folder if that has been replaced."""
    lease.close()
    with suppress(OSError, SeqloomError):
        if (data / RETIRED).exists():
            current = current_manifest(Folder(str(data.parent)))
            if current.data != data.name:
                _remove_unread(data)


def _remove_unread(data: Path) -> None:
    try:
        with (data / READERS).open("r+b") as lease:
            if not lock(lease, wait=False):
                return
            (data / READERS).unlink()  # from here on, no reader can get its lock
    except FileNotFoundError:
        pass
    except OSError:
        return
    shutil.rmtree(data, ignore_errors=True)
