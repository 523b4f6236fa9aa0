"""`accelerate` for the models that have a `generate()`.

Their own loop runs as ever, with its sampling, stopping and streaming, so it gives the same results. Only the calls
that it makes to `forward` are replaced, and a call that the decoder cannot serve goes to the original.
"""

import dataclasses
import inspect
import math
import threading
import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor, nn
from transformers import GenerationConfig, GenerationMixin, PreTrainedModel, StoppingCriteria, StoppingCriteriaList
from transformers.cache_utils import Cache
from transformers.modeling_outputs import CausalLMOutputWithPast

from tilewright.graph.engine.engine import Engine
from tilewright.integrations.accelerate.drop_in import Forward, InPyTorch, Original
from tilewright.integrations.accelerate.patching import Patch, install
from tilewright.integrations.quantization.quantize import quantize
from tilewright.integrations.transformers.decoder import Decoder, Unserved
from tilewright.ir.locks import fork_safe
from tilewright.torch_private import global_forward_hooks, global_forward_pre_hooks, pytree

_CACHE_NAMES = ("cache", "past_key_values")
_CACHE_FIELD = next(each.name for each in dataclasses.fields(CausalLMOutputWithPast) if each.name in _CACHE_NAMES)
_SERVED = frozenset(
    ("input_ids", "attention_mask", "position_ids", "logits_to_keep", "use_cache", "return_dict", *_CACHE_NAMES)
)
_PLAIN = (Tensor, int, float, str, type(None), GenerationConfig, Cache)
LOOKS_AHEAD = ("cuda",)  # The devices that run beside the host.


class _CausalForward(Forward):
    """Without a cache and outside `generate()`, a call is compiled like that of any module."""

    def __init__(self, module: nn.Module, original: Callable[..., Any] | None, target: str) -> None:
        super().__init__(module, original, target)
        self._decoder = Decoder(module, self.plain, target)
        self._lock = fork_safe(threading.RLock())
        self._thread: int | None = None
        self._depth, self._has_explained = 0, False

    @property
    def engines(self) -> list[Engine]:
        return [*super().engines, self._decoder.engine]

    @contextmanager
    def generating(self, *, may_change: bool = True) -> Iterator[None]:
        """There is one cache, so threads take turns. `may_change` says that the model may, between two steps."""
        with self._lock:
            self._depth += 1
            try:
                if self._depth == 1:
                    self._thread, self._has_explained = threading.get_ident(), False
                    self._decoder.open(may_change=may_change)
                yield
            finally:
                self._depth -= 1
                if not self._depth:
                    self._thread = None
                    self._decoder.close()

    def anticipate(self, text: Tensor) -> None:
        if self._depth == 1:
            self._decoder.anticipate(text)

    def _run(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        if self._thread == threading.get_ident():
            return self._step(args, kwargs)
        has_cache = any(kwargs.get(name) is not None for name in _CACHE_NAMES)
        if not (has_cache or any(isinstance(each, Cache) for each in (*args, *kwargs.values()))):
            return super()._run(args, kwargs)
        if not isinstance(kwargs.get("cache"), Cache | None):
            raise InPyTorch("its cache is a paged one, as that of `generate_batch` is")
        with self.generating():
            return self._step(args, kwargs)

    def _step(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        try:
            return self._decode(dict(zip(self.__signature__.parameters, args, strict=False)) | kwargs)
        except Unserved as reason:
            if not self._has_explained:
                self._has_explained = True
                warnings.warn(f"{type(self.module).__name__} runs in PyTorch, because {reason}", stacklevel=2)
        return self.plain(*args, **kwargs)

    def _decode(self, given: dict[str, Any]) -> Any:
        config: Any = self.module.config
        given = {name: getattr(config, name, None) for name in ("output_attentions", "output_hidden_states")} | given
        if others := [name for name, each in given.items() if name not in _SERVED and not _is_unset(name, each)]:
            raise Unserved(f"it is given `{others[0]}`")
        if torch.is_grad_enabled() and any(each.requires_grad for each in self.module.parameters()):
            raise Unserved("gradients are needed; for inference, call it under `torch.no_grad()`")
        if self._depth > 1:
            raise Unserved("`generate()` was called from inside itself")
        if given.get("use_cache") is False or not given.get("return_dict", config.return_dict):
            raise Unserved("`use_cache` or `return_dict` is off")
        tokens, mask, positions = map(given.get, ("input_ids", "attention_mask", "position_ids"))
        if tokens is None or not all(each is None or _is_matrix(each) for each in (tokens, mask, positions)):
            raise Unserved("its tokens, positions or mask are not matrices")
        if any(each is not None and each.is_floating_point() for each in (tokens, positions)):
            raise Unserved("its tokens or positions are not integers")
        kept = given.get("logits_to_keep", 0)
        if not isinstance(kept, int) or (kept != 1 and tokens.shape[1] > 1):
            raise Unserved("the logits of more than the last token are asked for")
        cache = next((given[name] for name in _CACHE_NAMES if given.get(name) is not None), None)
        with torch.no_grad():
            logits = self._decoder.advance(cache, tokens, mask, positions)
        return CausalLMOutputWithPast(logits=logits, **{_CACHE_FIELD: cache})


def _is_matrix(given: Any) -> bool:
    return isinstance(given, Tensor) and given.dim() == 2 and given.numel() > 0


def _is_unset(name: str, value: Any) -> bool:
    return value is None or (value is False and name.startswith("output_"))


class _Lookout(StoppingCriteria):  # type: ignore[misc]
    """Stops nothing, but is the first to hear of each token. After the last of `count`, no step is needed."""

    def __init__(self, forward: _CausalForward, count: int | None) -> None:
        self._forward, self._left = forward, count or math.inf

    def __call__(self, input_ids: Tensor, scores: Any, **kwargs: Any) -> Any:
        self._left -= 1
        if self._left > 0:
            self._forward.anticipate(input_ids)
        return torch.zeros(len(input_ids), dtype=torch.bool, device=input_ids.device)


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
        may_change = self.original is not None or _runs_other_code(self._model, (args, kwargs))
        is_unusual = len(args) > 1 or kwargs.get("custom_generate") or kwargs.get("cache_implementation")
        takes_criteria = "stopping_criteria" in self.__signature__.parameters
        if self._model.device.type in LOOKS_AHEAD and takes_criteria and not is_unusual:
            config = kwargs.get("generation_config") or self._model.generation_config
            lookout = _Lookout(forward, kwargs.get("max_new_tokens", config.max_new_tokens))
            kwargs["stopping_criteria"] = StoppingCriteriaList([lookout, *(kwargs.get("stopping_criteria") or ())])
        with forward.generating(may_change=may_change or bool(is_unusual)):
            return self._plain(*args, **kwargs)

    def __reduce__(self) -> tuple[Any, ...]:
        return _Generate, (self._model, self.original)


def accelerate_generator(module: nn.Module, target: str, weights: str | None) -> bool:
    """Patches the model whose loop `module.generate()` runs, if any: itself, or one that it wraps, like an adapter."""
    models = (each for each in module.modules() if isinstance(each, PreTrainedModel) and hasattr(each, "generate"))
    model: Any = next(models, None)
    if model is None:
        return False
    forward = _CausalForward(model, model.forward, target)
    if weights is not None:
        quantize(model, weights)
    install(model, "forward", forward)
    if not isinstance(model.generate, _Generate):
        install(model, "generate", _Generate(model, vars(model).get("generate")))
    return True
