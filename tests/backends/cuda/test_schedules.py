"""Each schedule is chosen where it should be, is right, and gives the same bits every time."""

from dataclasses import replace

import pytest
import torch
import torch.nn.functional as F

import tilewright as tw
import tilewright.language as T
from tilewright.backends.cuda.chips import CHIPS, Feature
from tilewright.backends.cuda.module import CudaOptions
from tilewright.backends.cuda.pipeline import lower_for_cuda
from tilewright.runtime.cuda import CudaExecutable
from tilewright.runtime.simulated import SimExecutable


@pytest.fixture(params=["sim", "cuda"])
def hopper(request):
    if request.param == "cuda" and (not torch.cuda.is_available() or torch.cuda.get_device_capability() != (9, 0)):
        pytest.skip("needs a Hopper GPU")
    return request.param


def whole(*shape, dtype=torch.float16):
    return torch.randint(-3, 4, shape).to(dtype)


def run(program, target, inputs, expect=(), **schedule):
    """The kernel's result. Its report must mention everything in `expect`."""
    kernel = tw.compile(program, [-1], target=target, pass_configs={"tw.schedule": schedule})
    report = str(kernel.report())
    assert all(words in report for words in expect), report
    assert not kernel.report().serialised, report
    inputs = [x.to("cuda" if target.startswith("cuda") else "cpu") for x in inputs]
    first, second = kernel(*inputs), kernel(*inputs)
    assert torch.equal(first, second)
    return first.cpu()


def linear(m, n, k, tile=(64, 64, 32), threads=128, dtype="float16", split=1, stages=2):
    """x @ w.T + residual, where the residual is one more load for each tile."""
    (bm, bn, bk), wide = tile, "int32" if dtype == "int8" else "float32"

    @T.prim_func
    def main(
        X: T.Tensor((m, k), dtype), W: T.Tensor((n, k), dtype), R: T.Tensor((m, n), wide), Y: T.Tensor((m, n), wide)
    ):
        with T.Kernel(T.ceildiv(n, bn), T.ceildiv(m, bm), threads=threads) as (column, row):
            x, w = T.alloc_shared((bm, bk), dtype), T.alloc_shared((bn, bk), dtype)
            residual, total = T.alloc_shared((bm, bn), wide), T.alloc_fragment((bm, bn), wide)
            T.fill(total, 1)
            for step in T.Pipelined(T.ceildiv(k, bk), num_stages=stages, split=split):
                T.copy(X[row * bm, step * bk], x)
                T.copy(W[column * bn, step * bk], w)
                T.gemm(x, w, total, transpose_B=True)
            T.copy(R[row * bm, column * bn], residual)
            for i, j in T.Parallel(bm, bn):
                Y[row * bm + i, column * bn + j] = total[i, j] + residual[i, j]

    return main


def check_linear(target, m, n, k, expect=(), schedule=None, program=None, **options):
    dtype = getattr(torch, options.get("dtype", "float16"))
    x, w = whole(m, k, dtype=dtype), whole(n, k, dtype=dtype)
    residual = whole(m, n, dtype=torch.int32 if dtype == torch.int8 else torch.float32)
    got = run(program or linear(m, n, k, **options), target, (x, w, residual), expect, **schedule or {})
    assert torch.equal(got.double(), x.double() @ w.double().T + residual + 1)


@pytest.mark.parametrize(
    "schedule, words",
    [
        ({"persistent": 0}, "producer warp"),
        ({"persistent": 1, "consumers": 1}, "persistent grid"),
        ({"persistent": 1, "consumers": 2}, "2 ping-pong consumers"),
        ({"multicast": 2}, "TMA multicast"),
        ({"persistent": 1, "consumers": 2, "multicast": 4}, "clusters of 4"),
        ({"subtiles": 0, "raster_group": 3}, "groups of 3"),
    ],
)
def test_a_ragged_gemm_is_right_under_every_schedule(hopper, schedule, words):
    check_linear(hopper, 500, 300, 104, [words], schedule)


def test_run_time_sizes_take_the_same_fast_paths_and_unaligned_ones_still_work(hopper):
    program = linear(*T.dynamic("m, n, k"))
    for sizes in [(200, 136, 72), (1, 8, 8), (70, 67, 37), (65, 64, 0)]:
        check_linear(hopper, *sizes, ["TMA load", "TMA store"], program=program)


@pytest.mark.parametrize(
    "tile, threads, words",
    [
        ((64, 40, 16), 128, "m64n40k16"),
        ((128, 160, 64), 256, "m64n160k16"),
        ((192, 72, 32), 384, "m64n72k16"),
        ((256, 24, 32), 512, "m64n24k16"),
        ((64, 96, 32), 256, "m64n48k16"),
        ((128, 32, 32), 128, "m64n32k16"),
        ((48, 24, 16), 96, "mma.sync"),
    ],
)
def test_any_tile_width_and_up_to_four_warpgroups(hopper, tile, threads, words):
    check_linear(hopper, 270, 200, 88, [words], tile=tile, threads=threads)


