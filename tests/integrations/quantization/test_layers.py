"""A quantised model behaves like an ordinary one that holds the quantised weights."""

import copy
import ctypes
import io

import pytest
import torch
from torch import nn

import tilewright as tw
from tilewright.graph.ops.quantized import PackedWeight

transformers = pytest.importorskip("transformers")

from tilewright.integrations.quantization.layers import PackedLayer  # noqa: E402
from tilewright.integrations.quantization.quantize import quantize  # noqa: E402

TOKENS = torch.tensor([[5, 6, 7, 8]])
pytestmark = pytest.mark.filterwarnings("ignore:a quantised layer's weight was changed", "ignore:fan_in_fan_out")


def llama():
    sizes = {"hidden_size": 32, "intermediate_size": 64, "num_attention_heads": 4, "num_hidden_layers": 1}
    return transformers.LlamaForCausalLM(transformers.LlamaConfig(vocab_size=97, initializer_range=0.2, **sizes)).eval()


def gpt2():
    config = transformers.GPT2Config(vocab_size=97, n_embd=32, n_head=4, n_layer=1, initializer_range=0.2)
    return transformers.GPT2LMHeadModel(config).eval()


@pytest.fixture(params=[llama, gpt2])
def build(request):
    return request.param


def packed(model):
    return [name for name, each in model.named_modules() if isinstance(each, PackedLayer)]


def quantised(model):
    quantize(model, "int4")
    return model


@pytest.fixture
def twins(build):
    """A quantised model, and an ordinary one with its weights."""
    model, ordinary = quantised(build()), build()
    ordinary.load_state_dict(model.state_dict())
    return model, ordinary


def logits(model):
    return model(TOKENS, use_cache=False).logits


def assert_alike(model, other):
    torch.testing.assert_close(logits(model), logits(other), atol=1e-4, rtol=1e-4)


def lora(model):
    peft = pytest.importorskip("peft")
    torch.manual_seed(1)
    config = peft.LoraConfig(target_modules=["down_proj", "c_fc"], r=32, init_lora_weights=False)
    return peft.get_peft_model(model, config).eval()


@torch.no_grad()
def test_hooks_and_later_writes_reach_the_kernels():
    model, ordinary = llama(), llama()
    handles = [
        each.model.layers[0].mlp.down_proj.register_forward_hook(lambda module, args, out: out * 0.5)
        for each in (model, ordinary)
    ]
    tw.accelerate(model, target="cpu", weights="int8")
    ordinary.load_state_dict(model.state_dict())
    assert_alike(model, ordinary)
    for each, handle in zip((model, ordinary), handles, strict=True):
        handle.remove()
        each.model.layers[0].mlp.down_proj.weight.data[:5] = 1
    assert_alike(model, ordinary)
    assert tw.engines(model) and not any(engine.report().fallbacks for engine in tw.engines(model))


@torch.no_grad()
def test_a_forward_that_writes_a_quantised_weight_is_not_compiled():
    layer = quantised(llama()).model.layers[0].mlp.up_proj
    layer.register_forward_pre_hook(lambda module, args: [module.weight.data.mul_(2), None][1])
    with pytest.raises(tw.TilewrightError, match="quantised layer"):
        tw.compile_model(layer, (torch.randn(3, 32),), target="cpu")


@torch.no_grad()
def test_a_forward_that_reads_a_quantised_weight_is_compiled():
    layer, x = quantised(llama()).model.layers[0].mlp.up_proj, torch.randn(3, 32)
    layer.register_forward_hook(lambda module, args, out: out.to(module.weight.dtype) + module.weight[:, 0])
    torch.testing.assert_close(tw.compile_model(layer, (x,), target="cpu")(x), layer(x))


def assign(layer):
    layer.weight = nn.Parameter(torch.ones_like(layer.weight))


def assign_data(layer):
    layer.weight.data = layer.weight.data * 1.01


def add_to_data(layer):
    layer.weight.data += 0.01


def add(layer):
    layer.weight += 0.01


def write_by_address(layer):
    """As a tile kernel does."""
    weight = layer.weight
    ctypes.memset(weight.data_ptr(), 0, 8)
    torch.autograd.graph.increment_version(weight)


def write_twice_through_views(layer):
    first, second = layer.weight[0], layer.weight.T.unbind()[1]
    first.zero_()
    second.add_(1)


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
@pytest.mark.parametrize(
    "write",
    [
        assign,
        assign_data,
        add_to_data,
        add,
        write_twice_through_views,
        write_by_address,
        lambda layer: nn.init.constant_(layer.weight, 0.1),
        lambda layer: layer.state_dict()["weight"].mul_(1.01),
        lambda layer: torch._foreach_mul_([layer.weight], 1.01),
        lambda layer: torch.mul(layer.weight, 1.01, out=layer.weight),
    ],
)
def test_a_write_to_a_weight_arrives_exactly(twins, write, mode):
    before = packed(twins[0])
    with mode(), pytest.warns(UserWarning, match="full width"):
        for model in twins:
            write(model.get_submodule(before[-1]))
    assert packed(twins[0]) == before[:-1]
    assert torch.equal(*(model.get_parameter(f"{before[-1]}.weight") for model in twins))
    assert packed(quantised(twins[0])) == before


