"""Loads a quantised checkpoint into packed layers, with no library of its format.

transformers builds the model and loads all that is not quantised. Our quantiser takes the other parameters out of the
model before that, and then reads them from the files itself, one matrix at a time.
"""

import copy
import json
import re
import warnings
from collections.abc import Collection, Iterable, Mapping
from dataclasses import dataclass
from pathlib import Path
from pickle import UnpicklingError
from typing import Any

import torch
from safetensors import SafetensorError
from torch import Tensor, nn
from transformers import AutoConfig, PretrainedConfig, PreTrainedModel
from transformers.conversion_mapping import get_model_conversion_mapping
from transformers.modeling_utils import load_state_dict
from transformers.quantizers import HfQuantizer, register_quantization_config, register_quantizer
from transformers.utils import find_adapter_config_file
from transformers.utils.quantization_config import QuantizationConfigMixin

from tilewright.errors import ArgumentError
from tilewright.graph.ops.quantized import PackedWeight
from tilewright.integrations.quantization.layers import PackedLayer, is_transposed, weight_names
from tilewright.integrations.quantization.schemes import schemes_of
from tilewright.integrations.transformers.quantized_weights import StoredWeight, by_layer, find_weights, stem_and_part
from tilewright.integrations.transformers.saving import save_packed

_METHOD = "tilewright"
_HUB_OPTIONS = (
    "cache_dir", "code_revision", "force_download", "local_files_only", "proxies", "revision", "subfolder", "token",
    "trust_remote_code",
)  # fmt: skip
# Activations are scaled as they come, or not at all, and the cache stays 16-bit.
_UNUSED = r"\.(input|output|activation|k|v|kv)_(scale|zero_point)\w*$"
_PLACEHOLDER = "packed_bytes"
_ITS_OWN = "check that the checkpoint's config.json is its own"


def load(model_class: Any, name: Any, options: dict[str, Any]) -> Any:
    config = _own_config(model_class, name, options)
    holders = [x for x in (config, config.get_text_config(decoder=True)) if getattr(x, "quantization_config", None)]
    if holders:
        published = holders[0].quantization_config
        published = published.to_dict() if isinstance(published, QuantizationConfigMixin) else published
        schemes_of(published)  # An unknown format is refused before its weights are downloaded.
        vars(holders[-1]).pop("quantization_config")
        config.quantization_config = {"quant_method": _METHOD, "published": published}
    wants_report = options.pop("output_loading_info", False)
    try:
        model, report = model_class.from_pretrained(name, config=config, output_loading_info=True, **options)
    except (SafetensorError, FileNotFoundError, json.JSONDecodeError) as error:
        raise _unreadable(name, error) from error
    except RuntimeError as error:
        if not (holders and "`ignore_mismatched_sizes`" in str(error)):
            raise
        message = f"a tensor of {name} has the wrong shape: transformers' load report, above, marks it MISMATCH"
        raise ArgumentError(message, help=_ITS_OWN) from error
    _check_report(model, report, is_quantised=bool(holders))
    return (model, report) if wants_report else model


def _unreadable(name: Any, error: Exception) -> ArgumentError:
    return ArgumentError(f"a file of {name} is damaged or missing: {error}", help="download it again")


def _unaccounted(key: str) -> ArgumentError:
    return ArgumentError(f"the checkpoint has `{key}`, which its `quantization_config` does not account for")


def _own_config(model_class: Any, name: Any, options: dict[str, Any]) -> Any:
    """Takes the options that `from_pretrained` would give to a config that it loaded itself."""
    given = options.pop("config", None)
    if isinstance(given, PretrainedConfig):
        return copy.deepcopy(given)
    hub = {key: options[key] for key in _HUB_OPTIONS if key in options}
    where = {key: each for key, each in hub.items() if key not in ("code_revision", "trust_remote_code")}
    if not given and (adapter := find_adapter_config_file(name, **where)):
        name = json.loads(Path(adapter).read_text(encoding="utf-8"))["base_model_name_or_path"]
    config = (getattr(model_class, "config_class", None) or AutoConfig).from_pretrained(given or name, **hub)
    for key in [key for key in options if hasattr(config, key) and not key.endswith(("dtype", "quantization_config"))]:
        setattr(config, key, options.pop(key))
    return config


def _check_report(model: Any, report: Mapping[str, Any], *, is_quantised: bool) -> None:
    """transformers only warns, and goes on with random or unscaled weights. A new head may be missing, though."""
    has_own_head = type(model).__name__ in (model.config.architectures or ())
    needed = "" if has_own_head else next(name for name, each in model.named_modules() if each is model.base_model)
    missing = [key for key in report["missing_keys"] if key.startswith(needed) and is_quantised]
    if missing:
        raise ArgumentError(f"the checkpoint is damaged: it has no `{min(missing)}`", help="download it again")
    layers = dict(model.named_modules())
    for key in sorted(report["unexpected_keys"]):
        stem, part = stem_and_part(key)
        if part and stem.endswith(("weight", "_proj")) and key.rpartition(".")[0] in layers:
            raise _unaccounted(key)


