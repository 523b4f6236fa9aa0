"""Writes a file whole or not at all."""

import fcntl
import os
import secrets
import shutil
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from errno import EACCES
from pathlib import Path
from typing import BinaryIO

_DRAFT = ".tilewright-{}.draft"


@contextmanager
def replacing(path: Path, *, durable: bool = True) -> Iterator[BinaryIO]:
    """Like `open(path, "wb")`, but the old content lasts until the new is complete, and on disk if `durable`.

    So a symbolic link is followed, an existing file keeps its permissions, and a pipe or a device is written to.
    """
    if path.exists() and not path.is_file():
        with path.open("wb") as file:
            yield file
        return
    path = Path(os.path.realpath(path))
    if path.exists() and not os.access(path, os.W_OK):
        raise PermissionError(EACCES, os.strerror(EACCES), str(path))
    _remove_abandoned_drafts(path.parent)
    draft = path.with_name(_DRAFT.format(secrets.token_hex(8)))
    try:
        with _open_draft(draft, mode=0o600 if path.exists() else 0o666) as file:
            with suppress(OSError):
                fcntl.flock(file, fcntl.LOCK_EX)
            _copy_permissions(path, file.fileno())
            yield file
            file.flush()
            if durable:
                os.fsync(file.fileno())
            if not draft.exists():
                # Any directory descriptor makes Python call linkat, which unlike link can follow this symbolic link.
                os.link(f"/proc/self/fd/{file.fileno()}", draft, src_dir_fd=file.fileno())
            draft.replace(path)
    finally:
        draft.unlink(missing_ok=True)


def _open_draft(draft: Path, mode: int) -> BinaryIO:
    """It has no name yet, where the file system allows that, and then vanishes if the process is killed."""
    if os.path.isdir("/proc/self/fd"):
        with suppress(OSError):
            return open(os.open(draft.parent, os.O_TMPFILE | os.O_WRONLY, mode), "wb")
    return open(os.open(draft, os.O_CREAT | os.O_EXCL | os.O_WRONLY, mode), "wb")


def _copy_permissions(path: Path, descriptor: int) -> None:
    with suppress(FileNotFoundError):
        old = path.stat()
        for owner, group in ((-1, old.st_gid), (old.st_uid, -1)):
            with suppress(OSError):  # Only root may give a file away.
                os.fchown(descriptor, owner, group)
        with suppress(PermissionError):  # Some file systems have no permissions.
            shutil.copystat(path, descriptor)  # type: ignore[arg-type]


def _remove_abandoned_drafts(folder: Path) -> None:
    """A writer locks its draft before the first byte, and the lock dies with it."""
    for draft in folder.glob(_DRAFT.format("*")):
        with suppress(OSError), draft.open("r+b") as file:
            if draft.stat().st_size:
                fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
                draft.unlink()
