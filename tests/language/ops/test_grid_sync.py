"""`T.sync_grid`: between launches, and as a barrier of resident blocks."""

import pytest
import torch

import tilewright as tw
import tilewright.language as T
from tests.executor.library.binding import Library
from tests.executor.saved.test_launches import read
from tests.language.helpers import check, run, whole
from tests.runtime.fake_gpu import on_gpu
from tilewright.runtime.cuda_graph import CudaGraph


def test_a_grid_barrier_orders_all_blocks(target):
    @T.prim_func
    def main(X: T.Tensor((6, 32)), Twice: T.Tensor((6, 32)), Y: T.Tensor((6, 32))):
        with T.Kernel(6, threads=32) as block:
            shift = X[0, 0]
            for j in T.Parallel(32):
                Twice[block, j] = 2 * X[block, j]
            T.sync_grid()
            for j in T.Parallel(32):
                Y[block, j] = Twice[5 - block, j] + shift

    x = whole(6, 32)
    check(run(main, target, x)["Y"], 2 * x.flip(0) + x[0, 0])


def test_what_the_chip_holds_outlives_grid_barriers_in_a_loop(target):
    @T.prim_func
    def main(A: T.Tensor((6, 32)), B: T.Tensor((6, 32))):
        with T.Kernel(6, threads=32) as block:
            t, first = T.get_thread_binding(), A[block, 0]
            row, own = T.alloc_fragment(32, "float32"), T.alloc_var("float32", A[block, t])
            s = T.alloc_shared((2, 32), "float32")
            T.copy(A[block, :], s[0, :])
            for _ in T.serial(2):
                T.copy(A[(block + 1) % 6, :], row)
                T.sync_grid()
                T.copy(row, A[block, :])
                T.sync_grid()
            B[block, t] = own + first + s[0, 31 - t]

    a = whole(6, 32)
    got = run(main, target, a)
    check(got["A"], a.roll(-2, 0))
    check(got["B"], a + a[:, :1] + a.flip(1))


def test_a_variable_that_a_blocks_threads_share_can_place_a_tile_after_a_grid_barrier(target):
    @T.prim_func
    def main(Order: T.Tensor((3,), "int32"), A: T.Tensor((3, 32)), B: T.Tensor((3, 32))):
        with T.Kernel(3, threads=32) as block:
            source = Order[block]
            T.sync_grid()
            Order[block] = 0
            T.copy(A[source, :], B[block, :])

    a = whole(3, 32)
    check(run(main, target, torch.tensor([2, 0, 1], dtype=torch.int32), a)["B"], a[[2, 0, 1]])


@pytest.mark.parametrize("loop", ["for", "while", "break", "continue"])
def test_a_grid_barrier_may_stand_under_run_time_control_flow(target, loop):
    @T.prim_func
    def main(A: T.Tensor((6, 32)), N: T.Tensor((1,), "int32"), B: T.Tensor((6, 32))):
        with T.Kernel(3, 2, threads=32) as (x, y):
            block, t = y * 3 + x, T.get_thread_binding()
            first, done = A[block, 0], T.alloc_var("int32")
            row, seen = T.alloc_fragment(32, "float32"), T.alloc_shared(32, "float32")
            T.clear(seen)

            @T.macro
            def rotate():
                T.copy(A[(block + 1) % 6, :], row)
                T.sync_grid()
                T.copy(row, A[block, :])
                for j in T.Parallel(32):
                    seen[j] += row[j]
                T.sync_grid()

            if loop == "for":
                for _ in T.serial(N[0]):
                    rotate()
            elif loop == "while":
                while done < N[0]:
                    rotate()
                    done += 1
            else:
                for step in T.serial(N[0] + 2):
                    if step >= N[0]:
                        if loop == "break":
                            break
                        continue
                    rotate()
            B[block, t] = first + seen[31 - t]

    a = whole(6, 32)
    for rounds in (0, 3):
        got = run(main, target, a.clone(), torch.tensor([rounds], dtype=torch.int32))
        check(got["A"], a.roll(-rounds, 0))
        check(got["B"], a[:, :1] + sum((a.roll(-k - 1, 0) for k in range(rounds)), 0 * a).flip(1))


def test_blocks_that_disagree_about_a_grid_barrier_are_a_fault():
    @T.prim_func
    def main(A: T.Tensor((2,))):
        with T.Kernel(2, threads=32) as block:
            if block == 1:
                T.sync_grid()
            A[block] = 1

    with pytest.raises(tw.TilewrightError, match="disagree"):
        run(main, "sim")


