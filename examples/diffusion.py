"""Draws a picture or a video with any of diffusers' pipelines, such as Stable Diffusion, FLUX or Wan.

python diffusion.py black-forest-labs/FLUX.1-schnell "a lighthouse at dusk" --steps 4 --weights fp8
python diffusion.py Wan-AI/Wan2.1-T2V-1.3B-Diffusers "waves break on rocks" --frames 33 --offload model
"""

import argparse
import inspect
from pathlib import Path

import torch
from diffusers import DiffusionPipeline
from diffusers.utils import export_to_video
from diffusers.utils.import_utils import is_imageio_available

import tilewright as tw

FRAMES_PER_SECOND = 16


def positive(text):
    if int(text) <= 0:
        raise argparse.ArgumentTypeError(f"{text} is not positive")
    return int(text)


def arguments():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("model", help="a name on the Hugging Face Hub, or a folder that save_pretrained wrote")
    parser.add_argument("prompt")
    for name in ("width", "height", "frames", "steps"):
        parser.add_argument(f"--{name}", type=positive, help="by default, the pipeline's own")
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--weights", choices=["fp8", "int8", "int4"], help="quantise, which changes the picture")
    parser.add_argument("--offload", choices=["model", "group"], help="keep the weights off the GPU until they are due")
    parser.add_argument("--output", type=Path, help="a .png for a picture; an .mp4, .webp or .gif for a video")
    return parser


def output_path(parser, given, is_video):
    suffixes = [*[".mp4"] * is_imageio_available(), ".webp", ".gif"] if is_video else [".png"]
    path = given or Path("video" if is_video else "image").with_suffix(suffixes[0])
    if path.suffix.lower() not in suffixes:
        parser.error(f"--output must end in {' or '.join(suffixes)}" + "; an .mp4 needs imageio[ffmpeg]" * is_video)
    return path


def save(result, path):
    if not isinstance(result, list):
        result.save(path)
    elif path.suffix.lower() == ".mp4":
        export_to_video(result, str(path), fps=FRAMES_PER_SECOND)
    else:
        result[0].save(path, save_all=True, append_images=result[1:], duration=1000 // FRAMES_PER_SECOND, loop=0)


def main():
    args = (parser := arguments()).parse_args()
    if args.output and not args.output.parent.is_dir():
        parser.error(f"there is no folder {args.output.parent} to write into")
    device, dtype = ("cuda", torch.bfloat16) if torch.cuda.is_available() else ("cpu", torch.float32)
    try:
        pipe = DiffusionPipeline.from_pretrained(args.model, torch_dtype=dtype)
    except (OSError, ValueError) as error:
        parser.error(f"cannot load {args.model}: {error}")
    parameters = inspect.signature(pipe.__call__).parameters
    frames = next((name for name in ("num_frames", "frames", "video_length") if name in parameters), None)
    if args.frames and not frames:
        parser.error(f"{type(pipe).__name__} draws pictures, so it takes no --frames")
    path = output_path(parser, args.output, is_video=bool(frames))

    tw.accelerate(pipe, weights=args.weights)

    if args.offload == "model":
        pipe.enable_model_cpu_offload(device=device)
    elif args.offload == "group":
        pipe.enable_group_offload(torch.device(device), offload_type="leaf_level", use_stream=device == "cuda")
    else:
        pipe.to(device)
    print("Each network is compiled when it first runs. Its kernels are kept on disk for the next time.")
    given = {"width": args.width, "height": args.height, frames: args.frames, "num_inference_steps": args.steps}
    options = {name: value for name, value in given.items() if value}
    generator = torch.Generator().manual_seed(args.seed)
    try:
        results = pipe(prompt=args.prompt, generator=generator, output_type="pil", **options)
    except (ValueError, tw.TilewrightError) as error:
        parser.error(str(error))
    save(results[0][0], path)
    print(f"Wrote {path}")


if __name__ == "__main__":
    main()
