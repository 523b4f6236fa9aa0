"""`tw.autotune` and `AutoTuner`: what to search, for a `tw.jit` function and the arguments of a call."""

from __future__ import annotations

import functools
import inspect
from collections.abc import Callable, Hashable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from contextvars import ContextVar
from dataclasses import fields, replace
from typing import Any, Self

import torch

from tilewright.compiler.jit import JITFunction, exact
from tilewright.compiler.kernel import JITKernel
from tilewright.compiler.targets import Target
from tilewright.compiler.torch_op import dispatch_modes, enrol, is_dynamo_tracing, opaque, specialised
from tilewright.compiler.tuning.search import AutotuneResult, CandidateSpec, Search, Settings
from tilewright.compiler.tuning.supply import TensorSupplyType, random_tensor
from tilewright.errors import ArgumentError
from tilewright.language import PrimFunc
from tilewright.runtime.arguments import span
from tilewright.torch_private import disable_current_modes

Config = dict[str, Any]
Configs = Iterable[Config] | Callable[..., Iterable[Config]]
_INPUTS: ContextVar[Sequence[Any] | None] = ContextVar("autotune_inputs", default=None)


@contextmanager
def set_autotune_inputs(*tensors: Any) -> Iterator[None]:
    """Inside this block, candidates run on copies of `tensors`, which may also be given as one list."""
    token = _INPUTS.set(tensors[0] if len(tensors) == 1 and isinstance(tensors[0], list | tuple) else tensors)
    try:
        yield
    finally:
        _INPUTS.reset(token)


class AutoTuner:
    """Tunes a factory of programs, or a `tw.jit` function, over `configs`."""

    def __init__(self, fn: Callable[..., Any], configs: Configs) -> None:
        self.function = fn if isinstance(fn, JITFunction) else JITFunction(fn, {})
        self.configs = configs if callable(configs) else list(configs)
        self.settings = Settings()
        self._variants: dict[Hashable, JITFunction] = {}

    @classmethod
    def from_kernel(cls, kernel: Callable[..., Any], configs: Configs) -> Self:
        return cls(kernel, configs)

    def set_compile_args(self, out_idx: int | Sequence[int] | None = None, **options: Any) -> Self:
        """Takes the options of `tw.jit`."""
        self.function = self.function.with_options(**options, **({} if out_idx is None else {"out_idx": out_idx}))
        self._variants.clear()
        return self

    def set_profile_args(self, **settings: Any) -> Self:
        """Takes the options of `tw.autotune`."""
        known = [each.name for each in fields(Settings)]
        for name in settings.keys() - known:
            raise ArgumentError(f"the autotuner has no option `{name}`", note=f"its options are {', '.join(known)}")
        self.settings = replace(self.settings, **settings)
        return self

    def run(
        self,
        warmup: float | None = None,
        rep: float | None = None,
        timeout: float | None = None,
        use_pipeline: bool = False,
        enable_grouped_compile: bool = False,
        group_compile_size: int = 2,
        benchmark_devices: object = None,
        benchmark_multi_gpu: bool = False,
        early_stop: bool | None = None,
        early_stop_factor: float | None = None,
    ) -> AutotuneResult:
        """The five options after `timeout` are accepted for TileLang's sake, and change nothing."""
        budgets = {"warmup": warmup, "rep": rep, "timeout": timeout}
        budgets |= {"early_stop": early_stop, "early_stop_factor": early_stop_factor}
        self.set_profile_args(**{name: value for name, value in budgets.items() if value is not None})
        return self._search(self._configs((), {}), (), {})

    def _configs(self, args: Sequence[Any], kwargs: Mapping[str, Any]) -> list[Config]:
        name, parameters = self.function.name, self.function.signature.parameters
        configs = list(self._generate(self.configs, args, kwargs) if callable(self.configs) else self.configs)
        if not configs or not all(isinstance(config, Mapping) for config in configs):
            raise ArgumentError(f"the configs of `{name}` must be a list of one or more dicts, not {configs!r:.80}")
        if not any(each.kind is each.VAR_KEYWORD for each in parameters.values()):
            for key in {key for config in configs for key in config} - {*parameters, "pass_configs"}:
                raise ArgumentError(f"a config sets `{key}`, which is not a parameter of `{name}`")
        return configs

    def _generate(self, generator: Callable[..., Any], args: Sequence[Any], kwargs: Mapping[str, Any]) -> Any:
        """Gives `generator` the call's arguments, or if it cannot take them all, those that it names."""
        signature = inspect.signature(generator)
        try:
            signature.bind(*args, **kwargs)
        except TypeError:
            parameters = self.function.signature.parameters
            defaults = {name: each.default for name, each in parameters.items() if each.default is not each.empty}
            named = {**defaults, **dict(zip(parameters, args, strict=False)), **kwargs}
            return generator(**{name: value for name, value in named.items() if name in signature.parameters})
        return generator(*args, **kwargs)

    def _apply(self, config: Config) -> tuple[JITFunction, Config]:
        """The function with the config's own `pass_configs`, and the rest of the config."""
        if "pass_configs" not in config or "pass_configs" in self.function.signature.parameters:
            return self.function, config
        merged = {**(self.function.options.get("pass_configs") or {}), **(config["pass_configs"] or {})}
        variant = self._variants.setdefault(exact(merged), self.function.with_options(pass_configs=merged))
        return variant, {name: value for name, value in config.items() if name != "pass_configs"}

    def _run_time(self, configs: Sequence[Config], args: Sequence[Any], kwargs: Mapping[str, Any]) -> dict[str, Any]:
        """The arguments that an eager function's kernel takes. Finding them runs the body, which a config may break."""
        for config in configs:
            with suppress(Exception):
                return self.function.run_time_arguments(*args, **kwargs, **self._apply(config)[1])
        return {}

    def _search(self, configs: Sequence[Config], args: Sequence[Any], kwargs: Mapping[str, Any]) -> AutotuneResult:
        def trace(config: Config) -> CandidateSpec:
            function, tuned = self._apply(config)
            build = functools.partial(function.compile, *args, **kwargs, **tuned)
            return CandidateSpec(function.get_tir(*args, **kwargs, **tuned), function.options, build)

        inputs, given = _INPUTS.get(), list(self._run_time(configs, args, kwargs).values())
        if inputs is None and not self.settings.supply_prog and any(isinstance(each, torch.Tensor) for each in given):
            inputs = given
        target = Target.parse(self.function.options.get("target"))
        return Search(self.function.name, configs, trace, target, self.settings, inputs).run()


