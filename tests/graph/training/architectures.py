"""Each gradient of small models of many families, against float64. It prints a line for each.

python -m tests.graph.training.architectures t5 swin --target cuda --autocast --rows 512
"""

import argparse
import copy
import time
import warnings
from functools import partial

import torch
import torch.nn.functional as F
import transformers as hf
from torch import nn

from tilewright.integrations.dynamo import backend

SIZES = {"hidden_size": 256, "intermediate_size": 520, "num_hidden_layers": 2, "num_attention_heads": 4}
SEQ2SEQ = {"d_model": 128, "encoder_layers": 1, "decoder_layers": 1, "encoder_ffn_dim": 256, "decoder_ffn_dim": 256}
SEQ2SEQ |= {"encoder_attention_heads": 2, "decoder_attention_heads": 2, "pad_token_id": 0, "vocab_size": 211}
GROUPED = {"head_dim": 64, "num_key_value_heads": 2}


def text(rows):
    tokens = torch.randint(3, 200, (5, rows))
    mask = (torch.arange(rows) < rows - 2 * torch.arange(5)[:, None]).long()
    return {"input_ids": tokens, "attention_mask": mask, "labels": tokens.masked_fill(mask == 0, -100)}


def images(rows):
    return {"pixel_values": torch.randn(2 + rows // 16, 3, 64, 64), "labels": torch.randint(2, (2 + rows // 16,))}


def segments(rows):
    return images(rows) | {"labels": torch.randint(2, (2 + rows // 16, 64, 64))}


def speech(rows):
    return {"input_features": torch.randn(5, 80, 100), "labels": text(rows)["input_ids"]}


def waves(rows):
    return {"input_values": torch.randn(5, 40 * rows), "labels": torch.randint(2, (5,))}


def sequences(rows):
    return {"x": torch.randn(5, rows, 64)}


def of_family(auto, inputs, kind, **config):
    return lambda: auto.from_config(hf.AutoConfig.for_model(kind, **config)), inputs


def decoder(kind, **config):
    config = SIZES | {"vocab_size": 211, "pad_token_id": 0, "use_cache": False} | config
    return of_family(hf.AutoModelForCausalLM, text, kind, **config)


def checkpointed():
    model = decoder("llama", **GROUPED)[0]()
    model.gradient_checkpointing_enable()
    return model


def adapted():
    from peft import LoraConfig, get_peft_model

    config = LoraConfig(r=8, target_modules="all-linear", init_lora_weights=False)
    return get_peft_model(decoder("llama", vocab_size=16411, **GROUPED)[0](), config)


class Denoiser(nn.Module):
    def __init__(self):
        import diffusers

        super().__init__()
        blocks = {
            "down_block_types": ("DownBlock2D", "AttnDownBlock2D"),
            "up_block_types": ("AttnUpBlock2D", "UpBlock2D"),
        }
        self.unet = diffusers.UNet2DModel(layers_per_block=1, block_out_channels=(32, 64), norm_num_groups=8, **blocks)

    def forward(self, pixel_values, labels):
        return {"loss": F.mse_loss(self.unet(x := pixel_values[..., ::2, ::2], labels).sample, x)}


class TorchLayers(nn.Module):
    def __init__(self):
        super().__init__()
        self.encoder = nn.TransformerEncoderLayer(64, 2, 96, batch_first=True)
        self.norm = nn.InstanceNorm1d(64, affine=True, track_running_stats=True)
        self.up, self.gate = nn.ConvTranspose1d(64, 48, 4, 2, 1), nn.PReLU(24)
        self.head = nn.utils.parametrizations.weight_norm(nn.Linear(24, 8))

    def forward(self, x):
        hidden = self.gate(F.glu(self.up(self.norm(self.encoder(x).mT)), 1))
        return {"loss": self.head(hidden.mT).softmax(-1).cumsum(1).square().mean()}


masked = partial(of_family, hf.AutoModelForMaskedLM, text, vocab_size=211, pad_token_id=0, **SIZES)
seq2seq = partial(of_family, hf.AutoModelForSeq2SeqLM, text, use_cache=False)
vision = partial(of_family, hf.AutoModelForImageClassification, images, image_size=64)
MODELS = {
    "qwen3": decoder("qwen3", vocab_size=16411, tie_word_embeddings=True, **GROUPED),
    "gemma2": decoder("gemma2", sliding_window=10, **GROUPED),
    "gpt2": decoder("gpt2"),
    "gpt_neox": decoder("gpt_neox"),
    "bloom": decoder("bloom"),
    "opt": decoder("opt", ffn_dim=512, word_embed_proj_dim=128),
    "phi3": decoder("phi3"),
    "mixtral": decoder("mixtral", num_local_experts=4, **GROUPED),
    "checkpointed": (checkpointed, text),
    "lora": (adapted, text),
    "albert": masked("albert"),
    "deberta": masked("deberta-v2", relative_attention=True, pos_att_type=["p2c", "c2p"], max_relative_positions=16),
    "modernbert": masked("modernbert", local_attention=8),
    "t5": seq2seq("t5", d_model=128, d_ff=256, num_layers=1, num_heads=2, vocab_size=211, decoder_start_token_id=0),
    "bart": seq2seq("bart", **SEQ2SEQ),
    "whisper": of_family(
        hf.AutoModelForSpeechSeq2Seq, speech, "whisper", max_source_positions=50, decoder_start_token_id=1, **SEQ2SEQ
    ),
    "wav2vec2": of_family(
        hf.AutoModelForAudioClassification, waves, "wav2vec2", conv_dim=(32, 32), conv_stride=(5, 2),
        conv_kernel=(10, 3), num_conv_pos_embeddings=16, mask_time_prob=0, **SIZES,
    ),
    "convnext": vision("convnext", depths=[1, 1], hidden_sizes=[32, 64], num_stages=2, layer_scale_init_value=0.5),
    "swin": vision("swin", embed_dim=32, depths=[2, 1], num_heads=[2, 2], window_size=4),
    "resnet": vision("resnet", depths=[1, 2], hidden_sizes=[64, 128], embedding_size=32),
    "regnet": vision("regnet", depths=[1, 1], hidden_sizes=[32, 64], groups_width=8),
    "poolformer": vision("poolformer", depths=[1, 1], hidden_sizes=[32, 64], num_encoder_blocks=2),
    "beit": vision("beit", patch_size=8, use_relative_position_bias=True, **SIZES),
    "segformer": of_family(
        hf.AutoModelForSemanticSegmentation, segments, "segformer", num_encoder_blocks=2, depths=[1, 1],
        sr_ratios=[4, 2], hidden_sizes=[32, 64], decoder_hidden_size=32,
    ),
    "unet": (Denoiser, images),
    "torch_layers": (TorchLayers, sequences),
}  # fmt: skip


def without_dropout(model):
    for each in (*model.modules(), getattr(model, "config", model)):
        for name, value in vars(each).items():
            if isinstance(value, float) and ("drop" in name or (name == "p" and isinstance(each, nn.Dropout))):
                vars(each)[name] = 0.0
    return model.train()


def outcome(function, model, inputs, autocast):
    """Each gradient, or None, and each buffer of floats."""
    model.zero_grad()
    with torch.autocast(next(model.parameters()).device.type, torch.bfloat16, enabled=autocast):
        loss = function(**inputs)["loss"]
    loss.backward()
    found = {name: each.grad for name, each in model.named_parameters()}
    return found | {name: each for name, each in model.named_buffers() if each.is_floating_point()}


def faults(name, target, device, *, autocast=False, deterministic=False, rows=24):
    """The tensors that do not repeat, or err by over twice eager's error and a few roundings; and the fallbacks."""
    torch.manual_seed(0)
    torch.compiler.reset()
    make, make_inputs = MODELS[name]
    model, inputs = without_dropout(make()).to(device), {k: x.to(device) for k, x in make_inputs(rows).items()}
    twin, wide = copy.deepcopy(model), copy.deepcopy(model).double()
    if hasattr(getattr(wide, "config", None), "num_local_experts"):
        wide.set_experts_implementation("eager")  # The grouped GEMM has no float64.
    wanted = outcome(wide, wide, {k: x.double() if x.is_floating_point() else x for k, x in inputs.items()}, False)
    eager = outcome(twin, twin, inputs, autocast)
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        step = partial(outcome, torch.compile(model, backend=backend, options={"target": target}), model, inputs)
        torch.use_deterministic_algorithms(deterministic)
        try:
            found = copy.deepcopy(step(autocast))
            repeats = [step(autocast) for _ in range(5 * deterministic)]
        finally:
            torch.use_deterministic_algorithms(False)
    wrong = [f"{key} is missing or spurious" for key in wanted if (found[key] is None) != (wanted[key] is None)]
    given = {key: want for key, want in wanted.items() if want is not None and found[key] is not None}
    typical = torch.stack([each.square().mean().sqrt() for each in given.values()]).median()
    for key in (key for key, _ in model.named_parameters() if key in given):
        wrong += [f"{key} does not repeat"] * any(not torch.equal(each[key], found[key]) for each in repeats)
    for key, want in given.items():
        # Some gradients are nothing but rounding, as that of a key's bias is.
        scale = max(want.norm(), 0.1 * typical * want.numel() ** 0.5)
        ours, theirs = ((each[key] - want).norm() / scale for each in (found, eager))
        if not ours <= max(2 * theirs, 2e-2 if autocast else 2e-5):
            wrong.append(f"{key} errs by {ours:.1e}, and eager's by {theirs:.1e}")
    return wrong, sorted({str(each.message)[:200] for each in caught if "in PyTorch" in str(each.message)})


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("names", nargs="*", default=MODELS, help=" ".join(MODELS))
    parser.add_argument("--target", default="cpu")
    parser.add_argument("--autocast", action="store_true", help="to bfloat16")
    parser.add_argument("--deterministic", action="store_true", help="also checks that each gradient repeats")
    parser.add_argument("--rows", type=int, default=24, help="about how large a batch is")
    options = parser.parse_args()
    hf.logging.set_verbosity_error()
    torch.backends.cudnn.allow_tf32 = False
    device = "cuda" if options.target.startswith("cuda") else "cpu"
    how = {key: vars(options)[key] for key in ("autocast", "deterministic", "rows")}
    for name in options.names:
        start = time.perf_counter()
        try:
            wrong, fallbacks = faults(name, options.target, device, **how)
        except Exception as error:
            wrong, fallbacks = [f"raised {error!r:.500}"], []
        print(name, f"{time.perf_counter() - start:.0f} s", f"{len(wrong)} wrong", *wrong[:4], *fallbacks, flush=True)


if __name__ == "__main__":
    main()
