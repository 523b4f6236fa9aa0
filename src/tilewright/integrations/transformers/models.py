"""`accelerate` for the models that have a `generate()`.

Each call that their loop makes to `forward` goes to the decoder, or else is compiled as a function of its cache, or
else goes to the original. Where the decoder serves a greedy search or sampling, `loop.py` takes the loop over.
"""

import copy
import inspect
import logging
import threading
import warnings
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, nullcontext
from functools import cache, wraps
from typing import Any

import torch
from torch import Tensor, nn
from transformers import GenerationConfig, GenerationMixin, PreTrainedModel
from transformers.cache_utils import Cache

from tilewright.executor.arguments import Call
from tilewright.graph.engine.engine import Engine
from tilewright.graph.pipeline import Settings
from tilewright.integrations.accelerate.drop_in import (
    DropInEngine,
    Forward,
    InPyTorch,
    Original,
    callable_children,
    submodules,
)
from tilewright.integrations.accelerate.patching import Patch, install
from tilewright.integrations.transformers.decoder import Decoder
from tilewright.integrations.transformers.functional import Functional
from tilewright.integrations.transformers.loop import Generation, Options
from tilewright.integrations.transformers.request import Request, Unserved, cache_in, is_multimodal
from tilewright.integrations.transformers.stand_ins import install_stand_ins, standing_in
from tilewright.integrations.transformers.weights import settle_weights
from tilewright.ir.locks import fork_safe
from tilewright.torch_private import global_forward_hooks, global_forward_pre_hooks, pytree

_PLAIN = (Tensor, int, float, str, type(None), GenerationConfig, Cache)
log = logging.getLogger("tilewright")


class _TowerEngine(DropInEngine):
    def _varying(self, call: Call) -> list[tuple[bool, ...]]:
        """Rows of features have one width. Were it symbolic, `view(-1, width)` would pin their number."""
        pairs = zip(call.tensors, super()._varying(call), strict=True)
        return [(axes[0], False) if x.dim() == 2 and x.is_floating_point() else axes for x, axes in pairs]


class _WithStandIns(Forward):
    _engine_kind = DropInEngine

    def _new_engine(self, settings: Settings) -> DropInEngine:
        return self._engine_kind(self.module, self._with_stand_ins, self.__signature__, settings)

    def _with_stand_ins(self, *args: Any, **kwargs: Any) -> Any:
        with standing_in(rescales=False):
            return self.plain(*args, **kwargs)


