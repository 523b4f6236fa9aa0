"""A `forward` that can replace any module's: what it cannot compile, it compiles in parts or leaves to PyTorch."""

import inspect
import sys
import warnings
import weakref
from collections import Counter, defaultdict
from collections.abc import Callable, Hashable, Iterator
from contextlib import suppress
from functools import partial
from itertools import chain
from typing import Any

import torch
from torch import Tensor, nn

from tilewright.errors import ArgumentError, KernelFault, TilewrightError
from tilewright.executor.arguments import Call
from tilewright.executor.boundary import OverlapError
from tilewright.graph.codegen.plan import Plan
from tilewright.graph.engine.ahead import Regions, build_ahead, build_whole, observed_rules
from tilewright.graph.engine.engine import Engine, Unplanned
from tilewright.graph.engine.entry import BoundCall, Entry
from tilewright.graph.engine.shapes import Extents
from tilewright.graph.frontend import ambient
from tilewright.graph.frontend.capture import Capture, GradientsNeeded, Refusal
from tilewright.graph.pipeline import Settings, collector_paused
from tilewright.integrations.accelerate.hooks import innermost_forward
from tilewright.integrations.accelerate.patching import Patch, install_innermost
from tilewright.torch_private import (
    TorchDispatchModeKey,
    get_dispatch_mode,
    is_forward_grad_enabled,
    len_torch_dispatch_stack,
    pytree,
)

FREE_PLANS = 8  # After this many, a part is compiled only for shapes that recur. Its shapes may depend on the data.
_PAUSE = 31  # Calls. A refusal costs a check of its guards, which adds up over nested parts.
_MOST_REMEMBERED = 1024
SHAPES_OF_TRAFFIC = 16  # So many different shapes suggest that all those between them will come too.


class InPyTorch(Exception):
    """A call must run in PyTorch, and has had no effect yet. The message, if any, is for a warning."""

    def __init__(self, reason: str = "", *, splits: bool = False, refusal: type | None = None) -> None:
        super().__init__(reason)
        self.splits, self.refusal = splits, refusal


def serve(engine: Engine, *args: Any, **kwargs: Any) -> Any:
    """Calls a drop-in engine, or raises `InPyTorch`."""
    try:
        return engine(*args, **kwargs)
    except Unplanned as failure:
        cause = failure.cause
    if isinstance(cause, InPyTorch):
        raise cause
    if isinstance(cause, GradientsNeeded):
        raise InPyTorch("gradients are needed", refusal=GradientsNeeded)
    if isinstance(cause, KernelFault):  # PyTorch raises the error that the caller expects, or runs its handler.
        raise InPyTorch()
    if isinstance(cause, TilewrightError):
        reason = cause.reason if isinstance(cause, Refusal) else cause.message
        reason += f" ({cause.span})" if cause.span else ""
        raise InPyTorch(reason, splits=not isinstance(cause, OverlapError), refusal=type(cause))
    raise InPyTorch(f"compiling it failed with {cause!r}, which is a bug in Tilewright", splits=True)


