"""A pipeline in Python that is run again with other settings is refused, as a config is."""

import re
from pathlib import Path

import pytest
import torch
from compressai.losses import RateDistortionLoss
from compressai.models import FactorizedPrior
from helpers import QUIET, Crash, CrashAfter, checkpoint, classification, points, with_callbacks
from torch import nn
from torch.optim import lr_scheduler
from torch.utils.data import DataLoader, TensorDataset

from compressai_runner import BaseRunner, CompressionRunner, ImageTask, InputError
from compressai_runner.config.difference import distinctions, settings
from compressai_runner.store.run_folder import RunFolder
from compressai_runner.store.runs import stored_settings

NO_BOARD = {"tensorboard": None}


def closing_over(lmbda):
    return lambda output, x: lmbda * (output["x_hat"] - x).square().mean()


WAYS = {
    "keys": lambda model, lmbda: {"task": {"type": "image", "lmbda": lmbda}},
    "a task": lambda model, lmbda: {"task": ImageTask(model, lmbda)},
    "a criterion": lambda model, lmbda: {"criterion": RateDistortionLoss(lmbda)},
    "a function": lambda model, lmbda: {"criterion": closing_over(lmbda)},
}


@pytest.mark.slow
@pytest.mark.parametrize("way", WAYS)
def test_a_cell_that_is_run_again_with_another_lambda_is_refused(way, capsys):
    def cell(lmbda, logdir="run"):
        model, loaders = FactorizedPrior(4, 4), {"train": [torch.rand(1, 3, 64, 64)]}
        given = {"optimizer": "adam", "callbacks": QUIET, "loggers": NO_BOARD, "logdir": logdir}
        given |= {"hparams": {"lmbda": lmbda}, "engine": {"device": "cpu", "fast_layers": False}}
        CompressionRunner().train(model=model, loaders=loaders, **given, **WAYS[way](model, lmbda))
        return settings(stored_settings(RunFolder(logdir)))

    first = cell(0.01)
    cell(0.01)
    assert "This run is finished" in capsys.readouterr().out
    with pytest.raises(InputError, match=r"lmbda: 0\.01 -> 0\.02(.|\n)*another logdir"):
        cell(0.02)
    if way != "a function":
        assert distinctions([first, cell(0.02, "other")])[1] == {"task.lmbda": 0.02}


def classify(**changes):
    given = classification(dropout=changes.pop("dropout", 0.0), lr=changes.pop("lr", 0.05))
    given |= {"hparams": {"noise": 0.1, "epochs": 1, "api_key": "hunter2-a"}, "loggers": NO_BOARD}
    runner = BaseRunner()
    runner.train(**given | {"logdir": "run"} | changes)
    return runner


def test_each_other_setting_is_named():
    classify()
    other_batches = {"train": DataLoader(TensorDataset(*points(22)), 2)}
    for change, line in [
        ({"lr": 0.1}, "optimizers.net.lr: 0.05 -> 0.1"),
        ({"dropout": 0.5}, "model.layers: "),
        ({"seed": 1}, "seed: 42 -> 1"),
        ({"criterion": nn.CrossEntropyLoss(label_smoothing=0.1)}, "label_smoothing: 0.0 -> 0.1"),
        ({"scheduler": "warmup_decay"}, "schedulers.net.type: not set -> warmup_decay"),
        ({"loaders": other_batches}, "loaders.train.batch_size: 4 -> 2"),
        ({"hparams": {"noise": 0.2}}, "hparams.noise: 0.1 -> 0.2"),
        ({"accumulate": 2}, "accumulate: not set -> 2"),
        ({"callbacks": {"ema": {}}}, "callbacks.ema.decay: not set -> 0.999"),
    ]:
        with pytest.raises(InputError, match=re.escape(line)):
            classify(**change, num_epochs=2)
    assert checkpoint("run")["step"] == 6 and "hunter2" not in Path("run/run.json").read_text()


def test_what_a_config_may_change_may_change_here_too():
    classify()
    hparams = {"noise": 0.1, "epochs": 2, "api_key": "hunter2-b", "num_workers": 2}
    assert classify(num_epochs=2, log_every=3, hparams=hparams, phase="train").step == 12


class Counting(nn.CrossEntropyLoss):
    def forward(self, logits, targets):
        self.calls = getattr(self, "calls", 0) + 1
        return super().forward(logits, targets)


@pytest.mark.slow
@pytest.mark.parametrize("scheduled", [True, False])
def test_objects_that_training_has_changed_go_on_and_so_do_new_ones(scheduled):
    class Halve:
        def after_step(self, runner):
            runner.optimizer.param_groups[0]["lr"] /= 2

    def made():
        given = classification() | {"criterion": Counting(), "logdir": "run", "loggers": NO_BOARD}
        if scheduled:
            return given | {"scheduler": lr_scheduler.StepLR(given["optimizer"], 1, 0.5)}
        return with_callbacks(given, halve=Halve())

    given, runner = made(), BaseRunner()
    with pytest.raises(Crash):
        runner.train(**with_callbacks(given, crash=CrashAfter(8)), num_epochs=2)
    for epochs in (2, 2, 3):
        runner.train(**given, num_epochs=epochs)
    runner.train(**made(), num_epochs=4)
    assert runner.step == 24
    given["criterion"].label_smoothing = 0.1
    with pytest.raises(InputError, match="label_smoothing"):
        runner.train(**given, num_epochs=5)


def test_a_run_of_an_earlier_release_goes_on():
    classify()
    content = checkpoint("run")
    del content["given"], content["trained_code"]
    torch.save(content, "run/checkpoints/last.pt")
    assert classify(num_epochs=2).step == 12
