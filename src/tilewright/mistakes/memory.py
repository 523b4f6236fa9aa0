"""Shadow memory: an abstract value for each element on the chip, and what is known of the tensors.

As in MemorySanitizer, reading an undefined element is no mistake yet, since padding is often carried along and dropped.
The read gives a poisoned value, which is reported when it reaches a tensor.
"""

import math
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import torch

from tilewright.errors import Span, TilewrightError
from tilewright.ir.expr import Address, Buffer, Var
from tilewright.ir.program import Program
from tilewright.ir.stmt import Stmt, effects_of
from tilewright.ir.visit import subexpressions, walk
from tilewright.mistakes import values
from tilewright.mistakes.values import DEFINED, KNOWN, MAYBE, NEVER, OPAQUE, SURELY, SYMBOLIC, Array, Value

# The poison of an element, until a read gives it a number. Earlier reads get greater ones.
_UNWRITTEN = np.int32(2**30)
_AS_INTEGERS = {1: torch.uint8, 2: torch.int16, 4: torch.int32, 8: torch.int64}


class Mistake(TilewrightError):
    """Undefined behaviour. The checker turns it into a warning, or into the fault of a call."""

    is_fatal = False  # Whether no target runs a program that is sure to make it.


def first(mask: Array, *arrays: Array) -> list[Any]:
    """The entries of the arrays at the first place where `mask` holds."""
    mask, *others = np.broadcast_arrays(mask, *arrays)
    return [each.flat[mask.argmax()].item() for each in others]


def element_text(buffer: Buffer, indices: Sequence[Value], mask: Array) -> str:
    """Names the first element for which `mask` holds."""
    entries = (first(mask, index.bits, index.level) for index in indices)
    listed = ", ".join(str(bits) if level == KNOWN else "..." for bits, level in entries)
    return f"`{buffer.name}[{listed}]`" if indices else f"`{buffer.name}`"


def addressed(block: Sequence[Stmt]) -> set[Buffer]:
    """The buffers of a block whose addresses external code gets."""
    roots = (expr for stmt in walk(block) for expr in stmt.expressions if expr.buffers)
    return {node.buffer for node in subexpressions(*roots) if isinstance(node, Address)}


def readable_tensors(program: Program, given: Mapping[Buffer | Var, Any]) -> dict[Buffer, torch.Tensor]:
    """The tensors that stay as they are throughout the call."""
    body = [stmt for kernel in program.kernels for stmt in kernel.body]
    written = effects_of(body).writes | addressed(body)
    if any(buffer.absolute for buffer in written):
        return {}
    tensors = {buffer: given[buffer] for buffer in program.tensors if isinstance(given[buffer], torch.Tensor)}
    changing = {tensor.untyped_storage().data_ptr() for buffer, tensor in tensors.items() if buffer in written}
    return {
        buffer: tensor.detach()
        for buffer, tensor in tensors.items()
        if tensor.untyped_storage().data_ptr() not in changing and tensor.numel()
        if tensor.dim() == len(buffer.shape) and buffer.unpacked is None and tensor.dtype == buffer.dtype.as_torch()
    }


def tensor_element(buffer: Buffer, tensor: torch.Tensor | None, indices: Sequence[Value], exists: Array) -> Value:
    """A load from global memory. `tensor` is None if its contents are unknown."""
    found = values.applied(f"{buffer.name}[]", buffer.dtype, values.UNKNOWN, *indices)
    if not buffer.dtype.is_float:  # Floats stay opaque, for a tensor may hold one value in many places.
        found = found._replace(level=np.min(np.broadcast_arrays(SYMBOLIC, *(each.level for each in indices)), 0))
    if tensor is not None and (exists == SURELY).any():
        raw = tensor.view(_AS_INTEGERS[tensor.element_size()]).numpy()
        at = tuple(np.clip(index.bits, 0, size - 1) for index, size in zip(indices, raw.shape, strict=True))
        loaded = torch.from_numpy(np.array(raw[at])).view(tensor.dtype)
        bits = loaded.double().numpy().view(np.int64) if buffer.dtype.is_float else loaded.long().numpy()
        found = values.where(exists == SURELY, Value(bits, KNOWN), found)
    return values.where(exists == NEVER, Value(np.int64(0), KNOWN), found)


