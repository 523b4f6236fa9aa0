"""Buffers that stand for other storage: reshapes, reinterpretations, packed tensors, and annotated tensors.

A view is an ordinary buffer while its kernel is traced. When the kernel closes, each access is replaced by accesses
of the storage, so the IR never holds two names for one place.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

from tilewright.errors import Span
from tilewright.ir import expr as ir
from tilewright.ir.dtypes import INT32, INT64, UINT8, DType
from tilewright.ir.expr import Bitcast, Buffer, Expr, Var
from tilewright.ir.loops import guarded, inside
from tilewright.ir.simplify import bounds, simplify
from tilewright.ir.stmt import Atomic, Block, Store, Update
from tilewright.language.core.formats import DECLARED, Format

Indices = tuple[Expr, ...]


def flattened(indices: Sequence[Expr], shape: Sequence[Expr]) -> Expr:
    return ir.total(index * stride for index, stride in zip(indices, ir.dense_strides(shape), strict=True))


def unflattened(number: Expr, shape: Sequence[Expr]) -> Indices:
    """The first index is not wrapped, so a number past the end stays outside."""
    inner = zip(ir.dense_strides(shape), shape, strict=True)
    return tuple(
        simplify(number // stride % size if axis else number // stride) for axis, (stride, size) in enumerate(inner)
    )


def _unsigned(bits: int) -> DType:
    return DType(f"uint{max(bits, 8)}")


def _as(value: Expr, dtype: DType) -> Expr:
    if "bool" in (value.dtype, dtype):
        return ir.cast(value, dtype)
    return value if value.dtype == dtype else Bitcast(value, dtype)


@dataclass(frozen=True)
class View:
    """`buffer` shows the row-major storage of `base`. `number` gives an element's place there, in its own width.

    Outside its shape, and everywhere unless it is `present`, a global view reads `outside` and is not written.
    With a `format`, the storage holds codes. A tile of a packed type holds values, but a view of it sees their codes.
    """

    buffer: Buffer
    base: Buffer
    number: Callable[[Indices], Expr] | None = None
    outside: Expr | None = None
    format: Format | None = None
    present: Expr = ir.TRUE

    @property
    def bits(self) -> int:
        return self.format.bits if self.format else self.buffer.dtype.bits

    @property
    def base_format(self) -> Format | None:
        return None if self.base.scope == "global" else DECLARED.get(self.base)

    @property
    def base_bits(self) -> int:
        return (self.base_format or self.base.dtype).bits

    def _word(self, place: Indices) -> Expr:
        """The bits of an element of `base`."""
        element, unsigned = self.base[place], _unsigned(self.base_bits)
        return ir.cast(self.base_format.encode(element), unsigned) if self.base_format else _as(element, unsigned)

    def _element(self, word: Expr) -> Expr:
        """The element of `base` that has these low bits."""
        if format := self.base_format:
            return ir.cast(format.decode(ir.cast(_as(word, UINT8), INT32) % 2**format.bits), self.base.dtype)
        return _as(word, self.base.dtype)

    @property
    def variables(self) -> frozenset[Var]:
        """The names that its accesses come to use."""
        parts = (
            *self.buffer.shape,
            *self.buffer.strides,
            self.present,
            ir.ZERO if self.outside is None else self.outside,
        )
        return frozenset().union(*(part.variables for part in parts))

    def number_of(self, indices: Indices) -> Expr:
        counts = (ir.product((ir.const(1, INT64), *each.shape)) for each in (self.buffer, self.base))
        if max(bounds(count)[1] for count in counts) > 2**31:
            indices = tuple(ir.cast(index, INT64) for index in indices)
        return self.number(indices) if self.number else flattened(indices, self.buffer.shape)

    def exists(self, indices: Indices) -> Expr:
        return ir.all_of([self.present, inside(self.buffer, indices)]) if self.buffer.scope == "global" else ir.TRUE

    def place(self, indices: Indices, part: int = 0) -> Indices:
        """The element of `base` that holds the element, or that part of it."""
        if self.buffer is self.base and self.number is None:
            return indices
        number, wide, narrow = self.number_of(indices), self.bits, self.base_bits
        return unflattened(
            number * (wide // narrow) + part if wide >= narrow else number // (narrow // wide), self.base.shape
        )

    def load(self, indices: Indices) -> Expr:
        width, code = self.base_bits, _unsigned(self.bits)
        if self.bits == width and self.format is self.base_format:
            value = _as(self.base[self.place(indices)], self.buffer.dtype)
        else:
            parts = [self._word(self.place(indices, n)) for n in range(max(self.bits // width, 1))]
            if self.bits < width:
                shift = ir.cast(self.number_of(indices) % (width // self.bits) * self.bits, parts[0].dtype)
                parts = [ir.binary("&", ir.binary(">>", parts[0], shift), ir.const(2**self.bits - 1, shift.dtype))]
            bits = _joined([ir.cast(part, code) for part in parts], width, code)
            value = self.format.decode(ir.cast(bits, INT32)) if self.format else _as(bits, self.buffer.dtype)
        outside = ir.const(0, self.buffer.dtype) if self.outside is None else self.outside
        return simplify(ir.select(self.exists(indices), ir.cast(value, self.buffer.dtype), outside))

    def _code(self, value: Expr) -> Expr:
        unsigned = _unsigned(self.bits)
        return (
            ir.cast(self.format.encode(value), unsigned)
            if self.format
            else _as(ir.cast(value, self.buffer.dtype), unsigned)
        )

    def _field(self, indices: Indices, value: Expr) -> tuple[Expr, Expr]:
        """Of a word of `base`: a mask of the bits that are not the element's, and its code where that lies."""
        width, code = self.base_bits, _unsigned(self.base_bits)
        shift = ir.cast(self.number_of(indices) % (width // self.bits) * self.bits, code)
        own, new = (ir.binary("<<", ir.cast(each, code), shift) for each in (2**self.bits - 1, self._code(value)))
        return ir.call("invert", own), new

    def store_atomically(self, indices: Indices, value: Expr, span: Span | None) -> Block:
        """Stores an element whose word other threads may be writing. Threads that store one value do no harm."""
        (others, new), place = self._field(indices, value), self.place(indices)
        steps: list[tuple[Update, Expr]] = [("&", ir.binary("|", others, new)), ("|", new)]
        updates = [Atomic(op, self.base, place, _as(simplify(bits), self.base.dtype), span=span) for op, bits in steps]
        return guarded(self.exists(indices), updates, span)

    def store(self, indices: Indices, values: Sequence[Expr], span: Span | None) -> Block:
        """Stores consecutive elements that fill whole elements of `base`, or one that leaves the rest of its own."""
        width, code = self.base_bits, _unsigned(self.base_bits)
        if self.bits == width and not self.format:
            parts = [values[0]]
        elif self.bits * len(values) < width:
            others, new = self._field(indices, values[0])
            rest = ir.binary("&", self._word(self.place(indices)), others)
            parts = [simplify(ir.binary("|", rest, new))]
        elif self.bits <= width:
            parts = [_joined([ir.cast(self._code(value), code) for value in values], self.bits, code)]
        else:
            whole = self._code(values[0])
            parts = [
                ir.cast(ir.binary(">>", whole, ir.const(shift, whole.dtype)), code)
                for shift in range(0, self.bits, width)
            ]
        stores = [
            Store(self.base, self.place(indices, n), self._element(part), span=span) for n, part in enumerate(parts)
        ]
        return guarded(self.exists(indices), stores, span)


def _joined(parts: Sequence[Expr], bits: int, dtype: DType) -> Expr:
    result = parts[0]
    for index, part in enumerate(parts[1:], 1):
        result = ir.binary("|", result, ir.binary("<<", part, ir.const(index * bits, dtype)))
    return result
