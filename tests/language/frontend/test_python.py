"""Python inside a kernel: names, control flow, variables and macros."""

import gc
import time
from concurrent.futures import ThreadPoolExecutor
from types import FunctionType

import torch

import tilewright.language as T
from tests.language.helpers import check, run, whole
from tilewright.language.frontend.ast_rewrite import rewritten


def control_flow(x, out, variable):
    """Runs both as Python and as a macro, so Python is the oracle."""
    total = variable(0)
    for k in range(8):
        if k == x:
            break
        if k % 3 == 1:
            continue
        total += k
    out[0] = total

    if x < 0:
        out[1] = 1
    elif 2 <= x < 5:
        out[1] = 2
    elif not x:
        out[1] = 3
    else:
        out[1] = 4
    out[2] = 7 if (x > 1 and x % 2 == 0) or x == -2 else x
    out[3] = min(x, 3) + max(x, 1, 2) * abs(x) + x**2 + (x in (1, 4)) + 10 * any(x == k for k in (0, 5))

    rest, steps = variable(abs(x) + 1), variable(0)
    while rest != 1:
        rest = rest // 2 if rest % 2 == 0 else 3 * rest + 1
        steps += 1
    out[4] = steps

    a, b = variable(0), variable(1)
    for _ in range(x, -2, -2):
        a, b = b, a + b
    before = a
    a = 100
    out[5] = before * 1000 + a

    chain = x
    for weight, shift in zip((2, 3), (5, 7), strict=True):
        chain = chain * weight + shift
        if weight == 3:
            break
    width = 8
    while width > 1:
        chain += width
        width //= 2
    out[6] = chain

    level = 5
    if x > 2:
        level = x * 2
        out[7] = level
    else:
        out[7] = level

    def scaled(value, by=3):
        if by == 1:
            return value
        return scaled(value, by - 1) + value * x

    out[8] = scaled(x + 1) + sum(x * k for k in range(3)) + (lambda x: x + 1)(2)

    table, picked = [4, -1, 9], variable(0)
    for k in range(3):
        picked += table[k] * x
    out[9] = picked

    count = variable(0)
    while True:
        count += 1
        if count * count > x:
            break
    sums = [variable(0), variable(1)]
    for k in range(1, x):
        sums[0] += k
        sums[1] = sums[1] * 2
    out[10] = count + 10 * sums[0] + 1000 * sums[1]


def test_control_flow_means_what_it_means_in_python(target):
    inlined, inputs = T.macro(control_flow), list(range(-3, 9))

    @T.prim_func
    def main(X: T.Tensor((len(inputs),), "int32"), Out: T.Tensor((len(inputs), 11), "int32")):
        with T.Kernel(1, threads=32):
            for i in T.Parallel(len(inputs)):
                inlined(X[i], Out[i, :], lambda init: T.alloc_var("int32", init))

    want = [[0] * 11 for _ in inputs]
    for x, row in zip(inputs, want, strict=True):
        control_flow(x, row, int)
    assert run(main, target, torch.tensor(inputs, dtype=torch.int32))["Out"].tolist() == want


@T.macro
def exchange(a: T.Ref, b: T.Ref):
    a, b = b, a


@T.macro
def overwrite_and_return(buffer, i, by_value):
    buffer[i] = 0
    return by_value


@T.macro
def counted(calls, i, value):
    calls[i] += 1
    return value


def test_names_are_snapshots_and_macros_take_values(target):
    vector = T.Tensor((40,), "float32")

    @T.prim_func
    def main(A: vector, B: vector, C: vector, Calls: T.Tensor((40,), "int32"), Out: T.Tensor((4, 40), "float32")):
        first = B[0] * 2
        with T.Kernel(1, threads=32):
            for i in T.Parallel(40):
                held = [A[i], C[i]]
                A[i], C[i] = C[i], A[i] + first
                exchange(A[i], C[i])
                Out[0, i] = held[0] - held[1]
                Out[1, i] = overwrite_and_return(C, i, C[i])
                if i % 4 == 3:
                    continue
                narrow: T.int32 = B[i] / 2
                Out[2, i] = narrow
                Out[3, i] = counted(Calls, i, 5.0) if B[i] > 0 and counted(Calls, i, i < 20) else -1.0

    a, b, c = whole(40), whole(40), whole(40)
    got, reached = run(main, target, a, b, c), torch.arange(40) % 4 != 3
    chosen = (b > 0) & (torch.arange(40) < 20)
    check(got["A"], a + 2 * b[0])
    check(got["C"], torch.zeros(40))
    check(got["Out"], torch.stack([a - c, c, (b / 2).trunc() * reached, torch.where(chosen, 5, -1) * reached]))
    check(got["Calls"], ((b > 0).int() + chosen) * reached)


def test_values_that_plain_python_holds_are_snapshots_too():
    def swap(buffer, i, j):
        held = buffer[i]
        buffer[i] = buffer[j]
        buffer[j] = held

    @T.prim_func
    def main(A: T.Tensor((4,)), Out: T.Tensor((3,))):
        with T.Kernel(1, threads=1):
            kept = []
            kept.append(A[3])
            swap(A, 0, 1)
            Out[0] = A[2] + overwrite_and_return(A, 2, 10)
            for k in range(1, 3):
                Out[k] = kept[0]
                A[3] += 1

    got = run(main, "cpu", torch.tensor([1.0, 2, 3, 4]))
    check(got["A"], [2, 1, 0, 6])
    check(got["Out"], [13, 4, 4])


