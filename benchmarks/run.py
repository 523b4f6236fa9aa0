"""Reproduces the published figures: run.py [FIGURE ...]. With no name, it runs all that this machine can."""

import argparse
import gc
import os
import runpy
import statistics
import subprocess
import sys
import tempfile
import time
import timeit
from concurrent.futures import ProcessPoolExecutor
from multiprocessing import get_context
from pathlib import Path

import programs
import torch
import workloads
import yardstick
from tilewright.profiler import do_bench

import tilewright as tw
import tilewright.language as T

HERE = Path(__file__).parent
HAS_GPU = torch.cuda.is_available()
BUILDS = {
    "GEMM": (programs.gemm, (4096, 4096, 4096, 128, 256, 64, 3, 256), {}),
    "attention": (programs.attention, (4, 16, 4096, 128, False, 128, 128, 2, 256), {"tl.enable_fast_math": True}),
}


def race(label, flops, runners, inputs, reference):
    """Times each runner by the yardstick's method."""
    entries = {name: yardstick.Entry(runner, inputs, time.perf_counter()) for name, runner in runners.items()}
    for name, result in yardstick.measure(entries, reference(*(x.float() for x in inputs))).items():
        rate = flops / result["us"] / 1e6
        print(f"{label:28}{name:12}{result['us']:8.1f} us {rate:5.0f} TFLOP/s   error {result['error']}")


def operands(m, n, k):
    a, b = (torch.randn(shape, dtype=torch.float16, device="cuda") for shape in ((m, k), (k, n)))
    return a, b / k**0.5


def tile_programs():
    """The eight plain tile programs, beside cuBLAS, cuDNN and PyTorch's own kernels."""
    subprocess.run([sys.executable, HERE / "yardstick.py", "programs", "--with", "eager,program"], check=True)


def gated():
    """examples/gated.py, with its 64x64x32 tiles."""
    example = runpy.run_path(str(HERE.parent / "examples" / "gated.py"))
    sizes, reference = example["FULL"], example["reference"]
    runners = {"eager": reference, "tilewright": example["make"](**sizes)}
    flops = 4 * sizes["M"] * sizes["N"] * sizes["K"]
    race("gated, 64x64x32 tiles", flops, runners, example["inputs"]("cuda", **sizes), reference)


def mma_sync():
    """A 4096-cube GEMM held to mma.sync and cp.async, the path of Ampere and Ada."""
    target = "cuda -arch=sm_{}{}".format(*torch.cuda.get_device_capability())
    runners = {"eager": torch.matmul}
    for tile_m, tile_n, tile_k, stages, threads in ((128, 128, 32, 4, 128), (128, 256, 64, 3, 256)):
        program = programs.gemm.get_tir(4096, 4096, 4096, tile_m, tile_n, tile_k, stages, threads)
        (kernel,) = tw.par_compile([program], [-1], target=target, ignore_error=True)
        if kernel is not None:  # The larger tile does not fit every chip.
            runners[f"{tile_m}x{tile_n}x{tile_k}"] = kernel
    race("GEMM 4096, mma.sync", 2 * 4096**3, runners, operands(4096, 4096, 4096), torch.matmul)


def seconds_to_build(name, cache_folder):
    os.environ["TILEWRIGHT_CACHE_DIR"] = cache_folder
    factory, arguments, pass_configs = BUILDS[name]
    if HAS_GPU:
        torch.zeros(1, device="cuda")
    gc.collect()  # Importing torch leaves a collection of 0.1 s due, which would fall on some runs and not on others.
    started = time.perf_counter()
    target = "cuda" if HAS_GPU else "cuda -arch=sm_90a"
    tw.compile(factory.get_tir(*arguments), [-1], target=target, pass_configs=pass_configs)
    return time.perf_counter() - started


def cold_and_warm(timed, argument):
    """Calls `timed` in two new processes, one after the other, which share a disk cache that starts empty."""
    with (
        tempfile.TemporaryDirectory() as folder,
        ProcessPoolExecutor(1, get_context("spawn"), max_tasks_per_child=1) as processes,
    ):
        return [processes.submit(timed, argument, folder).result() for _ in range(2)]


def build():
    """From the factory's call to machine code, as the first kernel of a new process: cold, and from the disk cache."""
    for name in BUILDS:
        cold, warm = cold_and_warm(seconds_to_build, name)
        print(f"{'build ' + name:28}cold {cold:.2f} s, from the disk cache {1e3 * warm:.0f} ms")


def seconds_to_compile(layers, cache_folder):
    os.environ["TILEWRIGHT_CACHE_DIR"] = cache_folder
    device = "cuda" if HAS_GPU else "cpu"
    blocks = (torch.nn.TransformerEncoderLayer(64, 2, 256, batch_first=True) for _ in range(layers))
    model, x = torch.nn.Sequential(*blocks).to(device).eval(), torch.randn(2, 32, 64, device=device)
    started = time.perf_counter()
    engine = tw.compile_model(model, (x,))
    return time.perf_counter() - started, len({launch.kernel for launch in engine.report().kernels})


