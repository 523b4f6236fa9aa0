"""More of diffusers' networks in miniature. Each is a function that gives the network, and a function that calls it as
its pipeline would: for a batch `b` of `f` frames of `h` by `w` patches, and a prompt of `n` tokens."""

import diffusers
import torch
import transformers
from diffusers.models import embeddings
from torch import rand, randn

HEADS = {"attention_head_dim": 16, "num_attention_heads": 2}
NETWORKS = {}


def network(function):
    NETWORKS[function.__name__] = function
    return function


def mask(b, n):
    """Prompts of different lengths."""
    return (torch.arange(n) < n - 1 - torch.arange(b)[:, None]).long()


def times(b):
    return rand(b) * 1000


def ids(*sizes):
    return torch.cartesian_prod(*map(torch.arange, sizes)).float()


# ---- Denoisers ----


@network
def aura_flow():
    sizes = {"joint_attention_dim": 16, "caption_projection_dim": 32, "pos_embed_max_size": 256}
    net = diffusers.AuraFlowTransformer2DModel(num_mmdit_layers=2, num_single_dit_layers=2, **sizes, **HEADS)
    return net, lambda net, b, f, h, w, n: net(randn(b, 4, 2 * h, 2 * w), randn(b, n, 16), rand(b))


@network
def cogvideox():
    sizes = {"time_embed_dim": 16, "text_embed_dim": 16, "use_rotary_positional_embeddings": True}
    net = diffusers.CogVideoXTransformer3DModel(num_layers=2, **sizes, **HEADS)

    def call(net, b, f, h, w, n):
        angles = embeddings.get_3d_rotary_pos_embed(16, ((0, 0), (h, w)), (h, w), f)
        return net(randn(b, f, 16, 2 * h, 2 * w), randn(b, n, 16), times(b), image_rotary_emb=angles)

    return net, call


@network
def cogview4():
    sizes = {"text_embed_dim": 16, "time_embed_dim": 16, "condition_dim": 4}
    net = diffusers.CogView4Transformer2DModel(num_layers=2, **sizes, **HEADS)
    return net, lambda net, b, f, h, w, n: net(randn(b, 16, 2 * h, 2 * w), randn(b, n, 16), times(b), *rand(3, b, 2))


@network
def chroma():
    sizes = {"in_channels": 16, "joint_attention_dim": 16, "axes_dims_rope": (4, 4, 8), "approximator_hidden_dim": 32}
    net = diffusers.ChromaTransformer2DModel(num_layers=2, num_single_layers=2, approximator_layers=2, **sizes, **HEADS)

    def call(net, b, f, h, w, n):
        shown = torch.cat([mask(b, n), torch.ones(b, h * w)], 1).bool()
        return net(randn(b, h * w, 16), randn(b, n, 16), rand(b), ids(1, h, w), torch.zeros(n, 3), shown)

    return net, call


@network
def cosmos():
    sizes = {"text_embed_dim": 16, "adaln_lora_dim": 8, "max_size": (8, 32, 32), "concat_padding_mask": False}
    net = diffusers.CosmosTransformer3DModel(num_layers=2, **sizes, **HEADS)
    return net, lambda net, b, f, h, w, n: net(randn(b, 16, f, 2 * h, 2 * w), rand(b), randn(b, n, 16), fps=30)


@network
def dit():
    net = diffusers.DiTTransformer2DModel(num_layers=2, sample_size=8, **HEADS)
    return net, lambda net, b, f, h, w, n: net(randn(b, 4, 2 * h, 2 * h), times(b), torch.randint(1000, (b,)))


@network
def flux2():
    sizes = {"in_channels": 16, "joint_attention_dim": 16, "axes_dims_rope": (4, 4, 4, 4)}
    net = diffusers.Flux2Transformer2DModel(num_layers=2, num_single_layers=2, **sizes, **HEADS)

    def call(net, b, f, h, w, n):
        return net(randn(b, h * w, 16), randn(b, n, 16), rand(b), ids(1, h, w, 1), ids(1, 1, 1, n), rand(b))

    return net, call


@network
def flux_controlnet():
    sizes = {"in_channels": 16, "joint_attention_dim": 16, "pooled_projection_dim": 16, "axes_dims_rope": (4, 4, 8)}
    net = diffusers.FluxControlNetModel(num_layers=2, num_single_layers=2, **sizes, **HEADS)

    def call(net, b, f, h, w, n):
        text = randn(b, n, 16), randn(b, 16), rand(b), ids(1, h, w), torch.zeros(n, 3)
        return net(*randn(2, b, h * w, 16), None, 1 / n, *text, return_dict=False)

    return net, call


