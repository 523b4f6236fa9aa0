"""Valid programs at the edge of what a pass may assume. Each must compile, and give the right value."""

import pytest
import torch

import tilewright as tw
import tilewright.language as T

HALF, FLOAT, INT = "float16", "float32", "int32"


@pytest.fixture
def gpu_target(target):
    if target == "cpu":
        pytest.skip("the cpu target has none of these passes")
    return target


@pytest.fixture
def run(gpu_target, device):
    """Calls a program, whose last argument is given as zeros, and returns that."""

    def call(program, *inputs, **schedule):
        kernel = tw.compile(program, target=gpu_target, pass_configs={"tw.schedule": schedule})
        *inputs, out = [x.to(device) if torch.is_tensor(x) else x for x in inputs]
        kernel(*inputs, out)
        return out.cpu()

    return call


def whole(*shape, dtype=torch.float32):
    return torch.randint(-3, 4, shape).to(dtype)


# ---- Replicas ----


def test_replicas_do_not_race_on_a_fragment_that_goes_through_shared_memory(run):
    @T.prim_func
    def main(X: T.Tensor((64, 64), FLOAT), Y: T.Tensor((2, 64), FLOAT)):
        with T.Kernel(1, threads=128):
            x = T.alloc_fragment((64, 64), FLOAT)
            rows, columns = T.alloc_fragment(64, FLOAT), T.alloc_fragment(64, FLOAT)
            T.copy(X, x)
            T.reduce_sum(x, rows, dim=1)
            T.reduce_sum(x, columns, dim=0)
            for i in T.Parallel(64):
                rows[i] += columns[i]
                columns[i] += rows[i]
            T.copy(rows, Y[0, :])
            T.copy(columns, Y[1, :])

    x = whole(64, 64)
    assert torch.equal(run(main, x, torch.zeros(2, 64)), torch.stack([x.sum(1) + x.sum(0), x.sum(1) + 2 * x.sum(0)]))


def test_the_threads_running_totals_count_each_iteration_once(run):
    @T.prim_func
    def main(X: T.Tensor(24, FLOAT), Y: T.Tensor(1, FLOAT)):
        with T.Kernel(1, threads=128):
            total = T.alloc_var(FLOAT, 0)
            for i in T.Parallel(24):
                total += X[i]
            T.atomic_add(Y[0], total)

    assert run(main, torch.ones(24), torch.zeros(1)).item() == 24


def test_a_short_loop_may_use_the_old_value_of_an_atomic(run):
    @T.prim_func
    def main(Bins: T.Tensor(24, INT), Counts: T.Tensor(32, INT), Slots: T.Tensor(24, INT)):
        with T.Kernel(1, threads=128):
            for i in T.Parallel(24):
                Slots[i] = T.atomic_add(Counts[Bins[i]], 1, return_prev=True)

    bins, counts = torch.randperm(24).int(), torch.arange(32).int()
    assert torch.equal(run(main, bins, counts, torch.zeros(24).int()), bins)


# ---- Ordering ----


def test_atomics_with_different_operators_keep_their_order(run):
    @T.prim_func
    def main(Y: T.Tensor(128, INT)):
        with T.Kernel(1, threads=128):
            for i in T.Parallel(128):
                T.atomic_add(Y[i], 3)
            for i in T.Parallel(128):
                T.atomic_max(Y[127 - i], 5)

    assert run(main, torch.zeros(128).int()).tolist() == [5] * 128


def test_threads_may_pass_data_to_each_other_inside_a_branch(run):
    @T.prim_func
    def main(X: T.Tensor(128, FLOAT), Y: T.Tensor(128, FLOAT)):
        with T.Kernel(1, threads=128):
            shared, thread = T.alloc_shared(100, FLOAT), T.get_thread_binding()
            if thread < 100:
                shared[thread] = X[thread]
                for step in range(3):
                    other = shared[(thread + 33 + step) % 100]
                    if thread % 2 == 0:
                        shared[thread] += other
                Y[thread] = shared[99 - thread]
            else:
                Y[thread] = -1

    x = whole(128)
    want = x[:100].clone()
    for step in range(3):
        want[::2] += want.roll(-33 - step)[::2]
    assert torch.equal(run(main, x, torch.zeros(128)), torch.cat([want.flip(0), -torch.ones(28)]))


