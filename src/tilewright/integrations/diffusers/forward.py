"""The `forward` of a network, and of its blocks. It decides at each call how much one engine takes.

An engine takes a whole module unless that is a stack of blocks that are large or that it names, or has hooks inside.
The hooks that fetch a block's weights layer by layer all run around the block. Any others run where they are, between
smaller engines.
"""

import inspect
import math
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import nn

from tilewright.errors import TilewrightError
from tilewright.graph.engine.engine import OutOfMemoryError
from tilewright.graph.pipeline import Settings
from tilewright.integrations.accelerate import hooks
from tilewright.integrations.accelerate.drop_in import Forward, InPyTorch, callable_children
from tilewright.integrations.accelerate.patching import Patch, install
from tilewright.integrations.diffusers import blocks, lora
from tilewright.integrations.diffusers.engine import Hooked, NetworkEngine, Shared, device_among
from tilewright.ir.memo import memoised

LARGE_BLOCK_BYTES = 64 << 20  # A GPU takes longer over such a block than the host takes to call its engine.


class NetworkForward(Forward):
    """`component` is the pipeline's module that it is in."""

    engine: NetworkEngine

    def __init__(
        self, module: nn.Module, original: Callable[..., Any] | None, target: str, shared: Shared, component: nn.Module
    ) -> None:
        self.shared, self.component = shared, component
        self._had_hooks = self._was_refused = False
        super().__init__(module, original, target)
        install(module, "_apply", _Apply(module))

    def _new_engine(self, settings: Settings) -> NetworkEngine:
        return NetworkEngine(self.module, self.plain, settings, self.shared)

    def _split(self) -> list[Forward]:
        """What lies around a stack is too little to be worth its kernels, and so is a single layer."""
        is_stack = self._block_bytes > 0
        children = blocks.listed(self.module) if is_stack else callable_children(self.module)
        kind = partial(NetworkForward, shared=self.shared, component=self.component)
        parts = (self._add_part(x, kind) for x in children if is_stack or blocks.is_compound(x))
        return [part for part in parts if part is not None]

    @property
    def _is_diffusers_network(self) -> bool:
        return self._root is None and type(self.module).__module__.partition(".")[0] != "transformers"

    @memoised
    def _block_bytes(self) -> float:
        """A text encoder's layers know their numbers, and a VAE's blocks differ in resolution, so they share little."""
        if not self._is_diffusers_network or hasattr(self.component, "decode"):
            return 0
        return math.inf if blocks.names_its_blocks(self.module) else blocks.repeated_bytes(self.module)

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        if torch.compiler.is_dynamo_compiling():
            return self.plain(*args, **kwargs)
        try:
            with lora.scaled(self.module, kwargs) as rest:
                return super().__call__(*args, **rest)
        except torch.OutOfMemoryError as error:
            if self._root is None:
                hooks.reset(self.component)
            if isinstance(error, TilewrightError):
                raise
            message = str(error)
        finally:
            if hooks.replaces_weights(self.module):
                _release_weights(*self.module.modules())
        raise self.engine.out_of_memory(message, args, kwargs)

    def _run(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        given = (*args, *kwargs.values())
        if any(hasattr(type(each), "get_seq_length") for each in given):  # A key-value cache: text is being generated.
            raise InPyTorch()
        device = device_among(given)
        if self._block_bytes > (0 if self._was_refused else _most_joined_bytes(device)):
            raise InPyTorch(splits=True)
        if kwargs.get("output_hidden_states") and not self.engine.has_run:
            _install_capturing_hooks(self.module)
        if not self._had_hooks:  # A search for hooks takes longer than a call, and the guards notice new ones.
            try:
                return self._run_whole([], args, kwargs)
            except Hooked:
                pass
        inner = hooks.hooked_inside(self.module)
        self._had_hooks = bool(inner)
        if inner and (blocks.has_stack(self.module) or not hooks.can_hoist(inner, device)):
            raise InPyTorch(splits=True)
        try:
            with hooks.hoisted(inner):
                return self._run_whole(inner, args, kwargs)
        finally:
            if any(map(hooks.replaces_weights, inner)):
                self.engine.release_weights()

    def _run_whole(self, inner: list[nn.Module], args: Any, kwargs: dict[str, Any]) -> Any:
        is_held = bool(inner) or hooks.holds_weights(self.module) or hooks.holds_weights(self.component)
        self.engine.may_lay_out = self._is_diffusers_network and not is_held
        try:
            with hooks.hidden([self.module, *inner]):
                return super()._run(args, kwargs)
        except InPyTorch as verdict:
            if not (verdict.splits and self._block_bytes):
                raise
        self._was_refused = True  # A stack then runs as a large one does, which is no cause for a warning.
        raise InPyTorch(splits=True)

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), (*super().__reduce__()[1], self.shared, self.component)


def _most_joined_bytes(device: torch.device) -> int:
    """Blocks of up to this size share their network's engine."""
    return LARGE_BLOCK_BYTES if device.type == "cuda" else 0


def _install_capturing_hooks(network: nn.Module) -> None:
    """transformers would do that during the first call, and the second would then need a trace of its own."""
    name = "maybe_install_capturing_hooks"

    def installs(function: Any) -> bool:
        return inspect.isfunction(function) and name in function.__code__.co_names

    for module in network.modules():
        if installs(function := inspect.unwrap(type(module).forward, stop=installs)):
            function.__globals__[name](module)


def _release_weights(*modules: nn.Module) -> None:
    for forward in map(hooks.innermost_forward, modules):
        if isinstance(forward, NetworkForward):
            forward.engine.release_weights()


class _Apply(Patch):
    """For `Module._apply`, which moves a module. Its engine must not keep the old buffers, or its arena, on the GPU."""

    original: None = None
    is_copied = False

    def __init__(self, module: nn.Module) -> None:
        self._module = module

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        _release_weights(self._module)
        try:
            return type(self._module)._apply(self._module, *args, **kwargs)
        except torch.OutOfMemoryError as error:
            forward = hooks.innermost_forward(self._module)
            if not isinstance(forward, NetworkForward) or forward._root is not None:
                raise
            hooks.reset(forward.component)
            raise OutOfMemoryError(
                f"the GPU has no room for the weights of {type(forward.component).__name__}",
                note=str(error).partition(". ")[2].partition(". ")[0],
                help='offload them in groups, with enable_group_offload, or quantise them, with weights="fp8"',
            ) from None
