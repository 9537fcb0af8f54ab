"""`task.target_bpp`, mostly on a codec whose rate is known for each lambda."""

import math

import pytest
import torch
from helpers import QUIET, Crash, CrashAfter, assert_same_run, checkpoint, record, rows
from torch import nn

from compressai_runner import CompressionRunner, ImageTask, InputError
from compressai_runner.tasks.rate_target import RateTarget


class Gaussian(nn.Module):
    """Its MSE is 4^-bpp / 100, so its best rate is log4(ln 4 * lmbda * 255^2 / 100)."""

    def __init__(self, rounding=1.0):
        super().__init__()
        self.bpp, self.rounding = nn.Parameter(torch.tensor(2.0)), rounding

    def forward(self, x):
        bpp = self.bpp * (1 if self.training else self.rounding) + 0 * x.sum()
        return {"x_hat": x + 2**-self.bpp / 10, "bpp": bpp}


def fit(target=1.0, steps=300, rounding=1.0, batches=None, lr=0.1, **more):
    x = torch.full((1, 3, 4, 4), 0.5)
    runner = CompressionRunner(engine={"device": "cpu", "fast_layers": False})
    runner.train(
        model=Gaussian(rounding),
        task={"type": "image", "lmbda": 0.0178, "target_bpp": target, "pad_multiple": 1},
        optimizer={"type": "sgd", "lr": lr},
        loaders={"train": batches or [x], "valid": [x]},
        callbacks=QUIET,
        loggers=dict.fromkeys(["tensorboard", "csv", "console"]),
        steps=steps,
        **more,
    )
    return runner


@pytest.mark.parametrize(("target", "rounding"), [(1.0, 0.8), (2.2, 1.0)])
def test_the_rate_with_rounding_comes_to_the_target_at_the_lambda_of_theory(target, rounding):
    runner = fit(target, steps=400, rounding=rounding)
    assert runner.epoch_metrics["valid"]["bpp_estimate"] == pytest.approx(target, rel=0.02)
    best = 4 ** (target / rounding) * 100 / 255**2 / math.log(4)
    assert runner.step_metrics["lmbda"] == pytest.approx(best, rel=0.06)


def test_the_training_loss_has_the_logged_lambda_and_the_best_epoch_is_on_target():
    fit(steps=250, steps_per_epoch=25, logdir="run")
    for row in rows("run", per="step"):
        expected = row["bpp_noisy"] + row["lmbda"] * 255**2 * row["mse"]
        assert row["loss"] == pytest.approx(expected, rel=1e-5)
    valid = {row["step"]: row for row in rows("run", loader="valid")}
    plain = {n: row["bpp_estimate"] + 0.0178 * 255**2 * row["mse"] for n, row in valid.items()}
    assert valid[min(plain, key=plain.get)]["bpp_estimate"] > 1.2  # what it would have chosen
    assert valid[record("run")["best"]["step"]]["bpp_estimate"] == pytest.approx(1, abs=0.1)
    assert valid[250]["loss"] == pytest.approx(plain[250], rel=1e-5)


def test_a_batch_that_is_not_finite_leaves_lambda_as_it_was():
    x = torch.full((1, 3, 4, 4), 0.5)
    fit(steps=26, batches=[x] * 24 + [x * math.nan, x], logdir="run")  # rounding is measured on it
    lambdas = [row["lmbda"] for row in rows("run", per="step")]
    assert lambdas[25] == lambdas[24] != lambdas[23]
    state = checkpoint("run")["callbacks"]["_target_bpp"]
    assert all(value.isfinite() for value in state.values())


def test_accumulated_batches_move_lambda_once_as_one_batch_does():
    once, split = fit(steps=10), fit(steps=10, accumulate=3)
    assert split.step_metrics["lmbda"] == pytest.approx(once.step_metrics["lmbda"], rel=1e-5)


def test_a_target_out_of_reach_stops_lambda_at_its_limit_and_says_so(capsys):
    runner = fit(target=50, steps=140, lr=1e-6)
    assert runner.step_metrics["lmbda"] == pytest.approx(0.0178 * 100)
    said = capsys.readouterr().err
    assert "target_bpp is 50, but training ended at 2 bpp. Lambda is at its limit" in said


def test_a_rate_of_zero_keeps_the_controller_finite():
    target = RateTarget(0.5, torch.device("cpu"))
    target.note_rounding(torch.tensor(0.0) / 0)
    target.update(torch.tensor(0.0))
    assert 1 < target.gain < 100


class Crasher(CrashAfter):
    at = -1

    def __init__(self):
        super().__init__(self.at)


@pytest.mark.slow
def test_it_resumes_exactly_and_validation_does_not_move_it(train, monkeypatch):
    keys = ["task.target_bpp=0.5", "steps=28", "steps_per_epoch=13", "loaders.train.batch_size=1"]
    keys += [f"callbacks.crash={__name__}.Crasher", "optimizers.net=adam", "loaders.valid.limit=1"]
    train(*keys, "name=whole")
    assert rows("runs/whole", per="step")[0]["lmbda"] == pytest.approx(0.013)  # after the trials
    monkeypatch.setattr(Crasher, "at", 27)
    with pytest.raises(Crash):
        train(*keys, "name=broken")
    monkeypatch.setattr(Crasher, "at", -1)
    train(*keys, "name=broken")
    assert_same_run("runs/broken", "runs/whole")
    train(*keys, "name=blind", "loaders.valid=null")
    assert rows("runs/blind", per="step") == rows("runs/whole", per="step")


class OwnScore(ImageTask):
    def score(self, output, x):
        return {"loss": (output["x_hat"] - x).abs().mean(), "bpp_noisy": output["x_hat"].mean()}


@pytest.mark.slow
def test_keys_that_a_users_score_passes_over_are_named(train, capsys):
    keys = f"type: {__name__}.OwnScore, target_bpp: 1, distortion: {{mse: 1, lpips: 1}}"
    train(f"task={{{keys}, loss: {__name__}.Scaled}}", "steps=1", "phase=train")
    said = "".join(capsys.readouterr())
    assert "task.distortion has lpips, but the loss reports no such term" in said
    assert "Have it call that method, or the target does nothing" in said
    assert "Train for longer" not in said  # as after a dry run


class Scaled(nn.Module):
    def __init__(self, lmbda):
        super().__init__()
        self.lmbda = lmbda

    def forward(self, output, x):
        return output["bpp"] + self.lmbda * (output["x_hat"] - x).abs().mean()


def test_the_logged_lambda_is_that_of_the_loss():
    loss = {"type": f"{__name__}.Scaled", "lmbda": 7}
    task = ImageTask(Gaussian(), loss=loss, target_bpp=1)
    task._target = "a subclass's own attribute"
    assert task.loss(torch.rand(1, 3, 4, 4))["lmbda"] == 7


def test_what_cannot_be_steered_is_refused(train):
    with pytest.raises(InputError, match=r"task.target_bpp: a model's own loss has no lambda"):
        ImageTask(Gaussian(), own_loss=True, target_bpp=1)
    with pytest.raises(InputError, match=r"task.target_bpp: expected greater than 0"):
        train("task.target_bpp=0")
    with pytest.raises(InputError, match=r"task.target_bpp: variable_rate has no such argument"):
        train("task={type: variable_rate, target_bpp: 1}")
