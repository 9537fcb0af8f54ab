import math
import shutil
from pathlib import Path

import pytest
import torch
from helpers import REPO

from compressai_runner import export
from compressai_runner.codecs.sources import open_source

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


@pytest.mark.parametrize(
    ("metric", "mode", "best", "last", "warns"),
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
def test_only_a_far_worse_last_checkpoint_is_warned_of(metric, mode, best, last, warns, capsys):
    stored_run(metric, mode, best, last)
    open_source("run")
    assert (f"step 150. To use that one, name {BEST}" in capsys.readouterr().err) == warns


def test_export_warns_by_the_last_epoch_that_was_scored_and_not_of_best(capsys):
    stored_run("valid.loss", "min", 14, 190_000, train={"loss": 1.0})
    export(LAST, "codec.bundle")
    assert "valid.loss is 190,000, and was 14 at" in capsys.readouterr().err
    export(BEST, "codec.bundle")
    assert "worse" not in capsys.readouterr().err


def test_weights_that_early_stopping_put_back_are_not_warned_of(capsys):
    stored_run("valid.loss", "min", 14, 190_000, _epoch_={"restored_step": 150})
    open_source("run")
    assert "worse" not in capsys.readouterr().err
