"""Operands at the ends of float32's range, for the GEMMs that split it into pieces."""

import torch


def one_by_one(a, b):
    """Fused multiply-adds in order, as cuBLAS does them."""
    total = torch.zeros(len(a), len(b))
    for k in range(a.shape[1]):
        total = (total.double() + a[:, k, None].double() * b[:, k].double()).float()
    return total


def extreme_operands(m, n, k):
    """Each kind has a row of A, and the rest are ordinary. Just above a bfloat16's midpoint, the pieces are largest."""
    a, b, awkward = torch.randn(m, k), torch.rand(n, k) * 0.1 + 0.9, 1 + 2**-8 + 2**-15 - 2**-23
    b[0], b[1, 7], b[2, 7], b[3] = awkward / 2, 1e-44, 0, 1e-30
    a[:6] = 0
    a[0, :2], a[1, :2] = 2.0**127 * awkward * 0.99, -(2.0**127) * awkward * 0.99  # Sums just short of overflow.
    a[2, 0::2], a[2, 1::2] = 2.0**126 * awkward, -(2.0**126) * (1 + 2**-7)  # Terms that cancel.
    a[3], a[4, 7], a[5] = 2.0**124, -torch.inf, 1e-12  # True overflow, infinity times a denormal, and underflow.
    a[m - 1, 5] = torch.nan
    return a, b


def assert_like_fmas(found, a, b):
    a, b, found = a.cpu(), b.cpu(), found.cpu()
    want = one_by_one(a, b)
    finite = want.isfinite()
    torch.testing.assert_close(found[~finite], want[~finite], equal_nan=True)
    exact, sizes = a.double() @ b.double().T, a.double().abs() @ b.double().abs().T
    allowed = torch.maximum((want - exact).abs(), 2**-21 * sizes + a.shape[1] * 2.0**-149)
    assert ((found - exact).abs() <= allowed)[finite].all()
