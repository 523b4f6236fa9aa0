"""Valid programs that look like mistakes, and beside each the small change that makes it one."""

import linecache
from contextlib import nullcontext

import pytest
import torch

import tilewright as tw
import tilewright.language as T
from tilewright.errors import KernelFault
from tilewright.mistakes import Checker

N = 16


def program_of(body, wrong):
    @T.prim_func
    def main(
        A: T.Tensor((N, N), "float32"), Index: T.Tensor((N,), "int32"), n: T.int32, Out: T.Tensor((N,), "float32")
    ):
        with T.Kernel(1, threads=256):
            x, y = T.alloc_fragment((N,), "float32"), T.alloc_fragment((N,), "float32")
            body(A, Index, n, Out, x, y, wrong)

    return main


def arguments():
    return torch.randn(N, N), torch.arange(N, dtype=torch.int32) // 2, 5, torch.zeros(N)


@T.macro
def padding_is_carried_along_and_dropped(A, Index, n, Out, x, y, wrong):
    for i in T.Parallel(10):
        x[i] = A[0, i]
    for i in T.Parallel(N):
        y[i] = T.exp(x[i])
    T.copy(y[: 10 + wrong], Out[: 10 + wrong])


@T.macro
def padding_falls_outside_the_tensor(A, Index, n, Out, x, y, wrong):
    T.fill(x[:10], 1)
    T.copy(x, Out[6 - wrong])


@T.macro
def a_run_time_mask_drops_the_padding(A, Index, n, Out, x, y, wrong):
    T.fill(x[:5], 1)
    for i in T.Parallel(N):
        Out[i] = x[i] if i < n + wrong else 0


@T.macro
def a_run_time_loop_writes_what_is_read(A, Index, n, Out, x, y, wrong):
    for k in T.serial(n - wrong):
        T.fill(x[k : k + 1], k)
    T.copy(x[:5], Out[:5])


@T.macro
def the_first_step_skips_the_previous_value(A, Index, n, Out, x, y, wrong):
    for k in T.serial(n):
        if Index[k + 2 * wrong] > 0:
            T.copy(x, Out)
        T.copy(A[k, :], x)


@T.macro
def a_value_takes_two_steps_to_arrive(A, Index, n, Out, x, y, wrong):
    for k in T.serial(n - 3 - wrong):
        T.copy(x, y)
        T.copy(A[k, :], x)
    T.copy(y, Out)


@T.macro
def a_break_comes_before_the_overrun(A, Index, n, Out, x, y, wrong):
    T.clear(x)
    for i in T.Parallel(N):
        for k in T.serial(4):
            if i + k >= N + wrong:
                break
            Out[i] += x[i + k]


@T.macro
def a_comparison_with_an_unwritten_maximum(A, Index, n, Out, x, y, wrong):
    if not wrong:
        T.fill(x, -1e30)
    for k in T.serial(4):
        for i in T.Parallel(N):
            if A[k, i] > x[i]:
                x[i] = A[k, i]
    T.copy(x, Out)


@T.macro
def a_local_array_is_written_before_it_is_read(A, Index, n, Out, x, y, wrong):
    own = T.alloc_local((4,), "float32")
    for k in T.serial(4 - wrong):
        own[k] = A[0, k]
    for i in T.Parallel(N):
        Out[i] = own[0] + own[3]


@T.macro
def fields_of_a_word_are_replaced(A, Index, n, Out, x, y, wrong):
    word = T.alloc_fragment((N,), "int32")
    for half in range(2 * (not wrong)):
        for i in T.Parallel(N):
            word[i] = word[i] & ~(0xFFFF << 16 * half) | Index[i] << 16 * half
    T.copy(word, Out)


@T.macro
def a_scan_stops_short_of_the_padding(A, Index, n, Out, x, y, wrong):
    T.fill(x[:10], 1)
    T.cumsum(x, y, reverse=bool(wrong))
    T.copy(y[:10], Out[:10])


@T.macro
def every_column_stores_one_value(A, Index, n, Out, x, y, wrong):
    for i, j in T.Parallel(N, N):
        x[i] = T.exp(A[i, j * wrong])
        Out[i] = x[i]


