"""The autotuner's search: build every candidate, check what it computes, time it, and keep the fastest."""

import json
import logging
import platform
import threading
from collections.abc import Callable, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import AbstractContextManager, closing, nullcontext
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import torch

from tilewright.compiler.kernel import JITKernel, KernelParam
from tilewright.compiler.targets import Target
from tilewright.compiler.tuning.comparison import assert_outputs_close
from tilewright.compiler.tuning.profiler import with_inputs
from tilewright.compiler.tuning.rehearsal import Rehearsal
from tilewright.compiler.tuning.supply import TensorSupplyType, copies, make_inputs
from tilewright.compiler.tuning.timing import do_bench
from tilewright.compiler.workers import pool
from tilewright.errors import ArgumentError, TilewrightError, also
from tilewright.language import PrimFunc
from tilewright.runtime import cache

log = logging.getLogger("tilewright")


@dataclass(frozen=True)
class Settings:
    """How candidates are checked and timed. `warmup` and `rep` are in milliseconds, and `timeout` in seconds."""

    warmup: float = 25
    rep: float = 100
    timeout: float = 100
    supply_type: TensorSupplyType = TensorSupplyType.Auto
    ref_prog: Callable[..., Any] | None = None
    supply_prog: Callable[[list[KernelParam]], Sequence[Any]] | None = None
    rtol: float = 1e-2
    atol: float = 1e-2
    max_mismatched_ratio: float | None = None
    skip_check: bool = False
    manual_check_prog: Callable[[list[Any], list[Any]], object] | None = None
    cache_input_tensors: bool = False  # Changes nothing: candidates with one signature always get the same values.
    early_stop: bool = False
    early_stop_factor: float = 2.0
    backend: str = "event"

    def __post_init__(self) -> None:
        if self.early_stop_factor < 1:
            raise also(ArgumentError, ValueError)(f"early_stop_factor must be at least 1, not {self.early_stop_factor}")


@dataclass(frozen=True)
class AutotuneResult:
    """The winner, with times in milliseconds. `skipped` pairs each configuration that failed with the reason."""

    kernel: JITKernel
    config: dict[str, Any]
    latency: float
    ref_latency: float | None
    skipped: list[tuple[dict[str, Any], str]]

    @property
    def func(self) -> PrimFunc:
        return self.kernel.prim_func

    @property
    def libcode(self) -> str:
        return self.kernel.get_kernel_source()


@dataclass(frozen=True)
class CandidateSpec:
    """A program, the options that it is compiled with, and the function that does so."""

    func: PrimFunc
    options: dict[str, Any]
    build: Callable[[], JITKernel]

    def __str__(self) -> str:
        return repr((self.func.script(), self.func.pass_configs, self.func.compile_flags, self.options))


@dataclass(eq=False)
class _Candidate:
    config: dict[str, Any]
    failure: str = ""
    spec: CandidateSpec = field(init=False)
    kernel: JITKernel = field(init=False)
    latency: float = field(init=False)

    def build(self) -> None:
        self.kernel = self.spec.build()


@dataclass
class _Problem:
    """The inputs of the candidates that have one signature. `answers` groups them by what they computed."""

    inputs: list[Any]
    wanted: list[Any] | None = None
    answers: list[tuple[list[Any], list[_Candidate]]] = field(default_factory=list)


