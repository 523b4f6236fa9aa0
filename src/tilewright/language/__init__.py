"""The tile language, imported as `T`. docs/language.md is its reference."""

from importlib import import_module as _import_module
from pathlib import Path as _Path
from typing import Any as _Any

from tilewright.ir.dtypes import NAMES as _DTYPE_NAMES
from tilewright.language import fp8
from tilewright.language.core.formats import DTYPE_FORMATS as _FORMATS
from tilewright.language.frontend.functions import PrimFunc, macro, prim_func
from tilewright.language.kernel import ClusterKernel, Kernel
from tilewright.language.lowering.grid_sync import sync_grid
from tilewright.language.ops import (
    atomics,
    clusters,
    external,
    generator,
    hints,
    reducers,
    scalars,
    scans,
    tile_ops,
    unsupported,
    warp_specialize,
    warps,
)
from tilewright.language.ops.aliases import Layout, annotate_layout, annotate_safe_value, reshape, view
from tilewright.language.ops.casts import Cast, cast, infinity, max_value, min_value, reinterpret
from tilewright.language.ops.debugging import device_assert
from tilewright.language.ops.debugging import device_print as _print
from tilewright.language.ops.hints import (
    annotate_compile_flags,
    annotate_constant_buffers,
    annotate_min_blocks_per_sm,
    annotate_pass_configs,
    annotate_restrict_buffers,
    use_swizzle,
)
from tilewright.language.ops.loops import Parallel, Persistent, Pipelined, grid, serial, unroll
from tilewright.language.ops.pointers import make_tensor, ptr
from tilewright.language.ops.scalars import (
    ceildiv,
    clamp,
    if_then_else,
    index_to_coordinates,
    truncdiv,
    truncmod,
)
from tilewright.language.ops.thread_index import (
    get_block_binding,
    get_block_bindings,
    get_block_extent,
    get_block_extents,
    get_lane_idx,
    get_thread_binding,
    get_thread_bindings,
    get_thread_extent,
    get_thread_extents,
    get_warp_group_idx,
    get_warp_idx,
    shuffle_elect,
    thread_binding,
)
from tilewright.language.ops.tile_ops import GemmWarpPolicy, clear, copy, fill, gemm, gemm_sp, im2col, reduce, transpose
from tilewright.language.types.declarations import (
    Ref,
    StridedTensor,
    Tensor,
    alloc_fragment,
    alloc_global,
    alloc_local,
    alloc_shared,
    alloc_var,
    const,
    dynamic,
    empty,
)
from tilewright.language.types.declarations import Symbol as Var
from tilewright.language.types.declarations import Unchecked as _Unchecked
from tilewright.language.types.dtypes import ALIASES as _DTYPE_ALIASES
from tilewright.language.types.tiles import Tile
from tilewright.language.types.values import Value, dtype

__all__ = [
    "Cast",
    "ClusterKernel",
    "GemmWarpPolicy",
    "Kernel",
    "Layout",
    "Parallel",
    "Persistent",
    "Pipelined",
    "PrimFunc",
    "Ref",
    "StridedTensor",
    "Tensor",
    "Tile",
    "Value",
    "Var",
    "alloc_fragment",
    "alloc_global",
    "alloc_local",
    "alloc_shared",
    "alloc_var",
    "annotate_compile_flags",
    "annotate_constant_buffers",
    "annotate_layout",
    "annotate_min_blocks_per_sm",
    "annotate_pass_configs",
    "annotate_restrict_buffers",
    "annotate_safe_value",
    "cast",
    "ceildiv",
    "clamp",
    "clear",
    "const",
    "copy",
    "device_assert",
    "dtype",
    "dynamic",
    "empty",
    "fill",
    "fp8",
    "gemm",
    "gemm_sp",
    "get_block_binding",
    "get_block_bindings",
    "get_block_extent",
    "get_block_extents",
    "get_lane_idx",
    "get_thread_binding",
    "get_thread_bindings",
    "get_thread_extent",
    "get_thread_extents",
    "get_warp_group_idx",
    "get_warp_idx",
    "grid",
    "if_then_else",
    "im2col",
    "index_to_coordinates",
    "infinity",
    "macro",
    "make_tensor",
    "max_value",
    "min_value",
    "prim_func",
    "ptr",
    "reduce",
    "reinterpret",
    "reshape",
    "serial",
    "shuffle_elect",
    "sync_grid",
    "thread_binding",
    "transpose",
    "truncdiv",
    "truncmod",
    "unroll",
    "use_swizzle",
    "view",
]  # fmt: skip

_SYNONYMS = {
    "Buffer": Tensor, "SharedBuffer": _Unchecked, "FragmentBuffer": _Unchecked, "LocalBuffer": _Unchecked,
    "Fragment": Layout, "symbolic": dynamic, "alloc_buffer": alloc_global, "Serial": serial, "Unroll": unroll,
    "vectorized": unroll, "Vectorized": unroll, "parallel": Parallel, "cdiv": ceildiv, "Select": if_then_else,
    "c2d_im2col": im2col, "print": _print, "make_tensor_from_addr": make_tensor, "handle": ptr,
}  # fmt: skip
_FROM_TABLES: dict[str, _Any] = {
    **{name: dtype(name) for name in (*_DTYPE_NAMES, *_DTYPE_ALIASES, *_FORMATS)},
    **scalars.MATH,
    **tile_ops.REDUCTIONS,
    **atomics.ATOMICS,
    **scans.SCANS,
    **generator.GENERATOR,
    **reducers.REDUCERS,
    **warps.WARP_LEVEL,
    **external.EXTERNAL,
    **warp_specialize.ROLES,
    **clusters.CLUSTERS,
    **dict.fromkeys(hints.IGNORED, hints.ignore),
    **_SYNONYMS,
}
__all__ += list(_FROM_TABLES)

# TileLang's submodules are kept with its other module names.
__path__.append(str(_Path(__file__).parents[1] / "integrations" / "tilelang" / "language"))


def __getattr__(name: str) -> _Any:
    if name in ("dtypes", "tir"):
        return _import_module(f"{__name__}.{name}")
    return _FROM_TABLES[name] if name in _FROM_TABLES else unsupported.lookup(name, __all__)


def __dir__() -> list[str]:
    return __all__
