"""Terms that only a paper's training loop adds to the loss."""

from pathlib import Path

import pytest
import torch
from habits import Plain, SideBranch, WithLambda
from helpers import rows
from small_ssf import Small

from compressai_runner import TASKS, ImageTask, InputError, load_config
from compressai_runner.tasks.checks.plan import Plan

X = torch.rand(2, 3, 64, 64, generator=torch.Generator().manual_seed(0))


def first_weight(model):
    return next(each for each in model.parameters() if each.ndim == 4)


class Decayed:
    def weight_penalty(self):
        return first_weight(self).square().sum()


class Commits(Plain):
    def forward(self, x):
        return super().forward(x) | {"commitment": self.g_a(x).square().mean((1, 2, 3)), "n": 3}


def loss_and_gradient(task, batch):
    torch.manual_seed(0)
    metrics = task.loss(batch)
    return metrics, torch.autograd.grad(metrics["loss"], first_weight(task.model))[0]


@pytest.mark.parametrize(
    ("task", "base", "batch"),
    [
        ({"type": "image"}, Plain, X),
        ({"type": "image", "target_bpp": 0.5}, Plain, X),
        ({"type": "variable_rate"}, WithLambda, X),
        ({"type": "video"}, Small, torch.rand(1, 3, 3, 128, 128)),
    ],
)
def test_a_step_minimises_the_loss_plus_the_weighted_penalty(task, base, batch):
    model = type("Model", (Decayed, base), {})()
    plain, added = (
        TASKS.build(task | keys, "task", model=model)
        for keys in ({}, {"penalties": {"weight_penalty": 3}})
    )
    (before, slope), (after, steeper) = (loss_and_gradient(t, batch) for t in (plain, added))
    weight = first_weight(model)
    torch.testing.assert_close(after["weight_penalty"], weight.square().sum())
    torch.testing.assert_close(after["loss"], before["loss"] + 3 * weight.square().sum())
    torch.testing.assert_close(steeper, slope + 6 * weight, atol=1e-3, rtol=1e-4)
    model.eval()
    assert added.loss(batch)["loss"] == plain.loss(batch)["loss"]


def test_an_entry_of_the_output_can_be_one():
    model = Commits()
    before, _ = loss_and_gradient(ImageTask(model), X)
    after, _ = loss_and_gradient(ImageTask(model, penalties={"commitment": 2}), X)
    torch.testing.assert_close(after["loss"], before["loss"] + 2 * model.g_a(X).square().mean())
    for name, message in {"comitment": "Did you mean 'commitment'", "n": "no gradient"}.items():
        with pytest.raises(InputError, match=f"task.penalties.{name}: .*{message}"):
            ImageTask(model, penalties={name: 1}).loss(X)
    assert "n" not in ImageTask(model, penalties={"n": 0}).loss(X)


@pytest.mark.slow
def test_a_run_logs_it_and_one_without_it_is_warned(train):
    short = "steps=1", "loaders.valid=null", "callbacks.rd_plot=null"
    train(*short, "model.type=habits.SideBranch", "task.penalties.ortho_loss=50")
    [row] = rows("runs/tiny", per="step")
    expected = row["bpp_noisy"] + 0.013 * 255**2 * row["mse"] + 50 * row["ortho_loss"]
    assert row["loss"] == pytest.approx(expected, 1e-5) and row["ortho_loss"] > 0.05
    assert "warning: SideBranch" not in Path("runs/tiny/train.log").read_text()
    [warning] = ImageTask(SideBranch()).check_model(Plan({}))
    assert "nothing calls its ortho_loss()" in warning and "task.penalties.ortho_loss" in warning


def test_a_penalty_that_forward_calls_gets_no_word_and_one_inside_aux_loss_gets_its_weight():
    class Folded(Decayed, Plain):
        def aux_loss(self):
            return super().aux_loss() + self.weight_penalty()

    [warning] = ImageTask(model := Folded()).check_model(Plan({}))
    assert "aux_loss() also trains g_a.0.weight, with the weight 1" in warning
    task = ImageTask(model, penalties={"aux_loss": 0.1})
    torch.testing.assert_close(task.loss(X)["aux_loss"], 0.1 * model.aux_loss())
    assert task.check_model(Plan({})) == []


def test_another_task_keeps_them(tiny):
    config = load_config(tiny, ["task.penalties.ortho_loss=0.1", "task.type=variable_rate"])
    assert config.data["task"]["penalties"] == {"ortho_loss": 0.1}
