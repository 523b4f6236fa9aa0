"""`save_pretrained` for a model with packed layers: it writes a checkpoint of compressed-tensors, or of MXFP4."""

import inspect
from collections import defaultdict
from collections.abc import Callable, Iterator
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor, nn
from transformers import PreTrainedModel
from transformers.core_model_loading import revert_weight_conversion
from transformers.modeling_utils import remove_tied_weights_from_state_dict

from tilewright.errors import ArgumentError
from tilewright.graph.ops.quantized import PackedWeight
from tilewright.integrations.accelerate.drop_in import Original
from tilewright.integrations.accelerate.patching import Patch, install
from tilewright.integrations.quantization.layers import PackedLayer, is_transposed, without_packed_weights
from tilewright.integrations.quantization.schemes import config_of, parts_of
from tilewright.language.core.formats import WeightFormat


def save_packed(module: nn.Module) -> None:
    """From now on, the outermost of transformers' models in `module` saves its packed weights as they are."""
    model = next((each for each in module.modules() if isinstance(each, PreTrainedModel)), None)
    if model is not None and not isinstance(model.save_pretrained, _Save):
        Patch.prepare(model)
        install(model, "save_pretrained", _Save(model, vars(model).get("save_pretrained")))


class _Save(Patch):
    def __init__(self, model: Any, original: Callable[..., Any] | None) -> None:
        self._model, self._plain = model, Original(model, "save_pretrained", original)
        self.original, self.__wrapped__ = self._plain.original, self._plain.__wrapped__
        self.__signature__ = inspect.signature(self.__wrapped__)

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        model, call = self._model, self.__signature__.bind(*args, **kwargs)
        layers = {name: x for name, x in model.named_modules(remove_duplicate=False) if isinstance(x, PackedLayer)}
        if call.arguments.get("state_dict") is not None or not layers:
            return self._plain(*args, **kwargs)
        with without_packed_weights():
            if getattr(model, "_hf_peft_config_loaded", False):  # Only the adapter is saved.
                return self._plain(*args, **kwargs)
            state = remove_tied_weights_from_state_dict(model.state_dict(), model)
        for key in model._keys_to_ignore_on_save or ():
            state.pop(key, None)
        state, config = _with_packed(model, revert_weight_conversion(model, state), layers)
        call.arguments.update(state_dict=state, save_original_format=False)
        model.config.quantization_config = config
        try:
            return self._plain(*call.args, **call.kwargs)
        finally:
            del model.config.quantization_config

    def __reduce__(self) -> tuple[Any, ...]:
        return _Save, (self._model, self.original)


def _with_packed(
    model: Any, state: dict[str, Tensor], layers: dict[str, PackedLayer]
) -> tuple[dict[str, Tensor], dict[str, Any]]:
    targets = defaultdict[WeightFormat, list[str]](list)
    for prefix, layer in layers.items():
        for name in layer.packings:
            for stem, weight in _pieces(model, f"{prefix}.{name}", layer.packed(name)):
                targets[weight.format].append(stem.removesuffix(".weight"))
                parts = parts_of(weight, is_plain_matrix=weight.codes.dim() == 2 and not is_transposed(layer))
                state |= {stem + part: each.to("cpu", copy=True).contiguous() for part, each in parts.items()}
    if len({format.kind == "mxfp4" for format in targets}) > 1:
        raise ArgumentError("no published format holds MXFP4 weights beside others")
    plain = (name for name, each in model.named_modules() if isinstance(each, nn.Linear) and name not in layers)
    return state, config_of(targets, list(plain))


def _pieces(model: Any, name: str, weight: PackedWeight) -> Iterator[tuple[str, PackedWeight]]:
    """As the model's published checkpoints name and divide it: most have gate, up and down apart for each expert.

    transformers converts the numbers of the rows in place of the weight, which shows where each piece is from.
    """
    n, block = weight.codes.shape[-2], weight.format.rows
    numbers = torch.arange(weight.codes.shape[:-1].numel()).view(*weight.codes.shape[:-1], 1)
    try:
        pieces = revert_weight_conversion(model, {name: numbers})
    except (RuntimeError, ValueError, KeyError, IndexError):  # Its checkpoints join it to others, or rearrange it.
        pieces = {}
    if len(pieces) <= 1 or weight.codes.dim() == 2:
        yield next((stem for stem, rows in pieces.items() if torch.equal(rows, numbers)), name), weight
    else:
        for stem, rows in pieces.items():
            expert, first = divmod(int(rows[0]), n)
            own, last = weight[expert], first + len(rows)
            yield stem, replace(own, codes=own.codes[first:last], scales=own.scales[first // block : -(-last // block)])
