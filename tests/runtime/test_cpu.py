"""Launches, threads, atomics, faults and the toolchain."""

from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

from tests.backends.cpu.programs import THREAD, Bench, kernel, program, region, tensor, tile, whole
from tilewright.backends.cpu import needs_threads
from tilewright.errors import InternalError, KernelFault, Span, ToolchainError
from tilewright.ir.dtypes import FLOAT32, FLOAT64, INT32, DType
from tilewright.ir.expr import ONE, ZERO, Extern, Var, cast, ceildiv, const, equal, select
from tilewright.ir.loops import over
from tilewright.ir.simplify import counter
from tilewright.ir.stmt import Assert, Atomic, Break, Continue, Copy, Fill, For, Gemm, If, Let, Print, Store, While
from tilewright.runtime.cpu import CpuExecutable
from tilewright.runtime.cxx import build_library


@pytest.fixture(scope="module")
def copy():
    """Copies a tensor of any size and strides, through a tile."""
    rows, columns, down, across = (Var(name, INT32, 0) for name in ("rows", "columns", "down", "across"))
    source, out = tensor("x", (rows, columns), "uint8", (down, across)), tensor("y", (rows, columns), "uint8")
    buffer = tile("tile", (16, 64), "uint8")

    def body(x, y):
        there, back = (region(each, (y * 16, x * 64), (16, 64)) for each in (source, out))
        return [Copy(whole(buffer), there), Copy(back, whole(buffer))]

    executable = CpuExecutable.of(program([source, out], kernel(body, (ceildiv(columns, 64), ceildiv(rows, 16)))))

    def run(x):
        result = torch.empty(x.shape, dtype=torch.uint8)
        executable(x, result, *x.shape, *x.stride())
        return result

    return run


@pytest.mark.parametrize("shape", [(0, 5), (5, 0), (1, 1), (301, 517)])
def test_sizes_and_strides_are_read_at_each_call(copy, shape):
    x = torch.randint(0, 256, shape, dtype=torch.uint8).T
    assert torch.equal(copy(x), x)


def test_offsets_past_32_bits_are_right(copy):
    x = torch.empty(5, 2**30 + 64, dtype=torch.uint8)[:, :70]  # Only the pages that are touched exist.
    x.copy_(torch.randint(0, 256, x.shape))
    assert torch.equal(copy(x), x)


def test_several_python_threads_may_call_one_kernel(copy):
    inputs = [torch.randint(0, 256, (300 + extra, 400), dtype=torch.uint8).T for extra in range(16)]
    with ThreadPoolExecutor(4) as pool:
        assert all(map(torch.equal, pool.map(copy, inputs), inputs))


def test_scalar_arguments_keep_their_values():
    values = {"bool": True, "int8": -3, "uint64": 2**63 + 2048, "int64": -(2**40), "float16": 0.1, "float64": 0.1}
    params, out = [Var("run", DType(dtype)) for dtype in values], tensor("arena", [len(values)], "float64")
    stores = [Store(out, (const(index),), cast(param, FLOAT64)) for index, param in enumerate(params)]
    result = torch.empty(len(values), dtype=torch.float64)
    CpuExecutable.of(program([out, *params], kernel(stores)))(result, *values.values())
    assert result.tolist() == [1, -3, 2**63 + 2048, -(2**40), 0.0999755859375, 0.1]


def test_a_tile_may_be_larger_than_a_stack():
    bench, result, large = Bench(), torch.empty(4, 8), tile("large", (2048, 2048), scope="fragment")
    out = bench.tensor(result)
    corner = region(large, (2047, 2040), [8])
    bench.add(lambda b: [Fill(whole(large), cast(b, FLOAT32)), Copy(region(out, (b, 0), [8]), corner)], grid=[4])
    bench.run()
    assert torch.equal(result, torch.arange(4.0)[:, None].expand(4, 8))


def test_atomics_lose_no_update_between_blocks():
    bench, keys = Bench(), torch.randint(-1, 9, (200, 256), dtype=torch.int32)
    counts = {dtype: torch.zeros(8, dtype=dtype) for dtype in (torch.int64, torch.float32)}
    peaks, tickets, taken = torch.zeros(8).half(), torch.empty_like(keys), torch.zeros(8, dtype=torch.int32)
    key, peak, ticket, next_ticket = map(bench.tensor, (keys, peaks, tickets, taken))
    totals, old = list(map(bench.tensor, counts.values())), Var("old")

    def body(block, i):
        at = (key[block, i],)
        return (
            *(Atomic("+", total, at, const(1, total.dtype)) for total in totals),
            Atomic("max", peak, at, cast(block, peak.dtype)),
            Atomic("+", next_ticket, at, ONE, var=old),
            Store(ticket, (block, i), old),
        )

    bench.add(lambda block: [over([256], lambda i: body(block, *i))], grid=[200])
    bench.run()
    expected = torch.bincount(keys.flatten() + 1)[1:9]
    assert all(torch.equal(count.long(), expected) for count in counts.values())
    assert peaks.tolist() == [199] * 8
    assert tickets[keys == 3].sort().values.tolist() == list(range(expected[3]))
    assert not tickets[(keys < 0) | (keys > 7)].any()


def test_a_lone_atomic_runs_on_every_thread():
    bench, result, shared = Bench(), torch.zeros(2, dtype=torch.int32), tile("count", [1], "int32")
    out = bench.tensor(result)
    lone = [Atomic("+", out, (ZERO,), ONE), Atomic("+", shared, (ZERO,), const(2))]
    bench.add([Fill(whole(shared), ZERO), *lone, Store(out, (ONE,), shared[0])], grid=[3], threads=96)
    bench.run()
    assert result.tolist() == [288, 192]


