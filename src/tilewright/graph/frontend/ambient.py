"""PyTorch's global and thread-local switches, which decide how any module computes."""

from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager

import torch

from tilewright.torch_private import (
    DeviceContext,
    function_mode_stack,
    is_jit_tracing,
    len_torch_dispatch_stack,
    len_torch_function_stack,
    peek_interpreter_stack,
)

_DEVICES = ("cuda", "cpu")


def precision() -> tuple[str, str]:
    return torch.backends.cuda.matmul.fp32_precision, torch.backends.cudnn.conv.fp32_precision  # type: ignore[attr-defined]


def switches() -> tuple[object, ...]:
    """Those that every trace depends on."""
    autocast = [torch.is_autocast_enabled(kind) and torch.get_autocast_dtype(kind) for kind in _DEVICES]
    modes = function_mode_stack() if len_torch_function_stack() else ()
    devices = [mode.device for mode in modes if isinstance(mode, DeviceContext)]
    is_deterministic = torch.are_deterministic_algorithms_enabled()
    return torch.is_grad_enabled(), torch.get_default_dtype(), is_deterministic, *precision(), *autocast, *devices


@contextmanager
def restored() -> Iterator[list[str]]:
    """Puts back the switches that the code inside leaves changed, and then lists them."""
    matmul, conv, changed = torch.backends.cuda.matmul, torch.backends.cudnn.conv, list[str]()  # type: ignore[attr-defined]
    grad, dtype, (for_matmul, for_conv) = torch.is_grad_enabled(), torch.get_default_dtype(), precision()
    determinism = _determinism()
    try:
        yield changed
    finally:
        if torch.is_grad_enabled() != grad:
            changed.append("the grad mode")
            torch.set_grad_enabled(grad)
        if torch.get_default_dtype() != dtype:
            changed.append("the default dtype")
            torch.set_default_dtype(dtype)
        if precision() != (for_matmul, for_conv):
            changed.append("TF32")
            matmul.fp32_precision, conv.fp32_precision = for_matmul, for_conv
        if _determinism() != determinism:
            changed.append("deterministic algorithms")
            torch.use_deterministic_algorithms(determinism[0], warn_only=determinism[1])


def _determinism() -> tuple[bool, bool]:
    return torch.are_deterministic_algorithms_enabled(), torch.is_deterministic_algorithms_warn_only_enabled()


def observer() -> str:
    """What, if anything, needs to see each of PyTorch's operators now. An engine calls none."""
    if is_jit_tracing():
        return "torch.jit.trace"
    if peek_interpreter_stack() is not None:
        return "a torch.func transform"
    if torch.autograd.forward_ad._current_level >= 0:
        return "forward-mode differentiation"
    if len_torch_dispatch_stack():
        return "a dispatch mode"
    modes = function_mode_stack() if len_torch_function_stack() else ()
    others = (mode for mode in modes if not type(mode).__module__.startswith("tilewright."))
    return "" if all(isinstance(mode, DeviceContext) for mode in others) else "a torch function mode"


def autocast() -> Callable[[], AbstractContextManager[None]]:
    """A context that puts autocast back as it is now."""
    states = [(kind, torch.get_autocast_dtype(kind), torch.is_autocast_enabled(kind)) for kind in _DEVICES]

    @contextmanager
    def again() -> Iterator[None]:
        with ExitStack() as stack:
            for kind, dtype, is_enabled in states:
                if is_enabled or torch.is_autocast_enabled(kind):
                    stack.enter_context(torch.autocast(kind, dtype, enabled=is_enabled))
            yield

    return again