@pytest.mark.parametrize(
    "dtype, k", [("bfloat16", 16), ("float32", 8), ("float8_e4m3fn", 32), ("float8_e5m2", 32), ("int8", 32)]
)
def test_every_operand_type_reaches_the_tensor_cores(target, dtype, k):
    words = [] if target == "cpu" else ["mma.sync"] if "-arch" in target else [f"m64n64k{k}"]
    check_linear(target, 70, 72, 144, words, dtype=dtype, tile=(64, 64, 64))


@pytest.mark.parametrize("split, tile", [(2, (64, 64, 32)), (5, (64, 64, 32)), (16, (64, 16, 32))])
def test_a_split_loop_counts_the_first_value_and_the_epilogue_once(hopper, split, tile):
    check_linear(hopper, 70, 40, 352, [f"clusters of {split}"], tile=tile, split=split)


def finished_in_shares(carries):
    @T.prim_func
    def main(A: T.Tensor((64, 160), "float16"), B: T.Tensor((48, 160), "float16"), Out: T.Tensor((64, 48), "float32")):
        with T.Kernel(1, threads=128):
            a, b = T.alloc_shared((64, 32), "float16"), T.alloc_shared((48, 32), "float16")
            total, own, so_far = (T.alloc_fragment((64, width), "float32") for width in (48, 16, 16))
            T.clear(total)
            if carries:
                T.clear(so_far)
            for k in T.Pipelined(5, num_stages=2, split=4):
                T.copy(A[0, k * 32], a)
                T.copy(B[0, k * 32], b)
                T.gemm(a, b, total, transpose_B=True)
            for share in T.Pipelined(3, split=3):
                for step, first in enumerate((32, 0, 8)):
                    if share == step:
                        T.copy(total[:, first : first + 16], own)
                for i, j in T.Parallel(64, 16):
                    so_far[i, j] = own[i, j] + so_far[i, j] if carries else own[i, j]
                T.copy(so_far, Out[0, share * 16])

    return main


@pytest.mark.parametrize("carries", [False, True])
def test_the_blocks_of_a_split_share_the_loop_after_it_unless_that_carries_a_value(hopper, carries):
    a, b = whole(64, 160), whole(48, 160)
    found = run(finished_in_shares(carries), hopper, [a, b], ["clusters of 4"])
    parts = torch.stack([(a.float() @ b.float().T)[:, first : first + 16] for first in (32, 0, 8)], 1)
    assert torch.equal(found, (parts.cumsum(1) if carries else parts).flatten(1))
    source = tw.compile(finished_in_shares(carries), target=hopper).get_kernel_source()
    assert ("rank == 2" in source) != carries


def sliced(carries):
    @T.prim_func
    def main(X: T.Tensor((3, 5, 40), "float32"), Out: T.Tensor((3, 38), "float32")):
        with T.Kernel(3, threads=64) as row:
            own, parts = T.alloc_fragment((38,), "float32"), T.alloc_shared((5, 40), "float32")
            T.clear(own)
            for step in T.Pipelined(5, split=5):
                for j in T.Parallel(38):
                    own[j] = X[row, step, j] + own[j] if carries else X[row, step, j]
                for j in T.Parallel(38):
                    parts[step, j] = own[j]
            for j in T.Parallel(38):
                Out[row, j] = sum(parts[step, 37 - j] * 7**step for step in range(5))

    return main


@pytest.mark.parametrize("carries", [False, True])
def test_steps_that_fill_their_own_slices_run_in_a_cluster_unless_they_carry_a_value(hopper, carries):
    x = whole(3, 5, 40, dtype=torch.float32)
    found = run(sliced(carries), hopper, [x], ["is not split" if carries else "clusters of 5"])
    parts = (x.cumsum(1) if carries else x)[:, :, :38].flip(2)
    assert torch.equal(found, (parts * 7 ** torch.arange(5)[:, None]).sum(1))


@pytest.mark.parametrize("stages, steps", [(2, 1), (2, 5), (4, 2), (3, 7)])
def test_the_cp_async_pipeline_is_right_for_any_trip_count(target, stages, steps):
    check_linear(target, 64, 64, 32 * steps - 4, ["cp.async"] * (target != "cpu"), stages=stages)


