"""Every kernel of each closed set, against PyTorch in float64, at sizes that it was not built for."""

import math
from dataclasses import replace

import pytest
import torch
import torch.nn.functional as F

import tilewright.language as T
from tests.kernels.symbolic import Symbolic
from tests.kernels.test_library import attended, close
from tilewright.kernels.conv.patches import Patches
from tilewright.kernels.conv.window import Slide, Window
from tilewright.kernels.core.combiners import Statistic
from tilewright.kernels.core.epilogue import Epilogue, first_operand, first_value
from tilewright.kernels.core.partial_reductions import PartialReduction
from tilewright.kernels.core.template import Arguments
from tilewright.kernels.elementwise.pointwise import run_pointwise
from tilewright.kernels.flash_attention.score_function import ScoreFunction
from tilewright.kernels.flash_attention.scores import Scoring
from tilewright.kernels.flash_attention.template import Attention
from tilewright.kernels.gemm import dense
from tilewright.kernels.gemm.grouped import GroupedGemm
from tilewright.kernels.gemm.schedule import GemmSchedule
from tilewright.kernels.gemm.template import Gemm
from tilewright.kernels.reduction.moments import Moments
from tilewright.kernels.reduction.rowwise import run_reduction
from tilewright.kernels.reduction.scan import Scan
from tilewright.kernels.sorting.sort import Sort
from tilewright.kernels.sorting.topk import TopK

pytestmark = pytest.mark.parametrize("target", ["cpu", "cuda" if torch.cuda.is_available() else "sim"])
FLOAT, LONG = torch.float32, torch.int64
FEW_KERNELS = 1 / 256


def element(point):
    return T.cast(point.operands[0], "float32")


def second_value(point):
    return point.values[1]


def plus_operand(point):
    return point.values[0] + point.operands[0]


def column(point):
    return point.counters[0]


@pytest.mark.parametrize("is_flat", [False, True])
def test_pointwise_along_a_varying_axis(target, device, is_flat):
    queue = Symbolic(target, device, m=(1, 3, 70), n=(1, 5, 64, 4001))
    shape = m, n = tuple(queue.symbols)
    x, y, out = queue.input(m, n), queue.input(m, n if is_flat else 1), queue.result(m, n)

    def function(point):
        return element(point) + point.operands[1] * point.sizes[0]

    run_pointwise(queue, Epilogue(shape, (function,), (out,), (x, y.expand(shape)), sizes=(m - 3,)))
    for (x, y), [found] in queue.calls():
        close(found, x.double() + y.double() * (len(x) - 3))


def test_softmax_of_rows_of_any_length(target, device):
    queue = Symbolic(target, device, m=(1, 9), n=(1, 7, *(2**k + 8 for k in range(6, 15)), 131080))
    shape = m, n = tuple(queue.symbols)
    x, out = queue.input(m, n), queue.result(m, n, dtype=FLOAT)

    def weight(point):
        return T.exp(element(point) - point.values[0])

    epilogue = Epilogue(shape, (lambda point: weight(point) / point.values[1],), (out,), (x,))
    run_reduction(queue, epilogue, (Statistic("max", element), Statistic("sum", weight, round=1)), n)
    for [x], [found] in queue.calls():
        close(found, x.double().softmax(1))


@pytest.mark.parametrize("pixels", [(1, 50, 2100), (20000,)], ids=["pixels vary", "only images vary"])
def test_argmax_over_pixels(target, device, pixels):
    is_fixed = len(pixels) == 1
    queue = Symbolic(target, device, images=(1, 2, 8, 70), **{} if is_fixed else {"pixels": pixels})
    (images, *_), channels = queue.symbols, 1 if is_fixed else 16
    x = queue.input(images, pixels[0] if is_fixed else queue.symbols[1], channels, dtype=FLOAT).mT
    out = queue.result(images, channels, 1, dtype=LONG).expand(x.shape)
    epilogue = Epilogue(x.shape, (second_value,), (out,), (x,), counted=(2,))
    run_reduction(queue, epilogue, [Statistic("argmax", element, position=column)], x.shape[2])
    for [x], [found] in queue.calls():
        assert torch.equal(found[..., 0], x.argmax(1))


