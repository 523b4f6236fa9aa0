"""The container: a safetensors file, whose metadata holds the manifest and whose tensors hold bytes."""

import hashlib
import json
import zlib
from collections.abc import Iterator, Mapping
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import contextmanager
from pathlib import Path
from typing import Any, TypeAlias

import safetensors
from torch import Tensor

from tilewright.errors import ArgumentError
from tilewright.runtime.files import replacing

Json: TypeAlias = Any
FORMAT = 2
CODE, STATE = "code/", "state/"
CHUNK_BYTES = 16 << 20
_NAMING_FIELDS = ("buffer", "cubin", "binary", "source")
_MARK = "tilewright_engine_format"


def _checksum(manifest: str, code: Mapping[str, bytes]) -> str:
    return hashlib.sha256(b"".join([manifest.encode(), *(code[name] for name in sorted(code))])).hexdigest()


@contextmanager
def _summing(state: Mapping[str, Tensor]) -> Iterator[dict[str, list[Future[int]]]]:
    """The CRC-32 of each chunk. zlib releases the GIL, so they are worked out side by side and in the background."""
    pool = ThreadPoolExecutor()
    try:
        yield {
            name: [pool.submit(zlib.crc32, chunk.numpy().data) for chunk in tensor.split(CHUNK_BYTES)]
            for name, tensor in state.items()
        }
    finally:
        pool.shutdown(cancel_futures=True)


def write(path: Path, manifest: Json, code: Mapping[str, bytes], state: Mapping[str, Tensor]) -> None:
    """The file appears whole or not at all. safetensors' own writer would leave a draft behind if it were killed."""
    with _summing(state) as sums:
        manifest = manifest | {"crc32": {name: [each.result() for each in chunks] for name, chunks in sums.items()}}
    text = json.dumps(manifest, separators=(",", ":"))
    header: Json = {"__metadata__": {_MARK: str(FORMAT), "manifest": text, "sha256": _checksum(text, code)}}
    contents: dict[str, bytes | memoryview] = {**code, **{name: tensor.numpy().data for name, tensor in state.items()}}
    end = 0
    for name, content in contents.items():
        header[name] = {"dtype": "U8", "shape": [len(content)], "data_offsets": [end, end := end + len(content)]}
    encoded = json.dumps(header, separators=(",", ":")).encode()
    try:
        with replacing(path) as file:
            file.writelines([len(encoded).to_bytes(8, "little"), encoded, *contents.values()])
    except OSError as error:
        raise ArgumentError(f"{path} cannot be written: {error.strerror}") from None


def is_container(path: Path) -> bool:
    """Whether it begins as a safetensors file does, and no text can: with its header's length, and then a brace."""
    if not path.is_file():
        return False
    with path.open("rb") as file:
        return file.read(9)[7:] == b"\0{"


@contextmanager
def read(path: Path) -> Iterator[tuple[Json, dict[str, bytes], dict[str, Tensor]]]:
    """The manifest, the code and the state. The tensors may lie in the file itself, so they must be copied.

    The state is checked meanwhile, so it may be used only once the context has been left.
    """
    if not path.is_file():
        raise ArgumentError(f"there is no file {path}")
    try:
        opened: Any = safetensors.safe_open(path, framework="pt")
    except (OSError, safetensors.SafetensorError) as error:
        raise ArgumentError(f"{path} is not a saved engine, or is cut short", note=str(error)) from None
    with opened as file:
        metadata, names = file.metadata() or {}, file.keys()
        if _MARK not in metadata:
            raise ArgumentError(f"{path} is a safetensors file, but not a saved engine")
        if metadata[_MARK] not in ("1", str(FORMAT)):
            message = f"{path} has format {metadata[_MARK]}, but this Tilewright reads only formats 1 to {FORMAT}"
            raise ArgumentError(message, help="upgrade Tilewright")
        code = {name: file.get_tensor(name).numpy().tobytes() for name in names if name.startswith(CODE)}
        if metadata.get("sha256") != _checksum(metadata.get("manifest", ""), code):
            raise ArgumentError(f"{path} is damaged: its plan and code do not match their checksum")
        state = {name: file.get_tensor(name) for name in names if name.startswith(STATE)}
        named: set[str] = set()

        def note(fields: dict[str, Any]) -> Json:
            named.update(fields[key] for key in _NAMING_FIELDS if key in fields)
            return fields

        manifest = json.loads(metadata["manifest"], object_hook=note)
        checksums = manifest.get("crc32", {})  # Format 1 has none, and names a buffer that is not stored.
        if missing := (named | checksums.keys()) - {"arena", *code, *state}:
            raise ArgumentError(f"{path} is damaged: it lacks `{min(missing)}`")
        with _summing({name: state[name] for name in checksums}) as sums:
            yield manifest, code, state
            for name, chunks in sums.items():
                if [each.result() for each in chunks] != checksums[name]:
                    raise ArgumentError(f"{path} is damaged: `{name}` does not match its checksum")
