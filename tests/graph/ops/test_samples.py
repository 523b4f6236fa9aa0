"""PyTorch's samples give PyTorch's answers, and the manual says which of them it computes itself."""

import json
import re
import subprocess
import sys
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[3]
MANUAL = (ROOT / "docs/models.md").read_text(encoding="utf-8")


def listed(row):
    return re.findall(r"`(\w+)`", re.search(rf"^\| {row} \|.*", MANUAL, re.MULTILINE)[0])


def results(*options):
    command = [sys.executable, "-m", "tests.graph.ops.samples", *options]
    found = subprocess.run(command, cwd=ROOT, capture_output=True, text=True, check=False)
    assert found.returncode == 0, found.stderr
    return [json.loads(line) for line in found.stdout.splitlines()]


@pytest.mark.parametrize(
    "options",
    ["--every 40 --samples 2", pytest.param("--dtypes float32 float16 int64", marks=pytest.mark.slow)],
    ids=["a slice", "all"],
)
def test_nothing_is_wrong_and_the_manual_lists_each_fallback(options):
    found, allowed = results(*options.split()), {*listed("Always"), *listed("With some arguments")}
    assert not [each for each in found if each["status"] == "wrong"]
    assert not [each for each in found if each["status"] == "fallback" and not allowed & {*each["name"].split(".")}]
    assert sum(each["status"] == "native" for each in found) > 0.8 * len(found)


@pytest.mark.slow
def test_what_the_manual_lists_does_run_in_pytorch():
    """In torch 2.11, `quantile` branches on its argument's values, and so is refused."""
    found = {each["status"] for each in results("--samples", "2", "--only", *listed("Always"))}
    assert found - {"refused"} == {"fallback"}
