"""The experts' kernels, through the layers of transformers and through PyTorch's grouped GEMM."""

import copy

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import tilewright as tw
from tests.graph.helpers import Function, build, check, compare
from tests.kernels.gemm.test_dequant import random_weight
from tilewright.backends.cuda.chips import Feature
from tilewright.integrations.quantization.layers import PackedLayer

transformers = pytest.importorskip("transformers")

WIDTH, HIDDEN, EXPERTS = 72, 136, 5


def layer(kind, width=WIDTH, hidden=HIDDEN, experts=EXPERTS):
    """Qwen's gates are the first half of K-major weights. Those of gpt-oss are every other column of N-major ones."""
    from transformers.models.gpt_oss.modeling_gpt_oss import GptOssExperts
    from transformers.models.mixtral.modeling_mixtral import MixtralExperts

    sizes = {"hidden_size": width, "intermediate_size": hidden, "num_local_experts": experts}
    config = transformers.AutoConfig.for_model(kind, experts_implementation="eager", **sizes)
    module = {"mixtral": MixtralExperts, "gpt_oss": GptOssExperts}[kind](config)
    for each in module.parameters():
        nn.init.normal_(each, 0, 0.5 if each.dim() == 2 else width**-0.5)
    return module.requires_grad_(False)


def tokens(count, dtype, width=WIDTH, experts=EXPERTS, k=2):
    """Nobody chooses the first expert, and the last is chosen most."""
    chosen = torch.multinomial(torch.arange(experts).float().expand(count, experts), k)
    return torch.randn(count, width).to(dtype), chosen, torch.rand(count, k).to(dtype)


def exactly(module, x, chosen, weights):
    return copy.deepcopy(module).cpu().double()(x.double(), chosen, weights.double())


def gemms(engine):
    return [call.operators for call in engine.report().kernels if call.name.startswith("expert_gem")]


@pytest.mark.parametrize(
    ("kind", "count", "dtype"),
    [
        ("mixtral", 1, torch.float16),
        ("gpt_oss", 13, torch.float16),
        ("mixtral", 150, torch.bfloat16),
        *(
            pytest.param(*each, marks=pytest.mark.slow)
            for each in [
                ("gpt_oss", 1, torch.float32),
                ("mixtral", 13, torch.float32),
                ("gpt_oss", 50, torch.float32),
                ("mixtral", 50, torch.float16),
                ("gpt_oss", 50, torch.float16),
                ("gpt_oss", 700, torch.float16),
            ]
        ),
    ],
)
def test_a_layer_gates_in_its_first_gemm(kind, count, dtype, target, device):
    module, args = layer(kind).to(dtype), tokens(count, dtype)
    want = exactly(module, *args)
    engine = build(module, tokens(count, dtype), target, device)
    got = engine(*(each.to(device) for each in args))
    check(got, want, dtype)
    assert torch.equal(got, engine(*(each.to(device) for each in args)))
    [up, _] = gemms(engine)
    assert "mul" in up and not engine.report().derived
    assert ("route" in [call.name for call in engine.report().kernels]) == (count > 1)


class Normed(nn.Module):
    """A norm, a router and its experts, and the sum with the residual."""

    def __init__(self, experts, k):
        super().__init__()
        self.norm, self.router = (
            nn.RMSNorm(experts.hidden_dim, 1e-6),
            nn.Linear(experts.hidden_dim, experts.num_experts),
        )
        self.experts, self.k = experts, k

    def forward(self, x):
        weights, chosen = self.router(normed := self.norm(x)).softmax(-1).topk(self.k)
        return x + self.experts(normed, chosen, weights / weights.sum(-1, keepdim=True))


