"""The forward and the backward of a training step, as AOTAutograd calls them."""

import threading
import warnings
from collections.abc import Hashable, Sequence
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor, fx

from tilewright import torch_private
from tilewright.compiler.targets import Target
from tilewright.errors import ArgumentError, TilewrightError
from tilewright.executor.boundary import are_aligned, lies_as
from tilewright.executor.executable import Sizes, value_of
from tilewright.graph.codegen.steps import ExternStep
from tilewright.graph.engine.report import EngineReport
from tilewright.graph.frontend import ambient
from tilewright.graph.frontend.capture import TRACING_LOCK
from tilewright.graph.frontend.layouts import strides_in_order
from tilewright.graph.frontend.outline import Source
from tilewright.graph.pipeline import Settings, collector_paused, make_plan
from tilewright.graph.training import backward
from tilewright.graph.training.aten_graphs import copied, drop_dead_code, is_of_backward, is_tangent
from tilewright.graph.training.changing_inputs import is_alias
from tilewright.graph.training.padded_rows import real_gradient
from tilewright.graph.training.saved_results import mark_as_saved
from tilewright.graph.training.sums import join_embeddings, join_gemms, scale_results, share_right_operands
from tilewright.graph.training.translation import Translated, can_carry, translate
from tilewright.ir.locks import fork_safe
from tilewright.kernels.core.device import Machine
from tilewright.torch_private import (
    DisableAutocast,
    DisableTorchFunction,
    TensorGuards,
    current_dispatch_mode,
    has_storage,
    outside_tracing,
    pop_dispatch_mode,
)

MOST_PLANS = 64


class _Bound(NamedTuple):
    """A plan's inputs. If it `conforms`, each lies as the plan expects."""

    tensors: list[Tensor]
    sizes: Sizes
    conforms: bool


class _Planned:
    """A plan, and how the graph's inputs and outputs are its own."""

    def __init__(self, translated: Translated, machine: Machine, settings: Settings) -> None:
        self.inputs, self.outputs = translated.inputs, translated.outputs
        self.plan = make_plan(translated.trace, machine, settings)
        self._is_set_up = self.plan.set_up()
        self.residents = self.plan.residents()
        bases = (each.base for each in self.outputs if isinstance(each, Source))
        self._returned = {base[1] for base in bases if isinstance(base, tuple) and base[0] == "input"}
        self._shown_and_saved = translated.shown_and_saved
        self._last: tuple[Any, Sizes] | None = None
        self._moved = [(k, each) for k, each in enumerate(self.plan.result_devices) if each != machine.device]

    def bind(self, arguments: Sequence[Any]) -> _Bound | None:
        """None unless it serves this call. Inputs that are like those of the last call are checked all at once."""
        inputs, device = self.inputs, self.plan.machine.device
        if not all(can_carry(arguments[k]) for k in inputs.carried):
            return None
        tensors = [arguments[k] for k in inputs.tensors]
        tensors += [torch.empty((0, arguments[k]), dtype=torch.float32, device=device) for k in inputs.carried]
        if not all(arguments[k] == x for k, x in inputs.fixed.items()):
            return None
        if self._last and self._last[0].check(*tensors) and are_aligned(tensors) and self._is_set_up:
            return _Bound(tensors, self._last[1], conforms=True)
        if (sizes := self.plan.serves(tensors)) is None:
            return None
        self._is_set_up = self._is_set_up or self.plan.set_up()
        self.plan.build_for(sizes)
        if conforms := all(map(partial(lies_as, device=device), tensors, self.plan.instance.inputs)):
            self._last = TensorGuards(*tensors, dynamic_dims_sizes=None, dynamic_dims_strides=None), sizes
        return _Bound(tensors, sizes, conforms)

    def run(self, arguments: list[Any], bound: _Bound) -> list[Any]:
        """Empties the lists of tensors, so that each saved one is freed after its last reader."""
        returned: Any = {position: arguments[position] for position in self._returned}
        arguments.clear()
        results, sizes = (
            self.plan.executor.consume(bound.tensors, self.residents, bound.sizes, conforms=bound.conforms),
            bound.sizes,
        )
        for position in self._shown_and_saved:
            mark_as_saved(results[position])
        for position, device in self._moved:
            results[position] = results[position].to(device)
        return [
            each.of(results, returned, _no_part, sizes) if isinstance(each, Source) else value_of(each, sizes)
            for each in self.outputs
        ]


def _no_part(part: object) -> None:
    raise AssertionError(part)


