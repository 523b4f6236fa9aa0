"""An engine that was read from a file. It needs neither the model nor, on its own chip, a compiler."""

import inspect
import json
import os
import threading
from collections.abc import Mapping, Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from tilewright.errors import ArgumentError, ToolchainError
from tilewright.executor.arguments import Call
from tilewright.executor.boundary import Footprint, check_placement, refuse_gradients, refuse_overlap
from tilewright.executor.executable import Kernel, View
from tilewright.executor.executor import Executor
from tilewright.executor.instance import State
from tilewright.executor.replay import Replayer, StreamOrder
from tilewright.executor.saved import changes, file, format_1, trees
from tilewright.executor.saved.argument_guards import ArgumentGuards, identities
from tilewright.executor.saved.file import Json
from tilewright.executor.saved.manifest import decode_executable, decode_kernels
from tilewright.ir import host
from tilewright.ir.expr import Expr
from tilewright.ir.locks import fork_safe
from tilewright.runtime import driver
from tilewright.runtime.cuda import GpuKernel
from tilewright.runtime.gpu_module import check_fit


@dataclass(frozen=True)
class _Plan:
    """`updated` says of each input whether a call changes it."""

    executor: Executor
    state: State
    guards: ArgumentGuards
    updated: list[bool]
    arguments: Json
    result: Json
    changes: Json
    to_host: list[bool]

    @staticmethod
    def of(fields: Json, kernels: Sequence[Kernel], buffers: Mapping[str, Tensor], device: torch.device) -> "_Plan":
        executable, names = decode_executable(fields["executable"], kernels)
        executor = Executor(executable, device)
        executor.dispatcher.functions()
        return _Plan(
            executor,
            {block: buffers[name] for block, name in names.items()},
            ArgumentGuards(**fields["guards"]),
            [view.block in executable.updated for view in executable.inputs],
            *(fields[name] for name in ("arguments", "result", "changes", "to_host")),
        )

    @property
    def inputs(self) -> Sequence[View]:
        return self.executor.executable.inputs


def _key(arguments: Json, tensors: Sequence[Tensor | View]) -> str:
    return json.dumps([arguments, [(str(tensor.dtype), tensor.shape) for tensor in tensors]])


def _in_words(arguments: Json, tensors: Sequence[Tensor | View]) -> str:
    class Shown(str):
        __repr__ = str.__str__

    shapes = (", ".join(host.text(n) if isinstance(n, Expr) else str(n) for n in x.shape) for x in tensors)
    shown = [Shown(f"{str(x.dtype).removeprefix('torch.')}[{shape}]") for x, shape in zip(tensors, shapes, strict=True)]
    return "({})".format(", ".join(f"{name}={value!r}" for name, value in trees.decode(arguments, shown).items()))


def _signature(parameters: Json) -> inspect.Signature:
    """Any may be left out, since a plan matches only the very arguments that it was compiled for."""
    kinds = [(each["name"], getattr(inspect.Parameter, each["kind"].upper())) for each in parameters]
    return inspect.Signature(
        [
            inspect.Parameter(name, kind, default=inspect.Parameter.empty if "VAR" in kind.name else None)
            for name, kind in kinds
        ]
    )