class _Tower(_WithStandIns):
    """It may work out its images' grids in Python, which is no fallback while its layers and attention are compiled."""

    _engine_kind = _TowerEngine

    def _kind_of_part(self) -> type[Forward]:
        return _Tower

    def _run(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        try:
            return super()._run(args, kwargs)
        except InPyTorch as verdict:
            is_glue = self.module._modules and "Attention" not in type(self.module).__name__
            has_blocks = any(isinstance(each, nn.ModuleList) for each in self.module.children())
            if verdict.splits and is_glue and (has_blocks or "a tensor's values" in str(verdict)):
                raise InPyTorch(splits=True) from None
            raise


class _WithCache(_WithStandIns):
    """Without a cache, a call is compiled like that of any module."""

    def __init__(self, module: nn.Module, original: Callable[..., Any] | None, target: str) -> None:
        super().__init__(module, original, target)
        self.functional = Functional(module, self.plain, target)

    @property
    def engines(self) -> list[Engine]:
        return [self.functional.engine, *super().engines] if self._is_in_force() else []

    def _named(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> dict[str, Any]:
        return dict(zip(self.__signature__.parameters, args, strict=False)) | kwargs


class _LanguageModel(_WithCache):
    """The part of a multimodal model that has the cache."""

    def _run(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        given, root = self._named(args, kwargs), self._root and self._root()
        if cache_in(given)[1] is None:
            return super()._run(args, kwargs)
        if not (isinstance(root, _CausalForward) and root.is_in_parts()):
            raise InPyTorch()
        try:
            return self.functional(given)
        except InPyTorch as verdict:
            raise InPyTorch(str(verdict)) from None  # Its layers would be refused too, as they change the cache.


class _CausalForward(_WithCache):
    def __init__(self, module: nn.Module, original: Callable[..., Any] | None, target: str) -> None:
        super().__init__(module, original, target)
        self.decoder = Decoder(module, self.plain, target)
        self.served: dict[str, Any] | None = None
        self._lock = fork_safe(threading.RLock())
        self._thread: int | None = None
        self._thread_in_parts: int | None = None
        self._depth, self._has_explained = 0, False

    @property
    def engines(self) -> list[Engine]:
        return [self.decoder.engine, *super().engines]

    def prepare_parts(self, modules: Sequence[nn.Module]) -> None:
        """Encoders and towers are compiled on their own: they are called apart, or amid untraceable code."""
        model: Any = self.module
        install_stand_ins(modules)
        if delegates := _delegates_of(model):
            for each in delegates:
                self._add_part(each, _CausalForward)
                _patch_generate(each)
            self._add_towers(model, delegates)
        elif model.config.is_encoder_decoder:
            self._add_part(model.get_encoder(), _Tower)
        elif is_multimodal(model) and (language := model.get_decoder()) is not model:
            self._add_part(language, _LanguageModel)
            self._add_towers(model, [language])

    def _add_towers(self, owner: nn.Module, languages: Sequence[nn.Module]) -> None:
        for child in callable_children(owner):
            if isinstance(vars(child).get("forward"), _Tower) or child in languages or isinstance(child, nn.Embedding):
                continue
            if any(each in languages for each in child.modules()):
                self._add_towers(child, languages)
            else:
                self._add_part(child, _Tower)

    def is_generating(self) -> bool:
        return self._thread == threading.get_ident() and self._depth == 1

    def is_compiled(self) -> bool:
        """Whether no call of this thread's generation has gone to PyTorch."""
        return self.is_generating() and not self._has_explained

    def is_in_parts(self) -> bool:
        return self._thread_in_parts == threading.get_ident()

    @contextmanager
    def generating(self, *, may_change: bool = True) -> Iterator[None]:
        """There is one cache, so threads take turns. `may_change` says that the model may, between two steps."""
        with self._lock:
            self._depth += 1
            try:
                if self._depth == 1:
                    self._thread, self._has_explained = threading.get_ident(), False
                    self.prepare_parts(modules := submodules(self.module))
                    self.decoder.open(modules, may_change=may_change)
                yield
            except RuntimeError as error:
                if isinstance(error, torch.OutOfMemoryError) or "DefaultCPUAllocator" in str(error):
                    self._free()
                raise
            finally:
                self._depth -= 1
                if not self._depth:
                    self._thread, self.served = None, None
                    self.decoder.close()

    def _free(self) -> None:
        self.decoder.free()
        for part in (vars(each).get("forward") for each in self.module.modules()):
            for engine in part.engines if isinstance(part, Forward) else ():
                engine.release_arena()

    def _run(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        if self._thread == threading.get_ident():
            return self._step(args, kwargs)
        has_cache = cache_in(kwargs)[1] is not None
        if not (has_cache or any(isinstance(each, Cache) for each in (*args, *kwargs.values()))):
            return super()._run(args, kwargs)
        if not isinstance(kwargs.get("cache"), Cache | None):
            raise InPyTorch("its cache is a paged one, as that of `generate_batch` is")
        with self.generating():
            return self._step(args, kwargs)

    def _step(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        given, reason, self.served = self._named(args, kwargs), "", None
        if torch.is_grad_enabled() and any(each.requires_grad for each in self.module.parameters()):
            reason = "gradients are needed; for inference, call it under `torch.no_grad()`"
        if self._depth > 1:
            reason = "`generate()` was called from inside itself"
        if not reason:
            try:
                with torch.no_grad():
                    output = self.decoder.advance(Request.of(self.module, self.decoder.keywords, given))
                self.served = given
                return output
            except Unserved as refusal:
                reason = str(refusal)
            if obstacle := self.decoder.obstacle or self.decoder.would_unroll(given):
                return self._in_pytorch(obstacle, args, kwargs)
            log.debug("%s's cache is not written in place, because %s", type(self.module).__name__, reason)
            model: Any = self.module
            if isinstance(vars(model.get_decoder()).get("forward"), _LanguageModel):
                return self._in_parts(args, kwargs)
            try:
                return self.functional(given)
            except InPyTorch as verdict:
                reason = str(verdict) or reason
        return self._in_pytorch(reason, args, kwargs)

    def _in_parts(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        """PyTorch only puts the towers' features among the text's, which takes sizes that depend on the data."""
        root: Any = (self._root and self._root()) or self
        root._thread_in_parts = threading.get_ident()
        try:
            return self.plain(*args, **kwargs)
        finally:
            root._thread_in_parts = None

    def _in_pytorch(self, reason: str, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        if not self._has_explained:
            self._has_explained = True
            warnings.warn(f"{type(self.module).__name__} runs in PyTorch, because {reason}", stacklevel=3)
        return self.plain(*args, **kwargs)


def _delegates_of(model: Any) -> list[nn.Module]:
    """The children to which a `generate()` of its own, as BLIP has, hands the loop, going by the names that it uses."""
    generate = getattr(type(model), "generate", GenerationMixin.generate)
    code = None if generate is GenerationMixin.generate else getattr(inspect.unwrap(generate), "__code__", None)
    names = code.co_names if code else ()
    children = (each for name, each in model.named_children() if name in names) if "generate" in names else ()
    return [each for each in children if isinstance(each, PreTrainedModel) and isinstance(each, GenerationMixin)]


def _without_inductor(model: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> dict[str, Any]:
    """With a static cache, transformers would hand `forward` to `torch.compile`. Our own cache is static already, so
    one that the caller never sees may as well be dynamic."""
    if not isinstance(model, GenerationMixin):  # It hands the loop to another.
        return kwargs
    config = kwargs.get("generation_config") or model.generation_config

    def option(name: str) -> Any:
        return next(
            (x for x in (kwargs.get(name), getattr(config, name), getattr(model.generation_config, name)) if x), None
        )

    is_static = option("cache_implementation") == "static"
    if len(args) > 1 or not (is_static or getattr(cache_in(kwargs)[1], "is_compileable", False)):
        return kwargs
    changes: dict[str, Any] = {"disable_compile": True}
    if is_static and not option("return_dict_in_generate") and cache_in(kwargs)[1] is None:
        changes["cache_implementation"] = "dynamic"
    if kwargs.get("generation_config") is None:
        return kwargs | changes
    vars(config := copy.deepcopy(config)).update(changes)
    return {name: each for name, each in kwargs.items() if name not in changes} | {"generation_config": config}


def _runs_other_code(model: Any, arguments: Any) -> bool:
    """Whether anything but transformers' own loop runs between steps: a callback, a hook, or a replaced method.

    Only then is the model checked before each step, which takes a third of the host's time.
    """
    methods = {name: each for name, each in vars(GenerationMixin).items() if inspect.isfunction(each)}
    is_replaced = any(getattr(type(model), name, None) is not each for name, each in methods.items())
    is_patched = methods.keys() & vars(model).keys() != {"generate"}
    hooks = model._forward_hooks, model._forward_pre_hooks, global_forward_hooks, global_forward_pre_hooks
    has_callback = not all(isinstance(each, _PLAIN) for each in pytree.tree_leaves(arguments))
    return is_replaced or is_patched or any(hooks) or has_callback


class _Generate(Patch):
    """Tells the model's `forward` when a generation starts and ends."""

    def __init__(self, model: Any, original: Callable[..., Any] | None) -> None:
        self._model, self._plain = model, Original(model, "generate", original)
        self.original, self.__wrapped__ = self._plain.original, self._plain.__wrapped__
        self.__signature__ = inspect.signature(self.__wrapped__)

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        forward = vars(self._model).get("forward")
        if not isinstance(forward, _CausalForward):
            return self._plain(*args, **kwargs)
        _hook_the_loop()
        _keep_experts_as_they_are()
        may_change = self.original is not None or _runs_other_code(self._model, (args, kwargs))
        is_unusual = len(args) > 1 or kwargs.get("custom_generate")
        with forward.generating(may_change=may_change or bool(is_unusual)):
            forward.functional.start_text()
            return self._plain(*args, **_without_inductor(self._model, args, kwargs))

    def __reduce__(self) -> tuple[Any, ...]:
        return _Generate, (self._model, self.original)


def _patch_generate(model: Any) -> None:
    if not isinstance(model.generate, _Generate):
        install(model, "generate", _Generate(model, vars(model).get("generate")))


@cache
def _hook_the_loop() -> None:
    """`generate()` looks its loop up in the model's class, so no attribute of one model can replace that."""
    original = GenerationMixin._sample
    if not original.__module__.startswith("transformers."):
        return

    @wraps(original)
    def sample(model: Any, input_ids: Tensor, *args: Any, **kwargs: Any) -> Any:
        forward = vars(model).get("forward")
        if args or kwargs.get("synced_gpus") or not (isinstance(forward, _CausalForward) and forward.is_generating()):
            return original(model, input_ids, *args, **kwargs)
        rest = dict(kwargs)
        names = "logits_processor", "stopping_criteria", "generation_config", "streamer"
        processors, criteria, config, streamer = (rest.pop(name, None) for name in names)

        def start(criteria: Any, streamer: Any) -> Any:
            return original(model, input_ids, **kwargs | {"stopping_criteria": criteria, "streamer": streamer})

        options = Options(processors, criteria, config, streamer, rest)
        return Generation(model, forward, options, input_ids).run(start)

    GenerationMixin._sample = sample


@cache
def _keep_experts_as_they_are() -> None:
    """transformers 5.17 switches experts to another implementation after the prompt, and back at the end. Compiled
    calls are the same for both, but would each be traced twice, and found again in every generation."""
    if (original := getattr(GenerationMixin, "_optimize_model_for_decode", None)) is None:
        return

    @wraps(original)
    def optimize(model: Any) -> Any:
        forward = vars(model).get("forward")
        return nullcontext() if isinstance(forward, _CausalForward) and forward.is_compiled() else original(model)

    GenerationMixin._optimize_model_for_decode = optimize


def accelerate_generator(module: nn.Module, target: str, weights: str | None) -> bool:
    """Patches the model whose loop `module.generate()` runs, if any: itself, or one that it wraps, like an adapter."""
    models = (each for each in module.modules() if isinstance(each, PreTrainedModel) and hasattr(each, "generate"))
    model: Any = next(models, None)
    if model is None:
        return False
    forward = _CausalForward(model, model.forward, target)
    settle_weights(model, weights)
    install(model, "forward", forward)
    forward.prepare_parts(submodules(model))
    _patch_generate(model)
    return True
