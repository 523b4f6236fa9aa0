"""Writes the CUDA and the launch list of benchmark cases, as planned for an H100: dump_cuda.py FOLDER [WORD...]

It prints the names of all cases, and generates those that have a WORD in their names and are not in FOLDER yet.
`compare_cuda.py` runs each commit's own copy of this file, so a change to the internals named below updates it here.

Models go through the public API on target "sim", whose executables are replaced by ones that only note each launch.
So nothing is compiled or computed, and the weights are memory that is never touched.
"""

import gc
import hashlib
import json
import re
import runpy
import sys
import time
import traceback
import warnings
from collections.abc import Callable
from contextlib import redirect_stdout
from dataclasses import fields, is_dataclass
from functools import partial
from pathlib import Path

import torch
from torch import Tensor, nn

import tilewright as tw
from tilewright.compiler import modules
from tilewright.compiler.builds import Builds
from tilewright.ir import host
from tilewright.ir.expr import Expr, Var

LAUNCH_FIELDS = ("blocks", "threads", "shared_bytes", "cluster", "persistent", "dependent", "constants")
ROOT = Path(tw.__file__).parents[2]
HOPPER, AMPERE = "sim -arch=sm_90a", "sim -arch=sm_80"
LOWERING = ("ir", "layouts", "passes", "backends", "compiler")  # The folders that turn tile IR into CUDA.
MOST_ZEROED = 1 << 16
ON_AMPERE = ("attention", "gemm", "gemm_int4", "rms_norm")


class Recording:
    """The distinct kernels of a case, and its launches as (kernel, scalar arguments)."""

    def __init__(self) -> None:
        self.kernels: dict[str, int] = {}
        self.launches: list[tuple[int, list[float]]] = []
        self._numbers: dict[tuple[object, ...], int] = {}

    def kernel(self, builds: Builds, *variant: object) -> int:
        if (key := (builds, *variant)) not in self._numbers:
            self._numbers[key] = self.kernels.setdefault(described(builds.module(*variant)), len(self.kernels))
        return self._numbers[key]

    def launch(self, builds: Builds, variant: tuple[object, ...], *values: object) -> None:
        pairs = zip(builds.program.arguments, values, strict=True)
        self.launches.append((self.kernel(builds, *variant), [value for name, value in pairs if isinstance(name, Var)]))


recording = Recording()


def without_defaults(record: object) -> object:
    """So that a new field of a tensor map does not make every kernel differ."""
    if isinstance(record, Expr):
        return host.text(record)
    if isinstance(record, tuple):
        return tuple(map(without_defaults, record))
    if not is_dataclass(record):
        return record
    values = ((each, getattr(record, each.name)) for each in fields(record))
    return {each.name: without_defaults(x) if isinstance(x, tuple) else x for each, x in values if x != each.default}


def described(module) -> str:
    """The source without the positions that assertions print, and how each of its kernels is launched."""
    lines = [re.sub(r'[^\s"]+\.py:\d+', "FILE:LINE", module.source)]
    for launch in module.launches:
        lines += [f"launch.parameter: {without_defaults(each)}" for each in launch.parameters]
        lines += [f"launch.{name}: {without_defaults(getattr(launch, name))}" for name in LAUNCH_FIELDS]
    return "\n".join(lines)


def unfilled(tensor: Tensor) -> Tensor:
    """A meta tensor on the CPU. A small one is zeroed, in case Python reads it."""
    made = torch.empty_like(tensor, device="cpu")
    return made.zero_() if made.numel() <= MOST_ZEROED else made


def workload(name: str, *, dynamic: bool = False) -> None:
    import workloads

    module, inputs = workloads.build(name, device="meta")
    module, inputs = module._apply(unfilled), tuple(map(unfilled, inputs))
    (tw.accelerate(module, target=HOPPER) if dynamic else tw.compile_model(module, inputs, target=HOPPER))(*inputs)