def test_a_pipelined_copy_may_overwrite_part_of_another(run):
    @T.prim_func
    def main(X: T.Tensor((128, 64), FLOAT), Y: T.Tensor((32, 64), FLOAT)):
        with T.Kernel(1, threads=128):
            x, total = T.alloc_shared((32, 64), FLOAT), T.alloc_fragment((32, 64), FLOAT)
            T.clear(total)
            for step in T.Pipelined(4, num_stages=3):
                T.copy(X[step * 32, 0], x)
                T.copy(X[step * 32, 0], x[4:12, 32:64])
                for i, j in T.Parallel(32, 64):
                    total[i, j] += x[i, j]
            T.copy(total, Y)

    x = whole(128, 64)
    want = x.view(4, 32, 64).sum(0)
    want[4:12, 32:] = want[:8, :32]
    assert torch.equal(run(main, x, torch.zeros(32, 64)), want)


def test_the_last_gemms_operand_may_be_read_earlier_in_the_step(run):
    @T.prim_func
    def main(K: T.Tensor((192, 64), HALF), V: T.Tensor((192, 64), HALF), Y: T.Tensor((64, 64), FLOAT)):
        with T.Kernel(1, threads=128):
            k, v = T.alloc_shared((64, 64), HALF), T.alloc_shared((64, 64), HALF)
            score, total = T.alloc_fragment((64, 64), FLOAT), T.alloc_fragment((64, 64), FLOAT)
            weight = T.alloc_fragment((64, 64), HALF)
            T.clear(total)
            for step in T.Pipelined(3, num_stages=2):
                T.copy(K[step * 64, 0], k)
                T.copy(V[step * 64, 0], v)
                T.gemm(k, k, score, transpose_B=True, clear_accum=True)
                T.copy(score, weight)
                for i, j in T.Parallel(64, 64):
                    weight[i, j] += v[j, 0]
                T.gemm(weight, v, total)
            T.copy(total, Y)

    k, v = whole(3, 64, 64), whole(3, 64, 64)
    want = ((k @ k.mT + v[:, None, :, 0]) @ v).sum(0)
    assert torch.equal(run(main, k.flatten(0, 1).half(), v.flatten(0, 1).half(), torch.zeros(64, 64)), want)


def test_a_split_loop_leaves_its_last_operand_for_a_reader_of_part_of_it(run):
    @T.prim_func
    def main(X: T.Tensor((64, 256), HALF), Y: T.Tensor((64, 64), FLOAT)):
        with T.Kernel(1, threads=128):
            x, total = T.alloc_shared((64, 64), HALF), T.alloc_fragment((64, 64), FLOAT)
            T.clear(total)
            for step in T.Pipelined(4, num_stages=2, split=2):
                T.copy(X[0, step * 64], x)
                T.gemm(x, x, total)
            T.clear(x[:8, :])
            for i, j in T.Parallel(64, 64):
                Y[i, j] = total[i, j] + x[i, j]

    x = whole(64, 256)
    want = sum(part @ part for part in x.split(64, 1))
    want[8:] += x[8:, 192:]
    assert torch.equal(run(main, x.half(), torch.zeros(64, 64)), want)


def test_a_sum_that_no_step_reaches_keeps_its_value(run):
    @T.prim_func
    def main(X: T.Tensor((64, 32), FLOAT), steps: T.int32, Y: T.Tensor(16, FLOAT)):
        with T.Kernel(1, threads=128):
            x, sums = T.alloc_fragment((16, 32), FLOAT), T.alloc_fragment(16, FLOAT)
            T.fill(sums, 1)
            for step in range(4):
                if step >= steps:
                    break
                T.copy(X[step * 16, 0], x)
                T.reduce_sum(x, sums, dim=1)
            T.copy(sums, Y)

    x = whole(64, 32)
    assert torch.equal(run(main, x, 0, torch.zeros(16)), torch.ones(16))
    assert torch.equal(run(main, x, 2, torch.zeros(16)), x[16:32].sum(1))


# ---- Loads that the program would not have made ----


@pytest.mark.parametrize("on_chip", [False, True])
def test_a_pipelined_gather_reads_no_index_past_its_last_step(run, on_chip):
    @T.prim_func
    def main(X: T.Tensor((100, 64), HALF), Rows: T.Tensor(128, INT), Y: T.Tensor((32, 64), FLOAT)):
        with T.Kernel(1, threads=128):
            x, total = T.alloc_shared((32, 64), HALF), T.alloc_fragment((32, 64), FLOAT)
            rows = T.alloc_shared(128, INT) if on_chip else Rows
            if on_chip:
                T.copy(Rows, rows)
            T.clear(total)
            for step in T.Pipelined(4, num_stages=3):
                for i, j in T.Parallel(32, 64):
                    row = rows[step * 32 + i]
                    x[i, j] = X[row, j]
                for i, j in T.Parallel(32, 64):
                    total[i, j] += x[i, j]
            T.copy(total, Y)

    x, rows = whole(100, 64), torch.randint(100, (128,))
    assert torch.equal(run(main, x.half(), rows.int(), torch.zeros(32, 64)), x[rows].view(4, 32, 64).sum(0))