def test_a_write_that_cannot_arrive_is_refused(twins):
    layer = twins[0].get_submodule(packed(twins[0])[0])
    old = layer.weight
    with pytest.raises(ValueError, match="read-only"):
        old.numpy()[0] = 0
    layer.double()
    with pytest.raises(tw.TilewrightError, match="before the layer was moved"):
        old.zero_()
    assert layer.weight.any()


def test_checkpoints_come_back_whole(twins, build, tmp_path):
    model, ordinary = twins
    before = packed(model)
    assert_alike(model, ordinary)
    assert list(model.state_dict()) == list(ordinary.state_dict())
    model.save_pretrained(tmp_path)
    assert_alike(type(model).from_pretrained(tmp_path), ordinary)
    torch.save(model.state_dict(), stream := io.BytesIO())
    stored = torch.load(io.BytesIO(stream.getvalue()), weights_only=True)
    assert {type(each) for each in stored.values()} == {torch.Tensor} and packed(model) == before
    for state, stays_packed in ((stored, False), (model.state_dict(), True)):
        other = quantised(build())
        other.load_state_dict(state)
        assert_alike(other, ordinary)
        assert packed(other) == before * stays_packed
    assert model.load_state_dict({}, strict=False) == ordinary.load_state_dict({}, strict=False)


@pytest.mark.parametrize("bits", [4, 8])
def test_the_codes_in_a_state_dict_of_the_first_release_still_load(bits):
    layer, codes, ranges = nn.Linear(192, 5), torch.randint(2**bits, (5, 192)), torch.randn(5, 8).half()
    ranges[:, ::2] = ranges[:, ::2].abs()
    ranges[1, 2] = 0
    words = (codes.view(5, -1, 32 // bits) << torch.arange(0, 32, bits)).sum(2).int()
    quantize(layer, f"int{bits}")
    layer.load_state_dict({"words": words, "ranges": ranges, "bias": torch.ones(5)})
    scales, minima = ranges[:, :6].float().view(5, 3, 2).split(1, dim=2)
    torch.testing.assert_close(layer.weight.clone(), (codes.view(5, 3, 64) * scales + minima).flatten(1))
    assert packed(layer)


@pytest.mark.parametrize("convert", [copy.deepcopy, lambda x: x.to(torch.float64), lambda x: x.type(torch.float64)])
def test_a_copy_or_a_conversion_stays_quantised(twins, convert):
    model, ordinary = map(convert, twins)
    assert packed(model) == packed(twins[0]) != []
    assert_alike(model, ordinary)


def test_tied_weights_stay_tied_and_a_shared_layer_is_packed_once():
    model = llama()
    attention, mlp = model.model.layers[0].self_attn, model.model.layers[0].mlp
    attention.k_proj, mlp.up_proj.weight = attention.q_proj, mlp.gate_proj.weight
    attention.v_proj.weight.data = model.model.embed_tokens.weight.data[3:35]
    with pytest.warns(UserWarning, match="only 44% of LlamaForCausalLM's weights are quantised"):
        quantised(model)
    assert [name.split(".")[-1] for name in packed(model)] == ["q_proj", "o_proj", "down_proj"]
    assert attention.k_proj is attention.q_proj and mlp.up_proj.weight is mlp.gate_proj.weight


@pytest.mark.parametrize("is_adapted_first", [False, True])
def test_an_adapter_is_trained_merged_and_unloaded(twins, build, is_adapted_first):
    model = quantised(lora(build())) if is_adapted_first else lora(twins[0])
    ordinary = lora(twins[1])
    ordinary.load_state_dict(model.state_dict())
    assert packed(model) and not any("lora" in name for name in packed(model))
    gradients = [
        torch.autograd.grad(logits(each).square().mean(), [x for x in each.parameters() if x.requires_grad])
        for each in (model, ordinary)
    ]
    torch.testing.assert_close(*gradients, atol=1e-4, rtol=1e-4)
    assert len(packed(copy.deepcopy(model).unload())) == len(packed(model))
    for step in ("merge_adapter", "unmerge_adapter", "merge_and_unload"):
        for each in (model, ordinary):
            getattr(each, step)()
        assert_alike(model, ordinary)


def test_saving_an_adapter_unpacks_no_weight(tmp_path, monkeypatch):
    model = lora(quantised(llama()))
    monkeypatch.setattr(PackedWeight, "unpack", lambda *_: pytest.fail("a weight was unpacked"))
    model.save_pretrained(tmp_path)
    assert (tmp_path / "adapter_model.safetensors").exists()


def test_an_adapter_is_loaded_later(twins, build, tmp_path):
    lora(quantised(build())).save_pretrained(tmp_path)
    before = logits(twins[0])
    for model in twins:
        model.load_adapter(tmp_path)
    assert_alike(*twins)
    assert not torch.allclose(logits(twins[0]), before)
