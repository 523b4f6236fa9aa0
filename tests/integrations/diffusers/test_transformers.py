"""Small diffusion transformers against eager PyTorch. On the CPU, offloading moves weights to the meta device or
nowhere, but runs the same hooks."""

import copy
import gc
import weakref
from contextlib import contextmanager
from functools import partial

import accelerate
import diffusers
import pytest
import torch
from diffusers.hooks import FirstBlockCacheConfig, PyramidAttentionBroadcastConfig
from peft import LoraConfig, get_peft_model_state_dict, inject_adapter_in_model

import tilewright as tw
from tests.integrations.diffusers.tiny_pipelines import Twins, differ
from tests.integrations.diffusers.tiny_transformers import HEADS, lora, pipeline
from tilewright.executor.instance import Instance
from tilewright.integrations.diffusers import forward
from tilewright.integrations.diffusers.lora import scaled

pytestmark = [pytest.mark.usefixtures("exact_inference"), pytest.mark.filterwarnings("error:.*runs in PyTorch")]

FAMILIES = ["flux", "sd3", "pixart", "wan"]


@pytest.fixture
def twins(default_target, monkeypatch):
    """Only the denoiser is accelerated unless `whole`, since each kernel takes a second to build."""
    target, device = default_target
    monkeypatch.setattr(forward, "LARGE_BLOCK_BYTES", 0)

    def made(family, *, whole=False, blocks=2, before=lambda pipe: None):
        pipe, options = pipeline(family, blocks)
        both = Twins(pipe.to(device), lambda pipe: pipe)
        both.do(before)
        tw.accelerate(both.fast if whole else both.fast.transformer, target=target)
        both.draw = partial(both.draw, tolerance=1e-3, **options)
        return both

    return made


@contextmanager
def compiled(pipe, traces=None):
    """Every block runs on our kernels inside, with no trace if `traces` are given."""
    count, launched, run = len(traces or ()), [], Instance.new_results
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(Instance, "new_results", lambda self: launched.append(self) or run(self))
        yield
    engines = tw.engines(pipe.transformer)
    assert len(engines) >= pipe.transformer.config.num_layers and len(launched) >= len(engines)
    assert not any(each.report().fallbacks for each in tw.engines(pipe))
    assert (traces or [])[count:] == []


def sequentially(pipe, device):
    """diffusers would name the device cpu:0, which accelerate cannot offload from."""
    if device != "cpu":
        return pipe.enable_sequential_cpu_offload(device=device)
    pipe.remove_all_hooks()
    pipe._all_hooks = []
    for each in (each for each in pipe.components.values() if isinstance(each, torch.nn.Module)):
        accelerate.cpu_offload(each, torch.device(device), offload_buffers=bool(each._parameters))


def offloaded(kind, device):
    groups = {"onload_device": torch.device(device), "use_stream": kind.endswith("streamed")}
    return {
        "model": lambda pipe: pipe.enable_model_cpu_offload(device=device),
        "sequential": partial(sequentially, device=device),
        "blocks": lambda pipe: pipe.enable_group_offload(num_blocks_per_group=1, **groups),
        "leaves": lambda pipe: pipe.enable_group_offload(offload_type="leaf_level", **groups),
    }[kind.removesuffix(" streamed")]


@pytest.mark.parametrize("family", FAMILIES)
def test_a_denoiser_takes_any_size_and_any_offloading_with_one_trace_of_each_block(
    twins, traces, family, default_target
):
    both = twins(family, blocks=3)
    with compiled(both.fast):
        both.draw()
    assert len(traces) == (1 if family == "wan" else 2)  # The others have two kinds of block, or of input.
    other = {"width": 32, "height": 16} | ({"num_frames": 5} if family == "wan" else {})
    with compiled(both.fast, traces):
        both.draw(**other)
    for kind in ("model", "sequential"):
        both.do(offloaded(kind, default_target[1]))
        with compiled(both.fast, traces):
            both.draw()
            both.draw(**other)


STREAMED = ["blocks streamed", "leaves streamed"] * torch.cuda.is_available()


@pytest.mark.parametrize("kind", ["sequential", "blocks", "leaves", *STREAMED])
@pytest.mark.parametrize("is_first", [True, False])
def test_offloading_may_come_before_or_after(twins, traces, default_target, kind, is_first):
    enable = offloaded(kind, default_target[1])
    both = twins("flux", before=enable if is_first else lambda pipe: None)
    both.do(lambda pipe: is_first or enable(pipe))
    with compiled(both.fast):
        both.draw()
    with compiled(both.fast, traces):
        both.draw()
    assert len(traces) == 2