class LoadedEngine:
    """Is called like the module, with the shapes and plain arguments that the engine had met when it was saved.

    It owns its weights and state. Since a call may update those, calls run one after another.
    """

    def __init__(
        self, manifest: Json, kernels: Sequence[Kernel], state: Mapping[str, Tensor], device: torch.device
    ) -> None:
        self._device, self._signature = device, _signature(manifest["parameters"])
        buffers = {name: tensor.to(device, copy=True) for name, tensor in state.items()}
        self._order = StreamOrder(buffers.values()) if device.type == "cuda" else None
        self._lock, self._replayer = fork_safe(threading.Lock()), Replayer()
        self._plans = [_Plan.of(each, kernels, buffers, device) for each in manifest["plans"]]
        self._symbolic = [plan for plan in self._plans if plan.executor.executable.symbols]
        self._by_shape: dict[str, list[_Plan]] = {}
        for plan in (plan for plan in reversed(self._plans) if not plan.executor.executable.symbols):
            self._by_shape.setdefault(_key(plan.arguments, plan.inputs), []).append(plan)
        parameters = self._signature.parameters.values()
        self._named = {each.name for each in parameters if each.kind in (each.POSITIONAL_OR_KEYWORD, each.KEYWORD_ONLY)}
        self._orders = [
            list(trees.decode(plan.arguments, plan.inputs).get(each.name, ()))
            for plan in self._plans
            for each in parameters
            if each.kind is each.VAR_KEYWORD
        ]

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        call = Call.of(self._signature, args, self._in_saved_order(kwargs))
        refuse_gradients(call)
        plan, given = self._plan_for(call), call.tensors
        if any(plan.updated):  # Of the tensors that the trace knew to be one, it used the first.
            refuse_overlap(call, (Footprint.of(given[k], plan.updated[k]) for k in set(plan.guards.same)))
        on_device = nullcontext() if self._order is None else torch.cuda.device(self._device)
        with self._lock, torch.no_grad(), on_device, self._in_stream_order():
            results = plan.executor.call(given, plan.state, self._replayer)
        if any(plan.updated):
            torch.autograd.graph.increment_version(
                [x for x, updated in zip(given, plan.updated, strict=True) if updated]
            )
        results = [each.cpu() if to_host else each for each, to_host in zip(results, plan.to_host, strict=True)]
        changes.apply(plan.changes, call.given, results)
        return trees.decode(plan.result, results)

    def _in_stream_order(self) -> AbstractContextManager[None]:
        return nullcontext() if self._order is None or torch.cuda.is_current_stream_capturing() else self._order.use()

    def _in_saved_order(self, kwargs: dict[str, Any]) -> dict[str, Any]:
        """Those that go to `**kwargs` are matched by name, unless a plan has them in this very order."""
        extra = [name for name in kwargs if name not in self._named]
        orders = [order for order in self._orders if set(order) == set(extra)]
        return kwargs if not orders or extra in orders else dict.fromkeys(orders[-1]) | kwargs

    def _plans_for_shapes(self, call: Call) -> list[_Plan]:
        for position in range(len(call.tensors)):
            check_placement(call, position, self._device)
        tensors = [tensor.detach() for tensor in call.tensors]  # One may have been passed twice.
        arguments = trees.encode(call.with_tensors(tensors).arguments, tensors)
        found = self._by_shape.get(_key(arguments, tensors), []) + [
            plan
            for plan in reversed(self._symbolic)
            if _key(plan.arguments, ()) == _key(arguments, ()) and plan.executor.sizes_for(tensors)
        ]
        if found:
            return found
        saved = " and ".join(dict.fromkeys(_in_words(plan.arguments, plan.inputs) for plan in self._plans))
        raise ArgumentError(
            f"the engine was saved for the arguments {saved}, but was given {_in_words(arguments, tensors)}",
            help="call the engine with each set of shapes that is needed before saving it",
        )

    def _plan_for(self, call: Call) -> _Plan:
        """One that was traced with the same tensors passed twice comes first, as it gives the live engine's bits."""
        tensors, plans = call.tensors, self._plans_for_shapes(call)
        same = identities(tensors)
        serving = sorted((plan for plan in plans if plan.guards.serves(same)), key=lambda x: x.guards.same != same)
        misfits = []
        for plan in serving:
            if not (misfit := plan.guards.misfit(tensors)):
                return plan
            misfits.append(misfit)
        names, help = call.tensor_names, "call the engine with such arguments before saving it"
        if misfits:
            position, wanted = misfits[0]
            message = f"input `{names[position]}` must {wanted}, because what the module does may depend on that"
            raise ArgumentError(message, help=help)
        twice = ", ".join(f"`{names[k]}` is `{names[first]}`" for k, first in enumerate(same) if first != k)
        raise ArgumentError(
            f"the engine was not saved for a call in which {twice or 'all tensors are distinct'}",
            note="what the module does depends on which of its inputs are one tensor",
            help=help,
        )


def check_gpu(target: Json, kernels: Sequence[Kernel], device: int) -> None:
    """Refuses before anything is put on the GPU."""
    if not driver.runs_code_for(target["capability"], device):
        major, minor = driver.capability(device)
        raise ToolchainError(
            f"the engine was saved for {target['arch']}, but GPU {device} is an sm_{major}{minor}",
            help="compile the model and save it again on this GPU",
        )
    for kernel in kernels:
        assert isinstance(kernel, GpuKernel)
        check_fit(kernel.cubin, kernel.launches, device)


@torch.inference_mode(False)
def load_engine(path: str | os.PathLike[str]) -> LoadedEngine:
    """Reads what `engine.save` wrote, onto the current GPU if it is for one. The file holds code: trust its source."""
    with file.read(Path(path)) as (manifest, code, state):
        manifest = manifest if "kernels" in manifest else format_1.convert(manifest)
        kernels = decode_kernels(manifest, code)
        if manifest["target"]["kind"] == "cpu":
            return LoadedEngine(manifest, kernels, state, torch.device("cpu"))
        driver.require_gpu()
        torch.cuda.init()
        device = driver.current_device()
        check_gpu(manifest["target"], kernels, device)
        driver.enter_context(device)
        return LoadedEngine(manifest, kernels, state, torch.device("cuda", device))
