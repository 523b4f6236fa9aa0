"""Time a forward and backward pass through torch.compile: training.py NAME --with eager,inductor,tilewright

The error is that of all gradients together against the same step in float32, so dropout is off. Memory is the step's
peak beyond the weights. `graphs` is Inductor with CUDA graphs, whose pool is not counted. Host time is included,
and `host_ms` is how long the host takes to issue one step to an idle GPU.
Several copies may run at once: they compile together and time in turn.
"""

import argparse
import copy
import fcntl
import json
import signal
import statistics
import tempfile
import time
import warnings
from collections.abc import Callable
from pathlib import Path

import torch
import torch.nn.functional as F
import transformers as hf
from torch import Tensor, nn

Case = tuple[nn.Module, dict[str, Tensor]]


class Attention(nn.Module):
    def __init__(self, *shape: int) -> None:
        super().__init__()
        self.q, self.k, self.v = (nn.Parameter(torch.randn(shape)) for _ in "qkv")

    def forward(self, slope: Tensor) -> dict[str, Tensor]:
        attended = F.scaled_dot_product_attention(self.q, self.k, self.v, is_causal=True)
        return {"loss": (attended * slope).sum(dtype=torch.float32)}


def text(batch: int, length: int) -> dict[str, Tensor]:
    tokens = torch.randint(30000, (batch, length))
    return {"input_ids": tokens, "labels": tokens}


def images(batch: int) -> dict[str, Tensor]:
    pixels = torch.randn(batch, 3, 224, 224).contiguous(memory_format=torch.channels_last)
    return {"pixel_values": pixels, "labels": torch.randint(1000, (batch,))}


def llama(lora: bool) -> Case:
    """With the dimensions of Llama-3.2-1B."""
    layers = {"hidden_size": 2048, "intermediate_size": 8192, "num_hidden_layers": 16, "num_key_value_heads": 8}
    config = hf.LlamaConfig(**layers, vocab_size=128256, tie_word_embeddings=True, use_cache=False)
    model = hf.AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16)
    if lora:
        from peft import LoraConfig, get_peft_model

        model = get_peft_model(model, LoraConfig(r=16, target_modules="all-linear"))
        for name, weight in model.named_parameters():
            if "lora_B" in name:
                nn.init.normal_(weight, std=0.01)
    return model, text(2, 2048)


def bert() -> Case:
    config = hf.BertConfig(hidden_dropout_prob=0, attention_probs_dropout_prob=0)
    mask = (torch.arange(256) < 256 - 4 * torch.arange(32)[:, None]).long()
    return hf.BertForSequenceClassification(config), text(32, 256) | {
        "attention_mask": mask,
        "labels": torch.randint(2, (32,)),
    }


def resnet50() -> Case:
    model = hf.ResNetForImageClassification(hf.ResNetConfig(num_labels=1000))
    for name, weight in model.named_parameters():
        if name.endswith(
            "layer.2.normalization.weight"
        ):  # Damped branches, or rounding alone would swamp the gradients.
            nn.init.constant_(weight, 0.02)
    return model.to(memory_format=torch.channels_last), images(64)


WORKLOADS: dict[str, Callable[[], Case]] = {
    "attention": lambda: (Attention(4, 16, 4096, 128).bfloat16(), {"slope": torch.randn(4, 16, 4096, 128).bfloat16()}),
    "gpt2": lambda: (
        hf.GPT2LMHeadModel(hf.GPT2Config(resid_pdrop=0, embd_pdrop=0, attn_pdrop=0, use_cache=False)),
        text(8, 1024),
    ),
    "llama_1b": lambda: llama(lora=False),
    "llama_1b_lora": lambda: llama(lora=True),
    "bert": bert,
    "vit": lambda: (hf.ViTForImageClassification(hf.ViTConfig(num_labels=1000)), images(64)),
    "resnet50": resnet50,
}


def contender_for(model: nn.Module, name: str) -> nn.Module:
    how = {"mode": "reduce-overhead"} if name == "graphs" else {"backend": name}
    return model if name == "eager" else torch.compile(model, dynamic=False, **how)