def test_no_engine_keeps_an_offloaded_weight_alive(twins, default_target):
    both, seen = twins("flux", before=offloaded("sequential", default_target[1])), []
    for layer in (each for each in both.fast.transformer.modules() if isinstance(each, torch.nn.Linear)):
        hook = layer._hf_hook
        hook.post_forward = lambda x, y, post=hook.post_forward: seen.append(weakref.ref(x.weight)) or post(x, y)
    both.draw()
    block = both.fast.transformer.transformer_blocks[0]
    gc.collect()
    assert tw.engines(block) and seen and not any(each() is not None for each in seen)


def test_a_device_map_may_keep_some_blocks_on_disk(twins, traces, default_target, tmp_path):
    both = twins("flux")
    usual, network = both.draw(), both.fast.transformer
    places = {name: default_target[1] for name, _ in network.named_children() if name != "transformer_blocks"}
    places |= {"transformer_blocks.0": default_target[1], "transformer_blocks.1": "disk"}
    accelerate.dispatch_model(network, places, main_device=default_target[1], offload_dir=tmp_path)
    with compiled(both.fast, traces):
        assert torch.equal(both.draw(), usual)
    assert network.transformer_blocks[1].attn.to_q.weight.is_meta


def test_a_block_follows_its_own_weights_and_a_copy_has_its_own(twins, traces):
    both = twins("flux")
    usual = both.draw()
    both.do(lambda pipe: pipe.transformer.single_transformer_blocks[1].proj_out.weight.data.mul_(-4))
    with compiled(both.fast, traces):
        assert differ(changed := both.draw(), usual)
    both.fast, first = copy.deepcopy(both.fast), both.fast
    first.transformer.single_transformer_blocks[0].proj_out.weight.data.zero_()
    with compiled(both.fast):
        assert torch.equal(both.draw(), changed)


@pytest.mark.slow
def test_sizes_that_a_block_is_given_as_numbers_need_no_new_trace(default_target, traces, monkeypatch):
    monkeypatch.setattr(forward, "LARGE_BLOCK_BYTES", 0)
    (target, device), cross = default_target, {"num_cross_attention_heads": 2, "cross_attention_head_dim": 16}
    sizes = {"num_layers": 2, "cross_attention_dim": 32, "caption_channels": 16, **cross, **HEADS}
    plain = diffusers.SanaTransformer2DModel(**sizes).to(device).eval()
    fast, counts = tw.accelerate(copy.deepcopy(plain), target=target), set()
    for height, width in ((3, 5), (5, 3), (4, 7)):
        inputs = [x.to(device) for x in (torch.randn(2, 32, height, width), torch.randn(2, 7, 16), torch.rand(2))]
        torch.testing.assert_close(fast(*inputs).sample, plain(*inputs).sample, rtol=0, atol=1e-4)
        counts.add(len(traces))
    assert counts == {len(traces)} != {0}


def test_blocks_that_differ_in_a_setting_do_not_share_a_plan(twins):
    both = twins("flux", blocks=3)
    usual = both.draw()
    again = twins("flux", blocks=3)
    for each in (both, again):
        each.do(lambda pipe: setattr(pipe.transformer.single_transformer_blocks[1].norm.norm, "eps", 10.0))
        assert differ(each.draw(), usual)


def test_layerwise_casting(twins, traces):
    both = twins("flux")
    full = both.draw()
    both.do(lambda pipe: pipe.transformer.enable_layerwise_casting(torch.float8_e4m3fn, torch.float32))
    with compiled(both.fast, traces):
        assert differ(both.draw(), full, by=2e-3)
    assert both.fast.transformer.transformer_blocks[0].attn.to_q.weight.dtype == torch.float8_e4m3fn


@pytest.mark.parametrize("cache", ["first block", pytest.param("attention", marks=pytest.mark.slow)])
def test_a_step_cache_skips_what_it_skips_in_eager(twins, cache):
    both = twins("flux")
    full = both.draw(num_inference_steps=4)
    config = FirstBlockCacheConfig(threshold=10.0)
    if cache == "attention":
        ranges = {"spatial_attention_block_skip_range": 2, "spatial_attention_timestep_skip_range": (-1, 1001)}
        config = PyramidAttentionBroadcastConfig(current_timestep_callback=lambda: 500, **ranges)
    both.do(lambda pipe: pipe.transformer.enable_cache(config))
    with compiled(both.fast):
        assert differ(both.draw(num_inference_steps=4), full, by=1e-3)
    both.do(lambda pipe: pipe.transformer.disable_cache())
    assert not differ(both.draw(num_inference_steps=4), full, by=1e-3)