@pytest.mark.parametrize(
    ("width", "hidden", "k", "dtype"),
    [
        (528, 264, 3, torch.float16),
        pytest.param(272, 768, 8, torch.bfloat16, marks=pytest.mark.slow),
        pytest.param(256, 256, 1, torch.float32, marks=pytest.mark.slow),
    ],
)
def test_one_token_takes_gemvs_that_norm_it_and_sum_its_results(width, hidden, k, dtype, target, device):
    module, x = Normed(layer("mixtral", width, hidden, 9), k).requires_grad_(False), torch.randn(1, width).to(dtype)
    module.router.bias.copy_(torch.randperm(9))
    module.router.weight.mul_(0.2)  # So that rounding changes no choice.
    want = copy.deepcopy(module.to(dtype)).double()(x.double())
    engine = build(module, (x,), target, device)
    check(engine(x.to(device)), want, dtype)
    if engine._entries.latest.plan.machine.has(Feature.TMA) or (target == "cpu" and dtype != torch.float32):
        assert [x.name for x in engine.report().kernels] == ["skinny_gemm", "topk", "expert_gemv", "expert_gemv"]


@pytest.mark.slow
@pytest.mark.parametrize("kind", ["mixtral", "gpt_oss"])
def test_widths_that_are_whole_tiles_of_192(kind, target, device):
    module, args = layer(kind, 192, 96, 3).half(), tokens(150, torch.float16, 192, 3)
    want = exactly(module, *args)
    check(build(module, args, target, device)(*(each.to(device) for each in args)), want, torch.float16)


def test_one_plan_serves_every_number_of_tokens(default_target):
    (target, device), module = default_target, layer("gpt_oss")
    reference, accelerated = copy.deepcopy(module), tw.accelerate(module.to(device), target=target)
    for count in (7, 2, 300, 41):
        args = tokens(count, torch.float32)
        check(accelerated(*(each.to(device) for each in args)), exactly(reference, *args))
    [engine] = tw.engines(accelerated)
    assert len(engine._entries) == 1 and not engine.report().fallbacks


def test_a_token_may_choose_no_expert_but_not_one_that_is_missing():
    module, (x, chosen, weights) = layer("mixtral"), tokens(9, torch.float32)
    engine = build(module, (x, chosen, weights), "cpu", "cpu")
    weights[3, 1] = 0
    wanted = exactly(module, x, chosen, weights)
    chosen[3, 1], weights[3, 1] = EXPERTS, torch.nan
    check(engine(x, chosen, weights), wanted)
    for missing in (EXPERTS + 1, -1):
        chosen[3, 1] = missing
        with pytest.raises((tw.TilewrightError, IndexError), match="out of"):
            engine(x, chosen, weights)


def test_float64_keeps_its_digits_in_pytorch():
    module, args = layer("mixtral").double(), tokens(7, torch.float64)
    engine = tw.compile_model(module, args, target="cpu")
    torch.testing.assert_close(engine(*args), exactly(module, *args), rtol=1e-12, atol=1e-12)
    assert "tilewright.expert_linear" in engine.report().fallbacks


@pytest.mark.slow
@pytest.mark.parametrize(("count", "experts", "k"), [(20, 1, 1), (1, 3, 1), (3, 20, 16)])
def test_unusual_numbers_of_experts_and_choices(count, experts, k, target, device):
    module = layer("gpt_oss", 37, 21, experts).half()
    args = torch.randn(37, count).half().T, torch.randint(experts, (count, k)), torch.rand(count, k).half()
    want = exactly(module, *args)
    check(build(module, args, target, device)(*(each.to(device) for each in args)), want, torch.float16)


def test_a_bad_token_or_an_unchosen_expert_spoils_no_other_token():
    module, (x, chosen, weights) = layer("mixtral"), tokens(9, torch.float32)
    want = exactly(module, x, chosen, weights)
    x[0], module.gate_up_proj[0], module.down_proj[0] = torch.nan, torch.nan, torch.inf
    check(build(module, (x, chosen, weights), "cpu", "cpu")(x, chosen, weights)[1:], want[1:])


def test_a_change_to_the_layer_is_followed():
    module, args = layer("gpt_oss"), tokens(3, torch.float32)
    accelerated = tw.accelerate(module, target="cpu")
    accelerated(*args)
    module.down_proj, module.limit = nn.Parameter(2 * module.down_proj, requires_grad=False), 0.5
    check(accelerated(*args), type(module).forward(module, *args))
    module.has_bias, module.config._experts_implementation = False, "batched_mm"
    check(accelerated(*args), type(module).forward(module, *args))