def test_a_choice_guards_the_index_of_a_gather(run):
    @T.prim_func
    def main(X: T.Tensor((100, 64), FLOAT), Rows: T.Tensor(8, INT), Y: T.Tensor((32, 64), FLOAT)):
        with T.Kernel(1, threads=128):
            rows = T.alloc_shared(8, INT)
            T.copy(Rows, rows)
            for i, j in T.Parallel(32, 64):
                Y[i, j] = X[rows[i], j] * 2 if i < 8 else -1.0

    x, rows = whole(100, 64), torch.randint(100, (8,))
    assert torch.equal(run(main, x, rows.int(), torch.zeros(32, 64)), torch.cat([x[rows] * 2, -torch.ones(24, 64)]))


def test_a_name_may_hold_a_load_that_is_the_same_for_every_row(run):
    @T.prim_func
    def main(X: T.Tensor((32, 64), FLOAT), Gain: T.Tensor(64, FLOAT), Y: T.Tensor((32, 64), FLOAT)):
        with T.Kernel(1, threads=128):
            for i, j in T.Parallel(32, 64):
                gain = Gain[j]
                Y[i, j] = X[i, j] * gain

    x, gain = whole(32, 64), whole(64)
    assert torch.equal(run(main, x, gain, torch.zeros(32, 64)), x * gain)


# ---- Run-time extents ----


def test_a_run_time_loop_runs_on_past_a_fragment_that_it_reads_by_choice(run):
    @T.prim_func
    def main(X: T.Tensor(8, FLOAT), count: T.int32, Y: T.Tensor(40, FLOAT)):
        with T.Kernel(1, threads=128):
            x = T.alloc_fragment(8, FLOAT)
            T.copy(X, x)
            for i in T.Parallel(count):
                Y[i] = x[i] if i < 8 else 7.0

    for count in (5, 30):
        want = [*range(8), *[7] * 32][:count] + [0] * (40 - count)
        assert run(main, torch.arange(8.0), count, torch.zeros(40)).tolist() == want


def test_a_grid_may_have_an_int64_extent(run):
    length = T.dynamic("length", "int64")

    @T.prim_func
    def main(Y: T.Tensor((length, 3), "int64")):
        with T.Kernel(T.ceildiv(length, 64), 3, threads=64) as (block, column):
            for i in T.Parallel(T.min(64, length - block * 64)):
                Y[block * 64 + i, column] = i

    assert torch.equal(run(main, torch.zeros(100, 3).long()), (torch.arange(100) % 64)[:, None].expand(100, 3))


def test_the_last_axis_of_a_grid_may_pass_65535(run):
    @T.prim_func
    def main(Y: T.Tensor(65600, INT)):
        with T.Kernel(1, 1, 65600, threads=32) as (_, _, block):
            Y[block] = block

    assert torch.equal(run(main, torch.zeros(65600).int()), torch.arange(65600).int())


# ---- Registers ----


@pytest.mark.parametrize(
    "threads, rows, columns, blocks", [(384, 192, 256, 1), (512, 256, 192, 1), (256, 128, 144, 1), (256, 128, 256, 4)]
)
def test_a_wide_wgmma_fits_the_registers_that_a_thread_starts_with(threads, rows, columns, blocks):
    source = HALF if blocks == 1 else FLOAT  # A copy that converts has no producer.

    @T.prim_func
    def main(X: T.Tensor((4096, 256), source), W: T.Tensor((4096, 256), source), Y: T.Tensor((4096, 4096), HALF)):
        with T.Kernel(T.ceildiv(4096, rows), T.ceildiv(4096, columns), threads=threads) as (row, column):
            x, w = T.alloc_shared((rows, 64), HALF), T.alloc_shared((columns, 64), HALF)
            total = T.alloc_fragment((rows, columns), FLOAT)
            T.annotate_min_blocks_per_sm(blocks)
            T.clear(total)
            for step in T.Pipelined(4, num_stages=2):
                T.copy(X[row * rows, step * 64], x)
                T.copy(W[column * columns, step * 64], w)
                T.gemm(x, w, total, transpose_B=True)
            T.copy(total, Y[row * rows, column * columns])

    report = tw.compile(main, target="cuda -arch=sm_90a").report()
    assert report.instructions[0].startswith("wgmma") and not report.serialised, report


