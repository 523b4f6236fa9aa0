"""The `forward` of a network, and of its blocks. It decides at each call how much one engine takes.

An engine takes a whole module unless that is a stack of large blocks, or has hooks inside. The hooks that fetch a
block's weights layer by layer all run around the block. Any others run where they are, between smaller engines.
"""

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
        self.shared, self.component, self._had_hooks = shared, component, False
        super().__init__(module, original, target)
        install(module, "_apply", _Apply(module))

    def _new_engine(self, settings: Settings) -> NetworkEngine:
        return NetworkEngine(self.module, self.plain, settings, self.shared)

    def _split(self) -> list[Forward]:
        """What lies around a stack is too little to be worth its kernels, and so is a single layer."""
        children = blocks.listed(self.module) if self._repeated_bytes else callable_children(self.module)
        kind = partial(NetworkForward, shared=self.shared, component=self.component)
        parts = (self._add_part(x, kind) for x in children if self._repeated_bytes or blocks.is_compound(x))
        return [part for part in parts if part is not None]

    @property
    def _is_diffusers_network(self) -> bool:
        return self._root is None and type(self.module).__module__.partition(".")[0] != "transformers"

    @memoised
    def _repeated_bytes(self) -> int:
        """A text encoder's layers know their numbers, and a VAE's blocks differ in resolution, so they share little."""
        is_denoiser = self._is_diffusers_network and not hasattr(self.component, "decode")
        return blocks.repeated_bytes(self.module) if is_denoiser else 0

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
        if self._repeated_bytes > (LARGE_BLOCK_BYTES if device.type == "cuda" else 0):
            raise InPyTorch(splits=True)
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
        with hooks.hidden([self.module, *inner]):
            return super()._run(args, kwargs)

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), (*super().__reduce__()[1], self.shared, self.component)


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
