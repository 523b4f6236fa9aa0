"""An engine that was read from a file. It needs neither the model nor, on its own chip, a compiler."""

import inspect
import json
import os
import threading
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from tilewright.errors import ArgumentError
from tilewright.executor.arguments import Call
from tilewright.executor.boundary import Footprint, check_placement, refuse_gradients, refuse_overlap
from tilewright.executor.saved import changes, file, steps, trees
from tilewright.executor.saved.file import Json
from tilewright.graph.ir import indexing
from tilewright.ir.locks import fork_safe
from tilewright.runtime import driver
from tilewright.runtime.cuda_graph import CudaGraph


@dataclass
class _Plan:
    manifest: Json
    inputs: list[Tensor]
    outputs: list[Tensor]
    steps: Sequence[Callable[[], object]]
    has_run: bool = False
    replay: Callable[[], object] | None = None


def _key(arguments: Json, tensors: Sequence[Tensor]) -> str:
    return json.dumps([arguments, [(str(tensor.dtype), tensor.shape) for tensor in tensors]])


def _in_words(arguments: Json, tensors: Sequence[Tensor]) -> str:
    class Shown(str):
        __repr__ = str.__str__

    shown = [Shown(f"{str(tensor.dtype).removeprefix('torch.')}{list(tensor.shape)}") for tensor in tensors]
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

    It owns its weights and state. Calls take turns with one arena, into which inputs are copied.
    """

    def __init__(
        self, manifest: Json, code: Mapping[str, bytes], state: Mapping[str, Tensor], device: torch.device
    ) -> None:
        self._device, self._signature = device, _signature(manifest["parameters"])
        self._buffers = {name: tensor.to(device, copy=True) for name, tensor in state.items()}
        size = max(plan["arena_bytes"] for plan in manifest["plans"])
        self._buffers[file.ARENA] = torch.empty(size, dtype=torch.uint8, device=device)
        self._libraries = steps.cpu_libraries(manifest, code) if device.type == "cpu" else []
        self._lock = fork_safe(threading.Lock())
        self._last_use = None if device.type == "cpu" else torch.cuda.Event()
        self._streams: set[int] = set()
        self._plans: dict[str, _Plan] = {}
        for plan in manifest["plans"]:
            inputs, outputs = ([*map(self._tensor, plan[end])] for end in ("inputs", "outputs"))
            bound = [self._bind(step, code) for step in plan["steps"]]
            self._plans[_key(plan["arguments"], inputs)] = _Plan(plan, inputs, outputs, bound)
        parameters = self._signature.parameters.values()
        self._named = {each.name for each in parameters if each.kind in (each.POSITIONAL_OR_KEYWORD, each.KEYWORD_ONLY)}
        self._orders = [
            list(trees.decode(plan.manifest["arguments"], plan.inputs).get(each.name, ()))
            for plan in self._plans.values()
            for each in parameters
            if each.kind is each.VAR_KEYWORD
        ]

    def _address(self, place: Json) -> int:
        return int(self._buffers[place["buffer"]].data_ptr() + place["offset"])

    def _tensor(self, spec: Json) -> Tensor:
        dtype, shape, strides = getattr(torch, spec["dtype"]), spec["shape"], spec["strides"]
        stretch = self._buffers[spec["buffer"]][spec["offset"] :][: indexing.span(shape, strides) * dtype.itemsize]
        return stretch.view(dtype).as_strided(shape, strides)

    def _bind(self, step: Json, code: Mapping[str, bytes]) -> Callable[[], object]:
        if step["kind"] == "launch":
            return steps.GpuLaunch(step, code[step["cubin"]], self._address, self._device.index)
        if step["kind"] == "call":
            return steps.cpu_call(step, self._libraries, self._address)
        return partial(steps.check_range, step, self._tensor(step["tensor"]))

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        call = Call.of(self._signature, args, self._in_saved_order(kwargs))
        refuse_gradients(call)
        plan, given = self._plan_for(call), call.tensors
        updated = [each["updated"] for each in plan.manifest["inputs"]]
        if any(updated):
            refuse_overlap(call, map(Footprint.of, given, updated))
        with self._lock, torch.no_grad(), self._in_stream_order() as may_replay:
            for place, tensor in zip(plan.inputs, given, strict=True):
                place.copy_(tensor)
            if may_replay and plan.has_run and plan.steps:
                plan.replay = plan.replay or CudaGraph(plan.steps, self._device.index)
            for step in [plan.replay] if may_replay and plan.replay else plan.steps:
                step()
            plan.has_run = True
            for place, tensor, is_updated in zip(plan.inputs, given, updated, strict=True):
                if is_updated:
                    tensor.copy_(place)
            results = [
                place.cpu() if spec["to_host"] else place.clone()
                for place, spec in zip(plan.outputs, plan.manifest["outputs"], strict=True)
            ]
        changes.apply(plan.manifest["changes"], call.given, results)
        return trees.decode(plan.manifest["result"], results)

    def _in_saved_order(self, kwargs: dict[str, Any]) -> dict[str, Any]:
        """Those that go to `**kwargs` are matched by name, unless a plan has them in this very order."""
        extra = [name for name in kwargs if name not in self._named]
        orders = [order for order in self._orders if set(order) == set(extra)]
        return kwargs if not orders or extra in orders else dict.fromkeys(orders[-1]) | kwargs

    def _plan_for(self, call: Call) -> _Plan:
        tensors = [tensor.detach() for tensor in call.tensors]  # One may have been passed twice.
        for position in range(len(tensors)):
            check_placement(call, position, self._device)
        arguments = trees.encode(call.with_tensors(tensors).arguments, tensors)
        if plan := self._plans.get(_key(arguments, tensors)):
            return plan
        saved = " and ".join(_in_words(each.manifest["arguments"], each.inputs) for each in self._plans.values())
        raise ArgumentError(
            f"the engine was saved for the arguments {saved}, but was given {_in_words(arguments, tensors)}",
            help="call the engine with each set of shapes that is needed before saving it",
        )

    @contextmanager
    def _in_stream_order(self) -> Iterator[bool]:
        """Puts this stream's use of the buffers after the last one. Says whether a CUDA graph may be replayed."""
        if self._last_use is None:
            yield False
            return
        with torch.cuda.device(self._device):
            driver.enter_context(self._device.index)
            if torch.cuda.is_current_stream_capturing():
                yield False
                return
            stream = torch.cuda.current_stream()
            if stream.cuda_stream not in self._streams:  # PyTorch must not reuse the memory while this stream works.
                self._streams.add(stream.cuda_stream)
                for buffer in self._buffers.values():
                    buffer.record_stream(stream)
            self._last_use.wait(stream)
            try:
                yield True
            finally:
                self._last_use.record(stream)


@torch.inference_mode(False)
def load_engine(path: str | os.PathLike[str]) -> LoadedEngine:
    """Reads what `engine.save` wrote, onto the current GPU if it is for one. The file holds code: trust its source."""
    with file.read(Path(path)) as (manifest, code, state):
        if manifest["target"]["kind"] == "cpu":
            return LoadedEngine(manifest, code, state, torch.device("cpu"))
        driver.require_gpu()
        torch.cuda.init()
        device = driver.current_device()
        steps.check_gpu(manifest, code, device)
        driver.enter_context(device)
        return LoadedEngine(manifest, code, state, torch.device("cuda", device))