class Half:
    """One graph. It has a plan for each region of shapes, and for each set of gradients that it is not given.

    A forward's first `visible` results are the module's own. A backward has None for that.
    """

    def __init__(self, module: fx.GraphModule, settings: Settings, visible: int | None) -> None:
        self._module, self._settings, self._visible = module, settings, visible
        self._placeholders = module.graph.find_nodes(op="placeholder")
        self._tangents = [position for position, node in enumerate(self._placeholders) if is_tangent(node)]
        self._plans: dict[Hashable, list[_Planned]] = {}
        self._latest: _Planned | None = None
        self._reported: set[str] = set()
        self._is_refused = False
        self._lock = fork_safe(threading.RLock())

    @property
    def has_run(self) -> bool:
        return self._latest is not None

    def report(self) -> EngineReport:
        """Describes the plan that was used last."""
        if self._latest is None:
            raise ArgumentError("the engine has nothing to report, because it has not been called")
        return EngineReport.of(self._latest.plan)

    def refresh(self) -> None:
        """Discards the plans and frees their memory."""
        with self._lock:
            self._plans.clear()

    def __call__(self, arguments: list[Any]) -> Sequence[Any]:
        if isinstance(current_dispatch_mode(), torch_private.AliasCheckMode):  # AOTAutograd's own, around a first call.
            with pop_dispatch_mode():
                return self(arguments)
        for position in self._tangents:
            arguments[position] = real_gradient(arguments[position])
        missing = tuple([position for position in self._tangents if arguments[position] is None])
        observer = ambient.observer()
        if not all(arguments[k] is None or has_storage(arguments[k]) for k in self._tangents):
            observer = "vmap"
        with torch.no_grad(), DisableAutocast():
            if observer:
                self._warn(f"a {self._name} runs in PyTorch, because it is called under {observer}")
            elif not self._is_refused:
                with DisableTorchFunction():
                    if found := self._find(arguments, missing):
                        return found[0].run(arguments, found[1])
            return self._in_pytorch(arguments)

    @property
    def _name(self) -> str:
        return "backward" if self._visible is None else "forward"

    def _warn(self, message: str) -> None:
        if message not in self._reported:
            self._reported.add(message)
            warnings.warn(message, stacklevel=2)

    def _find(self, arguments: list[Any], missing: tuple[int, ...]) -> tuple[_Planned, _Bound] | None:
        key = missing, ambient.precision(), torch.are_deterministic_algorithms_enabled()
        with self._lock:
            plans = self._plans.setdefault(key, [])
            planned, bound = next(((x, found) for x in plans if (found := x.bind(arguments))), (None, None))
            if planned is None or bound is None:
                if (planned := self._compile(arguments, missing)) is None:
                    return None
                plans[:] = planned, *plans[: MOST_PLANS - 1]
                bound = planned.bind(arguments)
                assert bound is not None
            self._latest = planned
        return planned, bound

    def _compile(self, arguments: Sequence[Any], missing: Sequence[int]) -> _Planned | None:
        try:
            with collector_paused(), TRACING_LOCK, outside_tracing(None):
                machine = Machine.find(self._settings.target, self._device_of(arguments))
                planned = _Planned(self._translated(arguments, missing), machine, self._settings)
        except (torch.OutOfMemoryError, Warning):
            raise
        except Exception as error:
            self._is_refused = True
            is_ours = isinstance(error, TilewrightError)
            reason = error.message if is_ours else f"compiling it failed with {error!r}, which is a bug in Tilewright"  # type: ignore[attr-defined]
            self._warn(f"a {self._name} runs in PyTorch, because {reason}")
            return None
        for step in planned.plan.steps.run:
            if isinstance(step, ExternStep) and step.node.reason:
                self._warn(f"`{step.node.name}` runs in PyTorch, because {step.node.reason}")
        return planned

    def _translated(self, arguments: Sequence[Any], missing: Sequence[int]) -> Translated:
        module, is_forward = self._module, self._visible is not None
        graph = copied(module.graph) if is_forward else backward.without_gradients(module.graph, missing)
        has_effect = _is_kept_in_forward if is_forward else backward.has_effect
        drop_dead_code(graph, has_effect)
        scale_results(graph)
        join_embeddings(graph)
        join_gemms(graph)
        drop_dead_code(graph, has_effect)
        if is_forward:
            calls = [node for node in graph.nodes if node.op not in ("placeholder", "output") and not is_alias(node)]
            return translate(module, graph, calls, arguments, visible=self._visible)
        share_right_operands(graph)
        return translate(module, graph, backward.ordered(graph), arguments, recomputed=backward.recomputed(graph))

    def _device_of(self, arguments: Sequence[Any]) -> torch.device:
        """A tensor with no axes may be on the CPU in any case."""
        fakes = (node.meta.get("val") for node in self._module.graph.nodes)
        devices = {x.device for x in (*arguments, *fakes) if isinstance(x, Tensor) and (x.dim() or not x.is_cpu)}
        if len(devices - {torch.device("cpu")}) > 1:
            raise ArgumentError("it uses several devices")
        on_gpu = not devices and Target.parse(self._settings.target).kind == "cuda"
        return max(devices, key=lambda each: each.type != "cpu", default=torch.device("cuda" if on_gpu else "cpu"))

    def _in_pytorch(self, arguments: Sequence[Any]) -> Sequence[Any]:
        """The graph's views need its inputs to lie as they were traced, which what our forward saves may not."""
        fakes = [node.meta.get("val") for node in self._placeholders]
        known = {x.node.expr: each for x, each in zip(fakes, arguments, strict=True) if isinstance(x, torch.SymInt)}

        def as_traced(position: int, given: Any, fake: Any) -> Any:
            if given is None and position in self._tangents:
                shape = [x if isinstance(x, int) else int(x.node.expr.subs(known)) for x in fake.shape]
                given = torch.zeros(shape, dtype=fake.dtype, device=fake.device)
            if self._visible is not None or not isinstance(given, Tensor) or not has_storage(given):
                return given
            order = sorted(range(fake.dim()), key=lambda axis: -_hint(fake.stride(axis)))
            node = self._placeholders[position]
            if node.name.startswith("primals") or is_alias(node) or given.permute(order).is_contiguous():
                return given
            return given.new_empty_strided(given.shape, strides_in_order(given.shape, order)).copy_(given)  # type: ignore[arg-type]

        found: Sequence[Any] = self._module(*map(as_traced, range(len(fakes)), arguments, fakes))
        return found


def _is_kept_in_forward(node: fx.Node) -> bool:
    return not is_of_backward(node) and node.is_impure()


def _hint(size: Any) -> int:
    return size if isinstance(size, int) else size.node.hint or 0
