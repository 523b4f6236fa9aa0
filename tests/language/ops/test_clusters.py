"""Explicit clusters: ranks, barriers and copies between blocks."""

import pytest
import torch

import tilewright as tw
import tilewright.language as T
from tests.language.helpers import check, run, whole


@pytest.fixture
def clusters(target):
    """A target that has clusters."""
    if "-arch" in target or (target == "cuda" and torch.cuda.get_device_capability()[0] not in (9, 10)):
        pytest.skip("this chip has no clusters")
    return target


def ranks_of(x, y, z, dims):
    return x % dims[0] + dims[0] * (y % dims[1] + dims[1] * (z % dims[2]))


def test_ranks_count_x_fastest_and_need_no_hardware(target):
    @T.prim_func
    def main(R: T.Tensor((2, 6, 4), "int32")):
        with T.ClusterKernel(4, 6, 2, cluster_dims=(2, 3, 1), threads=32) as (x, y, z):
            R[z, y, x] = T.block_rank_in_cluster()

    z, y, x = torch.meshgrid(*map(torch.arange, (2, 6, 4)), indexing="ij")
    check(run(main, target)["R"], ranks_of(x, y, z, (2, 3, 1)))


def test_a_tile_reaches_the_next_rank_of_a_cluster_with_three_axes(clusters):
    @T.prim_func
    def main(A: T.Tensor((2, 4, 4, 8, 32)), B: T.Tensor((2, 4, 4, 8, 32))):
        with T.ClusterKernel(4, 4, 2, cluster_dims=(2, 2, 2), threads=32) as (x, y, z):
            T.use_swizzle(2)
            own, got = T.alloc_shared((8, 32), "float32"), T.alloc_shared((8, 32), "float32")
            T.copy(A[z, y, x, :, :], own)
            T.copy_cluster(own, got, dst_block=(T.block_rank_in_cluster() + 1) % 8)
            T.cluster_sync()
            T.copy(got, B[z, y, x, :, :])

    def by_rank(t):
        return t.view(2, 2, 2, 2, 2, -1).permute(1, 3, 0, 2, 4, 5).reshape(4, 8, -1)

    a = whole(2, 4, 4, 8, 32)
    check(by_rank(run(main, clusters, a)["B"]), by_rank(a).roll(1, 1))
    assert "tw::copy_to_block" in tw.compile(main, target="sim").get_kernel_source()


def test_ragged_parts_and_fragments_are_sent_and_converted(clusters):
    @T.prim_func
    def main(A: T.Tensor((2, 5, 7)), B: T.Tensor((2, 10, 9), "float16")):
        with T.ClusterKernel(2, cluster_dims=2, threads=64) as x:
            own, held = T.alloc_shared((5, 7), "float32"), T.alloc_fragment((5, 7), "float32")
            got = T.alloc_shared((10, 9), "float16")
            T.clear(got)
            T.cluster_arrive()
            T.copy(A[x, :, :], own)
            T.copy(own, held)
            T.cluster_wait()
            T.copy_cluster(own, got[0:5, 1:8], dst_block=1 - x)
            T.copy_cluster(held, got[5, 4], dst_block=1 - x)
            T.cluster_sync()
            T.copy(got, B[x, :, :])

    a, want = whole(2, 5, 7), torch.zeros(2, 10, 9)
    want[:, :5, 1:8], want[:, 5:, 4:] = a.flip(0), a.flip(0)[..., :5]
    check(run(main, clusters, a)["B"], want)


@pytest.mark.parametrize("sender", ["block", "role", "thread"])
def test_remote_barriers_order_a_stream_of_gemm_operands(clusters, sender):
    @T.prim_func
    def main(A: T.Tensor((3, 64, 32), "float16"), B: T.Tensor((32, 16), "float16"), C: T.Tensor((64, 16))):
        with T.ClusterKernel(2, cluster_dims=2, threads=256):
            own, got = T.alloc_shared((64, 32), "float16"), T.alloc_shared((64, 32), "float16")
            b, c = T.alloc_shared((32, 16), "float16"), T.alloc_fragment((64, 16), "float32")
            full, empty = T.alloc_cluster_barrier(1), T.alloc_cluster_barrier([128])
            t = T.get_thread_binding()
            if T.block_rank_in_cluster() == 0:
                for k in T.serial(3):
                    T.copy(A[k, :, :], own)
                    if {"block": True, "role": t >= 128, "thread": t == 5}[sender]:
                        T.mbarrier_wait_parity(empty, (k + 1) % 2)
                        T.copy_cluster(own, got, dst_block=1, remote_barrier=full[0])
                    T.sync_threads()
            else:
                with T.ws(0):
                    T.copy(B, b)
                    T.clear(c)
                    for k in T.serial(3):
                        T.mbarrier_wait_parity(full, k % 2)
                        T.gemm(got, b, c)
                        named = empty[0]
                        T.mbarrier_arrive(named, 0)
                    T.copy(c, C)

    a, b = whole(3, 64, 32, dtype=torch.float16), whole(32, 16, dtype=torch.float16)
    check(run(main, clusters, a, b)["C"], a.double().sum(0) @ b.double())


