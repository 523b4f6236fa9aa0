"""Small pipelines against eager PyTorch. Their VAE only halves an image: 24 x 40 pixels are 12 x 20 latents."""

import copy
import gc
import weakref
from contextlib import contextmanager
from functools import partial

import diffusers
import pytest
import torch

import tilewright as tw
from tests.integrations.diffusers.tiny_pipelines import WIDTH, Twins, controlnet, differ, lora, picture, pipeline, unet
from tilewright.executor.instance import Instance
from tilewright.kernels.core.launch import build

pytestmark = pytest.mark.usefixtures("exact_inference")

SIZE = {"width": 24, "height": 40}


@pytest.fixture
def twins(default_target):
    target, device = default_target
    return lambda pipe: Twins(pipe.to(device), partial(tw.accelerate, target=target))


@contextmanager
def no_new_kernel():
    built = build.cache_info().misses
    yield
    assert build.cache_info().misses == built


@contextmanager
def no_new_plan(pipe):
    before = [list(each._entries) for each in tw.engines(pipe)]
    yield
    assert list(map(set, before)) == [set(each._entries) for each in tw.engines(pipe)]


def assert_compiled(pipe, count):
    reports = [engine.report() for engine in tw.engines(pipe)]
    assert len(reports) == count
    assert all(report.kernels and not report.fallbacks for report in reports)


def converted(pipe, kind):
    """The pipeline for another task, its arguments, and the number of networks that it runs."""
    texts = 2 if hasattr(pipe, "text_encoder_2") else 1
    prefix, image = type(pipe).__name__.removesuffix("Pipeline"), picture(24, 40)
    extra = {"controlnet": controlnet(pipe.unet)} if kind == "ControlNet" else {}
    options, networks = {
        "": (SIZE, 3),
        "Img2Img": ({"image": image, "strength": 0.7, "num_inference_steps": 3}, 5),
        "Inpaint": ({"image": image, "mask_image": picture(24, 40, seed=1), **SIZE}, 5),
        "ControlNet": ({"image": image}, 4),
    }[kind]
    return getattr(diffusers, f"{prefix}{kind}Pipeline").from_pipe(pipe, **extra), options, texts + networks


QUICK = {("sd15", ""), ("sd15", "ControlNet")}
KINDS = [
    pytest.param(family, kind, marks=[] if (family, kind) in QUICK else [pytest.mark.slow])
    for family in ("sd15", "sd21", "sdxl")
    for kind in ("", "Img2Img", "Inpaint", "ControlNet")
]


@pytest.mark.parametrize(("family", "kind"), KINDS)
def test_a_pipeline_draws_what_eager_draws(twins, family, kind):
    pipe, options, networks = converted(pipeline(family), kind)
    both = twins(pipe)
    both.draw(**options)
    assert_compiled(both.fast, networks)
    assert type(both.fast.unet) is diffusers.UNet2DConditionModel
    if kind == "ControlNet":
        with no_new_plan(both.fast):
            assert differ(*(both.draw(controlnet_conditioning_scale=scale, **options) for scale in (0.25, 2.0)))
            both.draw(control_guidance_end=0.5, **options)


@pytest.mark.slow
def test_several_controlnets_and_guess_mode(twins):
    pipe = pipeline("sd15")
    networks = [controlnet(pipe.unet), controlnet(pipe.unet)]
    both = twins(diffusers.StableDiffusionControlNetPipeline.from_pipe(pipe, controlnet=networks))
    images = [picture(24, 40, seed) for seed in range(2)]
    both.draw(image=images, controlnet_conditioning_scale=[0.5, 1.5])
    both.draw(image=images, controlnet_conditioning_scale=[2.0, 1], guess_mode=True)
    assert_compiled(both.fast, 6)


@pytest.mark.slow
def test_a_unet_made_for_inpainting_with_a_tiled_vae(twins):
    pipe, options, networks = converted(pipeline("sd15", in_channels=9), "Inpaint")
    pipe.vae.enable_tiling()
    both = twins(pipe)
    both.draw(**options)
    assert_compiled(both.fast, networks)


