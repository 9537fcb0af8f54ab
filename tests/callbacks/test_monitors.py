import math
from pathlib import Path

import pytest
import torch
from helpers import Scripted, assert_identical, checkpoint, classification, rows, with_callbacks

from compressai_runner import BaseRunner, InputError
from compressai_runner.training.monitor import Condition, Monitor

SCORE = {"monitor": "valid.score", "mode": "max"}


def train(scores, more=None, **callbacks):
    runner = BaseRunner()
    given = with_callbacks(classification(), script=Scripted(scores), **callbacks)
    runner.train(**given | (more or {}), num_epochs=len(scores), logdir="run")
    return runner


def test_the_best_k_and_those_that_meet_a_condition_are_kept():
    best = SCORE | {"top_k": 2, "keep_if": "valid.score >= 3"}
    runner = train([3, 9, math.nan, 1, 7, 2], best=best)
    assert {file.stem for file in Path("run/checkpoints").iterdir()} == {
        *("last", "previous", "best", "best-12", "best-30", "kept-6", "kept-12", "kept-30")
    }
    assert_identical(checkpoint("run", "best")["models"]["model"], runner["script"].weights[2])


@pytest.mark.parametrize(
    ("keys", "epochs"),
    [
        ({"keep_every": 2}, [2, 4]),
        ({"keep_if": "valid.score == 3"}, [1, 4]),
        ({"keep_if": "valid.score!=3e0"}, [2, 3, 5]),
    ],
)
def test_epochs_are_kept_at_an_interval_or_by_equality(keys, epochs):
    train([3, 9, 1, 3, 2], best=keys)
    kept = {file.stem for file in Path("run/checkpoints").glob("kept-*")}
    assert kept == {f"kept-{6 * epoch}" for epoch in epochs}


def test_a_second_monitor_has_a_file_of_its_own_and_the_best_can_be_loaded_at_the_end():
    lowest = {"type": "best", "monitor": "valid.score", "mode": "min"}
    runner = train([2, 9, 1, 5], {"load_best_on_end": True}, best=SCORE, lowest=lowest)
    assert (checkpoint("run", "best")["step"], checkpoint("run", "lowest")["step"]) == (12, 18)
    assert_identical(runner.model.state_dict(), runner["script"].weights[2])


@pytest.mark.parametrize("ema", [None, {"decay": 0.8}])
def test_early_stopping_restores_the_best_weights_before_the_last_inference(ema):
    seen = []

    class AtInference:
        def on_loader_start(self, runner):
            if runner.is_infer_loader:
                seen.append(runner.model[0].weight.clone())

    loaders = classification()["loaders"] | {"infer": [torch.ones(1, 4)]}
    stop = SCORE | {"patience": 2, "min_delta": 0.5}
    runner = train(
        [1, 5, 5.2, 4, 9, 9], {"loaders": loaders}, early_stop=stop, ema=ema, at=AtInference()
    )
    best = runner["script"].weights[3]
    assert runner.epoch_step == 4
    assert_identical(runner.model.state_dict(), best)
    assert_identical(checkpoint("run")["models"]["model"], best)
    assert_identical(seen[-1], best["0.weight"])
    assert (
        train([1] * 6, {"loaders": loaders}, early_stop=stop, ema=ema).epoch_step == 4
    )  # finished


def test_a_plateau_schedule_follows_its_monitor():
    scheduler = {"type": "plateau", "patience": 1, "factor": 0.5} | SCORE
    train([1, 2, 2, 2, 3], {"scheduler": scheduler})
    assert [row["lr"] for row in rows("run", per="step")][::6] == [0.05] * 4 + [0.025]


def test_a_misspelt_metric_fails_at_its_first_reading_and_lists_the_real_ones():
    with pytest.raises(InputError, match=r"valid has loss, score\. Did you mean 'valid\.score'"):
        train([1, 2], best={"monitor": "valid.scroe"})
    assert rows("run", per="step")[-1]["step"] == 6


def test_a_metrics_name_says_which_way_is_better():
    modes = [Monitor(f"valid.{name}").mode for name in ("psnr", "ms_ssim_loss", "bpp", "score")]
    assert modes == ["max", "min", "min", None]


@pytest.mark.parametrize("text", ["valid.psnr", "valid.psnr >= abs(1)", "psnr > 1", "a.b > 1 or 1"])
def test_a_condition_is_one_comparison_and_never_code(text):
    with pytest.raises(InputError):
        Condition(text)


def test_ema_is_what_is_scored_and_saved_while_training_keeps_its_own_weights():
    history = []

    class History:
        def after_step(self, runner):
            history.append(runner.model[0].weight.detach().clone())

    runner = train([0, 0], ema={"decay": 0.75, "warmup": False}, history=History())
    average = classification()["model"][0].weight.detach()
    for weight in history:
        average = 0.75 * average + 0.25 * weight
    torch.testing.assert_close(runner["script"].weights[2]["0.weight"], average)
    torch.testing.assert_close(checkpoint("run")["models"]["model"]["0.weight"], average)
    plain = classification()
    BaseRunner().train(**plain, num_epochs=2)
    assert_identical(history[-1], plain["model"][0].weight.detach())