def test_loops_break_and_continue_and_division_by_zero_is_survived():
    bench, result = Bench(), torch.zeros(4, dtype=torch.uint8)
    out, by = bench.tensor(result), bench.tensor(torch.tensor([0, 2, 5, 0], dtype=torch.uint8))
    total, k, quotient = tile("total", (), "int32", "local"), counter("k", 20), Var("quotient")
    steps = (If(equal(k, 2), (Continue(),)), If(k > 4, (Break(),)), Store(total, (), total[()] + k))
    doubling = While(total[()] < 100, (Store(total, (), total[()] * 2),))

    def divide(i):
        share = Let(quotient, cast(cast(total[()], by.dtype) // by[i], INT32))
        return share, Store(out, i, cast(select(by[i] > 0, quotient, 1), out.dtype))

    bench.add([Store(total, (), ZERO), For(k, const(20), steps), doubling, over([4], divide)])
    bench.run()
    assert result.tolist() == [1, 64, 25, 1]


def test_a_failed_assertion_names_its_line_and_leaves_the_kernel_usable():
    data, span = tensor("data", (64, 1024)), Span("model.py", 12)

    def body(block):
        return [over([1024], lambda i: (Assert(data[block, i[0]] < 1, 'too "large" 100%', span=span),))]

    executable, x = CpuExecutable.of(program([data], kernel(body, [64]))), torch.zeros(64, 1024)
    x[40, 1000] = 2
    with pytest.raises(KernelFault, match='too "large" 100%') as raised:
        executable(x)
    assert raised.value.span == span
    executable(x.zero_())


def test_a_store_outside_a_tile_is_a_fault():
    bench, small = Bench(), tile("small", [8], "int32")
    index = bench.tensor(torch.tensor([2**30], dtype=torch.int32))
    bench.add([Store(small, (index[0],), small[index[0]], span=Span("model.py", 3))])
    with pytest.raises(KernelFault, match=r"outside `small`\n.*model.py:3"):
        bench.run()


def test_a_gemm_on_a_stage_that_does_not_exist_is_a_fault():
    bench, stages, total = Bench(), tile("stages", (2, 8, 8)), tile("total", (8, 8), scope="fragment")
    bench.add(lambda block: [Gemm(whole(total), *[region(stages, (block, 0, 0), (8, 8))] * 2)], grid=[3])
    with pytest.raises(KernelFault, match="outside `stages`"):
        bench.run()


def test_lines_are_printed_once_and_in_order(capfd):
    bench = Bench()
    bench.add(lambda block: [Print(("é 5% ", block, " ", cast(block, FLOAT32) * 0.5))], grid=[3])
    bench.run()
    assert capfd.readouterr().out == "é 5% 0 0\né 5% 1 0.5\né 5% 2 1\n"


def test_needs_threads_finds_what_tells_threads_apart():
    out, old, k = tensor("out", [64], "int32"), Var("old"), counter("k", 4)
    var, array = tile("var", (), "int32", "local"), tile("array", [4], "int32", "local")
    clear, publish = Store(var, (), ZERO), Atomic("+", out, (ZERO,), var[()])
    count = Atomic("+", out, (ZERO,), ONE, var=old)
    assign = over([64], lambda i: (Store(var, (), out[i]), Store(out, i, var[()])))

    def fill_then_read(filled):
        return over([64], lambda i: (For(k, const(filled), (Store(array, (k,), i[0]),)), Store(out, i, array[out[i]])))

    def needs(*body):
        return needs_threads(program([out], kernel(body)))

    assert needs(Store(out, (THREAD,), ONE))
    assert needs(Store(out, (ZERO,), Extern("clock", (), INT32)))
    assert needs(count, Store(out, (old,), ONE))
    assert needs(clear, over([64], lambda i: (Store(var, (), var[()] + out[i]),)))
    assert needs(assign, publish)
    assert needs(clear, For(k, const(4), (publish, assign)))
    assert needs(clear, over([64], lambda i: (If(out[i] > 0, (Store(var, (), ONE),)), Store(out, i, var[()]))))
    assert needs(fill_then_read(3))

    assert not needs(count)
    assert not needs(over([64], lambda i: (count, Store(out, i, old))))
    assert not needs(clear, over([64], lambda i: (Store(out, i, var[()]),)), publish)
    assert not needs(assign, clear, publish)
    assert not needs(fill_then_read(4))


def test_a_missing_or_broken_compiler_is_a_toolchain_error(monkeypatch, tmp_path):
    for compiler, message in (("no-such-compiler", "no-such-compiler"), ("false", "does not compile C")):
        monkeypatch.setenv("CXX", compiler)
        with pytest.raises(ToolchainError, match=message):
            build_library("")
    monkeypatch.delenv("CXX")
    monkeypatch.setenv("PATH", str(tmp_path))
    with pytest.raises(ToolchainError, match="need a C"):
        build_library("")


def test_source_that_does_not_compile_is_an_internal_error():
    with pytest.raises(InternalError, match="undeclared_name"):
        build_library("int f() { return undeclared_name; }")


def test_a_changed_header_is_compiled_again(tmp_path):
    for value in (1, 2):
        (tmp_path / "value.h").write_text(f"constexpr int VALUE = {value};")
        library = build_library('#include "value.h"\nextern "C" int f() { return VALUE; }', include=[tmp_path])
        assert library.f() == value
