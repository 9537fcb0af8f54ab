"""The folders under released/ were written by earlier releases, and never change."""

import shutil
from pathlib import Path

import pytest
from helpers import REPO, rows

from compressai_runner import load_config, run_config


def test_a_run_of_format_1_goes_on_as_its_own_release_continued_it(capsys):
    shutil.copytree(REPO / "tests/released/run-1", "runs/v1")
    runner = run_config(load_config(Path("runs/v1/config.yaml"), ["steps=16"]))
    losses = [row["loss"] for row in rows("runs/v1", per="step")]
    assert len(losses) == 16 and losses[12:] == pytest.approx(
        [120.307, 147.78, 190.03, 155.596], rel=2e-3
    )
    assert runner.optimizers["net"].param_groups[0]["updates"] == 15
    assert "stays" not in capsys.readouterr().err
