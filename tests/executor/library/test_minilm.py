"""The example in C embeds sentences with pretrained MiniLM, from a .pt2 file, and gets the Python engine's bits."""

import runpy
import shutil
import subprocess
from contextlib import chdir
from pathlib import Path

import pytest
import torch

import tilewright as tw
from tests.executor.library.sanitizers import stress
from tilewright.cli.main import compile_export
from tilewright.compiler.targets import TARGET_VARIABLE

pytest.importorskip("transformers")
EXAMPLE = Path(__file__).parents[3] / "examples" / "c_embeddings"


def embedded(folder, batches):
    text = "\n\n".join("\n".join(" ".join(map(str, sentence)) for sentence in batch) for batch in batches)
    result = subprocess.run(["./embed"], cwd=folder, input=text, capture_output=True, text=True, check=True, env={})
    rows = torch.tensor([[*map(float, line.split())] for line in result.stdout.splitlines()])
    return rows.split([*map(len, batches)])


def padded(batch):
    ids = torch.nn.utils.rnn.pad_sequence([*map(torch.tensor, batch)], batch_first=True)
    return ids, (ids > 0).long()


def test_a_c_program_embeds_as_the_engine_does_and_is_clean_under_sanitizers(tmp_path, monkeypatch):
    """It is one test, since each worker would otherwise build the library for itself."""
    folder = shutil.copytree(EXAMPLE, tmp_path / "example", ignore=shutil.ignore_patterns("minilm*", "embed"))
    monkeypatch.setenv(TARGET_VARIABLE, "cpu")
    with chdir(folder):
        model = runpy.run_path("export.py", run_name="__main__")["Embedder"]().eval()
        compile_export(Path("minilm.pt2"), library=Path("minilm"), output=Path("engine"))
    subprocess.run(["make", "-s", "embed"], cwd=folder, check=True)
    linked = subprocess.run(["ldd", "embed"], cwd=folder, capture_output=True, text=True, check=True).stdout
    names = {Path(line.split()[0]).name.split(".")[0] for line in linked.splitlines()}
    assert {x for x in names if x.startswith("lib")} - {"libm", "libdl", "libpthread"} == {"libminilm", "libc"}

    sentences = [[*map(int, line.split())] for line in (EXAMPLE / "sentences.txt").read_text().splitlines()]
    lengths = [2], [37], [5, 5], [9, 64, 3, 65, 20], [256, 130], [4] * 64
    batches = [sentences, *([torch.randint(1, 30522, (n,)).tolist() for n in each] for each in lengths)]
    engine, found = tw.load_engine(folder / "engine"), embedded(folder, batches)
    for batch, embeddings in zip(batches, found, strict=True):
        assert torch.equal(embeddings, engine(*padded(batch))["embeddings"])
    with torch.no_grad():
        torch.testing.assert_close(found[0], model(*padded(sentences))["embeddings"], atol=1e-5, rtol=0)
    cat, kitten, rates = found[0]
    assert cat @ kitten > 0.5 > cat @ rates

    for sanitizer in ("address", "thread"):
        stress(folder / "minilm", tmp_path, sanitizer, tensor_rounds=200, file_rounds=0)
