"""Chats with a language model: python examples/chat.py HuggingFaceTB/SmolLM2-135M-Instruct

The model is a name on the Hugging Face Hub, or a folder. One that has no chat template continues each line instead.
"""

import argparse
import sys
import time

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer, TextStreamer

import tilewright as tw


class TimedStreamer(TextStreamer):
    """Notes when the prompt and each token arrive."""

    def __init__(self, tokenizer):
        super().__init__(tokenizer, skip_prompt=True, skip_special_tokens=True)
        self.times = []

    def put(self, value):
        self.times.append(time.perf_counter())
        super().put(value)

    def summary(self):
        asked, first, *rest = self.times
        rate = f", then {len(rest) / (rest[-1] - first):.1f} tokens/s" if rest else ""
        return f"[{len(rest) + 1} tokens: the first after {first - asked:.2f} s{rate}]"


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("model")
    parser.add_argument("--weights", choices=("fp8", "int8", "int4"))
    parser.add_argument("--max-new-tokens", type=int, default=256)
    parser.add_argument("--temperature", type=float, default=0.0, help="0 always takes the likeliest token")
    args = parser.parse_args()

    device, dtype = ("cuda", "auto") if torch.cuda.is_available() else ("cpu", torch.float32)
    try:
        tokenizer = AutoTokenizer.from_pretrained(args.model)
        model = tw.from_pretrained(AutoModelForCausalLM, args.model, dtype=dtype)
        # Quantising first means that the GPU never has to hold the full weights.
        model = tw.accelerate(model, weights=args.weights).to(device)
    except (OSError, ValueError, tw.TilewrightError) as error:
        sys.exit(f"cannot load {args.model}: {error}")
    sampling = {"do_sample": True, "temperature": args.temperature} if args.temperature else {"do_sample": False}

    print("Type a message, or Ctrl-D to leave. The first reply waits for the compiler.")
    messages = []
    for line in filter(None, map(str.strip, sys.stdin)):
        messages.append({"role": "user", "content": line})
        if tokenizer.chat_template:
            inputs = tokenizer.apply_chat_template(messages, add_generation_prompt=True, return_tensors="pt")
        else:
            inputs = tokenizer(line, return_tensors="pt", return_token_type_ids=False)
        streamer = TimedStreamer(tokenizer)
        text = model.generate(**inputs.to(device), max_new_tokens=args.max_new_tokens, streamer=streamer, **sampling)
        reply = tokenizer.decode(text[0, inputs["input_ids"].shape[1] :], skip_special_tokens=True)
        messages.append({"role": "assistant", "content": reply})
        print(streamer.summary(), flush=True)


if __name__ == "__main__":
    main()
