# mypy: disable-error-code="no-untyped-def, valid-type"
"""Compiles a tile program and a PyTorch model for the GPU, or else the CPU, checks both, and times them."""

import copy
import time
from collections.abc import Callable

import torch
import torch.nn.functional as F
from torch import Tensor, nn

import tilewright as tw
import tilewright.language as T
from tilewright.compiler.tuning.timing import do_bench


@tw.jit(out_idx=[-1])
def gated(M, N, K, dtype, tile=64, step=32):
    @T.prim_func
    def gated(
        X: T.Tensor((M, K), dtype), W: T.Tensor((K, N), dtype), V: T.Tensor((K, N), dtype), Y: T.Tensor((M, N), dtype)
    ):
        with T.Kernel(T.ceildiv(N, tile), T.ceildiv(M, tile), threads=128) as (column, row):
            x = T.alloc_shared((tile, step), dtype)
            w = T.alloc_shared((step, tile), dtype)
            v = T.alloc_shared((step, tile), dtype)
            xw = T.alloc_fragment((tile, tile), "float32")
            xv = T.alloc_fragment((tile, tile), "float32")
            T.clear(xw)
            T.clear(xv)
            for k in T.Pipelined(T.ceildiv(K, step), num_stages=3):
                T.copy(X[row * tile, k * step], x)
                T.copy(W[k * step, column * tile], w)
                T.copy(V[k * step, column * tile], v)
                T.gemm(x, w, xw)
                T.gemm(x, v, xv)
            for i, j in T.Parallel(tile, tile):
                xw[i, j] = T.tanh(xw[i, j]) * T.if_then_else(j < tile // 2, T.cos(xv[i, j]), T.sin(xv[i, j]))
            T.copy(xw, Y[row * tile, column * tile])

    return gated


def _gated_in_pytorch(x: Tensor, w: Tensor, v: Tensor) -> Tensor:
    angle, first_half = x @ v, torch.arange(v.shape[1], device=v.device) % 64 < 32  # The halves are each tile's.
    return torch.tanh(x @ w) * torch.where(first_half, angle.cos(), angle.sin())


class FeedForward(nn.Module):
    def __init__(self, width: int) -> None:
        super().__init__()
        self.up, self.down = nn.Linear(width, 4 * width), nn.Linear(4 * width, width)

    def forward(self, x: Tensor) -> Tensor:
        y: Tensor = self.down(F.gelu(self.up(x)))
        return x + y


def _compare(started: float, ours: Callable[[], Tensor], theirs: Callable[[], Tensor], wanted: Tensor) -> None:
    got = ours()
    seconds, tolerance = time.perf_counter() - started, 1e-2 if got.dtype is torch.float16 else 1e-4
    torch.testing.assert_close(got.float(), wanted, rtol=tolerance, atol=tolerance)
    our_time, their_time = (do_bench(function, return_mode="median") for function in (ours, theirs))
    print(f"  compiled in {seconds:.1f} s, and matches PyTorch")
    print(f"  Tilewright {our_time:.3f} ms, PyTorch {their_time:.3f} ms ({their_time / our_time:.2f}x)")


def _tile_program(device: str, dtype: torch.dtype) -> None:
    M, N, K = (4096, 1024, 2048) if device == "cuda" else (1024, 256, 512)
    print(f"\nA tile program, tanh(X W) * (cos or sin of X V), with M={M}, N={N} and K={K}")
    x = torch.randn(M, K, dtype=dtype, device=device)
    w, v = (torch.randn(K, N, dtype=dtype, device=device) / K**0.5 for _ in range(2))
    wanted = _gated_in_pytorch(x.float(), w.float(), v.float())
    started = time.perf_counter()
    kernel = gated(M, N, K, dtype)
    _compare(started, lambda: kernel(x, w, v), lambda: _gated_in_pytorch(x, w, v), wanted)


def _model(device: str, dtype: torch.dtype) -> None:
    rows, width = (4096, 768) if device == "cuda" else (512, 256)
    print(f"\nA model, four feed-forward blocks of width {width}, on {rows} rows")
    module = nn.Sequential(*(FeedForward(width) for _ in range(4))).to(device, dtype).eval()
    x = torch.randn(rows, width, dtype=dtype, device=device)
    wanted = copy.deepcopy(module).float()(x.float())
    started = time.perf_counter()
    engine = tw.compile_model(module, (x,))
    _compare(started, lambda: engine(x), lambda: module(x), wanted)
    report = engine.report()
    print(f"  {len(report.kernels)} kernels, and {len(report.fallbacks)} operators left to PyTorch")


def run_demo() -> None:
    on_gpu = torch.cuda.is_available()
    print(f"Tilewright {tw.__version__} on {torch.cuda.get_device_name() if on_gpu else 'the CPU'}")
    setting = ("cuda", torch.float16) if on_gpu else ("cpu", torch.float32)  # Most CPUs are slow in float16.
    with torch.no_grad():
        _tile_program(*setting)
        _model(*setting)