@pytest.mark.parametrize("transposed", [False, True])
def test_cumsum_of_rows_of_any_length(target, device, transposed):
    queue = Symbolic(
        target, device, m=(1, 5, 200, 1100) if transposed else (1, 5), n=(1, 100, 1000, 1500, *[30000][transposed:])
    )
    m, n = queue.symbols
    x = queue.input(n, m, dtype=LONG).mT if transposed else queue.input(m, n, dtype=LONG)
    Scan("sum", 1, LONG, LONG).run(queue, Arguments([x], [Epilogue.storing(queue.result(m, n, dtype=LONG))]))
    for [x], [found] in queue.calls():
        assert torch.equal(found, (x.mT if transposed else x).cumsum(1))


@pytest.mark.parametrize("k", [None, 5], ids=["sort", "topk"])
def test_sorting_rows_of_any_length(target, device, k):
    """A bound on either side keeps the classes of length, and so the kernels, few."""
    queue = Symbolic(target, device, bounded=True, m=(1, 3), n=(2000, 4096, 4097, 16385, 17000))
    m, n = queue.symbols
    x = queue.input(m, n)
    outputs = tuple(queue.result(m, k or n, dtype=dtype) for dtype in (x.dtype, LONG))
    epilogue = Epilogue(outputs[0].shape, (first_value, second_value), outputs)
    (TopK(k, True) if k else Sort(True)).run(queue, Arguments([x], [epilogue]))
    for [x], found in queue.calls():
        assert all(torch.equal(a, b[:, :k]) for a, b in zip(found, x.sort(descending=True, stable=True), strict=True))


def test_a_linear_layer_and_the_argmax_of_its_rows(target, device):
    """The skinny and the dense kernels leave different numbers of partial states."""
    queue = Symbolic(target, device, bounded=True, m=(1, 7, 12, *range(20, 400, 31)))
    [m] = queue.symbols
    a, b = queue.input(m, 512), queue.input(200, 512, is_weight=True)
    skip, out, best = queue.input(m, 200), queue.result(m, 200, dtype=FLOAT), queue.result(m, 1, dtype=LONG)
    argmax = PartialReduction(Statistic("argmax", plus_operand, position=column), "N", FLOAT)
    epilogue = Epilogue(out.shape, (plus_operand,), (out,), (skip,), counted=(1,), reductions=(argmax,))
    Gemm(torch.float16).run(queue, Arguments([a, b], [epilogue], share=1 / 64))
    merged = Epilogue(out.shape, (second_value,), (best.expand(out.shape),))
    run_reduction(queue, merged, [replace(argmax.statistic, function=first_operand)], 200, [argmax.states])
    for (a, b, skip), (found, best) in queue.calls():
        close(found, a.double() @ b.double().mT + skip)
        assert torch.equal(best[:, 0], found.argmax(1))


def test_a_gemm_whose_every_size_varies(target, device):
    queue = Symbolic(target, device, bounded=True, b=(1, 3), m=(1, 20, 130), n=(1, 9, 40, 72), k=(1, 24, 77))
    b, m, n, k = queue.symbols
    operands = [queue.input(b, m, k), queue.input(b, k, n).mT]
    Gemm(torch.float16).run(queue, Arguments(operands, [Epilogue.storing(queue.result(b, m, n))], share=FEW_KERNELS))
    for (a, b), [found] in queue.calls():
        close(found, a.double() @ b.double())


def test_split_k_with_fewer_steps_than_blocks(target, device, monkeypatch):
    monkeypatch.setattr(dense, "gemm_schedules", lambda *_: [GemmSchedule(64, 64, 64, split=4, one_wave=True)])
    queue = Symbolic(target, device, k=(8, 136, 328, 1000, 1001, 1002))
    operands = [queue.input(64, *queue.symbols) for _ in range(2)]
    Gemm(torch.float16).run(queue, Arguments(operands, [Epilogue.storing(queue.result(64, 64))]))
    for (a, b), [found] in queue.calls(extra=3):
        close(found, a.double() @ b.double().mT)


