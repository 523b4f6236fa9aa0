"""Views, packed types, annotated tensors, scans, reducers and shared buffers of run-time size."""

import pytest
import torch

import tilewright as tw
import tilewright.language as T
from tests.language.helpers import check, run, whole

E2M1 = torch.tensor([0, 0.5, 1, 1.5, 2, 3, 4, 6, -0.0, -0.5, -1, -1.5, -2, -3, -4, -6])


def packed(codes):
    return (codes[..., ::2] & 15 | codes[..., 1::2] << 4).to(torch.uint8)


def test_a_reshaped_accumulator_is_reduced_in_registers(target):
    @T.prim_func
    def main(A: T.Tensor((64, 16), "float16"), B: T.Tensor((16, 64), "float16"), Y: T.Tensor((64, 4))):
        with T.Kernel(1):
            a, b = T.alloc_shared((64, 16), "float16"), T.alloc_shared((16 * 64,), "float16")
            total, maxima = T.alloc_fragment((64, 64), "float32"), T.alloc_fragment((64, 4), "float32")
            T.copy(A, a)
            T.copy(T.Tensor((16 * 64,), "float16", B.data), b)
            T.gemm(a, T.reshape(b, (16, 64)), total, clear_accum=True)
            T.reduce_max(T.reshape(total, (64, 4, 16)), maxima, dim=2)
            T.copy(maxima, Y)

    a, b = whole(64, 16, dtype=torch.float16), whole(16, 64, dtype=torch.float16)
    check(run(main, target, a, b)["Y"], (a.double() @ b.double()).view(64, 4, 16).amax(2))


def test_a_view_shows_the_same_bits_as_another_type(target):
    @T.prim_func
    def main(
        X: T.Tensor((4, 8), "int32"),
        Bytes: T.Tensor((4, 32), "uint8"),
        Y: T.Tensor((4, 16), "int16"),
        Z: T.Tensor((2,)),
    ):
        with T.Kernel(1, threads=32):
            s = T.alloc_shared((4, 8), "int32")
            T.copy(X, s)
            T.copy(T.view(s, dtype="uint8"), Bytes)
            T.copy(s, T.view(Y, dtype="int32"))
            floats = T.view(s, (32,), "float32")
            before = floats[1]
            s[0, 1] = 0x3F800000
            Z[0], Z[1] = before, floats[1]

    x = torch.randn(4, 8).view(torch.int32)
    got = run(main, target, x)
    assert torch.equal(got["Bytes"], x.view(torch.uint8)) and torch.equal(got["Y"], x.view(torch.int16))
    check(got["Z"], [x.view(torch.float32)[0, 1].item(), 1])


def test_int4_tensors_are_multiplied_and_stored_two_to_a_byte(target):
    @T.prim_func
    def main(
        A: T.Tensor((32, 64), T.int4),
        B: T.Tensor((24, 64), T.int4),
        C: T.Tensor((32, 24), "int32"),
        Low: T.Tensor((32, 24), T.int4),
    ):
        with T.Kernel(1):
            a, b = T.alloc_shared((32, 64), A.dtype), T.alloc_shared((24, 64), B.dtype)
            total = T.alloc_fragment((32, 24), "int32")
            T.copy(A, a)
            T.copy(B, b)
            T.gemm(a, b, total, transpose_B=True, clear_accum=True)
            T.copy(total, C)
            T.copy(total, Low)

    a, b = torch.randint(-8, 8, (32, 64)), torch.randint(-8, 8, (24, 64))
    got = run(main, target, packed(a).view(torch.int8), packed(b).view(torch.int8))
    check(got["C"], a @ b.T)
    assert torch.equal(got["Low"].view(torch.uint8), packed(a @ b.T))


