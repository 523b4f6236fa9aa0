"""Thread-level code: shuffles and votes, external C++, explicit barriers and roles."""

import pytest
import torch

import tilewright as tw
import tilewright.language as T
from tests.language.helpers import check, run, whole


def test_shuffles_votes_and_warp_reductions(target):
    @T.prim_func
    def main(X: T.Tensor((64,), "int32"), Y: T.Tensor((10, 64), "int64")):
        with T.Kernel(1, threads=64):
            t = T.get_thread_binding()
            x = X[t]
            Y[0, t] = T.shfl_sync(x, 3, width=8)
            Y[1, t] = T.shfl_up(T.cast(x, "float16"), 2)
            Y[2, t] = T.shfl_down(T.cast(x, "int64") << 33, 5, width=16) >> 33
            Y[3, t] = T.shfl_xor(x, 9)
            Y[4, t] = T.warp_reduce_sum(x)
            Y[5, t] = T.warp_reduce_max(x)
            Y[6, t] = T.ballot_sync(x > 0)
            Y[7, t] = T.any_sync(t == 40)
            Y[8, t] = T.all_sync(t != 40)
            Y[9, t] = T.any_of(X[0:3]) + 2 * T.all_of(X[0:3])

    x = whole(64, dtype=torch.int32, lo=-50, hi=50)
    x[:3] = torch.tensor([0, 5, 0])
    t, warps = torch.arange(64), x.view(2, 32).long()
    each = [warps.sum(1), warps.amax(1), ((warps > 0) << torch.arange(32)).sum(1), t[:2], 1 - t[:2], t[:2] * 0 + 1]
    moved = [x[t // 8 * 8 + 3], x[torch.where(t % 32 >= 2, t - 2, t)], x[torch.where(t % 16 < 11, t + 5, t)], x[t ^ 9]]
    check(run(main, target, x)["Y"], torch.stack([*moved, *(row.repeat_interleave(32) for row in each)]))


@T.prim_func
def masked(X: T.Tensor((48,), "int64"), Y: T.Tensor((6, 48), "int64")):
    with T.Kernel(1, threads=48):
        t, lane, s = T.get_thread_binding(), T.get_lane_idx(), T.alloc_shared(48, "int64")
        x, group = X[t], T.uint32(0xFF) << lane // 8 * 8
        if lane < 8:  # The other lanes go on to masks of their own.
            Y[0, t] = T.shfl_xor(x, 3, mask=0xFF) + T.tvm_warp_shuffle(0xFF, lane, 2, 4, 32)
            s[t] = x
            T.sync_warp(0xFF)
            Y[1, t] = s[t ^ 7]
        elif lane % 2:
            Y[0, t] = T.shfl_sync(x, 9, mask=0xAAAAAA00)
        Y[2, t] = T.ballot_sync(x > 0, group)
        Y[3, t] = T.any_sync(t == 9, mask=group) + 2 * T.all_sync(t != 20, mask=group)
        Y[4, t] = T.ballot_sync(x > 0)
        if lane == 0:
            T.shfl_sync(x, 0)  # The others need it, though this lane does not.
        else:
            Y[5, t] = T.shfl_sync(x, 0)


def test_the_lanes_of_a_mask_exchange_among_themselves(target):
    x, t = whole(48, dtype=torch.int64, lo=-(2**40), hi=2**40), torch.arange(48)
    lane, votes = t % 32, (x > 0) << t % 32
    got = run(masked, target, x)["Y"]
    check(got[0], torch.where(lane < 8, x[t ^ 3] + lane // 4 * 4 + 2, x[t - lane + 9] * (lane % 2)))
    check(got[1], x[t ^ 7] * (lane < 8))
    check(got[2], votes.view(6, 8).sum(1).repeat_interleave(8))
    check(got[3], (t // 8 == 1) + 2 * (t // 8 != 2))
    check(got[4], torch.where(t < 32, votes[:32].sum(), votes[32:].sum()))
    check(got[5], x[t - lane] * (lane > 0))


@pytest.mark.parametrize("arch", ["sm_90a", "sm_80"])
def test_masks_compile_for_the_gpu(arch):
    assert tw.compile(masked, target=f"cuda -arch={arch}").report().stack_bytes == 0


@pytest.mark.parametrize("lanes, fault", [(8, "whose mask 0xf leaves it out"), (3, "the lanes 0xf to reach a shuffle")])
def test_a_mask_that_is_not_the_lanes_that_come_is_reported(lanes, fault):
    @T.prim_func
    def main(Y: T.Tensor(32, "int32")):
        with T.Kernel(1, threads=32):
            if T.get_lane_idx() < lanes:
                Y[T.get_lane_idx()] = T.shfl_xor(T.get_lane_idx(), 1, mask=15)
            T.sync_threads()

    with pytest.raises(tw.TilewrightError, match=fault):
        run(main, "sim")


def test_an_all_reduce_over_one_thread_axis_sums_dp4a_products(target):
    @T.prim_func
    def main(A: T.Tensor((4, 96), "int8"), X: T.Tensor((96,), "int8"), Y: T.Tensor((4,), "int32")):
        with T.Kernel(1, threads=(24, 4)):
            part, out = T.alloc_local(1, "int32"), T.alloc_local(1, "int32")
            k = T.thread_binding(0, 24, thread="threadIdx.x")
            for row in T.thread_binding(0, 4, thread="threadIdx.y"):
                T.clear(part)
                T.dp4a(A[row, k * 4], X[k * 4], part[0])
                null = T.reinterpret(T.uint64(0), dtype="handle")
                with T.attr(T.comm_reducer(lambda a, b: a + b, [T.int32(0)]), "reduce_scope", null):
                    T.evaluate(T.tvm_thread_allreduce(T.uint32(1), part[0], True, out[0], k, dtype="handle"))
                if k == 5:
                    Y[row] = out[0]

    a, x = whole(4, 96, dtype=torch.int8, lo=-100, hi=100), whole(96, dtype=torch.int8, lo=-100, hi=100)
    check(run(main, target, a, x)["Y"], a.long() @ x.long())


SOURCE = """
#include <cuda_fp16.h>
__device__ float __half2float(half x) { return 2 * float(x); }
__device__ float paired(float x) {
  const half2 square = __hfma2(__float2half2_rn(x), __floats2half2_rn(x, 1), __half2half2(half(1)));
  const __nv_bfloat16 one = __ushort_as_bfloat16(0x3f80);
  return __half2float(square.x - __high2half(square)) * __bfloat162float(one + one);
}
template <typename In, typename Out> __device__ void unpack(const In* codes, Out* values, const int n = 8) {
  const uint32_t word = *reinterpret_cast<const uint32_t*>(codes);
  for (int i = 0; i < n; ++i) values[i] = half(float(word >> 4 * i & 15));
}
__device__ int twice(int x) { return 2 * x; }
"""


def test_external_code_reads_and_writes_through_pointers(target):
    @T.prim_func
    def main(X: T.Tensor((32, 4), "uint8"), Y: T.Tensor((32, 8), "float16")):
        with T.Kernel(1, threads=32):
            T.import_source(SOURCE)
            t = T.get_thread_binding()
            codes, values = T.alloc_local(4, "uint8"), T.alloc_local(8, "float16")
            T.copy(X[t, :], codes)
            T.call_extern("unpack", T.access_ptr(codes, "r"), T.address_of(values[0]), dtype="float16")
            twice = T.call_extern("int32", "twice", t) + T.call_extern("float32", "paired", 3.0)
            for i in T.serial(8):
                Y[t, i] = values[i] + twice

    x = torch.randint(0, 256, (32, 4))
    nibbles = torch.stack([x % 16, x // 16], -1).view(32, 8)
    check(run(main, target, x.to(torch.uint8))["Y"], nibbles + 2 * torch.arange(32)[:, None] + 24)


IMPLICIT = """
__device__ float mixed(half_t x) {
  half y = 3;
  const bfloat16_t z = 0.5f;
  float sum = x * y;
  y += 1.0f;
  sum += y;
  return x > 2 ? sum + 2 * z : sum - x / 2.0;
}
"""


def test_external_code_converts_16_bit_floats_implicitly(target):
    @T.prim_func
    def main(X: T.Tensor((32,), "float16"), Y: T.Tensor((32,), "float16")):
        with T.Kernel(1, threads=32, prelude=IMPLICIT):
            t = T.get_thread_binding()
            Y[t] = T.max(X[t], 1) + T.call_extern("float32", "mixed", X[t])

    x = torch.arange(32.0)
    check(run(main, target, x.half())["Y"], x.clamp(min=1) + 3 * x + 4 + torch.where(x > 2, 1, -x / 2))
    assert tw.compile(main, target="cuda -arch=sm_90a").report().kernels


def test_external_code_finds_a_shared_buffer_in_its_annotated_layout(target):
    @T.prim_func
    def main(X: T.Tensor((8, 4)), Y: T.Tensor((8, 4))):
        with T.Kernel(1, threads=32, prelude="__device__ float at(const float* s, int n) { return tw::load(s + n); }"):
            s, t = T.alloc_shared((8, 4), "float32"), T.get_thread_binding()
            T.annotate_layout({s: T.Layout(s.shape, lambda i, j: j * 9 + i)})
            T.copy(X, s)
            Y[t // 4, t % 4] = T.call_extern("float32", "at", T.access_ptr(s, "r"), t % 4 * 9 + t // 4)

    x = whole(8, 4)
    check(run(main, target, x)["Y"], x)


def specialised_gemm(m, n, k, elected):
    """A producer warpgroup and two consumers, over two stages."""

    @T.prim_func
    def main(A: T.Tensor((m, k), "float16"), B: T.Tensor((k, n), "float16"), C: T.Tensor((m, n))):
        with T.Kernel(T.ceildiv(n, 64), T.ceildiv(m, 128), threads=384) as (column, row):
            a, b = T.alloc_shared((2, 128, 32), "float16"), T.alloc_shared((2, 32, 64), "float16")
            total = T.alloc_fragment((128, 64), "float32")
            full, empty = T.alloc_barrier([1 if elected else 128] * 2), T.alloc_barrier([256] * 2)
            T.clear(total)
            for step in T.serial(T.ceildiv(k, 32)):
                with T.ws(2):
                    T.barrier_wait(empty[step % 2], (step // 2 + 1) % 2)
                    T.tma_copy(A[row * 128, step * 32], a[step % 2, :, :], barrier=full[step % 2])
                    T.copy(B[step * 32, column * 64], b[step % 2, :, :])
                    if not elected or T.shuffle_elect(128):
                        T.barrier_arrive(full[step % 2])
                with T.ws(0, 1):
                    T.barrier_wait(full[step % 2], step // 2 % 2)
                    T.wgmma_gemm(a[step % 2, :, :], b[step % 2, :, :], total)
                    T.wait_wgmma(0)
                    T.barrier_arrive(empty[step % 2])
            if T.get_thread_binding() < 256:
                T.copy(total, C[row * 128, column * 64])

    return main


@pytest.mark.parametrize("elected", [False, True])
def test_roles_pass_stages_through_their_own_barriers(target, elected):
    a, b = whole(150, 168, dtype=torch.float16), whole(168, 72, dtype=torch.float16)
    program = specialised_gemm(150, 72, 168, elected)
    check(run(program, target, a, b)["C"], a.double() @ b.double())
    if target in ("sim", "cuda"):
        report = str(tw.compile(program, target=target).report())
        assert "TMA load" in report and "wgmma" in report and "serialised" not in report


def test_ranges_of_threads_are_ordered_without_barriers_of_their_own(target):
    @T.prim_func
    def main(X: T.Tensor((16, 24)), Sums: T.Tensor((16,)), Maxima: T.Tensor((24,)), Y: T.Tensor((16, 24))):
        with T.Kernel(1, threads=160):
            s, f = T.alloc_shared((16, 24), "float32"), T.alloc_fragment((16, 24), "float32")
            sums, maxima = T.alloc_fragment(16, "float32"), T.alloc_fragment(24, "float32")
            t = T.get_thread_binding()
            if t == 70:
                T.copy(X, s)
            if t < 64:
                T.copy(s, f)
                T.reduce_sum(f, sums, dim=1)
                T.copy(sums, Sums)
            elif t < 128:
                T.reduce_max(s, maxima, dim=0)
                T.copy(maxima, Maxima)
            for i, j in T.Parallel(16, 24):
                s[i, j] += 1
            if t >= 128:
                T.copy(s, Y)

    x = whole(16, 24)
    got = run(main, target, x)
    check(got["Sums"], x.sum(1))
    check(got["Maxima"], x.amax(0))
    check(got["Y"], x + 1)


def test_named_barriers_and_pointer_copies_hand_a_tile_over(target):
    @T.prim_func
    def main(X: T.Tensor((32, 8), "float16"), Y: T.Tensor((32, 8), "float16"), Flag: T.Tensor((2,), "int32")):
        with T.Kernel(1, threads=64):
            s, t = T.alloc_shared((32, 8), "float16"), T.get_thread_binding()
            if t < 32:
                T.ptx_cp_async(T.access_ptr(s[t, 0], "w", 8), T.access_ptr(X[t, 0], "r", 8), 8, t != 4)
                T.named_barrier_arrive(15, 64)
            else:
                T.sync_threads(15, 64)
                T.copy(s, Y)
            if t == 0:
                T.atomic_store(Flag[0], 7)
                Flag[1] = T.atomic_load(Flag[0], memory_order="acquire")

    x = whole(32, 8, dtype=torch.float16)
    got = run(main, target, x)
    check(got["Y"], x * (torch.arange(32) != 4)[:, None])
    check(got["Flag"], [7, 7])


def test_the_programs_own_barrier_may_stand_under_a_test_that_threads_agree_on(target):
    @T.prim_func
    def main(X: T.Tensor(32, "int32"), Y: T.Tensor(32, "int32")):
        with T.Kernel(1, threads=32):
            s, t = T.alloc_shared(32, "int32"), T.get_thread_binding()
            x = T.alloc_var("int32", X[t])
            while T.any_sync(x > 9):
                s[t] = x // 2
                T.sync_threads()
                x = s[31 - t]
                T.sync_threads()
            Y[t] = x

    x = torch.arange(32, dtype=torch.int32) * 2
    check(run(main, target, x)["Y"], x.flip(0) // 8)


def test_a_role_uses_no_wider_wgmma_than_the_whole_block_has_registers_for():
    @T.prim_func
    def main(A: T.Tensor((64, 16), "float16"), B: T.Tensor((16, 256), "float16"), C: T.Tensor((64, 256))):
        with T.Kernel(1, threads=512), T.ws(0):
            a, b = T.alloc_shared(A.shape, A.dtype), T.alloc_shared(B.shape, B.dtype)
            total = T.alloc_fragment(C.shape, C.dtype)
            T.copy(A, a)
            T.copy(B, b)
            T.gemm(a, b, total, clear_accum=True)
            T.copy(total, C)

    a, b = whole(64, 16, dtype=torch.float16), whole(16, 256, dtype=torch.float16)
    check(run(main, "sim", a, b)["C"], a.double() @ b.double())
    assert "wgmma m64n128k16" in tw.compile(main, target="cuda -arch=sm_90a").report().instructions


@pytest.mark.parametrize("active", [64, 40])
def test_each_thread_copies_fills_and_adds_to_the_slice_that_it_names(active):
    @T.prim_func
    def main(X: T.Tensor(256), Y: T.Tensor((4, 256)), Packed: T.Tensor(256, "uint4")):
        with T.Kernel(1, threads=64):
            thread, tile = T.get_thread_binding(), T.alloc_shared(256, "float32")
            first = T.alloc_var("int32", 4 * thread)
            T.clear(tile)
            if thread < active:
                T.copy(X[first : first + 4], tile[first : first + 4])
                T.atomic_add(Y[1, first : first + 4], X[first : first + 4])
                T.fill(T.reshape(Y, (256, 4))[128 + thread, :], thread)
                T.copy(X[first], Y[3, first])
                T.copy(X[first : first + 4], Packed[first : first + 4])
            T.copy(tile, Y[0, :])

    x, places = whole(256, lo=1, hi=15), torch.arange(256)
    got, kept = run(main, "sim", x), places < 4 * active
    check(got["Y"], torch.stack([x, x, places // 4, x * (places % 4 == 0)]) * kept)
    check(got["Packed"], (x * kept).view(128, 2) @ torch.tensor([1.0, 16]))


def test_each_warp_loads_the_stage_that_it_names():
    @T.prim_func
    def main(X: T.Tensor((2, 8, 64), "float16"), Y: T.Tensor((2, 8, 64), "float16")):
        with T.Kernel(1, threads=64):
            stages, full, warp = T.alloc_shared((2, 8, 64), "float16"), T.alloc_barrier(64), T.get_warp_idx()
            T.tma_copy(X[warp, :, :], stages[warp, :, :], barrier=full)
            T.barrier_arrive(full)
            T.barrier_wait(full, 0)
            T.copy(stages, Y)

    check(run(main, "sim", x := whole(2, 8, 64, dtype=torch.float16))["Y"], x)


@pytest.mark.parametrize("operation", [T.atomic_add, lambda sums, row: T.cumsum(row, sums)])
def test_threads_must_agree_on_the_source_of_a_tile_that_they_share(operation):
    @T.prim_func
    def main(X: T.Tensor(4)):
        with T.Kernel(1, threads=32):
            tile, sums = T.alloc_shared(128, "float32"), T.alloc_shared(4, "float32")
            T.clear(tile), T.clear(sums)
            operation(sums, T.reshape(tile, (32, 4))[T.get_lane_idx(), :])
            T.copy(sums, X)

    with pytest.raises(tw.TilewrightError, match="depends on the thread"):
        tw.compile(main, target="cpu")


@pytest.mark.parametrize("case", ["offset", "view", "break", "odd threads"])
def test_a_tile_operation_that_threads_disagree_about_is_refused(case):
    @T.prim_func
    def main(X: T.Tensor((64, 32))):
        with T.Kernel(1):
            f = T.alloc_fragment((32,), "float32")
            for step in T.serial(2):
                if case != "odd threads" or T.get_thread_binding() % 2:
                    source = T.reshape(X, (64, 32)) if case == "view" else X
                    T.copy(source[T.get_lane_idx() if case in ("offset", "view") else 0, :], f)
                if case == "break" and T.get_warp_idx() > step:
                    break

    with pytest.raises(tw.TilewrightError, match=r"depends on the thread|consecutive warps") as caught:
        tw.compile(main, target="cpu")
    assert "T.copy" in caught.value.span.text


@pytest.mark.parametrize("case", ["handed over", "written in halves"])
def test_a_fragment_that_passes_between_roles_is_refused(case):
    @T.prim_func
    def main(X: T.Tensor((8, 64)), Y: T.Tensor((8, 64))):
        with T.Kernel(1, threads=256):
            f = T.alloc_fragment((8, 64), "float32")
            T.clear(f)
            with T.ws(0):
                T.copy(X[:4, :], f[:4, :])
            with T.ws(1):
                T.copy(f, Y) if case == "handed over" else T.copy(X[4:, :], f[4:, :])
            if case == "written in halves":
                T.copy(f, Y)

    with pytest.raises(tw.TilewrightError, match="`f` is read here by other threads") as caught:
        tw.compile(main, target="sim")
    assert "T.copy(f, Y)" in caught.value.span.text


@pytest.mark.parametrize("target", ["cpu", "sim", "cuda -arch=sm_90a"])
def test_a_mistake_in_imported_source_is_the_programs(target):
    @T.prim_func
    def main(Y: T.Tensor(1)):
        with T.Kernel(1, prelude="__device__ float one() { return unheard_of; }"):
            Y[0] = T.call_extern("float32", "one")

    with pytest.raises(tw.errors.ProgramError, match=r"(?s)the C\+\+ that it imports.*unheard_of"):
        tw.compile(main, target=target)
