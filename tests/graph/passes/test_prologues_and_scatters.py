"""Scatter stores and prologues in any group, and GEMMs whose columns are lined up for RoPE."""

import copy

import pytest
import torch
import torch.nn.functional as F
import transformers
from torch import nn

import tilewright as tw
from tests.graph.helpers import agrees, check
from tests.graph.random_graphs import RandomProjections, check_graph
from tilewright.graph import pipeline
from tilewright.kernels.gemm import dense
from tilewright.kernels.gemm.schedule import GemmSchedule


def names(engine):
    return [call.name for call in engine.report().kernels if call.name != "assertions"]


def rotated(x, cos, sin):
    low, high = x.chunk(2, -1)
    return x * cos + torch.cat([-high, low], -1) * sin


class Chunk(nn.Module):
    """What a Llama layer does with a chunk of a prompt, up to its attention."""

    def __init__(self, batch, heads, key_heads, width, *, bias=False, stacked=False):
        super().__init__()
        self.width, self.widths = width, [each * width for each in (heads, key_heads, key_heads)]
        self.layers = nn.ModuleList(nn.Linear(72, n, bias) for n in ([sum(self.widths)] if stacked else self.widths))
        self.register_buffer("keys", torch.randn(batch, key_heads, 200, width))
        self.register_buffer("values", torch.randn(batch, key_heads, 200, width))

    def forward(self, x, cos, sin, slots):
        found = [layer(x) for layer in self.layers]
        found = found if len(found) == 3 else found[0].split(self.widths, -1)
        q, k, v = (each.unflatten(-1, (-1, self.width)).transpose(1, 2) for each in found)
        self.keys.index_copy_(2, slots, rotated(k, cos, sin))
        self.values.index_copy_(2, slots, v)
        return rotated(q, cos, sin)


@torch.no_grad()
def run_chunk(module, length, target, device):
    module = module.eval().half()
    floats = torch.randn(len(module.keys), length, 72), *torch.randn(2, length, module.width)
    inputs = *(each.half() for each in floats), torch.randperm(200)[:length]
    exact = copy.deepcopy(module).double()
    wanted = exact(*(each.double() if each.is_floating_point() else each for each in inputs))
    inputs = [each.to(device) for each in inputs]
    engine = tw.compile_model(module.to(device), inputs, target=target)
    for ours, theirs in zip((engine(*inputs), *module.buffers()), (wanted, *exact.buffers()), strict=True):
        check(ours, theirs, torch.float16)
    return engine


@pytest.mark.parametrize(
    ("batch", "length", "heads", "options"),
    [
        (1, 150, (3, 3, 64), {}),
        (3, 37, (6, 2, 32), {"bias": True}),
        (2, 11, (4, 1, 80), {"bias": True, "stacked": True}),
    ],
    ids=["equal heads", "grouped heads", "stacked weights"],
)
def test_rope_and_cache_writes_are_epilogues_of_one_gemm(target, device, batch, length, heads, options):
    assert names(run_chunk(Chunk(batch, *heads, **options), length, target, device)) == ["gemm"]


def test_the_largest_tiles_of_a_grouped_gemm_keep_tma_and_wgmma(monkeypatch):
    schedules = dense.gemm_schedules
    largest = lambda *args: [x for x in schedules(*args) if (x.tile_m, x.tile_n, x.split) == (128, 128, 1)]  # noqa: E731
    monkeypatch.setattr(dense, "gemm_schedules", lambda p, m: largest(p, m) if p.is_grouped else schedules(p, m))
    monkeypatch.setattr("tilewright.kernels.gemm.heuristics.LAUNCH_CYCLES", 1e9)
    engine = run_chunk(Chunk(1, 3, 1, 128), 140, "sim -arch=sm_90a", "cpu")
    [kernel] = (call.kernel for call in engine.report().kernels if call.name == "gemm")
    source = kernel.get_kernel_source()
    assert source.count("wgmma<256") == 3 and "tma_load" in source and "cp_async" not in source


@pytest.mark.filterwarnings("error:.*runs in PyTorch")
@pytest.mark.parametrize("key_heads", [4, 1])
@torch.no_grad()
def test_a_llama_prefill_has_no_kernel_for_rope_or_the_cache(monkeypatch, key_heads):
    sizes = {"hidden_size": 64, "intermediate_size": 96, "num_attention_heads": 4, "num_key_value_heads": key_heads}
    config = transformers.LlamaConfig(vocab_size=97, num_hidden_layers=1, eos_token_id=None, **sizes)
    model, tokens = transformers.LlamaForCausalLM(config).eval(), torch.randint(97, (1, 50))
    options = {"max_new_tokens": 1, "return_dict_in_generate": True, "output_logits": True, "pad_token_id": 0}
    wanted, recorded, lower = model.generate(tokens, **options), [], pipeline.lower
    monkeypatch.setattr(pipeline, "lower", lambda *args: recorded.append(lower(*args)) or recorded[-1])
    found = tw.accelerate(model, target="cpu").generate(tokens, **options)
    torch.testing.assert_close(found.logits, wanted.logits)
    writers = [step for step in recorded[0].run if "index_copy" in " ".join(getattr(step, "operators", ()))]
    assert [step.spec.factory.__name__ for step in writers] == ["gemm_kernel"]
    assert "cat" in writers[0].operators


