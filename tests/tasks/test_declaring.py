"""A task declares what it needs, and nothing outside its file knows of it."""

import os
import shutil
import subprocess
import sys
from pathlib import Path
from typing import ClassVar

import pytest
import torch
from faults import After
from PIL import Image
from torch import nn

import compressai_runner
from compressai_runner import ImageTask, InputError


class Critic(nn.Module):
    def __init__(self):
        super().__init__()
        self.guess = nn.Parameter(torch.zeros(()))


class Annealing:
    def __init__(self, weight):
        self.weight = weight

    def after_step(self):
        self.weight.mul_(0.5)


class Judged(ImageTask):
    """Its critic learns the number 1, and its further term fades."""

    minimised = (*ImageTask.minimised, "critic_loss")
    default_models: ClassVar = {"critic": Critic}
    default_optimizers: ClassVar = {"critic": {"type": "sgd", "lr": 0.25, "momentum": 0, "clip": 0}}

    def __init__(self, model, models, *, weight=8.0, **keys):
        super().__init__(model, **keys)
        self.critic, self.weight = models["critic"], torch.tensor(weight)

    def loss(self, batch):
        metrics = self.score(self.forward(batch), batch, added=self.weight)
        return metrics | {"critic_loss": (self.critic.guess - 1).square()}

    def training_callbacks(self):
        return {"annealing": Annealing(self.weight)}


def test_a_task_gets_the_models_optimisers_and_callbacks_that_it_declares(fit):
    runner = fit(task=Judged, steps=3)
    assert runner.models["critic"].guess.item() == 1 - 0.5**3  # each step halves the distance
    assert runner.task.weight.item() == 1


def test_a_misspelt_name_among_the_minimised_is_refused(fit):
    class Misspelt(Judged):
        minimised = ("loss", "critik_loss")

    with pytest.raises(InputError, match=r"no 'critik_loss' to minimise. Did you mean"):
        fit(task=Misspelt)


def test_keys_that_a_subclass_passes_on_are_checked_as_the_base_checks_them(fit):
    with pytest.raises(InputError, match=r"task\.lmbda"):
        fit(task={"type": f"{__name__}.Judged", "lmbda": -1})


def test_a_loader_that_is_added_in_mid_run_gives_the_tasks_samples(fit, photos):
    Path("gray").mkdir()
    for file in (photos / "test").iterdir():
        Image.open(file).convert("L").save(Path("gray", file.name))
    loader = {"path": "gray", "crop": 64, "batch_size": 2, "workers": 0}
    runner = fit(
        model={"type": "bmshj2018-factorized", "N": 4, "M": 6},
        task={"type": "image", "channels": 1},
        loaders={"train": loader},
        callbacks={"add": After(1, lambda runner: runner.add_loader("valid", loader))},
        steps=4,
        steps_per_epoch=2,
    )
    assert runner.epoch_metrics["valid"]["loss"] > 0


NEW_TASK = """\
from compressai_runner.tasks.image import ImageTask

class LumaOnlyTask(ImageTask):
    def __init__(self, model, *, weight: float = 2.0, **keys):
        super().__init__(model, **keys)
"""
LOAD = """\
import sys
from compressai_runner import InputError, load_config

task = load_config("c.yaml", ["task.type=luma_only"]).data["task"]
assert (task["weight"], task["pad_multiple"], task["pixel_range"]) == (2, 128, 255), task
try:
    load_config("c.yaml", ["task.type=luma_only", "task.wieght=1"])
except InputError as error:
    print(error, "torch" in sys.modules)
"""


def test_a_new_built_in_task_takes_one_file():
    shutil.copytree(Path(compressai_runner.__file__).parent, "compressai_runner")
    Path("compressai_runner/tasks/luma_only.py").write_text(NEW_TASK)
    Path("c.yaml").write_text(
        "model: any\nloaders: {train: {path: .}}\n"
        "task: {type: image, pad_multiple: 128, pixel_range: 255}"
    )
    env = os.environ | {"PYTHONPATH": "."}
    said = subprocess.run([sys.executable, "-c", LOAD], env=env, capture_output=True, text=True)
    assert "Did you mean 'weight'? False" in said.stdout, said.stderr