def test_a_new_size_batch_and_prompt_length_reuse_the_kernels(twins):
    both = twins(pipeline("sd15"))
    both.draw(**SIZE)
    device = both.fast.device
    built = build.cache_info().misses
    with no_new_plan(both.fast):
        both.draw(width=40, height=32)
    added = build.cache_info().misses - built
    inputs = torch.randn(3, 4, 19, 13).to(device), 7, torch.randn(3, 33, WIDTH).to(device)
    torch.testing.assert_close(both.fast.unet(*inputs).sample, both.plain.unet(*inputs).sample, rtol=0, atol=1e-4)
    with no_new_plan(both.fast):
        inputs = inputs[0], 900, inputs[2]
        torch.testing.assert_close(both.fast.unet(*inputs).sample, both.plain.unet(*inputs).sample, rtol=0, atol=1e-3)
    assert (
        added == 0 or device.type == "cuda"
    )  # A GPU's tiles depend on the size, and its second stall builds them all.


@pytest.mark.skipif(not torch.cuda.is_available(), reason="only a GPU replays graphs")
def test_every_replay_gives_the_bits_of_the_first_call():
    """Small kernels that overlap their neighbours are the ones that show a missing fence."""
    network = tw.accelerate(unet().eval().cuda())
    inputs = torch.randn(3, 4, 19, 13).cuda(), 900, torch.randn(3, 33, WIDTH).cuda()
    first = network(*inputs).sample
    assert all(torch.equal(network(*inputs).sample, first) for _ in range(300))


@pytest.mark.slow
def test_every_step_of_working_with_loras_takes_effect_on_the_next_call(twins):
    both = twins(pipeline("sd15"))
    draw, first, second = partial(both.draw, tolerance=1e-3, **SIZE), lora(both.plain, 1), lora(both.plain, 2)
    bare = draw()
    both.do(lambda pipe: pipe.load_lora_weights(dict(first), adapter_name="first"))
    loaded = draw()
    assert differ(loaded, bare)
    with no_new_plan(both.fast):
        assert differ(draw(cross_attention_kwargs={"scale": 0.5}), loaded)
        both.do(lambda pipe: pipe.set_adapters("first", 0.3))
        weak = draw()
        assert differ(weak, loaded) and differ(weak, bare)
    with no_new_kernel():
        both.do(lambda pipe: pipe.fuse_lora())
        assert not differ(draw(), weak)
        both.do(lambda pipe: pipe.unfuse_lora())
        assert not differ(draw(), weak)
        # Nothing but the weights' values tells these two apart.
        both.do(lambda pipe: (pipe.fuse_lora(), pipe.unfuse_lora(), pipe.fuse_lora(lora_scale=3)))
        strong = draw()
        both.do(lambda pipe: (pipe.unfuse_lora(), pipe.fuse_lora(lora_scale=0.2)))
        assert differ(draw(), strong)
        both.do(lambda pipe: pipe.disable_lora())  # While it is still fused.
        assert not differ(draw(), bare)
        both.do(lambda pipe: (pipe.unload_lora_weights(), pipe.load_lora_weights(dict(second), adapter_name="second")))
        assert differ(draw(), loaded)
    assert_compiled(both.fast, 4)


@pytest.mark.slow
def test_two_loras_at_once_and_a_hot_swap(twins):
    both = twins(pipeline("sdxl"))
    weights = [{k: v for k, v in lora(both.plain, seed).items() if k.startswith("unet")} for seed in range(3)]
    both.do(lambda pipe: [pipe.load_lora_weights(dict(weights[k]), adapter_name=f"a{k}") for k in range(2)])
    both.do(lambda pipe: pipe.set_adapters(["a0", "a1"], [0.2, 0.9]))
    mixed = both.draw(tolerance=1e-3, **SIZE)
    both.do(lambda pipe: pipe.set_adapters(["a0", "a1"], [0.9, 0.2]))
    turned = both.draw(tolerance=1e-3, **SIZE)
    with no_new_kernel():
        both.do(lambda pipe: pipe.load_lora_weights(dict(weights[2]), adapter_name="a0", hotswap=True))
        assert differ(both.draw(tolerance=1e-3, **SIZE), turned) and differ(turned, mixed)


