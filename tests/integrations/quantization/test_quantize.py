"""What `weights=` makes of a model."""

import copy

import pytest
import torch
import transformers

import tilewright as tw
from tilewright.integrations.quantization.layers import PackedLayer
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
