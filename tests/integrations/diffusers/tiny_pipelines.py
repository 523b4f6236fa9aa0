"""Stable Diffusion's pipelines in miniature, with random weights. One width throughout keeps the kernels few."""

import copy
import string

import diffusers
import torch
import transformers
from PIL import Image

WIDTH = 16


def tokenizer():
    letters = [*string.ascii_lowercase, *(f"{letter}</w>" for letter in string.ascii_lowercase)]
    vocabulary = {word: number for number, word in enumerate([*letters, "<|startoftext|>", "<|endoftext|>"])}
    return transformers.CLIPTokenizer(vocab=vocabulary, merges=[], model_max_length=11)


def text_encoder(kind=transformers.CLIPTextModel, **options):
    sizes = {"hidden_size": WIDTH, "intermediate_size": WIDTH, "projection_dim": WIDTH, "vocab_size": 54}
    tokens = {"bos_token_id": 52, "eos_token_id": 53, "pad_token_id": 53, "max_position_embeddings": 11}
    return kind(transformers.CLIPTextConfig(num_hidden_layers=1, num_attention_heads=2, **sizes, **tokens, **options))


def unet(**options):
    blocks = {
        "down_block_types": ("DownBlock2D", "DownBlock2D"),
        "up_block_types": ("UpBlock2D", "UpBlock2D"),
        "block_out_channels": (WIDTH, WIDTH),
        "layers_per_block": 1,
    }
    sizes = {"sample_size": 8, "norm_num_groups": 4, "attention_head_dim": 2, "cross_attention_dim": WIDTH}
    return diffusers.UNet2DConditionModel(**blocks | sizes | options)


def vae():
    return diffusers.AutoencoderKL(
        down_block_types=("DownEncoderBlock2D",) * 2,
        up_block_types=("UpDecoderBlock2D",) * 2,
        block_out_channels=(WIDTH, WIDTH),
        norm_num_groups=4,
    )


def controlnet(base):
    """A new ControlNet's last convolutions are zero, which would hide its scale."""
    network = diffusers.ControlNetModel.from_unet(base, conditioning_embedding_out_channels=(WIDTH, WIDTH))
    for module in network.modules():
        if isinstance(module, torch.nn.Conv2d):
            module.reset_parameters()
    return network.eval()


def pipeline(family, **unet_options):
    """SD 2.1 has linear projections and predicts velocity. SDXL has two text encoders and is told the image's size."""
    torch.manual_seed(0)
    parts = {"vae": vae(), "text_encoder": text_encoder(), "tokenizer": tokenizer()}
    unchecked = {"safety_checker": None, "feature_extractor": None, "requires_safety_checker": False}
    if family == "sd15":
        scheduler = diffusers.DDIMScheduler(steps_offset=1, clip_sample=False)
        pipe = diffusers.StableDiffusionPipeline(unet=unet(**unet_options), scheduler=scheduler, **parts, **unchecked)
    elif family == "sd21":
        parts["text_encoder"] = text_encoder(hidden_act="gelu")
        scheduler = diffusers.DDIMScheduler(steps_offset=1, clip_sample=False, prediction_type="v_prediction")
        network = unet(use_linear_projection=True, upcast_attention=True, **unet_options)
        pipe = diffusers.StableDiffusionPipeline(unet=network, scheduler=scheduler, **parts, **unchecked)
    else:
        added = {"addition_time_embed_dim": 8, "projection_class_embeddings_input_dim": 6 * 8 + WIDTH}
        pipe = diffusers.StableDiffusionXLPipeline(
            unet=unet(
                addition_embed_type="text_time",
                use_linear_projection=True,
                cross_attention_dim=2 * WIDTH,
                **added,
                **unet_options,
            ),
            text_encoder_2=text_encoder(transformers.CLIPTextModelWithProjection),
            tokenizer_2=tokenizer(),
            scheduler=diffusers.EulerDiscreteScheduler(),
            add_watermarker=False,
            **parts,
        )
    for component in pipe.components.values():
        if isinstance(component, torch.nn.Module):
            component.eval()
    return pipe


def picture(width, height, seed=0):
    pixels = torch.randint(256, (height, width, 3), dtype=torch.uint8, generator=torch.Generator().manual_seed(seed))
    return Image.fromarray(pixels.numpy())


def lora(pipe, seed):
    """The weights of a LoRA over attention, convolutions and the text encoder, as a file would hold them."""
    generator, weights = torch.Generator().manual_seed(seed), {}
    wanted = ("attn2.to_k", "attn1.to_out.0", "mid_block.resnets.0.conv1", "conv_in", "v_proj")
    for component in ("unet", "text_encoder"):
        for name, layer in getattr(pipe, component).named_modules():
            if name.endswith(wanted):
                outputs, *inputs = layer.weight.shape
                for part, shape in (("A", (4, *inputs)), ("B", (outputs, 4, *[1] * (len(inputs) - 1)))):
                    weights[f"{component}.{name}.lora_{part}.weight"] = 0.3 * torch.randn(shape, generator=generator)
    return weights


def differ(a, b, by=0.01):
    return (a - b).abs().max() > by


class Twins:
    """A pipeline as it is, and an accelerated copy. Whatever is done to one is done to the other."""

    def __init__(self, plain, accelerate):
        self.plain, self.fast = plain, accelerate(copy.deepcopy(plain))

    def do(self, action):
        action(self.plain)
        action(self.fast)

    def draw(self, prompt="a cat", tolerance=2e-4, **options):
        """Checks that both draw the same, and gives that."""
        options = {"num_inference_steps": 2, "output_type": "pt", **options}
        images = []
        for pipe in (self.fast, self.plain):
            pipe.set_progress_bar_config(disable=True)
            images.append(pipe(prompt, generator=torch.Generator().manual_seed(1), **options)[0].float())
        assert images[1].std() > 0.02
        torch.testing.assert_close(*images, rtol=0, atol=tolerance)
        return images[0]
