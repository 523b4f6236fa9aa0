"""Diffusion transformers, video and SDXL, used like yardstick.py but in bfloat16: large.py NAME... --with ...

Widths and token counts are the published ones. The deep transformers keep a fifth of their blocks, so that they fit
beside their float32 reference.
"""

import torch
import workloads
import yardstick
from torch import Tensor, nn
from workloads import Case, FirstOutput, image


class Method(nn.Module):
    """Calls a model through `function(model, *inputs)`."""

    def __init__(self, model: nn.Module, function) -> None:
        super().__init__()
        self.model, self.function = model, function

    def forward(self, *inputs: Tensor) -> Tensor:
        return self.function(self.model, *inputs)


def flux(side: int) -> Case:
    from diffusers import FluxTransformer2DModel

    def function(model, x, text, pooled, image_ids, text_ids):
        time = torch.full((1,), 0.5, device=x.device, dtype=x.dtype)
        return model(x, text, pooled, time, image_ids, text_ids, return_dict=False)[0]

    rows = torch.arange(side // 16)
    image_ids = torch.cartesian_prod(rows[:1], rows, rows)
    inputs = torch.randn(1, len(image_ids), 64), torch.randn(1, 512, 4096), torch.randn(1, 768)
    model = FluxTransformer2DModel(num_layers=4, num_single_layers=8)
    return Method(model, function), (*inputs, image_ids, torch.zeros(512, 3, dtype=torch.long))


def wan(frames: int) -> Case:
    from diffusers import WanTransformer3DModel

    model = WanTransformer3DModel(num_attention_heads=12, ffn_dim=8960, num_layers=6)
    latent = torch.randn(1, 16, (frames + 3) // 4, 60, 104)
    return FirstOutput(model), (latent, torch.tensor([500]), torch.randn(1, 512, 4096))


def wan_vae(frames: int) -> Case:
    from diffusers import AutoencoderKLWan

    latent = torch.randn(1, 16, (frames + 3) // 4, 60, 104)
    return Method(AutoencoderKLWan(), lambda vae, z: vae.decode(z, return_dict=False)[0]), (latent,)


def sdxl_unet(side: int, depth: int) -> Case:
    from diffusers import UNet2DConditionModel

    def function(unet, x, time, text, pooled, sizes):
        return unet(x, time, text, added_cond_kwargs={"text_embeds": pooled, "time_ids": sizes}, return_dict=False)[0]

    unet = UNet2DConditionModel(
        down_block_types=("DownBlock2D", "CrossAttnDownBlock2D", "CrossAttnDownBlock2D"),
        up_block_types=("CrossAttnUpBlock2D", "CrossAttnUpBlock2D", "UpBlock2D"),
        block_out_channels=(320, 640, 1280),
        attention_head_dim=(5, 10, 20),
        transformer_layers_per_block=(1, 2, depth),
        cross_attention_dim=2048,
        use_linear_projection=True,
        addition_embed_type="text_time",
        addition_time_embed_dim=256,
        projection_class_embeddings_input_dim=2816,
    )
    inputs = image(2, 4, side // 8, side // 8), torch.tensor([500, 500]), torch.randn(2, 77, 2048)
    return Method(unet, function), (*inputs, torch.randn(2, 1280), torch.randn(2, 6))


LARGE = {
    "flux_1024": lambda: flux(1024),
    "wan_480p": lambda: wan(81),
    "wan_vae_480p": lambda: wan_vae(5),
    "sdxl_unet_1024": lambda: sdxl_unet(1024, 2),
    "sdxl_whole_unet_1024": lambda: sdxl_unet(1024, 10),
}

if __name__ == "__main__":
    workloads.MODELS.update(LARGE)
    yardstick.main("bfloat16")