def test_float4_and_exponent_only_scales_decode_and_round(target, device):
    @T.prim_func
    def main(
        X: T.Tensor((16,), T.float4_e2m1fn),
        S: T.Tensor((16,), T.float8_e8m0fnu),
        W: T.Tensor((16,)),
        Y: T.Tensor((16,)),
        Q: T.Tensor((16,), T.float4_e2m1fn),
        R: T.Tensor((16,), T.float8_e8m0fnu),
    ):
        with T.Kernel(1, threads=32):
            for i in T.Parallel(16):
                Y[i] = X[i] * S[i]
                R[i] = W[i]
            T.copy(W, Q)

    w = torch.tensor([0.25, 0.26, 0.75, 1.25, 1.75, 2.5, 3.5, 5, 5.1, 100, -0.1, -0.74, -1.3, -2.6, -4.9, -9])
    scales = torch.arange(120, 136, dtype=torch.uint8)
    x, q = packed(torch.arange(16)).to(device), torch.zeros(8, dtype=torch.uint8, device=device)
    y, r = torch.zeros(16, device=device), torch.zeros(16, dtype=torch.uint8, device=device)
    fp4, e8m0 = torch.float4_e2m1fn_x2, torch.float8_e8m0fnu
    tw.compile(main, target=target)(
        x.view(fp4), scales.to(device).view(e8m0), w.to(device), y, q.view(fp4), r.view(e8m0)
    )
    check(y, E2M1 * 2.0 ** (scales - 127.0))
    assert torch.equal(q.cpu(), packed(torch.tensor([0, 1, 2, 2, 4, 4, 6, 6, 7, 7, 8, 9, 11, 13, 14, 15])))
    assert torch.equal(r.cpu(), w.abs().to(e8m0).view(torch.uint8))


