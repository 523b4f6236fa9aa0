"""A cache that is written in place, behind the `DynamicCache` that transformers believes it is using.

Keys and values have a fixed capacity and the live length is an input, so one compiled step serves every length. After
each step the `DynamicCache` is given views of the live part. Whatever transformers then does to it, such as reordering
beams, shows as a tensor that is not such a view, and is copied back in.
"""

import weakref
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.multiprocessing.reductions import StorageWeakRef
from torch.utils.dlpack import from_dlpack, to_dlpack  # type: ignore[attr-defined]
from transformers.cache_utils import DynamicLayer

from tilewright.integrations.transformers.cache_layout import Contents, Place, token_counters
from tilewright.integrations.transformers.cursor import Cursor
from tilewright.torch_private import foreach_zero_, pytree


def _nobody() -> None:
    return None


def form_of(context: dict[str, Any]) -> tuple[Any, ...]:
    """Contexts of one form differ only in their tensors' values."""
    leaves, structure = pytree.tree_flatten(context)
    return structure, [(x.shape, x.dtype, x.device) if isinstance(x, Tensor) else x for x in leaves]


def _tensors_in(context: dict[str, Any]) -> list[Tensor]:
    return [each for each in pytree.tree_leaves(context) if isinstance(each, Tensor)]


