from pathlib import Path

import pytest
import torch
from helpers import Crash, CrashAfter, assert_identical, assert_same_run, checkpoint, record, rows

from compressai_runner import CALLBACKS, CompressionRunner, InputError, load_config, run_config

STAGES = """stages={
  first: {steps: 4},
  wide: {steps: 3, loaders: {train: {crop: 128, batch_size: 1}}, freeze: g_a,
         optimizers: {net: {type: adam, lr: 5e-5}}, schedulers: {net: null}},
  ssim: {steps: 2, loaders: {train: {crop: 192, batch_size: 1}},
         task: {distortion: ms-ssim, lmbda: 1e4}}}"""
SEEN = []


@CALLBACKS.register("stage_spy")
class Spy:
    def input_proc(self, runner, batch):
        if runner.is_train_loader:
            SEEN.append((len(batch), batch.shape[2], type(runner.optimizers["net"]).__name__))


@CALLBACKS.register("stage_crash")
class Crasher(CrashAfter):
    at = None

    def __init__(self):
        super().__init__(self.at or -1)


@pytest.fixture
def staged(train):
    more = ["callbacks={stage_spy: {}, stage_crash: {}, ema: {decay: 0.5}}", "model={N: 4, M: 6}"]
    SEEN.clear()
    return lambda *overrides: train(STAGES, *more, *overrides)


@pytest.mark.slow
def test_each_stage_trains_with_its_own_settings_in_one_run(staged):
    staged()
    assert SEEN == [(4, 64, "SOAP")] * 4 + [(1, 128, "Adam")] * 3 + [(1, 192, "SOAP")] * 2
    steps = rows("runs/tiny", per="step")
    assert [row["step"] for row in steps] == list(range(1, 10))
    assert [row["lr"] for row in steps] == [1e-3] * 3 + [5e-4] + [5e-5] * 3 + [1e-3] * 2
    assert ["ms_ssim" in row for row in steps] == [False] * 7 + [True] * 2
    first, wide, ssim = (
        checkpoint("runs/tiny", f"{name}.last") for name in ("first", "wide", "ssim")
    )
    first, wide, ssim = (each["models"]["model"] for each in (first, wide, ssim))
    assert_identical(wide["g_a.0.weight"], first["g_a.0.weight"])
    assert 0 < (wide["g_s.0.weight"] - first["g_s.0.weight"]).abs().max() < 3 * 1e-4
    assert not torch.equal(ssim["g_a.0.weight"], wide["g_a.0.weight"])
    assert record("runs/tiny").items() >= {"status": "finished", "stage": "ssim"}.items()

    losses = {row["step"]: row["loss"] for row in rows("runs/tiny", loader="valid")}
    assert losses[9] > 5 * max(losses[3], losses[4])  # so one ranking for all would never reach it
    assert checkpoint("runs/tiny", "best")["step"] == 9
    assert checkpoint("runs/tiny", "first.best")["step"] == min((3, 4), key=losses.get)


@pytest.mark.slow
def test_a_run_that_breaks_in_and_between_stages_ends_as_an_unbroken_one(staged, monkeypatch):
    staged("name=whole")
    for step in (3, 4, 6, 8):
        monkeypatch.setattr(Crasher, "at", step)
        with pytest.raises(Crash):
            staged("name=broken")
        assert record("runs/broken")["status"] == "failed"
    monkeypatch.setattr(Crasher, "at", None)
    staged("name=broken")
    assert_same_run("runs/broken", "runs/whole")
    SEEN.clear()
    run_config(load_config("runs/broken/config.yaml"))
    assert not SEEN


@pytest.mark.slow
def test_stages_that_have_no_checkpoint_yet_may_change_and_the_others_not(staged):
    staged("stages.ssim=null")
    for change, message in [
        ("stages.first.steps=5", "stage first: steps: 4 -> 5"),
        ("stages.wide.optimizers.net.lr=1", "stage wide: optimizers.net.lr: 5e-05 -> 1"),
        ("stages.wide=null", r"stages: \[first,wide\] -> \[first,ssim\]"),
        ("stages=null", "stages: .* -> null"),
    ]:
        with pytest.raises(InputError, match=message):
            staged(change)
    SEEN.clear()
    assert staged("stages.wide.steps=4", "stages.ssim.steps=1").step == 9
    assert SEEN == [(1, 128, "Adam"), (1, 192, "SOAP")]


@pytest.mark.slow
def test_an_early_stop_ends_its_stage_and_the_next_has_all_its_steps(train):
    stop = "callbacks: {early_stop: {patience: 1, min_delta: 1e9}}"
    assert train(f"stages={{a: {{steps: 99, {stop}}}, b: {{steps: 2}}}}").step == 6 + 2


@pytest.mark.parametrize(
    ("override", "message"),
    [
        (
            "stages.ssim.loaders.train.crop=128",
            r"stage ssim: command line: loaders.train.crop: MS-SSIM",
        ),
        ("stages.ssim.task.lmda=1", "stage ssim: .*Did you mean 'lmbda'"),
        ("stages.ssim.model.N=8", "stages.ssim.model: a stage cannot set it"),
        ("stages.more.freeze=g_s", "stages.more.steps: each stage needs its own"),
        ("steps=20", "Set stages.NAME.steps"),
    ],
)
def test_a_fault_in_any_stage_is_found_before_the_first_step(staged, override, message):
    with pytest.raises(InputError, match=message):
        staged(override)
    assert not Path("runs").exists()


class Counting(CompressionRunner):
    count = 0

    def train_end(self, outputs):
        self.count += len(outputs)

    def state_dict(self):
        return {"count": self.count}

    def load_state_dict(self, state):
        self.count = state["count"]


class Recounting(Counting):
    pass


@pytest.mark.slow
def test_a_runners_own_state_passes_only_to_a_stage_with_the_same_runner(train):
    other = f"{{steps: 1, runner: {__name__}.Recounting}}"
    stages = f"stages={{a: {{steps: 1}}, b: {other}, c: {other}}}"
    more = ["loaders.valid=null", "optimizers.net=adam"]
    assert train(stages, f"runner={__name__}.Counting", *more).count == 2


@pytest.mark.slow
def test_a_dry_run_goes_through_every_stage(tiny):
    stages = "stages={a: {steps: 1e6}, b: {steps: 1e6, loaders: {train: {batch_size: 64}}}}"
    runner = run_config(load_config(tiny, [stages], dry_run=True))
    assert (runner.step, runner.loaders["train"].batch_size) == (6, 2)


@pytest.mark.slow
def test_a_staged_run_can_be_scored_later(train, photos):
    stages = "stages={a: {steps: 1}, b: {steps: 1, optimizers: {net: adam}}}"
    train(stages)
    runner = train(stages, "phase=infer", f"loaders.infer={{path: {photos}, limit: 1}}")
    assert runner.results["infer"]["points"][0]["step"] == 2