@pytest.mark.parametrize("family", ["flux", "sd3", "wan"])
def test_every_step_of_working_with_loras_takes_effect(twins, traces, family, default_target, tmp_path):
    both = twins(family)
    draw, (first, second) = both.draw, (lora(both.plain, seed) for seed in range(2))
    bare = draw()
    both.do(lambda pipe: pipe.load_lora_weights(dict(first), adapter_name="first"))
    loaded, count = draw(), len(traces)
    assert differ(loaded, bare) and count == 2 * {"wan": 1}.get(family, 2)
    with compiled(both.fast, traces):
        assert differ(
            draw(**{"attention_kwargs" if family == "wan" else "joint_attention_kwargs": {"scale": 0.5}}), loaded
        )
        both.do(lambda pipe: pipe.set_adapters("first", 0.3))
        weak = draw()
        assert differ(weak, loaded) and differ(weak, bare)
        both.do(lambda pipe: pipe.load_lora_weights(dict(second), adapter_name="first", hotswap=True))
        assert differ(swapped := draw(), weak)
    layers = get_peft_model_state_dict(both.fast.transformer, adapter_name="first")
    type(both.fast).save_lora_weights(tmp_path / "lora", transformer_lora_layers=layers)
    both.do(lambda pipe: (pipe.fuse_lora(), pipe.unload_lora_weights()))
    assert not differ(draw(), swapped)
    both.fast.save_pretrained(tmp_path / "fused")
    saved = type(both.fast.transformer).from_pretrained(tmp_path / "fused" / "transformer").state_dict()
    torch.testing.assert_close(saved, both.plain.transformer.state_dict(), check_device=False)
    both.do(lambda pipe: pipe.load_lora_weights(tmp_path / "lora", weight_name="pytorch_lora_weights.safetensors"))
    both.do(offloaded("sequential", default_target[1]))
    assert differ(draw(), swapped)


def test_a_lora_that_is_prepared_for_hot_swapping_has_its_strength_followed(twins, traces):
    """peft then keeps each strength in a tensor, and writes that in place."""
    both = twins("flux")
    first, second = (lora(both.plain, seed) for seed in range(2))
    both.do(lambda pipe: pipe.enable_lora_hotswap(target_rank=4, check_compiled="ignore"))
    both.do(lambda pipe: pipe.load_lora_weights(dict(first), adapter_name="first"))
    loaded = both.draw()
    with compiled(both.fast, traces):
        assert differ(both.draw(joint_attention_kwargs={"scale": 0.25}), loaded)
        both.do(lambda pipe: pipe.load_lora_weights(dict(second), adapter_name="first", hotswap=True))
        assert differ(both.draw(), loaded)


def test_a_calls_scale_reaches_an_adapter_that_was_put_into_one_block():
    network = pipeline("wan")[0].transformer
    inject_adapter_in_model(LoraConfig(r=4, lora_alpha=8, target_modules=["to_v"]), network.blocks[0])
    strengths = network.blocks[0].attn1.to_v.scaling
    with scaled(network, {"attention_kwargs": {"scale": 0.25}}):
        assert strengths == {"default": 0.5}
    assert strengths == {"default": 2}


def test_an_adapter_of_pefts_own_is_followed(twins):
    """PixArt's pipeline loads no LoRA itself."""
    both = twins("pixart")
    bare = both.draw()

    def adapt(pipe):
        torch.manual_seed(0)
        inject_adapter_in_model(
            LoraConfig(r=4, target_modules=["to_q", "to_v"], init_lora_weights=False), pipe.transformer
        )

    both.do(adapt)
    adapted = both.draw()
    both.do(lambda pipe: pipe.transformer.transformer_blocks[1].attn1.to_v.set_scale("default", 20.0))
    assert differ(adapted, bare) and differ(both.draw(), adapted)


