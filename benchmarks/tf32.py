"""The error and the time of float32 GEMMs and convolutions with TF32 allowed, beside cuBLAS and cuDNN. Needs a GPU."""

import torch
import torch.nn.functional as F
from tilewright.profiler import do_bench

from tilewright import kernels


def compare(label, ours, theirs, *inputs):
    exact = theirs(*(x.double() for x in inputs))
    for name, function in (("tilewright", ours), ("PyTorch", theirs)):
        error = (function(*inputs) - exact).norm() / exact.norm()
        time = do_bench(lambda function=function: function(*inputs), return_mode="median")
        print(f"{label:28}{name:12}{time * 1e3:8.1f} us   error {error:.2e}", flush=True)


def normal(*shape):
    return torch.randn(shape, device="cuda")


def main():
    torch.backends.cuda.matmul.allow_tf32 = torch.backends.cudnn.allow_tf32 = True
    compare("4096-cube, B transposed", kernels.matmul, torch.mm, normal(4096, 4096), normal(4096, 4096).T)
    compare("4096-cube", kernels.matmul, torch.mm, normal(4096, 4096), normal(4096, 4096))
    compare("K = 1022, B transposed", kernels.matmul, torch.mm, normal(4096, 1022), normal(4096, 1022).T)
    image, weight = (
        normal(*shape).contiguous(memory_format=torch.channels_last) for shape in ((32, 128, 56, 56), (128, 128, 3, 3))
    )
    compare("3x3 convolution, 128 to 128", kernels.conv2d, F.conv2d, image, weight)


if __name__ == "__main__":
    main()
