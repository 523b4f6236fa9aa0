"""Quantised checkpoints load packed, give the weights that their format says, and are saved packed."""

import copy

import pytest
import torch
from safetensors.torch import load_file
from transformers import AutoModelForCausalLM, AutoModelForSequenceClassification
from transformers.quantizers.auto import AUTO_QUANTIZER_MAPPING

import tilewright as tw
from tests.integrations.transformers.published import FORMATS, publish, rewrite, small_model
from tests.integrations.transformers.tiny_models import tiny_model
from tilewright.integrations.quantization.layers import PackedLayer

TOKENS = torch.tensor([[5, 6, 7, 8]])
DOWN = "model.layers.0.mlp.down_proj."
pytestmark = pytest.mark.filterwarnings("error:.*runs? in PyTorch")


def load(folder, **options):
    return tw.from_pretrained(AutoModelForCausalLM, folder, **options)


def formats(model):
    return {name: each.packings for name, each in model.named_modules() if isinstance(each, PackedLayer)}


def assert_same_weights(model, other):
    torch.testing.assert_close(model.state_dict(), other.state_dict(), atol=0, rtol=0)


def assert_alike(model, ordinary, tolerance=1e-4):
    with torch.no_grad():
        torch.testing.assert_close(model(TOKENS).logits, ordinary(TOKENS).logits, atol=tolerance, rtol=tolerance)


@pytest.mark.parametrize(
    ("kind", "format"),
    [
        *(("llama", name) for name in FORMATS if name != "mxfp4"),
        *(("qwen3_moe", name) for name in ("fp8 by block", "fp8 by ragged block", "fp8 by tensor", "int4", "awq")),
        ("mixtral", "gptq desc_act"),
        ("gpt_oss", "mxfp4"),
    ],
)
def test_a_published_checkpoint_is_loaded_and_saved_packed(kind, format, tmp_path):
    ordinary = publish(kind, format, tmp_path)
    model, report = load(tmp_path, output_loading_info=True)
    assert not any(report.values())
    assert len(formats(model)) == {"llama": 7, "gpt_oss": 1}.get(kind, 5)
    assert_same_weights(model, ordinary)
    assert_alike(model, ordinary)
    model.save_pretrained(tmp_path)
    again = load(tmp_path)
    assert formats(again) == formats(model)
    assert_same_weights(again, ordinary)
    assert_same_weights(model, ordinary)


@pytest.mark.parametrize(
    ("kind", "format"),
    [
        ("mixtral", "gptq desc_act"),
        pytest.param("gpt_oss", "mxfp4", marks=pytest.mark.slow),
        pytest.param("qwen3_moe", "fp8 by block", marks=pytest.mark.slow),
        pytest.param("llama", "awq", marks=pytest.mark.slow),
    ],
)
def test_a_published_checkpoint_generates_on_our_kernels(kind, format, tmp_path):
    ordinary = publish(kind, format, tmp_path)
    model = tw.accelerate(load(tmp_path), target="cpu")
    options = {"max_new_tokens": 3, "return_dict_in_generate": True, "output_logits": True}
    found, wanted = (each.generate(TOKENS, **options).logits for each in (model, ordinary))
    torch.testing.assert_close(found, wanted, atol=1e-4, rtol=1e-4)
    assert tw.engines(model) and not any(engine.report().fallbacks for engine in tw.engines(model))


@pytest.mark.parametrize(
    ("kind", "weights"),
    [
        ("llama", "int4"),
        ("gpt2", "fp8"),
        ("mixtral", "fp8"),
        ("granitemoe", "int8"),
        ("granitemoe", "fp8"),
        ("gpt_oss", "fp8"),
        ("gpt_oss", "int4"),
        ("gemma3", "int4"),
    ],
)
def test_a_model_that_we_quantised_comes_back_packed(kind, weights, tmp_path):
    model = small_model(kind) if kind not in ("gpt2", "gemma3") else tiny_model(kind)
    copy.deepcopy(tw.accelerate(model, weights=weights)).save_pretrained(tmp_path, max_shard_size="20KB")
    assert not hasattr(model.config, "quantization_config")
    again = tw.from_pretrained(type(model), tmp_path)
    assert formats(again) == formats(model) != {}
    assert_same_weights(again, model)


def test_a_classifiers_head_stays_as_it_is_so_that_an_adapter_trains_it():
    peft = pytest.importorskip("peft")
    model = tw.accelerate(AutoModelForSequenceClassification.from_config(small_model("llama").config), weights="int8")
    del model.forward
    assert len(formats(model)) == 7
    model = peft.get_peft_model(model, peft.LoraConfig(task_type="SEQ_CLS"))
    model(TOKENS, labels=torch.tensor([1])).loss.backward()
    assert model.score.modules_to_save["default"].weight.grad.any()


def test_gptq_adds_one_to_its_largest_zero_point_too(tmp_path):
    publish("llama", "gptq", tmp_path)
    rewrite(tmp_path, lambda x: [x[DOWN + name].fill_(-1) for name in ("qweight", "qzeros", "scales")])
    assert (load(tmp_path).get_submodule(DOWN[:-1]).weight == 1).all()


