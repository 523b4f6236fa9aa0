"""Runs a causal language model's own `forward`, compiled, over a cache of fixed capacity.

There are plans for one token, and for the chunks that prompts are cut into. The batch size and the capacity are
symbolic and lengths are inputs, so none of them needs a new plan.
"""

import inspect
from collections.abc import Callable, Sequence
from contextlib import nullcontext
from dataclasses import dataclass
from itertools import chain
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from transformers.cache_utils import DynamicCache
from transformers.masking_utils import ALL_MASK_ATTENTION_FUNCTIONS
from transformers.modeling_utils import ALL_ATTENTION_FUNCTIONS

from tilewright.errors import ProgramError, TilewrightError
from tilewright.executor.arguments import Call
from tilewright.executor.executable import Sizes
from tilewright.executor.instance import State
from tilewright.graph.engine.engine import Engine
from tilewright.graph.engine.entry import Entry
from tilewright.graph.engine.shapes import Extents
from tilewright.graph.frontend.capture import Refusal, capture
from tilewright.graph.pipeline import Settings, collector_paused
from tilewright.integrations.transformers.cache import LayerShape, Store, is_plain, traced_cache
from tilewright.ir.shape_env import ShapeEnv
from tilewright.ir.size import Size
from tilewright.kernels.core.device import power_of_two
from tilewright.torch_private import global_forward_hooks, global_forward_pre_hooks

# The tokens in a chunk, over the whole batch. On a GPU the first size is the more efficient, and the second takes only
# a few times as long as reading the weights does.
CHUNK_TOKENS = {"cuda": (2048, 512), "cpu": (64,)}
SHORTEST_CHUNK = 32
FIRST_CACHE_TOKENS, SMALLEST_CAPACITY = 4096, 512
_HAS_EFFECTS = "its forward changes its own state"


class Unserved(Exception):
    """A call must run in PyTorch. The message says why."""


@dataclass(frozen=True)
class _Step:
    """A plan that runs with no check, on tensors like those that it was found for."""

    entry: Entry
    residents: State
    sizes: Sizes

    def __call__(self, tensors: Sequence[Tensor]) -> Tensor:
        carried = [part.value for part in self.entry.contract.carried]
        inputs = self.entry.plan.executor.conformed([*tensors, *carried]) if carried else tensors
        for logger, level, message in self.entry.contract.logged:
            logger.log(level, message)
        return self.entry.launch(inputs, self.residents, self.sizes)[0]


class _StepEngine(Engine):
    def pinned(self, *args: Any) -> _Step:
        bound = self._prepare(call := Call.of(self._signature, args, {}))
        steps = bound.entry.plan.steps
        given = {view.block for view in steps.inputs[: len(call.tensors)]}
        # Steps are padded, and are started before they are asked for.
        if bound.entry.contract.has_effects or steps.updated - given:
            raise Unserved(_HAS_EFFECTS)
        return _Step(bound.entry, bound.residents, bound.sizes)

    def _symbolic_shapes(self, call: Call, extents: Extents) -> Sequence[Sequence[Size]]:
        """For the arguments of `Decoder._step`. One sequence has few sizes of chunk, and each gets a plan."""
        env, ((rows, width), _, (_, room), start, count, *cached) = ShapeEnv(), extents
        batch = env.symbol("batch", rows, source=(0, 0)) if rows > 1 else rows
        is_cut = rows > 1 and width >= SHORTEST_CHUNK
        tokens = batch, env.symbol("chunk", width, SHORTEST_CHUNK, source=(0, 1)) if is_cut else width
        capacity = env.symbol("capacity", room, source=(2, 1)) if room > 1 else room
        return [tokens, tokens, (batch, capacity), start, count, *((batch, x[1], capacity, x[3]) for x in cached)]

    def is_current(self, step: _Step) -> bool:
        with self._lock:
            if not step.entry.guards.holds():
                return False
            step.entry.follow_weights()
            return step.entry.residents is step.residents


