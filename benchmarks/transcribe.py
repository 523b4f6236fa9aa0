"""Times Whisper large-v3's architecture, with random weights, on windows of 30 seconds.

python benchmarks/transcribe.py [--batches 1 8] [--tokens 100] [--with static tilewright eager] [--layers N] [--json F]

A time covers the encoder and every step of generate(), with the host's share. `static` is transformers' own fast path:
a static cache, Inductor and CUDA graphs. Each contender has a process, so they compile together and are timed in turn.
"""

import argparse
import json
import multiprocessing
import statistics
import time
import warnings
from contextlib import suppress
from functools import partial
from pathlib import Path
from threading import BrokenBarrierError

import torch
import transformers
import yardstick

import tilewright as tw

CONTENDERS = {
    "eager": lambda model: model.generate,
    "static": lambda model: partial(model.generate, cache_implementation="static"),
    "tilewright": lambda model: tw.accelerate(model).generate,
}
WARM_UPS, REPEATS = 2, 5


def random_whisper(layers):
    sizes = {"layers": layers, "attention_heads": 20, "ffn_dim": 5120}
    halves = {f"{half}_{name}": size for half in ("encoder", "decoder") for name, size in sizes.items()}
    config = transformers.WhisperConfig(vocab_size=51866, num_mel_bins=128, d_model=1280, **halves)
    torch.manual_seed(0)
    with torch.device("cuda"):
        model = transformers.AutoModelForSpeechSeq2Seq.from_config(config, dtype=torch.float16).eval()
    # The published model suppresses 88 tokens. With the end among them, every contender takes the same steps.
    model.generation_config.suppress_tokens = [*range(1, 88), config.eos_token_id]
    return model


def seconds(work):
    torch.cuda.synchronize()
    start = time.perf_counter()
    work()
    torch.cuda.synchronize()
    return time.perf_counter() - start


def measure(contender, args, all_compiled, rows):
    transformers.logging.set_verbosity_error()
    try:
        generate, ready = CONTENDERS[contender](random_whisper(args.layers)), {}
        for batch in args.batches:
            features = torch.randn(batch, 128, 3000, device="cuda", dtype=torch.float16)
            work = partial(generate, features, max_new_tokens=args.tokens)
            with warnings.catch_warnings(record=True) as caught:
                warnings.simplefilter("always")
                first_call = seconds(work)
            fallbacks = sorted({str(each.message)[:200] for each in caught if "in PyTorch" in str(each.message)})
            steps = [work().shape[1] for _ in range(WARM_UPS)][-1]
            ready[batch] = work, {"tokens": steps, "first_call_s": round(first_call, 1), "fallbacks": fallbacks}
            print(f"{contender} is ready for a batch of {batch} after {first_call:.0f} s", flush=True)
    finally:
        with suppress(BrokenBarrierError):
            all_compiled.wait(max(args.wait - (time.time() - args.start), 0))
    with yardstick.alone():
        for batch, (work, facts) in ready.items():
            milliseconds = round(1e3 * statistics.median(seconds(work) for _ in range(REPEATS)), 1)
            print(f"{contender} takes {milliseconds} ms for a batch of {batch}", flush=True)
            rows.put((torch.cuda.get_device_name().split()[1], batch, contender, {"ms": milliseconds, **facts}))


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--batches", nargs="+", type=int, default=[1])
    parser.add_argument("--tokens", type=int, default=100, help="about what 30 seconds of speech come to")
    parser.add_argument("--layers", type=int, default=32)
    parser.add_argument("--with", dest="contenders", nargs="+", choices=CONTENDERS, default=["static", "tilewright"])
    parser.add_argument("--json", type=Path, help="append one line for each batch size to this file")
    parser.add_argument("--wait", type=float, default=600, help="seconds after which nobody waits for a slow compiler")
    args, context = parser.parse_args(), multiprocessing.get_context("spawn")
    args.start = time.time()
    barrier, rows, results = context.Barrier(len(args.contenders)), context.SimpleQueue(), {}
    processes = [context.Process(target=measure, args=(each, args, barrier, rows)) for each in args.contenders]
    for process in processes:
        process.start()
    for process in processes:
        process.join()
    while not rows.empty():
        gpu, batch, contender, facts = rows.get()
        results.setdefault((gpu, batch), {})[contender] = facts
    for (gpu, batch), found in results.items():
        row = {"workload": "whisper_large_v3", "gpu": gpu, "layers": args.layers, "batch": batch, "results": found}
        if {"static", "tilewright"} <= found.keys():
            row["speedup"] = round(found["static"]["ms"] / found["tilewright"]["ms"], 2)
        print(line := json.dumps(row), flush=True)
        if args.json:
            with args.json.open("a") as out:
                print(line, file=out)


if __name__ == "__main__":
    main()
