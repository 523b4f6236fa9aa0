"""On the cpu and sim targets, the CPU stands in for the device "cuda", so that a script written for a GPU runs.

`torch.cuda.is_available()` keeps telling the truth, since libraries act on it.
"""

import sys
import threading
import time
from collections.abc import Callable, Mapping, Sequence
from types import SimpleNamespace
from typing import Any

import torch
from torch.overrides import TorchFunctionMode

from tilewright.backends.cuda.chips import CHIPS
from tilewright.compiler.targets import Target
from tilewright.kernels.core.device import Machine
from tilewright.torch_private import TensorBase, parse_to

_TAKE_A_DEVICE = (torch.Tensor.to, parse_to)
_UNSAID = ['tilewright: tensors for the device "cuda" are kept on the CPU, and times are the CPU\'s']
_IS_CUDA = vars(TensorBase)["is_cuda"].__get__


def _names_a_gpu(device: object) -> bool:
    return type(device) is int or (isinstance(device, str | torch.device) and str(device).startswith("cuda"))


def _say_so() -> None:
    if not torch.compiler.is_dynamo_compiling() and _UNSAID:
        print(_UNSAID.pop(), file=sys.stderr)


class _OnTheCpu(TorchFunctionMode):
    def __torch_function__(
        self, func: Callable[..., Any], types: object, args: Sequence[Any] = (), kwargs: Mapping[str, Any] | None = None
    ) -> Any:
        named = dict(kwargs or {})
        if func in (torch.Tensor.cuda, torch.Tensor.pin_memory):
            _say_so()
            return args[0]
        if func is torch.device and _names_a_gpu(args[0] if args else named.get("type")):
            return torch.device("cpu")
        if func == _IS_CUDA:  # Scripts assert this. PyTorch and Tilewright need the truth.
            asker = sys._getframe(1).f_globals.get("__name__", "")
            return asker.partition(".")[0] not in ("torch", "tilewright") or func(*args)
        if _names_a_gpu(named.get("device")):
            _say_so()
            named["device"] = "cpu"
        if func in _TAKE_A_DEVICE:
            args = ["cpu" if _names_a_gpu(each) else each for each in args]
        return func(*args, **named)


class _Event:
    def __init__(self, *options: object, **named: object) -> None:
        self._time = 0.0

    def record(self, stream: object = None) -> None:
        self._time = time.perf_counter()

    def synchronize(self) -> None:
        """Work on the CPU is done by the time that it returns."""

    def elapsed_time(self, end: "_Event") -> float:
        return 1e3 * (end._time - self._time)


def _enter_in_new_thread(*event: object) -> None:
    sys.setprofile(None)
    _OnTheCpu().__enter__()  # type: ignore[no-untyped-call]


def install(target: Target) -> None:
    """Queries of the GPU describe the chip that `target` simulates, or on "cpu" an H100."""
    chip = target.chip or CHIPS["sm_90a"]
    properties = SimpleNamespace(
        name=f'Tilewright\'s target "{target}"',
        major=chip.capability[0],
        minor=chip.capability[1],
        multi_processor_count=Machine.find("sim", torch.device("cpu")).sms,
        shared_memory_per_block_optin=chip.shared_bytes,
        warp_size=32,
    )
    answers = {
        "synchronize": None,
        "set_device": None,
        "current_device": 0,
        "get_device_capability": chip.capability,
        "get_device_name": properties.name,
        "get_device_properties": properties,
    }
    for name, answer in answers.items():
        setattr(torch.cuda, name, lambda device=None, answer=answer: answer)
    vars(torch.cuda)["Event"] = _Event
    _OnTheCpu().__enter__()  # type: ignore[no-untyped-call]
    threading.setprofile(_enter_in_new_thread)  # A mode belongs to one thread.