def test_a_layout_moves_a_tensors_elements_and_a_safe_value_replaces_zero(target):
    def blocked(tensor):
        return T.Layout(tensor.shape, lambda i, j: [i // 4, j, i % 4])

    @T.prim_func
    def main(X: T.Tensor((8, 6)), Moved: T.Tensor((8, 6)), Back: T.Tensor((10, 6))):
        with T.Kernel(2, threads=32):
            T.annotate_layout({Moved: blocked(Moved)})
            for i, j in T.Parallel(9, 7):
                T.atomic_add(Moved[i, j], X[i, j] + 1)
        with T.Kernel(1, threads=32):
            T.annotate_layout({Moved: blocked(Moved)})
            T.annotate_safe_value({Moved: -7})
            T.copy(Moved[0:10, :], Back)

    x = whole(8, 6)
    got = run(main, target, x)
    check(got["Moved"].flatten(), (2 * x + 2).view(2, 4, 6).transpose(1, 2).flatten())
    check(got["Back"], torch.cat([2 * x + 2, torch.full((2, 6), -7)]))


def test_scans_run_along_any_axis_in_either_direction(target):
    @T.prim_func
    def main(X: T.Tensor((5, 37)), Down: T.Tensor((5, 37)), Back: T.Tensor((5, 37)), Maximum: T.Tensor((37,))):
        with T.Kernel(1, threads=64):
            s, f = T.alloc_shared((5, 37), "float32"), T.alloc_fragment((5, 37), "float32")
            T.copy(X, s)
            T.cumsum(s, f, dim=1, reverse=True)
            T.copy(f, Back)
            T.cummax(s[2, :], f[0, :])
            T.copy(f[0, :], Maximum)
            T.cumsum(s)
            T.copy(s, Down)

    x = whole(5, 37, lo=-50, hi=50)
    got = run(main, target, x)
    check(got["Down"], x.cumsum(0))
    check(got["Back"], x.flip(1).cumsum(1).flip(1))
    check(got["Maximum"], x[2].cummax(0).values)


def test_reducers_gather_updates_from_parallel_iterations(target):
    @T.prim_func
    def main(A: T.Tensor((24, 96)), X: T.Tensor((96,)), Y: T.Tensor((24,)), Top: T.Tensor((1,))):
        with T.Kernel(1):
            sums, top = T.alloc_reducer(24, "float32", replication="all"), T.alloc_reducer(1, "float32", op="max")
            T.fill(sums, 10)
            T.reducer_init(top)
            for step in T.serial(2):
                for i, j in T.Parallel(24, 48):
                    sums[i] += A[i, step * 48 + j] * X[step * 48 + j]
                    if j != 3:
                        T.reducer_update(top[0], A[i, step * 48 + j] - 100)
            T.finalize_reducer(sums)
            T.copy(sums, Y)
            T.finalize_reducer(top, Top)

    a, x = whole(24, 96), whole(96)
    a[:, 3] = 50
    got = run(main, target, a, x)
    check(got["Y"], 10 + a @ x)
    check(got["Top"], [-97])


def test_a_shared_buffer_may_have_a_run_time_size(target, device):
    n = T.dynamic("n")

    @T.prim_func
    def main(X: T.Tensor((n,)), Y: T.Tensor((n,))):
        with T.Kernel(1):
            s = T.alloc_shared((n,), "float32")
            T.copy(X, s)
            for i in T.Parallel(n):
                Y[i] = s[n - 1 - i]

    kernel = tw.compile(main, [-1], target=target)
    with pytest.raises(tw.TilewrightError, match="until a call gives the size `n`"):
        kernel.get_kernel_source()
    for length in (300, 0, 300):
        x = whole(length).to(device)
        check(kernel(x), x.flip(0))
    if target != "cpu":
        with pytest.raises(tw.TilewrightError, match="shared memory"):
            kernel(torch.zeros(100_000, device=device))


@pytest.mark.parametrize("case", ["another operator", "scaled", "negated", "read"])
def test_a_loop_may_only_update_a_reducer_by_its_own_operator(case):
    def main(X: T.Tensor((8, 64))):
        with T.Kernel(1):
            sums = T.alloc_reducer(8, "float32")
            T.clear(sums)
            for i, j in T.Parallel(8, 64):
                old = sums[i]
                if case == "another operator":
                    sums[i] = T.max(old, X[i, j])
                elif case == "scaled":
                    sums[i] = old * 0.5 + X[i, j]
                elif case == "negated":
                    sums[i] = X[i, j] - old
                else:
                    sums[i] = old + X[i, j]
                    X[i, j] = old

    with pytest.raises(tw.TilewrightError, match="`sums` is a 'sum' reducer") as caught:
        T.prim_func(main)
    assert ("X[i, j] = old" if case == "read" else "sums[i] =") in caught.value.span.text


def test_annotations_apply_to_views_and_packed_tensors(target):
    @T.prim_func
    def main(A: T.Tensor((4, 4)), Codes: T.Tensor((2, 8), "uint4"), Y: T.Tensor((2, 20))):
        with T.Kernel(1):
            flat = T.reshape(A, (16,))
            T.annotate_safe_value({flat: 7})
            T.annotate_layout({Codes: T.Layout((2, 8), lambda i, j: [j, i])})
            for i in T.Parallel(20):
                Y[0, i], Y[1, i] = flat[i], Codes[1, i]

    a, codes = whole(4, 4), torch.randint(0, 256, (2, 4), dtype=torch.uint8)
    got = run(main, target, a, codes)["Y"]
    check(got, [a.flatten().tolist() + [7] * 4, (codes >> 4).flatten().tolist() + [0] * 12])


def test_loops_store_single_elements_that_share_their_storage(target):
    @T.prim_func
    def main(
        X: T.Tensor((6, 16)),
        Spread: T.Tensor((6, 16), "int4"),
        Own: T.Tensor((96,), "uint4"),
        Y: T.Tensor((6, 4), "int32"),
    ):
        with T.Kernel(1, threads=32):
            f, s, t = T.alloc_fragment((6, 16), "float32"), T.alloc_shared((6, 4), "int32"), T.get_thread_binding()
            as_bytes = T.view(s, dtype="int8")
            T.copy(X, f)
            for i, j in T.Parallel(6, 16):
                as_bytes[i, j] = f[i, j]
                if j < 13:
                    Spread[i, j] = f[i, j]
            for k in T.vectorized(4):
                Own[t * 4 + k] = X[t // 4, t % 4 * 4 + k]
            T.copy(s, Y)

    def packed(values):
        return ((values[..., ::2] & 15) | values[..., 1::2] << 4).to(torch.int8)

    x = whole(6, 16, dtype=torch.int8, lo=-8, hi=7)
    got = run(main, target, x.float(), torch.full((6, 8), -1, dtype=torch.int8))
    check(got["Spread"], packed(torch.where(torch.arange(16) < 13, x, -1)))
    check(got["Own"].view(torch.int8), packed(x.flatten()))
    check(got["Y"], x.view(torch.int32))


def test_narrow_types_have_their_own_limits_and_bits():
    limits = [(float(T.min_value(each)), float(T.max_value(each))) for each in (T.int4, T.uint4, T.float4_e2m1fn)]
    assert limits == [(-8, 7), (0, 15), (-6, 6)]

    @T.prim_func
    def main(Scales: T.Tensor(256, T.float8_e8m0fnu), Y: T.Tensor(256, "uint8")):
        with T.Kernel(1):
            for i in T.Parallel(256):
                Y[i] = T.reinterpret(Scales[i], "uint8")

    codes = torch.arange(256).to(torch.uint8)
    check(run(main, "cpu", codes.view(torch.float8_e8m0fnu))["Y"], codes)


@pytest.mark.parametrize(
    ("dtype", "codes"),
    [("float8_e8m0fnu", [126, 127, 128, 129]), ("float4_e2m1fn", [9, 10, 12, 14]), ("int4", [0, 15, 14, 12])],
)
def test_a_packed_value_keeps_its_type_through_casts_names_and_selects(dtype, codes):
    @T.prim_func
    def main(X: T.Tensor(4), Y: T.Tensor((3, 4), "uint8")):
        with T.Kernel(1):
            tile = T.alloc_fragment(4, dtype)
            for i in T.Parallel(4):
                tile[i] = rounded = T.cast(X[i], dtype)
                named = tile[i]
                assert rounded.dtype == named.dtype == dtype
                again = T.reinterpret(T.reinterpret(named, "int8"), dtype)
                for row, each in enumerate((rounded, named, again if i < 2 else named)):
                    Y[row, i] = T.reinterpret(each, "uint8")

    assert run(main, "cpu", -torch.tensor([0.5, 1, 2, 4]))["Y"].tolist() == [codes] * 3
    with pytest.raises(tw.TilewrightError, match=f"not {dtype} and int32"):
        T.reinterpret(T.cast(1, dtype), "int32")


@pytest.mark.parametrize("scope", ["shared", "fragment"])
def test_a_view_of_a_packed_tile_shows_its_codes(target, device, scope):
    @tw.jit(target=target)
    def main(X: T.Tensor):
        Bytes, Back = T.empty(8, "uint8"), T.empty(16, "float32")
        with T.Kernel(1, threads=32):
            a, b = (T.alloc_shared(16, X.dtype, scope=scope) for _ in "ab")
            wide = T.alloc_fragment(X.shape, "float32")
            for i, j in T.Parallel(2, 8):
                wide[i, j] = X[i, j] * 1.01
            T.copy(wide, T.reshape(a, (2, 8)))
            T.copy(T.view(a, dtype="uint8"), Bytes)
            T.copy(T.view(a, dtype="int32"), T.view(b, dtype="int32"))
            T.copy(b, Back)
        return Bytes, Back

    packed = (torch.arange(0, 16, 2) * 17 + 16).to(torch.uint8)
    rows = torch.cat([packed.view(2, 4)] * 2, 1).to(device)
    codes, values = main(rows.view(torch.float4_e2m1fn_x2)[:, :4])
    check(codes, packed), check(values, E2M1)


def test_a_reducer_takes_any_index_and_any_extent(target):
    @T.prim_func
    def main(X: T.Tensor((40, 8)), Bins: T.Tensor(40, "int32"), n: T.int32, Y: T.Tensor((4, 20))):
        with T.Kernel(1, threads=64):
            pairs, columns = T.alloc_reducer(20, "float32"), T.alloc_reducer(20, "float16")
            counts, maximum = T.alloc_reducer(20, "int32"), T.alloc_reducer(20, "float32", op="max")
            for each in (pairs, columns, counts, maximum):
                T.reducer_init(each, 1)
            for i in T.Parallel(40):
                pairs[i // 2] += X[i, 0]
                T.reducer_update(counts[Bins[i]], 1)
                for j in T.serial(8):
                    columns[j] -= X[i, j]
            for i in T.Parallel(n):
                maximum[0] = T.max(maximum[0], X[i, 1] + i)
            for row, each in enumerate((pairs, columns, counts, maximum)):
                T.finalize_reducer(each, Y[row, :])

    x, bins, want = whole(40, 8), whole(40, dtype=torch.int32, lo=0, hi=5), torch.ones(4, 20)
    want[0] += x[:, 0].view(20, 2).sum(1)
    want[1, :8] -= x.sum(0)
    want[2] += bins.bincount(minlength=20)
    want[3, 0] = (x[:9, 1] + torch.arange(9)).max()
    check(run(main, target, x, bins, 9)["Y"], want)


@pytest.mark.parametrize("turned", [False, True])
def test_a_layout_may_run_backward_or_wrap_along_a_run_time_extent(turned):
    n = T.dynamic("n")

    @T.prim_func
    def main(A: T.Tensor((3, n)), B: T.Tensor((3, n))):
        with T.Kernel(1):
            T.annotate_layout({A: T.Layout(A.shape, lambda i, j: [i, (j + 1) % n if turned else n - 1 - j])})
            T.copy(A, B)

    a = whole(3, 5)
    check(tw.compile(main, out_idx=-1, target="cpu")(a), a.roll(-1, 1) if turned else a.flip(1))


def test_a_view_reaches_past_two_to_the_31_elements(target, device):
    @T.prim_func
    def main(X: T.Tensor((3 << 14, 1 << 16), "uint8"), At: T.Tensor(2, "int32"), Y: T.Tensor(1, "uint8")):
        with T.Kernel(1, threads=32):
            Y[0] = T.reshape(X, (1 << 16, 3 << 14))[At[0], At[1]]

    x = torch.empty(3 << 14, 1 << 16, dtype=torch.uint8, device=device)  # Only one page of it is ever touched.
    x.view(1 << 16, -1)[60000, 7] = 99
    check(tw.compile(main, out_idx=-1, target=target)(x, torch.tensor([60000, 7], device=device).int()), [99])


def test_four_bit_floats_may_be_passed_as_bytes():
    @T.prim_func
    def main(X: T.Tensor(4, T.float4_e2m1fn), Y: T.Tensor(4)):
        with T.Kernel(1):
            T.copy(X, Y)

    check(run(main, "cpu", torch.tensor([0x21, 0x7A], dtype=torch.uint8))["Y"], [0.5, 1, -1, 6])


def test_a_tensor_of_4_bit_codes_may_have_strides(target, device):
    pitch = T.dynamic("pitch")

    @T.prim_func
    def main(A: T.StridedTensor((3, 8), (2 * pitch, 1), T.uint4), B: T.StridedTensor((3, 8), (12, 1), T.uint4)):
        with T.Kernel(1):
            for i, j in T.Parallel(3, 8):
                B[i, j] = A[i, 7 - j]

    a, b = (torch.randint(256, (3, width), dtype=torch.uint8, device=device) for width in (9, 6))
    wanted = torch.cat([(a[:, 2:6] << 4 | a[:, 2:6] >> 4).flip(1), b[:, 4:]], 1)
    tw.compile(main, target=target)(a[:, 2:6], b[:, :4])
    assert torch.equal(b, wanted)


@pytest.mark.parametrize("scope", ["global", "shared"])
def test_single_nibbles_are_stored_by_any_thread_and_keep_their_bits(target, scope):
    @T.prim_func
    def main(X: T.Tensor(64, "float4_e2m1fn"), Places: T.Tensor(40, "int32"), Y: T.Tensor(64, "float4_e2m1fn")):
        with T.Kernel(1, threads=64):
            into = T.view(T.alloc_shared(32, "uint8"), 64, "float4_e2m1fn") if scope == "shared" else Y
            if scope == "shared":
                T.copy(Y, into)
            for i in T.Parallel(40):
                into[Places[i]] = X[i]
            if scope == "shared":
                T.copy(into, Y)

    codes, old, places = torch.arange(64) % 16, torch.randint(16, (64,)), torch.randperm(64)[:40]
    got = run(main, target, packed(codes), places.int(), packed(old))["Y"]
    assert torch.equal(got, packed(old.index_put((places,), codes[:40])))


def test_a_packed_tensors_run_time_sizes_are_twice_torchs(target, device):
    length, pitch = T.dynamic("length, pitch")

    @T.prim_func
    def main(X: T.StridedTensor((3, length), (pitch, 1), "int4"), Y: T.Tensor((3, length), "int32")):
        with T.Kernel(length) as j:
            for i in T.Parallel(3):
                Y[i, j] = X[i, j]

    kernel, codes = tw.compile(main, out_idx=[1], target=target), torch.randint(-8, 8, (3, 20))
    check(kernel(packed(codes).to(device)[:, :7]), codes[:, :14])


def test_a_packed_tensor_refuses_an_odd_length_that_another_tensor_gives():
    length = T.dynamic("length")

    @T.prim_func
    def main(Y: T.Tensor(length, "int32"), X: T.Tensor(length, "uint4")):
        with T.Kernel(length) as j:
            Y[j] = X[j]

    with pytest.raises(tw.TilewrightError, match="cannot be 5 long"):
        tw.compile(main, target="cpu")(torch.zeros(5, dtype=torch.int32), torch.zeros(2, dtype=torch.uint8))


def test_a_constant_of_a_packed_tensor_counts_its_elements(target, device):
    @tw.jit(target=target)
    def unpack(X):
        length = T.const("length")
        X: T.Tensor(length, "uint4")
        Y = T.empty(length, "int32")
        with T.Kernel(1):
            T.copy(X, Y)
        return Y

    check(unpack(packed(codes := torch.randint(16, (10,))).to(device)), codes)


def test_the_profiler_makes_up_packed_inputs():
    @T.prim_func
    def main(X: T.Tensor(8, "float4_e2m1fn"), Y: T.Tensor(8)):
        with T.Kernel(1):
            T.copy(X, Y)

    kernel = tw.compile(main, 1, target="cpu")
    assert kernel.run_once().any() and kernel.get_profiler(tw.TensorSupplyType.One).run_once().tolist() == [1] * 8