def test_experts_are_saved_under_the_names_of_their_published_checkpoints(tmp_path):
    tw.accelerate(small_model("mixtral"), weights="int4").save_pretrained(tmp_path)
    stored = load_file(tmp_path / "model.safetensors")
    assert stored["model.layers.0.block_sparse_moe.experts.3.w3.weight_packed"].shape == (96, 8)


def test_options_reach_the_config_and_a_new_head_may_be_missing(tmp_path):
    ordinary = publish("llama", "gptq", tmp_path)
    model = tw.from_pretrained(
        AutoModelForSequenceClassification, tmp_path, num_labels=5, dtype=torch.bfloat16, attn_implementation="eager"
    )
    assert model.config._attn_implementation == "eager" and model(TOKENS).logits.shape == (1, 5)
    assert_same_weights(model.model, ordinary.model.bfloat16())


@pytest.mark.parametrize(
    ("format", "damage", "message"),
    [
        ("fp8 by block", lambda x: x.pop(DOWN + "weight_scale_inv"), "no `weight_scale_inv`"),
        ("fp8 by channel", lambda x: x[DOWN + "weight"].view(torch.uint8)[3].fill_(255), "codes are NaN"),
        ("int4", lambda x: x.pop(DOWN + "weight_zero_point"), "no `weight_zero_point`"),
        ("int4", lambda x: x[DOWN + "weight_scale"][1].fill_(torch.inf), "scales are not finite"),
        ("int4", lambda x: x.pop("model.norm.weight"), "no `model.norm.weight`"),
        ("int4", lambda x: x.pop("lm_head.weight"), "no `lm_head.weight`"),
        ("int4", lambda x: x.update({"model.norm.weight": torch.ones(3)}), "has the wrong shape"),
        ("fp8 by tensor", lambda x: x.update({DOWN + "weight_global_scale": torch.ones(1)}), "does not account for"),
        ("gptq", lambda x: x.update({DOWN + "qweight": x[DOWN + "qweight"][1:]}), r"\(11, 64\), not \(12, 64\)"),
        ("gptq", lambda x: x[DOWN + "g_idx"][:1].fill_(7), "32 inputs in each group"),
        ("awq", lambda x: [x.pop(DOWN + name) for name in ("qweight", "qzeros", "scales")], "no `.*down_proj.weight`"),
        ("awq", lambda x: x.update({"model.layers.0.mlp.act_fn.scales": torch.ones(96)}), "does not account for"),
    ],
)
def test_damaged_tensors_are_refused(format, damage, message, tmp_path):
    publish("llama", format, tmp_path)
    rewrite(tmp_path, damage)
    with pytest.raises(tw.TilewrightError, match=message):
        load(tmp_path)


def test_a_wrong_config_or_a_cut_file_is_refused(tmp_path):
    publish("qwen3_moe", "gptq", tmp_path)
    for change, message in [
        ({"quant_method": "bitsandbytes"}, "`quant_method` is 'bitsandbytes'"),
        ({"bits": 3}, "`bits` is 3"),
        ({"group_size": "32"}, "needs a positive integer"),
        ({"group_size": 16}, "`qzeros` has the shape"),
        ({"checkpoint_format": "marlin"}, "'marlin'"),
        ({"dynamic": [4]}, "malformed"),
    ]:
        rewrite(tmp_path, config=lambda x, change=change: x.update(quantization_config=FORMATS["gptq"][0] | change))
        with pytest.raises(tw.TilewrightError, match=message):
            load(tmp_path)
    rewrite(
        tmp_path,
        lambda x: [x.pop(key) for key in list(x) if "experts.2.up_proj" in key],
        lambda x: x.update(quantization_config=FORMATS["gptq"][0]),
    )
    with pytest.raises(tw.TilewrightError, match="7 of its pieces are quantised, and it needs 8"):
        load(tmp_path)
    (file := tmp_path / "model.safetensors").write_bytes(file.read_bytes()[:-100])
    with pytest.raises(tw.TilewrightError, match="damaged or missing"):
        load(tmp_path)


@pytest.mark.parametrize("name", ["pytorch_model.bin", "model.safetensors.index.json"])
def test_a_cut_file_of_another_kind_is_refused(name, tmp_path):
    publish("llama", "awq", tmp_path)
    torch.save(load_file(tmp_path / "model.safetensors"), file := tmp_path / name)
    file.write_bytes(file.read_bytes()[:-100] if name.endswith("bin") else b'{"weight_map": {')
    (tmp_path / "model.safetensors").unlink()
    with pytest.raises(tw.TilewrightError, match="damaged or missing"):
        load(tmp_path)


def test_static_scales_of_activations_are_ignored(tmp_path):
    ordinary = publish("llama", "fp8 by tensor", tmp_path)
    rewrite(tmp_path, lambda x: x.update({DOWN + name: torch.ones(1) for name in ("input_scale", "input_scale_ub")}))
    assert_same_weights(load(tmp_path), ordinary)


