"""No run ends as finished with ruined weights."""

import math
from pathlib import Path

import pytest
import torch
from faults import After
from helpers import (
    QUIET,
    Crash,
    CrashAfter,
    assert_identical,
    checkpoint,
    classification,
    record,
    with_callbacks,
)
from torch import nn
from torch.utils.data import DataLoader

from compressai_runner import BaseRunner, CompressionRunner, RunError
from compressai_runner.training.guard.probe import Probe


class Gain(nn.Module):
    """A codec whose error is known: (1 - gain) times the picture. Its rate is 0.1 bpp."""

    def __init__(self):
        super().__init__()
        self.gain, self.calls = nn.Parameter(torch.tensor(0.9)), 0

    def forward(self, x):
        self.calls += 1
        noisy = x + 1e-3 * torch.randn_like(x) + 1e-6 * self.calls * self.training
        return {"x_hat": self.gain * noisy, "likelihoods": {"y": x[:, :1] * 0 + 2**-0.1}}


class SetGain:
    """Sets the gain after a step, until the run has gone back."""

    def __init__(self, step, gain):
        self.step, self.gain = step, gain

    def after_step(self, runner):
        if runner.step == self.step and not runner._session.guard.recovery.rollbacks:
            runner.model.gain.data.fill_(self.gain)


@pytest.fixture
def fit(photos, monkeypatch):
    monkeypatch.setattr("compressai_runner.tasks.image.model_faults", lambda *_: [])

    def fit(*extensions, **more):
        given = {
            "model": Gain(),
            "optimizer": {"type": "sgd", "lr": 1e-5},
            "loaders": {"train": {"path": str(photos), "crop": 64, "batch_size": 1, "workers": 0}},
            "callbacks": QUIET | {f"own{n}": each for n, each in enumerate(extensions)},
            "loggers": {"tensorboard": None},
            "engine": {"device": "cpu", "fast_layers": False},
        }
        runner = CompressionRunner()
        runner.train(**given | {"steps": 12, "steps_per_epoch": 4, "logdir": "run"} | more)
        return runner

    return fit


def rollbacks(run="run"):
    return [(each["step"], each["back_to"]) for each in record(run)["rollbacks"]]


def test_a_decoder_that_is_ruined_three_steps_before_the_end_goes_back_without_validation(train):
    ruin = "callbacks.ruin={type: faults.Ruin, batches: [6], by: 4}"
    train("steps=8", "steps_per_epoch=4", "loaders.valid=null", "optimizers.net=adam", ruin)
    assert rollbacks("runs/tiny") == [(8, 4)] and record("runs/tiny")["status"] == "finished"
    assert checkpoint("runs/tiny")["counters"]["epoch_metrics"]["train"]["mse"] < 1


@pytest.mark.parametrize(
    ("extensions", "more", "expected"),
    [
        ([SetGain(12, 2)], {}, [(12, 8)]),
        ([SetGain(1, 2)], {"steps": 1}, [(1, 0)]),
        ([SetGain(6, 2), After(6, lambda runner: runner.stop())], {}, [(6, 4)]),
        ([SetGain(2, 0.82)], {}, [(12, 0)]),  # 5 dB lost, which no single step shows
        ([SetGain(2, 0.82), SetGain(10, 0.9)], {}, []),
        ([SetGain(2, 0.88)], {}, []),
        ([SetGain(2, 0.82)], {"divergence": {"factor": 5}}, []),
        ([SetGain(2, 0.82)], {"task": {"type": "image", "target_bpp": 0.05}}, []),
        ([After(5, lambda runner: setattr(runner.task.criterion, "lmbda", 1.0))], {}, []),
    ],
)
def test_the_last_weights_are_judged_by_the_first_and_the_best(fit, extensions, more, expected):
    runner = fit(*extensions, **more)
    assert rollbacks() == expected
    assert not expected or runner.model.gain.item() == pytest.approx(0.9, abs=0.01)


@pytest.mark.slow
def test_a_stage_does_not_hand_on_ruined_weights(train):
    ruin = "callbacks.ruin={type: faults.Ruin, batches: [2], by: 4}"
    stages = "stages={a: {steps: 2}, b: {steps: 1}}"
    train("steps=null", stages, "loaders.valid=null", "optimizers.net=adam", ruin)
    assert rollbacks("runs/tiny") == [(2, 0)]


def test_without_a_checkpoint_to_go_back_to_it_is_an_error(fit):
    with pytest.raises(RunError, match=r"at step 0 to .* at step 12\. The run has no logdir"):
        fit(SetGain(12, 2), logdir=None)


def test_any_runner_finds_a_weight_that_its_last_step_made_nan():
    def spoil(runner):
        if not runner._session.guard.recovery.rollbacks:
            runner.model[0].weight.data[0] = math.nan

    given = with_callbacks(classification(), spoil=After(6, spoil))
    BaseRunner().train(**given, logdir="run", loggers={"tensorboard": None})
    assert rollbacks() == [(6, 0)]


def test_ones_own_loader_is_judged_on_the_same_batch_after_a_resume(fit):
    images = torch.rand(6, 3, 64, 64) * torch.logspace(-2, 0, 6).view(6, 1, 1, 1)
    given = {"loaders": {"train": DataLoader(images, 1, shuffle=True)}, "checkpoint_minutes": 1e-9}
    fit(SetGain(2, 0.7), **given, logdir="whole")
    with pytest.raises(Crash):
        fit(SetGain(2, 0.7), CrashAfter(5), **given)
    fit(**given)
    assert rollbacks() == rollbacks("whole") == [(12, 0)]
    assert (
        record("run")["rollbacks"][0]["reason"][:60]
        == (record("whole")["rollbacks"][0]["reason"][:60])
    )


def test_judging_leaves_no_trace_in_the_weights(fit, monkeypatch):
    judged = fit(logdir=None)
    assert judged._session.guard._probe.state["best"]["reading"]
    monkeypatch.setattr(Probe, "begin", lambda *_: None)
    unjudged = fit(logdir=None)
    assert_identical(judged.model.gain, unjudged.model.gain)
    assert judged.model.calls == unjudged.model.calls and not Path("run").exists()


def test_an_average_does_not_hide_a_ruin_of_the_weights_that_would_train_on(fit):
    late = SetGain(12, 3.0)
    late.order = 1000  # after the average has taken the step's weights
    fit(callbacks=QUIET | {"ema": {}, "late": late})
    assert [each["step"] for each in record("run")["rollbacks"]] == [12]
    assert checkpoint("run")["training_weights"]["model"]["gain"] == pytest.approx(0.9, abs=0.01)


def test_the_last_weights_are_scored_once_where_no_average_stands_in_for_them(fit, monkeypatch):
    steps, read = [], Probe._read
    monkeypatch.setattr(Probe, "_read", lambda *a: steps.append(a[0]._run.step) or read(*a))
    fit()
    assert steps == [0, 4, 8, 12]
