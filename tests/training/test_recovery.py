"""A run that diverges goes back to a healthy checkpoint, and on from there."""

import math
import signal
from pathlib import Path

import pytest
import torch
from catalyst import dl
from faults import After
from helpers import (
    Crash,
    CrashAfter,
    Scripted,
    assert_identical,
    assert_same_run,
    checkpoint,
    classification,
    points,
    record,
    rows,
    with_callbacks,
)
from torch import nn

from compressai_runner import BaseRunner, InputError, RunError

SHORT = ["steps=48", "steps_per_epoch=12", "divergence.patience=6", "optimizers.net=adam"]
SHORT += ["loaders.valid.crop=64", "loaders.train.batch_size=2", "callbacks.ema={}"]


def ruin(*batches, by=4):
    return f"callbacks.ruin={{type: faults.Ruin, batches: {list(batches)}, by: {by}}}"


def events(run, *keys):
    return [tuple(each[key] for key in keys) for each in record(run)["rollbacks"]]


@pytest.mark.slow
@pytest.mark.parametrize(("by", "said"), [(4, "train.loss rose from"), (0, "NaN or inf")])
def test_a_blow_up_is_undone_and_its_batches_passed_over(train, capsys, by, said):
    train(*SHORT, ruin(36, by=by))
    assert events("runs/tiny", "step", "back_to", "skipped_batches", "lr_factor") == [
        (41, 24, 17, 1)
    ]
    assert said in (warned := capsys.readouterr().err) and "Rolling back to step 24" in warned
    assert "Rolling back to step 24" in Path("runs/tiny/train.log").read_text()
    assert checkpoint("runs/tiny")["feeds"]["train"]["samples"] == 2 * (48 + 17)
    losses = {row["step"]: row["loss"] for row in rows("runs/tiny", per="step")}
    assert [row["step"] for row in rows("runs/tiny", per="step")] == list(range(1, 49))
    assert max(losses[step] for step in range(25, 49)) < 3 * losses[1]
    assert record("runs/tiny")["status"] == "finished"
    assert not Path("runs/tiny/checkpoints/healthy").exists()


class Interrupt:
    """Stops the run once at each of some batches, in turn by a signal and by a crash."""

    seen: set = set()  # noqa: RUF012

    def after_step(self, runner):
        place = runner._session.feeds.reader("train").samples // 2
        if place in (22, 33, 37, 39, 46) and place not in self.seen:
            self.seen.add(place)
            if place % 2:
                signal.raise_signal(signal.SIGTERM)
            else:
                raise Crash


@pytest.mark.slow
def test_rollbacks_do_not_depend_on_stops_or_saves(train):
    settings = [*SHORT, ruin(30, 44), "steps=36"]
    train(*settings, "name=whole", "log_every=1000")
    assert events("runs/whole", "back_to", "lr_factor") == [(12, 1), (12, 0.5)]
    stops = 0
    while True:
        try:
            often = ["log_every=1000", "checkpoint_minutes=1e-9"][: 1 + stops % 2]
            train(*settings, "name=broken", f"callbacks.stop={__name__}.Interrupt", *often)
            break
        except (Crash, SystemExit):
            stops += 1
    assert stops == 5
    assert_same_run("runs/whole", "runs/broken")
    assert record("runs/whole")["rollbacks"] == record("runs/broken")["rollbacks"]


@pytest.mark.slow
def test_a_blow_up_in_the_last_step_is_not_called_finished(train):
    train(*SHORT, "steps=36", "callbacks.ema=null", ruin(36))
    assert events("runs/tiny", "step", "back_to") == [(36, 24)]
    assert "valid.loss rose" in record("runs/tiny")["rollbacks"][0]["reason"]
    valid = [row["loss"] for row in rows("runs/tiny", loader="valid")]
    assert len(valid) == 3 and valid[2] < 1.5 * valid[1]


@pytest.mark.slow
def test_weights_in_doubt_are_not_coded(train, photos, capsys):
    infer = f"loaders.infer={{path: {photos}, limit: 1, every: 1}}"
    train(*SHORT, "steps=8", "steps_per_epoch=4", infer, "callbacks.rd_plot=null", ruin(3, by=0))
    assert "infer is left out in this epoch" in capsys.readouterr().out
    assert [row["step"] for row in rows("runs/tiny", loader="infer")] == [4, 8]


@pytest.mark.slow
def test_each_stage_has_its_own_history_and_learning_rate(train):
    stages = "stages={a: {steps: 24}, b: {steps: 12, task: {lmbda: 5}}}"
    train(*SHORT[1:], "steps=null", stages, ruin(2, 10, 45))
    assert events("runs/tiny", "back_to", "lr_factor") == [(0, 1), (0, 0.5), (24, 1)]


# A small classifier, whose steps cost nothing.


