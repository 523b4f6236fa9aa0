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
from tilewright.executor.arguments import Call, axis_order
from tilewright.executor.boundary import Footprint, check_placement, refuse_gradients, refuse_overlap
from tilewright.executor.executable import Kernel, Sizes, View
from tilewright.executor.executor import Executor
from tilewright.executor.instance import State
from tilewright.executor.ranges import Declared, check_ranges
from tilewright.executor.replay import Replayer, StreamOrder
from tilewright.executor.saved import changes, file, format_1, trees
from tilewright.executor.saved.argument_guards import ArgumentGuards, identities
from tilewright.executor.saved.arrays import as_tensors
from tilewright.executor.saved.file import Json
from tilewright.executor.saved.manifest import decode_executable, decode_kernels
from tilewright.executor.saved.signatures import Signature, TensorForm, decode_declared, description_of, signatures_of
from tilewright.ir.locks import fork_safe
from tilewright.runtime import driver
from tilewright.runtime.cuda import GpuKernel
from tilewright.runtime.gpu_module import check_fit


@dataclass(frozen=True)
class _Plan:
    """`updated` says of each input whether a call changes it."""

    executor: Executor
    state: State
    declared: list[Declared] | None
    guards: ArgumentGuards
    updated: list[bool]
    arguments: Json
    result: Json
    changes: Json
    to_host: Json
    example: Json

    @staticmethod
    def of(fields: Json, kernels: Sequence[Kernel], buffers: Mapping[str, Tensor], device: torch.device) -> "_Plan":
        executable, names = decode_executable(fields["executable"], kernels)
        executor = Executor(executable, device)
        executor.dispatcher.functions()
        return _Plan(
            executor,
            {block: buffers[name] for block, name in names.items()},
            decode_declared(fields["declared"], executable),
            ArgumentGuards(**fields["guards"]),
            [view.block in executable.updated for view in executable.inputs],
            *map(fields.get, ("arguments", "result", "changes", "to_host", "example")),
        )

    @property
    def inputs(self) -> Sequence[View]:
        return self.executor.executable.inputs

    def orders(self, sizes: Sizes) -> tuple[tuple[int, ...], ...]:
        views = (view.at(sizes) for view in self.inputs)
        return tuple(axis_order(view.shape, view.strides) for view in views)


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
    """Is called like the module, in the ways that `signatures` lists, with tensors or other libraries' arrays.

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
        self._by_arguments: dict[str, list[_Plan]] = {}
        for plan in reversed(self._plans):
            self._by_arguments.setdefault(json.dumps(plan.arguments), []).append(plan)
        self.signatures = signatures_of(manifest)
        self._description = description_of(manifest, self.signatures)
        parameters = self._signature.parameters.values()
        self._named = {each.name for each in parameters if each.kind in (each.POSITIONAL_OR_KEYWORD, each.KEYWORD_ONLY)}
        self._orders = [
            list(trees.decode(plan.arguments, plan.inputs).get(each.name, ()))
            for plan in self._plans
            for each in parameters
            if each.kind is each.VAR_KEYWORD
        ]

    def __str__(self) -> str:
        return self._description

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        call, arrays = as_tensors(Call.of(self._signature, args, self._in_saved_order(kwargs)))
        refuse_gradients(call)
        given = call.tensors
        for position, tensor in enumerate(given):
            if id(tensor) not in arrays or not tensor.is_cpu:  # An array in the host's memory is copied over.
                check_placement(call, position, self._device)
        plan, sizes = self._plan_for(call)
        for position in (k for k, x in enumerate(given) if plan.updated[k] and not arrays.get(id(x), True)):
            raise ArgumentError(f"input `{call.tensor_names[position]}` is updated in place, but cannot be written")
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
        changes.apply(plan.changes, call.given, results, sizes)
        return trees.decode(plan.result, results, sizes)

    def _in_stream_order(self) -> AbstractContextManager[None]:
        return nullcontext() if self._order is None or torch.cuda.is_current_stream_capturing() else self._order.use()

    def _in_saved_order(self, kwargs: dict[str, Any]) -> dict[str, Any]:
        """Those that go to `**kwargs` are matched by name, unless a plan has them in this very order."""
        extra = [name for name in kwargs if name not in self._named]
        orders = [order for order in self._orders if set(order) == set(extra)]
        return kwargs if not orders or extra in orders else dict.fromkeys(orders[-1]) | kwargs

    def _plans_for_shapes(self, call: Call) -> Sequence[tuple[_Plan, Sizes]]:
        tensors = [tensor.detach() for tensor in call.tensors]  # One may have been passed twice.
        arguments = trees.encode(call.with_tensors(tensors).arguments, tensors)
        plans = self._by_arguments.get(json.dumps(arguments), [])
        if found := [(plan, sizes) for plan in plans if (sizes := plan.executor.sizes_for(tensors)) is not None]:
            return found
        given = Signature(trees.decode(arguments, [TensorForm(x.dtype, tuple(x.shape)) for x in tensors]))
        if plans and plans[0].declared is not None:
            check_ranges(zip(call.tensor_names, tensors, plans[0].declared, strict=True))
            raise ArgumentError(
                f"the engine has no plan for the arguments {given}, though they lie in its declared ranges",
                note="shapes at which the module fails in PyTorch were left out when it was saved",
                help="if the module does take these, call the engine with them before saving it",
            )
        raise ArgumentError(
            f"the engine was saved for the arguments {' and '.join(map(str, self.signatures))}, but was given {given}",
            help="call the engine with such arguments before saving it",
        )

    def _plan_for(self, call: Call) -> tuple[_Plan, Sizes]:
        """One that was traced with the same repeats and axis orders comes first, as it gives the live engine's bits."""
        tensors = call.tensors
        same = identities(tensors)
        serving = [each for each in self._plans_for_shapes(call) if each[0].guards.serves(same)]
        if len(serving) > 1:
            orders = call.orders
            serving.sort(key=lambda each: (each[0].guards.same != same, each[0].orders(each[1]) != orders))
        misfits = []
        for plan, sizes in serving:
            if not (misfit := plan.guards.misfit(tensors, sizes)):
                return plan, sizes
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


def describe(path: Path) -> str:
    """What `str` gives of the loaded engine. It needs no GPU."""
    with file.read(path) as (stored, _, _):
        return description_of(manifest := format_1.upgraded(stored), signatures_of(manifest))


@torch.inference_mode(False)
def load_engine(path: str | os.PathLike[str]) -> LoadedEngine:
    """Reads what `engine.save` wrote, onto the current GPU if it is for one. The file holds code: trust its source."""
    with file.read(Path(path)) as (manifest, code, state):
        manifest = format_1.upgraded(manifest)
        kernels = decode_kernels(manifest, code)
        if manifest["target"]["kind"] == "cpu":
            return LoadedEngine(manifest, kernels, state, torch.device("cpu"))
        driver.require_gpu()
        torch.cuda.init()
        device = driver.current_device()
        check_gpu(manifest["target"], kernels, device)
        driver.enter_context(device)
        return LoadedEngine(manifest, kernels, state, torch.device("cuda", device))
