"""Writes checkpoints of random codes in the published formats, from their descriptions alone."""

import copy
import json

import torch
from safetensors.torch import load_file, save_file

from tests.integrations.transformers.tiny_models import tiny_model
from tests.kernels.gemm.test_dequant import E2M1

SIZES = {"hidden_size": 64, "intermediate_size": 96, "num_hidden_layers": 1}
MODELS = {
    "llama": {"attention_bias": True, "head_dim": 16},
    "qwen3_moe": {"moe_intermediate_size": 32},
    "qwen2_moe": {"moe_intermediate_size": 32, "shared_expert_intermediate_size": 32},
    "mixtral": {},
    "granitemoe": {},
    "gpt_oss": {"intermediate_size": 64, "layer_types": ["full_attention"]},
}


def small_model(kind):
    return tiny_model(kind, **SIZES | MODELS.get(kind, {}))


def words(codes, bits=4, order=slice(None)):
    """Packs the last axis, the first code lowest."""
    runs = codes.long().unflatten(-1, (-1, 32 // bits))[..., order]
    return (runs << torch.arange(0, 32, bits)).sum(-1).int()


def integers(n, k, bits, group, symmetric=False, shuffled=False):
    codes, scales = torch.randint(2**bits, (n, k)), ((torch.rand(n, -(-k // group)) + 0.5) / 2 ** (bits + 1)).half()
    zeros = torch.full(scales.shape, 2 ** (bits - 1)) if symmetric else torch.randint(1, 2**bits, scales.shape)
    groups = (torch.randperm(k, generator=torch.Generator().manual_seed(k)) if shuffled else torch.arange(k)) // group
    return codes, scales, zeros, groups.int(), (codes - zeros[:, groups]) * scales[:, groups].float()


def fp8(scale, block=None, exponents=False):
    def write(n, k):
        rows, group = (size or whole for size, whole in zip(block or (0, 0), (n, k), strict=True))
        codes, scales = (torch.randn(n, k) * 50).to(torch.float8_e4m3fn), torch.rand(-(-n // rows), -(-k // group))
        scales = 2 ** -(scales * 3 + 7).floor() if exponents else (scales + 0.5) / 300
        values = codes.float() * scales[torch.arange(n) // rows][:, torch.arange(k) // group]
        scales = scales.to(torch.float8_e8m0fnu) if exponents else scales
        return {"weight": codes, scale: scales if block else scales.view(1)}, values

    return write


def signed_bytes(n, k):
    codes, scales, _, _, values = integers(n, k, 8, k, symmetric=True)
    return {"weight": (codes - 128).to(torch.int8), "weight_scale": scales}, values


def pack_quantized(bits, symmetric):
    def write(n, k):
        codes, scales, zeros, _, values = integers(n, k, bits, 32, symmetric)
        parts = {"weight_packed": words(codes, bits), "weight_scale": scales, "weight_shape": torch.tensor([n, k])}
        return parts | ({} if symmetric else {"weight_zero_point": words(zeros.T, bits).T}), values

    return write


def gptq(bits, group, less, shuffled=False):
    def write(n, k):
        codes, scales, zeros, groups, values = integers(n, k, bits, group or k, shuffled=shuffled)
        parts = {"qweight": words(codes, bits).T, "qzeros": words(zeros.T - less, bits), "scales": scales.T}
        return parts | {"g_idx": groups}, values

    return write


def awq(n, k):
    (codes, scales, zeros, _, values), order = integers(n, k, 4, 32), [0, 2, 4, 6, 1, 3, 5, 7]
    return {"qweight": words(codes.T, 4, order), "qzeros": words(zeros.T, 4, order), "scales": scales.T}, values


def compressed(format, inputs=None, **weights):
    group = {"targets": ["Linear"], "format": format, "weights": weights, "input_activations": inputs}
    return {
        "quant_method": "compressed-tensors",
        "format": format,
        "config_groups": {"group_0": group},
        "ignore": ["lm_head"],
        "quantization_status": "compressed",
    }


_FLOAT, _GROUPS = {"type": "float", "num_bits": 8}, {"type": "int", "strategy": "group", "group_size": 32}
_GPTQ = {"quant_method": "gptq", "bits": 4, "group_size": 32, "sym": False}
FORMATS = {
    "fp8 by block": ({"quant_method": "fp8", "weight_block_size": [32, 32]}, fp8("weight_scale_inv", (32, 32))),
    "fp8 by ragged block": ({"quant_method": "fp8"}, fp8("weight_scale_inv", (128, 128), exponents=True)),
    "fp8 by channel": (compressed("float-quantized", **_FLOAT, strategy="channel"), fp8("weight_scale", (1, 0))),
    "fp8 by tensor": (compressed("float-quantized", **_FLOAT, strategy="tensor"), fp8("weight_scale")),
    "int8 by channel": (compressed("int-quantized", type="int", num_bits=8, strategy="channel"), signed_bytes),
    "symmetric int4": (compressed("pack-quantized", **_GROUPS, num_bits=4), pack_quantized(4, True)),
    "int4": (compressed("pack-quantized", **_GROUPS, num_bits=4, symmetric=False), pack_quantized(4, False)),
    "int8": (compressed("pack-quantized", **_GROUPS, num_bits=8, symmetric=False), pack_quantized(8, False)),
    "gptq": (_GPTQ, gptq(4, 32, 1)),
    "gptq v2": (_GPTQ | {"checkpoint_format": "gptq_v2", "bits": 8, "group_size": -1}, gptq(8, 0, 0)),
    "gptq desc_act": (_GPTQ | {"desc_act": True}, gptq(4, 32, 1, shuffled=True)),
    "awq": ({"quant_method": "awq", "bits": 4, "group_size": 32, "version": "GEMM", "zero_point": True}, awq),
    "mxfp4": ({"quant_method": "mxfp4"}, None),
}


def _mxfp4(key, weight):
    shape = weight.mT.shape
    codes, scales = torch.randint(16, shape), torch.randint(120, 124, (*shape[:2], shape[2] // 32))
    blocks = (codes[..., ::2] + 16 * codes[..., 1::2]).unflatten(-1, (-1, 16))
    values = E2M1[codes] * 2.0 ** (scales - 127).repeat_interleave(32, -1)
    return {f"{key}_blocks": blocks.byte(), f"{key}_scales": scales.byte()}, values.mT


def rewrite(folder, tensors=lambda found: None, config=lambda found: None):
    stored = {key: each.clone() for key, each in load_file(folder / "model.safetensors").items()}
    settings = json.loads((folder / "config.json").read_text())
    tensors(stored), config(settings)
    save_file({key: each.contiguous() for key, each in stored.items()}, folder / "model.safetensors", {"format": "pt"})
    (folder / "config.json").write_text(json.dumps(settings))


def publish(kind, format, folder):
    """Leaves a quantised checkpoint in the folder, and gives an ordinary model with the same weights."""
    model, (config, write), parts = small_model(kind), FORMATS[format], {}
    model.save_pretrained(folder)

    def round_weights(tensors):
        for key, weight in tensors.items():
            if write is None and weight.dim() == 3:
                parts[key], tensors[key] = _mxfp4(key, weight)
            elif write and key.endswith(("proj.weight", "w1.weight", "w2.weight", "w3.weight")):
                own, tensors[key] = write(*weight.shape)
                parts[key] = {key.removesuffix("weight") + name: each for name, each in own.items()}

    def pack_weights(tensors):
        for key, own in parts.items():
            del tensors[key]
            tensors.update(own)

    rewrite(folder, round_weights)
    ordinary = copy.deepcopy(type(model).from_pretrained(folder))  # It would go on reading the file.
    rewrite(folder, pack_weights, lambda settings: settings.update(quantization_config=config))
    return ordinary
