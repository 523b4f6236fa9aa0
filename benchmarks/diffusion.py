"""Stable Diffusion at full size, with random weights, through `tw.accelerate`: diffusion.py TASK...

  unet, vae  the first call's time at each size, the error against float32, and peak memory
  start      the UNet's first call alone; run it after `unet` for a warm cache
  sdxl       one step of SDXL's UNet at 1024x1024
  image      a whole image of 50 steps, and a call that runs out of memory

Set TILEWRIGHT_CACHE_DIR to an empty folder for cold times. Several copies may run at once: they measure in turn.
It exits with an error if an engine falls back, or has more than twice eager's error.
"""

import argparse
import copy
import string
import time

import diffusers
import torch
import transformers
import workloads
import yardstick
from yardstick import alone

import tilewright as tw

DEVICE = "cuda"
SIZES = [(640, 384), (384, 640), (600, 360), (768, 512), (64, 64), (1024, 1024)]
SDXL = {
    "down_block_types": ("DownBlock2D", "CrossAttnDownBlock2D", "CrossAttnDownBlock2D"),
    "up_block_types": ("CrossAttnUpBlock2D", "CrossAttnUpBlock2D", "UpBlock2D"),
    "block_out_channels": (320, 640, 1280),
    "transformer_layers_per_block": (1, 2, 10),
    "attention_head_dim": (5, 10, 20),
    "cross_attention_dim": 2048,
    "use_linear_projection": True,
    "addition_embed_type": "text_time",
    "addition_time_embed_dim": 256,
    "projection_class_embeddings_input_dim": 2816,
}
VAE = {
    "down_block_types": ("DownEncoderBlock2D",) * 4,
    "up_block_types": ("UpDecoderBlock2D",) * 4,
    "block_out_channels": (128, 256, 512, 512),
    "layers_per_block": 2,
    "sample_size": 512,
}
UNET = {"cross_attention_dim": 768, "sample_size": 64}
CLIP = {"hidden_size": 768, "intermediate_size": 3072, "num_attention_heads": 12}
failures = []


def made(kind, *args, **config):
    torch.manual_seed(0)
    with torch.device(DEVICE):
        return kind(*args, **config).eval().half().to(memory_format=torch.channels_last)


def noise(*shape):
    return torch.randn(shape, device=DEVICE, dtype=torch.float16)


def widened(inputs):
    return [x.float() if x.is_floating_point() else x for x in inputs]


def timed(function, *args, **kwargs):
    torch.cuda.synchronize()
    started = time.perf_counter()
    result = function(*args, **kwargs)
    torch.cuda.synchronize()
    return result, time.perf_counter() - started


def peak_since(start):
    return f"{(torch.cuda.max_memory_allocated() - start) / 2**20:.0f} MiB"


def baseline():
    torch.cuda.reset_peak_memory_stats()
    return torch.cuda.memory_allocated()


def kernels_of(model):
    return {call.kernel for engine in tw.engines(model) for call in engine.report().kernels}


def verdict(label, model, ours, eager, exact):
    errors = [((each.float() - exact).norm() / exact.norm()).item() for each in (ours, eager)]
    if not errors[0] <= 2 * errors[1] or any(engine.report().fallbacks for engine in tw.engines(model)):
        failures.append(label)
    return "error {:.1e}, eager's {:.1e}".format(*errors)