def llama(batch: int, prompt: int, weights: str | None = None, **config: int) -> None:
    """Prefill and a decoding step through `generate()`, in the chunks that a GPU takes."""
    from transformers import AutoModelForCausalLM, LlamaConfig

    from tilewright.integrations.transformers.decoder import CHUNK_TOKENS

    CHUNK_TOKENS["cpu"] = CHUNK_TOKENS["cuda"]
    with torch.device("meta"):
        model: nn.Module = AutoModelForCausalLM.from_config(LlamaConfig(**config), dtype=torch.float16)
    model._apply(lambda x: unfilled(x).zero_() if weights else unfilled(x)).eval()
    model.generation_config.eos_token_id = None
    tw.accelerate(model, target=HOPPER, weights=weights)
    tokens = torch.ones(batch, prompt, dtype=torch.int64)
    model.generate(tokens, attention_mask=tokens, max_new_tokens=2, do_sample=False, pad_token_id=0)


def tile_program(make: Callable[[], tw.JITKernel]) -> None:
    kernel = make()
    recording.kernel(kernel._builds, kernel._target)


def example(path: Path, target: str) -> None:
    names = runpy.run_path(str(path))
    tile_program(lambda: names["make"].with_options(target=target)(**names["FULL"]))


def cases() -> dict[str, Callable[[], None]]:
    import programs
    import workloads

    small = {"num_hidden_layers": 1, "hidden_size": 1024, "intermediate_size": 2816, "num_attention_heads": 8}
    small |= {"num_key_value_heads": 2, "vocab_size": 4096}
    examples = [path for path in sorted(ROOT.glob("examples/*.py")) if "\ndef make(" in path.read_text("utf-8")]
    return {
        **{f"ops/{name}": partial(workload, name) for name in workloads.OPS},
        **{f"programs/{name}": partial(tile_program, make) for name, make in programs.PROGRAMS.items()},
        **{f"examples/{path.stem}": partial(example, path, HOPPER) for path in examples},
        **{f"sm_80/{path.stem}": partial(example, path, AMPERE) for path in examples if path.stem in ON_AMPERE},
        **{f"models/{name}": partial(workload, name) for name in workloads.MODELS},
        "models/sd15_unet_dynamic": partial(workload, "sd15_unet_640x384", dynamic=True),
        "generate/llama7b": partial(llama, 1, 2000, num_hidden_layers=2),
        "generate/small_int4": partial(llama, 1, 16, "int4", **small),
        "generate/small_int8_batch4": partial(llama, 4, 16, "int8", **small),
    }


def lowering_digest() -> str:
    files = sorted(path for name in LOWERING for path in (ROOT / "src/tilewright" / name).rglob("*.*"))
    return hashlib.sha256(
        b"".join(path.read_bytes() for path in files if path.suffix in (".py", ".h", ".cuh"))
    ).hexdigest()


def main() -> None:
    global recording
    gc.disable()  # Nearly all that a case makes lives as long as it does, so one pass after each is enough.
    sys.path += [str(ROOT / "benchmarks"), str(ROOT / "examples")]
    known = cases()
    print("\n".join(known))
    folder, *words = sys.argv[1:]
    Builds.executable = lambda builds, *variant: lambda *values: recording.launch(builds, variant, *values)
    modules._COMPILER = lowering_digest()  # So that a change to graph/ or kernels/ lowers only the programs it changes.
    warnings.filterwarnings("error", ".*in PyTorch")
    for name in known:
        path = Path(folder, f"{name}.json")
        if path.exists() or (words and not any(word in name for word in words)):
            continue
        gc.collect(0)
        recording, started = Recording(), time.process_time()
        try:
            with torch.no_grad(), redirect_stdout(sys.stderr):
                known[name]()
        except Exception:  # One case's failure must not cost the others.
            traceback.print_exc(limit=-4)
            continue
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(json.dumps({"kernels": list(recording.kernels), "launches": recording.launches}), "utf-8")
        print(f"  {name}: {len(recording.kernels)} kernels in {time.process_time() - started:.1f} s", file=sys.stderr)


if __name__ == "__main__":
    main()
