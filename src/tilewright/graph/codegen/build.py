"""Builds a plan's kernels side by side, behind a progress bar.

Tracing and lowering are Python, so threads take turns at them. When there is much to build, forked processes therefore
fill the disk cache and send back the programs. Whatever they leave undone is built here.
"""

import pickle
import sys
from collections.abc import Generator, Iterable, Sequence
from concurrent.futures import ThreadPoolExecutor, as_completed
from contextlib import closing, suppress
from dataclasses import replace
from functools import partial

from rich.console import Console
from rich.progress import track

from tilewright.compiler.kernel import JITKernel, worker_count
from tilewright.compiler.targets import Target
from tilewright.compiler.workers.forks import forked
from tilewright.errors import TilewrightError
from tilewright.ir.pickling import pickled
from tilewright.kernels.core.launch import KernelSpec, build, is_built
from tilewright.runtime import cache, nvrtc

FEWEST_PROCESSES, MOST_PROCESSES = 4, 32


def build_all(
    specs: Iterable[KernelSpec], target: Target, *, skip_failures: bool = False
) -> dict[KernelSpec, JITKernel]:
    distinct, console = list(dict.fromkeys(specs)), Console(stderr=True)
    is_shown = console.is_terminal or console.is_jupyter
    progress = partial(track, auto_refresh=False, console=console, transient=True, disable=not is_shown)
    with closing(_outcomes(distinct, target, skip_failures)) as outcomes:
        built = progress(outcomes, "Building kernels", len(distinct))
        return {spec: kernel for spec, kernel in built if kernel is not None}


def _kernel(spec: KernelSpec, target: Target, skip_failures: bool) -> JITKernel | None:
    with suppress(*[TilewrightError] * skip_failures):
        return build(spec, target)
    return None


def _program(spec: KernelSpec, target: Target) -> bytes:
    """The recipe's program, once its kernel is in the disk cache. If it fails, that happens again in the caller."""
    kernel = _kernel(spec, target, skip_failures=True)
    return pickled(kernel and kernel.prim_func)


def _outcomes(
    specs: Sequence[KernelSpec], target: Target, skip_failures: bool
) -> Generator[tuple[KernelSpec, JITKernel | None], None, None]:
    left = dict.fromkeys(specs)
    new = [spec for spec in specs if not is_built(spec, target)]
    processes = min(worker_count(), len(new), MOST_PROCESSES)
    if processes >= FEWEST_PROCESSES and target.kind == "cuda" and sys.platform == "linux" and cache.is_cache_enabled():
        nvrtc.version()  # Loaded once, for all.
        with closing(forked([partial(_program, spec, target) for spec in new], processes)) as finished:
            for number, program in finished:
                del left[spec := new[number]]
                yield spec, _kernel(replace(spec, traced=pickle.loads(program)), target, skip_failures)
    with ThreadPoolExecutor(worker_count()) as pool:
        jobs = {pool.submit(_kernel, spec, target, skip_failures): spec for spec in left}
        try:
            yield from ((jobs[job], job.result()) for job in as_completed(jobs))
        finally:
            pool.shutdown(cancel_futures=True)
