"""The guards on modules that Dynamo leaves out. It would silently ignore a hook or a method that is added later."""

from collections.abc import Iterable, Iterator
from itertools import repeat
from types import CodeType, FunctionType
from typing import Any

from torch import nn

from tilewright import torch_private
from tilewright.torch_private import GlobalStateSource, Guard, GuardBuilder, TracingContext

_GLOBAL_HOOKS = (
    torch_private.global_forward_pre_hooks,
    torch_private.global_forward_hooks,
    torch_private.global_backward_pre_hooks,
    torch_private.global_backward_hooks,
)


def guard_modules() -> None:
    """For a back end to call while Dynamo compiles a frame."""
    if not (context := TracingContext.try_get()):
        return
    guards = context.guards_context.dynamo_guards
    for skipped in [each for each in guards if each.create_fn is GuardBuilder.EMPTY_NN_MODULE_HOOKS_DICT]:
        guards.add(Guard(skipped.originating_source, GuardBuilder.SEQUENCE_LENGTH), collect_debug_stack=False)
    methods = list(_methods_with(context.traced_code))
    owners, names = [owner for owner, _ in methods], [name for _, name in methods]

    def state() -> list[object]:
        return [*map(len, _GLOBAL_HOOKS), *map(getattr, owners, names, repeat(None))]

    def install(builder: Any, _: object) -> None:
        root, reason = builder.guard_manager.root, "the global hooks and the modules' methods are the same"
        root.add_lambda_guard(lambda _: state() == traced, [reason], None)

    traced = state()
    guards.add(Guard(GlobalStateSource(), install), collect_debug_stack=False)


def _methods_with(codes: Iterable[CodeType]) -> Iterator[tuple[type, str]]:
    """The classes of modules that define a method with one of these, and its name."""
    known, classes = set(map(id, codes)), nn.Module.__subclasses__()
    for owner in classes:  # It grows.
        classes += type.__subclasses__(owner)
    for owner in dict.fromkeys(classes):
        for name, method in vars(owner).items():
            if type(method) is FunctionType and id(method.__code__) in known:
                yield owner, name