class DropInEngine(Engine):
    """It does not spend a trace on every call of code that keeps being refused, or whose shapes never recur."""

    is_part = False

    def __init__(self, *args: Any) -> None:
        super().__init__(*args)
        self._failures: dict[Hashable, tuple[int, int, Refusal]] = {}
        self._sightings: Counter[Hashable] = Counter()
        self._regions = defaultdict[Hashable, Regions](Regions)
        self._seen: tuple[Hashable, dict[Any, None]] = None, {}  # The shapes of the latest calls with one key.

    def _prepare(self, call: Call) -> BoundCall:
        with self._lock:
            bound = super()._prepare(call)
            if self.is_part or bound.entry.shapes is not None or self._regions[bound.entry.key].cover_traffic:
                return bound
            seen = self._seen[1] if self._seen[0] == bound.entry.key else {}
            seen[call.shapes], self._seen = None, (bound.entry.key, seen)
            if len(seen) < SHAPES_OF_TRAFFIC:
                return bound
            regions = self._regions[bound.entry.key]
            regions.cover_traffic = True
            with suppress(Exception), collector_paused():  # Nobody has asked for those shapes yet.
                build_ahead(call.shapes, observed_rules(seen), partial(self._plan_at, call))
                regions.store()
            return super()._prepare(call)

    def _keep(self, call: Call, key: Hashable, plan: Plan, captured: Capture, extents: Extents) -> Entry:
        entry = super()._keep(call, key, plan, captured, extents)
        if not self.is_part:
            with suppress(Exception):  # Nobody has asked for those shapes yet.
                for each in self._regions[key].add(plan, extents):
                    if sibling := self._plan_at(call, each):
                        sibling.executor.load()
        return entry

    def _admit(self, call: Call, key: Hashable) -> None:
        if _is_data_parallel(self._module):
            raise InPyTorch("it is data-parallel", refusal=GradientsNeeded)
        for leaf in call.leaves:
            if type(leaf) not in (Tensor, nn.Parameter) and hasattr(type(leaf), "__torch_function__"):
                raise InPyTorch(f"it is given a {type(leaf).__name__}, which is not a plain tensor")
        if self.is_part and len(self._entries) >= FREE_PLANS and not self._sightings.pop((key, call.shapes), 0):
            self._sightings = Counter() if len(self._sightings) > _MOST_REMEMBERED else self._sightings
            self._sightings[key, call.shapes] += 1
            raise InPyTorch()

    def _add(self, call: Call, key: Any) -> Any:
        kind = key[0], torch.is_grad_enabled()
        count, wait, refusal = self._failures.get(kind, (0, 0, None))
        if refusal is not None and wait:
            self._failures[kind] = count, wait - 1, refusal
            raise refusal.bare()
        try:
            found = super()._add(call, key)
        except Refusal as error:
            self._failures[kind] = count + 1, 4 ** min(count, 5) // 16, error.bare()
            raise
        if found is not None and self._regions[key].cover_traffic:  # A region that was not foreseen stalls only once.
            build_whole(found.entry.plan)
        self._failures.pop(kind, None)
        return found


class Original:
    """Calls what a patch has replaced. With no `original`, that is whatever method the module's class has now."""

    original: Callable[..., Any] | None

    def __init__(self, module: nn.Module, name: str, original: Callable[..., Any] | None) -> None:
        original = original.original if isinstance(original, Patch) else original
        is_method = getattr(original, "__func__", None) is getattr(type(module), name) and original.__self__ is module  # type: ignore[union-attr]
        self._module, self._name, self.original = module, name, None if is_method else original

    @property
    def __wrapped__(self) -> Callable[..., Any]:
        found: Callable[..., Any] = self.original or getattr(type(self._module), self._name).__get__(self._module)
        return found

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        if self.original is None and inspect.isfunction(method := getattr(type(self._module), self._name)):
            return method(self._module, *args, **kwargs)  # Dynamo would look a bound method up by its name again.
        return self.__wrapped__(*args, **kwargs)