@pytest.mark.slow
def test_new_weights_take_effect_and_build_no_kernel(twins, default_target, tmp_path):
    both = twins(pipeline("sd15"))
    images = [both.draw(**SIZE)]
    states = [unet().to(default_target[1]).state_dict() for _ in range(2)]
    with no_new_kernel():
        with no_new_plan(both.fast):
            both.do(lambda pipe: pipe.unet.load_state_dict(states[0]))
            images.append(both.draw(**SIZE))
            both.do(lambda pipe: (pipe.unet.conv_in.weight.data.neg_(), pipe.vae.decoder.conv_in.weight.data.neg_()))
            images.append(both.draw(**SIZE))
            old = weakref.ref(both.fast.unet.conv_out.weight.untyped_storage())
            both.do(lambda pipe: pipe.to(torch.bfloat16).to(torch.float32))
            gc.collect()
            assert old() is None
            both.draw(**SIZE)
        both.do(lambda pipe: pipe.unet.load_state_dict(copy.deepcopy(states[1]), assign=True))
        images.append(both.draw(**SIZE))
    assert all(map(differ, images, images[1:]))
    both.fast.save_pretrained(tmp_path)
    saved = diffusers.UNet2DConditionModel.from_pretrained(tmp_path / "unet").state_dict()
    torch.testing.assert_close(saved, states[1], rtol=0, atol=0, check_device=False)


@pytest.mark.slow
def test_a_network_follows_a_change_of_dtype(default_target):
    target, device = default_target
    plain = pipeline("sd15").vae.to(device)
    fast, latents = tw.accelerate(copy.deepcopy(plain), target=target), torch.randn(1, 4, 5, 7, device=device)
    for dtype, tolerance in ((torch.float32, 1e-4), (torch.float16, 2e-2)):
        got = fast.to(dtype).decode(latents.to(dtype)).sample
        assert got.dtype == dtype
        torch.testing.assert_close(got.float(), plain.decode(latents).sample, rtol=0, atol=tolerance)


def test_a_copy_has_engines_of_its_own_that_share_one_arena(twins):
    pipe = twins(pipeline("sd15")).fast
    again = copy.deepcopy(pipe)
    arenas = [{each.forward.shared for each in (p.unet, p.text_encoder, p.vae.decoder)} for p in (pipe, again)]
    assert [len(each) for each in arenas] == [1, 1] and arenas[0] != arenas[1]
    assert again.unet.forward.module is again.unet
    forward = pipe.unet.forward
    assert tw.accelerate(pipe, target=forward.target).unet.forward is forward


def test_one_plan_decodes_every_width(twins):
    both = twins(pipeline("sd15"))
    for width in (12, 13, 14, 12):
        latents = torch.randn(1, 4, 20, width).to(both.fast.device)
        images = [pipe.vae.decode(latents).sample for pipe in (both.fast, both.plain)]
        torch.testing.assert_close(*images, rtol=0, atol=1e-4)
    assert [len(each._entries) for each in tw.engines(both.fast)] == [1, 1]


def test_running_out_of_memory_is_a_clear_error_and_the_next_call_works(twins, monkeypatch):
    def fail(*_):
        raise torch.OutOfMemoryError("CUDA out of memory. Tried to allocate 9.00 GiB")

    both = twins(pipeline("sd15"))
    with monkeypatch.context() as patch:
        patch.setattr(Instance, "new_results", fail)
        with pytest.raises(tw.TilewrightError, match=r"(?s)memory in CLIPTextModel.*9.00 GiB.*smaller") as caught:
            both.draw(**SIZE)
    assert isinstance(caught.value, torch.OutOfMemoryError)
    both.draw(**SIZE)


def test_what_cannot_be_accelerated_is_refused_and_left_alone():
    pipe = pipeline("sd15")
    with pytest.raises(tw.TilewrightError, match="or a pipeline of diffusers"):
        tw.accelerate(pipe.scheduler)
    with pytest.raises(tw.TilewrightError, match="weights must be"):
        tw.accelerate(pipe, weights="int7")
    assert "forward" not in vars(pipe.unet)


def test_a_network_that_was_made_in_inference_mode(default_target):
    target, device = default_target
    with torch.inference_mode():
        plain, latents = pipeline("sd15").vae.to(device), torch.randn(1, 4, 20, 12, device=device)
        fast = tw.accelerate(copy.deepcopy(plain), target=target)
        for _ in range(2):
            torch.testing.assert_close(fast.decode(latents).sample, plain.decode(latents).sample, rtol=0, atol=1e-4)
    assert all(each.requires_grad for each in fast.parameters())