@pytest.mark.parametrize(("rows", "k", "by_producer"), [(64, 136, True), (128, 64, True), (64, 132, False)])
def test_the_producer_gathers_rows_that_are_whole_chunks(hopper, rows, k, by_producer):
    @T.prim_func
    def main(
        X: T.Tensor((50, k), "float16"),
        Picks: T.Tensor(300, "int32"),
        W: T.Tensor((24, 136), "float16"),
        Y: T.Tensor((300, 24)),
    ):
        with T.Kernel(T.ceildiv(300, rows), threads=2 * rows) as block:
            x, w = T.alloc_shared((rows, 64), "float16"), T.alloc_shared((24, 64), "float16")
            total = T.alloc_fragment((rows, 24), "float32")
            T.clear(total)
            for step in T.Pipelined(T.ceildiv(k, 64), num_stages=2):
                for i, j in T.Parallel(rows, 64):
                    x[i, j] = X[Picks[block * rows + i], step * 64 + j]
                T.copy(W[0, step * 64], w)
                T.gemm(x, w, total, transpose_B=True)
            T.copy(total, Y[block * rows, 0])

    x, w, picks = whole(50, k), whole(24, 136), torch.randint(-2, 53, (300,), dtype=torch.int32)
    found = run(main, hopper, (x, picks, w), ["cp.async", *["x, w: ", "overlaps"] * by_producer], persistent=1)
    exists = (picks >= 0) & (picks < 50)
    assert torch.equal(found, (x[picks.clamp(0, 49)] * exists[:, None]).float() @ w[:, :k].float().T)


def attention(length, causal, threads):
    rows, keys, width = threads // 2, 32, 32

    @T.prim_func
    def main(
        Q: T.Tensor((2, length, width), "float16"),
        K: T.Tensor((2, length, width), "float16"),
        V: T.Tensor((2, length, width), "float16"),
        Out: T.Tensor((2, length, width), "float16"),
    ):
        with T.Kernel(T.ceildiv(length, rows), 2, threads=threads) as (row, head):
            q = T.alloc_shared((rows, width), "float16")
            k, v = T.alloc_shared((keys, width), "float16"), T.alloc_shared((keys, width), "float16")
            scores, weights = T.alloc_fragment((rows, keys), "float32"), T.alloc_fragment((rows, keys), "float16")
            total = T.alloc_fragment((rows, width), "float32")
            row_max, decay, row_sum, added = (T.alloc_fragment((rows,), "float32") for _ in range(4))
            T.copy(Q[head, row * rows, 0], q)
            T.clear(total)
            T.clear(row_sum)
            T.fill(row_max, -T.infinity("float32"))
            for step in T.Pipelined(T.ceildiv((row + 1) * rows if causal else length, keys), num_stages=2):
                T.copy(K[head, step * keys, 0], k)
                T.copy(V[head, step * keys, 0], v)
                T.gemm(q, k, scores, transpose_B=True, clear_accum=True)
                for i, j in T.Parallel(rows, keys):
                    last = row * rows + i if causal else length - 1
                    scores[i, j] = T.if_then_else(step * keys + j <= last, scores[i, j], -T.infinity("float32"))
                T.copy(row_max, decay)
                T.reduce_max(scores, row_max, dim=1, clear=False)
                for i, j in T.Parallel(rows, keys):
                    scores[i, j] = T.exp(scores[i, j] - row_max[i])
                T.reduce_sum(scores, added, dim=1)
                for i in T.Parallel(rows):
                    decay[i] = T.exp(decay[i] - row_max[i])
                    row_sum[i] = row_sum[i] * decay[i] + added[i]
                for i, j in T.Parallel(rows, width):
                    total[i, j] *= decay[i]
                T.copy(scores, weights)
                T.gemm(weights, v, total)
            for i, j in T.Parallel(rows, width):
                Out[head, row * rows + i, j] = total[i, j] / row_sum[i]

    return main


@pytest.mark.parametrize(
    "length, causal, threads, schedule, words",
    [
        (20, False, 128, {}, "producer warp"),
        (300, False, 384, {}, "ping-pong"),
        (300, True, 256, {"persistent": 1}, "paired with short"),
        (150, True, 128, {"persistent": 1}, "overlaps the arithmetic"),
        (150, False, 256, {"rotate": 0, "partial_sums": 0}, "A in registers"),
    ],
)
def test_two_gemms_overlap_the_arithmetic_between_them(hopper, length, causal, threads, schedule, words):
    q, k, v = (torch.randn(2, length, 32).half() / 2 for _ in range(3))
    got = run(attention(length, causal, threads), hopper, (q, k, v), [words], **schedule)
    wanted = F.scaled_dot_product_attention(q.double(), k.double(), v.double(), is_causal=causal, scale=1)
    torch.testing.assert_close(got.double(), wanted, rtol=2e-3, atol=1e-3)


def test_a_running_sum_is_shuffled_after_the_loop_and_a_running_maximum_in_it():
    def shuffles_in_loop(**schedule):
        kernel = tw.compile(attention(256, False, 128), target="sim", pass_configs={"tw.schedule": schedule})
        source = kernel.get_kernel_source().rpartition("#pragma unroll 1\n")[2].splitlines()
        end = source.index(source[0][: source[0].index("for")] + "}")
        return sum("shuffle_xor" in line for line in source[:end])

    assert (shuffles_in_loop(partial_sums=0), shuffles_in_loop()) == (4, 2)


