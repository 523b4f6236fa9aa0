"""The fixed workloads that speed is judged on: plain PyTorch modules with seeded random weights."""

from collections.abc import Callable

import torch
import torch.nn.functional as F
from torch import Tensor, nn

Case = tuple[nn.Module, tuple[Tensor, ...]]


class Lambda(nn.Module):
    """A function of the inputs followed by fixed weights."""

    def __init__(self, function: Callable[..., Tensor], *weights: Tensor) -> None:
        super().__init__()
        self.function = function
        self.names = [f"weight{index}" for index in range(len(weights))]
        for name, value in zip(self.names, weights, strict=True):
            setattr(self, name, nn.Parameter(value))

    def forward(self, *inputs: Tensor) -> Tensor:
        return self.function(*inputs, *(getattr(self, name) for name in self.names))


def weight(rows: int, columns: int) -> Tensor:
    return torch.randn(rows, columns) / rows**0.5


def image(*shape: int) -> Tensor:
    return torch.randn(shape).contiguous(memory_format=torch.channels_last)


def matmul(m: int, n: int, k: int) -> Case:
    return Lambda(torch.matmul, weight(k, n)), (torch.randn(m, k),)


def gated_trig(m: int, n: int, k: int) -> Case:
    """tanh(xW) times cos(xV) in the first half of every 64 columns and sin(xV) in the second."""

    def function(x: Tensor, w: Tensor, v: Tensor) -> Tensor:
        up = x @ v
        first_half = torch.arange(n, device=x.device) % 64 < 32
        return torch.tanh(x @ w) * torch.where(first_half, up.cos(), up.sin())

    return Lambda(function, weight(k, n), weight(k, n)), (torch.randn(m, k),)


