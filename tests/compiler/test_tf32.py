"""float32 operands reach the tensor cores rounded to nearest, whichever way they travel."""

import pytest
import torch

import tilewright as tw
import tilewright.language as T

M, N, K = 64, 64, 96
PATHS = {
    "plain": {},
    "no TMA": {"tl.disable_tma_lower": True},
    "no wgmma": {"tl.disable_wgmma": True},
    "A in registers": {},
    "A read again": {},
    "not pipelined": {"tl.disable_tma_lower": True},
    "A transposed": {},
    "A transposed, no TMA": {"tl.disable_tma_lower": True},
}


def gemm(path):
    order = -1 if "transposed" in path else 1

    @T.prim_func
    def main(A: T.Tensor((M, K)[::order]), B: T.Tensor((N, K)), C: T.Tensor((M, N)), Seen: T.Tensor((M, K))):
        with T.Kernel(1, threads=128):
            a = (T.alloc_fragment if path == "A in registers" else T.alloc_shared)((M, 32)[::order], "float32")
            b, total = T.alloc_shared((N, 32), "float32"), T.alloc_fragment((M, N), "float32")
            T.clear(total)
            for k in T.Pipelined(K // 32, num_stages=0 if path == "not pipelined" else 2):
                T.copy(A[(0, k * 32)[::order]], a)
                T.copy(B[0, k * 32], b)
                T.gemm(a, b, total, order < 0, transpose_B=True)
                if path in ("A in registers", "A read again"):
                    T.copy(a, Seen[0, k * 32])
            T.copy(total, C)

    return main


def to_tf32(x):
    return ((x.view(torch.int32) + 0x1000) & ~0x1FFF).view(torch.float32)


@pytest.mark.parametrize("path", PATHS)
def test_operands_are_rounded_and_other_readers_see_every_bit(target, device, path):
    if target == "cpu" or ("sm_80" in target and path not in ("plain", "A in registers")):
        pytest.skip("this target has no such path")
    # An odd last bit is never a tie.
    a, b = (((torch.rand(n, K, device=device) + 1).view(torch.int32) | 1).view(torch.float32) for n in (M, N))
    kernel = tw.compile(gemm(path), [2, 3], target=target, pass_configs=PATHS[path])
    c, seen = kernel(a.T.contiguous() if "transposed" in path else a, b)
    torch.testing.assert_close(c.double(), to_tf32(a).double() @ to_tf32(b).double().T, rtol=1e-5, atol=0)
    if path in ("A in registers", "A read again"):
        assert torch.equal(seen, a)


@pytest.mark.parametrize("path", ["plain", "no TMA", "A in registers", "not pipelined", "A transposed"])
def test_rounding_does_not_cost_wgmma(path):
    report = tw.compile(gemm(path), target="cuda -arch=sm_90a", pass_configs=PATHS[path]).report()
    assert any("wgmma" in each for each in report.instructions) and not report.serialised, report
    assert ("TMA load" in report.instructions) == (not PATHS[path])


def test_tma_rounds_ties_to_even(target, device):
    kernel = tw.compile(gemm("plain"), [2, 3], target=target)
    if "TMA load" not in kernel.report().instructions:
        pytest.skip("this target has no TMA")
    a = torch.zeros(M, K, device=device)
    a[:4, 0] = torch.tensor([2049, 2051, -2049, 4095])
    assert kernel(a, torch.eye(N, K, device=device))[0][:4, 0].tolist() == [2048, 2052, -2048, 4096]