def test_loops_visit_what_they_say(target):
    @T.prim_func
    def main(
        step: T.int32, Visits: T.Tensor((5, 7), "int32"), Owner: T.Tensor((5, 7), "int32"), Out: T.Tensor((5, 24))
    ):
        with T.Kernel(3, threads=32) as (worker,):
            for row, column in T.Persistent((5, 7), 3, worker, group_size=4):
                for _ in T.Parallel(1):
                    T.atomic_add(Visits[row, column], 1)
                    Owner[row, column] = worker
        with T.Kernel(1, threads=32):
            rounds = T.alloc_var("int32")
            for i, j in T.grid(2, 3):
                zeroed_once = T.alloc_var("int32")
                zeroed_once += 1
                rounds = rounds * 2 + zeroed_once + i * j
            for i in T.Parallel(4):
                offset = i * 6
                for j in T.parallel(6):
                    Out[0, offset + j] = rounds + j
            for i in T.Parallel(4):
                Out[1, i] = -1
                for j in T.Parallel(i + 1):
                    Out[2, i] += j
            for _ in T.Parallel(1):
                for k in T.serial(20, 3, step):
                    Out[3, k] = 1
                for k in T.unroll(1, 9, 3):
                    Out[4, -k] = k

    got, want, rounds = run(main, target, -4), torch.zeros(5, 24), 0
    order = [(row, column) for strip in (range(4), range(4, 7)) for row in range(5) for column in strip]
    assert [got["Owner"][tile] for tile in order] == [k % 3 for k in range(35)] and (got["Visits"] == 1).all()
    for k in range(6):
        rounds = rounds * 2 + k + 1 + k // 3 * (k % 3)
    want[0], want[1, :4], want[2, :4] = rounds + torch.arange(24) % 6, -1, torch.tensor([0, 1, 3, 6])
    want[3, list(range(20, 3, -4))], want[4, [-1, -4, -7]] = 1, torch.tensor([1.0, 4, 7])
    check(got["Out"], want)


def test_a_load_in_a_lazy_arm_stays_there():
    @T.prim_func
    def main(Picks: T.Tensor((8,), "int32"), Out: T.Tensor((8,), "int32")):
        with T.Kernel(1):
            table = T.alloc_shared((4,), "int32")
            T.fill(table, 1)
            for i in T.Parallel(8):
                pick = Picks[i]
                found = table[pick] if pick < 4 else 0
                is_set = pick < 4 and table[pick] > 0
                Out[i] = found + is_set

    guarded = [line for line in main.script().splitlines() if "table[pick]" in line]
    assert len(guarded) == 2 and all("pick < 4" in line for line in guarded)


def test_a_plain_function_that_reuses_its_values_gives_a_small_program():
    def squarings(x):
        for _ in range(40):
            x = T.if_then_else(x > 1, x * x / 4, x + 1)
        return x

    @T.prim_func
    def main(X: T.Tensor((4,), "float32")):
        with T.Kernel(1):
            for i in T.Parallel(4):
                X[i] = squarings(X[i])

    want = torch.tensor([-50.0, 4.0, 2.0, 0.5])
    got = run(main, "cpu", want)["X"]
    for _ in range(40):
        want = torch.where(want > 1, want * want / 4, want + 1)
    check(got, want, rtol=1e-6)
    assert len(main.script()) < 10_000


def test_a_plain_function_may_build_a_very_deep_expression():
    def count_up(x):
        for _ in range(2000):
            x = x + 1.0
        return x

    @T.prim_func
    def main(X: T.Tensor((4,), "float32")):
        with T.Kernel(1):
            for i in T.Parallel(4):
                X[i] = count_up(X[i])

    check(run(main, "cpu", torch.arange(4.0))["X"], torch.arange(4) + 2000)


def scaling(factor, count=1):
    @T.prim_func
    def main(Out: T.Tensor((8,)), *inputs: [T.Tensor((8,))] * count):
        with T.Kernel(1):
            for i in T.Parallel(8):
                Out[i] = sum(each[i] for each in inputs) * factor

    return main


def test_a_list_of_types_declares_a_parameter_for_each():
    check(run(scaling(2, count=3), "cpu", torch.zeros(8), *torch.ones(3, 8))["Out"], torch.full((8,), 6))


def test_threads_trace_at_once_without_mixing():
    with ThreadPoolExecutor(8) as pool:
        traced = list(pool.map(lambda k: scaling(k, k % 5 + 1).script(), range(64)))
    assert traced == [scaling(k, k % 5 + 1).script() for k in range(64)]


def test_threads_that_meet_a_new_function_rewrite_it_once():
    def let_others_run(*_):  # As a finalizer may, in the middle of parsing.
        time.sleep(1e-4)

    fresh = [FunctionType(control_flow.__code__.replace(), globals()) for _ in range(16)]
    gc.callbacks.append(let_others_run)
    try:
        with ThreadPoolExecutor(4) as pool:
            found = list(pool.map(rewritten, [each for each in fresh for _ in range(4)]))
    finally:
        gc.callbacks.remove(let_others_run)
    assert len(set(map(id, found))) == len(fresh)


def test_statements_keep_the_users_names_and_lines():
    kernel = scaling(2).program.kernels[0]
    (loop,) = kernel.body
    assert [var.name for var in loop.vars] == ["i"] and [buffer.name for buffer in kernel.buffers] == ["inputs0", "Out"]
    assert (kernel.span.text, loop.span.text) == ("with T.Kernel(1):", "for i in T.Parallel(8):")
    assert loop.body[0].span.text.startswith("Out[i] =")
