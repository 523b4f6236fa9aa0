"""Float constants are rounded without PyTorch, to the very values that it gives."""

import math

import pytest
import torch

from tilewright.ir.dtypes import NAMES, DType
from tilewright.ir.expr import const


@pytest.mark.parametrize("dtype", [DType(name) for name in NAMES if DType(name).is_float])
def test_constants_round_as_in_pytorch(dtype):
    generator, largest = torch.Generator().manual_seed(0), torch.finfo(dtype.as_torch()).max
    # Short mantissas make ties, and the nudges tell one rounding from two.
    mantissas = torch.cat([torch.randint(-(2**bits), 2**bits, (300,), generator=generator) for bits in (4, 9, 12, 25)])
    values = torch.cat(
        [mantissas * 2.0 ** torch.randint(-n, n, (1200,), generator=generator).double() for n in (25, 170)]
    )
    edges = [largest * (1 + 2.0**-k) for k in range(30)] + [largest, 1e308, 5e-324, -0.0, math.inf, -math.inf, math.nan]
    values = torch.cat([values, values * (1 + 2**-40), torch.tensor(edges, dtype=torch.float64)])
    keeps = values.isinf() & (dtype == "float8_e5m2") | (dtype.bits > 8)
    wanted = torch.where(keeps, values, values.clamp(-largest, largest)).to(dtype.as_torch()).double()
    assert [repr(const(value, dtype).value) for value in values.tolist()] == list(map(repr, wanted.tolist()))
