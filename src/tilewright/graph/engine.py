"""The object that stands in for a module."""

import inspect
import os
import threading
import warnings
from collections import OrderedDict
from collections.abc import Callable, Hashable, Iterable, Mapping, Sequence
from contextlib import nullcontext
from itertools import chain
from pathlib import Path
from typing import Any

import torch
from torch import nn
from torch.utils._pytree import TreeSpec

from tilewright.compiler.targets import Target
from tilewright.errors import ArgumentError, ResourceError
from tilewright.graph import state
from tilewright.graph.boundary import conformed, example_of, refuse_gradients, refuse_overlap
from tilewright.graph.calls import Call
from tilewright.graph.capture import MODULE_LOCK
from tilewright.graph.habits import Habits
from tilewright.graph.pipeline import Settings, make_plan
from tilewright.graph.plan import Memory, Plan
from tilewright.graph.replay import Replayer, is_worth_replaying
from tilewright.graph.report import EngineReport
from tilewright.graph.saved import writer
from tilewright.graph.shapes import Shapes
from tilewright.graph.steps import ForeignCall
from tilewright.kernels.machine import Machine

MOST_PLANS = 32


class OutOfMemoryError(ResourceError, torch.OutOfMemoryError):
    """It is PyTorch's error too, so that a caller's handler for that still works."""


class _Entry:
    """A plan, the call that it is for, and what the weights were like when it last ran."""

    def __init__(self, plan: Plan, call: Call) -> None:
        self.example = call.with_tensors([torch.empty(0, device="meta") for _ in call.tensors])
        self.plan, self.is_replayed = plan, is_worth_replaying(plan)
        self.weights, self.sources = list(plan.steps.given.values()), list(plan.steps.derived.values())
        self._forms, self._contents = state.Forms(self.weights), state.contents(plan.spelled_out)
        self.has_strays = any(tensor.device != plan.machine.device for tensor in self.weights)
        self.addresses: list[int] | None = None
        self.versions: list[int] | None = None
        self.residents: Memory = {}

    def is_current(self) -> bool:
        return self._forms.are_current() and state.contents(self.plan.spelled_out) == self._contents


