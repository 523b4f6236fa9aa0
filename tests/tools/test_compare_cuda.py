"""The comparison of generated CUDA overlooks names when asked to, and nothing else."""

import json
import os
import runpy
import subprocess
import sys
from pathlib import Path

import pytest

TOOLS = Path(__file__).parents[2] / "tools"
TOOL = runpy.run_path(str(TOOLS / "compare_cuda.py"))
SOURCE = """TW_KERNEL(128, 1)
scale(const f16* x, f16* y, int n) {
  const int row = tw::block_index();  // A comment.
  for (int i = 0; i < n; ++i) {
    y[row * n + i] = tw::exp(x[i * row]);
  }
  for (int i = 0; i < 4; ++i) {
    y[i] = x[n];
  }
}
"""


def differences(source, launches=((0, [7]),), ignore_names=True):
    old, new = TOOL["Case"]([SOURCE], [(0, [7])]), TOOL["Case"]([source], list(launches))
    return [summary for summary, _ in TOOL["differences"](old, new, ignore_names=ignore_names)]


def test_names_and_comments_are_ignored_only_on_request():
    renamed = SOURCE.replace("row", "m").replace("A comment", "Another")
    renamed = renamed.replace("i = 0; i < 4; ++i", "j = 0; j < 4; ++j").replace("y[i]", "y[j]")
    assert differences(renamed.replace("scale", "gain")) == []
    assert differences(renamed, ignore_names=False) == ["scale#0 changed"]


@pytest.mark.parametrize(
    ("old", "new"),
    [("tw::exp", "tw::log"), ("f16", "bf16"), ("i < 4", "i < 5"), ("x[n]", "x[row]"), ("y[i] = x", "x[i] = y")],
)
def test_any_other_change_is_seen(old, new):
    assert differences(SOURCE.replace(old, new)) == ["scale#0 changed"]


@pytest.mark.parametrize("launches", [[(0, [8])], [(0, [7]), (0, [7])]])
def test_other_launches_of_the_same_kernels_are_seen(launches):
    assert differences(SOURCE, launches) == [f"the launches differ: 1 before, {len(launches)} after"]


@pytest.mark.slow
def test_a_models_kernels_and_launches_are_dumped_without_a_gpu(tmp_path):
    command = [sys.executable, TOOLS / "dump_cuda.py", tmp_path, "ops/gemm_4096"]
    subprocess.run(command, check=True, env=os.environ | {"TILEWRIGHT_TARGET": "sim"})
    found = json.loads((tmp_path / "ops" / "gemm_4096.json").read_bytes())
    assert found["launches"] == [[0, []]] and "wgmma" in found["kernels"][0]
