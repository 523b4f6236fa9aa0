"""The object that stands in for a module."""

import inspect
import logging
import os
import threading
import warnings
from collections import OrderedDict, deque
from collections.abc import Callable, Collection, Hashable, Mapping, Sequence
from contextlib import nullcontext
from dataclasses import replace
from functools import partial
from itertools import chain
from pathlib import Path
from typing import Any

import torch
from torch import nn

from tilewright.backends.cuda.chips import Chip
from tilewright.compiler.targets import Target
from tilewright.errors import ArgumentError, KernelFault, ProgramError, ResourceError, TilewrightError
from tilewright.executor.arguments import Call
from tilewright.executor.boundary import OverlapError, check_placement, refuse_gradients
from tilewright.executor.library import writer as library
from tilewright.executor.ranges import Varying
from tilewright.executor.replay import Replayer
from tilewright.executor.saved import writer
from tilewright.graph.codegen.plan import Plan
from tilewright.graph.codegen.steps import ExternStep
from tilewright.graph.engine.ahead import build_ahead
from tilewright.graph.engine.entries import MOST_STATES, Entries
from tilewright.graph.engine.entry import BoundCall, Entry
from tilewright.graph.engine.probes import Tracer
from tilewright.graph.engine.report import EngineReport
from tilewright.graph.engine.saving import Example, Saver
from tilewright.graph.engine.shapes import Extents, Shapes, symbolic_shapes
from tilewright.graph.frontend import ambient
from tilewright.graph.frontend.capture import TRACING_LOCK, Capture, Contract, Door, Refusal, capture
from tilewright.graph.pipeline import Settings, collector_paused, make_plan
from tilewright.guards import Guards
from tilewright.ir.locks import fork_safe
from tilewright.ir.size import Size
from tilewright.kernels.core.device import Machine
from tilewright.torch_private import DisableAutocast, DisableTorchFunction, TreeSpec, len_torch_function_stack

MOST_EXAMPLES = 256
log = logging.getLogger("tilewright")


class OutOfMemoryError(ResourceError, torch.OutOfMemoryError):
    """It is PyTorch's error too, so that a caller's handler for that still works."""


class Unplanned(TilewrightError):
    """A drop-in engine cannot serve a call, which has had no effect. So PyTorch still can."""

    def __init__(self, cause: Exception) -> None:
        super().__init__(str(cause))
        self.cause = cause


