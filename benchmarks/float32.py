"""The error against float64 of float32 without TF32, as a multiple of eager PyTorch's. Needs a GPU.

The GEMMs lie on both sides of each limit in `kernels/gemm/accuracy.py`. Those that take BF16x6 must not exceed 1.
Convolutions and attention must not exceed 2.
"""

from functools import partial

import torch
from torch import nn
from torch.nn import functional as F

import tilewright as tw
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
# Images, channels, outputs, the side of an image, and that of the window.
CONVOLUTIONS = [
    (8, 64, 64, 56, 3), (8, 16, 16, 32, 3), (8, 32, 64, 28, 1), (8, 256, 64, 28, 1), (1, 512, 512, 7, 3),
    (1, 2048, 512, 7, 1), (2, 1280, 1280, 16, 3), (1, 8, 8, 16, 3),
]  # fmt: skip
# Heads, queries, keys and width.
ATTENTIONS = [(8, 64, 64, 16), (16, 197, 197, 64), (4, 2048, 2048, 64), (4, 512, 512, 128), (16, 1, 4096, 128)]


class Function(nn.Module):
    def __init__(self, function):
        super().__init__()
        self.function = function

    def forward(self, *operands):
        return self.function(*operands)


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


def written_out(q, k, v):
    return (q @ k.mT * q.shape[-1] ** -0.5).softmax(-1) @ v


def compare(name, function, *shapes):
    engine, cells = None, []
    for draw in (torch.randn, torch.rand):
        operands = [draw(shape, device="cuda") for shape in shapes]
        engine = engine or tw.compile_model(Function(function), operands)
        exact = function(*(each.double() for each in operands))
        ratio = (engine(*operands) - exact).norm() / (function(*operands) - exact).norm()
        cells.append(f"{draw.__name__} {ratio:.2f}")
    print(f"{name:12}{shapes[0]!s:22}{shapes[1]!s:22}", *cells, sep="   ", flush=True)


def main():
    torch.backends.cudnn.conv.fp32_precision = "ieee"
    for images, channels, outputs, side, taps in CONVOLUTIONS:
        shapes = (images, channels, side, side), (outputs, channels, taps, taps)
        compare("conv2d", partial(F.conv2d, padding=taps // 2), *shapes)
    for heads, queries, keys, width in ATTENTIONS:
        for name, function in (("SDPA", F.scaled_dot_product_attention), ("written out", written_out)):
            compare(name, function, *((1, heads, length, width) for length in (queries, keys, keys)))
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
