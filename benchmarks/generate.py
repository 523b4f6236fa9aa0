"""Times generate() on transformers' 7B Llama with random weights, or measures what quantising costs a trained model.

python benchmarks/generate.py speed [--weights float16 int8 int4]     needs a GPU with 32 GB
python benchmarks/generate.py batches [--weights ...] [--batches 4 16]
python benchmarks/generate.py prefill                                 beside Inductor
python benchmarks/generate.py quality [--model NAME]
"""

import argparse
import copy
import gc
import pydoc_data.topics
import statistics
import time
import warnings
from functools import partial

import torch
import yardstick
from transformers import AutoModelForCausalLM, AutoTokenizer, LlamaConfig

import tilewright as tw

PROMPT, REPLY, LONG_PROMPT = 512, 256, 2048
SHORT_PROMPT, SHORT_REPLY = 128, 64


def seconds(work, repeats=1):
    samples = []
    for _ in range(repeats):
        torch.cuda.synchronize()
        start = time.perf_counter()
        work()
        torch.cuda.synchronize()
        samples.append(time.perf_counter() - start)
    return statistics.median(samples)


def random_llama(layers):
    torch.manual_seed(0)
    with torch.device("cuda"):
        model = AutoModelForCausalLM.from_config(LlamaConfig(num_hidden_layers=layers), dtype=torch.float16)
    model.generation_config.eos_token_id = None
    return model.eval()


def logits_in_pytorch(model, tokens):
    return type(model).forward(model, tokens, use_cache=False).logits.float()


def relative_error(found, exact):
    return float((found - exact).norm() / exact.norm())


def time_generation(model, weights):
    prompt, long_prompt = (torch.randint(3, 32000, (1, length), device="cuda") for length in (PROMPT, LONG_PROMPT))
    tw.accelerate(model, weights=None if weights == "float16" else weights)
    held = torch.cuda.memory_allocated()

    def run(tokens, count, repeats=1):
        return seconds(lambda: model.generate(tokens, max_new_tokens=count), repeats)

    print(f"{weights}: the first call takes {run(prompt, 3):.1f} s", flush=True)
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


def time_batches(model, weights, batches):
    tw.accelerate(model, weights=None if weights == "float16" else weights)
    for batch in batches:
        prompts = torch.randint(3, 32000, (batch, SHORT_PROMPT), device="cuda")
        work = [partial(model.generate, prompts, max_new_tokens=count) for count in (1, SHORT_REPLY)]
        work[1]()
        with yardstick.alone():
            first, whole = (seconds(each, 3) for each in work)
        print(f"{weights}, {batch} sequences: {1e3 * (whole - first) / (SHORT_REPLY - 1):.2f} ms a step", flush=True)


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
    for weights in (None, "int8", "int4"):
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
    parser.add_argument("what", choices=("speed", "batches", "prefill", "quality"))
    parser.add_argument("--weights", nargs="*", choices=("float16", "int8", "int4"), default=["float16"])
    parser.add_argument("--batches", nargs="*", type=int, default=[4, 16])
    parser.add_argument("--layers", type=int, default=32)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    args = parser.parse_args()
    warnings.filterwarnings("error", ".*runs in PyTorch")
    if args.what == "quality":
        return measure_quality(args.model)
    if args.what == "prefill":
        return race_prefill(random_llama(args.layers))
    for weights in args.weights:
        if args.what == "batches":
            time_batches(random_llama(args.layers), weights, args.batches)
        else:
            time_generation(random_llama(args.layers), weights)
        gc.collect()  # An accelerated model refers to itself, and would count towards the next one's memory.


if __name__ == "__main__":
    main()