@T.macro
def a_flag_is_raised_by_several(A, Index, n, Out, x, y, wrong):
    for i in T.Parallel(N):
        if A[0, i] < 9:
            Out[0] = 1 + i * wrong


@T.macro
def the_data_makes_the_stores_equal(A, Index, n, Out, x, y, wrong):
    for i in T.Parallel(N):
        Out[i // (2 + wrong)] = Index[i]


@T.macro
def a_scatter_has_distinct_targets(A, Index, n, Out, x, y, wrong):
    for i in T.Parallel(N // 2):
        Out[Index[i * (2 - wrong)]] = A[0, i]


@T.macro
def dropped_stores_all_go_past_the_end(A, Index, n, Out, x, y, wrong):
    for i in T.Parallel(N):
        Out[i if i < 4 else N - wrong] = i


@T.macro
def half_the_iterations_swap_pairs(A, Index, n, Out, x, y, wrong):
    T.copy(A[0, :], x)
    for i in T.Parallel(N):
        mine, other = x[i], x[i ^ 1]
        if i % 2 == 0 or wrong:
            x[i], x[i ^ 1] = T.min(mine, other), T.max(mine, other)
    T.copy(x, Out)


@T.macro
def a_tree_sum_reads_the_other_half(A, Index, n, Out, x, y, wrong):
    T.copy(A[0, :], x)
    for level in T.serial(4):
        for i in T.Parallel(N // 2):
            if i < (8 >> level) + wrong:
                x[i] += x[i + (8 >> level)]
    T.copy(x, Out)


@T.macro
def the_pivot_is_stored_unchanged(A, Index, n, Out, x, y, wrong):
    T.copy(A[0, :], x)
    for i in T.Parallel(N):
        x[i] -= T.if_then_else(i + wrong > 3, A[1, i], 0) * x[3]
    T.copy(x, Out)


@T.macro
def a_shift_of_a_tensor_clears_itself(A, Index, n, Out, x, y, wrong):
    for i in T.Parallel(4):
        Out[n + i] = Out[n + i + 4 - wrong]


@T.macro
def tickets_give_distinct_places(A, Index, n, Out, x, y, wrong):
    for i in T.Parallel(N):
        ticket = T.atomic_add(Index[0], 1, return_prev=True)
        Out[0 if wrong else ticket] = i


@T.macro
def a_gemm_takes_a_run_time_stage(A, Index, n, Out, x, y, wrong):
    stages, total = T.alloc_shared((2, N, N), "float32"), T.alloc_fragment((N, N), "float32")
    T.clear(stages)
    T.gemm(stages[0, :, :], stages[n - 4 + wrong, :, :], total, clear_accum=True)
    T.copy(total[0, :], Out)


@T.macro
def each_threads_sum_is_added_atomically(A, Index, n, Out, x, y, wrong):
    total = T.alloc_var("float32")
    for i in T.Parallel(N):
        total += A[0, i]
    mean = total / N
    if wrong:
        Out[0] = mean
    else:
        T.atomic_add(Out[0], mean)


@T.macro
def a_thread_writes_its_array_where_it_reads_it(A, Index, n, Out, x, y, wrong):
    own, thread = T.alloc_local((1,), "float32"), T.get_thread_binding()
    if wrong <= thread < N:
        own[0] = A[0, thread]
    Out[thread] = own[0]


@T.macro
def a_role_clears_its_own_fragment(A, Index, n, Out, x, y, wrong):
    if T.get_thread_binding() >= 128:
        T.clear(x[wrong:])
        T.copy(x, Out)


@T.macro
def a_threads_index_means_nothing_in_a_parallel_loop(A, Index, n, Out, x, y, wrong):
    is_early = T.get_thread_binding() < N
    T.clear(x)
    for i in T.Parallel(N):
        shifted = x[i + wrong]
        Out[i] = shifted + T.if_then_else(is_early, 0, y[i])


@T.macro
def packed_codes_are_loaded_before_they_are_unpacked(A, Index, n, Out, x, y, wrong):
    words = T.alloc_fragment((N // 2,), "uint8")
    T.copy(Index[: N // 2 - wrong], words[: N // 2 - wrong])
    for i in T.Parallel(N):
        Out[i] = words[i // 2] >> 4 * (i % 2) & 15


@T.macro
def fields_are_cleared_and_then_set(A, Index, n, Out, x, y, wrong):
    word = T.alloc_fragment((N,), "uint8")
    for mask in (0x0F, 0xF0)[: 2 - wrong]:
        for i in T.Parallel(N):
            word[i] &= mask
    T.copy(word, Out)


@T.macro
def a_loops_length_is_loaded(A, Index, n, Out, x, y, wrong):
    lengths = T.alloc_fragment((N,), "int32")
    T.copy(Index[:8], lengths[:8])
    for k in T.serial(lengths[7 + wrong]):
        Out[k] = 1


@T.macro
def an_all_reduce_sums_cleared_accumulators(A, Index, n, Out, x, y, wrong):
    own, total, thread = T.alloc_local(1, "float32"), T.alloc_local(1, "float32"), T.get_thread_binding()
    if not wrong:
        T.clear(own)
    own[0] += A[0, thread]
    with T.attr(T.comm_reducer(lambda a, b: a + b, [0.0]), "reduce_scope", T.reinterpret(T.uint64(0), T.handle)):
        T.tvm_thread_allreduce(1, own[0], True, total[0], thread)
    Out[0] = total[0]


@T.macro
def a_variable_keeps_its_threads_one_iteration(A, Index, n, Out, x, y, wrong):
    total = T.alloc_var("float32")
    for i in T.Parallel(256 * (1 + wrong)):
        total += A[0, i % N]
    for i in T.Parallel(256):
        Out[i] = total


SURE, BY_DATA = True, False
IDIOMS = [
    (padding_is_carried_along_and_dropped, SURE, r"reads `x\[10\]`"),
    (padding_falls_outside_the_tensor, SURE, r"reaches `Out\[15\]`"),
    (a_run_time_mask_drops_the_padding, BY_DATA, r"reads `x\[5\]`"),
    (a_run_time_loop_writes_what_is_read, BY_DATA, r"reads `x\[4\]`"),
    (the_first_step_skips_the_previous_value, BY_DATA, r"reads `x\[0\]`"),
    (a_value_takes_two_steps_to_arrive, BY_DATA, r"reads `x\[0\]`"),
    (a_break_comes_before_the_overrun, SURE, r"reads `x\[16\]`, outside"),
    (a_comparison_with_an_unwritten_maximum, SURE, r"reads `x\[0\]`"),
    (a_local_array_is_written_before_it_is_read, SURE, r"reads `own\[3\]`"),
    (fields_of_a_word_are_replaced, SURE, r"reads `word\[0\]`"),
    (a_scan_stops_short_of_the_padding, SURE, r"reads `x\[10\]`"),
    (every_column_stores_one_value, BY_DATA, "race in T.Parallel"),
    (a_flag_is_raised_by_several, BY_DATA, r"different values to `Out\[0\]`"),
    (the_data_makes_the_stores_equal, BY_DATA, r"different values to `Out\[0\]`"),
    (a_scatter_has_distinct_targets, BY_DATA, r"different values to `Out\[0\]`"),
    (dropped_stores_all_go_past_the_end, SURE, r"different values to `Out\[15\]`"),
    (half_the_iterations_swap_pairs, SURE, "race in T.Parallel"),
    (a_tree_sum_reads_the_other_half, SURE, r"\(i=0\) reads `x\[4\]`, which iteration \(i=4\) writes"),
    (the_pivot_is_stored_unchanged, SURE, r"reads `x\[3\]`, which iteration \(i=3\) writes"),
    (a_shift_of_a_tensor_clears_itself, SURE, r"\(i=0\) reads `Out\[...\]`, which iteration \(i=3\) writes"),
    (tickets_give_distinct_places, SURE, r"different values to `Out\[0\]`"),
    (a_gemm_takes_a_run_time_stage, BY_DATA, r"reads `stages\[2, 0, 0\]`, outside"),
    (each_threads_sum_is_added_atomically, BY_DATA, "every thread stores its own `total`"),
    (a_thread_writes_its_array_where_it_reads_it, BY_DATA, r"reads `own\[0\]`"),
    (a_role_clears_its_own_fragment, BY_DATA, r"reads `x\[0\]`"),
    (a_threads_index_means_nothing_in_a_parallel_loop, SURE, r"reads `x\[16\]`, outside"),
    (packed_codes_are_loaded_before_they_are_unpacked, SURE, r"reads `words\[7\]`"),
    (fields_are_cleared_and_then_set, SURE, r"reads `word\[0\]`"),
    (a_loops_length_is_loaded, SURE, r"(?s)reads `lengths\[8\]`.*decides when the loop"),
    (an_all_reduce_sums_cleared_accumulators, BY_DATA, r"reads `own\[0\]`"),
    (a_variable_keeps_its_threads_one_iteration, BY_DATA, "which thread's `total`"),
]


@pytest.mark.parametrize("body, is_sure, words", IDIOMS, ids=[body.__name__ for body, _, _ in IDIOMS])
def test_an_idiom_passes_and_its_broken_twin_does_not(body, is_sure, words):
    right, wrong = (Checker(program_of(body, wrong).program) for wrong in (0, 1))
    right.check_call(arguments())
    with pytest.raises(KernelFault, match=words):
        wrong.check_call(arguments())
    assert bool(wrong.sure_mistake) == is_sure


def test_only_sim_stops_for_undefined_padding(target, device):
    with pytest.warns(UserWarning, match=r"reads `x\[10\]`") as warned:
        kernel = tw.compile(program_of(padding_is_carried_along_and_dropped, wrong=1), target=target)
    assert "T.exp(x[i])" in linecache.getline(warned[0].filename, warned[0].lineno)
    a, index, n, out = arguments()
    with pytest.raises(KernelFault, match="uninitialised") if target.startswith("sim") else nullcontext():
        kernel(a.to(device), index.to(device), n, out := out.to(device))
        torch.testing.assert_close(out[:10].cpu(), a[0, :10].exp())


@T.macro
def an_update_has_a_first_value(A, Index, n, Out, x, y, wrong):
    if not wrong:
        T.clear(x)
    for i in T.Parallel(N):
        x[i] += A[0, i]
    T.copy(x, Out)


@T.macro
def a_store_stays_inside(A, Index, n, Out, x, y, wrong):
    for i in T.Parallel(N + wrong):
        x[i] = 1
    T.copy(x, Out)


@pytest.mark.parametrize("body", [an_update_has_a_first_value, a_store_stays_inside])
def test_a_fatal_mistake_compiles_but_runs_nowhere(default_target, body):
    target, device = default_target
    with pytest.warns(UserWarning, match="`x"):
        kernel = tw.compile(program_of(body, wrong=1), target=target)
    with pytest.raises(KernelFault, match="`x"):
        kernel(*(each.to(device) if torch.is_tensor(each) else each for each in arguments()))


def test_a_failure_of_the_checks_does_not_stop_a_compile(monkeypatch):
    monkeypatch.setattr("tilewright.mistakes.Interpreter", None)
    with pytest.warns(UserWarning, match="was not checked"):
        tw.compile(program_of(padding_is_carried_along_and_dropped, wrong=0), target="cpu")


@pytest.mark.filterwarnings("error")
def test_the_pass_config_allows_a_race():
    options = {"target": "cpu", "pass_configs": {"tl.disable_data_race_check": True}}
    *inputs, out = arguments()
    tw.compile(program_of(dropped_stores_all_go_past_the_end, wrong=1), **options)(*inputs, out)
    assert 4 <= out[15] < N


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("written", [0, 10])
def test_scratch_may_have_undefined_padding_but_not_only_that(written):
    @T.prim_func
    def main(Out: T.Tensor((10,), "float32")):
        scratch = T.alloc_global((N,), "float32")
        with T.Kernel(1, threads=32):
            x, y = T.alloc_fragment((N,), "float32"), T.alloc_fragment((N,), "float32")
            T.fill(x[:written], 1)
            T.copy(x, y)
            T.copy(y, scratch)
        with T.Kernel(1, threads=32):
            T.copy(scratch[:10], Out)

    if written:
        assert tw.compile(main, 0, target="cpu")().tolist() == [1] * 10
    else:
        with pytest.warns(UserWarning, match="uninitialised"):
            tw.compile(main, 0, target="cpu")