@network
def hidream():
    sizes = {"caption_channels": [16, 16], "text_emb_dim": 16, "axes_dims_rope": (8, 4, 4), "llama_layers": [0, 1] * 2}
    net = diffusers.HiDreamImageTransformer2DModel(2, 4, 4, 2, 2, max_resolution=(16, 16), **sizes, **HEADS)

    def call(net, b, f, h, w, n):
        return net(randn(b, 4, 2 * h, 2 * w), times(b), randn(b, n, 16), randn(2, b, n, 16), randn(b, 16))

    return net, call


@network
def hunyuan_dit():
    sizes = {"cross_attention_dim": 16, "cross_attention_dim_t5": 16, "pooled_projection_dim": 16, "hidden_size": 32}
    net = diffusers.HunyuanDiT2DModel(
        in_channels=4, patch_size=2, num_layers=6, text_len=5, text_len_t5=7, **sizes, **HEADS
    )

    def call(net, b, f, h, w, n):
        angles = embeddings.get_2d_rotary_pos_embed(16, ((0, 0), (h, w)), (h, w), output_type="pt")
        text = randn(b, 5, 16), mask(b, 5), randn(b, 7, 16), mask(b, 7)
        return net(randn(b, 4, 2 * h, 2 * w), times(b), *text, rand(b, 6), torch.zeros(b, dtype=torch.long), angles)

    return net, call


@network
def hunyuan_video():
    sizes = {"text_embed_dim": 16, "pooled_projection_dim": 16, "rope_axes_dim": (4, 4, 8), "num_refiner_layers": 1}
    net = diffusers.HunyuanVideoTransformer3DModel(num_layers=2, num_single_layers=2, **sizes, **HEADS)

    def call(net, b, f, h, w, n):
        return net(randn(b, 16, f, 2 * h, 2 * w), times(b), randn(b, n, 16), mask(b, n), randn(b, 16), times(b))

    return net, call


@network
def latte():
    sizes = {"cross_attention_dim": 32, "caption_channels": 16, "video_length": 3, "norm_type": "ada_norm_single"}
    net = diffusers.LatteTransformer3DModel(
        in_channels=4, out_channels=4, num_layers=2, patch_size=2, sample_size=8, **sizes, **HEADS
    )
    return net, lambda net, b, f, h, w, n: net(randn(b, 4, 3, 2 * h, 2 * w), times(b), randn(b, n, 16))


@network
def ltx():
    net = diffusers.LTXVideoTransformer3DModel(
        16, 16, cross_attention_dim=32, num_layers=2, caption_channels=16, **HEADS
    )

    def call(net, b, f, h, w, n):
        return net(randn(b, f * h * w, 16), randn(b, n, 16), times(b), mask(b, n), f, h, w, (8 / 25, 32, 32))

    return net, call


@network
def lumina():
    sizes = {"hidden_size": 32, "num_attention_heads": 2, "num_kv_heads": 1, "multiple_of": 16}
    net = diffusers.LuminaNextDiT2DModel(num_layers=2, cross_attention_dim=16, **sizes)

    def call(net, b, f, h, w, n):
        angles, options = embeddings.get_2d_rotary_pos_embed_lumina(16, 16, 16), {"base_sequence_length": 64}
        return net(randn(b, 4, 2 * h, 2 * w), rand(b), randn(b, n, 16), mask(b, n), angles, options)

    return net, call


@network
def lumina2():
    sizes = {"hidden_size": 32, "num_attention_heads": 2, "num_kv_heads": 1, "multiple_of": 16, "cap_feat_dim": 16}
    net = diffusers.Lumina2Transformer2DModel(num_layers=2, axes_dim_rope=(4, 4, 8), **sizes)
    return net, lambda net, b, f, h, w, n: net(randn(b, 16, 2 * h, 2 * w), rand(b), randn(b, n, 16), mask(b, n).bool())


@network
def mochi():
    net = diffusers.MochiTransformer3DModel(num_layers=3, pooled_projection_dim=16, text_embed_dim=16, **HEADS)
    return net, lambda net, b, f, h, w, n: net(
        randn(b, 12, f, 2 * h, 2 * w), randn(b, n, 16), times(b), mask(b, n).bool()
    )