@pytest.mark.parametrize(
    "family", [pytest.param(each, marks=[pytest.mark.slow] * (each != "wan")) for each in FAMILIES]
)
def test_a_whole_pipeline_draws_what_eager_draws(twins, traces, family):
    both = twins(family, whole=True)
    with compiled(both.fast):
        both.draw()
    assert all(tw.engines(each) for each in both.fast.components.values() if isinstance(each, torch.nn.Module))
    with compiled(both.fast, traces):
        both.draw(width=32, height=16, **{"num_frames": 11} if family == "wan" else {})


@pytest.mark.slow
@pytest.mark.parametrize("family", ["sd3", "pixart"])
def test_small_blocks_are_one_plan_on_a_gpu(twins, traces, monkeypatch, family):
    both = twins(family)
    monkeypatch.setattr(forward, "_most_joined_bytes", lambda device: 64 << 20)
    both.draw()
    both.draw(width=32, height=16)
    assert traces == [both.fast.transformer] and not tw.engines(both.fast)[0].report().fallbacks


@pytest.mark.slow
@pytest.mark.parametrize("kind", ["model", "sequential", "blocks", "leaves", *STREAMED])
def test_a_whole_video_pipeline_is_offloaded_and_tiled(twins, default_target, kind):
    both = twins("wan", whole=True, before=offloaded(kind, default_target[1]))
    both.do(lambda pipe: pipe.vae.enable_tiling(32, 32, 24, 24))
    with compiled(both.fast):
        both.draw()


@pytest.mark.slow
@pytest.mark.parametrize("weights", ["fp8", "int8", "int4"])
def test_a_quantised_pipeline_draws_what_its_rounded_weights_do(default_target, traces, monkeypatch, weights):
    monkeypatch.setattr(forward, "LARGE_BLOCK_BYTES", 0)
    (target, device), (pipe, options) = default_target, pipeline("flux")
    both = Twins(pipe.to(device), lambda pipe: pipe)
    tw.accelerate(both.fast.transformer, target=target, weights=weights)
    rounded = both.fast.transformer.state_dict()
    assert not torch.equal(
        rounded["transformer_blocks.0.attn.to_q.weight"], pipe.transformer.transformer_blocks[0].attn.to_q.weight
    )
    assert torch.equal(rounded["proj_out.weight"], pipe.transformer.proj_out.weight)
    pipe.transformer.load_state_dict(rounded)
    with compiled(both.fast):
        both.draw(tolerance=0.1 if weights == "fp8" else 2e-3, **options)
    both.do(offloaded("blocks", device))
    with compiled(both.fast, traces):
        both.draw(tolerance=0.1 if weights == "fp8" else 2e-3, **options)
    assert len(traces) == 2


def test_running_out_of_memory_between_the_blocks_is_a_clear_error_too(twins):
    def fail(*_):
        raise torch.OutOfMemoryError("CUDA out of memory. Tried to allocate 9.00 GiB")

    both = twins("flux")
    hook = both.fast.transformer.proj_out.register_forward_hook(fail)
    with hook, pytest.raises(tw.TilewrightError, match=r"(?s)memory in FluxTransformer2DModel.*9.00 GiB") as caught:
        both.draw()
    assert isinstance(caught.value, torch.OutOfMemoryError)
    both.draw()


def test_running_out_of_memory_offloads_the_network_and_empties_its_cache(twins, default_target, monkeypatch):
    def fail(*_):
        raise torch.OutOfMemoryError("CUDA out of memory. Tried to allocate 9.00 GiB")

    both, offloads = twins("flux", before=offloaded("model", default_target[1])), []
    both.do(lambda pipe: pipe.transformer.enable_cache(FirstBlockCacheConfig(threshold=10.0)))
    network = both.fast.transformer
    monkeypatch.setattr(network._hf_hook, "init_hook", offloads.append)
    with network.proj_out.register_forward_hook(fail), pytest.raises(tw.TilewrightError, match="out of memory"):
        both.draw(width=32)
    with monkeypatch.context() as patch, pytest.raises(tw.TilewrightError, match=r"(?s)room for the weights.*9.00 GiB"):
        patch.setattr(network.proj_out, "_apply", fail)
        network.to(default_target[1])
    assert offloads == [network, network]
    both.draw()


def test_deleting_forward_puts_the_blocks_back_too(twins):
    both = twins("flux")
    both.do(lambda pipe: pipe.transformer.enable_cache(FirstBlockCacheConfig(threshold=10.0)))
    both.draw()
    del both.fast.transformer.forward
    both.draw()
    assert not tw.engines(both.fast)
