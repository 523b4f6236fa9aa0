"""The operators that AOTAutograd and export leave in a graph compile to the same kernels as their composites."""

import math
import warnings
from functools import partial

import pytest
import torch
import torch.nn.functional as F
import transformers
from torch import nn

import tilewright as tw
from tests.graph.helpers import Function, agrees, build, check, reference

SDPA = F.scaled_dot_product_attention
aten = torch.ops.aten


@pytest.mark.parametrize(
    "options",
    [
        {"kernel_size": 3, "stride": 2, "padding": 1},
        {"kernel_size": (2, 3), "padding": 1, "dilation": 2, "ceil_mode": True},
        {"kernel_size": 6, "stride": 3, "padding": 2, "ceil_mode": True},
    ],
    ids=["small", "dilated", "large"],
)
def test_max_pooling_gives_the_first_maximum_or_the_last_nan(options):
    x = torch.randint(4, (2, 3, 11, 14)).float()
    x[0, 0], x[1, 1, 2:5, 3:5] = -math.inf, math.nan
    agrees(lambda x: F.max_pool2d(x, **options, return_indices=True), (x,))


@pytest.mark.parametrize(
    ("function", "shape"),
    [
        (lambda x, w, b: aten.native_layer_norm(x.mT, [6], w, b, 1e-3), (3, 6, 5)),
        (lambda x, w, b: aten._fused_rms_norm(x.mT, [6], w, 1e-3), (3, 6, 5)),
        (lambda x, w, b: aten.native_group_norm(x, w, b, 3, 6, 20, 2, 1e-3), (3, 6, 4, 5)),
        (lambda x, w, b: aten.native_group_norm(x, w, None, 2, 6, 9000, 3, 1e-3), (2, 6, 90, 100)),
        (lambda x, w, b: aten._native_batch_norm_legit_no_training(x, w, b, b, w * w, 0.1, 1e-3), (3, 6, 5)),
    ],
    ids=["layer", "rms", "small groups", "large groups", "batch"],
)
def test_norms_give_the_statistics_that_their_backward_operators_take(function, shape):
    agrees(function, (torch.randn(shape) + 2, torch.randn(6), torch.randn(6)))


def sources(engine):
    return [call.kernel.get_kernel_source() for call in engine.report().kernels]


def attention_inputs(queries=40, keys=40):
    return [torch.randn(2, 3, length, 16).half() for length in (queries, keys, keys)]


def test_the_cpu_forward_gives_its_log_sum_exp(target, device):
    bias = torch.randn(2, 1, 40, 70).half()
    bias[:, :, 7] = -math.inf
    args = [*attention_inputs(keys=70), bias]

    def model(q, k, v, bias):
        return aten._scaled_dot_product_flash_attention_for_cpu(q, k, v, attn_mask=bias, scale=0.3)

    found = build(Function(model), args, target, device)(*(each.to(device) for each in args))
    for got, want, dtype in zip(found, reference(Function(model), args), (torch.float16, torch.float32), strict=True):
        check(got, want, dtype)


@pytest.mark.parametrize(
    "forward",
    [
        lambda q, k, v: aten._scaled_dot_product_flash_attention(q, k, v, 0.0, True),
        lambda q, k, v: aten._scaled_dot_product_efficient_attention(q, k, v, None, True, 0.0, True),
        lambda q, k, v: aten._scaled_dot_product_cudnn_attention(q, k, v, None, True, 0.0, True),
    ],
    ids=["flash", "efficient", "cudnn"],
)
def test_the_gpu_forwards_give_their_log_sum_exp(forward):
    """PyTorch cannot run these on a CPU, but it can trace them."""
    q, k, v = args = attention_inputs()
    scores = (q.double() @ k.double().mT / 4).masked_fill(torch.ones(40, 40).triu(1) > 0, -math.inf)
    out, log_sum_exp = build(Function(lambda *x: forward(*x)[:2]), args, "cpu", "cpu")(*args)
    check(out, scores.softmax(-1) @ v.double(), torch.float16)
    check(log_sum_exp.flatten(2)[..., :40], scores.logsumexp(-1))

    unused = build(Function(lambda *x: forward(*x)[0].contiguous()), args, "cpu", "cpu")
    assert sources(unused) == sources(build(Function(partial(SDPA, is_causal=True)), args, "cpu", "cpu"))


class Hidden(nn.Module):
    def __init__(self, model):
        super().__init__()
        self.model = model

    def forward(self, tokens, mask):
        return self.model(tokens, attention_mask=mask, use_cache=False).last_hidden_state


def language_model(kind, attention, **options):
    sizes = {"vocab_size": 50, "hidden_size": 64, "intermediate_size": 96, "num_attention_heads": 4}
    config = kind.config_class(**sizes, num_hidden_layers=1, attn_implementation=attention, **options)
    return Hidden(kind(config)), (torch.randint(50, (2, 24)), (torch.arange(24) < torch.tensor([[24], [17]])).long())


def resnet():
    config = transformers.ResNetConfig(embedding_size=16, hidden_sizes=[64], depths=[1])
    model = transformers.ResNetModel(config)
    block = nn.Sequential(model.embedder, model.encoder.stages[0], nn.GroupNorm(4, 64), model.pooler)
    return block, (torch.randn(2, 3, 32, 32).half(),)


MODELS = {
    "bert": lambda: language_model(transformers.BertModel, "sdpa"),
    "eager bert": lambda: language_model(transformers.BertModel, "eager"),
    "llama": lambda: language_model(transformers.LlamaModel, "sdpa", num_key_value_heads=2),
    "resnet": resnet,
}


@pytest.mark.parametrize("name", MODELS)
@pytest.mark.slow
def test_a_decomposed_export_has_the_launches_of_the_module(name):
    module, args = MODELS[name]()
    for each in module.modules():
        if isinstance(each, nn.BatchNorm2d):
            each.running_mean.normal_(0, 0.1)
    module = module.half().eval().requires_grad_(False)
    with warnings.catch_warnings(action="ignore", category=FutureWarning):
        exported = torch.export.export(module, args).run_decompositions().module(check_guards=False)
    engines = [tw.compile_model(each, args, target="cpu") for each in (module, exported)]
    recorded, decomposed = ([call.name for call in engine.report().kernels] for engine in engines)
    assert decomposed == recorded and not engines[1].report().fallbacks, "\n".join(str(x.report()) for x in engines)
    check(engines[1](*args), reference(module, args), torch.float16)