def test_a_running_sum_across_warps_has_no_barrier_in_its_loop(hopper):
    @T.prim_func
    def main(X: T.Tensor((T.dynamic("steps"), 2, 200)), Y: T.Tensor((2,))):
        with T.Kernel(1):
            x, total = T.alloc_fragment((2, 200), "float32"), T.alloc_fragment((2,), "float32")
            T.fill(total, 3)
            for step in T.serial(X.shape[0] - 1):
                T.copy(X[step, :, :], x)
                for i in T.Parallel(2):
                    total[i] *= 2
                T.reduce_sum(x, total, dim=1, clear=False)
            T.copy(total, Y)

    for steps in (0, 4):
        x = whole(steps + 1, 2, 200, dtype=torch.float32)
        assert torch.equal(run(main, hopper, (x,)), 3 * 2**steps + 2.0 ** torch.arange(steps).flip(0) @ x[:-1].sum(2))
    source = tw.compile(main, target=hopper).get_kernel_source()
    assert "sync_block" not in source[: source.index("\n  }", source.index("for (int step"))]


def test_a_promoting_loop_loads_scales_a_step_ahead_for_any_trip_count(hopper):
    @T.prim_func
    def main(
        A: T.Tensor((64, 160), "float16"),
        B: T.Tensor((32, 160), "float16"),
        Scales: T.Tensor((5, 64)),
        Steps: T.Tensor((6,), "int32"),
        Y: T.Tensor((6, 64, 32)),
    ):
        with T.Kernel(6) as block:
            a, b = T.alloc_shared((64, 32), "float16"), T.alloc_shared((32, 32), "float16")
            scales, scale = T.alloc_shared((64,), "float32"), T.alloc_fragment((64,), "float32")
            part, total = T.alloc_fragment((64, 32), "float32"), T.alloc_fragment((64, 32), "float32")
            T.clear(total)
            for k in T.Pipelined(Steps[block], num_stages=3):
                T.copy(A[0, k * 32], a)
                T.copy(B[0, k * 32], b)
                T.copy(Scales[k, :], scales)
                shift = Scales[k, 0]
                T.copy(scales, scale)
                T.gemm(a, b, part, transpose_B=True, clear_accum=True)
                for i, j in T.Parallel(64, 32):
                    total[i, j] += part[i, j] * scale[i] + shift * k
            T.copy(total, Y[block, :, :])

    a, b, scales, steps = whole(64, 160), whole(32, 160), whole(5, 64).float(), torch.tensor([3, 0, 5, 1, 2, 4]).int()
    parts = torch.einsum("ikc,jkc->kij", a.float().view(64, 5, 32), b.float().view(32, 5, 32))
    terms = parts * scales[..., None] + (scales[:, 0] * torch.arange(5))[:, None, None]
    found = run(main, hopper, (a, b, scales, steps), ["scales, a, b: "], persistent=1, stages=3)
    assert torch.equal(found, torch.stack([terms[:count].sum(0) for count in steps]))
    source = tw.compile(main, target=hopper).get_kernel_source()
    assert "barrier_wait" in source[source.index("wgmma_commit") : source.index("wgmma_wait")]


def test_warpgroups_that_sit_out_a_gemm_still_wait_for_the_one_before(hopper):
    @T.prim_func
    def main(A: T.Tensor((64, 256), "float16"), Y: T.Tensor((64, 64))):
        with T.Kernel(1, threads=256):
            a, least = T.alloc_shared((64, 256), "float16"), T.alloc_fragment((64,), "float32")
            divided, lone = T.alloc_fragment((64, 64), "float32"), T.alloc_fragment((64, 48), "float32")
            T.copy(A, a)
            T.gemm(a, a, divided, transpose_B=True, clear_accum=True)
            T.gemm(a, a[:48, :], lone, transpose_B=True, clear_accum=True)
            for i, j in T.Parallel(64, 64):
                divided[i, j] += 1
            T.reduce_min(lone, least, dim=1)
            for i, j in T.Parallel(64, 64):
                if least[i] < -130:
                    divided[i, j] *= least[i]
            T.copy(divided, Y)

    a = whole(64, 256)
    products = a.float() @ a.float().T
    least = products[:, :48].amin(1, keepdim=True)
    found = run(main, hopper, (a,), ["computes `lone` alone"])
    assert torch.equal(found, (products + 1) * least.where(least < -130, 1))


