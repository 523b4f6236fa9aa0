"""Integers wrap as PyTorch's do, and a division by zero is a fault."""

import subprocess
import sys

import pytest
import torch

import tilewright as tw
import tilewright.language as T
from tilewright.errors import KernelFault


@pytest.mark.parametrize("name", ["int8", "uint8", "int16", "int32", "int64"])
def test_data_wraps_at_every_width(target, device, name):
    limits, dtype = torch.iinfo(getattr(torch, name)), T.dtype(name)
    large = limits.max // 2 + 7

    @T.prim_func
    def main(X: T.Tensor((8,), name), Y: T.Tensor((8,), name), Z: T.Tensor((3, 8), name)):
        with T.Kernel(1, threads=32):
            for i in T.Parallel(8):
                x, y = X[i], Y[i]
                Z[0, i] = (x * dtype(large) + y) % dtype(100) + x * dtype(large) // dtype(large)
                Z[1, i] = dtype(x + dtype(large) > x) + (x * dtype(6)) % dtype(3) + ((x * x) >> 3) + ((x << 5) >> 5)
                Z[2, i] = (x << y) + (x >> y) + -x // dtype(3) + abs(x) % dtype(7)

    x = torch.tensor([limits.min, limits.min + 1, 0, 3, 77, large, limits.max - 1, limits.max], dtype=dtype.as_torch())
    y = torch.tensor([1, 100, 2, limits.bits, 7, 5, 70, 3], dtype=x.dtype)
    wanted = [
        (x * large + y) % 100 + x * large // large,
        (x + large > x).to(x.dtype) + (x * 6) % 3 + ((x * x) >> 3) + ((x << 5) >> 5),
        (x << y) + (x >> y) + -x // 3 + abs(x) % 7,
    ]
    assert torch.equal(tw.compile(main, 2, target=target)(x.to(device), y.to(device)).cpu(), torch.stack(wanted))


def test_hashes_of_indices_sizes_and_arguments_wrap(target, device):
    n = T.dynamic("n")

    @T.prim_func
    def main(Z: T.Tensor((4, n), "int32"), seed: T.int32):
        with T.Kernel(T.ceildiv(n, 32), threads=32) as block:
            for lane in T.Parallel(32):
                i = block * 32 + lane
                Z[0, i] = ((i * 1103515245 + 12345) >> 16) % 1000
                Z[1, i] = (seed + i) % 7 + (seed * 4 + i) // 4
                Z[2, i] = T.int64(n * 1103515245 + lane) // 2**20
                Z[3, i] = (T.int32(2**31 - 1) + 2) // 2

    kernel, i = tw.compile(main, target=target), torch.arange(70, dtype=torch.int32)
    for seed in (5, 2**28, 2**31 - 9, -(2**31)):
        kernel(z := torch.empty(4, 70, dtype=torch.int32, device=device), seed)
        zero = torch.zeros_like(i)
        wanted = [
            ((i * 1103515245 + 12345) >> 16) % 1000,
            (seed + i) % 7 + ((zero + seed) * 4 + i) // 4,
            ((zero + 70) * 1103515245 + i % 32) // 2**20,
            (zero + (2**31 - 1) + 2) // 2,
        ]
        assert torch.equal(z.cpu(), torch.stack(wanted))


def test_a_slice_at_a_loaded_offset_has_a_static_length(target, device):
    @T.prim_func
    def main(A: T.Tensor((T.dynamic("n", "int64"),), "float32"), K: T.Tensor((1,), "int32"), B: T.Tensor((32,))):
        with T.Kernel(1, threads=32):
            part = A[K[0] * 64 // 2 : (K[0] + 1) * 64 // 2]
            assert part.shape == (32,)
            T.copy(part, B)

    a = torch.randn(100, device=device)
    assert torch.equal(tw.compile(main, 2, target=target)(a, torch.tensor([2], device=device).int()), a[64:96])


def test_a_computed_extent_that_would_wrap_is_refused():
    m = T.dynamic("m")

    @T.prim_func
    def main(A: T.Tensor((m,), "int8"), B: T.Tensor((m * m,), "int8")):
        with T.Kernel(1, threads=32):
            B[0] = A[0]

    with pytest.raises(tw.TilewrightError, match="does not fit int32"):
        tw.compile(main, 1, target="cpu")(torch.zeros(50_000, dtype=torch.int8))


def quotients(through_fragments):
    @T.prim_func
    def main(A: T.Tensor((40,), "int32"), B: T.Tensor((40,), "int32"), C: T.Tensor((40,), "int32")):
        with T.Kernel(2, threads=32) as block:
            if through_fragments:
                a, b = T.alloc_fragment((32,), "int32"), T.alloc_fragment((32,), "int32")
                T.copy(A[block * 32], a)
                T.copy(B[block * 32], b)
                for i in T.Parallel(32):
                    a[i] = a[i] // b[i] + a[i] % b[i] if a[i] != 7 else 0
                T.copy(a, C[block * 32])
            else:
                for i in T.Parallel(32):
                    a, b = A[block * 32 + i], B[block * 32 + i]
                    C[block * 32 + i] = a // b + a % b if a != 7 else 0

    return main


@pytest.mark.parametrize("through_fragments", [False, True])
def test_division_by_zero_is_a_fault_unless_it_is_padding_or_not_reached(target, device, through_fragments):
    kernel = tw.compile(quotients(through_fragments), 2, target=target)
    a, b = torch.arange(40, dtype=torch.int32), torch.full((40,), -3, dtype=torch.int32)
    wanted = a // b + a % b
    a[0], b[0], wanted[0], b[7], wanted[7] = -(2**31), -1, -(2**31), 0, 0
    assert torch.equal(kernel(a.to(device), b.to(device)).cpu(), wanted)
    if device == "cpu":
        b[9] = 0
        with pytest.raises(KernelFault, match="division by zero"):
            kernel(a, b)


def test_infinity_in_eight_bits(target, device):
    @T.prim_func
    def main(B: T.Tensor((3, 8), "float8_e5m2")):
        with T.Kernel(1, threads=32):
            T.fill(B[0, :], -T.infinity("float8_e5m2"))
            T.fill(B[1, :], T.infinity("float8_e5m2"))
            T.fill(B[2, :], 1e9)

    assert tw.compile(main, 0, target=target)().float()[:, 0].tolist() == [-torch.inf, torch.inf, 57344]


ASSERTS = """
import sys, torch, tilewright as tw, tilewright.language as T

@T.prim_func
def main(A: T.Tensor((40,), "int32")):
    with T.Kernel(1, threads=32):
        for i in T.Parallel(40):
            T.device_assert(A[i] < 39, "100% of ids must be small")

kernel = tw.compile(main, target=sys.argv[1])
kernel(ids := torch.zeros(40, dtype=torch.int32, device=sys.argv[2]))
print("passed with", ids.sum().item())
kernel(ids + 39)
ids.cpu()
"""


def test_a_false_assertion_stops_the_kernel_with_its_message(target, device, tmp_path):
    """In a process of its own, since a device-side assertion ends that process's use of the GPU."""
    if "arch" in target:
        pytest.skip("no chip differs here")
    (script := tmp_path / "asserts.py").write_text(ASSERTS)
    done = subprocess.run([sys.executable, script, target, device], capture_output=True, text=True, timeout=120)
    assert done.returncode == 1 and "passed with 0" in done.stdout, done.stderr
    assert "100% of ids must be small" in done.stderr and "asserts.py:8" in done.stderr
    assert ("device-side assert" if device == "cuda" else "KernelFault") in done.stderr