class Spoil:
    """Makes the weights NaN at these steps, every time or the given number of times in all."""

    def __init__(self, *steps, times=math.inf):
        self.steps, self.times, self.heard = steps, times, []

    def before_step(self, runner):
        if runner.step in self.steps and self.times:
            self.times -= 1
            runner.model[0].weight.data.fill_(math.nan)

    def on_rollback(self, runner):
        self.heard.append(runner.step)


def classify(spoil, divergence=None, callbacks=None, **more):
    runner, given = BaseRunner(), with_callbacks(classification(), spoil=spoil, **callbacks or {})
    usual = {"steps": 80, "steps_per_epoch": 20, "logdir": "run", "loggers": {"tensorboard": None}}
    runner.train(**given | usual | more, divergence={"patience": 5} | (divergence or {}))
    return runner


def test_after_a_few_tries_it_stops_at_the_healthy_state_and_names_it():
    with pytest.raises(RunError, match=r"going back 3 times.* run/checkpoints/last.pt .* step 40"):
        classify(spoil := Spoil(55))
    assert events("run", "lr_factor") == [(1,), (0.5,), (0.25,), (0.125,)]
    assert spoil.heard == [40, 40, 20, 40]  # the third try starts further back
    assert record("run")["status"] == "failed" and "diverged" in record("run")["error"]
    assert (saved := checkpoint("run"))["step"] == 40
    assert all(weights.isfinite().all() for weights in saved["models"]["model"].values())
    classify(Spoil())  # the advice is true
    assert record("run")["status"] == "finished" and record("run")["error"] is None
    assert rows("run", per="step")[-1]["lr"] == 0.05 / 8


@pytest.mark.parametrize(
    ("more", "said"),
    [({}, "It has no healthy checkpoint"), ({"logdir": None}, "no logdir, and so no checkpoint")],
)
def test_no_checkpoint_is_promised_where_there_is_none(more, said):
    with pytest.raises(RunError, match=said):
        classify(Spoil(3), **more)
    assert not [*Path().glob("run/checkpoints/*.pt")]
    assert classify(Spoil(), **more).started_from is None


@pytest.mark.parametrize("stock", [False, True], ids=["ours", "stock"])
def test_the_lower_rate_is_what_the_optimiser_steps_with_whatever_the_scheduler(stock):
    class Flat(nn.Module):  # its gradient is 1 for one weight, so that SGD moves that by the rate
        def forward(self, logits, targets):
            return logits.mean() * 0 + model[3].bias[0]

    model = classification()["model"]
    start, optimizer = model[3].bias[0].item(), torch.optim.SGD(model.parameters(), 0.01)
    scheduler = torch.optim.lr_scheduler.LambdaLR(optimizer, lambda epoch: 1 + epoch)
    callbacks = {"step": dl.OptimizerCallback("loss")} if stock else {}
    parts = {"model": model, "criterion": Flat(), "optimizer": optimizer, "scheduler": scheduler}
    classify(Spoil(55, times=2), callbacks=callbacks, **parts)
    moved = 20 * 0.01 * (1 + 2 + 0.5 * (3 + 4))
    assert start - model[3].bias[0].item() == pytest.approx(moved, rel=1e-4)


def test_troubles_far_apart_do_not_add_up():
    spoil = Spoil(30, 330)
    spoil.on_rollback = lambda: setattr(spoil, "steps", spoil.steps[1:])
    classify(spoil, {"tries": 1}, steps=340)
    assert events("run", "back_to", "lr_factor") == [(0, 1), (300, 1)]


def test_best_pt_is_never_of_an_abandoned_epoch():
    best = {"monitor": "valid.score", "mode": "min"}
    scores = Scripted([1, 2, 0, 5])
    spoil = Spoil(62, times=1)
    spoil.on_rollback = lambda: setattr(scores, "scores", [1, 2, 4, 5])
    classify(spoil, callbacks={"best": best, "scores": scores})
    assert events("run", "back_to") == [(40,)]
    assert record("run")["best"] == {"metric": "valid.score", "value": 2, "step": 40}
    assert_identical(checkpoint("run", "best")["models"]["model"], scores.weights[2])


@pytest.mark.slow
@pytest.mark.parametrize("is_sized", [True, False])
def test_an_epoch_of_ones_own_loader_loses_only_the_batches_around_the_trouble(is_sized):
    x, y = points(4)
    batches = [(x * (math.nan if 80 <= n < 85 else 1), y) for n in range(90)]
    loaders = {"train": batches if is_sized else lambda: iter(batches)}
    with pytest.raises(ZeroDivisionError):  # what is left out must outlast a resume
        crash = {
            "crash": After(30, lambda runner: runner._session.guard.recovery.rollbacks and 1 / 0)
        }
        classify(Spoil(), callbacks=crash, loaders=loaders, steps=None, checkpoint_minutes=1e-9)
    runner = classify(Spoil(), loaders=loaders, steps=None)
    assert events("run", "step", "back_to", "skipped_batches") == [(85, 0, 15)]
    assert runner.step == 75 and "skipped_steps" not in runner.epoch_metrics["_epoch_"]