class Forward(Patch):
    """Has the signature of the `forward` that it replaces, because libraries inspect that.

    A *part* is the `forward` of a submodule of a module that could not be compiled whole. It lasts while its root does.
    """

    def __init__(self, module: nn.Module, original: Callable[..., Any] | None, target: str) -> None:
        self.module, self.target, self.plain = module, target, Original(module, "forward", original)
        self.original, self.__wrapped__ = self.plain.original, self.plain.__wrapped__
        self.__signature__ = inspect.signature(self.__wrapped__)
        self.engine = self._new_engine(Settings(target, door="drop-in"))
        self._root: Callable[[], Forward | None] | None = None
        self._has_warned, self._pause = False, 0
        self._trainer: Any = None
        self.prepare(module)

    def _new_engine(self, settings: Settings) -> DropInEngine:
        return DropInEngine(self.module, self.plain, self.__signature__, settings)

    @property
    def engines(self) -> list[Engine]:
        return [self.engine, *(self._trainer.halves if self._trainer else ())] if self._is_in_force() else []

    @property
    def is_copied(self) -> bool:
        return self._root is None

    def _is_in_force(self) -> bool:
        root = self if self._root is None else self._root()
        return root is self or (root is not None and innermost_forward(root.module) is root)

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        # Whoever is tracing an outer module wants to see the operators.
        if torch.compiler.is_dynamo_compiling() or _is_tracing():
            return self.plain(*args, **kwargs)
        if self._root is not None and not self._is_in_force():
            self.remove(self.module, "forward")
            return self.plain(*args, **kwargs)
        if self._pause:
            self._pause -= 1
            return self.plain(*args, **kwargs)
        try:
            if observer := ambient.observer():
                raise InPyTorch(f"it is called under {observer}")
            return self._run(args, kwargs)
        except InPyTorch as verdict:
            reason, splits = str(verdict), verdict.splits
        added = self._split() if splits else []
        self._pause = _PAUSE if splits and self._root is not None and not self.engine.has_run else 0
        root = self._root and self._root()
        warns = bool(reason) and not (root or self)._has_warned
        (root or self)._has_warned |= warns
        try:
            result = self.plain(*args, **kwargs)
        except Exception:  # The call was wrong, which says nothing of the module.
            (root or self)._has_warned &= not warns
            for part in added:
                part.remove(part.module, "forward")
            raise
        if warns:
            rest = "; its submodules are compiled on their own" if added else ""
            warnings.warn(f"{type(self.module).__name__} runs in PyTorch, because {reason}{rest}", stacklevel=4)
        return result

    def _run(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        if not (self.module.training and (self._may_need_gradients(args, kwargs) or _is_inside_function())):
            try:
                return serve(self.engine, *args, **kwargs)
            except InPyTorch as verdict:
                may_train = verdict.refusal is Refusal and self._may_need_gradients(args, kwargs)
                if not (may_train or verdict.refusal is GradientsNeeded):
                    raise
        if any(isinstance(x, Tensor) and x.layout != torch.strided for x in (*args, *kwargs.values())):
            raise InPyTorch("an argument is not a dense tensor")  # Dynamo would skip the call without a word.
        if self._trainer is None:
            from tilewright.integrations.accelerate.trainer import Trainer  # Dynamo takes seconds to import.

            self._trainer = Trainer(self.plain, self.target)
        return self._trainer(*args, **kwargs)

    def _may_need_gradients(self, *arguments: Any) -> bool:
        tensors = chain(self.module.parameters(), pytree.tree_iter(arguments))
        return torch.is_grad_enabled() and any(isinstance(each, Tensor) and each.requires_grad for each in tensors)

    def _split(self) -> list["Forward"]:
        """Gives each submodule that has none a part, and returns the new ones."""
        parts = (self._add_part(child, self._kind_of_part()) for child in callable_children(self.module))
        return [part for part in parts if part is not None]

    def _kind_of_part(self) -> "type[Forward]":
        return Forward

    def _add_part(self, child: nn.Module, kind: "Callable[..., Forward]") -> "Forward | None":
        current = innermost_forward(child)
        if isinstance(current, Forward) and current._is_in_force():
            return None
        part = kind(child, current, self.target)
        part._root, part.engine.is_part = self._root or weakref.ref(self), True
        install_innermost(child, part)
        return part

    def __reduce__(self) -> tuple[Any, ...]:
        """A copy of the module gets an engine of its own."""
        return type(self), (self.module, self.original, self.target)


def _is_data_parallel(module: nn.Module) -> bool:
    """DDP and FSDP change state in C++, which a trace could not undo. So even their evaluation goes through Dynamo."""
    fsdp = sys.modules.get("torch.distributed.fsdp")  # It takes a second to import, and its users already have.
    kinds = nn.parallel.DistributedDataParallel, *((fsdp.FSDPModule, fsdp.FullyShardedDataParallel) if fsdp else ())
    return any(isinstance(each, kinds) for each in module.modules())


def _is_inside_function() -> bool:
    """Whether the `forward` of an `autograd.Function` is running, as that of a reentrant checkpoint. Its backward will
    call the module again, and the same graphs must then draw the same random numbers."""
    return not (is_forward_grad_enabled() or torch.is_inference_mode_enabled())


def _is_tracing() -> bool:
    keys = TorchDispatchModeKey
    return bool(len_torch_dispatch_stack()) and any(map(get_dispatch_mode, (keys.FAKE, keys.PROXY)))


def submodules(root: nn.Module) -> list[nn.Module]:
    """Those of `root.modules()`, breadth first. That builds every name too, which takes five times as long."""
    found, seen = [root], {root}
    for module in found:
        for child in module._modules.values():
            if child not in seen and child is not None:
                seen.add(child)
                found.append(child)
    return found


def callable_children(module: nn.Module) -> Iterator[nn.Module]:
    """Those that do enough work to gain. One of PyTorch's layers with no weight is a single launch already."""
    for child in module.children():
        if isinstance(child, torch.jit.ScriptModule) or type(child).__name__ == "OptimizedModule":
            continue
        if type(child).forward is nn.Module.forward:
            yield from callable_children(child)
        elif child._modules or child._parameters or not type(child).__module__.startswith("torch."):
            yield child


def require_module(obj: object, function: str) -> nn.Module:
    if not isinstance(obj, nn.Module):
        raise ArgumentError(
            f"{function} takes a torch.nn.Module or a pipeline of diffusers or transformers, not {type(obj).__name__}"
        )
    return obj
