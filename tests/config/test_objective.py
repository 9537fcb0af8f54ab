"""An override never changes the objective by the way."""

from pathlib import Path

import pytest
import torch
import yaml
from helpers import write_tree
from hypothesis import given
from hypothesis import strategies as st
from pytorch_msssim import ms_ssim

from compressai_runner import InputError, load_config
from compressai_runner.codecs.learned.losses import RateDistortion
from compressai_runner.codecs.learned.opening.model_spec import config_of, task_in
from compressai_runner.config.difference import differences
from compressai_runner.config.distortion import SCALES, checked, lambda_unit, weights_of
from compressai_runner.config.loading import load_stored, stages_of, to_yaml
from compressai_runner.config.merging import merge
from compressai_runner.study.plan import load_study

SSIM = "task={lmbda: 8.73, distortion: ms-ssim}"
OWN_TASKS = """\
from compressai_runner import ImageTask, Task

class Sub(ImageTask):
    pass

class Bare(Task):
    def __init__(self, model):
        self.model = model

    def loss(self, batch):
        return {"loss": self.model(batch.float())["x_hat"].square().mean()}
"""


def by_override(first, kind):
    return load_config("quickstart", [first, f"task.type={kind}"])


def by_name(first, kind):
    return load_config("quickstart", [first, f"task={kind}"])


def by_base(first, kind):
    low = f"base: quickstart\n{first.replace('=', ': ')}"
    write_tree({"low.yaml": low, "high.yaml": f"base: low.yaml\ntask: {{type: {kind}}}"})
    return load_config("high.yaml")


def by_stage(first, kind):
    config = load_config("quickstart", [first, f"stages.a={{steps: 1, task: {kind}}}"])
    Path("stored.yaml").write_text(to_yaml(config.data))
    return stages_of(load_stored(Path("stored.yaml")))["a"]


def by_sweep(first, kind):
    write_tree({"study.yaml": f"base: quickstart\n{first.replace('=', ': ')}"})
    return load_study("study.yaml", [f"sweep.task.type=[{kind}]"]).members[0].config


WAYS = by_override, by_name, by_base, by_stage, by_sweep


@pytest.mark.parametrize("way", WAYS)
def test_a_task_of_another_type_keeps_the_objective(way):
    for kind in ("video", "adversarial", "image"):
        task = way(SSIM, kind).data["task"]
        assert (task["type"], task["distortion"], task["lmbda"]) == (kind, "ms-ssim", 8.73)
    assert way(SSIM, "video").data["task"]["pad_multiple"] == 128
    assert way("task={target_bpp: 0.2}", "video").data["task"]["target_bpp"] == 0.2
    assert way("task={own_loss: true}", "variable_rate").data["task"]["own_loss"]


@pytest.mark.parametrize("way", WAYS)
@pytest.mark.parametrize(
    ("key", "value", "kind"),
    [
        ("loss", "own.L1", "variable_rate"),
        ("target_bpp", 0.2, "variable_rate"),
        ("lmbda", 0.9, "variable_rate"),  # which none of its levels comes near
    ],
)
def test_a_key_of_the_objective_that_the_new_task_cannot_take_is_refused(way, key, value, kind):
    with pytest.raises(InputError, match=f"task.{key}: the task {kind} does not take it.* null"):
        way(f"task={{{key}: {value}}}", kind)


def test_such_a_key_can_be_removed_or_replaced():
    def task(*overrides):
        return load_config("quickstart", overrides).data["task"]

    assert "loss" not in task("task.loss=own.L1", "task.type=video", "task.loss=null")
    levels = "task.lmbda=0.9", "task={type: variable_rate, lmbdas: [0.5, 1]}"
    assert task(*levels)["lmbdas"] == [0.5, 1]
    assert task(*levels, "task.type=image")["lmbda"] == 0.9
    with pytest.raises(InputError, match="lmbdas: the task image does not take it"):
        task(*levels, "task={type: image, lmbda: null}")
    with pytest.raises(InputError, match="lmbda: variable_rate has no such argument"):
        task("task.type=variable_rate", "task.lmbda=0.013")


@pytest.mark.slow
def test_a_variable_rate_task_has_a_level_at_the_lambda_and_distortion_that_it_replaces(train):
    model = "model={type: bmshj2018-hyperprior-vbr, N: 4, M: 6}"
    keys = "loaders.valid.limit=1", "loaders.train=null"
    task = train(SSIM, "task.type=variable_rate", model, *keys).task
    assert task.distortion == "ms-ssim" and task._levels.lambdas[2].item() == pytest.approx(8.73)


