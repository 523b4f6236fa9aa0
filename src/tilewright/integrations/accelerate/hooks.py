"""The hooks with which accelerate and diffusers wrap a module's `forward`, to offload, cast or cache.

They do what no plan can repeat, so they run as they are, and our `forward` goes beneath them.
"""

from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any

import torch
from torch import nn

_WRAPPING_MODULES = ("accelerate.hooks", "diffusers.hooks.hooks")
_ATTRIBUTES = ("forward", "_old_forward", "_hf_hook", "_diffusers_hook")
# These only fetch or cast a layer's weights, and note that they did. peft's has nothing to do once they are cast.
_FOR_WEIGHTS = frozenset(
    (
        "AlignDevicesHook",
        "GroupOffloadingHook",
        "LayerExecutionTrackerHook",
        "LayerwiseCastingHook",
        "PeftInputAutocastDisableHook",
    )
)


def _is_wrapper(function: object) -> bool:
    return isinstance(function, partial) and function.func.__module__ in _WRAPPING_MODULES


def is_hooked(module: nn.Module) -> bool:
    return _is_wrapper(vars(module).get("forward"))


def innermost_slot(module: nn.Module, name: str = "forward") -> tuple[dict[str, Any], str]:
    """The dict and the key at which a module's hooks find the method that they wrap."""
    own = vars(module)
    if name != "forward" or not is_hooked(module):
        return own, name
    links = getattr(own.get("_diffusers_hook"), "_fn_refs", ())
    slots = [(vars(x), "forward" if x.original_forward is None else "original_forward") for x in links]
    slots += [(own, "_old_forward")] * ("_old_forward" in own)
    return next(((table, key) for table, key in slots if not _is_wrapper(table[key])), (own, name))


def innermost_forward(module: nn.Module) -> Callable[..., Any] | None:
    table, key = innermost_slot(module)
    return table.get(key)


def hooks_of(module: nn.Module) -> list[Any]:
    """From the outermost."""
    if not is_hooked(module):
        return []
    own, registry = vars(module), vars(module).get("_diffusers_hook")
    registered = [registry.hooks[name] for name in reversed(registry._hook_order)] if registry else []
    added = list(getattr(own["_hf_hook"], "hooks", [own["_hf_hook"]])) if "_hf_hook" in own else []
    return added + registered if _is_wrapper(own.get("_old_forward")) else registered + added


def hooked_inside(module: nn.Module) -> list[nn.Module]:
    return [each for each in module.modules() if each is not module and is_hooked(each)]


def holds_weights(module: nn.Module) -> bool:
    """Whether a hook offloads or casts the weights. One that moves the module as a whole does not count."""
    return any(type(hook).__name__ in _FOR_WEIGHTS and getattr(hook, "offload", True) for hook in hooks_of(module))


def replaces_weights(module: nn.Module) -> bool:
    """Whether a hook gives the module new parameters for each call, and counts on the old ones being freed."""
    return any(getattr(hook, "offload", False) is True for hook in hooks_of(module))


def reset(module: nn.Module) -> None:
    """Does what the end of a pipeline's call would, for one that has failed: the next must not find the module still
    on the GPU, or half of it, or a step cache filled."""
    if registry := vars(module).get("_diffusers_hook"):
        registry.reset_stateful_hooks()
    for hook in hooks_of(module):
        if type(hook).__name__ == "CpuOffload":
            hook.init_hook(module)


def can_hoist(modules: Sequence[nn.Module], device: torch.device) -> bool:
    """Whether their hooks only get weights ready on that device, so that all may run before the first module does."""

    def suits(hook: Any) -> bool:
        place = hook.group.onload_device if hasattr(hook, "group") else getattr(hook, "execution_device", None)
        place = device if place is None else torch.device(place)
        is_there = place.type == device.type and place.index in (None, device.index)
        return is_there and type(hook).__name__ in _FOR_WEIGHTS

    return all(suits(hook) for module in modules for hook in hooks_of(module))


@contextmanager
def hoisted(modules: Sequence[nn.Module]) -> Iterator[None]:
    """The weights of all these modules are ready inside. See `can_hoist`."""
    with ExitStack() as stack:
        streams = set[Any]()
        for module in modules:
            for hook in hooks_of(module):
                stack.callback(hook.post_forward, module, None)
                hook.pre_forward(module)
                streams.add(hook.group.stream if hasattr(hook, "group") else None)
        for stream in streams - {None}:  # Prefetching may expect the layers in another order.
            torch.accelerator.current_stream(stream.device).wait_stream(stream)
        yield


@contextmanager
def hidden(modules: Sequence[nn.Module]) -> Iterator[None]:
    """Inside, the modules are as they would be with no hooks. So one plan serves them with any."""
    saved = []
    try:
        for module in filter(is_hooked, modules):
            own, inner = vars(module), innermost_forward(module)
            saved.append((own, {name: own.pop(name) for name in _ATTRIBUTES if name in own}))
            if getattr(inner, "__func__", None) is not type(module).forward:
                own["forward"] = inner
        yield
    finally:
        for own, attributes in saved:
            own.update(attributes)