class TunedFunction:
    """A `tw.jit` function whose tuned parameters are searched for, once for each set of the other arguments.

    A tensor counts by its shape, strides, dtype and device. A float that is passed at launch does not count.
    """

    def __init__(self, tuner: AutoTuner, do_not_specialize: Iterable[str]) -> None:
        functools.update_wrapper(self, tuner.function.func)
        self._tuner, self._names = tuner, tuple(tuner.function.signature.parameters)
        self._ignored = set(do_not_specialize)
        self._choices: dict[Hashable, tuple[JITFunction, Config, AutotuneResult | None]] = {}
        self._handle = enrol(self)

    @opaque
    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        if kwargs.pop("__return_kernel", False):
            return self.compile(*args, **kwargs)
        if is_dynamo_tracing():
            from tilewright.compiler import under_dynamo

            return under_dynamo.call(self._handle, args, kwargs, may_be_a_factory=True)
        if dispatch_modes():
            with disable_current_modes():
                function, tuned, result = self._choice([*map(_real, args)], {k: _real(x) for k, x in kwargs.items()})
        else:
            function, tuned, result = self._choice(args, kwargs)
        return _labelled(function(*args, **kwargs, **tuned), result)

    @opaque
    def compile(self, *args: Any, **kwargs: Any) -> JITKernel:
        function, tuned, result = self._choice(args, kwargs)
        kernel: JITKernel = _labelled(function.compile(*args, **kwargs, **tuned), result)
        return kernel

    def get_tir(self, *args: Any, **kwargs: Any) -> PrimFunc:
        function, tuned, _ = self._choice(args, kwargs)
        return function.get_tir(*args, **kwargs, **tuned)

    def get_kernel_source(self, *args: Any, **kwargs: Any) -> str:
        return self.compile(*args, **kwargs).get_kernel_source()

    def _key(self, named: Mapping[str | int, Any]) -> Hashable:
        return frozenset(
            (
                name,
                (each.shape, each.stride(), each.dtype, each.device) if isinstance(each, torch.Tensor) else exact(each),
            )
            for name, each in named.items()
            if name not in self._ignored
        )

    def _choice(self, args: Sequence[Any], kwargs: Config) -> tuple[JITFunction, Config, AutotuneResult | None]:
        named: dict[Any, Any] = {self._names[k] if k < len(self._names) else k: each for k, each in enumerate(args)}
        named |= kwargs
        if choice := self._choices.get(self._key(named)):
            return choice
        tuner = self._tuner
        configs = tuner._configs(args, kwargs)
        if any(name in named for config in configs for name in config):
            return tuner.function, {}, None
        run_time = tuner._run_time(configs, args, kwargs)
        self._ignored |= {name for name, value in run_time.items() if isinstance(value, float)}
        result = tuner._search(configs, args, kwargs)
        return self._choices.setdefault(self._key(named), (*tuner._apply(result.config), result))


def _real(value: Any) -> Any:
    """A traced tensor has no values to tune on, so one like it is made up. Its integers are 0, a valid index."""
    if not isinstance(value, torch.Tensor):
        return specialised(value)
    shape, strides = specialised(value.shape), specialised(value.stride())
    supply = TensorSupplyType.Auto if value.is_floating_point() else TensorSupplyType.Zero
    return random_tensor([span(shape, strides)], value.dtype, supply, str(value.device)).as_strided(shape, strides)


def _labelled(value: Any, result: AutotuneResult | None) -> Any:
    if result and isinstance(value, JITKernel):
        value.config, value.latency, value.ref_latency = result.config, result.latency, result.ref_latency
    return value


def autotune(
    configs: Configs, *, do_not_specialize: Iterable[str] | None = None, **settings: Any
) -> Callable[[JITFunction], TunedFunction]:
    """Goes above `@tw.jit`. A call that passes a tuned parameter itself is not tuned.

    `configs` is a list of dicts of arguments, or a function of the call's arguments that gives one. The arguments in
    `do_not_specialize` never cause a new search. The other options are the fields of `Settings`.
    """

    def decorate(function: JITFunction) -> TunedFunction:
        if not isinstance(function, JITFunction):
            raise ArgumentError("@tw.autotune needs a @tw.jit function", help="put @tw.jit below it")
        ignored = [do_not_specialize] if isinstance(do_not_specialize, str) else do_not_specialize or ()
        return TunedFunction(AutoTuner(function, configs).set_profile_args(**settings), ignored)

    if isinstance(configs, JITFunction):
        raise ArgumentError("@tw.autotune needs its configs", help="write @tw.autotune(configs=[{...}, ...])")
    return decorate