@pytest.mark.slow
def test_a_users_task_gets_the_keys_of_the_objective_that_it_takes(train, tiny, forget):
    write_tree({"own.py": OWN_TASKS})
    task = train(SSIM, "task=own.Sub", "loaders.valid.limit=1", "loaders.train=null").task
    assert (task.criterion.lmbda, task.criterion.distortion) == (8.73, "ms-ssim")
    with pytest.raises(InputError, match=r"distortion: the task .*Bare does not take it"):
        train(SSIM, "task=own.Bare", "name=ssim")
    bare = "task=own.Bare", "name=bare", "phase=train", "steps=1"
    assert train("task.lmbda=0.1", *bare).step == 1
    for kind, changes in {"Bare": [], "Sub": ["task.lmbda: not set -> 0.1"]}.items():
        stored = load_config(tiny, [f"task=own.{kind}"])  # as an earlier release resolved `now`
        now = load_config(tiny, ["task.lmbda=0.1", f"task=own.{kind}"])
        assert differences(stored, now, None) == changes


@pytest.mark.parametrize(
    ("overrides", "of_ssim", "of_mse"),
    [
        ([SSIM, "task.distortion.mse=0"], 8.73, 0),
        ([SSIM, "task.distortion.mse=0", "task.lmbda=0.4"], 0.4, 0),
        ([SSIM, "task.distortion.mse=2"], 8.73, 8.73 * 2 * 255**2 / 1280),
        ([SSIM, "task.distortion.mse=2", "task.lmbda=0.01"], 12.8, 0.02 * 255**2),
        (["task.distortion.ms-ssim=1", "task.distortion.mse=null"], 0.0035 * 1280, 0),
        (["task.distortion.ms-ssim=1", "task.distortion.mse=null", "task.lmbda=8.73"], 8.73, 0),
        ([SSIM, "stages.a.steps=1", "stages.a.task.distortion.mse=0"], 8.73, 0),
    ],
)
def test_a_term_that_comes_or_goes_leaves_the_others_as_they_were(overrides, of_ssim, of_mse):
    Path("stored.yaml").write_text(to_yaml(load_config("quickstart", overrides).data))
    config = load_stored(Path("stored.yaml"))
    task = stages_of(config).get("a", config).data["task"]
    x = torch.rand(1, 3, 176, 176)
    x_hat = (x + 0.1 * torch.randn_like(x)).clamp(0, 1)
    output = {"x_hat": x_hat, "likelihoods": {"y": torch.ones(1)}}
    loss = RateDistortion(task["lmbda"], task["distortion"])(output, x)["loss"]
    expected = of_ssim * (1 - ms_ssim(x_hat, x, 1)) + of_mse * (x_hat - x).square().mean()
    assert loss.item() == pytest.approx(expected.item(), rel=1e-4)


terms = st.sampled_from(list(SCALES))


@given(st.dictionaries(terms, st.just(1), min_size=1), terms, st.sampled_from([None, 0, 2]))
def test_no_change_of_one_term_moves_the_factor_of_another(before, term, weight):
    after = merge({"distortion": before}, {"distortion": {term: weight}}, ("task",))["distortion"]
    for name in before.keys() - {term}:
        now = checked(after)
        assert weights_of(now)[name] / lambda_unit(now) == 1 / lambda_unit(before)


STORED = """\
format_version: 1
model: {type: bmshj2018-hyperprior, N: 4, M: 6}
task: {type: image, lmbda: 8.73, distortion: {ms-ssim: 1, lpips: 1}, target_bpp: 0.2,
       pad_mode: edge}
loaders: {train: {path: photos}}
stages:
  levels: {steps: 1, task: variable_rate}
  clips: {steps: 1, task: {type: video, distortion: {dists: 1}}}
  gan: {steps: 1, task: adversarial}
  both: {steps: 1, task: {distortion: {mse: 1}}}
"""


def test_a_stored_runs_stages_keep_the_loss_that_they_were_trained_with():
    """The expected keys are what the release that wrote version 1 made of this file."""
    Path("old.yaml").write_text(STORED)
    Path("again.yaml").write_text(to_yaml(load_stored(Path("old.yaml")).data))
    own = {"lmbda": 8.73, "target_bpp": 0.2, "pad_mode": "edge"}
    expected = {
        "levels": {"distortion": "mse"},
        "clips": {"distortion": "dists", "lmbda": 0.013},
        "gan": {"distortion": {"ms-ssim": 1, "lpips": 1}, **own},
        "both": {"distortion": {"ms-ssim": 1, "lpips": 1, "mse": 1}, **own},
    }
    hparams = yaml.safe_load(STORED.removeprefix("format_version: 1"))
    alone, _ = config_of(
        Path("x.pt"), {"format_version": 1, "models": {}, "hparams": hparams}, False
    )
    for name, keys in expected.items():
        stored = [stages_of(load_config(file))[name] for file in ("old.yaml", "again.yaml")]
        for task in (task_in(alone, name), *(each.data["task"] for each in stored)):
            found = {key: task[key] for key in own if key in task}
            assert found | {"distortion": checked(task["distortion"])} == keys
