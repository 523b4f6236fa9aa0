"""The error against float64 of float32 GEMMs without TF32, beside cuBLAS. Needs a GPU."""

from itertools import product

import torch

from tilewright import kernels


def wide(*shape, device):
    """Magnitudes from 2^-20 to 2^20."""
    return torch.randn(shape, device=device) * 2.0 ** torch.randint(-20, 20, shape, device=device)


def main():
    for rows, k in product((512, 4096), (32, 128, 1024, 4096, 16384)):
        cells = []
        for draw in (torch.randn, torch.rand, wide):
            a, b = draw(rows, k, device="cuda"), draw(rows, k, device="cuda").T
            exact = a.double() @ b.double()
            ours, theirs = ((each(a, b) - exact).norm() / exact.norm() for each in (kernels.matmul, torch.mm))
            cells.append(f"{draw.__name__} {ours:.1e} / {theirs:.1e}")
        print(f"{rows}x{rows}x{k:<6}", *cells, "(Tilewright / cuBLAS)", sep="   ")


if __name__ == "__main__":
    main()
