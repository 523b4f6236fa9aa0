"""A call of a model's `forward`, in the same terms for every family."""

from collections.abc import Collection, Mapping
from dataclasses import dataclass
from typing import Any, TypeGuard

from torch import Tensor

CACHE_NAMES = ("cache", "past_key_values", "cache_params")


class Unserved(Exception):
    """A call must be served in a more general way, and has had no effect. The message says why."""


def cache_in(given: Mapping[str, Any]) -> tuple[str, Any]:
    """The keyword under which a call has its cache, and that cache. Without one, they are empty and None."""
    return next(((name, given[name]) for name in CACHE_NAMES if given.get(name) is not None), ("", None))


def is_multimodal(model: Any) -> bool:
    """Whether it feeds a language model with what other networks make of images or sound."""
    return not model.config.is_encoder_decoder and model.config.get_text_config(decoder=True) is not model.config


@dataclass(frozen=True)
class Keywords:
    """What a model's `forward` calls the arguments of its decoder."""

    tokens: str
    mask: str
    positions: str
    cache: str
    keeps_logits: bool

    @staticmethod
    def of(model: Any, parameters: Collection[str]) -> "Keywords":
        prefix = "decoder_" if model.config.is_encoder_decoder else ""
        tokens, mask, positions = (prefix + name for name in ("input_ids", "attention_mask", "position_ids"))
        cache = next((name for name in CACHE_NAMES if name in parameters), "")
        return Keywords(tokens, mask, positions, cache, "logits_to_keep" in parameters)


@dataclass(frozen=True)
class Request:
    """Adds `tokens` to `cache`, and asks for the logits of the last `kept`.

    `positions` may have an axis before the batch, as multimodal RoPE's do. `context` has the other arguments, such as
    an encoder's outputs.
    """

    tokens: Tensor
    mask: Tensor | None
    positions: Tensor | None
    cache: Any
    kept: int
    context: dict[str, Any]

    @staticmethod
    def of(model: Any, keywords: Keywords, given: Mapping[str, Any]) -> "Request":
        config = model.config
        flags = {name: getattr(config, name, None) for name in ("output_attentions", "output_hidden_states")}
        rest = {name: each for name, each in (flags | dict(given)).items() if not _is_unset(name, each)}
        if rest.pop("use_cache", True) is False or not rest.pop("return_dict", config.return_dict):
            raise Unserved("`use_cache` or `return_dict` is off")
        tokens, mask, positions = (rest.pop(x, None) for x in (keywords.tokens, keywords.mask, keywords.positions))
        if not _has_axes(tokens, 2) or not (mask is None or _has_axes(mask, 2)):
            raise Unserved("its tokens or its mask are not matrices")
        if positions is not None and not (_has_axes(positions, 2, 3) and positions.shape[-1] == tokens.shape[1]):
            raise Unserved("it does not have a position for each token")
        if any(each is not None and each.is_floating_point() for each in (tokens, positions)):
            raise Unserved("its tokens or positions are not integers")
        if not isinstance(kept := rest.pop("logits_to_keep", 0), int) or kept < 0:
            raise Unserved("the logits of chosen tokens are asked for")
        name, cache = cache_in(rest)
        rest.pop(name, None)
        kinds = rest.get("mm_token_type_ids")
        if positions is not None and _has_axes(kinds, 2):
            rest["mm_token_type_ids"] = kinds[:, -tokens.shape[1] :]  # Older releases pass those of the whole text.
        takes_context = config.is_encoder_decoder or is_multimodal(model)
        if others := [x for x in rest if not takes_context or x.startswith(("output_", "is_causal", "labels"))]:
            raise Unserved(f"it is given `{others[0]}`")
        return Request(tokens, mask, positions, cache, min(kept or tokens.shape[1], tokens.shape[1]), rest)


def _has_axes(given: Any, *counts: int) -> TypeGuard[Tensor]:
    return isinstance(given, Tensor) and given.dim() in counts and given.numel() > 0


def _is_unset(name: str, value: Any) -> bool:
    return value is None or (value is False and name.startswith("output_")) or (type(value) is dict and not value)
