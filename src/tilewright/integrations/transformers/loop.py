"""Greedy search and sampling, with the host taken out of the step.

transformers' own loop starts every generation, and so makes its checks, its first calls and its result. Once the
decoder has served a call that the later ones only repeat, a stopping criterion ends that loop and this one carries on.

A plain greedy search chooses its tokens in the step itself, and runs several steps ahead of the host. Otherwise the
same processors, random draws and criteria run in the same order as ever, and only the next step starts early.
"""

import math
from collections import deque
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, Protocol

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from transformers import GenerationMixin, StoppingCriteriaList
from transformers.generation import (
    EosTokenCriteria,
    LogitsProcessorList,
    MaxLengthCriteria,
    SuppressTokensAtBeginLogitsProcessor,
    SuppressTokensLogitsProcessor,
)

from tilewright.integrations.transformers.cursor import MOST_END_TOKENS
from tilewright.integrations.transformers.decoder import Decoder
from tilewright.integrations.transformers.lease import Lease
from tilewright.integrations.transformers.request import cache_in
from tilewright.torch_private import global_forward_hooks, global_forward_pre_hooks, pytree

STEPS_AHEAD = {"cuda": 2}  # Of the last token that the host has seen. They are wasted when a text ends.
_PREPARE = "prepare_inputs_for_generation"
_IN_EACH_STEP = "_update_model_kwargs_for_generation", "_has_unfinished_sequences"


class Host(Protocol):
    """A model's `forward`. `served` has the arguments of its last call, if that went to the decoder."""

    decoder: Decoder
    served: dict[str, Any] | None


def _is_transformers(thing: object) -> bool:
    return str(getattr(thing, "__module__", "")).startswith("transformers.")


def _runs_users_code(callback: object) -> bool:
    """One of transformers' own does if it holds a function of the user's, or a model."""
    held = filter(callable, getattr(callback, "__dict__", {}).values())
    return not _is_transformers(callback) or any(isinstance(x, nn.Module) or not _is_transformers(x) for x in held)


def _is_replaced(model: Any, name: str) -> bool:
    return name in vars(model) or getattr(type(model), name) is not getattr(GenerationMixin, name)


def _is_watched(model: Any, host: Host) -> bool:
    """Whether anything but the host would hear of a call."""
    hooks = model._forward_hooks, model._forward_pre_hooks, global_forward_hooks, global_forward_pre_hooks
    return any(hooks) or vars(model).get("forward") is not host or type(model).__call__ is not nn.Module.__call__


@dataclass
class Options:
    """The arguments of transformers' loop."""

    processors: Any
    criteria: Any
    config: Any
    streamer: Any
    model_kwargs: dict[str, Any]

    @property
    def longest(self) -> float:
        return min((each.max_length for each in self.criteria if type(each) is MaxLengthCriteria), default=math.inf)

    @property
    def has_users_code(self) -> bool:
        callbacks = *self.processors, *self.criteria, *([] if self.streamer is None else [self.streamer])
        return any(map(_runs_users_code, callbacks))

    @property
    def owns_cache(self) -> bool:
        """Whether the caller passed one in."""
        return bool(getattr(cache_in(self.model_kwargs)[1], "_is_user_defined", False))

    @property
    def padding(self) -> Tensor | None:
        """What a finished row chooses, if anything else than the others."""
        pads = any(hasattr(each, "eos_token_id") for each in self.criteria)
        return self.config._pad_token_tensor if pads else None

    def greedy_ends(self) -> list[int] | None:
        """The tokens that end a text, if a cursor can make every choice."""
        config, limits = self.config, (getattr(each, "max_position_embeddings", None) for each in self.criteria)
        keeps_scores = config.return_dict_in_generate and (config.output_scores or config.output_logits)
        if config.do_sample or self.processors or keeps_scores or self.has_users_code:
            return None
        if not {EosTokenCriteria, MaxLengthCriteria} >= set(map(type, self.criteria)):
            return None
        if self.longest == math.inf or any(limit is not None and limit < self.longest for limit in limits):
            return None  # The criterion warns when the text passes that limit.
        ends = [
            x for each in self.criteria if type(each) is EosTokenCriteria for x in each.eos_token_id.flatten().tolist()
        ]
        return ends if len(ends) <= MOST_END_TOKENS else None


