"""What one of transformers' dynamic caches holds, and the cache that stands for it while a step is traced."""

from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor
from transformers import cache_utils
from transformers.cache_utils import Cache, DynamicCache, DynamicLayer, DynamicSlidingWindowLayer, EncoderDecoderCache

from tilewright.errors import ProgramError
from tilewright.integrations.transformers.request import Unserved

WRONG_SHAPES = "it caches something other than a key and a value for each token"
_STATE_TABLES = ("conv_states", "recurrent_states")
_RecurrentLayer: Any = getattr(cache_utils, "LinearAttentionLayer", type("Absent", (), {}))  # Not in older releases.
_KNOWN_LAYERS = {
    DynamicLayer,
    DynamicSlidingWindowLayer,
    _RecurrentLayer,
    getattr(cache_utils, "LinearAttentionAndFullAttentionLayer", None),
    getattr(cache_utils, "LinearAttentionAndSlidingWindowAttentionLayer", None),
    getattr(cache_utils, "DummyLayer", None),
}


class Layer(NamedTuple):
    """With a `window`, older keys are not attended to. A recurrent layer has `slots` in each table of states.

    `states` are the table and the slot of those that it has filled.
    """

    attends: bool
    has_keys: bool
    window: int | None = None
    slots: int = 0
    states: tuple[tuple[str, int], ...] = ()

    @staticmethod
    def of(layer: Any) -> "Layer":
        attends, window = isinstance(layer, DynamicLayer), getattr(layer, "sliding_window", None)
        found = Layer(attends, attends and layer.is_initialized and layer.keys.numel() > 0, window)
        if not isinstance(layer, _RecurrentLayer):
            return found
        if not isinstance(layer.conv_states, dict) or layer.record_past:
            raise Unserved("its cache keeps the past of its recurrent states")
        if any(layer.has_previous_state[k] != (x is not None) for k, x in layer.conv_states.items()):
            raise Unserved("its recurrent states have been reset")
        states = tuple((name, k) for name in _STATE_TABLES for k, x in vars(layer)[name].items() if x is not None)
        return found._replace(slots=len(layer.conv_states), states=states)


class Place(NamedTuple):
    """A tensor of a cache is `table[key]`. If it `grows`, it has the keys or the values of the text."""

    layer: Any
    table: dict[Any, Any]
    key: Any
    grows: bool

    @property
    def tensor(self) -> Any:
        return self.table[self.key]


class Layout(NamedTuple):
    """The layers of a decoder's own cache, and those of its `cross` attention, if it has an encoder."""

    layers: tuple[Layer, ...]
    cross: tuple[Layer, ...] | None = None

    @staticmethod
    def of(cache: Any) -> "Layout":
        if type(cache) is not EncoderDecoderCache:
            return Layout(_layers(cache))
        cross = _layers(cache.cross_attention_cache)
        if any(each.has_keys != bool(cache.is_updated.get(k)) or each.slots for k, each in enumerate(cross)):
            raise Unserved("its cache has keys of an encoder that it does not use")
        return Layout(_layers(cache.self_attention_cache), cross)

    def describes(self, cache: Any) -> bool:
        try:
            return Layout.of(cache) == self
        except Unserved:
            return False

    @property
    def has_states(self) -> bool:
        return any(each.slots for each in self.layers)

    def kinds(self) -> list[str]:
        """For each of the `places`, whether it has the text's "own" keys or values, "cross" ones, or a "state"."""
        own = (kind for each in self.layers for kind in ["own"] * 2 * each.has_keys + ["state"] * len(each.states))
        return [*own, *["cross"] * 2 * sum(each.has_keys for each in self.cross or ())]

    def own(self, cache: Any) -> Any:
        return cache if self.cross is None else cache.self_attention_cache

    def places(self, cache: Any) -> Iterator[Place]:
        """Where `cache` has its tensors, in the order of a step's arguments."""
        pairs = [*zip(self.own(cache).layers, self.layers, strict=True)]
        pairs += zip(cache.cross_attention_cache.layers, self.cross, strict=True) if self.cross is not None else ()
        for number, (layer, shape) in enumerate(pairs):
            for name in ("keys", "values") if shape.has_keys else ():
                yield Place(layer, vars(layer), name, number < len(self.layers))
            for name, slot in shape.states:
                yield Place(layer, vars(layer)[name], slot, False)


def _layers(cache: Any) -> tuple[Layer, ...]:
    if type(cache) is not DynamicCache or cache.offloading or any(type(x) not in _KNOWN_LAYERS for x in cache.layers):
        raise Unserved("it has no cache" if cache is None else "its cache is not a plain DynamicCache")
    return tuple(map(Layer.of, cache.layers))


class Spec(NamedTuple):
    """A tensor of a cache, without its batch. Axis 1 of `shape` is None for the length of the text."""

    shape: tuple[int | None, ...]
    dtype: torch.dtype


