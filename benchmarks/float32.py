"""The error against float64 of float32 GEMMs without TF32, as a multiple of cuBLAS's. Needs a GPU.

The shapes lie on both sides of each limit in `kernels/gemm/accuracy.py`. Those that take BF16x6 must not exceed 1.
"""

import torch

from tilewright.kernels.core.device import Machine
from tilewright.kernels.core.epilogue import Epilogue
from tilewright.kernels.core.launch import Queue
from tilewright.kernels.core.template import Arguments
from tilewright.kernels.core.view import View
from tilewright.kernels.gemm.template import Gemm

SHAPES = [
    (8, 4096, 4096), (512, 512, 16384), (512, 512, 32), (4096, 4096, 32), (4096, 4096, 64), (4096, 4096, 128),
    (1024, 1024, 256), (1024, 1024, 4096), (256, 4096, 4096), (4096, 4096, 16384), (1024, 4096, 16384),
    (512, 512, 256), (512, 512, 1024), (512, 1024, 2048), (128, 256, 256), (128, 1024, 4096), (32, 1024, 512),
    (32, 4096, 4096), (24, 256, 1024), (64, 64, 512), (64, 64, 16384), (4096, 64, 1024),
]  # fmt: skip


def wide(*shape, device):
    """Magnitudes from 2^-20 to 2^20."""
    return torch.randn(shape, device=device) * 2.0 ** torch.randint(-20, 20, shape, device=device)


def ours(a, b):
    """`a @ b.T` as an engine computes it for that one shape, and the way that it takes."""
    out, machine = a.new_empty(len(a), len(b)), Machine.find("cuda", a.device)
    arguments = Arguments([View.of(a), View.of(b)], [Epilogue.storing(View.of(out))])
    gemm = Gemm(torch.float32, segments=Gemm(torch.float32).segments_of(arguments.operands))
    schedule = gemm.schedules(arguments, machine)[0]
    gemm.emit(Queue(machine), arguments, schedule)
    return out, "FMA" if schedule.fma else "fine BF16x6" if schedule.fine else "BF16x6"


def main():
    print("Each pair is against cuBLAS with a K-major B, and with an N-major one.")
    for m, n, k in SHAPES:
        cells = []
        for draw in (torch.randn, torch.rand, wide):
            a, b = draw(m, k, device="cuda"), draw(n, k, device="cuda")
            exact, (found, way) = a.double() @ b.double().T, ours(a, b)
            ratios = ((found - exact).norm() / (a @ each - exact).norm() for each in (b.T, b.T.contiguous()))
            cells.append(f"{draw.__name__} {' '.join(f'{each:.2f}' for each in ratios)}")
        print(f"{f'{m}x{n}x{k}':17}{way:12}", *cells, sep="   ", flush=True)


if __name__ == "__main__":
    main()
