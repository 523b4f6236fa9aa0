"""`accelerate`: the module stays the same object, and only its `forward` is replaced."""

import sys
import warnings
from itertools import chain
from typing import Any, TypeVar

from torch import nn

from tilewright.errors import ArgumentError
from tilewright.graph.engine.engine import Engine
from tilewright.integrations.accelerate.drop_in import Forward, require_module
from tilewright.integrations.accelerate.held import engines_on
from tilewright.integrations.accelerate.hooks import innermost_forward
from tilewright.integrations.accelerate.patching import install
from tilewright.integrations.quantization.quantize import quantize

M = TypeVar("M")
OLDEST_TRANSFORMERS = (5, 4)


def _is_from(library: str, obj: object) -> bool:
    return any(each.__module__.startswith(f"{library}.") for each in type(obj).__mro__)


def _unfit_transformers() -> str:
    version = sys.modules["transformers"].__version__
    is_old = tuple(map(int, version.split(".")[:2])) < OLDEST_TRANSFORMERS
    return "it needs transformers {}.{} or later, and this is {}".format(*OLDEST_TRANSFORMERS, version) * is_old


def _models_of_pipeline(obj: object) -> list[nn.Module]:
    """Those of one of transformers' pipelines: its model, and any assistant."""
    if not any(each.__module__ == "transformers.pipelines.base" for each in type(obj).__mro__):
        return []
    return [each for name in ("model", "assistant_model") if isinstance(each := vars(obj).get(name), nn.Module)]


def accelerate(obj: M, *, target: str = "auto", weights: str | None = None) -> M:
    """Makes a module, or a pipeline of diffusers or transformers, run on Tilewright's kernels, and returns it.

    It is compiled when it is first called with a set of shapes. `del module.forward` undoes this.
    A language model's `generate()` is served too. `weights` quantises the model to "fp8", "int8" or "int4".
    """
    if _is_from("diffusers", obj):
        from tilewright.integrations.diffusers.pipelines import accelerate_networks  # diffusers is optional.

        accelerate_networks(obj, target, weights)
        return obj
    if models := _models_of_pipeline(obj):
        for model in models:
            accelerate(model, target=target, weights=weights)
        return obj
    if "transformers" in sys.modules and isinstance(obj, nn.Module) and hasattr(obj, "generate"):
        if reason := _unfit_transformers():
            if weights is not None:
                raise ArgumentError(f"{type(obj).__name__} cannot be quantised, because {reason}")
            warnings.warn(f"{type(obj).__name__} runs in PyTorch, because {reason}", stacklevel=2)
            return obj
        from tilewright.integrations.transformers.models import accelerate_generator  # transformers is optional.

        if accelerate_generator(obj, target, weights):
            return obj
    module = require_module(obj, "accelerate")
    forward = Forward(module, vars(module).get("forward"), target)
    if any(_is_from("transformers", each) for each in module.modules()) and not _unfit_transformers():
        from tilewright.integrations.transformers.weights import settle_weights

        settle_weights(module, weights)
    elif weights is not None:
        quantize(module, weights)
    install(module, "forward", forward)
    return obj


def from_pretrained(model_class: Any, name: Any, **options: Any) -> Any:
    """`model_class.from_pretrained(name, **options)`, but the weights of a quantised checkpoint stay packed.

    It reads fp8, compressed-tensors, GPTQ, AWQ and MXFP4. Any other quantised checkpoint is refused.
    """
    bases = getattr(model_class, "__mro__", ())
    if not any(each.__module__.startswith("transformers.") for each in bases):
        raise ArgumentError(
            f"`from_pretrained` takes one of transformers' classes first, not {model_class!r}",
            help="tw.from_pretrained(AutoModelForCausalLM, name)",
        )
    if reason := _unfit_transformers():
        raise ArgumentError(f"`from_pretrained` cannot be used, because {reason}")
    from tilewright.integrations.transformers.checkpoints import load

    return load(model_class, name, options)


def engines(obj: object) -> list[Engine]:
    """The engines that have been built for a module and its submodules, or a pipeline's, under either door."""
    if _is_from("diffusers", obj) and isinstance(components := getattr(obj, "components", None), dict):
        return [engine for each in components.values() if isinstance(each, nn.Module) for engine in engines(each)]
    if models := _models_of_pipeline(obj):
        return [engine for model in models for engine in engines(model)]
    module = require_module(obj, "engines")
    forwards = (each for each in map(innermost_forward, module.modules()) if isinstance(each, Forward))
    found = chain(*(each.engines for each in forwards), *map(engines_on, module.parameters()))
    return [engine for engine in found if engine.has_run]