@dataclass(frozen=True)
class _Guess:
    """A step that was started before it was asked for."""

    tokens: Tensor
    positions: Tensor
    logits: Tensor


def _is_foreign(hook: object) -> bool:
    """A hook would see padded chunks, and steps that nobody asked for. Those that shard a module do not mind."""
    return not str(getattr(hook, "__module__", "")).startswith(("torch.distributed.", "transformers."))


def _has_own_attention(config: Any) -> bool:
    """Only a mask hides the unused part of the cache, and transformers' own functions are known to take one."""
    name = config._attn_implementation
    functions = ALL_ATTENTION_FUNCTIONS.get(name), ALL_MASK_ATTENTION_FUNCTIONS.get(name)
    modules = (getattr(each, "__module__", "transformers.") for each in functions if each is not None)
    return name in ("sdpa", "eager") and all(str(each).startswith("transformers.") for each in modules)


def _masks_windows(model: Any) -> bool:
    """Our cache forgets nothing, so the model's own mask has to hide what a sliding cache would have dropped."""
    return hasattr(inspect.getmodule(type(model.base_model)), "create_sliding_window_causal_mask")


def _reason(error: TilewrightError) -> str:
    return error.reason if isinstance(error, Refusal) and error.reason else error.message


def _chunks(count: int, sizes: Sequence[int]) -> list[int]:
    """Sizes that cover `count` tokens. One that has a smaller after it must be more than three quarters full."""
    chunks = []
    while count > 0:
        chunks.append(1 if count == 1 else next((size for size in sizes if 4 * count > 3 * size), sizes[-1]))
        count -= chunks[-1]
    return chunks


