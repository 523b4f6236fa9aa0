"""What `weights=` makes of a model."""

import copy
import itertools

import pytest
import torch
import transformers
from torch import nn

import tilewright as tw
from tests.integrations.transformers.published import small_model
from tilewright.integrations.quantization.layers import PackedLayer
from tilewright.integrations.quantization.quantize import choose_format, quantize
from tilewright.integrations.quantization.rounding import pack
from tilewright.language.core.formats import WeightFormat


@pytest.mark.parametrize("bits", [4, 8])
def test_packing_is_no_worse_than_rounding_to_the_nearest_step(bits):
    weight = torch.randn(5, 192)
    weight[1], weight[2, :64] = 0, 3.0
    groups = weight.view(5, 3, 64)
    step = (groups.amax(2).clamp(min=0) - groups.amin(2).clamp(max=0)) / (2**bits - 1)
    error = (pack(weight, WeightFormat(f"int{bits}", 64)).unpack(weight.dtype) - weight).view(5, 3, 64)
    assert (error.square().mean(2).sqrt() <= 0.35 * step).all()


def small_gpt2():
    config = transformers.GPT2Config(vocab_size=97, n_embd=32, n_head=4, n_layer=1, n_positions=128, eos_token_id=None)
    return transformers.GPT2LMHeadModel(config).eval()


@pytest.mark.filterwarnings("error:.*runs in PyTorch")
def test_a_quantised_model_generates_what_its_weights_give_in_pytorch():
    exact, tokens = small_gpt2(), torch.randint(97, (1, 6))
    model = tw.accelerate(copy.deepcopy(exact), target="cpu", weights="int8")
    assert not any(each.dim() == 2 for each in model.transformer.h.parameters())
    reply = model.generate(tokens, max_new_tokens=3, return_dict_in_generate=True, output_logits=True, pad_token_id=0)
    del model.forward
    with torch.no_grad():
        same, close = (each(reply.sequences[:, :-1]).logits[0, 5:] for each in (model, exact))
    torch.testing.assert_close(torch.cat(reply.logits), same)
    assert 0 < (same - close).norm() < 0.01 * close.norm()


@pytest.mark.filterwarnings("ignore:.*runs in PyTorch")
def test_a_model_that_reads_its_layers_weights_can_be_quantised():
    config = transformers.T5Config(vocab_size=97, d_model=32, d_ff=32, num_layers=1, decoder_start_token_id=0)
    exact, tokens = transformers.T5ForConditionalGeneration(config).eval(), torch.tensor([[4, 5]])
    options = {"max_new_tokens": 1, "return_dict_in_generate": True, "output_logits": True}
    found, close = (
        model.generate(tokens, **options).logits[0]
        for model in (tw.accelerate(copy.deepcopy(exact), weights="int8"), exact)
    )
    assert 0 < (found - close).norm() < 0.05 * close.norm()


def test_a_bad_request_to_quantise_changes_nothing():
    model = small_gpt2()
    with pytest.raises(tw.TilewrightError, match='"int8", "int4" or None'):
        tw.accelerate(model, weights="int3")
    model.transformer.h[0].mlp.c_proj.weight.data[0, 0] = torch.nan
    with pytest.raises(tw.TilewrightError, match="not finite"):
        tw.accelerate(model, weights="int4")
    assert "forward" not in vars(model) and not any(isinstance(each, PackedLayer) for each in model.modules())
    with pytest.raises(tw.TilewrightError, match="int4 already"):
        tw.accelerate(tw.accelerate(small_gpt2(), weights="int4"), weights="int8")


def formats(model):
    layers = ((name, each) for name, each in model.named_modules() if isinstance(each, PackedLayer))
    return {name: [str(x.format) for x in each.packings.values()] for name, each in layers}


@pytest.mark.parametrize(("width", "group"), [(576, 32), (2048, 64), (4096, 128), (4160, 64)])
def test_a_narrow_model_gets_small_groups(width, group):
    model = nn.Sequential(nn.Linear(width, 8), nn.Linear(width, 8), nn.Linear(8192, 8))
    quantize(model, "int4")
    assert formats(model)["0"] == [f"int4 1x{group}"] and formats(model)["2"] == [
        f"int4 1x{128 if width > 4e3 else group}"
    ]


def test_int4_spares_the_columns_that_meet_large_inputs():
    weight, sizes = torch.randn(64, 256), torch.ones(256)
    sizes[::32] = 30
    errors = [
        ((pack(weight, WeightFormat("int4", 32), each).unpack(weight.dtype) - weight) * sizes).square().sum()
        for each in (None, sizes**2)
    ]
    assert errors[1] < 0.3 * errors[0]


@pytest.mark.parametrize("kind", ["int4", "int8", "fp8"])
@pytest.mark.parametrize(("dtype", "size"), [(torch.bfloat16, 1e30), (torch.bfloat16, 1e-30), (torch.float16, 1e4)])
def test_weights_of_any_size_are_rounded_as_well(kind, dtype, size):
    weight = (torch.randn(4, 64) * size).to(dtype)
    error = pack(weight, choose_format(kind, 64, 64)).unpack(dtype).double() - weight
    assert error.norm() < (0.1 if kind == "int4" else 0.04) * weight.double().norm()


def test_experts_are_quantised_and_their_router_is_not():
    model = small_model("qwen2_moe")
    tw.accelerate(model, weights="fp8")
    names = {name.removeprefix("model.layers.0.mlp.") for name in formats(model)}
    assert {"experts"} == names & {"experts", "gate", "shared_expert_gate"}


def test_running_out_of_memory_leaves_a_model_that_works_and_can_be_finished(monkeypatch):
    model, tokens, calls = small_gpt2(), torch.tensor([[4, 5]]), itertools.count()
    before, whole = model(tokens).logits, tw.accelerate(copy.deepcopy(model), weights="int8")

    def pack_until_full(*arguments):
        if next(calls) == 2:
            raise torch.OutOfMemoryError
        return pack(*arguments)

    monkeypatch.setattr("tilewright.integrations.quantization.quantize.pack", pack_until_full)
    with pytest.raises(torch.OutOfMemoryError, match="2 of 4 layers"):
        tw.accelerate(model, weights="int8")
    assert len(formats(model)) == 2 and (model(tokens).logits - before).norm() < 0.01 * before.norm()
    torch.testing.assert_close(tw.accelerate(model, weights="int8").state_dict(), whole.state_dict())


@torch.no_grad()
@pytest.mark.parametrize("kind", ["fp8", "int4"])
def test_an_engine_is_saved_with_its_packed_weights(kind, tmp_path):
    model, x = nn.Sequential(nn.Linear(64, 40)), torch.randn(3, 64)
    quantize(model, kind)
    tw.compile_model(model, (x,), target="cpu").save(tmp_path / "engine")
    torch.testing.assert_close(tw.load_engine(tmp_path / "engine")(x), model(x))