class Engine:
    """A compiled module, which is called like the module. It reads the module's weights where they are.

    It keeps a plan for each region of shapes, set of other arguments and state of the module that it has seen.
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
        self._entries = Entries()
        self._refusals: deque[tuple[Hashable, Guards, Refusal]] = deque(maxlen=MOST_STATES)
        self._examples: OrderedDict[Hashable, Example] = OrderedDict()
        self._last_report: EngineReport | None = None
        self._replayer = replayer or Replayer()
        self._reported: set[str] = set()
        self._lock = fork_safe(threading.RLock())

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        try:
            if self._settings.door == "drop-in":
                return self._drop_in(args, kwargs)
            call = Call.of(self._signature, args, kwargs)
            refuse_gradients(call)
            if observer := ambient.observer():
                raise ArgumentError(f"an engine cannot run under {observer}, which would not see its kernels")
            with torch.no_grad():
                return self._prepare(call).run()
        except torch.OutOfMemoryError as error:
            message = str(error)
        # Raised out here, the error keeps no frame alive that holds the failed call's tensors.
        raise self.out_of_memory(message, args, kwargs)

    def out_of_memory(self, message: str, args: Sequence[Any], kwargs: Mapping[str, Any]) -> OutOfMemoryError:
        """Gives back the arena, and explains PyTorch's `message`."""
        self._replayer.release()
        shapes = ", ".join(str(tuple(x.shape)) for x in Call.of(self._signature, args, kwargs).tensors if x.dim() > 1)
        return OutOfMemoryError(
            f"the GPU ran out of memory in {type(self._module).__name__}, on inputs of shape {shapes}",
            note=". ".join(message.split(". ")[:3]),
            help="use a smaller batch or size; the module is unharmed, and the engine has given back its arena",
        )

    def _drop_in(self, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Any:
        try:
            bound = self._prepare(Call.of(self._signature, args, kwargs))
        except (torch.OutOfMemoryError, Warning):
            raise
        except Exception as error:
            raise Unplanned(error) from error
        try:
            return bound.run()
        except OverlapError as error:
            raise Unplanned(error) from error
        except TilewrightError as fault:
            if bound.entry.plan.steps.updated:
                raise
            raise Unplanned(KernelFault(fault.message)) from fault

    @property
    def name(self) -> str:
        return type(self._module).__name__

    @property
    def has_run(self) -> bool:
        return bool(self._entries) or self._last_report is not None

    def report(self) -> EngineReport:
        """Describes the plan that was used last."""
        with self._lock:
            if self._entries:
                return EngineReport.of(self._entries.latest.plan)
            if self._last_report is None:
                raise ArgumentError("the engine has nothing to report, because it has not been called")
            return self._last_report

    def refresh(self) -> None:
        """Discards the plans and frees their memory. No right answer needs this."""
        with self._lock:
            self._last_report = self.report() if self._entries else self._last_report
            self._entries.clear()
            self._refusals.clear()

    def release_arena(self) -> None:
        """Frees the memory of its CUDA graphs, and keeps the plans."""
        self._replayer.release()

    def release_weights(self) -> None:
        """Keeps the plans, but none of the module's tensors alive."""
        with self._lock:
            self._release_stale(None)

    def save(self, path: str | os.PathLike[str]) -> None:
        """Writes one file for `load_engine`: the module as it is now, for its declared ranges or the regions met."""
        with self._lock, torch.no_grad(), collector_paused():
            writer.save(Path(path), self._signature, *self._saved_plans())

    def export_library(self, folder: str | os.PathLike[str], name: str | None = None) -> None:
        """Writes what `save` would as a C library: `NAME.h`, `libNAME.so`, `NAME.safetensors` and `NAME_source/`.

        Its functions' names begin with `name`, which by default is the folder's.
        """
        name = library.library_name(Path(folder), name)
        with self._lock, torch.no_grad(), collector_paused():
            named = dict(self._module.named_parameters(remove_duplicate=False))
            buffers = dict(self._module.named_buffers(remove_duplicate=False))
            library.export(Path(folder), name, *self._saved_plans(), {**named, **buffers})

    def _saved_plans(self) -> tuple[Chip | None, list[writer.SavedPlan]]:
        """With the chip that they are for."""
        if not self._examples:
            raise ArgumentError("the engine cannot be saved, because it has not been called")
        device = self._device_of(next(reversed(self._examples.values())).call())
        examples = [each for each in self._examples.values() if self._device_of(each.call()) == device]

        def trace(call: Call, shapes: Sequence[Sequence[Size]]) -> Capture:
            return capture(self._module, self._function, call, device, "file", self._opaque(), shapes)

        declared = None if self._settings.tune else self._shapes
        saver = Saver(self._plan_to_save, Tracer(self._symbolic_shapes, trace), declared)
        for example in examples:
            saver.add(example)
        return self._machine(device).target.chip, saver.plans

    def _plan_to_save(self, call: Call, extents: Extents) -> tuple[Plan, Contract]:
        if extents == call.shapes and (found := self._find(call, self._key(call))):
            contract = found.entry.contract
            if not (contract.has_effects or contract.outline.has_arguments or contract.sources or contract.carried):
                return found.entry.plan, contract
        plan, captured = self._compile(call, "file", extents)
        plan.set_up()
        return plan, captured.contract

    # ---- Finding the plan for a call ----

    def _key(self, call: Call) -> Hashable:
        if call.structure not in self._structures:
            self._structures.append(call.structure)
        return self._structures.index(call.structure), call.traits, self._device_of(call), ambient.switches()

    def _prepare(self, call: Call) -> BoundCall:
        with self._lock:
            key = self._key(call)
            if found := self._find(call, key):
                return found
            with TRACING_LOCK:  # The state may have been that which another thread's trace had not yet undone.
                found = self._find(call, key)
            for _ in range(3):
                if found := found or self._add(call, key):
                    return found
            raise Refusal(f"{type(self._module).__name__} cannot be compiled, because its state keeps changing")

    def _candidates(self, call: Call, key: Hashable, shapes: Hashable) -> list[Entry]:
        """Inputs whose axes lie otherwise than a plan's are copied only into the layout of a declared example.

        Otherwise a result's strides and bits would depend on how the inputs of earlier calls lay.
        """
        orders = call.orders, self._shapes and self._shapes.orders
        return [entry for entry in self._entries.candidates(key, shapes) if entry.orders in orders]

    def _find(self, call: Call, key: Hashable) -> BoundCall | None:
        objects, tensors, shapes, has_changed = call.objects, call.tensors, call.shapes, False
        for entry in self._candidates(call, key, shapes):
            if (sizes := entry.sizes_for(tensors)) is not None:
                if (binding := entry.match(call, objects, sizes)) is not None:
                    self._entries.use(entry)
                    if not entry.is_met:
                        self._note_example(entry, call)
                    if entry.follow_weights() or has_changed:
                        self._release_stale(entry)
                    entry.plan.build_for(sizes)
                    return BoundCall(entry, call, binding, sizes)
                has_changed = True
        for refused, guards, refusal in self._refusals:
            if refused == (key, shapes) and guards.match(objects) is not None:
                raise refusal.bare()
        return None

    def _release_stale(self, current: Entry | None) -> None:
        """Plans for other states must not keep alive the weights that the module has dropped."""
        for entry in self._entries:
            if current is None or (entry is not current and not entry.holds_only(current)):
                entry.release()
        for _, guards, _ in self._refusals:
            guards.release()

    @collector_paused()
    def _add(self, call: Call, key: Hashable) -> BoundCall | None:
        """`None` if another thread has changed the state meanwhile."""
        self._admit(call, key)
        if self._entries.candidates(key, call.shapes):
            alike = self._candidates(call, key, call.shapes)
            same = (each.guards.difference for each in alike if each.sizes_for(call.tensors) is not None)
            change = next(same, "a shape" if alike else "the order of an input's axes in memory")
            log.info("%s is traced again, since %s has changed", type(self._module).__name__, change)
        try:
            plan, captured = self._compile(call, self._settings.door)
        except Refusal as refusal:
            if refusal.guards is not None:
                self._refusals.appendleft(((key, call.shapes), refusal.guards, refusal.bare()))
            raise
        self._note_example(self._keep(call, key, plan, captured, call.shapes), call)
        with TRACING_LOCK:
            return self._find(call, key)

    def _note_example(self, entry: Entry, call: Call) -> None:
        """For `save`."""
        self._examples[form := (entry.key, entry.region, tuple(entry.contract.layouts or ()))] = Example(call)
        self._examples.move_to_end(form)
        while len(self._examples) > MOST_EXAMPLES:
            self._examples.popitem(last=False)
        entry.is_met = True

    def _keep(self, call: Call, key: Hashable, plan: Plan, captured: Capture, extents: Extents) -> Entry:
        """The plan was made for inputs of these `extents`."""
        self._entries.add(entry := Entry(key, call.orders, plan, captured, self._replayer))
        for step in plan.steps.run:
            if isinstance(step, ExternStep) and step.node.reason and step.node.name not in self._reported:
                self._reported.add(step.node.name)
                warnings.warn(f"`{step.node.name}` runs in PyTorch, because {step.node.reason}", stacklevel=6)
        return entry

    def _plan_at(self, call: Call, extents: Extents) -> Plan | None:
        """For a call like this one but for its shapes, in a state that has not changed. None if it is refused."""
        key = self._key(call)
        blanks = [x.new_empty(shape, device="meta") for x, shape in zip(call.tensors, extents, strict=True)]
        for entry in self._candidates(call, key, tuple(extents)):
            if entry.sizes_for(blanks) is not None:
                return entry.plan
        try:
            entry = self._keep(call, key, *self._compile(call, self._settings.door, extents), extents)
        except Refusal:
            return None
        entry.guards.match(call.objects)  # The first match is slow, and would be some later call's.
        return entry.plan

    def _admit(self, call: Call, key: Hashable) -> None:
        """Raises if no plan is to be made for this call."""
        if self._shapes is not None:
            self._shapes.check(call)

    def _varying(self, call: Call) -> list[tuple[bool, ...]]:
        """Which axes of each tensor are traced as symbols, if no ranges were declared. The module pins what it fixes.

        That is so from the first call on, since a shape's result must not depend on which shapes came before it.
        """
        return [(not isinstance(each, nn.Parameter),) * each.dim() for each in call.tensors]

    def _symbolic_shapes(self, call: Call, extents: Extents) -> Sequence[Sequence[Size]]:
        if self._settings.tune:  # Timings hold for one shape.
            return extents
        if self._shapes is not None:
            return symbolic_shapes(extents, self._shapes.rules(call))
        return symbolic_shapes(extents, [[Varying() if x else None for x in axes] for axes in self._varying(call)])

    def _opaque(self) -> Collection[object]:
        """Objects whose contents reach the kernels by some other way than the trace."""
        return ()

    def _device_of(self, call: Call) -> torch.device:
        """That of the inputs. As in PyTorch, a tensor with no axes may be on the CPU whatever the others are on."""
        tensors = chain(call.tensors, self._module.parameters(), self._module.buffers())
        found = next((x.device for x in tensors if x.dim() or x.device.type != "cpu"), None)
        on_gpu = Target.parse(self._settings.target).kind == "cuda" if found is None else False
        return found or (torch.device("cuda", torch.cuda.current_device()) if on_gpu else torch.device("cpu"))

    def _machine(self, device: torch.device) -> Machine:
        """With its tensors on the host, an engine may be built for a named chip, to be saved but not called."""
        target = Target.parse(self._settings.target)
        is_cross = device.type == "cpu" and target.kind == "cuda" and target.chip and self._settings.door == "engine"
        if not is_cross or self._settings.tune:
            return Machine.find(self._settings.target, device)
        return replace(Machine.find(self._settings.target, torch.device("meta")), device=device)

    def _compile(self, call: Call, door: Door, extents: Extents | None = None) -> tuple[Plan, Capture]:
        """For the region that the call's shapes lie in, or else `extents`."""
        device = self._device_of(call)
        if device.type == "meta":
            raise ArgumentError("meta tensors hold no data, so an engine cannot run on them")
        machine = self._machine(device)
        for position in range(len(call.tensors)):
            check_placement(call, position, device)
        shapes = self._symbolic_shapes(call, extents or call.shapes)
        captured = capture(self._module, self._function, call, device, door, self._opaque(), shapes)
        try:
            with torch.inference_mode(False), torch.no_grad(), DisableAutocast(), _without_default_device():
                return make_plan(captured.trace, machine, self._settings), captured
        except ProgramError as error:
            raise Refusal.of(self._module, error.message, error.span, error.help, captured.contract.guards) from error


def _without_default_device() -> Any:
    return DisableTorchFunction() if len_torch_function_stack() else nullcontext()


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

    `dynamic_shapes` names the sizes that may vary, as for `torch.export.export`, and their ranges are built for. With
    `tune`, the best few schedules of each GEMM, convolution and attention are timed, and no cost model picks.
    """
    if not isinstance(module, nn.Module):
        raise ArgumentError(f"compile_model takes a torch.nn.Module, not {type(module).__name__}")
    if not isinstance(args, tuple | list):
        raise ArgumentError(f"args must be a tuple of example arguments, not {type(args).__name__}", help="write (x,)")
    signature = inspect.signature(module.forward)
    engine = Engine(module, module, signature, Settings(target, tune))
    call = Call.of(signature, args, kwargs or {})
    refuse_gradients(call)
    with torch.no_grad():
        engine._key(call)
        engine._shapes = Shapes(call.with_tensors([each.detach() for each in call.tensors]), dynamic_shapes)
        engine._prepare(call)
        if dynamic_shapes is not None and not tune:
            with collector_paused():
                build_ahead(call.shapes, engine._shapes.rules(call), partial(engine._plan_at, call))
            engine._prepare(call)  # So that the report is for the example.
    return engine
