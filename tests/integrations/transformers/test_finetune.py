import runpy
import sys
from pathlib import Path

import pytest
import tokenizers
import torch
import transformers
from safetensors.torch import load_file

from tilewright.graph.training.halves import Half

EXAMPLE = Path(__file__).parents[3] / "examples" / "finetune.py"


@pytest.mark.slow
@pytest.mark.filterwarnings("error:.*runs in PyTorch")
def test_the_example_learns_the_adapter_that_pytorch_does(tmp_path, monkeypatch):
    words = tokenizers.Tokenizer(tokenizers.models.WordLevel({f"w{k}": k for k in range(97)}, unk_token="w0"))
    words.pre_tokenizer = tokenizers.pre_tokenizers.Whitespace()
    transformers.PreTrainedTokenizerFast(tokenizer_object=words).save_pretrained(tmp_path)
    sizes = {"hidden_size": 32, "intermediate_size": 48, "num_attention_heads": 4, "num_key_value_heads": 2}
    config = transformers.LlamaConfig(**sizes, vocab_size=97, num_hidden_layers=2)
    transformers.LlamaForCausalLM(config).save_pretrained(tmp_path)
    (text := tmp_path / "text.txt").write_text("\r\n".join(f"w{k * k % 97}" for k in range(200)), encoding="utf-8-sig")
    calls, call = [], Half.__call__
    monkeypatch.setattr(Half, "__call__", lambda *args: calls.append(1) or call(*args))
    for name, *options in (("ours",), ("eager", "--eager")):
        given = tmp_path, text, "--steps", 3, "--length", 12, "--output", tmp_path / name, *options
        monkeypatch.setattr(sys, "argv", ["finetune.py", *map(str, given)])
        runpy.run_path(str(EXAMPLE), run_name="__main__")
    assert len(calls) >= 6
    ours, eager = (load_file(tmp_path / name / "adapter_model.safetensors") for name in ("ours", "eager"))
    difference, change = (
        sum(x[key].square().sum() for key in ours if "lora_B" in key)
        for x in ({k: ours[k] - eager[k] for k in ours}, eager)
    )
    assert difference < (0.1 if torch.cuda.is_available() else 1e-4) * change


@pytest.mark.slow
@pytest.mark.filterwarnings("error:.*runs in PyTorch")
def test_a_pretrained_model_follows_pytorchs_loss_curve(tmp_path, monkeypatch):
    losses = []
    monkeypatch.setattr(transformers.Trainer, "log", lambda _, logs, *__: losses.extend([logs.get("loss")]))
    for options in ((), ("--eager",)):
        given = "HuggingFaceTB/SmolLM2-135M-Instruct", __file__, "--batch", 1, "--length", 32, "--output", tmp_path
        monkeypatch.setattr(sys, "argv", ["finetune.py", *map(str, given), *options])
        runpy.run_path(str(EXAMPLE), run_name="__main__")
    ours, eager = torch.tensor([each for each in losses if each is not None]).view(2, 10)
    assert eager[-1] < eager[0] - 0.5
    torch.testing.assert_close(ours, eager, rtol=0.05 if torch.cuda.is_available() else 2e-3, atol=0)
