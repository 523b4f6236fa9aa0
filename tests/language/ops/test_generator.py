"""The random generator that each thread has."""

import pytest
import torch

import tilewright.language as T
from tests.language.helpers import run


def test_draws_follow_philox_from_their_offset_even_if_it_was_set_in_a_branch(target):
    @T.prim_func
    def main(Seed: T.Tensor(1, "int64"), Drawn: T.Tensor((64, 7), "int64"), Pure: T.Tensor((64, 7), "int64")):
        with T.Kernel(2, threads=32) as block:
            row = block * 32 + T.get_thread_binding()
            if Seed[0] != 0:
                T.rng_init(Seed[0], off=2**33 + 3)
            for n in T.serial(7):
                T.rng_rand()
                Drawn[row, n] = T.rng_rand()
                draw = T.int64(2**33 + 4) + 2 * n
                Pure[row, n] = T.philox(Seed[0], draw // 4, row, draw % 4)

    got = run(main, target, torch.tensor([2**40 + 5]))
    assert torch.equal(got["Drawn"], got["Pure"]) and len(got["Drawn"].unique()) == 64 * 7


def test_a_thread_draws_for_its_parallel_iterations_in_order(target):
    @T.prim_func
    def main(Drawn: T.Tensor((8, 16), "uint32"), Pure: T.Tensor((8, 16), "uint32"), Zeros: T.Tensor((16, 8))):
        with T.Kernel(1, threads=1):
            T.rng_init(42, 7)
            transposed = T.alloc_fragment((16, 8), "uint32")  # Its registers run along `i`.
            T.copy(Zeros, transposed)
            for i, j in T.Parallel(8, 16):
                Drawn[i, j] = T.rng_rand() + transposed[j, i]
                Pure[i, j] = T.philox(42, (i * 16 + j) // 4, 7, j % 4)

    got = run(main, target)
    assert got["Drawn"].tolist() == got["Pure"].tolist()


@pytest.mark.parametrize("bit", [32, 64])
def test_floats_are_uniform_or_normal(target, bit):
    @T.prim_func
    def main(Uniform: T.Tensor(8192, f"float{bit}"), Normal: T.Tensor(8192, f"float{bit}")):
        with T.Kernel(1):
            T.rng_init(1)
            for i in T.Parallel(8192):
                Uniform[i], Normal[i] = T.rng_rand_float(bit), T.rng_rand_float(bit, "normal")

    got, shares = run(main, target), (torch.arange(8192) + 0.5) / 8192
    assert got["Uniform"].min() > 0 and got["Uniform"].max() <= 1
    for values in (got["Uniform"], torch.special.ndtr(got["Normal"])):
        assert (values.sort().values - shares).abs().max() < 1.95 / 8192**0.5  # Kolmogorov's test, at 0.1%.