class StopAtTheEpochsEnd:
    def on_epoch_end(self, runner):
        if runner.step == 60:
            runner.stop()


@pytest.mark.parametrize("more", [{"steps": 60}, {"callbacks": {"stop": StopAtTheEpochsEnd()}}])
def test_no_run_ends_with_weights_that_have_just_become_nan(more):
    runner = classify(Spoil(59, times=1), **more)
    assert events("run", "step", "back_to") == [(60, 40)] and runner.step == 60
    assert runner.model[0].weight.isfinite().all()


def test_what_the_abandoned_steps_froze_or_kept_is_undone():
    spoil, seen = Spoil(59, times=1), []
    spoil.on_resume = lambda runner: seen.extend(
        [runner.frozen_names(), sorted(f.name for f in runner.folder.checkpoints.glob("kept*"))]
    )
    freeze = After(55, lambda runner: runner.freeze("3"))
    classify(spoil, callbacks={"freeze": freeze, "best": {"keep_every": 1}})
    assert seen == [[], ["kept-20.pt", "kept-40.pt"]]


def test_a_branch_has_its_own_tries_and_says_that_its_rate_is_lower(capsys):
    classify(Spoil(55, times=3))
    classify(Spoil(95, times=1), load_from="run", logdir="branch", steps=100)
    assert events("branch", "back_to", "lr_factor") == [(80, 0.25)]
    assert "stay at 0.25 times their values" in capsys.readouterr().out


def test_a_lazy_layer_is_no_obstacle():
    model = nn.Sequential(nn.Linear(4, 2), nn.LazyBatchNorm1d(affine=False))
    classify(Spoil(55, times=1), model=model, optimizer="adam")
    assert events("run", "back_to") == [(40,)]


class Scale(nn.CrossEntropyLoss):
    """A loss that is a thousand times higher from its 71st call on."""

    calls = 0

    def forward(self, logits, targets):
        self.calls += torch.is_grad_enabled()
        return super().forward(logits, targets) * (1000 if self.calls > 70 else 1)


def test_a_plain_runners_loss_is_judged_only_on_request_and_may_just_warn(capsys):
    more = {"steps": 100, "optimizer": {"type": "sgd", "lr": 1e-5}}
    classify(Spoil(), criterion=Scale(), logdir="unasked", **more)
    assert "rose" not in capsys.readouterr().err
    classify(Spoil(), {"factor": 5, "rollback": False}, criterion=Scale(), **more)
    assert "in steps 71 to 75. The run goes on" in capsys.readouterr().err
    assert record("run")["rollbacks"] == record("unasked")["rollbacks"] == []


def test_every_batch_of_a_step_is_judged(capsys):
    class FirstOfTwo(Scale):
        def forward(self, logits, targets):
            loss = super().forward(logits, targets)
            return loss / 1000 if self.calls > 70 and self.calls % 2 == 0 else loss

    more = {"steps": 50, "accumulate": 2, "optimizer": {"type": "sgd", "lr": 1e-5}}
    classify(Spoil(), {"factor": 5, "rollback": False}, criterion=FirstOfTwo(), **more)
    assert "in steps 36 to 40. The run goes on" in capsys.readouterr().err


def test_a_signal_does_not_replace_the_only_good_weights_with_nan():
    stop = After(24, lambda runner: signal.raise_signal(signal.SIGTERM))
    with pytest.raises(SystemExit):
        classify(Spoil(22), {"rollback": False}, callbacks={"stop": stop})
    assert (saved := checkpoint("run"))["step"] == 20
    assert all(weights.isfinite().all() for weights in saved["models"]["model"].values())


def test_a_short_run_whose_steps_were_all_skipped_is_not_called_finished():
    class NotANumber(nn.CrossEntropyLoss):
        def forward(self, logits, targets):
            return super().forward(logits, targets) * math.nan

    with pytest.raises(RunError, match="NaN or infinite in steps 1 to 10"):
        classify(Spoil(), {"patience": 50}, criterion=NotANumber(), steps=10)
    assert record("run")["status"] == "failed"


def test_a_damaged_healthy_checkpoint_is_passed_over(capsys):
    with pytest.raises(Crash):
        classify(Spoil(), callbacks={"crash": CrashAfter(42)}, checkpoint_minutes=1e-9)
    Path("run/checkpoints/healthy/40.pt").write_bytes(b"")
    classify(Spoil(55, times=1))
    assert events("run", "back_to") == [(20,)] and "40.pt is damaged" in capsys.readouterr().err


def test_the_settings_are_checked(train):
    with pytest.raises(InputError, match=r"divergence\.patiense: unknown key. Did you mean"):
        train("divergence.patiense=5")
    with pytest.raises(InputError, match=r"divergence\.factor"):
        classify(Spoil(), {"factor": 1})
    assert not Path("run").exists()