def at_each_size(name, plain, run, inputs_for):
    """A result is that of the third call, which replays a graph. Only the first size starts with no arena."""
    fast, wide, known = tw.accelerate(copy.deepcopy(plain)), copy.deepcopy(plain).float(), set()
    for width, height in SIZES:
        inputs, start = inputs_for(height // 8, width // 8), baseline()
        _, seconds = timed(run, fast, *inputs)
        for _ in range(2):
            ours = run(fast, *inputs)
        peak = peak_since(start)
        with alone():
            exact, start = run(wide, *widened(inputs)), baseline()
            eager = run(plain, *inputs)
            memory = f"peak {peak}, eager's {peak_since(start)}; " * (not known)
            _, ten = timed(lambda: [run(fast, *inputs) is None for _ in range(10)])  # noqa: B023
        label, new = f"{name} {width}x{height}", kernels_of(fast) - known
        known |= new
        first = f"first call {seconds:.1f} s, {len(new)} new kernels; then {ten * 100:.2f} ms"
        print(f"{label}: {first}; {memory}{verdict(label, fast, ours, eager, exact)}", flush=True)
    return fast, wide


def unet_inputs(height, width):
    return noise(2, 4, height, width), torch.tensor(500, device=DEVICE), noise(2, 77, UNET["cross_attention_dim"])


def unet():
    at_each_size("UNet", made(diffusers.UNet2DConditionModel, **UNET), lambda model, *x: model(*x).sample, unet_inputs)


def start():
    fast = tw.accelerate(made(diffusers.UNet2DConditionModel, **UNET))
    print(f"UNet 640x384: first call {timed(fast, *unet_inputs(48, 80))[1]:.1f} s", flush=True)


def vae():
    plain = made(diffusers.AutoencoderKL, **VAE)
    fast, wide = at_each_size("VAE", plain, lambda model, x: model.decode(x).sample, lambda *size: [noise(1, 4, *size)])
    # The last upsampler gives 256 channels at full size, so the ninth image lies wholly beyond 2^31 elements.
    latents = noise(9, 4, SIZES[-1][1] // 8, SIZES[-1][0] // 8)
    ours = fast.decode(latents).sample
    for number in (0, 8):
        with alone():
            eager, exact = (m.decode(latents[[number]].to(m.dtype)).sample for m in (plain, wide))
        label = f"VAE, image {number + 1} of 9"
        print(f"{label}: {verdict(label, fast, ours[[number]], eager, exact)}", flush=True)
    image = noise(1, 3, *SIZES[2][::-1])
    means = [model.encode(image.to(model.dtype)).latent_dist.mean for model in (fast, plain, wide)]
    print("VAE encoder {}x{}:".format(*SIZES[2]), verdict("VAE encoder", fast, *means), flush=True)


class Conditioned(workloads.FirstOutput):
    def forward(self, latents, step, text, pooled, sizes):
        return self.model(latents, step, text, added_cond_kwargs={"text_embeds": pooled, "time_ids": sizes}).sample


def sdxl():
    plain = made(diffusers.UNet2DConditionModel, **SDXL)
    step, sizes = torch.tensor(500, device=DEVICE), torch.tensor([[1024, 1024, 0, 0, 1024, 1024]] * 2, device=DEVICE)
    inputs = noise(2, 4, 128, 128), step, noise(2, 77, 2048), noise(2, 1280), sizes.half()
    fast = Conditioned(tw.accelerate(copy.deepcopy(plain)))
    entries = {"engine's": yardstick.Entry(fast, inputs, time.perf_counter())}
    with alone():
        entries["eager's"] = yardstick.Entry(Conditioned(plain), inputs, time.perf_counter())
        exact = Conditioned(copy.deepcopy(plain).float())(*widened(inputs))
        found = yardstick.measure(entries, exact)
    times = ", ".join(f"{name} {each['us'] / 1000:.1f} ms" for name, each in found.items())
    errors = verdict("SDXL", fast, *(each.output for each in entries.values()), exact)
    seconds = entries["engine's"].compile_s
    print(f"SDXL UNet 1024x1024: first call {seconds:.1f} s; {times}; {errors}", flush=True)


def tokenizer():
    words = [*string.ascii_lowercase, *(f"{x}</w>" for x in string.ascii_lowercase), "<|startoftext|>", "<|endoftext|>"]
    return transformers.CLIPTokenizer(vocab={w: k for k, w in enumerate(words)}, merges=[], model_max_length=77)


def image():
    plain = diffusers.StableDiffusionPipeline(
        vae=made(diffusers.AutoencoderKL, **VAE),
        text_encoder=made(transformers.CLIPTextModel, transformers.CLIPTextConfig(**CLIP)),
        tokenizer=tokenizer(),
        unet=made(diffusers.UNet2DConditionModel, **UNET),
        scheduler=diffusers.EulerDiscreteScheduler(beta_start=0.00085, beta_end=0.012, steps_offset=1),
        safety_checker=None,
        feature_extractor=None,
        requires_safety_checker=False,
    )
    plain.set_progress_bar_config(disable=True)
    fast = tw.accelerate(copy.deepcopy(plain))

    def draw(pipe, steps=50, size=SIZES[0], **options):
        generator = torch.Generator(DEVICE).manual_seed(0)
        return pipe("a cat", *size[::-1], steps, generator=generator, output_type="pt", **options).images

    peaks, images = {}, {}
    for name, pipe in (("eager", plain), ("accelerated", fast)):
        before = baseline()
        for _ in range(3):
            draw(pipe, steps=2)
        peaks[name] = peak_since(before)
    for name, pipe in (("eager", plain), ("accelerated", fast)):
        with alone():
            images[name], seconds = timed(draw, pipe)
        print(f"50 steps, {name}: {seconds:.2f} s, {50 / seconds:.0f} it/s, peak {peaks[name]}", flush=True)
    print(f"the images differ by {(images['eager'] - images['accelerated']).abs().mean():.1e} on average", flush=True)

    torch.cuda.empty_cache()
    total = torch.cuda.get_device_properties(DEVICE).total_memory
    torch.cuda.set_per_process_memory_fraction((torch.cuda.memory_reserved() + 2**30) / total)
    try:
        fast.vae.decode(noise(32, 4, 48, 80))
        failures.append("no error without memory")
    except tw.TilewrightError as error:
        print(error, flush=True)
    is_usable = torch.equal(draw(fast), images["accelerated"])
    torch.cuda.set_per_process_memory_fraction(1.0)
    print(f"the next image is the same as before: {is_usable}", flush=True)
    if not is_usable or any(engine.report().fallbacks for engine in tw.engines(fast)):
        failures.append("image")


def main():
    tasks = {task.__name__: task for task in (unet, start, vae, sdxl, image)}
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("tasks", nargs="+", choices=tasks)
    names = parser.parse_args().tasks
    if not torch.cuda.is_available():
        raise SystemExit("these benchmarks need a GPU")
    torch.backends.cudnn.allow_tf32 = False
    with torch.no_grad():
        for name in names:
            tasks[name]()
    if failures:
        raise SystemExit(f"FAILED: {', '.join(failures)}")


if __name__ == "__main__":
    main()
