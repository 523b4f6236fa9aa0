"""Times generate() on published architectures with random weights, or measures what quantising costs a trained model.

python benchmarks/generate.py steps NAME [--batches 1 64] [--weights none int4]    against the bandwidth limit
                                   [--with eager static tilewright] [--layers N] [--prompts 2048] [--sample]
python benchmarks/generate.py speed [--weights none int8 int4]                     a 7B Llama; needs a GPU with 32 GB
python benchmarks/generate.py prefill                                              the same, beside Inductor
python benchmarks/generate.py quality [--model NAME]

`static` is transformers' own fast path: a static cache, Inductor and CUDA graphs. Host time is included.
"""

import argparse
import copy
import gc
import json
import pydoc_data.topics
import statistics
import time
import warnings
from functools import partial
from pathlib import Path

import torch
import yardstick
from transformers import AutoConfig, AutoModelForCausalLM, AutoTokenizer, LlamaConfig

import tilewright as tw

PROMPT, REPLY, LONG_PROMPT = 512, 256, 2048
SHORT_PROMPT, SHORT_REPLY = 256, 65
BANDWIDTH = {"H100": 3.12e12, "H200": 4.47e12}  # Measured on the H100: 93% of the datasheet's. The same for the H200.


def decoder(kind, width, hidden, layers, heads, kv_heads, vocabulary, **others):
    sizes = {"hidden_size": width, "intermediate_size": hidden, "num_hidden_layers": layers, "vocab_size": vocabulary}
    return partial(
        AutoConfig.for_model, kind, num_attention_heads=heads, num_key_value_heads=kv_heads, **sizes, **others
    )


# The mixtures keep a quarter of their layers, unless `--layers` says otherwise.
MODELS = {
    "qwen3_0.6b": decoder("qwen3", 1024, 3072, 28, 16, 8, 151936, head_dim=128, tie_word_embeddings=True),
    "llama_1b": decoder("llama", 2048, 8192, 16, 32, 8, 128256, tie_word_embeddings=True),
    "llama_8b": decoder("llama", 4096, 14336, 32, 32, 8, 128256),
    "qwen3_30b_a3b": decoder(
        "qwen3_moe", 2048, 6144, 12, 32, 4, 151936,
        head_dim=128, moe_intermediate_size=768, num_experts=128, num_experts_per_tok=8, norm_topk_prob=True,
    ),
    "gpt_oss_20b": decoder("gpt_oss", 2880, 2880, 6, 64, 8, 201088, num_local_experts=32, num_experts_per_tok=4),
    "qwen3.5_2b": decoder(
        "qwen3_5_text", 2048, 6144, 24, 8, 2, 248320, head_dim=256, linear_num_value_heads=16, tie_word_embeddings=True
    ),
}  # fmt: skip
CONTENDERS = {
    "eager": lambda model, weights: model.generate,
    "static": lambda model, weights: partial(copy.copy(model).generate, cache_implementation="static"),
    "tilewright": lambda model, weights: tw.accelerate(copy.copy(model), weights=weights).generate,
}


def seconds(work, repeats=1):
    samples = []
    for _ in range(repeats):
        torch.cuda.synchronize()
        start = time.perf_counter()
        work()
        torch.cuda.synchronize()
        samples.append(time.perf_counter() - start)
    return statistics.median(samples)


def random_model(architecture, layers, dtype):
    torch.manual_seed(0)
    config = architecture(**({"num_hidden_layers": layers} if layers else {}))
    with torch.device("cuda"):
        model = AutoModelForCausalLM.from_config(config, dtype=dtype)
    model.generation_config.eos_token_id = None
    return model.eval()


def logits_in_pytorch(model, tokens):
    return type(model).forward(model, tokens, use_cache=False).logits.float()


def relative_error(found, exact):
    return float((found - exact).norm() / exact.norm())


