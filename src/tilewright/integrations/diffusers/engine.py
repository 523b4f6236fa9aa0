"""The engine of a network or of one of its blocks. Blocks that are alike share one trace and one plan."""

import inspect
from collections import defaultdict, deque
from collections.abc import Collection, Hashable, Iterable
from dataclasses import dataclass, field
from functools import partial
from typing import Any
from weakref import ref

import torch
from torch import Tensor, nn

from tilewright.executor.arguments import Call
from tilewright.executor.replay import Replayer
from tilewright.graph.codegen.plan import Plan
from tilewright.graph.engine.entry import BoundCall
from tilewright.graph.engine.shapes import Extents
from tilewright.graph.frontend.capture import Capture, Door
from tilewright.graph.pipeline import Settings, collector_paused
from tilewright.integrations.accelerate.drop_in import DropInEngine, InPyTorch, Original
from tilewright.integrations.accelerate.hooks import hooked_inside
from tilewright.integrations.diffusers.dials import Dials
from tilewright.integrations.diffusers.lora import Strengths
from tilewright.torch_private import storage_use_count

MOST_LENDERS = 3  # Of one class. Blocks of a few kinds may alternate, and a failed match costs a tenth of a trace.
_FORMATS = {4: torch.channels_last, 5: torch.channels_last_3d}


class Hooked(InPyTorch):
    """Some submodule has hooks."""


@dataclass(eq=False)
class Shared:
    """What the engines of one pipeline have in common. `lenders` are those of each class that last got a plan."""

    replayer: Replayer = field(default_factory=Replayer)
    lenders: dict[type, "deque[ref[NetworkEngine]]"] = field(
        default_factory=lambda: defaultdict(partial(deque, maxlen=MOST_LENDERS))
    )

    def __reduce__(self) -> tuple[type, tuple[()]]:
        """A copy starts empty."""
        return Shared, ()


def device_among(arguments: Iterable[object]) -> torch.device:
    """A tensor with no axes may be on the CPU whatever the others are on."""
    return next((x.device for x in arguments if isinstance(x, Tensor) and x.dim()), torch.device("cpu"))


class NetworkEngine(DropInEngine):
    may_lay_out = False  # Whether the weights' memory is the module's to change.

    def __init__(self, module: nn.Module, function: Original, settings: Settings, shared: Shared) -> None:
        self._dials = Dials(function)
        self._strengths, self._lenders = Strengths(self._dials), shared.lenders[type(module)]
        super().__init__(module, self._strengths, inspect.signature(function), settings, shared.replayer)

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        args, kwargs = self._dials.lifted(args, kwargs, device_among((*args, *kwargs.values())))
        return super().__call__(*args, **kwargs)

    def _prepare(self, call: Call) -> BoundCall:
        with self._lock:
            prepared = super()._prepare(call)
            self._strengths.send()
            return prepared

    def _opaque(self) -> Collection[object]:
        return self._strengths.unread

    def _add(self, call: Call, key: Hashable) -> BoundCall | None:
        if hooked_inside(self._module):
            raise Hooked()
        self._find_strengths(call)
        with collector_paused():
            found = next(filter(None, (self._borrow(each(), call, key) for each in list(self._lenders))), None)
        if found is None:
            found = super()._add(call, key)
            self._lenders.appendleft(ref(self))
        return found

    def _borrow(self, lender: "NetworkEngine | None", call: Call, key: Hashable) -> BoundCall | None:
        """Takes over a plan of another block's if its guards hold for this one, so that its trace would be the same."""
        if lender is None or lender is self or not lender._lock.acquire(blocking=False):
            return None
        try:
            if [*map(list, lender._strengths.tables)] != [*map(list, self._strengths.tables)]:
                return None
            replaced = dict(zip(map(id, lender._belongings), self._belongings, strict=True))
            for entry in lender._candidates(call, lender._key(call), call.shapes):
                if (sizes := entry.sizes_for(call.tensors)) is not None:
                    twin = entry.twin(key, replaced)
                    if twin and twin.match(call, call.objects, sizes) is not None:
                        self._entries.add(twin)
                        return self._find(call, key)
            return None
        finally:
            lender._lock.release()

    @property
    def _belongings(self) -> list[object]:
        """What its guards know by identity."""
        return [self._module, self._strengths, self._strengths.tensor, *self._opaque()]

    def _find_strengths(self, call: Call) -> None:
        with torch.no_grad():
            if self._strengths.find(self._module, self._device_of(call)):
                self.refresh()
            self._strengths.send()

    def _compile(self, call: Call, door: Door, extents: Extents | None = None) -> tuple[Plan, Capture]:
        self._find_strengths(call)
        if self.may_lay_out:
            _lay_out_filters(self._module)
        return super()._compile(call, door, extents)


def _lay_out_filters(module: nn.Module) -> None:
    """Convolution kernels can read a weight where it lies only if it is channels-last.

    One whose memory somebody else holds, as a kept `state_dict` does, must stay. Each call then rearranges it. So does
    a LoRA's, which `save_lora_weights` could not write otherwise.
    """
    for name, weight in module.named_parameters():
        wanted = _FORMATS.get(weight.dim()) if type(weight) is nn.Parameter and ".lora_" not in name else None
        if wanted and not weight.is_contiguous(memory_format=wanted):
            storage = weight.untyped_storage()
            if storage_use_count(storage._cdata) == 2:  # The weight's, and that of `storage`.
                with torch.inference_mode(weight.is_inference()):
                    weight.data = weight.data.contiguous(memory_format=wanted)
