"""Diffusion transformers' pipelines in miniature, with random weights. They share widths, and so kernels."""

import diffusers
import torch
import transformers

from tests.integrations.diffusers.tiny_pipelines import WIDTH, text_encoder, tokenizer

HEADS = {"attention_head_dim": 16, "num_attention_heads": 2}


def t5(kind=transformers.T5EncoderModel):
    sizes = {"d_model": WIDTH, "d_kv": 8, "d_ff": WIDTH, "num_heads": 2, "vocab_size": 54}
    return kind(kind.config_class(num_layers=2, feed_forward_proj="gated-gelu", **sizes))


def flat_vae(**options):
    """It keeps an image's size."""
    blocks = {"down_block_types": ("DownEncoderBlock2D",), "up_block_types": ("UpDecoderBlock2D",)}
    return diffusers.AutoencoderKL(
        block_out_channels=(WIDTH,), norm_num_groups=4, mid_block_add_attention=False, **blocks, **options
    )


def flux(blocks):
    sizes = {"in_channels": 16, "joint_attention_dim": WIDTH, "pooled_projection_dim": WIDTH}
    return diffusers.FluxPipeline(
        transformer=diffusers.FluxTransformer2DModel(
            num_layers=blocks,
            num_single_layers=blocks,
            axes_dims_rope=(4, 4, 8),
            guidance_embeds=True,
            **sizes,
            **HEADS,
        ),
        text_encoder=text_encoder(),
        text_encoder_2=t5(),
        tokenizer=tokenizer(),
        tokenizer_2=tokenizer(),
        vae=flat_vae(shift_factor=0.1),
        scheduler=diffusers.FlowMatchEulerDiscreteScheduler(),
    )


def sd3(blocks):
    sizes = {"joint_attention_dim": 2 * WIDTH, "caption_projection_dim": 32, "pooled_projection_dim": 2 * WIDTH}
    clips = [text_encoder(transformers.CLIPTextModelWithProjection) for _ in range(2)]
    return diffusers.StableDiffusion3Pipeline(
        transformer=diffusers.SD3Transformer2DModel(
            num_layers=blocks + 1,
            in_channels=4,
            out_channels=4,
            pos_embed_max_size=32,
            qk_norm="rms_norm",
            **sizes,
            **HEADS,
        ),
        text_encoder=clips[0],
        text_encoder_2=clips[1],
        text_encoder_3=None,
        tokenizer=tokenizer(),
        tokenizer_2=tokenizer(),
        tokenizer_3=None,
        vae=flat_vae(shift_factor=0.1),
        scheduler=diffusers.FlowMatchEulerDiscreteScheduler(),
    )


def pixart(blocks):
    sizes = {"sample_size": 8, "caption_channels": WIDTH, "cross_attention_dim": 32, "use_additional_conditions": False}
    return diffusers.PixArtSigmaPipeline(
        transformer=diffusers.PixArtTransformer2DModel(num_layers=blocks, **sizes, **HEADS),
        text_encoder=t5(),
        tokenizer=tokenizer(),
        vae=flat_vae(),
        scheduler=diffusers.DDIMScheduler(),
    )


def wan(blocks):
    sizes = {"text_dim": WIDTH, "freq_dim": WIDTH, "ffn_dim": 128, "rope_max_seq_len": 32}
    scales = {"scale_factor_temporal": 2, "scale_factor_spatial": 2, "temperal_downsample": [True]}
    return diffusers.WanPipeline(
        transformer=diffusers.WanTransformer3DModel(num_layers=blocks, **sizes, **HEADS),
        text_encoder=t5(transformers.UMT5EncoderModel),
        tokenizer=tokenizer(),
        vae=diffusers.AutoencoderKLWan(base_dim=WIDTH, dim_mult=[2, 2], num_res_blocks=1, **scales),
        scheduler=diffusers.FlowMatchEulerDiscreteScheduler(),
    )


OPTIONS = {
    "flux": {},
    "sd3": {},
    "pixart": {"use_resolution_binning": False, "clean_caption": False},
    "wan": {"num_frames": 7},
}


def pipeline(family, blocks=2):
    """With the arguments for a call."""
    torch.manual_seed(0)
    pipe = {"flux": flux, "sd3": sd3, "pixart": pixart, "wan": wan}[family](blocks)
    for component in pipe.components.values():
        if isinstance(component, torch.nn.Module):
            component.eval()
    width, height = {"wan": (16, 48), "pixart": (8, 24)}.get(family, (14, 22))
    return pipe, {"width": width, "height": height, "max_sequence_length": 11, **OPTIONS[family]}


def lora(pipe, seed):
    """The weights of a LoRA over the denoiser's queries, as a file would hold them."""
    generator, weights = torch.Generator().manual_seed(seed), {}
    for name, layer in pipe.transformer.named_modules():
        if name.endswith(("to_q", "to_v")):
            for part, shape in (("A", (4, layer.in_features)), ("B", (layer.out_features, 4))):
                weights[f"transformer.{name}.lora_{part}.weight"] = 0.5 * torch.randn(shape, generator=generator)
    return weights
