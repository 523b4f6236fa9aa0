"""A small random model of any of transformers' types, and inputs for it."""

import copy

import torch
import transformers
from transformers import AutoConfig

VOCABULARY, IMAGE = 97, 96
# Whichever of these a configuration has.
SIZES = {
    ("vocab_size", "decoder_vocab_size", "vocab_size_per_layer_input"): VOCABULARY,
    ("hidden_size", "d_model", "n_embd", "embed_dim", "out_hidden_size", "word_embed_proj_dim"): 32,
    ("intermediate_size", "d_ff", "ffn_dim", "encoder_ffn_dim", "decoder_ffn_dim", "ffn_hidden_size"): 48,
    ("moe_intermediate_size", "shared_expert_intermediate_size", "shared_intermediate_size"): 16,
    ("num_hidden_layers", "num_layers", "n_layer", "n_layers", "depth"): 2,
    ("num_decoder_layers", "encoder_layers", "decoder_layers"): 2,
    ("num_attention_heads", "num_heads", "n_head", "n_heads", "encoder_attention_heads", "decoder_attention_heads"): 4,
    ("num_key_value_heads", "linear_num_key_heads", "num_experts_per_tok", "mamba_n_groups", "n_groups"): 2,
    ("num_experts", "num_local_experts", "n_routed_experts", "linear_num_value_heads", "time_step_rank"): 4,
    ("head_dim", "d_kv", "linear_key_head_dim", "linear_value_head_dim", "state_size", "mamba_d_state"): 8,
    ("max_position_embeddings", "n_positions", "max_target_positions"): 128,
    ("mamba_n_heads", "mamba_num_heads", "mamba_d_head", "mamba_head_dim", "ssm_state_size"): 8,
    ("mamba_chunk_size", "chunk_size"): 16,
    ("initializer_range", "init_std"): 0.2,
    ("pad_token_id",): 0,
    ("bos_token_id", "decoder_start_token_id"): 1,
    ("eos_token_id",): 2,
    ("image_token_id", "image_token_index"): IMAGE,
    ("image_size",): 16,
    ("patch_size",): 4,
}
_HYBRID = {"layer_types": ["linear_attention", "full_attention"]}
_MROPE = {"rope_parameters": {"rope_type": "default", "rope_theta": 1e4, "mrope_section": [2, 1, 1]}}
PARTICULARS = {
    "qwen3_5_text": _HYBRID,
    "qwen3_next": _HYBRID | {"mlp_only_layers": [0, 1]},
    "mamba2": {"num_heads": 8},
    "bamba": {"attn_layer_indices": [1]},
    "granitemoehybrid": _HYBRID | {"num_local_experts": 0},
    "lfm2": {"layer_types": ["conv", "full_attention"], "block_auto_adjust_ff_dim": False},
    "falcon_h1": {"mamba_d_ssm": 64, "num_hidden_layers": 1},
    "jamba": {"attn_layer_period": 2, "attn_layer_offset": 1, "num_experts": 1, "use_mamba_kernels": False},
    "whisper": {"num_mel_bins": 8, "max_source_positions": 10, "suppress_tokens": None, "begin_suppress_tokens": None},
    "t5": {"decoder_start_token_id": 1},
    "gemma3": {
        "mm_tokens_per_image": 4,
        "text_config": {"sliding_window": 6, "layer_types": ["sliding_attention", "full_attention"]},
    },
    "qwen2_vl": {"text_config": _MROPE},
    "qwen2_5_vl": {"text_config": _MROPE, "vision_config": {"window_size": 16, "fullatt_block_indexes": [1]}},
    "qwen3_vl": {
        "text_config": _MROPE,
        "vision_config": {"deepstack_visual_indexes": [0], "num_position_embeddings": 16},
    },
    "qwen3_5": {"text_config": _HYBRID, "vision_config": {"num_position_embeddings": 16}},
}
_HEADS = "ImageTextToText", "SpeechSeq2Seq", "Seq2SeqLM", "CausalLM"


def _settings(default, particular):
    stored = default.to_dict()
    found = {name: size for names, size in SIZES.items() for name in names if name in stored}
    for name in (name for name in default.sub_configs if getattr(default, name, None) is not None):
        inner = getattr(default, name)
        found[name] = {"model_type": inner.model_type} | _settings(inner, particular.get(name, {}))
    return found | {name: each for name, each in particular.items() if name not in default.sub_configs}


def tiny_model(kind, **changes):
    settings = _settings(AutoConfig.for_model(kind), copy.deepcopy(PARTICULARS.get(kind, {}) | changes))
    config = AutoConfig.for_model(kind, **settings)
    heads = (getattr(transformers, f"AutoModelFor{name}") for name in _HEADS)
    torch.manual_seed(0)
    model = next(head for head in heads if type(config) in head._model_mapping).from_config(config).eval()
    for weight in (each for each in model.parameters() if not each.any()):
        weight.data.normal_(std=0.1)
    model.generation_config.update(eos_token_id=None, forced_eos_token_id=None, max_length=None)
    return model


def inputs_for(model, *lengths):
    """A batch that is padded on the left. A model that sees gets an image for each row, which must be 18 long."""
    config, rows = model.config, len(lengths)
    if model.main_input_name == "input_features":
        return {"input_features": torch.randn(rows, config.num_mel_bins, 2 * config.max_source_positions)}
    mask = torch.arange(max(lengths)) >= max(lengths) - torch.tensor(lengths)[:, None]
    found = {"input_ids": torch.randint(3, IMAGE, mask.shape) * mask, "attention_mask": mask.long()}
    if not hasattr(config, "vision_config"):
        return found
    vision, count = config.vision_config, getattr(config, "mm_tokens_per_image", 16)
    found["pixel_values"] = torch.randn(rows, 3, 16, 16)
    if hasattr(config, "scale_factor"):
        found["pixel_values"], count = found["pixel_values"][:, None], 16 // config.scale_factor**2
    if hasattr(vision, "spatial_merge_size"):
        found["pixel_values"], count = torch.randn(rows * 24, 3 * vision.temporal_patch_size * 16), 6
        found["image_grid_thw"] = torch.tensor([[1, 4, 6], [1, 6, 4]] * rows)[:rows]
    found["input_ids"][:, -1 - count : -1] = IMAGE
    if "image_grid_thw" in found or hasattr(config, "mm_tokens_per_image"):
        found["mm_token_type_ids" if "image_grid_thw" in found else "token_type_ids"] = (
            found["input_ids"] == IMAGE
        ).long()
    return found