def _on_its_way(tensor: Tensor) -> Callable[[], Tensor]:
    """Starts a copy to the host. Its reader waits for that alone, and not for the work that came after it."""
    if not tensor.is_cuda:
        return tensor.clone().detach
    copy, arrived = tensor.to("cpu", non_blocking=True), torch.cuda.current_stream(tensor.device).record_event()

    def read() -> Tensor:
        arrived.synchronize()
        return copy.clone()  # A streamer may keep it, and pinned memory is scarce.

    return read


class _Handover(StoppingCriteriaList):  # type: ignore[misc]
    """The caller's criteria. It ends every text if `may_take_over`, and remembers which were really `running`."""

    def __init__(self, criteria: Any, may_take_over: Callable[[Tensor], bool]) -> None:
        super().__init__(criteria)
        self._criteria, self._may_take_over = criteria, may_take_over
        self.running: Tensor | None = None
        self.has_happened = False

    def __call__(self, input_ids: Tensor, scores: Any, **kwargs: Any) -> Any:
        is_done = self._criteria(input_ids, scores, **kwargs)
        self.running = (input_ids.new_ones(len(input_ids)) if self.running is None else self.running) & ~is_done
        self.has_happened = self._may_take_over(input_ids)
        return torch.ones_like(is_done) if self.has_happened else is_done


class _Processors:
    """The caller's, but those that suppress a fixed list of tokens find their mask once.

    They would call `torch.isin` for each token, which for a list as long as Whisper's sorts, and waits for the GPU.
    """

    def __init__(self, processors: Any) -> None:
        self._processors, self._masks = processors, dict[int, Tensor]()

    def __call__(self, text: Tensor, scores: Tensor) -> Tensor:
        for number, each in enumerate(self._processors):
            if type(each) is SuppressTokensLogitsProcessor:
                if number not in self._masks:
                    self._masks[number] = each(text, torch.zeros_like(scores[:1])) != 0
                scores = scores.masked_fill(self._masks[number], -math.inf)
            elif type(each) is not SuppressTokensAtBeginLogitsProcessor or text.shape[1] == each.begin_index:
                scores = each(text, scores)
        return scores


class _Unending:
    """Passes tokens on to a streamer, but not their end."""

    def __init__(self, streamer: Any) -> None:
        self.put = streamer.put

    def end(self) -> None:
        pass


