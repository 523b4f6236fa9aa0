"""Exports a model as a C library, and has a C program check its bits and time it beside the Python engine.

    python benchmarks/c_library.py bert_base resnet50 sd15_unet
    python benchmarks/c_library.py --aoti bert_base

A call's time is the median over 9 rounds of 8 calls queued back to back; its host time ends when the last is queued.
First results count from the start of the process, with the files in the page cache.
"""

import argparse
import os
import shutil
import statistics
import subprocess
import tempfile
import time
from pathlib import Path

import torch
import workloads
import yardstick
from torch.export import Dim

import tilewright as tw

HERE = Path(__file__).parent
ROUNDS, CALLS = 9, 8


def bert_base():
    module, (tokens, mask) = workloads.build("bert_base")
    sizes = {0: Dim("batch", min=2, max=32), 1: Dim("length", min=8, max=512)}
    cases = [(tokens[:b, :n].contiguous(), mask[:b, :n].contiguous()) for b, n in ((8, 384), (2, 32), (5, 100))]
    return module, cases, ((sizes, sizes),)


def resnet50():
    module, (images,) = workloads.build("resnet50")
    return module, [(images,), (images[:5].clone(),)], (({0: Dim("batch", min=2, max=64)},),)


def sd15_unet():
    module, (latents, *others) = workloads.build("sd15_unet_640x384")
    cases = [
        (workloads.image(2, 4, h // 8, w // 8).to(latents), *others) for w, h in ((640, 384), (512, 512), (768, 512))
    ]
    sizes = {2: 8 * Dim("height", min=6, max=12), 3: 8 * Dim("width", min=6, max=12)}
    return module, cases, ((sizes, None, None),)


MODELS = {each.__name__: each for each in (bert_base, resnet50, sd15_unet)}


def megabytes(*paths):
    return f"{sum(os.path.getsize(path) for path in paths) / 1e6:.1f} MB"


def write_memory(path, tensor):
    tensor.as_strided([tensor.numel()], [1]).view(torch.uint8).cpu().numpy().tofile(path)


def time_calls(call):
    host, whole = [], []
    for _ in range(ROUNDS):
        torch.cuda.synchronize()
        start = time.perf_counter()
        for _ in range(CALLS):
            call()
        host.append(time.perf_counter() - start)
        torch.cuda.synchronize()
        whole.append(time.perf_counter() - start)
    whole, host = (1e6 * statistics.median(each) / CALLS for each in (whole, host))
    return f"{whole:.1f} us, of which {host:.1f} on the host"


def start(program, folder, *arguments, **options):
    subprocess.run([program, str(time.monotonic()), *arguments], cwd=folder, text=True, check=True, **options)


def tilewright(module, cases, dynamic_shapes, folder):
    started = time.perf_counter()
    engine = tw.compile_model(module, cases[0], dynamic_shapes=dynamic_shapes)
    compiled = time.perf_counter()
    engine.export_library(folder, "model")
    print(f"compiled in {compiled - started:.0f} s, and exported in {time.perf_counter() - compiled:.0f} s")
    print(f"ships {megabytes(folder / 'libmodel.so')} of code and {megabytes(folder / 'model.safetensors')} of weights")
    for number, inputs in enumerate(cases):
        for k, tensor in enumerate((*inputs, engine(*inputs))):
            write_memory(folder / f"{number}.{k}", tensor)
    linking = f"-I{folder}", f"-L{folder}", f"-Wl,-rpath,{folder}", "-lmodel", "-ldl"
    subprocess.run(["cc", "-std=gnu11", "-O2", HERE / "c_library.c", "-o", folder / "run", *linking], check=True)
    sizes = " ".join(str(n) for inputs in cases for x in inputs for n in (*x.shape, *x.stride()))
    with yardstick.alone():
        for number, inputs in enumerate(cases):
            times = time_calls(lambda inputs=inputs: engine(*inputs))
            print(f"Python, case {number} {tuple(inputs[0].shape)}: {times}", flush=True)
        start(folder / "run", folder, str(len(cases)), input=sizes)


def aotinductor(module, cases, dynamic_shapes, folder):
    """With its default options, from C++. What it ships is its package and all that the program links but libc."""
    from torch.utils import cpp_extension

    started, package, libraries = time.perf_counter(), folder / "model.pt2", Path(torch.__file__).parent / "lib"
    includes = [f"-I{each}" for each in cpp_extension.include_paths()]
    linking = f"-L{libraries}", f"-Wl,-rpath,{libraries}", "-Wl,--no-as-needed", "-ltorch", "-ltorch_cpu", "-lc10"
    command = ["c++", "-std=c++20", "-O1", HERE / "c_library_aoti.cpp", "-o", folder / "run", *includes, *linking]
    with subprocess.Popen([*command, "-ltorch_cuda"]):
        program = torch.export.export(module, cases[0], dynamic_shapes=dynamic_shapes)
        torch._inductor.aoti_compile_and_package(program, package_path=str(package))
        print(f"AOTInductor compiled in {time.perf_counter() - started:.0f} s")
    listed = subprocess.run(["ldd", folder / "run"], capture_output=True, text=True, check=True).stdout.split()
    linked = [each for each in listed if "-packages/" in each]
    print(f"it ships a package of {megabytes(package)}, and {megabytes(*linked)} of libraries", flush=True)
    with yardstick.alone():
        start(folder / "run", folder, *(str(n) for inputs in cases for n in inputs[0].shape))


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("models", nargs="+", choices=MODELS)
    parser.add_argument("--aoti", action="store_true", help="measure AOTInductor instead; only for bert_base")
    parser.add_argument("--static", action="store_true", help="compile for the first case alone")
    options = parser.parse_args()
    for name in options.models:
        print(f"{name} on {torch.cuda.get_device_name()}", flush=True)
        module, cases, dynamic_shapes = MODELS[name]()
        folder = Path(tempfile.mkdtemp())
        try:
            with torch.no_grad():
                shapes = (cases[:1], None) if options.static else (cases, dynamic_shapes)
                (aotinductor if options.aoti else tilewright)(module, *shapes, folder)
        finally:
            shutil.rmtree(folder)
