"""Times the cost model's first few choices, on tensors of their own."""

import logging
import math
from collections.abc import Callable, Hashable, Mapping, Sequence
from contextlib import nullcontext
from functools import partial

import torch
from torch import Tensor

from tilewright.compiler.kernel import JITKernel
from tilewright.compiler.tuning.timing import do_bench
from tilewright.errors import TilewrightError
from tilewright.executor.executable import Block
from tilewright.graph.codegen.build import build_all
from tilewright.graph.codegen.steps import Launch
from tilewright.kernels.core.device import Machine
from tilewright.kernels.core.launch import KernelSpec
from tilewright.runtime.cuda_graph import CudaGraph

log = logging.getLogger("tilewright")
AGREEMENT = 0.02
CLEAR_WIN = 0.98  # A later choice must take less than this share of the time, so that noise rarely changes the plan.


class Tuner:
    """Called with several ways to do one piece of work, it gives the number of the fastest that is right."""

    def __init__(self, machine: Machine) -> None:
        self._machine = machine
        self._chosen: dict[Hashable, int] = {}

    def __call__(self, trials: Sequence[Sequence[Launch]]) -> int:
        key = tuple((step.spec, *(view.shape for view in step.views)) for step in trials[0])
        if key not in self._chosen:
            self._chosen[key] = self._fastest(trials)
        return self._chosen[key]

    def _fastest(self, trials: Sequence[Sequence[Launch]]) -> int:
        kernels = build_all((step.spec for trial in trials for step in trial), self._machine.target, skip_failures=True)
        shared = set.intersection(*({view.block for step in trial for view in step.views} for trial in trials))
        expected, best, least = None, 0, math.inf
        for number, trial in enumerate(trials):
            if any(step.spec not in kernels for step in trial):
                continue
            try:
                found, milliseconds = self._try(trial, kernels, shared)
            except TilewrightError as error:
                log.info("a tuning candidate was skipped: %s", error)
                continue
            expected = expected or found
            if not all(_agree(found[block], expected[block]) for block in shared):
                log.warning("a tuning candidate for %s was skipped, because its result differs", trial[0].operators)
            elif milliseconds < least * CLEAR_WIN:
                best, least = number, milliseconds
        return best

    def _try(
        self, trial: Sequence[Launch], kernels: Mapping[KernelSpec, JITKernel], shared: set[Block]
    ) -> tuple[dict[Block, Tensor], float]:
        dtypes = {view.block: view.dtype for step in trial for view in step.views}
        memory = {block: _sample(block, dtype, self._machine.device) for block, dtype in dtypes.items()}
        launches = [partial(kernels[step.spec], *step.arguments_in(memory)) for step in trial]

        def run() -> None:
            for launch in launches:
                launch()

        run()
        return {block: memory[block] for block in shared}, self._time(run)

    def _time(self, run: Callable[[], None]) -> float:
        device = self._machine.device
        with torch.cuda.device(device) if device.type == "cuda" else nullcontext():
            timed = CudaGraph([run], device.index) if device.type == "cuda" else run
            milliseconds = do_bench(timed, warmup=2, rep=10, return_mode="median", device=device.type)
        assert isinstance(milliseconds, float)
        return milliseconds


def _sample(block: Block, dtype: torch.dtype, device: torch.device) -> Tensor:
    """The same contents for every trial, drawn without touching PyTorch's own generator."""
    tensor = torch.ones(block.bytes // dtype.itemsize, dtype=dtype, device=device)
    if dtype.is_floating_point:
        tensor.uniform_(-0.5, 1, generator=torch.Generator(device).manual_seed(block.bytes % 2**31))
    elif dtype == torch.int64:  # A scatter's result repeats only if its indices do not.
        tensor.cumsum_(0)
    return tensor


def _agree(found: Tensor, expected: Tensor) -> bool:
    found, expected = (each.float().nan_to_num(0, 0, 0) for each in (found, expected))
    return bool((found - expected).norm() <= AGREEMENT * expected.norm())