class Generation:
    """One call of transformers' `_sample`. `text` has the tokens so far, of which the cache lacks the last."""

    text: Tensor
    running: Tensor

    def __init__(self, model: Any, host: Host, options: Options, prompt: Tensor) -> None:
        self._model, self._host, self._options, self._prompt = model, host, options, prompt
        self._has_users_code, self._prepares = options.has_users_code, _is_replaced(model, _PREPARE)
        is_plain = type(options.processors) is LogitsProcessorList and not self._has_users_code
        self._processors = _Processors(options.processors) if is_plain else options.processors
        self._lease: Lease | None = None
        self._call: dict[str, Any] = {}  # The arguments of the last call of the model, which took the text to `_fed`.
        self._fed = 0
        self._is_possible = self._can_follow()

    def run(self, sample: Callable[..., Any]) -> Any:
        """`sample(criteria, streamer)` is transformers' loop."""
        options, streamer = self._options, self._options.streamer
        if not self._is_possible:
            return sample(options.criteria, streamer)
        try:
            handover = _Handover(options.criteria, self._take_over)
            result = sample(handover, None if streamer is None else _Unending(streamer))
            if handover.has_happened and handover.running is not None and handover.running.any():
                self.running = handover.running
                result = self._finished(result)
        finally:
            self._end_lease()
        if streamer is not None:
            streamer.end()
        return result

    # ---- Taking over ----

    def _can_follow(self) -> bool:
        model, options = self._model, self._options
        if any(_is_replaced(model, name) for name in _IN_EACH_STEP) or not _is_transformers(getattr(model, _PREPARE)):
            return False
        # A callback could read the caller's cache, which is out of date meanwhile.
        is_exposed = options.owns_cache and self._has_users_code
        return not (is_exposed or options.config.output_attentions or options.config.output_hidden_states)

    def _take_over(self, text: Tensor) -> bool:
        call, left = self._host.served, self._options.longest - text.shape[1]
        if not self._is_possible or call is None or left <= 0 or _is_watched(self._model, self._host):
            return False
        if cache_in(call)[1] is not cache_in(self._options.model_kwargs)[1]:  # It was a callback's own call.
            return False
        if text.device != self._model.device or text.dtype != torch.int64 or text.dim() != 2:
            return False
        if self._prepares:
            if call[self._host.decoder.keywords.tokens].shape[1] > 1:
                return False
            self._is_possible = self._only_selects(call, text)
            if not self._is_possible or self._host.decoder.steady_for() < left:
                return False
        self._call, self._fed, self.text = call, text.shape[1] - 1, text
        self._lease = self._host.decoder.lease()
        return self._lease is not None

    def _only_selects(self, call: dict[str, Any], text: Tensor) -> bool:
        """Whether the model's own way to prepare that call took the last token and position, and made nothing else."""
        names = self._host.decoder.keywords
        moving = names.tokens, names.mask, names.positions, names.cache
        others = [each for name, each in call.items() if name not in moving and not name.endswith("token_type_ids")]
        given = set(map(id, pytree.tree_leaves(self._options.model_kwargs)))
        are_given = all(id(each) in given for each in pytree.tree_leaves(others) if isinstance(each, Tensor))
        if (positions := call.get(names.positions)) is not None:
            first, count = self._options.model_kwargs.get(names.positions), text.shape[1] - 1 - self._prompt.shape[1]
            are_given &= first is not None and torch.equal(positions, first[..., -1:] + count)
        return are_given and torch.equal(call[names.tokens], text[:, -2:-1])

    def _finished(self, result: Any) -> Any:
        options, padding = self._options, self._options.padding
        table = self._model.get_decoder().get_input_embeddings().weight
        is_seen = options.config.return_dict_in_generate or options.owns_cache or self._has_users_code
        assert self._lease is not None
        # A step too many must not spoil a state that somebody sees, nor look up a token that does not exist.
        is_harmless = (self._lease.store.can_rewind or not is_seen) and (padding is None or 0 <= padding < len(table))
        ahead = STEPS_AHEAD.get(self.text.device.type, 0) * bool(is_harmless)
        kept = {name: [*result[name]] for name in ("scores", "logits") if isinstance(result, dict) and name in result}
        if (ends := options.greedy_ends()) is not None:
            self._search(ends, ahead)
        else:
            self._sample(kept, looks_ahead=ahead > 0)
        if isinstance(result, Tensor):
            return self.text
        for name, each in {"sequences": self.text, **{name: tuple(each) for name, each in kept.items()}}.items():
            result[name] = each
        return result

    # ---- Steps ----

    def _end_lease(self) -> None:
        if self._lease is not None:
            self._lease.end()
        self._lease = None

    def _has_room(self) -> bool:
        return self._lease is not None and not self._lease.is_over and self._lease.room > 0

    def _call_model(self) -> Tensor:
        """A step through the model, as for a cache that must grow. It gives the logits, and takes a new lease."""
        self._end_lease()
        names, count = self._host.decoder.keywords, self.text.shape[1] - self._fed
        call = self._call | {names.tokens: self.text[:, -1:].contiguous()}
        if (mask := call.get(names.mask)) is not None:
            call[names.mask] = F.pad(mask, (0, count), value=1)
        if (positions := call.get(names.positions)) is not None:
            call[names.positions] = positions[..., -1:] + count
        output = self._model(**call)
        if (name := cache_in(output)[0]) in call:
            call[name] = output[name]
        self._call, self._fed = call, self.text.shape[1]
        if self._host.served is not None and not _is_watched(self._model, self._host):
            self._lease = self._host.decoder.lease()
        logits: Tensor = output.logits
        return logits

    def _append(self, logits: Tensor, kept: dict[str, list[Tensor]]) -> Tensor:
        """Chooses the next tokens as transformers does, and gives them."""
        options, padding = self._options, self._options.padding
        raw = logits[:, -1].to(copy=True, dtype=torch.float32)
        scores = self._processors(self.text, raw)
        for name, each in kept.items():
            each.append(scores if name == "scores" else raw)
        tokens = torch.multinomial(scores.softmax(-1), 1).squeeze(1) if options.config.do_sample else scores.argmax(-1)
        if padding is not None and len(tokens) > 1:  # A lone row is running.
            tokens = torch.where(self.running.bool(), tokens, padding.to(tokens.device))
        self.text = torch.cat([self.text, tokens[:, None]], dim=-1)
        self.running = self.running & ~options.criteria(self.text, tuple(kept["scores"]) if "scores" in kept else None)
        return tokens

    def _start_step(self) -> Tensor | None:
        """The logits of a step for the last tokens, if the lease allows one."""
        if self._lease is None or not self._has_room() or self.text.shape[1] >= self._options.longest:
            return None
        self._lease.store.cursor.tokens.copy_(self.text[:, -1:])
        return self._lease.step()

    def _is_still_valid(self) -> bool:
        """A callback may have called the model, or changed it."""
        lease = self._lease
        if lease is None or lease.is_over:
            return False
        return not self._has_users_code or (lease.is_current() and not _is_watched(self._model, self._host))

    def _sample(self, kept: dict[str, list[Tensor]], *, looks_ahead: bool) -> None:
        streamer, logits = self._options.streamer, None
        while True:
            is_valid = self._is_still_valid()
            logits = (self._start_step() if logits is None else logits) if is_valid else None
            if logits is None or self._lease is None:
                logits = self._call_model()
            else:
                self._lease.keep()
            news = _on_its_way(torch.stack([self._append(logits, kept), self.running]))
            logits = self._start_step() if looks_ahead else None
            tokens, running = news()
            if streamer is not None:
                streamer.put(tokens)
            if not running.any():
                return

    def _search(self, ends: list[int], ahead: int) -> None:
        while not (self._has_room() and self._run_ahead(ends, ahead)):
            tokens = self._append(self._call_model(), {})
            if self._options.streamer is not None:
                self._options.streamer.put(tokens.cpu())
            if not self.running.any():
                return

    def _run_ahead(self, ends: list[int], ahead: int) -> bool:
        """Uses up the lease. It says whether all texts have ended."""
        lease, streamer, padding = self._lease, self._options.streamer, self._options.padding
        assert lease is not None
        cursor, first = lease.store.cursor, lease.store.length
        count = int(min(lease.room, self._options.longest - self.text.shape[1]))
        cursor.end_at(ends, 0 if padding is None else int(padding), self.running)
        cursor.tokens.copy_(self.text[:, -1:])
        running, taken = self.running.bool().tolist(), 0
        pending: deque[Callable[[], Tensor]] = deque()
        while taken < count and any(running):
            if ends or streamer is not None:
                while len(pending) <= ahead and taken + len(pending) < count:
                    lease.choose()
                    pending.append(_on_its_way(cursor.tokens[:, 0]))
                tokens = pending.popleft()()
                running = [
                    goes_on and token not in ends for goes_on, token in zip(running, tokens.tolist(), strict=True)
                ]
            else:
                lease.choose()
            lease.keep()
            taken += 1
            if streamer is not None:
                streamer.put(tokens)
        self.text = torch.cat([self.text, cursor.history[:, first : first + taken]], dim=-1)
        if not any(running) or self.text.shape[1] >= self._options.longest:
            return True
        self.running = self.running.new_tensor(running)
        return False