class Contents(NamedTuple):
    layout: Layout
    specs: tuple[Spec, ...]

    @staticmethod
    def of(cache: Any, batch: int, device: torch.device) -> "tuple[Contents, int | None]":
        """And the number of tokens, if the cache knows it."""
        layout, specs, lengths = Layout.of(cache), [], set()
        for place in layout.places(cache):
            tensor = place.tensor
            if len(tensor) != batch or tensor.device != device:
                raise Unserved("the cache does not match the model and the batch")
            shape = [*tensor.shape[1:]]
            if place.grows:
                lengths.add(length := int(place.layer.get_seq_length()))  # A crop may leave a tensor.
                needed = min(length, place.layer.sliding_window - 1) if place.layer.is_sliding else length
                if tensor.dim() != 4 or not needed <= shape[1] <= length:
                    raise Unserved(WRONG_SHAPES)
                shape[1] = None
            specs.append(Spec(tuple(shape), tensor.dtype))
        lengths.update(int(each.cumulative_length_linear) for each in token_counters(layout, cache)[:1])
        if len(lengths) > 1:
            raise Unserved("the layers of its cache differ in length")
        return Contents(layout, tuple(specs)), next(iter(lengths), None if specs else 0)


def token_counters(layout: Layout, cache: Any) -> list[Any]:
    """The recurrent layers that count their tokens, as they do in later releases."""
    layers = zip(layout.own(cache).layers, layout.layers, strict=True)
    return [x for x, shape in layers if ("conv_states", 0) in shape.states and hasattr(x, "cumulative_length_linear")]


class _TracedLayer(DynamicLayer):  # type: ignore[misc]
    """Its keys and values have a fixed capacity."""

    is_compileable = True

    def hold(self, tensors: Sequence[Tensor], start: Tensor, count: Tensor, capacity: int) -> None:
        self._tensors, self._start, self._count, self._capacity = tensors, start, count, capacity
        self.is_initialized, self.is_written = True, not tensors

    def update(self, key_states: Tensor, value_states: Tensor, *args: Any, **kwargs: Any) -> tuple[Tensor, Tensor]:
        pairs = zip((key_states, value_states), self._tensors, strict=False)
        if self.is_written or any(_form(given) != _form(own) for given, own in pairs):
            raise ProgramError(WRONG_SHAPES)
        self.is_written = True
        offsets = torch.arange(key_states.shape[2], device=key_states.device)
        if offsets.numel() > 1:  # The tokens that fill up a chunk must leave nothing infinite behind.
            is_real = offsets[:, None] < self._count
            key_states, value_states = torch.where(is_real, key_states, 0), torch.where(is_real, value_states, 0)
        keys, values = self._tensors
        slots = self._start + offsets
        return keys.index_copy_(2, slots, key_states), values.index_copy_(2, slots, value_states)

    def get_mask_sizes(self, query_length: int) -> tuple[int, int]:
        return self._capacity, 0

    def get_seq_length(self) -> Any:
        return self._start[0]


class _TracedHybridLayer(_TracedLayer, _RecurrentLayer):  # type: ignore[misc]
    def __init__(self, slots: int) -> None:
        _TracedLayer.__init__(self)
        _RecurrentLayer.__init__(self, slots)


def _form(tensor: Tensor) -> tuple[Any, ...]:
    return tensor.shape[:2], tensor.shape[3:], tensor.dtype


class TracedCache:
    """`cache` is what the model sees while a step is traced. It takes `count` tokens, from position `start`.

    Recurrent states are kept by transformers' own layers, which write them in place.
    """

    def __init__(self, layout: Layout, tensors: Sequence[Tensor], start: Tensor, count: Tensor, capacity: int) -> None:
        self._left, self._fixed = iter(tensors), list[tuple[dict[Any, Any], Any, Tensor]]()
        self._layers = [self._own_layer(each, start, count, capacity) for each in layout.layers]
        self.cache: Any = Cache(layers=self._layers)
        if layout.cross is not None:
            self.cache = EncoderDecoderCache(self.cache, Cache(layers=[*map(self._cross_layer, layout.cross)]))

    def _put(self, table: dict[Any, Any], key: Any) -> Tensor:
        table[key] = tensor = next(self._left)
        self._fixed.append((table, key, tensor))
        return tensor

    def _own_layer(self, shape: Layer, start: Tensor, count: Tensor, capacity: int) -> Any:
        if not shape.attends:
            layer = _RecurrentLayer(shape.slots) if shape.slots else cache_utils.DummyLayer()
        else:
            layer = _TracedHybridLayer(shape.slots) if shape.slots else _TracedLayer()
            layer.hold([next(self._left) for _ in range(2 * shape.has_keys)], start, count, capacity)
            layer.is_sliding = shape.window is not None
        for name, slot in shape.states:
            state = self._put(vars(layer)[name], slot)
            vars(layer)[f"is_{name}_initialized"][slot] = True
            if name == "conv_states":
                layer.has_previous_state[slot], layer.conv_kernel_size[slot] = True, state.shape[-1]
                layer.dtype, layer.device = state.dtype, state.device
                layer.cumulative_length_linear = start[0].clone()
        return layer

    def _cross_layer(self, shape: Layer) -> Any:
        layer = DynamicLayer()
        for name in ("keys", "values") if shape.has_keys else ():
            self._put(vars(layer), name)
            layer.is_initialized = True
        return layer

    def check(self) -> None:
        """After the step, all that the model keeps must be in the tensors that it was given."""
        states = (x for layer in self._layers for name in _STATE_TABLES for x in vars(layer).get(name, {}).values())
        given = {id(tensor) for *_, tensor in self._fixed}
        is_replaced = any(table[key] is not tensor for table, key, tensor in self._fixed)
        is_new = any(each is not None and id(each) not in given for each in states)
        if is_replaced or is_new or not all(getattr(layer, "is_written", True) for layer in self._layers):
            raise ProgramError(WRONG_SHAPES)
