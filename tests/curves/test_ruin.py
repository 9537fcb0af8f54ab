import contextlib
import json
import math
import shutil
from pathlib import Path

import pytest
import torch
from helpers import REPO, record, rows

from compressai_runner import InputError, export
from compressai_runner.codecs.sources import open_source
from compressai_runner.curves.of_runs.curves import run_curves

pytestmark = pytest.mark.usefixtures("untried_exports")
LAST, BEST = Path("run/checkpoints/last.pt"), Path("run/checkpoints/best.pt")


def stored_run(metric, mode, best, last, **latest):
    """An earlier release's run, with these scores. `latest` is an epoch without validation."""
    shutil.copytree(REPO / "tests/released/a75febd/stored/v2", "run")
    shutil.copy(LAST, BEST)
    content = torch.load(LAST, weights_only=True)
    content["callbacks"]["best"] |= {"metric": metric, "mode": mode, "ranking": [(best, 150)]}
    scores = {"valid": {metric.partition(".")[2]: last}}
    content["counters"]["experiment_metrics"][2] = scores
    content["counters"]["epoch_metrics"] = latest or scores
    torch.save(content, LAST)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("metric", "mode", "best", "last", "is_ruined"),
    [
        ("valid.loss", "min", 14, 190_000, True),
        ("valid.loss", "min", 14, math.nan, True),
        ("valid.loss", "min", 14, 17, False),
        ("valid.loss", "min", -14, -12, False),
        ("valid.psnr", "max", 28, 6.9, True),
        ("valid.psnr", "max", 38, 30, True),
        ("valid.psnr", "max", 28, 27, False),
        ("valid.ms_ssim", "max", 0.98, 0.8, True),
        ("valid.ms_ssim", "max", 0.98, 0.975, False),
        ("valid.accuracy", "max", 0.9, 0.1, True),
        ("valid.accuracy", "max", 0.9, 0.8, False),
    ],
)
def test_only_a_far_worse_last_checkpoint_is_refused(metric, mode, best, last, is_ruined):
    stored_run(metric, mode, best, last)
    refusal = pytest.raises(InputError, match=f"step 150. To use that one, name {BEST}")
    with refusal if is_ruined else contextlib.nullcontext():
        open_source("run")


def test_no_run_starts_from_a_ruined_ones_folder(train):
    stored_run("valid.loss", "min", 14, 190_000)
    for key in ("init_from", "load_from"):
        with pytest.raises(InputError, match=f"{key}: .* far worse than best.pt"):
            train(f"{key}=run")


@pytest.mark.parametrize(
    ("last", "trained", "counts"),
    [
        ({}, {}, True),
        ({"loss": 900, "mse": 1.0}, {}, False),
        ({"loss": None, "mse": None}, {}, False),  # NaN
        ({"loss": 40, "mse": 0.045}, {}, False),
        ({"loss": 40, "mse": 0.045}, {"adversarial_loss": 0.7}, True),
        ({"loss": 900}, {}, True),  # a callback has raised lambda
    ],
)
def test_a_ruined_run_is_no_point_of_a_curve(last, trained, counts):
    shutil.copytree(REPO / "tests/released/a75febd/stored/v2", "run")
    later = {"step": 450, "epoch": 3}
    added = [rows("run", per="epoch", loader="train")[-1] | later | trained]
    added += [rows("run", loader="valid")[-1] | later | last]
    with Path("run/metrics.jsonl").open("a") as file:
        file.writelines(json.dumps(row) + "\n" for row in added)
    best = record("run")["best"] | {"step": 150}  # so that the result is not of the best weights
    Path("run/run.json").write_text(json.dumps(record("run") | {"best": best}))
    refusal = pytest.raises(InputError, match=r"run is left out: last\.pt is far worse")
    with contextlib.nullcontext() if counts else refusal:
        run_curves([Path("run")])


def test_a_named_file_is_taken_with_a_warning_by_the_last_epoch_that_was_scored(capsys):
    stored_run("valid.loss", "min", 14, 190_000, train={"loss": 1.0})
    export(LAST, "codec.bundle")
    assert "valid.loss is 190,000, and was 14 at" in capsys.readouterr().err
    export(BEST, "codec.bundle")
    assert "worse" not in capsys.readouterr().err


def test_weights_that_early_stopping_put_back_are_not_warned_of(capsys):
    stored_run("valid.loss", "min", 14, 190_000, _epoch_={"restored_step": 150})
    open_source("run")
    assert "worse" not in capsys.readouterr().err
