"""The disk cache: bytes stored under a key, shared between threads and processes.

An entry is one file, the SHA-256 of its content followed by that content. It is written under another name and then
renamed, so a reader sees all of it or none, and a damaged one counts as missing. The cache only saves time: when its
folder cannot be written, the work is simply done again. Past its limit, the entries used longest ago are deleted.
"""

import hashlib
import os
from collections.abc import Callable, Sequence
from contextlib import ExitStack, suppress
from functools import cache
from pathlib import Path

from filelock import FileLock

from tilewright.errors import ArgumentError
from tilewright.runtime.files import replacing

_PACKAGE = Path(__file__).parents[1]
_CHECKSUM_BYTES = hashlib.sha256().digest_size
_ENTRIES = "[0-9a-f]" * 2 + "/" + "[0-9a-f]" * 62  # The names that `_path` gives. The folder may hold other files.
_DEFAULT_MIB = 2048
_TRIMS_PER_FILL = 32
_enabled = os.environ.get("TILEWRIGHT_DISABLE_CACHE", "0").lower() in ("", "0", "false")


def enable_cache() -> None:
    """Read and write the disk cache. This is the default."""
    global _enabled
    _enabled = True


def disable_cache() -> None:
    """Build everything afresh, and store nothing on disk."""
    global _enabled
    _enabled = False


def is_cache_enabled() -> bool:
    return _enabled


def folder() -> Path:
    if chosen := os.environ.get("TILEWRIGHT_CACHE_DIR"):
        return Path(chosen).expanduser()
    return Path(os.environ.get("XDG_CACHE_HOME") or "~/.cache").expanduser() / "tilewright"


def limit() -> int:
    """The bytes that the cache is held to."""
    text = os.environ.get("TILEWRIGHT_CACHE_MIB") or str(_DEFAULT_MIB)
    if not text.isdecimal():
        raise ArgumentError(f"TILEWRIGHT_CACHE_MIB must be a whole number, not {text!r}")
    return int(text) << 20


def entries() -> dict[Path, os.stat_result]:
    found = {}
    for path in folder().glob(_ENTRIES):
        with suppress(OSError):
            found[path] = path.stat()
    return found


def trim(size: int) -> None:
    """Keeps the entries that were used last, as many as fit in `size` bytes."""
    for path, status in sorted(entries().items(), key=lambda entry: -entry[1].st_mtime_ns):
        size -= status.st_size
        if size < 0:
            path.unlink(missing_ok=True)
    for lock in folder().glob(_ENTRIES + ".lock"):  # A process that is killed leaves its own.
        _remove_lock(lock)


def _remove_lock(lock: Path) -> None:
    """If it is in use, the worst that follows is that an entry is built twice."""
    with suppress(OSError):
        lock.unlink()


@cache
def package_digest() -> str:
    """A hash of Tilewright's own source, so that no entry outlives the compiler that made it."""
    digest = hashlib.sha256()
    for parent, folders, files in os.walk(_PACKAGE):
        folders[:] = sorted(name for name in folders if name != "__pycache__")
        for name in sorted(files):
            if name.endswith((".py", ".h", ".cuh", ".cpp")):
                digest.update(Path(parent, name).read_bytes())
    return digest.hexdigest()


def _path(key: Sequence[str]) -> Path:
    name = hashlib.sha256("".join(f"{len(part)}:{part}" for part in key).encode(errors="surrogatepass")).hexdigest()
    return folder() / name[:2] / name[2:]


def load(key: Sequence[str]) -> bytes | None:
    if not _enabled:
        return None
    try:
        entry = _path(key).read_bytes()
    except OSError:
        return None
    with suppress(OSError):
        os.utime(_path(key))
    checksum, content = entry[:_CHECKSUM_BYTES], entry[_CHECKSUM_BYTES:]
    return content if hashlib.sha256(content).digest() == checksum else None


def store(key: Sequence[str], content: bytes) -> None:
    if not _enabled:
        return
    path = _path(key)
    with suppress(OSError):
        path.parent.mkdir(parents=True, exist_ok=True)
        with replacing(path, durable=False) as file:
            file.write(hashlib.sha256(content).digest() + content)
        # A trim reads the whole folder. The name draws a lot for one, so processes need share no running total.
        if int(path.name, 16) % (limit() // _TRIMS_PER_FILL + 1) <= len(content):
            trim(limit())


def cached(key: Sequence[str], build: Callable[[], bytes]) -> bytes:
    """The bytes stored under `key`, or else `build()`. Of all who want it at once, only one builds."""
    if not _enabled:
        return build()
    if (content := load(key)) is not None:
        return content
    with ExitStack() as stack:
        with suppress(OSError):
            stack.enter_context(FileLock(lock := _path(key).with_suffix(".lock")))
            stack.callback(_remove_lock, lock)
        if (content := load(key)) is None:
            content = build()
            store(key, content)
        return content
