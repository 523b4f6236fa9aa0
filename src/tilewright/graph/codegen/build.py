"""Builds a plan's kernels side by side, behind a progress bar.

Programs are traced here, so a kernel spec may hold any callable. Threads then take them through the disk cache, and
hand what it lacks to the workers.
"""

from collections.abc import Generator, Iterable, Sequence
from concurrent.futures import ThreadPoolExecutor, as_completed
from contextlib import closing, suppress
from dataclasses import replace
from functools import partial

from rich.console import Console
from rich.progress import track

from tilewright.compiler.kernel import JITKernel
from tilewright.compiler.targets import Target
from tilewright.compiler.workers import pool
from tilewright.errors import TilewrightError
from tilewright.kernels.core.launch import KernelSpec, build, is_built


def build_all(
    specs: Iterable[KernelSpec], target: Target, *, skip_failures: bool = False
) -> dict[KernelSpec, JITKernel]:
    if not (distinct := list(dict.fromkeys(specs))):
        return {}
    console = Console(stderr=True)
    is_shown = console.is_terminal or console.is_jupyter
    progress = partial(track, auto_refresh=False, console=console, transient=True, disable=not is_shown)
    with closing(_outcomes(distinct, target, skip_failures)) as outcomes:
        return dict(progress(outcomes, "Building kernels", len(distinct)))


def build_variants(wanted: Sequence[tuple[JITKernel, frozenset[int]]], target: Target) -> list[bool]:
    """Each is a kernel and its irregular arguments. Says of each whether it could be built."""

    def succeeds(kernel: JITKernel, irregular: frozenset[int]) -> bool:
        with suppress(TilewrightError):
            return kernel._builds.executable(target, irregular) is not None
        return False

    if not (count := sum(bool(irregular) for _, irregular in wanted)):
        return [True] * len(wanted)
    with pool.building(count), ThreadPoolExecutor(_thread_count(target, count)) as threads:
        return list(threads.map(succeeds, *zip(*wanted, strict=True)))


def _thread_count(target: Target, jobs: int) -> int:
    """A thread that waits for a worker has its next job ready, so no worker waits for the GIL."""
    return pool.worker_count() * (2 if target.kind == "cuda" and pool.is_worth_workers(jobs) else 1)


def _outcomes(
    specs: Sequence[KernelSpec], target: Target, skip_failures: bool
) -> Generator[tuple[KernelSpec, JITKernel], None, None]:
    new = {spec for spec in specs if not is_built(spec, target)}
    skipping = suppress(*[TilewrightError] * skip_failures)
    with pool.building(len(new)), ThreadPoolExecutor(_thread_count(target, len(new))) as threads:
        try:
            jobs = {}
            for spec in specs:  # One by one, so that the first is soon with a worker.
                with skipping:
                    traced = spec.program() if target.kind == "cuda" and spec in new else None
                    jobs[threads.submit(build, replace(spec, traced=traced), target)] = spec
            for job in as_completed(jobs):
                with skipping:
                    yield jobs[job], job.result()
        finally:
            threads.shutdown(cancel_futures=True)