@network
def qwen_image():
    sizes = {"in_channels": 16, "out_channels": 4, "joint_attention_dim": 16, "axes_dims_rope": (4, 4, 8)}
    net = diffusers.QwenImageTransformer2DModel(num_layers=2, **sizes, **HEADS)

    def call(net, b, f, h, w, n):
        return net(randn(b, h * w, 16), randn(b, n, 16), mask(b, n), rand(b), [[(1, h, w)]] * b, attention_kwargs={})

    return net, call


@network
def sana():
    sizes = {"num_cross_attention_heads": 2, "cross_attention_head_dim": 16, "cross_attention_dim": 32}
    net = diffusers.SanaTransformer2DModel(num_layers=2, caption_channels=16, **sizes, **HEADS)
    return net, lambda net, b, f, h, w, n: net(randn(b, 32, h, w), randn(b, n, 16), times(b), None, mask(b, n))


@network
def stable_audio():
    sizes = {"cross_attention_dim": 16, "cross_attention_input_dim": 16, "global_states_input_dim": 16}
    net = diffusers.StableAudioDiTModel(num_layers=2, num_key_value_attention_heads=1, **sizes, **HEADS)

    def call(net, b, f, h, w, n):
        angles = embeddings.get_1d_rotary_pos_embed(8, h * w + 1, use_real=True, repeat_interleave_real=False)
        return net(randn(b, 64, h * w), rand(1), randn(b, n, 16), randn(b, 1, 16), angles)

    return net, call


@network
def wan_vace():
    sizes = {"text_dim": 16, "ffn_dim": 64, "rope_max_seq_len": 32, "vace_layers": [0, 1, 2]}
    net = diffusers.WanVACETransformer3DModel(num_layers=3, **sizes, **HEADS)

    def call(net, b, f, h, w, n):
        return net(
            randn(b, 16, f, 2 * h, 2 * w), times(b), randn(b, n, 16), None, randn(b, 96, f, 2 * h, 2 * w), rand(3)
        )

    return net, call


@network
def z_image():
    sizes = {"dim": 32, "n_heads": 2, "n_kv_heads": 2, "cap_feat_dim": 16, "axes_dims": [4, 4, 8]}
    net = diffusers.ZImageTransformer2DModel(n_layers=2, axes_lens=[128, 32, 32], **sizes)
    return net, lambda net, b, f, h, w, n: net(
        [*randn(b, 16, 1, 2 * h, 2 * w)], rand(b), [randn(n + k, 16) for k in range(b)]
    )


@network
def video_unet():
    blocks = ("CrossAttnDownBlockSpatioTemporal", "DownBlockSpatioTemporal")
    ups = ("UpBlockSpatioTemporal", "CrossAttnUpBlockSpatioTemporal")
    net = diffusers.UNetSpatioTemporalConditionModel(
        8, 8, 4, blocks, ups, (32, 32), 8, 24, 1, 16, num_attention_heads=2
    )
    return net, lambda net, b, f, h, w, n: net(randn(b, f, 8, 2 * h, 2 * w), 1 / n, randn(b, 1, 16), rand(b, 3))


# ---- Autoencoders ----


def there_and_back(frames=None, scale=2):
    """`frames` gives a video's length from the latent's."""

    def call(vae, b, f, h, w, n):
        encoded = vae.encode(randn(b, 3, *([frames(f)] if frames else []), scale * h, scale * w))[0]
        return vae.decode(latent := encoded if isinstance(encoded, torch.Tensor) else encoded.mode()).sample, latent

    return call


@network
def cogvideox_vae():
    blocks = ("CogVideoXDownBlock3D",) * 2, ("CogVideoXUpBlock3D",) * 2
    sizes = {"layers_per_block": 1, "norm_num_groups": 4, "temporal_compression_ratio": 2}
    return diffusers.AutoencoderKLCogVideoX(3, 3, *blocks, (16, 16), 4, **sizes), there_and_back(lambda f: 4 * f + 1)


@network
def dc_vae():
    sizes = {"block_types": ("ResBlock", "EfficientViTBlock"), "block_out_channels": (16, 16)}
    sizes |= {"layers_per_block": (1, 1), "qkv_multiscales": ((), (5,))}
    both = {f"{part}_{name}": each for part in ("encoder", "decoder") for name, each in sizes.items()}
    return diffusers.AutoencoderDC(3, 4, 8, **both, upsample_block_type="interpolate"), there_and_back()


