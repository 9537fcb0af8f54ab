"""What lies under released/ was written by earlier releases, and never changes."""

import shutil
from pathlib import Path

import numpy as np
import pytest
from helpers import REPO, rows
from PIL import Image

from compressai_runner import load_config, report, run_config
from compressai_runner.cli import main


def test_a_run_of_format_1_goes_on_as_its_own_release_continued_it(capsys):
    shutil.copytree(REPO / "tests/released/run-1", "runs/v1")
    runner = run_config(load_config(Path("runs/v1/config.yaml"), ["steps=16"]))
    losses = [row["loss"] for row in rows("runs/v1", per="step")]
    assert len(losses) == 16 and losses[12:] == pytest.approx(
        [120.307, 147.78, 190.03, 155.596], rel=2e-3
    )
    assert runner.optimizers["net"].param_groups[0]["updates"] == 15
    assert "stays" not in capsys.readouterr().err


def test_a_bundle_of_format_1_decodes_a_file_of_format_2_as_its_own_release_did():
    """The model is factorised, so that its tables are frozen and any machine can decode."""
    folder = REPO / "tests/released/codec-1"
    assert main(["decode", str(folder / "codec.bundle"), str(folder / "photo.bin"), "now.png"]) == 0
    now, then = (np.asarray(Image.open(file), int) for file in ("now.png", folder / "decoded.png"))
    assert then.std() > 10 and np.abs(now - then).max() <= 1


def test_a_result_of_format_1_is_reported_with_its_points():
    report(REPO / "tests/released/result-1.json", None, "report", crops=False)
    (table,) = Path("report/tables").glob("*points.md")
    assert all(bpp in table.read_text() for bpp in ("1.5657", "1.9543", "2.3276", "3.1378"))
