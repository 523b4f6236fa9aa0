"""What sort and top-k put in order: entries, which join an element's key with its column.

An entry is one or two unsigned words, and the greater entry comes first. No two in a row are equal, so any algorithm
is stable. All are above 0, which is what a load past the end of a row gives, so padding comes last.
"""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import TypeAlias

import torch

import tilewright.language as T
from tilewright.ir.size import Size, constant, is_narrow, product, upper_bound
from tilewright.kernels.core.access import Access, Space
from tilewright.kernels.core.epilogue import Declared, Epilogue
from tilewright.kernels.core.launch import Params, Queue, Signature, SizeParam, Traced, dtype_name, extent_of
from tilewright.kernels.core.schedules import Schedules, table
from tilewright.kernels.core.template import Arguments
from tilewright.kernels.core.view import View

Entry: TypeAlias = Sequence[Traced]
LARGEST_TILE, SMALLEST_TILE = 4096, 1024  # The entries that a block sorts.
LENGTH_CLASSES = (32, 128, 256, 512, 1024, 2048, *(4**k for k in range(6, 15)))


def capacities(length: Size) -> Schedules[int]:
    """The most that a row holds, which decides the tiles and the number of passes."""
    if isinstance(length, int) or not is_narrow(length, LENGTH_CLASSES[-1]):
        return constant(length)
    return table(length, LENGTH_CLASSES, LENGTH_CLASSES.__getitem__)


def fetched(words: Iterable[Traced]) -> Entry:
    """An entry that is loaded now, and not again at each use."""
    return [T.alloc_var(word.dtype, word) for word in words]


def precedes(a: Entry, b: Entry) -> Traced:
    return a[0] > b[0] if len(a) == 1 else (a[0] > b[0]) | ((a[0] == b[0]) & (a[1] > b[1]))


def in_order(a: Entry, b: Entry) -> tuple[Entry, Entry]:
    if len(a) == 1 and a[0].dtype == "uint32":
        return fetched([T.max(a[0], b[0])]), fetched([T.min(a[0], b[0])])
    stays, pairs = T.alloc_var("bool", precedes(a, b)), list(zip(a, b, strict=True))
    first = fetched(T.if_then_else(stays, x, y) for x, y in pairs)
    return first, fetched(T.if_then_else(stays, y, x) for x, y in pairs)


@dataclass(frozen=True)
class Order:
    """As in PyTorch, NaN is above every number, and the two zeros are equal. A row has at most `capacity` elements."""

    dtype: torch.dtype
    capacity: int
    descending: bool

    @property
    def words(self) -> tuple[str, ...]:
        bits = 8 * self.dtype.itemsize + self.capacity.bit_length()
        return ("uint32",) if bits <= 32 else ("uint64",) if bits <= 64 else ("uint64", "uint64")

    @property
    def index(self) -> str:
        """The type of a column. A merge pass may probe well past the end of a row."""
        return "int32" if self.capacity < 2**29 else "int64"

    def key(self, value: Traced) -> Traced:
        """An unsigned integer of the element's width, which is greater for the elements that come first."""
        width, word = 8 * self.dtype.itemsize, T.dtype("uint64" if self.dtype.itemsize > 4 else "uint32")
        sign, ones = 1 << width - 1, (1 << width) - 1
        key = word(T.reinterpret(value, f"uint{width}") if self.dtype.is_signed else value)
        if self.dtype.is_floating_point:
            magnitude, infinity = key & sign - 1, sign - round(1 / torch.finfo(self.dtype).eps)
            key = T.if_then_else(key > word(sign), word(sign) - magnitude, key | sign)
            key |= T.if_then_else(magnitude > word(infinity), word(ones), word(0))
        elif self.dtype.is_signed:
            key ^= sign
        return T.cast(key if self.descending else key ^ ones, self.words[0])

    def entry(self, value: Traced, column: Traced, exists: Traced) -> Entry:
        key, tag = self.key(value), T.cast(self.capacity - column, self.words[-1])
        words = (key << self.capacity.bit_length() | tag,) if len(self.words) == 1 else (key, tag)
        return [word * T.cast(exists, word.dtype) for word in words]

    def value(self, entry: Entry, fetch: Traced) -> Traced:
        """The element behind an entry. A key lacks the sign of a zero and the bits of a NaN, so those are fetched."""
        width, name = 8 * self.dtype.itemsize, dtype_name(self.dtype)
        word, sign, ones = T.dtype("uint64" if width > 32 else "uint32"), 1 << width - 1, (1 << width) - 1
        key = word(entry[0] >> self.capacity.bit_length() if len(entry) == 1 else entry[0])
        key = key if self.descending else key ^ ones
        if not self.dtype.is_signed:
            return T.cast(key, name)
        if not self.dtype.is_floating_point:
            return T.reinterpret(T.cast(key ^ sign, f"uint{width}"), name)
        bits = T.if_then_else(key < word(sign), key ^ sign - 1, key - word(1)) + word(1) ^ sign
        is_lost = (key == word(sign)) | (key == word(ones))
        return T.if_then_else(is_lost, fetch, T.reinterpret(T.cast(bits, f"uint{width}"), name))

    def column(self, entry: Entry) -> Traced:
        tag = entry[-1] & (1 << self.capacity.bit_length()) - 1
        return self.capacity - T.cast(tag, self.index)


