"""Fine-tunes a language model with a LoRA: python examples/finetune.py HuggingFaceTB/SmolLM2-135M-Instruct notes.txt

It is an ordinary run of transformers' `Trainer`, but for the one call of `tw.accelerate`. It needs `peft`.
"""

import argparse
import sys
from pathlib import Path

import torch
from peft import LoraConfig, get_peft_model
from transformers import AutoModelForCausalLM, AutoTokenizer, Trainer, TrainingArguments, set_seed

import tilewright as tw


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("model", help="a name on the Hugging Face Hub, or a folder")
    parser.add_argument("text", type=Path, help="a file of text to learn")
    parser.add_argument("--output", default="adapter", help="the folder that the LoRA is saved to")
    parser.add_argument("--steps", type=int, default=50)
    parser.add_argument("--batch", type=int, default=4)
    parser.add_argument("--length", type=int, default=128, help="of each sample, in tokens")
    parser.add_argument("--eager", action="store_true", help="leaves the model to PyTorch, for comparison")
    args = parser.parse_args()

    set_seed(0)
    try:
        tokens = AutoTokenizer.from_pretrained(args.model)(args.text.read_text(encoding="utf-8-sig"))["input_ids"]
        model = AutoModelForCausalLM.from_pretrained(args.model, dtype=torch.float32)
    except (OSError, ValueError) as error:
        sys.exit(f"cannot load {args.model} and {args.text}: {error}")
    pieces = [tokens[end - args.length : end] for end in range(args.length, len(tokens) + 1, args.length)]
    if not pieces:
        sys.exit(f"{args.text} has {len(tokens)} tokens, and a sample needs {args.length}")

    model.config.use_cache = False
    model = get_peft_model(model, LoraConfig(task_type="CAUSAL_LM", r=16, target_modules="all-linear"))
    if not args.eager:
        tw.accelerate(model)
    options = TrainingArguments(
        args.output,
        max_steps=args.steps,
        per_device_train_batch_size=args.batch,
        learning_rate=1e-3,
        bf16=torch.cuda.is_available(),
        logging_steps=5,
        save_strategy="no",
        report_to="none",
    )
    Trainer(model, options, train_dataset=[{"input_ids": each, "labels": each} for each in pieces]).train()
    model.save_pretrained(args.output)


if __name__ == "__main__":
    main()