@network
def hunyuan_video_vae():
    blocks = ("HunyuanVideoDownBlock3D",) * 4, ("HunyuanVideoUpBlock3D",) * 4
    vae = diffusers.AutoencoderKLHunyuanVideo(3, 3, 4, *blocks, (16,) * 4, 1, norm_num_groups=4)
    return vae, there_and_back(lambda f: 4 * f - 3, 8)


@network
def ltx_vae():
    sizes = {"block_out_channels": (16, 16), "layers_per_block": (1, 1, 1), "spatio_temporal_scaling": (True, False)}
    both = sizes | {f"decoder_{name}": each for name, each in sizes.items()}
    vae = diffusers.AutoencoderKLLTXVideo(3, 3, 8, down_block_types=("LTXVideoDownBlock3D",) * 2, patch_size=2, **both)
    return vae, there_and_back(lambda f: 2 * f - 1, 4)


@network
def mochi_vae():
    sizes = {"layers_per_block": (1, 1, 1), "temporal_expansions": (2,), "spatial_expansions": (2,)}
    vae = diffusers.AutoencoderKLMochi(15, 3, (32, 32), (32, 32), add_attention_block=(False, True, True), **sizes)
    return vae, there_and_back(lambda f: 2 * f - 1)


@network
def qwen_image_vae():
    return diffusers.AutoencoderKLQwenImage(16, 4, [1, 2], 1, temperal_downsample=[True]), there_and_back(lambda f: 1)


@network
def temporal_vae():
    vae = diffusers.AutoencoderKLTemporalDecoder(3, 3, ("DownEncoderBlock2D",) * 2, (32, 32), 2)
    return vae, lambda vae, b, f, h, w, n: vae.decode(randn(b * f, 4, h, w), num_frames=f)


@network
def tiny_vae():
    return diffusers.AutoencoderTiny(
        3, 3, (16, 16), (16, 16), num_encoder_blocks=(1, 1), num_decoder_blocks=(1, 1)
    ), there_and_back()


@network
def vq_vae():
    return diffusers.VQModel(block_out_channels=(32,)), lambda vae, b, f, h, w, n: vae.decode(randn(b, 3, h, w))


@network
def audio_vae():
    vae = diffusers.AutoencoderOobleck(8, [2, 4], [1, 2], 8, 4)
    return vae, lambda vae, b, f, h, w, n: vae.decode(vae.encode(randn(b, 2, 8 * h * w))[0].mode())


# ---- Text and image encoders ----

LAYERS = {"hidden_size": 32, "intermediate_size": 32, "num_hidden_layers": 2, "num_attention_heads": 2}
TEXT = {"vocab_size": 54, "num_key_value_heads": 1, "head_dim": 16, "pad_token_id": 0, **LAYERS}


def hidden_states(net, b, f, h, w, n):
    return net(input_ids=torch.randint(54, (b, n)), attention_mask=mask(b, n), output_hidden_states=True).hidden_states


@network
def gemma2():
    return transformers.Gemma2Model(transformers.Gemma2Config(**TEXT)), hidden_states


@network
def llama():
    return transformers.LlamaModel(transformers.LlamaConfig(**TEXT)), hidden_states


@network
def qwen_vl():
    text = TEXT | {"rope_parameters": {"rope_type": "default", "mrope_section": [2, 2, 4], "rope_theta": 1e6}}
    vision = {"depth": 1, "hidden_size": 16, "intermediate_size": 16, "num_heads": 2, "out_hidden_size": 32}
    config = transformers.Qwen2_5_VLConfig(text_config=text, vision_config=vision)
    return transformers.Qwen2_5_VLForConditionalGeneration(config), hidden_states


@network
def mistral3():
    config = transformers.Mistral3Config(
        text_config=TEXT | {"model_type": "mistral"}, vision_config={"head_dim": 16, **LAYERS}
    )
    return transformers.Mistral3ForConditionalGeneration(config), hidden_states


@network
def siglip():
    net = transformers.SiglipVisionModel(transformers.SiglipVisionConfig(image_size=8, patch_size=4, **LAYERS))
    return net, lambda net, b, f, h, w, n: net(randn(b, 3, 8, 8)).last_hidden_state
