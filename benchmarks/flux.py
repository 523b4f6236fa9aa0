"""A whole FLUX.1 image through `tw.accelerate`, with random weights in bfloat16: flux.py [options]

It draws twice. The start is what the first image takes beyond the second: run it with an empty TILEWRIGHT_CACHE_DIR
for a cold one, and again for a warm one. It exits with an error if an engine falls back, or the two images differ.
"""

import argparse
import time

import diffusers
import torch
import transformers
from diffusion import CLIP, DEVICE, VAE, timed, tokenizer
from yardstick import alone

import tilewright as tw

T5 = {"d_model": 4096, "d_ff": 10240, "d_kv": 64, "num_heads": 64, "feed_forward_proj": "gated-gelu"}
LATENTS = {"latent_channels": 16, "shift_factor": 0.1159, "use_quant_conv": False, "use_post_quant_conv": False}


def made(kind, home, *args, **config):
    with torch.device(DEVICE):
        return kind(*args, **config).eval().requires_grad_(False).to(home)


def pipeline(depth, home):
    """`depth` is the share of their blocks that the transformer and T5 keep."""
    torch.manual_seed(0)
    torch.set_default_dtype(torch.bfloat16)
    double, single, text = (max(round(count * depth), 2) for count in (19, 38, 24))
    blocks = {"num_layers": double, "num_single_layers": single, "guidance_embeds": True}
    pipe = diffusers.FluxPipeline(
        transformer=made(diffusers.FluxTransformer2DModel, home, **blocks),
        text_encoder=made(transformers.CLIPTextModel, home, transformers.CLIPTextConfig(**CLIP)),
        text_encoder_2=made(transformers.T5EncoderModel, home, transformers.T5Config(num_layers=text, **T5)),
        tokenizer=tokenizer(),
        tokenizer_2=tokenizer(),
        vae=made(diffusers.AutoencoderKL, home, **VAE, **LATENTS),
        scheduler=diffusers.FlowMatchEulerDiscreteScheduler(),
    )
    torch.set_default_dtype(torch.float32)
    pipe.set_progress_bar_config(disable=True)
    return pipe


OFFLOADING = {
    "model": lambda pipe: pipe.enable_model_cpu_offload(),
    "group": lambda pipe: pipe.enable_group_offload(torch.device(DEVICE), offload_type="leaf_level", use_stream=True),
    "sequential": lambda pipe: pipe.enable_sequential_cpu_offload(),
}


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--weights", choices=["fp8", "int8", "int4"])
    parser.add_argument("--offload", choices=OFFLOADING)
    parser.add_argument("--limit", type=float, help="GB of GPU memory that the images may take")
    parser.add_argument("--eager", action="store_true", help="draw in PyTorch instead")
    parser.add_argument("--steps", type=int, default=28)
    parser.add_argument("--side", type=int, default=1024)
    parser.add_argument("--depth", type=float, default=1, help="the share of the blocks to keep")
    args = parser.parse_args()
    pipe = pipeline(args.depth, "cpu" if args.offload and not args.weights else DEVICE)
    started = time.perf_counter()
    if not args.eager:
        tw.accelerate(pipe, weights=args.weights)
    torch.cuda.synchronize()
    accelerating = time.perf_counter() - started
    if args.offload:
        OFFLOADING[args.offload](pipe)
    torch.cuda.empty_cache()
    if args.limit:
        torch.cuda.set_per_process_memory_fraction(args.limit * 1e9 / torch.cuda.mem_get_info()[1])
    torch.cuda.reset_peak_memory_stats()

    def draw():
        size = {"width": args.side, "height": args.side, "num_inference_steps": args.steps}
        return pipe("a cat", generator=torch.Generator().manual_seed(0), output_type="pt", **size).images

    with alone():
        (first, first_seconds), (second, seconds) = timed(draw), timed(draw)
    peak = f"peak {torch.cuda.max_memory_allocated() / 1e9:.1f} GB"
    start = f"start {accelerating + first_seconds - seconds:.1f} s, {accelerating:.1f} of them in accelerate"
    print(f"{vars(args)}: an image takes {seconds:.2f} s; {peak}; {start}", flush=True)
    if any(each.report().fallbacks for each in tw.engines(pipe)) or not torch.equal(first, second):
        raise SystemExit("FAILED")


if __name__ == "__main__":
    main()