def test_scales_that_no_config_accounts_for_are_refused(tmp_path):
    publish("llama", "fp8 by channel", tmp_path)
    rewrite(tmp_path, config=lambda x: x.pop("quantization_config"))
    with pytest.raises(tw.TilewrightError, match="does not account for"):
        load(tmp_path)


def test_an_adapter_trains_on_a_published_checkpoint(tmp_path):
    peft = pytest.importorskip("peft")
    ordinary, gradients = publish("llama", "gptq desc_act", tmp_path), []
    for model in (load(tmp_path), ordinary):
        torch.manual_seed(1)
        model = peft.get_peft_model(model, peft.LoraConfig(target_modules="all-linear", init_lora_weights=False))
        loss = model(TOKENS, labels=TOKENS).loss
        gradients.append(torch.autograd.grad(loss, [each for each in model.parameters() if each.requires_grad]))
    torch.testing.assert_close(*gradients, atol=1e-4, rtol=1e-4)
    model.save_pretrained(tmp_path / "adapter")
    assert_alike(load(tmp_path / "adapter"), model)


# ---- Against the formats' own libraries ----


@pytest.mark.parametrize(("kind", "format"), [("qwen3_moe", "fp8 by block"), ("gpt_oss", "mxfp4")])
def test_transformers_unpacks_the_same_weights(kind, format, tmp_path):
    pytest.importorskip("accelerate")
    publish(kind, format, tmp_path)
    (model := load(tmp_path, dtype=torch.bfloat16)).save_pretrained(tmp_path / "ours")
    for folder in (tmp_path, tmp_path / "ours")[: 1 + (format == "mxfp4")]:
        rewrite(folder, config=lambda x: x["quantization_config"].update(dequantize=True))
        assert_same_weights(model, AutoModelForCausalLM.from_pretrained(folder, dtype=torch.bfloat16))


def test_a_model_in_transformers_fp8_layers_is_taken_over(tmp_path, monkeypatch):
    ordinary = publish("qwen3_moe", "fp8 by block", tmp_path)
    # Without a GPU it would unpack the weights.
    monkeypatch.setattr(AUTO_QUANTIZER_MAPPING["fp8"], "validate_environment", lambda *_, **__: None)
    model, calls = AutoModelForCausalLM.from_pretrained(tmp_path, device_map="cpu"), []
    model.model.layers[0].self_attn.o_proj.register_forward_hook(lambda *_: calls.append(1))
    del tw.accelerate(model).forward
    assert formats(model) == formats(load(tmp_path))
    assert_alike(model, ordinary)
    assert calls == [1]


@pytest.mark.parametrize("format", ["fp8 by channel", "int8 by channel", "symmetric int4", "int4", "int8"])
def test_compressed_tensors_reads_the_same_model_and_hands_it_over(format, tmp_path):
    pytest.importorskip("compressed_tensors")
    ordinary = publish("llama", format, tmp_path)
    assert_alike(AutoModelForCausalLM.from_pretrained(tmp_path), ordinary)
    model = tw.accelerate(AutoModelForCausalLM.from_pretrained(tmp_path))
    del model.forward
    assert formats(model) == formats(load(tmp_path))
    assert_alike(model, ordinary)


@pytest.mark.parametrize(("kind", "weights"), [("llama", "int4"), ("llama", "int8"), ("llama", "fp8")])
def test_compressed_tensors_reads_what_we_save(kind, weights, tmp_path):
    pytest.importorskip("compressed_tensors")
    (model := tw.accelerate(small_model(kind), weights=weights)).save_pretrained(tmp_path)
    theirs = AutoModelForCausalLM.from_pretrained(tmp_path)
    theirs(TOKENS)  # This unpacks its weights.
    torch.testing.assert_close({key: theirs.state_dict()[key] for key in model.state_dict()}, model.state_dict())


@pytest.mark.slow
@pytest.mark.parametrize(("format", "backend"), [("gptq desc_act", "torch"), ("awq", "torch_awq")])
def test_gptqmodel_reads_the_same_model_and_hands_it_over(format, backend, tmp_path):
    pytest.importorskip("gptqmodel")
    ordinary = publish("llama", format, tmp_path)
    rewrite(tmp_path, config=lambda x: x["quantization_config"].update(backend=backend))
    model, other = (AutoModelForCausalLM.from_pretrained(tmp_path, device_map="cpu", dtype=torch.half) for _ in "ab")
    assert_alike(model, ordinary.half(), 0.1)
    del tw.accelerate(model).forward
    assert formats(model) == formats(load(tmp_path))
    assert_same_weights(model, ordinary)
    rewrite(tmp_path, lambda x: x[DOWN + "scales"].mul_(1.1))
    with pytest.warns(UserWarning, match="down_proj` differs from the checkpoint"):
        assert not formats(tw.accelerate(other))