def power_iteration():
    """Multiplies all rows by W in each round, and hands each block's rows to its neighbour."""
    n = T.dynamic("n")

    @T.prim_func
    def main(X: T.Tensor((n, 64, 32), "float16"), W: T.Tensor((32, 32), "float16"), rounds: T.int32):
        with T.Kernel(n) as block:
            x, w = T.alloc_shared((64, 16), "float16"), T.alloc_shared((16, 32), "float16")
            y = T.alloc_fragment((64, 32), "float32")
            for _ in T.serial(rounds):
                T.clear(y)
                for k in T.Pipelined(2, num_stages=2):
                    T.copy(X[(block + 1) % n, 0, k * 16], x)
                    T.copy(W[k * 16, 0], w)
                    T.gemm(x, w, y)
                T.sync_grid()
                T.copy(y, X[block, :, :])
                T.sync_grid()

    return main


def test_grids_that_fit_and_grids_that_do_not_give_the_same(target):
    main, order = power_iteration(), torch.randperm(32)
    for blocks in (1, 3, 5, *(131, 5000) * target.startswith("cuda")):
        x = whole(blocks, 64, 32, dtype=torch.float16)
        check(run(main, target, x, torch.eye(32).half()[:, order], 2)["X"], x.roll(-2, 0)[..., order[order]])


def test_the_launch_is_cooperative_and_keeps_its_pipeline():
    report = str(tw.compile(power_iteration(), target="cuda -arch=sm_90a").report())
    assert "cooperative launch" in report and "wgmma" in report and "cp.async" in report
    assert "serialised" not in report


def test_roles_meet_at_a_grid_barrier(target):
    @T.prim_func
    def main(A: T.Tensor((4, 32)), rounds: T.int32):
        with T.Kernel(4, threads=256) as block:
            row = T.alloc_shared(32, "float32")
            for _ in T.serial(rounds):
                with T.ws(0):
                    T.copy(A[(block + 1) % 4, :], row)
                T.sync_grid()
                with T.ws(1):
                    T.copy(row, A[block, :])
                T.sync_grid()

    a = whole(4, 32)
    check(run(main, target, a, 3)["A"], a.roll(-3, 0))


def rotated(x, rounds: T.int32):
    rows = T.dynamic("rows")
    x: T.Tensor[[rows, 32], T.float32]
    y = T.empty((rows, 32), T.float32)
    with T.Kernel(rows, threads=32) as block:
        row = T.alloc_fragment(32, "float32")
        T.copy(x[block, :], y[block, :])
        for _ in T.serial(rounds):
            T.sync_grid()
            T.copy(y[(block + 1) % rows, :], row)
            T.sync_grid()
            T.copy(row, y[block, :])
    return y


def test_only_resident_blocks_are_launched_and_all_together(gpu):
    x, y = on_gpu(torch.zeros(10**4, 64, 32).half()), on_gpu(torch.zeros(32, 32).half())
    main = tw.compile(power_iteration(), target="cuda -arch=sm_90a")
    main(x, y, 2)
    CudaGraph([lambda: main(x, y, 2)], 0)()
    assert [launch.cooperative for launch in gpu.launches] == [False, True] * 2
    assert all(launch.grid[0] < 10**4 and not launch.dependent for launch in gpu.launches[1::2])


class Ring(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.kernel = tw.jit(rotated)

    def forward(self, x):
        return self.kernel(x + 1, 3) * 2


def test_an_engine_launches_cooperatively(tmp_path):
    x = whole(7, 32)
    engine = tw.compile_model(Ring(), (x,), target="sim")
    check(engine(x), (x + 1).roll(-3, 0) * 2)
    engine.save(tmp_path / "engine")
    launches = [launch for kernel in read(tmp_path / "engine").kernels for launch in kernel.launches]
    assert sum(launch.cooperative for launch in launches) == 1


@pytest.mark.skipif(not torch.cuda.is_available(), reason="it needs a GPU")
def test_live_saved_and_exported_engines_keep_the_barrier(tmp_path):
    x = whole(6000, 32).cuda()
    engine = tw.compile_model(Ring(), (x,))
    engine.save(tmp_path / "engine")
    engine.export_library(tmp_path / "ring")
    library = Library(tmp_path / "ring")
    for each in (engine, tw.load_engine(tmp_path / "engine"), lambda x: library(x)[0]):
        assert all(each(x + step).equal((x + step + 1).roll(-3, 0) * 2) for step in range(4))
    library.close()