@pytest.mark.parametrize("in_a_loop", [False, True])
def test_some_threads_shift_a_shared_row_in_one_statement(run, in_a_loop):
    @T.prim_func
    def main(X: T.Tensor((128,), FLOAT), Y: T.Tensor((128,), FLOAT)):
        with T.Kernel(1):
            row, t = T.alloc_shared((128,), FLOAT), T.get_thread_binding()
            T.copy(X, row)
            if in_a_loop:
                for _ in T.serial((127 - t) // 50):
                    row[t] = row[t + 1]
            elif t < 100:
                row[t] = row[t + 1]
            T.copy(row, Y)

    x = torch.arange(128.0)
    wanted = x.clone()
    for count in (78, 28) if in_a_loop else (100,):
        wanted[:count] = wanted[1 : count + 1].clone()
    assert torch.equal(run(main, x, torch.zeros(128)), wanted)


def test_a_program_that_places_its_own_barriers_need_not_know_of_the_compilers_storage(run):
    @T.prim_func
    def main(X: T.Tensor((64, 16)), Y: T.Tensor(16)):
        T.annotate_pass_configs({"tl.disable_thread_storage_sync": True})
        with T.Kernel(1):
            first, second = T.alloc_shared((64, 16), FLOAT), T.alloc_shared(16, FLOAT)
            sums = T.alloc_fragment(16, FLOAT)
            T.copy(X, first)
            T.sync_threads()
            T.reduce_sum(first, sums, dim=0)
            T.cumsum(sums)
            T.copy(sums, second)
            T.sync_threads()
            T.copy(second, Y)

    x = torch.randint(-3, 4, (64, 16)).float()
    assert run(main, x, torch.zeros(16)).equal(x.sum(0).cumsum(0))


def test_a_conflict_is_settled_where_a_whole_copy_does_not_fit(run):
    @T.prim_func
    def main(
        A: T.Tensor((100, 16), HALF), B: T.Tensor((16, 200), HALF), X: T.Tensor((200, 200)), Y: T.Tensor((200, 200))
    ):
        with T.Kernel(1, threads=256):
            a, b = T.alloc_shared(A.shape, HALF), T.alloc_shared(B.shape, HALF)
            total, large = T.alloc_fragment((100, 200), FLOAT), T.alloc_shared((200, 200), FLOAT)
            T.copy(A, a)
            T.copy(B, b)
            T.gemm(a, b, total, clear_accum=True)
            T.copy(X, large)
            for i, j in T.Parallel(100, 200):
                large[j, i] += total[i, j] + 2 * total[99 - i, (j + 1) % 200]
            T.copy(large, Y)

    a, b, x = (torch.randint(-3, 4, shape).float() for shape in ((100, 16), (16, 200), (200, 200)))
    want = x.clone()
    want[:, :100] += (a @ b + 2 * (a @ b).flip(0).roll(-1, 1)).T
    assert run(main, a.half(), b.half(), x, torch.zeros(200, 200)).equal(want)


# ---- What ptxas makes of the text ----


@pytest.mark.parametrize("by_gemm", [True, pytest.param(False, marks=pytest.mark.slow)])
def test_a_float64_accumulator_that_is_cleared_midway_keeps_all_its_rows(run, by_gemm):
    @T.prim_func
    def main(
        A: T.Tensor((32, 32), "float64"), B: T.Tensor((32, 16), "float64"), n: T.int32, C: T.Tensor((32, 16), "float64")
    ):
        with T.Kernel(1, threads=32):
            a, b = T.alloc_shared((32, 8), "float64"), T.alloc_shared((8, 16), "float64")
            c = T.alloc_fragment((32, 16), "float64")
            T.clear(c)
            for k in T.Pipelined(n, num_stages=2):
                T.copy(A[0, k * 8], a)
                T.copy(B[k * 8, 0], b)
                if not by_gemm and k == 1:
                    T.clear(c)
                T.gemm(a, b, c, clear_accum=by_gemm and k == 1)
            T.copy(c, C)

    a, b = whole(32, 32, dtype=torch.float64), whole(32, 16, dtype=torch.float64)
    assert run(main, a, b, 4, a.new_zeros(32, 16)).equal(a[:, 8:] @ b[8:])
