"""Runs a model's own `forward`, compiled, over a cache of fixed capacity.

There are plans for one token, for drafts, and for the chunks that prompts are cut into. The batch size and the capacity
are symbolic and lengths are inputs, so none of them needs a new plan.
"""

import inspect
import math
from collections.abc import Callable, Sequence
from contextlib import suppress
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from transformers import DynamicCache

from tilewright.errors import ProgramError, TilewrightError
from tilewright.executor.arguments import Call
from tilewright.graph.frontend.capture import Refusal, capture
from tilewright.graph.pipeline import Settings, collector_paused
from tilewright.integrations.accelerate.drop_in import submodules
from tilewright.integrations.transformers.cache import Store, form_of
from tilewright.integrations.transformers.cache_layout import WRONG_SHAPES, Contents, Layer, Layout, Spec, TracedCache
from tilewright.integrations.transformers.cursor import follow
from tilewright.integrations.transformers.lease import Lease
from tilewright.integrations.transformers.obstacles import obstacle_in
from tilewright.integrations.transformers.request import Keywords, Request, Unserved, cache_in, is_multimodal
from tilewright.integrations.transformers.rotary import Rescaling
from tilewright.integrations.transformers.stand_ins import standing_in
from tilewright.integrations.transformers.steps import HAS_EFFECTS, SHORTEST_CHUNK, Shelved, Step, StepEngine
from tilewright.ir.memo import memoised
from tilewright.kernels.core.device import power_of_two
from tilewright.torch_private import FakeTensor, pytree

# The tokens in a chunk, over the whole batch. On a GPU the first size is the more efficient, and the second takes only
# a few times as long as reading the weights does.
CHUNK_TOKENS = {"cuda": (2048, 512), "cpu": (64,)}
DRAFT, MOST_KEPT = 16, 32  # A step of `DRAFT` tokens gives the logits of all, and its GEMMs are still skinny.
FIRST_CACHE_TOKENS, SMALLEST_CAPACITY = 4096, 512
_WINDOWS = "sliding_window", "chunked"


def _has_function(model: Any, name: str) -> bool:
    return any(hasattr(inspect.getmodule(type(each)), name) for each in (model.base_model, model.get_decoder()))


def _is_hybrid(model: Any) -> bool:
    """Whether it has recurrent layers of the kinds that `recurrences.py` stands in for."""
    return _has_function(model, "causal_conv1d_update")


def _setting(config: Any, name: str) -> Any:
    """None if it has none, or one for each layer, which raises an error of its own."""
    with suppress(Exception):
        return getattr(config, name)


def _reason(error: TilewrightError) -> str:
    return error.reason if isinstance(error, Refusal) and error.reason else error.message


def _chunks(count: int, sizes: Sequence[int]) -> list[int]:
    """Sizes that cover `count` tokens. One that has a smaller after it must be more than three quarters full."""
    chunks = []
    while count > 0:
        chunks.append(1 if count == 1 else next((size for size in sizes if 4 * count > 3 * size), sizes[-1]))
        count -= chunks[-1]
    return chunks


def _pieces(count: int, kept: int, sizes: Sequence[int]) -> list[tuple[int, int]]:
    """The size of each step and the tokens that it takes, for `count` tokens of which the last `kept` need logits."""
    drafted = count if 1 < count <= DRAFT and kept > 1 else kept * (kept > 1)
    pieces = []
    for left, chunks in ((count - drafted, _chunks(count - drafted, sizes)), (drafted, _chunks(drafted, [DRAFT]))):
        for size in chunks:
            pieces.append((size, min(size, left)))
            left -= size
    return pieces


