"""The makers of layout hints. The compiler chooses the layouts of on-chip buffers itself, so all are alike."""

from typing import Any

from tilewright.integrations.tilelang._unsupported import all_the_rest
from tilewright.language import Layout

__getattr__ = all_the_rest(__name__)


def make_swizzled_layout(buffer: Any, *options: Any, **named: Any) -> Layout:
    return Layout(getattr(buffer, "shape", buffer))


make_wgmma_swizzled_layout = make_linear_layout = make_swizzled_layout
make_full_bank_swizzled_layout = make_half_bank_swizzled_layout = make_swizzled_layout
make_quarter_bank_swizzled_layout = make_swizzled_layout