@pytest.mark.parametrize("is_fused", [True, False], ids=["partial reduction", "strips"])
def test_a_convolution_and_its_moments(target, device, is_fused):
    queue = Symbolic(target, device, images=(1, 2, 3), height=(1, 6, 19, 35), width=(1, 7, 24, 61))
    images, *sides = queue.symbols
    window = Window((Slide(3, 2, before=1, after=1), Slide(3, before=1, after=1)))
    x, taps = queue.input(images, *sides, 32), queue.input(1, 9, 64, 32)
    out = queue.result(images, math.prod(window.positions(sides)), 64) if is_fused else None
    if out:
        welford = PartialReduction(Statistic("welford", first_value), "M", out.dtype, segments=images)
        Gemm(torch.float16, Patches(window)).run(
            queue, Arguments([x, taps], [replace(Epilogue.storing(out), reductions=(welford,))])
        )
    image, partials = (out, [welford.states]) if out else (x.view((images, math.prod(sides), 32)), [])
    moments = queue.result(2, images, image.shape[2], dtype=FLOAT)
    Moments(2, 1e-5).run(queue, Arguments([image], outputs=[moments], partials=partials))
    for (x, taps), (*outs, moments) in queue.calls():
        for found in outs:
            weight = taps.double().view(3, 3, 64, 32).permute(2, 3, 0, 1)
            close(found, F.conv2d(x.double().movedim(3, 1), weight, stride=(2, 1), padding=1).flatten(2).mT)
        groups = (outs[0] if outs else x.flatten(1, 2)).double().unflatten(2, (2, -1))
        variance, mean = torch.var_mean(groups, (1, 3), correction=0)
        wanted = torch.stack([mean, (variance + 1e-5).rsqrt()]).repeat_interleave(groups.shape[3], 2)
        torch.testing.assert_close(moments.double(), wanted, rtol=1e-4, atol=1e-4)


def test_attention_with_a_band_and_a_mask_that_reads_a_size(target, device):
    queue = Symbolic(
        target,
        device,
        bounded=True,
        batch=(1, 2),
        queries=(1, 70, 128, 130),
        keys=(20, 60, 90, 128, 150),
    )
    batch, queries, keys = queue.symbols
    q, k, v = queue.input(batch, 2, queries, 32), queue.input(batch, 1, keys, 32), queue.input(batch, 1, keys, 32)

    def shown(point):
        return point.counters[3] >= point.counters[2] // 4 + point.sizes[0]

    mask = ScoreFunction(shown, counted=(2, 3), sizes=(keys // 2 - 20,))
    template = Attention(Scoring(32**-0.5, latest=keys - queries + 50, mask=mask))
    template.run(queue, Arguments([q, k, v], [Epilogue.storing(queue.result(*q.shape))], share=FEW_KERNELS))
    for (q, k, v), [found] in queue.calls():
        i, j = torch.arange(q.shape[2], device=device)[:, None], torch.arange(k.shape[2], device=device)
        close(found, attended(q, k, v, (j <= i + len(j) - len(i) + 50) & (j >= i // 4 + len(j) // 2 - 20)))


def test_decoding_against_a_cache_of_any_length(target, device):
    queue = Symbolic(
        target,
        device,
        bounded=True,
        sms=16,
        heads=(1, 2, 3, 4, 5, 9, 17),
        keys=(1, 30, 64, 80, 100, 300, 600, 1100, 2100, 4200, 9000),
    )
    heads, keys = queue.symbols
    q, k, v = queue.input(1, heads, 1, 32), queue.input(1, heads, keys, 32), queue.input(1, heads, keys, 32)
    Attention(Scoring(32**-0.5)).run(queue, Arguments([q, k, v], [Epilogue.storing(queue.result(*q.shape))]))
    for inputs, [found] in queue.calls():
        close(found, attended(*inputs))


def test_attention_with_a_bias_whose_rows_may_not_be_aligned(target, device):
    queue = Symbolic(target, device, bounded=True, length=(72, 75, 77, 80, 96, 100))
    [length] = queue.symbols
    q, k, v, bias = (queue.input(1, 2, length, width) for width in (32, 32, 32, length))
    template = Attention(Scoring(32**-0.5, score=ScoreFunction(plus_operand, operands=1)))
    template.run(queue, Arguments([q, k, v, bias], [Epilogue.storing(queue.result(*q.shape))], share=FEW_KERNELS))
    for (q, k, v, bias), [found] in queue.calls(extra=3):
        close(found, attended(q, k, v, bias=bias))


def test_many_weights_times_one_short_matrix(target, device):
    queue = Symbolic(target, device, m=(1, 17, 161))
    operands = [queue.input(rows, 72) for rows in (*queue.symbols, 40, 64)]
    GroupedGemm().run(queue, Arguments(operands, outputs=[queue.result(*queue.symbols, 128)]))
    for (a, first, second), [found] in queue.calls():
        close(torch.cat([found[:, :40], found[:, 64:]], 1), a.double() @ torch.cat([first, second]).double().mT)
