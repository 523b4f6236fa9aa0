"""Times and checks a kernel, on inputs made from its signature."""

import inspect
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import Any, Protocol

import torch

from tilewright.compiler.tuning.comparison import as_list, assert_outputs_close
from tilewright.compiler.tuning.supply import TensorSupplyType, copies, make_inputs
from tilewright.compiler.tuning.timing import do_bench
from tilewright.ir.program import Program
from tilewright.runtime.launcher import DeviceKind, Launcher, written_by


class _Kernel(Protocol):
    """What the profiler needs of a `JITKernel`."""

    program: Program
    out_idx: list[int]

    @property
    def device_kind(self) -> DeviceKind: ...

    def __call__(self, *arguments: Any) -> Any: ...

    def _launcher(self, kind: DeviceKind, poison: bool = False) -> Launcher: ...


class Profiler:
    def __init__(self, kernel: _Kernel, supply_type: TensorSupplyType = TensorSupplyType.Auto) -> None:
        self.kernel, self.supply_type = kernel, supply_type

    @property
    def func(self) -> _Kernel:
        return self.kernel

    def __call__(self, *arguments: Any) -> Any:
        return self.kernel(*arguments)

    def _get_inputs(self, given: Sequence[Any] | None = None, known: Mapping[str, Any] | None = None) -> list[Any]:
        if given is not None:
            return list(given)
        kernel = self.kernel
        return make_inputs(kernel.program, kernel.out_idx, self.supply_type, kernel.device_kind, known or {})

    def outputs(self, inputs: Sequence[Any], reference: Callable[..., Any] | None = None) -> list[Any]:
        """What the kernel, or `reference`, returns for copies of `inputs`; or else the copies that are written."""
        kernel, own = self.kernel, copies(inputs)
        function = reference or kernel._launcher(kernel.device_kind, poison=True).call
        returned, written = as_list(with_inputs(function, own)()), written_by(kernel.program)
        params = [param for index, param in enumerate(kernel.program.params) if index not in kernel.out_idx]
        return returned or [value for param, value in zip(params, own, strict=True) if param in written]

    def run_once(self, func: Callable[..., Any] | None = None) -> Any:
        return with_inputs(func or self.kernel, self._get_inputs())()

    def do_bench(
        self,
        func: Callable[..., Any] | None = None,
        warmup: float = 25,
        rep: float = 100,
        n_warmup: int = 0,
        n_repeat: int = 0,
        input_tensors: Sequence[Any] | None = None,
        backend: str = "event",
        quantiles: Sequence[float] | None = None,
        return_mode: str = "mean",
        dynamic_symbolic_constraints: Mapping[str, int] | None = None,
    ) -> Any:
        """The milliseconds that the kernel takes, or `func`, which is given the inputs unless it takes none."""
        function = self.kernel if func is None else func
        inputs = [] if _takes_nothing(function) else self._get_inputs(input_tensors, dynamic_symbolic_constraints)
        devices = (value.device.type for value in inputs if isinstance(value, torch.Tensor))
        return do_bench(
            partial(function, *inputs),
            warmup,
            rep,
            n_warmup,
            n_repeat,
            quantiles,
            backend=backend,
            return_mode=return_mode,
            device=next(devices, None if func else self.kernel.device_kind),
        )

    def assert_allclose(
        self,
        reference_program: Callable[..., Any],
        input_tensors: Sequence[Any] | None = None,
        atol: float = 1e-2,
        rtol: float = 1e-2,
        max_mismatched_ratio: float = 0.01,
    ) -> None:
        """Compares the outputs with `reference_program(*inputs)`. What returns nothing is judged by what it writes."""
        inputs = self._get_inputs(input_tensors)
        got, wanted = self.outputs(inputs), self.outputs(inputs, reference_program)
        assert_outputs_close(got, wanted, atol=atol, rtol=rtol, max_mismatched_ratio=max_mismatched_ratio)

    def assert_consistent(self, repeat: int = 10) -> None:
        """Checks that the same inputs give the same outputs every time, which they may not after a race."""
        inputs = self._get_inputs()
        first = self.outputs(inputs)
        for _ in range(repeat):
            assert_outputs_close(self.outputs(inputs), first, rtol=1e-5, atol=1e-8, max_mismatched_ratio=0)


def with_inputs(function: Callable[..., Any], inputs: Sequence[Any]) -> Callable[[], Any]:
    return function if _takes_nothing(function) else partial(function, *inputs)


def _takes_nothing(function: Callable[..., Any]) -> bool:
    """Whether `function` is a closure: one whose parameters, if it has any, all have values already."""
    try:
        parameters = inspect.signature(function).parameters.values()
    except ValueError:  # PyTorch's built-in functions have no signatures.
        return False
    return all(each.default is not each.empty or each.kind is each.VAR_KEYWORD for each in parameters)
