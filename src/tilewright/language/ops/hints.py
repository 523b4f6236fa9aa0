"""Statements that never change a result."""

from collections.abc import Mapping, Sequence
from typing import Any

from tilewright.ir.program import TileOrder
from tilewright.language.core.trace import current, error, launch
from tilewright.language.types.tiles import Tile
from tilewright.language.types.values import static_int

# The compiler makes these choices itself.
IGNORED = (
    "assume", "disable_warp_group_reg_alloc", "no_set_max_nreg", "annotate_producer_reg_dealloc",
    "annotate_consumer_reg_alloc", "annotate_l2_hit_ratio", "set_max_nreg", "inc_max_nreg", "dec_max_nreg",
    "fence_proxy_async", "func_attr", "pdl_trigger", "pdl_sync",
)  # fmt: skip


def ignore(*args: Any, **kwargs: Any) -> None:
    """A hint that is accepted, and that the compiler does not need."""


def use_swizzle(panel_size: int, order: str = "row", enable: bool = True) -> None:
    """Rasterises the grid in groups of `panel_size` rows or columns, so that nearby blocks share operands in L2."""
    state, raster_group = launch("T.use_swizzle"), static_int(panel_size, "panel_size")
    if order not in ("row", "col", "column"):
        raise error(f"the order of T.use_swizzle is 'row' or 'column', not {order!r}")
    if enable and raster_group > 0:
        state.order = TileOrder(raster_group, "row" if order == "row" else "column")


def annotate_min_blocks_per_sm(n: int) -> None:
    launch("T.annotate_min_blocks_per_sm").min_blocks = max(static_int(n, "the number of blocks"), 1)


def annotate_constant_buffers(*tensors: Any) -> None:
    """Promises that no kernel which may still be running writes these tensors, so that reading them need not wait."""
    state = launch("T.annotate_constant_buffers")
    for tensor in tensors:
        if not isinstance(tensor, Tile) or tensor.buffer.scope != "global":
            raise error(f"T.annotate_constant_buffers needs global tensors, not {tensor!r}")
        state.constants.append(tensor.buffer)


def annotate_restrict_buffers(*buffers: Any) -> None:
    """Withdraws the assumption that these tensors overlap no other."""
    current("T.annotate_restrict_buffers").may_overlap |= bool(buffers)


def annotate_pass_configs(configs: Mapping[Any, Any]) -> None:
    current("T.annotate_pass_configs").pass_configs.update(configs)


def annotate_compile_flags(flags: str | Sequence[str]) -> None:
    current("T.annotate_compile_flags").compile_flags += [flags] if isinstance(flags, str) else flags