class Decoder:
    """Calls to `advance` come between `open` and `close`."""

    def __init__(self, model: Any, forward: Callable[..., Any], target: str) -> None:
        self._model, self._forward = model, forward
        self._parameters = inspect.signature(forward).parameters
        self.obstacle = ""  # To any compiling of calls with a cache.
        self.engine = StepEngine(model, self._step, inspect.signature(self._step), Settings(target))
        self._config, self._weights = "", list[object]()
        self._refusal = ""
        self._traced: Contents | None = None  # What a token puts in the cache, if the configuration misleads.
        self._text_config: Any = None
        self._rescaling = Rescaling(())
        self._store: Store | None = None
        self._steps: dict[int, Step] = {}
        self._shelved: dict[int, Shelved] = {}  # They are for this store, and these axes.
        self._position_axes: tuple[int, ...] | None = None  # Those of the steps' positions, before the batch.
        self._may_change = True
        self._latest: Request | None = None
        self._lease: Lease | None = None

    @memoised
    def keywords(self) -> Keywords:
        return Keywords.of(self._model, self._parameters)

    def _step(
        self,
        tokens: Tensor,
        positions: Tensor | None,
        shown: Tensor,
        start: Tensor,
        count: Tensor,
        context: dict[str, Any],
        cached: Sequence[Tensor],
        cursor: Sequence[Tensor],
        layout: Layout,
    ) -> Any:
        """The logits after the first `count` tokens, or after each of a draft's. The rest is for `Step.output`."""
        names, traced = self.keywords, TracedCache(layout, cached, start, count, shown.shape[1])
        arguments = {names.tokens: tokens, names.cache: traced.cache, **context}
        if any(each.attends for each in layout.layers):
            arguments[names.mask] = shown
        if positions is not None:
            arguments[names.positions] = positions
        if names.keeps_logits:
            arguments["logits_to_keep"] = count - 1 if tokens.shape[1] >= SHORTEST_CHUNK else tokens.shape[1]
        with standing_in(rescales=positions is not None):
            output = self._forward(use_cache=True, return_dict=True, **arguments)
        traced.check()
        leaves = {id(each): number for number, each in enumerate(pytree.tree_leaves(context))}
        repeated = {name: leaves[id(each)] for name, each in output.items() if id(each) in leaves}
        others = {name: each for name, each in output.items() if name != "logits" and name not in repeated}
        cache_field = next((name for name, each in others.items() if each is traced.cache), None)
        has_logits = output.logits.shape[1] == (1 if tokens.shape[1] >= SHORTEST_CHUNK else tokens.shape[1])
        if not (has_logits and cache_field) or any(isinstance(each, FakeTensor) for each in pytree.tree_leaves(others)):
            raise ProgramError("it returns something other than its logits and its cache")
        if cursor:
            follow(output.logits, tokens, positions, start, cursor)
        return output.logits, type(output), cache_field, repeated

    def open(self, modules: Sequence[Any], *, may_change: bool) -> None:
        """`modules` are all of the model's."""
        self._may_change, config = may_change, repr(vars(self._model.config))
        tensors = [each for module in modules for each in module._parameters.values() if each is not None]
        weights: list[object] = [(type(each), each.shape, each.dtype, each.device) for each in tensors]
        if (config, weights) != (self._config, self._weights):
            self._config, self._weights, self._traced, self._store = config, weights, None, None
            self._text_config = self._model.config.get_text_config(decoder=True)
        self.obstacle, self._rescaling = obstacle_in(self._model, modules), Rescaling(modules)
        self._refusal = self.obstacle or self._misfit(modules)

    def close(self) -> None:
        self.end_lease()
        self._steps, self._shelved = {}, self._shelved | {size: Shelved(x) for size, x in self._steps.items()}
        try:
            if self._store is not None:
                self._store.release()
        except torch.OutOfMemoryError:
            self._store = None  # Whoever has views of it keeps them.

    def free(self) -> None:
        """Lets go of the store."""
        self._steps, self._store, self._latest, self._lease = {}, None, None, None

    # ---- What can be served ----

    def _misfit(self, modules: Sequence[Any]) -> str:
        model = self._model
        # Recurrent layers are why a hybrid is not declared to compile. Its attention is like any other model's.
        is_hybrid = _is_hybrid(model)
        # What keeps a multimodal model from it is its prompt, which we leave out.
        networks = (model, model.get_decoder()) if is_multimodal(model) else (model,)
        if not (self.keywords.cache and (is_hybrid or any(getattr(x, "_can_compile_fullgraph", 0) for x in networks))):
            return "it cannot work with a cache of fixed size"
        configs, attentions = (model.config, self._text_config), () if model.config.is_encoder_decoder else modules
        bidirectional = [each for each in (*configs, *attentions) if vars(each).get("is_causal") is False]
        if bidirectional and {*map(id, bidirectional)} & {*map(id, (*configs, *model.get_decoder().modules()))}:
            return "its tokens attend to later ones too"
        with suppress(AttributeError, NotImplementedError):
            if isinstance(model.get_decoder().get_input_embeddings().weight, Tensor):
                return ""
        return "it has no single table of tokens"

    def would_unroll(self, given: dict[str, Any]) -> str:
        """Why a trace of the call may follow a Python loop over its tokens, for which we have no stand-in, if so."""
        if not self.keywords.cache:
            return "it keeps its state in none of transformers' caches"
        tokens, cache = given.get(self.keywords.tokens), cache_in(given)[1]
        is_recurrent = getattr(self._model, "_is_stateful", False) or any(getattr(cache, "is_linear", ()))
        is_step = isinstance(tokens, Tensor) and tokens.shape[-1:] == (1,)
        is_served = not is_recurrent or is_step or _is_hybrid(self._model)
        return "" if is_served else "Tilewright has no kernel for its kind of recurrence"

    def _longest(self) -> float:
        """The length of the model's table of positions."""
        config = self._text_config
        limit = getattr(config, "max_target_positions", None) or getattr(config, "max_position_embeddings", None)
        return math.inf if limit is None or _setting(config, "rope_parameters") else limit

    def steady_for(self) -> float:
        """For how many tokens after the last `advance` the model stays as it is, and has positions."""
        assert self._store is not None
        return min(self._longest() - self._store.length, self._rescaling.steady_for)

    def _inspect(self, request: Request) -> tuple[Contents, int]:
        """What the cache holds or will, and for how many tokens. A call that is wrong is left to raise its error."""
        tokens, table = request.tokens, self._model.get_decoder().get_input_embeddings().weight
        contents, past = Contents.of(request.cache, len(tokens), tokens.device)
        if past is None:  # It is all recurrent, and so its length does not matter.
            past = 1 if request.mask is None else max(request.mask.shape[1] - tokens.shape[1], 1)
        contents = contents if past else self._guess(contents.layout, table.dtype)
        # Our cache forgets nothing, so the model's own mask has to hide what a sliding cache would have dropped.
        has_window = any(each.window for each in contents.layout.layers)
        if has_window and not any(_has_function(self._model, f"create_{x}_causal_mask") for x in _WINDOWS):
            raise Unserved("its cache has a sliding window that its attention does not")
        if tokens.device != table.device or ((tokens < 0) | (tokens >= len(table))).any():
            raise Unserved("a token is not in the vocabulary, or not on the model's device")
        return contents, past

    def _guess(self, empty: Layout, dtype: torch.dtype) -> Contents:
        """What the configuration suggests that an empty cache will hold. The first step's trace checks it."""
        config = self._model.config
        queries, width = (_setting(config, name) for name in ("num_attention_heads", "hidden_size"))
        layers = empty.layers or [Layer(attends=True, has_keys=False)] * getattr(config, "num_hidden_layers", 0)
        is_plain = empty.cross is None and not empty.has_states and not is_multimodal(self._model)
        if not (is_plain and layers and isinstance(queries, int) and width):
            raise Unserved("only its first call shows what it caches")
        if self._traced is not None:
            pairs = zip(layers, self._traced.layout.layers, strict=False)
            return Contents(Layout(tuple(x._replace(has_keys=y.has_keys) for x, y in pairs)), self._traced.specs)
        heads = _setting(config, "num_key_value_heads") or queries
        spec = Spec((heads, None, _setting(config, "head_dim") or width // queries), dtype)
        layout = Layout(tuple(each._replace(has_keys=each.attends) for each in layers))
        return Contents(layout, (spec,) * len(layout.kinds()))

    @collector_paused()
    def _trace_contents(self, device: torch.device) -> Contents:
        """The configuration does not tell how a sharded model has divided its heads, or that they are latent."""

        def first_step(tokens: Tensor) -> Any:
            cache = DynamicCache(config=self._model.config)
            with standing_in(rescales=True):
                self._forward(input_ids=tokens, use_cache=True, **{self.keywords.cache: cache})
            return cache

        call = Call.of(inspect.signature(first_step), [torch.zeros((1, 1), dtype=torch.int64, device=device)], {})
        try:
            captured = capture(self._model, first_step, call, device, "engine")
        except TilewrightError as error:
            raise Unserved(_reason(error)) from error
        if captured.contract.has_effects:
            raise Unserved(HAS_EFFECTS)
        filled = captured.contract.outline.filled([node.meta["val"] for node in captured.trace.results])
        return Contents.of(filled, 1, device)[0]

    def _check_cutting(self, request: Request, layout: Layout) -> None:
        if layout.has_states or request.context or request.positions is None or not self.keywords.keeps_logits:
            raise Unserved("its tokens cannot be cut into padded chunks")
        if request.kept > MOST_KEPT:
            raise Unserved("the logits of many tokens are asked for")

    # ---- Steps ----

    def _make_room(self, request: Request, contents: Contents, past: int) -> tuple[Store, list[tuple[int, int]]]:
        """The store, and the `_pieces` of the tokens. It starts large, since growing takes new CUDA graphs."""
        (batch, count), device = request.tokens.shape, request.tokens.device
        config = self._text_config
        longest = min(getattr(config, "max_position_embeddings", None) or FIRST_CACHE_TOKENS, self._longest())
        usual = power_of_two(int(min(max(FIRST_CACHE_TOKENS // power_of_two(batch), SMALLEST_CAPACITY), longest)))
        usual = max(usual, SHORTEST_CHUNK)
        sizes = [min(max(each // power_of_two(batch), SHORTEST_CHUNK), usual) for each in CHUNK_TOKENS[device.type]]
        pieces = _pieces(count, request.kept, sizes)
        end = past + count + max(size - taken for size, taken in pieces)
        capacity, room = max(usual, power_of_two(end)), 0
        if self._store is not None and (self._store.batch, self._store.contents) == (batch, contents):
            room = self._store.capacity * (self._store.context_form == form_of(request.context))
        # Attention splits its keys by the capacity, so a new text's bits would depend on what an earlier one left.
        is_new = self._store is None or room < end or (room > capacity and not self._store.is_lent_to(request.cache))
        if is_new:
            self.close()
            self._store = None  # Its memory must be free before the next is allocated.
            self._store, self._shelved = Store(contents, request.context, batch, capacity, device), {}
        assert self._store is not None
        try:
            self._compile(self._store, [*((*sizes, 1) if is_new and not past else ()), *(size for size, _ in pieces)])
        except Unserved as refusal:
            self.close()
            self._store = None
            if past or str(refusal) != WRONG_SHAPES or self._traced is not None:
                raise
            self._traced, self._refusal = self._trace_contents(device), ""
            return self._make_room(request, self._inspect(request)[0], past)
        return self._store, pieces

    def _compile(self, store: Store, sizes: Sequence[int]) -> None:
        """Finds the steps for these numbers of tokens."""
        axes = self._position_axes
        try:
            for size in (size for size in sizes if size not in self._steps):
                if size in self._shelved and (step := self.engine.revived(self._shelved[size])):
                    self._steps[size] = step
                    continue
                tokens = store.start.new_empty((store.batch, size))
                positions = None if axes is None else tokens.new_empty((*axes, *tokens.shape))
                self._steps[size] = self.engine.pinned(tokens, positions, store)
        except (torch.OutOfMemoryError, Warning):
            raise
        except Exception as error:  # Even after a bug of ours, the general path or PyTorch can serve the call.
            self._refusal = _reason(error) if isinstance(error, TilewrightError) else str(error)
            raise Unserved(self._refusal) from error

    def _run(self, store: Store, tokens: Tensor, positions: Tensor | None) -> Tensor:
        given = [tokens, *([] if positions is None else [positions])]
        if tokens.shape[1] > 1:
            return self._steps[tokens.shape[1]]([*given, *store.inputs])[0]
        inputs = self._cursor_inputs(store)
        for own, each in zip(inputs, given, strict=False):
            own.copy_(each)
        return self._steps[1](inputs)[0]

    def _cursor_inputs(self, store: Store) -> list[Tensor]:
        """Those of the step for one token."""
        cursor, axes = store.cursor, self._position_axes
        return [cursor.tokens, *([] if axes is None else [cursor.positions(axes)]), *store.inputs, *cursor.state]

    def lease(self) -> Lease | None:
        """For the steps that follow the last `advance`, until the next. There is none if they cannot be compiled."""
        store, request = self._store, self._latest
        if store is None or request is None or not store.is_behind(request.cache):
            return None
        try:
            self._compile(store, [1])
        except Unserved:
            return None
        step, inputs = self._steps[1], self._cursor_inputs(store)
        room = min(store.capacity - store.length, self.steady_for())
        if request.positions is not None:
            inputs[1].copy_(last := request.positions[..., -1:] + 1)
            if self._longest() < math.inf:
                room = min(room, self._longest() - int(last.max()))
        store.aim(1)
        self._lease = Lease(
            store, request.cache, int(room), partial(step, inputs), partial(self.engine.is_current, step)
        )
        return self._lease

    def end_lease(self) -> None:
        """Brings the cache up to date, and lets go of it."""
        lease, self._lease, self._latest = self._lease, None, None
        if lease is not None:
            lease.end()

    def _follow_changes(self, request: Request) -> None:
        """Forgets the steps that do not fit the model or the call any longer, as after a switch of adapters."""
        axes = None if request.positions is None else tuple(request.positions.shape[:-2])
        if axes != self._position_axes:
            self._position_axes, self._steps, self._shelved = axes, {}, {}
        steps = (step for size, step in self._steps.items() if (size == 1) == (request.tokens.shape[1] == 1))
        has_moved = not self._refusal and self._rescaling.update(request.positions)
        if (self._may_change or has_moved) and not all(map(self.engine.is_current, steps)):
            self.close()
            self.open(submodules(self._model), may_change=self._may_change)

    def advance(self, request: Request) -> Any:
        """Adds the tokens to the cache, and gives the model's output. If it raises `Unserved`, it has not."""
        self.end_lease()
        self._follow_changes(request)
        if self._refusal:
            raise Unserved(self._refusal)
        store, tokens, mask, cache = self._store, request.tokens, request.mask, request.cache
        is_current = store is not None and store.is_behind(cache) and store.batch == len(tokens)
        if store is not None and is_current and tokens.shape[1] == 1:
            contents, past = store.contents, store.length
            if request.context and store.context_form != form_of(request.context):
                self._refusal = "its other arguments grow with the text"
                raise Unserved(self._refusal)
        else:
            contents, past = self._inspect(request)
        if tokens.shape[1] > 1:
            self._check_cutting(request, contents.layout)
        length = past + tokens.shape[1]
        if (mask is not None and mask.shape != (len(tokens), length)) or length > self._longest():
            raise Unserved("the text is longer than its table of positions, or not as long as its mask")
        given = [tokens.long()]
        if (positions := request.positions) is not None:
            given.append(positions.to(tokens.device, torch.int64).expand(*positions.shape[:-2], *tokens.shape))
        store = None  # So that `_make_room` can free it.
        store, pieces = self._make_room(request, contents, past)
        if not store.is_behind(cache):
            store.load(cache, past, pieces[0][0])
        store.show(mask, request.context)
        logits = []
        try:
            for size, taken in pieces:
                store.aim(taken)
                chunk = [F.pad(x.narrow(-1, store.length - past, taken), (0, size - taken)).contiguous() for x in given]
                found = self._run(store, chunk[0], chunk[1] if positions is not None else None)
                logits.append(found[:, :taken] if size == DRAFT else found)
                store.length += taken
        except BaseException:
            store.length = past
            raise
        store.publish(cache)
        self._latest = request
        kept = logits[-1] if request.kept == 1 else torch.cat(logits, dim=1)[:, -request.kept :]
        return self._steps[pieces[-1][0]].output(kept, request)