class Engine:
    """A compiled module, which is called like the module. It reads the module's weights where they are.

    It keeps a plan for each set of shapes and plain arguments that it has seen, and starts again if the module changes.
    Engines that are given one `replayer` share its arena.
    """

    def __init__(
        self,
        module: nn.Module,
        function: Callable[..., Any],
        signature: inspect.Signature,
        settings: Settings,
        replayer: Replayer | None = None,
    ) -> None:
        Target.parse(settings.target)
        self._module, self._function, self._signature, self._settings = module, function, signature, settings
        self._shapes: Shapes | None = None
        self._structures: list[TreeSpec] = []
        self._entries: OrderedDict[Hashable, _Entry] = OrderedDict()
        self._snapshot: state.Snapshot | None = None
        self._replayer, self._habits = replayer or Replayer(), Habits()
        self._reported: set[str] = set()
        self._lock = threading.RLock()

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        call = Call.of(self._signature, args, kwargs)
        refuse_gradients(call)
        try:
            return self._run(call)
        except torch.OutOfMemoryError as error:
            reason = ". ".join(str(error).split(". ")[:3])
        # Raised out here, the error keeps no frame alive that holds the failed call's tensors.
        self._replayer.release()
        shapes = ", ".join(str(tuple(tensor.shape)) for tensor in call.tensors if tensor.dim() > 1)
        raise OutOfMemoryError(
            f"the GPU ran out of memory in {type(self._module).__name__}, on inputs of shape {shapes}",
            note=reason,
            help="use a smaller batch or size; the module is unharmed, and the engine has given back its arena",
        )

    def _run(self, call: Call) -> Any:
        with torch.no_grad():
            entry, residents = self._prepare(call)
            plan, given = entry.plan, call.tensors
            device, updated = plan.machine.device, [view.block in plan.steps.updated for view in plan.steps.inputs]
            if plan.steps.updated:
                refuse_overlap(
                    call, updated, {tensor: block in plan.steps.updated for block, tensor in residents.items()}
                )
            inputs = conformed(call, plan)
            with torch.cuda.device(device) if device.type == "cuda" else nullcontext():
                replays = entry.is_replayed and not torch.cuda.is_current_stream_capturing()
                results = self._replayer.run(plan, inputs, residents) if replays else plan.run(inputs, residents)
            for tensor, used, is_updated in zip(given, inputs, updated, strict=True):
                if is_updated and used is not tensor:
                    tensor.copy_(used)
            placed = [each.to(place) for each, place in zip(results, plan.result_devices, strict=True)]
            return plan.outline.filled(placed, call)

    def report(self) -> EngineReport:
        """Describes the plan that was used last."""
        with self._lock:
            if not self._entries:
                raise ArgumentError("the engine has nothing to report, because it has not been called since it changed")
            return EngineReport.of(next(reversed(self._entries.values())).plan)

    def refresh(self) -> None:
        """Renews the rearranged copies of weights, which `report().derived` lists.

        Needed only after such a weight was changed in a way that PyTorch does not count, as through `.data`.
        """
        with self._lock, MODULE_LOCK, torch.no_grad():
            for entry in self._entries.values():
                if entry.is_current():
                    entry.plan.set_up()

    def save(self, path: str | os.PathLike[str]) -> None:
        """Writes one file for `load_engine`, with a plan for each set of shapes that the engine has met."""
        with self._lock, MODULE_LOCK, torch.no_grad():
            entries = list(self._entries.values())
            is_current = self._is_current()
            if not (entries and is_current and all(each.is_current() for each in entries)):
                raise ArgumentError("the engine cannot be saved, because it has not been called since it changed")
            entries = [entry for entry in entries if entry.plan.machine == entries[-1].plan.machine]
            for entry in entries:
                self._follow_weights(entry)
            writer.save(Path(path), self._signature, {entry.plan: entry.example for entry in entries})

    def _prepare(self, call: Call) -> tuple[_Entry, Memory]:
        """The plan for a call, up to date with the module, and the tensors that it reads besides the inputs."""
        with self._lock:
            if call.structure not in self._structures:
                self._structures.append(call.structure)
            key = self._structures.index(call.structure), call.traits, self._device_of(call), state.precision()
            with MODULE_LOCK:
                entry = self._entries.get(key)
                if not self._is_current() or (entry is not None and not entry.is_current()):
                    self._discard_plans()
                    entry = None
            entry = self._entries[key] = entry or self._compile(call, key[2])
            self._entries.move_to_end(key)
            while len(self._entries) > MOST_PLANS:
                self._replayer.forget([self._entries.popitem(last=False)[1].plan])
            self._follow_weights(entry)
            return entry, entry.residents

    def _is_current(self) -> bool:
        return self._snapshot is not None and self._snapshot.is_current()

    def _discard_plans(self) -> None:
        self._replayer.forget([each.plan for each in self._entries.values()])
        self._entries.clear()

    def _follow_weights(self, entry: _Entry) -> None:
        addresses, versions = state.addresses(entry.weights), state.versions(entry.sources)
        if addresses != entry.addresses or entry.has_strays:
            if entry.addresses is not None:
                self._replayer.forget([entry.plan])
            entry.residents = entry.plan.residents()
        if addresses != entry.addresses or versions != entry.versions:
            entry.plan.set_up()
        entry.addresses, entry.versions = addresses, versions

    def _unwatched(self) -> Iterable[object]:
        """Attributes whose contents reach the kernels by some other way than the trace."""
        return ()

    def _device_of(self, call: Call) -> torch.device:
        """That of the inputs. As in PyTorch, a tensor with no axes may be on the CPU whatever the others are on."""
        with MODULE_LOCK:
            tensors = chain(call.tensors, self._module.parameters(), self._module.buffers())
            found = next((x.device for x in tensors if x.dim() or x.device.type != "cpu"), None)
        on_gpu = Target.parse(self._settings.target).kind == "cuda" if found is None else False
        return found or (torch.device("cuda", torch.cuda.current_device()) if on_gpu else torch.device("cpu"))

    @torch.inference_mode(False)
    def _compile(self, call: Call, device: torch.device) -> _Entry:
        if self._shapes is not None:
            self._shapes.check(call)
        if device.type == "meta":
            raise ArgumentError("meta tensors hold no data, so an engine cannot run on them")
        machine = Machine.find(self._settings.target, device)
        with torch.no_grad():
            example = example_of(call, device)
            plan = make_plan(self._module, self._function, example, machine, self._settings, self._habits)
        for block, tensor in plan.steps.given.items():
            if tensor.device != device and tensor.dim():
                raise ArgumentError(f"`{block.name}` is on device {tensor.device}, but the inputs are on {device}")
        with MODULE_LOCK:
            self._snapshot = state.Snapshot(self._module, self._unwatched())
        for step in plan.steps.run:
            if isinstance(step, ForeignCall) and step.node.reason and step.node.name not in self._reported:
                self._reported.add(step.node.name)
                warnings.warn(f"`{step.node.name}` runs in PyTorch, because {step.node.reason}", stacklevel=6)
        return _Entry(plan, call)


def compile_model(
    module: nn.Module,
    args: Sequence[Any],
    kwargs: Mapping[str, Any] | None = None,
    *,
    target: str = "auto",
    dynamic_shapes: Any = None,
    tune: bool = False,
) -> Engine:
    """Compiles `module` for inference on arguments like `args` and `kwargs`, whose values do not matter.

    `dynamic_shapes` names the sizes that may vary, as for `torch.export.export`. With `tune`, the best few schedules of
    each product, convolution and attention are timed, where otherwise a cost model picks one.
    """
    if not isinstance(module, nn.Module):
        raise ArgumentError(f"compile_model takes a torch.nn.Module, not {type(module).__name__}")
    if not isinstance(args, tuple | list):
        raise ArgumentError(f"args must be a tuple of example arguments, not {type(args).__name__}", help="write (x,)")
    signature = inspect.signature(module.forward)
    engine = Engine(module, module, signature, Settings(target, dynamic_shapes is not None, tune))
    call = Call.of(signature, args, kwargs or {})
    refuse_gradients(call)
    engine._shapes = Shapes(call.with_tensors([each.detach() for each in call.tensors]), dynamic_shapes)
    with torch.no_grad():
        engine._prepare(call)
    return engine