def transposed_epilogue(m: int, n: int, k: int) -> Case:
    """dot, reshape, transpose, convert, multiply by a reshaped and broadcast input, convert."""

    def function(x: Tensor, scale: Tensor, w: Tensor) -> Tensor:
        heads = (x @ w).view(m, n // 64, 64).transpose(0, 1).float()
        return (heads * scale.view(n // 64, 1, 64).float()).to(x.dtype).contiguous()

    return Lambda(function, weight(k, n)), (torch.randn(m, k), torch.randn(n))


def geglu(m: int, width: int) -> Case:
    def function(x: Tensor, w: Tensor, bias: Tensor) -> Tensor:
        value, gate = F.linear(x, w, bias).chunk(2, dim=-1)
        return value * F.gelu(gate)

    w = weight(width, 8 * width).T.contiguous()
    return Lambda(function, w, torch.randn(8 * width)), (torch.randn(m, width),)


def attention(
    batch: int,
    heads: int,
    queries: int,
    keys: int,
    dim: int,
    value_dim: int | None = None,
    causal: bool = False,
    bias: bool = False,
) -> Case:
    inputs = [
        torch.randn(batch, heads, queries, dim),
        torch.randn(batch, heads, keys, dim),
        torch.randn(batch, heads, keys, value_dim or dim),
    ]
    if bias:
        inputs.append(torch.randn(1, heads, queries, keys))
    return Lambda(lambda *x: F.scaled_dot_product_attention(*x, is_causal=causal)), tuple(inputs)


def group_norm_silu(n: int, c: int, h: int, w: int) -> Case:
    def function(x: Tensor, gain: Tensor, shift: Tensor) -> Tensor:
        y = F.silu(F.group_norm(x, 32, gain, shift))
        return y.contiguous(memory_format=torch.channels_last)

    return Lambda(function, torch.randn(c), torch.randn(c)), (image(n, c, h, w),)


def conv3x3(n: int, c: int, h: int, w: int) -> Case:
    return nn.Conv2d(c, c, 3, padding=1), (image(n, c, h, w),)


def rms_norm(m: int, n: int) -> Case:
    return Lambda(lambda x, gain: F.rms_norm(x, (n,), gain, 1e-6), torch.randn(n)), (torch.randn(m, n),)


class FirstOutput(nn.Module):
    def __init__(self, model: nn.Module) -> None:
        super().__init__()
        self.model = model

    def forward(self, *inputs: Tensor) -> Tensor:
        return self.model(*inputs, return_dict=False)[0]


def sd15_unet(width: int, height: int) -> Case:
    from diffusers import UNet2DConditionModel

    unet = UNet2DConditionModel(cross_attention_dim=768)
    inputs = image(2, 4, height // 8, width // 8), torch.tensor([500, 500]), torch.randn(2, 77, 768)
    return FirstOutput(unet), inputs


def sd15_vae(width: int, height: int) -> Case:
    from diffusers import AutoencoderKL

    vae = AutoencoderKL(
        down_block_types=("DownEncoderBlock2D",) * 4,
        up_block_types=("UpDecoderBlock2D",) * 4,
        block_out_channels=(128, 256, 512, 512),
        layers_per_block=2,
    )
    return nn.Sequential(vae.post_quant_conv, vae.decoder), (image(1, 4, height // 8, width // 8),)


def bert_base(batch: int, length: int) -> Case:
    from transformers import BertConfig, BertModel

    lengths = length - 8 * torch.arange(batch)
    mask = (torch.arange(length) < lengths[:, None]).long()
    return FirstOutput(BertModel(BertConfig())), (torch.randint(30000, (batch, length)), mask)


def resnet50(batch: int) -> Case:
    from transformers import ResNetConfig, ResNetModel

    return FirstOutput(ResNetModel(ResNetConfig())), (image(batch, 3, 224, 224),)


def architecture(name: str, example: Tensor, **settings: object) -> Case:
    """One of transformers' models. Its norms are given the statistics of the example, as training would."""
    from transformers import AutoConfig, AutoModel

    model = AutoModel.from_config(AutoConfig.for_model(name, **settings))
    for norm in (each for each in model.modules() if isinstance(each, nn.BatchNorm2d)):
        norm.reset_parameters()
        norm.momentum = None
    if example.device.type != "meta" and any(isinstance(each, nn.BatchNorm2d) for each in model.modules()):
        with torch.no_grad():
            model.train()(example)
    return FirstOutput(model), (example,)


class LlamaLayer(nn.Module):
    def __init__(self, context: int, dim: int = 4096, heads: int = 32, hidden: int = 11008) -> None:
        super().__init__()
        self.heads = heads
        self.norm1, self.norm2 = nn.RMSNorm(dim, 1e-5), nn.RMSNorm(dim, 1e-5)
        self.qkv, self.out = nn.Linear(dim, 3 * dim, bias=False), nn.Linear(dim, dim, bias=False)
        self.gate, self.up = nn.Linear(dim, hidden, bias=False), nn.Linear(dim, hidden, bias=False)
        self.down = nn.Linear(hidden, dim, bias=False)
        self.register_buffer("keys", torch.randn(1, heads, context, dim // heads))
        self.register_buffer("values", torch.randn(1, heads, context, dim // heads))

    def forward(self, x: Tensor, position: Tensor, cos: Tensor, sin: Tensor, mask: Tensor) -> Tensor:
        def rotate(t: Tensor) -> Tensor:
            low, high = t.chunk(2, dim=-1)
            return torch.cat([low * cos - high * sin, high * cos + low * sin], dim=-1)

        q, k, v = self.qkv(self.norm1(x)).view(1, 3 * self.heads, 1, -1).chunk(3, dim=1)
        self.keys.index_copy_(2, position, rotate(k))
        self.values.index_copy_(2, position, v)
        attended = F.scaled_dot_product_attention(rotate(q), self.keys, self.values, mask)
        x = x + self.out(attended.reshape(1, -1))
        y = self.norm2(x)
        return x + self.down(F.silu(self.gate(y)) * self.up(y))


class LlamaStep(nn.Module):
    """One decoding step of the Vicuna-7B architecture over a static key-value cache."""

    def __init__(self, context: int, layers: int = 32) -> None:
        super().__init__()
        self.context = context
        self.embed, self.head = nn.Embedding(32000, 4096), nn.Linear(4096, 32000, bias=False)
        self.layers = nn.ModuleList(LlamaLayer(context) for _ in range(layers))
        self.norm = nn.RMSNorm(4096, 1e-5)

    def forward(self, token: Tensor, position: Tensor) -> Tensor:
        x = self.embed(token)
        angles = position * 10000.0 ** (-torch.arange(64, device=x.device) / 64)
        cos, sin = angles.cos().to(x.dtype), angles.sin().to(x.dtype)
        mask = (torch.arange(self.context, device=x.device) <= position).view(1, 1, 1, -1)
        for layer in self.layers:
            x = layer(x, position, cos, sin, mask)
        return self.head(self.norm(x))


OPS: dict[str, Callable[[], Case]] = {
    "gemm_4096": lambda: matmul(4096, 4096, 4096),
    "gemm_8192": lambda: matmul(8192, 8192, 8192),
    # After `gemm_8192` an H100 lowers its clock, as far as from 1980 to 1440 MHz. These 128x256 tiles use only 120
    # SMs and 13% of their area is padding, so it slows with the clock, where cuBLAS's 192x144 tiles do not. After
    # other long GEMMs it slows less, so the clock may not be the whole cause.
    "gemm_ragged": lambda: matmul(3000, 1112, 2056),
    "gemm_16_rows": lambda: matmul(16, 11008, 4096),
    "gated_trig": lambda: gated_trig(4096, 1024, 2048),
    "epilogue": lambda: transposed_epilogue(4096, 4096, 1024),
    "epilogue_split_k": lambda: transposed_epilogue(64, 512, 16384),
    "geglu": lambda: geglu(8192, 320),
    "attention_d40": lambda: attention(2, 8, 4096, 4096, 40),
    "attention_cross": lambda: attention(2, 8, 3840, 77, 40),
    "attention_d64": lambda: attention(4, 32, 4096, 4096, 64),
    "attention_d128": lambda: attention(4, 16, 4096, 4096, 128),
    "attention_causal": lambda: attention(2, 16, 8192, 8192, 128, causal=True),
    "attention_d192_v128": lambda: attention(2, 16, 4096, 4096, 192, 128),
    "attention_bias": lambda: attention(4, 16, 1024, 1024, 64, bias=True),
    "attention_decode": lambda: attention(1, 32, 1, 4096, 128),
    "group_norm_6x10": lambda: group_norm_silu(2, 1280, 6, 10),
    "group_norm_48x80": lambda: group_norm_silu(2, 320, 48, 80),
    "group_norm_vae": lambda: group_norm_silu(1, 128, 384, 640),
    "conv_48x80": lambda: conv3x3(2, 320, 48, 80),
    "conv_6x10": lambda: conv3x3(2, 1280, 6, 10),
    "conv_vae": lambda: conv3x3(1, 256, 192, 320),
    "rms_norm": lambda: rms_norm(16384, 4096),
}

MODELS: dict[str, Callable[[], Case]] = {
    "sd15_unet_512x512": lambda: sd15_unet(512, 512),
    "sd15_unet_640x384": lambda: sd15_unet(640, 384),
    "sd15_vae_640x384": lambda: sd15_vae(640, 384),
    "vicuna7b_decode": lambda: (LlamaStep(1024), (torch.tensor([42]), torch.tensor([1000]))),
    "bert_base": lambda: bert_base(8, 384),
    "resnet50": lambda: resnet50(32),
}

ARCHITECTURES: dict[str, Callable[[], Case]] = {
    "convnext_tiny": lambda: architecture("convnext", image(32, 3, 224, 224)),
    "efficientnet_b0": lambda: architecture(
        "efficientnet", image(32, 3, 224, 224), width_coefficient=1.0, depth_coefficient=1.0, hidden_dim=1280
    ),
    "mobilenet_v2": lambda: architecture("mobilenet_v2", image(64, 3, 224, 224)),
    "swin_tiny": lambda: architecture("swin", image(32, 3, 224, 224)),
    "vit_base": lambda: architecture("vit", image(32, 3, 224, 224)),
    "segformer_b0": lambda: architecture("segformer", image(8, 3, 512, 512)),
    "wav2vec2_base": lambda: architecture("wav2vec2", torch.randn(8, 80000)),
    "modernbert_base": lambda: architecture("modernbert", torch.randint(30000, (8, 512))),
}


def build(name: str, device: str = "cuda", dtype: torch.dtype = torch.float16) -> Case:
    torch.manual_seed(0)
    with torch.device(device):
        module, inputs = (OPS | MODELS | ARCHITECTURES)[name]()
    module = module.eval().requires_grad_(False).to(dtype)
    kinds = set(map(type, module.modules()))
    if any(issubclass(each, nn.Conv3d) for each in kinds):
        for part in (part for part in module.modules() if isinstance(part, nn.Conv2d | nn.Conv3d)):
            part.to(memory_format=torch.channels_last if part.weight.dim() == 4 else torch.channels_last_3d)
    elif any(issubclass(each, nn.Conv2d) for each in kinds):
        module = module.to(memory_format=torch.channels_last)
    return module, tuple(x.to(dtype) if x.is_floating_point() else x for x in inputs)