class Decoder:
    """Calls to `advance` come between `open` and `close`."""

    def __init__(self, model: Any, forward: Callable[..., Any], target: str) -> None:
        self._model, self._forward = model, forward
        self._parameters = inspect.signature(forward).parameters
        self._cache_name = "cache" if "cache" in self._parameters else "past_key_values"
        self.engine = _StepEngine(model, self._step, inspect.signature(self._step), Settings(target))
        self._config, self._weights = "", list[object]()
        self._shapes: list[LayerShape] = []
        self._shapes_are_guessed = False
        self._counts_positions: dict[bool, bool] = {}  # With a mask, and without.
        self._refusal = self._failure = ""
        self._store: Store | None = None
        self._steps: dict[int, _Step] = {}
        self._positions: Tensor | None = None  # Those of the last call, if a step may be started after it.
        self._guess: _Guess | None = None
        self._guesses_right = self._may_change = True
        self._has_had_effects = self._is_offset = False
        self._stream: torch.cuda.Stream | None = None

    def _step(
        self,
        tokens: Tensor,
        positions: Tensor,
        shown: Tensor,
        start: Tensor,
        count: Tensor,
        cached: Sequence[Tensor],
        windows: Sequence[int | None],
    ) -> Any:
        """The logits after the first `count` tokens."""
        cache = traced_cache(cached, start, count, windows)
        last = count - 1 if tokens.shape[1] > 1 else 1
        logits = self._call(tokens, cache, attention_mask=shown, position_ids=positions, logits_to_keep=last).logits
        if not all(layer.is_written for layer in cache.layers):
            raise ProgramError("it caches something other than a key and a value for each token")
        return logits

    def _call(self, tokens: Tensor, cache: Any, **options: Any) -> Any:
        return self._forward(input_ids=tokens, use_cache=True, return_dict=True, **{self._cache_name: cache}, **options)

    def open(self, *, may_change: bool) -> None:
        self._may_change = may_change
        modules, config = list(self._model.modules()), repr(vars(self._model.config))
        tensors = [each for module in modules for each in module._parameters.values() if each is not None]
        weights: list[object] = [(type(each), each.shape, each.dtype, each.device) for each in tensors]
        if (config, weights) != (self._config, self._weights):
            self._config, self._weights, self._shapes, self._failure, self._store = config, weights, [], "", None
            self._counts_positions = {}
        self._refusal, self._guesses_right = self._failure or self._obstacle(modules, tensors), True

    def close(self) -> None:
        self._join()
        self._steps, self._positions = {}, None
        if self._store is not None:
            self._store.release()

    # ---- What can be served ----

    def _obstacle(self, modules: Sequence[Any], weights: Sequence[Tensor]) -> str:
        model, needed = self._model, {"attention_mask", "position_ids", "logits_to_keep", self._cache_name}
        if model.config.is_encoder_decoder or not (model._can_compile_fullgraph and needed <= self._parameters.keys()):
            return "it is not a causal language model that can work with a cache of fixed size"
        if any(vars(each).get("is_causal") is False for each in (model.config, *model.get_decoder().modules())):
            return "its tokens attend to later ones too"
        if model.training:
            return "it is in training mode; call `.eval()` on it"
        devices = {each.device for each in weights}
        if getattr(model, "hf_quantizer", None) or len(devices) != 1 or model.device.type not in CHUNK_TOKENS:
            return "it is quantised by another library, or is not on one GPU or on the CPU"
        hooks = (chain(each._forward_hooks.values(), each._forward_pre_hooks.values()) for each in modules[1:])
        if global_forward_hooks or global_forward_pre_hooks or any(map(_is_foreign, chain.from_iterable(hooks))):
            return "a submodule has a forward hook"
        if not _has_own_attention(model.config):
            return f"its attention function, {model.config._attn_implementation!r}, is not transformers' sdpa or eager"
        return "autocast is on" if torch.is_autocast_enabled(model.device.type) else ""

    def _has_position(self, length: int) -> bool:
        config = self._model.config
        return length <= getattr(config, "max_position_embeddings", length) or hasattr(config, "rope_parameters")

    def _check_start(self, cache: Any, tokens: Tensor) -> None:
        """PyTorch is also left the calls that are wrong, so that they raise its errors."""
        if not is_plain(cache):
            raise Unserved("it has no cache" if cache is None else "its cache is not a plain DynamicCache")
        table = self._model.get_input_embeddings().weight
        if tokens.device != table.device or ((tokens < 0) | (tokens >= len(table))).any():
            raise Unserved("a token is not in the vocabulary, or not on the model's device")
        if (length := cache.get_seq_length()) and self._shapes_are_guessed:
            self._shapes = []
        if not self._shapes:
            guessed = [] if length else self._guess_shapes(table.dtype)
            self._shapes, self._shapes_are_guessed = guessed or self._find_shapes(tokens.device), bool(guessed)
        if length and not (
            len(cache.layers) == len(self._shapes)
            and all(
                shape.matches(layer, len(tokens), length)
                for layer, shape in zip(cache.layers, self._shapes, strict=True)
            )
        ):
            raise Unserved("the cache does not match the model and the batch")

    def _guess_shapes(self, dtype: torch.dtype) -> list[LayerShape]:
        """What the configuration suggests, which saves a trace. The first step's own trace checks it."""
        config, cache = self._model.config, DynamicCache(config=self._model.config)
        queries, width = (getattr(config, name, None) for name in ("num_attention_heads", "hidden_size"))
        if not (queries and width and is_plain(cache)) or (any(cache.is_sliding) and not _masks_windows(self._model)):
            return []
        head = (
            getattr(config, "num_key_value_heads", None) or queries,
            getattr(config, "head_dim", None) or width // queries,
        )
        return [LayerShape(head, head, dtype, getattr(layer, "sliding_window", None)) for layer in cache.layers]

    def _find_shapes(self, device: torch.device) -> list[LayerShape]:
        """Traces one token. The configuration does not tell how a sharded model has divided its heads."""
        cache = DynamicCache(config=self._model.config)
        if is_plain(cache):
            cache = self._traced_cache(device)
        layers: list[Any] = cache.layers
        if not (is_plain(cache) and layers and all(x.get_seq_length() == 1 and x.keys.dim() == 4 for x in layers)):
            self._failure = "it caches something other than a key and a value for each token"
        elif any(cache.is_sliding) and not _masks_windows(self._model):
            self._failure = "its cache has a sliding window that its attention does not"
        else:
            return list(map(LayerShape.of, layers))
        self._refusal = self._failure
        raise Unserved(self._failure)

    @collector_paused()
    def _traced_cache(self, device: torch.device) -> Any:
        def first_step(tokens: Tensor) -> Any:
            self._call(tokens, cache := DynamicCache(config=self._model.config))
            return cache

        call = Call.of(inspect.signature(first_step), [torch.zeros((1, 1), dtype=torch.int64, device=device)], {})
        try:
            captured = capture(self._model, first_step, call, device, "engine")
        except TilewrightError as error:
            self._refusal = self._failure = _reason(error)
            raise Unserved(self._failure) from error
        if captured.contract.has_effects:  # If it only fills a cache of its own, the next call is served.
            self._has_had_effects, self._refusal = True, _HAS_EFFECTS * self._has_had_effects
            raise Unserved(_HAS_EFFECTS)
        return captured.contract.outline.filled([node.meta["val"] for node in captured.trace.results])

    def _check_default_positions(self, *, has_mask: bool) -> None:
        """Given no positions, most models count the tokens. Some skip the padding, or start elsewhere."""
        if has_mask not in self._counts_positions:
            counted = torch.arange(3, device=self._model.device)[None]
            options = {"attention_mask": (counted != 1).long() if has_mask else None, "logits_to_keep": 1}
            own, given = (
                self._call(counted + 1, DynamicCache(config=self._model.config), position_ids=each, **options).logits
                for each in (None, counted)
            )
            self._counts_positions[has_mask] = torch.equal(own, given)
        if not self._counts_positions[has_mask]:
            raise Unserved("it is given no `position_ids`, and has its own way to find them")

    # ---- Steps ----

    def _make_room(self, tokens: Tensor, past: int) -> tuple[Store, list[int]]:
        """The store, and the chunks for the tokens. It starts large, since growing takes new CUDA graphs."""
        (batch, count), device = tokens.shape, tokens.device
        longest = getattr(self._model.config, "max_position_embeddings", FIRST_CACHE_TOKENS)
        usual = power_of_two(min(max(FIRST_CACHE_TOKENS // power_of_two(batch), SMALLEST_CAPACITY), longest))
        sizes = [min(max(each // power_of_two(batch), SHORTEST_CHUNK), usual) for each in CHUNK_TOKENS[device.type]]
        chunks = _chunks(count, sizes)
        capacity = max(usual, power_of_two(past + sum(chunks)))
        room = self._store.capacity if self._store is not None and self._store.batch == batch else 0
        # Attention splits its keys by the capacity, so a new text's bits would depend on what an earlier one left.
        if self._store is None or room < past + sum(chunks) or (room > capacity and not past):
            self.close()
            self._store = None  # Its memory must be free before the next is allocated.
            self._store = Store(self._shapes, batch, capacity, device)
            try:
                self._compile(self._store, (*sizes, 1))
            except Unserved:
                if not self._shapes_are_guessed:
                    raise
                self._store, self._refusal, self._shapes, self._shapes_are_guessed = None, "", [], False
                self._shapes = self._find_shapes(device)
                return self._make_room(tokens, past)
            self._shapes_are_guessed = False
        self._compile(self._store, chunks)
        return self._store, chunks

    def _compile(self, store: Store, sizes: Sequence[int]) -> None:
        """Finds the steps for these numbers of tokens."""
        state = store.shown, store.start, store.count, store.tensors
        try:
            for size in (size for size in sizes if size not in self._steps):
                example = [store.start.new_empty((store.batch, size)) for _ in range(2)]
                self._steps[size] = self.engine.pinned(*example, *state, [each.window for each in self._shapes])
        except (TilewrightError, Unserved) as error:
            self._refusal = _reason(error) if isinstance(error, TilewrightError) else str(error)
            raise Unserved(self._refusal) from error

    def _run(self, store: Store, tokens: Tensor, positions: Tensor) -> Tensor:
        return self._steps[tokens.shape[1]]([tokens, positions, store.shown, store.start, store.count, *store.tensors])

    def advance(self, cache: Any, tokens: Tensor, mask: Tensor | None, positions: Tensor | None) -> Tensor:
        """Adds the tokens to `cache`, and gives the logits of the last. If it raises `Unserved`, it has not."""
        steps = (step for size, step in self._steps.items() if (size == 1) == (tokens.shape[1] == 1))
        if self._may_change and not all(map(self.engine.is_current, steps)):  # As by switching adapters.
            self.close()
            self.open(may_change=True)
        if self._refusal:
            raise Unserved(self._refusal)
        store, self._positions = self._store, None
        is_current = store is not None and store.is_behind(cache) and store.batch == len(tokens)
        if not is_current or tokens.shape[1] > 1:
            self._check_start(cache, tokens)
        past = int(cache.get_seq_length())
        length = past + tokens.shape[1]
        if (mask is not None and mask.shape != (len(tokens), length)) or not self._has_position(length):
            raise Unserved("the text is longer than its table of positions, or not as long as its mask")
        if positions is None:
            if not (is_current or self._counts_positions):
                self._make_room(tokens, past)  # It refuses a model with side effects, which the check would set off.
            self._check_default_positions(has_mask=mask is not None)
            positions = torch.arange(past, length, device=tokens.device)
        tokens, positions = tokens.long(), positions.to(tokens.device, torch.int64).expand(tokens.shape)
        if not is_current or tokens.shape[1] > 1:
            self._is_offset = not hasattr(self._model.config, "rope_parameters") and int(positions.max()) >= length
        guess = self._guess
        if guess and store and is_current and _is_right(guess, tokens, positions) and store.shows(mask, length):
            self._join()
            logits, store.length = guess.logits, length
        else:
            self._guesses_right &= guess is None
            self._join()
            store = None  # So that `_make_room` can free it.
            store, chunks = self._make_room(tokens, past)
            if not store.is_behind(cache):
                store.load(cache, chunks[0])
            store.show(mask)
            for size in chunks:
                taken = slice(store.length - past, min(store.length + size, length) - past)
                store.aim(taken.stop - taken.start)
                padding = 0, size - (taken.stop - taken.start)
                logits = self._run(store, *(F.pad(x[:, taken], padding).contiguous() for x in (tokens, positions)))
                store.length = past + taken.stop
        store.publish(cache)
        self._positions = positions
        return logits

    def anticipate(self, text: Tensor) -> None:
        """Starts the step for the last tokens of `text` on a stream of its own, so that it need not wait for the host.

        `generate()` waits for each token in order to know whether to stop, and only then prepares the next step.
        """
        store, previous, self._positions = self._store, self._positions, None
        if store is None or previous is None or not self._guesses_right:
            return
        length = store.length + 1
        if text.shape != (store.batch, length) or length > store.capacity or not self._has_position(length):
            return
        if self._is_offset:  # The next position might lie past the end of the model's table.
            return
        tokens, positions = text[:, -1:].to(previous, copy=True).contiguous(), previous[:, -1:] + 1
        try:
            self._compile(store, [1])
        except Unserved:  # `advance` will say so.
            return
        store.aim(1)
        if tokens.is_cuda:
            if self._stream is None or self._stream.device != tokens.device:
                self._stream = torch.cuda.Stream(tokens.device)
            self._stream.wait_stream(torch.cuda.current_stream(tokens.device))
        with torch.cuda.stream(self._stream) if tokens.is_cuda else nullcontext():
            self._guess = _Guess(tokens, positions, self._run(store, tokens, positions))

    def _join(self) -> None:
        """Makes later work wait for the guess."""
        if self._guess is not None and self._stream is not None:
            torch.cuda.current_stream(self._stream.device).wait_stream(self._stream)
        self._guess = None


def _is_right(guess: _Guess, tokens: Tensor, positions: Tensor) -> bool:
    return torch.equal(guess.tokens, tokens) and torch.equal(guess.positions, positions)
