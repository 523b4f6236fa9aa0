"""A key-value cache that is written in place, behind the `DynamicCache` that transformers believes it is using.

The tensors have a fixed capacity and the live length is an input, so one compiled step serves every length. After
each step the `DynamicCache` is given views of the live part. Whatever transformers then does to it, such as reordering
beams, shows as a tensor that is not such a view, and is copied back in.
"""

import weakref
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor
from torch.multiprocessing.reductions import StorageWeakRef
from torch.utils.dlpack import from_dlpack, to_dlpack  # type: ignore[attr-defined]
from transformers.cache_utils import Cache, DynamicCache, DynamicLayer, DynamicSlidingWindowLayer

from tilewright.errors import ProgramError
from tilewright.torch_private import foreach_zero_


@dataclass(frozen=True)
class LayerShape:
    """The heads and the width of a layer's keys and of its values. With a `window`, older keys are not attended to."""

    keys: tuple[int, int]
    values: tuple[int, int]
    dtype: torch.dtype
    window: int | None

    @staticmethod
    def of(layer: Any) -> "LayerShape":
        keys, values = ((each.shape[1], each.shape[3]) for each in (layer.keys, layer.values))
        return LayerShape(keys, values, layer.keys.dtype, getattr(layer, "sliding_window", None))

    def matches(self, layer: Any, batch: int, length: int) -> bool:
        """Whether a layer of a plain cache has such keys and values, for that many tokens."""
        is_filled = layer.get_seq_length() == length and len(layer.keys) == batch
        return is_filled and LayerShape.of(layer) in (self, replace(self, window=None))


def is_plain(cache: Any) -> bool:
    """Whether it does nothing but keep keys and values."""
    if type(cache) is not DynamicCache or cache.offloading:
        return False
    layers: list[Any] = cache.layers
    return all(
        type(each) is DynamicLayer
        or (type(each) is DynamicSlidingWindowLayer and not getattr(each, "record_past", False))
        for each in layers
    )


def _nobody() -> None:
    return None