@pytest.mark.parametrize("stride, dilation, pad", [(1, 1, 1), (2, 1, ((0, 1), (2, 0))), ((1, 2), 2, 2)])
def test_im2col_is_loaded_by_tma(hopper, stride, dilation, pad):
    image, weight = whole(2, 7, 9, 32), whole(9 * 32, 24)
    (top, bottom), (left, right) = pad if isinstance(pad, tuple) else ((pad, pad),) * 2
    padded = F.pad(image.double().permute(0, 3, 1, 2), (left, right, top, bottom))
    filters = weight.double().view(3, 3, 32, 24).permute(3, 2, 0, 1)
    wanted = F.conv2d(padded, filters, stride=stride, dilation=dilation).permute(0, 2, 3, 1).reshape(-1, 24)
    pixels = len(wanted)

    @T.prim_func
    def main(X: T.Tensor(image.shape, "float16"), W: T.Tensor(weight.shape, "float16"), Y: T.Tensor((pixels, 24))):
        with T.Kernel(T.ceildiv(pixels, 64)) as block:
            patches, w = T.alloc_shared((64, 32), "float16"), T.alloc_shared((32, 24), "float16")
            total = T.alloc_fragment((64, 24), "float32")
            T.clear(total)
            for step in T.Pipelined(9, num_stages=3):
                T.im2col(X, patches, block, step, 3, stride, dilation, pad)
                T.copy(W[step * 32, 0], w)
                T.gemm(patches, w, total)
            T.copy(total, Y[block * 64, 0])

    assert torch.equal(run(main, hopper, (image, weight), ["TMA im2col"]).double(), wanted)


@pytest.mark.parametrize("sides", [(41,), (3, 6, 5)], ids=["one axis", "three axes"])
def test_im2col_takes_some_channels_and_reads_zeros_past_the_last(hopper, sides):
    rank, image, weight = len(sides), whole(2, *sides, 40), whole(3 ** len(sides) * 32, 24)
    filters = weight.double().view(*[3] * rank, 32, 24).movedim((-1, -2), (0, 1))[:, :24]
    stride, convolve = (1, 2, 1)[-rank:], F.conv1d if rank == 1 else F.conv3d
    wanted = convolve(image.double().movedim(-1, 1)[:, 16:], filters, None, stride, 1).movedim(1, -1).reshape(-1, 24)
    pixels = len(wanted)

    @T.prim_func
    def main(X: T.Tensor(image.shape, "float16"), W: T.Tensor(weight.shape, "float16"), Y: T.Tensor((pixels, 24))):
        with T.Kernel(T.ceildiv(pixels, 64)) as block:
            patches, w = T.alloc_shared((64, 32), "float16"), T.alloc_shared((32, 24), "float16")
            total = T.alloc_fragment((64, 24), "float32")
            T.clear(total)
            for step in T.Pipelined(3**rank, num_stages=3):
                T.im2col(X, patches, block, step, 3, stride, 1, 1, channels=(16, 32))
                T.copy(W[step * 32, 0], w)
                T.gemm(patches, w, total)
            T.copy(total, Y[block * 64, 0])

    assert torch.equal(run(main, hopper, (image, weight), ["TMA im2col"]).double(), wanted)


def test_too_many_stages_are_refused_with_a_count_that_fits():
    with pytest.raises(tw.TilewrightError, match="x \\(6 stages of 16 KiB\\)") as caught:
        tw.compile(linear(512, 512, 512, (128, 256, 64), 256, stages=6), target="cuda -arch=sm_80")
    assert "num_stages=3" in caught.value.help
    assert "T.Pipelined" in caught.value.span.text
    tw.compile(linear(512, 512, 512, (128, 256, 64), 256, stages=3), target="cuda -arch=sm_80")


@pytest.mark.parametrize("arch", ["sm_80", "sm_86", "sm_89", "sm_100", "sm_110", "sm_120"])
def test_every_other_chip_gets_mma_sync_with_no_spill(arch):
    report = tw.compile(linear(256, 256, 256, dtype="float8_e4m3fn"), target=f"cuda -arch={arch}").report()
    assert "mma.sync" in str(report) and ("TMA load" if CHIPS[arch].has(Feature.TMA) else "cp.async") in str(report)
    assert report.spill_bytes == 0


@pytest.mark.parametrize("dtype", ["float16", "int8", "float8_e4m3fn", "bfloat16", "float32"])
def test_turing_multiplies_every_type_and_has_tensor_cores_for_some(hopper, dtype):
    """Its instructions run on Hopper too."""
    lacking = ",".join(each.name for each in Feature if not CHIPS["sm_75"].has(each))
    check_linear(f"{hopper} -arch=sm_90a -without={lacking}", 130, 72, 200, dtype=dtype)
    report = str(tw.compile(linear(130, 72, 200, dtype=dtype), target="cuda -arch=sm_75").report())
    assert ("mma.sync" in report) == (dtype not in ("bfloat16", "float32")) and "cp.async" not in report