class Store:
    """All that a step reads and writes, but its tokens and positions. Its `inputs` never move while it serves a text.

    `tensors` are the cache's, in the order of its layout's `places`. The first `length` keys and values are live.
    `shown` is the attention mask, `start` the live length, and `count` the number of tokens that a step adds.
    `context` is a copy of the call's other arguments. If it `can_rewind`, a smaller `length` undoes the last steps.
    """

    @torch.inference_mode(False)
    def __init__(
        self, contents: Contents, context: dict[str, Any], batch: int, capacity: int, device: torch.device
    ) -> None:
        self.contents, self.batch, self.capacity, self.length = contents, batch, capacity, 0
        self.layout, self.can_rewind = contents.layout, not contents.layout.has_states
        self.tensors = [
            torch.zeros([batch, *(capacity if x is None else x for x in shape)], dtype=dtype, device=device)
            for shape, dtype in contents.specs
        ]
        self.shown = torch.ones((batch, capacity), dtype=torch.bool, device=device)
        self.start, self.count = (torch.zeros(1, dtype=torch.int64, device=device) for _ in range(2))
        self.context = pytree.tree_map_only(Tensor, lambda x: x.new_empty(x.shape), context)
        self.context_form, self._context = form_of(context), _tensors_in(self.context)
        self.cursor = Cursor(batch, capacity, device)
        self._owner: Callable[[], Any] = _nobody
        self._views: list[Tensor] = []
        self._lent: list[Tensor] = []
        self._written, self._count, self._is_masked = 0, 0, False

    @property
    def inputs(self) -> list[Tensor]:
        return [self.shown, self.start, self.count, *self._context, *self.tensors]

    def show(self, mask: Tensor | None, context: dict[str, Any]) -> None:
        if self._is_masked:
            self.shown.fill_(True)
        self._is_masked = mask is not None
        if mask is not None:
            self.shown[:, : mask.shape[1]] = mask
        for own, given in zip(self._context, _tensors_in(context) if context else (), strict=True):
            own.copy_(given)

    def aim(self, count: int) -> None:
        """Prepares a step that writes `count` tokens after the live ones."""
        self.start.fill_(self.length)
        if count != self._count:
            self.count.fill_(count)
        self._count, self._written = count, max(self._written, self.length + count)

    def rewind(self, length: int) -> None:
        self.length, self._written = length, max(self._written, self.length)

    def is_lent_to(self, cache: Any) -> bool:
        return cache is not None and self._owner() is cache

    def is_behind(self, cache: Any) -> bool:
        """Whether `cache` is as `publish` left it."""
        if not (self.is_lent_to(cache) and self.layout.describes(cache)):
            return False
        return all(place.tensor is view for place, view in zip(self.layout.places(cache), self._views, strict=True))

    def load(self, cache: Any, length: int, coming: int) -> None:
        """`cache` has these `contents`, or is empty. The next step writes `coming` positions."""
        places, hidden = [*self.layout.places(cache)] if length else [], list[Tensor]()
        in_place = (_is_in_place(place, own, length) for place, own in zip(places, self.tensors, strict=False))
        if not (places and self.is_lent_to(cache) and all(in_place)):
            self.release()
            for place, own in zip(places, self.tensors, strict=False):
                first = length - place.tensor.shape[2] if place.grows else 0
                (own[:, :, first:length] if place.grows else own).copy_(place.tensor)
                hidden += [own[:, :, :first]] if first else []
        if self._written > length + coming:
            grown = [x for x, spec in zip(self.tensors, self.contents.specs, strict=True) if None in spec.shape]
            hidden += [each[:, :, length + coming : self._written] for each in grown]
        if hidden:  # Neither an additive mask nor a weight of 0 hides an infinity that an earlier text left there.
            foreach_zero_(hidden)
        self.length, self._written = length, length + coming

    def publish(self, cache: Any) -> None:
        layers = self.layout.own(cache).layers
        layers.extend(DynamicLayer() for _ in self.layout.layers[len(layers) :])
        self._owner, self._views, self._written = weakref.ref(cache), [], max(self._written, self.length)
        # The same memory under other storages, which live exactly as long as somebody has a view.
        self._lent = self._lent or [from_dlpack(to_dlpack(each)) for each in self.tensors]
        for (layer, table, key, grows), view in zip(self.layout.places(cache), self._lent, strict=True):
            if grows:
                if not layer.is_initialized:
                    layer.lazy_initialization(view, view)
                kept = self.length
                if layer.is_sliding:
                    held = layer.keys.shape[2] if layer.keys.dim() == 4 else 0
                    recorded = held + self.length - int(layer.cumulative_length)  # So that drafts can be taken back.
                    kept = recorded if getattr(layer, "record_past", False) else min(kept, layer.sliding_window - 1)
                    layer.cumulative_length = self.length
                view = view.narrow(2, self.length - kept, kept)
            table[key] = view
            self._views.append(view)
        if not self.can_rewind and (counters := token_counters(self.layout, cache)):
            for layer, length in zip(counters, self.start.new_full([len(counters)], self.length), strict=True):
                layer.cumulative_length_linear = length

    def release(self) -> None:
        """Gives the cache that has views of the tensors copies instead. Anyone else with a view keeps that tensor."""
        cache, self._owner, self._views = self._owner(), _nobody, []
        own = () if cache is None else {each.untyped_storage().data_ptr() for each in self.tensors}
        for table in _tables(cache):
            shared = [k for k, x in table.items() if isinstance(x, Tensor) and x.untyped_storage().data_ptr() in own]
            table.update({key: table[key].clone() for key in shared})
        lent, self._lent = [StorageWeakRef(each.untyped_storage()) for each in self._lent], []
        for position in (position for position, storage in enumerate(lent) if not storage.expired()):
            with torch.inference_mode(False):
                self.tensors[position] = torch.zeros_like(self.tensors[position])


def _is_in_place(place: Place, own: Tensor, length: int) -> bool:
    """Whether its tensor is already where it belongs in `own`, as after a rejected draft."""
    skipped = (length - place.tensor.shape[2]) * own.stride(2) * own.itemsize if place.grows else 0
    return bool(place.tensor.data_ptr() == own.data_ptr() + skipped and place.tensor.stride() == own.stride())


def _tables(cache: Any) -> list[dict[Any, Any]]:
    """All the dicts in which a cache keeps tensors, whatever has been done to it."""
    halves = (getattr(cache, name, None) for name in ("self_attention_cache", "cross_attention_cache"))
    found = [vars(layer) for each in (cache, *halves) for layer in getattr(each, "layers", ())]
    return found + [each for table in found for each in table.values() if type(each) is dict]
