import io
import re
import runpy
import sys
from pathlib import Path

import pytest
import tokenizers
import transformers

EXAMPLE = Path(__file__).parents[3] / "examples" / "chat.py"


def run(monkeypatch, *arguments, typed=""):
    monkeypatch.setattr(sys, "argv", ["chat.py", *map(str, arguments)])
    monkeypatch.setattr(sys, "stdin", io.StringIO(typed))
    runpy.run_path(str(EXAMPLE), run_name="__main__")


@pytest.mark.filterwarnings("error:.*runs in PyTorch")
def test_the_example_streams_replies_from_a_folder(tmp_path, monkeypatch, capsys):
    words = tokenizers.Tokenizer(tokenizers.models.WordLevel({f"w{k}": k for k in range(97)}, unk_token="w0"))
    words.pre_tokenizer = tokenizers.pre_tokenizers.Whitespace()
    template = "{% for message in messages %}{{ message.content }} {% endfor %}"
    transformers.PreTrainedTokenizerFast(tokenizer_object=words, chat_template=template).save_pretrained(tmp_path)
    sizes = {"hidden_size": 32, "intermediate_size": 48, "num_attention_heads": 4, "num_key_value_heads": 2}
    config = transformers.LlamaConfig(
        **sizes, vocab_size=97, num_hidden_layers=2, max_position_embeddings=128, eos_token_id=None
    )
    transformers.LlamaForCausalLM(config).save_pretrained(tmp_path)
    run(monkeypatch, tmp_path, "--max-new-tokens", 4, typed="w5 w6\r\n\nw7\n")
    assert len(re.findall(r"(?:w\d+\s+){4}\[4 tokens: .* tokens/s\]", capsys.readouterr().out)) == 2


def test_a_folder_without_a_model_is_explained(tmp_path, monkeypatch):
    with pytest.raises(SystemExit, match="cannot load"):
        run(monkeypatch, tmp_path)