class Store:
    """The keys and the values of every layer in turn, of which the first `length` positions are live.

    `shown`, `start` and `count` are a step's inputs: the attention mask, the live length, and how many tokens it adds.
    """

    @torch.inference_mode(False)
    def __init__(self, shapes: Sequence[LayerShape], batch: int, capacity: int, device: torch.device) -> None:
        self.shapes, self.batch, self.capacity, self.length = shapes, batch, capacity, 0
        self.tensors = [
            torch.zeros((batch, heads, capacity, width), dtype=shape.dtype, device=device)
            for shape in shapes
            for heads, width in (shape.keys, shape.values)
        ]
        self.shown = torch.ones((batch, capacity), dtype=torch.bool, device=device)
        self.start, self.count = (torch.zeros(1, dtype=torch.int64, device=device) for _ in range(2))
        self._owner: Callable[[], Any] = _nobody
        self._views: list[Tensor] = []
        self._lent: list[Tensor] = []
        self._written, self._count, self._is_masked = 0, 0, False

    def show(self, mask: Tensor | None) -> None:
        if self._is_masked:
            self.shown.fill_(True)
        self._is_masked = mask is not None
        if mask is not None:
            self.shown[:, : mask.shape[1]] = mask

    def shows(self, mask: Tensor | None, length: int) -> bool:
        return not self._is_masked if mask is None else torch.equal(self.shown[:, :length], mask.to(self.shown))

    def aim(self, count: int) -> None:
        """Prepares a step that writes `count` tokens after the live ones."""
        self.start.fill_(self.length)
        if count != self._count:
            self.count.fill_(count)
        self._count, self._written = count, max(self._written, self.length + count)

    def is_behind(self, cache: Any) -> bool:
        """Whether `cache` is as `publish` left it."""
        if cache is None or self._owner() is not cache or 2 * len(cache.layers) != len(self._views):
            return False
        pairs = zip(cache.layers, self._views[::2], self._views[1::2], strict=True)
        return all(layer.keys is keys and layer.values is values for layer, keys, values in pairs)

    def load(self, cache: Any, coming: int) -> None:
        """The next step writes `coming` positions."""
        self.release()
        length = int(cache.get_seq_length())
        if self._written > length + coming:
            # A hidden position has weight 0, which would not hide an infinite value that an earlier text left there.
            foreach_zero_([values[:, :, length + coming : self._written] for values in self.tensors[1::2]])
        self.length, self._written = length, length + coming
        for number, layer in enumerate(cache.layers if length else ()):
            for own, given in zip(self.tensors[2 * number :], (layer.keys, layer.values), strict=False):
                own[:, :, length - given.shape[2] : length] = given

    def publish(self, cache: Any) -> None:
        cache.layers.extend(DynamicLayer() for _ in self.shapes[len(cache.layers) :])
        self._owner, self._views = weakref.ref(cache), []
        # The same memory under other storages, which live exactly as long as somebody has a view.
        self._lent = self._lent or [from_dlpack(to_dlpack(each)) for each in self.tensors]
        for layer, keys, values in zip(cache.layers, self._lent[::2], self._lent[1::2], strict=True):
            if not layer.is_initialized:
                layer.lazy_initialization(keys, values)
            kept = self.length
            if layer.is_sliding:
                layer.cumulative_length, kept = self.length, min(self.length, layer.sliding_window - 1)
            layer.keys, layer.values = (each.narrow(2, self.length - kept, kept) for each in (keys, values))
            self._views += layer.keys, layer.values

    def release(self) -> None:
        """Gives the cache that has views of the tensors copies instead. Anyone else with a view keeps that tensor."""
        cache, self._owner, self._views = self._owner(), _nobody, []
        own = {each.untyped_storage().data_ptr() for each in self.tensors}
        for layer in cache.layers if cache is not None else ():
            layer.keys, layer.values = (
                each.clone() if each is not None and each.untyped_storage().data_ptr() in own else each
                for each in (layer.keys, layer.values)
            )
        lent, self._lent = [StorageWeakRef(each.untyped_storage()) for each in self._lent], []
        for position in (position for position, storage in enumerate(lent) if not storage.expired()):
            with torch.inference_mode(False):
                self.tensors[position] = torch.zeros_like(self.tensors[position])


class _TracedLayer(DynamicLayer):  # type: ignore[misc]
    is_compileable = True

    def __init__(self, keys: Tensor, values: Tensor, start: Tensor, count: Tensor, window: int | None) -> None:
        super().__init__()
        self._tensors, self._start, self._count = (keys, values), start, count
        self.is_initialized, self.is_sliding, self.is_written = True, window is not None, False

    def update(self, key_states: Tensor, value_states: Tensor, *args: Any, **kwargs: Any) -> tuple[Tensor, Tensor]:
        for given, own in zip((key_states, value_states), self._tensors, strict=True):
            if self.is_written or (given.shape[:2], given.shape[3:], given.dtype) != (
                own.shape[:2],
                own.shape[3:],
                own.dtype,
            ):
                raise ProgramError("it caches something other than a key and a value for each token")
        self.is_written = True
        offsets = torch.arange(key_states.shape[2], device=key_states.device)
        if offsets.numel() > 1:  # The tokens that fill up a chunk must leave nothing infinite behind.
            value_states = torch.where(offsets[:, None] < self._count, value_states, 0)
        keys, values = self._tensors
        slots = self._start + offsets
        return keys.index_copy_(2, slots, key_states), values.index_copy_(2, slots, value_states)

    def get_mask_sizes(self, query_length: int) -> tuple[int, int]:
        return self._tensors[0].shape[2], 0

    def get_seq_length(self) -> Any:
        return self._start[0]


def traced_cache(tensors: Sequence[Tensor], start: Tensor, count: Tensor, windows: Sequence[int | None]) -> Cache:
    """What the model sees while a step is traced: a cache that takes `count` tokens, from position `start`."""
    layers = zip(tensors[::2], tensors[1::2], windows, strict=True)
    return Cache(layers=[_TracedLayer(keys, values, start, count, window) for keys, values, window in layers])