def depth():
    """How the time of compile_model grows with a transformer's layers."""
    for layers in (4, 40):
        (cold, kernels), (warm, _) = cold_and_warm(seconds_to_compile, layers)
        print(f"{f'compile {layers} layers':28}cold {cold:.1f} s, from the disk cache {warm:.1f} s, {kernels} kernels")


def host_time():
    """The host's time for a GEMM call, checks and output included. Bursts are short, so the queue never fills."""
    a, b = operands(256, 256, 256)
    for name, function in {
        "torch.mm": torch.mm,
        "tilewright": programs.gemm(256, 256, 256, 128, 256, 64, 3, 256),
    }.items():
        samples = []
        for _ in range(50):
            torch.cuda.synchronize()
            started = time.perf_counter()
            for _ in range(200):
                function(a, b)
            samples.append((time.perf_counter() - started) / 200)
        print(f"{'host time of a call':28}{name:12}{1e6 * statistics.median(samples):8.1f} us")


@tw.jit(out_idx=[-1], target="cpu")
def float32_gemm(size, tile_m, tile_n, tile_k):
    @T.prim_func
    def main(a: T.Tensor((size, size)), b: T.Tensor((size, size)), out: T.Tensor((size, size))):
        with T.Kernel(T.ceildiv(size, tile_n), T.ceildiv(size, tile_m)) as (col, row):
            a_tile = T.alloc_shared((tile_m, tile_k), "float32")
            b_tile = T.alloc_shared((tile_k, tile_n), "float32")
            total = T.alloc_fragment((tile_m, tile_n), "float32")
            T.clear(total)
            for step in T.Pipelined(T.ceildiv(size, tile_k), num_stages=2):
                T.copy(a[row * tile_m, step * tile_k], a_tile)
                T.copy(b[step * tile_k, col * tile_n], b_tile)
                T.gemm(a_tile, b_tile, total)
            T.copy(total, out[row * tile_m, col * tile_n])

    return main


def cpu_gemm():
    """A float32 1024-cube tile GEMM on target "cpu"."""
    a, b = torch.randn(2, 1024, 1024)
    reference = a.double() @ b.double()
    for name, function in {"torch.matmul": torch.matmul, "tilewright": float32_gemm(1024, 128, 128, 64)}.items():
        milliseconds = do_bench(lambda run=function: run(a, b), 200, 1000, return_mode="median", device="cpu")
        error = (function(a, b) - reference).norm() / reference.norm()
        label = f"cpu GEMM, {torch.get_num_threads()} threads"
        rate = 2 * 1024**3 / milliseconds / 1e6
        print(f"{label:28}{name:12}{milliseconds:8.2f} ms {rate:5.0f} GFLOP/s   error {error:.1e}")


def cpu_models():
    """Engines for target "cpu" against eager PyTorch, in float32, in interleaved rounds."""
    for name in ("bert_base", "resnet50"):
        module, inputs = workloads.build(name, "cpu", torch.float32)
        times = {module: [], tw.compile_model(module, inputs, target="cpu"): []}
        for _ in range(5):
            for function, seconds in times.items():
                seconds.append(timeit.timeit(lambda run=function, given=inputs: run(*given), number=1))
        eager, ours = (1e3 * statistics.median(seconds) for seconds in times.values())
        print(f"{'cpu ' + name:28}eager {eager:.0f} ms, tilewright {ours:.0f} ms, {eager / ours:.2f}x")


ON_GPU = {"programs": tile_programs, "gated": gated, "mma_sync": mma_sync, "host_time": host_time}
ANYWHERE = {"build": build, "depth": depth, "cpu_gemm": cpu_gemm, "cpu_models": cpu_models}


def main():
    figures = ON_GPU | ANYWHERE
    parser = argparse.ArgumentParser(
        description=__doc__,
        epilog="\n".join(f"{name:12}{figure.__doc__}" for name, figure in figures.items()),
        formatter_class=argparse.RawDescriptionHelpFormatter,
    )
    parser.add_argument("names", nargs="*", metavar="FIGURE")
    possible = figures if HAS_GPU else ANYWHERE
    names = parser.parse_args().names or list(possible)
    for name in names:
        if name not in possible:
            parser.error(f"{name} needs a GPU" if name in figures else f"the figures are {', '.join(figures)}")
    machine = torch.cuda.get_device_name() if HAS_GPU else "no GPU"
    print(f"Tilewright {tw.__version__}, torch {torch.__version__}, {machine}")
    for name in names:
        sys.stdout.flush()
        figures[name]()


if __name__ == "__main__":
    main()
