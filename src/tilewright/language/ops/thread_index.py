"""The position of a thread in its block, and of the block in the grid."""

from __future__ import annotations

import math
from collections.abc import Iterator
from typing import Any

from tilewright.ir.expr import ZERO
from tilewright.ir.simplify import simplify
from tilewright.language.core.trace import error, launch
from tilewright.language.types.values import Value, shown, static_int


class LoneIndex(Value):
    """An index that also unpacks as a sequence of one: `as (b,)`, or `for t in T.thread_binding(...)`."""

    __slots__ = ()

    def __iter__(self) -> Iterator[Value]:
        yield Value(self.expr)


def _axis(dim: Any) -> int:
    axis = static_int(dim, "dim")
    if not 0 <= axis < 3:
        raise error(f"dim must be 0, 1 or 2, not {axis}")
    return axis


def get_thread_extent(dim: int = 0) -> int:
    return (*launch("T.get_thread_extent").threads, 1, 1)[_axis(dim)]


def get_thread_binding(dim: int = 0) -> Value:
    """The thread's index along one dimension of its block."""
    state = launch("T.get_thread_binding")
    return Value(simplify(state.thread // math.prod(state.threads[: _axis(dim)]) % get_thread_extent(dim)))


def get_block_extent(dim: int = 0) -> Any:
    return (*map(shown, launch("T.get_block_extent").grid), 1, 1)[_axis(dim)]


def get_block_binding(dim: int = 0) -> Value:
    return Value((*launch("T.get_block_binding").blocks, ZERO, ZERO)[_axis(dim)])


def get_thread_bindings() -> list[Value]:
    return [get_thread_binding(dim) for dim in range(3)]


def get_thread_extents() -> list[int]:
    return [get_thread_extent(dim) for dim in range(3)]


def get_block_bindings() -> list[Value]:
    return [Value(block) for block in launch("T.get_block_bindings").blocks]


def get_block_extents() -> list[Any]:
    return [get_block_extent(dim) for dim in range(3)]


def get_lane_idx(warp_size: int = 32) -> Value:
    return Value(launch("T.get_lane_idx").thread) % warp_size


def get_warp_idx(warp_size: int = 32) -> Value:
    return Value(launch("T.get_warp_idx").thread) // warp_size


def get_warp_group_idx(warp_size: int = 32, warps_per_group: int = 4) -> Value:
    return get_warp_idx(warp_size) // warps_per_group


def shuffle_elect(thread_extent: int = 0) -> Value:
    """True on the first thread of every `thread_extent`, or of the block if that is 0."""
    thread, extent = Value(launch("T.shuffle_elect").thread), static_int(thread_extent, "thread_extent")
    is_first: Value = (thread % extent if extent else thread) == 0
    return is_first


def thread_binding(start: Any, stop: Any = None, thread: str = "threadIdx.x", annotations: Any = None) -> Value:
    start, stop = (0, start) if stop is None else (start, stop)
    dim = {f"threadIdx.{name}": dim for dim, name in enumerate("xyz")}.get(thread)
    if dim is None or (static_int(start, "start"), static_int(stop, "stop")) != (0, get_thread_extent(dim)):
        raise error(f"T.thread_binding must span a whole axis of the block's threads, which are {get_thread_extents()}")
    return LoneIndex(get_thread_binding(dim).expr)
