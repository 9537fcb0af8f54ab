"""What lies under released/ was written by earlier releases, and never changes."""

import json
import shutil
from pathlib import Path

import numpy as np
import pytest
from helpers import REPO, rows
from PIL import Image

from compressai_runner import (
    evaluate,
    list_runs,
    load_config,
    report,
    run_config,
    run_sweep,
)
from compressai_runner.cli import main


@pytest.mark.slow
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


def test_a_bundle_of_format_2_runs_its_code_and_decodes_a_file_with_a_padding_note(forget):
    folder = REPO / "tests/released/codec-2"
    files = [str(folder / name) for name in ("codec.bundle", "photo.bin")]
    assert main(["decode", *files, "now.png", "--run-code"]) == 0
    now, then = (np.asarray(Image.open(file), int) for file in ("now.png", folder / "decoded.png"))
    assert then.std() > 10 and np.abs(now - then).max() <= 1


def test_a_file_of_format_3_from_another_machine_decodes_by_fronts_in_float64():
    folder = REPO / "tests/released/codec-3"
    assert main(["decode", str(folder / "codec.bundle"), str(folder / "photo.bin"), "now.png"]) == 0
    now, then = (np.asarray(Image.open(file), int) for file in ("now.png", folder / "decoded.png"))
    assert then.std() > 10 and np.abs(now - then).max() <= 1


def test_a_result_of_format_1_is_reported_with_its_points():
    report(REPO / "tests/released/result-1.json", None, "report", crops=False)
    (table,) = Path("report/tables").glob("*points.md")
    assert all(bpp in table.read_text() for bpp in ("1.5657", "1.9543", "2.3276", "3.1378"))


@pytest.fixture
def a75febd():
    """A working folder as that commit left it, but for logs, spare checkpoints and the page."""
    shutil.copytree(REPO / "tests/released/a75febd", ".", dirs_exist_ok=True)


def read(path):
    return json.loads(Path(path).read_text())


def test_a_run_of_a75febd_goes_on_as_its_own_release_continued_it(a75febd, capsys):
    reference = Path("stored/v2/eval/references/infer/jpeg.json").read_bytes()
    runner = run_config(load_config("stored/v2/config.yaml", ["steps=304", "log_every=1"]))
    losses = [row["loss"] for row in rows("stored/v2", per="step")]
    assert losses[-4:] == pytest.approx([21.1869, 27.0739, 8.99315, 5.07301], rel=2e-3)
    history = runner["rd_plot"].state_dict()["history"]["infer"]
    assert [point["step"] for point in history] == [150, 300, 304]
    assert Path("stored/v2/eval/references/infer/jpeg.json").read_bytes() == reference
    assert "left out" not in capsys.readouterr().err


def test_a_bundle_of_a75febd_decodes_its_file_and_gives_its_result_again(a75febd):
    assert main(["decode", "codec.bundle", "face.bin", "now.png"]) == 0
    now, then = (np.asarray(Image.open(file), int) for file in ("now.png", "decoded.png"))
    assert then.std() > 10 and np.abs(now - then).max() <= 1
    then, now = read("result.json"), evaluate("codec.bundle", "photos", "result.json")
    assert now.keys() == then.keys() and now["images"][0].keys() == then["images"][0].keys()
    assert now["data"]["fingerprint"] == then["data"]["fingerprint"]
    for key in ("bpp", "psnr-rgb"):
        assert now["results"][key] == pytest.approx(then["results"][key], abs=0.01)


def test_a_study_of_a75febd_is_reported_again_without_training_or_measuring(
    a75febd, started, capsys
):
    then = read("stored/study/results/infer/curve.json")
    (file,) = run_sweep("study.yaml")["infer"]
    assert not started and "Measuring" not in capsys.readouterr().out
    assert all(read(file)[key] == then[key] for key in ("results", "images", "protocol"))
    assert "0.0844" in Path("stored/study/report/infer/tables/photos-points.md").read_text()
    assert {run.status for run in list_runs("stored")} == {"finished"}
