"""A scheduler is stepped once, whoever writes the step."""

import pytest
import torch
from catalyst import dl
from helpers import Crash, CrashAfter, classification, with_callbacks

from compressai_runner import BaseRunner

HALVING = {"type": "StepLR", "step_size": 1, "gamma": 0.5}


class Plain(BaseRunner):
    def handle_batch(self, batch):
        if self.is_train_loader:
            self.rates = [*getattr(self, "rates", []), self.optimizer.param_groups[0]["lr"]]
            self.optimizer.zero_grad()
            torch.nn.functional.cross_entropy(self.model(batch[0]), batch[1]).backward()
            self.optimizer.step()


class InItsStep(Plain):
    def handle_batch(self, batch):
        super().handle_batch(batch)
        if self.is_train_loader:
            self.scheduler.step()


class AfterItsEpoch(Plain):
    def on_epoch_end(self, runner):
        super().on_epoch_end(runner)
        self.scheduler.step()


class AfterItsLoader(Plain):
    def on_loader_start(self, runner):
        super().on_loader_start(runner)
        if self.is_valid_loader:
            self.scheduler.step()


class Stepper:
    def after_step(self, runner):
        runner.scheduler.step()


def rates(kind, scheduler, callbacks, **more):
    given = with_callbacks(classification(lr=0.1), **callbacks)
    (runner := kind()).train(**given, scheduler=scheduler, loggers={"tensorboard": None}, **more)
    return runner.rates


@pytest.mark.parametrize(
    ("kind", "callbacks"),
    [
        (Plain, {}),
        (InItsStep, {}),
        (Plain, {"own": Stepper()}),
        (Plain, {"stock": dl.SchedulerCallback()}),
    ],
)
def test_warmup_decay_runs_once_a_step(kind, callbacks):
    expected = [0.05] + [0.1] * 10 + [0.01 * n for n in range(9, 0, -1)]
    assert rates(kind, "warmup_decay", callbacks, steps=20) == pytest.approx(expected)


@pytest.mark.parametrize("kind", [Plain, AfterItsEpoch, AfterItsLoader])
def test_a_scheduler_of_epochs_runs_once_an_epoch_also_across_a_resume(kind):
    more = {"num_epochs": 3, "logdir": "run", "checkpoint_minutes": 1e-9}
    with pytest.raises(Crash):
        rates(kind, HALVING, {"crash": CrashAfter(8)}, **more)
    assert rates(kind, HALVING, {}, **more) == pytest.approx([0.05] * 4 + [0.025] * 6)
