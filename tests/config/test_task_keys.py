"""How a task's keys pass from one layer or stage to the next."""

from pathlib import Path

import pytest

from compressai_runner import InputError, load_config
from compressai_runner.codecs.learned.opening.model_spec import models_in, task_in
from compressai_runner.config.difference import differences
from compressai_runner.config.loading import stages_of, to_yaml
from compressai_runner.study.plan import load_study

BOTH = {"mse": 1, "lpips": 0.5}


def load(*overrides):
    """The config, after it was stored and read again."""
    Path("stored.yaml").write_text(to_yaml(load_config("quickstart", overrides).data))
    return load_config("stored.yaml")


@pytest.mark.parametrize(
    ("overrides", "expected"),
    [
        (["task.distortion.lpips=0.5"], BOTH),
        (["task.distortion=mse", "task.distortion.lpips=0.5"], BOTH),
        (["task.distortion=MS_SSIM", "task.distortion.dists=2"], {"ms-ssim": 1, "dists": 2}),
        (["task.distortion=mse", "task.distortion={lpips: 2}"], {"lpips": 2}),
        (["task.distortion.lpips=0.5", "task.distortion.mse=null"], {"lpips": 0.5}),
        (["task.distortion.lpips=0.5", "task.distortion=dists"], "dists"),
        (["task.distortion.lpips=0.5", "task.distortion.MSE=null"], {"lpips": 0.5}),
        (["task.distortion=ms_ssim", "task.distortion.ms_ssim=2"], {"ms_ssim": 2}),
        (["task.distortion={mse: 1, ms-ssim: 1}", "task.distortion.ms_ssim=null"], {"mse": 1}),
    ],
)
def test_a_dotted_key_changes_one_term_and_a_mapping_replaces_a_name(overrides, expected):
    assert load(*overrides).data["task"]["distortion"] == expected


@pytest.mark.parametrize("place", [0, 2])
def test_a_stages_term_is_added_to_the_runs_distortion_in_any_order(place):
    overrides = ["stages={a: {steps: 1}, b: {steps: 1}}", "stages.b.task.distortion.lpips=0.5"]
    overrides.insert(place, "task.distortion=ms-ssim")
    found = stages_of(load(*overrides)).values()
    assert [s.data["task"]["distortion"] for s in found] == [
        "ms-ssim",
        {"ms-ssim": 1, "lpips": 0.5},
    ]


@pytest.mark.parametrize(
    ("override", "message"),
    [
        (".lpip=1", r"\.lpip: there is no distortion 'lpip'. Did you mean 'lpips'"),
        ("=vgg", ": there is no distortion 'vgg'. Choose from: dists, lpips, ms-ssim, mse"),
        ("=mse+lpips", r": there is no distortion 'mse\+lpips'. Write a sum as weights"),
        (".lpips=-1", r"\.lpips: expected a weight of 0 or more"),
        (".lpips=true", r"\.lpips: expected a weight"),
        (".mse=0", ": give at least one term a weight above 0"),
        ("=[mse, lpips]", ": expected a name, or weights"),
        ("={ms-ssim: 1, ms_ssim: 2}", ": it has one term in two spellings"),
    ],
)
def test_a_wrong_distortion_is_refused_as_the_config_is_read(override, message):
    with pytest.raises(InputError, match=f"command line: task.distortion{message}"):
        load(f"task.distortion{override}")


def test_a_sweep_takes_a_term_a_ladder_and_a_target():
    sweep = "sweep={task.distortion.lpips: [0, 0.5], task.target_bpp: [0.1, 0.2]}"
    members = load_study("quickstart", [sweep]).members
    assert [m.config.data["task"]["distortion"] for m in members[1:3]] == [
        BOTH | {"lpips": 0},
        BOTH,
    ]
    assert [list(m.variant) for m in members] == [["task.distortion.lpips"]] * 4
    mixed = "task.distortion={mse: 1, ms-ssim: 1}"
    assert len(load_study("quickstart", [mixed, "sweep.task.lmbda=mse"]).members) == 8
    with pytest.raises(InputError, match="is the ladder for ms-ssim"):
        load_study("quickstart", [mixed, "sweep.task.lmbda=ms-ssim"])


@pytest.mark.parametrize("written", ["{}", "{{type: {}}}"])
def test_another_task_keeps_only_the_keys_that_mean_the_same(written):
    kinds = ["adversarial", "image", "variable_rate"]
    stages = [f"stages.{kind}={{steps: 1, task: {written.format(kind)}}}" for kind in kinds]
    config = load("task={type: adversarial, lmbda: 0.1, weight: 3, peak: 1023}", *stages)
    usual = {"distortion": "mse", "pad_multiple": 64, "peak": 1023}
    for kind, more in {"image": {"lmbda": 0.1}, "variable_rate": {}}.items():
        assert stages_of(config)[kind].data["task"] == {"type": kind, **usual, **more}
    for name, stage in stages_of(config).items():  # as `evaluate` finds it
        assert task_in(config.data, name) == stage.data["task"]
    assert load(f"task={written.format('adversarial')}").data["task"]["lmbda"] == 0.0035


def test_a_default_or_a_spelling_that_is_written_out_is_the_same_run():
    def gan(*more):
        return load("task.type=adversarial", "models.discriminator=patch-discriminator", *more)

    same = ["task.weight=0.1", "task.distortion={MSE: 1}", "models.discriminator.width=32"]
    assert differences(gan(), gan(*same), None) == []
    assert differences(gan(), gan("task.weight=0.2"), None) == ["task.weight: 0.1 -> 0.2"]


@pytest.mark.parametrize(
    ("given", "other"), [("target_bpp=0.2", "task.target_bpp"), ("own_loss=true", "model.N")]
)
def test_a_curve_over_a_lambda_that_sets_no_rate_is_refused(given, other):
    with pytest.raises(InputError, match=f"sweep.task.lmbda: .*task.{given.split('=')[0]}"):
        load_study("quickstart", [f"task.{given}", "sweep.task.lmbda=mse"])
    grid = f"sweep={{task.lmbda: [0.01, 0.02], {other}: [1, 2]}}"
    own = ["task.own_loss=true"] if other == "model.N" else []
    assert len(load_study("quickstart", [*own, grid, f"study.rate={other}"]).members) == 4


def test_a_model_that_goes_on_into_the_next_stage_cannot_change():
    config = load("models.d=patch-discriminator", "stages.a={steps: 1, models: {d: {width: 8}}}")
    assert models_in(config.data, "a") == stages_of(config)["a"].data["models"]
    with pytest.raises(
        InputError, match=r"stages.b.models.d: it goes on from the weights of stage a"
    ):
        load_config("stored.yaml", ["stages.b.steps=1", "steps=null"])
