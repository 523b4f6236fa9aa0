"""The buffers of a library's plans: where they lie in memory and in the file, and which can be replaced by name."""

import hashlib
import json
import zlib
from collections.abc import Hashable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from itertools import count
from pathlib import Path

import safetensors.torch
import torch
from torch import Tensor

from tilewright.executor.executable import Block
from tilewright.executor.library.signature import Axis, TensorInfo
from tilewright.executor.library.text import array, braced, encodable, string, table
from tilewright.executor.memory_plan import room_for
from tilewright.executor.saved.writer import SavedPlan, bytes_of
from tilewright.runtime.arguments import may_share_memory, span

CHUNK_BYTES = 2 << 20
MARK = "tilewright_library_weights"
_STORED_AS_IS = (
    torch.bool, torch.uint8, torch.int8, torch.int16, torch.int32, torch.int64, torch.float8_e4m3fn, torch.float8_e5m2,
    torch.float16, torch.bfloat16, torch.float32, torch.float64,
)  # fmt: skip
_Stretch = tuple[torch.device, int, int]  # The memory of a tensor: its address and its bytes.


@dataclass
class Buffer:
    """It has the `bytes` from the start of `tensor`. Each context has its own copy of one that `is_state`."""

    name: str
    tensor: Tensor
    bytes: int
    is_state: bool = False

    def stored(self) -> Tensor:
        """A tensor that is not row-major is stored flat, in the order of its memory."""
        tensor, content = self.tensor, bytes_of(self.tensor, self.bytes)
        content = content.view(tensor.dtype) if tensor.dtype in _STORED_AS_IS and self.bytes else content
        return content.view(tensor.shape) if tensor.is_contiguous() and content.numel() == tensor.numel() else content


def _stretch(tensor: Tensor) -> _Stretch:
    return tensor.device, tensor.data_ptr(), span(tensor.shape, tensor.stride()) * tensor.itemsize


def _overlapping(stretches: Sequence[_Stretch]) -> Iterator[_Stretch]:
    reaching: list[_Stretch] = []
    for each in sorted(stretches, key=lambda each: each[1]):
        reaching = [other for other in reaching if other[1] + other[2] > each[1]]
        yield from (x for other in reaching for x in (each, other))
        reaching.append(each)


class Weights:
    """`numbers` has the buffer of each block of the plans' state. `named` are the module's parameters and buffers.

    One that shares only a part of its memory with another cannot be replaced, since the other would not follow.
    Nor can one whose value the module's Python read.
    """

    def __init__(self, plans: Sequence[SavedPlan], named: Mapping[str, Tensor]) -> None:
        self.buffers, self.numbers = list[Buffer](), dict[Block, int]()
        names = {_stretch(tensor): name for name, tensor in reversed([*named.items()])}
        known, taken, stretches = dict[Hashable, int](), {"__metadata__"}, set[_Stretch]()
        for plan in plans:
            for block in plan.executable.state:
                tensor = plan.state[block]
                stretches.add(stretch := (tensor.device, tensor.data_ptr(), block.bytes))
                identity: Hashable = stretch
                if block in plan.constants:
                    identity = hashlib.sha256(bytes_of(tensor, block.bytes).numpy().data).digest()
                if identity not in known:
                    known[identity], name = len(self.buffers), encodable(names.get(stretch, f"constant {block.name}"))
                    taken.add(name := next(x for k in count() if (x := name + f" {k}" * bool(k)) not in taken))
                    self.buffers.append(Buffer(name, tensor, block.bytes))
                self.numbers[block] = known[identity]
                self.buffers[known[identity]].is_state |= block in plan.written
        specialised = [tensor for plan in plans for tensor in plan.specialised]
        named = {name: x for name, x in named.items() if not any(may_share_memory(x, each) for each in specialised)}
        whole = (stretches & known.keys()) - {*_overlapping([*stretches])}
        self._named = {name: (x, known[_stretch(x)]) for name, x in named.items() if _stretch(x) in whole}

    @property
    def infos(self) -> list[TensorInfo]:
        return [
            TensorInfo(name, x.dtype, tuple(Axis(n, n) for n in x.shape), self.buffers[number].is_state)
            for name, (x, number) in self._named.items()
        ]

    def write(self, path: Path) -> tuple[str, dict[str, object]]:
        """Writes the file. Gives the C tables that describe it, and the fields of the `tw_description`."""
        safetensors.torch.save_file({each.name: each.stored() for each in self.buffers}, path, {MARK: "1"})
        rows, shared, state = [], 0, 0
        for each in self.buffers:
            rows.append(braced(string(each.name), each.bytes, shared, state if each.is_state else "SHARED"))
            shared, state = shared + room_for(each.bytes), state + room_for(each.bytes) * each.is_state
        chunks = [*self._chunks(path)]
        weights = (braced(number, array("int64_t", x.stride())) for x, number in self._named.values())
        tables = table("tw_buffer", "buffers", rows), table("tw_chunk", "chunks", chunks)
        fields = {"buffers": "buffers", "buffer_count": len(rows), "chunks": "chunks", "chunk_count": len(chunks)}
        fields |= {"weights": "weights", "file_bytes": path.stat().st_size, "chunk_bytes": CHUNK_BYTES}
        fields |= {"weight_bytes": shared, "state_bytes": state}
        return "\n".join((*tables, table("tw_weight", "weights", weights))), fields

    def _chunks(self, path: Path) -> Iterator[str]:
        with path.open("rb") as file:
            header = json.loads(file.read(int.from_bytes(file.read(8), "little")))
            places = [header[each.name]["data_offsets"] for each in self.buffers]
            pieces = [(file.tell() + start, end - start, str(k)) for k, (start, end) in enumerate(places)]
            for start, size, buffer in sorted([(0, file.tell(), "HEADER"), *pieces]):
                file.seek(start)
                for offset in range(0, size, CHUNK_BYTES):
                    content = file.read(min(size - offset, CHUNK_BYTES))
                    yield braced(start + offset, len(content), hex(zlib.crc32(content)), buffer, offset)
