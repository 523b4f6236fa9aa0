"""The examples are right on every target, and at full size compile for Hopper with no spill or serialised wgmma."""

import runpy
from pathlib import Path

import pytest

EXAMPLES = Path(__file__).parents[1] / "examples"
# The examples that run whole models have tests of their own.
NAMES = sorted(path.stem for path in EXAMPLES.glob("*.py") if "\ndef make(" in path.read_text(encoding="utf-8"))
# The simulator is slow to build, so only these also run on it as an older chip: the rest have nothing new for mma.sync.
ON_OLDER_CHIPS = {"attention", "gated", "gemm", "gemm_fp8", "gemm_int4", "gemm_sparse", "gemm_specialised", "rms_norm"}


@pytest.fixture(autouse=True)
def beside_the_examples(monkeypatch):
    monkeypatch.syspath_prepend(EXAMPLES)


def load(name):
    return runpy.run_path(str(EXAMPLES / f"{name}.py"))


@pytest.mark.parametrize("name", NAMES)
def test_an_example_matches_pytorch(name, target, device):
    if target == "sim -arch=sm_80" and name not in ON_OLDER_CHIPS:
        pytest.skip("other examples cover this path")
    example = load(name)
    sizes = example["FULL" if device == "cuda" else "SMALL"]
    example["check"](example["make"].with_options(target=target)(**sizes), device, **sizes)


@pytest.mark.parametrize("name", NAMES)
def test_an_example_compiles_for_hopper_with_no_spill_or_serialised_wgmma(name):
    example = load(name)
    report = example["make"].with_options(target="cuda -arch=sm_90a")(**example["FULL"]).report()
    assert (report.spill_bytes, report.stack_bytes, report.serialised) == (0, 0, ()), report
    # A remark is a missed fast path. Only a result's store may miss one.
    assert all("is not stored by TMA" in remark.message for remark in report.remarks), report
    if "T.gemm" in (EXAMPLES / f"{name}.py").read_text(encoding="utf-8"):
        instructions = " ".join(report.instructions)
        assert "wgmma" in instructions and "TMA load" in instructions, report


@pytest.mark.parametrize("name", NAMES)
def test_an_example_runs_as_a_script(name, capsys):
    runpy.run_path(str(EXAMPLES / f"{name}.py"), run_name="__main__")
    assert "matches PyTorch" in capsys.readouterr().out
