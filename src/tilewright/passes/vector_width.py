"""How many neighbouring iterations of a parallel loop one thread should take.

A thread that holds more neighbours than one instruction can move leaves gaps between the lanes of each warp, so every
store fills only a part of each sector. The vector is therefore no wider than the tensor's alignment allows.
"""

from dataclasses import dataclass

from tilewright.ir.dtypes import BFLOAT16, FLOAT16, FLOAT32
from tilewright.ir.expr import Buffer, Load, Var, total
from tilewright.ir.simplify import counter, is_multiple, simplify
from tilewright.ir.stmt import Atomic, Parallel, Stmt
from tilewright.ir.visit import loads_in, substitute, walk
from tilewright.passes.fragment_access import stores_in

WIDEST_BYTES = 16


def is_plain_add(stmt: Stmt) -> bool:
    """Whether it is an atomic that a vector instruction can do for several elements."""
    match stmt:
        case Atomic("+", Buffer(scope="global", dtype=dtype), _, _, "relaxed", None):
            return dtype in (FLOAT32, FLOAT16, BFLOAT16)
    return False


@dataclass(frozen=True)
class VectorWidths:
    """The tensors in `unaligned` may start anywhere. `has_atomics` says whether the chip adds whole vectors."""

    unaligned: frozenset[Buffer] = frozenset()
    has_atomics: bool = False

    def along(self, loop: Parallel, axis: int) -> int:
        """The stores decide, if there are any: L1 makes up for loads that have gaps."""
        var = loop.vars[axis]
        atomics = [stmt for stmt in walk(loop.body) if isinstance(stmt, Atomic) and stmt.buffer.scope == "global"]
        if atomics and not (self.has_atomics and all(is_plain_add(x) and self._moves(x, var) for x in atomics)):
            return 1
        accesses = [x for x in stores_in(loop.body) if self._moves(x, var)]
        widest = 0
        for access in accesses or (x for x in loads_in(loop.body) if self._moves(x, var)):
            if (width := self._of(access, var)) * access.dtype.bytes == WIDEST_BYTES:
                return WIDEST_BYTES
            widest = max(widest, width)
        return widest or WIDEST_BYTES

    @staticmethod
    def _moves(access: Load | Atomic, var: Var) -> bool:
        return access.buffer.scope == "global" and any(var in index.variables for index in access.indices)

    def _of(self, access: Load, var: Var) -> int:
        """The most elements that are an aligned run."""
        tensor, extent = access.buffer, int(var.high) + 1
        offset = total(index * stride for index, stride in zip(access.indices, tensor.strides, strict=True))
        width = 1 if tensor in self.unaligned else WIDEST_BYTES // tensor.dtype.bytes
        while width > 1:
            element = counter("e", width)
            position = counter("vector", -(-extent // width)) * width + element
            start = simplify(substitute(offset, {var: position}) - element)
            if element not in start.variables and is_multiple(start, width):
                break
            width //= 2
        return width