def attention(x):
    return F.scaled_dot_product_attention(x[None, None], x[None, None], x[None, None])[0, 0]


@pytest.mark.parametrize(
    ("producer", "kernel"),
    [
        (torch.erf, "pointwise"),
        (lambda x: x.softmax(1), "reduction"),
        (lambda x: x @ x[:24].T, "gemm"),
        (attention, "attention"),
    ],
    ids=["pointwise", "reduction", "gemm", "attention"],
)
def test_a_scatter_joins_any_group(target, device, producer, kernel):
    def model(x, slots, other):
        found = producer(x)
        return found, (other * 2).index_copy(0, slots, found)[1:].sum(1)

    args = torch.randn(70, 24).half(), torch.randperm(90)[:70], torch.randn(90, 24).half()
    launches = agrees(model, args, target, device).report().kernels
    assert [call.name for call in launches if "index_copy" in call.operators] == [kernel]


def test_a_scatter_waits_for_the_readers_of_the_old_contents():
    def model(x, slots, cache):
        found = x @ x[:8].T
        before = (cache @ found.T).relu()
        return before, cache.index_copy_(0, slots, found) @ x[:8], found + cache[:20]

    agrees(model, (torch.randn(20, 8), torch.randperm(30)[:20], torch.randn(30, 8)))


def test_a_scatter_whose_index_is_out_of_range_writes_nothing():
    class Writer(nn.Module):
        def __init__(self):
            super().__init__()
            self.register_buffer("cache", torch.zeros(9, 8))

        def forward(self, x, scores):
            found = x @ x.T
            return self.cache.index_copy_(0, scores.cumsum(0), found).sum()

    module, x = Writer().eval(), torch.randn(8, 5)
    engine = tw.compile_model(module, (x, torch.ones(8, dtype=torch.int64)), target="cpu")
    with pytest.raises(tw.TilewrightError):
        engine(x, torch.full((8,), 2))
    assert not module.cache.any()


@pytest.mark.parametrize(
    "function",
    [
        lambda y: y[:, :16] * y[:, 8:24],
        lambda y: (y[:, :16] + y[:, 16:32], y[:, 16:32] - y[:, 32:]),
        lambda y: (y[:, 40:].relu(), y[:, :16].T.exp()),
        lambda y: rotated(y.view(-1, 3, 16), y[:, None, :16], 0.5),
        lambda y: (rotated(y.view(-1, 3, 16), 2.0, 0.5), y.sum()),
        lambda y: rotated(y.view(-1, 3, 16), 2.0, 0.5).flip(0).transpose(0, 2),
    ],
    ids=["overlapping", "a shared range", "two ranges", "its own angles", "also stored", "moved on"],
)
def test_any_reader_of_some_columns_is_right(function):
    agrees(lambda x, w: function(F.linear(x, w)), (torch.randn(21, 10), torch.randn(48, 10) / 3))


@pytest.mark.parametrize("seed", range(3))
def test_random_projections(target, device, seed):
    check_graph(seed + 3 * sum(map(ord, target)), target, device, RandomProjections)


def test_rope_is_the_epilogue_of_a_split_k_gemm(monkeypatch):
    monkeypatch.setattr(dense, "gemm_schedules", lambda *_: [GemmSchedule(64, 64, 64, split=3, joined=True)])
    args = torch.randn(70, 520), torch.randn(192, 520) / 20, *torch.randn(2, 70, 1, 64)

    def model(x, w, cos, sin):
        return rotated(F.linear(x, w).view(70, 3, 64), cos, sin)

    engine = agrees(model, [each.half() for each in args], "sim -arch=sm_90a", kernels=["gemm"])
    assert "clusters of 3 blocks" in str(engine.report().kernels[0].kernel.report())


@pytest.mark.parametrize("length", [1, 9])
def test_the_norms_and_rotations_of_query_and_key_heads_are_one_launch(target, device, length):
    def model(q, k, gains, cos, sin, cache, slots):
        pairs = zip((q, k), gains, strict=True)
        q, k = (rotated(F.rms_norm(x, (32,), gain, 1e-6).transpose(1, 2), cos, sin) for x, gain in pairs)
        return q, cache.index_copy(2, slots, k)

    shapes = (3, length, 6, 32), (3, length, 2, 32), (2, 32), (length, 32), (length, 32), (3, 2, 20, 32)
    engine = agrees(model, (*map(torch.randn, shapes), torch.randperm(20)[:length]), target, device)
    if target != "cpu":  # There the check of the slots is a step of the host's, which comes between the two.
        assert [name for name in names(engine) if "reduction" in name] == ["sibling_reductions"]