class Search:
    """`trace(config)` gives a candidate's spec. `inputs` are the caller's, if any, and are only ever copied."""

    def __init__(
        self,
        name: str,
        configs: Sequence[dict[str, Any]],
        trace: Callable[[dict[str, Any]], CandidateSpec],
        target: Target,
        settings: Settings,
        inputs: Sequence[Any] | None = None,
    ) -> None:
        self.name, self.trace, self.settings, self.inputs = name, trace, settings, inputs
        self.candidates = [_Candidate(dict(config)) for config in configs]
        self.problems: dict[str, _Problem] = {}
        devices = (value.device for value in inputs or () if isinstance(value, torch.Tensor))
        device = next(devices, None)
        self.target = target.resolve(device)
        self.on_gpu = self.target.kind == "cuda"
        self.gpu = None
        if self.on_gpu:
            self.gpu = device.index if device is not None and device.type == "cuda" else torch.cuda.current_device()

    @property
    def alive(self) -> list[_Candidate]:
        return [candidate for candidate in self.candidates if not candidate.failure]

    def run(self) -> AutotuneResult:
        for candidate in self.candidates:
            self.attempt(candidate, lambda each: setattr(each, "spec", self.trace(each.config)), "tracing")
        # Drawing inputs must not move the caller's random numbers, or they would depend on what the cache holds.
        with self.on_device(), torch.random.fork_rng([] if self.gpu is None else [self.gpu]):
            decision = cache.cached(key := self.key(), self.decide)
            if not self.is_still_right(self.candidates[json.loads(decision)[0]]):
                cache.store(key, decision := self.decide())
        winner, latency, ref_latency, failures = json.loads(decision)
        best = self.candidates[winner]
        best.kernel.config, best.kernel.latency, best.kernel.ref_latency = best.config, latency, ref_latency
        skipped = [(each.config, why) for each, why in zip(self.candidates, failures, strict=True) if why]
        return AutotuneResult(best.kernel, best.config, latency, ref_latency, skipped)

    def is_still_right(self, winner: _Candidate) -> bool:
        """One that comes from the disk is checked again, since no key can hold all that the reference reads."""
        if not hasattr(winner, "kernel"):
            winner.build()
            if self.settings.ref_prog:
                self.attempt(winner, self.check, "running")
        return not winner.failure

    def key(self) -> list[str]:
        """All that the outcome depends on, apart from the inputs' values."""
        machine = (
            torch.cuda.get_device_name(self.gpu) if self.on_gpu else f"{platform.node()} {torch.get_num_threads()}"
        )
        specs = [each.failure or str(each.spec) for each in self.candidates]
        given = [_description(value) for value in (*vars(self.settings).values(), *(self.inputs or ()))]
        return ["autotune", cache.package_digest(), machine, str(self.target), *specs, *given]

    def decide(self) -> bytes:
        from rich.console import Console  # Imported on first use, for the sake of start-up time.
        from rich.progress import Progress

        console = Console(stderr=True)
        with Progress(console=console, transient=True, disable=not (console.is_terminal or console.is_jupyter)) as bar:
            # Every build ends before any timing starts, since they would compete for the CPU.
            with pool.building(len(self.alive)), ThreadPoolExecutor(pool.worker_count()) as threads:
                builds = threads.map(partial(self.attempt, step=_Candidate.build, doing="building"), self.alive)
                list(bar.track(builds, len(self.alive), description=f"Building {self.name}"))
            with closing(Rehearsal(self.settings.timeout, self.gpu)) as rehearsal:
                for candidate in bar.track(self.alive, description=f"Checking {self.name}"):
                    inputs = self.prepare(candidate.kernel).inputs
                    if reason := rehearsal.failure(candidate.kernel, candidate.spec.options, inputs):
                        self.skip(candidate, f"running failed: {reason}")
            for candidate in bar.track(self.alive, description=f"Timing {self.name}"):
                self.attempt(candidate, self.measure, "running")
        self.outvote()
        if not self.alive:
            reasons = "".join(f"\n  {each.config}: {each.failure}" for each in self.candidates[:10])
            raise TilewrightError(f"none of the {len(self.candidates)} candidates for `{self.name}` works:{reasons}")
        best, reference = min(self.alive, key=lambda each: each.latency), self.settings.ref_prog
        ref_latency = reference and self.time(with_inputs(reference, copies(self.prepare(best.kernel).inputs)))
        failures = [each.failure for each in self.candidates]
        return json.dumps([self.candidates.index(best), best.latency, ref_latency, failures]).encode()

    def on_device(self) -> AbstractContextManager[object]:
        return torch.cuda.device(self.gpu) if self.on_gpu else nullcontext()

    def attempt(self, candidate: _Candidate, step: Callable[[_Candidate], None], doing: str) -> None:
        """Runs `step` on a thread that is left behind if it overruns. Whatever goes wrong skips the candidate."""
        outcome: Future[None] = Future()

        def work() -> None:
            try:
                with self.on_device():
                    step(candidate)
                outcome.set_result(None)
            except BaseException as error:
                outcome.set_exception(error)

        threading.Thread(target=work, daemon=True).start()
        try:
            outcome.result(self.settings.timeout)
        except Exception as error:
            overran = f"it took more than {self.settings.timeout} s"
            self.skip(candidate, f"{doing} failed: {(str(error) or repr(error)) if outcome.done() else overran}")

    def skip(self, candidate: _Candidate, reason: str) -> None:
        candidate.failure = reason
        log.warning("tuning `%s` skips %s: %s", self.name, candidate.config, reason.splitlines()[0])

    def prepare(self, kernel: JITKernel) -> _Problem:
        """A failure here is not the candidate's: it is the caller's inputs or reference that are at fault."""
        settings = self.settings
        signature = repr([(param.shape, param.dtype) for param in kernel.params])
        if signature not in self.problems:
            if self.inputs is not None:
                inputs = list(self.inputs)
            elif settings.supply_prog:
                wanted = [param for index, param in enumerate(kernel.params) if index not in kernel.out_idx]
                inputs = list(settings.supply_prog(wanted))
            else:
                inputs = make_inputs(kernel.program, kernel.out_idx, settings.supply_type, kernel.device_kind, {})
            problem = self.problems[signature] = _Problem(inputs)
            if settings.ref_prog and not settings.skip_check:
                problem.wanted = kernel.get_profiler().outputs(inputs, settings.ref_prog)
            if self.on_gpu:
                torch.cuda.synchronize()  # Candidates run on another thread, and so on another stream.
        return self.problems[signature]

    def check(self, candidate: _Candidate) -> None:
        """With no reference, it only notes the answer, for `outvote`."""
        if self.settings.skip_check:
            return
        problem = self.prepare(candidate.kernel)
        outputs = candidate.kernel.get_profiler().outputs(problem.inputs)
        if problem.wanted is not None:
            self.compare(outputs, problem.wanted)
        elif group := next((group for answer, group in problem.answers if self.agree(outputs, answer)), None):
            group.append(candidate)
        else:
            problem.answers.append((outputs, [candidate]))

    def measure(self, candidate: _Candidate) -> None:
        self.check(candidate)
        settings, call = self.settings, partial(candidate.kernel, *copies(self.prepare(candidate.kernel).inputs))
        times = [each.latency for each in self.alive if hasattr(each, "latency")]
        if settings.early_stop and times:
            glimpse = self.time(call, _n_warmup=1, _n_repeat=5, return_mode="min")
            if glimpse > settings.early_stop_factor * min(times):
                candidate.latency = glimpse
                return
        candidate.latency = self.time(call)

    def time(self, call: Callable[[], object], return_mode: str = "median", **counts: Any) -> float:
        settings, device = self.settings, "cuda" if self.on_gpu else "cpu"
        options = {"backend": settings.backend, "return_mode": return_mode, "device": device, **counts}
        return float(do_bench(call, settings.warmup, settings.rep, **options))

    def compare(self, got: list[Any], wanted: list[Any]) -> None:
        settings = self.settings
        if settings.manual_check_prog:
            settings.manual_check_prog(got, wanted)
        else:
            ratio = settings.max_mismatched_ratio
            assert_outputs_close(got, wanted, rtol=settings.rtol, atol=settings.atol, max_mismatched_ratio=ratio)

    def agree(self, got: list[Any], wanted: list[Any]) -> bool:
        try:
            self.compare(got, wanted)
            self.compare(wanted, got)
        except AssertionError:
            return False
        return True

    def outvote(self) -> None:
        """With no reference, the answer that most candidates give is taken to be right, or on a tie the first.

        An answer that leaves more elements unwritten than another does cannot win.
        """
        for problem in self.problems.values():
            groups = [[each for each in group if not each.failure] for _, group in problem.answers]
            gaps = [sum(int(each.float().isnan().sum()) for each in answer) for answer, _ in problem.answers]
            ranked = (pair for pair in zip(groups, gaps, strict=True) if pair[0])
            majority, _ = max(ranked, key=lambda pair: (-pair[1], len(pair[0])), default=([], 0))
            for candidate in (each for group in groups if group is not majority for each in group):
                self.skip(candidate, f"its output differs from that of {majority[0].config}")


def _description(value: object) -> str:
    """Text for a setting or an input that is the same in every process."""
    if isinstance(value, torch.Tensor):
        return f"{value.dtype} {value.shape} {value.stride()}"
    if isinstance(value, partial):
        return " ".join(map(_description, (value.func, *value.args, *value.keywords.values())))
    if code := getattr(value, "__code__", None):
        constants = [each for each in code.co_consts if isinstance(each, int | float | str)]
        return f"{code.co_qualname} {code.co_code.hex()} {code.co_names} {constants}"
    return getattr(value, "__qualname__", type(value).__name__) if callable(value) else repr(value)