def step(model: nn.Module, inputs: dict[str, Tensor], autocast: bool = True) -> None:
    model.zero_grad()
    torch.compiler.cudagraph_mark_step_begin()
    with torch.autocast("cuda", torch.bfloat16, enabled=autocast):
        loss = model(**inputs)["loss"]
    loss.backward()


def gradients(model: nn.Module) -> list[Tensor]:
    return [weight.grad for weight in model.parameters() if weight.requires_grad]


def exact_gradients(model: nn.Module, inputs: dict[str, Tensor]) -> list[Tensor]:
    model.zero_grad()
    wide = copy.deepcopy(model).float()
    with torch.backends.cudnn.flags(enabled=True, benchmark=False, allow_tf32=False):
        step(wide, {name: x.float() if x.is_floating_point() else x for name, x in inputs.items()}, autocast=False)
    return gradients(wide)


def warm_up(model: nn.Module, inputs: dict[str, Tensor]) -> dict:
    started = time.perf_counter()
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        step(model, inputs)
    model.zero_grad()
    torch.cuda.empty_cache()
    declined = sorted({str(warning.message)[:200] for warning in caught if "in PyTorch" in str(warning.message)})
    return {"compile_s": round(time.perf_counter() - started, 1), "fallbacks": declined}


def measure(model: nn.Module, inputs: dict[str, Tensor], exact: list[Tensor]) -> dict:
    model.zero_grad()
    torch.cuda.reset_peak_memory_stats()
    held, samples, issued = torch.cuda.memory_allocated(), [], []
    for _ in range(5):
        torch.cuda.synchronize()
        start = time.perf_counter()
        step(model, inputs)
        issued.append(time.perf_counter() - start)
        for _ in range(3):
            step(model, inputs)
        torch.cuda.synchronize()
        samples.append((time.perf_counter() - start) / 4)
    memory = torch.cuda.max_memory_allocated() - held
    wrong = sum((found.float() - right).square().sum() for found, right in zip(gradients(model), exact, strict=True))
    error = (wrong / sum(right.square().sum() for right in exact)).sqrt()
    return {
        "ms": round(1e3 * statistics.median(samples), 2),
        "host_ms": round(1e3 * statistics.median(issued), 2),
        "gib": round(memory / 2**30, 2),
        "error": float(f"{error:.1e}"),
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("name", choices=WORKLOADS)
    parser.add_argument(
        "--with", dest="contenders", default="eager,tilewright", help="eager, graphs, or back ends of torch.compile"
    )
    parser.add_argument("--json", type=Path, help="append one line to this file")
    parser.add_argument("--patience", type=int, default=0, help="seconds after which it times what has compiled")
    args = parser.parse_args()
    signal.signal(signal.SIGALRM, signal.default_int_handler)
    signal.alarm(args.patience)
    torch.backends.cudnn.benchmark = True
    torch.backends.cudnn.allow_tf32 = False
    with open(Path(tempfile.gettempdir()) / "yardstick.lock", "w") as lock:
        fcntl.flock(lock, fcntl.LOCK_SH)
        torch.manual_seed(0)
        with torch.device("cuda"):
            model, inputs = WORKLOADS[args.name]()
        model.train()
        ready = {}
        for contender in args.contenders.split(","):
            runner = contender_for(model, contender)
            try:
                ready[contender] = runner, warm_up(runner, inputs)
            except Exception as error:  # One contender's failure must not cost the others' figures.
                print(f"{args.name} {contender} FAILED: {error!r:.400}", flush=True)
            except KeyboardInterrupt:
                print(f"{args.name} {contender} was still compiling", flush=True)
                break
        signal.alarm(0)
        fcntl.flock(lock, fcntl.LOCK_EX)
        exact = exact_gradients(model, inputs)
        results = {name: measure(runner, inputs, exact) | facts for name, (runner, facts) in ready.items()}
        row = json.dumps({"workload": args.name, "gpu": torch.cuda.get_device_name(), "results": results})
        print(row, flush=True)
        if args.json:
            with args.json.open("a") as out:
                print(row, file=out)
        del exact
        model.zero_grad()
        torch.cuda.empty_cache()


if __name__ == "__main__":
    main()