def time_generation(model, weights):
    prompt, long_prompt = (torch.randint(3, 32000, (1, length), device="cuda") for length in (PROMPT, LONG_PROMPT))
    tw.accelerate(model, weights=weights)
    held = torch.cuda.memory_allocated()

    def run(tokens, count, repeats=1):
        return seconds(lambda: model.generate(tokens, max_new_tokens=count), repeats)

    print(f"{weights or model.dtype}: the first call takes {run(prompt, 3):.1f} s", flush=True)
    with yardstick.alone():
        run(prompt, 3, repeats=2)
        whole, first, long_first = run(prompt, REPLY, 2), run(prompt, 1, 3), run(long_prompt, 1, 7)
    print(f"  {REPLY / whole:.1f} tokens/s; {1e3 * (whole - first) / (REPLY - 1):.3f} ms a step after the first")
    print(f"  first token in {1e3 * first:.1f} ms, and in {1e3 * long_first:.1f} ms after {LONG_PROMPT}")
    print(f"  weights {held / 1e9:.2f} GB, cache and arena {(torch.cuda.memory_allocated() - held) / 1e9:.2f} GB")
    with yardstick.alone():
        reply = model.generate(prompt, max_new_tokens=32, return_dict_in_generate=True, output_logits=True)
        eager = logits_in_pytorch(model, reply.sequences[:, :-1])[0, PROMPT - 1 :]
        exact = logits_in_pytorch(model.float(), reply.sequences[:, :-1])[0, PROMPT - 1 :]
    ours = relative_error(torch.cat(reply.logits), exact)
    print(
        f"  error of the logits against float32: {ours:.2e}, and eager's {relative_error(eager, exact):.2e}", flush=True
    )


def bytes_per_step(model, batch):
    """The weights that a step uses, if tokens choose experts evenly, and the cache halfway through the reply."""
    config, total = model.config, 0.0
    for name, weight in model.named_parameters():
        share = 1.0
        if ".experts." in name:
            share = 1 - (1 - config.num_experts_per_tok / len(weight)) ** batch
        elif "embed_tokens" in name and not config.tie_word_embeddings:
            share = 0.0
        total += share * weight.nbytes
    length = SHORT_PROMPT + SHORT_REPLY // 2
    for kind in getattr(config, "layer_types", None) or ["full_attention"] * config.num_hidden_layers:
        if kind == "linear_attention":  # A float32 state is read and written.
            state = config.linear_num_value_heads * config.linear_key_head_dim * config.linear_value_head_dim
            total += batch * 8 * state
        else:
            seen = min(length, config.sliding_window) if kind == "sliding_attention" else length
            total += batch * 4 * seen * config.num_key_value_heads * config.head_dim
    return total


def time_reply(generate, batch, long_prompts):
    """A step is the time of a whole reply, less that of its first token, over the number of the others."""

    def reply(length, count):
        prompt = torch.randint(3, 32000, (batch, length), device="cuda")
        return partial(generate, prompt, attention_mask=torch.ones_like(prompt), max_new_tokens=count)

    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        first_call = seconds(reply(SHORT_PROMPT, SHORT_REPLY))
    fallbacks = sorted({str(each.message)[:200] for each in caught if "in PyTorch" in str(each.message)})
    with yardstick.alone():
        # A slow first token would flatter the step, so it gets more samples.
        first, whole = seconds(reply(SHORT_PROMPT, 1), 9), seconds(reply(SHORT_PROMPT, SHORT_REPLY), 3)
    found = {"step_ms": round(1e3 * (whole - first) / (SHORT_REPLY - 1), 3), "first_token_ms": round(1e3 * first, 1)}
    for length in long_prompts:
        reply(length, 1)()
        with yardstick.alone():
            found[f"prompt_{length}_ms"] = round(1e3 * seconds(reply(length, 1), 7), 1)
    return found | {"first_call_s": round(first_call, 1), "fallbacks": fallbacks}


def time_steps(args, weights):
    """The limit is that of bfloat16 weights, so a share of it can pass 100% with quantised ones."""
    model, gpu = random_model(MODELS[args.name], args.layers, torch.bfloat16), torch.cuda.get_device_name().split()[1]
    limits = {batch: 1e3 * bytes_per_step(model, batch) / BANDWIDTH[gpu] for batch in args.batches}
    for contender in sorted(args.contenders):  # Ours comes last, since it quantises the layers that all share.
        generate = partial(CONTENDERS[contender](model, weights), do_sample=args.sample)
        for batch, limit in limits.items():
            found = time_reply(generate, batch, args.prompts if batch == 1 else ())
            row = {"workload": args.name, "gpu": gpu, "weights": weights, "contender": contender, "batch": batch}
            row |= {"limit_ms": round(limit, 3), "share": round(limit / found["step_ms"], 3), **found}
            print(line := json.dumps(row | {"memory_gb": round(torch.cuda.memory_allocated() / 1e9, 2)}), flush=True)
            if args.json:
                with args.json.open("a") as out:
                    print(line, file=out)


