"""Builds a plan's kernels side by side, behind a progress bar.

Programs are traced here, so a kernel spec may hold any callable. Threads then hand them to the workers.
"""

from collections.abc import Iterable, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor, as_completed
from contextlib import ExitStack, closing, suppress
from dataclasses import replace
from functools import partial

from rich.console import Console
from rich.progress import track

from tilewright.compiler.kernel import JITKernel
from tilewright.compiler.targets import Target
from tilewright.compiler.workers import pool
from tilewright.errors import TilewrightError
from tilewright.kernels.core.launch import KernelSpec, build, is_built


class Builder:
    """Builds about `count` kernels side by side, and keeps them alive. Closing it drops those that have not begun."""

    def __init__(self, target: Target, count: int) -> None:
        self._target, self._stack = target, ExitStack()
        self._stack.enter_context(pool.building(count))
        self._threads = ThreadPoolExecutor(_thread_count(target, count))
        self._jobs: dict[KernelSpec, Future[JITKernel]] = {}

    def start(self, spec: KernelSpec) -> None:
        if spec not in self._jobs:
            traced = spec.program() if self._target.kind == "cuda" and not is_built(spec, self._target) else None
            self._jobs[spec] = self._threads.submit(build, replace(spec, traced=traced), self._target)

    def finish(self, specs: Sequence[KernelSpec], *, skip_failures: bool) -> dict[KernelSpec, JITKernel]:
        """Builds these too, and gives all that were started."""
        console = Console(stderr=True)
        is_shown = console.is_terminal or console.is_jupyter
        progress = partial(track, auto_refresh=False, console=console, transient=True, disable=not is_shown)
        return dict(progress(self._outcomes(specs, skip_failures), "Building kernels", len({*specs, *self._jobs})))

    def _outcomes(self, specs: Sequence[KernelSpec], skip_failures: bool) -> Iterator[tuple[KernelSpec, JITKernel]]:
        skipping = suppress(*[TilewrightError] * skip_failures)
        for spec in specs:
            with skipping:
                self.start(spec)
        by_job = {job: spec for spec, job in self._jobs.items()}
        for job in as_completed(by_job):
            with skipping:
                yield by_job[job], job.result()

    def close(self) -> None:
        with self._stack:
            self._threads.shutdown(cancel_futures=True)


def build_all(
    specs: Iterable[KernelSpec], target: Target, *, skip_failures: bool = False
) -> dict[KernelSpec, JITKernel]:
    if not (distinct := list(dict.fromkeys(specs))):
        return {}
    with closing(Builder(target, sum(not is_built(spec, target) for spec in distinct))) as builder:
        return builder.finish(distinct, skip_failures=skip_failures)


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
