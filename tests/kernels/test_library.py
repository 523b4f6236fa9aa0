"""The library's functions against PyTorch in float64."""

import gc
import math
import weakref

import pytest
import torch
import torch.nn.functional as F

import tilewright as tw
import tilewright.language as T
from tilewright import kernels
from tilewright.kernels.core.device import Machine
from tilewright.kernels.core.launch import Queue
from tilewright.kernels.flash_attention.heuristics import AttentionProblem, attention_schedules

GPU_TARGET, GPU_DEVICE = ("cuda", "cuda") if torch.cuda.is_available() else ("sim", "cpu")


def halves(*shapes, device="cpu"):
    return [torch.randn(shape, device=device).half() for shape in shapes]


def close(found, wanted):
    typical = wanted.square().mean().sqrt().item()
    torch.testing.assert_close(found.double(), wanted, rtol=4e-3, atol=4e-3 * typical)


def attended(q, k, v, visible=None, bias=0):
    k, v = (each.double().repeat_interleave(q.shape[1] // k.shape[1], 1) for each in (k, v))
    scores = q.double() @ k.mT / q.shape[-1] ** 0.5 + bias
    return (scores if visible is None else scores.masked_fill(~visible, -math.inf)).softmax(-1).nan_to_num() @ v


def test_matmul_hands_every_product_and_operand_to_the_epilogue(target, device):
    a, b, c, bias, skip = halves((2, 1, 72, 40), (3, 40, 56), (3, 56, 40), (56,), (72, 56), device=device)
    found = kernels.matmul(
        a,
        [b, c.mT],
        epilogue=lambda x, y, bias, skip: T.tanh(x + bias) * y + skip,
        operands=(bias, skip),
        target=target,
    )
    close(found, (a.double() @ b.double() + bias).tanh() * (a.double() @ c.double().mT) + skip)


GAIN = 1.0


def test_a_function_is_traced_again_when_a_global_of_an_inner_function_changes(monkeypatch):
    x = torch.randn(9)
    for gain in (2.0, 3.0):
        monkeypatch.setitem(globals(), "GAIN", gain)
        assert torch.equal(kernels.pointwise(lambda x: next(x * GAIN for _ in "1"), x), x * gain)


def test_a_function_is_traced_again_when_what_it_refers_to_changes():
    x, table = torch.randn(9), {"gain": 1.0}
    for gain in (2.0, 3.0):
        table["gain"] = gain
        assert torch.equal(kernels.pointwise(lambda x: x * gain, x), x * gain)  # noqa: B023
        assert torch.equal(kernels.pointwise(lambda x: x * table["gain"], x), x * gain)


@pytest.mark.parametrize("groups", [1, 2, 8])
def test_conv2d(target, device, groups):
    x, w, bias = halves((2, 32, 9, 12), (24, 32 // groups, 3, 2), (24, 1, 1), device=device)
    options = {"stride": (2, 1), "padding": (1, 2), "dilation": (1, 2), "groups": groups}
    found = kernels.conv2d(x, w, **options, epilogue=lambda y, b: T.max(y + b, 0), operands=(bias,), target=target)
    close(found, (F.conv2d(x.double(), w.double(), **options) + bias).relu())


@pytest.mark.parametrize("width, value_width", [(1, 1), (200, 300), (512, 512)])
def test_attention_from_the_narrowest_head_to_the_widest(width, value_width):
    q, k, v = halves((1, 1, 20, width), (1, 1, 70, width), (1, 1, 70, value_width), device=GPU_DEVICE)
    close(kernels.attention(q, k, v, target=GPU_TARGET), attended(q, k, v))


@pytest.mark.parametrize("chip", ["sm_90a", "sm_75", "sm_80", "sm_89"])
def test_every_head_width_has_a_schedule(chip):
    machine = Machine.find(f"sim -arch={chip}", torch.device("cpu"))
    for width in range(1, 513, 7):
        for size in (2, 4):
            assert attention_schedules(AttentionProblem(8, 100, 100, width, width, size, size, True, True), machine)


def test_attention_with_a_window_grouped_heads_lengths_and_a_bias(target, device):
    q, k, v, bias = halves((2, 4, 90, 24), (2, 2, 200, 24), (2, 2, 200, 16), (4, 90, 200), device=device)
    lengths, key = torch.tensor([200, 130], device=device), torch.arange(200, device=device)
    distance = torch.arange(110, 200, device=device)[:, None] - key
    visible = (distance >= 0) & (distance < 60) & (key < lengths.view(2, 1, 1, 1))
    options = {"causal": "bottom_right", "window": 60, "key_lengths": lengths, "bias": bias}
    close(kernels.attention(q, k, v, **options, target=target), attended(q, k, v, visible, bias))


def test_one_query_over_a_long_cache_reads_only_its_live_keys():
    q, k, v = halves((2, 2, 1, 32), (2, 2, 4000, 32), (2, 2, 4000, 32), device=GPU_DEVICE)
    lengths = torch.tensor([1500, 3], device=GPU_DEVICE)
    wanted = attended(q, k, v, torch.arange(4000, device=GPU_DEVICE) < lengths.view(2, 1, 1, 1))
    v[:, :, 2000:] = math.nan
    close(kernels.attention(q, k, v, key_lengths=lengths, target=GPU_TARGET), wanted)


@pytest.mark.parametrize("options", [{}, {"causal": "bottom_right", "window": 40}], ids=["all keys", "window"])
def test_one_query_with_grouped_heads_and_a_bias(target, device, options):
    q, k, v, bias = halves((10, 14, 1, 32), (10, 2, 600, 32), (10, 2, 600, 32), (14, 1, 600), device=device)
    visible = torch.arange(600, device=device) >= 600 - options.get("window", 600)
    close(kernels.attention(q, k, v, bias=bias, **options, target=target), attended(q, k, v, visible, bias))


def test_dropout_keeps_the_right_share_whatever_the_tiles():
    q, values = torch.zeros(1, 2, 128, 64), torch.eye(64).expand(1, 2, 64, 64)
    on_cpu, other_seed = (kernels.attention(q, q[:, :, :64], values, dropout=0.25, seed=seed) for seed in (1, 2))
    q, values = q.to(GPU_DEVICE), values.to(GPU_DEVICE)
    on_gpu = kernels.attention(q, q[:, :, :64], values, dropout=0.25, seed=1, target=GPU_TARGET)
    kept = on_cpu > 0
    torch.testing.assert_close(on_cpu, kept / 64 / 0.75)
    torch.testing.assert_close(on_gpu.cpu(), on_cpu)
    assert abs(kept.float().mean() - 0.75) < 0.02
    for other in (other_seed > 0, kept.flip(1), kept.roll(1, 2), kept.roll(1, 3)):
        assert abs((kept & other).float().mean() - 0.75**2) < 0.02


def test_norms_and_reductions():
    x, gain, shift = halves((3, 20, 50), (50,), (50,), device=GPU_DEVICE)
    wide, on = [each.double() for each in (x, gain, shift)], {"target": GPU_TARGET}
    close(kernels.layer_norm(x, gain, shift, **on), F.layer_norm(wide[0], (50,), *wide[1:]))
    close(kernels.rms_norm(x, gain, **on), F.rms_norm(wide[0], (50,), wide[1], 1e-6))
    close(kernels.softmax(x, 1, **on), wide[0].softmax(1))
    close(kernels.reduce(x, "max", 0, **on), wide[0].amax(0))
    found = kernels.group_norm(x.mT, 5, gain, shift, activation=lambda y: y * T.sigmoid(y), **on)
    close(found, F.silu(F.group_norm(wide[0].mT, 5, *wide[1:])))


def test_group_norm_at_every_small_size():
    for height in range(1, 13):
        for width in range(1, 13):
            x = torch.randn(2, height, width, 20).permute(0, 3, 1, 2)
            close(kernels.group_norm(x, 2), F.group_norm(x.double(), 2))


def test_bad_arguments_are_refused():
    x = torch.randn(2, 4, 6, 6)
    calls = {
        "cannot multiply": lambda: kernels.matmul(x, x[..., :5, :]),
        "float16, bfloat16 or float32": lambda: kernels.matmul(x, x.half()),
        "broadcast": lambda: kernels.pointwise(lambda a, b: a + b, x, x[..., :5]),
        "cannot convolve": lambda: kernels.conv2d(x, x, groups=3),
        "causal": lambda: kernels.attention(x, x, x, causal=True),
        "groups": lambda: kernels.group_norm(x, 3),
        "no dimension": lambda: kernels.softmax(x, 4),
        "torch tensors": lambda: kernels.softmax([1.0]),
    }
    for message, call in calls.items():
        with pytest.raises(tw.TilewrightError, match=message):
            call()


@pytest.mark.parametrize(("queries", "keys"), [(90, 200), (1, 3000)], ids=["prefill", "split-KV"])
def test_attention_with_score_and_mask_functions_and_its_log_sum_exp(target, device, queries, keys):
    q, k, v = halves((2, 4, queries, 32), (2, 2, keys, 32), (2, 2, keys, 16), device=device)
    slopes, starts = torch.rand(4, device=device) / keys, torch.tensor([7, keys], device=device)
    found, log_sum_exp = kernels.attention(
        q,
        k,
        v,
        score_mod=lambda score, b, h, i, j, slopes, _: 2 * T.tanh(score / 2) + slopes[h] * (j - i),
        mask_mod=lambda b, h, i, j, _, starts: (j >= starts[b]) & (j % 5 != i % 5),
        tensors=(slopes, starts),
        return_lse=True,
        target=target,
    )
    i, j = torch.arange(queries, device=device)[:, None], torch.arange(keys, device=device)
    k, v = (each.double().repeat_interleave(2, 1) for each in (k, v))
    scores = 2 * (q.double() @ k.mT / 32**0.5 / 2).tanh() + slopes.view(4, 1, 1) * (j - i)
    scores = scores.masked_fill((j < starts.view(2, 1, 1, 1)) | (j % 5 == i % 5), -math.inf)
    close(found, scores.softmax(-1).nan_to_num() @ v)
    torch.testing.assert_close(log_sum_exp, scores.logsumexp(-1).float(), rtol=1e-4, atol=1e-4)


def test_a_repeated_call_uses_its_own_tensors_and_keeps_none(target, device):
    for _ in range(2):
        a, b = torch.randn(3, 2048, device=device), torch.randn(2048, 24, device=device)
        torch.testing.assert_close(kernels.matmul(a, b, target=target), a @ b, rtol=1e-3, atol=1e-3)
        memory = weakref.ref(a.untyped_storage())
        del a
        gc.collect()
        assert memory() is None


def test_new_sizes_and_offsets_share_a_kernel(monkeypatch):
    specs, run = set(), Queue.run
    monkeypatch.setattr(Queue, "run", lambda queue, spec, arguments: specs.add(spec) or run(queue, spec, arguments))
    cache, weight = torch.randn(3, 2, 90, 16), torch.randn(16, 8)
    for batch, first, queries, keys in ((2, 0, 5, 11), (3, 7, 9, 70), (2, 2, 30, 90 - 2)):
        q, k = torch.randn(batch, 2, queries, 16), cache[:batch, :, first : first + keys]
        visible = torch.ones(queries, keys).tril(keys - queries).bool()
        close(kernels.attention(q, k, k, causal="bottom_right"), attended(q, k, k, visible))
        close(kernels.matmul(k, weight), k.double() @ weight.double())
        close(kernels.softmax(k), k.double().softmax(-1))
    assert len(specs) == 3