class Prompt(torch.nn.Module):
    """The logits after a prompt, with no cache. Under a capture, the model's own forward would spell out its mask."""

    def __init__(self, model):
        super().__init__()
        self.body, self.head = model.model, model.lm_head

    def forward(self, tokens):
        x = self.body.embed_tokens(tokens)
        angles = self.body.rotary_emb(x, torch.arange(tokens.shape[1], device=tokens.device)[None])
        for layer in self.body.layers:
            x = layer(x, position_embeddings=angles)
        return self.head(self.body.norm(x[:, -1:]))


def race_prefill(model):
    """Inductor compiles layer by layer, so that the layers share a graph."""
    inputs, prompt = (torch.randint(3, 32000, (1, LONG_PROMPT), device="cuda"),), Prompt(model)
    eager, compiled = model(*inputs, use_cache=False, logits_to_keep=1).logits.float(), copy.deepcopy(prompt)
    for layer in compiled.body.layers:
        layer.compile(dynamic=False)
    runners = {"Inductor": compiled, "Tilewright": tw.compile_model(prompt, inputs)}
    entries = {name: yardstick.Entry(runner, inputs, time.perf_counter()) for name, runner in runners.items()}
    with yardstick.alone():
        for name, found in yardstick.measure(entries, eager, rounds=3).items():
            called = seconds(lambda name=name: entries[name].runner(*inputs), 5)
            times = f"{found['us'] / 1e3:.1f} ms in a CUDA graph, {1e3 * called:.1f} ms as a call"
            print(f"{name}, {LONG_PROMPT} tokens: {times}; {found['error']} from eager", flush=True)


def measure_quality(name):
    """On the first 4096 tokens of the language reference that comes with Python, in PyTorch and float32."""
    text = "\n".join(topic for _, topic in sorted(pydoc_data.topics.topics.items()))[:40000]
    tokens = torch.tensor(AutoTokenizer.from_pretrained(name)(text, verbose=False).input_ids[:4096]).view(8, 512)
    exact = None
    for weights in (None, "int8", "fp8", "int4"):
        model = tw.accelerate(AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32), weights=weights)
        found = torch.cat([logits_in_pytorch(model, row[None])[0, :-1].log_softmax(-1) for row in tokens])
        exact = found if exact is None else exact
        perplexity = (-found.gather(1, tokens[:, 1:].reshape(-1, 1)).mean()).exp()
        divergence = (exact.exp() * (exact - found)).sum(1).mean()
        agreement = (found.argmax(1) == exact.argmax(1)).float().mean()
        print(f"{weights or 'float32'}: perplexity {perplexity:.2f}, KL {divergence:.4f}, same choice {agreement:.1%}")


@torch.no_grad()
def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("what", choices=("steps", "speed", "prefill", "quality"))
    parser.add_argument("name", nargs="?", choices=MODELS, default="llama_1b")
    parser.add_argument("--weights", nargs="+", default=["none"], help="none, or a `weights=` of tw.accelerate")
    parser.add_argument("--batches", nargs="+", type=int, default=[1, 64])
    parser.add_argument("--with", dest="contenders", nargs="+", choices=CONTENDERS, default=["tilewright"])
    parser.add_argument("--prompts", nargs="+", type=int, default=[], help="lengths of further prompts, for one row")
    parser.add_argument("--sample", action="store_true", help="sample with transformers' defaults")
    parser.add_argument("--layers", type=int)
    parser.add_argument("--json", type=Path, help="append each result to this file, as a line")
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    args = parser.parse_args()
    warnings.filterwarnings("error", ".*runs in PyTorch")
    if args.what == "quality":
        return measure_quality(args.model)
    if args.what == "prefill":
        return race_prefill(random_model(LlamaConfig, args.layers, torch.float16))
    for weights in (None if each == "none" else each for each in args.weights):
        if args.what == "steps":
            time_steps(args, weights)
        else:
            time_generation(random_model(LlamaConfig, args.layers, torch.float16), weights)
        gc.collect()  # An accelerated model refers to itself, and would count towards the next one's memory.


if __name__ == "__main__":
    main()
