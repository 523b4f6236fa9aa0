"""Dynamo does not check that a module still has no hooks, and so would silently ignore one that is added later."""

from tilewright.torch_private import Guard, GuardBuilder, TracingContext


def guard_absent_hooks() -> None:
    """For a back end to call while Dynamo compiles a frame."""
    if context := TracingContext.try_get():
        guards = context.guards_context.dynamo_guards
        for skipped in [each for each in guards if each.create_fn is GuardBuilder.EMPTY_NN_MODULE_HOOKS_DICT]:
            guards.add(Guard(skipped.originating_source, GuardBuilder.SEQUENCE_LENGTH), collect_debug_stack=False)