def _check_scales(keys: Iterable[str], stems: Collection[str]) -> None:
    """A scale of an unknown kind, beside one of these quantised weights, would change what the weight means."""
    for key in keys:
        layer, _, name = key.rpartition(".")
        is_unknown = "scale" in name and not (stem_and_part(key)[0] in stems or re.search(_UNUSED, key))
        if is_unknown and f"{layer}.weight" in stems:
            raise _unaccounted(key)


def _mapped(file: str) -> dict[str, Tensor]:
    try:
        return dict(load_state_dict(file))
    except (OSError, RuntimeError, EOFError, UnpicklingError) as error:  # Those of `torch.load`.
        raise _unreadable(Path(file).parent, error) from error


@register_quantization_config(_METHOD)
class _Config(QuantizationConfigMixin):  # type: ignore[misc]
    def __init__(self, published: dict[str, Any], quant_method: str = _METHOD) -> None:
        self.published, self.quant_method = published, quant_method


@register_quantizer(_METHOD)
class _Quantizer(HfQuantizer):  # type: ignore[misc]
    is_trainable = True

    def is_serializable(self, *_: Any, **__: Any) -> bool:
        return False

    def update_dtype(self, dtype: torch.dtype) -> torch.dtype:
        return dtype if dtype.itemsize > 1 else torch.bfloat16  # It is guessed from the first tensor.

    def _process_model_before_weight_loading(self, model: Any, checkpoint_files: list[str], **_: Any) -> None:
        tensors = {key: each for file in checkpoint_files for key, each in _mapped(file).items()}
        schemes = schemes_of(self.quantization_config.published)
        weights = find_weights(model, tensors, schemes, get_model_conversion_mapping(model))
        if tied := weights.keys() & {name for pair in model.all_tied_weights_keys.items() for name in pair}:
            raise ArgumentError(f"`{min(tied)}` is quantised, but the model ties it to another weight")
        self.layers = [
            PendingLayer.of(model.get_submodule(name), own) for name, own in by_layer(model, weights).items()
        ]
        for layer in self.layers:
            layer.make_room()
        self.shapes = {name: each.shape for name, each in model.named_parameters()}
        stems = {*weights, *(piece.stem for each in weights.values() for piece in each.pieces)}
        _check_scales(tensors, stems)
        modules = {re.sub(r"\d+", r"\\d+", re.escape(stem.rpartition(".")[0])) for stem in stems}
        taken = {rf"{module}\.(?!.*bias$)" for module in modules}
        model._keys_to_ignore_on_load_unexpected = {*(model._keys_to_ignore_on_load_unexpected or ()), _UNUSED, *taken}

    def _process_model_after_weight_loading(self, model: Any, **_: Any) -> Any:
        for name, each in model.named_parameters():  # Older releases leave this check to the quantiser.
            if each.shape != self.shapes.get(name, each.shape):
                raise ArgumentError(f"the checkpoint's `{name}` has the wrong shape", help=_ITS_OWN)
        while self.layers:
            layer = self.layers.pop()
            device = layer.module.get_buffer(_PLACEHOLDER).device
            for name in (_PLACEHOLDER, *layer.weights):
                delattr(layer.module, name)
            layer.fill(layer.read(device))
        finish(model)
        return model


@dataclass(frozen=True)
class PendingLayer:
    """A module that is still on the meta device, and what it is to hold."""

    module: nn.Module
    weights: dict[str, StoredWeight]
    can_pack: bool
    dtype: torch.dtype

    @staticmethod
    def of(module: nn.Module, weights: dict[str, StoredWeight]) -> "PendingLayer":
        can_pack = weights.keys() <= set(weight_names(module))
        return PendingLayer(module, weights, can_pack, module.get_parameter(next(iter(weights))).dtype)

    def make_room(self) -> None:
        """A buffer in place of the parameters tells `device_map` how much they need, and us which device they got."""
        room = torch.empty(sum(each.nbytes for each in self.weights.values()), dtype=torch.uint8, device="meta")
        for name in self.weights:  # The model's initialisation still looks for them.
            vars(self.module)[name] = self.module._parameters.pop(name)
        self.module.register_buffer(_PLACEHOLDER, room, persistent=False)

    def read(self, device: torch.device) -> dict[str, PackedWeight]:
        return {name: each.read(device) for name, each in self.weights.items()}

    def fill(self, weights: dict[str, PackedWeight]) -> None:
        if self.can_pack:
            PackedLayer.convert(self.module, weights, self.dtype)
            if "_old_forward" in vars(self.module):  # accelerate's hook has kept the method of the former class.
                vars(self.module)["_old_forward"] = type(self.module).forward.__get__(self.module)
            return
        warnings.warn(f"a {type(self.module).__name__} cannot hold packed weights, so it is unpacked", stacklevel=1)
        for name, weight in weights.items():
            values = weight.unpack(self.dtype)
            self.module.register_parameter(name, nn.Parameter(values.mT if is_transposed(self.module) else values))


def finish(model: Any) -> None:
    """The model is now like any that `weights=` has quantised."""
    for each in model.modules():
        if isinstance(each, PreTrainedModel):
            for name in ("quantization_config", "_is_quantized"):
                vars(each.config).pop(name, None)
    for name in ("hf_quantizer", "quantization_method", "is_quantized", "_weight_conversions"):
        vars(model).pop(name, None)
    save_packed(model)