@pytest.mark.parametrize("name", ["sin", "cos", "tanh", "exp", "exp2", "sigmoid", "sqrt", "rsqrt"])
def test_cheap_math_is_good_to_the_last_place_of_every_16_bit_result(hopper, name):
    """Arguments run over every float16, and over the whole range of float32."""
    x = torch.arange(-(2**15), 2**15, dtype=torch.int16)
    x = torch.cat([x.view(torch.float16).float(), x.view(torch.bfloat16).float() * 1.001])

    @T.prim_func
    def main(X: T.Tensor(x.shape), Y: T.Tensor(x.shape, "float16")):
        with T.Kernel(len(x) // 8192) as block:
            for i in T.Parallel(8192):
                Y[block * 8192 + i] = getattr(T, name)(X[block * 8192 + i])

    kernel = tw.compile(main, [-1], target=hopper)
    assert f"coarse::{name}" in kernel.get_kernel_source()
    got, wanted = kernel(x.to("cuda" if hopper == "cuda" else "cpu")).cpu(), getattr(torch, name)(x.double()).half()
    torch.testing.assert_close(got.double(), wanted.double(), rtol=2**-10, atol=2**-22, equal_nan=True)


def test_math_stays_exact_where_a_difference_would_magnify_its_error():
    @T.prim_func
    def main(X: T.Tensor((64,)), Y: T.Tensor((64,), "float16")):
        with T.Kernel(1):
            x = T.alloc_fragment((64,), "float32")
            for i in T.Parallel(64):
                x[i] = T.tanh(X[i])
            for i in T.Parallel(64):
                Y[i] = 1 - x[i]

    assert "coarse" not in tw.compile(main, target="sim").get_kernel_source()


@pytest.mark.parametrize("persistent", [0, 1])
def test_constant_tensors_are_loaded_ahead_of_the_previous_kernel_and_others_after_it(hopper, persistent):
    @T.prim_func
    def main(W: T.Tensor((512, 128), "float16"), X: T.Tensor((128,), "float16"), Y: T.Tensor((512,))):
        with T.Kernel(8) as block:
            T.annotate_constant_buffers(W)
            w, products = T.alloc_shared((64, 64), "float16"), T.alloc_fragment((64, 64), "float32")
            total = T.alloc_fragment((64,), "float32")
            T.clear(total)
            for step in T.Pipelined(2, num_stages=2):
                T.copy(W[block * 64, step * 64], w)
                for i, j in T.Parallel(64, 64):
                    products[i, j] = w[i, j] * X[step * 64 + j]
                T.reduce_sum(products, total, dim=1, clear=False)
            T.copy(total, Y[block * 64])

    w, x = whole(512, 128), whole(128)
    assert torch.equal(run(main, hopper, (w, x), ["TMA load"], persistent=persistent), w.float() @ x.float())
    source = tw.compile(
        main, target=hopper, pass_configs={"tw.schedule": {"persistent": persistent}}
    ).get_kernel_source()
    assert source.index("tma_load") < source.index("} else {") < source.index("await_previous_kernel")


@pytest.mark.parametrize(("steps", "persistent", "gathers"), [(1, 0, 0), (9, 0, 0), (2, 1, 0), (9, 1, 0), (9, 0, 1)])
def test_constant_tiles_do_not_wait_with_those_that_are_loaded_beside_them(hopper, steps, persistent, gathers):
    @T.prim_func
    def main(
        W: T.Tensor((140 * 64, steps * 32), "float16"),
        X: T.Tensor((8, steps * 32), "float16"),
        Tiles: T.Tensor((140,), "int32"),
        Y: T.Tensor((140 * 64, 8)),
    ):
        with T.Kernel(140) as block:
            T.annotate_constant_buffers(W)
            w, x = T.alloc_shared((64, 32), "float16"), T.alloc_shared((8, 32), "float16")
            total = T.alloc_fragment((64, 8), "float32")
            T.clear(total)
            for step in T.Pipelined(steps, num_stages=2):
                T.copy(X[0, step * 32], x)
                T.copy(W[(Tiles[block] if gathers else block) * 64, step * 32], w, eviction_policy="evict_first")
                T.gemm(w, x, total, transpose_B=True)
            T.copy(total, Y[block * 64, 0])

    w, x, tiles = whole(140 * 64, steps * 32), whole(8, steps * 32), torch.arange(140, dtype=torch.int32)
    assert torch.equal(run(main, hopper, (w, x, tiles), ["TMA load"], persistent=persistent), w.float() @ x.float().T)
    configs = {"tw.schedule": {"persistent": persistent}}
    source = tw.compile(main, target=hopper, pass_configs=configs).get_kernel_source()
    assert (source.index("tma_load") < source.index("await_previous_kernel")) != gathers
    assert "tma_load_evict_first(&w" in source.replace("(w", "(&w") and "tma_load_evict_first(&x" not in source


@pytest.mark.parametrize(("word", "half", "whole_words"), [(0, 0, True), (0, 1, False), (1, 0, False)])
def test_halves_of_a_word_that_share_a_register_stay_together(hopper, word, half, whole_words):
    @T.prim_func
    def main(W: T.Tensor((64, 16), "int32"), X: T.Tensor((8, 32), "float16"), Y: T.Tensor((64, 8))):
        with T.Kernel(1):
            w, x = T.alloc_fragment((64, 32), "float16"), T.alloc_shared((8, 32), "float16")
            total = T.alloc_fragment((64, 8), "float32")
            T.copy(X, x)
            for i, k in T.Parallel(64, 32):
                w[i, k] = T.reinterpret(T.cast(W[i, (k + word) // 2 % 16] >> (k + half) % 2 * 16, "int16"), "float16")
            T.gemm(w, x, total, transpose_B=True, clear_accum=True)
            T.copy(total, Y)

    w, x, k = whole(64, 32), whole(8, 32), torch.arange(32)
    wanted = w[:, (k + word) // 2 % 16 * 2 + (k + half) % 2].float() @ x.float().T
    assert torch.equal(run(main, hopper, (w.view(torch.int32), x)), wanted)
    assert ("set_word" in tw.compile(main, target=hopper).get_kernel_source()) == whole_words


@pytest.mark.parametrize("dtype", ["float16", "bfloat16"])
def test_small_integers_become_16_bit_floats_two_at_a_time(hopper, dtype):
    """Each way to unpack a code gives the same bits as PyTorch. Those that are too large are converted singly."""
    ways = [
        lambda word, k, scale: (word >> (k % 2 * 16 + k // 8 * 4) & 15) - 8,
        lambda word, k, scale: (word >> (k % 2 * 16 + k // 8 * 3)) % 64,
        lambda word, k, scale: ((word >> (k % 8 * 4) & 15) ^ 8) - 8,
        lambda word, k, scale: scale - scale * ((word >> (k % 2 * 16) & 3) + 5),
        lambda word, k, scale: (word >> (k % 2 * 16 + k // 16 * 8) & 255) - 255,
        lambda word, k, scale: (word >> (k % 2 * 16 + 14) & 7) - 100,
        lambda word, k, scale: word >> (k % 2 * 16) & 4095,
    ]

    @T.prim_func
    def main(W: T.Tensor((64, 16), "int32"), S: T.Tensor(64, dtype), Y: T.Tensor((len(ways), 64, 32))):
        with T.Kernel(1):
            identity, total = T.alloc_shared((32, 32), dtype), T.alloc_fragment((64, 32), "float32")
            for i, j in T.Parallel(32, 32):
                identity[i, j] = T.if_then_else(i == j, 1.0, 0.0)
            for n, way in enumerate(ways):
                w = T.alloc_fragment((64, 32), dtype)
                for i, k in T.Parallel(64, 32):
                    w[i, k] = way(W[i, k // 2], k, S[i])
                T.gemm(w, identity, total, clear_accum=True)
                T.copy(total, Y[n, :, :])

    w, scales = torch.randint(-(2**31), 2**31, (64, 16)).int(), torch.randn(64, 1).to(getattr(torch, dtype))
    k = torch.arange(32, dtype=torch.int32)
    wanted = torch.stack([way(w[:, k // 2], k, scales).to(scales.dtype) for way in ways])
    assert torch.equal(run(main, hopper, (w, scales[:, 0])), wanted.float())
    source = tw.compile(main, target=hopper).get_kernel_source()
    assert source.count("set_word") == (6 if dtype == "float16" else 5)


@pytest.mark.parametrize(("along_rows", "boxes"), [(True, 2), (False, 8)])
def test_a_tile_that_is_only_read_along_its_rows_is_fetched_in_long_ones(hopper, along_rows, boxes):
    @T.prim_func
    def main(W: T.Tensor((13, 1000), "float16"), Y: T.Tensor((16, 512))):
        with T.Kernel(1, threads=256):
            w, total = T.alloc_shared((16, 512), "float16"), T.alloc_fragment((16, 512), "float32")
            T.clear(total)
            for step in T.Pipelined(2, num_stages=2):
                T.copy(W[0, step * 512], w)
                for i, j in T.Parallel(16, 512):
                    total[i, j] += w[i, j] if along_rows else w[j % 16, j]
            T.copy(total, Y)

    w = whole(13, 1000)
    wanted = torch.nn.functional.pad(w.float(), (0, 24, 0, 3)).view(16, 2, 512).sum(1)
    wanted = wanted if along_rows else wanted[torch.arange(512) % 16, torch.arange(512)].expand(16, -1)
    assert torch.equal(run(main, hopper, (w,), ["TMA load"]), wanted)
    assert tw.compile(main, target=hopper).get_kernel_source().count("tma_load") == boxes


def test_tensors_that_may_overlap_are_not_loaded_ahead_of_stores(target, device):
    """Each step multiplies what the step before stored, under another name."""

    @T.prim_func
    def main(
        X: T.Tensor((4, 64, 64), "float16"), W: T.Tensor((64, 64), "float16"), Y: T.Tensor((4, 64, 64), "float16")
    ):
        with T.Kernel(1):
            T.annotate_restrict_buffers(X, Y)
            x, w = T.alloc_shared((64, 64), "float16"), T.alloc_shared((64, 64), "float16")
            total = T.alloc_fragment((64, 64), "float32")
            T.copy(W, w)
            for step in T.Pipelined(3, num_stages=3):
                T.copy(X[step, :, :], x)
                T.gemm(x, w, total, clear_accum=True)
                T.copy(total, Y[step + 1, :, :])

    x, shift = whole(4, 64, 64).to(device), torch.eye(64).roll(1, 1).half().to(device)
    tw.compile(main, target=target)(x, shift, x)
    assert torch.equal(x[3], x[0].roll(3, 1))


def test_a_kernel_that_fits_only_without_a_producer_goes_without(hopper):
    """The two tiles can share storage only if the second is not loaded ahead."""

    @T.prim_func
    def main(X: T.Tensor((256, 256)), Y: T.Tensor((256,))):
        with T.Kernel(1, threads=256):
            first, second = T.alloc_shared((128, 256), "float32"), T.alloc_shared((128, 256), "float32")
            total = T.alloc_fragment((256,), "float32")
            T.clear(total)
            for half, tile in enumerate((first, second)):
                for _ in T.Pipelined(1, num_stages=1):
                    T.copy(X[half * 128, 0], tile)
                    for j in T.Parallel(256):
                        total[j] += tile[j % 128, j]
            T.copy(total, Y)

    x = whole(256, 256, dtype=torch.float32)
    got = run(main, hopper, (x,), ["no TMA and no split"])
    assert torch.equal(got, x.view(2, 128, 256).sum(0)[torch.arange(256) % 128, torch.arange(256)])


def test_a_kernel_for_clusters_of_four_is_also_right_in_pairs(hopper):
    program = linear(256, 128, 104).program
    module = lower_for_cuda(program, CudaOptions(CHIPS["sm_90a"], schedule=(("multicast", 4),)))
    (launch,) = module.launches
    assert launch.cluster == 4 and launch.may_halve
    executable, device = (CudaExecutable, "cuda") if hopper == "cuda" else (SimExecutable, "cpu")
    x, w, residual = whole(256, 104), whole(128, 104), whole(256, 128, dtype=torch.float32)
    for cluster in (4, 2):
        out = torch.zeros(256, 128, device=device)
        resized = replace(module, launches=(replace(launch, cluster=cluster, may_halve=False),))
        executable(program, resized)(x.to(device), w.to(device), residual.to(device), out)
        assert torch.equal(out.cpu(), x.float() @ w.float().T + residual + 1)


@pytest.mark.parametrize("stages, under_wgmma", [(2, False), (3, True)])
def test_cp_async_is_issued_under_the_wgmma_of_a_stage_that_was_rounded_in_place(hopper, stages, under_wgmma):
    program = linear(70, 72, 126, dtype="float32", stages=stages)
    check_linear(hopper, 70, 72, 126, ["cp.async", "wgmma"], program=program, dtype="float32")
    source = tw.compile(program, target=hopper).get_kernel_source()
    assert ("copy_async<" in source[source.index("wgmma_commit") : source.index("wgmma_wait")]) == under_wgmma


def test_tma_adds_an_accumulator_to_a_tensor(hopper):
    @T.prim_func
    def main(A: T.Tensor((100, 256), "float16"), B: T.Tensor((256, 92), "float16"), C: T.Tensor((100, 92), "float32")):
        with T.Kernel(2, threads=256) as half:
            a, b = T.alloc_shared((128, 64), "float16"), T.alloc_shared((64, 128), "float16")
            c = T.alloc_fragment((128, 128), "float32")
            for k in T.Pipelined(2, num_stages=2):
                T.copy(A[0, half * 128 + k * 64], a)
                T.copy(B[half * 128 + k * 64, 0], b)
                T.gemm(a, b, c, clear_accum=True)
                T.atomic_add(C[0, 0], c)

    kernel = tw.compile(main, target=hopper)
    a, b, c = whole(100, 256), whole(256, 92), whole(100, 92, dtype=torch.float32)
    given = [x.to("cuda" if hopper == "cuda" else "cpu", copy=True) for x in (a, b, c)]
    kernel(*given)
    assert "TMA reduction" in str(kernel.report())
    assert torch.equal(given[2].cpu(), c + a.float() @ b.float())