class Shadow:
    """The on-chip buffers of one block. Each is flat, and an `offset` is only valid where an element surely exists."""

    def __init__(self, foreign: frozenset[Buffer]) -> None:
        """Nothing is ever known of the `foreign` buffers, which change behind the interpreter's back."""
        self.foreign = foreign
        self.cells: dict[Buffer, Value] = {}
        self._reads: dict[tuple[object, ...], tuple[Array, Mistake]] = {}

    def __getitem__(self, buffer: Buffer) -> Value:
        if buffer not in self.cells:
            self.allocate(buffer, math.prod(buffer.sizes), DEFINED if buffer in self.foreign else _UNWRITTEN)
        return self.cells[buffer]

    def allocate(self, buffer: Buffer, count: int, poison: Array = DEFINED) -> None:
        self.cells[buffer] = values.UNKNOWN._replace(poison=poison).map(lambda each: np.full(max(count, 1), each))

    def is_blank(self, buffer: Buffer) -> bool:
        return bool((self[buffer].poison == _UNWRITTEN).all())

    def count_undefined(self, buffer: Buffer) -> int:
        return int(np.count_nonzero(self[buffer].poison))

    def forget(self, buffer: Buffer) -> None:
        """Anything may have been written to any element."""
        self[buffer].level[:] = OPAQUE
        self[buffer].poison[:] = DEFINED

    def poison_for(self, key: tuple[object, ...], mistake: Mistake) -> Array:
        return self._reads.setdefault(key, (_UNWRITTEN - np.int32(1 + len(self._reads)), mistake))[0]

    def note_store(self, buffer: Buffer, span: Span | None) -> None:
        """An update, such as `+=`, of a tile that has no first value at all cannot be meant as padding."""
        if (read := self._reads.get(("unwritten", buffer, span))) and buffer.scope != "local" and self.is_blank(buffer):
            read[1].is_fatal = True

    def blame(self, poison: int, note: str) -> Mistake:
        mistake = next(mistake for number, mistake in self._reads.values() if number == poison)
        mistake.note = note
        return mistake

    def read(self, buffer: Buffer, indices: Sequence[Value], offset: Array, exists: Array, span: Span | None) -> Value:
        cells = self[buffer]
        found = cells.map(lambda each: each[offset])
        if not (exists == SURELY).all():
            somewhere = values.applied(f"{buffer.name}[]", buffer.dtype, values.UNKNOWN, *indices)
            somewhere = somewhere._replace(poison=np.maximum(somewhere.poison, cells.poison.min()))
            found = values.where(exists == SURELY, found, somewhere)
        if (is_unwritten := found.poison == _UNWRITTEN).any():
            mistake = Mistake(
                f"uninitialised: this reads {element_text(buffer, indices, is_unwritten)}, which nothing has written",
                span,
                help=f"give all of `{buffer.name}` a first value, as with T.clear or T.fill",
            )
            poison = self.poison_for(("unwritten", buffer, span), mistake)
            found = found._replace(poison=np.where(is_unwritten, poison, found.poison))
        return found

    def write(self, buffer: Buffer, offset: Array, value: Value, happens: Array, is_forced: Array = False) -> None:
        """A store that may not happen leaves an element undefined only if it is so either way, or if `is_forced`."""
        if buffer in self.foreign:
            if buffer.authored or buffer.scope != "shared":
                return
            value = values.UNKNOWN._replace(poison=value.poison)  # In our own exchanges, no thread overwrites another.
        cells = self[buffer]
        offset, happens, is_forced, *parts = np.broadcast_arrays(offset, happens, is_forced, *value)
        is_sure, is_unsure = happens == SURELY, happens == MAYBE
        for cell, part in zip(cells, parts, strict=True):
            cell[offset[is_sure]] = part[is_sure]
        if is_unsure.any():
            at, poison = offset[is_unsure], parts[2][is_unsure]
            cells.level[at] = OPAQUE
            cells.poison[at] = np.where(is_forced[is_unsure] | (cells.poison[at] != 0), poison, DEFINED)
            cells.poison[at[poison == 0]] = DEFINED
