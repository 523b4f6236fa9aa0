"""Times mixtures of experts at their published sizes, with random weights.

python benchmarks/experts.py whole qwen3_30b_a3b            generate() with all the layers; needs 66 GB
python benchmarks/experts.py whole gpt_oss_20b --mxfp4      the same, with its experts as published; needs 16 GB
python benchmarks/experts.py layer NAME [--tokens 1 4096] [--with eager inductor engine]      one layer's experts
"""

import argparse
import json

import torch
import yardstick
from generate import BANDWIDTH, MODELS, bytes_per_step, random_model, time_reply
from torch import nn
from transformers import AutoModelForCausalLM

import tilewright as tw
from tilewright.graph.ops.quantized import PackedWeight
from tilewright.integrations.quantization.layers import PackedLayer
from tilewright.language.core.formats import WeightFormat

LAYERS = {"qwen3_30b_a3b": 48, "gpt_oss_20b": 24}
MXFP4 = WeightFormat("mxfp4", 32)


def random_mxfp4(shape, device):
    """Its elements are about as large as those of a new layer."""
    codes = torch.randint(16, shape, dtype=torch.uint8, device=device)
    scales = torch.randint(119, 121, (*shape[:-1], shape[-1] // MXFP4.group), dtype=torch.uint8, device=device)
    return PackedWeight.of(MXFP4, codes, scales)


def model_in_mxfp4(architecture, layers, device="cuda"):
    """The experts never exist at full width."""
    torch.manual_seed(0)
    with torch.device("meta"):
        model = AutoModelForCausalLM.from_config(architecture(num_hidden_layers=layers), dtype=torch.bfloat16)
    shapes = {}
    for experts in (layer.mlp.experts for layer in model.model.layers):
        for name in ("gate_up_proj", "down_proj"):
            weight = getattr(experts, name)
            shapes.setdefault(experts, {})[name] = (weight.mT if experts.is_transposed else weight).shape
            setattr(experts, name, nn.Parameter(weight.new_empty(0)))
    model.to_empty(device=device)
    model.apply(model._init_weights)
    for experts, own in shapes.items():
        PackedLayer.convert(experts, {name: random_mxfp4(shape, device) for name, shape in own.items()}, torch.bfloat16)
    model.generation_config.eos_token_id = None
    return model.eval()


def packed_bytes_per_step(model, batch):
    codes = (each for name, each in model.named_buffers() if name.endswith(("_codes", "_scales")))
    return sum(x.nbytes * (1 - (1 - model.config.num_experts_per_tok / len(x)) ** batch) for x in codes)


def time_whole(args):
    architecture, layers, gpu = (
        MODELS[args.name],
        args.layers or LAYERS[args.name],
        torch.cuda.get_device_name().split()[1],
    )
    model = model_in_mxfp4(architecture, layers) if args.mxfp4 else random_model(architecture, layers, torch.bfloat16)
    weights, generate = torch.cuda.memory_allocated(), tw.accelerate(model).generate
    for batch in args.batches:
        torch.cuda.reset_peak_memory_stats()
        found = time_reply(generate, batch, args.prompts if batch == 1 else ())
        limit = 1e3 * (bytes_per_step(model, batch) + packed_bytes_per_step(model, batch)) / BANDWIDTH[gpu]
        row = {"workload": args.name, "gpu": gpu, "layers": layers, "mxfp4": args.mxfp4, "batch": batch}
        row |= {"limit_ms": round(limit, 3), "share": round(limit / found["step_ms"], 3), **found}
        row |= {"weights_gb": round(weights / 1e9, 2), "peak_gb": round(torch.cuda.max_memory_allocated() / 1e9, 2)}
        print(json.dumps(row), flush=True)


def time_layer(args):
    """The routing is an input, so that rounding cannot change it. Some experts are ten times as popular as others."""
    model = random_model(MODELS[args.name], 1, torch.bfloat16)
    model.set_experts_implementation("grouped_mm")
    experts, k = model.model.layers[0].mlp.experts, model.config.num_experts_per_tok
    for tokens in args.tokens:
        chosen = torch.multinomial(torch.linspace(0.2, 2, experts.num_experts).expand(tokens, -1), k).cuda()
        x, weights = (torch.randn(tokens, n).cuda().bfloat16() for n in (model.config.hidden_size, k))
        entries, reference, _ = yardstick.prepare(args.name, (experts, (x, chosen, weights)), args.contenders)
        with yardstick.alone():
            print(
                json.dumps({"workload": args.name, "tokens": tokens} | yardstick.measure(entries, reference)),
                flush=True,
            )


@torch.no_grad()
def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("what", choices=("whole", "layer"))
    parser.add_argument("name", choices=LAYERS)
    parser.add_argument("--mxfp4", action="store_true")
    parser.add_argument("--layers", type=int)
    parser.add_argument("--batches", nargs="+", type=int, default=[1, 16])
    parser.add_argument(
        "--prompts", nargs="*", type=int, default=[2048], help="lengths of further prompts, for one row"
    )
    parser.add_argument("--tokens", nargs="+", type=int, default=[1, 16, 256, 4096])
    parser.add_argument("--with", dest="contenders", nargs="+", default=["eager", "inductor", "engine"])
    args = parser.parse_args()
    (time_whole if args.what == "whole" else time_layer)(args)


if __name__ == "__main__":
    main()
