"""Builds a plan's kernels side by side, behind a progress bar.

Lowering is Python, so threads take turns at it. When there is much to build, forked processes therefore fill the disk
cache, while this one traces the programs and picks up what they finish. Whatever they leave undone is built here.
"""

import sys
from collections.abc import Generator, Iterable, Sequence
from concurrent.futures import ThreadPoolExecutor, as_completed
from contextlib import closing, suppress
from functools import partial

from rich.console import Console
from rich.progress import track

from tilewright.compiler.kernel import JITKernel, worker_count
from tilewright.compiler.targets import Target
from tilewright.errors import TilewrightError
from tilewright.graph.forks import forked
from tilewright.kernels.launch import Recipe, build
from tilewright.runtime import cache, nvrtc

FEWEST_PROCESSES, MOST_PROCESSES = 4, 32
_built: set[int] = set()  # Hashes of what this process has built.


def build_all(recipes: Iterable[Recipe], target: Target, *, skip_failures: bool = False) -> dict[Recipe, JITKernel]:
    distinct, console = list(dict.fromkeys(recipes)), Console(stderr=True)
    is_shown = console.is_terminal or console.is_jupyter
    progress = partial(track, auto_refresh=False, console=console, transient=True, disable=not is_shown)
    with closing(_outcomes(distinct, target, skip_failures)) as outcomes:
        built = progress(outcomes, "Building kernels", len(distinct))
        kernels = {recipe: kernel for recipe, kernel in built if kernel is not None}
    _built.update(hash((recipe, target)) for recipe in kernels)
    return kernels


def _kernel(recipe: Recipe, target: Target, skip_failures: bool) -> JITKernel | None:
    with suppress(*[TilewrightError] * skip_failures):
        return build(recipe, target)
    return None


def _outcomes(
    recipes: Sequence[Recipe], target: Target, skip_failures: bool
) -> Generator[tuple[Recipe, JITKernel | None], None, None]:
    left = dict.fromkeys(recipes)
    new = [recipe for recipe in recipes if hash((recipe, target)) not in _built]
    processes = min(worker_count(), len(new), MOST_PROCESSES)
    if processes >= FEWEST_PROCESSES and target.kind == "cuda" and sys.platform == "linux" and cache.is_cache_enabled():
        nvrtc.version()  # Loaded once, for all.
        with forked([partial(_kernel, recipe, target, True) for recipe in new], processes) as finished:
            for recipe in new:
                with suppress(TilewrightError):
                    recipe.program()
            for recipe in map(new.__getitem__, finished):
                del left[recipe]
                yield recipe, _kernel(recipe, target, skip_failures)
    with ThreadPoolExecutor(worker_count()) as pool:
        jobs = {pool.submit(_kernel, recipe, target, skip_failures): recipe for recipe in left}
        try:
            yield from ((jobs[job], job.result()) for job in as_completed(jobs))
        finally:
            pool.shutdown(cancel_futures=True)