def test_the_cluster_barrier_orders_tensors_on_a_grid_of_any_size(clusters):
    n = T.dynamic("n")

    @T.prim_func
    def main(A: T.Tensor((n, 40))):
        with T.Kernel(n, cluster_dims=3, threads=64) as x:
            row = T.alloc_fragment(40, "float32")
            T.cluster_arrive_relaxed()
            T.cluster_wait()
            for _ in T.serial(2):
                T.copy(A[x // 3 * 3 + (x + 1) % 3, :], row)
                T.cluster_sync()
                T.copy(row, A[x, :])
                T.cluster_sync()

    a = whole(9, 40)
    check(run(main, clusters, a)["A"], a.view(3, 3, 40).roll(-2, 1).view(9, 40))
    if clusters != "cuda":
        with pytest.raises(tw.TilewrightError, match="whole clusters of 3"):
            run(main, clusters, a[:2])


@pytest.mark.parametrize(("mask", "sources"), [(0b1111, [0, 0, 0, 0]), (0b1010, [0, 1, 2, 1]), (None, [0, 1, 0, 1])])
def test_a_mask_gives_its_ranks_the_lowest_ones_tile(target, mask, sources):
    @T.prim_func
    def main(A: T.Tensor((8, 32)), Rows: T.Tensor((2, 4), "int32"), B: T.Tensor((2, 4, 32))):
        with T.ClusterKernel(4, 2, cluster_dims=(2, 2), threads=32) as (x, y):
            tile, row = T.alloc_shared(32, "float32"), Rows[y, x]
            T.copy_cluster(A[row, :], tile, cluster_mask=mask or 0b0101 << x % 2)
            T.copy(tile, B[y, x, :])

    a, rows = whole(8, 32), torch.randperm(8, dtype=torch.int32).view(2, 4)
    taken = rows.view(2, 2, 2).transpose(0, 1).reshape(2, 4)[:, sources]
    check(run(main, target, a, rows)["B"], a[taken.view(2, 2, 2).transpose(0, 1).reshape(2, 4)])


def exchange(*steps):
    @T.prim_func
    def main(A: T.Tensor((2, 32))):
        with T.ClusterKernel(2, cluster_dims=2, threads=32) as x:
            own, got = T.alloc_shared(32, "float32"), T.alloc_shared(32, "float32")
            T.copy(A[x, :], own)
            T.copy_cluster(own, got, dst_block=1 - x)
            for step in steps:
                step()
            T.copy(got, A[x, :])

    return main


@pytest.mark.parametrize(
    ("steps", "report"),
    [
        ((T.cluster_arrive_relaxed, T.cluster_wait), "race"),
        ((T.cluster_arrive, T.cluster_arrive), "twice"),
        ((T.cluster_wait,), "has not arrived"),
    ],
)
def test_the_simulator_reports_a_misused_cluster_barrier(steps, report):
    with pytest.raises(tw.TilewrightError, match=report):
        run(exchange(*steps), "sim", whole(2, 32))


def test_a_program_may_end_between_an_arrival_and_its_wait(clusters):
    a = whole(2, 32)
    check(run(exchange(T.cluster_sync, T.cluster_arrive), clusters, a)["A"], a.flip(0))


def test_a_chip_without_clusters_refuses_blocks_that_work_together():
    with pytest.raises(tw.TilewrightError, match="clusters, which sm_80 does not have"):
        run(exchange(T.cluster_sync), "sim -arch=sm_80")


def test_the_wrappers_compile_for_the_gpu():
    for arch in ("sm_90a", "sm_100"):
        assert "clusters of 2 blocks" in str(tw.compile(exchange(T.cluster_sync), target=f"cuda -arch={arch}").report())


def own_tensor(table):
    return T.make_tensor(T.int64(table[T.get_block_binding()]), 32, "int32")


@pytest.mark.parametrize(
    ("dims", "body", "message"),
    [
        (3, None, "4 block.* along x do not make whole clusters of 3"),
        ((1, 2), None, "along y"),
        (32, None, "from 1 to 16 blocks"),
        (2, lambda a, s: T.copy_cluster(s, s, dst_block=2), "one of the cluster's 2"),
        (2, lambda a, s: T.copy_cluster(s, s, block=1), "no argument `block`"),
        (2, lambda a, s: T.copy_cluster(s, a[0:32], dst_block=1), "to a shared buffer"),
        (2, lambda a, s: T.copy_cluster(a[0], s, cluster_mask=4), "a bit for each of 2"),
        (2, lambda a, s: T.copy_cluster(a[s[0]], s, cluster_mask=3), "cannot tell where"),
        (2, lambda a, s: T.copy_cluster(own_tensor(a), s, cluster_mask=3), "each block has its own"),
        (2, lambda a, s: (T.copy_cluster(a[a[0]], s, cluster_mask=3), T.clear(a)), "cannot write it"),
    ],
)
def test_mistakes_are_refused(dims, body, message):
    with pytest.raises(tw.TilewrightError, match=message):

        @T.prim_func
        def main(A: T.Tensor((64,), "int32")):
            with T.ClusterKernel(4, cluster_dims=dims):
                body(A, T.alloc_shared(32, "int32"))