def _rows(signature: Signature, view: View) -> Access:
    sizes = product(view.shape[:-1]), view.shape[-1]
    return Space(signature, view.shape, sizes).access(view, keep=(0, 1))


@dataclass(frozen=True)
class Elements:
    """The first pass's source: the operand, read as entries."""

    order: Order
    x: Access
    length: SizeParam

    def load(self, params: Params, row: Traced, column: Traced, wanted: Traced = True) -> Entry:
        exists = (column < extent_of(params, self.length)) & wanted
        return self.order.entry(self.x.load(params, (row, column)), column, exists)


@dataclass(frozen=True)
class Scratch:
    """Entries between two passes, with a tensor for each word."""

    words: tuple[Access, ...]

    def load(self, params: Params, row: Traced, column: Traced) -> Entry:
        return [each.load(params, (row, column)) for each in self.words]

    def store(self, params: Params, row: Traced, column: Traced, entry: Entry) -> None:
        for each, word in zip(self.words, entry, strict=True):
            each.store(params, (row, column), word)


@dataclass(frozen=True)
class Results:
    """The last pass's destination: an epilogue over `rows` by `columns`, which is given each value and its index."""

    order: Order
    x: Access
    epilogue: Declared
    rows: SizeParam
    columns: SizeParam

    @T.macro
    def store(self, params: Params, row: Traced, column: Traced, entry: Entry) -> None:
        if row < extent_of(params, self.rows) and column < extent_of(params, self.columns):
            index = self.order.column(entry)
            value = self.order.value(entry, self.x.load(params, (row, index)))
            self.epilogue.store(params, (row, column), (value, index))


@dataclass
class Passes:
    """Hands each pass of a sort its source and its destination."""

    queue: Queue
    order: Order
    x: View
    epilogue: Epilogue
    latest: Sequence[View] = ()

    @staticmethod
    def of(queue: Queue, arguments: Arguments, capacity: int, descending: bool) -> "Passes":
        """Long rows whose length varies all have one order, so that their passes share kernels."""
        [x], [epilogue] = arguments.operands, arguments.epilogues
        is_open = capacity > LARGEST_TILE and not isinstance(x.shape[-1], int)
        most = min(upper_bound(x.shape[-1]), LENGTH_CLASSES[-1]) if is_open else capacity
        return Passes(queue, Order(x.dtype, most, descending), x, epilogue)

    @property
    def rows(self) -> Size:
        return product(self.x.shape[:-1])

    def source(self, signature: Signature) -> Elements | Scratch:
        if self.latest:
            return Scratch(tuple(_rows(signature, each) for each in self.latest))
        return Elements(self.order, _rows(signature, self.x), signature.size(self.x.shape[-1]))

    def scratch(self, signature: Signature, length: Size) -> Scratch:
        """Room for `length` entries of each row, which the next pass reads."""
        self.latest = [self.queue.empty((self.rows, length), getattr(torch, word)) for word in self.order.words]
        return Scratch(tuple(_rows(signature, each) for each in self.latest))

    def results(self, signature: Signature, columns: Size) -> Results:
        epilogue = self.epilogue.declare(signature, (self.rows, columns), keep=(0, 1))
        return Results(self.order, _rows(signature, self.x), epilogue, *map(signature.size, (self.rows, columns)))