@pytest.mark.parametrize(
    ("format", "kind", "count"),
    [
        ("mxfp4 1x32", "gpt_oss", 1),
        ("fp8 128x128", "mixtral", 13),
        *(
            pytest.param(*each, marks=pytest.mark.slow)
            for each in [
                ("mxfp4 1x32", "gpt_oss", 150),
                ("fp8 128x128", "gpt_oss", 50),
                ("fp8 1x0", "mixtral", 1),
                ("int4 1x32", "mixtral", 150),
                ("int4 1x128", "gpt_oss", 13),
                ("int8 1x128", "mixtral", 1),
                ("int4 1x96", "gpt_oss", 1),
                ("fp8 128x128", "mixtral", 1),
                ("fp8 128x128", "gpt_oss", 1),
            ]
        ),
    ],
)
def test_packed_experts_are_dequantised_in_the_gemm(format, kind, count, target, device):
    width, module, packed = 608, layer(kind, 608, 160, 3), {}
    for name in ("gate_up_proj", "down_proj"):
        matrices = getattr(module, name).mT if module.is_transposed else getattr(module, name)
        packed[name], values = random_weight(format, matrices.shape)
        matrices.copy_(values)
    args = tokens(count, torch.float16, width, 3)
    want = exactly(module.half(), *args)
    engine = build(PackedLayer.convert(module, packed, torch.float16), args, target, device)
    check(engine(*(each.to(device) for each in args)), want, torch.float16)
    assert "mul" in gemms(engine)[0] and engine.report().arena_bytes < 2 * 3 * 320 * width + 8 * (count > 1) * 2**20


@pytest.mark.slow
def test_a_tall_tile_takes_an_epilogue_that_gathers(target, device):
    def mlp(x, chosen, up, bias, down):
        hidden = (up[chosen] @ x[..., None])[..., 0] + bias[chosen]
        return (down[chosen] @ (hidden[:, ::2].clamp(max=1) * hidden[:, 1::2])[..., None])[..., 0]

    x, up, bias, down = (torch.randn(shape).half() / 4 for shape in ((200, 40), (3, 96, 40), (3, 96), (3, 24, 48)))
    engine = compare(Function(mlp), (x, torch.randint(3, (200,)), up, bias, down), target, device)
    assert "add" in gemms(engine)[0]


def runs(ends):
    return [slice(start, end) for start, end in zip([0, *ends[:-1]], ends, strict=True)]


def test_grouped_mm_takes_runs_of_any_axis(target, device):
    ends, dtype = [40, 40, 43, 112], torch.bfloat16
    rows, others, weights = (torch.randn(shape).to(dtype) for shape in ((112, 24), (112, 40), (4, 40, 24)))

    def forms(rows, others, weights, offs):
        pairs = (rows, weights.mT), (weights, rows.T), (rows.T, others)
        return [F.grouped_mm(a, b, offs=offs) for a, b in pairs]

    args = rows, others, weights, torch.tensor(ends, dtype=torch.int32)
    got = build(Function(forms), args, target, device)(*(each.to(device) for each in args))
    by_rows = torch.cat([rows[run].double() @ w.double().T for run, w in zip(runs(ends), weights, strict=True)])
    by_k = torch.stack([rows[run].double().T @ others[run].double() for run in runs(ends)])
    for each, want in zip(got, (by_rows, by_rows.T, by_k), strict=True):
        check(each, want, dtype)


@pytest.mark.parametrize("count", [1, 20])
def test_gathered_weights_are_not_copied(count):
    class Gathering(nn.Module):
        def __init__(self):
            super().__init__()
            self.up, self.down = (nn.Parameter(torch.randn(6, *shape)) for shape in ((56, 40), (40, 56)))

        def forward(self, x, chosen):
            hidden = torch.einsum("ti,teoi->teo", x, self.up[chosen]).relu()
            return (self.down[chosen] @ hidden[..., None]).sum(1)

    module, args = Gathering(), (torch.randn(count, 40), torch.randint(-6, 6, (count, 3)))
    engine = build(module, args, "cpu", "cpu")
    check(engine(*args), module(*args))
    assert len(gemms(engine)) == 2
