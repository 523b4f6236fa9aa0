import runpy
import sys
from pathlib import Path

import numpy as np
import pytest
import torch
from PIL import Image

from tests.integrations.diffusers import tiny_transformers
from tests.integrations.diffusers.tiny_pipelines import pipeline

pytestmark = pytest.mark.usefixtures("exact_inference")

EXAMPLE = str(Path(__file__).parents[3] / "examples" / "diffusion.py")


@pytest.fixture
def run(monkeypatch, tmp_path):
    def run(*arguments):
        monkeypatch.chdir(tmp_path)
        monkeypatch.setattr(sys, "argv", [EXAMPLE, *arguments])
        runpy.run_path(EXAMPLE, run_name="__main__")

    return run


@pytest.mark.slow
def test_the_example_loads_a_folder_and_writes_the_picture_that_eager_draws(run, tmp_path, capsys):
    pipe = pipeline("sd15")
    pipe.save_pretrained(tmp_path / "modèle 1")
    run("modèle 1", "a cat", "--width", "24", "--height", "40", "--steps", "2")
    assert "2/2" in capsys.readouterr().err
    want = pipe("a cat", 40, 24, 2, generator=torch.Generator().manual_seed(0)).images[0]
    with Image.open(tmp_path / "image.png") as got:
        assert (got.format, got.size) == ("PNG", (24, 40))
        if not torch.cuda.is_available():  # There the example draws its noise in bfloat16.
            assert np.abs(np.asarray(got, int) - np.asarray(want, int)).max() <= 1


@pytest.mark.slow
def test_the_example_writes_a_video(run, tmp_path, capsys):
    tiny_transformers.pipeline("wan")[0].save_pretrained(tmp_path / "wan")
    arguments = "wan", "a cat", "--width", "16", "--height", "48", "--frames", "7", "--steps", "2", "--output"
    with pytest.raises(SystemExit):
        run(*arguments, "a.png")
    assert "must end in" in capsys.readouterr().err
    run(*arguments, "a.gif")
    with Image.open(tmp_path / "a.gif") as got:
        assert (got.size, got.n_frames) == ((16, 48), 7)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [([], "cannot load"), (["--width", "0"], "not positive"), (["--output", "missing/a.png"], "no folder")],
)
def test_the_example_refuses_bad_arguments(run, tmp_path, capsys, arguments, message):
    with pytest.raises(SystemExit):
        run(str(tmp_path), "a cat", *arguments)
    assert message in capsys.readouterr().err
