"""The numbers that PyTorch refuses if a tensor's dtype cannot hold them. Those of arithmetic just wrap."""

import math
from collections.abc import Mapping
from typing import Any

import torch

from tilewright.graph.ir.nodes import Fake
from tilewright.graph.ops.registry import expect
from tilewright.ir.size import SymbolicSize

# Each has the arguments of some operators. Only these fills are as strict with floats on every device.
_FILLS = {
    **dict.fromkeys(("full", "full_like", "new_full", "fill_diagonal"), ("fill_value",)),
    **dict.fromkeys(("fill", "masked_fill", "index_fill", "scatter", "pad", "constant_pad_nd"), ("value",)),
}
_CHECKED: dict[str, tuple[str, ...]] = {
    **_FILLS,
    **dict.fromkeys(("clamp", "clip", "clamp_min", "clamp_max"), ("min", "max")),
    **dict.fromkeys(("add", "sub", "rsub"), ("alpha",)),
    "addcmul": ("value",),
    "hardtanh": ("min_val", "max_val"),
    "pow": ("exponent",),
    "scalar_tensor": ("s",),
    "threshold": ("threshold", "value"),
    "where": ("self", "other"),
}


def expect_numbers_to_fit(name: str, arguments: Mapping[str, Any], result: Fake) -> None:
    """For an operator, with its arguments by their names in its schema."""
    dtype, given = result.dtype, (arguments.get(each) for each in _CHECKED.get(name, ()))
    for number in (each for each in given if isinstance(each, int | float | SymbolicSize)):
        if dtype in (torch.uint8, torch.int8, torch.int16, torch.int32):
            limits = torch.iinfo(dtype)
            # A negative integer wraps into an unsigned type.
            low = limits.min or (0 if isinstance(number, float) else -limits.max)
            expect(low <= number <= limits.max)
        elif dtype == torch.float16 and name in _FILLS and any(size != 1 for size in result.shape):
            most = int(torch.finfo(dtype).max)
            expect((isinstance(number, float) and not math.isfinite(number)) or -most <= number <= most)
